//! How far the change log is behind.

use std::{
    collections::BTreeMap,
    sync::{Mutex, PoisonError},
    time::Duration,
};

use anyhow::{Context, Result};
use futures::{StreamExt, TryStreamExt, stream};
use quorate_archive::{Archive, Chain};
use quorate_e2e::{AgeKey, Bucket, Etcd, Journey, Store, condition, durable};
use serde_json::json;
use tokio::time::{Instant, sleep, sleep_until};

use crate::report::{Report, Samples, Target};

const RATE: u32 = 1000;
const SPAN: u32 = 20;

/// A compressed and encrypted log of a new cluster.
async fn start(etcd: &Etcd, bucket: &Bucket, key: &AgeKey) -> Result<(Archive, Chain)> {
    let (ns, mut spec) = (&etcd.namespace, bucket.backup_spec("db", &[etcd.url()]));
    spec["backupPolicy"] = json!({"backupIntervalInSecond": 86_400, "continuous": true});
    (spec["compression"], spec["encryption"]) = (json!("zstd"), json!({"recipients": [key.public]}));
    ns.put("EtcdBackup", "log", spec).await?;
    let status =
        ns.status("EtcdBackup", "log", "a log", |status| condition(status, "Continuous")["status"] == "True").await?;
    let archive = Archive::over(bucket.objects.clone(), "bucket/db")?;
    let chain =
        archive.series(&ns.name, "log").chain(status["continuous"]["chain"]["name"].as_str().context("no chain")?);
    Ok((archive, chain))
}

/// Returns the revision.
async fn put(client: &etcd_client::Client, number: u32) -> Result<i64> {
    let answer = client.kv_client().put(format!("/key/{}", number % 1000), format!("{number:0256}"), None).await?;
    Ok(answer.header().context("no header")?.revision())
}

/// Returns the 99th percentile of the lag, and the rate that the writers reached.
async fn lag_under_load(etcd: &Etcd, chain: &Chain) -> Result<(f64, f64)> {
    let (client, start, unstored) = (etcd.client().await?, Instant::now(), Mutex::new(BTreeMap::new()));
    let unstored = || unstored.lock().unwrap_or_else(PoisonError::into_inner);
    let writes = stream::iter(0..RATE * SPAN).map(Ok).try_for_each_concurrent(128, async |number| {
        sleep_until(start + Duration::from_secs(1) * number / RATE).await;
        let revision = put(&client, number).await?;
        unstored().insert(revision, Instant::now());
        anyhow::Ok(())
    });
    let mut ages = Vec::new();
    let watch = async {
        let mut stored = 0;
        loop {
            stored = chain.end_after(stored).await?.map_or(stored, |end| end.revision);
            unstored().retain(|&revision, _| revision > stored);
            ages.push(unstored().values().min().map_or(0.0, |since| since.elapsed().as_secs_f64()));
            sleep(Duration::from_millis(100)).await;
        }
    };
    tokio::select! {
        done = writes => done?,
        failed = watch => return failed,
    }
    ages.sort_by(f64::total_cmp);
    Ok((ages[ages.len() * 99 / 100], f64::from(RATE * SPAN) / start.elapsed().as_secs_f64()))
}

pub fn lag(report: &mut Report) {
    Journey::alone().run(async |ns| {
        let (etcd, bucket) = tokio::try_join!(ns.cluster("db", durable(3)), ns.bucket(Store::S3))?;
        let (_, chain) = start(&etcd, &bucket, &AgeKey::new().await?).await?;
        let mut lags = Samples::new("Age of the oldest write not yet in the store, 99th percentile", "s");
        let mut rates = Samples::new("Writes reached in that run", "a second");
        for _ in 0..report.repeats {
            let (lag, rate) = lag_under_load(&etcd, &chain).await?;
            lags.add(lag);
            rates.add(rate.round());
        }
        report.add(&lags, &Samples::fixed("A segment's age when it is written", "s", 1.0), Target::AtMost(2.0));
        report.add(&rates, &Samples::fixed("Asked for", "a second", RATE.into()), Target::None);
        Ok(())
    });
}
