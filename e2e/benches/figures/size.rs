//! How the time and the memory of a backup and a restore grow with the database.

use std::time::Duration;

use anyhow::{Result, ensure};
use quorate_e2e::Journey;
use serde_json::json;
use tokio::time::{Instant, sleep};

use crate::{
    backup::{MB, Rig},
    cluster::clear,
    process::Process,
    report::{Report, Samples, Target},
};

const LONGEST: Duration = Duration::from_mins(10);
/// Resident memory varies by this much between two runs of the same work.
const SAME: f64 = 1.1;

pub fn eight_gb(report: &mut Report) {
    Journey::alone().run(async |ns| {
        let rig = Rig::new(ns).await?;
        let small = measure(&rig, 1000 * MB).await?;
        rig.etcd.settled().await?;
        ns.kubectl(&["delete", "pvc", "--selector=etcd.database.coreos.com/state=retired"]).await?;
        let large = measure(&rig, 8000 * MB).await?;
        let rows = [
            ("A backup of 8 GB, with zstd", "s", 8.0),
            ("The operator's peak memory meanwhile", "MiB", SAME),
            ("Its restore, until it has succeeded", "s", 8.0),
            ("Peak memory of the container that fetches it", "MiB", SAME),
        ];
        for (((what, unit, most), large), small) in rows.into_iter().zip(large).zip(small) {
            report.add(&Samples::fixed(what, unit, large), &Samples::fixed("1 GB", unit, small), Target::Ratio(most));
        }
        rig.bucket.empty().await?;
        rig.install.uninstall().await?;
        clear(ns).await
    });
}

/// The seconds and the MiB of a backup, and then those of its restore.
async fn measure(rig: &Rig, bytes: u64) -> Result<[f64; 4]> {
    rig.etcd.grow_to(bytes).await?;
    rig.tidy().await?;
    // A plain object would be a fifth copy of the database on the testbed's disk.
    let taken = rig.back_up(&rig.bucket, &json!({"compression": "zstd"})).await?;

    let (ns, start, mut peak) = (&rig.etcd.namespace, Instant::now(), 0.0_f64);
    ns.put("EtcdRestore", &taken.key, rig.bucket.restore_spec(&taken.key, &rig.etcd.name)).await?;
    loop {
        let status = ns.get("EtcdRestore", &taken.key).await?["status"].take();
        if status["succeeded"] == true {
            ensure!(peak > 0.0, "no container was seen to fetch the snapshot");
            return Ok([taken.seconds, taken.peak_mib, start.elapsed().as_secs_f64(), peak]);
        }
        ensure!(status["phase"] != "Failed" && start.elapsed() < LONGEST, "{status:#}");
        // Either fails while the container does not run.
        peak = peak.max(Process::with_arguments(&["seed", "run"]).and_then(|seed| seed.peak_mib()).unwrap_or(0.0));
        sleep(Duration::from_millis(200)).await;
    }
}
