//! The way to a running donor, which restores and drills share.

use jiff::Timestamp;
use kube::ResourceExt;
use quorate_core::api::{Condition, EtcdCluster, RestorePhase};

use super::{Step, is_whole, with_detail};
use crate::{
    donor::{FINGERPRINT, Health, health},
    inside::Fetched,
    note::Note,
    observe::World,
};

/// What a running donor has fetched, or else the next step towards one.
pub(super) fn stage(world: &World, now: Timestamp) -> Result<Fetched, Step> {
    let Some(pod) = &world.donor.pod else {
        // The source is recorded before there is a pod, so that no pod has data that status does not name.
        let is_resolved = world.status.source.is_some() || world.restore.spec.from_member.is_some();
        return Err(back_off(world, now).unwrap_or(if is_resolved { Step::Stage } else { Step::Resolve }));
    };
    if pod.annotations().get(FINGERPRINT) != Some(&world.blueprint().fingerprint()) || !is_whole(world) {
        return Err(Step::Discard);
    }
    match health(pod) {
        Health::Dead(note) => Err(Step::Fail(note)),
        Health::Starting(note) => Err(Step::Watch(note)),
        Health::Running(fetched) => Ok(fetched),
    }
}

pub(super) fn back_off(world: &World, now: Timestamp) -> Option<Step> {
    let retry = world.status.retry.filter(|retry| now < retry.not_before && !world.is_edited())?;
    Some(Step::BackOff { until: retry.not_before })
}

/// The volume of the member that this restore asked for, while the cluster keeps that member stopped.
pub fn claim(world: &World) -> Option<&str> {
    let request = world.status.survivor.as_ref()?;
    world.survivor().filter(|answer| answer.member == request.member)?.claim.as_deref()
}

/// `None` if the source is a backup, or the survivor's volume may be read.
pub(super) fn await_survivor(world: &World, cluster: &EtcdCluster, now: Timestamp) -> Option<Step> {
    let member = world.restore.spec.from_member.as_ref()?;
    let request = world.status.survivor.as_ref().filter(|it| cluster.metadata.uid.as_ref() == Some(&it.cluster_uid));
    if request.is_some() && claim(world).is_some() {
        return None;
    }
    // The member may have run since the copy was made.
    if world.donor.pod.is_some() || world.status.donor.is_some() {
        return Some(Step::Discard);
    }
    let status = cluster.status.as_ref();
    let is_current = status.is_some_and(|it| it.observed_generation == cluster.metadata.generation);
    let refusal = world.survivor().map(|answer| &answer.refusal).filter(|it| !it.is_empty());
    Some(match (request, refusal) {
        _ if cluster.spec.paused => {
            Step::StandBy(Note::new("ClusterPaused", format!("the EtcdCluster is paused, and does not stop {member}")))
        }
        // An answer to an earlier request must not be taken for one to this.
        (None, _) if world.survivor().is_some() => back_off(world, now)
            .unwrap_or_else(|| Step::Wait(Note::new("StoppingSurvivor", "the cluster is closing an earlier request"))),
        (None, _) => back_off(world, now).unwrap_or(Step::AskForSurvivor),
        // Final, or a forgotten request would roll the cluster back at its next outage.
        (Some(_), Some(refusal)) if is_current => {
            let message =
                format!("spec.fromMember: {}. To try again, set a new spec.runID", refusal.trim_end_matches('.'));
            Step::Conclude(RestorePhase::Failed, Note::new("SurvivorRefused", message))
        }
        (Some(_), _) => {
            let ready = status.and_then(|it| Condition::find(&it.conditions, "Ready"));
            let summary = format!("waiting for the cluster operator to stop {member}");
            Step::Wait(with_detail("StoppingSurvivor", &summary, ready.map_or("", |it| &it.message)))
        }
    })
}
