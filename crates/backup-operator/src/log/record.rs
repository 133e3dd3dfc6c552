//! What status says of the change log, and when a chain begins and ends.

use std::time::Duration;

use jiff::Timestamp;
use quorate_archive::{Moment, chain_name, is_restored_past};
use quorate_core::{
    api::{
        BackupPolicy, ChangeLogStatus, ClusterId, Condition, ConditionStatus, EtcdBackupSpec, EtcdBackupStatus,
        LogChain, LogGap, LogPoint, LogUsers,
    },
    schedule::{Retry, until, whole_second},
};

use super::{follow::Progress, users};
use crate::{failure::Failure, report::CONTINUOUS, settings};

const FIGURES_EVERY: Duration = Duration::from_secs(60);
const AFTER_STALE: Duration = Duration::from_mins(10);
/// A log that is further behind than this is not called following.
const LONGEST_LAG: Duration = Duration::from_secs(15);
pub(super) const GAPS_SHOWN: usize = 8;
const RESTORED: &str = "the cluster was restored";

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Health {
    Starting,
    Following,
    Failing(Failure),
    Broken(String),
    /// The chain has ended as planned, which is no failure.
    Restored,
}

impl Health {
    /// Of a follower whose connection works.
    pub fn of_lag(lag: Duration) -> Self {
        if lag <= LONGEST_LAG {
            return Self::Following;
        }
        Self::Failing(Failure::new("Behind", format!("the store is more than {LONGEST_LAG:?} behind etcd")))
    }
}

/// What a follower has to say.
pub struct Report {
    pub chain: String,
    pub progress: Progress,
    pub health: Health,
}

pub fn lag(progress: &Progress, now: Timestamp) -> Duration {
    progress.behind_since.map_or(Duration::ZERO, |since| until(now, since))
}

pub fn other_cluster(chain: &LogChain, now: ClusterId) -> String {
    format!("the cluster's ID changed from {} to {now}", chain.cluster_id)
}

