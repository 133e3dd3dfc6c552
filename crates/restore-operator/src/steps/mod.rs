//! Stage 3: the one thing to do next.

pub mod behind;
pub mod cached_failure;
mod drill;
pub mod expiry;
pub mod order;
pub mod point;
pub mod staging;
mod step;
mod switch;
#[cfg(test)]
mod tests;

use kube::ResourceExt;
use quorate_core::{
    api::{EtcdCluster, EtcdRestore, RestorePhase, SwitchPhase},
    reason::Reason,
};
pub use step::{DonorRepair, Step};

use crate::{observe::Target, view::RestoreView};

/// Keeps an EtcdRestore, and so its donor, for as long as a cluster may have no other copy of the data.
pub const FINALIZER: &str = "etcd.database.coreos.com/donor";

/// The rules until the cluster commits. The first step wins. Without one, the data is staged and offered.
const BEFORE_COMMIT: &[fn(&RestoreView, &EtcdCluster) -> Option<Step>] = &[
    order::already_applied,
    order::record_predecessors,
    expiry::expire,
    staging::version_too_old,
    order::superseded,
    order::wait_for_turn,
    staging::await_survivor,
];

pub fn next(view: &RestoreView) -> Step {
    let restore = &view.restore;
    let step = match &restore.spec.drill {
        _ if is_deleted(restore) => while_deleted(view),
        _ if is_over(restore, &view.id) => Step::Idle,
        Some(drill) => drill::next(view, drill),
        None => switch::after_commit(view).unwrap_or_else(|| before_commit(view)),
    };
    let asks_for_survivor = view.status.survivor.is_some();
    match step {
        // These steps drop the request, and the survivor would then start on a volume that the pod still mounts.
        Step::Begin | Step::Finish(..) | Step::Postpone(_) if asks_for_survivor && view.donor.pod.is_some() => {
            Step::DeletePod
        }
        Step::BackOff(_) if asks_for_survivor => Step::ReleaseSurvivor,
        Step::Offer(_) if !has_finalizer(restore) => Step::SetFinalizer(true),
        Step::Idle | Step::Postpone(_) | Step::BackOff(_) if has_finalizer(restore) => Step::SetFinalizer(false),
        step => step,
    }
}

fn before_commit(view: &RestoreView) -> Step {
    let step = match &view.target {
        _ if !view.has_begun() => Step::Begin,
        Target::Present(cluster) => BEFORE_COMMIT
            .iter()
            .find_map(|rule| rule(view, cluster))
            .unwrap_or_else(|| staging::stage_and_offer(view, cluster)),
        Target::Missing => {
            let name = view.restore.spec.cluster_name().unwrap_or_default();
            let message = format!("spec.etcdCluster.name: EtcdCluster {name:?} does not exist in this namespace");
            Step::Postpone(Reason::ClusterNotFound.because(message))
        }
        Target::Unreadable(cause) => cluster_unreadable(cause),
    };
    if view.status.donor.is_some() && !matches!(step, Step::Wait(_)) { Step::Withdraw } else { step }
}

/// The donor is garbage collected with the EtcdRestore, so the finalizer stays while the cluster depends on the donor.
fn while_deleted(view: &RestoreView) -> Step {
    if let Target::Unreadable(cause) = &view.target {
        return cluster_unreadable(cause);
    }
    let Some(switch) = view.own_switch().filter(|switch| !switch.has_volume) else { return Step::Idle };
    match switch.phase {
        // The cluster operator may have read the offer before the deletion, and may still commit.
        SwitchPhase::Seeding => {
            Step::Wait(Reason::Withdrawn.because("waiting for the cluster operator to give up its copy of the donor"))
        }
        SwitchPhase::Committed | SwitchPhase::Switching => switch::follow(view, switch),
        _ => Step::Idle,
    }
}

/// The cluster may have committed, so the donor and the offer stay as they are.
fn cluster_unreadable(cause: &str) -> Step {
    Step::Wait(Reason::ClusterInvalid.because(format!("the EtcdCluster cannot be read: {cause}")))
}

/// Whether a reconcile need not read anything. A restore stays finished even if its cluster is created again.
pub fn is_final(restore: &EtcdRestore, id: &str) -> bool {
    (is_deleted(restore) || is_over(restore, id)) && !has_finalizer(restore)
}

fn is_over(restore: &EtcdRestore, id: &str) -> bool {
    let status = restore.status.as_ref().filter(|status| status.id.as_deref() == Some(id));
    status.and_then(|status| status.phase).is_some_and(RestorePhase::is_final)
}

fn is_deleted(restore: &EtcdRestore) -> bool {
    restore.metadata.deletion_timestamp.is_some()
}

fn has_finalizer(restore: &EtcdRestore) -> bool {
    restore.finalizers().iter().any(|name| name == FINALIZER)
}
