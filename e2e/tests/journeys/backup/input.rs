//! What users get wrong, and what coreos/etcd-operator left behind.

use std::time::Duration;

use anyhow::ensure;
use jiff::Timestamp;
use quorate_e2e::{Bucket, Journey, MockS3, Operator, Store, throughout};
use serde_json::json;

use super::{BACKUP, OPERATORS, inherit, reports, spec};

#[test]
fn a_wrong_backup_field_is_refused_at_apply() {
    Journey::using([Operator::Backup]).run(async |ns| {
        let good = spec(&ns.etcd("db"), &Bucket::named(ns, Store::S3, "bucket")?, "key");
        for (field, value, named) in [
            ("storageType", json!("s3"), "storageType"),
            ("storageType", json!("ABS"), "needs abs"),
            ("etcdEndpoints", json!([]), "etcdEndpoints"),
            ("clientTlsSecret", json!("tls"), "clientTlsSecret"),
            ("s3", json!({"path": "bucket", "awsSecret": "aws"}), "s3.path"),
            ("s3", json!({"path": "bucket/key", "awsSecret": "A B"}), "awsSecret"),
            ("backupPolicy", json!({"backupIntervalInSecond": -1}), "backupIntervalInSecond"),
            ("backupPolicy", json!({"maxBackups": -1}), "maxBackups"),
            ("backupPolicy", json!({"schedule": "@daily", "backupIntervalInSecond": 5}), "only one of schedule"),
            ("backupPolicy", json!({"backupIntervalInSecond": 5, "timeZone": "UTC"}), "timeZone needs"),
            ("backupPolicy", json!({"schedule": "@daily", "retention": {"daily": 0}}), "a tier above 0"),
            ("backupPolicy", json!({"schedule": "@daily", "retention": {"daily": 1}, "maxBackups": 1}), "only one"),
            ("backupPolicy", json!({"continuous": true}), "need schedule"),
            ("backupPolicy", json!({"schedule": "@daily", "window": "48h"}), "window needs continuous"),
            ("compression", json!("gzip"), "zstd"),
            ("encryption", json!({"recipients": ["ssh-ed25519 AAAA"]}), "recipients[0]"),
        ] {
            let mut spec = good.clone();
            spec[field] = value;
            let refusal = ns.put(BACKUP, "wrong", spec).await.unwrap_err().to_string();
            assert!(refusal.contains(named), "{refusal}");
        }
        Ok(())
    });
}

#[test]
fn a_schedule_whose_backups_a_restore_would_not_find_is_not_ready() {
    Journey::using(OPERATORS).run(async |ns| {
        let (etcd, bucket, mock) =
            tokio::try_join!(ns.cluster("db", json!({"size": 1})), ns.bucket(Store::S3), MockS3::open(&ns.testbed))?;
        let mut doubled = bucket.clone();
        doubled.endpoint += &format!("/{}", bucket.name);
        mock.contents().lists_nothing = true;
        for (name, bucket) in [("doubled", &doubled), ("unlisted", &mock.in_place_of(&bucket))] {
            let mut spec = spec(&etcd, bucket, "db");
            spec["backupPolicy"] = json!({"backupIntervalInSecond": 3600});
            ns.put(BACKUP, name, spec).await?;
        }
        reports(ns, BACKUP, "doubled", "InvalidSpec", &format!("remove \"/{}\"", bucket.name)).await?;
        reports(ns, BACKUP, "unlisted", "BackupNotListed", "endpoint").await?;
        throughout(Duration::from_secs(6), "the same reason after a check", async || {
            let status = ns.get(BACKUP, "unlisted").await?["status"].take();
            ensure!(quorate_e2e::condition(&status, "Ready")["reason"] == "BackupNotListed", "{status:#}");
            Ok(())
        })
        .await?;
        mock.contents().lists_nothing = false;
        reports(ns, BACKUP, "unlisted", "BackedUp", "").await.map(drop)
    });
}