/// Brings the status in line with the spec and with the follower. Ends a chain that cannot go on.
pub fn review(status: &mut EtcdBackupStatus, spec: &EtcdBackupSpec, report: Option<Report>, now: Timestamp) {
    let (policy, place) = (settings::policy(spec), settings::place_hash(spec));
    if !policy.continuous {
        status.continuous = None;
        return status.conditions.retain(|condition| condition.type_ != CONTINUOUS);
    }
    let kept = status.continuous.take().filter(|log| log.place == place);
    let log = status.continuous.insert(kept.unwrap_or(ChangeLogStatus { place, ..ChangeLogStatus::default() }));
    let report = report.filter(|report| log.chain.as_ref().is_some_and(|chain| chain.name == report.chain));
    // The chain goes on in the new encoding, so that no revision is missed while a snapshot in it is taken.
    if let Some(chain) = log.chain.as_mut().filter(|chain| chain.encoding != settings::encoding_hash(spec)) {
        chain.encoding.clear();
    }
    if let Some((chain, seen)) = log.chain.as_mut().zip(report.as_ref().and_then(|report| report.progress.users)) {
        chain.users.seen = Some(seen.version.0);
    }
    let health = report.as_ref().map_or(&Health::Starting, |report| &report.health);
    let was = Condition::find(&status.conditions, CONTINUOUS);
    let has_turned = match health {
        Health::Following => was.is_none_or(|it| !it.is_true()),
        Health::Failing(failure) => was.is_none_or(|it| it.reason != failure.reason),
        Health::Broken(_) | Health::Restored => true,
        Health::Starting => false,
    };
    if let Some(report) = &report
        && (has_turned || policy.suspend || log.figures_time.is_none_or(|time| until(now, time) >= FIGURES_EVERY))
    {
        copy_figures(log, &report.progress, now);
    }
    match health {
        Health::Following => log.behind_since = None,
        Health::Failing(_) => {
            let since = report.as_ref().and_then(|report| report.progress.behind_since);
            // While it catches up this moves all the time, and is written with the other figures.
            if log.behind_since.is_none() || log.figures_time == Some(now) {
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
    let has_base = log.chain.as_ref().is_some_and(|chain| chain.has_base);
    let condition = match health {
        _ if policy.suspend => Condition::new(CONTINUOUS, false, "Suspended", "spec.backupPolicy.suspend is set"),
        _ if !has_base => match log.gaps.last().filter(|gap| gap.before.is_none()) {
            Some(gap) => Condition::new(
                CONTINUOUS,
                false,
                "Gap",
                format!("{}. The log goes on from the next snapshot", gap.cause),
            ),
            None => Condition::new(
                CONTINUOUS,
                ConditionStatus::Unknown,
                "Starting",
                "the log begins with the next snapshot",
            ),
        },
        Health::Following => Condition::new(CONTINUOUS, true, "Following", "each change goes to the store"),
        Health::Failing(failure) => Condition::new(CONTINUOUS, false, failure.reason, &failure.message),
        // A new follower says within seconds how it fares.
        Health::Starting | Health::Broken(_) | Health::Restored => return,
    };
    condition.set_in(&mut status.conditions, now);
}

fn copy_figures(log: &mut ChangeLogStatus, progress: &Progress, now: Timestamp) {
    let before = (log.to, log.lag_seconds, log.chain.clone());
    log.lag_seconds = lag(progress, now).as_secs().try_into().unwrap_or(i64::MAX);
    if let Some(chain) = &mut log.chain {
        chain.stored = point(progress.stored);
        if chain.has_base && log.to.is_none_or(|to| to.revision < chain.stored.revision) {
            log.to = Some(chain.stored);
        }
    }
    if before != (log.to, log.lag_seconds, log.chain.clone()) {
        log.figures_time = Some(now);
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

/// A snapshot is wanted at once, whatever went wrong before.
fn end_after_restore(log: &mut ChangeLogStatus, now: Timestamp) {
    end_chain(log, RESTORED.to_owned());
    log.breaks = Some(Retry { failures: 0, not_before: whole_second(now) });
}

fn break_chain(log: &mut ChangeLogStatus, cause: String, now: Timestamp) {
    if end_chain(log, cause) {
        // A log that keeps breaking must not fill the store with its snapshots: 0 s, 30 s, 90 s, up to an hour.
        let recent =
            log.breaks.filter(|it| until(now, it.not_before) < Duration::from_hours(3)).map_or(0, |it| it.failures);
        let not_before = whole_second(now).checked_add(Duration::from_secs(30 * ((1 << recent.min(7)) - 1)));
        log.breaks = not_before.ok().map(|not_before| Retry { failures: recent.saturating_add(1), not_before });
    }
}

/// The chain that carries on from a snapshot that is about to be taken. It is a new one unless the present one fits.
pub fn join(
    log: &mut ChangeLogStatus,
    spec: &EtcdBackupSpec,
    cluster_id: ClusterId,
    at: Moment,
    unique: u32,
) -> String {
    match &log.chain {
        Some(chain) if is_restored_past(chain.stored.revision, at.revision) => end_after_restore(log, at.time),
        Some(chain) if chain.cluster_id != cluster_id => break_chain(log, other_cluster(chain, cluster_id), at.time),
        Some(chain) if at.revision < chain.stored.revision => {
            break_chain(
                log,
                format!("etcd went back from revision {} to {}", chain.stored.revision, at.revision),
                at.time,
            );
        }
        _ => {}
    }
    let (name, encoding) = (chain_name(at.time, unique), settings::encoding_hash(spec));
    log.chain
        .get_or_insert(LogChain {
            name,
            cluster_id,
            encoding,
            stored: point(at),
            has_base: false,
            users: LogUsers::default(),
        })
        .name
        .clone()
}

/// After a snapshot of `chain` has been stored. `encoding` is its hash, if that is known.
pub fn based(log: &mut ChangeLogStatus, chain: &str, at_most: Moment, encoding: Option<String>) {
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
    log.figures_time = None;
}

/// Whether the compression or the recipients were edited, and no snapshot has the new ones yet.
pub fn lacks_encoding(log: &ChangeLogStatus) -> bool {
    log.chain.as_ref().is_some_and(|chain| chain.encoding.is_empty())
}

/// When a snapshot should be taken for the log's sake, if it needs one.
pub fn base_wanted_at(status: &EtcdBackupStatus, policy: &BackupPolicy) -> Option<Timestamp> {
    let log = status.continuous.as_ref().filter(|_| policy.continuous)?;
    let paused_until = match &log.chain {
        None | Some(LogChain { has_base: false, .. }) => log.breaks.map(|breaks| breaks.not_before),
        Some(_) if lacks_encoding(log) => None,
        Some(chain) => Some(users::snapshot_wanted_at(&chain.users)?),
    };
    let last = status.last_success_date?;
    // Until quorum is back, each try only gives another stale backup. One from before the break says nothing of that.
    let is_stale =
        status.last_backup.as_ref().is_some_and(|stored| stored.possibly_stale) && Some(last) >= paused_until;
    last.checked_add(if is_stale { AFTER_STALE } else { Duration::ZERO }).ok().max(paused_until)
}

pub(super) fn point(moment: Moment) -> LogPoint {
    LogPoint { revision: moment.revision, time: moment.time }
}

#[cfg(test)]
mod tests {
    use quorate_core::api::StoredBackup;
    use serde_json::json;

    use super::*;
    use crate::testing::{at, backup, success};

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
            review(&mut log.status, &log.spec, None, at(0));
            log.snapshot(1, revision);
            log
        }

        fn get(&self) -> &ChangeLogStatus {
            self.status.continuous.as_ref().unwrap()
        }

        fn snapshot(&mut self, cluster: u64, revision: i64) -> String {
            let log = self.status.continuous.as_mut().unwrap();
            let chain = join(log, &self.spec, ClusterId(cluster), moment(revision), 0);
            based(log, &chain, moment(revision), Some(settings::encoding_hash(&self.spec)));
            self.status.last_success_date = Some(at(revision));
            chain
        }

        fn hears(&mut self, stored: i64, health: Health, now: i64) -> String {
            let progress = Progress { behind_since: None, ..Progress::at(moment(stored), at(0)) };
            let report = Report { chain: self.get().chain.clone().unwrap().name, progress, health };
            review(&mut self.status, &self.spec, Some(report), at(now));
            Condition::find(&self.status.conditions, CONTINUOUS).unwrap().reason.clone()
        }

        fn wants_base_at(&self) -> Option<Timestamp> {
            base_wanted_at(&self.status, &settings::policy(&self.spec))
        }
    }

    #[test]
    fn figures_move_once_a_minute_and_an_idle_log_changes_nothing() {
        let mut log = Log::based_at(10);
        assert_eq!(log.hears(11, Health::Following, 11), "Following");
        let before = log.status.clone();
        log.hears(70, Health::Following, 70);
        assert_eq!(log.status, before);
        log.hears(70, Health::Following, 71);
        assert_eq!(log.get().to.unwrap().revision, 70);
        let before = log.status.clone();
        log.hears(70, Health::Following, 9000);
        assert_eq!(log.status, before);
    }

    #[test]
    fn a_gap_is_closed_by_the_next_snapshot() {
        let mut log = Log::based_at(10);
        assert_eq!(
            (log.hears(15, Health::Broken("compacted".into()), 16).as_str(), log.wants_base_at()),
            ("Gap", Some(at(16)))
        );
        let chain = log.snapshot(1, 20);
        let gap = LogGap { after: point(moment(15)), before: Some(point(moment(20))), cause: "compacted".into() };
        assert_eq!((&log.get().gaps[..], log.wants_base_at()), (&[gap][..], None));
        assert_eq!(log.snapshot(1, 30), chain);
    }

    #[test]
    fn a_snapshot_that_the_log_never_reached_hides_no_gap() {
        let mut log = Log::based_at(10);
        log.snapshot(1, 9000);
        log.hears(15, Health::Broken("compacted".into()), 9001);
        assert_eq!(log.get().gaps[0].after.revision, 15);
    }

    #[test]
    fn a_log_that_keeps_breaking_asks_for_snapshots_ever_more_slowly() {
        let mut log = Log::based_at(10);
        for (last, pause) in [(10, 0), (11, 30), (12, 90)] {
            log.hears(last, Health::Broken("again".into()), last);
            assert_eq!(log.wants_base_at(), Some(at(last + pause)));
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
            log.hears(last, health, last);
            assert_eq!(log.wants_base_at(), Some(at(last)));
            log.snapshot(1, last + 1);
        }
        log.status.last_backup = Some(StoredBackup { possibly_stale: true, ..success(None, 13).stored });
        log.hears(13, Health::Restored, 20);
        assert_eq!(log.wants_base_at(), Some(at(20)));
    }

    #[test]
    fn new_recipients_leave_no_gap_and_get_a_snapshot_at_once() {
        let mut log = Log::based_at(10);
        log.hears(10, Health::Broken("compacted".into()), 10);
        log.snapshot(1, 11);
        log.hears(11, Health::Broken("compacted".into()), 11);
        let chain = log.snapshot(1, 12);
        log.spec.encryption = serde_json::from_value(json!({"recipients": ["age1new"]})).unwrap();
        assert_eq!((log.hears(15, Health::Following, 15).as_str(), log.wants_base_at()), ("Following", Some(at(12))));
        assert_eq!((log.snapshot(1, 16), log.get().gaps.len(), log.wants_base_at()), (chain, 2, None));
    }

    #[test]
    fn a_log_that_falls_behind_says_since_when() {
        let mut log = Log::based_at(10);
        let progress = Progress::at(moment(11), at(20));
        for (now, since) in [(30, None), (36, Some(at(20))), (77, Some(at(20)))] {
            let health = Health::of_lag(lag(&progress, at(now)));
            let report = Report { chain: log.get().chain.clone().unwrap().name, progress, health };
            review(&mut log.status, &log.spec, Some(report), at(now));
            let is_following = Condition::find(&log.status.conditions, CONTINUOUS).unwrap().is_true();
            assert_eq!((log.get().behind_since, is_following), (since, since.is_none()));
        }
        log.hears(80, Health::Following, 80);
        assert_eq!(log.get().behind_since, None);
    }
}
