//! Restores that run during a storm, one after the other, each checked against what clients had written.

use anyhow::{Context, Result, ensure};
use etcd_client::{DeleteOptions, Txn, TxnOp};
use quorate_e2e::{condition, holds, merged, within};
use serde_json::{Value, json};

use crate::{
    RECOVERY,
    ledger::say,
    subject::{Kind, Subject},
};

const KIND: &str = "EtcdRestore";
const KEYS: usize = 100;

/// Returns how many there were.
pub async fn keep_restoring(subject: &Subject, goes_on: impl Fn() -> bool) -> Result<usize> {
    let mut count = 0;
    while goes_on() {
        let name = format!("{}-{:08x}", subject.etcd.name, rand::random::<u32>());
        match subject.kind {
            Kind::Durable => some_keys(subject, &name).await,
            Kind::Restored => whole(subject, &name).await,
            Kind::Rotating | Kind::Fleeting => break,
        }
        .with_context(|| format!("the restore {name}"))?;
        say(&format!("{name} is restored"));
        // Each object that stays would take some memory, which could not be told from a leak.
        let delete = ["delete", KIND, &name, "--ignore-not-found", "--wait=false", "--request-timeout=5s"];
        within(RECOVERY, "the EtcdRestore to be deleted", async || subject.etcd.namespace.kubectl(&delete).await)
            .await?;
        count += 1;
    }
    Ok(count)
}

async fn some_keys(subject: &Subject, name: &str) -> Result<()> {
    let (etcd, prefix) = (&subject.etcd, format!("/{name}/"));
    let puts: Vec<_> = (0..KEYS).map(|number| TxnOp::put(format!("{prefix}{number}"), name, None)).collect();
    let revision = within(RECOVERY, "the keys to be written", async || {
        let response = etcd.client().await?.txn(Txn::new().and_then(puts.clone())).await?;
        Ok(response.header().context("no header")?.revision())
    })
    .await?;
    let delete = async || Ok(etcd.client().await?.delete(&*prefix, Some(DeleteOptions::new().with_prefix())).await?);
    within(RECOVERY, "the accident", delete).await?;
    subject.backups.logged_point(&subject.writer).await?;
    run(subject, name, json!({"to": {"revision": revision}, "keys": {"match": [format!("{prefix}*")]}})).await?;
    let found = within(RECOVERY, "a read", async || etcd.read(&prefix).await).await?;
    holds!(found.len() == KEYS && found.values().all(|value| value == name), "it brought back {} keys", found.len())
}

async fn whole(subject: &Subject, name: &str) -> Result<()> {
    let point = subject.backups.logged_point(&subject.writer).await?;
    let status = run(subject, name, json!({"to": {"revision": point}})).await?;
    subject.undone.borrow_mut().push(point + 1..status["snapshot"]["startsAt"].as_i64().context("no first revision")?);
    Ok(())
}

/// No fault may make it fail.
async fn run(subject: &Subject, name: &str, spec: Value) -> Result<Value> {
    let (ns, cluster) = (&subject.etcd.namespace, json!({"name": subject.etcd.name}));
    let spec = merged(
        spec,
        json!({"etcdCluster": cluster, "etcdBackup": cluster, "decryptionSecret": crate::backups::KEY_SECRET}),
    );
    within(RECOVERY, "the EtcdRestore to be applied", async || ns.put(KIND, name, spec.clone()).await).await?;
    let status = within(RECOVERY, "its end", async || {
        let status = ns.get(KIND, name).await?["status"].take();
        ensure!(["Succeeded", "Failed", "Superseded"].iter().any(|end| status["phase"] == *end), "{status:#}");
        Ok(status)
    })
    .await?;
    ensure!(status["succeeded"] == true, "{}", condition(&status, "Ready"));
    Ok(status)
}
