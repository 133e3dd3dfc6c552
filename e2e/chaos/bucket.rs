//! The checks on what a schedule leaves in the store.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use futures::{StreamExt, TryStreamExt, stream};
use jiff::Timestamp;
use quorate_archive::{Archive, Keys, Manifest, Replay, SecretData};
use quorate_e2e::{LocalEtcd, Written, stock};
use rand::seq::IndexedRandom;
use serde_json::{Value, json};

use crate::{
    acknowledged::Acknowledged,
    backups::{Backups, INTERVAL, KEY, KEY_SECRET, KIND},
    clients::Clients,
};

/// How many points of a change log are opened.
const POINTS: usize = 20;

impl Backups {
    /// Suspends the schedule, and returns a summary.
    pub async fn check_all(
        &self,
        acknowledged: &Acknowledged,
        clients: Option<&Clients>,
        had_outage: bool,
    ) -> Result<String> {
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

        let segments = self.check_log(&keys, acknowledged).await?;
        let restores = stream::iter(manifests.values()).map(async |manifest| {
            self.check_restores(manifest, acknowledged).await.with_context(|| manifest.object.clone())
        });
        restores.buffer_unordered(2).try_collect::<()>().await?;

        let history_of = |revision: i64| {
            let covered = self.covered.borrow();
            covered.iter().find(|(_, range)| range.contains(&revision)).map(|(id, _)| (id.clone(), revision))
        };
        let covered: Vec<_> = acknowledged.written.revisions.iter().copied().filter_map(history_of).collect();
        let points: Vec<_> = covered.sample(&mut rand::rng(), POINTS).collect();
        for (history, point) in &points {
            self.check_point(history, *point, acknowledged, clients)
                .await
                .with_context(|| format!("the point {point}"))?;
        }
        Ok(format!(
            "{} backups restored, {missed} slots collapsed, {segments} log segments, {} points equal",
            manifests.len(),
            points.len()
        ))
    }

