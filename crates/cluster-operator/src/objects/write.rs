//! The changes that a plan can ask for.
//!
//! Each must be harmless if it lands late, after another lease holder has moved on: it carries the resourceVersion
//! that it was decided on, repeats an intent that status records, or names a member whose name is never used again.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
};

use quorate_core::{
    api::{MemberId, MemberSettings, SettingsRecord},
    reason::Reason,
};

use crate::{
    observe::{Alarm, ObjectId, Password, RootPasswords},
    resources::{ClaimRecord, NewPod, network_policy::ClientPeers},
    settings::{ClaimTemplate, access::Grant},
    tls::{CertificateSpec, KeyringStep},
};

#[derive(Clone, Debug)]
pub enum Write {
    /// Creates the child, or replaces `over`.
    Child {
        content: ChildContent,
        over: Option<ObjectId>,
    },
    CreateVolume {
        name: String,
        claim: Box<ClaimTemplate>,
        record: ClaimRecord,
        owned: bool,
        is_seed: bool,
    },
    LabelVolume {
        volume: ObjectId,
        record: ClaimRecord,
        owned: bool,
    },
    /// Sets the request, which is lower than before if an expansion has failed.
    GrowVolume {
        volume: ObjectId,
        bytes: u64,
    },
    DeleteVolume(ObjectId),
    DeleteNetworkPolicy(ObjectId),
    DeleteSecret(ObjectId),
    /// Puts the finalizer of a joined cluster on the EtcdCluster, or takes it off.
    Finalizer(bool),
    CreatePod(Box<NewPod>),
    /// Makes the cluster the pod's owner, and gives it a member's labels.
    LabelPod {
        pod: ObjectId,
        voter: bool,
    },
    /// Says on a pod of coreos/etcd-operator which settings it counts as running. If it also gets their image, the
    /// kubelet restarts etcd and keeps the pod's storage.
    SetPodSettings {
        pod: ObjectId,
        settings: Box<SettingsRecord>,
        changes_image: bool,
    },
    CreateImageCheck {
        member: String,
        node: String,
        settings: Box<MemberSettings>,
    },
    DeleteImageCheck(ObjectId),
    Gate {
        pod: ObjectId,
        open: bool,
    },
    /// Tells the pod's kubelet of new certificates.
    RefreshPod {
        pod: ObjectId,
        certificates: String,
    },
    /// Tells the cluster autoscaler that it may evict the pod.
    AllowEviction(ObjectId),
    DeletePod(ObjectId),
    /// Deletes it with next to no grace. A raft leader whose peers stop with it spends 7 s on handing over to them.
    KillPod(ObjectId),
    EvictPod(ObjectId),
    /// A call to etcd, on the connection that was probed to the member `via`.
    Etcd {
        via: String,
        call: EtcdCall,
    },
    /// Calls about one user, in their order. One that lands late is undone by the next reconcile.
    User {
        via: String,
        name: String,
        calls: Vec<UserCall>,
    },
}

#[derive(Clone, Debug)]
pub enum ChildContent {
    ClientService,
    PeerService,
    JoinList(BTreeMap<String, String>),
    Budget(i32),
    NetworkPolicy(ClientPeers),
    /// `trusts` are those that members' settings use. Without a `spec`, certificates are the user's.
    Keyring {
        step: KeyringStep,
        spec: Option<CertificateSpec>,
        trusts: BTreeSet<String>,
    },
    ClientSecret,
    AuthSecret(RootPasswords),
    TokenKey,
    UserSecret(String),
    Kit,
}

/// The role is the user's own, and the password that of its Secret.
#[derive(Clone, Debug, PartialEq)]
pub enum UserCall {
    AddRole,
    Grant(Grant),
    Revoke(Grant),
    AddUser,
    SetPassword,
    GrantRole,
    RevokeRole(String),
    DeleteUser,
    DeleteRole,
}

#[derive(Clone, Debug, PartialEq)]
pub enum EtcdCall {
    AddLearner {
        peer_url: String,
    },
    Promote(MemberId),
    Remove(MemberId),
    MoveLeader(MemberId),
    EnableDowngrade {
        minor: u64,
    },
    CancelDowngrade,
    /// Adds raft entries that change nothing: the next of so many that are still needed.
    PadLog(u64),
    EnableAuth(Password),
    SetPassword(Password),
    Compact(i64),
    Defragment,
    Disarm(Alarm),
}

/// The order of a reconcile's writes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Turn {
    /// It may be all that restricts a Service.
    Policy,
    /// Clients wait for it.
    Access,
    Other,
    /// A call to a member that has just been cut off takes its whole deadline.
    Member,
}

impl Write {
    pub fn turn(&self) -> Turn {
        match self {
            Self::Child { content: ChildContent::NetworkPolicy(_), .. } => Turn::Policy,
            Self::Child { content: ChildContent::PeerService | ChildContent::ClientService, .. }
            | Self::Gate { open: true, .. } => Turn::Access,
            Self::Etcd { .. } | Self::User { .. } => Turn::Member,
            _ => Turn::Other,
        }
    }

