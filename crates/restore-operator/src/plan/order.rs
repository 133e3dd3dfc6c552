//! Which of two requests came first, also when one of them has been deleted.

use jiff::Timestamp;
use kube::ResourceExt;
use quorate_core::api::{AppliedRestore, EtcdCluster, EtcdRestore, RestorePhase};

use super::progress;
use crate::{identity, observe::World};

/// When a request that has no status yet was made. An edit leaves no time behind.
pub fn created(restore: &EtcdRestore) -> Option<Timestamp> {
    let time = restore.metadata.creation_timestamp.as_ref()?;
    (restore.metadata.generation == Some(1)).then_some(time.0)
}

/// The identity and the time of a restore's request.
fn request(restore: &EtcdRestore) -> Option<(String, Timestamp)> {
    match restore.status.as_ref().and_then(|status| status.id.clone().zip(status.requested_at)) {
        None => Some((identity::of(restore).ok()?, created(restore)?)),
        recorded => recorded,
    }
}

/// Creation times are whole seconds, so names break ties.
fn is_earlier(world: &World, rival: &EtcdRestore) -> bool {
    let ours = (world.status.requested_at, world.restore.name_any());
    request(rival).is_some_and(|(_, time)| (Some(time), rival.name_any()) < ours)
}

fn applied(cluster: &EtcdCluster) -> impl Iterator<Item = &AppliedRestore> {
    cluster.status.iter().flat_map(|status| &status.applied_restores)
}

/// The identities whose data this restore may replace.
pub fn predecessors(world: &World, cluster: &EtcdCluster) -> Vec<String> {
    let taken = applied(cluster).map(|it| &it.id).chain(progress(cluster).map(|it| &it.id)).cloned();
    let queued = world.rivals.iter().filter(|rival| is_earlier(world, rival)).filter_map(request).map(|(id, _)| id);
    let mut all: Vec<_> = taken.chain(queued).collect();
    all.sort();
    all.dedup();
    all
}

/// Names a restore that has been applied and is not known to have been requested before this one.
pub fn overtaker(world: &World, cluster: &EtcdCluster) -> Option<String> {
    let named = |name: &str| format!("EtcdRestore {name:?}");
    let has_run = |rival: &EtcdRestore| {
        rival.status.as_ref().is_some_and(|status| {
            status.phase == Some(RestorePhase::Succeeded) || applied(cluster).any(|it| applied_by(it, rival))
        })
    };
    if let Some(rival) = world.rivals.iter().find(|rival| has_run(rival) && !is_earlier(world, rival)) {
        return Some(named(&rival.name_any()));
    }
    let is_known = |it: &AppliedRestore| {
        world.status.predecessors.iter().flatten().any(|id| *id == it.id)
            || world.rivals.iter().any(|rival| applied_by(it, rival))
    };
    let stranger = applied(cluster).find(|it| !is_known(it))?;
    let last = progress(cluster).filter(|it| it.id == stranger.id);
    Some(last.map_or_else(|| format!("the restore with identity {}", stranger.id), |it| named(&it.name)))
}

fn applied_by(applied: &AppliedRestore, restore: &EtcdRestore) -> bool {
    restore.uid().as_ref() == Some(&applied.uid) && request(restore).is_some_and(|(id, _)| id == applied.id)
}
