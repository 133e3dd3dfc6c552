//! The steps until the cluster has stopped the member whose data is wanted.

use quorate_core::{
    api::{EtcdCluster, RestorePhase},
    reason::{Reason, condition::READY},
};

use super::{
    staging::back_off,
    step::{Step, with_detail},
};
use crate::view::RestoreView;

/// `None` if the source is a backup, or the survivor's volume may be read.
pub(super) fn await_stop(view: &RestoreView, cluster: &EtcdCluster) -> Option<Step> {
    let member = view.restore.spec.from_member.as_ref()?;
    let request =
        view.status.survivor.as_ref().filter(|request| cluster.metadata.uid.as_ref() == Some(&request.cluster_uid));
    if request.is_some() && view.survivor_claim().is_some() {
        return None;
    }
    // The member may have run since the seed read its volume.
    if view.status.offer.is_some() {
        return Some(Step::Withdraw);
    }
    let status = cluster.status.as_ref();
    let is_current = status.is_some_and(|status| status.observed_generation == cluster.metadata.generation);
    let refusal = view.survivor().map(|answer| &answer.refusal).filter(|text| !text.is_empty());
    Some(match (request, refusal) {
        _ if cluster.spec.paused => Step::Postpone(
            Reason::ClusterPaused.because(format!("the EtcdCluster is paused, and does not stop {member}")),
        ),
        // Wait until the answer to an earlier request is gone, so that it is not mistaken for the new one.
        (None, _) if view.survivor().is_some() => back_off(view).unwrap_or_else(|| {
            Step::Wait(Reason::StoppingSurvivor.because("the cluster is closing an earlier request"))
        }),
        (None, _) => back_off(view).unwrap_or(Step::AskForSurvivor),
        // This is final. Otherwise a forgotten request would roll the cluster back at its next outage.
        (Some(_), Some(refusal)) if is_current => {
            let message =
                format!("spec.fromMember: {}. To try again, set a new spec.runID", refusal.trim_end_matches('.'));
            Step::Finish(RestorePhase::Failed, Reason::SurvivorRefused.because(message))
        }
        (Some(_), _) => {
            let detail = view.cluster_condition(READY).map_or("", |ready| &ready.message);
            let summary = format!("waiting for the cluster operator to stop {member}");
            Step::Wait(with_detail(Reason::StoppingSurvivor, &summary, detail))
        }
    })
}
