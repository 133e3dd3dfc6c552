//! The state of the API server, the store and etcd.

use std::{
    collections::BTreeMap,
    fmt::Display,
    sync::{Arc, Mutex, MutexGuard},
    time::Duration,
};

use bytes::Bytes;
use futures::{FutureExt, TryStreamExt, channel::mpsc::UnboundedSender};
use jiff::Timestamp;
use kube::ResourceExt;
use object_store::{ObjectStore, ObjectStoreExt, PutMode, PutResult, memory::InMemory, path::Path};
use quorate_archive::{Archive, Keys, Point, decoded};
use quorate_core::{
    api::{EtcdBackup, EtcdBackupStatus, RUN_NOW_ANNOTATION},
    controller::ObjectKey,
};
use rand::{RngExt, SeedableRng, rngs::SmallRng};
use ring::digest::{SHA256, digest};
use serde_json::Value;
use tokio::{sync::Notify, time::Instant};

use super::promises::Promises;
use crate::{clock, testing};

/// What happens to one write.
#[derive(Clone, Copy, Debug)]
pub enum Fault {
    Refused,
    LostReply,
    /// The reply is lost, and the client sends the request again.
    Repeated,
    CrashBefore,
    CrashAfter,
    /// The process freezes for so many seconds with the write on its way, and another takes the lease.
    Late(u64),
}

#[derive(Clone, Copy, Debug)]
pub enum Faults {
    None,
    At(usize, Fault),
    Random,
}

#[derive(Clone)]
pub struct Shared(Arc<Mutex<World>>);

impl Shared {
    pub fn new(world: World) -> Self {
        Self(Arc::new(Mutex::new(world)))
    }

    pub fn lock(&self) -> MutexGuard<'_, World> {
        self.0.lock().unwrap()
    }
}

pub struct World {
    pub rng: SmallRng,
    pub faults: Faults,
    /// How many writes could have had a fault.
    pub writes: usize,
    pub last_thaw: Instant,
    pub trace: Vec<String>,
    pub promises: Promises,

    pub backup: EtcdBackup,
    pub clusters: Vec<Value>,
    pub restores: Vec<Value>,
    /// Reconciles the EtcdBackup in the process that holds the lease.
    pub trigger: Option<UnboundedSender<ObjectKey>>,

    pub bucket: Arc<InMemory>,
    /// By the simulated clock.
    pub modified: BTreeMap<Path, Timestamp>,
    pub store_down_until: Instant,
    pub has_write_only_keys: bool,

    pub etcd: Etcd,
}

/// Revision `n` writes the value `n` to one key, so a restore can be checked by its revision alone.
pub struct Etcd {
    pub cluster_id: u64,
    revision: i64,
    /// It wakes the watches in a fixed order, as a `watch` channel would not.
    pub committed: Arc<Notify>,
    pub compacted: i64,
    pub commits: BTreeMap<i64, Timestamp>,
    pub down_until: Instant,
    /// So many of the next snapshots break off.
    pub broken_snapshots: u32,
    /// How many bytes a watch gets after each value.
    pub padding: usize,
    pub key: &'static str,
    /// A response with this revision is too large to send whole.
    pub needs_fragments: Option<i64>,
    /// Whether each watch asked for fragments, and the bytes that they all have read.
    pub watches: Vec<bool>,
    pub sent: usize,
}

impl Etcd {
    pub fn revision(&self) -> i64 {
        self.revision
    }

    pub fn commit(&mut self) {
        if Instant::now() >= self.down_until {
            self.advance(1);
        }
    }

    pub fn compact(&mut self) {
        self.compacted = self.revision();
    }

    pub fn restore(&mut self) {
        self.cluster_id += 1;
        self.advance(1_000_000_000);
        self.compact();
    }

    fn advance(&mut self, by: i64) {
        self.revision += by;
        self.committed.notify_waiters();
        self.commits.insert(self.revision(), clock::now());
    }

    pub fn snapshot(&self) -> Bytes {
        let mut file = self.revision().to_be_bytes().repeat(64);
        file.extend_from_slice(digest(&SHA256, &file).as_ref());
        file.into()
    }
}

impl World {
    pub fn new(seed: u64, policy: Value, faults: Faults) -> Self {
        let (mut backup, now) = (testing::backup(policy), Instant::now());
        (backup.metadata.namespace, backup.metadata.resource_version) = (Some("ns".into()), Some("1".into()));
        Self {
            rng: SmallRng::seed_from_u64(seed),
            faults,
            writes: 0,
            last_thaw: now,
            trace: Vec::new(),
            promises: Promises::default(),
            backup,
            clusters: Vec::new(),
            restores: Vec::new(),
            trigger: None,
            bucket: Arc::default(),
            modified: BTreeMap::new(),
            store_down_until: now,
            has_write_only_keys: false,
            etcd: Etcd {
                cluster_id: 0xc,
                revision: 1,
                committed: Arc::default(),
                compacted: 0,
                commits: [(1, clock::now())].into(),
                down_until: now,
                broken_snapshots: 0,
                padding: 0,
                key: "key",
                needs_fragments: None,
                watches: Vec::new(),
                sent: 0,
            },
        }
    }

