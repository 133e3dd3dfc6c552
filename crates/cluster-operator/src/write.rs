//! The changes that a plan can ask for.
//!
//! Each must be harmless if it lands late, after another operator has moved on: it either carries the revision that
//! it was decided on, repeats an intent that status records, or names a member whose name is never used again.

use std::{collections::BTreeMap, fmt};

use quorate_core::api::{MemberId, MemberStatus, RestoreProgress, SettingsRecord};

use crate::{
    observed::{Seen, VolumeMarks},
    reason::Reason,
    settings::Claim,
};

#[derive(Clone, Debug)]
pub enum Write {
    /// Creates the child, or replaces the revision `over`.
    Child {
        content: ChildContent,
        over: Option<Seen>,
    },
    CreateVolume {
        name: String,
        claim: Box<Claim>,
        marks: VolumeMarks,
        owned: bool,
        is_seed: bool,
    },
    MarkVolume {
        volume: Seen,
        marks: VolumeMarks,
        owned: bool,
    },
    GrowVolume {
        volume: Seen,
        bytes: u64,
    },
    DeleteVolume(Seen),
    CreatePod(Box<NewPod>),
    /// Makes the cluster the pod's owner, and gives it a member's labels.
    LabelPod {
        pod: Seen,
        voter: bool,
    },
    Gate {
        pod: Seen,
        open: bool,
    },
    DeletePod(Seen),
    EvictPod(Seen),
    /// A call to etcd, on the connection that was probed to the member `via`.
    Etcd {
        via: String,
        call: EtcdCall,
    },
}

#[derive(Clone, Debug)]
pub enum ChildContent {
    ClientService,
    PeerService,
    JoinList(BTreeMap<String, String>),
    Budget(i32),
}

#[derive(Clone, Debug)]
pub struct NewPod {
    pub member: MemberStatus,
    pub settings: SettingsRecord,
    /// Clones this restore's donor: as a one-off pod if the member has a volume, and otherwise before etcd starts.
    pub seed: Option<RestoreProgress>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum EtcdCall {
    AddLearner { peer_url: String },
    Promote(MemberId),
    Remove(MemberId),
    MoveLeader(MemberId),
    EnableDowngrade { minor: u64 },
    CancelDowngrade,
}

/// Why a write did not go through. In any of these cases it may have done so all the same.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum Refusal {
    #[error("the object had changed")]
    Stale,
    /// A refusal that is part of the normal course, such as etcd's wait after a membership change.
    #[error("{0}")]
    NotYet(String),
    #[error("{0}")]
    Failed(String),
}

impl Write {
    /// The reason that `Ready` gives while this write fails.
    pub fn failure_reason(&self) -> Reason {
        match self {
            Self::CreatePod(_) => Reason::PodRefused,
            Self::CreateVolume { .. } => Reason::VolumeRefused,
            Self::GrowVolume { .. } => Reason::VolumeGrowthRefused,
            Self::Etcd { .. } => Reason::EtcdCallFailed,
            _ => Reason::WriteRefused,
        }
    }
}

impl fmt::Display for Write {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Child { content: ChildContent::ClientService, .. } => write!(f, "write the client Service"),
            Self::Child { content: ChildContent::PeerService, .. } => write!(f, "write the peer Service"),
            Self::Child { content: ChildContent::JoinList(_), .. } => write!(f, "write the join list"),
            Self::Child { content: ChildContent::Budget(min), .. } => write!(f, "set the disruption budget to {min}"),
            Self::CreateVolume { name, .. } => write!(f, "create volume claim {name}"),
            Self::MarkVolume { volume, marks, .. } => {
                write!(f, "mark volume claim {} as {}", volume.name, marks.state.map_or("ours", |state| state.label()))
            }
            Self::GrowVolume { volume, .. } => write!(f, "grow volume claim {}", volume.name),
            Self::DeleteVolume(volume) => write!(f, "delete volume claim {}", volume.name),
            Self::CreatePod(pod) => write!(f, "create a pod for {}", pod.member.name),
            Self::LabelPod { pod, .. } => write!(f, "label pod {}", pod.name),
            Self::Gate { pod, open: true } => write!(f, "admit {} to the client Service", pod.name),
            Self::Gate { pod, open: false } => write!(f, "take {} out of the client Service", pod.name),
            Self::DeletePod(pod) => write!(f, "delete pod {}", pod.name),
            Self::EvictPod(pod) => write!(f, "evict pod {}", pod.name),
            Self::Etcd { call, .. } => match call {
                EtcdCall::AddLearner { peer_url } => write!(f, "add a learner at {peer_url}"),
                EtcdCall::Promote(id) => write!(f, "promote member {id}"),
                EtcdCall::Remove(id) => write!(f, "remove member {id}"),
                EtcdCall::MoveLeader(id) => write!(f, "move raft leadership to member {id}"),
                EtcdCall::EnableDowngrade { minor } => write!(f, "enable the downgrade to 3.{minor}"),
                EtcdCall::CancelDowngrade => write!(f, "cancel the downgrade"),
            },
        }
    }
}
