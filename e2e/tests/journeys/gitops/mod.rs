//! Our objects in the hands of Argo CD, Flux and Velero, whose calls are made here as their sources make them.

pub mod health;

use anyhow::{Context, Result, ensure};
use health::{FAILED, HEALTHY, RETRYING, SUSPENDED, WAITING, becomes, judge};
use quorate_e2e::{
    Install, Journey, Namespace, Operator, Store, chosen_etcd, eventually, helm, holds, kubectl, merged,
};
use serde_json::{Value, json};

use crate::{
    backup::{BACKUP, spec_for_cluster},
    restore::RESTORE,
};

const CLUSTER: &str = "EtcdCluster";
/// The application's name, in the label and the annotation by which Argo CD tracks its objects.
const APPLICATION: &str = "shop-application";
/// In the order in which Velero restores them.
const CHILDREN: &str = "persistentvolumeclaims,secrets,configmaps,pods,services,networkpolicies,poddisruptionbudgets";

fn manifest(kind: &str, name: &str, spec: Value) -> Value {
    let metadata = json!({
        "name": name,
        "labels": {"app.kubernetes.io/instance": APPLICATION},
        "annotations": {"argocd.argoproj.io/tracking-id": format!("{APPLICATION}:{kind}:{name}")},
    });
    json!({"apiVersion": "etcd.database.coreos.com/v1beta2", "kind": kind, "metadata": metadata, "spec": spec})
}

/// The first field of `wanted` that `live` lacks or has otherwise, which Argo CD would apply for ever.
fn drift(wanted: &Value, live: &Value) -> Option<String> {
    match (wanted, live) {
        (Value::Object(fields), Value::Object(_)) => {
            fields.iter().find_map(|(key, value)| Some(format!(".{key}{}", drift(value, &live[key])?)))
        }
        (Value::Array(wanted), Value::Array(live)) if wanted.len() == live.len() => {
            wanted.iter().zip(live).find_map(|(wanted, live)| drift(wanted, live))
        }
        (Value::Number(wanted), Value::Number(live)) if wanted.as_f64() == live.as_f64() => None,
        _ => (wanted != live).then(|| format!(" is {live}, not {wanted}")),
    }
}

async fn children(ns: &Namespace) -> Result<Vec<Value>> {
    let list = ns.kubectl(&["get", CHILDREN, "--selector=etcd_cluster=db", "--output=json"]).await?;
    Ok(serde_json::from_value(serde_json::from_str::<Value>(&list)?["items"].take())?)
}

async fn all_become_healthy(ns: &Namespace) -> Result<()> {
    tokio::try_join!(
        becomes(ns, CLUSTER, "db", "Settled", HEALTHY),
        becomes(ns, BACKUP, "yearly", "BackedUp", HEALTHY),
        becomes(ns, RESTORE, "drill", "DrillPassed", HEALTHY),
    )
    .map(drop)
}

async fn prune(ns: &Namespace, cascade: &str) -> Result<()> {
    ns.kubectl(&["delete", "etcdclusters,etcdbackups,etcdrestores", "--all", cascade]).await.map(drop)
}

/// Deletes the claims and Secrets too, and creates all again from copies, on the same PersistentVolumes.
async fn restore_from_copies(ns: &Namespace, manifests: &[Value], keeps_owners: bool) -> Result<()> {
    let copies = children(ns).await?;
    let volume = copies[0]["spec"]["volumeName"].as_str().context("no bound claim")?.to_owned();
    let patch_volume = async |spec: Value| {
        kubectl(&["patch", "pv", &volume, "--type=merge", "--patch", &json!({"spec": spec}).to_string()]).await
    };
    patch_volume(json!({"persistentVolumeReclaimPolicy": "Retain"})).await?;
    prune(ns, "--cascade=background").await?;
    ns.kubectl(&["delete", "pvc", "--selector=etcd_cluster=db"]).await?;
    eventually("all to be gone", async || holds!(children(ns).await?.is_empty(), "some are left")).await?;
    patch_volume(json!({"claimRef": {"uid": null, "resourceVersion": null}})).await?;

    for mut copy in copies {
        // The garbage collector takes a Secret whose owners are stale before any operator can see it.
        let keeps_owners = keeps_owners && copy["kind"] != "Secret";
        let is_kept =
            |key: &str| ["name", "labels", "annotations"].contains(&key) || (keeps_owners && key == "ownerReferences");
        copy["metadata"].as_object_mut().context("no metadata")?.retain(|key, _| is_kept(key));
        if let Some(annotations) = copy["metadata"].get_mut("annotations").and_then(Value::as_object_mut) {
            annotations.retain(|key, _| !key.starts_with("pv.kubernetes.io/"));
        }
        if let Some(spec) = copy.get_mut("spec").and_then(Value::as_object_mut) {
            spec.retain(|key, value| {
                key != "nodeName" && key != "clusterIPs" && (key != "clusterIP" || value == "None")
            });
        }
        copy.as_object_mut().context("no object")?.remove("status");
        ns.apply(&copy.to_string()).await?;
    }
    for manifest in manifests {
        ns.apply(&manifest.to_string()).await?;
    }
    all_become_healthy(ns).await?;
    patch_volume(json!({"persistentVolumeReclaimPolicy": "Delete"})).await.map(drop)
}