    pub fn note(&mut self, line: impl Display) {
        self.trace.push(format!("{} r{} {line}", clock::now(), self.etcd.revision()));
    }

    pub fn status(&self) -> EtcdBackupStatus {
        self.backup.status.clone().unwrap_or_default()
    }

    pub fn next_fault(&mut self, write: &str, is_deposed: bool) -> Option<Fault> {
        let fault = match self.faults {
            _ if is_deposed => None,
            Faults::None => None,
            Faults::At(index, fault) => {
                self.writes += 1;
                (index == self.writes - 1).then_some(fault)
            }
            Faults::Random => {
                let [short, long] = [10..29, 31..250].map(|seconds| Fault::Late(self.rng.random_range(seconds)));
                let all = [Fault::Refused, Fault::LostReply, Fault::Repeated, Fault::CrashBefore, Fault::CrashAfter];
                all.into_iter().chain([short, long]).nth(self.rng.random_range(0..60))
            }
        };
        if fault.is_some() {
            self.promises.faults.push(clock::now());
        }
        self.note(format_args!("{write}: {fault:?}{}", if is_deposed { ", by a deposed process" } else { "" }));
        fault
    }

    /// Returns when it ends.
    pub fn begin_outage(&mut self, of: &str, seconds: u64) -> Instant {
        let length = Duration::from_secs(seconds);
        self.note(format_args!("{of} is down for {length:?}"));
        self.promises.outages.push((clock::now(), clock::now() + length));
        Instant::now() + length
    }

    pub fn edit(&mut self, change: impl FnOnce(&mut EtcdBackup)) {
        self.note("the EtcdBackup is edited");
        let spec = self.backup.spec.clone();
        change(&mut self.backup);
        if self.backup.spec != spec {
            self.backup.metadata.generation = self.backup.metadata.generation.map(|generation| generation + 1);
        }
        self.raise_resource_version();
        if let Some(trigger) = &self.trigger {
            let _ = trigger.unbounded_send(ObjectKey::of(&self.backup));
        }
    }

    pub fn request(&mut self) {
        self.edit(|backup| drop(backup.annotations_mut().insert(RUN_NOW_ANNOTATION.into(), clock::now().to_string())));
    }

    fn raise_resource_version(&mut self) {
        let version: u64 = self.backup.resource_version().unwrap().parse().unwrap();
        self.backup.metadata.resource_version = Some((version + 1).to_string());
    }

    /// `None` is a conflict.
    pub fn replace_status(&mut self, sent: &EtcdBackup) -> Option<EtcdBackup> {
        if sent.resource_version() != self.backup.resource_version() {
            return None;
        }
        self.backup.status.clone_from(&sent.status);
        self.raise_resource_version();
        self.promises.status_written(sent.status.as_ref()?, &self.etcd.commits);
        Some(self.backup.clone())
    }

    pub fn put(&mut self, key: &Path, content: Bytes, mode: PutMode) -> object_store::Result<PutResult> {
        let result = self.bucket.put_opts(key, content.clone().into(), mode.into()).now_or_never().unwrap()?;
        self.modified.insert(key.clone(), clock::now());
        self.promises.stored(key.as_ref(), &content);
        Ok(result)
    }

    pub fn delete(&mut self, key: &Path) {
        self.bucket.delete(key).now_or_never().unwrap().unwrap();
        self.promises.deleted(key.as_ref(), &self.etcd.commits);
    }

    pub fn read(&self, key: &str) -> Option<Bytes> {
        async { self.bucket.get(&Path::parse(key).ok()?).await.ok()?.bytes().await.ok() }.now_or_never().unwrap()
    }

    pub fn check_settled(&mut self) {
        let status = self.status();
        self.promises.settled(&status, &self.etcd.commits);
    }
}

/// Reads the bucket as a restore does, for the points that the checks took to be restorable.
pub async fn check_restores(world: &Shared) {
    let (bucket, points) = {
        let world = world.lock();
        (world.bucket.clone(), world.promises.sample_points())
    };
    let archive = Archive::over(bucket, "bucket/db").unwrap();
    for point in points {
        match restore(world, &archive, point).await {
            Ok(reached) if reached == point => {}
            other => world.lock().promises.broken.push(format!("log: a restore to revision {point} gave {other:?}")),
        }
    }
}

/// Returns the revision that the restored cluster has.
async fn restore(world: &Shared, archive: &Archive, point: i64) -> Result<i64, Box<dyn std::error::Error>> {
    let (found, keys) = (archive.resolve(None, Point::Revision(point)).await?, Keys::default());
    let object = world.lock().read(found.path.trim_start_matches("bucket/")).ok_or("the snapshot has gone")?;
    let mut head = [0; 8];
    decoded(&found.path, &object[..], &keys)?.read_exact(&mut head)?;
    let mut reached = i64::from_be_bytes(head);
    let Some(replay) = &found.replay else { return Ok(reached) };
    let segments: Vec<_> = archive.changes(replay, reached, &keys).try_collect().await?;
    for change in segments.iter().flat_map(|segment| &segment.revisions).flat_map(|revision| &revision.changes) {
        reached += 1;
        if change.value.as_deref() != Some(&reached.to_be_bytes()) {
            return Err(format!("revision {reached} has another's value").into());
        }
    }
    Ok(reached)
}