    /// Returns how many slots were collapsed into a later one.
    fn check_slots(&self, manifests: &BTreeMap<Timestamp, Manifest>) -> Result<i64> {
        for slot in self.reported.borrow().iter() {
            ensure!(manifests.contains_key(slot), "the slot {slot} should have a backup, and has none");
        }
        // An upgrade asks for a backup between slots.
        let (scheduled, mut missed) =
            (|| manifests.iter().filter(|(_, manifest)| self.is_continuous || !manifest.origin.unscheduled), 0);
        for ((earlier, _), (&slot, manifest)) in scheduled().zip(scheduled().skip(1)) {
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
    async fn check_log(&self, keys: &[String], acknowledged: &Acknowledged) -> Result<usize> {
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
        let mut chains = BTreeMap::new();
        for (folder, first, Reverse(last), key) in ranges {
            let (_, end, merged_to) = chains.entry(folder).or_insert((first - 1, first - 1, 0));
            // A merge that was stopped leaves its parts.
            if last > *merged_to {
                ensure!(*end + 1 == first, "{key} follows revision {end}");
                (*end, *merged_to) = (last, if key.contains("/merged/") { last } else { *merged_to });
            }
        }

        // No fault lasts the hour for which etcd keeps its history, so only a restore begins another chain.
        let most = usize::from(self.is_continuous) + acknowledged.undone.len();
        ensure!(chains.len() <= most, "the log has the chains {chains:?}");
        let mut checked = 0;
        for (folder, (after, last, _)) in chains {
            checked += self.check_chain(folder, after, last, &acknowledged.written).await?;
        }
        // The writer starts before the log, and goes on for a moment longer.
        let all = acknowledged.written.revisions.len();
        ensure!(!self.is_continuous || checked * 2 > all, "the log covers {checked} of {all} writes");
        Ok(segments.len())
    }

    /// It has each acknowledged write of its time, at the revision that etcd gave. Returns how many those are.
    async fn check_chain(&self, folder: &str, after: i64, last: i64, written: &Written) -> Result<usize> {
        let replay =
            Replay { folder: folder.to_owned(), revision: last, time: None, base_at_least: after, base_at_most: None };
        let segments: Vec<_> = self.archive(KEY)?.changes(&replay, after, &self.keys()?).try_collect().await?;
        let logged: BTreeMap<_, _> = segments
            .iter()
            .flat_map(|segment| &segment.revisions)
            .map(|revision| (revision.number, revision))
            .collect();
        let mut checked = 0;
        for ((key, value), revision) in written.keys().zip(&written.revisions) {
            let Some(logged) = logged.get(revision) else { continue };
            let changes: Vec<_> =
                logged.changes.iter().map(|change| (&change.key[..], change.value.as_deref())).collect();
            ensure!(changes == [(key.as_bytes(), Some(value.as_bytes()))], "revision {revision} does not put {key}");
            checked += 1;
        }
        Ok(checked)
    }

    fn archive(&self, key: &str) -> Result<Archive> {
        Ok(Archive::over(self.bucket.objects.clone(), &format!("{}/{key}", self.bucket.name))?)
    }

    fn keys(&self) -> Result<Keys> {
        Ok(Keys::read(&SecretData::from([("key.txt".to_owned(), self.private_key.clone().into_bytes())]))?)
    }

    /// It has exactly the writes up to its revision, which include those from before its slot.
    async fn check_restores(&self, manifest: &Manifest, acknowledged: &Acknowledged) -> Result<()> {
        let file = tempfile::NamedTempFile::new()?;
        let archive = self.archive(&manifest.object)?;
        archive.download(tokio::fs::File::create(file.path()).await?, &self.keys()?).await?;
        let etcd = self.open(file.path(), &manifest.origin.etcd_version).await?;
        let (revision, written) = (acknowledged.check(&etcd.client).await?, &acknowledged.written);
        let before_slot = written.revisions[..written.times.partition_point(|&time| Some(time) < manifest.slot)].last();
        let least = before_slot.map_or(0, |last| *last).max(manifest.origin.revision);
        ensure!(revision >= least, "it ends at revision {revision}, before {least}");
        Ok(())
    }

    /// What the plugin downloads for that revision is what every client had been told by then.
    async fn check_point(
        &self,
        history: &str,
        point: i64,
        acknowledged: &Acknowledged,
        clients: Option<&Clients>,
    ) -> Result<()> {
        let (folder, ns) = (tempfile::tempdir()?, &self.etcd.namespace);
        let file = folder.path().join("point.db");
        let (source, revision) = (format!("etcdbackup/{}", self.etcd.name), point.to_string());
        let download = ["--namespace", &ns.name, "archive", "download", &source, &file.to_string_lossy()];
        let options = [
            "--history",
            history,
            "--to-revision",
            &revision,
            "--decryption-secret",
            KEY_SECRET,
            "--accept-older-users",
            "--no-cache",
        ];
        stock(crate::programs()?.join("kubectl-quorate"), &[&download[..], &options].concat()).await?;
        // The newest etcd opens the snapshots of the older ones.
        let etcd = self.open(&file, &self.newest_version).await?;
        let revision = acknowledged.check(&etcd.client).await?;
        ensure!(revision == point, "it is at revision {revision}");
        match clients {
            Some(clients) => clients.check_at(point, etcd.client.clone()).await,
            None => Ok(()),
        }
    }

    /// Stock `etcdutl` restores the snapshot, and stock etcd serves it.
    async fn open(&self, snapshot: &Path, version: &str) -> Result<LocalEtcd> {
        let extra = std::env::var_os("EXTRA_ETCD").map(|folder| PathBuf::from(folder).join(version).join("etcd"));
        let program = extra.filter(|program| program.exists()).map_or_else(LocalEtcd::usual_program, Ok)?;
        let quick = ["--heartbeat-interval=10", "--election-timeout=50"];
        let mut etcd = LocalEtcd::start(&program, Some(snapshot), &quick).await?;
        if let Some(password) = &self.etcd.password {
            etcd.client.update_user(Some((self.etcd.user.clone(), password.clone()))).await?;
        }
        Ok(etcd)
    }
}
