//! The EtcdCluster that takes the source's place.

use kube::ResourceExt;
use quorate_core::api::{DEFAULT_QUOTA, DEFAULT_REPOSITORY, least_volume_for, parse_bytes, parse_duration};
use serde_json::{Value, json};

use super::source::{Source, Tls};
use crate::exit::{Failure, Outcome};

const LONGEST_NAME: usize = 52;
const GIB: u64 = 1 << 30;
/// Flags that clients notice, or that all members should share.
const CARRIED: [&str; 6] = [
    "election-timeout",
    "heartbeat-interval",
    "max-concurrent-streams",
    "max-request-bytes",
    "max-txn-ops",
    "snapshot-count",
];
/// The ends of the repositories whose images are etcd's own, with the same tags.
const STOCK: [&str; 2] = ["coreos/etcd", "etcd-development/etcd"];
/// The first minor version that a restore can go to, at its last patch.
const OLDEST_TARGET: &str = "3.4.45";

/// Refuses a name under which the operator would need an object that something else has.
pub fn name(source: &Source, asked: Option<String>) -> Outcome<String> {
    let name = asked.unwrap_or_else(|| format!("{:.44}-quorate", source.name));
    let is_plain = name.chars().all(|c| c.is_ascii_lowercase() || c.is_ascii_digit() || c == '-');
    if !is_plain
        || !name.starts_with(|c: char| c.is_ascii_lowercase())
        || name.ends_with('-')
        || name.len() > LONGEST_NAME
    {
        let rule =
            "must start with a letter, hold only lower-case letters, digits and '-', and be at most 52 characters long";
        return Err(Failure::usage(format!("--name: {name:?} {rule}")));
    }
    let observed = source.observed;
    let taken = match observed.clusters.iter().find(|cluster| cluster.name_any() == name) {
        // The move is under way.
        Some(cluster) if cluster.spec.bootstrap.is_some() => return Ok(name),
        Some(_) => vec![format!("EtcdCluster {name}")],
        None => [
            clashes("Service", &observed.services, &[name.clone(), format!("{name}-client")]),
            clashes("PodDisruptionBudget", &observed.budgets, std::slice::from_ref(&name)),
            clashes("NetworkPolicy", &observed.policies, std::slice::from_ref(&name)),
            clashes("ConfigMap", &observed.config_maps, &[format!("{name}-join")]),
        ]
        .concat(),
    };
    if taken.is_empty() {
        return Ok(name);
    }
    Err(Failure::usage(format!(
        "an EtcdCluster named {name:?} would clash with {}: give another --name",
        taken.join(", ")
    )))
}

fn clashes(kind: &str, objects: &[impl ResourceExt], needed: &[String]) -> Vec<String> {
    objects
        .iter()
        .map(ResourceExt::name_any)
        .filter(|name| needed.contains(name))
        .map(|name| format!("{kind} {name}"))
        .collect()
}

pub fn object(kind: &str, name: &str, source: &Source, spec: Value) -> Value {
    let metadata = json!({"name": name, "namespace": source.namespace});
    json!({"apiVersion": "etcd.database.coreos.com/v1beta2", "kind": kind, "metadata": metadata, "spec": pruned(spec)})
}

pub fn manifest(source: &Source, name: &str) -> Value {
    let joins = source.obstacle().is_none();
    let secret = |ending: &str, is_needed: bool| is_needed.then(|| format!("{name}-{ending}"));
    let root = secret("root", source.has_auth == Some(true));
    let client = secret("operator-tls", source.secures_clients());
    let join = json!({"join": {"endpoints": source.endpoints(), "authSecret": root, "clientTLSSecret": client}});
    let tls = if joins {
        let member = json!({
            "peerSecret": secret("peer-tls", source.peers == Tls::Mutual),
            "serverSecret": secret("server-tls", source.secures_clients()),
        });
        json!({"static": {"member": member, "operatorSecret": client}})
    } else {
        let certificates = if source.clients != Tls::Mutual && root.is_some() { "Optional" } else { "Required" };
        json!(
            source
                .secures_clients()
                .then(|| json!({"auto": {"extraNames": old_names(source), "clientCertificates": certificates}}))
        )
    };
    let version =
        source.version.as_ref().map(|version| if version.is_before(4, 16) { OLDEST_TARGET } else { version.as_str() });
    let repository = Some(source.repository())
        .filter(|name| *name != DEFAULT_REPOSITORY && STOCK.iter().any(|end| name.ends_with(end)));
    let template = source.template;
    let spec = json!({
        // With fewer, a source of one could not be stopped before it is removed.
        "size": source.replicas.clamp(3, 9),
        "version": version,
        "repository": repository,
        "bootstrap": if joins { join } else { json!({"restore": true}) },
        "auth": root.map(|root| auth(source, name, &root)),
        "TLS": tls,
        "etcd": etcd(source),
        "pod": {
            "persistentVolumeClaimSpec": claim(source),
            "resources": source.container.resources,
            "nodeSelector": template.node_selector,
            "tolerations": template.tolerations,
            "priorityClassName": template.priority_class_name,
            "imagePullSecrets": repository.and(template.image_pull_secrets.as_ref()),
        },
    });
    object("EtcdCluster", name, source, spec)
}

