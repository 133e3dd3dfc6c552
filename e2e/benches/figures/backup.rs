//! How long a backup takes beside one made by hand, and how much memory it needs.

use std::{fs, time::Duration};

use anyhow::{Context, Result, ensure};
use futures::future::try_join_all;
use quorate_e2e::{AgeKey, Bucket, Etcd, Install, Journey, Link, Namespace, Operator, Store, merged};
use serde_json::{Value, json};
use tokio::{process::Command, time::Instant};

use crate::{
    process::Process,
    report::{Report, Samples, Target},
};

const BACKUP: &str = "EtcdBackup";
pub const MB: u64 = 1_000_000;

/// One member, a bucket, and a backup operator of its own.
pub struct Rig {
    pub etcd: Etcd,
    pub bucket: Bucket,
    pub install: Install,
    operator: Process,
    /// The part of a spec that asks for zstd and age.
    encoded: Value,
}

pub struct Taken {
    pub key: String,
    /// From creating the EtcdBackup until it says that it succeeded.
    pub seconds: f64,
    pub peak_mib: f64,
    megabytes: f64,
}

impl Rig {
    pub async fn new(ns: &Namespace) -> Result<Self> {
        let settings = json!({"quota": "8Gi", "extraArgs": ["--snapshot-count=100", "--unsafe-no-fsync"]});
        let (etcd, bucket, install) = tokio::try_join!(
            ns.cluster("db", json!({"size": 1, "etcd": settings})),
            ns.bucket(Store::S3),
            ns.own(Operator::Backup, &["--set=resources.limits.memory=128Mi"]),
        )?;
        let recipient = AgeKey::new().await?.public;
        let encoded = json!({"compression": "zstd", "encryption": {"recipients": [recipient]}});
        let operator = Process::of(&install.holder().await?.pod)?;
        Ok(Self { etcd, bucket, install, operator, encoded })
    }

    pub async fn back_up(&self, bucket: &Bucket, more: &Value) -> Result<Taken> {
        let (ns, name) = (&self.etcd.namespace, format!("b{:x}", rand::random::<u32>()));
        let spec = merged(bucket.backup_spec(&name, &[self.etcd.url()]), more.clone());
        self.operator.forget_peak()?;
        let start = Instant::now();
        ns.put_for(&self.install, &name, spec).await?;
        let status = loop {
            let status = ns.get(BACKUP, &name).await?["status"].take();
            if status["succeeded"] == true {
                break status;
            }
            ensure!(status["Reason"].is_null() && start.elapsed() < Duration::from_secs(600), "{status:#}");
            tokio::time::sleep(Duration::from_millis(50)).await;
        };
        let megabytes = (status["lastBackup"]["size"].as_f64().context("no size")? / 1e6).round();
        Ok(Taken { key: name, seconds: start.elapsed().as_secs_f64(), peak_mib: self.operator.peak_mib()?, megabytes })
    }

    /// Returns the seconds of `etcdctl snapshot save`, and of `mc cp`.
    async fn by_hand(&self) -> Result<(f64, f64)> {
        let directory = tempfile::tempdir_in(&self.etcd.namespace.testbed.state)?;
        let file = directory.path().join("snapshot.db");
        let mut save = Command::new(format!("{}/sid/usr/bin/etcdctl", std::env::var("TOOLS")?));
        let mut copy = Command::new("mc");
        copy.env("MC_HOST_store", self.bucket.mc_host()).arg("--config-dir").arg(directory.path());
        let start = Instant::now();
        run(save.args(["--endpoints", &self.etcd.url(), "snapshot", "save"]).arg(&file)).await?;
        let saved = start.elapsed();
        run(copy.args(["cp", "--quiet"]).arg(&file).arg(format!("store/{}/by-hand", self.bucket.name))).await?;
        Ok((saved.as_secs_f64(), (start.elapsed() - saved).as_secs_f64()))
    }

    /// So that the previous round's writes do not slow this one.
    pub async fn tidy(&self) -> Result<()> {
        self.bucket.empty().await?;
        run(&mut Command::new("sync")).await
    }
}

async fn run(command: &mut Command) -> Result<()> {
    let output = command.kill_on_drop(true).output().await?;
    ensure!(output.status.success(), "{command:?}: {}", String::from_utf8_lossy(&output.stderr));
    Ok(())
}

/// One member grows through all the sizes, because filling it takes longer than backing it up.
pub fn all(report: &mut Report) {
    Journey::alone().run(async |ns| {
        let rig = Rig::new(ns).await?;
        let idle = Samples::fixed("Idle", "MiB", rig.operator.peak_mib()?);
        small(&rig, &idle, report).await?;
        large(&rig, &idle, report).await?;
        crowd(&rig, report).await?;
        rig.install.uninstall().await
    });
}

