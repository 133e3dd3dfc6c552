//! Losing the lease is an ordinary event, and there are never two at work.

use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use futures::{TryStreamExt, future::try_join_all};
use jiff::Timestamp;
use kube::{
    ResourceExt,
    api::{LogParams, WatchEvent, WatchParams},
};
use quorate_e2e::{
    Bucket, Etcd, Install, Journey, Namespace, Operator, PATIENCE, Replica, Store, Writer, check_only_holders_wrote,
    eventually, kubectl, throughout,
};
use serde_json::json;
use tokio::time::{Instant, timeout};

use crate::work;

/// A cluster under a writer, backed up every two seconds, so that whoever thinks that it holds a lease has work.
struct Load {
    etcd: Etcd,
    writer: Writer,
    bucket: Bucket,
}

impl Load {
    async fn start(ns: &Namespace) -> Result<Self> {
        let etcd = ns.cluster("db", json!({"size": 3})).await?;
        let writer = etcd.writer().await?;
        let bucket = ns.bucket(Store::S3).await?;
        let mut spec = bucket.backup_spec("db", &[etcd.url()]);
        spec["backupPolicy"] = json!({"backupIntervalInSecond": 2});
        ns.put("EtcdBackup", "steady", spec).await?;
        ns.succeeded("EtcdBackup", "steady").await?;
        Ok(Self { etcd, writer, bucket })
    }

    /// The schedule goes on, each operator takes new work, and nothing was lost.
    async fn check_resumed(self, ns: &Namespace) -> Result<()> {
        let before = self.bucket.keys().await?.len();
        eventually("another backup", async || {
            ensure!(self.bucket.keys().await?.len() > before, "the bucket still has {before} objects");
            Ok(())
        })
        .await?;
        try_join_all(Operator::ALL.map(|operator| work::answered(ns, operator, "afterwards"))).await?;
        self.etcd.check(&self.writer.stop().await?).await
    }
}

/// An install with two replicas, before the fault.
struct Pair {
    install: Install,
    holder: Replica,
    standby: Replica,
    /// How often the holder had lost the lease.
    losses: f64,
    lease: Duration,
}

impl Pair {
    async fn of_each(ns: &Namespace) -> Result<Vec<Self>> {
        try_join_all(Operator::ALL.map(|operator| Self::of(ns.operator(operator)))).await
    }

    async fn of(install: Install) -> Result<Self> {
        let replicas = install.scale(2).await?;
        let holder = install.holder().await?;
        let standby = replicas.into_iter().find(|replica| replica.name != holder.name).context("no standby")?;
        assert_eq!(standby.metric("quorate_lease_held").await?, 0.0, "{} is not standing by", standby.name);
        let losses = holder.metric("quorate_lease_lost_total").await?;
        let seconds = install.lease().await?.lease_duration_seconds.context("the Lease has no duration")?;
        Ok(Self { install, holder, standby, losses, lease: Duration::from_secs(seconds.try_into()?) })
    }

    async fn await_loss(&self) -> Result<()> {
        eventually(&format!("{} to report the loss", self.holder.name), async || {
            let held = self.holder.metric("quorate_lease_held").await?;
            let losses = self.holder.metric("quorate_lease_lost_total").await?;
            ensure!(held == 0.0 && losses > self.losses, "held is {held}; lost was {} and is {losses}", self.losses);
            Ok(())
        })
        .await
    }

    /// Waits for another pod to take over. Returns when it did, and how long after the holder last wrote the Lease.
    async fn await_takeover(&self, since: Timestamp) -> Result<(Timestamp, Duration)> {
        eventually(&format!("a new holder after {}", self.holder.name), async || {
            let mut writes = self.install.writes_since(since).await?;
            writes.retain(|write| write.resource == "leases" && write.succeeded());
            let handover = writes.windows(2).find(|w| w[0].pod == self.holder.name && w[1].pod != self.holder.name);
            let Some([last, first]) = handover else { bail!("the last write to the Lease is {:?}", writes.last()) };
            Ok((first.at, first.at.duration_since(last.at).unsigned_abs()))
        })
        .await
    }

    async fn check_no_restart(&self) -> Result<()> {
        let now = self.install.replicas().await?;
        for before in [&self.holder, &self.standby] {
            let restarts = now.iter().find(|replica| replica.name == before.name).map(|replica| replica.restarts);
            assert_eq!(restarts, Some(before.restarts), "the restarts of {}", before.name);
        }
        Ok(())
    }

    async fn check_only_holders_wrote(&self, since: Timestamp) -> Result<()> {
        check_only_holders_wrote(&self.install.writes_since(since).await?, self.lease)
    }
}

#[test]
fn losing_the_lease_is_not_fatal() {
    Journey::alone().run(async |ns| {
        let pairs = Pair::of_each(ns).await?;
        let load = Load::start(ns).await?;

        ns.testbed.freeze_api().await?;
        let thaw = Instant::now() + 3 * pairs[0].lease;
        try_join_all(pairs.iter().map(Pair::await_loss)).await?;
        // No write can reach the API now, so reconciles and uploads are what would show an operator at work.
        let replicas: Vec<_> = pairs.iter().flat_map(|pair| [&pair.holder, &pair.standby]).collect();
        let activity = async || {
            let reconciles = try_join_all(replicas.iter().map(|replica| replica.count("quorate_reconciles_total")));
            anyhow::Ok((reconciles.await?, load.bucket.keys().await?))
        };
        let at_the_loss = activity().await?;
        assert!(at_the_loss.0.iter().sum::<f64>() > 0.0, "reconciles are not counted");
        throughout(thaw - Instant::now(), "every replica to stand by", async || {
            for replica in &replicas {
                replica.get("/healthz").await?;
                replica.get("/readyz").await?;
                ensure!(replica.metric("quorate_lease_held").await? == 0.0, "{} holds a lease", replica.name);
            }
            let now = activity().await?;
            ensure!(now == at_the_loss, "(reconciles, objects) went from {at_the_loss:?} to {now:?}");
            Ok(())
        })
        .await?;
        ns.testbed.thaw_api().await?;

        load.check_resumed(ns).await?;
        for pair in &pairs {
            pair.check_no_restart().await?;
            pair.check_only_holders_wrote(ns.created).await?;
        }
        Ok(())
    });
}

