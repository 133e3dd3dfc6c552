//! How long `kubectl quorate recover` takes to bring a cluster back from the bucket alone.

use std::{env, fs, process::Stdio, time::Duration};

use anyhow::{Context, ensure};
use k8s_openapi::api::core::v1::Secret;
use quorate_e2e::{ETCD_OLDER_PATCH, Journey, PATIENCE, Store, durable, merged};
use serde_json::json;
use tokio::{
    process::Command,
    time::{Instant, sleep, timeout},
};

use crate::{
    report::{Report, Samples, Target},
    restore::restore_by_hand,
};

const PACE: Duration = Duration::from_millis(50);
const ATTEMPT: Duration = Duration::from_millis(250);

pub fn large(report: &mut Report) {
    Journey::alone().run(async |ns| {
        // The version of the programs that the baseline runs on the host.
        let etcd = ns.cluster("db", merged(durable(1), json!({"version": ETCD_OLDER_PATCH}))).await?;
        let (bucket, home) = (ns.bucket(Store::S3).await?, tempfile::tempdir()?);
        etcd.grow_to(1_000_000_000).await?;
        let policy = json!({"backupIntervalInSecond": 86_400});
        let store = bucket.backup_spec("db", &[])["s3"].take();
        let spec = json!({"etcdCluster": {"name": "db"}, "storageType": "S3", "s3": store, "backupPolicy": policy});
        ns.put("EtcdBackup", "db", spec).await?;
        let status = ns.status("EtcdBackup", "db", "a kit", |status| status["kit"].is_object()).await?;
        let snapshot =
            status["lastBackup"]["path"].as_str().and_then(|path| path.split_once('/')).context("no path")?.1;
        let keys = ns.api::<Secret>().get(&bucket.secret).await?.data.unwrap_or_default();
        fs::write(home.path().join("credentials"), &keys.get("credentials").context("no keys")?.0)?;
        let plugin = env::current_exe()?.ancestors().nth(2).context("no target folder")?.join("kubectl-quorate");

        let mut ours = Samples::new("`recover` of 1 GB, until one member serves", "s");
        let mut by_hand = Samples::new("By hand", "s");
        for _ in 0..report.repeats {
            ns.kubectl(&["delete", "etcdbackups,etcdrestores,etcdclusters", "--all", "--cascade=foreground"]).await?;
            ns.kubectl(&["delete", "pvc", "--all"]).await?;
            by_hand.add(restore_by_hand(&bucket, snapshot).await?);

            // The schedule starts after what is measured, and would give the next round another snapshot.
            let start = Instant::now();
            let mut recover = Command::new(&plugin)
                .args(["recover", &format!("s3://{}/db", bucket.name), "--endpoint", &bucket.endpoint])
                .args(["--namespace", &ns.name, "--yes", "--no-schedule"])
                .env_clear()
                .env("AWS_SHARED_CREDENTIALS_FILE", home.path().join("credentials"))
                .env("KUBECONFIG", ns.testbed.state.join("kubeconfig"))
                .stdout(Stdio::null())
                .kill_on_drop(true)
                .spawn()?;
            while !matches!(timeout(ATTEMPT, etcd.put("/probe", "")).await, Ok(Ok(_))) {
                ensure!(start.elapsed() < PATIENCE, "the cluster did not serve within {PATIENCE:?}");
                sleep(PACE).await;
            }
            ours.add(start.elapsed().as_secs_f64());
            ensure!(timeout(PATIENCE, recover.wait()).await??.success(), "recover failed");
        }
        report.add(&ours, &by_hand, Target::Ratio(3.5));
        bucket.empty().await
    });
}
