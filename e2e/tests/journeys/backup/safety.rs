//! Neither an accident nor a stranger can destroy or take what a backup protects.

use anyhow::{Context, Result, ensure};
use quorate_e2e::{
    AgeKey, Bucket, Etcd, Journey, Namespace, Operator, Store, chosen_etcd, condition, eventually, holds, kubectl,
};
use serde_json::{Value, json};

use super::{BACKUP, OPERATORS, reports, run_now, spec};

/// Starts a continuous schedule that counts only one snapshot.
async fn follow(etcd: &Etcd, bucket: &Bucket) -> Result<Value> {
    let mut spec = spec(etcd, bucket, "db");
    spec["backupPolicy"] = json!({"backupIntervalInSecond": 3600, "maxBackups": 1, "continuous": true});
    etcd.namespace.put(BACKUP, "log", spec).await?;
    following(&etcd.namespace, "the log", |_| true).await
}

async fn following(ns: &Namespace, what: &str, test: impl Fn(&Value) -> bool) -> Result<Value> {
    ns.status(BACKUP, "log", what, |status| condition(status, "Continuous")["status"] == "True" && test(status)).await
}

/// Writes a key, and waits until a segment begins with that write.
async fn logged(etcd: &Etcd, bucket: &Bucket, value: &str) -> Result<i64> {
    let revision = eventually("a write", async || etcd.put("key", value).await).await?;
    let segment = format!("{revision:020}.seg");
    let is_stored = async || holds!(bucket.keys().await?.iter().any(|key| key.ends_with(&segment)), "no {segment}");
    eventually("the write in the store", is_stored).await.map(|()| revision)
}

#[test]
fn a_one_shot_that_is_applied_again_to_a_new_cluster_spares_the_backup() {
    Journey::using(OPERATORS).run(async |ns| {
        let (etcd, emptied) =
            tokio::try_join!(ns.cluster("db", json!({"size": 1})), ns.cluster("new", json!({"size": 1})))?;
        let bucket = ns.bucket(Store::S3).await?;
        ns.put(BACKUP, "first", spec(&etcd, &bucket, "db")).await?;
        ns.succeeded(BACKUP, "first").await?;
        let revision = etcd.put("key", "precious").await?;
        assert_eq!(run_now(ns, "first", "again").await?["etcdRevision"], revision);
        let good = bucket.read("db").await?;

        ns.put(BACKUP, "second", spec(&emptied, &bucket, "db")).await?;
        reports(ns, BACKUP, "second", "PathOccupied", &format!("revision {revision} of cluster")).await?;
        assert!(bucket.read("db").await? == good && bucket.keys().await?.len() == 2);
        Ok(())
    });
}

#[test]
fn another_namespaces_cluster_is_backed_up_only_with_credentials_that_it_checks() {
    Journey::using(OPERATORS).run(async |ns| {
        let other = Namespace { name: format!("{}-other", ns.name), ..ns.clone() };
        kubectl(&["create", "namespace", &other.name]).await?;
        kubectl(&["label", "namespace", &other.name, "quorate.test/journey=true"]).await?;
        for namespace in [ns, &other] {
            namespace.secret("root", &[("password", "a long password")]).await?;
        }
        ns.put("EtcdCluster", "guarded", json!({"size": 1, "version": chosen_etcd(), "auth": {"rootSecret": "root"}}))
            .await?;
        let (open, guarded) = (ns.cluster("open", json!({"size": 1})).await?, ns.etcd("guarded"));
        guarded.until("authentication", |status| status["authSecret"].is_string()).await?;
        let bucket = other.bucket(Store::S3).await?;
        for (name, etcd, has_password) in
            [("bare", &open, false), ("unchecked", &open, true), ("known", &guarded, true)]
        {
            let mut spec = spec(etcd, &bucket, name);
            if has_password {
                spec["authSecret"] = json!("root");
            }
            other.put(BACKUP, name, spec).await?;
        }
        for name in ["bare", "unchecked"] {
            reports(&other, BACKUP, name, "ForeignCluster", "another namespace").await?;
        }
        other.succeeded(BACKUP, "known").await?;
        assert_eq!(bucket.keys().await?, ["known", "known.manifest.json"]);
        kubectl(&["delete", "namespace", &other.name, "--wait=false"]).await.map(drop)
    });
}

