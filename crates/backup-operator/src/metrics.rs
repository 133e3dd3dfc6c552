//! The backup operator's own metrics. Times come from status, so that a restart makes nothing look fresh.

use std::{sync::atomic::AtomicU64, time::Duration};

use jiff::Timestamp;
use kube::ResourceExt;
use prometheus_client::{
    metrics::{counter::Counter, family::Family, gauge::Gauge},
    registry::Registry,
};
use quorate_core::{
    api::{Condition, ConditionStatus, EtcdBackup, EtcdBackupStatus},
    controller::ObjectKey,
    metrics::{ObjectGauges, Series},
    reason::{
        Reason,
        condition::{CONTINUOUS, DEGRADED, READY},
    },
};

use crate::{settings, status};

type ObjectLabels = [(&'static str, String); 2];

#[derive(Clone, Default)]
pub struct Metrics {
    attempts: Family<[(&'static str, &'static str); 1], Counter>,
    backups: ObjectGauges,
    log_revision: Family<ObjectLabels, Gauge>,
    log_lag: Family<ObjectLabels, Gauge<f64, AtomicU64>>,
}

/// One change log's gauges. Setting them does not bring back series that were removed.
pub struct LogGauges(Gauge, Gauge<f64, AtomicU64>);

impl LogGauges {
    pub fn set(&self, revision: i64, lag: Duration) {
        self.0.set(revision);
        self.1.set(lag.as_secs_f64());
    }
}

impl Metrics {
    pub fn register(registry: &mut Registry) -> Self {
        let metrics = Self { backups: ObjectGauges::register(registry), ..Self::default() };
        // A counter that appears at 1 shows no increase.
        for succeeded in [true, false] {
            metrics.attempts(succeeded);
        }
        registry.register("quorate_backup_attempts", "Attempts to back up, by result", metrics.attempts.clone());
        let help = "The last revision in the change log";
        registry.register("quorate_backup_log_revision", help, metrics.log_revision.clone());
        let help = "For how long the change log has been behind etcd";
        registry.register("quorate_backup_log_lag_seconds", help, metrics.log_lag.clone());
        metrics
    }

    pub fn count_attempt(&self, succeeded: bool) {
        self.attempts(succeeded).inc();
    }

    fn attempts(&self, succeeded: bool) -> Counter {
        self.attempts.get_or_create_owned(&[("result", if succeeded { "success" } else { "error" })])
    }

    pub fn show(&self, backup: &EtcdBackup, status: &EtcdBackupStatus) {
        self.backups.set(&ObjectKey::of(backup), series(backup, status));
    }

    pub fn log_gauges(&self, key: &ObjectKey) -> LogGauges {
        LogGauges(self.log_revision.get_or_create_owned(&labels(key)), self.log_lag.get_or_create_owned(&labels(key)))
    }

    pub fn forget_log(&self, key: &ObjectKey) {
        self.log_revision.remove(&labels(key));
        self.log_lag.remove(&labels(key));
    }

    pub fn forget(&self, key: &ObjectKey) {
        self.backups.forget(key);
    }

    /// A standby must not go on reporting times that only get older.
    pub fn forget_all(&self) {
        self.backups.forget_all();
        self.log_revision.clear();
        self.log_lag.clear();
    }
}

fn labels(key: &ObjectKey) -> ObjectLabels {
    [("namespace", key.namespace.clone()), ("name", key.name.clone())]
}

fn series(backup: &EtcdBackup, status: &EtcdBackupStatus) -> Series {
    let (policy, last) = (settings::policy(&backup.spec), status.last_backup.as_ref());
    let holds = |type_| Condition::find(&status.conditions, type_).is_some_and(Condition::is_true);
    let ready = Condition::find(&status.conditions, READY);
    let is_idle = policy.suspend || ready.and_then(Condition::known_reason) == Some(Reason::Inherited);
    let is_failing = !is_idle && ready.is_some_and(|ready| ready.status == ConditionStatus::False);
    let woke = status.hibernation.and_then(|hibernation| hibernation.until).unwrap_or(Timestamp::MIN);
    let mut all = Series::default();
    all.add(
        "quorate_backup_last_success_timestamp_seconds",
        "When the latest backup of an EtcdBackup started, or 0 if it has none.",
        status.last_success_date.unwrap_or(Timestamp::UNIX_EPOCH),
    );
    all.add(
        "quorate_backup_due_timestamp_seconds",
        "When the next backup is due, or has been since.",
        due(backup, status).filter(|_| !is_idle && !status.is_hibernated()).map(|due| due.max(woke)),
    );
    all.add("quorate_backup_failing", "Whether the latest attempt or check failed.", is_failing);
    all.add("quorate_backup_degraded", "Whether the latest backup left something to look at.", holds(DEGRADED));
    all.add(
        "quorate_backup_revision_went_back",
        "Whether the cluster does not carry on from an earlier backup.",
        status::revision_went_back(status),
    );
    all.add("quorate_backup_suspended", "Whether backupPolicy.suspend is set.", policy.suspend);
    all.add(
        "quorate_backup_possibly_stale",
        "Whether the latest backup was taken without quorum.",
        last.is_some_and(|last| last.possibly_stale),
    );
    if let Some(stored) = last.filter(|_| backup.spec.is_scheduled()) {
        let label = ("cluster_id", &*stored.member.cluster_id.to_string());
        all.add_by("quorate_backup_source", "The cluster that a schedule's latest backup is of.", label, true);
    }
    all.add("quorate_backup_size_bytes", "The size of the latest backup in the store.", last.map(|last| last.size));
    all.add("quorate_backup_duration_seconds", "How long the latest backup took.", last.and_then(|last| last.seconds));
    all.add("quorate_backup_revision", "The latest backup holds at least this revision.", status.etcd_revision);
    all.add(
        "quorate_backup_log_following",
        "Whether the change log follows etcd.",
        (policy.continuous && !policy.suspend && !status.is_hibernated()).then(|| holds(CONTINUOUS)),
    );
    all.add(
        "quorate_backup_log_start_timestamp_seconds",
        "The earliest point that the change log can restore.",
        status.continuous.as_ref().and_then(|log| log.from).map(|point| point.time),
    );
    all
}

/// The first slot that has no backup. The times in status move on with each retry and each further slot.
fn due(backup: &EtcdBackup, status: &EtcdBackupStatus) -> Option<Timestamp> {
    match (settings::schedule(&settings::policy(&backup.spec)), &status.schedule) {
        (Ok(Some(schedule)), Some(cursor)) => Some(schedule.next(cursor)),
        (Ok(None), _) if status.succeeded => None,
        _ => status.last_success_date.or(backup.creation_timestamp().map(|created| created.0)),
    }
}

#[cfg(test)]
mod tests {
    use quorate_core::metrics::reference::{assert_documented, value};
    use serde_json::{Value, from_value, json};

    use super::*;
    use crate::testing::{at, attempt, backup, plan, success};

    /// What a process that has just started shows, of an object that was created at second 5.
    fn shown(policy: &Value, status: &EtcdBackupStatus, names: &[&str]) -> Vec<Option<f64>> {
        let (mut registry, mut backup) = (Registry::default(), backup(policy.clone()));
        backup.metadata.creation_timestamp = from_value(json!(at(5))).unwrap();
        Metrics::register(&mut registry).show(&backup, status);
        names.iter().map(|name| value(&registry, &format!("quorate_backup_{name}"), "")).collect()
    }

    fn backed_up_at_100(policy: &Value) -> EtcdBackupStatus {
        let (backup, mut status) = (backup(policy.clone()), EtcdBackupStatus::default());
        plan(&backup, &mut status, at(100));
        status::started(&mut status, attempt(Some(at(100)), 100), at(100));
        status::succeeded(&mut status, success(Some(at(100)), 100), &settings::policy(&backup.spec), at(102));
        status
    }

    #[test]
    fn the_reference_lists_each_metric() {
        let policy = json!({"backupIntervalInSecond": 60, "continuous": true});
        let (mut registry, mut status) = (Registry::default(), backed_up_at_100(&policy));
        status.continuous = from_value(json!({"from": {"revision": 7, "time": at(100)}})).unwrap();
        let (metrics, backup) = (Metrics::register(&mut registry), backup(policy));
        metrics.show(&backup, &status);
        metrics.log_gauges(&ObjectKey::of(&backup));
        assert_documented(&registry, include_str!("../../../docs/metrics.md"), "The backup operator");
    }

    #[test]
    fn a_failing_schedule_stays_due_from_its_first_missed_slot() {
        let names = ["due_timestamp_seconds", "last_success_timestamp_seconds", "duration_seconds", "failing"];
        for (policy, due) in [(json!({"backupIntervalInSecond": 60}), 160.0), (json!({"schedule": "* * * * *"}), 120.0)]
        {
            let (backup, mut status) = (backup(policy.clone()), backed_up_at_100(&policy));
            assert_eq!(shown(&policy, &status, &names), [due, 100.0, 3.0, 0.0].map(Some));
            for now in [170, 400, 9000] {
                plan(&backup, &mut status, at(now));
                let failure = Reason::StoreError.because("down");
                status::failed(&mut status, &failure, &settings::policy(&backup.spec), at(now));
                assert_eq!(shown(&policy, &status, &names), [due, 100.0, 3.0, 1.0].map(Some));
            }
        }
    }

    #[test]
    fn what_has_not_run_or_cannot_is_due_and_what_need_not_is_not() {
        let (new, mut inherited) = (EtcdBackupStatus::default(), EtcdBackupStatus::default());
        inherited.reason = "failed".into();
        plan(&backup(json!({})), &mut inherited, at(10));
        let done = backed_up_at_100(&json!({"backupIntervalInSecond": 60}));
        let mut suspended = done.clone();
        plan(&backup(json!({"backupIntervalInSecond": 60, "suspend": true})), &mut suspended, at(110));
        for (policy, status, due) in [
            (json!({}), &new, Some(5.0)),
            (json!({"schedule": "@daily"}), &new, Some(5.0)),
            (json!({"schedule": "nonsense"}), &done, Some(100.0)),
            (json!({}), &done, None),
            (json!({}), &inherited, None),
            (json!({"backupIntervalInSecond": 60, "suspend": true}), &suspended, None),
        ] {
            assert_eq!(shown(&policy, status, &["due_timestamp_seconds", "failing"]), [due, Some(0.0)], "{policy}");
        }
    }
}
