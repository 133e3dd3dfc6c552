//! What each outcome does to the status.

use jiff::Timestamp;
use quorate_archive::{Manifest, Origin, Pruned, Trimmed};
use quorate_core::{
    api::{
        BackupAttempt, BackupFailure, BackupPolicy, ClusterId, Condition, ConditionStatus, EtcdBackupStatus, MemberId,
        SourceMember, StoredBackup,
    },
    schedule::{Retry, whole_second},
};

use crate::{failure::Failure, log, settings};

pub const READY: &str = "Ready";
pub const DEGRADED: &str = "Degraded";
pub const WENT_BACK: &str = "RevisionWentBack";
pub const CONTINUOUS: &str = "Continuous";

const MOST_LEFTOVERS: usize = 8;
const STALE: &str = "no member had quorum, so the cluster may have committed writes that the backup lacks";

/// A backup that is in the store.
pub struct Success {
    pub origin: Origin,
    pub stored: StoredBackup,
    /// Something that needs a look, although the backup is good.
    pub warning: Option<Failure>,
    /// The hash of its compression and recipients. Unknown if an earlier pass stored it.
    pub encoding: Option<String>,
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
        let (sha256, slot, possibly_stale) = (manifest.sha256.clone(), manifest.slot, origin.possibly_stale);
        let schedule_age = origin.schedule_age;
        let stored =
            StoredBackup { path, size, sha256, seconds: None, slot, schedule_age, possibly_stale, member, skipped };
        Self { origin: origin.clone(), stored, warning: None, encoding: None }
    }
}

pub fn retention_warning(pruned: &Pruned, current: &Manifest) -> Option<Failure> {
    let trouble = pruned.warnings.first().map(|first| match pruned.warnings.len() - 1 {
        0 => first.to_string(),
        more => format!("{first} (and {more} more)"),
    });
    let Some(ahead) = &pruned.ahead else { return trouble.map(|it| Failure::new("RetentionFailed", it)) };
    let message = format!(
        "cluster {} is at revision {}, but the earlier backup {:?} has revision {} of cluster {}: the data may have \
         been lost. Such backups are kept. To get the data back, restore this EtcdBackup: the EtcdRestore then names \
         the last point before the loss. If the new start was meant, delete them and their manifests{}",
        current.origin.cluster_id,
        current.origin.revision,
        ahead.object,
        ahead.origin.revision,
        ahead.origin.cluster_id,
        trouble.map(|it| format!(". Also: {it}")).unwrap_or_default(),
    );
    Some(Failure::new(WENT_BACK, message))
}

