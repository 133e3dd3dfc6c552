//! Stage 2: the stored status, brought up to date with the spec, the clock and the change log's follower.

pub mod hibernation;
pub mod log;

use std::time::Duration;

use jiff::Timestamp;
use kube::ResourceExt;
use quorate_core::{
    api::{BackupAttempt, BackupPolicy, BackupRequest, EtcdBackup, EtcdBackupStatus, RUN_NOW_ANNOTATION},
    reason::{
        Finding,
        condition::{READY, STALLED},
    },
    schedule::{Cursor, Schedule, whole_second},
};

use crate::{
    log::Health,
    observe::{Observed, demands::Demands},
    settings,
};

pub struct BackupView {
    pub now: Timestamp,
    pub policy: BackupPolicy,
    /// It records what has fallen due, and is stored before any upload begins.
    pub status: EtcdBackupStatus,
    /// When the next backup falls due. `None` for a one-shot backup.
    pub next_slot: Result<Option<Timestamp>, Finding>,
    pub log_health: Health,
    /// A one-shot backup that coreos/etcd-operator ran, and that nobody has asked to repeat.
    pub is_inherited: bool,
    pub is_edited: bool,
    pub has_new_request: bool,
}

pub fn build(observed: &Observed) -> BackupView {
    let (backup, now) = (&observed.backup, observed.now);
    let (policy, mut status) = (settings::policy(&backup.spec), backup.status.clone().unwrap_or_default());
    // Reconciles of one object never overlap, so an attempt that is still there was cut off.
    status.unfinished = status.attempt.take().or(status.unfinished);
    hibernation::record(&mut status, &policy, observed.demands.is_hibernated, now);
    let log_health = log::update(&mut status, &backup.spec, observed.follower.clone(), now);
    let has_new_request = record_request(backup, &mut status, now);
    let is_edited = status.observed_generation != backup.metadata.generation;
    let schedule = settings::schedule(&policy);
    // Only coreos/etcd-operator leaves a result without a generation, so an inherited one is given none.
    let has_old_result = status.observed_generation.is_none() && (status.succeeded || !status.reason.is_empty());
    let is_inherited = has_old_result && matches!(schedule, Ok(None)) && status.request.is_none();
    let next_slot =
        schedule.map(|schedule| Some(advance_schedule(&schedule?, &policy, observed.demands, &mut status, now)));
    if !is_inherited {
        status.observed_generation = backup.metadata.generation;
        // Flux and Helm would take the old failure for that of the edit that mends it.
        if is_edited && status.conditions.iter().any(|condition| condition.type_ == STALLED) {
            status.conditions.retain(|condition| ![READY, STALLED].contains(&condition.type_.as_str()));
        }
        if next_slot.is_ok() {
            status.cadence = settings::cadence(&policy);
        }
        if next_slot == Ok(None) {
            (status.schedule, status.due_slot) = (None, None);
        }
    }
    BackupView { now, policy, status, next_slot, log_health, is_inherited, is_edited, has_new_request }
}

/// Returns whether the annotation has a new value.
fn record_request(backup: &EtcdBackup, status: &mut EtcdBackupStatus, now: Timestamp) -> bool {
    let requested =
        backup.annotations().get(RUN_NOW_ANNOTATION).filter(|&value| Some(value) != status.last_request.as_ref());
    if requested == status.request.as_ref().map(|request| &request.value) {
        return false;
    }
    status.request = requested.map(|value| BackupRequest { value: value.clone(), slot: unused_slot(status, now) });
    requested.is_some()
}

/// A slot for a run outside the schedule, which no upload that began earlier can serve.
fn unused_slot(status: &EtcdBackupStatus, now: Timestamp) -> Timestamp {
    let finished = status.last_backup.as_ref().and_then(|last| last.slot);
    let begun = status.unfinished.as_ref().and_then(|attempt| attempt.slot);
    let after_those = finished.max(begun).and_then(|slot| slot.checked_add(Duration::from_secs(1)).ok());
    after_those.map_or(whole_second(now), |slot| slot.max(whole_second(now)))
}

/// A schedule is due at once, unless it goes on from a backup of coreos/etcd-operator, which left only a date.
fn first_cursor(status: &EtcdBackupStatus, now: Timestamp) -> Cursor {
    let inherited = status.last_success_date.filter(|_| status.last_backup.is_none());
    let slot = inherited.map(|date| whole_second(date.min(now)));
    Cursor { last_slot: slot, ..Cursor::new(slot.unwrap_or(now)) }
}

