//! The spec of an EtcdCluster.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::{
    Affinity, EnvVar, LocalObjectReference, PersistentVolumeClaimSpec, PodSecurityContext, ResourceRequirements,
    SecurityContext, Toleration, TopologySpreadConstraint,
};
use k8s_openapi::api::networking::v1::NetworkPolicyPeer;
use k8s_openapi::apimachinery::pkg::api::resource::Quantity;
use kube::{CustomResource, KubeSchema, ResourceExt};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{DURATION_PATTERN, EtcdClusterStatus, EtcdVersion};

pub const DEFAULT_REPOSITORY: &str = "quay.io/coreos/etcd";
pub const CLIENT_PORT: u16 = 2379;

/// An etcd cluster.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, CustomResource, JsonSchema)]
#[kube(group = "etcd.database.coreos.com", version = "v1beta2", kind = "EtcdCluster", shortname = "etcd", namespaced)]
#[kube(status = "EtcdClusterStatus", derive = "PartialEq", doc = "An etcd cluster that Quorate runs.")]
#[kube(scale(
    spec_replicas_path = ".spec.size",
    status_replicas_path = ".status.size",
    label_selector_path = ".status.selector"
))]
#[kube(
    validation = Rule::new("oldSelf.hasValue() || self.metadata.name.matches('^[a-z]([-a-z0-9]{0,50}[a-z0-9])?$')").optional_old_self(true).message("metadata.name must start with a letter, hold only lower-case letters, digits and '-', and be at most 52 characters long"),
    validation = Rule::new("!(self.spec.?ephemeral.orValue(false) && self.spec.?pod.?persistentVolumeClaimSpec.hasValue())").message("spec.ephemeral is true, and spec.pod.persistentVolumeClaimSpec asks for volumes: remove one"),
    validation = Rule::new("!has(self.spec.allowFrom) || self.spec.allowFrom.all(peer, has(peer.ipBlock) != (has(peer.namespaceSelector) || has(peer.podSelector)))").message("each entry of spec.allowFrom needs either an ipBlock, or a namespaceSelector or podSelector"),
    validation = tls_is_fixed("peerSecret"),
    validation = tls_is_fixed("serverSecret"),
    printcolumn = r#"{"name":"Size","type":"integer","jsonPath":".spec.size"}"#,
    printcolumn = r#"{"name":"Healthy","type":"integer","jsonPath":".status.healthy"}"#,
    printcolumn = r#"{"name":"Version","type":"string","jsonPath":".status.currentVersion"}"#,
    printcolumn = r#"{"name":"Available","type":"string","jsonPath":".status.conditions[?(@.type==\"Available\")].status"}"#,
    printcolumn = r#"{"name":"State","type":"string","jsonPath":".status.conditions[?(@.type==\"Ready\")].reason"}"#,
    printcolumn = r#"{"name":"Age","type":"date","jsonPath":".metadata.creationTimestamp"}"#,
    printcolumn = r#"{"name":"Leader","type":"string","priority":1,"jsonPath":".status.members.details[?(@.role==\"Leader\")].name"}"#,
    printcolumn = r#"{"name":"Message","type":"string","priority":1,"jsonPath":".status.conditions[?(@.type==\"Ready\")].message"}"#
)]
#[serde(rename_all = "camelCase")]
pub struct EtcdClusterSpec {
    /// The number of voting members. Odd numbers tolerate the most failures for their cost.
    #[schemars(range(min = 1, max = 9))]
    pub size: i32,
    /// The image repository. The image is `<repository>:v<version>`. Defaults to `quay.io/coreos/etcd`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub repository: Option<String>,
    /// The etcd version: 3.4.0 or later, unless the cluster was adopted on an older one. Unset, a new cluster takes the
    /// operator's default and keeps it.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(regex(pattern = r"^(v*[0-9]+\.[0-9]+\.[0-9]+([-+][0-9A-Za-z.+-]+)?)?$"))]
    pub version: Option<String>,
    /// The whole image reference, in place of `repository`. `version` must say which etcd it holds.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub image: Option<String>,
    /// `true` runs members without volumes, so that losing most pods at once loses the data. Otherwise each gets a
    /// claim. A cluster that already runs without volumes keeps doing so until this is `false`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ephemeral: Option<bool>,
    /// NetworkPolicy peers that may reach the client port, beside this namespace and the operators. Unset, a new
    /// cluster admits only those two, unless it has TLS for both clients and peers.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 100))]
    pub allow_from: Option<Vec<NetworkPolicyPeer>>,
    /// Stops the operator from changing anything. Status is still kept true.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub paused: bool,
    /// Settings of the members' pods. A change is rolled out one member at a time.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pod: Option<PodPolicy>,
    /// Mutual TLS for peers and clients. It cannot be turned on or off on a running cluster.
    #[serde(rename = "TLS", skip_serializing_if = "Option::is_none")]
    pub tls: Option<TlsPolicy>,
    /// Turns on etcd's authentication. Removing this leaves it on.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub auth: Option<AuthPolicy>,
    /// Defragments on a schedule, as well as whenever enough space can be won back.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub defragment: Option<DefragmentPolicy>,
    /// Settings of etcd itself. A change is rolled out one member at a time.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub etcd: Option<EtcdSettings>,
    /// How long a member's node may be dead before the member is replaced. Defaults to `10m`.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(regex(pattern = DURATION_PATTERN))]
    pub replace_after: Option<String>,
    /// Whether volumes outlive their member and this EtcdCluster. Defaults to `Retain`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub volume_retention: Option<VolumeRetention>,
    /// How a new cluster gets its first data. It has no effect on one that has data, or finds its volumes.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub bootstrap: Option<BootstrapPolicy>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct BootstrapPolicy {
    /// Starts no member until an EtcdRestore supplies the data, so that no client sees an empty etcd.
    #[serde(default)]
    pub restore: bool,
}

