//! The cluster operator's metrics, fed with the result of each pass.

use std::time::Duration;

use prometheus_client::registry::Registry;
use quorate_core::{api::EtcdCluster, controller::ObjectKey, metrics::ObjectGauges};

mod cluster;
mod legacy;
#[cfg(test)]
mod tests;

pub use cluster::Readings;

#[derive(Clone)]
pub struct Metrics {
    clusters: ObjectGauges,
    legacy: legacy::Legacy,
}

/// Removes the clusters' series when it is dropped.
pub struct Term(Metrics);

impl Metrics {
    pub fn register(registry: &mut Registry) -> Self {
        Self { clusters: ObjectGauges::register(registry), legacy: legacy::Legacy::register(registry) }
    }

    pub fn term(&self) -> Term {
        Term(self.clone())
    }
}

impl Term {
    /// `cluster` has the status that the pass left. One that failed, for a reason of one word, changes no gauge.
    pub fn record(&self, cluster: &EtcdCluster, outcome: Result<&Readings, &'static str>, took: Duration) {
        let key = ObjectKey::of(cluster);
        if let (Ok(readings), Some(status)) = (outcome, &cluster.status) {
            self.0.clusters.set(&key, cluster::series(&cluster.spec, status, readings));
        }
        let trouble = || cluster::state(cluster.status.as_ref()?).filter(|it| it.is_trouble()).map(|it| it.name());
        self.0.legacy.record(key, cluster, outcome.err().or_else(trouble), took);
    }

    pub fn forget(&self, key: &ObjectKey) {
        self.0.clusters.forget(key);
        self.0.legacy.forget(key);
    }
}

impl Drop for Term {
    fn drop(&mut self) {
        self.0.clusters.forget_all();
        self.0.legacy.forget_all();
    }
}
