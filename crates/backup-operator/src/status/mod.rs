//! Stage 4: what each step and each outcome does to status, and the events that follow from it.

pub mod kit;
pub mod log;

use jiff::Timestamp;
use quorate_archive::{Manifest, Neighbour, Origin, Pruned, Trimmed};
use quorate_core::{
    api::{
        BackupAttempt, BackupFailure, BackupPolicy, ClusterId, Condition, ConditionStatus, EtcdBackupStatus, MemberId,
        SourceMember, StoredBackup,
    },
    reason::{
        Finding, Reason,
        condition::{CONTINUOUS, DEGRADED, READY, RECOVERABLE, WAITING},
    },
    schedule::{Retry, whole_second},
};

use crate::{
    log::users,
    observe::audit::Contents,
    settings,
    steps::Step,
    view::{BackupView, log::snapshot_wanted_at},
};

const MOST_LEFTOVERS: usize = 8;
const STALE: &str = "no member had quorum, so the cluster may have committed writes that the backup lacks";

pub enum Event {
    /// A reason and a note.
    Normal(&'static str, String),
    Warning(String, String),
}

/// The status that follows from the step alone. What a check or a run comes to is added afterwards.
pub fn of(view: BackupView, step: &Step) -> EtcdBackupStatus {
    let BackupView { mut status, policy, log_health, next_slot, now, .. } = view;
    log::set_condition(&mut status, &policy, &log_health, now);
    // A process may have ended while it waited.
    dequeued(&mut status);
    let reason = Condition::find(&status.conditions, READY).and_then(Condition::known_reason);
    if reason == Some(Reason::Hibernated) && *step != Step::Hibernated {
        if status.succeeded {
            show_last_success(&mut status, now);
        } else {
            let due = Reason::Queued.because("the cluster has woken, and a backup is due");
            due.condition(READY, ConditionStatus::Unknown).set_in(&mut status.conditions, now);
        }
    }
    match step {
        Step::Inherited => {
            let message = "coreos/etcd-operator finished this backup. Create a new EtcdBackup to take another";
            Reason::Inherited.because(message).condition(READY, status.succeeded).set_in(&mut status.conditions, now);
        }
        Step::Invalid(finding) => {
            status.next_run = None;
            not_ready(&mut status, finding, now);
        }
        Step::Finished => {
            (status.next_run, status.unfinished) = (None, None);
            show_last_success(&mut status, now);
        }
        Step::Suspended => {
            (status.next_run, status.retry) = (None, None);
            // It is as its spec asks. Flux and Helm would wait for ever on anything but True.
            let suspended = Reason::Suspended.because("spec.backupPolicy.suspend is set");
            suspended.condition(READY, true).set_in(&mut status.conditions, now);
        }
        Step::Hibernated => {
            (status.next_run, status.retry) = (None, None);
            // A failure stands until a backup succeeds. A spec may have been mended since it was refused.
            let ready = Condition::find(&status.conditions, READY).map(|ready| &ready.status);
            if ready != Some(&ConditionStatus::False) || reason == Some(Reason::InvalidSpec) {
                // A one-shot backup has yet to do its work.
                let is_done = status.succeeded && next_slot != Ok(None);
                let holds = if is_done { ConditionStatus::True } else { ConditionStatus::Unknown };
                let finding = Reason::Hibernated.because("the EtcdCluster hibernates, so backups wait until it wakes");
                finding.condition(READY, holds).set_in(&mut status.conditions, now);
            }
        }
        Step::Check { next } | Step::Wait { until: next } => status.next_run = Some(*next),
        Step::Run { .. } => {}
    }
    status
}

/// A backup that is in the store.
pub struct Success {
    pub origin: Origin,
    pub stored: StoredBackup,
    /// Something that needs a look, although the backup is good.
    pub warning: Option<Finding>,
    /// Set if a restore would not find it.
    pub not_listed: Option<Finding>,
    /// The hash of its compression and recipients. Unknown if an earlier reconcile stored it.
    pub encoding: Option<String>,
}

impl Success {
    /// `attempt` is used only if it wrote this manifest, which may be from another attempt at the same slot.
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
        let stored = StoredBackup {
            path,
            size,
            sha256,
            recipients: origin.recipients.clone(),
            seconds: None,
            slot,
            schedule_age,
            possibly_stale,
            member,
            skipped,
        };
        Self { origin: origin.clone(), stored, warning: None, not_listed: None, encoding: None }
    }
}

