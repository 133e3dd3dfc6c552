//! Schedules and retention.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use jiff::Timestamp;
use quorate_e2e::{Bucket, Etcd, Journey, Operator, Store, condition, eventually};
use serde_json::{Value, json};

use super::{BACKUP, OPERATORS, fill, reports, set_status, sha256, spec};

fn scheduled(etcd: &Etcd, bucket: &Bucket, policy: Value) -> Value {
    let mut spec = spec(etcd, bucket, "db");
    spec["backupPolicy"] = policy;
    spec
}

fn time(value: &Value) -> Result<Timestamp> {
    Ok(value.as_str().with_context(|| format!("{value} is not a time"))?.parse()?)
}

/// The manifests of the schedule `name`, oldest first.
async fn manifests(bucket: &Bucket, name: &str) -> Result<Vec<Value>> {
    let mut manifests = Vec::new();
    for key in bucket.keys().await?.iter().filter(|key| key.contains(&format!("/{name}/"))) {
        manifests.push(serde_json::from_slice(&bucket.read(key).await?)?);
    }
    Ok(manifests)
}

async fn snapshots(bucket: &Bucket) -> Result<Vec<String>> {
    Ok(bucket.keys().await?.into_iter().filter(|key| !key.ends_with(".json")).collect())
}

#[test]
fn a_schedule_outlives_restarts() {
    // Longer than two handovers on a busy machine: a slot that the next one overtakes is collapsed, by design.
    const INTERVAL: i64 = 40;
    const SLOTS: i64 = 3;
    Journey::using([Operator::Cluster]).disturbing(Operator::Backup).run(async |ns| {
        let etcd = ns.cluster("db", json!({"size": 1})).await?;
        fill(&etcd).await?;
        let writer = etcd.writer().await?;
        let bucket = ns.bucket(Store::Azure).await?;
        ns.put(BACKUP, "steady", scheduled(&etcd, &bucket, json!({"backupIntervalInSecond": INTERVAL}))).await?;
        let anchor = time(&ns.succeeded(BACKUP, "steady").await?["schedule"]["anchor"])?;
        let slot = |number: i64| Timestamp::from_second(anchor.as_second() + number * INTERVAL);

        // Between slots the pod is deleted. Just after each slot begins, with its backup under way, the process is killed.
        let install = ns.operator(Operator::Backup);
        let mut status = Value::Null;
        for number in 1..SLOTS {
            install.delete(&install.holder().await?).await?;
            let (holder, due) = (install.holder().await?, slot(number)?);
            let wait = (due + Duration::from_millis(100)).duration_since(Timestamp::now());
            tokio::time::sleep(wait.try_into().unwrap_or_default()).await;
            install.kill(&holder).await?;
            let served = |status: &Value| time(&status["schedule"]["lastSlot"]).is_ok_and(|last| last >= due);
            status = ns.status(BACKUP, "steady", "the slot", served).await?;
        }
        let (manifests, snapshots) = (manifests(&bucket, "steady").await?, snapshots(&bucket).await?);

        let slots: Result<Vec<_>> = manifests.iter().map(|manifest| time(&manifest["slot"])).collect();
        assert_eq!(slots?, (0..SLOTS).map(slot).collect::<Result<Vec<_>, _>>()?);
        assert_eq!(snapshots.len(), manifests.len(), "{snapshots:?}");
        for manifest in &manifests {
            let started = time(&manifest["startedAt"])?.strftime("%Y-%m-%d-%H:%M:%S");
            let object = bucket.read(&format!("db_v{}_{started}", manifest["revision"])).await?;
            assert_eq!(manifest["sha256"], sha256(&object));
        }
        assert_eq!(time(&status["nextRun"])?, slot(SLOTS)?);
        etcd.check(&writer.stop().await?).await
    });
}