    /// The reason that `Ready` gives while this write fails.
    pub fn failure_reason(&self) -> Reason {
        match self {
            Self::CreatePod(_) | Self::CreateImageCheck { .. } => Reason::PodRefused,
            Self::CreateVolume { .. } => Reason::VolumeRefused,
            Self::GrowVolume { .. } => Reason::VolumeGrowthRefused,
            Self::Etcd { .. } | Self::User { .. } => Reason::EtcdCallFailed,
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
            Self::Child { content: ChildContent::Keyring { step, .. }, .. } => {
                write!(f, "write the certificates ({step:?})")
            }
            Self::Child { content: ChildContent::ClientSecret, .. } => write!(f, "publish the client certificate"),
            Self::Child { content: ChildContent::AuthSecret(_), .. } => write!(f, "record root's password"),
            Self::Child { content: ChildContent::NetworkPolicy(_), .. } => write!(f, "write the NetworkPolicy"),
            Self::Child { content: ChildContent::TokenKey, .. } => write!(f, "write the token key"),
            Self::Child { content: ChildContent::UserSecret(user), .. } => write!(f, "write the Secret of user {user}"),
            Self::Child { content: ChildContent::Kit, .. } => write!(f, "encrypt the Secrets for the recovery kit"),
            Self::DeleteSecret(secret) => write!(f, "delete Secret {}", secret.name),
            Self::Finalizer(true) => write!(f, "add the finalizer"),
            Self::Finalizer(false) => write!(f, "remove the finalizer"),
            Self::User { name, calls, .. } if calls.contains(&UserCall::DeleteRole) => write!(f, "remove user {name}"),
            Self::User { name, .. } => write!(f, "set up user {name}"),
            Self::DeleteNetworkPolicy(_) => write!(f, "delete the NetworkPolicy"),
            Self::RefreshPod { pod, .. } => write!(f, "refresh the certificates of {}", pod.name),
            Self::AllowEviction(pod) => write!(f, "mark pod {} as safe to evict", pod.name),
            Self::CreateVolume { name, .. } => write!(f, "create volume claim {name}"),
            Self::LabelVolume { volume, record, .. } => {
                write!(
                    f,
                    "label volume claim {} as {}",
                    volume.name,
                    record.state.map_or("ours", |state| state.label())
                )
            }
            Self::GrowVolume { volume, .. } => write!(f, "grow volume claim {}", volume.name),
            Self::DeleteVolume(volume) => write!(f, "delete volume claim {}", volume.name),
            Self::CreatePod(pod) => write!(f, "create a pod for {}", pod.member.name),
            Self::LabelPod { pod, .. } => write!(f, "label pod {}", pod.name),
            Self::SetPodSettings { pod, changes_image: false, .. } => write!(f, "adopt pod {}", pod.name),
            Self::SetPodSettings { pod, settings, .. } => {
                write!(f, "give pod {} the image {}", pod.name, settings.value.image)
            }
            Self::CreateImageCheck { node, settings, .. } => {
                write!(f, "try the image {} on node {node}", settings.image)
            }
            Self::Gate { pod, open: true } => write!(f, "admit {} to the client Service", pod.name),
            Self::Gate { pod, open: false } => write!(f, "take {} out of the client Service", pod.name),
            Self::DeletePod(pod) | Self::DeleteImageCheck(pod) => write!(f, "delete pod {}", pod.name),
            Self::KillPod(pod) => write!(f, "delete pod {} at once", pod.name),
            Self::EvictPod(pod) => write!(f, "evict pod {}", pod.name),
            Self::Etcd { via, call } => match call {
                EtcdCall::EnableAuth(_) => write!(f, "turn on authentication"),
                EtcdCall::SetPassword(_) => write!(f, "change root's password"),
                EtcdCall::Compact(revision) => write!(f, "compact to revision {revision}"),
                EtcdCall::Defragment => write!(f, "defragment {via}"),
                EtcdCall::Disarm(alarm) => write!(f, "clear the {:?} alarm of member {}", alarm.kind, alarm.member),
                EtcdCall::AddLearner { peer_url } => write!(f, "add a learner at {peer_url}"),
                EtcdCall::Promote(id) => write!(f, "promote member {id}"),
                EtcdCall::Remove(id) => write!(f, "remove member {id}"),
                EtcdCall::MoveLeader(id) => write!(f, "move raft leadership to member {id}"),
                EtcdCall::EnableDowngrade { minor } => write!(f, "enable the downgrade to 3.{minor}"),
                EtcdCall::PadLog(left) => write!(f, "pad the raft log, with {left} entries to go"),
                EtcdCall::CancelDowngrade => write!(f, "cancel the downgrade"),
            },
        }
    }
}
