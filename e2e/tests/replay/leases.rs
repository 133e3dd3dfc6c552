//! No key is lost to its lease on the way through the log and a donor.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use backup_operator::log::ttl;
use etcd_client::{Client, LeaseGrantOptions, PutOptions, TxnOp};
use futures::{StreamExt, TryStreamExt, stream};
use jiff::{SignedDuration, Timestamp};
use quorate_archive::{Change, Encoding, Keys, Point, Revision, Segment, UNKNOWN_TTL};
use quorate_core::reason::Reason;
use quorate_e2e::{LocalEtcd, eventually, holds};
use restore_operator::{freeze, leases::keep_alive};

use crate::logged::{Logged, metrics, on_each_etcd, save};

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
    Segment { revisions: vec![Revision { number, seen_at, changes, is_caught_up: false }], ..Segment::default() }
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
        let (mut donor, replayed) = logged.restore(Point::Latest).await?;
        ensure!(donor.client.lease_time_to_live(7, None).await?.ttl() > UNKNOWN_TTL - HOUR, "its life is short");
        assert_eq!(replayed.unknown_ttls, 1);
        Ok(())
    })
    .await
}

/// Two donors wait with nobody renewing their leases. Once a lease expires in the later donor, it is due in the earlier
/// one too.
#[tokio::test(flavor = "multi_thread")]
async fn real_etcd_expires_nothing_once_frozen_and_an_earlier_expiry_is_refused() -> Result<()> {
    on_each_etcd(async |program| {
        let mut frozen = LocalEtcd::start(program, None, &[freeze::ETCD_FLAG]).await?;
        let (page, renewals) = (metrics(&mut frozen.client).await?, keep_alive(frozen.client.clone()));
        let stage = async {
            grant(&frozen.client, 1, 3).await?;
            frozen.client.put("leased", "", Some(PutOptions::new().with_lease(1))).await?;
            anyhow::Ok(freeze::freeze(&mut frozen.client).await?)
        };
        tokio::select! {
            staged = stage => staged?,
            never = renewals => match never {},
        }

        let mut late = LocalEtcd::start(program, None, &[freeze::ETCD_FLAG]).await?;
        grant(&late.client, 1, 4).await?;
        let late_page = metrics(&mut late.client).await?;
        eventually("the expiry to be refused", async || {
            let verdict = freeze::staged_revision(&mut late.client, &late_page).await?;
            holds!(verdict.is_err_and(|finding| finding.reason == Reason::LeasesExpired), "it passes")
        })
        .await?;

        assert_eq!(freeze::staged_revision(&mut frozen.client, &page).await?, Ok(2));
        ensure!(freeze::is_frozen(&mut frozen.client).await? && !freeze::is_frozen(&mut late.client).await?);
        let mut seed = LocalEtcd::start(program, Some(save(&mut frozen.client).await?.path()), &[]).await?;
        let at_staged = etcd_client::GetOptions::new().with_revision(2);
        assert_eq!(seed.client.get("leased", Some(at_staged)).await?.count(), 1);
        assert_eq!(seed.client.member_list().await?.members().len(), 1);
        Ok(())
    })
    .await
}