async fn small(rig: &Rig, idle: &Samples, report: &mut Report) -> Result<()> {
    rig.etcd.grow_to(100 * MB).await?;
    let link = Link::open(&rig.etcd.namespace.testbed, 10 * MB).await?;
    let slow = link.to(&rig.bucket);
    for (what, bucket) in
        [("Peak memory, 100 MB to a store that takes 10 MB/s", &slow), ("Peak memory, 100 MB", &rig.bucket)]
    {
        let peak = rig.back_up(bucket, &json!({})).await?.peak_mib;
        report.add(&Samples::fixed(what, "MiB", peak), idle, Target::AtMost(64.0));
    }
    Ok(())
}

async fn large(rig: &Rig, idle: &Samples, report: &mut Report) -> Result<()> {
    rig.etcd.grow_to(1000 * MB).await?;
    let minio = fs::read_to_string(rig.etcd.namespace.testbed.state.join("pid/minio"))?;
    let minio = Process::with_id(minio.split(' ').next().unwrap_or_default().parse()?);
    let member = Process::of(&rig.etcd.pods().await?[0])?;
    let cpu = || anyhow::Ok((rig.operator.cpu_seconds()?, member.cpu_seconds()? + minio.cpu_seconds()?));

    let [mut plain, mut encoded, mut by_hand, mut save, mut copy, mut ours, mut servers] = [
        "1 GB, plain",
        "1 GB, zstd and age",
        "By hand",
        "`etcdctl snapshot save` alone",
        "`mc cp` alone",
        "The operator's CPU time for 1 GB, plain",
        "That of etcd and MinIO",
    ]
    .map(|what| Samples::new(what, "s"));
    let (mut packed, mut whole) = (Samples::new("Its size with zstd and age", "MB"), Samples::new("Plain", "MB"));
    let mut peaks = ["Peak memory, 1 GB", "The same with zstd and age"].map(|what| Samples::new(what, "MiB"));
    for _ in 0..report.repeats {
        rig.tidy().await?;
        let (saved, copied) = rig.by_hand().await?;
        save.add(saved);
        copy.add(copied);
        by_hand.add(saved + copied);

        rig.tidy().await?;
        let (before, taken, after) = (cpu()?, rig.back_up(&rig.bucket, &json!({})).await?, cpu()?);
        plain.add(taken.seconds);
        whole.add(taken.megabytes);
        peaks[0].add(taken.peak_mib);
        ours.add(after.0 - before.0);
        servers.add(after.1 - before.1);

        rig.tidy().await?;
        let taken = rig.back_up(&rig.bucket, &rig.encoded).await?;
        encoded.add(taken.seconds);
        packed.add(taken.megabytes);
        peaks[1].add(taken.peak_mib);
    }
    report.add(&plain, &by_hand, Target::Ratio(0.6));
    report.add(&encoded, &by_hand, Target::Ratio(1.0));
    for (measured, baseline) in [(&packed, &whole), (&save, &by_hand), (&copy, &by_hand), (&ours, &servers)] {
        report.add(measured, baseline, Target::None);
    }
    peaks.iter().for_each(|peak| report.add(peak, idle, Target::AtMost(64.0)));
    rig.tidy().await
}

async fn crowd(rig: &Rig, report: &mut Report) -> Result<()> {
    rig.etcd.grow_to(2 << 30).await?;
    let link = Link::open(&rig.etcd.namespace.testbed, 0).await?;
    let (term, slow) = (rig.install.lease().await?.acquire_time, link.to(&rig.bucket));
    // Slow until every buffer is full, and then as fast as it goes.
    link.set_speed(5 * MB);
    let hold_back = async {
        link.carries(50 * MB).await?;
        ensure!(rig.bucket.unfinished().await? == 5, "the five do not run at once");
        link.set_speed(10_000 * MB);
        Ok(())
    };
    tokio::try_join!(try_join_all((0..5).map(|_| rig.back_up(&slow, &rig.encoded))), hold_back)?;
    let peak =
        Samples::fixed("Peak memory, five backups of 2 GiB at once, lease kept", "MiB", rig.operator.peak_mib()?);
    rig.bucket.empty().await?;
    ensure!(rig.install.lease().await?.acquire_time == term, "the lease was lost");
    ensure!(rig.install.holder().await?.restarts == 0, "the operator restarted");
    report.add(&peak, &Samples::fixed("The limit", "MiB", 128.0), Target::AtMost(128.0));
    Ok(())
}
