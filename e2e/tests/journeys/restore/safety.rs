//! What a restore must not lose or bring back: users, passwords, and the keys of short leases.

use std::time::Duration;

use anyhow::ensure;
use etcd_client::PutOptions;
use quorate_e2e::{Etcd, Journey, Operator, Store, durable, eventually, merged};
use serde_json::json;

use super::{RESTORE, check_restored, page::Page, snapshots::save_by_hand};
use crate::backup::{BACKUP, reports};

mod slow {
    use super::*;

    #[test]
    fn a_deleted_user_comes_back_only_on_request() {
        Journey::using(Operator::ALL).run(async |ns| {
            let page = Page::open(ns).await?;
            ns.secret("root", &[("password", "correct-horse")]).await?;
            let spec = merged(durable(1), json!({"TLS": {"auto": {}}, "auth": {"rootSecret": "root"}}));
            ns.put("EtcdCluster", "example", spec).await?;
            let etcd = Etcd { password: Some("correct-horse".into()), ..ns.auto_tls_etcd("example") };
            etcd.until("authentication", |status| status["authSecret"].is_string()).await?;
            etcd.settled().await?;
            page.back_up().await?;
            let next_snapshot = async |last: &serde_json::Value| {
                ns.status(BACKUP, "hourly", "a snapshot", |status| status["lastBackup"] != last["lastBackup"]).await
            };
            let first = ns.get(BACKUP, "hourly").await?["status"].take();
            etcd.client().await?.user_add("leaver", "password", None).await?;
            let second = next_snapshot(&first).await?;

            // The pause after that snapshot leaves these writes to the log.
            etcd.client().await?.user_delete("leaver").await?;
            let between = etcd.put("/data/between", "").await?;
            etcd.put("/data/next", "").await?;
            let third = next_snapshot(&second).await?;
            ensure!(third["continuous"]["gaps"].is_null(), "{third:#}");
            let (after, data) = (etcd.put("/data/after", "").await?, etcd.read("/data/").await?);

            page.apply_with("before-the-delete", json!({"to": {"revision": between}})).await?;
            reports(ns, RESTORE, "before-the-delete", "UsersChanged", "acceptOlderUsers").await?;
            page.apply_with("before-the-delete", json!({"to": {"revision": after}})).await?;
            check_restored(&etcd, "before-the-delete", &data).await?;
            assert_eq!(etcd.client().await?.user_list().await?.users(), ["root"]);

            let older = json!({"to": {"revision": between}, "acceptOlderUsers": true});
            page.apply_with("before-the-delete", older).await?;
            check_restored(&etcd, "before-the-delete", &[("/data/between".into(), String::new())].into()).await?;
            assert_eq!(etcd.client().await?.user_list().await?.users(), ["leaver", "root"]);
            Ok(())
        });
    }

    #[test]
    fn leases_do_not_run_down_while_a_restore_waits() {
        Journey::using([Operator::Cluster, Operator::Restore]).run(async |ns| {
            let (etcd, bucket) = tokio::try_join!(ns.cluster("db", durable(1)), ns.bucket(Store::S3))?;
            let mut client = etcd.client().await?;
            let lease = client.lease_grant(15, None).await?.id();
            client.put("/data/leased", "", Some(PutOptions::new().with_lease(lease))).await?;
            save_by_hand(&mut client, &bucket, "leased").await?;
            ensure!(etcd.read("/data/").await?.len() == 1, "the lease ended before the snapshot");

            // An old pod that does not go holds the cluster in its switch, with the proven data on a volume.
            let old = format!("pod/{}", etcd.members().await?[0].name);
            let hold = async |finalizers| {
                let patch = json!({"metadata": {"finalizers": finalizers}}).to_string();
                ns.kubectl(&["patch", &old, "--type=merge", "--patch", &patch]).await
            };
            hold(json!(["quorate.test/hold"])).await?;
            ns.put(RESTORE, "db", merged(bucket.restore_spec("leased", "db"), json!({"leases": "Keep"}))).await?;
            etcd.until("the switch", |status| status["restore"]["phase"] == "Switching").await?;
            tokio::time::sleep(Duration::from_secs(20)).await;
            hold(json!(null)).await?;
            let restored = eventually("the restored data", async || {
                let found = etcd.client().await?.get("/data/leased", None).await?;
                ensure!(found.header().is_some_and(|header| header.revision() > 1_000_000), "it has the old data");
                Ok(found.kvs().first().map(|pair| pair.lease()))
            });
            assert_eq!(restored.await?, Some(lease));
            ns.succeeded(RESTORE, "db").await.map(drop)
        });
    }
}
