//! Drives each real etcd at random while the change log follows it, then restores revisions and compares.
//!
//! Run with `e2e/run conformance`, which sets `ETCD_PROGRAMS`. `REPLAY_SEED` plays other histories.

mod leases;
mod logged;
mod metrics;
mod pace;
mod tokens;
mod users;

use std::{collections::BTreeMap, path::Path, sync::Arc, time::Duration};

use anyhow::{Context, Result, ensure};
use backup_operator::log::{Budget, End, Progress, Target, follow};
use bytes::Bytes;
use etcd_client::{Client, CompactionOptions, DeleteOptions, GetOptions, PutOptions, Txn, TxnOp};
use futures::{future::try_join_all, stream};
use jiff::Timestamp;
use object_store::memory::InMemory;
use quorate_archive::{Archive, AuthVersion, Chain, Encoding, Format, Keys, Moment, Origin, Point};
use quorate_e2e::{AgeKey, LocalEtcd, PATIENCE};
use rand::{RngExt, SeedableRng, rngs::StdRng, seq::IndexedRandom};
use tokio::{sync::watch, task::JoinSet, time::timeout};

const ROUNDS: usize = 4;
const STEPS: usize = 80;
const TTL: i64 = 3000;

/// All that a client can see of the keys.
#[derive(Debug, PartialEq)]
struct State {
    revision: i64,
    /// Each key's value, in brief, with its revisions, version and lease.
    keys: BTreeMap<String, (usize, Option<u8>, [i64; 4])>,
}

impl State {
    async fn of(client: &Client) -> Result<Self> {
        let mut reader = client.kv_client().max_decoding_message_size(usize::MAX);
        let all = reader.get("", Some(GetOptions::new().with_all_keys())).await?;
        let keys = all.kvs().iter().map(|entry| {
            let numbers = [entry.create_revision(), entry.mod_revision(), entry.version(), entry.lease()];
            Ok((entry.key_str()?.to_owned(), (entry.value().len(), entry.value().first().copied(), numbers)))
        });
        let revision = all.header().context("no header")?.revision();
        Ok(Self { revision, keys: keys.collect::<Result<_>>()? })
    }
}

struct Source {
    client: Client,
    random: StdRng,
    leases: Vec<i64>,
    /// What its next snapshot is said to have.
    auth_version: AuthVersion,
}

impl Source {
    fn new(client: &Client, seed: u64) -> Self {
        Self {
            client: client.clone(),
            random: StdRng::seed_from_u64(seed),
            leases: Vec::new(),
            auth_version: AuthVersion::UNTOUCHED,
        }
    }

    fn put(&mut self, key: String) -> TxnOp {
        let lease = self.leases.choose(&mut self.random).copied().filter(|_| self.random.random_bool(0.3));
        let value = vec![self.random.random(); self.random.random_range(0..40)];
        TxnOp::put(key, value, Some(PutOptions::new().with_lease(lease.unwrap_or(0))))
    }

    async fn commit(&mut self, operations: Vec<TxnOp>) -> Result<()> {
        Ok(self.client.txn(Txn::new().and_then(operations)).await.map(drop)?)
    }

    async fn step(&mut self) -> Result<()> {
        let key = format!("{}/{}", self.random.random_range(0..5), self.random.random_range(0..8));
        let operations = match self.random.random_range(0..20) {
            0..9 => vec![self.put(key)],
            9..12 => vec![TxnOp::delete(key, None)],
            12 => vec![TxnOp::delete(&key[..2], Some(DeleteOptions::new().with_prefix()))],
            13..17 => vec![self.put(format!("z{key}")), TxnOp::delete(format!("z{key}x"), None), self.put(key)],
            17 if !self.leases.is_empty() => {
                let lease = self.leases.swap_remove(self.random.random_range(0..self.leases.len()));
                return Ok(self.client.lease_revoke(lease).await.map(drop)?);
            }
            _ => {
                self.leases.push(self.client.lease_grant(TTL, None).await?.id());
                return Ok(());
            }
        };
        self.commit(operations).await
    }

    async fn steps(&mut self, count: usize) -> Result<()> {
        for _ in 0..count {
            self.step().await?;
        }
        Ok(())
    }

    /// Ends with one revision that has more operations than a transaction may, and that a watch gets in fragments.
    async fn bulk(&mut self) -> Result<()> {
        for batch in 0..3 {
            let operations =
                (0..100).map(|number| self.put(format!("bulk/{batch}/{number}{}", "x".repeat(9000)))).collect();
            self.commit(operations).await?;
        }
        self.commit(vec![TxnOp::delete("bulk/", Some(DeleteOptions::new().with_prefix()))]).await
    }

    async fn now(&mut self) -> Result<Moment> {
        let revision = self.client.get("health", None).await?.header().context("no header")?.revision();
        Ok(Moment { revision, time: Timestamp::now() })
    }

