//! Restarts members on their own data with new settings: unhealthy ones first, then one at a time, the raft leader last.

use std::time::Duration;

use quorate_core::{
    api::Condition,
    reason::{Reason, condition::AVAILABLE},
};

use super::{
    canary, health,
    step::{Action, Disruption, Step, hand_over, pause_warning},
};
use crate::{
    observe::{Binding, Crash, PodState, PodView},
    view::{Check, ClusterView, Intent, Member, RESTART_TIME, START_TIME, majority},
};

/// Time for a node to reboot. In an outage that lasts longer, the new settings may be the cure.
const PASSING_OUTAGE: Duration = Duration::from_secs(100);

/// A kubelet that has not restarted etcd by now is in a back-off of 40 s or more. A new pod takes less.
const LONG_BACK_OFF: Duration = Duration::from_secs(25);

/// etcd votes before the kubelet has reported its start.
const REPORT_TIME: Duration = Duration::from_secs(10);

/// A first member whose claim never bound holds nothing, so a corrected claim spec simply takes its place.
pub(super) fn replace_unused_claim(view: &ClusterView) -> Option<Step> {
    let member = view.active().find(|&member| {
        let never_bound = member.volume().is_none_or(|volume| volume.binding == Binding::Pending);
        member.is_surely_unstarted() && member.has_volume && never_bound && view.wanted.has_wrong_storage(member)
    })?;
    let step =
        Step::from(Reason::Bootstrapping.because(format!("Replacing the unused volume claim of {}.", member.name)));
    match (member.volume(), member.pod()) {
        (Some(volume), _) if !volume.terminating => {
            Some(step.doing(Some(Action::DeleteUnboundClaim(volume.object.clone()))))
        }
        (_, Some(pod)) if pod.terminating_since.is_none() => {
            Some(step.disrupting(Some(Disruption::DeletePod(pod.object.clone()))))
        }
        (None, None) => Some(step.recording(Intent::ChangeStorage(member.name.clone()))),
        _ => None,
    }
}

pub(super) fn restart_unhealthy_member(view: &ClusterView) -> Option<Step> {
    let keeps_data = |member: Member| {
        // Any answer at all shows that a bootstrap has got further than status says.
        let may_have_started =
            view.quorum.is_none() && member.live_pod().is_some() && view.observed.probes.values().any(Result::is_ok);
        member.data_outlives_pod() || (member.is_surely_unstarted() && !may_have_started)
    };
    let candidates = view.members().filter(|&member| {
        let needs_restart = !member.healthy && member.may_run() && view.wanted.needs_restart(member);
        needs_restart
            && keeps_data(member)
            && member.data_loss().is_none()
            && may_try_settings(view, member)
            && !only_waits_for_quorum(view, member)
            && !may_carry_quorum(view, member)
            && !canary::is_on_trial(view, member)
    });
    // A member that runs may only be waiting for the others, so it goes last.
    let member = candidates.min_by_key(|member| member.pod().is_some_and(|pod| pod.state == PodState::Running))?;
    Some(restart(view, member))
}

/// Only a pod that has served is deleted, so a member that keeps crashing gets one new pod, and then the back-off.
pub(super) fn end_back_off(view: &ClusterView) -> Option<Step> {
    let is_held = |pod: &&PodView| {
        matches!(pod.state, PodState::Crashing { cause: Crash::Other, .. })
            && pod.exited.is_some_and(|exited| view.since(exited) >= LONG_BACK_OFF)
            && pod.is_backed_off
            && pod.gate_open
            // Its volume may tie it to that node.
            && pod.is_on_open_node
            && !pod.was_out_of_memory
            && !pod.was_out_of_space
    };
    let needed = view.voters().filter(|member| view.quorum.is_none() && member.may_run() && member.data_outlives_pod());
    let pod = needed.filter_map(Member::live_pod).find(is_held)?;
    Some(Step::from(view.no_majority()).disrupting(Some(Disruption::DeletePod(pod.object.clone()))))
}

