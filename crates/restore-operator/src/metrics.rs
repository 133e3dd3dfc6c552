//! The results of drills, as their statuses have them.

use prometheus_client::{
    metrics::{family::Family, gauge::Gauge},
    registry::Registry,
};
use quorate_core::{api::DrillStatus, controller::ObjectKey};

type ObjectLabels = [(&'static str, String); 2];

const GAUGES: [(&str, &str); 4] = [
    ("quorate_drill_failed", "1 if the latest drill of an EtcdRestore failed"),
    ("quorate_drill_last_success_timestamp_seconds", "When the latest drill that passed began, or 0 if none has"),
    ("quorate_drill_revision", "The revision that the latest drill that passed reached"),
    ("quorate_drill_duration_seconds", "How long the latest drill that passed took"),
];

#[derive(Clone, Default)]
pub struct Metrics([Family<ObjectLabels, Gauge>; GAUGES.len()]);

impl Metrics {
    pub fn register(registry: &mut Registry) -> Self {
        let metrics = Self::default();
        for ((name, help), family) in GAUGES.into_iter().zip(&metrics.0) {
            registry.register(name, help, family.clone());
        }
        metrics
    }

    pub fn set(&self, key: &ObjectKey, drill: Option<&DrillStatus>) {
        let has_failed = drill.is_some_and(|drill| drill.passed == Some(false));
        let success = drill.and_then(|drill| drill.last_success.as_ref());
        let [began, revision, seconds] =
            success.map_or([0; 3], |it| [it.started_at.as_second(), it.revision, it.seconds]);
        for (family, value) in self.0.iter().zip([has_failed.into(), began, revision, seconds]) {
            family.get_or_create(&labels(key)).set(value);
        }
    }

    pub fn forget(&self, key: &ObjectKey) {
        for family in &self.0 {
            family.remove(&labels(key));
        }
    }

    /// A standby must not go on reporting results that only get older.
    pub fn forget_all(&self) {
        self.0.iter().for_each(Family::clear);
    }
}

fn labels(key: &ObjectKey) -> ObjectLabels {
    [("namespace", key.namespace.clone()), ("name", key.name.clone())]
}
