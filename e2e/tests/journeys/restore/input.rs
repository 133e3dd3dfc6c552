//! What users get wrong, and what coreos/etcd-operator left behind.

use quorate_e2e::{Bucket, Journey, Operator, Store};
use serde_json::json;

use super::{RESTORE, back_up, check_restored, with_volumes};
use crate::backup::{inherit, reports};

#[test]
fn a_wrong_restore_field_is_refused_at_apply() {
    Journey::using([Operator::Restore]).run(async |ns| {
        let good = Bucket::named(ns, Store::Azure, "bucket")?.restore_spec("key", "db");
        for (field, value, named) in [
            ("storageType", json!("ABS"), "storageType"),
            ("backupStorageType", json!("S3"), "needs s3"),
            ("etcdCluster", json!({"name": "../db"}), "etcdCluster.name"),
            ("abs", json!({"path": "https://host/key", "absSecret": "abs"}), "abs.path"),
            ("drill", json!({"schedule": "@daily"}), "exactly one of etcdCluster and drill"),
            ("etcdBackup", json!({"name": "b"}), "exactly one of backupStorageType"),
            ("fromMember", json!("db-1"), "exactly one of backupStorageType"),
            ("to", json!({"revision": 5}), "to needs a schedule"),
            ("to", json!({}), "exactly one of revision and time"),
            ("keys", json!({"match": []}), "keys.match"),
            ("leases", json!("Forget"), "leases"),
            ("donor", json!({"version": "3.5.30"}), "are for a drill"),
            ("donor", json!({"labels": {"etcd_cluster": "db"}}), "reserved"),
            ("donor", json!({"labels": {"etcd.database.coreos.com/voter": "true"}}), "reserved"),
        ] {
            let mut spec = good.clone();
            spec[field] = value;
            let refusal = ns.put(RESTORE, "wrong", spec).await.unwrap_err().to_string();
            assert!(refusal.contains(named), "{refusal}");
        }
        let (cluster, backup) = (json!({"name": "db"}), json!({"name": "b"}));
        for (spec, named) in [
            (json!({"etcdCluster": cluster, "etcdBackup": backup, "latest": true}), "needs backupStorageType"),
            (json!({"etcdCluster": cluster, "etcdBackup": backup, "abs": good["abs"]}), "needs backupStorageType"),
            (json!({"etcdCluster": cluster, "fromMember": "db-1", "decryptionSecret": "key"}), "reads no backup"),
            (json!({"drill": {"schedule": "@daily"}, "fromMember": "db-1"}), "remove to and fromMember"),
        ] {
            let refusal = ns.put(RESTORE, "wrong", spec).await.unwrap_err().to_string();
            assert!(refusal.contains(named), "{refusal}");
        }
        Ok(())
    });
}

#[test]
fn a_bad_source_is_named_leaves_the_cluster_alone_and_heals() {
    Journey::using(Operator::ALL).run(async |ns| {
        let bucket = Bucket::named(ns, Store::S3, &ns.name)?;
        inherit(
            ns,
            RESTORE,
            "db",
            json!({"spec": bucket.restore_spec("$(HOME) $$", "db"), "status": {"succeeded": true}}),
        )
        .await?;
        ns.put(RESTORE, "forgotten", bucket.restore_spec("never", "db")).await?;
        ns.put(RESTORE, "wanted", bucket.restore_spec("$(HOME) $$", "db")).await?;
        let says = async |reason, cause: &str| reports(ns, RESTORE, "wanted", reason, cause).await;
        says("ClusterNotFound", "\"db\"").await?;

        let etcd = ns.cluster("db", with_volumes(1)).await?;
        let (members, writer) = (etcd.members().await?, etcd.writer().await?);
        says("SecretNotFound", "spec.s3.awsSecret").await?;
        ns.secret(&bucket.secret, &[]).await?;
        says("SecretKeyMissing", "\"credentials\"").await?;
        bucket.create_secret().await?;
        says("BucketNotFound", &bucket.name).await?;
        bucket.create().await?;
        says("ObjectNotFound", "$(HOME) $$").await?;

        let data = back_up(&etcd, &bucket, "good").await?;
        let good = bucket.read("good").await?;
        let mut damaged = good.to_vec();
        // Damage to a page that is read first would be named as that, and etcd's layout varies.
        damaged[good.len() - 1] ^= 1;
        bucket.write("$(HOME) $$", damaged).await?;
        assert!(says("ObjectDamaged", "$(HOME) $$").await?["reason"].to_string().contains("checksum"));
        etcd.check(&writer.stop().await?).await?;
        assert_eq!(etcd.members().await?, members);
        etcd.until("the seed to be given up", |status| status["restore"].is_null()).await?;

        etcd.put("/data/later", "not in the backup").await?;
        bucket.write("$(HOME) $$", good).await?;
        check_restored(&etcd, "wanted", &data).await?;
        reports(ns, RESTORE, "forgotten", "Superseded", "\"wanted\"").await?;
        let inherited = ns.get(RESTORE, "db").await?["status"].take();
        assert!(inherited["conditions"][0]["reason"] == "Inherited" && inherited["phase"].is_null(), "{inherited:#}");
        Ok(())
    });
}