/// Members and their clients would have to change scheme all at one moment.
fn tls_is_fixed(secret: &str) -> kube::core::Rule {
    let is_on = |object: &str| {
        format!(
            "({object}.spec.?TLS.?auto.hasValue() || {object}.spec.?TLS.?static.?member.?{secret}.orValue('') != '')"
        )
    };
    let message = format!(
        "spec.TLS: TLS (by auto, or by static.member.{secret}) cannot be added or removed: create a new EtcdCluster with the TLS you want, \
         and restore a backup of this one into it"
    );
    kube::core::Rule::new(format!("{} == {}", is_on("self"), is_on("oldSelf"))).message(message.as_str())
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum VolumeRetention {
    #[default]
    Retain,
    Delete,
}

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

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct AuthPolicy {
    /// A Secret whose key `password` is the password of etcd's user `root`, of at most 72 bytes. A change is followed.
    #[schemars(length(min = 1))]
    pub root_secret: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct DefragmentPolicy {
    /// A cron expression of five fields, or a name such as `@weekly`.
    #[schemars(length(min = 1, max = 200))]
    pub schedule: String,
    /// A zone of the IANA database, such as `Europe/Berlin`. Defaults to UTC.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub time_zone: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct AutoTls {
    /// How long each certificate is valid, from `1m` on. Defaults to `8760h`, a year. The CAs last ten times as long.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(regex(pattern = DURATION_PATTERN))]
    pub lifetime: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, KubeSchema)]
#[x_kube(validation = Rule::new("!(has(self.auto) && has(self.static))").message("set auto or static, not both"))]
pub struct TlsPolicy {
    /// Certificates that the operator issues and renews. Clients get theirs from the Secret `<cluster>-client-tls`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub auto: Option<AutoTls>,
    /// Certificates that you provide, in Secrets of this namespace. The keys of `kubernetes.io/tls` work too.
    #[serde(rename = "static", skip_serializing_if = "Option::is_none")]
    pub static_: Option<StaticTls>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, KubeSchema)]
