//! The cluster operator's metrics, fed with the result of each reconcile.

use std::time::Duration;

use prometheus_client::registry::Registry;
use quorate_core::{
    api::EtcdCluster,
    controller::ObjectKey,
    metrics::{ObjectGauges, Series},
};

mod cluster;
mod legacy;
#[cfg(test)]
mod tests;

pub use cluster::Readings;

#[derive(Clone)]
pub struct Metrics {
    clusters: ObjectGauges,
    /// Apart from the others, which stay as they were when a reconcile fails.
    freshness: ObjectGauges,
    legacy: legacy::Legacy,
}

/// Removes the clusters' series when it is dropped.
pub struct Term(Metrics);

impl Metrics {
    pub fn register(registry: &mut Registry) -> Self {
        Self {
            clusters: ObjectGauges::register(registry),
            freshness: ObjectGauges::register(registry),
            legacy: legacy::Legacy::register(registry),
        }
    }

    pub fn term(&self) -> Term {
        Term(self.clone())
    }
}

impl Term {
    /// With `readings`, `cluster` has the status that was planned, even if it could not be written.
    pub fn record(
        &self,
        cluster: &EtcdCluster,
        readings: Option<&Readings>,
        failure: Option<&'static str>,
        took: Duration,
    ) {
        let (key, mut freshness) = (ObjectKey::of(cluster), Series::default());
        freshness.add(
            "quorate_cluster_status_current",
            "Whether the last reconcile could read the cluster and write its status.",
            failure.is_none(),
        );
        self.0.freshness.set(&key, freshness);
        if let (Some(readings), Some(status)) = (readings, &cluster.status) {
            self.0.clusters.set(&key, cluster::series(&cluster.spec, status, readings));
        }
        let trouble = || {
            cluster::state(cluster.status.as_ref()?).filter(|reason| reason.is_trouble()).map(|reason| reason.name())
        };
        self.0.legacy.record(key, cluster, failure.or_else(trouble), took);
    }

    pub fn forget(&self, key: &ObjectKey) {
        self.0.clusters.forget(key);
        self.0.freshness.forget(key);
        self.0.legacy.forget(key);
    }
}

impl Drop for Term {
    fn drop(&mut self) {
        self.0.clusters.forget_all();
        self.0.freshness.forget_all();
        self.0.legacy.forget_all();
    }
}
