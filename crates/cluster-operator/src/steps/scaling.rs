//! Brings the number of voters to the spec's size. A healthy member is replaced by growing and then shrinking.

use std::{cmp::Reverse, time::Duration};

use quorate_core::{
    api::{Departure, MemberState, MemberStatus},
    reason::Reason,
};

use super::{
    health, removal,
    step::{Call, Step, call},
};
use crate::{
    observe::{Crash, PodState, PodView},
    settings,
    view::{Check, ClusterView, Intent, Member, VersionCall},
};

/// A learner this many raft entries behind is as current as a follower under load.
const CAUGHT_UP_WITHIN: u64 = 1000;
/// A learner needs time to be scheduled and to receive a snapshot, however short `replaceAfter` is.
const LEAST_TIME_TO_JOIN: Duration = Duration::from_mins(2);

pub(super) fn tend_learner(view: &ClusterView) -> Option<Step> {
    let learner =
        view.members().find(|member| matches!(member.state, MemberState::Joining | MemberState::Promoting))?;
    if !wants_another_voter(view) || is_outdated_or_stuck(view, learner) {
        return removal::begin(view, learner, Departure::Abandoned);
    }
    let progress = |stage: &str| Step::from(Reason::AddingMember.because(format!("Adding {}: {stage}.", learner.name)));
    let Some(id) = learner.id else {
        // etcd refuses the call while a voter is down, and that is then the better thing to report.
        let step = health::unhealthy_member(view).unwrap_or_else(|| progress("announcing it as a learner"));
        return Some(step.doing(call(view, Call::AddLearner { peer_url: learner.peer_url.clone() })));
    };
    let step = if !learner.healthy && !view.is_proven(&learner.settings) {
        health::on_new_settings(learner).into()
    } else if let Some(obstacle) = obstacle_to_promotion(view, learner) {
        progress(&obstacle)
    } else {
        let intents = [Intent::Promote(learner.name.clone())];
        // The budget must count the new voter before it is one, or a drain could take it and another at once.
        let is_prepared = view.clone().with(&intents).budget_is_current() && learner.cannot_start_blank();
        let promotion = call(view, Call::Promote(id)).filter(|_| is_prepared);
        Step { intents: intents.into(), ..progress("promoting it") }.doing(promotion)
    };
    let cancellation = call(view, Call::Version(VersionCall::CancelDowngrade));
    Some(step.doing(cancellation.filter(|_| is_kept_out_by_downgrade(view, learner))))
}

pub(super) fn shrink(view: &ClusterView) -> Option<Step> {
    let (wanted, policy) = (&view.wanted, &view.wanted.settings.value.pod);
    let is_restored = |member: Member| member.pod().is_some_and(|pod| pod.seed.is_some());
    // Anti-affinity may leave no node for a replacement, so a restored member that the cluster can spare goes first.
    let makes_room = wanted.size >= 3
        && (policy.anti_affinity || policy.affinity.is_some())
        && view.active().any(is_restored)
        && view.active().all(|member| member.healthy);
    if view.active().count() + usize::from(makes_room) <= wanted.size {
        return None;
    }
    let member = view.active().min_by_key(|&member| {
        let may_stay =
            (member.healthy, !member.has_unready_sidecar(), !is_restored(member), !wanted.needs_replacement(member));
        (may_stay, Reverse(member.crowding()), member.leads())
    })?;
    if member.healthy && !member.others_serve() {
        let message = format!("Waiting for every member to serve before one is removed. {}", view.problems());
        return Some(Reason::RemovingMember.because(message.trim_end()).into());
    }
    removal::begin(view, member, Departure::Surplus)
}

pub(super) fn grow(view: &ClusterView) -> Option<Step> {
    let wanted = &view.wanted;
    let is_short = view.active().count() < wanted.size;
    let may_exceed_size = view.active().all(|member| member.healthy) && wanted.canary(view, None).is_none();
    if !wants_another_voter(view) || wanted.claim_refused || !(is_short || may_exceed_size) {
        return None;
    }
    let record = wanted.new_member(view, view.new_member_name("learner"), wanted.settings_for_learner(view, None));
    let intent = Intent::Add(Box::new(MemberStatus { state: MemberState::Joining, ..record }));
    Some(tend_learner(&view.clone().with(std::slice::from_ref(&intent)))?.recording(intent))
}

fn wants_another_voter(view: &ClusterView) -> bool {
    let (active, size) = (view.active().count(), view.wanted.size);
    (active < size && view.has_learners())
        || (active == size && view.active().any(|member| view.wanted.needs_replacement(member)))
}

/// A learner holds only a copy, so one like this is dropped for a new one.
fn is_outdated_or_stuck(view: &ClusterView, learner: Member) -> bool {
    let wanted = view.wanted.settings_for_learner(view, Some(&learner.name));
    let url = view.settings(&wanted.hash).map(|record| settings::peer_url(&view.names, &learner.name, &record.value));
    let (is_proven, patience) = (view.is_proven(&learner.settings), view.wanted.replace_after.max(LEAST_TIME_TO_JOIN));
    // After a lost status, its pod can run other settings than its record's, and would never prove those.
    let cannot_prove = !is_proven && learner.pod().is_some_and(|pod| pod.settings != learner.settings);
    learner.data_loss().is_some()
        || view.wanted.has_wrong_storage(learner)
        || learner.has_deleted_claim()
        || (learner.settings != wanted.hash && !(learner.healthy && is_proven))
        || cannot_prove
        || url.is_some_and(|url| url != learner.peer_url)
        || (learner.id.is_some() && learner.failing_since.is_some_and(|since| view.since(since) >= patience))
}

/// etcd accepts a promotion seconds before the learner can serve, so the learner itself must show that it can.
fn obstacle_to_promotion(view: &ClusterView, learner: Member) -> Option<String> {
    let ahead = view
        .voters()
        .filter_map(Member::answer)
        .chain(view.source_answers())
        .map(|answer| answer.applied_index)
        .max()
        .unwrap_or_default();
    match learner.answer().filter(|_| learner.healthy) {
        _ if !view.checks.has(Check::CaughtUp) => None,
        None => Some(learner.problem.clone()),
        Some(_) if !view.source_is_healthy() => Some(format!("it waits for the source ({})", view.problems())),
        Some(_) if view.cut_off_from_learner().is_some() => Some("the source has yet to reach it".to_owned()),
        Some(answer) if answer.applied_index.saturating_add(CAUGHT_UP_WITHIN) < ahead => {
            Some("it is catching up".to_owned())
        }
        Some(_) if !view.is_proven(&learner.settings) => Some(health::why_unproven(learner)),
        Some(answer) => answer.unresolved.as_ref().map(|host| format!("its name {host} does not resolve")),
    }
}

/// etcd lets no member join while a downgrade is enabled. Cancelling it leaves the cluster's version where it is, for
/// as long as some member, such as this learner, does not answer or runs the older version.
fn is_kept_out_by_downgrade(view: &ClusterView, learner: Member) -> bool {
    // 3.5 does not report a downgrade, so there the learner's exit is the only sign.
    let is_turned_away = |pod: &PodView| matches!(pod.state, PodState::Crashing { cause: Crash::TurnedAway, .. });
    let is_reported = view.voters().filter_map(Member::answer).any(|answer| answer.downgrading);
    !learner.started && (is_reported || learner.pod().is_some_and(is_turned_away))
}