/// Deletes a pod, follows it until it is gone, and returns its exit code.
async fn delete(install: &Install, replica: &Replica) -> Result<Option<i32>> {
    let only = WatchParams::default().fields(&format!("metadata.name={}", replica.name));
    let deleting = install.pods().delete(&replica.name, &Default::default()).await?;
    let version = deleting.left().and_then(|pod| pod.resource_version()).context("the pod went at once")?;
    let mut events = std::pin::pin!(install.pods().watch(&only, &version).await?);
    while let Some(event) = timeout(PATIENCE, events.try_next()).await.context("the pod is still there")?? {
        if let WatchEvent::Deleted(pod) = event {
            let container = pod.status.and_then(|status| status.container_statuses?.pop());
            return Ok(container.and_then(|container| Some(container.state?.terminated?.exit_code)));
        }
    }
    bail!("the watch on {} ended", replica.name)
}

#[test]
fn a_deleted_holder_hands_over_at_once() {
    Journey::alone().run(async |ns| {
        let pairs = Pair::of_each(ns).await?;
        let load = Load::start(ns).await?;
        // The Deployment's replacement pods would race the standbys for the lease.
        kubectl(&["cordon", "n1", "n2", "n3"]).await?;

        for pair in &pairs {
            // One that outstays its grace period is killed, and ends with 137.
            assert_eq!(delete(&pair.install, &pair.holder).await?, Some(0), "the exit code of {}", pair.holder.name);
            let (_, gap) = pair.await_takeover(ns.created).await?;
            assert!(gap < pair.lease, "{} waited {gap:?}, as if the lease had not been released", pair.standby.name);
            assert_eq!(pair.install.holder().await?.name, pair.standby.name);
        }

        ns.testbed.reset().await?;
        load.check_resumed(ns).await?;
        try_join_all(pairs.iter().map(|pair| pair.check_only_holders_wrote(ns.created))).await.map(drop)
    });
}

/// When a replica last logged that it lost the lease. All nodes share one clock.
async fn time_of_loss(install: &Install, replica: &Replica) -> Result<Timestamp> {
    let log = install.pods().logs(&replica.name, &LogParams { timestamps: true, ..Default::default() }).await?;
    let line = log.lines().rfind(|line| line.contains("lost the lease")).context("no loss is logged")?;
    Ok(line.split(' ').next().unwrap_or_default().parse()?)
}

#[test]
fn a_holder_that_is_cut_off_stops_before_the_standby_starts() {
    Journey::alone().run(async |ns| {
        // All three holders on n1, and nothing else.
        kubectl(&["cordon", "n2", "n3"]).await?;
        for install in Operator::ALL.map(|operator| ns.operator(operator)) {
            install.scale(0).await?;
            install.scale(1).await?;
        }
        kubectl(&["uncordon", "n2", "n3"]).await?;
        kubectl(&["cordon", "n1"]).await?;
        let since = Timestamp::now();
        let pairs = Pair::of_each(ns).await?;
        assert!(pairs.iter().all(|pair| pair.holder.node == "n1" && pair.standby.node != "n1"));
        let load = Load::start(ns).await?;

        ns.testbed.cut_node("n1").await?;
        let takeovers = try_join_all(pairs.iter().map(|pair| pair.await_takeover(since))).await?;
        load.check_resumed(ns).await?;
        ns.testbed.heal_node("n1").await?;

        for (pair, (takeover, gap)) in pairs.iter().zip(takeovers) {
            assert!(gap >= pair.lease, "{} took a lease that was only {gap:?} old", pair.standby.name);
            pair.await_loss().await?;
            let loss = eventually("the old holder's log", async || time_of_loss(&pair.install, &pair.holder).await);
            let loss = loss.await?;
            assert!(loss < takeover, "{} worked until {loss}, and the new holder from {takeover}", pair.holder.name);
            assert_eq!(pair.install.holder().await?.name, pair.standby.name);
            pair.check_no_restart().await?;
            pair.check_only_holders_wrote(since).await?;
        }
        Ok(())
    });
}

#[test]
fn a_holder_that_wakes_late_stands_by() {
    Journey::alone().run(async |ns| {
        let pairs = Pair::of_each(ns).await?;
        let load = Load::start(ns).await?;
        try_join_all(pairs.iter().map(async |pair| {
            ns.testbed.signal(&pair.holder.pod, "SIGSTOP").await?;
            // Not from the audit log, which can take so long to read that the frozen holder fails its liveness probe.
            let takeover = eventually("the standby to take over", async || {
                let holder = pair.install.lease().await?.holder_identity.unwrap_or_default();
                ensure!(holder.starts_with(&pair.standby.name), "the holder is {holder:?}");
                Ok(())
            });
            let takeover = takeover.await;
            ns.testbed.signal(&pair.holder.pod, "SIGCONT").await?;
            takeover?;
            pair.await_loss().await
        }))
        .await?;

        load.check_resumed(ns).await?;
        for pair in &pairs {
            assert_eq!(pair.install.holder().await?.name, pair.standby.name);
            pair.check_no_restart().await?;
        }
        Ok(())
    });
}
