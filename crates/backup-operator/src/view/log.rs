//! The change log: how far it has come, where it broke off, and when it needs a snapshot.

use std::time::Duration;

use jiff::Timestamp;
use quorate_archive::Moment;
use quorate_core::{
    api::{
        BackupPolicy, ChangeLogStatus, ClusterId, Condition, EtcdBackupSpec, EtcdBackupStatus, LogChain, LogGap,
        LogPoint,
    },
    reason::condition::CONTINUOUS,
    schedule::{Retry, until, whole_second},
};

use super::hibernation;
use crate::{
    log::{Health, Progress, Report, users},
    observe::audit::GAPS_SHOWN,
    settings,
};

/// How often the log's progress alone is worth a write of status.
const PROGRESS_EVERY: Duration = Duration::from_secs(60);
const AFTER_STALE: Duration = Duration::from_mins(10);
const RESTORED: &str = "the cluster was restored";

pub fn other_cluster(chain: &LogChain, now: ClusterId) -> String {
    format!("the cluster's ID changed from {} to {now}", chain.cluster_id)
}

/// Brings `status.continuous` in line with the spec and the follower, and ends a chain that cannot go on.
pub fn update(status: &mut EtcdBackupStatus, spec: &EtcdBackupSpec, report: Option<Report>, now: Timestamp) -> Health {
    let (policy, location) = (settings::policy(spec), settings::location_hash(spec));
    if !policy.continuous {
        status.continuous = None;
        return Health::Starting;
    }
    let is_hibernated = status.is_hibernated();
    let is_excused = report.as_ref().is_some_and(
        |report| matches!(&report.health, Health::Failing(failure) if hibernation::excuses(status, failure, now)),
    );
    status.continuous.take_if(|log| log.location != location);
    let log = status.continuous.get_or_insert(ChangeLogStatus { location, ..ChangeLogStatus::default() });
    let report = report.filter(|report| log.chain.as_ref().is_some_and(|chain| chain.name == report.chain));
    // The chain goes on in the new encoding, so that no revision is missed while a snapshot in it is taken.
    if let Some(chain) = log.chain.as_mut().filter(|chain| chain.encoding != settings::encoding_hash(spec)) {
        chain.encoding.clear();
    }
    if let Some((chain, users)) = log.chain.as_mut().zip(report.as_ref().and_then(|report| report.progress.users)) {
        chain.users.seen = Some(users.version.0);
    }
    let health = match report.as_ref().map(|report| &report.health) {
        Some(Health::Failing(_)) if is_hibernated || is_excused => &Health::Starting,
        health => health.unwrap_or(&Health::Starting),
    };
    let was = Condition::find(&status.conditions, CONTINUOUS);
    let has_changed = match health {
        Health::Following => was.is_none_or(|was| !was.is_true()),
        Health::Failing(failure) => was.is_none_or(|was| was.reason != failure.reason.name()),
        Health::Broken(_) | Health::Restored => true,
        Health::Starting => false,
    };
    let is_stopping = policy.suspend || is_hibernated;
    if let Some(report) = &report
        && (has_changed
            || is_stopping
            || report.progress.is_awaited
            || log.measured_at.is_none_or(|time| until(now, time) >= PROGRESS_EVERY))
    {
        copy_progress(log, &report.progress, now);
    }
    if is_hibernated {
        (log.lag_seconds, log.behind_since) = (0, None);
    }
    match health {
        Health::Following => log.behind_since = None,
        Health::Failing(_) => {
            let since = report.as_ref().and_then(|report| report.progress.behind_since);
            // While it catches up this moves all the time, and is written only with the rest of the progress.
            if log.behind_since.is_none() || log.measured_at == Some(now) {
                log.behind_since = since.map(whole_second);
            }
        }
        Health::Broken(cause) => break_chain(log, cause.clone(), now),
        Health::Restored => {
            end_after_restore(log, now);
            // Uploads that failed during the switch say nothing of the restored cluster.
            status.retry = None;
        }
        Health::Starting => {}
    }
    health.clone()
}

fn copy_progress(log: &mut ChangeLogStatus, progress: &Progress, now: Timestamp) {
    let before = (log.to, log.lag_seconds, log.chain.clone());
    log.lag_seconds = progress.lag(now).as_secs().try_into().unwrap_or(i64::MAX);
    if let Some(chain) = &mut log.chain {
        chain.stored = point(progress.stored);
        if chain.has_base && log.to.is_none_or(|to| to.revision < chain.stored.revision) {
            log.to = Some(chain.stored);
        }
    }
    if before != (log.to, log.lag_seconds, log.chain.clone()) {
        log.measured_at = Some(now);
    }
}

/// Returns whether the chain had any point to restore.
fn end_chain(log: &mut ChangeLogStatus, cause: String) -> bool {
    log.behind_since = None;
    let (Some(LogChain { has_base: true, .. }), Some(after)) = (log.chain.take(), log.to) else { return false };
    log.gaps.push(LogGap { after, before: None, cause });
    // The window must not be said to reach over a gap that is no longer listed.
    if let Some(dropped) = log.gaps.drain(..log.gaps.len().saturating_sub(GAPS_SHOWN)).next_back() {
        log.from = dropped.before.or(log.from);
    }
    true
}

/// Asks for a snapshot at once, whatever the back-off was.
pub fn end_after_restore(log: &mut ChangeLogStatus, now: Timestamp) {
    end_chain(log, RESTORED.to_owned());
    log.breaks = Some(Retry { failures: 0, not_before: whole_second(now) });
}

pub fn break_chain(log: &mut ChangeLogStatus, cause: String, now: Timestamp) {
    if end_chain(log, cause) {
        // A log that keeps breaking must not fill the store with its snapshots: 0 s, 30 s, 90 s, up to an hour.
        let recent = log
            .breaks
            .filter(|breaks| until(now, breaks.not_before) < Duration::from_hours(3))
            .map_or(0, |breaks| breaks.failures);
        let not_before = whole_second(now).checked_add(Duration::from_secs(30 * ((1 << recent.min(7)) - 1)));
        log.breaks = not_before.ok().map(|not_before| Retry { failures: recent.saturating_add(1), not_before });
    }
}

/// Whether the compression or the recipients were edited, and no snapshot has the new ones yet.
pub fn lacks_encoding(log: &ChangeLogStatus) -> bool {
    log.chain.as_ref().is_some_and(|chain| chain.encoding.is_empty())
}

/// When the log needs its next snapshot, if it needs one.
pub fn snapshot_wanted_at(status: &EtcdBackupStatus, policy: &BackupPolicy) -> Option<Timestamp> {
    let log = status.continuous.as_ref().filter(|_| policy.continuous)?;
    let paused_until = match &log.chain {
        None | Some(LogChain { has_base: false, .. }) => log.breaks.map(|breaks| breaks.not_before),
        Some(_) if lacks_encoding(log) => None,
        Some(chain) => Some(users::snapshot_wanted_at(&chain.users)?),
    };
    let last = status.last_success_date?;
    // Without quorum, each try gives another stale backup. So wait, unless the last is from before the break.
    let is_stale =
        status.last_backup.as_ref().is_some_and(|stored| stored.possibly_stale) && Some(last) >= paused_until;
    last.checked_add(if is_stale { AFTER_STALE } else { Duration::ZERO }).ok().max(paused_until)
}

pub fn point(moment: Moment) -> LogPoint {
    LogPoint { revision: moment.revision, time: moment.time }
}
