//! Three hundred change logs that are busy together, on a real etcd and MinIO.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use futures::{StreamExt, TryStreamExt, stream};
use kube::api::ListParams;
use quorate_e2e::{Journey, Operator, Store, condition};
use serde_json::json;
use tokio::time::{Instant, sleep};

use crate::{
    cluster::clear,
    cost::restarted,
    process::Process,
    report::{Report, Samples, Target},
};

const LOGS: usize = 300;
/// Half the limit of the backup operator's chart.
const LIMIT_MIB: f64 = 256.0;
const LONGEST: Duration = Duration::from_mins(5);

async fn until(what: &str, is_done: impl AsyncFn() -> Result<bool>) -> Result<()> {
    let start = Instant::now();
    while !is_done().await? {
        ensure!(start.elapsed() < LONGEST, "{what} took over {LONGEST:?}");
        sleep(Duration::from_secs(2)).await;
    }
    Ok(())
}

pub fn crowd(report: &mut Report) {
    Journey::alone().run(async |ns| {
        let install = ns.operator(Operator::Backup);
        let (etcd, bucket, operator) =
            tokio::try_join!(ns.cluster("db", json!({"size": 1})), ns.bucket(Store::S3), restarted(&install))?;
        let idle = Samples::fixed("Idle", "MiB", operator.peak_mib()?);
        let create = async |number| {
            let mut spec = bucket.backup_spec(&format!("{number}/db"), &[etcd.url()]);
            spec["backupPolicy"] = json!({"backupIntervalInSecond": 86_400, "continuous": true});
            ns.put_for(&install, &format!("db-{number}"), spec).await
        };
        stream::iter(0..LOGS).map(create).buffer_unordered(8).try_collect::<()>().await?;
        let all_follow = async || {
            let backups = ns.objects("EtcdBackup").list(&ListParams::default()).await?;
            let statuses = || backups.iter().map(|backup| &backup.data["status"]);
            ensure!(statuses().all(|status| status["continuous"]["gaps"].is_null()), "a log has a gap");
            Ok(statuses().all(|status| condition(status, "Continuous")["status"] == "True"))
        };
        until("starting the logs", &all_follow).await?;

        let client = etcd.client().await?;
        let write = async |count, size, pause| {
            for number in 0..count {
                client.kv_client().put(format!("/key/{}", number % 10), vec![7; size], None).await?;
                sleep(pause).await;
            }
            anyhow::Ok(())
        };
        let catch_up = async || {
            let last = client.kv_client().put("/last", "", None).await?.header().context("no header")?.revision();
            let have_it = async || {
                let stored = install.holder().await?.count("quorate_backup_log_revision").await?;
                Ok(stored >= (last * LOGS as i64) as f64)
            };
            until("catching up", have_it).await
        };
        // Long enough for each to merge.
        write(200, 2 << 10, Duration::from_millis(150)).await?;
        catch_up().await?;
        let busy = Samples::fixed("Peak memory, 300 logs of 12 KiB a second each", "MiB", operator.peak_mib()?);
        report.add(&busy, &idle, Target::AtMost(LIMIT_MIB));
        ensure!(install.holder().await?.restarts == 0, "the operator restarted");

        install.scale(0).await?;
        write(40, 50 << 10, Duration::ZERO).await?;
        write(1, 1 << 20, Duration::ZERO).await?;
        let operator = Process::of(&install.scale(1).await?.pop().context("no replica")?.pod)?;
        catch_up().await?;
        let behind = Samples::fixed("Peak memory, 300 logs that catch up 3 MiB each", "MiB", operator.peak_mib()?);
        report.add(&behind, &idle, Target::AtMost(LIMIT_MIB));
        until("following again", &all_follow).await?;
        ensure!(install.holder().await?.restarts == 0, "the operator restarted");
        clear(ns).await
    });
}