#[x_kube(validation = Rule::new("(has(self.operatorSecret) && size(self.operatorSecret) > 0) == (has(self.member) && has(self.member.serverSecret) && size(self.member.serverSecret) > 0)").message("operatorSecret and member.serverSecret must be set together"))]
#[serde(rename_all = "camelCase")]
pub struct StaticTls {
    /// The members' certificates.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub member: Option<MemberTls>,
    /// The operator's client certificate: `etcd-client.crt`, `etcd-client.key` and `etcd-client-ca.crt`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub operator_secret: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct MemberTls {
    /// Turns on mutual TLS between members: `peer.crt`, `peer.key` and `peer-ca.crt`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub peer_secret: Option<String>,
    /// Turns on mutual TLS for clients: `server.crt`, `server.key` and `server-ca.crt`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub server_secret: Option<String>,
}

/// coreos/etcd-operator stored unset strings as empty ones.
fn given(text: &Option<String>) -> Option<&str> {
    text.as_deref().filter(|text| !text.is_empty())
}

impl EtcdClusterSpec {
    pub fn requested_version(&self) -> Option<EtcdVersion> {
        given(&self.version).map(EtcdVersion::from)
    }

    /// The image that members of this version run.
    pub fn image_for(&self, version: &EtcdVersion) -> String {
        match given(&self.image) {
            Some(image) => image.to_owned(),
            None => format!("{}:v{version}", given(&self.repository).unwrap_or(DEFAULT_REPOSITORY)),
        }
    }

    pub fn bootstraps_from_restore(&self) -> bool {
        self.bootstrap.as_ref().is_some_and(|bootstrap| bootstrap.restore)
    }

    pub fn secures_peers(&self) -> bool {
        self.tls.as_ref().is_some_and(TlsPolicy::secures_peers)
    }

    pub fn secures_clients(&self) -> bool {
        self.tls.as_ref().is_some_and(TlsPolicy::secures_clients)
    }

    pub fn client_scheme(&self) -> &'static str {
        if self.secures_clients() { "https" } else { "http" }
    }
}

impl TlsPolicy {
    pub fn secures_peers(&self) -> bool {
        self.auto.is_some() || self.peer_secret().is_some()
    }

    pub fn secures_clients(&self) -> bool {
        self.auto.is_some() || self.server_secret().is_some()
    }

    pub fn peer_secret(&self) -> Option<&str> {
        given(&self.static_.as_ref()?.member.as_ref()?.peer_secret)
    }

    pub fn server_secret(&self) -> Option<&str> {
        given(&self.static_.as_ref()?.member.as_ref()?.server_secret)
    }

    pub fn operator_secret(&self) -> Option<&str> {
        given(&self.static_.as_ref()?.operator_secret)
    }
}

impl EtcdCluster {
    /// Where clients reach one member, under the name that its certificate holds.
    pub fn client_url(&self, member: &str) -> String {
        let (scheme, namespace) = (self.spec.client_scheme(), self.namespace().unwrap_or_default());
        format!("{scheme}://{member}.{}.{namespace}.svc:{CLIENT_PORT}", self.name_any())
    }

    /// The etcd version that members run, or that a cluster with no members yet will start with.
    pub fn running_version(&self) -> EtcdVersion {
        let status = self.status.as_ref();
        let running = status.map(|status| status.current_version.clone()).filter(|version| !version.is_empty());
        // The cluster operator's default when it first saw the cluster, which need not be this program's.
        let planned = status.and_then(|status| status.settings.last()).map(|settings| settings.value.version.clone());
        running.or(self.spec.requested_version()).or(planned).unwrap_or_else(EtcdVersion::for_new_clusters)
    }

    /// The version that restored members run. They join as learners, so a cluster too old for that takes its spec's.
    pub fn restored_version(&self) -> EtcdVersion {
        let running = self.running_version();
        self.spec.requested_version().filter(|_| !running.has_learners()).unwrap_or(running)
    }
}
