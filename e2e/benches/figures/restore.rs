//! How long a restore keeps clients waiting, and how long all of it takes.

use std::{net::TcpListener, process::Stdio, time::Duration};

use anyhow::{Context, Result, ensure};
use quorate_e2e::{Bucket, ETCD_OLDER_PATCH, Etcd, Journey, PATIENCE, Store, durable, merged};
use serde_json::json;
use tokio::{
    process::Command,
    time::{Instant, sleep, timeout},
};

use crate::{
    cluster::stateful_sets,
    report::{Report, Samples, Target},
};

const PACE: Duration = Duration::from_millis(50);
const ATTEMPT: Duration = Duration::from_millis(250);
const KEY: &str = "snapshot";

pub fn small(report: &mut Report) {
    measure(report, 10_000_000, "Pause in a restore of 10 MB", None);
}

pub fn large(report: &mut Report) {
    measure(report, 1_000_000_000, "Pause in a restore of 1 GB", Some("Request until serving, 1 GB"));
}

fn measure(report: &mut Report, bytes: u64, pause: &'static str, whole: Option<&'static str>) {
    Journey::alone().run(async |ns| {
        let stateful_set = stateful_sets(ns, report.repeats).await?;
        // The version of the programs that the baseline runs on the host.
        let etcd = ns.cluster("db", merged(durable(3), json!({"version": ETCD_OLDER_PATCH}))).await?;
        let bucket = ns.bucket(Store::S3).await?;
        etcd.grow_to(bytes).await?;
        ns.put("EtcdBackup", KEY, bucket.backup_spec(KEY, &[etcd.url()])).await?;
        ns.succeeded("EtcdBackup", KEY).await?;

        let (mut pauses, mut by_hand) = (Samples::new(pause, "s"), Samples::new("By hand", "s"));
        let mut wholes = whole.map(|what| Samples::new(what, "s"));
        for round in 0..report.repeats {
            etcd.settled().await?;
            ns.kubectl(&["delete", "pvc", "--selector=etcd.database.coreos.com/state=retired"]).await?;
            if wholes.is_some() {
                by_hand.add(restore_by_hand(&bucket).await?);
            }
            let (pause, whole) = restore(&etcd, &bucket, &format!("round-{round}")).await?;
            pauses.add(pause);
            wholes.iter_mut().for_each(|wholes| wholes.add(whole));
        }
        report.add(&pauses, &stateful_set, Target::Ratio(2.0));
        wholes.iter().for_each(|wholes| report.add(wholes, &by_hand, Target::Ratio(2.5)));
        Ok(())
    });
}

/// The seconds of the pause, and those from the request to its end.
async fn restore(etcd: &Etcd, bucket: &Bucket, name: &str) -> Result<(f64, f64)> {
    let before = etcd.put("/probe", "").await?;
    let (start, mut last) = (Instant::now(), Instant::now());
    etcd.namespace.put("EtcdRestore", name, bucket.restore_spec(KEY, &etcd.name)).await?;
    loop {
        match timeout(ATTEMPT, etcd.put("/probe", "")).await {
            Ok(Ok(revision)) if revision > before + quorate_core::api::REVISION_BUMP => break,
            Ok(Ok(_)) => last = Instant::now(),
            _ => {}
        }
        ensure!(start.elapsed() < PATIENCE, "the restored cluster did not serve within {PATIENCE:?}");
        sleep(PACE).await;
    }
    let seconds = (last.elapsed().as_secs_f64(), start.elapsed().as_secs_f64());
    etcd.namespace.succeeded("EtcdRestore", name).await?;
    Ok(seconds)
}

async fn restore_by_hand(bucket: &Bucket) -> Result<f64> {
    // On the disk that holds the testbed's volumes.
    let directory = tempfile::tempdir_in(&quorate_e2e::Testbed::connect().await?.state)?;
    let command = |program: &str, args: &[&str]| {
        let mut command = Command::new(program);
        command.args(args).current_dir(&directory).stdout(Stdio::null()).stderr(Stdio::null()).kill_on_drop(true);
        command
    };
    let ports = [TcpListener::bind("127.0.0.1:0")?, TcpListener::bind("127.0.0.1:0")?];
    let [client, peer] = [ports[0].local_addr()?, ports[1].local_addr()?].map(|address| format!("http://{address}"));
    drop(ports);
    let store = bucket.endpoint.replace("://", "://testbed:testbed-secret@");

    let start = Instant::now();
    let mut download = command("mc", &["--config-dir=mc", "cp", &format!("store/{}/{KEY}", bucket.name), KEY]);
    ensure!(download.env("MC_HOST_store", store).status().await?.success(), "mc cp failed");
    let mut restore = command("etcdutl", &["snapshot", "restore", KEY, "--data-dir=default.etcd"]);
    ensure!(restore.status().await?.success(), "etcdutl failed");
    let urls = ["--listen-client-urls", &client, "--advertise-client-urls", &client, "--listen-peer-urls", &peer];
    let mut server = command("etcd", &urls).spawn()?;
    let write =
        async || anyhow::Ok(etcd_client::Client::connect([&client], None).await?.put("/probe", "", None).await?);
    let serving = async {
        while write().await.is_err() {
            sleep(PACE).await;
        }
    };
    timeout(PATIENCE, serving).await.context("etcd did not start")?;
    let taken = start.elapsed().as_secs_f64();
    server.kill().await?;
    Ok(taken)
}
