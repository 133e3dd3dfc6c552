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
const MB: u64 = 1_000_000;

/// One member, a bucket, and a backup operator of its own.
struct Rig {
    etcd: Etcd,
    bucket: Bucket,
    install: Install,
    /// The part of a spec that asks for zstd and age.
    encoded: Value,
}

impl Rig {
    async fn new(ns: &Namespace) -> Result<Self> {
        let settings = json!({"quota": "8Gi", "extraArgs": ["--snapshot-count=100", "--unsafe-no-fsync"]});
        let (etcd, bucket, install) = tokio::try_join!(
            ns.cluster("db", json!({"size": 1, "etcd": settings})),
            ns.bucket(Store::S3),
            ns.own(Operator::Backup, &["--set=resources.limits.memory=128Mi"]),
        )?;
        let recipient = AgeKey::new().await?.public;
        let encoded = json!({"compression": "zstd", "encryption": {"recipients": [recipient]}});
        Ok(Self { etcd, bucket, install, encoded })
    }

    /// Returns the seconds from creating the EtcdBackup until it says that it succeeded, and the object's size.
    async fn back_up(&self, bucket: &Bucket, more: &Value) -> Result<(f64, f64)> {
        let (ns, name) = (&self.etcd.namespace, format!("b{:x}", rand::random::<u32>()));
        let spec = merged(bucket.backup_spec(&name, &[self.etcd.url()]), more.clone());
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
        Ok((start.elapsed().as_secs_f64(), status["lastBackup"]["size"].as_f64().context("no size")?))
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
    async fn tidy(&self) -> Result<()> {
        self.bucket.empty().await?;
        run(&mut Command::new("sync")).await
    }

    async fn operator(&self) -> Result<Process> {
        Process::of(&self.install.holder().await?.pod)
    }
}

async fn run(command: &mut Command) -> Result<()> {
    let output = command.kill_on_drop(true).output().await?;
    ensure!(output.status.success(), "{command:?}: {}", String::from_utf8_lossy(&output.stderr));
    Ok(())
}

pub fn speed(report: &mut Report) {
    Journey::alone().run(async |ns| {
        let rig = Rig::new(ns).await?;
        rig.etcd.grow_to(1000 * MB).await?;
        let minio = fs::read_to_string(ns.testbed.state.join("pid/minio"))?;
        let minio = Process::with_id(minio.split(' ').next().unwrap_or_default().parse()?);
        let processes = [rig.operator().await?, Process::of(&rig.etcd.pods().await?[0])?, minio];
        let cpu = || processes.iter().map(Process::cpu_seconds).collect::<Result<Vec<_>>>();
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
        for _ in 0..report.repeats {
            rig.tidy().await?;
            let (saved, copied) = rig.by_hand().await?;
            save.add(saved);
            copy.add(copied);
            by_hand.add(saved + copied);
            rig.tidy().await?;
            let before = cpu()?;
            let (seconds, size) = rig.back_up(&rig.bucket, &json!({})).await?;
            let used: Vec<_> = cpu()?.iter().zip(before).map(|(after, before)| after - before).collect();
            plain.add(seconds);
            whole.add((size / 1e6).round());
            ours.add(used[0]);
            servers.add(used[1] + used[2]);
            rig.tidy().await?;
            let (seconds, size) = rig.back_up(&rig.bucket, &rig.encoded).await?;
            encoded.add(seconds);
            packed.add((size / 1e6).round());
        }
        report.add(&plain, &by_hand, Target::Ratio(0.6));
        report.add(&encoded, &by_hand, Target::Ratio(1.0));
        for (measured, baseline) in [(&packed, &whole), (&save, &by_hand), (&copy, &by_hand), (&ours, &servers)] {
            report.add(measured, baseline, Target::None);
        }
        rig.tidy().await?;
        rig.install.uninstall().await
    });
}

pub fn memory(report: &mut Report) {
    Journey::alone().run(async |ns| {
        let rig = Rig::new(ns).await?;
        let (operator, link) = (rig.operator().await?, Link::open(&ns.testbed, 10 * MB).await?);
        let idle = Samples::fixed("Idle", "MiB", operator.peak_mib()?);
        let (plain, slow) = (&json!({}), &link.to(&rig.bucket));
        for (what, size, bucket, more) in [
            ("Peak memory, 100 MB", 100, &rig.bucket, plain),
            ("The same to a store that takes 10 MB/s", 100, slow, plain),
            ("Peak memory, 1 GB", 1000, &rig.bucket, plain),
            ("Peak memory, 4 GB", 4000, &rig.bucket, plain),
            ("The same with zstd and age", 4000, &rig.bucket, &rig.encoded),
        ] {
            rig.etcd.grow_to(size * MB).await?;
            operator.forget_peak()?;
            rig.back_up(bucket, more).await?;
            report.add(&Samples::fixed(what, "MiB", operator.peak_mib()?), &idle, Target::AtMost(64.0));
            rig.bucket.empty().await?;
        }
        rig.install.uninstall().await
    });
}

pub fn crowd(report: &mut Report) {
    Journey::alone().run(async |ns| {
        let rig = Rig::new(ns).await?;
        rig.etcd.grow_to(2 << 30).await?;
        let (operator, link) = (rig.operator().await?, Link::open(&ns.testbed, 0).await?);
        let (term, slow) = (rig.install.lease().await?.acquire_time, link.to(&rig.bucket));
        operator.forget_peak()?;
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
            Samples::fixed("Peak memory, five backups of 2 GiB at once, lease kept", "MiB", operator.peak_mib()?);
        rig.bucket.empty().await?;
        ensure!(rig.install.lease().await?.acquire_time == term, "the lease was lost");
        ensure!(rig.install.holder().await?.restarts == 0, "the operator restarted");
        report.add(&peak, &Samples::fixed("The limit", "MiB", 128.0), Target::AtMost(128.0));
        rig.install.uninstall().await
    });
}
