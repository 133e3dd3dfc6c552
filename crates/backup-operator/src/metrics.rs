//! The backup operator's own metrics.

use std::{sync::atomic::AtomicU64, time::Duration};

use jiff::Timestamp;
use prometheus_client::{
    metrics::{counter::Counter, family::Family, gauge::Gauge},
    registry::Registry,
};
use quorate_core::{api::EtcdBackupStatus, controller::ObjectKey};

type ObjectLabels = [(&'static str, String); 2];

#[derive(Clone, Default)]
pub struct Metrics {
    attempts: Family<[(&'static str, &'static str); 1], Counter>,
    last_success: Family<ObjectLabels, Gauge>,
    possibly_stale: Family<ObjectLabels, Gauge>,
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
        let metrics = Self::default();
        registry.register("quorate_backup_attempts", "Attempts to back up, by result", metrics.attempts.clone());
        registry.register(
            "quorate_backup_last_success_timestamp_seconds",
            "When the latest backup of an EtcdBackup started, or 0 if it has none",
            metrics.last_success.clone(),
        );
        registry.register(
            "quorate_backup_possibly_stale",
            "Whether the latest backup was taken without quorum",
            metrics.possibly_stale.clone(),
        );
        registry.register(
            "quorate_backup_log_revision",
            "The last revision in the change log",
            metrics.log_revision.clone(),
        );
        registry.register(
            "quorate_backup_log_lag_seconds",
            "For how long the change log has been behind etcd",
            metrics.log_lag.clone(),
        );
        metrics
    }

    pub fn count_attempt(&self, succeeded: bool) {
        self.attempts.get_or_create(&[("result", if succeeded { "success" } else { "error" })]).inc();
    }

    pub fn show(&self, key: &ObjectKey, status: &EtcdBackupStatus) {
        self.last_success.get_or_create(&labels(key)).set(status.last_success_date.map_or(0, Timestamp::as_second));
        let is_stale = status.last_backup.as_ref().is_some_and(|it| it.possibly_stale);
        self.possibly_stale.get_or_create(&labels(key)).set(is_stale.into());
    }

    pub fn log_gauges(&self, key: &ObjectKey) -> LogGauges {
        LogGauges(self.log_revision.get_or_create_owned(&labels(key)), self.log_lag.get_or_create_owned(&labels(key)))
    }

    pub fn forget_log(&self, key: &ObjectKey) {
        self.log_revision.remove(&labels(key));
        self.log_lag.remove(&labels(key));
    }

    pub fn forget(&self, key: &ObjectKey) {
        self.last_success.remove(&labels(key));
        self.possibly_stale.remove(&labels(key));
    }

    /// A standby must not go on reporting times that only get older.
    pub fn forget_all(&self) {
        self.last_success.clear();
        self.possibly_stale.clear();
        self.log_revision.clear();
        self.log_lag.clear();
    }
}

fn labels(key: &ObjectKey) -> ObjectLabels {
    [("namespace", key.namespace.clone()), ("name", key.name.clone())]
}
