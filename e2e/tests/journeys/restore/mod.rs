//! EtcdRestore, with all three operators.

mod audit;
mod input;
mod keys;
pub mod kubernetes;
pub mod page;
mod platform;
mod recovery;
mod safety;
mod slow;
mod snapshots;

use std::{collections::BTreeMap, time::Duration};

use anyhow::{Context, Result, ensure};
use etcd_client::WatchOptions;
use k8s_openapi::api::core::v1::Service;
use kube::ResourceExt;
use quorate_e2e::{Bucket, Etcd, Journey, Namespace, Operator, PATIENCE, Store, eventually, throughout};
use serde_json::{Value, json};

use crate::backup::{self, BACKUP, reports};

pub const RESTORE: &str = "EtcdRestore";

fn with_volumes(size: usize) -> Value {
    let claim = json!({"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}});
    json!({"size": size, "pod": {"persistentVolumeClaimSpec": claim}})
}

/// Writes some keys under `/data/`, backs them up to `key`, and returns them.
pub async fn back_up(etcd: &Etcd, bucket: &Bucket, key: &str) -> Result<BTreeMap<String, String>> {
    for number in 0..5 {
        etcd.put(&format!("/data/{number}"), &format!("{key} {number}")).await?;
    }
    etcd.namespace.put(BACKUP, key, backup::spec(etcd, bucket, key)).await?;
    etcd.namespace.succeeded(BACKUP, key).await?;
    etcd.read("/data/").await
}

/// Waits for the restore and for the cluster to be whole again, and checks its data and that its pods are gone.
pub async fn check_restored(etcd: &Etcd, name: &str, expected: &BTreeMap<String, String>) -> Result<()> {
    let ns = &etcd.namespace;
    ns.succeeded(RESTORE, name).await?;
    ns.kubectl(&["wait", "etcdcluster", &etcd.name, "--for=condition=Ready", "--timeout=3m"]).await?;
    etcd.ready().await?;
    assert_eq!(&eventually("a read through the Service", async || etcd.read("/data/").await).await?, expected);
    assert_eq!(restore_pods(ns).await?, "");
    etcd.check_agreement().await
}

async fn restore_pods(ns: &Namespace) -> Result<String> {
    let all = ns.kubectl(&["get", "pods", "--output=name"]).await?;
    Ok(all.lines().filter(|pod| pod.starts_with("pod/donor-") || pod.ends_with("-seed")).collect())
}

/// A client that had seen `revision` is told to start over, and is not left waiting for the next one.
async fn check_compacted(etcd: &Etcd, revision: i64) -> Result<()> {
    let options = WatchOptions::new().with_all_keys().with_start_revision(revision + 1);
    let mut watch = etcd.client().await?.watch("", Some(options)).await?;
    loop {
        let response = tokio::time::timeout(PATIENCE, watch.message()).await??.context("the watch ended")?;
        ensure!(response.events().is_empty(), "a watch from revision {revision} went on as if nothing had happened");
        if response.canceled() {
            ensure!(response.compact_revision() > revision, "{response:?}");
            return Ok(());
        }
    }
}

async fn client_service(ns: &Namespace) -> Result<(Option<String>, Option<String>)> {
    let service = ns.api::<Service>().get("db-client").await?;
    Ok((service.uid(), service.spec.and_then(|spec| spec.cluster_ip)))
}

#[test]
fn the_client_service_is_there_after_a_restore() {
    Journey::using(Operator::ALL).run(async |ns| {
        let (source, etcd) =
            tokio::try_join!(ns.cluster("source", json!({"size": 1})), ns.cluster("db", with_volumes(3)))?;
        let bucket = ns.bucket(Store::S3).await?;
        let data = back_up(&source, &bucket, "nightly").await?;
        let (service, cluster) = (client_service(ns).await?, ns.get("EtcdCluster", "db").await?);

        ns.put(RESTORE, "db", bucket.restore_spec("nightly", "db")).await?;
        check_restored(&etcd, "db", &data).await?;
        assert_eq!(client_service(ns).await?, service);
        assert_eq!(ns.get("EtcdCluster", "db").await?["metadata"]["uid"], cluster["metadata"]["uid"]);
        let url = etcd.url();
        let get = ["etcdctl", "--endpoints", &url, "--command-timeout=60s", "get", "/data/4", "--print-value-only"];
        assert_eq!(ns.run_pod(&get, None).await?, "nightly 4\n");

        let writer = etcd.writer().await?;
        let hold = |finalizers| json!({"metadata": {"finalizers": finalizers}}).to_string();
        ns.kubectl(&["patch", "service/db-client", "--type=merge", "--patch", &hold(json!(["quorate.test/hold"]))])
            .await?;
        ns.kubectl(&["delete", "service/db-client", "service/db", "--wait=false"]).await?;
        // The operator sees the old Service still there, which must not count as done.
        throughout(Duration::from_secs(2), "the finalizer to hold the Service", async || {
            ensure!(client_service(ns).await? == service, "it went");
            Ok(())
        })
        .await?;
        ns.kubectl(&["patch", "service/db-client", "--type=merge", "--patch", &hold(json!(null))]).await?;
        eventually("both Services to be back", async || {
            ns.api::<Service>().get("db").await?;
            ensure!(client_service(ns).await?.0 != service.0, "the old one is still there");
            ensure!(etcd.read("/data/").await? == data, "the keys differ");
            Ok(())
        })
        .await?;
        etcd.check(&writer.stop().await?).await
    });
}

#[test]
fn a_tls_cluster_without_volumes_is_restored_from_azure() {
    Journey::using(Operator::ALL).run(async |ns| {
        let etcd = ns.tls_cluster("db", json!({"size": 3, "ephemeral": true})).await?;
        let bucket = ns.bucket(Store::Azure).await?;
        let data = back_up(&etcd, &bucket, "nightly").await?;
        etcd.put("/data/0", "spoilt").await?;
        let seen = etcd.put("/data/later", "not in the backup").await?;
        let service = client_service(ns).await?;

        ns.put(RESTORE, "undo", bucket.restore_spec("nightly", "db")).await?;
        check_restored(&etcd, "undo", &data).await?;
        assert_eq!(client_service(ns).await?, service);
        check_compacted(&etcd, seen).await
    });
}

#[test]
fn a_restore_runs_once_and_no_revision_is_ever_reused() {
    Journey::using(Operator::ALL).run(async |ns| {
        let etcd = ns.cluster("db", with_volumes(1)).await?;
        let bucket = ns.bucket(Store::S3).await?;
        let data = back_up(&etcd, &bucket, "nightly").await?;
        let spec = bucket.restore_spec("nightly", "db");

        let seen = etcd.put("/data/later", "1").await?;
        ns.put(RESTORE, "db", spec.clone()).await?;
        check_restored(&etcd, "db", &data).await?;
        check_compacted(&etcd, seen).await?;
        let first = etcd.put("/data/later", "2").await?;
        assert!(first > seen + 1_000_000_000, "from {seen} to {first}");

        // As a GitOps tool would after the object was pruned.
        ns.kubectl(&["delete", "etcdrestore/db"]).await?;
        ns.put(RESTORE, "db", spec).await?;
        let status = reports(ns, RESTORE, "db", "AlreadyApplied", "runID").await?;
        assert_eq!(status["succeeded"], false);
        assert_eq!(etcd.read("/data/later").await?["/data/later"], "2");

        ns.edit(RESTORE, "db", json!({"runID": "again"})).await?;
        check_restored(&etcd, "db", &data).await?;
        check_compacted(&etcd, first).await?;
        let second = etcd.put("/data/later", "3").await?;
        assert!(second > first + 1_000_000_000, "from {first} to {second}");
        Ok(())
    });
}

#[test]
fn restores_take_turns_and_a_seed_that_dies_is_replaced() {
    Journey::using([Operator::Cluster, Operator::Backup]).disturbing(Operator::Restore).run(async |ns| {
        let etcd = ns.cluster("db", with_volumes(1)).await?;
        let bucket = ns.bucket(Store::S3).await?;
        back_up(&etcd, &bucket, "first").await?;
        let data = back_up(&etcd, &bucket, "second").await?;
        let writer = etcd.writer().await?;

        // A paused cluster takes no offer, which holds the first restore at that step.
        ns.edit("EtcdCluster", "db", json!({"paused": true})).await?;
        ns.put(RESTORE, "first", bucket.restore_spec("first", "db")).await?;
        reports(ns, RESTORE, "first", "ClusterPaused", "paused").await?;
        ns.put(RESTORE, "second", bucket.restore_spec("second", "db")).await?;
        reports(ns, RESTORE, "second", "AnotherRestoreRunning", "\"first\"").await?;

        // Deleting a restore before the commit changes nothing, and lets the next one go ahead.
        ns.kubectl(&["delete", "etcdrestore/first", "--cascade=foreground"]).await?;
        reports(ns, RESTORE, "second", "ClusterPaused", "paused").await?;
        etcd.check(&writer.stop().await?).await?;
        etcd.put("/data/later", "not in the backup").await?;
        // The seed cannot start without this Secret.
        ns.kubectl(&["delete", "secret", &bucket.secret]).await?;
        ns.edit("EtcdCluster", "db", json!({"paused": false})).await?;
        let seed = eventually("a seed", async || {
            let pod = restore_pods(ns).await?;
            ensure!(!pod.is_empty(), "there is none");
            Ok(pod)
        });
        let seed = seed.await?;
        assert_eq!(etcd.serving().await?.len(), 1, "the seed must not be behind the Service");
        let install = ns.operator(Operator::Restore);
        install.kill(&install.holder().await?).await?;
        ns.kubectl(&["delete", &seed, "--now", "--wait=false"]).await?;
        bucket.create_secret().await?;
        check_restored(&etcd, "second", &data).await
    });
}
