//! How fast a cluster starts, heals and reports an outage, and what a rollout and idling cost.

use std::{sync::OnceLock, time::Duration};

use anyhow::{Result, ensure};
use futures::future::try_join_all;
use jiff::Timestamp;
use quorate_e2e::{
    ETCD_OLDER_PATCH, Etcd, Journey, Namespace, PATIENCE, Writer, condition, durable, eventually, holds, merged,
    repository,
};
use serde_json::{Value, json};
use tokio::time::{Instant, sleep};

use crate::report::{Report, Samples, Target};

const PROBE_PERIOD: Duration = Duration::from_secs(5);
/// etcd refuses changes of membership until its members have been connected for five seconds.
const CALM: Duration = Duration::from_secs(6);
const IDLE_SPAN: Duration = Duration::from_secs(20);
/// A write that was in flight when the leadership moved is never answered, so the client must give up by itself.
const ATTEMPT: Duration = Duration::from_millis(250);

static STATEFUL_SETS: OnceLock<Samples> = OnceLock::new();

/// The seconds from `start` until `is_done`, which is asked more often than a journey would.
pub async fn seconds(start: Instant, is_done: impl AsyncFn() -> Result<bool>) -> Result<f64> {
    while !is_done().await? {
        ensure!(start.elapsed() < PATIENCE, "it did not happen within {PATIENCE:?}");
        sleep(Duration::from_millis(50)).await;
    }
    Ok(start.elapsed().as_secs_f64())
}

fn has_three_serving(status: &Value) -> bool {
    condition(status, "Available")["status"] == "True" && status["members"]["ready"][2].is_string()
}

pub async fn clear(ns: &Namespace) -> Result<()> {
    ns.kubectl(&["delete", "etcdclusters,statefulsets,services,pvc", "--all", "--wait=false"]).await?;
    ns.kubectl(&["delete", "pods", "--all", "--now", "--ignore-not-found"]).await?;
    eventually("all pods to go", async || holds!(ns.pods("").await?.is_empty(), "some are left")).await
}

async fn start_stateful_set(ns: &Namespace) -> Result<f64> {
    let manifest = std::fs::read_to_string(repository().join("e2e/testbed/baseline.yaml"))?;
    // Without its own namespace, which comes first.
    let objects = manifest.split("---\n").skip(1).collect::<Vec<_>>().join("---\n").replace("baseline", &ns.name);
    let is_ready = |pod: &Value| condition(&pod["status"], "Ready")["status"] == "True";
    let start = Instant::now();
    ns.apply(&objects).await?;
    let taken =
        seconds(start, async || Ok(ns.pods("app=etcd").await?.iter().filter(|pod| is_ready(&json!(pod))).count() == 3));
    let taken = taken.await?;
    clear(ns).await?;
    Ok(taken)
}

/// The first section that needs it measures it for all.
pub async fn stateful_sets(ns: &Namespace, repeats: usize) -> Result<Samples> {
    if let Some(known) = STATEFUL_SETS.get() {
        return Ok(known.clone());
    }
    let mut baseline = Samples::new("StatefulSet", "s");
    for _ in 0..repeats {
        baseline.add(start_stateful_set(ns).await?);
    }
    Ok(STATEFUL_SETS.get_or_init(|| baseline).clone())
}

pub fn start(report: &mut Report) {
    Journey::alone().run(async |ns| {
        let mut baseline = Samples::new("StatefulSet", "s");
        let mut cases = [
            (Samples::new("Three members serving", "s"), json!({"size": 3, "ephemeral": true})),
            (Samples::new("The same with volumes", "s"), durable(3)),
        ];
        for round in 0..report.repeats {
            baseline.add(start_stateful_set(ns).await?);
            for (kind, (samples, spec)) in cases.iter_mut().enumerate() {
                let (etcd, start) = (ns.etcd(&format!("db-{round}-{kind}")), Instant::now());
                etcd.apply(json!({}), merged(spec.clone(), json!({"version": ETCD_OLDER_PATCH}))).await?;
                samples.add(seconds(start, async || Ok(has_three_serving(&etcd.status().await?))).await?);
                clear(ns).await?;
            }
        }
        cases.iter().for_each(|(samples, _)| report.add(samples, &baseline, Target::Ratio(1.3)));
        STATEFUL_SETS.get_or_init(|| baseline);
        Ok(())
    });
}

pub fn replace(report: &mut Report) {
    Journey::alone().run(async |ns| {
        let baseline = stateful_sets(ns, report.repeats).await?;
        let mut samples = Samples::new("Volume lost, until three voters serve", "s");
        let etcd = ns.cluster("db", durable(3)).await?;
        let writer = etcd.writer().await?;
        for _ in 0..report.repeats {
            etcd.settled().await?;
            sleep(CALM).await;
            let (lost, start) = (etcd.roles().await?.1.remove(0).name, Instant::now());
            ns.kubectl(&["delete", "--wait=false", &format!("pvc/{lost}"), &format!("pod/{lost}")]).await?;
            let is_healed =
                |status: Value| has_three_serving(&status) && !status["members"].to_string().contains(&lost);
            samples.add(seconds(start, async || Ok(is_healed(etcd.status().await?))).await?);
        }
        report.add(&samples, &baseline, Target::Ratio(5.0));
        etcd.finish(writer).await?;
        clear(ns).await
    });
}

