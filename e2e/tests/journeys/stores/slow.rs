//! Stores that are slow, silent or cut off, and an operator that dies while it uploads.

use std::time::{Duration, Instant};

use quorate_e2e::{Journey, Link, Operator, Store, condition, eventually, holds, merged, within};
use serde_json::{Value, json};

use crate::backup::{BACKUP, reports, spec};

const MB: u64 = 1_000_000;
const RESTORE: &str = "EtcdRestore";

#[test]
fn a_backup_and_a_restore_each_outlast_four_minutes_and_a_reset() {
    Journey::using(Operator::ALL).run(async |ns| {
        let (source, target, bucket) = tokio::try_join!(
            ns.cluster("source", json!({"size": 1})),
            ns.cluster("db", json!({"size": 1})),
            ns.bucket(Store::S3)
        )?;
        let size = source.grow_to(60 * MB).await?;
        source.put("/data", "kept").await?;
        ns.put(BACKUP, "quick", spec(&source, &bucket, "quick")).await?;
        let quick = ns.succeeded(BACKUP, "quick").await?;

        let crawl = async |kind: &str, spec: &dyn Fn(&Link) -> Value| {
            let (link, start) = (Link::open(&ns.testbed, size / 250).await?, Instant::now());
            ns.put(kind, "slow", spec(&link)).await?;
            // Later than any budget for retries that counts from the first request.
            for _ in 0..8 {
                link.carries(size / 10).await?;
            }
            link.reset();
            // Starting over would take another 250 s.
            let status = within(Duration::from_secs(240), "the transfer to end", async || {
                let status = ns.get(kind, "slow").await?["status"].take();
                holds!(status["succeeded"] == true, "{status:#}").map(|()| status)
            })
            .await?;
            assert!(start.elapsed() > Duration::from_secs(240), "the link did not hold the transfer back");
            anyhow::Ok(status)
        };
        let backup = |link: &Link| spec(&source, &link.to(&bucket), "slow");
        let restore = |link: &Link| link.to(&bucket).restore_spec("quick", "db");
        let (slow, _) = tokio::try_join!(crawl(BACKUP, &backup), crawl(RESTORE, &restore))?;
        assert_eq!(slow["lastBackup"]["size"], bucket.read("slow").await?.len());
        assert_eq!(slow["etcdRevision"], quick["etcdRevision"]);
        assert_eq!(eventually("a read", async || target.read("/data").await).await?["/data"], "kept");
        bucket.empty().await
    });
}

#[test]
fn a_store_that_stalls_fails_the_attempt_and_frees_the_schedule() {
    Journey::using([Operator::Cluster, Operator::Backup]).run(async |ns| {
        let (etcd, bucket) = tokio::try_join!(ns.cluster("db", json!({"size": 1})), ns.bucket(Store::S3))?;
        etcd.grow_to(40 * MB).await?;
        let link = Link::open(&ns.testbed, MB).await?;
        let hourly = json!({"backupPolicy": {"backupIntervalInSecond": 3600}});
        ns.put(BACKUP, "stalled", merged(spec(&etcd, &link.to(&bucket), "stalled"), hourly)).await?;
        link.carries(3 * MB).await?;
        link.set_speed(0);

        ns.put(BACKUP, "other", spec(&etcd, &bucket, "other")).await?;
        ns.succeeded(BACKUP, "other").await?;
        assert_eq!(bucket.unfinished().await?, 1);
        reports(ns, BACKUP, "stalled", "StoreError", "could not").await?;

        link.set_speed(1000 * MB);
        let status = ns.succeeded(BACKUP, "stalled").await?;
        assert_eq!(condition(&status, "Ready")["status"], "True");
        eventually("the stalled upload to be aborted", async || holds!(bucket.unfinished().await? == 0, "it is there"))
            .await?;
        bucket.empty().await
    });
}

#[test]
fn five_backups_fit_in_128_mib_and_a_kill_leaves_nothing_behind() {
    Journey::using([Operator::Cluster, Operator::Backup]).run(async |ns| {
        let (etcd, bucket, install) = tokio::try_join!(
            ns.cluster("db", json!({"size": 1})),
            ns.bucket(Store::S3),
            ns.own(Operator::Backup, &["--set=resources.limits.memory=128Mi"]),
        )?;
        etcd.grow_to(150 * MB).await?;
        let link = Link::open(&ns.testbed, 5 * MB).await?;
        let names = ["once-1", "once-2", "hourly-1", "hourly-2", "hourly-3"];
        for name in names {
            let interval = if name.starts_with("hourly") { 3600 } else { 0 };
            let policy = json!({"backupPolicy": {"backupIntervalInSecond": interval}});
            ns.put_for(&install, name, merged(spec(&etcd, &link.to(&bucket), name), policy)).await?;
        }
        eventually("five uploads", async || holds!(bucket.unfinished().await? == 5, "there are not")).await?;
        link.carries(60 * MB).await?;
        let holder = install.holder().await?;
        assert_eq!((holder.restarts, bucket.keys().await?), (0, Vec::new()));

        install.kill(&holder).await?;
        eventually("a restart", async || holds!(install.holder().await?.restarts == 1, "none yet")).await?;
        let term = install.lease().await?.acquire_time;
        link.carries(60 * MB).await?;
        link.set_speed(1000 * MB);
        for name in names {
            ns.succeeded(BACKUP, name).await?;
        }
        assert_eq!((install.holder().await?.restarts, install.lease().await?.acquire_time), (1, term));
        assert_eq!(bucket.unfinished().await?, 0);
        let keys = bucket.keys().await?;
        assert_eq!(keys.len(), 10, "a snapshot and a manifest each: {keys:?}");
        bucket.empty().await?;
        install.uninstall().await
    });
}
