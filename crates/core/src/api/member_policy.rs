//! The parts of an EtcdCluster's spec that shape a member's pod. Status keeps a copy of them.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::{
    Affinity, Container, EnvVar, LocalObjectReference, PersistentVolumeClaimSpec, PodSecurityContext,
    ResourceRequirements, SecurityContext, Toleration, TopologySpreadConstraint, Volume, VolumeMount,
};
use k8s_openapi::apimachinery::pkg::api::resource::Quantity;
use kube::KubeSchema;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::DURATION_PATTERN;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct EtcdSettings {
    /// The size at which a member's database raises the NOSPACE alarm. Unset, it follows the size of the volumes, up to
    /// 8Gi, and is 2Gi by default.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub quota: Option<Quantity>,
    /// How long the history of keys is kept. Defaults to `1h`. `0s` keeps all of it, until the quota is full.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(regex(pattern = DURATION_PATTERN))]
    pub auto_compaction: Option<String>,
    /// Flags for etcd, each as `--name` or `--name=value`. They win over all other settings.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 100), inner(regex(pattern = r"^--[a-z0-9][a-z0-9-]*(=.*)?$")))]
    pub extra_args: Vec<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, KubeSchema)]
#[serde(rename_all = "camelCase")]
pub struct PodPolicy {
    /// Labels for the pods. `app` and keys that start with `etcd_` are reserved.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    #[schemars(extend("maxProperties" = 200))]
    #[x_kube(validation = Rule::new("self.all(key, key != 'app' && !key.startsWith('etcd_'))").message("the label 'app' and labels that start with 'etcd_' are reserved"))]
    pub labels: BTreeMap<String, String>,
    /// Annotations for the pods. `etcd.version` is reserved.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub annotations: BTreeMap<String, String>,
    /// Labels that a node must have to run a member.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub node_selector: BTreeMap<String, String>,
    /// The pods' affinity.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub affinity: Option<Affinity>,
    /// Never run two members on one node. Has no effect where `affinity` is set.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub anti_affinity: bool,
    /// Replaces the default, which prefers to spread members over nodes and zones. `[]` turns spreading off.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub topology_spread_constraints: Option<Vec<TopologySpreadConstraint>>,
    /// The pods' tolerations.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub tolerations: Vec<Toleration>,
    /// Resources for etcd and for every init container.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub resources: Option<ResourceRequirements>,
    /// Environment of the etcd container. Variables that decide identity, addresses or the data directory are refused.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub etcd_env: Vec<EnvVar>,
    /// Each member's volume claim. By default it has the default class, and twice the quota and 1Gi more.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub persistent_volume_claim_spec: Option<PersistentVolumeClaimSpec>,
    /// Labels for the volume claims. `app` and keys that start with `etcd_` are reserved. A change restarts nothing.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub claim_labels: BTreeMap<String, String>,
    /// Annotations for the volume claims. A change restarts nothing.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub claim_annotations: BTreeMap<String, String>,
    /// More containers. A member is in the client Service only while they are ready.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 10))]
    pub sidecars: Vec<Container>,
    /// More volumes, for `volumeMounts` and `sidecars`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 20))]
    pub volumes: Vec<Volume>,
    /// Where the etcd container mounts them.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 20))]
    pub volume_mounts: Vec<VolumeMount>,
    /// Replaces the default, which runs as user and group 1000 and meets Pod Security `restricted`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub security_context: Option<PodSecurityContext>,
    /// Replaces the containers' default, which drops all capabilities and makes the root file system read-only.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub container_security_context: Option<SecurityContext>,
    /// The pods' priority class.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub priority_class_name: Option<String>,
    /// The pods' service account. Its token is not mounted.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub service_account_name: Option<String>,
    /// Secrets for pulling the images.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub image_pull_secrets: Vec<LocalObjectReference>,
    /// Adds an init container with this image, which waits until the member's own name resolves. etcd does not need it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub busybox_image: Option<String>,
    /// Above 0, adds that init container and makes it fail, and start again, after this many lookups a second apart.
    #[serde(rename = "DNSTimeoutInSecond", skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 0))]
    pub dns_timeout_in_second: Option<i64>,
    /// Follows `.svc` in the members' names, as in `.cluster.local`. Unset, the short names work in any domain.
    #[serde(rename = "ClusterDomain", skip_serializing_if = "Option::is_none")]
    #[schemars(regex(pattern = r"^(\.?[a-z0-9]([-a-z0-9.]*[a-z0-9])?)?$"), length(max = 100))]
    pub cluster_domain: Option<String>,
}
