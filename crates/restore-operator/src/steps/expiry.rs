//! Fails a restore that is blocked for an hour. Otherwise it would replace live data whenever the cause went away.

use jiff::{SignedDuration, Timestamp};
use quorate_core::{
    api::{Condition, EtcdCluster, EtcdRestoreStatus, RestorePhase},
    reason::{Reason, condition::AVAILABLE},
    seed::is_stuck,
};

use super::step::Step;
use crate::view::RestoreView;

const MAX_WAIT: SignedDuration = SignedDuration::from_hours(1);
/// After this many failed pods, starting another no longer counts as progress.
const MAX_FAILURES: u32 = 3;

pub(super) fn expire(view: &RestoreView, _: &EtcdCluster) -> Option<Step> {
    let is_overdue = view.now.duration_since(waiting_since(&view.status)?) > MAX_WAIT;
    let message = "it was held up for an hour, and the cluster serves. To run it after all, and lose the present \
                   data, set a new spec.runID";
    (is_overdue && view.cluster_condition(AVAILABLE).is_some_and(Condition::is_true))
        .then(|| Step::Finish(RestorePhase::Failed, Reason::Expired.because(message)))
}

/// A restore that has never had a pod or an offer has waited since its request, even if no operator was running.
fn waiting_since(status: &EtcdRestoreStatus) -> Option<Timestamp> {
    status.held_since.or(status.requested_at.filter(|_| status.progress.is_none()))
}

/// The value of `status.heldSince` for this step.
pub fn held_since(view: &RestoreView, step: &Step) -> Option<Timestamp> {
    let status = &view.status;
    let is_progressing = view.pod.as_ref().or(view.seed.as_ref()).is_some_and(|pod| !is_stuck(pod, view.now))
        && status.retry.is_none_or(|retry| retry.failures < MAX_FAILURES);
    match step {
        Step::SetFinalizer(_) | Step::Idle => status.held_since,
        _ if view.restore.spec.drill.is_some() || view.restore.spec.is_dry_run() => None,
        Step::AwaitCluster if status.succeeded || status.phase == Some(RestorePhase::Failed) => None,
        Step::Begin | Step::Finish(..) | Step::FinishKeys(_) | Step::FollowSwitch(_) => None,
        Step::Watch(_) if is_progressing => None,
        _ => waiting_since(status).or(Some(view.now)),
    }
}
