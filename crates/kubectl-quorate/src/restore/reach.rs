//! What status tells of whether a point can be restored.
//!
//! Only the store can refuse one: status trails it, and leaves out lone snapshots and a lost cluster's history.

use std::{cmp::Ordering, time::Duration};

use jiff::{SignedDuration, Timestamp};
use quorate_core::api::{EtcdBackup, EtcdCluster, LogPoint, RestorePoint, parse_duration};

/// About as many revisions as etcd can commit in the minute by which status trails.
const UNREPORTED_REVISIONS: i64 = 1_000_000;
const RECENT: SignedDuration = SignedDuration::from_mins(2);
/// Long enough for the operator to look at the store three times.
const LOOKUPS: Duration = Duration::from_secs(8);

/// Whether the change log is known to hold the point.
pub fn is_in_window(point: RestorePoint, backup: &EtcdBackup) -> bool {
    let Some(log) = backup.status.as_ref().and_then(|status| status.continuous.as_ref()) else { return false };
    let compare = |known: LogPoint| match point.revision {
        Some(revision) => revision.cmp(&known.revision),
        None => point.time.cmp(&Some(known.time)),
    };
    let is = |known: Option<LogPoint>, test: fn(Ordering) -> bool| known.map(compare).is_some_and(test);
    is(log.from, Ordering::is_ge)
        && is(log.to, Ordering::is_le)
        && log.gaps.iter().all(|gap| compare(gap.after).is_le() || is(gap.before, Ordering::is_ge))
}

/// How long to wait for a change log that ends before the point.
pub fn patience(point: RestorePoint, cluster: &EtcdCluster, backup: &EtcdBackup, now: Timestamp) -> Duration {
    let logged = backup.status.as_ref().and_then(|status| status.continuous.as_ref()?.to).map_or(0, |to| to.revision);
    let highest = cluster.status.as_ref().map_or(0, |status| status.revision).max(logged);
    let flush =
        backup.spec.backup_policy.as_ref().and_then(|policy| parse_duration(policy.flush_interval.as_ref()?).ok());
    match (point.revision, point.time) {
        // The log is bound to get there, so the operator's own limit applies.
        (Some(revision), _) if revision <= highest => Duration::MAX,
        (_, Some(time)) if now.duration_since(time) <= RECENT => Duration::MAX,
        (Some(revision), _) if revision - highest <= UNREPORTED_REVISIONS => {
            LOOKUPS.saturating_add(flush.unwrap_or_default())
        }
        _ => Duration::ZERO,
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::testing::{NOW, ago, backup, cluster, object};

    #[test]
    fn only_a_point_between_the_ends_and_outside_the_gaps_needs_no_check() {
        let at = |revision, seconds| json!({"revision": revision, "time": ago(seconds)});
        let gaps = json!([{"after": at(20, 6000), "before": at(30, 5000), "cause": ""}]);
        let broken = backup(json!({"status": {"continuous": {"gaps": gaps}}}));
        let known = |revision: &i64| is_in_window(object(json!({"revision": revision})), &broken);
        assert_eq!([9, 10, 20, 21, 29, 30, 90, 91].into_iter().filter(known).collect::<Vec<_>>(), [10, 20, 30, 90]);
        let known = |seconds: &i64| is_in_window(object(json!({"time": ago(*seconds)})), &broken);
        assert_eq!([8000, 7000, 5500, 60, 10].into_iter().filter(known).collect::<Vec<_>>(), [7000, 60]);
        assert!(!is_in_window(object(json!({"revision": 50})), &backup(json!({"status": {"continuous": null}}))));
    }

    #[test]
    fn the_log_is_waited_for_only_if_the_point_may_be_on_its_way() {
        let cluster = cluster(json!({"status": {"revision": 95}}));
        let backup = backup(json!({"spec": {"backupPolicy": {"flushInterval": "20s"}}}));
        for (point, expected) in [
            (json!({"revision": 95}), Duration::MAX),
            (json!({"revision": 96}), LOOKUPS + Duration::from_secs(20)),
            (json!({"revision": i64::MAX}), Duration::ZERO),
            (json!({"time": ago(5)}), Duration::MAX),
            (json!({"time": ago(600)}), Duration::ZERO),
        ] {
            assert_eq!(patience(object(point.clone()), &cluster, &backup, NOW), expected, "{point}");
        }
    }
}
