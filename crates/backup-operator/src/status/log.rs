//! What snapshots and audits do to `status.continuous`, and the `Continuous` condition.

use jiff::Timestamp;
use quorate_archive::{Moment, RestorableRange, chain_name, is_restored_past};
use quorate_core::{
    api::{
        BackupAttempt, BackupPolicy, ChangeLogStatus, ConditionStatus, EtcdBackupSpec, EtcdBackupStatus, LogChain,
        LogGap, LogUsers,
    },
    reason::{Reason, condition::CONTINUOUS},
};

use crate::{
    log::{Health, Report},
    observe::audit::is_live,
    settings,
    view::log::{break_chain, end_after_restore, other_cluster, point, update},
};

const UNKNOWN_CAUSE: &str = "the store has no snapshot and log for what follows";

/// Takes in a newer report than the view had.
pub fn refresh(status: &mut EtcdBackupStatus, spec: &EtcdBackupSpec, report: Option<Report>, now: Timestamp) {
    let health = update(status, spec, report, now);
    set_condition(status, &settings::policy(spec), &health, now);
}

pub fn set_condition(status: &mut EtcdBackupStatus, policy: &BackupPolicy, health: &Health, now: Timestamp) {
    let Some(log) = &status.continuous else {
        return status.conditions.retain(|condition| condition.type_ != CONTINUOUS);
    };
    let has_base = log.chain.as_ref().is_some_and(|chain| chain.has_base);
    let (holds, finding) = match health {
        _ if policy.suspend => (false.into(), Reason::Suspended.because("spec.backupPolicy.suspend is set")),
        _ if has_base && status.is_hibernated() => {
            (true.into(), Reason::Hibernated.because("the log goes on when the cluster wakes"))
        }
        _ if !has_base => match log.gaps.last().filter(|gap| gap.before.is_none()).map(|gap| &gap.cause) {
            Some(cause) => {
                (false.into(), Reason::Gap.because(format!("{cause}. The log goes on from the next snapshot")))
            }
            None => (ConditionStatus::Unknown, Reason::Starting.because("the log begins with the next snapshot")),
        },
        Health::Following => (true.into(), Reason::Following.because("each change goes to the store")),
        Health::Failing(finding) => (false.into(), finding.clone()),
        // A new follower reports within seconds.
        Health::Starting | Health::Broken(_) | Health::Restored => return,
    };
    finding.condition(CONTINUOUS, holds).set_in(&mut status.conditions, now);
}

/// The chain that carries on from a snapshot that is about to be taken. It is a new one unless the present one fits.
pub fn chain_for(log: &mut ChangeLogStatus, spec: &EtcdBackupSpec, attempt: &BackupAttempt, unique: u32) -> String {
    let (cluster_id, revision, time) = (attempt.member.cluster_id, attempt.revision, attempt.started_at);
    match &log.chain {
        Some(chain) if is_restored_past(chain.stored.revision, revision) => end_after_restore(log, time),
        Some(chain) if chain.cluster_id != cluster_id => break_chain(log, other_cluster(chain, cluster_id), time),
        Some(chain) if revision < chain.stored.revision => {
            break_chain(log, format!("etcd went back from revision {} to {revision}", chain.stored.revision), time);
        }
        _ => {}
    }
    let chain = log.chain.get_or_insert_with(|| LogChain {
        name: chain_name(time, unique),
        cluster_id,
        encoding: settings::encoding_hash(spec),
        stored: point(Moment { revision, time }),
        has_base: false,
        users: LogUsers::default(),
    });
    if !chain.has_base {
        chain.users.seen = chain.users.seen.or(attempt.auth_version);
    }
    chain.name.clone()
}

/// After a snapshot of `chain` has been stored. `encoding` is its hash, if that is known.
pub fn snapshot_stored(log: &mut ChangeLogStatus, chain: &str, at_most: Moment, encoding: Option<String>) {
    let Some(live) = log.chain.as_mut().filter(|live| live.name == chain) else { return };
    if let Some(encoding) = encoding {
        live.encoding = encoding;
    }
    if !live.has_base {
        live.has_base = true;
        log.to = Some(point(at_most));
        if let Some(gap) = log.gaps.last_mut() {
            gap.before.get_or_insert(point(at_most));
        }
    }
    log.from.get_or_insert(point(at_most));
    // A later snapshot does not show that the log has come as far, unless nothing has changed.
    log.to = log.to.map(|to| if to.revision == at_most.revision { point(at_most) } else { to });
    log.measured_at = None;
}

