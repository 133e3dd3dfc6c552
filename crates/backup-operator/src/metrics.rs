//! The backup operator's own metrics.

use jiff::Timestamp;
use prometheus_client::{
    metrics::{counter::Counter, family::Family, gauge::Gauge},
    registry::Registry,
};
use quorate_core::controller::ObjectKey;

type ObjectLabels = [(&'static str, String); 2];

#[derive(Clone, Default)]
pub struct Metrics {
    attempts: Family<[(&'static str, &'static str); 1], Counter>,
    last_success: Family<ObjectLabels, Gauge>,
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
        metrics
    }

    pub fn count_attempt(&self, succeeded: bool) {
        self.attempts.get_or_create(&[("result", if succeeded { "success" } else { "error" })]).inc();
    }

    pub fn set_last_success(&self, key: &ObjectKey, time: Option<Timestamp>) {
        self.last_success.get_or_create(&labels(key)).set(time.map_or(0, Timestamp::as_second));
    }

    pub fn forget(&self, key: &ObjectKey) {
        self.last_success.remove(&labels(key));
    }

    /// A standby must not go on reporting times that only get older.
    pub fn forget_all(&self) {
        self.last_success.clear();
    }
}

fn labels(key: &ObjectKey) -> ObjectLabels {
    [("namespace", key.namespace.clone()), ("name", key.name.clone())]
}
