//! The specs and Secrets to recover with: a kit's, or those that have to be assumed.
//!
//! Whoever can write to the bucket can forge a kit. So only names, specs and Secrets' data are taken from it.

use k8s_openapi::{
    api::networking::v1::{IPBlock, NetworkPolicyPeer},
    apimachinery::pkg::api::resource::Quantity,
};
use kube::ResourceExt;
use quorate_archive::{Kit, Manifest, schedule_path};
use quorate_core::{
    api::{
        BackupPolicy, ClusterDefaults, Compression, DEFAULT_QUOTA, DEFAULT_VERSION, Encryption, EtcdBackup,
        EtcdCluster, EtcdClusterSpec, EtcdVersion, STAND_IN_VERSION, ServerSideEncryption, TlsPolicy,
    },
    kit::{Secret, Secrets},
};
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::{
    args::Args,
    find::{Contents, Found, or_without_kit},
};
use crate::exit::{Failure, Outcome};

/// Kubernetes acts on some other types. For a service account's token, it would fill in the token.
const SECRET_TYPES: [&str; 4] =
    ["Opaque", "kubernetes.io/tls", "kubernetes.io/basic-auth", "kubernetes.io/dockerconfigjson"];
const LAST_OF_3_4: &str = "3.4.45";

pub struct Specs {
    pub name: String,
    pub cluster: EtcdClusterSpec,
    pub schedule: Schedule,
    pub secrets: Vec<Secret>,
    /// The namespace that the cluster was in.
    pub namespace: Option<String>,
    pub assumed: Vec<String>,
}

/// It has no path or endpoint. Those of a forged kit would send the user's keys, and all later backups, elsewhere.
#[derive(Default)]
pub struct Schedule {
    pub name: String,
    /// It deletes nothing. A forged kit's could have the first backup prune the history, with the user's keys.
    pub policy: BackupPolicy,
    /// The fields of the kit's policy that delete backups, if it had any.
    pub retention: Option<Value>,
    pub compression: Option<Compression>,
    pub encryption: Option<Encryption>,
    pub server_side_encryption: Option<ServerSideEncryption>,
    /// `None` if it used the operator's own identity.
    pub secret: Option<String>,
    pub ca_secret: Option<String>,
}

/// `recipients` are the public keys of the user's private ones.
pub fn of(args: &Args, found: &Found, recipients: Vec<String>) -> Outcome<Specs> {
    let mut specs = match &found.contents {
        Contents::Kit(..) if args.name.is_some() || args.tls => {
            return Err(Failure::usage("--name and --tls are for a backup with no kit, and this one has a kit"));
        }
        Contents::Kit(kit, secrets) => from_kit(kit, secrets.as_ref()).map_err(or_without_kit)?,
        Contents::Bare { version, has_auth, size } => {
            let mut specs = assume(args, found, recipients)?;
            specs.fit(args, found, version.as_deref(), *has_auth, *size);
            specs
        }
    };
    let cluster = &mut specs.cluster;
    cluster.size = args.size.unwrap_or(cluster.size);
    cluster.version = args.etcd_version.clone().or(cluster.version.take());
    if let Some(class) = &args.storage_class {
        let claim = cluster.pod.get_or_insert_default().persistent_volume_claim_spec.get_or_insert_default();
        (claim.storage_class_name, cluster.ephemeral) = (Some(class.clone()), None);
    }
    Ok(specs)
}

fn parse<K: DeserializeOwned>(kind: &str, object: &Value) -> Outcome<K> {
    serde_json::from_value(object.clone()).map_err(|error| Failure::bad_news(format!("the kit's {kind}: {error}")))
}

fn is_name(name: &str) -> bool {
    let is_end = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit();
    name.starts_with(is_end) && name.ends_with(is_end) && name.chars().all(|c| is_end(c) || matches!(c, '-' | '.'))
}

