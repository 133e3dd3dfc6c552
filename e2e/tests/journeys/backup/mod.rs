//! EtcdBackup, against real etcd, MinIO and Azurite.

mod encoding;
mod endpoints;
mod fairness;
mod input;
mod log;
mod safety;
mod schedule;

use anyhow::Result;
use quorate_e2e::{Bucket, Etcd, Journey, Namespace, Operator, Store, condition};
use serde_json::{Value, json};

pub const BACKUP: &str = "EtcdBackup";
const OPERATORS: [Operator; 2] = [Operator::Cluster, Operator::Backup];

/// Waits until the object's `Ready` condition has this reason, and its message holds `cause`. Returns the status.
pub async fn reports(ns: &Namespace, kind: &str, name: &str, reason: &str, cause: &str) -> Result<Value> {
    ns.status(kind, name, &format!("{reason}, naming {cause}"), |status| {
        let ready = condition(status, "Ready");
        ready["reason"] == reason && ready["message"].as_str().is_some_and(|message| message.contains(cause))
    })
    .await
}

/// Asks for a backup by annotation, and returns the status once it has been taken.
pub async fn run_now(ns: &Namespace, name: &str, value: &str) -> Result<Value> {
    ns.kubectl(&["annotate", "--overwrite", BACKUP, name, &format!("etcd.database.coreos.com/run-now={value}")])
        .await?;
    ns.status(BACKUP, name, "the backup that was asked for", |status| status["lastRequest"] == value).await
}

/// A one-shot backup through the client Service, under the name `key`.
pub fn spec(etcd: &Etcd, bucket: &Bucket, key: &str) -> Value {
    let mut spec = bucket.backup_spec(key, &[etcd.url()]);
    if etcd.tls.is_some() {
        spec["clientTLSSecret"] = json!(format!("{}-client-tls", etcd.name));
    }
    spec
}

/// A one-shot backup of the EtcdCluster `cluster`, under the name `key`.
pub fn spec_for_cluster(cluster: &str, bucket: &Bucket, key: &str) -> Value {
    let mut spec = bucket.backup_spec(key, &[]);
    if let Value::Object(fields) = &mut spec {
        fields.remove("etcdEndpoints");
        fields.insert("etcdCluster".into(), json!({"name": cluster}));
    }
    spec
}

/// Creates an object that looks as coreos/etcd-operator left it. Until it is complete, it is annotated for another
/// install, so that ours ignores it.
pub async fn inherit(ns: &Namespace, kind: &str, name: &str, mut object: Value) -> Result<()> {
    const CLAIM: &str = "etcd.database.coreos.com/managed-by";
    ns.apply("{apiVersion: coordination.k8s.io/v1, kind: Lease, metadata: {name: old}}").await?;
    object["apiVersion"] = json!("etcd.database.coreos.com/v1beta2");
    object["kind"] = json!(kind);
    object["metadata"]["name"] = json!(name);
    object["metadata"]["annotations"] = json!({CLAIM: format!("{}/old", ns.name)});
    ns.objects(kind).create(&Default::default(), &serde_json::from_value(object.clone())?).await?;
    object["status"]["observedGeneration"] = Value::Null;
    set_status(ns, kind, name, object["status"].take()).await?;
    ns.kubectl(&["annotate", kind, name, &format!("{CLAIM}-")]).await.map(drop)
}

pub async fn set_status(ns: &Namespace, kind: &str, name: &str, status: Value) -> Result<()> {
    let patch = kube::api::Patch::Merge(json!({"status": status}));
    ns.objects(kind).patch_status(name, &Default::default(), &patch).await?;
    Ok(())
}

/// Makes the database larger than two parts of an upload.
async fn fill(etcd: &Etcd) -> Result<i64> {
    let mut revision = 0;
    for number in 0..11 {
        revision = etcd.put(&format!("/ballast/{number}"), &"x".repeat(1 << 20)).await?;
    }
    Ok(revision)
}

fn sha256(bytes: &[u8]) -> String {
    hex::encode(ring::digest::digest(&ring::digest::SHA256, bytes))
}

#[test]
fn a_one_shot_writes_etcds_own_snapshot_to_exactly_its_path() {
    Journey::using(OPERATORS).run(async |ns| {
        let etcd = ns.cluster("db", json!({"size": 1})).await?;
        let revision = fill(&etcd).await?;
        let key = "été 2026/50%25 a+b?.db";
        for (store, name) in [(Store::S3, "s3"), (Store::Azure, "abs")] {
            let bucket = ns.bucket(store).await?;
            bucket.write(key, "what was there before").await?;
            ns.put(BACKUP, name, spec(&etcd, &bucket, key)).await?;
            let status = ns.succeeded(BACKUP, name).await?;

            let keys = bucket.keys().await?;
            assert_eq!(keys[..keys.len() - 1], [key.to_owned(), format!("{key}.manifest.json")]);
            assert_eq!(bucket.read(&keys[2]).await?, "what was there before");
            let object = bucket.read(key).await?;
            let (database, trailer) = object.split_at(object.len() - 32);
            assert!(database.len() > 10 << 20 && sha256(database) == hex::encode(trailer));
            assert_eq!(status["lastBackup"]["sha256"], sha256(&object));
            assert_eq!(status["lastBackup"]["member"]["name"], etcd.members().await?[0].name);
            assert_eq!(
                (&status["etcdRevision"], &status["etcdVersion"]),
                (&json!(revision), &json!(quorate_e2e::chosen_etcd()))
            );
            assert_eq!(condition(&status, "Degraded")["status"], "False");
        }
        Ok(())
    });
}