/// In an outage that may pass, a new pod would prolong it: that takes longer than the kubelet's own restart, and must
/// be admitted to the Service again.
fn only_waits_for_quorum(view: &ClusterView, member: Member) -> bool {
    view.quorum.is_none() && has_sound_pod(member) && !member.is_locked_out() && outage(view) < PASSING_OUTAGE
}

/// Whether its pod has settings that it was healthy with, and nothing that a restart by the kubelet would not cure.
fn has_sound_pod(member: Member) -> bool {
    member.live_pod().is_some_and(|pod| {
        matches!(pod.state, PodState::Starting | PodState::Running | PodState::Crashing { cause: Crash::Other, .. })
            && member.healthy_on.as_ref() == Some(&pod.settings)
            && !pod.was_out_of_memory
            && !pod.was_out_of_space
    })
}

/// Only a person can tell whether the new settings are worth the risk of a pause.
pub(super) fn wait_for_majority(view: &ClusterView) -> Option<Step> {
    let is_held = |&member: &Member| {
        member.data_outlives_pod()
            && view.wanted.needs_restart(member)
            && may_try_settings(view, member)
            && may_carry_quorum(view, member)
    };
    let names: Vec<&str> = view.members().filter(is_held).map(|member| member.record.name.as_str()).collect();
    let whose = match names.len() {
        0 => return None,
        1 => "its pod",
        _ => "the pod of one",
    };
    let finding = view.no_majority();
    let message = format!(
        "{} New settings wait, because quorum may rest on {}. To risk a pause for them, delete {whose}.",
        finding.message,
        names.join(" or ")
    );
    Some(finding.reason.because(message).into())
}

/// The budget guards only an eviction, and a silent voter is deleted.
fn may_carry_quorum(view: &ClusterView, member: Member) -> bool {
    // Neither of two voters ever restarts without a pause.
    let can_avoid_pause = all_voters(view) > 2 || (view.has_learners() && view.wanted.size > 2);
    let may_vote = member.live_pod().is_some_and(|pod| pod.state == PodState::Running)
        || (has_sound_pod(member) && has_just_regained_quorum(view));
    has_no_vote_to_spare(view, member)
        && can_avoid_pause
        && !member.healthy
        && member.is_voter()
        && may_vote
        && (!member.seems_to_serve() || budget_never_allows(view))
        && !member.is_locked_out()
}

/// Whether there is a sign of quorum, and too few other voters are seen to serve to make it up.
fn has_no_vote_to_spare(view: &ClusterView, member: Member) -> bool {
    if view.quorum.is_some() {
        return !view.majority_is_healthy();
    }
    // To an operator that reaches no voter, the only sign is a pod that stays ready.
    let others = view.voters().filter(|voter| voter.name != member.name && voter.seems_to_serve()).count();
    view.voters().all(|voter| voter.answer().is_none())
        && view.voters().any(Member::seems_to_serve)
        && others < majority(all_voters(view))
}

fn has_just_regained_quorum(view: &ClusterView) -> bool {
    view.quorum.is_some() && time_in(view, true) < REPORT_TIME
}

fn all_voters(view: &ClusterView) -> usize {
    view.voters().count() + view.source_voters().count()
}

fn outage(view: &ClusterView) -> Duration {
    time_in(view, false)
}

/// How long `Available` has been true, or how long it has not.
fn time_in(view: &ClusterView, is_available: bool) -> Duration {
    let state = Condition::find(&view.status.conditions, AVAILABLE).filter(|found| found.is_true() == is_available);
    state.and_then(|state| state.last_transition_time.parse().ok()).map_or(Duration::ZERO, |since| view.since(since))
}