    /// With writes between the snapshot and each of its bounds, as on a busy cluster.
    async fn back_up(&mut self, archive: &Archive, encoding: &Encoding, slot: i64) -> Result<Moment> {
        let before = self.now().await?;
        self.steps(5).await?;
        let (mut messages, mut chunks) = (self.client.snapshot().await?, Vec::new());
        while let Some(message) = messages.message().await? {
            chunks.push(anyhow::Ok(Bytes::copy_from_slice(message.blob())));
        }
        self.steps(5).await?;
        let origin = Origin {
            started_at: before.time,
            revision: before.revision,
            etcd_version: String::new(),
            cluster_id: "c".into(),
            member_id: "m".into(),
            at_most: Some(self.now().await?),
            possibly_stale: false,
            unscheduled: false,
            schedule_age: None,
            chain: Some("chain".into()),
            auth_version: Some(self.auth_version),
            recipients: Vec::new(),
            format: Format::default(),
        };
        archive.series("ns", "s").save(Timestamp::from_second(slot)?, origin, encoding, stream::iter(chunks)).await?;
        Ok(before)
    }
}

/// Follows as a new holder of the lease would, which knows only where the chain began.
fn follower(
    tasks: &mut JoinSet<End>,
    client: &Client,
    chain: &Chain,
    encoding: &Encoding,
    start: Moment,
) -> watch::Receiver<Progress> {
    let (progress, seen) = watch::channel(Progress::at(start, start.time));
    let (client, flush_interval) = (client.clone(), Duration::from_secs(1));
    let target = Target { chain: chain.clone(), encoding: encoding.clone(), flush_interval, budget: Budget::default() };
    tasks.spawn(async move {
        loop {
            match follow(&client, &[], &target, &progress, |_| {}).await {
                End::Overtaken => {}
                end => return end,
            }
        }
    });
    seen
}

async fn restore(program: &Path, store: &Arc<InMemory>, keys: &Keys, expected: &State) -> Result<usize> {
    let (mut restored, _) = logged::restore(program, store, keys, Point::Revision(expected.revision)).await?;
    assert_eq!(&State::of(&restored.client).await?, expected, "{}", program.display());
    let mut with_their_ttl = 0;
    for (.., [.., lease]) in expected.keys.values().filter(|(.., [.., lease])| *lease != 0) {
        let lease = restored.client.lease_time_to_live(*lease, None).await?;
        ensure!(lease.ttl() > 0, "a key's lease is gone");
        with_their_ttl += usize::from(lease.granted_ttl() == TTL);
    }
    Ok(with_their_ttl)
}

async fn check(program: &Path, seed: u64, key: &AgeKey) -> Result<()> {
    let etcd = LocalEtcd::start(program, None, &["--unsafe-no-fsync"]).await?;
    let mut source = Source::new(&etcd.client, seed);
    let (store, encoding) = (Arc::new(InMemory::new()), Encoding::new(true, std::slice::from_ref(&key.public))?);
    let archive = Archive::over(store.clone(), "bucket/db")?;
    let (chain, start) = (archive.series("ns", "s").chain("chain"), source.back_up(&archive, &encoding, 0).await?);

    let (mut followers, mut checkpoints) = (JoinSet::new(), Vec::new());
    for round in 0..ROUNDS {
        // In odd rounds the last follower goes on beside the new one, as a deposed holder would.
        if round % 2 == 0 {
            followers.shutdown().await;
        }
        source.steps(STEPS / 4).await?;
        let mut progress = follower(&mut followers, &source.client, &chain, &encoding, start);
        match round {
            1 => source.bulk().await?,
            2 => drop(source.back_up(&archive, &encoding, 1).await?),
            _ => {}
        }
        let before_mark = source.random.random_range(STEPS / 4..STEPS);
        source.steps(before_mark).await?;
        checkpoints.push(State::of(&source.client).await?);
        source.steps(STEPS - before_mark).await?;

        let now = source.now().await?.revision;
        let caught_up = timeout(PATIENCE, progress.wait_for(|progress| progress.stored.revision == now))
            .await
            .map(|waited| waited.is_ok());
        ensure!(caught_up == Ok(true), "the log did not reach {now}: {:?}", followers.try_join_next());
        source
            .client
            .compact(now - source.random.random_range(0..10), Some(CompactionOptions::new().with_physical()))
            .await?;
    }
    let keys = Keys::read(&[("key".to_owned(), key.private.clone().into())].into())?;
    let restores = checkpoints.iter().map(|checkpoint| restore(program, &store, &keys, checkpoint));
    ensure!(try_join_all(restores).await?.iter().sum::<usize>() > 0, "no lease came back with its TTL");

    // Even a compaction at the very next revision may have dropped that revision's deletions.
    followers.shutdown().await;
    source.commit(vec![TxnOp::put("unseen", "", None)]).await?;
    let now = source.now().await?.revision;
    source.client.compact(now, None).await?;
    follower(&mut followers, &source.client, &chain, &encoding, start);
    let end = timeout(PATIENCE, followers.join_next()).await?.context("no follower")??;
    ensure!(matches!(&end, End::Broken(cause) if cause.contains("compacted")), "{end:?}");
    Ok(())
}

#[tokio::test(flavor = "multi_thread")]
async fn a_restored_revision_equals_the_source_on_each_real_etcd() -> Result<()> {
    let programs = logged::programs()?;
    let (first, key) = (std::env::var("REPLAY_SEED").map_or(Ok(1), |seed| seed.parse::<u64>())?, AgeKey::new().await?);
    let checks = programs.iter().zip(first..).map(async |(program, seed)| {
        check(program, seed, &key).await.with_context(|| format!("{}, seed {seed}", program.display()))
    });
    try_join_all(checks).await.map(drop)
}
