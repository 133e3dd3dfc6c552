//! Reads objects that users wrote, so that none can stop a list or a watch, or fill an operator's memory.
//!
//! Parsed, an object can take a hundred times its size. So its values are counted first, which takes no memory.

use std::{borrow::Cow, collections::BTreeMap, fmt, marker::PhantomData};

use kube::{Resource, api::ObjectMeta};
use serde::{
    Deserialize, Deserializer,
    de::{self, DeserializeOwned, IgnoredAny, MapAccess, SeqAccess, Visitor},
};
use serde_json::{Value, value::RawValue};

/// The most strings, numbers, lists and maps in a spec.
pub const MOST_SPEC_VALUES: usize = 5_000;
pub const MOST_SPEC_BYTES: usize = 512 << 10;
const MOST_METADATA_VALUES: usize = 10_000;
/// A cluster's status holds a copy of the pod's settings for each member, at most.
const MOST_STATUS_VALUES: usize = 10 * MOST_SPEC_VALUES;
const MOST_FIELD_VALUES: usize = 1_000;
/// An error may quote a value.
const LONGEST_ERROR: usize = 500;

/// An object, or why it cannot be used.
#[derive(Clone, Debug)]
pub struct Guarded<K>(pub Result<K, Invalid>);

#[derive(Clone, Debug)]
pub struct Invalid {
    /// Names the field.
    pub error: String,
    pub metadata: ObjectMeta,
}

/// An object of kind `K` that is still text, but for its metadata.
#[derive(Clone, Debug)]
pub struct Unparsed<K> {
    text: Box<RawValue>,
    /// If there is too much, only what identifies the object and says who manages it.
    metadata: ObjectMeta,
    kind: PhantomData<K>,
}

#[derive(Default, Deserialize)]
struct Parts<'a> {
    #[serde(borrow)]
    metadata: Option<&'a RawValue>,
    #[serde(borrow)]
    spec: Option<&'a RawValue>,
    #[serde(borrow)]
    status: Option<&'a RawValue>,
}

impl<K> Unparsed<K> {
    /// The error names the field, and stays the same while that field does.
    pub fn parse(&self) -> Result<K, String>
    where
        K: DeserializeOwned,
    {
        let Parts { metadata, spec, status } = parts(&self.text);
        let parsed = check("metadata", metadata, MOST_METADATA_VALUES, usize::MAX)
            .and_then(|()| check("spec", spec, MOST_SPEC_VALUES, MOST_SPEC_BYTES))
            .and_then(|()| check("status", status, MOST_STATUS_VALUES, usize::MAX))
            .and_then(|()| serde_json::from_str(self.text.get()).or_else(|_| self.parse_with_path()));
        parsed.map_err(|error| error.chars().take(LONGEST_ERROR).collect())
    }

    /// Through a `Value`, whose errors hold no column. That would move with each write of status.
    fn parse_with_path(&self) -> Result<K, String>
    where
        K: DeserializeOwned,
    {
        let value: Value = serde_json::from_str(self.text.get()).map_err(|_| "it is nested too deeply")?;
        serde_path_to_error::deserialize(value).map_err(|error| error.to_string())
    }

    /// The small fields of spec and status, for what must be known even of an invalid object.
    pub fn small_fields(&self) -> Value {
        let small = |part| {
            let mut left = MOST_SPEC_VALUES;
            let kept = fields(part).into_iter().filter_map(|(name, field)| {
                left = left.checked_sub(Some(count(field)).filter(|values| *values <= MOST_FIELD_VALUES)?)?;
                Some((name, serde_json::from_str(field.get()).ok()?))
            });
            Value::Object(kept.collect())
        };
        let Parts { spec, status, .. } = parts(&self.text);
        Value::from_iter([("spec", small(spec)), ("status", small(status))])
    }

    /// `None` if the field is missing, large or not a `T`.
    pub fn status_field<T: DeserializeOwned>(&self, name: &str) -> Option<T> {
        let field = self.status_fields().remove(name).filter(|field| count(field) <= MOST_FIELD_VALUES)?;
        serde_json::from_str(field.get()).ok()
    }