fn from_kit(kit: &Kit, secrets: Option<&Secrets>) -> Outcome<Specs> {
    let (old, backup): (EtcdCluster, EtcdBackup) =
        (parse("EtcdCluster", &kit.cluster)?, parse("EtcdBackup", &kit.backup)?);
    let store = backup.spec.store().map_err(|error| Failure::bad_news(format!("the kit's EtcdBackup: {error}")))?;
    let (name, mut assumed) = (old.name_any(), Vec::new());
    let named = |secret: Option<(&str, _)>| secret.map(|(name, _)| name.to_owned());
    let policy = backup.spec.backup_policy.clone().filter(|_| backup.spec.is_scheduled());
    if policy.is_none() {
        assumed.push("an hourly schedule that keeps everything, since the backup was a one-shot".to_owned());
    }
    let mut policy = BackupPolicy { suspend: false, ..policy.unwrap_or_else(|| hourly(false)) };
    let retention = BackupPolicy {
        max_backups: policy.max_backups.take().filter(|most| *most > 0),
        retention: policy.retention.take(),
        window: policy.window.take(),
        ..BackupPolicy::default()
    };
    let schedule = Schedule {
        name: backup.name_any(),
        policy,
        retention: (retention != BackupPolicy::default()).then(|| serde_json::json!(retention)),
        compression: backup.spec.compression,
        encryption: backup.spec.encryption.clone(),
        server_side_encryption: backup.spec.stores.s3.as_ref().and_then(|s3| s3.server_side_encryption.clone()),
        secret: named(store.secret()),
        ca_secret: named(store.ca_secret()),
    };
    let cluster = as_it_ran(&old, &mut assumed);
    let kept = secrets.map(|secrets| checked(secrets, &name, &cluster)).transpose()?;
    if kept.is_none() && (cluster.tls.is_some() || cluster.auth.is_some()) {
        let lack = match kit.secrets {
            Some(_) => "--no-secrets leaves out the kit's",
            None => "the kit has no Secrets, as the cluster had no recovery.recipients",
        };
        assumed.push(format!(
            "a new CA and new passwords, where the operator makes them, and that you create the others: {lack}"
        ));
    }
    let secrets = kept.unwrap_or_default();
    let names = [&name, &schedule.name].into_iter().chain(&schedule.secret).chain(&schedule.ca_secret);
    if let Some(bad) = names.chain(secrets.iter().map(|secret| &secret.name)).find(|name| !is_name(name)) {
        return Err(Failure::bad_news(format!("the kit has the name {bad:?}, which no object can have")));
    }
    Ok(Specs { name, cluster, schedule, secrets, namespace: old.namespace(), assumed })
}

/// Spells out what the old cluster had by default, and a new one would not.
fn as_it_ran(old: &EtcdCluster, assumed: &mut Vec<String>) -> EtcdClusterSpec {
    let (mut spec, defaults) = (EtcdClusterSpec { paused: false, ..old.spec.clone() }, old.defaults());
    if spec.size == 0 {
        let hibernation = old.status.as_ref().and_then(|status| status.hibernation.as_ref());
        spec.size = hibernation.map_or(1, |hibernation| hibernation.size.max(1));
    }
    // In an upgrade, the spec's version may be several minor ones ahead of the data.
    if spec.image.as_deref().is_none_or(str::is_empty) {
        spec.version = Some(old.restored_version().to_string());
    }
    if !spec.has_volumes(&defaults) {
        spec.ephemeral = Some(true);
    }
    if let Some(quota) = old.quota().filter(|quota| Some(*quota) != EtcdCluster::new("", spec.clone()).quota()) {
        spec.etcd.get_or_insert_default().quota = Some(Quantity(quota.to_string()));
    }
    if defaults.keeps_history {
        spec.etcd.get_or_insert_default().auto_compaction.get_or_insert("0s".to_owned());
    }
    if !spec.wants_network_policy(&defaults) && spec.wants_network_policy(&ClusterDefaults::for_new(&spec)) {
        let block = |cidr: &str| NetworkPolicyPeer {
            ip_block: Some(IPBlock { cidr: cidr.to_owned(), except: None }),
            ..Default::default()
        };
        let pods = NetworkPolicyPeer { namespace_selector: Some(Default::default()), ..Default::default() };
        spec.allow_from = Some(vec![pods, block("0.0.0.0/0"), block("::/0")]);
        assumed.push("an allowFrom that admits everybody, since the cluster had no NetworkPolicy".to_owned());
    }
    spec
}

