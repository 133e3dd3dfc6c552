//! What a rule can ask for.

use quorate_core::{api::MemberId, reason::Finding};

use crate::{
    observe::{Alarm, ObjectId},
    view::{ClusterView, Intent, Member, VersionCall},
};

#[derive(Default)]
pub struct Step {
    /// What the operator is doing, or waiting for.
    pub finding: Option<Finding>,
    pub intents: Vec<Intent>,
    pub actions: Vec<Action>,
    /// A reconcile has one step, so it disrupts at most one member.
    pub disruption: Option<Disruption>,
}

/// Something that takes no member away from the cluster.
pub enum Action {
    Call { via: String, call: Call },
    DeleteUnboundClaim(ObjectId),
    CheckImage { member: String, node: String },
}

pub enum Call {
    AddLearner { peer_url: String },
    Promote(MemberId),
    MoveLeader(MemberId),
    Disarm(Alarm),
    Version(VersionCall),
}

pub enum Disruption {
    /// Stops a pod within the disruption budget.
    EvictPod(ObjectId),
    /// Stops a pod that does not serve. The write carries the resourceVersion, which changes if it becomes ready.
    DeletePod(ObjectId),
    /// Gives a pod the wanted image, which restarts its etcd.
    ChangeImage(ObjectId),
    RemoveMember {
        via: String,
        id: MemberId,
    },
    Defragment {
        member: String,
    },
    /// Stops all members, for `size: 0`.
    Hibernate(Vec<ObjectId>),
    /// Replaces all members by the one that a restore has made.
    SwitchToRestoredData,
}

impl From<Finding> for Step {
    fn from(finding: Finding) -> Self {
        Self { finding: Some(finding), ..Self::default() }
    }
}

impl Step {
    /// Puts the intent before any that the step has, since those may depend on it.
    pub(super) fn recording(mut self, intent: Intent) -> Self {
        self.intents.insert(0, intent);
        self
    }

    pub(super) fn doing(mut self, action: Option<Action>) -> Self {
        self.actions.extend(action);
        self
    }

    pub(super) fn disrupting(self, disruption: Option<Disruption>) -> Self {
        Self { disruption, ..self }
    }
}

/// `None` if no voter is healthy.
pub(super) fn call(view: &ClusterView, call: Call) -> Option<Action> {
    // While a voter is down, the leader may be right to refuse a new member.
    let is_whole = view.voters().all(|voter| voter.healthy) && view.source_is_healthy();
    let adds = matches!(call, Call::AddLearner { .. });
    let via = if adds && is_whole { view.member_to_reconfigure(None) } else { view.member_to_call(None) };
    Some(Action::Call { via: via?, call })
}

/// If the member leads, moves leadership to the healthy one that `rank` puts first. Stopping a leader costs an election.
pub(super) fn hand_over<K: Ord>(member: Member, rank: impl Fn(Member) -> K) -> Option<Action> {
    if !member.healthy || !member.leads() || !member.version.can_move_leader() {
        return None;
    }
    let others = member.cluster.active().filter(|other| other.healthy && other.name != member.name);
    let ours = others.min_by_key(|other| rank(*other)).and_then(|other| other.id);
    let of_source = member.cluster.source_voters().find(|voter| voter.healthy).map(|voter| voter.id);
    let next = if member.cluster.is_going_back() { of_source.or(ours) } else { ours.or(of_source) }?;
    Some(Action::Call { via: member.name.clone(), call: Call::MoveLeader(next) })
}

/// A sentence to append where a member is restarted.
pub(super) fn pause_warning(view: &ClusterView) -> &'static str {
    if view.voters().count() + view.source_voters().count() <= 2 {
        " With fewer than three members that pauses the cluster."
    } else {
        ""
    }
}
