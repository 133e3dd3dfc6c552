//! Names, addresses, labels and annotations. Stored objects carry them, so none may change.

pub use quorate_core::api::CLIENT_PORT;
use quorate_core::api::MemberId;
use serde::Serialize;

pub const PEER_PORT: u16 = 2380;
pub const METRICS_PORT: u16 = 2381;

pub const ETCD_CONTAINER: &str = "etcd";
pub const DNS_CHECK_CONTAINER: &str = "check-dns";
pub const DATA_VOLUME: &str = "etcd-data";
pub const IMAGE_CHECK_CONTAINER: &str = "try-image";

/// The readiness gate that admits a pod to the client Service.
pub const GATE: &str = "etcd.database.coreos.com/serving";

pub const ZONE_LABEL: &str = "topology.kubernetes.io/zone";

pub mod label {
    pub const APP: &str = "app";
    pub const CLUSTER: &str = "etcd_cluster";
    pub const MEMBER: &str = "etcd_node";
    /// On everything that we make, even a seed pod, which must not match the cluster's selectors.
    pub const PART_OF: &str = "etcd.database.coreos.com/cluster";
    /// What the disruption budget selects.
    pub const VOTER: &str = "etcd.database.coreos.com/voter";
    pub const CLUSTER_ID: &str = "etcd.database.coreos.com/cluster-id";
    pub const MEMBER_ID: &str = "etcd.database.coreos.com/member-id";
    pub const STATE: &str = "etcd.database.coreos.com/state";
    /// On a pod that tries an image on the node of the member that it names.
    pub const IMAGE_CHECK_FOR: &str = "etcd.database.coreos.com/trial-for";
}

pub mod annotation {
    /// Without it, the cluster autoscaler keeps the node of a pod whose controller it does not know.
    pub const SAFE_TO_EVICT: &str = "cluster-autoscaler.kubernetes.io/safe-to-evict";
    pub const VERSION: &str = "etcd.version";
    pub const SETTINGS: &str = "etcd.database.coreos.com/settings";
    pub const TRUST: &str = "etcd.database.coreos.com/trust";
    /// A change to a pod makes the kubelet refresh its Secrets at once, not a minute later.
    pub const CERTIFICATES: &str = "etcd.database.coreos.com/certificates";
    /// When its kubelet was last told to look at it, in an outage.
    pub const WOKEN: &str = "etcd.database.coreos.com/woken";
    pub const PEER_URL: &str = "etcd.database.coreos.com/peer-url";
    pub const CLAIM_SHAPE: &str = "etcd.database.coreos.com/claim-shape";
    /// The class that was asked for. A webhook may have put another in the spec.
    pub const CLAIM_CLASS: &str = "etcd.database.coreos.com/claim-class";
    pub const APPLIED_RESTORES: &str = "etcd.database.coreos.com/applied-restores";
    pub const REVISION_FLOOR: &str = "etcd.database.coreos.com/revision-floor";
    /// On a volume: the cluster's `status.defaults`, as JSON.
    pub const DEFAULTS: &str = "etcd.database.coreos.com/defaults";
    /// On a volume that was made to receive a restore.
    pub const SEED: &str = "etcd.database.coreos.com/seed";
    /// On the pods and volumes of a cluster that coreos/etcd-operator made.
    pub const ADOPTED: &str = "etcd.database.coreos.com/adopted";
    /// On a volume of that operator: the user that wrote its data, as a number or `image`.
    pub const RAN_AS: &str = "etcd.database.coreos.com/ran-as";
    /// On a pod whose image was changed: how often etcd had restarted until then.
    pub const RESTARTS: &str = "etcd.database.coreos.com/restarts-before-image";
    /// On a pod: the names of the containers that come from `pod.sidecars`, joined by commas.
    pub const SIDECARS: &str = "etcd.database.coreos.com/sidecars";
    /// On a Service or a claim: what the spec has set there, so that it goes when it leaves the spec.
    pub const FROM_SPEC: &str = "etcd.database.coreos.com/from-spec";
}

/// The names that belong to one EtcdCluster.
#[derive(Clone, Debug)]
pub struct Names {
    pub cluster: String,
    pub namespace: String,
}

impl Names {
    pub fn client_service(&self) -> String {
        [&self.cluster, "-client"].concat()
    }

    pub fn join_list(&self) -> String {
        format!("{}-join", self.cluster)
    }

    pub fn network_policy(&self) -> String {
        format!("{}-quorate", self.cluster)
    }

    pub fn keyring(&self) -> String {
        format!("{}-quorate-tls", self.cluster)
    }

    pub fn auth_secret(&self) -> String {
        format!("{}-quorate-auth", self.cluster)
    }

    pub fn token_secret(&self) -> String {
        format!("{}-quorate-token", self.cluster)
    }

    pub fn kit_secret(&self) -> String {
        format!("{}-quorate-kit", self.cluster)
    }