/// Takes the ends and the gaps from what an audit found. A chain with nothing to replay from wants a new snapshot.
pub fn set_window(log: &mut ChangeLogStatus, ranges: &[RestorableRange]) {
    let has_base = ranges.last().is_some_and(|last| is_live(last, log.chain.as_ref()));
    if let Some(chain) = &mut log.chain {
        // The snapshot was lost but the log did not break, so there is no reason to back off.
        if std::mem::replace(&mut chain.has_base, has_base) && !has_base {
            log.breaks = None;
        }
    }
    let gap_after = |(index, range): (usize, &RestorableRange)| {
        let before = ranges.get(index + 1).map(|next| point(next.from));
        let known = log.gaps.iter().rfind(|gap| gap.after.revision == range.to.revision || gap.before == before);
        let gap = match known {
            // The same point keeps its time, so that the gap is not announced again.
            Some(gap) if gap.after.revision == range.to.revision => LogGap { before, ..gap.clone() },
            Some(gap) => LogGap { after: point(range.to), before, cause: gap.cause.clone() },
            None => LogGap { after: point(range.to), before, cause: UNKNOWN_CAUSE.to_owned() },
        };
        (before.is_some() || !has_base).then_some(gap)
    };
    log.gaps = ranges.iter().enumerate().filter_map(gap_after).collect();
    log.from = ranges.first().map(|first| point(first.from));
    let end = ranges.last().map(|last| point(last.to));
    log.to = log.to.filter(|to| end.is_some_and(|end| end.revision == to.revision)).or(end);
}

#[cfg(test)]
mod tests {
    use quorate_core::{
        api::{BackupHibernation, ClusterId, Condition, StoredBackup},
        schedule::Retry,
    };
    use serde_json::json;

    use super::*;
    use crate::{
        log::Progress,
        observe::audit::{GAPS_SHOWN, shown},
        testing::{at, attempt, backup, success},
        view::log::snapshot_wanted_at,
    };

    struct Log {
        spec: EtcdBackupSpec,
        status: EtcdBackupStatus,
    }

    /// Revisions are seen at the second of the same number.
    fn moment(revision: i64) -> Moment {
        Moment { revision, time: at(revision) }
    }

    impl Log {
        fn based_at(revision: i64) -> Self {
            let spec = backup(json!({"backupIntervalInSecond": 3600, "continuous": true})).spec;
            let mut log = Self { spec, status: EtcdBackupStatus::default() };
            refresh(&mut log.status, &log.spec, None, at(0));
            log.snapshot(1, revision);
            log
        }

        fn get(&self) -> &ChangeLogStatus {
            self.status.continuous.as_ref().unwrap()
        }

        fn snapshot(&mut self, cluster: u64, revision: i64) -> String {
            let log = self.status.continuous.as_mut().unwrap();
            let mut attempt = BackupAttempt { revision, ..attempt(None, revision) };
            attempt.member.cluster_id = ClusterId(cluster);
            let chain = chain_for(log, &self.spec, &attempt, 0);
            snapshot_stored(log, &chain, moment(revision), Some(settings::encoding_hash(&self.spec)));
            self.status.last_success_date = Some(at(revision));
            chain
        }

        fn report(&mut self, stored: i64, health: Health, now: i64) -> String {
            let progress = Progress { behind_since: None, ..Progress::at(moment(stored), at(0)) };
            let report = Report { chain: self.get().chain.clone().unwrap().name, progress, health };
            refresh(&mut self.status, &self.spec, Some(report), at(now));
            Condition::find(&self.status.conditions, CONTINUOUS).unwrap().reason.clone()
        }

        fn wants_snapshot_at(&self) -> Option<Timestamp> {
            snapshot_wanted_at(&self.status, &settings::policy(&self.spec))
        }
    }

    #[test]
    fn progress_is_written_once_a_minute_and_an_idle_log_changes_nothing() {
        let mut log = Log::based_at(10);
        assert_eq!(log.report(11, Health::Following, 11), "Following");
        let before = log.status.clone();
        log.report(70, Health::Following, 70);
        assert_eq!(log.status, before);
        log.report(70, Health::Following, 71);
        assert_eq!(log.get().to.unwrap().revision, 70);
        let before = log.status.clone();
        log.report(70, Health::Following, 9000);
        assert_eq!(log.status, before);
    }

    #[test]
    fn a_gap_is_closed_by_the_next_snapshot() {
        let mut log = Log::based_at(10);
        assert_eq!(
            (log.report(15, Health::Broken("compacted".into()), 16).as_str(), log.wants_snapshot_at()),
            ("Gap", Some(at(16)))
        );
        let chain = log.snapshot(1, 20);
        let gap = LogGap { after: point(moment(15)), before: Some(point(moment(20))), cause: "compacted".into() };
        assert_eq!((&log.get().gaps[..], log.wants_snapshot_at()), (&[gap][..], None));
        assert_eq!(log.snapshot(1, 30), chain);
    }

