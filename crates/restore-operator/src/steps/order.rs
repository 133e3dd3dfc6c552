//! Orders the restores of one cluster: each is applied once, one runs at a time, and none undoes a later request.

use jiff::Timestamp;
use kube::ResourceExt;
use quorate_core::{
    api::{AppliedRestore, EtcdCluster, EtcdClusterStatus, EtcdRestore, RestorePhase},
    reason::{
        Reason,
        condition::{AVAILABLE, READY},
    },
};

use super::{
    step::{Step, with_detail},
    switch,
};
use crate::{identity, view::RestoreView};

pub(super) fn already_applied(view: &RestoreView, _: &EtcdCluster) -> Option<Step> {
    if !is_applied(view, &view.restore) {
        return None;
    }
    // An earlier object with this identity began the switch, which may still be running or may have failed.
    Some(match view.switch().filter(|switch| switch.id == view.id) {
        Some(switch) if !switch.is_over() => Step::Wait(switch::describe(switch)),
        Some(switch) if switch.has_failed() => switch::failed(switch),
        // Someone who applies the same manifest after a second loss of data must not see Ready.
        _ if view.cluster_condition(AVAILABLE).is_some_and(|available| !available.is_true()) => {
            let message = "the cluster has taken this restore before, and is not available now. If it has lost its \
                           data again, restore the newest point under a new spec.runID";
            Step::Wait(Reason::AppliedBefore.because(message))
        }
        _ => {
            let message = "the cluster has taken this restore before. To run it again, and lose what was written \
                           since, set a new spec.runID";
            Step::Finish(RestorePhase::AlreadyApplied, Reason::AlreadyApplied.because(message))
        }
    })
}

/// The cluster learns of a restore of keys from this object, so the object must outlast that.
pub(super) fn awaits_record(view: &RestoreView) -> bool {
    let has_failed = view.status.phase == Some(RestorePhase::Failed) && !view.restore.spec.is_dry_run();
    let written_to =
        view.status.keys.as_ref().filter(|_| view.status.succeeded || has_failed).map(|keys| keys.cluster_id);
    let is_recorded = |cluster: &EtcdClusterStatus| {
        cluster.applied_restores.iter().any(|record| Some(&record.id) == view.status.id.as_ref())
    };
    written_to.is_some()
        && view.cluster_status().is_some_and(|cluster| cluster.cluster_id == written_to && !is_recorded(cluster))
}

/// GitOps and Velero create an object again without its status, which is no new request.
pub(super) fn abandoned_before(view: &RestoreView, _: &EtcdCluster) -> Option<Step> {
    view.cluster_status()?.applied_restores.iter().find(|record| record.abandoned && record.id == view.id)?;
    let message = "the same restore has ended before without finishing. To run it after all, and lose the present data, \
                   set a new spec.runID";
    Some(Step::Finish(RestorePhase::Failed, Reason::Expired.because(message)))
}

/// Records the identities whose data this restore may replace, so that the order is known after they are deleted.
pub(super) fn record_predecessors(view: &RestoreView, _: &EtcdCluster) -> Option<Step> {
    if view.status.predecessors.is_some() {
        return None;
    }
    // Until it has members or awaits a restore, the cluster may still learn of applied restores from its volumes.
    if !view.cluster_status().is_some_and(|status| status.awaiting_restore || !status.members.details.is_empty()) {
        let detail = view.cluster_condition(READY).map_or("", |ready| &ready.message);
        let summary = "waiting for the cluster operator to take up the EtcdCluster";
        return Some(Step::Wait(with_detail(Reason::ClusterPending, summary, detail)));
    }
    let taken = view.applied().map(|applied| &applied.id).chain(view.switch().map(|switch| &switch.id));
    let queued = view.others.iter().filter(|other| is_earlier(view, other)).filter_map(request).map(|(id, _)| id);
    let mut all: Vec<_> = taken.cloned().chain(queued).collect();
    all.sort();
    all.dedup();
    Some(Step::RecordPredecessors(all))
}