pub fn outage(report: &mut Report) {
    Journey::alone().run(async |ns| {
        let mut samples = Samples::new("Quorum lost, until `Available=False`", "s");
        let etcd = ns.cluster("db", durable(3)).await?;
        for round in 0..report.repeats {
            etcd.settled().await?;
            // Each round injects the fault at a different point between two probes.
            sleep(PROBE_PERIOD.mul_f64(round as f64 / report.repeats as f64)).await;
            let followers = etcd.roles().await?.1;
            let signal = |signal| try_join_all(followers.iter().map(|member| etcd.signal(&member.name, signal)));
            let start = Instant::now();
            signal("SIGSTOP").await?;
            let is_reported = async || Ok(condition(&etcd.status().await?, "Available")["status"] == "False");
            samples.add(seconds(start, is_reported).await?);
            signal("SIGCONT").await?;
        }
        report.add(&samples, &Samples::fixed("Probe period", "s", PROBE_PERIOD.as_secs_f64()), Target::AtMost(15.0));
        clear(ns).await
    });
}

pub fn full_volume(report: &mut Report) {
    Journey::alone().run(async |ns| {
        let mut named = Samples::new("A member's volume is full, until status names it", "s");
        let mut healed = Samples::new("Its claim is raised, until three voters serve, no write lost", "s");
        let baseline = stateful_sets(ns, report.repeats).await?;
        for round in 0..report.repeats {
            let etcd = ns.cluster(&format!("db-{round}"), durable(3)).await?;
            let (writer, before) = (etcd.writer().await?, etcd.membership().await?);
            let full = etcd.roles().await?.1.remove(0).name;
            let start = Instant::now();
            etcd.run_out_of_disk(&full).await?;
            let is_named =
                |ready: &Value| ready["reason"] == "VolumeFull" && ready["message"].to_string().contains(&full);
            named.add(seconds(start, async || Ok(is_named(condition(&etcd.status().await?, "Ready")))).await?);

            let start = Instant::now();
            etcd.edit(json!({"pod": {"persistentVolumeClaimSpec": {"resources": {"requests": {"storage": "6Gi"}}}}}))
                .await?;
            let serves = |status: Value| has_three_serving(&status) && status["healthy"] == 3;
            healed.add(seconds(start, async || Ok(serves(etcd.status().await?))).await?);
            etcd.finish(writer).await?;
            ensure!(etcd.membership().await? == before, "a member was replaced");
            clear(ns).await?;
        }
        report.add(&named, &Samples::fixed("Probe period", "s", PROBE_PERIOD.as_secs_f64()), Target::AtMost(15.0));
        report.add(&healed, &baseline, Target::None);
        Ok(())
    });
}

/// The longest wait for an acknowledgement while `work` goes on. A lost write is an error.
async fn longest_pause(etcd: &Etcd, work: impl Future<Output = Result<Value>>) -> Result<f64> {
    let writer = Writer::start(etcd.clone(), ATTEMPT).await?;
    work.await?;
    let written = writer.stop().await?;
    etcd.check(&written).await?;
    Ok(written.longest_pause.as_secs_f64())
}

pub fn roll(report: &mut Report) {
    Journey::alone().run(async |ns| {
        let mut samples = Samples::new("Longest pause in a rolling restart, no write lost", "s");
        let mut baseline = Samples::new("Undisturbed", "s");
        let etcd = ns.cluster("db", durable(3)).await?;
        for round in 0..report.repeats {
            let idle = async {
                sleep(CALM).await;
                etcd.settled().await
            };
            baseline.add(longest_pause(&etcd, idle).await?);
            let edit = json!({"pod": {"annotations": {"round": round.to_string()}}});
            samples.add(longest_pause(&etcd, etcd.change(edit)).await?);
        }
        // etcd's default election timeout.
        report.add(&samples, &baseline, Target::AtMost(1.0));
        clear(ns).await
    });
}

pub fn idle(report: &mut Report) {
    Journey::alone().run(async |ns| {
        let etcd = ns.cluster("db", durable(3)).await?;
        etcd.idle().await?;
        let to_create = Samples::fixed("Creating it", "writes", ns.writes_since(ns.created).await?.len() as f64);
        let since = Timestamp::now();
        sleep(IDLE_SPAN).await;
        let writes = ns.writes_since(since).await?.len() as f64;
        let samples = Samples::fixed("API writes for a settled cluster in 20 s", "writes", writes);
        report.add(&samples, &to_create, Target::AtMost(0.0));
        clear(ns).await
    });
}
