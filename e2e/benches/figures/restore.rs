//! How long a restore keeps clients waiting, and how long all of it takes.

use std::{net::Ipv4Addr, process::Stdio, time::Duration};

use anyhow::{Context, Result, ensure};
use etcd_client::DeleteOptions;
use futures::{StreamExt, TryStreamExt, stream};
use jiff::Timestamp;
use quorate_archive::{Archive, Change, Encoding, Revision, Segment};
use quorate_core::api::REVISION_BUMP;
use quorate_e2e::{Bucket, ETCD_OLDER_PATCH, Etcd, Journey, Namespace, PATIENCE, Store, durable, merged};
use quorate_net::testing::reserve;
use serde_json::{Value, json};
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
const SCHEDULE: &str = "db";
const TENANT_KEYS: usize = 1000;
const REVISIONS: i64 = 1_000_000;
/// A second of the log, at 1,000 writes a second.
const SEGMENT: i64 = 1000;
const LOGGED_KEYS: i64 = 10_000;

/// A cluster, and a snapshot of it whose schedule has been deleted.
struct Subject {
    etcd: Etcd,
    bucket: Bucket,
    /// The snapshot's key in the bucket.
    snapshot: String,
    revision: i64,
    chain: String,
}

pub fn small(report: &mut Report) {
    Journey::alone().run(async |ns| {
        let stateful_set = stateful_sets(ns, report.repeats).await?;
        let subject = Subject::new(ns, 10_000_000).await?;
        let mut pauses = Samples::new("Pause in a restore of 10 MB", "s");
        for round in 0..report.repeats {
            pauses.add(subject.restore(&format!("round-{round}"), subject.snapshot_spec()).await?.0);
        }
        report.add(&pauses, &stateful_set, Target::Ratio(1.5));
        Ok(())
    });
}

/// One cluster serves all four figures, because filling it takes longer than any of them.
pub fn large(report: &mut Report) {
    Journey::alone().run(async |ns| {
        let stateful_set = stateful_sets(ns, report.repeats).await?;
        let subject = Subject::new(ns, 1_000_000_000).await?;
        let mut by_hand = Samples::new("By hand", "s");
        let mut keys = Samples::new("1,000 keys back into 1 GB", "s");
        let mut gaps = Samples::new("Longest time between two writes meanwhile", "s");
        let mut usual_gaps = Samples::new("With no restore", "s");
        for round in 0..report.repeats {
            by_hand.add(restore_by_hand(&subject.bucket, &subject.snapshot).await?);
            let (seconds, gap) = subject.restore_keys(&format!("keys-{round}")).await?;
            keys.add(seconds);
            gaps.add(gap);
            let idle = async {
                sleep(Duration::from_secs_f64(seconds)).await;
                Ok(())
            };
            usual_gaps.add(subject.longest_gap(idle).await?);
        }
        report.add(&keys, &by_hand, Target::Ratio(3.0));
        report.add(&gaps, &usual_gaps, Target::None);

        let mut pauses = Samples::new("Pause in a restore of 1 GB", "s");
        let mut wholes = Samples::new("Request until serving, 1 GB", "s");
        for round in 0..report.repeats {
            let (pause, whole) = subject.restore(&format!("snapshot-{round}"), subject.snapshot_spec()).await?;
            pauses.add(pause);
            wholes.add(whole);
        }
        report.add(&pauses, &stateful_set, Target::Ratio(1.5));
        report.add(&wholes, &by_hand, Target::Ratio(3.0));

        let last = subject.write_log().await?;
        let mut replays = Samples::new("The same with 1,000,000 revisions of log", "s");
        for round in 0..report.repeats {
            let (name, spec) = (format!("log-{round}"), subject.bucket.restore_spec(SCHEDULE, &subject.etcd.name));
            replays.add(subject.restore(&name, merged(spec, json!({"latest": true}))).await?.1);
            let reached = ns.get("EtcdRestore", &name).await?["status"]["snapshot"]["revision"].take();
            ensure!(reached == last, "the restore ended with revision {reached}, not {last}");
        }
        report.add(&replays, &by_hand, Target::Ratio(5.0));
        subject.bucket.empty().await
    });
}

impl Subject {
    async fn new(ns: &Namespace, bytes: u64) -> Result<Self> {
        // The version of the programs that the baseline runs on the host.
        let etcd = ns.cluster("db", merged(durable(3), json!({"version": ETCD_OLDER_PATCH}))).await?;
        let (bucket, client) = (ns.bucket(Store::S3).await?, etcd.client().await?);
        etcd.grow_to(bytes).await?;
        let put = async |number| client.kv_client().put(format!("/tenant/{number}"), value(0), None).await.map(drop);
        stream::iter(0..TENANT_KEYS).map(put).buffer_unordered(32).try_collect::<()>().await?;

        let policy = json!({"backupPolicy": {"backupIntervalInSecond": 86_400, "continuous": true}});
        ns.put("EtcdBackup", SCHEDULE, merged(bucket.backup_spec(SCHEDULE, &[etcd.url()]), policy)).await?;
        let status = ns.succeeded("EtcdBackup", SCHEDULE).await?;
        ns.kubectl(&["delete", "etcdbackup", SCHEDULE]).await?;
        let path = status["lastBackup"]["path"].as_str().and_then(|path| path.split_once('/'));
        Ok(Self {
            snapshot: path.context("no snapshot")?.1.to_owned(),
            revision: status["etcdRevision"].as_i64().context("no revision")?,
            chain: status["continuous"]["chain"]["name"].as_str().context("no chain")?.to_owned(),
            etcd,
            bucket,
        })
    }

