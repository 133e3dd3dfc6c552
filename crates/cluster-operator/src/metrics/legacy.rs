//! The metrics of coreos/etcd-operator, under their old names.

use std::{
    collections::{BTreeMap, HashMap},
    fmt,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::Duration,
};

use prometheus_client::{
    collector::Collector,
    encoding::{DescriptorEncoder, EncodeMetric},
    metrics::{
        MetricType,
        histogram::{Histogram, exponential_buckets},
    },
    registry::Registry,
};
use quorate_core::{api::EtcdCluster, controller::ObjectKey};

/// OpenMetrics would add `_total` to the name of a counter.
const COUNTER: MetricType = MetricType::Unknown;

#[derive(Clone, Debug, Default)]
pub(super) struct Legacy(Arc<Mutex<Counts>>);

#[derive(Debug, Default)]
struct Counts {
    /// The last resourceVersion seen of each cluster.
    clusters: HashMap<ObjectKey, Option<String>>,
    created: u64,
    deleted: u64,
    modified: u64,
    failed: u64,
    /// By name alone: the old label has no namespace.
    durations: BTreeMap<String, Histogram>,
    failures: BTreeMap<&'static str, u64>,
}

impl Legacy {
    pub fn register(registry: &mut Registry) -> Self {
        let legacy = Self::default();
        registry.register_collector(Box::new(legacy.clone()));
        legacy
    }

    pub fn record(&self, key: ObjectKey, cluster: &EtcdCluster, failure: Option<&'static str>, took: Duration) {
        let mut counts = self.counts();
        let new = || Histogram::new(exponential_buckets(0.1, 2.0, 10));
        counts.durations.entry(key.name.clone()).or_insert_with(new).observe(took.as_secs_f64());
        if let Some(reason) = failure {
            *counts.failures.entry(reason).or_default() += 1;
        }
        let version = &cluster.metadata.resource_version;
        match counts.clusters.insert(key, version.clone()) {
            None => counts.created += 1,
            Some(last) if last != *version => counts.modified += 1,
            Some(_) => return,
        }
        counts.failed += u64::from(cluster.status.as_ref().is_some_and(|status| status.phase == "Failed"));
    }

    pub fn forget(&self, key: &ObjectKey) {
        let mut counts = self.counts();
        if counts.clusters.remove(key).is_some() {
            counts.deleted += 1;
            if counts.clusters.keys().all(|other| other.name != key.name) {
                counts.durations.remove(&key.name);
            }
        }
    }

    pub fn forget_all(&self) {
        let mut counts = self.counts();
        counts.clusters.clear();
        counts.durations.clear();
    }

    fn counts(&self) -> MutexGuard<'_, Counts> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Collector for Legacy {
    fn encode(&self, mut encoder: DescriptorEncoder) -> fmt::Result {
        let counts = self.counts();
        for (ending, help, type_, value) in [
            ("", "The clusters that this process manages.", MetricType::Gauge, counts.clusters.len() as u64),
            ("_created", "Clusters that it began to manage.", COUNTER, counts.created),
            ("_deleted", "Clusters that it ceased to manage.", COUNTER, counts.deleted),
            ("_modified", "Changes that it saw to a cluster.", COUNTER, counts.modified),
            ("_failed", "Changes that it saw to a cluster in the phase Failed.", COUNTER, counts.failed),
        ] {
            let name = format!("etcd_operator_controller_clusters{ending}");
            encoder.encode_descriptor(&name, help, None, type_)?.encode_gauge(&value)?;
        }

        let (name, help) = ("etcd_operator_cluster_reconcile_duration", "How long reconciles took, in seconds.");
        let mut family = encoder.encode_descriptor(name, help, None, MetricType::Histogram)?;
        for (cluster, histogram) in &counts.durations {
            histogram.encode(family.encode_family(&[("ClusterName", cluster.as_str())])?)?;
        }

        let (name, help) = ("etcd_operator_cluster_reconcile_failed", "Reconciles that failed or found trouble.");
        let mut family = encoder.encode_descriptor(name, help, None, COUNTER)?;
        for (reason, count) in &counts.failures {
            family.encode_family(&[("Reason", *reason)])?.encode_gauge(count)?;
        }
        Ok(())
    }
}
