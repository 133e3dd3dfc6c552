//! Revisions, and backlogs, that do not fit an ordinary response.

use anyhow::{Context, Result, ensure};
use backup_operator::log::End;
use etcd_client::{DeleteOptions, TxnOp};
use futures::TryStreamExt;
use quorate_archive::{Encoding, Keys, Point};
use quorate_e2e::eventually;

use crate::logged::{Logged, on_each_etcd, programs};

/// Logs the deletion of so many keys in one revision, and returns why the log ended, if it did. These tests are heavy,
/// and every etcd splits responses alike, so they take only one.
async fn delete_at_once(keys: usize, length: usize) -> Result<(Logged, Option<End>)> {
    let mut logged = Logged::start(programs()?.last().context("no etcd")?).await?;
    for first in (0..keys).step_by(5000) {
        let put = |number: usize| TxnOp::put(format!("k{number:0length$}"), "", None);
        logged.source.commit((first..first + 5000).map(put).collect()).await?;
    }
    logged.start = logged.source.back_up(&logged.archive, &Encoding::default(), 1).await?;
    // On a busy machine etcd's own deadline ends the call, and the deletion still commits.
    let delete = TxnOp::delete("k", Some(DeleteOptions::new().with_prefix()));
    eventually("the deletion", async || logged.source.commit(vec![delete.clone()]).await).await?;
    let end = logged.catch_up().await?;
    Ok((logged, end))
}

#[tokio::test(flavor = "multi_thread")]
async fn real_etcd_deleting_250_000_short_keys_leaves_no_gap() -> Result<()> {
    let (logged, end) = delete_at_once(250_000, 6).await?;
    ensure!(end.is_none(), "{end:?}");
    let part = logged.archive.resolve(None, Point::Latest).await?.replay.context("nothing to replay")?;
    let last: Vec<_> = logged.archive.changes(&part, part.revision - 1, &Keys::default()).try_collect().await?;
    assert_eq!(last[0].revisions[0].changes.len(), 250_000);
    Ok(())
}

#[tokio::test(flavor = "multi_thread")]
async fn real_etcd_is_not_asked_to_split_a_larger_deletion() -> Result<()> {
    let (_, end) = delete_at_once(105_000, 80).await?;
    ensure!(matches!(&end, Some(End::Broken(cause)) if cause.contains("keys were deleted at once")), "{end:?}");
    Ok(())
}

#[tokio::test(flavor = "multi_thread")]
async fn real_etcd_gives_a_backlog_of_large_values_in_fragments() -> Result<()> {
    on_each_etcd(async |program| {
        let mut logged = Logged::start(program).await?;
        for number in 0..12 {
            logged.source.client.put(format!("large/{number}"), vec![number; 1 << 20], None).await?;
        }
        let end = logged.catch_up().await?;
        ensure!(end.is_none(), "{end:?}");
        let (mut donor, _) = logged.restore(Point::Latest).await?;
        ensure!(donor.client.get("large/11", None).await?.kvs()[0].value() == vec![11; 1 << 20], "another value");
        Ok(())
    })
    .await
}
