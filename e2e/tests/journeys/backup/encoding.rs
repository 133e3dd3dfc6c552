//! Compression and encryption, undone with the stock programs alone.

use anyhow::Context;
use jiff::Timestamp;
use quorate_e2e::{AgeKey, Journey, LocalEtcd, Store, stock};
use serde_json::json;

use super::{BACKUP, OPERATORS, fill, reports, run_now, sha256, spec};

#[test]
fn a_cron_schedule_runs_on_request_and_its_objects_open_with_stock_tools() {
    Journey::using(OPERATORS).run(async |ns| {
        let etcd = ns.cluster("db", json!({"size": 1})).await?;
        fill(&etcd).await?;
        let (bucket, key, spare) = (ns.bucket(Store::S3).await?, AgeKey::new().await?, AgeKey::new().await?);
        let mut spec = spec(&etcd, &bucket, "db");
        // Half a year away, whenever this runs.
        let month = (Timestamp::now().to_zoned(jiff::tz::TimeZone::UTC).month() + 5) % 12 + 1;
        spec["backupPolicy"] =
            json!({"schedule": format!("0 12 15 {month} *"), "timeZone": "Asia/Kathmandu", "retention": {"daily": 1}});
        spec["compression"] = json!("zstd");
        spec["encryption"] = json!({"recipients": [spare.public, &key.public[..40]]});
        ns.put(BACKUP, "yearly", spec).await?;
        reports(ns, BACKUP, "yearly", "InvalidSpec", "spec.encryption.recipients[1]").await?;

        let recipients = [spare.public, format!("{}\n", key.public)];
        ns.edit(BACKUP, "yearly", json!({"encryption": {"recipients": recipients}})).await?;
        let first = ns.succeeded(BACKUP, "yearly").await?;
        assert!(first["nextRun"].to_string().contains("-15T06:15:00Z"), "{first:#}");
        assert_eq!(first["lastFailure"]["reason"], "InvalidSpec");
        let table = ns.kubectl(&["get", "etcdbackups"]).await?;
        assert!(["Asia/Kathmandu", "LAST FAILURE", "-15T06:15:00Z"].iter().all(|text| table.contains(text)), "{table}");

        ns.edit(BACKUP, "yearly", json!({"backupPolicy": {"suspend": true}})).await?;
        assert!(reports(ns, BACKUP, "yearly", "Suspended", "suspend").await?["nextRun"].is_null());
        etcd.put("late", "but in time").await?;
        let stored = run_now(ns, "yearly", "1").await?["lastBackup"].take();
        let name = stored["path"].as_str().and_then(|path| path.split_once('/')).context("no path")?.1;
        let keys = bucket.keys().await?;
        // It has not displaced the day's scheduled backup.
        assert!(name.ends_with(".zst.age") && keys.len() == 4 && keys.iter().any(|key| key == name), "{keys:?}");
        let object = bucket.read(name).await?;
        assert!(stored["sha256"] == sha256(&object) && object.len() < 1 << 20, "{stored:#}");

        let folder = tempfile::tempdir()?;
        let [key_file, encrypted, compressed, plain] =
            ["key", "db.zst.age", "db.zst", "db"].map(|name| format!("{}/{name}", folder.path().display()));
        std::fs::write(&key_file, key.private)?;
        std::fs::write(&encrypted, object)?;
        stock("age", &["--decrypt", "--identity", &key_file, "--output", &compressed, &encrypted]).await?;
        stock("zstd", &["--decompress", &compressed]).await?;
        let mut restored = LocalEtcd::start(&LocalEtcd::usual_program()?, Some(plain.as_ref()), &[]).await?;
        assert_eq!(restored.client.get("late", None).await?.kvs()[0].value_str()?, "but in time");
        Ok(())
    });
}
