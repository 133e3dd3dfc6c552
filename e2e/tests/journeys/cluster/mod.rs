//! The life cycle of a cluster.

mod accidents;
mod admission;
mod auth;
mod bootstrap;
mod certificates;
mod disruption;
mod input;
mod management;
mod network;
mod replacement;
mod rollout;
mod scaling;
mod settings;
mod space;
mod volumes;

use std::time::Duration;

use anyhow::Result;
use quorate_e2e::{Etcd, Journey, Namespace, Operator, Store};

/// How long to watch for something that must not happen: more than a probe period.
const A_WHILE: Duration = Duration::from_secs(6);
const GATE: &str = "etcd.database.coreos.com/serving";

/// A journey that keeps to its namespace, which has a range of users.
fn journey(test: impl AsyncFnOnce(&Namespace) -> Result<()>) {
    Journey::using([Operator::Cluster]).with_user_range().run(test);
}

/// Backs the cluster up to S3, writes on, and restores. Ends with the standing checks on what was backed up.
pub async fn back_up_and_restore(etcd: &Etcd) -> Result<()> {
    let ns = &etcd.namespace;
    let written = etcd.writer().await?.stop().await?;
    let bucket = ns.bucket(Store::S3).await?;
    let mut backup = bucket.backup_spec("copy", &[etcd.url()]);
    if etcd.tls.is_some() {
        backup["clientTLSSecret"] = format!("{}-client-tls", etcd.name).into();
    }
    ns.put("EtcdBackup", "copy", backup).await?;
    ns.succeeded("EtcdBackup", "copy").await?;
    etcd.put("/later", "").await?;

    ns.put("EtcdRestore", "copy", bucket.restore_spec("copy", &etcd.name)).await?;
    ns.succeeded("EtcdRestore", "copy").await?;
    etcd.settled().await?;
    assert!(etcd.read("/later").await?.is_empty());
    etcd.check(&written).await
}
