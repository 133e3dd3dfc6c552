//! Saves what the release has written, in the layout of `e2e/fixtures/<release>`.

use std::{fs, path::Path};

use anyhow::{Context, Result};
use etcd_client::{DeleteOptions, PutOptions, Txn, TxnOp};
use serde_json::Value;

use super::{Schedule, Workload};

const KINDS: [&str; 9] = [
    "etcdclusters",
    "etcdbackups",
    "etcdrestores",
    "pods",
    "persistentvolumeclaims",
    "services",
    "configmaps",
    "secrets",
    "poddisruptionbudgets",
];

/// Makes one change of each kind, in several segments. `tests/fixtures.rs` expects exactly these.
async fn write_samples(schedule: &Schedule) -> Result<()> {
    let (etcd, mut client) = (&schedule.etcd, schedule.etcd.client().await?);
    schedule.stored(etcd.put("/a", "1").await?).await?;
    let puts = [TxnOp::put("/dir/empty", "", None), TxnOp::put("/dir/bytes", [0, 0xff], None)];
    client.txn(Txn::new().and_then(puts)).await?;
    client.lease_grant(3600, Some(etcd_client::LeaseGrantOptions::new().with_id(7))).await?;
    client.put("/leased", "2", Some(PutOptions::new().with_lease(7))).await?;
    let deleted = client.delete("/dir/", Some(DeleteOptions::new().with_prefix())).await?;
    schedule.stored(deleted.header().context("no header")?.revision()).await
}

fn write(path: &Path, content: impl AsRef<[u8]>) -> Result<()> {
    fs::create_dir_all(path.parent().context("no folder")?)?;
    Ok(fs::write(path, content)?)
}

pub async fn save(workload: &Workload, folder: &Path) -> Result<()> {
    tokio::try_join!(write_samples(&workload.plain), write_samples(&workload.secure))?;
    if folder.exists() {
        fs::remove_dir_all(folder)?;
    }
    for kind in KINDS {
        let list = workload.restored.namespace.kubectl(&["get", kind, "--output=json"]).await?;
        let list: Value = serde_json::from_str(&list)?;
        write(&folder.join(format!("objects/{kind}.json")), format!("{:#}\n", list["items"]))?;
    }
    for key in workload.bucket.keys().await? {
        // Windows cannot check out a file with a colon in its name.
        write(&folder.join("bucket").join(key.replace(':', "%3A")), workload.bucket.read(&key).await?)?;
    }
    Ok(())
}
