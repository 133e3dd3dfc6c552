//! Decides whether an EtcdBackup is due.

use std::time::Duration;

use jiff::Timestamp;
use kube::ResourceExt;
use quorate_core::{
    api::{BackupPolicy, BackupRequest, Condition, EtcdBackup, EtcdBackupStatus, RUN_NOW_ANNOTATION},
    schedule::{Cursor, Schedule, whole_second},
};

use crate::{failure::Failure, log, report::READY, settings};

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Step {
    /// A one-shot backup to which coreos/etcd-operator gave a result. Running it again would overwrite its object.
    Inherited,
    Invalid(Failure),
    /// A one-shot backup that succeeded.
    Finished,
    Suspended,
    Wait {
        until: Timestamp,
    },
    /// A schedule was edited between runs. Try its settings now, so that a mistake does not wait for the next slot.
    Check {
        next: Timestamp,
    },
    /// A one-shot backup has no slot.
    Run {
        slot: Option<Timestamp>,
    },
}

/// Also records in `status` what has fallen due. That is stored before any upload begins.
pub fn plan(backup: &EtcdBackup, status: &mut EtcdBackupStatus, now: Timestamp) -> Step {
    let policy = settings::policy(&backup.spec);
    let is_asked = note_request(backup, status, now);
    let schedule = settings::schedule(&policy);
    // Only the old operator leaves a result without a generation.
    let is_inherited = status.observed_generation.is_none() && (status.succeeded || !status.reason.is_empty());
    if is_inherited && matches!(schedule, Ok(None)) && status.request.is_none() {
        return Step::Inherited;
    }
    let is_edited = status.observed_generation != backup.metadata.generation;
    status.observed_generation = backup.metadata.generation;
    let schedule = match schedule {
        Ok(schedule) => schedule,
        Err(failure) => return Step::Invalid(failure),
    };
    let next = schedule.map(|schedule| accrue(&schedule, &policy, status, now));
    status.cadence = settings::cadence(&policy);
    if next.is_none() {
        (status.schedule, status.owed) = (None, None);
    }
    match (next, status.owed) {
        _ if status.request.is_some() => {}
        (None, _) if status.succeeded => return Step::Finished,
        _ if policy.suspend => return Step::Suspended,
        (Some(next), None) => {
            let in_doubt = is_edited || Condition::find(&status.conditions, READY).is_some_and(|it| !it.is_true());
            return if in_doubt { Step::Check { next } } else { Step::Wait { until: next } };
        }
        _ => {}
    }
    match status.retry {
        Some(retry) if now < retry.not_before && !is_edited && !is_asked => Step::Wait { until: retry.not_before },
        _ => Step::Run { slot: status.owed },
    }
}

/// Returns whether the annotation has a new value.
fn note_request(backup: &EtcdBackup, status: &mut EtcdBackupStatus, now: Timestamp) -> bool {
    let asked =
        backup.annotations().get(RUN_NOW_ANNOTATION).filter(|&value| Some(value) != status.last_request.as_ref());
    if asked == status.request.as_ref().map(|request| &request.value) {
        return false;
    }
    status.request = asked.map(|value| BackupRequest { value: value.clone(), slot: unused_slot(status, now) });
    asked.is_some()
}

/// A slot for a run outside the schedule, which no upload that began earlier can serve.
fn unused_slot(status: &EtcdBackupStatus, now: Timestamp) -> Timestamp {
    let finished = status.last_backup.as_ref().and_then(|it| it.slot);
    let begun = status.unfinished.as_ref().and_then(|it| it.slot);
    let after_those = finished.max(begun).and_then(|slot| slot.checked_add(Duration::from_secs(1)).ok());
    after_those.map_or(whole_second(now), |slot| slot.max(whole_second(now)))
}

/// A schedule is due at once, unless it goes on from a backup of coreos/etcd-operator, which left only a date.
fn first_cursor(status: &EtcdBackupStatus, now: Timestamp) -> Cursor {
    let inherited = status.last_success_date.filter(|_| status.last_backup.is_none());
    let slot = inherited.map(|date| whole_second(date.min(now)));
    Cursor { last_slot: slot, ..Cursor::new(slot.unwrap_or(now)) }
}

/// Sets `status.owed` to the latest slot that wants a backup: one run then serves them all. Returns the next time
/// at which one will.
fn accrue(schedule: &Schedule, policy: &BackupPolicy, status: &mut EtcdBackupStatus, now: Timestamp) -> Timestamp {
    let mut cursor = status.schedule.unwrap_or_else(|| first_cursor(status, now));
    let mut fell_due = None;
    if status.schedule.is_some() && status.cadence != settings::cadence(policy) {
        // The operator may have been away when the old schedule's slot came.
        fell_due = status.next_run.filter(|slot| *slot <= now);
        // A run on request has served every slot of the new schedule before it.
        let last_run = status.last_backup.as_ref().and_then(|it| it.slot);
        if let Some(served) = last_run.and_then(|slot| schedule.due(&cursor, slot)).filter(|it| Some(*it) <= last_run) {
            cursor.complete(served);
        }
        schedule.take_over(&mut cursor, now);
    }
    status.schedule = Some(cursor);
    let asked = status.request.as_ref().map(|request| request.slot);
    let base_at = log::base_wanted_at(status, policy);
    status.owed = match [status.owed, asked, fell_due, schedule.due(&cursor, now)].into_iter().max().flatten() {
        _ if policy.suspend => asked,
        None if !status.succeeded || base_at.is_some_and(|time| time <= now) => Some(unused_slot(status, now)),
        owed => owed,
    };
    base_at.map_or(schedule.next(&cursor), |time| time.min(schedule.next(&cursor)))
}

/// Whether the run for `slot` is one that retention must not count among the schedule's own.
pub fn is_unscheduled(policy: &BackupPolicy, status: &EtcdBackupStatus, slot: Timestamp) -> bool {
    let (Ok(Some(schedule)), Some(cursor)) = (settings::schedule(policy), &status.schedule) else { return false };
    // The points after new recipients need only the new key as long as this snapshot is kept.
    let follows_an_edit = status.continuous.as_ref().is_some_and(log::lacks_encoding);
    // Without either of these, the run is for a slot of the schedule as it was before an edit.
    let has_other_cause = status.request.is_some() || log::base_wanted_at(status, policy).is_some();
    policy.suspend || follows_an_edit || (has_other_cause && schedule.due(cursor, slot).is_none())
}

/// For how many seconds the schedule has run by `slot`, less the time in which a backup was overdue.
pub fn schedule_age(policy: &BackupPolicy, status: &EtcdBackupStatus, slot: Timestamp) -> Option<i64> {
    let counted_until = settings::schedule(policy).ok()??.next(status.schedule.as_ref()?).min(slot);
    let Some(last) = &status.last_backup else { return Some(0) };
    let since_last = last.slot.map_or(0, |last| counted_until.duration_since(last).as_secs().max(0));
    Some(last.schedule_age.unwrap_or(0).saturating_add(since_last))
}

#[cfg(test)]
mod tests;
