//! One cluster's schedule and drill, and the checks on what they leave in the store.

use std::{
    cell::RefCell,
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet},
    convert::Infallible,
    path::PathBuf,
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use etcd_client::GetOptions;
use futures::{StreamExt, TryStreamExt, stream};
use jiff::{SignedDuration, Timestamp};
use quorate_archive::{Archive, Keys, Manifest, Replay};
use quorate_e2e::{Bucket, Etcd, Link, LocalEtcd, Store, Written, condition, eventually, merged, within};
use serde_json::{Value, json};

use crate::{
    RECOVERY,
    subject::{Kind, Subject},
};

const KIND: &str = "EtcdBackup";
pub const INTERVAL: SignedDuration = SignedDuration::from_secs(30);
const KEY: &str = "db";

pub struct Backups {
    etcd: Etcd,
    bucket: Bucket,
    is_continuous: bool,
    /// Every slot that status has reported as backed up.
    reported: RefCell<BTreeSet<Timestamp>>,
}

pub async fn note_reported_slots(subjects: &[Subject]) -> Infallible {
    loop {
        for Subject { backups, .. } in subjects {
            if let Ok(status) = backups.status().await {
                backups.reported.borrow_mut().extend(time(&status["schedule"]["lastSlot"]));
            }
        }
        tokio::time::sleep(Duration::from_secs(2)).await;
    }
}

fn time(value: &Value) -> Option<Timestamp> {
    value.as_str()?.parse().ok()
}

impl Backups {
    pub async fn start(etcd: &Etcd, kind: Kind, store: &Link) -> Result<Self> {
        let (ns, name) = (&etcd.namespace, &etcd.name);
        let mut bucket = Bucket::named(ns, Store::S3, &format!("{}-{name}", ns.name))?;
        bucket.secret.clone_from(name);
        bucket.create().await?;
        bucket.create_secret().await?;

        let is_continuous = kind == Kind::Durable;
        let policy = json!({"backupIntervalInSecond": INTERVAL.as_secs(), "continuous": is_continuous});
        let ours = json!({"etcdEndpoints": null, "etcdCluster": {"name": name}, "backupPolicy": policy});
        let mut spec = merged(store.to(&bucket).backup_spec(KEY, &[]), ours);
        if kind != Kind::Fleeting {
            spec["compression"] = json!("zstd");
        }
        ns.put(KIND, name, spec).await?;
        ns.succeeded(KIND, name).await?;
        if is_continuous {
            ns.put("EtcdRestore", name, json!({"drill": {"schedule": "* * * * *"}, "etcdBackup": {"name": name}}))
                .await?;
        }
        Ok(Self { etcd: etcd.clone(), bucket, is_continuous, reported: RefCell::default() })
    }

    async fn status(&self) -> Result<Value> {
        Ok(self.etcd.namespace.get(KIND, &self.etcd.name).await?["status"].take())
    }

    pub async fn check_caught_up(&self) -> Result<()> {
        let since = Timestamp::now() - INTERVAL;
        within(RECOVERY, &format!("the backups of {} to catch up", self.etcd.name), async || {
            let status = self.status().await?;
            let follows = !self.is_continuous || condition(&status, "Continuous")["status"] == "True";
            ensure!(time(&status["schedule"]["lastSlot"]) >= Some(since) && follows, "{status:#}");
            Ok(())
        })
        .await
    }

    /// Checks that a drill restores a write made now.
    pub async fn check_drill(&self) -> Result<()> {
        if !self.is_continuous {
            return Ok(());
        }
        let revision = eventually("a write", async || self.etcd.put("/drill", "").await).await?;
        within(RECOVERY, &format!("a drill to reach revision {revision}"), async || {
            let status = self.etcd.namespace.get("EtcdRestore", &self.etcd.name).await?["status"].take();
            ensure!(status["drill"]["lastSuccess"]["revision"].as_i64() >= Some(revision), "{status:#}");
            Ok(())
        })
        .await?;
        self.etcd.namespace.kubectl(&["delete", "etcdrestore", &self.etcd.name]).await.map(drop)
    }

