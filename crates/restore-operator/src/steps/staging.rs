//! The steps that get a pod to do the work: a seed of the cluster operator's, or one of our own.

use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use quorate_core::{
    api::{EtcdCluster, RestoreProgress},
    reason::{Finding, Reason, condition::READY},
    seed::{Health, Outcome, health},
};

use super::step::{Step, with_detail};
use crate::view::{FINGERPRINT, RestoreView};

pub(super) fn version_too_old(_: &RestoreView, cluster: &EtcdCluster) -> Option<Step> {
    let message = "a restore needs etcd 3.4 or later. Raise spec.version of the EtcdCluster";
    (!cluster.restored_version().has_learners()).then(|| Step::Postpone(Reason::VersionTooOld.because(message)))
}

/// A cluster that is waking may need a restore to get there, so only its size counts.
pub(super) fn hibernated(_: &RestoreView, cluster: &EtcdCluster) -> Option<Step> {
    let message = "the EtcdCluster hibernates. Raise its spec.size to wake it";
    (cluster.spec.size == 0).then(|| Step::Postpone(Reason::Hibernated.because(message)))
}

pub(super) fn back_off(view: &RestoreView) -> Option<Step> {
    let retry = view.status.retry.filter(|retry| view.now < retry.not_before && !view.is_edited())?;
    Some(Step::BackOff(retry.not_before))
}

/// The source is recorded first, so that no pod has data that status does not name.
fn once_resolved(view: &RestoreView, step: Step) -> Step {
    let is_resolved = view.status.source.is_some() || view.restore.spec.from_member.is_some();
    back_off(view).unwrap_or(if is_resolved { step } else { Step::Resolve })
}

pub(super) fn offer_seed(view: &RestoreView, cluster: &EtcdCluster) -> Step {
    let offer = match &view.status.offer {
        _ if view.pod.is_some() => return Step::DeletePod,
        None => return once_resolved(view, Step::Offer),
        Some(offer) if !offer.id.starts_with(&view.fingerprint()) => return Step::Withdraw,
        Some(offer) => offer,
    };
    match view.own_switch().filter(|switch| switch.offer == offer.id) {
        _ if cluster.spec.paused => Step::Wait(Reason::ClusterPaused.because("the EtcdCluster is paused")),
        Some(switch) => follow_seed(view, switch),
        None => Step::Wait(Reason::Offered.because("waiting for the cluster operator to start a seed")),
    }
}

fn follow_seed(view: &RestoreView, switch: &RestoreProgress) -> Step {
    if let Some(failure) = &switch.failure {
        return fail(view, failure.reason.parse().unwrap_or(Reason::DonorFailed).because(&failure.message));
    }
    let is_refused = |reason| matches!(reason, Reason::PodRefused | Reason::VolumeRefused);
    let refusal = view.cluster_condition(READY).filter(|ready| ready.known_reason().is_some_and(is_refused));
    match (view.seed.as_ref().map(|pod| (pod, health(pod))), refusal) {
        (Some((_, Health::Pending(finding))), _) => Step::Watch(finding),
        (Some((pod, Health::Working)), _) => Step::Watch(working(view, pod)),
        (None, Some(refusal)) => Step::Wait(Reason::DonorRefused.because(&refusal.message)),
        _ => record_staged(view, switch).unwrap_or_else(|| {
            Step::Wait(with_detail(Reason::Seeding, "the cluster has not switched yet", &switch.message))
        }),
    }
}

pub(super) fn record_staged(view: &RestoreView, switch: &RestoreProgress) -> Option<Step> {
    switch.staged.clone().filter(|staged| view.status.snapshot.as_ref() != Some(staged)).map(Step::RecordStaged)
}

pub(super) fn write_keys(view: &RestoreView) -> Step {
    if view.status.keys.is_none() {
        // The point is looked up first, so that a wrong one is refused even while the cluster does not serve.
        return once_resolved(view, Step::RecordRevision);
    }
    match own_pod(view) {
        Ok(Outcome::Keys(result)) => Step::FinishKeys(result),
        Ok(_) => Step::DeletePod,
        Err(Step::Fail(finding)) if finding.reason == Reason::Superseded => Step::superseded(&finding.message),
        Err(step) => step,
    }
}

/// What our own pod has reported, or else the next step towards that.
pub(super) fn own_pod(view: &RestoreView) -> Result<Outcome, Step> {
    let Some(pod) = &view.pod else { return Err(once_resolved(view, Step::CreatePod)) };
    if pod.annotations().get(FINGERPRINT) != Some(&view.fingerprint()) {
        return Err(Step::DeletePod);
    }
    Err(match health(pod) {
        Health::Done(Some(outcome)) => return Ok(outcome),
        Health::Done(None) => Step::Fail(Reason::DonorFailed.because(format!("pod {} gave no result", pod.name_any()))),
        Health::Failed(finding) => fail(view, finding),
        Health::Pending(finding) => Step::Watch(finding),
        Health::Working => Step::Watch(working(view, pod)),
    })
}

fn working(view: &RestoreView, pod: &Pod) -> Finding {
    let (reason, work) = match view.status.progress.and_then(|progress| progress.revision) {
        _ if view.status.keys.is_some() => (Reason::RestoringKeys, "comparing the backup with the cluster"),
        Some(_) => (Reason::Replaying, "replaying the change log, and proving the data"),
        None => (Reason::Staging, "fetching and proving the data"),
    };
    reason.because(format!("pod {} is {work}", pod.name_any()))
}

fn fail(view: &RestoreView, finding: Finding) -> Step {
    if finding.reason != Reason::DonorEvicted {
        return Step::Fail(finding);
    }
    let needed = match view.status.source.as_ref().and_then(|source| source.size) {
        Some(size) => format!("{}Mi", (size >> 19).saturating_add(128)),
        None => "twice the size of the snapshot".to_owned(),
    };
    Step::Fail(finding.reason.because(format!(
        "{} It needs up to {needed} of ephemeral storage: ask for that in spec.donor.resources",
        finding.message
    )))
}