fn checked(secrets: &Secrets, cluster: &str, spec: &EtcdClusterSpec) -> Outcome<Vec<Secret>> {
    fn mentions(value: &Value, name: &str) -> bool {
        match value {
            Value::String(text) => text == name,
            Value::Array(items) => items.iter().any(|item| mentions(item, name)),
            Value::Object(fields) => fields.values().any(|field| mentions(field, name)),
            _ => false,
        }
    }
    let refuse = |problem: String| Err(Failure::bad_news(format!("the kit {problem}, so it may be forged")));
    if secrets.cluster != cluster {
        return refuse(format!("of {cluster:?} has the Secrets of {:?}", secrets.cluster));
    }
    let spec = serde_json::json!(spec);
    for Secret { name, type_, own, .. } in &secrets.secrets {
        if let Some(type_) = type_.as_deref().filter(|type_| !SECRET_TYPES.contains(type_)) {
            return refuse(format!("has a Secret {name:?} of the type {type_:?}"));
        }
        if !(if *own { name.starts_with(&format!("{cluster}-")) } else { mentions(&spec, name) }) {
            return refuse(format!("has a Secret {name:?} that its cluster does not use"));
        }
    }
    Ok(secrets.secrets.clone())
}

/// It deletes nothing, since nobody knows what was meant to be kept.
fn hourly(continuous: bool) -> BackupPolicy {
    BackupPolicy { schedule: Some("@hourly".to_owned()), continuous, ..BackupPolicy::default() }
}

fn assume(args: &Args, found: &Found, recipients: Vec<String>) -> Outcome<Specs> {
    let path = schedule_path(&found.snapshot).unwrap_or(&found.snapshot);
    let end = path.trim_end_matches('/').rsplit('/').next().unwrap_or(path).to_lowercase();
    let name = args.name.clone().unwrap_or_else(|| end.replace(|c: char| !c.is_ascii_alphanumeric(), "-"));
    if !is_name(&name) || !name.starts_with(|c: char| c.is_ascii_lowercase()) {
        return Err(Failure::usage(format!("{name:?} cannot be the name of an EtcdCluster: give one as --name")));
    }
    let origin = found.provenance.as_ref().map(|(Manifest { origin, .. }, _)| origin);
    let owner = found.provenance.as_ref().and_then(|(_, history)| history.schedule.split_once('/'));
    let is_continuous = origin.is_some_and(|origin| origin.chain.is_some());
    let schedule = Schedule {
        name: owner.map(|(_, name)| name).filter(|name| is_name(name)).unwrap_or(&name).to_owned(),
        policy: hourly(is_continuous),
        compression: origin.is_some_and(|origin| origin.format.compressed).then_some(Compression::Zstd),
        encryption: (!recipients.is_empty()).then_some(Encryption { recipients }),
        secret: Some(format!("{name}-store")),
        ..Schedule::default()
    };
    let tls = args.tls.then(|| TlsPolicy { auto: Some(Default::default()), ..TlsPolicy::default() });
    let assumed = [
        args.name.is_none().then(|| format!("the name {name} (--name)")),
        args.size.is_none().then(|| "3 members (--size)".to_owned()),
        Some(if args.tls { "a new CA" } else { "no TLS (--tls), and clients only in this namespace" }.to_owned()),
        (!args.no_schedule).then(|| "an hourly schedule that keeps everything".to_owned()),
    ];
    Ok(Specs {
        name,
        cluster: EtcdClusterSpec { size: 3, tls, ..EtcdClusterSpec::default() },
        schedule,
        secrets: Vec::new(),
        namespace: owner.map(|(namespace, _)| namespace.to_owned()),
        assumed: assumed.into_iter().flatten().collect(),
    })
}