/// A sentence for each thing that retention deleted.
pub fn pruned_notes(pruned: &Pruned) -> Vec<String> {
    let snapshots = pruned.deleted.iter().map(|path| format!("the snapshot {path}"));
    let segments = pruned.trimmed.iter().map(|Trimmed { chain, segments, up_to }| match up_to {
        Some(revision) => format!("{segments} segments of the chain {chain}, none past revision {revision}"),
        None => format!("all {segments} segments of the chain {chain}"),
    });
    segments.chain(snapshots).collect()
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

pub fn succeeded(status: &mut EtcdBackupStatus, success: Success, policy: &BackupPolicy, now: Timestamp) {
    let Success { origin, mut stored, encoding, .. } = success;
    let own = status.attempt.as_ref().filter(|attempt| attempt.path == stored.path);
    stored.seconds = own.map(|attempt| now.duration_since(attempt.started_at).as_secs().max(0) + 1);
    status.next_run = None;
    if let (Ok(Some(schedule)), Some(cursor), Some(slot)) =
        (settings::schedule(policy), &mut status.schedule, stored.slot)
    {
        // The run may be one outside the schedule, or that of a slot from before an edit.
        if let Some(served) = schedule.due(cursor, slot) {
            cursor.complete(served);
        }
        status.next_run = (!policy.suspend).then(|| schedule.next(cursor));
    }
    status.owed = status.owed.filter(|&owed| Some(owed) > stored.slot);
    if let Some(request) = status.request.take_if(|request| stored.slot.is_none_or(|slot| request.slot <= slot)) {
        status.last_request = Some(request.value);
    }
    if let (Some(log), Some(chain), Some(at_most)) = (&mut status.continuous, &origin.chain, origin.at_most) {
        log::based(log, chain, at_most, encoding);
        if let Some((live, version)) = log.chain.as_mut().filter(|live| live.name == *chain).zip(origin.auth_version) {
            log::users::snapshot_stored(&mut live.users, version, now);
        }
    }
    status.succeeded = true;
    status.reason.clear();
    status.etcd_version = origin.etcd_version;
    status.etcd_revision = Some(origin.revision);
    status.last_success_date = Some(origin.started_at);
    status.last_backup = Some(stored);
    (status.attempt, status.unfinished, status.retry) = (None, None, None);
    latest_result(status, now);
    match success.warning {
        Some(warning) => Condition::new(DEGRADED, true, warning.reason, warning.message),
        None if origin.possibly_stale => Condition::new(DEGRADED, true, "PossiblyStale", STALE),
        None => Condition::new(DEGRADED, false, "AsExpected", ""),
    }
    .set_in(&mut status.conditions, now);
}

/// Makes `Ready` say what the last success was, also after it said otherwise for a while.
pub fn latest_result(status: &mut EtcdBackupStatus, now: Timestamp) {
    if let (true, Some(stored), Some(revision)) = (status.succeeded, &status.last_backup, status.etcd_revision) {
        let message = format!("revision {revision} is in {}", stored.path);
        match stored.possibly_stale {
            true => Condition::new(READY, true, "PossiblyStale", format!("{message}, but {STALE}")),
            false => Condition::new(READY, true, "BackedUp", message),
        }
        .set_in(&mut status.conditions, now);
    } else if status.succeeded {
        let message = "coreos/etcd-operator took the latest backup";
        Condition::new(READY, true, "Inherited", message).set_in(&mut status.conditions, now);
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
        leave_over(status, attempt);
    }
}

pub fn leave_over(status: &mut EtcdBackupStatus, attempt: BackupAttempt) {
    if status.leftovers.len() < MOST_LEFTOVERS {
        status.leftovers.push(attempt);
    } else {
        tracing::warn!(path = attempt.path, "gave up on an upload; what it left, if anything, stays in the store");
    }
}

/// Only a failed upload backs off. What fails before one is cheap to check again, and that writes nothing new.
pub fn failed(status: &mut EtcdBackupStatus, failure: &Failure, policy: &BackupPolicy, now: Timestamp) {
    if status.attempt.is_some() || status.reason != failure.message {
        let (reason, message) = (failure.reason.to_owned(), failure.message.clone());
        status.last_failure = Some(BackupFailure { time: whole_second(now), reason, message });
    }
    let next_slot = settings::schedule(policy).ok().flatten().zip(status.schedule).and_then(|(schedule, cursor)| {
        Some(schedule.due(&cursor, status.owed?).map_or(schedule.next(&cursor), |slot| schedule.after(slot)))
    });
    let next_slot = next_slot.filter(|_| !policy.suspend);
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

pub fn suspended(status: &mut EtcdBackupStatus, now: Timestamp) {
    (status.next_run, status.retry) = (None, None);
    not_ready(status, &Failure::new("Suspended", "spec.backupPolicy.suspend is set"), now);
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
    use super::*;
    use crate::testing::{at, attempt, success};

    #[test]
    fn a_failure_keeps_the_last_success_and_a_repeat_changes_nothing() {
        let (mut status, policy) = (EtcdBackupStatus::default(), BackupPolicy::default());
        succeeded(&mut status, success(None, 0), &policy, at(1));
        let failure = Failure::new("SecretNotFound", "no Secret");
        failed(&mut status, &failure, &policy, at(10));
        assert_eq!((status.succeeded, status.last_success_date, status.etcd_revision), (false, Some(at(0)), Some(7)));
        assert!(!Condition::find(&status.conditions, READY).unwrap().is_true());

        let before = status.clone();
        failed(&mut status, &failure, &policy, at(25));
        assert_eq!(status, before);
    }

    #[test]
    fn an_attempt_that_cannot_be_recovered_is_kept_only_for_its_own_slot() {
        let mut status = EtcdBackupStatus::default();
        started(&mut status, attempt(Some(at(0)), 0), at(0));
        failed(&mut status, &Failure::new("StoreError", "down"), &BackupPolicy::default(), at(1));
        assert_eq!(status.attempt, None, "it would hold up defragmentation");
        abandon_earlier(&mut status, Some(at(0)));
        assert!(status.unfinished.is_some());
        abandon_earlier(&mut status, Some(at(10)));
        assert_eq!((status.unfinished, status.leftovers.len()), (None, 1));
    }
}
