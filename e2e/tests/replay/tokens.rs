//! JWT tokens expire, and go stale at each change of a user or role. Neither may end a change log.

use std::{sync::Arc, time::Duration};

use anyhow::{Context, Result};
use etcd_client::{Client, PutOptions};
use futures::TryStreamExt;
use jiff::Timestamp;
use object_store::memory::InMemory;
use quorate_archive::{Archive, Encoding, Keys, Moment, Replay};
use quorate_core::etcd;
use quorate_e2e::{LocalEtcd, PATIENCE, repository};
use tokio::{
    task::JoinSet,
    time::{sleep, timeout},
};

use crate::{follower, logged::on_each_etcd};

const LIFETIME: Duration = Duration::from_secs(3);
const ROUNDS: i64 = 6;

#[tokio::test(flavor = "multi_thread")]
async fn real_etcd_is_followed_through_expired_tokens_and_changes_of_users() -> Result<()> {
    on_each_etcd(async |program| {
        let key = repository().join("crates/archive/src/store/tests/throwaway-rsa.pem");
        let tokens = format!("--auth-token=jwt,priv-key={},sign-method=RS256,ttl={LIFETIME:?}", key.display());
        let mut server = LocalEtcd::start(program, None, &[&tokens, "--bcrypt-cost=4"]).await?;
        let admin = &mut server.client;
        let mut client = etcd::connect(&admin.member_list().await?.members()[0].client_urls()[0], None).await?;
        admin.user_add("root", "secret", None).await?;
        admin.user_grant_role("root", "root").await?;
        admin.auth_enable().await?;
        for each in [&mut client, &mut *admin] {
            each.update_user(Some(("root".into(), "secret".into()))).await?;
        }

        let archive = Archive::over(Arc::new(InMemory::new()), "bucket/db")?;
        let (chain, start) = (archive.series("ns", "s").chain("c"), Moment { revision: 1, time: Timestamp::now() });
        let mut tasks = JoinSet::new();
        let mut progress = follower(&mut tasks, &client, &chain, &Encoding::default(), start);
        for round in 0..ROUNDS {
            if round == ROUNDS - 1 {
                sleep(LIFETIME * 2).await;
            } else {
                etcd::logged_in(admin, PATIENCE, |mut admin| async move { admin.role_add(round.to_string()).await })
                    .await?;
            }
            let grant = |mut admin: Client| async move { admin.lease_grant(600 + round, None).await };
            let lease = etcd::logged_in(admin, PATIENCE, grant).await?.id();
            let put = |mut admin: Client| async move {
                admin.put("key", "", Some(PutOptions::new().with_lease(lease))).await
            };
            etcd::logged_in(admin, PATIENCE, put).await?;
            let stored = timeout(PATIENCE, progress.wait_for(|progress| progress.stored.revision == round + 2)).await?;
            stored.map(drop).with_context(|| format!("the log ended: {:?}", tasks.try_join_next()))?;
        }

        let (folder, revision) = ("db.log/ns/s/c".into(), ROUNDS + 1);
        let replay = Replay { folder, revision, time: None, base_at_least: 1, base_at_most: None };
        let segments: Vec<_> = archive.changes(&replay, 1, &Keys::default()).try_collect().await?;
        let ttls: Vec<_> = segments.iter().flat_map(|segment| segment.leases.values().copied()).collect();
        assert_eq!(ttls, Vec::from_iter(600..600 + ROUNDS));
        Ok(())
    })
    .await
}
