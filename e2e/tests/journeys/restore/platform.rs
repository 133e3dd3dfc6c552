//! A restore where a platform has rules of its own, from a snapshot that another tool has stored.

use anyhow::ensure;
use quorate_e2e::{Journey, Operator, Store, durable, merged};
use serde_json::json;

use super::{RESTORE, back_up, check_restored};
use crate::backup::reports;

#[test]
fn a_gzipped_database_is_restored_through_a_proxy_under_a_limit_range_and_a_user_range() {
    Journey::using(Operator::ALL).with_user_range().run(async |ns| {
        let resources = json!({"requests": {"cpu": "30m", "memory": "200Mi"}, "limits": {"memory": "1Gi"}});
        let etcd = ns.cluster("db", merged(durable(1), json!({"pod": {"resources": resources}}))).await?;
        let bucket = ns.bucket(Store::S3).await?;
        let data = back_up(&etcd, &bucket, "nightly").await?;
        etcd.put("/data/later", "not in the backup").await?;
        // Without its checksum, it is what a member keeps in `snap/db`.
        let (snapshot, file) = (bucket.read("nightly").await?, tempfile::NamedTempFile::new()?);
        std::fs::write(&file, &snapshot[..snapshot.len() - 32])?;
        let packed = tokio::process::Command::new("gzip").arg("--stdout").arg(file.path()).output().await?;
        ensure!(packed.status.success(), "gzip failed");
        bucket.write("db.gz", packed.stdout).await?;

        ns.put(RESTORE, "drill", json!({"drill": {"schedule": "@daily"}, "etcdBackup": {"name": "nightly"}})).await?;
        ns.put(RESTORE, "db", bucket.behind_proxy().restore_spec("db.gz", "db")).await?;
        check_restored(&etcd, "db", &data).await?;
        assert_eq!(reports(ns, RESTORE, "drill", "DrillPassed", "keys").await?["phase"], "Succeeded");
        Ok(())
    });
}
