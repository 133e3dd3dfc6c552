//! What each outcome does to the status.

use jiff::Timestamp;
use quorate_archive::{Manifest, Pruned};
use quorate_core::{
    api::{
        BackupAttempt, ClusterId, Condition, ConditionStatus, EtcdBackupStatus, MemberId, SourceMember, StoredBackup,
    },
    schedule::{Retry, Schedule},
};

use crate::failure::Failure;

pub const READY: &str = "Ready";
pub const DEGRADED: &str = "Degraded";

/// A backup that is in the store.
pub struct Success {
    pub slot: Option<Timestamp>,
    pub started_at: Timestamp,
    pub revision: i64,
    pub etcd_version: String,
    pub stored: StoredBackup,
    /// Something that needs a look, although the backup is good.
    pub warning: Option<Failure>,
}

impl Success {
    /// The manifest has the last word: it may be that of another attempt at the same slot.
    pub fn new(path: String, manifest: &Manifest, attempt: Option<&BackupAttempt>) -> Self {
        let origin = &manifest.origin;
        let (member, skipped) = match attempt.filter(|attempt| attempt.path == path) {
            Some(attempt) => (attempt.member.clone(), attempt.skipped.clone()),
            None => {
                let id = origin.member_id.parse().unwrap_or(MemberId(0));
                let cluster_id = origin.cluster_id.parse().unwrap_or(ClusterId(0));
                (SourceMember { endpoint: String::new(), name: String::new(), id, cluster_id }, Vec::new())
            }
        };
        let size = manifest.size.try_into().unwrap_or(i64::MAX);
        Self {
            slot: manifest.slot,
            started_at: origin.started_at,
            revision: origin.revision,
            etcd_version: origin.etcd_version.clone(),
            stored: StoredBackup { path, size, sha256: manifest.sha256.clone(), member, skipped },
            warning: None,
        }
    }
}

pub fn retention_warning(pruned: &Pruned, revision: i64) -> Option<Failure> {
    let trouble = pruned.warnings.first().map(|first| match pruned.warnings.len() - 1 {
        0 => first.to_string(),
        more => format!("{first} (and {more} more)"),
    });
    let Some(ahead) = &pruned.ahead else { return trouble.map(|it| Failure::new("RetentionFailed", it)) };
    let message = format!(
        "etcd is at revision {revision}, but the earlier backup {:?} has {}: the cluster may have lost its data. \
         Backups above the current revision are kept; restore one, or delete them and their manifests{}",
        ahead.object,
        ahead.origin.revision,
        trouble.map(|it| format!(". Also: {it}")).unwrap_or_default(),
    );
    Some(Failure::new("RevisionWentBack", message))
}

pub fn started(status: &mut EtcdBackupStatus, attempt: BackupAttempt, now: Timestamp) {
    status.attempt = Some(attempt);
    status.next_run = None;
    // A schedule keeps showing its latest result while the next backup runs.
    if Condition::find(&status.conditions, READY).is_none_or(|ready| ready.status == ConditionStatus::Unknown) {
        Condition::new(READY, ConditionStatus::Unknown, "Running", "the first backup is under way")
            .set_in(&mut status.conditions, now);
    }
}

pub fn succeeded(status: &mut EtcdBackupStatus, success: Success, schedule: Option<Schedule>, now: Timestamp) {
    if let (Some(cursor), Some(slot)) = (&mut status.schedule, success.slot) {
        cursor.complete(slot);
    }
    status.next_run = schedule.zip(status.schedule).map(|(schedule, cursor)| schedule.next(&cursor));
    status.succeeded = true;
    status.reason.clear();
    status.etcd_version = success.etcd_version;
    status.etcd_revision = Some(success.revision);
    status.last_success_date = Some(success.started_at);
    status.last_backup = Some(success.stored);
    (status.attempt, status.unfinished, status.retry) = (None, None, None);
    latest_result(status, now);
    match success.warning {
        Some(warning) => Condition::new(DEGRADED, true, warning.reason, warning.message),
        None => Condition::new(DEGRADED, false, "AsExpected", ""),
    }
    .set_in(&mut status.conditions, now);
}

/// Makes `Ready` say what the last success was, also after it said otherwise for a while.
pub fn latest_result(status: &mut EtcdBackupStatus, now: Timestamp) {
    if let (true, Some(stored), Some(revision)) = (status.succeeded, &status.last_backup, status.etcd_revision) {
        let message = format!("revision {revision} is in {}", stored.path);
        Condition::new(READY, true, "BackedUp", message).set_in(&mut status.conditions, now);
    }
}

/// An attempt that is over must not stay in `attempt`, where it keeps its member from being defragmented.
pub fn set_aside(status: &mut EtcdBackupStatus) {
    if let Some(attempt) = status.attempt.take() {
        status.unfinished = Some(attempt);
    }
}

