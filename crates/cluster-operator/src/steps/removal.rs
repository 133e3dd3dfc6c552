//! Takes members out of the cluster. A failed one goes before its replacement comes, because etcd refuses to add a
//! member while one of three is down.

use std::time::Duration;

use quorate_core::{
    api::{Departure, MemberState},
    reason::{Finding, Reason},
};

use super::step::{Disruption, Step, hand_over};
use crate::view::{ClusterView, Intent, Member, RESTART_TIME};

/// Members that still hang after this much of restarts have another fault, which the usual repairs deal with.
const DEADLOCK_TIME: Duration = Duration::from_mins(3);

pub(super) fn remove_leaving_member(view: &ClusterView) -> Option<Step> {
    proceed(view).filter(|step| step.disruption.is_some() || !step.actions.is_empty())
}

pub(super) fn remove_failed_member(view: &ClusterView) -> Option<Step> {
    let wanted = &view.wanted;
    let verdict = |member: Member| {
        // A member whose data would go with its pod can get the settings that may mend it only by being replaced.
        // A learner that etcd has not taken yet tries no settings, and may be refused until this member is out.
        let needs_new_settings = || {
            member.failing_since.is_some_and(|since| view.since(since) >= RESTART_TIME)
                && !member.data_outlives_pod()
                && member.started
                && wanted.needs_replacement(member)
                && wanted.canary(view, Some(&member.name)).is_none_or(|canary| !canary.is_listed())
        };
        let has_failed = member.has_failed_for_good(wanted.replace_after) || needs_new_settings();
        member.data_loss().or(has_failed.then_some(Departure::Failed))
    };
    let mut candidates = view.active().filter(|member| !wanted.died_of_upgrade(*member));
    let (member, why) = candidates.find_map(|member| Some((member, verdict(member)?)))?;
    begin(view, member, why)
}

pub(super) fn restart_failing_member(view: &ClusterView) -> Option<Step> {
    let member = view.active().find(|member| member.is_due_a_restart(view.wanted.replace_after))?;
    let finding = Reason::MemberUnhealthy.because(format!("{}: {}. Restarting it.", member.name, member.problem));
    Some(Step::from(finding).disrupting(Some(Disruption::DeletePod(member.pod()?.object.clone()))))
}

/// Members that join without data ask each other's version before they answer, and before etcd 3.6 wait for ever.
/// The first is left running, and gets past each of the others when that one stops.
pub(super) fn restart_deadlocked_member(view: &ClusterView) -> Option<Step> {
    let is_long_ago = |time| view.since(time) >= RESTART_TIME;
    let mut hanging = Vec::new();
    for member in view.active().filter(|member| member.is_surely_unstarted()) {
        // A member that the last restart has freed needs time to join.
        let pod = member.live_pod().filter(|pod| is_long_ago(pod.created))?;
        if pod.version.is_before(6, 0) && member.failing_since.is_some_and(is_long_ago) {
            hanging.extend(pod.running_since.filter(|since| is_long_ago(*since)).map(|since| (since, member, pod)));
        }
    }
    let (&(first_since, ..), others) = hanging.split_first()?;
    let &(_, member, pod) = others.iter().min_by_key(|(since, ..)| *since)?;
    if view.since(first_since.max(member.failing_since?)) >= DEADLOCK_TIME {
        return None;
    }
    let message = format!("Restarting {}, because it and another new member may wait for each other.", member.name);
    Some(Step::from(Reason::Bootstrapping.because(message)).disrupting(Some(Disruption::DeletePod(pod.object.clone()))))
}

/// It comes after the repairs, because the removal may be waiting for the member that they mend.
pub(super) fn wait_for_leaving_member(view: &ClusterView) -> Option<Step> {
    proceed(view)
}

/// Records that the member leaves, which is never taken back, and makes the first call.
pub(super) fn begin(view: &ClusterView, member: Member, why: Departure) -> Option<Step> {
    let intents = [Intent::Remove(member.name.clone(), why)];
    let step = proceed(&view.clone().with(&intents))?;
    Some(Step { intents: intents.into(), ..step })
}

/// The next thing to do for the members that are leaving.
pub(super) fn proceed(view: &ClusterView) -> Option<Step> {
    let leaving = view.members().filter(|member| member.state == MemberState::Leaving);
    // First those that etcd still lists, and of them the ones that quorum does not rest on.
    let member = leaving.min_by_key(|member| (member.id.is_none(), member.healthy && member.is_voter()))?;
    let step = Step::from(describe(member));
    let Some(id) = member.id else { return Some(step) };
    if member.healthy && member.is_voter() && !member.others_serve() {
        let message = format!("{} is removed once all others serve. {}", member.name, view.problems());
        return Some(Reason::RemovingMember.because(message).into());
    }
    Some(match hand_over(member, |_| ()) {
        Some(moving) => step.doing(Some(moving)),
        None => step
            .disrupting(view.member_to_reconfigure(Some(&member.name)).map(|via| Disruption::RemoveMember { via, id })),
    })
}

fn describe(member: Member) -> Finding {
    let (reason, cause) = match member.departure {
        Some(Departure::Surplus) | None => (Reason::RemovingMember, "it is one too many"),
        Some(Departure::Abandoned) => (Reason::RemovingMember, "this learner is outdated, stuck or no longer needed"),
        Some(Departure::DataLost) => (Reason::ReplacingMember, "its data is gone"),
        Some(Departure::Corrupt) => (Reason::ReplacingMember, "its data is corrupt"),
        Some(Departure::Failed) => (Reason::ReplacingMember, "it did not recover in time"),
        Some(Departure::RemovedByOthers) => (Reason::ReplacingMember, "something else has taken it out of etcd"),
    };
    reason.because(format!("Removing {}: {cause}.", member.name))
}
