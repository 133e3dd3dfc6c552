//! A cluster's continuous backup, and the checks that it went on through the upgrade.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result, ensure};
use futures::TryStreamExt;
use jiff::{SignedDuration, Timestamp};
use quorate_archive::{Archive, Keys, Point, Replay};
use quorate_e2e::{AgeKey, Bucket, Etcd, Written, condition, eventually, merged};
use serde_json::{Value, json};

use crate::backup::BACKUP;

const INTERVAL: SignedDuration = SignedDuration::from_secs(30);

/// The EtcdBackup and its key in the bucket are named after the cluster.
pub struct Schedule {
    pub etcd: Etcd,
    bucket: Bucket,
    keys: Option<Keys>,
}

impl Schedule {
    /// Returns once the change log follows. With a key, the backups are compressed and encrypted.
    pub async fn start(etcd: Etcd, bucket: &Bucket, key: Option<&AgeKey>) -> Result<Self> {
        let (ns, name) = (&etcd.namespace, &etcd.name);
        let policy = json!({"backupIntervalInSecond": INTERVAL.as_secs(), "continuous": true});
        let source = json!({"etcdEndpoints": null, "etcdCluster": {"name": name}, "backupPolicy": policy});
        let mut spec = merged(bucket.backup_spec(name, &[]), source);
        let mut keys = None;
        if let Some(key) = key {
            spec = merged(spec, json!({"compression": "zstd", "encryption": {"recipients": [key.public]}}));
            keys = Some(Keys::read(&[("key.txt".to_owned(), key.private.clone().into_bytes())].into())?);
        }
        ns.put(BACKUP, name, spec).await?;
        ns.status(BACKUP, name, "the log", |status| condition(status, "Continuous")["status"] == "True").await?;
        Ok(Self { etcd, bucket: bucket.clone(), keys })
    }

    pub fn is_encrypted(&self) -> bool {
        self.keys.is_some()
    }

    fn archive(&self) -> Result<Archive> {
        Ok(Archive::over(self.bucket.objects.clone(), &format!("{}/{}", self.bucket.name, self.etcd.name))?)
    }

    /// Waits until the bucket can restore this revision.
    pub async fn stored(&self, revision: i64) -> Result<()> {
        let archive = self.archive()?;
        let resolve = async || Ok(archive.resolve(None, Point::Revision(revision)).await?);
        eventually(&format!("revision {revision} of {} in the bucket", self.etcd.name), resolve).await.map(drop)
    }

    /// Writes `/point` twice, and returns the revision of the first write once the bucket has both.
    pub async fn mark_point(&self) -> Result<i64> {
        let revision = self.etcd.put("/point", "wanted").await?;
        self.stored(self.etcd.put("/point", "too late").await?).await?;
        Ok(revision)
    }

    /// Each slot from the last before the upgrade to the second after it has a backup.
    pub async fn check_no_slot_is_missed(&self, began: Timestamp, ended: Timestamp) -> Result<()> {
        let (ns, name) = (&self.etcd.namespace, &self.etcd.name);
        let time = |value: &Value| value.as_str()?.parse::<Timestamp>().ok();
        let served = |status: &Value| time(&status["schedule"]["lastSlot"]) > Some(ended + INTERVAL);
        ns.status(BACKUP, name, "two more slots", served).await?;

        let (folder, mut slots) = (format!("{name}.manifests/"), BTreeSet::new());
        for key in self.bucket.keys().await?.iter().filter(|key| key.starts_with(&folder)) {
            let manifest: Value = serde_json::from_slice(&self.bucket.read(key).await?)?;
            slots.extend(time(&manifest["slot"]));
        }
        let mut slot = *slots.range(..began).next_back().context("no backup from before the upgrade is left")?;
        while slot <= ended + INTERVAL {
            slot += INTERVAL;
            ensure!(slots.contains(&slot), "{name} has no backup for {slot}, only for {slots:?}");
        }
        Ok(())
    }

    /// The log that the release began goes on unbroken, and has each acknowledged write at its revision.
    pub async fn check_log_has(&self, written: &Written) -> Result<()> {
        let (ns, name) = (&self.etcd.namespace, &self.etcd.name);
        let (&first, &last) = written.revisions.first().zip(written.revisions.last()).context("no write")?;
        self.stored(last).await?;
        let status = ns.get(BACKUP, name).await?["status"].take();
        let is_whole = condition(&status, "Continuous")["status"] == "True" && status["continuous"]["gaps"].is_null();
        ensure!(is_whole, "{status:#}");

        let (archive, keys) = (self.archive()?, self.keys.clone().unwrap_or_default());
        let chain = archive.resolve(None, Point::Revision(first)).await?.replay;
        // The first write needs no replay if a snapshot was taken just then.
        let chain = chain.or(archive.resolve(None, Point::Revision(first + 1)).await?.replay).context("no log")?;
        let replay = Replay { revision: last, ..chain };
        let segments: Vec<_> = archive.changes(&replay, first - 1, &keys).try_collect().await?;
        let revisions = segments.iter().flat_map(|segment| &segment.revisions);
        let logged: BTreeMap<_, _> = revisions.map(|revision| (revision.number, &revision.changes)).collect();
        for ((key, value), revision) in written.keys().zip(&written.revisions) {
            let changes = logged.get(revision).with_context(|| format!("the log of {name} lacks {revision}"))?;
            let changes: Vec<_> = changes.iter().map(|change| (&change.key[..], change.value.as_deref())).collect();
            ensure!(changes == [(key.as_bytes(), Some(value.as_bytes()))], "revision {revision} does not put {key}");
        }
        Ok(())
    }
}
