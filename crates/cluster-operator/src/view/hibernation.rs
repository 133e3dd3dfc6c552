//! `size: 0`: the members stop once the backups have all their writes, and start again on their volumes.

use std::time::Duration;

use quorate_core::{
    api::{Hibernation, HibernationPhase, JoinPhase},
    reason::{Finding, Reason},
};

use super::{
    checks::Check,
    cluster::{Cluster, Member},
    diagnosis::{RESTART_TIME, START_TIME},
};
use crate::observe::{BackupView, PodState};

/// For this long the change logs must also catch up with new writes. Clients that never stop would hold it for ever.
const LAST_CALL: Duration = Duration::from_secs(30);

pub(super) fn follow(cluster: &mut Cluster) {
    let (spec, now, old) = (cluster.spec(), cluster.observed.now, cluster.status.hibernation);
    // There `size: 0` means going back.
    let has_source = cluster.status.join.as_ref().is_some_and(|join| join.phase != JoinPhase::Done);
    let size = i32::try_from(cluster.active().count()).unwrap_or(1).clamp(1, 9);
    cluster.status.hibernation = match old.map(|old| (old.phase, old)) {
        _ if cluster.is_switching() || has_source => None,
        _ if spec.paused => old,
        Some((HibernationPhase::Waiting | HibernationPhase::Stopped, _)) if spec.size == 0 => old,
        _ if spec.size == 0 => Some(Hibernation { phase: HibernationPhase::Waiting, since: now, revision: 0, size }),
        Some((HibernationPhase::Stopped, old)) => {
            Some(Hibernation { phase: HibernationPhase::Waking, since: now, ..old })
        }
        Some((HibernationPhase::Waking, waking)) if is_still_waking(cluster, cluster.since(waking.since)) => old,
        _ => None,
    };

    let is_waiting = |record: &Hibernation| record.phase == HibernationPhase::Waiting && !spec.paused;
    let Some(mut waiting) = cluster.status.hibernation.filter(is_waiting) else { return };
    if cluster.since(waiting.since) < LAST_CALL || waiting.revision == 0 {
        let present = cluster.quorum.map_or(cluster.status.revision, |quorum| quorum.revision);
        waiting.revision = waiting.revision.max(present);
    }
    if obstacle(cluster, &waiting).is_none() {
        (waiting.phase, waiting.since) = (HibernationPhase::Stopped, now);
    }
    cluster.status.hibernation = Some(waiting);
}

/// Afterwards a member that is still down has a fault, and gets the usual care.
fn is_still_waking(cluster: &Cluster, time: Duration) -> bool {
    let is_starting = |member: Member| member.pod().is_some_and(|pod| pod.state == PodState::Starting);
    let has_just_started = |member: Member| {
        member
            .pod()
            .and_then(|pod| pod.running_since.filter(|_| !pod.has_exited))
            .is_some_and(|since| cluster.since(since) < RESTART_TIME)
    };
    let patience = if cluster.members().any(|member| is_starting(member) || has_just_started(member)) {
        START_TIME
    } else {
        RESTART_TIME
    };
    let is_back = |voter: Member| voter.is_ready() && voter.live_pod().is_some();
    time < patience && !cluster.voters().all(is_back)
}

/// What the members must not be stopped before.
fn obstacle(cluster: &Cluster, waiting: &Hibernation) -> Option<String> {
    if let Some(member) =
        cluster.members().find(|member| member.started && member.live_pod().is_some() && !member.data_outlives_pod())
    {
        return Some(format!("{} has no lasting volume, and would lose its data", member.name));
    }
    // A log cannot catch up with a cluster that is down.
    let may_return = cluster.since(waiting.since) < RESTART_TIME;
    let serves =
        cluster.quorum.is_some() || cluster.members().filter_map(Member::live_pod).any(|pod| pod.ready || may_return);
    if !serves || !cluster.checks.has(Check::LogBeforeHibernation) {
        return None;
    }
    let Some(backups) = &cluster.observed.backups else { return Some("the EtcdBackups cannot be listed".to_owned()) };
    let is_behind = |backup: &&BackupView| {
        backup.is_uploading || (backup.is_continuous && backup.logged_revision < Some(waiting.revision))
    };
    let name = &backups.iter().find(is_behind)?.name;
    Some(format!("the EtcdBackup {name} has yet to catch up. If it cannot, mend or suspend it"))
}

impl Cluster<'_> {
    pub fn is_stopped(&self) -> bool {
        self.status.hibernation_phase() == Some(HibernationPhase::Stopped)
    }

    /// Why the members still run, although `size` is 0.
    pub fn waiting_to_hibernate(&self) -> Option<Finding> {
        let waiting = self.status.hibernation.filter(|record| record.phase == HibernationPhase::Waiting)?;
        let cause = obstacle(self, &waiting)?;
        Some(Reason::Hibernating.because(format!("Waiting since {:.0} to stop the members: {cause}.", waiting.since)))
    }

    /// Why no client is served, if that is by request.
    pub(super) fn hibernated(&self) -> Option<Finding> {
        match self.status.hibernation_phase()? {
            HibernationPhase::Waiting => None,
            HibernationPhase::Stopped => {
                Some(Reason::Hibernated.because("spec.size is 0: the members are stopped, and their volumes are kept."))
            }
            HibernationPhase::Waking => Some(Reason::Waking.because("Starting the members on their volumes.")),
        }
    }
}