impl Specs {
    /// Makes the cluster one that takes the snapshot. `written` is the minor version that it names.
    fn fit(&mut self, args: &Args, found: &Found, written: Option<&str>, has_auth: bool, size: u64) {
        let exact = found.provenance.as_ref().map(|(manifest, _)| manifest.origin.etcd_version.as_str());
        let version = match exact.map(EtcdVersion::from).filter(|version| !version.is_before(4, 16)) {
            Some(version) => version.to_string(),
            None => match exact.or(written).and_then(|version| EtcdVersion::from(version).minor()) {
                Some(..=3) => LAST_OF_3_4,
                Some(4 | 5) => STAND_IN_VERSION,
                Some(6) | None => DEFAULT_VERSION,
                Some(_) => written.unwrap_or(DEFAULT_VERSION),
            }
            .to_owned(),
        };
        self.assumed.extend(args.etcd_version.is_none().then(|| format!("etcd {version} (--etcd-version)")));
        self.cluster.version = Some(version);
        if has_auth {
            self.cluster.auth = Some(Default::default());
            self.assumed.push(format!(
                "a new password for root, in the Secret {}-user-root. Other users keep theirs",
                self.name
            ));
        }
        if size > DEFAULT_QUOTA.unsigned_abs() / 2 {
            let quota = format!("{}Gi", size.saturating_mul(2).div_ceil(1 << 30));
            self.assumed.push(format!("a quota of {quota}, twice the snapshot"));
            self.cluster.etcd.get_or_insert_default().quota = Some(Quantity(quota));
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::testing::{NOW, backup, cluster, object};

    fn read(patch: Value, secrets: Value) -> Outcome<Specs> {
        let kit = Kit::new(NOW, json!(cluster(patch)), json!(backup(json!({}))), None);
        from_kit(&kit, Some(&object(json!({"formatVersion": 1, "cluster": "db", "secrets": secrets}))))
    }

    #[test]
    fn a_kit_gives_only_plain_secrets_that_its_cluster_uses() {
        let with = |name: &str, type_: &str, own: bool| {
            let secret = json!({"name": name, "type": type_, "own": own, "data": {}});
            read(json!({"spec": {"auth": {"rootSecret": "root"}}}), json!([secret])).is_ok()
        };
        assert!(with("root", "Opaque", false) && with("db-client-tls", "kubernetes.io/tls", true));
        assert!(!with("root", "kubernetes.io/service-account-token", false));
        assert!(!with("deploy-key", "Opaque", false) && !with("deploy-key", "Opaque", true));
        assert!(!with("db-/../x", "Opaque", true));
        assert!(read(json!({"metadata": {"name": "other"}}), json!([])).is_err());
    }

    #[test]
    fn a_cluster_comes_back_as_it_ran_and_not_with_the_defaults_of_a_new_one() {
        let old = json!({"spec": {"version": "3.7.0", "paused": true}, "status": {"defaults": {"ephemeral": true}}});
        let spec = read(old, json!([])).unwrap().cluster;
        assert_eq!((spec.version.as_deref(), spec.ephemeral, spec.paused), (Some("3.5.30"), Some(true), false));
        assert!(spec.allow_from.is_some());

        let new = json!({"status": {"defaults": {"networkPolicy": true, "quota": DEFAULT_QUOTA}}});
        assert_eq!(json!(read(new, json!([])).unwrap().cluster), json!({"size": 2, "version": "3.5.30"}));
    }

    #[test]
    fn a_kit_cannot_make_the_schedule_delete_anything() {
        let retention = json!({"maxBackups": 1, "retention": {"hourly": 1}, "window": "1s"});
        let backup = backup(json!({"spec": {"backupPolicy": retention}}));
        let schedule = from_kit(&Kit::new(NOW, json!(cluster(json!({}))), json!(backup), None), None).unwrap().schedule;
        assert_eq!(json!(schedule.policy), json!({"schedule": "@hourly", "continuous": true}));
        assert_eq!(schedule.retention, Some(retention));
        assert_eq!(read(json!({}), json!([])).unwrap().schedule.retention, None);
    }
}