    #[test]
    fn a_snapshot_that_the_log_never_reached_hides_no_gap() {
        let mut log = Log::based_at(10);
        log.snapshot(1, 9000);
        log.report(15, Health::Broken("compacted".into()), 9001);
        assert_eq!(log.get().gaps[0].after.revision, 15);
    }

    #[test]
    fn a_log_that_keeps_breaking_asks_for_snapshots_ever_more_slowly() {
        let mut log = Log::based_at(10);
        for (last, pause) in [(10, 0), (11, 30), (12, 90)] {
            log.report(last, Health::Broken("again".into()), last);
            assert_eq!(log.wants_snapshot_at(), Some(at(last + pause)));
            log.snapshot(1, last + 1);
        }
    }

    #[test]
    fn another_cluster_or_a_lower_revision_starts_a_new_chain() {
        let mut log = Log::based_at(10);
        log.snapshot(2, 20);
        log.snapshot(2, 15);
        let causes: Vec<_> = log.get().gaps.iter().map(|gap| &gap.cause[..14]).collect();
        assert_eq!(causes, ["the cluster's ", "etcd went back"]);
    }

    #[test]
    fn the_window_never_reaches_over_a_gap_that_is_not_listed() {
        let mut log = Log::based_at(10);
        for cluster in 2..12 {
            log.snapshot(cluster, 10 * cluster.cast_signed());
        }
        assert_eq!((log.get().from, log.get().gaps.len()), (Some(log.get().gaps[0].after), GAPS_SHOWN));
    }

    #[test]
    fn a_restore_gets_its_snapshot_at_once_whatever_came_before() {
        let mut log = Log::based_at(10);
        for (last, health) in [(10, Health::Broken("compacted".into())), (11, Health::Restored), (12, Health::Restored)]
        {
            log.report(last, health, last);
            assert_eq!(log.wants_snapshot_at(), Some(at(last)));
            log.snapshot(1, last + 1);
        }
        log.status.last_backup = Some(StoredBackup { possibly_stale: true, ..success(None, 13).stored });
        log.report(13, Health::Restored, 20);
        assert_eq!(log.wants_snapshot_at(), Some(at(20)));
    }

    #[test]
    fn new_recipients_leave_no_gap_and_get_a_snapshot_at_once() {
        let mut log = Log::based_at(10);
        log.report(10, Health::Broken("compacted".into()), 10);
        log.snapshot(1, 11);
        log.report(11, Health::Broken("compacted".into()), 11);
        let chain = log.snapshot(1, 12);
        log.spec.encryption = serde_json::from_value(json!({"recipients": ["age1new"]})).unwrap();
        assert_eq!(
            (log.report(15, Health::Following, 15).as_str(), log.wants_snapshot_at()),
            ("Following", Some(at(12)))
        );
        assert_eq!((log.snapshot(1, 16), log.get().gaps.len(), log.wants_snapshot_at()), (chain, 2, None));
    }

    #[test]
    fn a_log_that_falls_behind_says_since_when() {
        let mut log = Log::based_at(10);
        let progress = Progress::at(moment(11), at(20));
        for (now, since) in [(30, None), (36, Some(at(20))), (77, Some(at(20)))] {
            let health = Health::of_lag(progress.lag(at(now)));
            let report = Report { chain: log.get().chain.clone().unwrap().name, progress, health };
            refresh(&mut log.status, &log.spec, Some(report), at(now));
            let is_following = Condition::find(&log.status.conditions, CONTINUOUS).unwrap().is_true();
            assert_eq!((log.get().behind_since, is_following), (since, since.is_none()));
        }
        log.report(80, Health::Following, 80);
        assert_eq!(log.get().behind_since, None);
    }

    /// What status says after an audit, if it said "10 to 15, and 20 to 50" before.
    fn after_finding(found: &[(&str, i64, i64)]) -> String {
        let [from, after, before, stored] = [10, 15, 20, 50].map(|revision| point(moment(revision)));
        let mut log = ChangeLogStatus {
            from: Some(from),
            to: Some(stored),
            gaps: vec![LogGap { after, before: Some(before), cause: "compacted".into() }],
            chain: Some(LogChain {
                name: "b".into(),
                cluster_id: ClusterId(1),
                encoding: "e".into(),
                stored,
                has_base: true,
                users: Default::default(),
            }),
            ..ChangeLogStatus::default()
        };
        let range = |&(chain, from, to): &(&str, i64, i64)| RestorableRange {
            chain: chain.to_owned(),
            from: moment(from),
            to: moment(to),
            keys: Vec::new(),
        };
        let ranges = shown(&log, found.iter().map(range).collect());
        set_window(&mut log, &ranges);
        let ends: Vec<_> = log.from.iter().chain(&log.to).map(|end| end.revision).collect();
        let gaps = log.gaps.iter().map(|gap| format!(", gap at {} ({})", gap.after.revision, &gap.cause[..9]));
        let base = if log.chain.unwrap().has_base { "" } else { ", no base" };
        format!("{ends:?}{}{base}", gaps.collect::<String>())
    }