/// The names under which clients know the source.
pub fn old_names(source: &Source) -> Vec<String> {
    let governing = source.governing_service().map(ResourceExt::name_any);
    let pods = governing.iter().flat_map(|service| [service.clone(), format!("*.{service}")]);
    let hosts = source.client_services().into_iter().map(|(service, ..)| service.name_any()).chain(pods);
    hosts.flat_map(|host| names_of(source, &host)).collect()
}

pub fn names_of(source: &Source, host: &str) -> [String; 4] {
    let (namespace, domain) = (&source.namespace, source.domain().unwrap_or(".cluster.local"));
    [
        host.to_owned(),
        format!("{host}.{namespace}"),
        format!("{host}.{namespace}.svc"),
        format!("{host}.{namespace}.svc{domain}"),
    ]
}

fn auth(source: &Source, name: &str, root: &str) -> Value {
    // A token must be good on every member, so ours issue the source's kind.
    let Some(options) = source.jwt() else { return json!({"rootSecret": root, "tokens": "Simple"}) };
    json!({
        "rootSecret": root,
        "tokens": "JWT",
        "tokenKeySecret": source.token_key().map(|_| format!("{name}-token-key")),
        "tokenLifetime": options.get("ttl").and_then(|ttl| duration(ttl)),
    })
}

fn quota(source: &Source) -> i64 {
    source
        .settings
        .get("quota-backend-bytes")
        .and_then(|bytes| bytes.parse().ok())
        .filter(|bytes| *bytes > 0)
        .unwrap_or(DEFAULT_QUOTA)
}

fn etcd(source: &Source) -> Value {
    let number = |flag: &str| source.settings.get(flag)?.parse::<u64>().ok();
    let mut flags: Vec<_> = CARRIED.iter().filter_map(|flag| Some(format!("--{flag}={}", number(flag)?))).collect();
    let retention = match (source.settings.get("auto-compaction-mode"), number("auto-compaction-retention")) {
        (Some("revision"), Some(count @ 1..)) => {
            flags
                .extend(["--auto-compaction-mode=revision".to_owned(), format!("--auto-compaction-retention={count}")]);
            None
        }
        // A bare number is hours.
        (_, Some(hours)) => Some(format!("{hours}h")),
        // Without the flag, etcd keeps all history.
        _ => source.settings.get("auto-compaction-retention").and_then(duration).or_else(|| Some("0s".to_owned())),
    };
    json!({"quota": size(quota(source).unsigned_abs()), "autoCompaction": retention, "extraArgs": flags})
}

/// The source's class and size, or more if a full database could not be defragmented there.
fn claim(source: &Source) -> Value {
    let claims = source.spec.volume_claim_templates.as_deref().unwrap_or_default();
    let holds_data = |name: String| {
        let mut mounts = source.container.volume_mounts.iter().flatten();
        mounts.any(|mount| {
            mount.name == name
                && source.settings.get("data-dir").is_some_and(|path| path.starts_with(&mount.mount_path))
        })
    };
    let claim = claims.iter().find(|claim| holds_data(claim.name_any())).or(claims.first());
    let spec = claim.and_then(|claim| claim.spec.as_ref());
    let requested = spec.and_then(|spec| parse_bytes(spec.resources.as_ref()?.requests.as_ref()?.get("storage")?));
    let needed = least_volume_for(quota(source));
    let bytes = requested.filter(|bytes| *bytes >= needed).unwrap_or(needed.div_ceil(GIB).saturating_mul(GIB));
    json!({
        "accessModes": ["ReadWriteOnce"],
        "storageClassName": spec.and_then(|spec| spec.storage_class_name.as_ref()),
        "resources": {"requests": {"storage": size(bytes)}},
    })
}

fn size(bytes: u64) -> String {
    let unit = [(GIB, "Gi"), (1 << 20, "Mi")].into_iter().find(|(unit, _)| bytes.is_multiple_of(*unit));
    unit.map_or_else(|| bytes.to_string(), |(unit, name)| format!("{}{name}", bytes / unit))
}

/// One of Go's durations, in a form that the API takes.
fn duration(text: &str) -> Option<String> {
    let seconds = parse_duration(text).ok()?.as_secs();
    let unit = [(3600, 'h'), (60, 'm')].into_iter().find(|(unit, _)| seconds.is_multiple_of(*unit));
    Some(unit.map_or_else(|| format!("{seconds}s"), |(unit, name)| format!("{}{name}", seconds / unit)))
}

/// Without the fields that say nothing.
fn pruned(value: Value) -> Value {
    let Value::Object(fields) = value else { return value };
    let fields = fields.into_iter().map(|(key, value)| (key, pruned(value)));
    fields.filter(|(_, value)| ![json!(null), json!({}), json!([])].contains(value)).collect()
}