#[test]
fn a_base_that_has_gone_is_replaced_and_the_window_starts_anew() {
    Journey::using(OPERATORS).run(async |ns| {
        let (etcd, bucket) = tokio::try_join!(ns.cluster("db", json!({"size": 1})), ns.bucket(Store::S3))?;
        follow(&etcd, &bucket).await?;
        let revision = logged(&etcd, &bucket, "value").await?;
        bucket.empty().await?;
        // An edit makes the operator check the store sooner.
        ns.edit(BACKUP, "log", json!({"backupPolicy": {"window": "48h"}})).await?;
        let status = following(ns, "a new base", |status| status["etcdRevision"] == revision).await?;
        assert_eq!(status["lastFailure"]["reason"], "BackupMissing");
        assert!(status["continuous"]["from"]["revision"] == revision && status["continuous"]["gaps"].is_null());
        Ok(())
    });
}

mod slow {
    use super::*;

    async fn restore(etcd: &Etcd, name: &str, revision: i64) -> Result<String> {
        let spec = json!({
            "etcdCluster": {"name": etcd.name}, "etcdBackup": {"name": "log"}, "to": {"revision": revision},
            "decryptionSecret": "keys",
        });
        etcd.namespace.put("EtcdRestore", name, spec).await?;
        etcd.namespace.succeeded("EtcdRestore", name).await?;
        etcd.ready().await?;
        eventually("a read", async || etcd.read("key").await).await?.remove("key").context("the key is gone")
    }

    #[test]
    fn new_recipients_and_restores_leave_every_point_restorable() {
        Journey::using(Operator::ALL).run(async |ns| {
            let (etcd, bucket) = tokio::try_join!(ns.cluster("db", json!({"size": 1})), ns.bucket(Store::S3))?;
            let key = AgeKey::new().await?;
            ns.secret("keys", &[("key", &key.private)]).await?;
            let first = follow(&etcd, &bucket).await?;
            let plain = logged(&etcd, &bucket, "plain").await?;

            ns.edit(BACKUP, "log", json!({"encryption": {"recipients": [key.public]}})).await?;
            let is_encrypted = |status: &Value| status["lastBackup"]["path"].to_string().contains(".age");
            let log = following(ns, "an encrypted snapshot", is_encrypted).await?["continuous"].take();
            ensure!(log["gaps"].is_null() && log["chain"]["name"] == first["continuous"]["chain"]["name"], "{log:#}");
            let encrypted = logged(&etcd, &bucket, "encrypted").await?;

            for (gap, (name, revision)) in [("plain", plain), ("encrypted", encrypted)].into_iter().enumerate() {
                assert_eq!(restore(&etcd, name, revision).await?, name);
                let is_closed = |status: &Value| status["continuous"]["gaps"][gap]["before"].is_object();
                let log = following(ns, "the log to go on", is_closed).await?["continuous"].take();
                ensure!(log["from"] == first["continuous"]["from"] && log["breaks"]["failures"] == 0, "{log:#}");
                logged(&etcd, &bucket, "later").await?;
            }

            // With no window left, only the restores keep their snapshots.
            let policy = json!({"backupIntervalInSecond": 1, "window": "1s"});
            ns.edit(BACKUP, "log", json!({"backupPolicy": policy})).await?;
            eventually("an event that names what was pruned", async || {
                let notes = ["get", "events", "--field-selector=reason=Pruned", "--output=jsonpath={..message}"];
                let notes = ns.kubectl(&notes).await?;
                holds!(notes.contains("segments of the chain") && notes.contains("/db_v"), "{notes}")
            })
            .await?;
            ns.edit(BACKUP, "log", json!({"backupPolicy": {"backupIntervalInSecond": 3600}})).await?;
            assert_eq!(restore(&etcd, "again", plain).await?, "plain");
            Ok(())
        });
    }
}
