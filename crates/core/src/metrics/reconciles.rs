//! What the controller loop reports, in every operator.

use std::{collections::BTreeSet, time::Duration};

use jiff::Timestamp;
use prometheus_client::{
    metrics::{
        counter::Counter,
        family::Family,
        gauge::Gauge,
        histogram::{Histogram, exponential_buckets},
    },
    registry::Registry,
};

use super::objects::{ObjectGauges, Series};
use crate::watching::ObjectKey;

#[derive(Clone)]
pub(crate) struct Reconciles {
    results: Family<[(&'static str, &'static str); 1], Counter>,
    durations: Histogram,
    serving_since: Family<[(&'static str, String); 1], Gauge>,
    old_operators: Family<[(&'static str, String); 2], Gauge>,
    objects: ObjectGauges,
}

impl Reconciles {
    pub fn register(registry: &mut Registry) -> Self {
        let metrics = Self {
            results: Family::default(),
            durations: Histogram::new(exponential_buckets(0.005, 4.0, 9)),
            serving_since: Family::default(),
            old_operators: Family::default(),
            objects: ObjectGauges::register(registry),
        };
        // Create both series at 0: Prometheus sees no increase in a counter that first appears at 1.
        for succeeded in [true, false] {
            metrics.result(succeeded);
        }
        registry.register("quorate_reconciles", "Reconciles, by result", metrics.results.clone());
        registry.register("quorate_reconcile_duration_seconds", "How long reconciles took", metrics.durations.clone());
        registry.register(
            "quorate_serving_since_timestamp_seconds",
            "When this term first listed its objects",
            metrics.serving_since.clone(),
        );
        registry.register(
            "quorate_old_operator_running",
            "The namespaces in which the lock of coreos/etcd-operator stops this install's work",
            metrics.old_operators.clone(),
        );
        metrics
    }

    pub fn set_old_operators(&self, install: &str, namespaces: &BTreeSet<String>) {
        self.old_operators.clear();
        for namespace in namespaces {
            self.old_operators
                .get_or_create(&[("install", install.to_owned()), ("namespace", namespace.clone())])
                .set(1);
        }
    }

    /// Records that the first list is complete. Before that, a missing series does not mean that its object is gone.
    pub fn listed(&self, install: &str) {
        let since = self.serving_since.get_or_create_owned(&[("install", install.to_owned())]);
        if since.get() == 0 {
            since.set(Timestamp::now().as_second());
        }
    }

    pub fn count(&self, succeeded: bool, took: Duration) {
        self.result(succeeded).inc();
        self.durations.observe(took.as_secs_f64());
    }

    /// While an object's reconciles fail, its status and its other series are out of date.
    pub fn set_failing(&self, key: &ObjectKey, is_failing: bool) {
        let mut series = Series::default();
        series.add("quorate_reconcile_failing", "Whether the latest reconcile of an object failed.", is_failing);
        self.objects.set(key, series);
    }

    pub fn forget(&self, key: &ObjectKey) {
        self.objects.forget(key);
    }

    pub fn end_term(&self) {
        self.serving_since.clear();
        self.objects.forget_all();
    }

    fn result(&self, succeeded: bool) -> Counter {
        self.results.get_or_create_owned(&[("result", if succeeded { "success" } else { "error" })])
    }
}
