//! The log keeps up with revisions of any size, and with a source that keeps few.

use std::{collections::BTreeMap, env::temp_dir, fs::File, path::Path, pin::pin, sync::Arc, time::Duration};

use anyhow::{Context, Result, bail, ensure};
use backup_operator::log::{Budget, Progress, Target, follow, keep_merged};
use etcd_client::{Client, DeleteOptions, GetOptions, Txn, TxnOp};
use futures::TryStreamExt;
use jiff::Timestamp;
use object_store::{
    memory::InMemory,
    throttle::{ThrottleConfig, ThrottledStore},
};
use quorate_archive::{Archive, Encoding, Keys, Moment, Replay};
use quorate_e2e::{LocalEtcd, eventually, holds};
use quorate_history::{Change, Snapshot, State};
use tempfile::NamedTempFile;
use tokio::{sync::watch, time::sleep};

use crate::logged::{on_each_etcd, programs, save};

struct Log {
    client: Client,
    store: Arc<ThrottledStore<InMemory>>,
    base: NamedTempFile,
    progress: watch::Sender<Progress>,
}

async fn start(program: &Path) -> Result<LocalEtcd> {
    LocalEtcd::start(program, None, &["--unsafe-no-fsync", "--max-txn-ops=10000"]).await
}

async fn revision(client: &Client) -> Result<i64> {
    Ok(client.kv_client().get("health", None).await?.header().context("no header")?.revision())
}

impl Log {
    async fn of(etcd: &LocalEtcd) -> Result<Self> {
        let (mut client, store) =
            (etcd.client.clone(), ThrottledStore::new(InMemory::new(), ThrottleConfig::default()));
        let (base, start) =
            (save(&mut client).await?, Moment { revision: revision(&client).await?, time: Timestamp::now() });
        Ok(Self { client, store: Arc::new(store), base, progress: watch::Sender::new(Progress::at(start, start.time)) })
    }

    /// Follows on one connection during `work`, and until the store has all of it.
    async fn following(&self, work: impl Future<Output = Result<()>>) -> Result<()> {
        let chain = Archive::over(self.store.clone(), "bucket/db")?.series("ns", "s").chain("c");
        let (encoding, flush_interval) = (Encoding::new(true, &[])?, Duration::from_secs(1));
        let target = Target { chain, encoding, flush_interval, budget: Budget::default() };
        let catch_up = async {
            work.await?;
            let now = revision(&self.client).await?;
            eventually("the log", async || holds!(self.progress.borrow().stored.revision == now, "behind")).await
        };
        tokio::select! {
            done = catch_up => done,
            end = follow(&self.client, &[], &target, &self.progress, |_| {}) => bail!("{end:?}"),
            never = keep_merged(&target, &self.progress) => match never {},
        }
    }

    /// Folds the log into the snapshot, and compares that with etcd. Returns how many pieces it read.
    async fn check(&self) -> Result<usize> {
        let snapshot = Snapshot::open(File::open(self.base.path())?)?;
        let (base, revision) = (snapshot.revision(), revision(&self.client).await?);
        let (mut state, mut pieces) = (State::at(snapshot, base, |_| true, &temp_dir())?, 0);
        let replay =
            Replay { folder: "db.log/ns/s/c".into(), revision, time: None, base_at_least: base, base_at_most: None };
        let mut segments =
            pin!(Archive::over(self.store.clone(), "bucket/db")?.changes(&replay, base, &Keys::default()));
        while let Some(segment) = segments.try_next().await? {
            for revision in &segment.revisions {
                let changes = revision.changes.iter();
                let changes = changes.map(|it| Change { key: &it.key, value: it.value.as_deref(), lease: it.lease });
                state.apply(revision.number, changes)?;
                pieces += usize::from(revision.is_unfinished);
            }
        }
        let mut reader = self.client.kv_client().max_decoding_message_size(usize::MAX);
        let all = reader.get("", Some(GetOptions::new().with_all_keys())).await?;
        let expected: BTreeMap<_, _> = all.kvs().iter().map(|pair| (pair.key(), pair)).collect();
        ensure!((state.revision(), state.keys().len()) == (revision, expected.len()), "other keys");
        for (name, pair) in expected {
            let numbers = state.key(name).map(|key| (key.create_revision, key.mod_revision, key.version));
            ensure!(numbers == Some((pair.create_revision(), pair.mod_revision(), pair.version())), "{numbers:?}");
            ensure!(state.value(name)?.as_deref() == Some(pair.value()), "another value");
        }
        Ok(pieces)
    }
}

/// It is heavy, and every etcd sends such a revision alike, so it takes only one.
#[tokio::test(flavor = "multi_thread")]
async fn real_etcd_deleting_40_mb_of_keys_at_once_leaves_no_gap() -> Result<()> {
    let mut etcd = start(programs()?.last().context("no etcd")?).await?;
    for first in (0..160_000).step_by(4000) {
        let put = |number: usize| TxnOp::put(format!("k{number:0250}"), "", None);
        etcd.client.txn(Txn::new().and_then((first..first + 4000).map(put).collect::<Vec<_>>())).await?;
    }
    let log = Log::of(&etcd).await?;
    // On a busy machine etcd's own deadline ends the call, and the deletion still commits.
    let delete = async || Ok(log.client.kv_client().delete("k0", Some(DeleteOptions::new().with_prefix())).await?);
    eventually("the deletion", delete).await?;
    etcd.client.put("after", "it", None).await?;
    log.following(async { Ok(()) }).await?;
    ensure!(log.check().await? > 16);
    Ok(())
}

#[tokio::test(flavor = "multi_thread")]
async fn real_etcd_gives_a_backlog_that_is_larger_than_the_budget_in_one_response() -> Result<()> {
    on_each_etcd(async |program| {
        let mut etcd = start(program).await?;
        let log = Log::of(&etcd).await?;
        for number in 0..40 {
            etcd.client.put(format!("large/{}", number % 3), vec![number; 1 << 20], None).await?;
        }
        log.following(async { Ok(()) }).await?;
        log.check().await.map(drop)
    })
    .await
}

#[tokio::test(flavor = "multi_thread")]
async fn real_etcd_keeping_100_revisions_is_followed_while_the_store_is_slow() -> Result<()> {
    on_each_etcd(async |program| {
        let mut etcd = start(program).await?;
        let log = Log::of(&etcd).await?;
        let work = async {
            etcd.client.put("first", "", None).await?;
            // The store takes the first write, and then seconds for each.
            eventually("the log", async || holds!(log.progress.borrow().stored.revision == 2, "behind")).await?;
            log.store.config_mut(|config| config.wait_put_per_call = Duration::from_secs(8));
            for number in 0..3000 {
                let put = etcd.client.put(format!("key/{}", number % 50), vec![number as u8; 2000], None).await?;
                let revision = put.header().context("no header")?.revision();
                if revision > 100 && revision % 100 == 0 {
                    etcd.client.compact(revision - 100, None).await?;
                }
                sleep(Duration::from_millis(1)).await;
            }
            log.store.config_mut(|config| config.wait_put_per_call = Duration::ZERO);
            Ok(())
        };
        log.following(work).await?;
        log.check().await.map(drop)
    })
    .await
}