/// Records the latest slot that is due, whose run also serves the earlier ones. Returns when the next falls due.
fn advance_schedule(
    schedule: &Schedule,
    policy: &BackupPolicy,
    demands: Demands,
    status: &mut EtcdBackupStatus,
    now: Timestamp,
) -> Timestamp {
    let mut cursor = status.schedule.unwrap_or_else(|| first_cursor(status, now));
    let mut fell_due = None;
    if status.schedule.is_some() && status.cadence != settings::cadence(policy) {
        // The operator may have been down when the old schedule's slot came.
        fell_due = status.next_run.filter(|slot| *slot <= now);
        // A run on request has served every slot of the new schedule before it.
        let last_run = status.last_backup.as_ref().and_then(|last| last.slot);
        if let Some(served) =
            last_run.and_then(|slot| schedule.due(&cursor, slot)).filter(|served| Some(*served) <= last_run)
        {
            cursor.complete(served);
        }
        schedule.take_over(&mut cursor, now);
    }
    status.schedule = Some(cursor);
    let requested = status.request.as_ref().map(|request| request.slot);
    let extra = log::snapshot_wanted_at(status, policy).into_iter().chain(for_upgrade(demands, status)).min();
    status.due_slot =
        match [status.due_slot, requested, fell_due, schedule.due(&cursor, now)].into_iter().max().flatten() {
            _ if policy.suspend => requested,
            None if !status.succeeded || extra.is_some_and(|time| time <= now) => Some(unused_slot(status, now)),
            due => due,
        };
    extra.map_or(schedule.next(&cursor), |time| time.min(schedule.next(&cursor)))
}

/// When to take the backup that an upgrade waits for. A start is recorded in whole seconds, so this is rounded up.
fn for_upgrade(demands: Demands, status: &EtcdBackupStatus) -> Option<Timestamp> {
    let after = demands.backup_after.filter(|after| status.last_success_date < Some(*after))?;
    Timestamp::from_second(after.as_second() + i64::from(after.subsec_nanosecond() > 0)).ok()
}

/// Whether the run for `slot` is only for an upgrade.
pub fn is_for_upgrade(policy: &BackupPolicy, demands: Demands, status: &EtcdBackupStatus, slot: Timestamp) -> bool {
    let (Ok(Some(schedule)), Some(cursor)) = (settings::schedule(policy), &status.schedule) else { return false };
    for_upgrade(demands, status).is_some() && schedule.due(cursor, slot).is_none()
}

/// Whether the run for `slot` is one that retention must not count among the schedule's own.
pub fn is_unscheduled(policy: &BackupPolicy, status: &EtcdBackupStatus, slot: Timestamp) -> bool {
    let (Ok(Some(schedule)), Some(cursor)) = (settings::schedule(policy), &status.schedule) else { return false };
    // The points after new recipients need only the new key as long as this snapshot is kept.
    let has_new_encoding = status.continuous.as_ref().is_some_and(log::lacks_encoding);
    // Without either of these, the run is for a slot of the schedule as it was before an edit.
    let has_other_cause = status.request.is_some() || log::snapshot_wanted_at(status, policy).is_some();
    policy.suspend || has_new_encoding || (has_other_cause && schedule.due(cursor, slot).is_none())
}

/// The scheduled attempts that were given up, and that were for the same slot of the schedule as a run for `slot`.
pub fn leftovers_for(policy: &BackupPolicy, status: &EtcdBackupStatus, slot: Timestamp) -> Vec<BackupAttempt> {
    let (Ok(Some(schedule)), Some(cursor)) = (settings::schedule(policy), &status.schedule) else { return Vec::new() };
    let Some(due) = schedule.due(cursor, slot) else { return Vec::new() };
    let is_for_it =
        |attempt: &&BackupAttempt| !attempt.unscheduled && attempt.slot.is_some_and(|own| due <= own && own < slot);
    status.leftovers.iter().filter(is_for_it).cloned().collect()
}

/// For how many seconds the schedule has run by `slot`, less the time in which a backup was overdue or the
/// cluster hibernated.
pub fn schedule_age(policy: &BackupPolicy, status: &EtcdBackupStatus, slot: Timestamp) -> Option<i64> {
    let counted_until = settings::schedule(policy).ok()??.next(status.schedule.as_ref()?).min(slot);
    let Some(last) = &status.last_backup else { return Some(0) };
    let since_last = last.slot.map_or(0, |last| counted_until.duration_since(last).as_secs());
    let since_last = since_last.saturating_sub(status.hibernation.map_or(0, |hibernation| hibernation.seconds)).max(0);
    Some(last.schedule_age.unwrap_or(0).saturating_add(since_last))
}
