//! Keeps secrets out of a report: by dropping the fields where people put them, and by searching for each known value.

use std::collections::BTreeSet;

use base64::{Engine, prelude::BASE64_STANDARD_NO_PAD};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Secret;
use kube::ResourceExt;
use serde_json::{Value, json};

const REMOVED: &str = "[removed]";
/// Shorter values, such as `true` or a port, also occur by chance.
const SHORTEST: usize = 8;
const SHORTEST_PASSWORD: usize = 3;
/// All that is kept of a container that is not ours.
const HARMLESS: [&str; 4] = ["name", "image", "resources", "restartPolicy"];

pub fn each(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

pub fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

/// Whether a container runs etcd or an operator. A stripped sidecar has no command.
pub fn is_ours(container: &Value) -> bool {
    let program = text(&container["command"][0]).rsplit('/').next().unwrap_or_default();
    ["etcd", "etcdctl", "etcdutl"].contains(&program) || program.ends_with("-operator")
}

pub struct Redactor {
    values: BTreeSet<String>,
    /// The names of the sidecars that a spec declares. They may run etcdctl too, with a password among its arguments.
    sidecars: BTreeSet<String>,
    knows_secrets: bool,
}

impl Redactor {
    /// `None` if the Secrets could not be read.
    pub fn new(secrets: Option<&[Secret]>) -> Self {
        let mut this = Self { values: BTreeSet::new(), sidecars: BTreeSet::new(), knows_secrets: secrets.is_some() };
        for secret in secrets.into_iter().flatten() {
            // The operator copies these two from the spec, and most lines of a report name one of them.
            let is_public =
                |key: &str| ["username", "endpoints"].contains(&key) && secret.labels().contains_key("etcd_cluster");
            for (key, value) in secret.data.iter().flatten().filter(|(key, _)| !is_public(key)) {
                this.add(&BASE64_STANDARD_NO_PAD.encode(&value.0), SHORTEST);
                this.learn(key, &String::from_utf8_lossy(&value.0));
            }
        }
        this
    }

    /// A value may be a file, of which a log quotes one line or one setting.
    fn learn(&mut self, name: &str, value: &str) {
        self.add(value.trim(), if name.to_lowercase().contains("pass") { SHORTEST_PASSWORD } else { SHORTEST });
        if let Ok(file @ (Value::Object(_) | Value::Array(_))) = serde_json::from_str(value) {
            return self.learn_fields(name, &file);
        }
        for line in value.lines() {
            let setting = line.split_once(['=', ':']).map_or("", |(_, setting)| setting);
            for part in [line, setting].into_iter().chain(line.split('"').skip(1).step_by(2)) {
                self.add(part.trim(), SHORTEST);
            }
        }
    }

    /// The names of a file's fields, and its times, are all over a report and are no secret.
    fn learn_fields(&mut self, name: &str, value: &Value) {
        match value {
            Value::String(text) if text.parse::<Timestamp>().is_err() => self.learn(name, text),
            Value::Array(items) => items.iter().for_each(|item| self.learn_fields(name, item)),
            Value::Object(fields) => fields.iter().for_each(|(name, field)| self.learn_fields(name, field)),
            _ => {}
        }
    }

    fn add(&mut self, value: &str, shortest: usize) {
        if value.len() >= shortest {
            let quoted = json!(value).to_string();
            self.values.extend([value.to_owned(), quoted[1..quoted.len() - 1].to_owned()]);
        }
    }

    /// Drops the fields that may hold anything. EtcdClusters must come before their pods.
    pub fn strip(&mut self, value: &mut Value) {
        let fields = match value {
            Value::Array(items) => return items.iter_mut().for_each(|item| self.strip(item)),
            Value::Object(fields) => fields,
            _ => return,
        };
        fields.remove("managedFields");
        for (key, field) in fields {
            match (key.as_str(), &mut *field) {
                ("env" | "etcdEnv" | "httpHeaders", Value::Array(pairs)) => {
                    for pair in pairs.iter_mut().filter(|pair| pair["value"].is_string()) {
                        self.learn(text(&pair["name"]), text(&pair["value"]));
                        pair["value"] = REMOVED.into();
                    }
                }
                ("annotations" | "claimAnnotations", Value::Object(notes)) => {
                    let is_known = |name: &str| name.starts_with("etcd.database.coreos.com/") || name == "etcd.version";
                    notes.iter_mut().filter(|(name, _)| !is_known(name)).for_each(|(_, note)| *note = REMOVED.into());
                }
                ("sidecars" | "containers" | "initContainers" | "ephemeralContainers", Value::Array(containers)) => {
                    for container in containers {
                        self.strip(container);
                        let name = text(&container["name"]).to_owned();
                        self.sidecars.extend((key == "sidecars").then(|| name.clone()));
                        let is_foreign =
                            key == "ephemeralContainers" || self.sidecars.contains(&name) || !is_ours(container);
                        if let Some(fields) = container.as_object_mut().filter(|_| is_foreign) {
                            fields.retain(|field, _| HARMLESS.contains(&field.as_str()));
                        }
                    }
                }
                // A driver's options are free text.
                ("volumeAttributes" | "options", Value::Object(_)) => *field = REMOVED.into(),
                // It is the end of the container's log.
                ("terminated", Value::Object(end)) if !self.knows_secrets => drop(end.remove("message")),
                _ => self.strip(field),
            }
        }
    }

    pub fn clean_strings(&self, value: &mut Value) {
        match value {
            Value::String(text) => *text = self.clean(text),
            Value::Array(items) => items.iter_mut().for_each(|item| self.clean_strings(item)),
            Value::Object(fields) => fields.values_mut().for_each(|field| self.clean_strings(field)),
            _ => {}
        }
    }

    pub fn clean(&self, text: &str) -> String {
        // The longest first, or a value that holds another would be left in pieces.
        let mut found: Vec<_> = self.values.iter().filter(|value| text.contains(value.as_str())).collect();
        found.sort_by_key(|value| std::cmp::Reverse(value.len()));
        let text = found.into_iter().fold(text.to_owned(), |text, value| text.replace(value, REMOVED));
        text.split_inclusive('\n').map(clean_line).collect()
    }
}

fn clean_line(line: &str) -> String {
    // etcd logs the value of each variable that starts with ETCD_, however short.
    if let Some((start, _)) = line.split_once("environment variable") {
        return format!("{start}environment variable {REMOVED}{}", if line.ends_with('\n') { "\n" } else { "" });
    }
    let without_login = |(index, part): (usize, &str)| {
        let authority = part.split(['/', ' ', '"']).next().filter(|_| index > 0).unwrap_or_default();
        authority.rfind('@').map_or_else(|| part.to_owned(), |at| format!("{REMOVED}{}", &part[at..]))
    };
    line.split("://").enumerate().map(without_login).collect::<Vec<_>>().join("://")
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::object;

    fn secret(labels: Value, data: &[(&str, &str)]) -> Secret {
        let data = data.iter().map(|(key, value)| (key.to_string(), k8s_openapi::ByteString(value.as_bytes().into())));
        Secret { data: Some(data.collect()), ..object(json!({"metadata": {"labels": labels}})) }
    }

    #[test]
    fn a_value_is_found_whole_in_parts_quoted_and_encoded() {
        let files = [
            ("password", "hunt\n"),
            ("credentials", "[default]\naws_secret_access_key = planted/key+1\n"),
            ("credentials.json", r#"{"since": "2026-01-01T00:00:00Z", "private_key": "planted-json"}"#),
            ("token", "planted\"quote"),
            ("longer", "planted-json-and-more"),
            ("debug", "true"),
        ];
        let own = secret(json!({"etcd_cluster": "db"}), &[("username", "gateway-user")]);
        let redactor = Redactor::new(Some(&[secret(json!({}), &files), own]));
        for (line, cleaned) in [
            ("root:hunt refused", "root:[removed] refused"),
            ("bad key planted/key+1.", "bad key [removed]."),
            ("planted-json planted-json-and-more", "[removed] [removed]"),
            (r#"{"msg":"planted\"quote"}"#, r#"{"msg":"[removed]"}"#),
            ("cGxhbnRlZCJxdW90ZQ==", "[removed]=="),
            ("via http://ann:p@ss@proxy:3128/a@b, and a@b", "via http://[removed]@proxy:3128/a@b, and a@b"),
            (
                "unrecognized environment variable ETCD_PIN=12\nnext\n",
                "unrecognized environment variable [removed]\nnext\n",
            ),
            ("private_key of 2026-01-01T00:00:00Z", "private_key of 2026-01-01T00:00:00Z"),
            ("gateway-user is true", "gateway-user is true"),
        ] {
            assert_eq!(redactor.clean(line), cleaned);
        }
    }

    #[test]
    fn fields_of_free_text_are_dropped_even_where_secrets_cannot_be_read() {
        let sidecar = json!({"name": "helper", "image": "etcd", "command": ["etcdctl", "--user=root:planted1"]});
        let env = json!([{"name": "ETCD_X", "value": "planted2"}, {"name": "Y", "valueFrom": {"secretKeyRef": {"name": "kept1"}}}]);
        let notes = json!({"kubectl.kubernetes.io/last-applied-configuration": "planted3", "etcd.version": "kept2"});
        let pod = json!({"sidecars": [sidecar], "etcdEnv": env, "claimAnnotations": notes});
        let mut objects = json!([
            {"metadata": {"annotations": notes}, "spec": {"pod": pod}, "status": {"settings": [{"value": {"pod": pod}}]}},
            {
                "spec": {
                    "containers": [{"name": "etcd", "command": ["/usr/local/bin/etcd", "kept3"], "env": env}, sidecar],
                    "initContainers": [{"name": "injected", "args": ["planted4"]}],
                    "volumes": [{"csi": {"volumeAttributes": {"token": "planted5"}}}],
                },
                "status": {"message": "bad planted2", "containerStatuses": [{"state": {"terminated": {"message": "planted6"}}}]},
            },
        ]);
        let mut redactor = Redactor::new(None);
        redactor.strip(&mut objects);
        redactor.clean_strings(&mut objects);
        let left = objects.to_string();
        assert!(
            !left.contains("planted") && ["kept1", "kept2", "kept3"].iter().all(|kept| left.contains(kept)),
            "{left}"
        );
        assert_eq!(each(&objects[1]["spec"]["containers"]).map(is_ours).collect::<Vec<_>>(), [true, false]);
    }
}
