//! A schedule with a million objects under its path, beside one that has few.

use std::time::Duration;

use anyhow::{Context, ensure};
use jiff::{SignedDuration, Timestamp, civil::DateTime, tz::TimeZone};
use quorate_e2e::{Journey, MockS3, Operator, Store, condition, within};
use serde_json::{Value, json};
use tokio::time::Instant;

use crate::{
    cluster::clear,
    process::Process,
    report::{Report, Samples, Target},
};

const BACKUP: &str = "EtcdBackup";
/// Each has a snapshot and a manifest.
const BACKUPS: i64 = 300_000;
const SEGMENTS: i64 = 400_000;
const SLOT: &str = "%Y%m%dT%H%M%SZ";
/// The other schedule's.
const INTERVAL: i64 = 5;
const LONGEST: Duration = Duration::from_mins(10);

fn snapshot(time: Timestamp) -> String {
    format!("db_v1_{}", time.strftime("%Y-%m-%d-%H:%M:%S"))
}

/// One like `real`, for the slot that `key` names.
fn manifest(real: &Value, key: &str) -> Option<String> {
    let slot =
        TimeZone::UTC.to_timestamp(DateTime::strptime(SLOT, key.rsplit('/').next()?.strip_suffix(".json")?).ok()?);
    let (slot, mut made_up) = (slot.ok()?, real.clone());
    let own = json!({
        "object": snapshot(slot), "slot": slot, "startedAt": slot, "revision": 1, "chain": null,
        "atMost": {"revision": 1, "time": slot}, "scheduleAge": slot.as_second(),
    });
    made_up.as_object_mut()?.extend(own.as_object()?.clone());
    Some(made_up.to_string())
}

pub fn million(report: &mut Report) {
    Journey::alone().run(async |ns| {
        let (etcd, bucket, install, mock) = tokio::try_join!(
            ns.cluster("db", json!({"size": 1})),
            ns.bucket(Store::S3),
            ns.own(Operator::Backup, &["--set=resources.limits.memory=128Mi"]),
            MockS3::open(&ns.testbed),
        )?;
        let mut crowded = mock.in_place_of(&bucket).backup_spec("db", &[etcd.url()]);
        crowded["backupPolicy"] = json!({"backupIntervalInSecond": 3600, "continuous": true, "window": "1h"});
        let mut other = bucket.backup_spec("db", &[etcd.url()]);
        other["backupPolicy"] = json!({"backupIntervalInSecond": INTERVAL});
        tokio::try_join!(ns.put_for(&install, "crowded", crowded), ns.put_for(&install, "other", other))?;
        tokio::try_join!(ns.succeeded(BACKUP, "crowded"), ns.succeeded(BACKUP, "other"))?;
        let operator = Process::of(&install.holder().await?.pod)?;
        let before = Samples::fixed("Before they were there", "MiB", operator.peak_mib()?);

        {
            let (mut contents, owner) = (mock.contents(), format!("{}/crowded", ns.name));
            let real = contents.objects.iter().find(|(key, _)| key.ends_with(".json"));
            let real: Value = serde_json::from_slice(real.and_then(|(_, json)| json.as_ref()).context("no manifest")?)?;
            contents.make_up = Some(Box::new(move |key| manifest(&real, key).unwrap_or_default()));
            let now = Timestamp::from_second(Timestamp::now().as_second())?;
            let backups = (10..BACKUPS + 10).map(|minutes| now - SignedDuration::from_mins(minutes));
            let keys =
                backups.flat_map(|at| [snapshot(at), format!("db.manifests/{owner}/{}.json", at.strftime(SLOT))]);
            let log = (1..=SEGMENTS).map(|first| format!("db.log/{owner}/20200101T000000Z-0/{first:020}.seg"));
            contents.objects.extend(keys.chain(log).map(|key| (key, None)));
        }
        let (start, began) = (Instant::now(), Timestamp::now());
        for round in ["1", "2"] {
            let request = format!("etcd.database.coreos.com/run-now={round}");
            ns.kubectl(&["annotate", "--overwrite", BACKUP, "crowded", &request]).await?;
            let status = within(LONGEST, "the backup that was asked for", async || {
                let status = ns.get(BACKUP, "crowded").await?["status"].take();
                ensure!(status["lastRequest"] == round, "{status:#}");
                Ok(status)
            });
            let status = status.await?;
            ensure!(condition(&status, "Degraded")["status"] == "False", "{status:#}");
        }
        let (taken, ended) = (start.elapsed().as_secs_f64() / 2.0, Timestamp::now());
        let peak = Samples::fixed("Peak memory, 1,000,000 objects under a path", "MiB", operator.peak_mib()?);
        report.add(&peak, &before, Target::AtMost(64.0));

        let (mut latest, mut slots) = (0.0_f64, Vec::new());
        for key in bucket.keys().await?.iter().filter(|key| key.ends_with(".json")) {
            let manifest: Value = serde_json::from_slice(&bucket.read(key).await?)?;
            let [slot, fixed] = [&manifest["slot"], &manifest["atMost"]["time"]]
                .map(|time| serde_json::from_value::<Timestamp>(time.clone()));
            let slot = slot?;
            if (began..ended).contains(&slot) {
                latest = latest.max(fixed?.duration_since(slot).as_secs_f64());
                slots.push(slot);
            }
        }
        let due = ended.duration_since(began).as_secs() / INTERVAL;
        // The last slot's backup may still be under way.
        let skipped =
            Samples::fixed("Another schedule's skipped slots", "slots", (due - 1 - slots.len() as i64).max(0) as f64);
        report.add(&skipped, &Samples::fixed("Due", "slots", due as f64), Target::AtMost(0.0));
        let interval = Samples::fixed("Its interval", "s", INTERVAL as f64);
        report.add(&Samples::fixed("Its latest snapshot after a slot", "s", latest), &interval, Target::Ratio(0.5));
        let backup = Samples::fixed("A backup among the million, with retention", "s", taken);
        report.add(
            &backup,
            &Samples::fixed("The operator's CPU time", "s", operator.cpu_seconds()? / 2.0),
            Target::None,
        );
        ensure!(install.holder().await?.restarts == 0, "the operator restarted");
        install.uninstall().await?;
        clear(ns).await
    });
}
