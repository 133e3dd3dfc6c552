//! A real etcd with a first snapshot in a store, and a chain that may follow it.

use std::{
    path::{Path, PathBuf},
    sync::Arc,
};

use anyhow::{Context, Result};
use backup_operator::log::End;
use etcd_client::Client;
use futures::{TryStreamExt, future::try_join_all};
use object_store::memory::InMemory;
use quorate_archive::{Archive, Chain, Encoding, Keys, Moment, Point, UNKNOWN_TTL};
use quorate_core::etcd::Metrics;
use quorate_e2e::{LocalEtcd, PATIENCE};
use quorate_history::{Change, Snapshot, State};
use tempfile::NamedTempFile;
use tokio::{task::JoinSet, time::timeout};

use crate::{Source, follower};

pub fn programs() -> Result<Vec<PathBuf>> {
    let list = std::env::var_os("ETCD_PROGRAMS").context("ETCD_PROGRAMS is not set: run `e2e/run conformance`")?;
    Ok(std::env::split_paths(&list).collect())
}

pub async fn on_each_etcd(check: impl AsyncFn(&Path) -> Result<()>) -> Result<()> {
    let (programs, check) = (programs()?, &check);
    let checks = programs.iter().map(async |program| check(program).await.context(program.display().to_string()));
    try_join_all(checks).await.map(drop)
}

pub async fn metrics(client: &mut Client) -> Result<Metrics> {
    let members = client.member_list().await?;
    let url = members.members().iter().find_map(|member| member.client_urls().first()).context("no client URL")?;
    Ok(Metrics::of(url, None, None)?)
}

pub async fn save(client: &mut Client) -> Result<NamedTempFile> {
    let (mut messages, mut file) = (client.snapshot().await?, NamedTempFile::new()?);
    while let Some(message) = messages.message().await? {
        std::io::Write::write_all(&mut file, message.blob())?;
    }
    Ok(file)
}

pub struct Logged {
    pub source: Source,
    pub archive: Archive,
    pub chain: Chain,
    pub start: Moment,
    program: PathBuf,
    store: Arc<InMemory>,
    _etcd: LocalEtcd,
}

impl Logged {
    pub async fn start(program: &Path) -> Result<Self> {
        let etcd = LocalEtcd::start(program, None, &["--unsafe-no-fsync", "--max-txn-ops=10000"]).await?;
        let (mut source, store) = (Source::new(&etcd.client, 1), Arc::new(InMemory::new()));
        let archive = Archive::over(store.clone(), "bucket/db")?;
        let (chain, start) =
            (archive.series("ns", "s").chain("chain"), source.back_up(&archive, &Encoding::default(), 0).await?);
        Ok(Self { source, archive, chain, start, program: program.to_owned(), store, _etcd: etcd })
    }

    /// Follows until the store has all that etcd has now, or else returns why the log ended.
    pub async fn catch_up(&mut self) -> Result<Option<End>> {
        let (mut tasks, now) = (JoinSet::new(), self.source.now().await?.revision);
        let mut progress = follower(&mut tasks, &self.source.client, &self.chain, &Encoding::default(), self.start);
        if timeout(PATIENCE, progress.wait_for(|progress| progress.stored.revision >= now)).await?.is_ok() {
            return Ok(None);
        }
        Ok(tasks.join_next().await.transpose()?)
    }

    /// Also returns how many leases have no known TTL.
    pub async fn restore(&self, point: Point) -> Result<(LocalEtcd, usize)> {
        restore(&self.program, &self.store, &Keys::default(), point).await
    }
}

/// An etcd on the point, folded from the snapshot and the log in the store.
pub async fn restore(program: &Path, store: &Arc<InMemory>, keys: &Keys, point: Point) -> Result<(LocalEtcd, usize)> {
    let archive = Archive::over(store.clone(), "bucket/db")?;
    let (found, stored, folded) = (archive.resolve(None, point).await?, NamedTempFile::new()?, NamedTempFile::new()?);
    let sink = tokio::fs::File::create(stored.path()).await?;
    Archive::over(store.clone(), &found.path)?.download(sink, keys).await?;
    let snapshot = Snapshot::open(stored.reopen()?)?;
    let start = snapshot.revision();
    let mut state = State::at(snapshot, start, |_| true, &std::env::temp_dir())?;
    let part = found.replay.context("nothing to replay")?;
    for segment in archive.changes(&part, start, keys).try_collect::<Vec<_>>().await? {
        segment.leases.iter().for_each(|(&id, &ttl)| state.note_lease(id, ttl));
        for revision in &segment.revisions {
            let changes = revision.changes.iter();
            let changes = changes.map(|own| Change { key: &own.key, value: own.value.as_deref(), lease: own.lease });
            state.apply(revision.number, changes)?;
        }
    }
    let unknown = state.unknown_leases()?.len();
    state.write(folded.as_file(), UNKNOWN_TTL)?;
    Ok((LocalEtcd::start(program, Some(folded.path()), &[]).await?, unknown))
}