    #[test]
    fn the_window_is_what_the_store_holds() {
        for (found, expected) in [
            (&[("a", 10, 15), ("b", 20, 52), ("b", 53, 53)][..], "[10, 52], gap at 15 (compacted)"),
            (&[("a", 10, 10), ("b", 30, 50)], "[30, 50]"),
            (&[("old", 1, 5), ("a", 10, 15), ("b", 20, 50)], "[1, 50], gap at 5 (the store), gap at 15 (compacted)"),
            (&[("a", 10, 15), ("b", 20, 20)], "[10, 15], gap at 15 (compacted), no base"),
            (&[], "[], no base"),
        ] {
            assert_eq!(after_finding(found), expected);
        }
    }

    #[test]
    fn a_cluster_that_sleeps_or_has_just_woken_is_no_failure_of_its_log() {
        let reason = |woke: Option<i64>, failure: Reason, now| {
            let mut log = Log::based_at(10);
            log.status.hibernation = Some(BackupHibernation { since: at(20), until: woke.map(at), seconds: 0 });
            log.report(11, Health::Failing(failure.because("")), now) == failure.name()
        };
        let down = crate::log::NOT_SERVING[0];
        assert!(!reason(None, Reason::StoreError, 30) && reason(Some(30), Reason::StoreError, 31));
        assert_eq!([89, 90, 91].map(|now| reason(Some(30), down, now)), [false, true, true]);
    }

    #[test]
    fn progress_is_written_at_once_if_the_log_stops_fails_anew_or_is_awaited() {
        let failing = |reason: Reason| Health::Failing(reason.because(""));
        let logged = |change: fn(&mut Log, &mut Report)| {
            let mut log = Log::based_at(10);
            log.report(11, failing(Reason::StoreError), 11);
            let (chain, progress) = (log.get().chain.clone().unwrap().name, Progress::at(moment(12), at(0)));
            let mut report = Report { chain, progress, health: failing(Reason::StoreError) };
            change(&mut log, &mut report);
            refresh(&mut log.status, &log.spec, Some(report), at(12));
            log.get().to.unwrap().revision
        };
        assert_eq!(logged(|_, _| {}), 11);
        assert_eq!(logged(|_, report| report.health = Health::Failing(Reason::SecretNotFound.because(""))), 12);
        assert_eq!(logged(|_, report| report.progress.is_awaited = true), 12);
        assert_eq!(logged(|log, _| log.spec.backup_policy.as_mut().unwrap().suspend = true), 12);
    }

    #[test]
    fn how_far_a_failing_log_is_behind_is_written_only_with_its_progress() {
        let mut log = Log::based_at(10);
        let mut behind_since = |since, now| {
            let progress = Progress { behind_since: Some(at(since)), ..Progress::at(moment(since), at(0)) };
            let (chain, health) =
                (log.get().chain.clone().unwrap().name, Health::Failing(Reason::StoreError.because("")));
            refresh(&mut log.status, &log.spec, Some(Report { chain, progress, health }), at(now));
            log.get().behind_since
        };
        assert_eq!(
            [behind_since(11, 20), behind_since(12, 21), behind_since(13, 80)],
            [11, 11, 13].map(|it| Some(at(it)))
        );
    }

    #[test]
    fn the_window_neither_shrinks_nor_moves_without_a_new_revision_and_old_breaks_are_forgotten() {
        let mut log = Log::based_at(10);
        let (chain, end) = (log.get().chain.clone().unwrap().name, log.get().to);
        for revision in [9, 10] {
            let progress = Progress::at(Moment { revision, time: at(50) }, at(0));
            let report = Report { chain: chain.clone(), progress, health: Health::Following };
            refresh(&mut log.status, &log.spec, Some(report), at(100 * revision));
            assert_eq!(log.get().to, end);
        }
        for (now, failures) in [(3 * 3600 - 1, 6), (3 * 3600, 1)] {
            let mut broken =
                ChangeLogStatus { breaks: Some(Retry { failures: 5, not_before: at(0) }), ..log.get().clone() };
            crate::view::log::break_chain(&mut broken, String::new(), at(now));
            assert_eq!(broken.breaks.unwrap().failures, failures);
        }
    }
}
