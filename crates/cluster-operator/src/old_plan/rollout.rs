//! Restarts members on their own data with new settings: sick ones first, then one at a time, the raft leader last.

use quorate_core::{
    api::{Condition, MemberRole, MemberState, MemberStatus},
    reason::{Finding, Reason, condition::AVAILABLE},
};

use super::{Check, Planner, diagnosis::RESTART_TIME, goal::Goal, membership::wrong_image, version::minor};
use crate::{
    objects::Write,
    observe::{Binding, PodState, PodView},
};

impl Planner<'_> {
    fn is_outdated(&self, member: &MemberStatus, goal: &Goal) -> bool {
        let hash = &goal.settings.hash;
        // Quorum may rest on a member that was being promoted or removed when it was lost.
        let may_vote = member.state == MemberState::Promoting || self.is_voter(member);
        (member.state == MemberState::Active || (self.quorum.is_none() && may_vote))
            && (member.settings != *hash || self.live_pod(member).is_some_and(|pod| pod.settings != *hash))
    }

    /// Whether a member that has never run may be given blank storage. Without quorum we cannot know that it has not.
    pub(super) fn is_surely_unstarted(&self, member: &MemberStatus) -> bool {
        !member.started && (self.quorum.is_some() || self.status.bootstrap_token.is_some())
    }

    /// Needs no quorum, because the edit may be what brings it back.
    pub(super) fn roll_sick_member(&mut self, goal: &Goal) -> Option<Finding> {
        if let Some(replacing) = self.replace_unused_storage(goal) {
            return Some(replacing);
        }
        let can_restart = |member: &&MemberStatus| {
            // Any answer at all shows that a bootstrap has got further than we have seen.
            let may_have_started = self.quorum.is_none()
                && self.live_pod(member).is_some()
                && self.seen.probes.values().any(Result::is_ok);
            let keeps_data = self.data_outlives_pod(member) || (self.is_surely_unstarted(member) && !may_have_started);
            let is_sick = !member.healthy && !self.is_held(member) && !self.is_copy(member);
            is_sick && self.is_outdated(member, goal) && keeps_data && self.data_loss(member).is_none()
        };
        let sick = self.members().iter().filter(can_restart).filter(|member| self.may_try(member, goal));
        // A member that runs may only be waiting for the others.
        let member = sick.min_by_key(|it| self.pod(it).is_some_and(|pod| pod.state == PodState::Running))?.clone();
        Some(self.restart(&member, goal))
    }

    /// The first members change their minor version all at once, or those that start meanwhile would mix two.
    pub(super) fn refound(&mut self, goal: &Goal) {
        let differs = |member: &MemberStatus| {
            self.settings(&member.settings)
                .is_some_and(|it| minor(&it.value.version) != minor(&goal.settings.value.version))
        };
        if self.status.bootstrap_token.is_some() && self.members().iter().any(differs) {
            self.status.members.details.iter_mut().for_each(|member| member.settings.clone_from(&goal.settings.hash));
        }
    }

    /// A canary that has yet to restart waits for the sick, who would wait for it.
    pub(super) fn stand_down_canary(&mut self, goal: &Goal) {
        let Some(canary) = self.other_canary(goal, "").filter(|canary| canary.healthy) else { return };
        let running = self.live_pod(canary).map(|pod| &pod.settings).filter(|hash| self.settings(hash).is_some());
        let (name, is_waiting) = (canary.name.clone(), self.voters().any(|voter| !voter.healthy));
        if let Some((running, record)) = running.filter(|_| is_waiting).zip(self.member_mut(&name)) {
            record.settings.clone_from(running);
        }
    }

    /// A member that is only restarting must not be handed settings that another is already failing with.
    fn may_try(&self, member: &MemberStatus, goal: &Goal) -> bool {
        let Some(canary) = self.other_canary(goal, &member.name) else { return true };
        if member.settings == goal.settings.hash || self.status.bootstrap_token.is_some() || self.is_locked_out(member)
        {
            return true;
        }
        let is_broken = |pod: &PodView| matches!(pod.state, PodState::Crashing { .. } | PodState::Blocked(_));
        let has_nothing_to_lose = self.live_pod(member).is_some_and(is_broken);
        let outage = Condition::find(&self.status.conditions, AVAILABLE).filter(|available| !available.is_true());
        let since = outage.and_then(|outage| outage.last_transition_time.parse().ok());
        let is_long_outage = since.is_some_and(|since| self.since(since) >= RESTART_TIME);
        // Without quorum the canary cannot prove itself, however good the settings are.
        self.quorum.is_none()
            && match self.live_pod(canary).filter(|pod| pod.settings == canary.settings) {
                // The canary may fail for a reason of its own. Settings that never worked are no loss.
                Some(pod) if is_broken(pod) => {
                    has_nothing_to_lose && !self.is_proven(&member.settings) && is_long_outage
                }
                Some(pod) if pod.state == PodState::Running => has_nothing_to_lose || is_long_outage,
                _ => has_nothing_to_lose && is_long_outage,
            }
    }

    /// A first member whose claim never bound holds nothing, so a corrected claim spec simply takes its place.
    fn replace_unused_storage(&mut self, goal: &Goal) -> Option<Finding> {
        let is_unused = |member: &&MemberStatus| {
            let never_bound = self.volume(member).is_none_or(|volume| volume.binding == Binding::Pending);
            member.state == MemberState::Active && self.is_surely_unstarted(member) && member.has_volume && never_bound
        };
        let member = self.members().iter().filter(is_unused).find(|it| self.has_wrong_storage(it, goal))?.clone();
        match (self.volume(&member), self.pod(&member)) {
            (Some(volume), _) if !volume.terminating => self.writes.push(Write::DeleteVolume(volume.object.clone())),
            (_, Some(pod)) if pod.terminating_since.is_none() => self.writes.push(Write::DeletePod(pod.object.clone())),
            (None, None) => self.member_mut(&member.name)?.has_volume = goal.claim.is_some(),
            _ => return None,
        }
        Some(Reason::Bootstrapping.because(format!("Replacing the unused volume claim of {}.", member.name)))
    }

    pub(super) fn roll_healthy_member(&mut self, goal: &Goal) -> Option<Finding> {
        let tried = self
            .other_canary(goal, "")
            .filter(|canary| canary.healthy && !self.is_outdated(canary, goal) && !goal.frozen);
        if let Some(canary) = tried {
            return Some(Reason::RolloutStuck.because(format!("{}: {}.", canary.name, wrong_image(canary))));
        }
        let outdated = self.members().iter().filter(|member| {
            self.data_outlives_pod(member) && self.is_outdated(member, goal) && !self.is_held_back(member, goal)
        });
        let member = outdated
            .min_by_key(|member| (member.settings != goal.settings.hash, member.role == Some(MemberRole::Leader)))?
            .clone();

        let is_counted =
            self.budget_is_current(goal) && self.voters().all(|it| self.pod(it).is_some_and(|pod| pod.labelled_voter));
        if !self.others_are_healthy(&member) || !is_counted {
            return Some(Reason::RollingOut.because(format!("{} restarts once every member serves.", member.name)));
        }
        if self.hand_over_leadership(&member, Some(goal)) {
            return Some(Reason::RollingOut.because(format!("Moving raft leadership away from {}.", member.name)));
        }
        Some(self.restart(&member, goal))
    }

    fn restart(&mut self, member: &MemberStatus, goal: &Goal) -> Finding {
        if let Some(record) = self.member_mut(&member.name).filter(|record| record.settings != goal.settings.hash) {
            record.settings.clone_from(&goal.settings.hash);
            record.failing_since = None;
        }
        if let Some(pod) = self.live_pod(member).filter(|pod| pod.settings != goal.settings.hash) {
            // The budget of two voters allows no eviction if one has no volume, and no third can join to change that.
            let is_pinned =
                !self.has_learners() && self.voters().count() == 2 && self.voters().any(|it| !it.has_volume);
            let may_be_serving = (member.healthy || self.seems_to_serve(member)) && !self.is_locked_out(member);
            self.writes.push(stop(pod, may_be_serving && !is_pinned));
        }
        Reason::RollingOut.because(format!("Restarting {} with the new settings.{}", member.name, self.pause_warning()))
    }

    pub(super) fn pause_warning(&self) -> &'static str {
        if self.voters().count() <= 2 { " With fewer than three members that pauses the cluster." } else { "" }
    }
}

/// The budget would hold an unready pod back exactly when it needs repair. Deleting it is safe because the write
/// carries the pod's revision, which changes when it becomes ready.
fn stop(pod: &PodView, may_be_serving: bool) -> Write {
    if may_be_serving && Check::Evict.is_on() {
        Write::EvictPod(pod.object.clone())
    } else {
        Write::DeletePod(pod.object.clone())
    }
}
