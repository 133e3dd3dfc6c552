//! What decisions may know of a pod.

use std::time::Duration;

use jiff::Timestamp;
use quorate_core::{
    api::{EtcdVersion, StagedSnapshot},
    reason::Finding,
};

use super::object::{ObjectId, Owner};
use crate::resources::RanAs;

/// A pod's grace period, and time for its kubelet to report. A pod that takes longer to stop is stuck.
pub const STOP_TIME: Duration = Duration::from_secs(45);

#[derive(Clone, Debug, Default)]
pub struct PodView {
    pub object: ObjectId,
    pub owner: Owner,
    pub created: Timestamp,
    pub terminating_since: Option<Timestamp>,
    pub node: Option<String>,
    /// Read only for a seed that has finished, because Kubernetes no longer updates the status of such a pod.
    pub is_on_lost_node: bool,
    /// Whether its node is known to be ready and not cordoned. Read only for a pod that is admitted and backed off.
    pub is_on_open_node: bool,
    pub scheduled: Option<Timestamp>,
    /// Set if coreos/etcd-operator made it. Such a pod is never restarted by its kubelet, and has no gate.
    pub inherited: Option<RanAs>,
    /// Whether it says that its cluster was adopted.
    pub adopted: bool,
    /// The hash of its settings. Empty on a pod that we neither made nor have adopted.
    pub settings: String,
    pub version: EtcdVersion,
    pub peer_url: String,
    pub trust: String,
    /// The certificates that its kubelet was last told of.
    pub certificates: String,
    pub has_volume: bool,
    /// Whether it has the labels that the Services select.
    pub labelled: bool,
    pub labelled_voter: bool,
    /// How far it has come with a restore's data, if it is a seed.
    pub seed: Option<SeedState>,
    pub state: PodState,
    /// When its etcd process started, if that is running.
    pub running_since: Option<Timestamp>,
    /// When its etcd process ended, if the kubelet has yet to start it again.
    pub exited: Option<Timestamp>,
    /// Whether the kubelet says that it holds back its etcd, as opposed to being slow to start it.
    pub is_backed_off: bool,
    /// Whether its etcd was last stopped for want of memory, even if it is running again.
    pub was_out_of_memory: bool,
    /// Whether its etcd last exited on a full disk, even if it is running again.
    pub was_out_of_space: bool,
    /// Whether its etcd has exited before, even if it is running again.
    pub has_exited: bool,
    /// Whether it does not tell the cluster autoscaler if it may be evicted.
    pub is_silent_on_eviction: bool,
    /// A container from `pod.sidecars` that keeps it from being ready.
    pub unready_sidecar: Option<UnreadySidecar>,
    pub gate_open: bool,
    pub ready: bool,
}

impl PodView {
    pub fn is_seeding(&self) -> bool {
        self.seed.as_ref().is_some_and(|seed| !matches!(seed, SeedState::Done(_)))
    }

    pub fn seed_failure(&self) -> Option<&Finding> {
        if let Some(SeedState::Failed(finding)) = &self.seed { Some(finding) } else { None }
    }

    pub fn staged(&self) -> Option<&StagedSnapshot> {
        if let Some(SeedState::Done(staged)) = &self.seed { staged.as_ref() } else { None }
    }

    /// Whether it is known not to work, as opposed to being slow.
    pub fn is_broken(&self) -> bool {
        matches!(self.state, PodState::Blocked(_) | PodState::Crashing { .. })
    }

    /// Whether etcd exits because its data is that of a later minor version.
    pub fn is_older_than_its_data(&self) -> bool {
        let signs = [r#".0" is not supported"#, "lower than determined cluster version"];
        matches!(&self.state, PodState::Crashing { message, .. } if signs.iter().any(|sign| message.contains(sign)))
    }
}

#[derive(Clone, Debug)]
pub struct UnreadySidecar {
    pub message: String,
    /// Whether it is known not to work, as opposed to being slow.
    pub has_failed: bool,
}

/// A pod that shows whether a node can run an image.
#[derive(Clone, Debug)]
pub struct ImageCheck {
    pub object: ObjectId,
    pub image: String,
    /// `None` while it is under way.
    pub outcome: Option<Result<(), String>>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum SeedState {
    Working,
    /// It may have left a partial data directory, so another try on the same storage cannot work.
    Failed(Finding),
    Done(Option<StagedSnapshot>),
}

#[derive(Clone, Debug, Default, PartialEq)]
pub enum PodState {
    #[default]
    Starting,
    Running,
    /// No node takes it.
    Unschedulable {
        message: String,
        /// Its volume ties it to nodes that are all gone, or dead without having been cordoned.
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