#[test]
fn an_upload_that_ended_just_before_a_crash_is_adopted() {
    Journey::using([Operator::Backup, Operator::Cluster]).run(async |ns| {
        let etcd = ns.cluster("db", json!({"size": 1})).await?;
        let bucket = ns.bucket(Store::S3).await?;
        ns.put(BACKUP, "once", spec(&etcd, &bucket, "once")).await?;
        ns.succeeded(BACKUP, "once").await?;

        // This schedule reaches no etcd, so the only backup that it can come by is the one left for it.
        let policy = json!({"backupIntervalInSecond": 3600});
        ns.put(BACKUP, "crashed", scheduled(&ns.etcd("absent"), &bucket, policy)).await?;
        let slot = reports(ns, BACKUP, "crashed", "EtcdUnavailable", "absent").await?["schedule"]["anchor"].take();
        let key = "db_v7_2026-01-02-03:04:05";
        let path = format!("{}/{key}", bucket.name);
        bucket.write(key, bucket.read("once").await?).await?;
        let attempt = json!({
            "slot": slot, "path": path, "startedAt": "2026-01-02T03:04:05Z", "revision": 7, "etcdVersion": "3.5.30",
            "member": {"id": "a", "clusterID": "c"},
        });
        set_status(ns, BACKUP, "crashed", json!({"attempt": attempt})).await?;

        let status = ns.succeeded(BACKUP, "crashed").await?;
        assert_eq!((&status["lastBackup"]["path"], &status["schedule"]["lastSlot"]), (&json!(path), &slot));
        assert_eq!(manifests(&bucket, "crashed").await?[0]["object"], key);
        Ok(())
    });
}

#[test]
fn retention_keeps_its_count_and_spares_what_is_not_its_own() {
    Journey::using(OPERATORS).run(async |ns| {
        let (etcd, emptied) =
            tokio::try_join!(ns.cluster("db", json!({"size": 1})), ns.cluster("new", json!({"size": 1})))?;
        etcd.put("key", "value").await?;
        let check = async |store, name: &str| {
            let bucket = ns.bucket(store).await?;
            let foreign = "db_v1_2019-02-27-19:23:49";
            bucket.write(foreign, "the old operator's").await?;
            // The twin has the same path, revision and second, and so would have the same names.
            let twin = format!("{name}-twin");
            let every =
                |seconds| scheduled(&etcd, &bucket, json!({"backupIntervalInSecond": seconds, "maxBackups": 2}));
            tokio::try_join!(ns.put(BACKUP, name, every(1)), ns.put(BACKUP, &twin, every(3600)))?;
            let first = ns.succeeded(BACKUP, name).await?["lastBackup"]["path"].take();
            let twins = ns.succeeded(BACKUP, &twin).await?["lastBackup"]["path"].take();
            let path = |key: &String| json!(format!("{}/{key}", bucket.name));
            eventually("the first backup to be pruned", async || {
                let left = snapshots(&bucket).await?;
                ensure!(!left.iter().any(|key| path(key) == first), "{left:?}");
                Ok(())
            })
            .await?;

            ns.edit(BACKUP, name, json!({"backupPolicy": {"backupIntervalInSecond": 3600}})).await?;
            // A slot that was due at the edit still runs.
            ns.status(BACKUP, name, "no backup to be due", |status| {
                status["succeeded"] == true && status["owed"].is_null()
            })
            .await?;
            let real = snapshots(&bucket).await?;
            assert_eq!((real.len(), manifests(&bucket, name).await?.len()), (4, 2), "{real:?}");
            assert!(real.iter().any(|key| key == foreign) && real.iter().any(|key| path(key) == twins), "{real:?}");

            let policy = json!({"backupIntervalInSecond": 1, "maxBackups": 1});
            ns.edit(BACKUP, name, json!({"etcdEndpoints": [emptied.url()], "backupPolicy": policy})).await?;
            let warns = |status: &Value| condition(status, "Degraded")["reason"] == "RevisionWentBack";
            ns.status(BACKUP, name, "a warning", warns).await?;
            let now = snapshots(&bucket).await?;
            assert!(real.iter().all(|key| now.contains(key)), "{real:?} became {now:?}");
            anyhow::Ok(())
        };
        tokio::try_join!(check(Store::S3, "s3"), check(Store::Azure, "abs")).map(drop)
    });
}
