//! Prints `docs/api.md` from the API types.

use std::fmt::{self, Write};

use quorate_core::{
    api::{self, EtcdBackup, EtcdCluster, EtcdRestore, crd},
    guarded,
};
use serde_json::{Value, json};

const INTRODUCTION: &str = "\
<!-- Generated from the Rust types by `e2e/run generate`. Do not edit. -->

# API reference

All three kinds are namespaced, and have the `apiVersion` `etcd.database.coreos.com/v1beta2`. `kubectl explain` gives the
same text. A field that is marked as required is so only where its parent is set.

[EtcdCluster](#etcdcluster) · [EtcdBackup](#etcdbackup) · [EtcdRestore](#etcdrestore)
";

/// The fields whose types are Kubernetes' own, and are not spelt out.
const FOREIGN: [(&str, &str); 13] = [
    ("affinity", "Affinity"),
    ("allowFrom", "NetworkPolicyPeer"),
    ("containerSecurityContext", "SecurityContext"),
    ("etcdEnv", "EnvVar"),
    ("imagePullSecrets", "LocalObjectReference"),
    ("persistentVolumeClaimSpec", "PersistentVolumeClaimSpec"),
    ("resources", "ResourceRequirements"),
    ("securityContext", "PodSecurityContext"),
    ("sidecars", "Container"),
    ("tolerations", "Toleration"),
    ("topologySpreadConstraints", "TopologySpreadConstraint"),
    ("volumeMounts", "VolumeMount"),
    ("volumes", "Volume"),
];

fn main() -> fmt::Result {
    let mut page = INTRODUCTION.to_owned();
    let text_fields = api::TEXT_FIELDS.map(|name| format!("`{name}`")).join(", ");
    let (entries, characters, text) = (api::MOST_ENTRIES, api::LONGEST_STRING, api::LONGEST_TEXT);
    let (values, size) = (guarded::MOST_SPEC_VALUES, guarded::MOST_SPEC_BYTES >> 10);
    writeln!(
        page,
        "\nUnless its row says otherwise, a spec's list or map takes {entries} entries, and a `string` {characters} characters \
         ({text} in {text_fields}). The API server refuses more. A whole spec may hold {values} values in {size} KiB; a \
         larger one is reported as `InvalidObject`."
    )?;
    for crd in [crd::<EtcdCluster>(), crd::<EtcdBackup>(), crd::<EtcdRestore>()] {
        let (kind, root) = (&crd.spec.names.kind, &json!(crd)["spec"]["versions"][0]["schema"]["openAPIV3Schema"]);
        writeln!(page, "\n## {kind}\n\n{}", description(root))?;
        for part in ["spec", "status"] {
            let (mut rows, mut rules) = (String::new(), String::new());
            if part == "spec" {
                checks("", root, &mut rules)?;
            }
            walk("", &root["properties"][part], &mut rows, &mut rules)?;
            write!(page, "\n### {kind} {part}\n\n| Field | Type | Meaning |\n|---|---|---|\n{rows}")?;
            if !rules.is_empty() {
                write!(page, "\nThe API server also holds an object to these rules:\n\n{rules}")?;
            }
        }
    }
    print!("{page}");
    Ok(())
}

fn walk(path: &str, schema: &Value, rows: &mut String, rules: &mut String) -> fmt::Result {
    checks(path, schema, rules)?;
    for (name, field) in schema["properties"].as_object().into_iter().flatten() {
        let path = format!("{path}{}{name}", if path.is_empty() { "" } else { "." });
        let foreign = FOREIGN.iter().find(|(known, _)| known == name).map(|(_, type_)| *type_);
        let is_required = schema["required"].as_array().is_some_and(|names| names.contains(&json!(name)));
        let required = if is_required { ", required" } else { "" };
        writeln!(rows, "| `{path}` | {}{required} | {} |", type_of(field, foreign), description(field))?;
        match field.get("items") {
            _ if foreign.is_some() => {}
            Some(items) => walk(&format!("{path}[]"), items, rows, rules)?,
            None => walk(&path, field, rows, rules)?,
        }
    }
    Ok(())
}

fn checks(path: &str, schema: &Value, rules: &mut String) -> fmt::Result {
    let prefix = if path.is_empty() { String::new() } else { format!("`{path}`: ") };
    let messages = schema["x-kubernetes-validations"].as_array().into_iter().flatten();
    messages.filter_map(|rule| rule["message"].as_str()).try_for_each(|message| writeln!(rules, "- {prefix}{message}"))
}

fn type_of(schema: &Value, foreign: Option<&str>) -> String {
    let bound = |key: &str| schema[key].as_f64().filter(|limit| *limit < f64::from(u32::MAX));
    let at_most = |key: &str| match schema[key].as_i64() {
        Some(most) if most != api::MOST_ENTRIES => format!(", at most {most}"),
        _ => String::new(),
    };
    if let Some(values) = schema["enum"].as_array() {
        return values
            .iter()
            .filter_map(Value::as_str)
            .map(|value| format!("`{value}`"))
            .collect::<Vec<_>>()
            .join(", ");
    }
    match (schema["type"].as_str(), foreign) {
        (Some("array"), _) => format!("list of {}{}", type_of(&schema["items"], foreign), at_most("maxItems")),
        (_, Some(foreign)) => format!("Kubernetes' {foreign}"),
        (Some("object"), _) if schema["additionalProperties"].is_object() => {
            let most = at_most("maxProperties");
            format!("map of {}{most}", type_of(&schema["additionalProperties"], None))
        }
        (Some("integer"), _) => match (bound("minimum"), bound("maximum")) {
            (Some(least), Some(most)) => format!("integer, {least} to {most}"),
            (Some(least), None) => format!("integer, from {least}"),
            _ => "integer".to_owned(),
        },
        _ if schema["format"] == "date-time" => "time".to_owned(),
        (Some("string"), _) => match schema["maxLength"].as_i64() {
            None | Some(api::LONGEST_STRING | api::LONGEST_TEXT) => "string".to_owned(),
            Some(longest) => format!("string({longest})"),
        },
        (Some(plain), _) => plain.to_owned(),
        (None, _) => "quantity".to_owned(),
    }
}

fn description(schema: &Value) -> String {
    let words = schema["description"].as_str().unwrap_or_default().split_whitespace();
    words.collect::<Vec<_>>().join(" ").replace('|', "\\|")
}