    pub fn status_fields(&self) -> BTreeMap<String, &RawValue> {
        fields(parts(&self.text).status)
    }
}

fn parts(object: &RawValue) -> Parts<'_> {
    serde_json::from_str(object.get()).unwrap_or_default()
}

fn fields(map: Option<&RawValue>) -> BTreeMap<String, &RawValue> {
    map.and_then(|map| serde_json::from_str(map.get()).ok()).unwrap_or_default()
}

fn check(name: &str, part: Option<&RawValue>, most_values: usize, most_bytes: usize) -> Result<(), String> {
    // Each value takes at least a byte.
    let Some(mut part) = part.filter(|part| part.get().len() > most_values) else { return Ok(()) };
    let excess = if part.get().len() > most_bytes {
        format!("{} KiB", most_bytes >> 10)
    } else if count(part) > most_values {
        format!("{most_values} values")
    } else {
        return Ok(());
    };
    let mut path = name.to_owned();
    for _ in 0..3 {
        let most = fields(Some(part)).into_iter().find(|(_, field)| field.get().len() > part.get().len() / 2);
        let Some((name, field)) = most else { break };
        (path, part) = (format!("{path}.{name}"), field);
    }
    Err(format!("{path} is too large: the whole {name} may hold {excess}"))
}

fn count(json: &RawValue) -> usize {
    serde_json::from_str(json.get()).map_or(usize::MAX, |Count(values)| values)
}

struct Count(usize);

impl<'de> Deserialize<'de> for Count {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(Self(1))
    }
}

macro_rules! counts_as_one {
    ($($method:ident($($type:ty)?)),*) => {
        $(fn $method<E>(self $(, _: $type)?) -> Result<Self, E> {
            Ok(self)
        })*
    };
}

impl<'de> Visitor<'de> for Count {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("JSON")
    }

    counts_as_one!(visit_unit(), visit_bool(bool), visit_i64(i64), visit_u64(u64), visit_f64(f64), visit_str(&str));

    fn visit_seq<A: SeqAccess<'de>>(mut self, mut list: A) -> Result<Self, A::Error> {
        while let Some(Self(values)) = list.next_element()? {
            self.0 += values;
        }
        Ok(self)
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut map: A) -> Result<Self, A::Error> {
        while let Some((IgnoredAny, Self(values))) = map.next_entry()? {
            self.0 += values;
        }
        Ok(self)
    }
}

fn read_metadata(metadata: &RawValue) -> serde_json::Result<ObjectMeta> {
    if check("metadata", Some(metadata), MOST_METADATA_VALUES, usize::MAX).is_ok() {
        return serde_json::from_str(metadata.get());
    }
    let mut kept = fields(Some(metadata));
    // Kubernetes holds annotations to 256 KiB, and sets no limit on these.
    kept.retain(|name, _| !["labels", "finalizers", "ownerReferences", "managedFields"].contains(&name.as_str()));
    serde_json::from_str(&serde_json::to_string(&kept)?)
}

impl<'de, K> Deserialize<'de> for Unparsed<K> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let text = Box::<RawValue>::deserialize(deserializer)?;
        let metadata = parts(&text).metadata.map(read_metadata).transpose().map_err(de::Error::custom)?;
        Ok(Self { text, metadata: metadata.unwrap_or_default(), kind: PhantomData })
    }
}

impl<'de, K: DeserializeOwned> Deserialize<'de> for Guarded<K> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let object = Unparsed::<K>::deserialize(deserializer)?;
        Ok(Self(object.parse().map_err(|error| Invalid { error, metadata: object.metadata })))
    }
}

/// The part of `Resource` that only names the kind.
macro_rules! same_kind_as_k {
    () => {
        type DynamicType = ();
        type Scope = K::Scope;

        fn kind((): &()) -> Cow<'_, str> {
            K::kind(&())
        }

        fn group((): &()) -> Cow<'_, str> {
            K::group(&())
        }

        fn version((): &()) -> Cow<'_, str> {
            K::version(&())
        }

        fn plural((): &()) -> Cow<'_, str> {
            K::plural(&())
        }

        fn metadata_api() -> bool {
            K::metadata_api()
        }
    };
}

