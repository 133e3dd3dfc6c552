//! Puts a spec's labels and annotations on an object that others may change too, and takes them off again.

use std::collections::BTreeMap;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use serde::{Deserialize, Serialize};

use crate::{names::annotation::FROM_SPEC, settings::Metadata};

#[derive(Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
struct Applied {
    labels: Vec<String>,
    annotations: Vec<String>,
    fields: Vec<String>,
}

/// `fields` names what else the spec sets on the object. Returns those that it set before.
pub(super) fn apply(metadata: &mut ObjectMeta, wanted: &Metadata, fields: Vec<String>) -> Vec<String> {
    let recorded = metadata.annotations.as_mut().and_then(|annotations| annotations.remove(FROM_SPEC));
    let old: Applied = recorded.and_then(|json| serde_json::from_str(&json).ok()).unwrap_or_default();
    let keys = |map: &BTreeMap<String, String>| map.keys().cloned().collect();
    let new = Applied { labels: keys(&wanted.labels), annotations: keys(&wanted.annotations), fields };
    if new != Applied::default() {
        let json = serde_json::to_string(&new).unwrap_or_default();
        metadata.annotations.get_or_insert_default().insert(FROM_SPEC.to_owned(), json);
    }
    for (map, old, wanted) in [
        (&mut metadata.labels, &old.labels, &wanted.labels),
        (&mut metadata.annotations, &old.annotations, &wanted.annotations),
    ] {
        let entries = map.get_or_insert_default();
        entries.retain(|key, _| !old.contains(key));
        entries.extend(wanted.clone());
        map.take_if(|entries| entries.is_empty());
    }
    old.fields
}
