//! Decides a restore's next step.

pub mod behind;
mod drill;
pub mod expiry;
mod order;
pub mod point;
mod staging;

use jiff::Timestamp;
use kube::ResourceExt;
pub use order::created;
use quorate_core::api::{Condition, EtcdCluster, EtcdRestore, RestorePhase, RestoreProgress, SwitchPhase};
pub use staging::claim;

use crate::{
    donor::{Health, health},
    inside::Fetched,
    note::Note,
    observe::{Target, World},
};

/// Keeps an EtcdRestore, and so its donor, for as long as a cluster may have no other copy of the data.
pub const FINALIZER: &str = "etcd.database.coreos.com/donor";
/// About ten minutes of back-off. A cluster that waits for a donor takes no other restore.
const MOST_REBUILDS: u32 = 10;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Step {
    /// Remove what an earlier identity left, and record the present one.
    Begin,
    /// Record the restores that came before this one.
    Queue(Vec<String>),
    /// Take back the offer. It comes before anything happens to the donor, so that no offer outlives its data.
    Withdraw,
    /// Remove the donor and record a final phase.
    Conclude(RestorePhase, Note),
    /// Remove the donor and leave the cluster to other restores.
    StandBy(Note),
    /// Remove a donor that failed, and back off.
    Fail(Note),
    /// Remove a pod that no longer matches the specs.
    Discard,
    BackOff {
        until: Timestamp,
    },
    /// Ask the cluster to stop the member whose data is wanted.
    AskForSurvivor,
    /// Let that member run again. No donor mounts its volume.
    ReleaseSurvivor,
    /// Find the backup that the spec means, and record it.
    Resolve,
    Stage,
    /// Say how far the donor is.
    Watch(Note),
    /// Add the finalizer, or remove it.
    Hold(bool),
    /// Nothing is left to do.
    Rest,
    /// No drill is due. Remove what is left of a donor.
    AwaitDrill {
        next: Option<Timestamp>,
    },
    StartDrill,
    /// Check the donor's data, and record the drill's result.
    FinishDrill(Fetched),
    /// Check the donor's data and offer it.
    Offer(Fetched),
    Wait(Note),
    /// The cluster has committed. Say how far it is, and keep a donor at hand if it may need one.
    Follow(Note, Upkeep),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Upkeep {
    Nothing,
    RemovePod,
    /// Without a Service, so that it is not cloned with the snapshot's own password and alarms.
    CreatePod,
    /// Mend the data of a rebuilt donor as before the offer, then give it its Service.
    Publish,
}

/// Whether there is no need even to look. A restore stays ended, even if its cluster is later created anew.
pub fn is_final(restore: &EtcdRestore, id: &str) -> bool {
    (is_deleted(restore) || is_over(restore, id)) && !is_held(restore)
}

fn is_over(restore: &EtcdRestore, id: &str) -> bool {
    restore.status.as_ref().is_some_and(|status| status.id.as_deref() == Some(id) && has_ended(status.phase))
}

fn is_deleted(restore: &EtcdRestore) -> bool {
    restore.metadata.deletion_timestamp.is_some()
}

fn is_held(restore: &EtcdRestore) -> bool {
    restore.finalizers().iter().any(|it| it == FINALIZER)
}

fn has_ended(phase: Option<RestorePhase>) -> bool {
    phase.is_some_and(RestorePhase::is_final)
}

pub fn plan(world: &World, now: Timestamp) -> Step {
    let restore = &world.restore;
    let step = match (&restore.spec.drill, restore.spec.cluster_name()) {
        _ if is_deleted(restore) => while_deleted(world, now),
        _ if is_over(restore, &world.id) => Step::Rest,
        (Some(drill), _) => drill::plan(world, drill, now),
        (None, name) => for_cluster(world, name.unwrap_or_default(), now),
    };
    let has_request = world.status.survivor.is_some();
    match step {
        // These drop the request, after which the survivor may start on the volume that the pod still mounts.
        Step::Begin | Step::Conclude(..) | Step::StandBy(_) if has_request && world.donor.pod.is_some() => {
            Step::Discard
        }
        Step::BackOff { .. } if has_request => Step::ReleaseSurvivor,
        Step::Offer(_) if !is_held(restore) => Step::Hold(true),
        Step::Rest | Step::StandBy(_) | Step::BackOff { .. } if is_held(restore) => Step::Hold(false),
        step => step,
    }
}

/// The donor is owned by the EtcdRestore and goes with it, so the object stays while the cluster depends on the donor.
fn while_deleted(world: &World, now: Timestamp) -> Step {
    if let Target::Unreadable(cause) = &world.target {
        return unreadable(cause);
    }
    let ours = world.cluster().and_then(progress).filter(|it| is_ours(world, &it.uid, &it.id) && !it.has_volume);
    match ours.map(|it| (it, it.phase)) {
        // A pass that read the offer before the deletion may still commit.
        Some((_, SwitchPhase::Seeding)) => {
            Step::Wait(Note::new("Withdrawn", "waiting for the cluster operator to give up its copy of the donor"))
        }
        Some((progress, SwitchPhase::Committed | SwitchPhase::Switching)) => follow(world, progress, now),
        _ => Step::Rest,
    }
}

/// It may have committed, so everything stays as it is.
fn unreadable(cause: &str) -> Step {
    Step::Wait(Note::new("ClusterInvalid", format!("the EtcdCluster cannot be read: {cause}")))
}

fn for_cluster(world: &World, name: &str, now: Timestamp) -> Step {
    let step = match &world.target {
        Target::Present(cluster) => match after_commit(world, cluster, now) {
            Some(step) => return step,
            None => before_commit(world, cluster, now),
        },
        _ if world.status.id.as_ref() != Some(&world.id) => Step::Begin,
        Target::Missing => {
            let message = format!("spec.etcdCluster.name: EtcdCluster {name:?} does not exist in this namespace");
            Step::StandBy(Note::new("ClusterNotFound", message))
        }
        Target::Unreadable(cause) => unreadable(cause),
    };
    if world.status.donor.is_some() && !matches!(step, Step::Wait(_)) { Step::Withdraw } else { step }
}

fn progress(cluster: &EtcdCluster) -> Option<&RestoreProgress> {
    cluster.status.as_ref()?.restore.as_ref()
}

fn is_ours(world: &World, uid: &str, id: &str) -> bool {
    world.restore.uid().as_deref() == Some(uid) && world.status.id.as_deref() == Some(id)
}

/// The cluster's status decides, not ours: it may have committed an offer just as that was withdrawn.
fn after_commit(world: &World, cluster: &EtcdCluster, now: Timestamp) -> Option<Step> {
    let status = cluster.status.as_ref().filter(|_| !has_ended(world.status.phase))?;
    let ours = progress(cluster).filter(|it| is_ours(world, &it.uid, &it.id));
    match ours {
        Some(progress) if progress.phase == SwitchPhase::Seeding => return None,
        Some(progress) if !progress.is_over() => {
            return Some(follow(world, progress, now));
        }
        Some(progress) if progress.has_failed() => return Some(switch_failed(progress)),
        Some(_) => {}
        None if world.status.donor.is_some()
            && status.applied_restores.iter().any(|it| is_ours(world, &it.uid, &it.id)) =>
        {
            if !status.applied_restores.last().is_some_and(|it| is_ours(world, &it.uid, &it.id)) {
                return Some(superseded("the cluster took this restore, but another has replaced its data since"));
            }
        }
        None => return None,
    }
    Some(match Condition::find(&status.conditions, "Available") {
        Some(available) if available.is_true() => {
            let summary = format!("EtcdCluster {:?} serves the restored data", cluster.name_any());
            let detail = behind::describe(&world.status).unwrap_or_default();
            Step::Conclude(RestorePhase::Succeeded, with_detail("Restored", &summary, &detail))
        }
        other => {
            let detail = other.map_or("", |available| &available.message);
            Step::Follow(with_detail("Switching", "the restored cluster is not available yet", detail), Upkeep::Nothing)
        }
    })
}

fn switching(progress: &RestoreProgress) -> Note {
    with_detail("Switching", "the cluster is switching to the restored data", &progress.message)
}

fn switch_failed(progress: &RestoreProgress) -> Step {
    let note = with_detail("SwitchFailed", "set a new spec.runID to try again", &progress.message);
    Step::Conclude(RestorePhase::Failed, note)
}

fn superseded(cause: &str) -> Step {
    let message = format!("{cause}. To run this one after all, and lose the present data, set a new spec.runID");
    Step::Conclude(RestorePhase::Superseded, Note::new("Superseded", message))
}

/// Without volumes the old data is gone by now, and the first new member clones the donor again if its pod restarts.
fn follow(world: &World, progress: &RestoreProgress, now: Timestamp) -> Step {
    let mut note = switching(progress);
    let death = match world.donor.pod.as_ref().map(health) {
        Some(Health::Dead(death)) => Some(death),
        _ => None,
    };
    let is_alive = world.donor.pod.is_some() && death.is_none() && world.donor.secret.is_some();
    if progress.has_volume || (is_alive && is_whole(world)) {
        return Step::Follow(note, Upkeep::Nothing);
    }
    if is_alive {
        return Step::Follow(note, Upkeep::Publish);
    }
    if let Some(death) = &death {
        note.message = format!("{} ({}: {})", note.message, death.reason, death.message);
    }
    // An edit waits: status pins the source, and a new donor must show the same checksum and revision.
    let has_no_source = world.status.source.is_none() && staging::claim(world).is_none();
    let has_given_up = world.status.retry.is_some_and(|retry| retry.failures >= MOST_REBUILDS);
    if has_given_up
        || has_no_source
        || death.is_some_and(|it| matches!(it.reason.as_str(), "ObjectChanged" | "ObjectDamaged"))
    {
        // No donor can have the same data again, and the cluster waits for one for as long as the offer stands.
        return if world.status.donor.is_some() { Step::Withdraw } else { Step::Follow(note, Upkeep::Nothing) };
    }
    let upkeep = match &world.donor.pod {
        // A dead pod stays for the back-off, and so does its message.
        _ if world.status.retry.is_some_and(|retry| now < retry.not_before) => Upkeep::Nothing,
        Some(_) => Upkeep::RemovePod,
        None => Upkeep::CreatePod,
    };
    Step::Follow(note, upkeep)
}

fn is_whole(world: &World) -> bool {
    world.donor.secret.is_some() && world.donor.service.is_some()
}

fn before_commit(world: &World, cluster: &EtcdCluster, now: Timestamp) -> Step {
    if world.status.id.as_ref() != Some(&world.id) {
        return Step::Begin;
    }
    if is_applied(&world.restore, cluster) {
        // An earlier object of this identity began the switch, and it may not have ended well.
        match progress(cluster).filter(|it| it.id == world.id) {
            Some(it) if !it.is_over() => return Step::Wait(switching(it)),
            Some(it) if it.has_failed() => return switch_failed(it),
            _ => {}
        }
        // Whoever applies it again after a second loss must not be told that all is well.
        if availability(cluster).is_some_and(|available| !available.is_true()) {
            let message = "the cluster has taken this restore before, and is not available now. If it has lost its \
                           data again, restore the newest point under a new spec.runID";
            return Step::Wait(Note::new("AppliedBefore", message));
        }
        let message = "the cluster has taken this restore before. To run it again, and lose what was written since, \
                       set a new spec.runID";
        return Step::Conclude(RestorePhase::AlreadyApplied, Note::new("AlreadyApplied", message));
    }
    if world.status.predecessors.is_none() {
        // Until then the cluster may still learn from its volumes which restores it has taken.
        if !cluster.status.as_ref().is_some_and(|it| it.awaiting_restore || !it.members.details.is_empty()) {
            let ready = cluster.status.as_ref().and_then(|it| Condition::find(&it.conditions, "Ready"));
            let summary = "waiting for the cluster operator to take up the EtcdCluster";
            return Step::Wait(with_detail("ClusterPending", summary, ready.map_or("", |it| &it.message)));
        }
        return Step::Queue(order::predecessors(world, cluster));
    }
    if expiry::is_overdue(&world.status, now) && availability(cluster).is_some_and(Condition::is_true) {
        let message = "it was held up for an hour, and the cluster serves. To run it after all, and lose the present \
                       data, set a new spec.runID";
        return Step::Conclude(RestorePhase::Failed, Note::new("Expired", message));
    }
    if !cluster.restored_version().has_learners() {
        let message = "restored members need etcd 3.4 or later. Raise spec.version of the EtcdCluster";
        return Step::StandBy(Note::new("VersionTooOld", message));
    }
    if let Some(step) = give_way(world, cluster) {
        return step;
    }
    if let Some(step) = staging::await_survivor(world, cluster, now) {
        return step;
    }
    match staging::stage(world, now) {
        Ok(fetched) if world.status.donor.is_none() => Step::Offer(fetched),
        Ok(_) => Step::Wait(offered(world, cluster)),
        Err(step) => step,
    }
}

fn availability(cluster: &EtcdCluster) -> Option<&Condition> {
    Condition::find(&cluster.status.as_ref()?.conditions, "Available")
}

/// One restore of a cluster runs at a time, and the latest request has the last word.
fn give_way(world: &World, cluster: &EtcdCluster) -> Option<Step> {
    let phase = |restore: &EtcdRestore| restore.status.as_ref()?.phase;
    let requested = |restore: &EtcdRestore| restore.status.as_ref()?.requested_at;
    // Otherwise a forgotten restore would wipe the cluster on the day that its missing object appears.
    if let Some(later) = order::overtaker(world, cluster) {
        return Some(superseded(&format!("{later} was requested later, and the cluster has taken it")));
    }
    let rank = |restore: &EtcdRestore| {
        let stage = [RestorePhase::Staged, RestorePhase::Staging].iter().position(|it| Some(*it) == phase(restore));
        stage.map(|stage| (stage, requested(restore), restore.name_any()))
    };
    let ahead = match progress(cluster).filter(|progress| !progress.is_over()) {
        Some(progress) if is_ours(world, &progress.uid, &progress.id) => return None,
        Some(progress) => progress.name.clone(),
        None => {
            // One that only waits for its cluster to become available must not keep out the restore that repairs it.
            let first = world.rivals.iter().filter(|rival| !is_applied(rival, cluster)).filter_map(rank).min()?;
            rank(&world.restore).is_none_or(|ours| first < ours).then_some(first.2)?
        }
    };
    Some(Step::StandBy(Note::new("AnotherRestoreRunning", format!("waiting for EtcdRestore {ahead:?} to end"))))
}

fn is_applied(restore: &EtcdRestore, cluster: &EtcdCluster) -> bool {
    let id = restore.status.as_ref().and_then(|status| status.id.as_ref());
    cluster.status.iter().flat_map(|status| &status.applied_restores).any(|applied| Some(&applied.id) == id)
}

/// What a restore says while its offer stands.
pub fn offered(world: &World, cluster: &EtcdCluster) -> Note {
    match progress(cluster).filter(|it| is_ours(world, &it.uid, &it.id)) {
        _ if cluster.spec.paused => Note::new("ClusterPaused", "the data is staged, but the EtcdCluster is paused"),
        Some(it) => with_detail("Seeding", "the cluster is cloning the donor, and still has its old data", &it.message),
        None => Note::new("Offered", "the data is staged, and waits for the cluster operator to take it"),
    }
}

fn with_detail(reason: &str, summary: &str, detail: &str) -> Note {
    Note::new(reason, if detail.is_empty() { summary.to_owned() } else { format!("{summary}: {detail}") })
}

#[cfg(test)]
mod tests;
