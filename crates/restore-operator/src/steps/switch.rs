//! Follows a cluster that has committed to this restore, and rebuilds the donor if the cluster still needs it.

use kube::ResourceExt;
use quorate_core::{
    api::{AppliedRestore, RestorePhase, RestoreProgress, SwitchPhase},
    reason::{Finding, Reason, condition::AVAILABLE},
};

use super::{
    behind,
    step::{DonorRepair, Step, with_detail},
};
use crate::{
    donor::{Health, health},
    view::RestoreView,
};

/// About ten minutes of back-off. There is a limit because a cluster that waits for a donor takes no other restore.
pub(super) const MAX_REBUILDS: u32 = 10;

/// `None` before the commit. The cluster's status decides, since it may have committed just as the offer was withdrawn.
pub(super) fn after_commit(view: &RestoreView) -> Option<Step> {
    let cluster = view.cluster().filter(|_| !view.status.phase.is_some_and(RestorePhase::is_final))?;
    let is_ours = |applied: &AppliedRestore| view.is_ours(&applied.uid, &applied.id);
    match view.own_switch() {
        Some(switch) if switch.phase == SwitchPhase::Seeding => return None,
        Some(switch) if !switch.is_over() => return Some(follow(view, switch)),
        Some(switch) if switch.has_failed() => return Some(failed(switch)),
        Some(_) => {}
        None if view.status.donor.is_none() || !view.applied().iter().any(is_ours) => return None,
        None if view.applied().last().is_some_and(is_ours) => {}
        None => {
            return Some(Step::superseded("the cluster took this restore, but another has replaced its data since"));
        }
    }
    Some(match view.cluster_condition(AVAILABLE) {
        Some(available) if available.is_true() => {
            let summary = format!("EtcdCluster {:?} serves the restored data", cluster.name_any());
            let detail = behind::describe(&view.status).unwrap_or_default();
            Step::Finish(RestorePhase::Succeeded, with_detail(Reason::Restored, &summary, &detail))
        }
        other => {
            let detail = other.map_or("", |available| &available.message);
            let finding = with_detail(Reason::Switching, "the restored cluster is not available yet", detail);
            Step::FollowSwitch(finding, DonorRepair::Nothing)
        }
    })
}

pub(super) fn describe(switch: &RestoreProgress) -> Finding {
    with_detail(Reason::Switching, "the cluster is switching to the restored data", &switch.message)
}

pub(super) fn failed(switch: &RestoreProgress) -> Step {
    let finding = with_detail(Reason::SwitchFailed, "set a new spec.runID to try again", &switch.message);
    Step::Finish(RestorePhase::Failed, finding)
}

/// Without volumes the old data is gone by now, and the first new member clones the donor again if its pod restarts.
pub(super) fn follow(view: &RestoreView, switch: &RestoreProgress) -> Step {
    let (donor, mut finding) = (&view.donor, describe(switch));
    let failure = match donor.pod.as_ref().map(health) {
        Some(Health::Dead(failure)) => Some(failure),
        _ => None,
    };
    let is_alive = donor.pod.is_some() && failure.is_none() && donor.secret.is_some();
    if switch.has_volume || (is_alive && donor.service.is_some()) {
        return Step::FollowSwitch(finding, DonorRepair::Nothing);
    }
    if is_alive {
        return Step::FollowSwitch(finding, DonorRepair::Publish);
    }
    if let Some(failure) = &failure {
        finding.message = format!("{} ({}: {})", finding.message, failure.reason, failure.message);
    }
    // A new donor uses the source in the status, even if the spec was edited, and must have the same data.
    let has_no_source = view.status.source.is_none() && view.survivor_claim().is_none();
    let has_given_up = view.status.retry.is_some_and(|retry| retry.failures >= MAX_REBUILDS);
    let has_lost_snapshot =
        failure.is_some_and(|failure| matches!(failure.reason, Reason::ObjectChanged | Reason::ObjectDamaged));
    if has_given_up || has_no_source || has_lost_snapshot {
        // The donor cannot be rebuilt, and the cluster would wait for it for as long as the offer stands.
        return if view.status.donor.is_some() {
            Step::Withdraw
        } else {
            Step::FollowSwitch(finding, DonorRepair::Nothing)
        };
    }
    let repair = match &donor.pod {
        // A failed pod is kept during the back-off, so that its message stays in the status.
        _ if view.status.retry.is_some_and(|retry| view.now < retry.not_before) => DonorRepair::Nothing,
        Some(_) => DonorRepair::DeletePod,
        None => DonorRepair::CreatePod,
    };
    Step::FollowSwitch(finding, repair)
}
