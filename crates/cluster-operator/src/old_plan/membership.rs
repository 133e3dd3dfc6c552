//! Adding, promoting and removing members. Everything here runs with a healthy majority in sight.

use std::{cmp::Reverse, time::Duration};

use quorate_core::{
    api::{Departure, MemberRole, MemberState, MemberStatus},
    reason::{Finding, Reason},
};

use super::{Check, Planner, diagnosis::RESTART_TIME, goal::Goal, version};
use crate::{
    objects::{EtcdCall, Write},
    settings,
};

/// A learner this many raft entries behind is as current as a follower under load.
const CAUGHT_UP_WITHIN: u64 = 1000;
/// A learner needs time to be scheduled and to receive a snapshot, however short `replaceAfter` is.
const LEAST_TIME_TO_JOIN: Duration = Duration::from_mins(2);

impl Planner<'_> {
    pub(super) fn change_membership(&mut self, goal: &Goal) -> Option<Finding> {
        let before = self.writes.len();
        let leaving = self.finish_departure();
        if self.writes.len() > before {
            return leaving;
        }
        // A departure that waits for a sick member must not keep that member from being replaced.
        self.replace_failed(goal)
            .or(leaving)
            .or_else(|| self.tend_learner(goal))
            .or_else(|| self.shrink(goal))
            .or_else(|| self.grow(goal))
    }

    fn active(&self) -> impl Iterator<Item = &MemberStatus> {
        self.members().iter().filter(|member| member.state == MemberState::Active)
    }

    pub(super) fn others_are_healthy(&self, member: &MemberStatus) -> bool {
        Check::OthersHealthy.passes(self.voters().all(|voter| voter.name == member.name || self.is_serving(voter)))
    }

    /// Healthy, and counted as such by the Service and the disruption budget.
    fn is_serving(&self, member: &MemberStatus) -> bool {
        member.healthy && (member.state == MemberState::Leaving || self.pod(member).is_some_and(|pod| pod.ready))
    }

    /// Sends a call through the raft leader, or else any healthy voter, but never through `avoid`.
    pub(super) fn call(&mut self, call: EtcdCall, avoid: Option<&str>) {
        let candidates = self.voters().filter(|voter| voter.healthy && Some(voter.name.as_str()) != avoid);
        if let Some(via) = candidates.max_by_key(|voter| voter.role == Some(MemberRole::Leader)) {
            self.writes.push(Write::Etcd { via: via.name.clone(), call });
        }
    }

    /// If the member leads, hands leadership to one that is staying. Stopping a leader costs an election.
    pub(super) fn hand_over_leadership(&mut self, member: &MemberStatus, goal: Option<&Goal>) -> bool {
        let heirs = self.active().filter(|heir| heir.healthy && heir.name != member.name);
        let heir = heirs.min_by_key(|heir| goal.is_some_and(|goal| self.needs_successor(heir, goal)));
        // The call came with 3.3. Before that, a leader hands over by itself as it stops.
        let leads = member.healthy
            && member.role == Some(MemberRole::Leader)
            && version::minor(&member.version).is_none_or(|minor| minor >= 3);
        let Some(heir) = heir.and_then(|heir| heir.id).filter(|_| leads) else { return false };
        self.writes.push(Write::Etcd { via: member.name.clone(), call: EtcdCall::MoveLeader(heir) });
        true
    }

    pub(super) fn finish_departure(&mut self) -> Option<Finding> {
        let leaving = self.members().iter().filter(|member| member.state == MemberState::Leaving);
        // Those that etcd still lists first, and of them the ones that quorum does not rest on.
        let member =
            leaving.min_by_key(|member| (member.id.is_none(), member.healthy && self.is_voter(member)))?.clone();
        let Some(id) = member.id else { return Some(departure(&member)) };
        if member.healthy && self.is_voter(&member) && !self.others_are_healthy(&member) {
            let (name, problems) = (&member.name, self.problems());
            return Some(
                Reason::RemovingMember.because(format!("{name} is removed once all others serve. {problems}")),
            );
        }
        if !self.hand_over_leadership(&member, None) {
            self.call(EtcdCall::Remove(id), Some(&member.name));
        }
        Some(departure(&member))
    }

    /// Records the intent, which is never taken back, and makes the first call.
    pub(super) fn depart(&mut self, name: &str, why: Departure) -> Option<Finding> {
        let member = self.member_mut(name)?;
        (member.state, member.departure) = (MemberState::Leaving, Some(why));
        self.finish_departure()
    }

    /// Removes before it adds: etcd refuses a new member while one of three is down.
    fn replace_failed(&mut self, goal: &Goal) -> Option<Finding> {
        let verdict = |member: &MemberStatus| {
            let failed = self.has_failed_for_good(member, goal).then_some(Departure::Failed);
            // A pod whose data would go with it can take new settings only by giving way.
            let is_stuck_on_old_settings = !self.data_outlives_pod(member)
                && member.started
                && self.needs_successor(member, goal)
                && self.other_canary(goal, &member.name).is_none()
                && member.failing_since.is_some_and(|since| self.since(since) >= RESTART_TIME);
            let why = self.data_loss(member).or(failed).or(is_stuck_on_old_settings.then_some(Departure::Failed))?;
            Some((member.name.clone(), why))
        };
        let condemned = self.active().filter(|member| !self.died_of_upgrade(member, goal)).find_map(verdict);
        if let Some((name, why)) = condemned {
            return self.depart(&name, why);
        }
        let member = self.active().find(|member| self.is_due_a_restart(member, goal))?.clone();
        self.writes.push(Write::DeletePod(self.pod(&member)?.object.clone()));
        Some(Reason::MemberUnhealthy.because(format!("{}: {}. Restarting it.", member.name, member.problem)))
    }

    fn wants_another(&self, goal: &Goal) -> bool {
        let active = self.active().count();
        let is_short = active < goal.size && self.has_learners();
        is_short || (active == goal.size && self.active().any(|member| self.needs_successor(member, goal)))
    }

    fn tend_learner(&mut self, goal: &Goal) -> Option<Finding> {
        let is_joining = |member: &&MemberStatus| matches!(member.state, MemberState::Joining | MemberState::Promoting);
        let learner = self.members().iter().find(is_joining)?.clone();
        if !self.wants_another(goal) || self.is_hopeless(&learner, goal) {
            return self.depart(&learner.name, Departure::Abandoned);
        }
        let name = &learner.name;
        let progress = |step: &str| Some(Reason::AddingMember.because(format!("Adding {name}: {step}.")));
        let Some(id) = learner.id else {
            self.call(EtcdCall::AddLearner { peer_url: learner.peer_url.clone() }, None);
            // etcd refuses it while a voter is down, and then that is the news.
            return self.sick_member(goal).or(progress("announcing it as a learner"));
        };
        if self.is_kept_out_by_downgrade(&learner) {
            self.call(EtcdCall::CancelDowngrade, None);
        }
        if !learner.healthy && !self.is_proven(&learner.settings) {
            return Some(self.on_new_settings(&learner));
        }
        if let Some(lack) = self.lack_for_promotion(&learner) {
            return progress(&lack);
        }
        // The budget must count the new voter before it is one, or a drain could take it and another at once.
        self.member_mut(name)?.state = MemberState::Promoting;
        if self.budget_is_current(goal) && self.is_sealed(&learner) {
            self.call(EtcdCall::Promote(id), None);
        }
        progress("promoting it")
    }

    /// A learner is only a copy, so one that is outdated or stuck is dropped for a new one.
    fn is_hopeless(&self, learner: &MemberStatus, goal: &Goal) -> bool {
        let wanted = self.settings_for_newcomer(goal, &learner.name);
        let url = self.settings(&wanted).map(|it| settings::peer_url(&self.names, &learner.name, &it.value));
        let patience = goal.replace_after.max(LEAST_TIME_TO_JOIN);
        self.data_loss(learner).is_some()
            || self.has_wrong_storage(learner, goal)
            || self.volume(learner).is_some_and(|volume| volume.terminating)
            || (learner.settings != wanted && (!learner.healthy || !self.is_proven(&learner.settings)))
            // After a lost status, its pod can run settings that would never prove those of its record.
            || (!self.is_proven(&learner.settings) && self.pod(learner).is_some_and(|pod| pod.settings != learner.settings))
            || url.is_some_and(|url| url != learner.peer_url)
            || (learner.id.is_some() && learner.failing_since.is_some_and(|since| self.since(since) >= patience))
    }

    /// etcd accepts a promotion seconds before the learner can serve, so the learner itself must show that it can.
    fn lack_for_promotion(&self, learner: &MemberStatus) -> Option<String> {
        let voters = self.voters().filter_map(|voter| self.answer(voter));
        let ahead = voters.map(|answer| answer.applied_index).max().unwrap_or_default();
        match self.answer(learner).filter(|_| learner.healthy) {
            _ if !Check::CaughtUp.is_on() => None,
            None => Some(learner.problem.clone()),
            Some(answer) if answer.applied_index.saturating_add(CAUGHT_UP_WITHIN) < ahead => {
                Some("it is catching up".to_owned())
            }
            Some(_) if !self.is_proven(&learner.settings) => Some(wrong_image(learner)),
            Some(answer) => answer.unresolved.as_ref().map(|host| format!("its name {host} does not resolve")),
        }
    }

    fn shrink(&mut self, goal: &Goal) -> Option<Finding> {
        // Anti-affinity may leave no node for a successor, so a seeded member that the cluster can spare goes first.
        let policy = &goal.settings.value.pod;
        let is_seeded = |member: &MemberStatus| self.pod(member).is_some_and(|pod| pod.seed.is_some());
        let makes_room = goal.size >= 3
            && (policy.anti_affinity || policy.affinity.is_some())
            && self.active().any(is_seeded)
            && self.active().all(|member| member.healthy);
        if self.active().count() + usize::from(makes_room) <= goal.size {
            return None;
        }
        let member = self.active().min_by_key(|member| {
            let leads = member.role == Some(MemberRole::Leader);
            (
                member.healthy,
                !is_seeded(member),
                !self.needs_successor(member, goal),
                Reverse(self.crowding(member)),
                leads,
            )
        })?;
        if member.healthy && !self.others_are_healthy(member) {
            return Some(Reason::RemovingMember.because("Waiting for every member to serve before one is removed."));
        }
        self.depart(&member.name.clone(), Departure::Surplus)
    }

    fn grow(&mut self, goal: &Goal) -> Option<Finding> {
        let is_short = self.active().count() < goal.size;
        let may_surge = self.active().all(|member| member.healthy) && self.other_canary(goal, "").is_none();
        if !self.wants_another(goal) || goal.claim_refused || !(is_short || may_surge) {
            return None;
        }
        let settings = self.settings_for_newcomer(goal, "");
        let learner = MemberStatus { state: MemberState::Joining, ..self.new_member(goal, &settings, "learner") };
        self.status.members.details.push(learner);
        self.tend_learner(goal)
    }
}

pub(super) fn wrong_image(member: &MemberStatus) -> String {
    format!("its image holds etcd {}, which is not the version that the spec names", member.version)
}

fn departure(member: &MemberStatus) -> Finding {
    let (reason, cause) = match member.departure {
        Some(Departure::Surplus) | None => (Reason::RemovingMember, "it is one too many"),
        Some(Departure::Abandoned) => (Reason::RemovingMember, "this learner is outdated, stuck or no longer needed"),
        Some(Departure::DataLost) => (Reason::ReplacingMember, "its data is gone"),
        Some(Departure::Corrupt) => (Reason::ReplacingMember, "its data is corrupt"),
        Some(Departure::Failed) => (Reason::ReplacingMember, "it did not recover in time"),
        Some(Departure::RemovedByOthers) => (Reason::ReplacingMember, "etcd no longer lists it"),
    };
    reason.because(format!("Removing {}: {cause}.", member.name))
}
