//! The spec of an EtcdCluster.

use k8s_openapi::api::networking::v1::NetworkPolicyPeer;
use kube::{CustomResource, KubeSchema, ResourceExt};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{
    AuthPolicy, ClientCertificates, ClusterDefaults, DURATION_PATTERN, EtcdClusterStatus, EtcdSettings, EtcdVersion,
    JoinPolicy, NAME_PATTERN, PodPolicy, RecoveryPolicy, ServicePolicy, UserPolicy,
};

pub const DEFAULT_REPOSITORY: &str = "quay.io/coreos/etcd";
pub const CLIENT_PORT: u16 = 2379;

/// An etcd cluster.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, CustomResource, JsonSchema)]
#[kube(group = "etcd.database.coreos.com", version = "v1beta2", kind = "EtcdCluster", shortname = "etcd", namespaced)]
// Deleting a CRD deletes all its objects.
#[kube(annotation("argocd.argoproj.io/sync-options", "Prune=false,Delete=false"))]
#[kube(annotation("kustomize.toolkit.fluxcd.io/prune", "disabled"))]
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
    validation = Rule::new("self.spec.size != 0 || !self.spec.?ephemeral.orValue(false)").message("spec.size: 0 stops the members, which would lose their data with spec.ephemeral"),
    validation = Rule::new("self.spec.?TLS.?auto.?clientCertificates.orValue('') != 'Optional' || has(self.spec.auth)").message("spec.TLS.auto.clientCertificates: Optional would let anybody in without spec.auth"),
    validation = Rule::new("!(self.spec.?bootstrap.?restore.orValue(false) && self.spec.?bootstrap.?join.hasValue())").message("spec.bootstrap: set restore or join, not both"),
    validation = Rule::new("oldSelf.?status.?join.?phase.orValue('') != 'Joined' || !oldSelf.spec.?bootstrap.?join.hasValue() || self.spec.?bootstrap.?join.hasValue()").message("spec.bootstrap.join must stay while the source has members: set takeOver, or spec.size: 0 to go back"),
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
    /// The number of voting members. Odd numbers tolerate the most failures for their cost. 0 stops the members, and
    /// keeps their volumes.
    #[schemars(range(min = 0, max = 9))]
    pub size: i32,
    /// The image repository. The image is `<repository>:v<version>`. Defaults to `quay.io/coreos/etcd`.
    /// With `registry.k8s.io/etcd`, a version such as `3.5.21-0` is the whole tag.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub repository: Option<String>,
    /// The etcd version: 3.4.16 or later, unless the cluster was adopted on an older one. Unset, a new cluster takes the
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
    /// Settings of the client Service.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub service: Option<ServicePolicy>,
    /// Puts the cluster's CAs, token key and passwords in its backups, encrypted.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub recovery: Option<RecoveryPolicy>,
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
    /// A running etcd that the members join, with no downtime. It has no effect once that one's own members are out.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub join: Option<JoinPolicy>,
}

/// Forbids turning TLS on or off, since all members and clients would have to change scheme at the same moment.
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

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct DefragmentPolicy {
    /// A schedule as a CronJob takes it, such as `30 2 * * 0` or `@weekly`.
    #[schemars(length(min = 1, max = 200))]
    pub schedule: String,
    /// A zone of the IANA database, such as `Europe/Berlin`. Defaults to UTC.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub time_zone: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct AutoTls {
    /// How long each certificate is valid, from `1m` on. Defaults to `8760h`, a year. The CAs last ten times as long.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(regex(pattern = DURATION_PATTERN))]
    pub lifetime: Option<String>,
    /// More DNS names and IP addresses for the servers' certificate. A load balancer's are added anyway.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 50), inner(length(max = 253)))]
    pub extra_names: Vec<String>,
    /// A Secret whose key `ca.crt` holds more CAs whose clients are let in. With `auth`, such a certificate logs in as
    /// the user in its common name, even `root`.
    #[serde(rename = "clientCASecret", skip_serializing_if = "Option::is_none")]
    #[schemars(regex(pattern = NAME_PATTERN), length(max = 253))]
    pub client_ca_secret: Option<String>,
    /// With `Optional`, clients are not asked for a certificate, and `auth` is needed. Defaults to `Required`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub client_certificates: Option<ClientCertificates>,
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

    /// Whether `image` names the members' image, whatever their version.
    pub fn has_own_image(&self) -> bool {
        given(&self.image).is_some()
    }

    /// The image that members of this version run.
    pub fn image_for(&self, version: &EtcdVersion) -> String {
        match given(&self.image) {
            Some(image) => image.to_owned(),
            None => {
                let prefix = if self.uses_kubernetes_registry() && version.has_build_number() { "" } else { "v" };
                format!("{}:{prefix}{version}", given(&self.repository).unwrap_or(DEFAULT_REPOSITORY))
            }
        }
    }

    /// Whether the members' images are those that Kubernetes publishes, there or in a mirror that keeps the path.
    pub fn uses_kubernetes_registry(&self) -> bool {
        let repository = given(&self.repository).filter(|_| !self.has_own_image());
        repository.is_some_and(|name| ["registry.k8s.io/etcd", "k8s.gcr.io/etcd"].iter().any(|end| name.ends_with(end)))
    }

    pub fn bootstraps_from_restore(&self) -> bool {
        self.bootstrap.as_ref().is_some_and(|bootstrap| bootstrap.restore)
    }

    pub fn join(&self) -> Option<&JoinPolicy> {
        self.bootstrap.as_ref()?.join.as_ref()
    }

    pub fn users(&self) -> &[UserPolicy] {
        self.auth.as_ref().map_or(&[], |auth| &auth.users)
    }

    pub fn auto_tls(&self) -> Option<&AutoTls> {
        self.tls.as_ref()?.auto.as_ref()
    }

    pub fn requires_client_certificates(&self) -> bool {
        let asked = self.auto_tls().and_then(|auto| auto.client_certificates);
        self.secures_clients() && asked != Some(ClientCertificates::Optional)
    }

    /// Whether a NetworkPolicy keeps strangers out. etcd's authentication does not cover raft messages, so only
    /// certificates on both ports make that needless.
    pub fn wants_network_policy(&self, defaults: &ClusterDefaults) -> bool {
        let has_open_port = !self.secures_peers() || !self.requires_client_certificates();
        self.allow_from.is_some() || (defaults.network_policy && has_open_port)
    }

    pub fn secures_peers(&self) -> bool {
        self.tls.as_ref().is_some_and(TlsPolicy::secures_peers)
    }

    pub fn secures_clients(&self) -> bool {
        self.tls.as_ref().is_some_and(TlsPolicy::secures_clients)
    }

    pub fn uses_tls(&self) -> bool {
        self.secures_peers() || self.secures_clients()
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

    /// The client URLs of its voters.
    pub fn voter_urls(&self) -> Vec<String> {
        let members = self.status.iter().flat_map(|status| &status.members.details);
        members.filter(|member| member.takes_clients()).map(|member| self.client_url(&member.name)).collect()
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