    pub fn user_secret(&self, user: &str) -> String {
        format!("{}-user-{user}", self.cluster)
    }

    /// The Secret in which `TLS.auto` publishes a client certificate.
    pub fn client_secret(&self) -> String {
        format!("{}-client-tls", self.cluster)
    }

    pub fn selector(&self) -> String {
        [label::APP, "=etcd,", label::CLUSTER, "=", &self.cluster].concat()
    }

    /// The name that server certificates hold, whatever the cluster domain.
    pub fn short_host(&self, member: &str) -> String {
        [member, &self.cluster, &self.namespace, "svc"].join(".")
    }

    pub fn is_member_name(&self, name: &str) -> bool {
        name.strip_prefix(&self.cluster).is_some_and(|suffix| suffix.starts_with('-'))
    }

    /// The member of this cluster that a peer URL belongs to, or `None` if somebody else made it up.
    pub fn member_at<'a>(&self, peer_url: &'a str) -> Option<&'a str> {
        let host = host_of(peer_url);
        let (member, _) = host.split_once('.')?;
        let domain = host.strip_prefix(&self.short_host(member))?;
        (self.is_member_name(member) && (domain.is_empty() || domain.starts_with('.'))).then_some(member)
    }

    /// The EtcdCluster that gave a member this peer URL, as `<namespace>/<name>`, if that is not this one.
    pub fn other_cluster_at(&self, peer_url: &str) -> Option<String> {
        let mut labels = host_of(peer_url).split('.');
        let (member, cluster, namespace) = (labels.next()?, labels.next()?, labels.next()?);
        let is_other = (cluster != self.cluster || namespace != self.namespace)
            && labels.next()? == "svc"
            && member.strip_prefix(cluster)?.starts_with('-');
        is_other.then(|| format!("{namespace}/{cluster}"))
    }
}

pub fn host_of(url: &str) -> &str {
    let authority = url.split_once("://").map_or(url, |(_, rest)| rest);
    authority.rsplit_once(':').map_or(authority, |(host, _)| host)
}

/// A short name for a value, such as a member's settings or a set of CAs.
pub fn hash(value: &impl Serialize) -> String {
    let json = serde_json::to_vec(value).unwrap_or_default();
    hex::encode(&ring::digest::digest(&ring::digest::SHA256, &json).as_ref()[..6])
}

/// The ID of a set of CAs starts with `a` if the operator made them, and with `s` if they are the user's.
pub fn is_own_authority(id: &str) -> bool {
    id.starts_with('a')
}

/// The ID of the CAs in `clientCASecret` starts with `c`. They vouch for no peer.
pub fn is_client_authority(id: &str) -> bool {
    id.starts_with('c')
}

pub const ROOT: &str = "root";
/// A user is ours if it has the role of this prefix and its own name. So the data itself says which users we made.
pub const ROLE_PREFIX: &str = "quorate:";

pub fn role_of(user: &str) -> String {
    [ROLE_PREFIX, user].concat()
}

/// What a call to a member of a joined source goes by, in place of a pod's name.
pub fn source_member(id: MemberId) -> String {
    format!("source/{id}")
}

/// The pod and the namespace that a host name stands for, if it has the form of a StatefulSet's.
pub fn pod_at<'a>(host: &'a str, own_namespace: &'a str) -> Option<(&'a str, &'a str)> {
    match host.split('.').collect::<Vec<_>>()[..] {
        [pod, _] => Some((pod, own_namespace)),
        [pod, _, namespace] | [pod, _, namespace, "svc", ..] => Some((pod, namespace)),
        _ => None,
    }
}

pub fn seed_pod(member: &str) -> String {
    format!("{member}-seed")
}

/// The keys of the join list that hold a member's `--initial-cluster` and `--initial-cluster-state`.
pub fn join_keys(member: &str) -> [String; 2] {
    [[member, ".cluster"].concat(), [member, ".state"].concat()]
}

/// The key of the join list that holds `--initial-cluster-token`.
pub const TOKEN_KEY: &str = "token";

/// A join list without the member's own name: with data it starts as ever, and without it exits.
/// It cannot be empty, which etcd reads as "myself".
pub const NO_BLANK_START: &str = "sealed=http://sealed.invalid:2380";

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_our_own_peer_urls_name_a_member() {
        let names = Names { cluster: "db".into(), namespace: "prod".into() };
        assert_eq!(names.member_at("http://db-x7.db.prod.svc:2380"), Some("db-x7"));
        assert_eq!(names.member_at("https://db-x7.db.prod.svc.corp.test:2380"), Some("db-x7"));
        for foreign in ["http://10.0.0.1:2380", "http://db-x7.db.test.svc:2380", "http://web.db.prod.svc:2380", ""] {
            assert_eq!(names.member_at(foreign), None, "{foreign}");
        }
    }
}