#[test]
fn each_missing_thing_is_named_and_a_backup_heals_when_it_appears() {
    Journey::using(OPERATORS).run(async |ns| {
        let etcd = ns.cluster("db", json!({"size": 1})).await?;
        let check = async |store, name: &str, key: &str, wrong: &[(&str, &str)]| {
            let bucket = Bucket::named(ns, store, &ns.name)?;
            ns.put(BACKUP, name, spec(&etcd, &bucket, "db")).await?;
            reports(ns, BACKUP, name, "SecretNotFound", &format!("{:?}", bucket.secret)).await?;
            ns.secret(&bucket.secret, &[]).await?;
            reports(ns, BACKUP, name, "SecretKeyMissing", key).await?;
            bucket.create_secret().await?;
            reports(ns, BACKUP, name, "BucketNotFound", &bucket.name).await?;
            ns.secret(&bucket.secret, wrong).await?;
            bucket.create().await?;
            ns.edit(BACKUP, name, json!({"backupPolicy": {"maxBackups": 1}})).await?;
            let status = reports(ns, BACKUP, name, "AccessDenied", "403").await?;
            assert!(!status.to_string().contains("hunter22"), "{status:#}");
            bucket.create_secret().await?;
            assert!(ns.succeeded(BACKUP, name).await?["Reason"].is_null());
            anyhow::Ok(())
        };
        let s3 = [("credentials", "[default]\naws_access_key_id=testbed\naws_secret_access_key=hunter22")];
        let azure = [("storage-account", "devstoreaccount1"), ("storage-key", "hunter22")];
        tokio::try_join!(
            check(Store::S3, "s3", "credentials", &s3),
            check(Store::Azure, "abs", "storage-account", &azure)
        )
        .map(drop)
    });
}

#[test]
fn inherited_backups_settle_and_then_cause_no_writes() {
    Journey::using(OPERATORS).run(async |ns| {
        let etcd = ns.cluster("db", json!({"size": 1})).await?;
        let bucket = ns.bucket(Store::S3).await?;
        let failed = json!({"succeeded": false, "Reason": "the old operator's", "lastSuccessDate": null});
        inherit(ns, BACKUP, "once", json!({"spec": spec(&etcd, &bucket, "once"), "status": failed})).await?;
        let mut periodic = json!({"spec": spec(&etcd, &bucket, "hourly"), "status": failed});
        periodic["spec"]["backupPolicy"] = json!({"backupIntervalInSecond": 3600});
        periodic["metadata"] = json!({"finalizers": ["backup-operator-periodic"]});
        inherit(ns, BACKUP, "hourly", periodic).await?;
        let mut stuck = spec(&etcd, &bucket, "stuck");
        stuck["s3"]["awsSecret"] = json!("absent");
        ns.put(BACKUP, "stuck", stuck).await?;

        ns.succeeded(BACKUP, "hourly").await?;
        reports(ns, BACKUP, "stuck", "SecretNotFound", "absent").await?;
        let inherited = "--for=jsonpath={.status.conditions[0].reason}=Inherited";
        ns.kubectl(&["wait", "etcdbackup/once", inherited, "--timeout=3m"]).await?;
        let since = Timestamp::now();
        // Longer than the operator waits before it looks at a failing backup again.
        throughout(Duration::from_secs(7), "no write to an EtcdBackup", async || {
            let mut writes = ns.writes_since(since).await?;
            writes.retain(|write| write.resource.starts_with("etcdbackups") && write.at > since);
            ensure!(writes.is_empty(), "{writes:?}");
            Ok(())
        })
        .await?;
        assert!(!bucket.keys().await?.iter().any(|key| key.starts_with("once")));
        assert!(ns.get(BACKUP, "hourly").await?["metadata"]["finalizers"].is_null());

        // A mistake in an edit shows now, not in an hour.
        ns.edit(BACKUP, "hourly", json!({"s3": {"awsSecret": "renamed"}})).await?;
        let before = reports(ns, BACKUP, "hourly", "SecretNotFound", "renamed").await?;
        let mut renamed = bucket.clone();
        renamed.secret = "renamed".into();
        renamed.create_secret().await?;
        assert_eq!(reports(ns, BACKUP, "hourly", "BackedUp", "").await?["lastBackup"], before["lastBackup"]);
        Ok(())
    });
}
