//! The CRDs, with a limit on every list, map and string of a spec.

use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::{
    CustomResourceDefinition, JSONSchemaProps, JSONSchemaPropsOrArray, JSONSchemaPropsOrBool,
};
use kube::CustomResourceExt;

/// The limits of a field that has none of its own.
pub const MOST_ENTRIES: i64 = 500;
pub const LONGEST_STRING: i64 = 4096;
/// The limit of these fields, which may hold a whole file. Kubernetes gives a pod's annotations as much.
pub const LONGEST_TEXT: i64 = 256 << 10;
pub const TEXT_FIELDS: [&str; 4] = ["annotations", "etcdEnv", "extraArgs", "sidecars"];
/// With Kubernetes' descriptions of these, the CRD would not fit the annotation that `kubectl apply` keeps it in.
const UNDESCRIBED_FIELDS: [&str; 2] = ["sidecars", "volumes"];

/// Use this in place of `K::crd()`. Kubernetes' own types, such as `Toleration`, come with no limits.
pub fn crd<K: CustomResourceExt>() -> CustomResourceDefinition {
    let mut crd = K::crd();
    let roots = crd.spec.versions.iter_mut().filter_map(|version| version.schema.as_mut()?.open_api_v3_schema.as_mut());
    for spec in roots.filter_map(|root| root.properties.as_mut()?.get_mut("spec")) {
        limit(spec, LONGEST_STRING);
    }
    crd
}

fn limit(schema: &mut JSONSchemaProps, longest: i64) {
    let is_string = schema.type_.as_deref() == Some("string") || schema.x_kubernetes_int_or_string == Some(true);
    if is_string && schema.enum_.is_none() {
        schema.max_length.get_or_insert(longest);
    }
    if let Some(JSONSchemaPropsOrArray::Schema(item)) = &mut schema.items {
        schema.max_items.get_or_insert(MOST_ENTRIES);
        limit(item, longest);
    }
    if let Some(JSONSchemaPropsOrBool::Schema(value)) = &mut schema.additional_properties {
        schema.max_properties.get_or_insert(MOST_ENTRIES);
        limit(value, longest);
    }
    for (name, field) in schema.properties.iter_mut().flatten() {
        limit(field, if TEXT_FIELDS.contains(&name.as_str()) { LONGEST_TEXT } else { longest });
        if UNDESCRIBED_FIELDS.contains(&name.as_str()) {
            drop_inner_descriptions(field);
        }
    }
}

fn drop_inner_descriptions(schema: &mut JSONSchemaProps) {
    let item =
        if let Some(JSONSchemaPropsOrArray::Schema(item)) = &mut schema.items { Some(&mut **item) } else { None };
    for inner in schema.properties.iter_mut().flat_map(|fields| fields.values_mut()).chain(item) {
        inner.description = None;
        drop_inner_descriptions(inner);
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::api::{EtcdBackup, EtcdCluster, EtcdRestore};

    fn assert_limited(path: &str, schema: &Value) {
        let one_of: &[_] = match schema["type"].as_str() {
            Some("boolean" | "integer" | "number") => return,
            Some("array") => &["maxItems"],
            Some("object") => &["maxProperties", "properties"],
            _ => &["maxLength", "enum"],
        };
        let is_empty = schema["type"] == "object" && schema.get("additionalProperties").is_none();
        assert!(is_empty || one_of.iter().any(|key| schema.get(key).is_some()), "{path} has no limit");
        assert!(schema.get("x-kubernetes-preserve-unknown-fields").is_none(), "{path} takes anything");
        ["items", "additionalProperties"]
            .iter()
            .filter_map(|key| schema.get(key))
            .for_each(|inner| assert_limited(path, inner));
        for (name, field) in schema["properties"].as_object().into_iter().flatten() {
            assert_limited(&format!("{path}.{name}"), field);
        }
    }

    #[test]
    fn every_list_map_and_string_of_a_spec_has_a_limit() {
        for crd in [crd::<EtcdCluster>(), crd::<EtcdBackup>(), crd::<EtcdRestore>()] {
            let root = &json!(crd)["spec"]["versions"][0]["schema"]["openAPIV3Schema"];
            assert_limited(&crd.spec.names.kind, &root["properties"]["spec"]);
        }
    }
}