    /// Checks that no slot is missed once the faults have ended.
    pub async fn check_next_slots(&self) -> Result<()> {
        let last = time(&self.status().await?["schedule"]["lastSlot"]).context("no slot was served")?;
        let wanted = [last + INTERVAL, last + INTERVAL * 2];
        eventually(&format!("the slots {wanted:?} of {}", self.etcd.name), async || {
            let status = self.status().await?;
            ensure!(time(&status["schedule"]["lastSlot"]) >= Some(wanted[1]), "{status:#}");
            Ok(())
        })
        .await?;
        self.reported.borrow_mut().extend(wanted);
        Ok(())
    }

    /// Suspends the schedule, and returns a summary.
    pub async fn check_all(&self, written: &Written, had_outage: bool) -> Result<String> {
        let (ns, name) = (&self.etcd.namespace, &self.etcd.name);
        ns.edit(KIND, name, json!({"backupPolicy": {"suspend": true}})).await?;
        ns.status(KIND, name, "no backup to be running", |status| status["attempt"].is_null()).await?;

        let keys = self.bucket.keys().await?;
        let mut manifests = BTreeMap::new();
        for key in keys.iter().filter(|key| key.contains(".manifests/")) {
            let manifest: Manifest = serde_json::from_slice(&self.bucket.read(key).await?)?;
            let slot = manifest.slot.with_context(|| format!("{key} has no slot"))?;
            ensure!(manifests.insert(slot, manifest).is_none(), "the slot {slot} has two manifests");
        }
        let missed = self.check_slots(&manifests)?;
        ensure!(missed > 0 || !had_outage, "the slots of the store's long outage were made up one by one");
        let listed: BTreeSet<_> = manifests.values().map(|manifest| &manifest.object).collect();
        ensure!(listed.len() == manifests.len(), "two slots share an object");
        let unlisted: Vec<_> = keys.iter().filter(|key| !key.contains('/') && !listed.contains(key)).collect();
        ensure!(unlisted.is_empty(), "a slot ran twice, or left something behind: {unlisted:?}");
        let segments = self.check_log(&keys, written).await?;

        let restores = stream::iter(manifests.values()).map(async |manifest| {
            self.check_restores(manifest, written).await.with_context(|| manifest.object.clone())
        });
        restores.buffer_unordered(2).try_collect::<()>().await?;
        Ok(format!("{} backups restored, {missed} slots collapsed, {segments} log segments", manifests.len()))
    }

    /// Returns how many slots were collapsed into a later one.
    fn check_slots(&self, manifests: &BTreeMap<Timestamp, Manifest>) -> Result<i64> {
        for slot in self.reported.borrow().iter() {
            ensure!(manifests.contains_key(slot), "the slot {slot} should have a backup, and has none");
        }
        let mut missed = 0;
        for (earlier, (&slot, manifest)) in manifests.keys().zip(manifests.iter().skip(1)) {
            // A run serves the latest slot that is due. It may then wait for etcd, or be frozen, before it starts.
            let late = manifest.origin.started_at.duration_since(slot);
            ensure!(!late.is_negative() && late < INTERVAL * 3, "the backup for {slot} started after {late:#}");
            // A change log that needs a new base asks for a backup between slots.
            let apart = slot.duration_since(*earlier).as_secs();
            ensure!(self.is_continuous || apart % INTERVAL.as_secs() == 0, "the slot {slot} is not on the schedule");
            missed += (apart - 1) / INTERVAL.as_secs();
        }
        Ok(missed)
    }

