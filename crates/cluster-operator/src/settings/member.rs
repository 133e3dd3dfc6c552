//! Turns a spec into what members run, and refuses what they must not.

use k8s_openapi::apimachinery::pkg::api::resource::Quantity;
use quorate_core::api::{
    ClusterDefaults, DEFAULT_QUOTA, EtcdClusterSpec, EtcdVersion, MemberSettings, PodPolicy, SettingsRecord,
    TlsSettings, TokenSettings,
};

use super::{
    access, additions, flags,
    metadata::{Metadata, is_reserved_annotation, is_reserved_label},
};
use crate::names::{Names, PEER_PORT, hash};

/// Status keeps a copy of each set of settings in use, and must fit in one object with the spec.
const SIZE_LIMIT: usize = 64 << 10;

/// The settings that a spec asks for, at this etcd version and with trust in these CAs.
pub fn from_spec(
    spec: &EtcdClusterSpec,
    defaults: &ClusterDefaults,
    version: &EtcdVersion,
    trust: &str,
) -> SettingsRecord {
    let (peers, clients) = (spec.secures_peers(), spec.secures_clients());
    let mut value = MemberSettings {
        version: version.clone(),
        image: spec.image_for(version),
        pod: spec.pod.clone().unwrap_or_default(),
        etcd: spec.etcd.clone().unwrap_or_default(),
        tls: TlsSettings {
            peers,
            clients,
            trust: String::new(),
            server_only: clients && !spec.requires_client_certificates(),
        },
        tokens: None,
    };
    if let Some(quota) = defaults.quota.filter(|quota| *quota != DEFAULT_QUOTA && !spec.sets_quota()) {
        value.etcd.quota = Some(Quantity(quota.to_string()));
    }
    // These do not shape a pod, so editing them restarts nothing.
    (value.pod.claim_labels, value.pod.claim_annotations) = Default::default();
    value.pod.persistent_volume_claim_spec = None;
    // coreos/etcd-operator wrote these into the spec, and applying the user's own manifest may take them out again.
    value.pod.resources.take_if(|resources| *resources == Default::default());
    value.pod.cluster_domain.take_if(|domain| domain.is_empty());
    trusting(value, trust)
}

/// The user that settings ask etcd to run as.
pub fn named_user(pod: &PodPolicy) -> Option<i64> {
    let own = pod.container_security_context.as_ref().and_then(|context| context.run_as_user);
    own.or(pod.security_context.as_ref().and_then(|context| context.run_as_user))
}

pub fn trusting(mut value: MemberSettings, trust: &str) -> SettingsRecord {
    trust.clone_into(&mut value.tls.trust);
    SettingsRecord { hash: hash(&value), proven: false, presumed: false, value }
}

pub fn with_tokens(record: SettingsRecord, tokens: Option<TokenSettings>) -> SettingsRecord {
    if tokens.is_none() {
        return record;
    }
    let value = MemberSettings { tokens, ..record.value };
    SettingsRecord { hash: hash(&value), proven: false, presumed: false, value }
}

/// The checks that a schema cannot make, and those that objects stored before the schema never had.
pub fn validate(spec: &EtcdClusterSpec, settings: &MemberSettings) -> Result<(), String> {
    if let Some(key) = settings.pod.labels.keys().find(|key| is_reserved_label(key)) {
        return Err(format!("spec.pod.labels: {key:?} is reserved for the operator"));
    }
    if let Some(key) = settings.pod.annotations.keys().find(|key| is_reserved_annotation(key)) {
        return Err(format!("spec.pod.annotations: {key:?} is reserved for the operator"));
    }
    if spec.tls.as_ref().is_some_and(|tls| tls.server_secret().is_some() != tls.operator_secret().is_some()) {
        return Err("spec.TLS.static: operatorSecret and member.serverSecret must be set together".to_owned());
    }
    Metadata::of_claims(spec)?;
    additions::validate(&settings.pod)?;
    access::validate(spec, settings)?;
    flags::validate(settings)
}

pub fn check_size(settings: &MemberSettings) -> Result<(), String> {
    let size = serde_json::to_vec(settings).map_or(0, |json| json.len());
    if size <= SIZE_LIMIT {
        return Ok(());
    }
    let whole = serde_json::to_value(settings).unwrap_or_default();
    let fields = ["pod", "etcd"].into_iter().flat_map(|part| {
        let fields = whole[part].as_object().into_iter().flatten();
        fields.map(move |(name, value)| (value.to_string().len(), format!("{part}.{name}")))
    });
    let largest = fields.chain([(settings.image.len(), "image".to_owned())]).max().unwrap_or_default().1;
    Err(format!("spec.{largest} is too large: the pods' settings take {size} bytes, and the limit is {SIZE_LIMIT}"))
}

pub fn peer_url(names: &Names, member: &str, settings: &MemberSettings) -> String {
    let scheme = if settings.tls.peers { "https://" } else { "http://" };
    [scheme, &peer_host(names, member, Some(&settings.pod)), ":", &PEER_PORT.to_string()].concat()
}

pub fn peer_host(names: &Names, member: &str, pod: Option<&PodPolicy>) -> String {
    let domain = pod.and_then(|pod| pod.cluster_domain.as_deref()).unwrap_or_default().trim_start_matches('.');
    let host = names.short_host(member);
    if domain.is_empty() { host } else { format!("{host}.{domain}") }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn spec(json: serde_json::Value) -> EtcdClusterSpec {
        serde_json::from_value(json).unwrap()
    }

    /// If this fails, upgrading the operator would restart every member of every cluster.
    #[test]
    fn the_hash_of_given_settings_never_changes() {
        let spec = spec(json!({
            "size": 3,
            "etcd": {"extraArgs": ["--snapshot-count=5000"]},
            "TLS": {"static": {"member": {"peerSecret": "p", "serverSecret": "s"}, "operatorSecret": "o"}},
            "pod": {"labels": {"a": "b"}, "resources": {"limits": {"memory": "1Gi"}}, "antiAffinity": true},
        }));
        assert_eq!(from_spec(&spec, &ClusterDefaults::default(), &"3.5.30".into(), "").hash, "c7755eb2d5cf");
    }

    #[test]
    fn only_what_shapes_a_pod_changes_the_hash() {
        let hash = |json| from_spec(&spec(json), &ClusterDefaults::default(), &"3.5.30".into(), "").hash;
        let claim = json!({"resources": {"requests": {"storage": "1Gi"}}});
        let other =
            json!({"size": 5, "paused": true, "replaceAfter": "1m", "pod": {"persistentVolumeClaimSpec": claim}});
        assert_eq!(hash(json!({"size": 3})), hash(other));
        assert_eq!(hash(json!({"size": 3})), hash(json!({"size": 3, "pod": {"resources": {}, "ClusterDomain": ""}})));
        assert_ne!(hash(json!({"size": 3})), hash(json!({"size": 3, "repository": "example.org/etcd"})));
    }

    #[test]
    fn the_domain_works_with_or_without_its_dot() {
        let names = Names { cluster: "db".into(), namespace: "ns".into() };
        for domain in [".corp.test", "corp.test"] {
            let settings = from_spec(
                &spec(json!({"size": 1, "pod": {"ClusterDomain": domain}})),
                &Default::default(),
                &"3.5.30".into(),
                "",
            );
            assert_eq!(peer_url(&names, "db-a", &settings.value), "http://db-a.db.ns.svc.corp.test:2380");
        }
    }
}
