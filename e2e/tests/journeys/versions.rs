//! Journeys that need the etcd programs of `EXTRA_ETCD`. Run with `e2e/run upgrades`.

use anyhow::Result;
use quorate_core::api::DEFAULT_VERSION;
use quorate_e2e::{
    ETCD, ETCD_3_4, Etcd, Journey, Operator, PATIENCE, Store, condition, durable, holds, merged, within,
};
use serde_json::{Value, json};

use crate::{
    applications::{page, schedule},
    backup::reports,
    restore::{RESTORE, back_up, check_restored},
};

const ETCD_3_5: &str = "3.5.33";
const ETCD_3_6: &str = "3.6.14";
const ETCD_3_7: &str = "3.7.1";

fn at(version: &str, spec: Value) -> Value {
    merged(spec, json!({"version": version}))
}

/// Changes the version, and compares status with what each member reports.
async fn go_to(etcd: &Etcd, version: &str) -> Result<()> {
    etcd.edit(json!({"version": version})).await?;
    // The raft log is padded first.
    within(PATIENCE * 5, "the version", async || {
        let status = etcd.status().await?;
        let ready = condition(&status, "Ready");
        holds!(status["currentVersion"] == version, "it runs {}: {ready}", status["currentVersion"])
    })
    .await?;
    assert!(etcd.settled().await?["upgrade"].is_null());
    for member in etcd.serving().await? {
        assert_eq!(etcd.connect(&member).await?.status().await?.version(), version);
    }
    Ok(())
}

#[test]
fn a_cluster_goes_from_3_5_to_3_7_and_back_to_3_6_and_loses_no_write() {
    Journey::using([Operator::Cluster]).run(async |ns| {
        let etcd = ns.cluster("db", at(ETCD_3_5, durable(3))).await?;
        let (writer, members) = (etcd.writer().await?, etcd.membership().await?);
        for version in [ETCD_3_6, ETCD_3_7, ETCD_3_6] {
            go_to(&etcd, version).await?;
            writer.progress().await?;
        }
        assert_eq!(etcd.stopped_since(ns.created).await?.len(), 9, "each member restarts once for each step");
        assert_eq!(etcd.membership().await?, members);
        etcd.finish(writer).await
    });
}

#[test]
fn one_edit_walks_from_3_4_to_3_7_with_a_backup_before_each_minor_version() {
    Journey::using([Operator::Cluster, Operator::Backup]).run(async |ns| {
        let etcd = ns.cluster("example", at(ETCD_3_4, durable(3))).await?;
        let (bucket, writer) = (schedule(ns, json!({})).await?, etcd.writer().await?);
        page::run(ns, "Upgrades", 0).await?;
        let plan = json!([ETCD_3_5, ETCD_3_6, ETCD_3_7]);
        etcd.until("the plan", |status| status["upgrade"]["plan"] == plan).await?;
        go_to(&etcd, ETCD_3_7).await?;
        let mut backed_up = Vec::new();
        for key in bucket.keys().await?.iter().filter(|key| key.contains(".manifests/")) {
            backed_up.push(serde_json::from_slice::<Value>(&bucket.read(key).await?)?["etcdVersion"].take());
        }
        backed_up.retain(Value::is_string);
        backed_up.sort_by_key(Value::to_string);
        assert_eq!(backed_up, [ETCD_3_4, ETCD_3_4, ETCD_3_5, ETCD_3_6]);
        etcd.finish(writer).await
    });
}

#[test]
fn members_without_volumes_go_to_3_6_and_back_by_giving_way() {
    Journey::using([Operator::Cluster]).run(async |ns| {
        let etcd = ns.cluster("db", at(ETCD_3_5, json!({"size": 3, "ephemeral": true}))).await?;
        let writer = etcd.writer().await?;
        for version in [ETCD_3_6, ETCD_3_5] {
            go_to(&etcd, version).await?;
            writer.progress().await?;
        }
        etcd.finish(writer).await
    });
}

/// The metrics of such a member have no cluster version.
#[test]
fn a_cluster_whose_members_all_began_from_a_snapshot_is_upgraded() {
    Journey::using([Operator::Cluster]).run(async |ns| {
        let short_log = ["--snapshot-count=5", "--snapshot-catchup-entries=1"];
        let spec = json!({"size": 1, "ephemeral": true, "etcd": {"extraArgs": short_log}});
        let etcd = ns.cluster("db", at(ETCD_3_6, spec)).await?;
        for number in 0..20 {
            etcd.put("key", &number.to_string()).await?;
        }
        let writer = etcd.writer().await?;
        etcd.change(json!({"pod": {"annotations": {"roll": "1"}}})).await?;
        let log = ns.kubectl(&["logs", &etcd.serving().await?[0].name, "--container=etcd"]).await?;
        assert!(log.contains("applied snapshot") && !log.contains("set initial cluster version"));
        go_to(&etcd, ETCD_3_7).await?;
        etcd.finish(writer).await
    });
}

#[test]
fn a_cluster_that_names_no_version_takes_the_default_and_a_backup_of_3_5_but_not_of_3_7() {
    Journey::using(Operator::ALL).run(async |ns| {
        let (older, newer, bucket) = tokio::try_join!(
            ns.cluster("older", at(ETCD, json!({"size": 1}))),
            ns.cluster("newer", at(ETCD_3_7, json!({"size": 1}))),
            ns.bucket(Store::S3),
        )?;
        let data = back_up(&older, &bucket, "older").await?;
        back_up(&newer, &bucket, "newer").await?;

        ns.put("EtcdCluster", "db", json!({"size": 1, "bootstrap": {"restore": true}})).await?;
        ns.put(RESTORE, "db", bucket.restore_spec("newer", "db")).await?;
        reports(ns, RESTORE, "db", "VersionTooNew", DEFAULT_VERSION).await?;
        ns.put(RESTORE, "db", bucket.restore_spec("older", "db")).await?;
        let etcd = ns.etcd("db");
        check_restored(&etcd, "db", &data).await?;
        assert_eq!(etcd.settled().await?["currentVersion"], DEFAULT_VERSION);
        Ok(())
    });
}