    /// Within a chain each segment begins where the one before ends. Returns how many there are.
    async fn check_log(&self, keys: &[String], written: &Written) -> Result<usize> {
        let segments: Vec<_> = keys.iter().filter(|key| key.ends_with(".seg")).collect();
        let mut ranges = Vec::new();
        for key in &segments {
            let object = self.bucket.read(key).await?;
            let header: Value = serde_json::from_slice(object.split(|&byte| byte == b'\n').next().context("empty")?)?;
            let [first, last] = ["first", "last"].map(|end| header[end]["revision"].as_i64().unwrap_or_default());
            let folder = key.rsplit_once('/').context("no folder")?.0.trim_end_matches("/merged");
            ranges.push((folder, first, Reverse(last), key));
        }
        ranges.sort();
        let (mut chains, mut merged_to) = (BTreeMap::new(), 0);
        for (folder, first, Reverse(last), key) in ranges {
            // A merge that was stopped leaves its parts.
            if last > merged_to {
                let (_, end) = chains.entry(folder).or_insert((first - 1, first - 1));
                ensure!(*end + 1 == first, "{key} follows revision {end}");
                (*end, merged_to) = (last, if key.contains("/merged/") { last } else { merged_to });
            }
        }
        // No fault lasts the hour for which etcd keeps its history, so no gap is excused.
        ensure!(chains.len() == usize::from(self.is_continuous), "the log has the chains {chains:?}");
        for (folder, (after, last)) in chains {
            self.check_chain(folder, after, last, written).await?;
        }
        Ok(segments.len())
    }

    /// It has each acknowledged write of its time, at the revision that etcd gave.
    async fn check_chain(&self, folder: &str, after: i64, last: i64, written: &Written) -> Result<()> {
        let replay =
            Replay { folder: folder.to_owned(), revision: last, time: None, base_at_least: after, base_at_most: None };
        let segments: Vec<_> = self.archive(KEY)?.changes(&replay, after, &Keys::default()).try_collect().await?;
        let logged: BTreeMap<_, _> = segments
            .iter()
            .flat_map(|segment| &segment.revisions)
            .map(|revision| (revision.number, revision))
            .collect();
        let (mut checked, all) = (0, written.revisions.len());
        for ((key, value), revision) in written.keys().zip(&written.revisions) {
            let Some(logged) = logged.get(revision) else { continue };
            let changes: Vec<_> =
                logged.changes.iter().map(|change| (&change.key[..], change.value.as_deref())).collect();
            ensure!(changes == [(key.as_bytes(), Some(value.as_bytes()))], "revision {revision} does not put {key}");
            checked += 1;
        }
        // The writer starts before the log, and goes on for a moment longer.
        ensure!(checked * 2 > all, "the log covers {checked} of {all} writes");
        Ok(())
    }

    fn archive(&self, key: &str) -> Result<Archive> {
        Ok(Archive::over(self.bucket.objects.clone(), &format!("{}/{key}", self.bucket.name))?)
    }

    /// Stock `etcdutl` restores it, and it has each write that was acknowledged before its slot, or up to its revision.
    async fn check_restores(&self, manifest: &Manifest, written: &Written) -> Result<()> {
        let file = tempfile::NamedTempFile::new()?;
        let archive = self.archive(&manifest.object)?;
        archive.download(tokio::fs::File::create(file.path()).await?, &Keys::default()).await?;

        let extra =
            std::env::var_os("EXTRA_ETCD").map(|folder| PathBuf::from(folder).join(&manifest.origin.etcd_version));
        let program = extra.map(|folder| folder.join("etcd")).filter(|program| program.exists());
        let program = program.map_or_else(LocalEtcd::usual_program, Ok)?;
        let quick = ["--heartbeat-interval=10", "--election-timeout=50"];
        let mut etcd = LocalEtcd::start(&program, Some(file.path()), &quick).await?;

        let wanted = written.revisions.partition_point(|&revision| revision <= manifest.origin.revision);
        let wanted = wanted.max(written.times.partition_point(|&time| Some(time) < manifest.slot));
        let (end, _) = written.keys().nth(wanted).unwrap_or_else(|| (format!("{}~", written.prefix), String::new()));
        let count = GetOptions::new().with_range(end).with_count_only();
        let found = etcd.client.get(written.prefix.as_str(), Some(count)).await?.count();
        ensure!(usize::try_from(found)? == wanted, "it has {found} of the first {wanted} writes");
        Ok(())
    }
}
