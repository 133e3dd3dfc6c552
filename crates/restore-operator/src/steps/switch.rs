//! Follows a cluster that has committed to this restore.

use kube::ResourceExt;
use quorate_core::{
    api::{AppliedRestore, RestorePhase, RestoreProgress, SwitchPhase},
    reason::{Finding, Reason, condition::AVAILABLE},
};

use super::{
    behind,
    staging::record_staged,
    step::{Step, with_detail},
};
use crate::view::RestoreView;

/// `None` before the commit. The cluster's status decides, since it may have committed just as the offer was withdrawn.
pub(super) fn after_commit(view: &RestoreView) -> Option<Step> {
    let cluster = view.cluster().filter(|_| !view.status.phase.is_some_and(RestorePhase::is_final))?;
    let is_ours = |applied: &AppliedRestore| view.is_ours(&applied.uid, &applied.id);
    match view.own_switch() {
        Some(switch) if switch.phase == SwitchPhase::Seeding => return None,
        Some(switch) if let Some(step) = record_staged(view, switch) => return Some(step),
        Some(switch) if !switch.is_over() => return Some(Step::FollowSwitch(describe(switch))),
        Some(switch) if switch.has_failed() => return Some(failed(switch)),
        Some(_) => {}
        None if view.status.offer.is_none() || !view.applied().any(is_ours) => return None,
        None if view.applied().last().is_some_and(is_ours) => {}
        None => {
            return Some(Step::superseded("the cluster took this restore, but another has replaced its data since"));
        }
    }
    Some(match view.cluster_condition(AVAILABLE) {
        Some(available) if available.is_true() => {
            let by = view.status.requested_by.as_ref().map(|who| format!(", as {who:?} asked")).unwrap_or_default();
            let summary = format!("EtcdCluster {:?} serves the restored data{by}", cluster.name_any());
            let detail = behind::describe(&view.status).unwrap_or_default();
            Step::Finish(RestorePhase::Succeeded, with_detail(Reason::Restored, &summary, &detail))
        }
        other => {
            let detail = other.map_or("", |available| &available.message);
            let finding = with_detail(Reason::Switching, "the restored cluster is not available yet", detail);
            Step::FollowSwitch(finding)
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