/// After the run for `slot` has failed. An earlier slot's attempt that is still there could not be recovered, and
/// would hold up every later slot.
pub fn abandon_earlier(status: &mut EtcdBackupStatus, slot: Option<Timestamp>) {
    if let Some(attempt) = status.unfinished.take_if(|attempt| attempt.slot < slot) {
        tracing::warn!(path = attempt.path, "gave up recovering an upload; its object, if any, stays in the store");
    }
}

/// Only a failed upload backs off. What fails before one is cheap to check again, and that writes nothing new.
pub fn failed(status: &mut EtcdBackupStatus, failure: &Failure, next_slot: Option<Timestamp>, now: Timestamp) {
    status.succeeded = false;
    status.reason.clone_from(&failure.message);
    set_aside(status);
    status.retry = status.unfinished.is_some().then(|| {
        let retry = Retry::after_failure(status.retry, now);
        Retry { not_before: next_slot.map_or(retry.not_before, |slot| slot.min(retry.not_before)), ..retry }
    });
    status.next_run = status.retry.map(|retry| retry.not_before);
    not_ready(status, failure, now);
}

pub fn not_ready(status: &mut EtcdBackupStatus, failure: &Failure, now: Timestamp) {
    Condition::new(READY, false, failure.reason, &failure.message).set_in(&mut status.conditions, now);
}

/// Leaves `observedGeneration` unset, which is what marks the result as inherited.
pub fn inherited(status: &mut EtcdBackupStatus, now: Timestamp) {
    let message = "coreos/etcd-operator finished this backup. Create a new EtcdBackup to take another";
    Condition::new(READY, status.succeeded, "Inherited", message).set_in(&mut status.conditions, now);
}

#[cfg(test)]
mod tests {
    use quorate_core::schedule::Cursor;

    use super::*;
    use crate::{
        plan::{Step, plan, schedule},
        testing::{at, attempt, backup},
    };

    fn success(slot: i64) -> Success {
        let BackupAttempt { slot, path, started_at, revision, etcd_version, member, skipped } = attempt(slot);
        let stored = StoredBackup { path, size: 1, sha256: String::new(), member, skipped };
        Success { slot, started_at, revision, etcd_version, stored, warning: None }
    }

    fn scheduled() -> EtcdBackupStatus {
        EtcdBackupStatus { schedule: Some(Cursor::new(at(0))), observed_generation: Some(2), ..Default::default() }
    }

    #[test]
    fn a_failed_upload_backs_off_but_not_past_the_next_slot() {
        let (backup, mut status) = (backup(10), scheduled());
        let mut waits = Vec::new();
        let mut now = at(0);
        for _ in 0..3 {
            started(&mut status, attempt(0), now);
            failed(&mut status, &Failure::new("StoreError", "down"), Some(at(10)), now);
            let Step::Wait { until } = plan(&backup, &status, now) else { panic!("no back-off") };
            waits.push(until.as_second());
            now = until;
        }
        assert_eq!(waits, [2, 6, 10]);
        assert_eq!(plan(&backup, &status, now), Step::Run { slot: Some(at(10)) });

        succeeded(&mut status, success(10), schedule(&backup.spec), now);
        assert_eq!((status.retry, status.next_run, status.reason.as_str()), (None, Some(at(20)), ""));
        assert_eq!(plan(&backup, &status, now), Step::Wait { until: at(20) });
    }

    #[test]
    fn a_failure_keeps_the_last_success_and_a_repeat_changes_nothing() {
        let mut status = scheduled();
        succeeded(&mut status, success(0), schedule(&backup(10).spec), at(1));
        let failure = Failure::new("SecretNotFound", "no Secret");
        failed(&mut status, &failure, Some(at(20)), at(10));
        assert_eq!((status.succeeded, status.last_success_date, status.etcd_revision), (false, Some(at(0)), Some(7)));
        assert!(!Condition::find(&status.conditions, READY).unwrap().is_true());

        let before = status.clone();
        failed(&mut status, &failure, Some(at(30)), at(25));
        assert_eq!(status, before);
    }

    #[test]
    fn an_attempt_that_cannot_be_recovered_is_kept_only_for_its_own_slot() {
        let mut status = scheduled();
        started(&mut status, attempt(0), at(0));
        failed(&mut status, &Failure::new("StoreError", "down"), Some(at(10)), at(1));
        assert_eq!(status.attempt, None, "it would hold up defragmentation");
        abandon_earlier(&mut status, Some(at(0)));
        assert!(status.unfinished.is_some());
        abandon_earlier(&mut status, Some(at(10)));
        assert_eq!(status.unfinished, None);
    }

    #[test]
    fn an_inherited_failure_stays_final_once_it_is_reported() {
        let mut status = EtcdBackupStatus { reason: "failed".into(), ..Default::default() };
        inherited(&mut status, at(0));
        assert_eq!(plan(&backup(0), &status, at(1)), Step::Inherited);
    }
}
