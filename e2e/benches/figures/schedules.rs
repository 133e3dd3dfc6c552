//! A thousand schedules that are due together, on a real etcd and MinIO.

use std::{collections::HashMap, time::Duration};

use anyhow::{Context, ensure};
use futures::{StreamExt, TryStreamExt, stream};
use quorate_e2e::{Journey, Operator, Store};
use serde_json::json;
use tokio::time::{Instant, sleep};

use crate::{
    cluster::clear,
    cost::restarted,
    process::Process,
    report::{Report, Samples, Target},
};

const SCHEDULES: usize = 1000;
const LONGEST: Duration = Duration::from_mins(5);

pub fn thousand(report: &mut Report) {
    Journey::alone().run(async |ns| {
        let install = ns.operator(Operator::Backup);
        let (etcd, bucket, idle) =
            tokio::try_join!(ns.cluster("db", json!({"size": 1})), ns.bucket(Store::S3), restarted(&install))?;
        let idle = Samples::fixed("Idle", "MiB", idle.peak_mib()?);

        // A new schedule is due at once, so the operator that starts next finds them all due.
        install.scale(0).await?;
        let create = async |number| {
            let mut spec = bucket.backup_spec(&format!("{number}/db"), &[etcd.url()]);
            spec["backupPolicy"] = json!({"backupIntervalInSecond": 3600});
            ns.put_for(&install, &format!("db-{number}"), spec).await
        };
        stream::iter(0..SCHEDULES).map(create).buffer_unordered(8).try_collect::<()>().await?;
        let start = Instant::now();
        let replica = install.scale(1).await?.pop().context("no replica")?;
        let operator = Process::of(&replica.pod)?;
        while replica.count(r#"quorate_backup_attempts_total{result="success"}"#).await? < SCHEDULES as f64 {
            ensure!(start.elapsed() < LONGEST, "some had no backup after {LONGEST:?}");
            sleep(Duration::from_secs(1)).await;
        }
        let (taken, used) = (start.elapsed().as_secs_f64(), operator.cpu_seconds()?);

        let mut found = HashMap::<_, usize>::new();
        for key in bucket.keys().await? {
            let (number, rest) = key.split_once('/').context("a key outside the schedules' paths")?;
            *found.entry((number.parse::<usize>()?, rest.starts_with("db.manifests/"))).or_default() += 1;
        }
        let is_served_once =
            |number: &usize| [false, true].iter().all(|is_manifest| found.get(&(*number, *is_manifest)) == Some(&1));
        let served = (0..SCHEDULES).filter(is_served_once).count();
        let wrong = Samples::fixed("1,000 schedules due: skipped or doubled", "slots", (SCHEDULES - served) as f64);
        report.add(&wrong, &Samples::fixed("Served once", "slots", served as f64), Target::AtMost(0.0));
        report.add(&Samples::fixed("Peak memory meanwhile", "MiB", operator.peak_mib()?), &idle, Target::AtMost(128.0));
        let all = Samples::fixed("Until the last has its backup", "s", taken);
        report.add(&all, &Samples::fixed("The operator's CPU time", "s", used), Target::None);
        ensure!(install.holder().await?.restarts == 0, "the operator restarted");
        clear(ns).await
    });
}
