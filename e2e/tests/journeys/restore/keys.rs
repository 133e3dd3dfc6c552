//! Restoring some keys, with the plugin.

use anyhow::{Context, Result, ensure};
use etcd_client::{DeleteOptions, GetOptions, Txn, TxnOp, WatchOptions};
use quorate_e2e::{Etcd, Journey, Operator, PATIENCE, eventually, holds};
use serde_json::json;
use tokio::time::timeout;

use super::{RESTORE, page::Page};
use crate::{backup::reports, shell::Shell};

/// Enough that a restore of them takes several seconds.
const MANY: usize = 32_000;
const TRANSACTION: usize = 128;

#[test]
fn one_tenants_keys_are_restored_undone_resumed_and_moved_to_a_new_cluster() {
    Journey::using(Operator::ALL).run(async |ns| {
        let (page, shell) = (Page::open(ns).await?, Shell::new(ns)?);
        let etcd = page.example(1).await?;
        etcd.put("/a/gone", "in the snapshot").await?;
        page.back_up().await?;
        let pods = etcd.incarnations().await?;

        let (good, tenant) = (etcd.put("/a/spoilt", "in the log").await?, etcd.read("/a/").await?);
        shell.says("$Q etcdctl example -- del /a/gone", 0, "1").await?;
        for key in ["/a/spoilt", "/a/new", "/b/other"] {
            etcd.put(key, "later").await?;
        }
        let accident = etcd.read("/").await?;

        let restore = "$Q restore example --decryption-secret backup-key";
        shell.says(&format!("{restore} --to-revision 1 --yes"), 3, "before the first point").await?;
        shell.says(&format!("{restore} --to-revision 99999999 --dry-run"), 3, "after the last point").await?;
        let restore = format!("{restore} --keys '/a/*' --mode Exact --to-revision {good}");
        shell.answer(&restore, "no", 1, "1 key to overwrite").await?;
        eventually("the dry runs to go", async || {
            let left = ns.kubectl(&["get", "etcdrestores", "--output=name"]).await?;
            holds!(left.is_empty(), "there are {left}")
        })
        .await?;
        assert_eq!(etcd.read("/").await?, accident);

        let said = shell.answer(&restore, "example", 0, "1 key deleted").await?;
        assert_eq!(etcd.read("/a/").await?, tenant);
        assert_eq!(etcd.read("/b/").await?["/b/other"], "later");
        let undo = said.lines().map(str::trim).find(|line| line.starts_with("kubectl quorate restore"));
        shell.says(&format!("{} --yes", undo.context("no undo")?), 0, "1 key put back").await?;
        assert_eq!(etcd.read("/").await?, accident);

        killed_halfway_and_run_once(&etcd).await?;
        assert_eq!(etcd.incarnations().await?, pods);

        page.apply("staging").await?;
        let staging = ns.secure_etcd("staging").await?;
        staging.says("Available", "AwaitingRestore", "").await?;
        let first = restore.replace("example", "staging --from hourly --yes");
        shell.says(&first, 0, &format!("serves 2 keys of revision {good}")).await?;
        staging.ready().await?;
        assert_eq!(staging.read("/").await?, tenant);
        Ok(())
    });
}

async fn killed_halfway_and_run_once(etcd: &Etcd) -> Result<()> {
    let (ns, mut client) = (&etcd.namespace, etcd.client().await?);
    let key = |number: usize| format!("/many/{number:05}");
    for first in (0..MANY).step_by(TRANSACTION) {
        let puts: Vec<_> = (first..first + TRANSACTION).map(|number| TxnOp::put(key(number), "old", None)).collect();
        client.txn(Txn::new().and_then(puts)).await?;
    }
    let deleted = client.delete("/many/", Some(DeleteOptions::new().with_prefix())).await?;
    let deleted = deleted.header().context("no header")?.revision();
    let mut watch = client.watch(key(0), Some(WatchOptions::new().with_start_revision(deleted + 1))).await?;
    let spec = json!({
        "etcdCluster": {"name": "example"}, "etcdBackup": {"name": "hourly"}, "decryptionSecret": "backup-key",
        "to": {"revision": deleted - 1}, "keys": {"match": ["/many/*"]},
    });
    ns.put(RESTORE, "many", spec.clone()).await?;
    while timeout(PATIENCE, watch.message()).await??.context("the watch ended")?.events().is_empty() {}
    // The pod's status may not name its container yet.
    eventually("the pod to be killed", async || {
        let pod = ns.pods("etcd.database.coreos.com/donor").await?.pop().context("no pod")?;
        ns.testbed.signal(&pod, "SIGKILL").await
    })
    .await?;
    let count = async || {
        let options = GetOptions::new().with_prefix().with_count_only();
        anyhow::Ok(etcd.client().await?.get("/many/", Some(options)).await?.count() as usize)
    };
    ensure!(count().await? < MANY, "the pod had finished before it was killed");
    etcd.put(&key(MANY - 1), "another client's").await?;

    let status = ns.succeeded(RESTORE, "many").await?;
    let result = &status["keys"]["result"];
    assert_eq!([&result["putBack"]["count"], &result["changedMeanwhile"]["count"]], [MANY - 1, 1], "{result}");
    assert_eq!(count().await?, MANY);
    assert_eq!(etcd.read(&key(MANY - 1)).await?[&key(MANY - 1)], "another client's");

    // As a GitOps tool would after the object was pruned.
    let id = status["id"].as_str().context("no identity")?;
    etcd.until("a record of the restore", |status| status["appliedRestores"].to_string().contains(id)).await?;
    ns.kubectl(&["delete", "etcdrestore/many"]).await?;
    etcd.client().await?.delete(key(0), None).await?;
    ns.put(RESTORE, "many", spec).await?;
    reports(ns, RESTORE, "many", "AlreadyApplied", "runID").await?;
    assert_eq!(count().await?, MANY - 1);
    Ok(())
}