pub fn retention_warning(pruned: &Pruned, current: &Manifest) -> Option<Finding> {
    let errors = pruned.warnings.first().map(|first| match pruned.warnings.len() - 1 {
        0 => first.to_string(),
        more => format!("{first} (and {more} more)"),
    });
    let Some(ahead) = &pruned.ahead else { return errors.map(|errors| Reason::RetentionFailed.because(errors)) };
    let message = format!(
        "cluster {} is at revision {}, but the earlier backup {:?} has revision {} of cluster {}: the data may have \
         been lost. Such backups are kept. To get the data back, restore this EtcdBackup: the EtcdRestore then names \
         the last point before the loss. If the new start was meant, delete them and their manifests{}",
        current.origin.cluster_id,
        current.origin.revision,
        ahead.object,
        ahead.origin.revision,
        ahead.origin.cluster_id,
        errors.map(|errors| format!(". Also: {errors}")).unwrap_or_default(),
    );
    Some(Reason::RevisionWentBack.because(message))
}

pub fn pruned_event(pruned: &Pruned) -> Option<Event> {
    let snapshots = pruned.deleted.iter().map(|path| format!("the snapshot {path}"));
    let segments = pruned.trimmed.iter().map(|Trimmed { chain, segments, up_to }| match up_to {
        Some(revision) => format!("{segments} segments of the chain {chain}, none past revision {revision}"),
        None => format!("all {segments} segments of the chain {chain}"),
    });
    let deleted: Vec<_> = segments.chain(snapshots).collect();
    (!deleted.is_empty()).then(|| Event::Normal("Pruned", format!("retention deleted {}", deleted.join("; "))))
}

pub fn started(status: &mut EtcdBackupStatus, attempt: BackupAttempt, now: Timestamp) {
    status.attempt = Some(attempt);
    status.next_run = None;
    show_progress(status, &Reason::Running.because("a backup is under way"), now);
}

pub fn queued(status: &mut EtcdBackupStatus, now: Timestamp) {
    let finding = Reason::Queued.because(
        "a backup is due, and waits for others to finish: its store, its namespace or the operator has as many under \
         way as --max-concurrent-backups allows it",
    );
    finding.condition(WAITING, true).set_in(&mut status.conditions, now);
    show_progress(status, &finding, now);
}

pub fn dequeued(status: &mut EtcdBackupStatus) {
    status.conditions.retain(|condition| condition.type_ != WAITING);
}

