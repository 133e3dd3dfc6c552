//! Stage 4: the writes that carry out the step, and that make each object what it should be.
//!
//! No write depends on another of the same reconcile: whatever it needs must have been observed.

use quorate_core::{
    api::VolumeRetention,
    reason::{Finding, Reason},
};

use crate::{
    steps::Step,
    view::{Cluster, ClusterView, Obstacle, Unstarted},
};

mod alarms;
mod auth;
mod certificates;
mod child;
mod cleanup;
mod network_policy;
mod pods;
mod secrets;
mod seed;
mod services;
mod step;
mod users;
mod volumes;
mod write;

pub use write::{ChildContent, EtcdCall, Turn, UserCall, Write};

#[derive(Default)]
pub struct Objects {
    pub writes: Vec<Write>,
    /// The members of which nothing is left, so that their records can go.
    pub departed: Vec<String>,
    /// An object of the cluster's whose name something else has taken.
    pub name_taken: Option<Finding>,
    pub secrets: Option<Finding>,
    pub certificates: Option<Finding>,
    pub auth: Option<Finding>,
    pub users: Option<Finding>,
}

/// `view` has the step's intents recorded.
pub fn plan(view: &ClusterView, step: &Step) -> Objects {
    let mut objects = Objects::default();
    let writes = &mut objects.writes;
    if view.spec().paused {
        volumes::release(view, writes);
        pods::readmit_after_defragmentation(view, writes);
        return objects;
    }
    seed::keep(view, writes);
    step::carry_out(view, step, writes);
    alarms::clear_no_space(view, writes);
    objects.certificates = certificates::keep(view, writes);
    objects.auth = auth::keep(view, writes);

    objects.users = users::keep(view, writes);
    objects.name_taken = services::keep(view, writes).or(network_policy::keep(view, writes));
    for member in view.members().filter(|member| !cleanup::has_left(*member)) {
        if pods::may_start(member) {
            volumes::keep(view, member, writes);
            pods::keep(view, member, writes);
        } else if view.is_stopped() {
            volumes::keep(view, member, writes);
        }
    }
    // After the pods, since the search for a new key must not hold up a repair.
    objects.secrets = secrets::keep(view, view.wanted.frozen, writes).or(secrets::keep_kit(view, writes));
    objects.departed = cleanup::clean_up(view, writes);
    keep_finalizer(view, writes);
    writes.sort_by_key(Write::turn);
    objects
}

/// For a cluster that may have no members yet. Also returns what it waits for.
pub fn plan_start(Unstarted { cluster, obstacle }: &Unstarted) -> (Vec<Write>, Finding) {
    let mut writes = Vec::new();
    let finding = match obstacle {
        Obstacle::Waiting(finding) => finding.clone(),
        Obstacle::NoSecrets => secrets::keep(cluster, false, &mut writes)
            .or(certificates::keep(cluster, &mut writes))
            .unwrap_or_else(certificates::preparing),
        Obstacle::Adoption(adoption) => {
            let owned = cluster.spec().volume_retention == Some(VolumeRetention::Delete);
            writes.extend(adoption.pods.iter().cloned().map(|(pod, settings)| Write::SetPodSettings {
                pod,
                settings: Box::new(settings),
                changes_image: false,
            }));
            let volumes = adoption.volumes.iter().cloned();
            writes.extend(volumes.map(|(volume, record)| Write::LabelVolume { volume, record, owned }));
            Reason::Adopting
                .because("Marking the pods and volume claims of coreos/etcd-operator. Nothing is restarted.")
        }
    };
    keep_finalizer(cluster, &mut writes);
    (writes, finding)
}

/// It goes only once the cluster's objects have their owner again, or a deletion would leave them behind.
fn keep_finalizer(cluster: &Cluster, writes: &mut Vec<Write>) {
    let sets_owner = |write: &Write| {
        matches!(write, Write::Child { over: Some(_), .. } | Write::LabelPod { .. } | Write::LabelVolume { .. })
    };
    if cluster.is_joined() {
        writes.extend((!cluster.has_finalizer() && !cluster.is_deleted()).then_some(Write::Finalizer(true)));
    } else if cluster.has_finalizer() && !cluster.observed.cluster.is_joined() && !writes.iter().any(sets_owner) {
        writes.push(Write::Finalizer(false));
    }
}
