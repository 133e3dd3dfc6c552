//! A restore must not count as complete if it brings back users that the cluster no longer had at that point.

use anyhow::{Context, Result, ensure};
use backup_operator::log::{Connection, Progress, UsersAt, users};
use etcd_client::Client;
use quorate_archive::{AuthVersion, Encoding, Point};
use quorate_e2e::PATIENCE;
use tokio::{sync::watch, time::timeout};

use crate::logged::{Logged, metrics, on_each_etcd};

async fn log_in(client: &mut Client, user: &str, password: &str) -> Result<()> {
    Ok(client.update_user(Some((user.into(), password.into()))).await?)
}

#[tokio::test(flavor = "multi_thread")]
async fn real_etcd_shows_each_kind_of_change_of_users() -> Result<()> {
    on_each_etcd(async |program| {
        let mut etcd = quorate_e2e::LocalEtcd::start(program, None, &["--bcrypt-cost=4"]).await?;
        let (page, client) = (metrics(&mut etcd.client).await?, &mut etcd.client);
        let mut known = client.auth_version(&page, None).await?;
        assert_eq!(known, AuthVersion::UNTOUCHED);
        // The log reads the metrics only once this has risen.
        let lead = async |client: &Client| client.raft_status().await.map(|raft| raft.committed - raft.revision);
        for step in 0..9 {
            let before = lead(client).await?;
            match step {
                0 => _ = client.user_add("root", "first", None).await?,
                1 => _ = client.role_add("root").await?,
                2 => _ = client.user_grant_role("root", "root").await?,
                3 => _ = client.auth_enable().await?,
                4 => _ = client.user_add("guest", "first", None).await?,
                5 => _ = client.user_change_password("guest", "second").await?,
                6 => _ = client.role_grant_permission("root", etcd_client::Permission::read("key")).await?,
                7 => _ = client.user_delete("guest").await?,
                _ => _ = client.auth_disable().await?,
            }
            if step == 3 {
                log_in(client, "root", "first").await?;
            }
            let version = client.auth_version(&page, Some(known)).await?;
            ensure!(version > known, "step {step} left {version:?}");
            assert_eq!(client.auth_version(&page, None).await?, version);
            ensure!(lead(client).await? > before, "step {step} made a revision, or no raft entry");
            known = version;
        }
        Ok(())
    })
    .await
}

#[tokio::test(flavor = "multi_thread")]
async fn real_etcd_gives_a_point_its_own_users_or_says_that_it_cannot() -> Result<()> {
    on_each_etcd(async |program| {
        let mut logged = Logged::start(program).await?;
        let mut client = logged.source.client.clone();
        client.put("before", "", None).await?;
        let before = logged.source.now().await?;
        client.role_add("newcomer").await?;
        client.put("between", "", None).await?;
        let between = logged.source.now().await?;
        ensure!(logged.catch_up().await?.is_none(), "the log ended");

        let seen = UsersAt { version: AuthVersion::UNTOUCHED, at: before };
        let (progress, mut news) =
            watch::channel(Progress { users: Some(seen), ..Progress::at(between, between.time) });
        let page = metrics(&mut client).await?;
        tokio::select! {
            never = users::watch(&client, &page, &logged.chain, &progress, || {}) => match never {},
            noticed = timeout(PATIENCE, news.changed()) => noticed??,
        }
        let changed_after = async |logged: &Logged, point| {
            anyhow::Ok(logged.archive.resolve(None, point).await?.users_changed_after.map(|last| last.revision))
        };
        assert_eq!(changed_after(&logged, Point::Revision(before.revision)).await?, None);
        assert_eq!(changed_after(&logged, Point::Revision(between.revision)).await?, Some(before.revision));
        assert_eq!(changed_after(&logged, Point::Latest).await?, Some(before.revision));

        logged.source.auth_version = news.borrow().users.context("no version")?.version;
        logged.source.back_up(&logged.archive, &Encoding::default(), 1).await?;
        client.put("after", "", None).await?;
        ensure!(logged.catch_up().await?.is_none(), "the log ended");
        assert_eq!(changed_after(&logged, Point::Latest).await?, None);
        assert_eq!(logged.restore(Point::Latest).await?.0.client.role_list().await?.roles(), ["newcomer"]);
        Ok(())
    })
    .await
}
