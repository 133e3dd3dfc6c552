//! One cluster's schedule and drill, as their status shows them.

use std::{
    cell::RefCell,
    collections::{BTreeMap, BTreeSet},
    convert::Infallible,
    ops::RangeInclusive,
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use jiff::{SignedDuration, Timestamp};
use quorate_e2e::{AgeKey, Bucket, Etcd, Link, Store, Writer, condition, eventually, merged, within};
use serde_json::{Value, json};

use crate::RECOVERY;

pub const KIND: &str = "EtcdBackup";
pub const INTERVAL: SignedDuration = SignedDuration::from_secs(30);
pub const KEY: &str = "db";
pub const KEY_SECRET: &str = "backup-key";

/// What the backups of all clusters share.
pub struct Setting<'a> {
    pub store: &'a Link,
    pub key: &'a AgeKey,
    /// Lowest first.
    pub versions: &'a [String],
}

pub struct Backups {
    pub etcd: Etcd,
    pub bucket: Bucket,
    pub is_continuous: bool,
    pub private_key: String,
    pub newest_version: String,
    /// Every slot that status has reported as backed up.
    pub reported: RefCell<BTreeSet<Timestamp>>,
    /// The revisions that status has reported as restorable, by cluster ID.
    pub covered: RefCell<BTreeMap<String, RangeInclusive<i64>>>,
    has_drill: bool,
}

pub async fn note_reported_slots(all: &[&Backups]) -> Infallible {
    loop {
        for backups in all {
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
    /// A continuous schedule is compressed and encrypted too.
    pub async fn start(etcd: &Etcd, setting: &Setting<'_>, is_continuous: bool, has_drill: bool) -> Result<Self> {
        let (ns, name) = (&etcd.namespace, &etcd.name);
        let mut bucket = Bucket::named(ns, Store::S3, &format!("{}-{name}", ns.name))?;
        bucket.secret.clone_from(name);
        bucket.create().await?;
        bucket.create_secret().await?;

        let policy = json!({"backupIntervalInSecond": INTERVAL.as_secs(), "continuous": is_continuous});
        let ours = json!({"etcdEndpoints": null, "etcdCluster": {"name": name}, "backupPolicy": policy});
        let mut spec = merged(setting.store.to(&bucket).backup_spec(KEY, &[]), ours);
        if is_continuous {
            spec = merged(spec, json!({"compression": "zstd", "encryption": {"recipients": [setting.key.public]}}));
        }
        ns.put(KIND, name, spec).await?;
        ns.succeeded(KIND, name).await?;
        if has_drill {
            let drill = json!({"drill": {"schedule": "* * * * *"}, "etcdBackup": {"name": name}, "decryptionSecret": KEY_SECRET});
            ns.put("EtcdRestore", name, drill).await?;
        }
        let (private_key, newest_version) =
            (setting.key.private.clone(), setting.versions.last().context("no version")?.clone());
        let (reported, covered) = Default::default();
        Ok(Self {
            etcd: etcd.clone(),
            bucket,
            is_continuous,
            private_key,
            newest_version,
            reported,
            covered,
            has_drill,
        })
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
        if !self.has_drill {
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

    /// Returns a revision that was acknowledged after this call, once the change log can restore it.
    pub async fn logged_point(&self, writer: &Writer) -> Result<i64> {
        let mut point = None;
        within(RECOVERY, &format!("the log of {} to have a new write", self.etcd.name), async || {
            let (cluster_id, status) = (self.etcd.status().await?["clusterID"].take(), self.status().await?);
            let chain = &status["continuous"]["chain"];
            ensure!(chain["hasBase"] == true && chain["clusterID"] == cluster_id, "{status:#}");
            if point.is_none() {
                writer.progress().await?;
                point = writer.written().revisions.pop();
            }
            let point = point.filter(|point| chain["stored"]["revision"].as_i64() >= Some(*point));
            let point = point.with_context(|| format!("{status:#}"))?;
            let mut covered = self.covered.borrow_mut();
            let cluster_id = cluster_id.as_str().context("no cluster ID")?;
            let first = covered.get(cluster_id).map_or(point, |range| *range.start());
            covered.insert(cluster_id.to_owned(), first..=point);
            Ok(point)
        })
        .await
    }
}
