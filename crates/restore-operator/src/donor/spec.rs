//! The settings of a donor, from the EtcdRestore, its cluster and the operator's flags.

use k8s_openapi::api::core::v1::{Affinity, PodSecurityContext};
use quorate_core::{
    api::{
        DonorPolicy, EtcdCluster, EtcdClusterSpec, EtcdRestoreSpec, EtcdVersion, PodPolicy, ResolvedSource,
        STAND_IN_VERSION, Store,
    },
    pods,
};
use serde_json::json;

use super::{capacity::Capacity, objects::Donor};
use crate::identity;

/// The variable that lists the custom endpoints to which a process may show its own cloud identity.
pub const AMBIENT_ENDPOINTS: &str = "QUORATE_AMBIENT_ENDPOINTS";

/// What the operator's flags say about donors.
#[derive(Clone, Debug, Default)]
pub struct Settings {
    /// The operator's own image.
    pub image: String,
    pub pull_policy: String,
    /// Whether a store without a Secret may be read with the pod's own cloud identity.
    pub ambient_credentials: bool,
    /// The value of [`AMBIENT_ENDPOINTS`], which donors are given too.
    pub ambient_endpoints: Option<String>,
}

/// What decides a donor's data and where it runs.
pub struct DonorSpec<'a> {
    pub spec: &'a EtcdRestoreSpec,
    /// `None` for a member's data.
    pub source: Option<&'a ResolvedSource>,
    /// `None` for a drill.
    pub cluster: Option<&'a EtcdCluster>,
}

/// The other inputs of a donor's pod. A change to these does not replace a running pod.
pub struct PodInputs<'a> {
    pub donor: &'a Donor,
    pub settings: &'a Settings,
    /// The store at the snapshot's path. Either this or `claim`, a survivor's volume, is set.
    pub store: Option<&'a Store>,
    pub claim: Option<&'a str>,
    /// The checksum that the snapshot must have. It is set when a donor is rebuilt after the commit.
    pub sha256: Option<&'a str>,
}

impl DonorSpec<'_> {
    /// A pod with another fingerprint is replaced. The operator's image is left out, so an upgrade restarts no restore.
    pub fn fingerprint(&self) -> String {
        let cluster = self.cluster.map(|cluster| (&cluster.metadata.uid, &cluster.spec.pod));
        let spec = (&self.spec.stores, &self.spec.decryption_secret, &self.spec.donor);
        identity::hash(&[&json!([cluster, spec, self.source, self.capacity(), self.etcd_image()]).to_string()])
    }

    pub fn capacity(&self) -> Capacity {
        Capacity::of(self.cluster, self.policy().resources.as_ref())
    }

    /// The donor's etcd.
    pub fn version(&self) -> EtcdVersion {
        if let Some(cluster) = self.cluster {
            return cluster.restored_version();
        }
        let asked = self.spec.donor.as_ref().and_then(|donor| donor.version.as_deref());
        // This version comes from the bucket and goes into an image's tag, so it must parse.
        let written = self.source.and_then(|source| source.etcd_version.clone());
        let written = written.filter(|version| version.release().is_some());
        let written = written.map(|version| if version.has_learners() { version } else { STAND_IN_VERSION.into() });
        asked.map(EtcdVersion::from).or(written).unwrap_or_else(EtcdVersion::for_new_clusters)
    }

    pub(super) fn etcd_image(&self) -> String {
        let DonorPolicy { repository, image, .. } = self.spec.donor.clone().unwrap_or_default();
        let own = EtcdClusterSpec { repository, image, ..EtcdClusterSpec::default() };
        self.cluster.map_or(&own, |cluster| &cluster.spec).image_for(&self.version())
    }

    pub(super) fn replays(&self) -> bool {
        self.source.is_some_and(|source| source.replay.is_some())
    }

    /// Each setting of `spec.donor` replaces the one that the cluster gives its members.
    pub(super) fn policy(&self) -> PodPolicy {
        let own = self.spec.donor.clone().unwrap_or_default();
        let members = self.cluster.and_then(|cluster| cluster.spec.pod.clone()).unwrap_or_default();
        // Only node affinity is inherited. The members' pod anti-affinity would keep the donor off their nodes.
        let nodes = members.affinity.map(|all| Affinity { node_affinity: all.node_affinity, ..Affinity::default() });
        PodPolicy {
            labels: own.labels,
            // The members' annotations may be what keeps a service mesh away from etcd's ports.
            annotations: own.annotations.unwrap_or(members.annotations),
            node_selector: own.node_selector.unwrap_or(members.node_selector),
            affinity: own.affinity.or(nodes),
            tolerations: own.tolerations.unwrap_or(members.tolerations),
            resources: own.resources.or(members.resources),
            security_context: own.security_context.or_else(|| self.as_survivor()).or(members.security_context),
            container_security_context: own.container_security_context.or(members.container_security_context),
            priority_class_name: own.priority_class_name.or(members.priority_class_name),
            service_account_name: own.service_account_name.or(members.service_account_name),
            image_pull_secrets: own.image_pull_secrets.unwrap_or(members.image_pull_secrets),
            ..PodPolicy::default()
        }
    }

    /// The files on an adopted volume can be read only by the user that wrote them.
    fn as_survivor(&self) -> Option<PodSecurityContext> {
        let survivor = self.cluster?.status.as_ref()?.survivor.as_ref();
        let user = survivor.filter(|survivor| Some(&survivor.member) == self.spec.from_member.as_ref())?.user?;
        Some(PodSecurityContext { run_as_user: Some(user), run_as_non_root: Some(user != 0), ..pods::restricted_pod() })
    }
}

#[cfg(test)]
mod tests {
    use quorate_core::api::DEFAULT_VERSION;

    use super::*;
    use crate::testing::{cluster, restore_of};

    #[test]
    fn a_drill_runs_the_etcd_that_is_asked_for_or_else_the_one_that_wrote_the_backup() {
        for (donor, written, image) in [
            (json!({"version": "v3.6.1", "repository": "own"}), "3.4.23", "own:v3.6.1".to_owned()),
            (json!({"repository": "own"}), "3.4.23", "own:v3.4.23".to_owned()),
            (json!({"repository": "own"}), "3.2.13", "own:v3.5.30".to_owned()),
            (json!({"repository": "own"}), "3@sha256:0", format!("own:v{DEFAULT_VERSION}")),
        ] {
            let source = ResolvedSource { etcd_version: Some(written.into()), ..ResolvedSource::default() };
            let spec = &restore_of(json!({"donor": donor})).spec;
            assert_eq!(DonorSpec { spec, source: Some(&source), cluster: None }.etcd_image(), image);
        }
    }

    #[test]
    fn a_cluster_that_awaits_its_data_gets_a_donor_of_the_version_that_it_will_start_with() {
        let (spec, mut cluster) = (&restore_of(json!({})).spec, cluster(json!({"size": 1})));
        let mut version = |status| {
            cluster.status = serde_json::from_value(status).unwrap();
            DonorSpec { spec, source: None, cluster: Some(&cluster) }.version()
        };
        assert_eq!(version(json!(null)), DEFAULT_VERSION);
        assert_eq!(version(json!({"settings": [{"hash": "h", "value": {"version": "3.5.9", "image": "i"}}]})), "3.5.9");
    }
}
