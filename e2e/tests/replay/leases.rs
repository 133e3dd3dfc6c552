//! No key is lost to its lease on the way through the log.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use backup_operator::log::ttl;
use etcd_client::{Client, LeaseGrantOptions, PutOptions, TxnOp};
use futures::{StreamExt, TryStreamExt, stream};
use jiff::{SignedDuration, Timestamp};
use quorate_archive::{Change, Encoding, Keys, Point, Revision, Segment, UNKNOWN_TTL};
use quorate_e2e::{LocalEtcd, eventually, holds};

use crate::logged::{Logged, on_each_etcd};

const HOUR: i64 = 3600;

async fn grant(client: &Client, id: i64, ttl: i64) -> Result<()> {
    Ok(client.lease_client().grant(ttl, Some(LeaseGrantOptions::new().with_id(id))).await.map(drop)?)
}

fn put_on(lease: i64) -> TxnOp {
    TxnOp::put(format!("leased/{lease}"), "", Some(PutOptions::new().with_lease(lease)))
}

fn segment_with(number: i64, leases: &[i64]) -> Segment {
    let change = |&lease: &i64| Change { key: format!("leased/{lease}").into(), value: Some(Vec::new()), lease };
    let (seen_at, changes) = (Timestamp::now().as_millisecond(), leases.iter().map(change).collect());
    Segment { revisions: vec![Revision { number, seen_at, changes, ..Revision::default() }], ..Segment::default() }
}

#[tokio::test(flavor = "multi_thread")]
async fn real_etcd_is_asked_for_the_ttl_of_each_of_many_leases() -> Result<()> {
    on_each_etcd(async |program| {
        let (mut logged, ids) = (Logged::start(program).await?, 1..=6000);
        let client = logged.source.client.clone();
        stream::iter(ids.clone()).map(|id| grant(&client, id, HOUR)).buffer_unordered(64).try_collect::<()>().await?;
        logged.source.commit(ids.clone().map(put_on).collect()).await?;
        ensure!(logged.catch_up().await?.is_none(), "the log ended");

        let part = logged.archive.resolve(None, Point::Latest).await?.replay.unwrap();
        let last: Vec<_> = logged.archive.changes(&part, part.revision - 1, &Keys::default()).try_collect().await?;
        assert_eq!(ids.filter(|id| last[0].leases.get(id) != Some(&HOUR)).count(), 0, "leases without their TTL");
        Ok(())
    })
    .await
}

#[tokio::test(flavor = "multi_thread")]
async fn real_etcd_tells_a_ttl_in_place_of_a_dead_member_and_an_ended_lease_keeps_its_time() -> Result<()> {
    on_each_etcd(async |program| {
        let (live, dead) = (LocalEtcd::start(program, None, &[]).await?, LocalEtcd::start(program, None, &[]).await?);
        let members = [dead.client.clone(), live.client.clone()];
        drop(dead);
        // A killed process may answer for a moment longer.
        eventually("etcd to die", async || holds!(members[0].clone().status().await.is_err(), "it answers")).await?;
        grant(&live.client, 1, HOUR).await?;

        let (earlier, outage) = (BTreeMap::from([(1, 5), (2, 7200)]), Timestamp::now() - SignedDuration::from_mins(10));
        let ttls = ttl::ask(&members, &segment_with(1, &[1, 2, 3]), &earlier, outage).await?;
        assert_eq!((ttls[&1], ttls[&2]), (HOUR, 7200));
        ensure!((660..HOUR).contains(&ttls[&3]), "{ttls:?}");
        Ok(())
    })
    .await
}

#[tokio::test(flavor = "multi_thread")]
async fn real_etcd_keeps_the_keys_of_a_lease_whose_ttl_the_log_lacks() -> Result<()> {
    on_each_etcd(async |program| {
        let mut logged = Logged::start(program).await?;
        ensure!(logged.catch_up().await?.is_none(), "the log ended");
        let next = logged.source.now().await?.revision + 1;
        logged.chain.append(&segment_with(next, &[7]), &Encoding::default()).await?;
        let (mut restored, unknown) = logged.restore(Point::Latest).await?;
        ensure!(restored.client.lease_time_to_live(7, None).await?.ttl() > UNKNOWN_TTL - HOUR, "its life is short");
        assert_eq!(unknown, 1);
        Ok(())
    })
    .await
}