/// Without this rule a forgotten restore would wipe the cluster on the day that its missing snapshot appears.
pub(super) fn superseded(view: &RestoreView, _: &EtcdCluster) -> Option<Step> {
    let later = later_applied_restore(view)?;
    Some(Step::superseded(&format!("{later} was requested later, and the cluster has taken it")))
}

/// The restore that the cluster is applying goes first, then the one that is furthest, then the oldest request.
pub(super) fn wait_for_turn(view: &RestoreView, _: &EtcdCluster) -> Option<Step> {
    let rank = |restore: &EtcdRestore| {
        let status = restore.status.as_ref()?;
        let stage =
            [RestorePhase::Staged, RestorePhase::Staging].iter().position(|phase| Some(*phase) == status.phase)?;
        Some((stage, status.requested_at, restore.name_any()))
    };
    let ahead = match view.switch().filter(|switch| !switch.is_over()) {
        Some(switch) if view.is_ours(&switch.uid, &switch.id) => return None,
        Some(switch) => switch.name.clone(),
        None => {
            // An applied restore only waits for the cluster to be available, and must not block one that repairs it.
            let first = view.others.iter().filter(|other| !is_applied(view, other)).filter_map(rank).min()?;
            rank(&view.restore).is_none_or(|ours| first < ours).then_some(first.2)?
        }
    };
    Some(Step::Postpone(Reason::AnotherRestoreRunning.because(format!("waiting for EtcdRestore {ahead:?} to end"))))
}

/// The time of a request that has no status yet. `None` after an edit, whose time Kubernetes does not record.
pub fn created(restore: &EtcdRestore) -> Option<Timestamp> {
    let time = restore.metadata.creation_timestamp.as_ref()?;
    (restore.metadata.generation == Some(1)).then_some(time.0)
}

/// The identity and the time of a restore's request.
fn request(restore: &EtcdRestore) -> Option<(String, Timestamp)> {
    let recorded = restore.status.as_ref().and_then(|status| status.id.clone().zip(status.requested_at));
    recorded.or_else(|| Some((identity::of(restore).ok()?, created(restore)?)))
}

/// Creation times are whole seconds, so names break ties.
fn is_earlier(view: &RestoreView, other: &EtcdRestore) -> bool {
    let ours = (view.status.requested_at, view.restore.name_any());
    request(other).is_some_and(|(_, time)| (Some(time), other.name_any()) < ours)
}

/// Names a restore that has been applied and is not known to have been requested before this one.
fn later_applied_restore(view: &RestoreView) -> Option<String> {
    let named = |name: &str| format!("EtcdRestore {name:?}");
    // Two tenants' keys have nothing to do with each other.
    let conflicts = |wrote_in_place: bool| !(wrote_in_place && view.writes_in_place());
    let has_run = |other: &EtcdRestore| {
        other.status.as_ref().filter(|status| conflicts(status.keys.is_some())).is_some_and(|status| {
            status.phase == Some(RestorePhase::Succeeded) || view.applied().any(|applied| is_record_of(applied, other))
        })
    };
    if let Some(other) = view.others.iter().find(|other| has_run(other) && !is_earlier(view, other)) {
        return Some(named(&other.name_any()));
    }
    let is_known = |applied: &AppliedRestore| {
        view.status.predecessors.iter().flatten().any(|id| *id == applied.id)
            || view.others.iter().any(|other| is_record_of(applied, other))
    };
    let unknown = view.applied().find(|applied| conflicts(applied.keys) && !is_known(applied))?;
    let last = view.switch().filter(|switch| switch.id == unknown.id);
    Some(last.map_or_else(|| format!("the restore with identity {}", unknown.id), |switch| named(&switch.name)))
}

/// Whether the cluster has applied this identity, from whichever object.
fn is_applied(view: &RestoreView, restore: &EtcdRestore) -> bool {
    let id = restore.status.as_ref().and_then(|status| status.id.as_ref());
    view.applied().any(|applied| Some(&applied.id) == id)
}

fn is_record_of(applied: &AppliedRestore, restore: &EtcdRestore) -> bool {
    restore.uid().as_ref() == Some(&applied.uid) && request(restore).is_some_and(|(id, _)| id == applied.id)
}