#[test]
fn an_application_reports_its_health_never_drifts_and_survives_pruning_and_velero() {
    Journey::using(Operator::ALL).run(async |ns| {
        let (etcd, bucket) = (ns.secure_etcd("db").await?, ns.bucket(Store::S3).await?);
        let backup = spec_for_cluster("db", &bucket, "yearly");
        let schedule = json!({"backupPolicy": {"schedule": "@every 8760h"}});
        let cluster = json!({
            "size": 1, "version": chosen_etcd(), "TLS": {"auto": {}}, "auth": {"rootSecret": "example-root"},
            "allowFrom": [], "paused": false, "etcd": {"quota": "0.125Gi"}, "bootstrap": {},
        });
        let manifests = [
            manifest(
                RESTORE,
                "drill",
                json!({"drill": {"schedule": "@every 8760h"}, "etcdBackup": {"name": "yearly"}}),
            ),
            manifest(BACKUP, "yearly", merged(backup, schedule)),
            manifest(CLUSTER, "db", cluster),
        ];

        // Each comes before what it needs, which is a wait and no failure.
        for (manifest, reason) in manifests.iter().zip(["BackupNotFound", "ClusterNotFound", "Settled"]) {
            let (kind, name) = (manifest["kind"].as_str().unwrap(), manifest["metadata"]["name"].as_str().unwrap());
            let new = ns.objects(kind).create(&Default::default(), &serde_json::from_value(manifest.clone())?).await?;
            assert_eq!(judge(&json!(new)).await?, WAITING, "{kind} before its first status");
            becomes(ns, kind, name, reason, if kind == CLUSTER { HEALTHY } else { WAITING }).await?;
        }
        all_become_healthy(ns).await?;
        for manifest in &manifests {
            let live =
                ns.get(manifest["kind"].as_str().unwrap(), manifest["metadata"]["name"].as_str().unwrap()).await?;
            assert_eq!((drift(manifest, &live), &live["metadata"]["generation"]), (None, &json!(1)));
        }
        for child in children(ns).await? {
            ensure!(!child.to_string().contains(APPLICATION), "Argo CD would prune {child:#}");
        }

        ns.edit(CLUSTER, "db", json!({"paused": true})).await?;
        becomes(ns, CLUSTER, "db", "Paused", SUSPENDED).await?;
        ns.edit(CLUSTER, "db", json!({"paused": false, "defragment": {"schedule": "never"}})).await?;
        becomes(ns, CLUSTER, "db", "InvalidSpec", FAILED).await?;
        for (edit, reason, verdicts) in [
            (json!({"backupPolicy": {"schedule": "never"}}), "InvalidSpec", FAILED),
            (json!({"backupPolicy": {"schedule": "@every 8760h", "suspend": true}}), "Suspended", SUSPENDED),
            (json!({"backupPolicy": {"suspend": false}, "s3": {"awsSecret": "gone"}}), "SecretNotFound", RETRYING),
        ] {
            ns.edit(BACKUP, "yearly", edit).await?;
            becomes(ns, BACKUP, "yearly", reason, verdicts).await?;
        }

        etcd.put("/data/key", "value").await?;
        let authority =
            async || ns.kubectl(&["get", "secret/db-client-tls", r"--output=jsonpath={.data.ca\.crt}"]).await;
        let state = async || {
            let data = eventually("a read", async || etcd.read("/data/").await).await?;
            anyhow::Ok((data, authority().await?))
        };
        let before = state().await?;
        prune(ns, "--cascade=foreground").await?;
        for manifest in &manifests {
            ns.apply(&manifest.to_string()).await?;
        }
        all_become_healthy(ns).await?;
        assert_eq!(state().await?, before);
        for keeps_owners in [false, true] {
            restore_from_copies(ns, &manifests, keeps_owners).await?;
            assert_eq!(state().await?, before);
        }
        Ok(())
    });
}

#[test]
fn the_installed_charts_do_not_drift() {
    Journey::using(Operator::ALL).run(async |_| {
        let namespace = format!("--namespace={}", Install::NAMESPACE);
        for operator in Operator::ALL {
            let manifests = helm(&["get", "manifest", operator.name(), &namespace]).await?;
            for wanted in serde_saphyr::from_multiple::<Value>(&manifests)? {
                let (kind, name) = (wanted["kind"].as_str().unwrap(), wanted["metadata"]["name"].as_str().unwrap());
                let live = kubectl(&["get", kind, name, &namespace, "--output=json"]).await?;
                assert_eq!(drift(&wanted, &serde_json::from_str(&live)?), None, "{kind} {name}");
            }
        }
        Ok(())
    });
}