/// A schedule keeps showing its latest result while the next backup waits or runs.
fn show_progress(status: &mut EtcdBackupStatus, progress: &Finding, now: Timestamp) {
    let is_no_result = |ready: &Condition| {
        ready.status == ConditionStatus::Unknown
            || matches!(ready.known_reason(), Some(Reason::Suspended | Reason::InvalidSpec))
    };
    if Condition::find(&status.conditions, READY).is_none_or(is_no_result) {
        progress.condition(READY, ConditionStatus::Unknown).set_in(&mut status.conditions, now);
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
    status.due_slot = status.due_slot.filter(|&due| Some(due) > stored.slot);
    if let Some(request) = status.request.take_if(|request| stored.slot.is_none_or(|slot| request.slot <= slot)) {
        status.last_request = Some(request.value);
    }
    if let (Some(log), Some(chain), Some(at_most)) = (&mut status.continuous, &origin.chain, origin.at_most) {
        log::snapshot_stored(log, chain, at_most, encoding);
        if let Some((live, version)) = log.chain.as_mut().filter(|live| live.name == *chain).zip(origin.auth_version) {
            users::snapshot_stored(&mut live.users, version, now);
        }
    }
    // The age of this backup has taken it into account. The time of the wake still excuses the log for a while.
    if let Some(hibernation) = &mut status.hibernation {
        hibernation.seconds = 0;
    }
    status.succeeded = true;
    status.reason.clear();
    status.etcd_version = origin.etcd_version;
    status.etcd_revision = Some(origin.revision);
    status.last_success_date = Some(origin.started_at);
    status.last_backup = Some(stored);
    (status.attempt, status.unfinished, status.retry) = (None, None, None);
    match &success.not_listed {
        Some(finding) => not_ready(status, finding, now),
        None => show_last_success(status, now),
    }
    let finding = success.warning.or_else(|| origin.possibly_stale.then(|| Reason::PossiblyStale.because(STALE)));
    // A lesser warning says nothing of the lost data, and only this reason has the next run look for it again.
    if revision_went_back(status) && finding.as_ref().is_some_and(|lesser| lesser.reason != Reason::RevisionWentBack) {
        return;
    }
    match finding {
        Some(finding) => finding.condition(DEGRADED, true),
        // The audit that follows says whether the path is still shared.
        None if degraded_by(status) == Some(Reason::SharedPath) => return,
        None => Reason::AsExpected.because("").condition(DEGRADED, false),
    }
    .set_in(&mut status.conditions, now);
}

/// Makes `Ready` say what the last success was, also after it said otherwise for a while.
pub fn show_last_success(status: &mut EtcdBackupStatus, now: Timestamp) {
    if let (true, Some(stored), Some(revision)) = (status.succeeded, &status.last_backup, status.etcd_revision) {
        let message = format!("revision {revision} is in {}", stored.path);
        match stored.possibly_stale {
            true => Reason::PossiblyStale.because(format!("{message}, but {STALE}")).condition(READY, true),
            false => Reason::BackedUp.because(message).condition(READY, true),
        }
        .set_in(&mut status.conditions, now);
    } else if status.succeeded {
        let message = "coreos/etcd-operator took the latest backup";
        Reason::Inherited.because(message).condition(READY, true).set_in(&mut status.conditions, now);
    }
}

/// After the run for `slot` has failed. An earlier slot's attempt that is still there could not be recovered, and
/// would hold up every later slot.
pub fn abandon_earlier_slot(status: &mut EtcdBackupStatus, slot: Option<Timestamp>) {
    if let Some(attempt) = status.unfinished.take_if(|attempt| attempt.slot < slot) {
        add_leftover(status, attempt);
    }
}

pub fn add_leftover(status: &mut EtcdBackupStatus, attempt: BackupAttempt) {
    if status.leftovers.len() < MOST_LEFTOVERS {
        status.leftovers.push(attempt);
    } else {
        tracing::warn!(path = attempt.path, "gave up on an upload; what it left, if anything, stays in the store");
    }
}

/// Only a failed upload backs off. What fails before one is cheap to check again, and that writes nothing new.
pub fn failed(status: &mut EtcdBackupStatus, failure: &Finding, policy: &BackupPolicy, now: Timestamp) {
    if status.attempt.is_some() || status.reason != failure.message {
        let (reason, message) = (failure.reason.to_string(), failure.message.clone());
        status.last_failure = Some(BackupFailure { time: whole_second(now), reason, message });
    }
    let next_slot = settings::schedule(policy).ok().flatten().zip(status.schedule).and_then(|(schedule, cursor)| {
        Some(schedule.due(&cursor, status.due_slot?).map_or(schedule.next(&cursor), |slot| schedule.after(slot)))
    });
    let next_slot = next_slot.filter(|_| !policy.suspend);
    status.succeeded = false;
    status.reason.clone_from(&failure.message);
    // While it is in `attempt`, the cluster operator does not defragment its member.
    status.unfinished = status.attempt.take().or(status.unfinished.take());
    status.retry = status.unfinished.is_some().then(|| {
        let retry = Retry::after_failure(status.retry, now);
        Retry { not_before: next_slot.map_or(retry.not_before, |slot| slot.min(retry.not_before)), ..retry }
    });
    status.next_run = status.retry.map(|retry| retry.not_before);
    not_ready(status, failure, now);
}

pub fn not_ready(status: &mut EtcdBackupStatus, failure: &Finding, now: Timestamp) {
    failure.condition(READY, false).set_in(&mut status.conditions, now);
}

/// Returns whether something has gone that a new backup must replace.
pub fn audited(status: &mut EtcdBackupStatus, contents: &Contents, policy: &BackupPolicy, now: Timestamp) -> bool {
    let wanted_before = snapshot_wanted_at(status, policy);
    if let Some(log) = status.continuous.as_mut().filter(|_| contents.are_fresh) {
        log::set_window(log, &contents.ranges);
    }
    let lost = status.last_backup.as_ref().filter(|_| contents.has_lost_latest && status.succeeded);
    let Some(message) = lost.map(|lost| format!("{} or its manifest is no longer at the spec's path", lost.path))
    else {
        return snapshot_wanted_at(status, policy) != wanted_before;
    };
    failed(status, &Reason::BackupMissing.because(message), policy, now);
    true
}

/// Any other warning goes first.
pub fn shares_path(status: &mut EtcdBackupStatus, neighbours: &[Neighbour], now: Timestamp) {
    if !matches!(degraded_by(status), None | Some(Reason::AsExpected | Reason::SharedPath)) {
        return;
    }
    match neighbours.first() {
None => Reason::AsExpected.because("").condition(DEGRADED, false),
Some(Neighbour { schedule, newest }) => Reason::SharedPath.because(format!(
"the schedule {schedule} backs up another cluster, {}, to the same path, so a restore from the path has to \
 choose a history. Give each its own path, and move or delete the backups that are left behind", newest.cluster_id
)).condition(DEGRADED, true),
}.set_in(&mut status.conditions, now);
}

fn degraded_by(status: &EtcdBackupStatus) -> Option<Reason> {
    Condition::find(&status.conditions, DEGRADED).and_then(Condition::known_reason)
}

pub fn revision_went_back(status: &EtcdBackupStatus) -> bool {
    degraded_by(status) == Some(Reason::RevisionWentBack)
}

/// An event for a new backup, for each new gap, and for each condition that has a new bad reason.
pub fn events(before: &EtcdBackupStatus, after: &EtcdBackupStatus) -> Vec<Event> {
    let mut events = Vec::new();
    if let Some(stored) = after.last_backup.as_ref().filter(|_| after.last_backup != before.last_backup) {
        let stale = if stored.possibly_stale { ", possibly stale," } else { "" };
        let note = format!("{} bytes from member {}{stale} are in {}", stored.size, stored.member.id, stored.path);
        events.push(Event::Normal("BackedUp", note));
        for skipped in &stored.skipped {
            events.push(Event::Warning("EndpointSkipped".into(), format!("{}: {}", skipped.endpoint, skipped.reason)));
        }
    }
    for gap in after.continuous.iter().flat_map(|log| &log.gaps) {
        if !before.continuous.iter().flat_map(|log| &log.gaps).any(|known| known.after == gap.after) {
            let note = format!("the change log broke off after revision {}: {}", gap.after.revision, gap.cause);
            events.push(Event::Warning("ChangeLogGap".into(), note));
        }
    }
    for (type_, bad) in [(READY, false), (DEGRADED, true), (CONTINUOUS, false), (RECOVERABLE, false)] {
        let [old, new] = [before, after].map(|status| Condition::find(&status.conditions, type_));
        let new = new.filter(|new| new.status == bad.into() && old.is_none_or(|old| old.reason != new.reason));
        events.extend(new.map(|new| Event::Warning(new.reason.clone(), new.message.clone())));
    }
    events
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::testing::{at, attempt, backup, plan, success};

    #[test]
    fn a_failure_keeps_the_last_success_and_a_repeat_changes_nothing() {
        let (mut status, policy) = (EtcdBackupStatus::default(), BackupPolicy::default());
        succeeded(&mut status, success(None, 0), &policy, at(1));
        let failure = Reason::SecretNotFound.because("no Secret");
        failed(&mut status, &failure, &policy, at(10));
        assert_eq!((status.succeeded, status.last_success_date, status.etcd_revision), (false, Some(at(0)), Some(7)));
        assert!(!Condition::find(&status.conditions, READY).unwrap().is_true());

        let before = status.clone();
        failed(&mut status, &failure, &policy, at(25));
        assert_eq!(status, before);
    }

    #[test]
    fn a_backup_that_no_listing_shows_is_not_ready_and_is_checked_again() {
        let (backup, mut status) = (backup(json!({"backupIntervalInSecond": 3600})), EtcdBackupStatus::default());
        plan(&backup, &mut status, at(0));
        let success = Success { not_listed: Some(Reason::BackupNotListed.because("")), ..success(Some(at(0)), 0) };
        succeeded(&mut status, success, &settings::policy(&backup.spec), at(0));
        assert_eq!(plan(&backup, &mut status, at(1)), Step::Check { next: at(3600) });
        assert_eq!(Condition::find(&status.conditions, READY).unwrap().reason, "BackupNotListed");
    }

    #[test]
    fn a_wait_hides_no_result_and_does_not_outlive_its_process() {
        let (backup, mut status) = (backup(json!({})), EtcdBackupStatus::default());
        let reasons = |status: &EtcdBackupStatus| {
            [READY, WAITING].map(|type_| Condition::find(&status.conditions, type_).and_then(Condition::known_reason))
        };
        plan(&backup, &mut status, at(0));
        queued(&mut status, at(0));
        assert_eq!(reasons(&status), [Some(Reason::Queued); 2]);
        succeeded(&mut status, success(None, 0), &BackupPolicy::default(), at(1));
        queued(&mut status, at(2));
        assert_eq!(reasons(&status), [Some(Reason::BackedUp), Some(Reason::Queued)]);
        plan(&backup, &mut status, at(3));
        assert_eq!(reasons(&status), [Some(Reason::BackedUp), None]);
    }

    #[test]
    fn a_lesser_warning_does_not_hide_that_data_was_lost() {
        let (mut status, policy) = (EtcdBackupStatus::default(), BackupPolicy::default());
        for reason in [Reason::RevisionWentBack, Reason::RetentionFailed] {
            succeeded(&mut status, Success { warning: Some(reason.because("")), ..success(None, 0) }, &policy, at(1));
            assert!(revision_went_back(&status));
        }
        succeeded(&mut status, success(None, 0), &policy, at(2));
        assert!(!revision_went_back(&status));
    }

    #[test]
    fn an_attempt_that_cannot_be_recovered_is_kept_only_for_its_own_slot() {
        let mut status = EtcdBackupStatus::default();
        started(&mut status, attempt(Some(at(0)), 0), at(0));
        failed(&mut status, &Reason::StoreError.because("down"), &BackupPolicy::default(), at(1));
        assert_eq!(status.attempt, None, "it would hold up defragmentation");
        abandon_earlier_slot(&mut status, Some(at(0)));
        assert!(status.unfinished.is_some());
        abandon_earlier_slot(&mut status, Some(at(10)));
        assert_eq!((status.unfinished, status.leftovers.len()), (None, 1));
    }

    #[test]
    fn a_backup_that_has_gone_is_reported_and_taken_again() {
        let (backup, mut status) = (backup(json!({"backupIntervalInSecond": 3600})), EtcdBackupStatus::default());
        let policy = settings::policy(&backup.spec);
        plan(&backup, &mut status, at(0));
        succeeded(&mut status, success(Some(at(0)), 0), &policy, at(0));
        let contents = |has_lost_latest| Contents { has_lost_latest, ranges: Vec::new(), are_fresh: false };
        let before = status.clone();
        assert!(!audited(&mut status, &contents(false), &policy, at(100)) && status == before);
        assert!(audited(&mut status, &contents(true), &policy, at(200)));
        assert_eq!(plan(&backup, &mut status, at(200)), Step::Run { slot: Some(at(200)) });
        assert_eq!(status.last_failure.unwrap().reason, "BackupMissing");
    }
}
