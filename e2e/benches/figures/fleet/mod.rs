//! A thousand clusters: the real operator and a real API server, with simulated members.

mod members;
mod plane;

use std::{sync::atomic::Ordering::Relaxed, time::Duration};

use anyhow::{Context, Result, ensure};
use futures::{StreamExt, TryStreamExt, stream};
use k8s_openapi::api::core::v1::Namespace;
use kube::{Api, api::Patch};
use members::{Members, SIZE};
use plane::Plane;
use quorate_core::api::{Condition, EtcdCluster};
use quorate_e2e::{ETCD, Journey, PATIENCE, eventually, holds};
use serde_json::{from_value, json};
use tokio::time::{Instant, sleep, timeout};

use crate::{
    cluster::seconds,
    report::{Report, Samples, Target},
};

const CLUSTERS: usize = 1000;
const TO_A_NAMESPACE: usize = 10;
const SCRAPE_PERIOD: Duration = Duration::from_secs(30);

struct Fleet {
    plane: Plane,
    members: Members,
}

pub fn thousand(report: &mut Report) {
    Journey::alone().run(async |ns| {
        // Three sockets for each member.
        rlimit::increase_nofile_limit(u64::MAX)?;
        let fleet = Fleet { plane: Plane::start(&ns.testbed).await?, members: Members::default() };
        tokio::select! {
            outcome = fleet.measure(report) => outcome,
            outcome = fleet.members.run(&fleet.plane.client) => outcome.context("the simulated members"),
        }
    });
}

fn name(number: usize) -> String {
    format!("db-{number}")
}

fn namespace(number: usize) -> String {
    format!("team-{}", number / TO_A_NAMESPACE)
}

impl Fleet {
    async fn measure(&self, report: &mut Report) -> Result<()> {
        let operator = self.plane.operator()?;
        let process = &operator.process;
        for number in (0..CLUSTERS).step_by(TO_A_NAMESPACE) {
            let namespace: Namespace = from_value(json!({"metadata": {"name": namespace(number)}}))?;
            Api::all(self.plane.client.clone()).create(&Default::default(), &namespace).await?;
        }
        self.create(0).await?;
        let cpu_of_one = Samples::fixed("One cluster", "millicores", process.millicores(SCRAPE_PERIOD / 3).await?);
        let memory_of_one = Samples::fixed("One cluster", "MiB", process.peak_mib()?);
        let alone = Samples::fixed("Alone", "s", self.notice(0).await?);

        let (start, before) = (Instant::now(), self.plane.requests().await?);
        stream::iter(1..CLUSTERS).map(|number| self.create(number)).buffer_unordered(16).try_collect::<()>().await?;
        let creation = Samples::fixed("Creating them", "s", start.elapsed().as_secs_f64().round());
        // A cluster that has just become idle is requeued sooner than it is later on.
        sleep(SCRAPE_PERIOD / 3).await;
        let created = self.plane.requests().await?;
        let scrape = async {
            for _ in 0..2 {
                ensure!(operator.available().await? == CLUSTERS, "not all are Available");
                sleep(SCRAPE_PERIOD).await;
            }
            Ok(())
        };
        let (cpu, ()) = tokio::try_join!(process.millicores(SCRAPE_PERIOD * 2), scrape)?;
        let (rested, peak) = (self.plane.requests().await?, process.peak_mib()?);
        let memory = Samples::fixed("1,000 clusters: peak memory", "MiB", peak);
        report.add(&memory, &memory_of_one, Target::AtMost(128.0));
        report.add(&Samples::fixed("CPU when settled", "millicores", cpu.round()), &cpu_of_one, Target::AtMost(100.0));
        for (what, unit, at_rest, to_create, target) in [
            ("API writes in 60 s", "writes", rested.1 - created.1, created.1 - before.1, Target::AtMost(0.0)),
            ("API reads in 60 s", "reads", rested.0 - created.0, created.0 - before.0, Target::None),
        ] {
            report.add(&Samples::fixed(what, unit, at_rest), &Samples::fixed("Creating them", unit, to_create), target);
        }
        let among = Samples::fixed("One freezes, until `Available=False`", "s", self.notice(CLUSTERS / 2).await?);
        report.add(&among, &alone, Target::Ratio(1.05));

        operator.stop().await?;
        let (operator, start) = (self.plane.operator()?, Instant::now());
        eventually("a reconcile of each", async || {
            sleep(Duration::from_millis(750)).await;
            let available = operator.available().await?;
            holds!(available == CLUSTERS, "{available} are Available")
        })
        .await?;
        let taken = Samples::fixed("A new process, until it has seen all", "s", start.elapsed().as_secs_f64());
        report.add(&taken, &creation, Target::None);
        let memory = Samples::fixed("Its peak memory", "MiB", operator.process.peak_mib()?);
        report.add(&memory, &memory_of_one, Target::AtMost(96.0));
        Ok(())
    }

    fn api(&self, number: usize) -> Api<EtcdCluster> {
        Api::namespaced(self.plane.client.clone(), &namespace(number))
    }

    async fn holds(&self, number: usize, type_: &str) -> Result<bool> {
        let status = self.api(number).get(&name(number)).await?.status.unwrap_or_default();
        Ok(Condition::find(&status.conditions, type_).is_some_and(Condition::is_true))
    }

    async fn settled(&self, number: usize) -> Result<()> {
        let what = format!("{} to settle", name(number));
        eventually(&what, async || holds!(self.holds(number, "Ready").await?, "it is not Ready")).await
    }

    async fn create(&self, number: usize) -> Result<()> {
        // Nothing provisions volumes behind this API server.
        let spec = json!({"size": SIZE, "version": ETCD, "ephemeral": true});
        let cluster = EtcdCluster::new(&name(number), from_value(spec)?);
        self.api(number).create(&Default::default(), &cluster).await?;
        self.settled(number).await
    }

    /// The seconds until status reports members that froze right after a reconcile, which is the worst moment.
    /// No kubelet helps: their pods stay Ready.
    async fn notice(&self, number: usize) -> Result<f64> {
        let cluster = self.members.of(&name(number))?;
        let listed = cluster.listed.notified();
        let touch = Patch::Merge(json!({"metadata": {"annotations": {"touched": "true"}}}));
        self.api(number).patch(&name(number), &Default::default(), &touch).await?;
        timeout(PATIENCE, listed).await?;
        sleep(Duration::from_millis(200)).await;
        cluster.is_frozen.store(true, Relaxed);
        let taken = seconds(Instant::now(), async || Ok(!self.holds(number, "Available").await?)).await?;
        cluster.is_frozen.store(false, Relaxed);
        self.settled(number).await.map(|()| taken)
    }
}
