//! Stage 3: the one thing to do next.

pub mod behind;
pub mod cached_failure;
mod drill;
pub mod expiry;
pub mod order;
pub mod point;
mod staging;
mod step;
mod survivor;
mod switch;
#[cfg(test)]
mod tests;
mod users;

use kube::ResourceExt;
use quorate_core::{
    api::{EtcdCluster, EtcdRestore, RestorePhase, SwitchPhase},
    reason::Reason,
    seed::Outcome,
};
pub use step::Step;

use crate::{observe::Target, view::RestoreView};

/// Keeps an EtcdRestore, and so its offer, for as long as a cluster may have no other copy of the data.
pub const FINALIZER: &str = "etcd.database.coreos.com/donor";

type Rule = fn(&RestoreView, &EtcdCluster) -> Option<Step>;

/// The rules until the cluster commits. The first step wins. Without one, the data is restored.
const BEFORE_COMMIT: &[Rule] = &[
    order::already_applied,
    order::abandoned_before,
    order::record_predecessors,
    expiry::expire,
    staging::version_too_old,
    users::refuse_drop,
    order::superseded,
    staging::hibernated,
    order::wait_for_turn,
    survivor::await_stop,
];

pub fn next(view: &RestoreView) -> Step {
    let restore = &view.restore;
    let step = match &restore.spec.drill {
        _ if order::awaits_record(view) => Step::AwaitCluster,
        _ if is_deleted(restore) => while_deleted(view),
        Some(drill) => drill::next(view, drill),
        None if is_over(restore, &view.id) => Step::Idle,
        None => switch::after_commit(view).unwrap_or_else(|| before_commit(view)),
    };
    match step {
        Step::BackOff(_) if view.status.survivor.is_some() => Step::ReleaseSurvivor,
        Step::Offer if !has_finalizer(restore) => Step::SetFinalizer(true),
        // With it there is a reconcile after the final status, which deletes the pod.
        Step::CreatePod if restore.spec.drill.is_none() && !has_finalizer(restore) => Step::SetFinalizer(true),
        Step::Postpone(_) | Step::BackOff(_) if view.may_have_written_keys() => step,
        Step::Idle | Step::Postpone(_) | Step::BackOff(_) if has_finalizer(restore) => Step::SetFinalizer(false),
        step => step,
    }
}

fn before_commit(view: &RestoreView) -> Step {
    // The cluster operator may have read the offer before it was taken back.
    if view.status.offer.is_none() && view.own_switch().is_some_and(|switch| switch.phase == SwitchPhase::Seeding) {
        return Step::AwaitCluster;
    }
    let step = match &view.target {
        _ if !view.has_begun() => Step::Begin,
        // It changes nothing, so it need not wait for its turn.
        Target::Present(cluster) if view.restore.spec.is_dry_run() => {
            staging::hibernated(view, cluster).unwrap_or_else(|| staging::write_keys(view))
        }
        Target::Present(cluster) => BEFORE_COMMIT.iter().find_map(|rule| rule(view, cluster)).unwrap_or_else(|| {
            if view.writes_in_place() { staging::write_keys(view) } else { staging::offer_seed(view, cluster) }
        }),
        Target::Missing => {
            let name = view.restore.spec.cluster_name().unwrap_or_default();
            let message = format!("spec.etcdCluster.name: EtcdCluster {name:?} does not exist in this namespace");
            Step::Postpone(Reason::ClusterNotFound.because(message))
        }
        Target::Unreadable(cause) => cluster_unreadable(cause),
    };
    match step {
        Step::Wait(_) | Step::Watch(_) | Step::RecordStaged(_) | Step::Fail(_) => step,
        _ if view.status.offer.is_some() => Step::Withdraw,
        _ => step,
    }
}

/// A restored member without a volume is seeded again if it loses its pod, so the offer stays until it serves.
fn while_deleted(view: &RestoreView) -> Step {
    if let Target::Unreadable(cause) = &view.target {
        return cluster_unreadable(cause);
    }
    // The cluster records how a restore of keys ended, so that the same object does not write them again.
    if view.status.keys.is_some()
        && view.has_begun()
        && !is_over(&view.restore, &view.id)
        && let Ok(Outcome::Keys(result)) = staging::own_pod(view)
    {
        return Step::FinishKeys(result);
    }
    if view.may_have_written_keys() {
        let message = "it was deleted before it had finished, and may have written some of its keys";
        return Step::Finish(RestorePhase::Failed, Reason::Withdrawn.because(message));
    }
    let Some(switch) = view.own_switch().filter(|switch| !switch.has_volume) else { return Step::Idle };
    match switch.phase {
        // The cluster operator may have read the offer before the deletion, and may still commit.
        SwitchPhase::Seeding => Step::Wait(Reason::Withdrawn.because("waiting for the cluster to give up its seed")),
        SwitchPhase::Committed | SwitchPhase::Switching => Step::FollowSwitch(switch::describe(switch)),
        _ => Step::Idle,
    }
}

/// The cluster may have committed, so the offer stays as it is.
fn cluster_unreadable(cause: &str) -> Step {
    Step::Wait(Reason::ClusterInvalid.because(format!("the EtcdCluster cannot be read: {cause}")))
}

/// Whether a reconcile need not read anything. A restore stays finished even if its cluster is created again.
pub fn is_final(restore: &EtcdRestore, id: &str) -> bool {
    (is_deleted(restore) || is_over(restore, id)) && !has_finalizer(restore)
}

fn is_over(restore: &EtcdRestore, id: &str) -> bool {
    let status = restore.status.as_ref().filter(|status| status.id.as_deref() == Some(id));
    restore.spec.drill.is_none() && status.and_then(|status| status.phase).is_some_and(RestorePhase::is_final)
}

fn is_deleted(restore: &EtcdRestore) -> bool {
    restore.metadata.deletion_timestamp.is_some()
}

fn has_finalizer(restore: &EtcdRestore) -> bool {
    restore.finalizers().iter().any(|name| name == FINALIZER)
}