/// A member that is only restarting must not be given settings that another member is already failing with.
fn may_try_settings(view: &ClusterView, member: Member) -> bool {
    let hash = &view.wanted.settings.hash;
    let are_in_doubt = !view.is_proven(hash) && view.active().any(|other| canary::is_on_trial(view, other));
    if are_in_doubt && member.settings != *hash && !member.is_locked_out() {
        return false;
    }
    // A learner that etcd has not taken yet tries no settings, and may be refused until this member is back.
    let canary = view.wanted.canary(view, Some(&member.name)).filter(|canary| canary.is_listed());
    let Some(canary) = canary else { return true };
    if member.settings == view.wanted.settings.hash || view.status.bootstrap_token.is_some() || member.is_locked_out() {
        return true;
    }
    let has_nothing_to_lose = member.live_pod().is_some_and(PodView::is_broken);
    let is_long_outage = outage(view) >= RESTART_TIME;
    // Without quorum the canary cannot become healthy, however good the settings are.
    view.quorum.is_none()
        && match canary.live_pod().filter(|pod| pod.settings == canary.settings) {
            // The canary may fail for a reason of its own, and settings that never worked are no loss.
            Some(pod) if pod.is_broken() => has_nothing_to_lose && !view.is_proven(&member.settings) && is_long_outage,
            Some(pod) if pod.state == PodState::Running => has_nothing_to_lose || is_long_outage,
            _ => has_nothing_to_lose && is_long_outage,
        }
}

pub(super) fn restart_healthy_member(view: &ClusterView) -> Option<Step> {
    let wanted = &view.wanted;
    // A healthy member that runs the settings and has not proved them has an image of another version, or a
    // sidecar that is not ready.
    let canary = wanted.canary(view, None).filter(|&canary| canary.healthy && !wanted.needs_restart(canary));
    if let Some(canary) = canary.filter(|_| !wanted.frozen) {
        let is_slow = |pod: &PodView| {
            pod.unready_sidecar.as_ref().is_some_and(|sidecar| !sidecar.has_failed)
                && view.since(pod.created) < START_TIME
        };
        let reason = if canary.pod().is_some_and(is_slow) { Reason::RollingOut } else { Reason::RolloutStuck };
        return Some(reason.because(format!("{}: {}.", canary.name, health::why_unproven(canary))).into());
    }
    let outdated = view
        .members()
        .filter(|&member| member.data_outlives_pod() && wanted.needs_restart(member) && !wanted.is_frozen_for(member));
    let member = outdated.min_by_key(|member| {
        let was_canary = member.failed_on.as_ref() == Some(&wanted.settings.hash);
        (member.settings != wanted.settings.hash, !was_canary, !member.has_unready_sidecar(), member.leads())
    })?;
    let progress = |message: String| Step::from(Reason::RollingOut.because(message));
    let is_budgeted =
        view.budget_is_current() && view.voters().all(|voter| voter.pod().is_some_and(|pod| pod.labelled_voter));
    if !member.others_serve() || !is_budgeted {
        let waiting = || progress(format!("{} restarts once every member serves.", member.name));
        return Some(health::unready_sidecar(view).filter(|_| !member.has_unready_sidecar()).unwrap_or_else(waiting));
    }
    Some(match hand_over(member, |other| wanted.needs_replacement(other)) {
        Some(moving) => progress(format!("Moving raft leadership away from {}.", member.name)).doing(Some(moving)),
        None => restart(view, member),
    })
}

fn restart(view: &ClusterView, member: Member) -> Step {
    // The budget would hold back a pod that is not ready exactly when it needs the repair.
    let may_be_serving = (member.healthy || member.seems_to_serve())
        && !member.is_locked_out()
        && !(member.healthy && member.has_unready_sidecar());
    let evicts = may_be_serving && !budget_never_allows(view) && view.checks.has(Check::Evict);
    let stop = if evicts { Disruption::EvictPod } else { Disruption::DeletePod };
    let outdated_pod = member.live_pod().filter(|pod| pod.settings != view.wanted.settings.hash);
    let message = format!("Restarting {} with the new settings.{}", member.name, pause_warning(view));
    Step::from(Reason::RollingOut.because(message))
        .recording(Intent::Restart(member.name.clone()))
        .disrupting(outdated_pod.map(|pod| stop(pod.object.clone())))
}

fn budget_never_allows(view: &ClusterView) -> bool {
    // The budget of two voters allows no eviction if one has no volume, and before etcd 3.4 no third can join.
    (!view.has_learners() && view.voters().count() == 2 && view.voters().any(|voter| !voter.has_volume))
        || (view.has_few_joint_voters() && all_voters(view) > 2)
}