    fn snapshot_spec(&self) -> Value {
        self.bucket.restore_spec(&self.snapshot, &self.etcd.name)
    }

    /// Straight into the bucket, since etcd would take a quarter of an hour. Returns the last revision.
    async fn write_log(&self) -> Result<i64> {
        let archive = Archive::over(self.bucket.objects.clone(), &format!("{}/{SCHEDULE}", self.bucket.name))?;
        let chain = archive.series(&self.etcd.namespace.name, SCHEDULE).chain(&self.chain);
        let end = chain.end_after(0).await?.map_or(self.revision, |end| end.revision);
        let seen_at = Timestamp::now().as_millisecond();
        let revision = |number: i64| {
            let key = format!("/logged/{}", number % LOGGED_KEYS).into_bytes();
            let changes = vec![Change { key, value: Some(value(number)), lease: 0 }];
            Revision { number, seen_at, changes, ..Revision::default() }
        };
        for first in (end + 1..=end + REVISIONS).step_by(SEGMENT as usize) {
            let segment = Segment { revisions: (first..first + SEGMENT).map(revision).collect(), ..Segment::default() };
            ensure!(chain.append(&segment, &Encoding::default()).await?, "the log has revision {first} already");
        }
        Ok(end + REVISIONS)
    }

    /// The seconds of the pause, and those from the request to its end.
    async fn restore(&self, name: &str, spec: Value) -> Result<(f64, f64)> {
        let (etcd, ns) = (&self.etcd, &self.etcd.namespace);
        etcd.settled().await?;
        ns.kubectl(&["delete", "pvc", "--selector=etcd.database.coreos.com/state=retired"]).await?;
        let before = etcd.put("/probe", "").await?;
        let (start, mut last) = (Instant::now(), Instant::now());
        ns.put("EtcdRestore", name, spec).await?;
        loop {
            match timeout(ATTEMPT, etcd.put("/probe", "")).await {
                // The bump may count from a revision that status showed a little earlier.
                Ok(Ok(revision)) if revision > before + REVISION_BUMP / 2 => break,
                Ok(Ok(_)) => last = Instant::now(),
                _ => {}
            }
            ensure!(start.elapsed() < PATIENCE, "the restored cluster did not serve within {PATIENCE:?}");
            sleep(PACE).await;
        }
        let seconds = (last.elapsed().as_secs_f64(), start.elapsed().as_secs_f64());
        ns.succeeded("EtcdRestore", name).await?;
        Ok(seconds)
    }

    /// The seconds from the request until status has the result, and those of the longest gap in service.
    async fn restore_keys(&self, name: &str) -> Result<(f64, f64)> {
        let (etcd, ns) = (&self.etcd, &self.etcd.namespace);
        etcd.client().await?.delete("/tenant/", Some(DeleteOptions::new().with_prefix())).await?;
        let (pods, start) = (etcd.incarnations().await?, Instant::now());
        let restore = async {
            let spec = merged(self.snapshot_spec(), json!({"keys": {"match": ["/tenant/*"]}}));
            ns.put("EtcdRestore", name, spec).await?;
            ns.succeeded("EtcdRestore", name).await.map(drop)
        };
        let (gap, seconds) = (self.longest_gap(restore).await?, start.elapsed().as_secs_f64());
        ensure!(etcd.read("/tenant/").await?.len() == TENANT_KEYS, "keys are missing");
        ensure!(etcd.incarnations().await? == pods, "a member has restarted");
        Ok((seconds, gap))
    }

    /// The most seconds between two acknowledged writes during `work`.
    async fn longest_gap(&self, work: impl Future<Output = Result<()>>) -> Result<f64> {
        let (mut last, mut longest) = (Instant::now(), Duration::ZERO);
        let write = async {
            loop {
                if let Ok(Ok(_)) = timeout(ATTEMPT, self.etcd.put("/probe", "")).await {
                    (last, longest) = (Instant::now(), longest.max(last.elapsed()));
                }
                sleep(PACE).await;
            }
        };
        tokio::select! {
            done = work => done?,
            () = write => {}
        }
        Ok(longest.max(last.elapsed()).as_secs_f64())
    }
}

fn value(number: i64) -> Vec<u8> {
    format!("{number:0256}").into_bytes()
}

pub async fn restore_by_hand(bucket: &Bucket, key: &str) -> Result<f64> {
    // On the disk that holds the testbed's volumes.
    let directory = tempfile::tempdir_in(&quorate_e2e::Testbed::connect().await?.state)?;
    let command = |program: &str, args: &[&str]| {
        let mut command = Command::new(program);
        command.args(args).current_dir(&directory).stdout(Stdio::null()).stderr(Stdio::null()).kill_on_drop(true);
        command
    };
    let [client, peer] = [(); 2].map(|()| format!("http://{}", reserve(Ipv4Addr::LOCALHOST)));

    let start = Instant::now();
    let mut download =
        command("mc", &["--config-dir=mc", "cp", &format!("store/{}/{key}", bucket.name), "snapshot.db"]);
    ensure!(download.env("MC_HOST_store", bucket.mc_host()).status().await?.success(), "mc cp failed");
    let mut restore = command("etcdutl", &["snapshot", "restore", "snapshot.db", "--data-dir=default.etcd"]);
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
