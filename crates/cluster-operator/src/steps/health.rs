//! The rules that change nothing. Each says why the operator waits.

use quorate_core::reason::{Finding, Reason};

use super::step::Step;
use crate::{
    observe::{PodState, PodView},
    view::{self, ClusterView, Member, RESTART_TIME, START_TIME},
};

pub(super) fn paused(view: &ClusterView) -> Option<Step> {
    view.spec().paused.then(|| view::paused().into())
}

pub(super) fn copied_volumes(view: &ClusterView) -> Option<Step> {
    view.copied_volumes().map(Step::from)
}

pub(super) fn no_access(view: &ClusterView) -> Option<Step> {
    view.observed.no_access.clone().map(Step::from)
}

pub(super) fn revision_dropped(view: &ClusterView) -> Option<Step> {
    view.revision_dropped().map(Step::from)
}

pub(super) fn no_majority(view: &ClusterView) -> Option<Step> {
    (!view.majority_is_healthy()).then(|| view.no_majority().into())
}

pub(super) fn unavailable(view: &ClusterView) -> Option<Step> {
    view.unavailability().map(Step::from)
}

pub(super) fn foreign_member(view: &ClusterView) -> Option<Step> {
    let mut listed = view.quorum.filter(|_| !view.is_joined())?.members.iter();
    let foreign = listed.find(|listed| view.members().all(|member| member.id != Some(listed.id)))?;
    let finding = Reason::ForeignMember.because(format!(
        "Member {} at {} was not added by this operator, so membership is left alone and nothing is rolled out. \
         Remove it with etcdctl member remove.",
        foreign.id, foreign.peer_url
    ));
    Some(finding.into())
}

pub(super) fn unhealthy_member(view: &ClusterView) -> Option<Step> {
    view.active().find(|member| !member.healthy).map(|member| explain(view, member).into())
}

pub(super) fn unready_sidecar(view: &ClusterView) -> Option<Step> {
    let member = view.active().find(|member| member.has_unready_sidecar())?;
    let message = format!("{}: {}, so it is out of the client Service.", member.name, why_unproven(member));
    Some(Reason::MemberUnhealthy.because(message).into())
}

fn explain(view: &ClusterView, member: Member) -> Finding {
    let (name, problem) = (&member.name, &member.problem);
    if member.is_defragmenting() {
        return Reason::Defragmenting.because(format!("Defragmenting {name}."));
    }
    if let Some(full) = view.full_volumes() {
        return full;
    }
    let is_canary =
        !view.is_proven(&member.settings) && member.pod().is_some_and(|pod| pod.settings == member.settings);
    let is_on_new_settings = member.healthy_on.as_ref().map_or(is_canary, |before| *before != member.settings);
    if is_on_new_settings && !member.failed_pod().is_some_and(|pod| member.crashes_where_another_serves(pod)) {
        return on_new_settings(member);
    }
    let is_starting = member.live_pod().is_none_or(|pod| matches!(pod.state, PodState::Starting | PodState::Running));
    let is_in_kubelets_hands = member.live_pod().is_some_and(|pod| pod.state == PodState::Starting);
    let patience = if is_in_kubelets_hands { START_TIME } else { RESTART_TIME };
    let is_early = member.failing_since.is_none_or(|since| view.since(since) < patience);
    if member.healthy_on.is_none() && is_early && is_starting {
        return Reason::Bootstrapping.because(format!("Waiting for {name}: {problem}."));
    }
    let outlook = match member.failing_since.filter(|_| member.failed_pod().is_some()) {
        Some(since) => {
            let due = since.checked_add(view.wanted.replace_after).unwrap_or(since);
            let fate = if view.has_learners() { "replaced" } else { "removed, with no replacement before etcd 3.4" };
            format!("If it does not recover it is {fate}, at {due:.0} at the earliest.")
        }
        None => "It is not replaced for this: mend the cause.".to_owned(),
    };
    Reason::MemberUnhealthy.because(format!("{name}: {problem}. {outlook}"))
}

/// Explains the wait for a member that is trying settings which are new to it.
pub(super) fn on_new_settings(member: Member) -> Finding {
    let (name, problem) = (&member.name, &member.problem);
    let pod = member.live_pod().filter(|pod| pod.settings == member.settings);
    // A pod that has not failed may only be slow.
    let has_failed = pod.is_some_and(|pod| pod.has_exited || pod.state == PodState::Finished);
    let patience = if has_failed || member.data_loss().is_some() { RESTART_TIME } else { START_TIME };
    let is_late = |patience| member.failing_since.is_some_and(|since| member.cluster.since(since) > patience);
    if pod.is_some_and(PodView::is_broken) || is_late(patience) {
        Reason::RolloutStuck.because(format!(
            "{name} does not come up with the new settings: {problem}. No other member is touched. Correct or \
             undo the edit. If its own data is at fault, delete its volume claim and pod."
        ))
    } else if let Some(since) = member.failing_since.filter(|_| is_late(RESTART_TIME)) {
        Reason::RollingOut
            .because(format!("Waiting since {since:.0} for {name} to come up with the new settings: {problem}."))
    } else {
        Reason::RollingOut.because(format!("Waiting for {name} to come up with the new settings."))
    }
}

/// For a healthy member that has not proved its settings.
pub(super) fn why_unproven(member: Member) -> String {
    if let Some(sidecar) = member.pod().and_then(|pod| pod.unready_sidecar.as_ref()) {
        return sidecar.message.clone();
    }
    format!("its image holds etcd {}, which is not the version that the spec names", member.version)
}
