//! What the operators cost with real clusters, and beside objects that are not theirs.

use std::time::Duration;

use anyhow::{Context, Result};
use futures::{StreamExt, TryStreamExt, future::try_join_all, stream};
use k8s_openapi::api::core::v1::{Pod, Secret};
use kube::api::ListParams;
use quorate_e2e::{Install, Journey, Namespace, Operator, Store, condition, durable, holds, within};
use serde_json::{from_value, json};
use tokio::time::sleep;

use crate::{
    cluster::clear,
    process::Process,
    report::{Report, Samples, Target},
};

/// A multiple of the requeue interval of a settled cluster.
const SPAN: Duration = Duration::from_secs(20);
const FOREIGN: usize = 1000;

/// Restarts the operator, so that it holds no memory from an earlier section.
pub async fn restarted(install: &Install) -> Result<Process> {
    install.scale(0).await?;
    Process::of(&install.scale(1).await?.first().context("no replica")?.pod)
}

/// Returns once all of these are settled, and with that Available.
async fn grow(ns: &Namespace, numbers: std::ops::Range<usize>) -> Result<()> {
    let create = async |number| {
        let etcd = ns.etcd(&format!("db-{number}"));
        etcd.apply(json!({}), durable(3)).await?;
        etcd.says("Ready", "Settled", "").await.map(drop)
    };
    // More at once would only starve each other's elections.
    stream::iter(numbers).map(create).buffer_unordered(4).try_collect().await
}

pub fn memory(report: &mut Report) {
    Journey::alone().run(async |ns| {
        let installs = Operator::ALL.map(|operator| ns.operator(operator));
        let processes = try_join_all(installs.iter().map(restarted)).await?;
        let resident = || processes.iter().map(Process::resident_mib).collect::<Result<Vec<_>>>();
        let idle = resident()?;

        let (bucket, ()) = tokio::try_join!(ns.bucket(Store::S3), grow(ns, 0..3))?;
        for name in ["db-0", "db-1", "db-2"] {
            let mut schedule = bucket.backup_spec(name, &[ns.etcd(name).url()]);
            schedule["backupPolicy"] = json!({"backupIntervalInSecond": 3600});
            ns.put("EtcdBackup", name, schedule).await?;
            ns.succeeded("EtcdBackup", name).await?;
        }
        ns.put("EtcdRestore", "db-0", json!({"etcdCluster": {"name": "db-0"}, "etcdBackup": {"name": "db-0"}})).await?;
        ns.succeeded("EtcdRestore", "db-0").await?;
        ns.etcd("db-0").settled().await?;
        let working = resident()?;
        let names = ["Cluster operator, 3 clusters", "Backup operator, 3 schedules", "Restore operator, 1 restore"];
        for ((name, working), idle) in names.into_iter().zip(&working).zip(idle) {
            let (measured, baseline) = (Samples::fixed(name, "MiB", *working), Samples::fixed("Idle", "MiB", idle));
            report.add(&measured, &baseline, Target::AtMost(20.0));
        }

        // Also measure after a restart, since the initial list is what would load them all.
        add_foreign(ns).await?;
        let beside = resident()?.iter().sum();
        let before = Samples::fixed("Without them", "MiB", working.iter().sum());
        let measured = Samples::fixed("All three, after 1,000 foreign pods and Secrets", "MiB", beside);
        report.add(&measured, &before, Target::Ratio(1.05));
        let processes = try_join_all(installs.iter().map(restarted)).await?;
        sleep(SPAN / 4).await;
        let peak = processes.iter().map(Process::peak_mib).sum::<Result<_>>()?;
        report.add(&Samples::fixed("Their peaks when started among those", "MiB", peak), &before, Target::Ratio(1.05));

        let foreign = ListParams::default().labels("foreign");
        ns.api::<Pod>().delete_collection(&Default::default(), &foreign).await?;
        ns.api::<Secret>().delete_collection(&Default::default(), &foreign).await?;
        clear(ns).await
    });
}

/// 16 kB each, so an operator that cached them would grow by 32 MB. The pods are never scheduled.
async fn add_foreign(ns: &Namespace) -> Result<()> {
    let (padding, options) = ("x".repeat(16_000), Default::default());
    let metadata = json!({"generateName": "foreign-", "labels": {"foreign": ""}, "annotations": {"padding": padding}});
    let secret: Secret = from_value(json!({"metadata": metadata}))?;
    let pod: Pod = from_value(json!({"metadata": metadata, "spec": {
        "schedulerName": "none",
        "securityContext": {"runAsNonRoot": true, "seccompProfile": {"type": "RuntimeDefault"}},
        "containers": [{
            "name": "app",
            "image": "local.test/busybox:1",
            "securityContext": {"allowPrivilegeEscalation": false, "capabilities": {"drop": ["ALL"]}},
        }],
    }}))?;
    let create = async |_| {
        ns.api::<Pod>().create(&options, &pod).await?;
        ns.api::<Secret>().create(&options, &secret).await.map(drop)
    };
    Ok(stream::iter(0..FOREIGN).map(create).buffer_unordered(8).try_collect().await?)
}

pub fn thirty(report: &mut Report) {
    Journey::alone().run(async |ns| {
        let operator = restarted(&ns.operator(Operator::Cluster)).await?;
        grow(ns, 0..3).await?;
        let few = (operator.millicores(SPAN).await? / 3.0, operator.resident_mib()? / 3.0);
        grow(ns, 3..30).await?;
        let many = (operator.millicores(SPAN).await? / 30.0, operator.resident_mib()? / 30.0);

        let all = ns.objects("EtcdCluster").list(&Default::default()).await?;
        let available =
            all.iter().filter(|cluster| condition(&cluster.data["status"], "Available")["status"] == "True").count();
        let measured = Samples::fixed("30 real clusters: not Available", "clusters", 30.0 - available as f64);
        report.add(&measured, &Samples::fixed("Available", "clusters", available as f64), Target::AtMost(0.0));
        for (what, unit, many, few) in
            [("CPU for each of 30", "millicores", many.0, few.0), ("Memory for each of 30", "MiB", many.1, few.1)]
        {
            report.add(&Samples::fixed(what, unit, many), &Samples::fixed("Of 3", unit, few), Target::Ratio(1.0));
        }
        clear(ns).await?;
        // Wait, or the kubelets would still be deleting pods during the next section.
        let is_clean = async || holds!(ns.kubectl(&["get", "pvc", "--output=name"]).await?.is_empty(), "some are left");
        within(SPAN * 6, "the claims to go", is_clean).await
    });
}