impl<K: Resource<DynamicType = ()>> Resource for Unparsed<K> {
    same_kind_as_k!();

    fn meta(&self) -> &ObjectMeta {
        &self.metadata
    }

    fn meta_mut(&mut self) -> &mut ObjectMeta {
        &mut self.metadata
    }
}

impl<K: Resource<DynamicType = ()>> Resource for Guarded<K> {
    same_kind_as_k!();

    fn meta(&self) -> &ObjectMeta {
        self.0.as_ref().map_or_else(|invalid| &invalid.metadata, K::meta)
    }

    fn meta_mut(&mut self) -> &mut ObjectMeta {
        self.0.as_mut().map_or_else(|invalid| &mut invalid.metadata, K::meta_mut)
    }
}

#[cfg(test)]
mod tests {
    use kube::{ResourceExt, api::WatchEvent};
    use quorate_fuzz::{Allowance, fuzz_text};
    use serde_json::json;

    use super::*;
    use crate::api::EtcdCluster;

    fn cluster(part: &str, field: &str, value: Value) -> String {
        let mut object = json!({"metadata": {"name": "db"}, "spec": {"size": 1}, "status": {"clusterID": "a"}});
        object[part][field] = value;
        object.to_string()
    }

    #[test]
    fn a_huge_object_is_named_in_little_more_memory_than_its_text() {
        let many = json!(vec![json!({}); 200_000]);
        let nested = json!([{"fieldsV1": {"f:a": vec![json!({"a": {"b": {}}}); 50_000]}}]);
        for (object, words) in [
            (cluster("spec", "pod", json!({"tolerations": many})), "spec.pod.tolerations is too large"),
            (cluster("spec", "allowFrom", json!(vec![json!({}); 5_000])), "the whole spec may hold 5000 values"),
            (cluster("spec", "image", "x".repeat(600_000).into()), "spec.image is too large"),
            (cluster("status", "settings", many), "status.settings is too large"),
            (cluster("metadata", "managedFields", nested), "metadata.managedFields is too large"),
        ] {
            let line = format!(r#"{{"type":"ADDED","object":{object}}}"#);
            let memory = allocation_counter::measure(|| {
                let Ok(WatchEvent::Added(read)) = serde_json::from_str::<WatchEvent<Guarded<EtcdCluster>>>(&line)
                else {
                    panic!("{words}: no event");
                };
                assert_eq!(read.name_any(), "db");
                let error = read.0.err().map(|invalid| invalid.error).unwrap_or_default();
                assert!(error.contains(words), "{error}");
                let small = serde_json::from_str::<Unparsed<EtcdCluster>>(&object).unwrap().small_fields();
                assert_eq!((&small["spec"]["size"], &small["status"]["clusterID"]), (&json!(1), &json!("a")));
            });
            assert!(memory.bytes_max < 5 * line.len() as u64, "{words}: {memory:?}");
        }
    }

    #[test]
    fn an_object_at_the_limit_is_read_and_a_bad_field_is_named_without_its_column() {
        let read = |object: String| serde_json::from_str::<Guarded<EtcdCluster>>(&object).unwrap().0.map_err(Box::new);
        read(cluster("spec", "pod", json!({"tolerations": vec![json!({}); MOST_SPEC_VALUES - 4]}))).unwrap();
        let error = read(cluster("spec", "size", "three".into())).unwrap_err().error;
        assert!(error.starts_with("spec.size: invalid type") && !error.contains("column"), "{error}");
    }

    #[test]
    fn a_fuzzed_object_is_read_or_refused() {
        let object = cluster("spec", "pod", json!({"tolerations": [{"key": "a"}], "labels": {"a": "b"}}));
        fuzz_text(&[&object], Allowance::USUAL.plus(64 << 10), |text| {
            serde_json::from_str::<Guarded<EtcdCluster>>(text).is_ok_and(|read| read.0.is_ok())
        });
    }
}
