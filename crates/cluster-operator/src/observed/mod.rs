//! Everything that one pass knows, as plain data.

use std::collections::{BTreeMap, BTreeSet};

use jiff::Timestamp;
use k8s_openapi::api::networking::v1::NetworkPolicyPeer;
use kube::ResourceExt;
use quorate_core::api::{AppliedRestore, ClusterDefaults, ClusterId, EtcdCluster, MemberId};

use crate::{names::Names, reason::Finding};

mod etcd;
mod restores;
mod secrets;

pub use etcd::*;
pub use restores::*;
pub use secrets::*;

/// The EtcdCluster is read first. The rest is no older, but is not of one instant.
#[derive(Clone, Debug)]
pub struct Observed {
    pub now: Timestamp,
    /// The seed of any name or token that this pass makes up.
    pub entropy: u64,
    pub cluster: EtcdCluster,
    /// What is wrong with a Secret that the spec names.
    pub secret_problem: Option<String>,
    /// Why the members could not be asked: for want of a client certificate, or of a password.
    pub blind: Option<Finding>,
    /// The user's certificates, if they passed the checks.
    pub given_certificates: Option<GivenCertificates>,
    pub keyring: Child<KeyringView>,
    /// The client certificate of `TLS.auto`.
    pub published: Child<()>,
    pub wanted_password: Option<Password>,
    pub vault: Child<Vault>,
    /// Root's password in the donor of `status.restore`.
    pub donor_password: Option<Password>,
    /// The EtcdBackup that reads each member. Looked for only once a defragmentation is announced.
    pub snapshotted: Option<BTreeMap<MemberId, String>>,
    pub operator_namespace: String,
    /// The namespaces of the installs that serve this namespace's EtcdBackups. `None` if those could not be listed.
    pub backup_operators: Option<BTreeSet<String>>,
    pub network_policy: Child<ClientPeers>,
    pub zones: Zones,
    /// What ResourceQuotas leave for volume claims. Looked for only during a restore, and `None` if that failed.
    pub claim_quotas: Option<Vec<ClaimQuota>>,
    pub pods: BTreeMap<String, PodView>,
    pub volumes: BTreeMap<String, VolumeView>,
    /// By the name of the member whose node they run on.
    pub trials: BTreeMap<String, Trial>,
    /// By pod name, for each pod whose etcd is running.
    pub probes: BTreeMap<String, Result<Answer, String>>,
    /// By pod name, for members that answered only on their metrics port. Looked for only during an outage.
    pub positions: BTreeMap<String, Position>,
    pub client_service: Child<()>,
    pub peer_service: Child<()>,
    pub join_list: Child<BTreeMap<String, String>>,
    /// The disruption budget's `minAvailable`.
    pub budget: Child<i32>,
    /// `None` if the EtcdRestores could not be listed.
    pub offers: Option<Vec<Offer>>,
    pub survivor_asks: Option<Vec<SurvivorAsk>>,
    /// The restores of this cluster that coreos/etcd-operator finished.
    pub old_restores: Vec<AppliedRestore>,
}

impl Observed {
    pub fn names(&self) -> Names {
        Names { cluster: self.cluster.name_any(), namespace: self.cluster.namespace().unwrap_or_default() }
    }
}

/// Who may reach the client port. `None` is everybody.
pub type ClientPeers = Option<Vec<NetworkPolicyPeer>>;

/// Empty where nodes have no zone labels, or may not be read.
#[derive(Clone, Debug, Default)]
pub struct Zones {
    /// For the nodes that members run on.
    pub by_node: BTreeMap<String, String>,
    /// Whether the Kubernetes cluster has more than one zone.
    pub are_several: bool,
}

/// One limit of one ResourceQuota.
#[derive(Clone, Debug)]
pub struct ClaimQuota {
    pub name: String,
    /// The storage class that it is limited to.
    pub class: Option<String>,
    /// Whether it counts bytes. Otherwise it counts claims.
    pub counts_bytes: bool,
    pub left: u64,
}

/// One revision of one object. A write that carries it cannot hit a later revision, or a successor of the same name.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Seen {
    pub name: String,
    pub uid: String,
    pub version: String,
}

/// An object of which each cluster has exactly one.
#[derive(Clone, Debug, Default, PartialEq)]
pub enum Child<T> {
    #[default]
    Missing,
    /// Its name is taken by something that is not ours to change.
    Foreign,
    Present {
        seen: Seen,
        value: T,
        /// Whether the owner and all that we set, other than `value`, are as they should be.
        intact: bool,
        terminating: bool,
    },
}

