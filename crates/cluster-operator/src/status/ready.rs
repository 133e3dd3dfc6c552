//! The condition `Ready`: the most important thing that the operator is doing or waiting for.

use jiff::Timestamp;
use quorate_core::{
    api::{Condition, EtcdClusterStatus},
    health::set_stalled,
    reason::{
        Finding, Reason,
        condition::{AVAILABLE, READY},
    },
};

use crate::{
    objects::Objects,
    observe::Binding,
    resources::VolumeState,
    steps::Step,
    view::{ClusterView, Member},
};

/// `None` if the cluster is settled.
pub fn waiting_for(view: &ClusterView, step: &Step, objects: &Objects) -> Option<Finding> {
    if view.spec().paused {
        return step.finding.clone();
    }
    let certificates =
        |is_trouble| objects.certificates.clone().filter(|finding| finding.reason.is_trouble() == is_trouble);
    no_storage_class(view)
        .or_else(|| view.restore.finding.clone())
        .or_else(|| Some(view.survivor.as_ref()?.finding.clone()))
        .or_else(|| objects.name_taken.clone())
        .or_else(|| certificates(true))
        .or_else(|| step.finding.clone().map(|finding| with_source(view, with_growth(view, finding))))
        .or_else(|| view.wanted.hold.clone())
        .or_else(|| view.waiting_to_hibernate())
        .or_else(|| objects.secrets.clone())
        .or_else(|| objects.auth.clone())
        .or_else(|| objects.users.clone())
        .or_else(|| certificates(false))
        .or_else(|| growing_volume(view))
        .or_else(|| {
            (!objects.writes.is_empty()).then(|| Reason::Reconciling.because("Updating the cluster's objects."))
        })
        .or_else(|| upgrade_needed(view))
        .or_else(|| unfinished_upgrade(view))
        .or_else(|| joined(view))
}

pub fn set_ready(status: &mut EtcdClusterStatus, waiting: Option<&Finding>, now: Timestamp) {
    let ready = match waiting {
        // A sound cluster that is paused is as its spec asks. Flux and Helm would wait for ever on anything but True.
        Some(finding) if finding.reason == Reason::Paused => {
            finding.condition(READY, is_whole(status) || status.is_hibernated())
        }
        Some(finding) => finding.condition(READY, matches!(finding.reason, Reason::Hibernated | Reason::Joined)),
        None => Reason::Settled.because("The cluster is healthy and matches its spec.").condition(READY, true),
    };
    ready.set_in(&mut status.conditions, now);
    set_stalled(&mut status.conditions, false, now);
}

fn is_whole(status: &EtcdClusterStatus) -> bool {
    status.healthy == status.size && Condition::find(&status.conditions, AVAILABLE).is_some_and(Condition::is_true)
}

/// Kubernetes fills in the default class, so a pending claim without one shows that there is none.
fn no_storage_class(view: &ClusterView) -> Option<Finding> {
    let volume = view.observed.volumes.values().find(|volume| {
        let is_new = volume.record.state == Some(VolumeState::Joining) && !volume.terminating;
        is_new && volume.binding == Binding::Pending && volume.class.is_none()
    })?;
    Some(Reason::NoStorageClass.because(format!(
        "The volume claim {} is not bound, and there is no default StorageClass. Name a class in \
         spec.pod.persistentVolumeClaimSpec.storageClassName, or set `spec.ephemeral: true` to run without volumes.",
        volume.object.name
    )))
}

/// Whoever has raised the size for a full volume must learn what became of that.
fn with_growth(view: &ClusterView, finding: Finding) -> Finding {
    match growing_volume(view).filter(|_| finding.reason == Reason::VolumeFull) {
        Some(growth) => finding.reason.because(format!("{} {}", finding.message, growth.message)),
        None => finding,
    }
}

/// Says which way the members are moving.
fn with_source(view: &ClusterView, finding: Finding) -> Finding {
    match finding.reason {
        Reason::RemovingMember if view.is_going_back() => Reason::LeavingSource.because(finding.message),
        Reason::RollingOut if view.is_joined() && view.voters().next().is_none() => {
            Reason::Joining.because("Waiting for our first learner to start.")
        }
        Reason::AddingMember if view.is_joined() => Reason::Joining.because(finding.message + &removed_by_source(view)),
        _ => finding,
    }
}

fn joined(view: &ClusterView) -> Option<Finding> {
    if view.is_joined() && view.source_members().is_empty() {
        let message = "The source has no member left. If none is to come back, set spec.bootstrap.join.takeOver.";
        return Some(Reason::SourceUnhealthy.because(message));
    }
    view.is_joined().then(|| {
        let waits = if view.observed.offers.iter().flatten().next().is_some() {
            " No EtcdRestore runs until the source is out."
        } else {
            ""
        };
        Reason::Joined.because(format!(
            "Our members serve beside the source's, whose quorum now rests on ours too. Point clients at {}, then set \
             spec.bootstrap.join.takeOver.{waits} To go back, set spec.size to 0 or delete this EtcdCluster.{}",
            view.names.client_service(),
            removed_by_source(view)
        ))
    })
}

fn removed_by_source(view: &ClusterView) -> String {
    let removed = view.status.join.as_ref().and_then(|join| join.last_removed.as_ref());
    removed
        .map(|name| format!(" Something else took {name} out of etcd, as a job of the source's chart may."))
        .unwrap_or_default()
}

/// An image may hold an older patch than its tag says.
fn unfinished_upgrade(view: &ClusterView) -> Option<Finding> {
    let next = view.status.upgrade.as_ref()?.plan.first()?;
    Some(Reason::PreparingVersionChange.because(format!("Waiting until every member reports {next}.")))
}

fn growing_volume(view: &ClusterView) -> Option<Finding> {
    let wanted = view.wanted.claim.as_ref()?.bytes;
    let growing = view.members().filter_map(Member::volume).filter(|volume| {
        volume.binding == Binding::Bound && volume.capacity_bytes < volume.requested_bytes.min(wanted)
    });
    let volume = growing.min_by_key(|volume| volume.growth_error.is_none())?;
    let name = &volume.object.name;
    Some(match &volume.growth_error {
        Some(error) => Reason::VolumeGrowthRefused.because(format!(
            "The storage driver cannot grow volume claim {name} ({error}). Ask for less, or set the size back."
        )),
        None => Reason::GrowingVolumes.because(format!(
            "Waiting for the storage driver to grow volume claim {name}. Its events show the progress."
        )),
    })
}

fn upgrade_needed(view: &ClusterView) -> Option<Finding> {
    let version = &view.member_without_learners()?.record.version;
    Some(Reason::UpgradeNeeded.because(format!(
        "The members run etcd {version}, which has no learners, so none can be added or replaced. Raise \
         spec.version to 3.4, one minor version at a time: see docs/migration.md."
    )))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_paused_cluster_is_ready_only_while_all_its_members_serve() {
        for (reason, healthy, available, ready) in [
            (Reason::Paused, 3, true, true),
            (Reason::Paused, 2, true, false),
            (Reason::Paused, 3, false, false),
            (Reason::RollingOut, 3, true, false),
        ] {
            let conditions = vec![Condition::new(AVAILABLE, available, "", "")];
            let mut status = EtcdClusterStatus { size: 3, healthy, conditions, ..EtcdClusterStatus::default() };
            set_ready(&mut status, Some(&reason.because("")), Timestamp::UNIX_EPOCH);
            assert_eq!(Condition::find(&status.conditions, READY).map(Condition::is_true), Some(ready), "{reason}");
        }
    }
}
