//! The steps that lead to a running donor, which drills share, and to the offer of its data.

use kube::ResourceExt;
use quorate_core::{
    api::{EtcdCluster, RestorePhase},
    reason::{Finding, Reason, condition::READY},
};

use super::step::{Step, with_detail};
use crate::{
    donor::{FINGERPRINT, Fetched, Health, health},
    view::RestoreView,
};

/// What a running donor has fetched, or else the next step towards one.
pub(super) fn running_donor(view: &RestoreView) -> Result<Fetched, Step> {
    let Some(pod) = &view.donor.pod else {
        // The source is recorded before there is a pod, so that no pod has data that status does not name.
        let is_resolved = view.status.source.is_some() || view.restore.spec.from_member.is_some();
        return Err(back_off(view).unwrap_or(if is_resolved { Step::CreateDonor } else { Step::Resolve }));
    };
    if pod.annotations().get(FINGERPRINT) != Some(&view.donor_spec().fingerprint())
        || !view.donor.has_service_and_secret()
    {
        return Err(Step::DeletePod);
    }
    match health(pod) {
        Health::Dead(finding) => Err(Step::FailDonor(finding)),
        Health::Starting(finding) => Err(Step::WatchDonor(finding)),
        Health::Running(fetched) => Ok(fetched),
    }
}

pub(super) fn back_off(view: &RestoreView) -> Option<Step> {
    let retry = view.status.retry.filter(|retry| view.now < retry.not_before && !view.is_edited())?;
    Some(Step::BackOff(retry.not_before))
}

/// `None` if the source is a backup, or the survivor's volume may be read.
pub(super) fn await_survivor(view: &RestoreView, cluster: &EtcdCluster) -> Option<Step> {
    let member = view.restore.spec.from_member.as_ref()?;
    let request =
        view.status.survivor.as_ref().filter(|request| cluster.metadata.uid.as_ref() == Some(&request.cluster_uid));
    if request.is_some() && view.survivor_claim().is_some() {
        return None;
    }
    // The member may have run since the copy was made.
    if view.donor.pod.is_some() || view.status.donor.is_some() {
        return Some(Step::DeletePod);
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

pub(super) fn version_too_old(_: &RestoreView, cluster: &EtcdCluster) -> Option<Step> {
    let message = "restored members need etcd 3.4 or later. Raise spec.version of the EtcdCluster";
    (!cluster.restored_version().has_learners()).then(|| Step::Postpone(Reason::VersionTooOld.because(message)))
}

pub(super) fn stage_and_offer(view: &RestoreView, cluster: &EtcdCluster) -> Step {
    match running_donor(view) {
        Ok(fetched) if view.status.donor.is_none() => Step::Offer(fetched),
        Ok(_) => Step::Wait(offered(view, cluster)),
        Err(step) => step,
    }
}

/// The `Ready` condition while the offer stands.
pub fn offered(view: &RestoreView, cluster: &EtcdCluster) -> Finding {
    match view.own_switch() {
        _ if cluster.spec.paused => Reason::ClusterPaused.because("the data is staged, but the EtcdCluster is paused"),
        Some(switch) => with_detail(
            Reason::Seeding,
            "the cluster is cloning the donor, and still has its old data",
            &switch.message,
        ),
        None => Reason::Offered.because("the data is staged, and waits for the cluster operator to take it"),
    }
}
