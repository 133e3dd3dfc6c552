//! A schedule of the old operator, and what it wrote.

use std::time::Duration;

use jiff::Timestamp;
use quorate_core::schedule::whole_second;
use quorate_e2e::{Journey, Operator, Store, durable};
use serde_json::json;

use crate::backup::{BACKUP, inherit, reports, run_now, spec};

const HOUR: Duration = Duration::from_hours(1);

#[test]
fn an_inherited_schedule_keeps_its_rhythm_and_its_old_objects_restore() {
    Journey::using(Operator::ALL).run(async |ns| {
        let etcd = ns.cluster("db", durable(1)).await?;
        let bucket = ns.bucket(Store::S3).await?;
        let last = whole_second(Timestamp::now()) - HOUR / 6;
        let mut old = Vec::new();
        // The revision gains a digit, so that the names sort in the wrong order.
        for (value, writes, time) in [("older", 7, last - HOUR), ("newer", 3, last)] {
            let mut revision = 0;
            for _ in 0..writes {
                revision = etcd.put("/key", value).await?;
            }
            ns.put(BACKUP, value, spec(&etcd, &bucket, value)).await?;
            ns.succeeded(BACKUP, value).await?;
            let key = format!("db_v{revision}_{}", time.strftime("%Y-%m-%d-%H:%M:%S"));
            bucket.write(&key, bucket.read(value).await?).await?;
            old.push(key);
        }
        assert!(old[0] > old[1], "{old:?}");

        let mut schedule = json!({
            "metadata": {"finalizers": ["backup-operator-periodic"]},
            "spec": spec(&etcd, &bucket, "db"),
            "status": {"succeeded": true, "etcdVersion": quorate_e2e::ETCD, "etcdRevision": 11, "lastSuccessDate": last},
        });
        schedule["spec"]["backupPolicy"] = json!({"backupIntervalInSecond": 3600, "maxBackups": 1});
        // The old operator ran in this namespace.
        schedule["spec"]["etcdEndpoints"] = json!(["http://db-client:2379"]);
        inherit(ns, BACKUP, "hourly", schedule).await?;
        let status = reports(ns, BACKUP, "hourly", "Inherited", "took the latest backup").await?;
        assert_eq!((&status["nextRun"], &status["lastSuccessDate"]), (&json!(last + HOUR), &json!(last)));
        assert!(ns.get(BACKUP, "hourly").await?["metadata"]["finalizers"].is_null());

        let mut latest = bucket.restore_spec("db", "db");
        latest["latest"] = json!(true);
        for (name, spec, value) in [
            ("latest", latest, "newer"),
            ("exact", bucket.restore_spec(&old[0], "db"), "older"),
            ("named", json!({"etcdCluster": {"name": "db"}, "etcdBackup": {"name": "hourly"}}), "newer"),
        ] {
            etcd.put("/key", "not in a backup").await?;
            ns.put("EtcdRestore", name, spec).await?;
            ns.succeeded("EtcdRestore", name).await?;
            etcd.ready().await?;
            assert_eq!(quorate_e2e::eventually("a read", async || etcd.read("/key").await).await?["/key"], value);
        }

        run_now(ns, "hourly", "now").await?;
        let keys = bucket.keys().await?;
        assert!(old.iter().all(|key| keys.contains(key)), "retention deleted an old object: {keys:?}");
        Ok(())
    });
}

#[test]
fn an_inherited_restore_that_is_created_again_does_not_run() {
    Journey::using(Operator::ALL).run(async |ns| {
        let etcd = crate::adoption::adopted_cluster(ns).await?;
        let bucket = ns.bucket(Store::S3).await?;
        ns.put(BACKUP, "old", spec(&etcd, &bucket, "old")).await?;
        ns.succeeded(BACKUP, "old").await?;
        etcd.put("/key", "not in the backup").await?;

        let restore = bucket.restore_spec("old", "db");
        inherit(ns, "EtcdRestore", "db", json!({"spec": restore, "status": {"succeeded": true}})).await?;
        ns.status("EtcdCluster", "db", "the restore to be recorded", |status| status["appliedRestores"].is_array())
            .await?;
        ns.kubectl(&["delete", "etcdrestore/db"]).await?;
        ns.put("EtcdRestore", "db", restore).await?;
        reports(ns, "EtcdRestore", "db", "AlreadyApplied", "runID").await?;
        assert_eq!(etcd.read("/key").await?["/key"], "not in the backup");
        Ok(())
    });
}