impl<T> Child<T> {
    pub fn value(&self) -> Option<&T> {
        match self {
            Self::Present { value, .. } => Some(value),
            Self::Missing | Self::Foreign => None,
        }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Owner {
    #[default]
    ThisCluster,
    Nobody,
    /// An earlier EtcdCluster of this name. The garbage collector is about to take the object.
    Predecessor,
}

#[derive(Clone, Debug, Default)]
pub struct PodView {
    pub seen: Seen,
    pub owner: Owner,
    pub created: Timestamp,
    pub terminating_since: Option<Timestamp>,
    pub node: Option<String>,
    pub scheduled: Option<Timestamp>,
    /// Set if coreos/etcd-operator made it. Such a pod is never restarted by its kubelet, and has no gate.
    pub inherited: Option<RanAs>,
    /// Whether it says that its cluster was adopted.
    pub adopted: bool,
    /// The hash of its settings. Empty on a pod that we neither made nor have adopted.
    pub settings: String,
    pub version: String,
    pub peer_url: String,
    pub trust: String,
    /// The certificates that its kubelet was last told of.
    pub certificates: String,
    pub has_volume: bool,
    /// Whether it has the labels that the Services select.
    pub labelled: bool,
    pub labelled_voter: bool,
    /// How far its copy of a donor has come, if it makes one.
    pub seed: Option<SeedState>,
    pub state: PodState,
    /// When its etcd process started, if that is running.
    pub running_since: Option<Timestamp>,
    /// Whether its etcd was last stopped for want of memory, even if it is running again.
    pub was_out_of_memory: bool,
    /// Whether its etcd last exited on a full disk, even if it is running again.
    pub was_out_of_space: bool,
    pub gate_open: bool,
    pub ready: bool,
}

impl PodView {
    pub fn is_seeding(&self) -> bool {
        self.seed.as_ref().is_some_and(|seed| *seed != SeedState::Done)
    }
}

/// The user that a member of coreos/etcd-operator ran as.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RanAs {
    /// Whichever its image names: root, in etcd's own.
    Image,
    User(i64),
}

impl From<Option<i64>> for RanAs {
    fn from(user: Option<i64>) -> Self {
        user.map_or(Self::Image, Self::User)
    }
}

/// A pod that shows whether a node can run an image.
#[derive(Clone, Debug)]
pub struct Trial {
    pub seen: Seen,
    pub image: String,
    /// `None` while it is under way.
    pub outcome: Option<Result<(), String>>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum SeedState {
    Copying,
    /// The tool left a partial data directory, so another try on the same storage cannot work.
    Spoiled,
    Done,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub enum PodState {
    #[default]
    Starting,
    Running,
    /// No node takes it.
    Unschedulable {
        message: String,
        /// Its volume ties it to a node that is gone, or dead without having been cordoned.
        stranded: bool,
    },
    /// Its image or configuration keeps it from starting.
    Blocked(String),
    Crashing {
        cause: Crash,
        message: String,
    },
    /// The kubelet has ended it, and will not start it again.
    Finished,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Crash {
    DataGone,
    DataCorrupt,
    /// Its data differs from some other member's. Either may be the wrong one.
    Inconsistent,
    /// It has no data yet, and may not join at its version.
    TurnedAway,
    Other,
}

#[derive(Clone, Debug, Default)]
pub struct VolumeView {
    pub seen: Seen,
    pub owner: Owner,
    pub terminating: bool,
    pub binding: Binding,
    pub marks: VolumeMarks,
    pub is_seed: bool,
    pub class: Option<String>,
    /// A hash of the claim spec that it was made from, without size and class.
    pub shape: String,
    pub requested_bytes: u64,
    pub capacity_bytes: u64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Binding {
    #[default]
    Pending,
    Bound,
    Lost,
}

/// What a volume says about itself: enough to rebuild a lost status.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct VolumeMarks {
    /// `None` on a volume that we did not make.
    pub state: Option<VolumeState>,
    pub cluster_id: Option<ClusterId>,
    pub member_id: Option<MemberId>,
    pub peer_url: String,
    pub version: String,
    pub applied_restores: Vec<AppliedRestore>,
    /// A revision that the cluster has reached, coarse enough to change rarely. A later restore must start above it.
    pub revision_floor: i64,
    pub adopted: bool,
    /// Absent if the cluster has only what it ran with.
    pub defaults: Option<ClusterDefaults>,
    /// Set if coreos/etcd-operator made it.
    pub ran_as: Option<RanAs>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum VolumeState {
    Joining,
    Active,
    Retired,
}

impl VolumeState {
    pub const ALL: [Self; 3] = [Self::Joining, Self::Active, Self::Retired];

    pub fn label(self) -> &'static str {
        match self {
            Self::Joining => "joining",
            Self::Active => "active",
            Self::Retired => "retired",
        }
    }
}
