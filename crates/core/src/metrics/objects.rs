//! Gauges that describe objects, and are removed with them.

use std::{
    collections::BTreeMap,
    fmt,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
};

use jiff::Timestamp;
use prometheus_client::{collector::Collector, encoding::DescriptorEncoder, metrics::MetricType, registry::Registry};

use crate::watching::ObjectKey;

/// What a gauge can show. `None` leaves its series out.
pub trait Value {
    fn number(self) -> Option<i64>;
}

impl Value for i64 {
    fn number(self) -> Option<i64> {
        Some(self)
    }
}

impl Value for i32 {
    fn number(self) -> Option<i64> {
        Some(self.into())
    }
}

impl Value for bool {
    fn number(self) -> Option<i64> {
        Some(self.into())
    }
}

impl Value for Timestamp {
    fn number(self) -> Option<i64> {
        Some(self.as_second())
    }
}

impl<T: Value> Value for Option<T> {
    fn number(self) -> Option<i64> {
        self?.number()
    }
}

/// All the series of one object.
#[derive(Debug, Default)]
pub struct Series(Vec<Sample>);

#[derive(Debug)]
struct Sample {
    name: &'static str,
    help: &'static str,
    label: Option<(&'static str, String)>,
    value: i64,
}

impl Series {
    pub fn add(&mut self, name: &'static str, help: &'static str, value: impl Value) {
        self.0.extend(value.number().map(|value| Sample { name, help, label: None, value }));
    }

    /// With one label beside `namespace` and `name`. It must have few values at a time.
    pub fn add_by(&mut self, name: &'static str, help: &'static str, label: (&'static str, &str), value: impl Value) {
        let label = Some((label.0, label.1.to_owned()));
        self.0.extend(value.number().map(|value| Sample { name, help, label, value }));
    }
}

/// An object's series are replaced together, so a scrape sees one reconcile's values and no stale labels.
#[derive(Clone, Debug, Default)]
pub struct ObjectGauges(Arc<Mutex<BTreeMap<(String, String), Series>>>);

impl ObjectGauges {
    pub fn register(registry: &mut Registry) -> Self {
        let gauges = Self::default();
        registry.register_collector(Box::new(gauges.clone()));
        gauges
    }

    pub fn set(&self, key: &ObjectKey, series: Series) {
        self.objects().insert((key.namespace.clone(), key.name.clone()), series);
    }

    pub fn forget(&self, key: &ObjectKey) {
        self.objects().remove(&(key.namespace.clone(), key.name.clone()));
    }

    /// Called when the lease is lost, so that a standby does not report stale values.
    pub fn forget_all(&self) {
        self.objects().clear();
    }

    fn objects(&self) -> MutexGuard<'_, BTreeMap<(String, String), Series>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Collector for ObjectGauges {
    fn encode(&self, mut encoder: DescriptorEncoder) -> fmt::Result {
        let objects = self.objects();
        let mut families = BTreeMap::<_, Vec<_>>::new();
        for (key, series) in objects.iter() {
            for sample in &series.0 {
                families.entry((sample.name, sample.help)).or_default().push((key, sample));
            }
        }
        for ((name, help), samples) in families {
            let mut family = encoder.encode_descriptor(name, help, None, MetricType::Gauge)?;
            for ((namespace, name), sample) in samples {
                let mut labels = vec![("namespace", namespace.as_str()), ("name", name.as_str())];
                labels.extend(sample.label.as_ref().map(|(key, value)| (*key, value.as_str())));
                family.encode_family(&labels)?.encode_gauge(&sample.value)?;
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::metrics::reference::samples;

    #[test]
    fn series_are_replaced_together_and_go_with_their_object() {
        let mut registry = Registry::default();
        let gauges = ObjectGauges::register(&mut registry);
        let key = |name: &str| ObjectKey { namespace: "ns".into(), name: name.into() };
        let with_member = |member| {
            let mut series = Series::default();
            series.add_by("up", "", ("member", member), true);
            series.add("unknown", "", None::<i64>);
            series
        };
        gauges.set(&key("a"), with_member("old"));
        gauges.set(&key("b"), with_member("b"));
        gauges.set(&key("a"), with_member("new"));
        let [a, b] = [r#"up{namespace="ns",name="a",member="new"} 1"#, r#"up{namespace="ns",name="b",member="b"} 1"#];
        assert_eq!(samples(&registry), [a, b]);
        gauges.forget(&key("a"));
        assert_eq!(samples(&registry), [b]);
        gauges.forget_all();
        assert!(samples(&registry).is_empty());
    }
}
