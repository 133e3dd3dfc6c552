//! The operators, as their charts installed them.

use std::{
    net::{IpAddr, SocketAddr},
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use k8s_openapi::api::{
    apps::v1::Deployment,
    coordination::v1::{Lease, LeaseSpec},
    core::v1::Pod,
};
use kube::{
    Api, ResourceExt,
    api::{ListParams, Patch},
};
use serde_json::json;

use crate::{Testbed, eventually, helm};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Operator {
    Cluster,
    Backup,
    Restore,
}

impl Operator {
    pub const ALL: [Self; 3] = [Self::Cluster, Self::Backup, Self::Restore];
    /// What the image sets, for a process that runs outside a pod.
    pub const ENVIRONMENT: [(&str, &str); 1] = [("MALLOC_ARENA_MAX", "1")];

    /// The name of its binary, its chart and its release.
    pub fn name(self) -> &'static str {
        match self {
            Self::Cluster => "cluster-operator",
            Self::Backup => "backup-operator",
            Self::Restore => "restore-operator",
        }
    }

    pub fn kind(self) -> &'static str {
        match self {
            Self::Cluster => "EtcdCluster",
            Self::Backup => "EtcdBackup",
            Self::Restore => "EtcdRestore",
        }
    }

    /// The install that all tests share.
    pub fn install(self, testbed: &Testbed) -> Install {
        Install { operator: self, namespace: Install::NAMESPACE.into(), testbed: testbed.clone() }
    }
}

/// One release of an operator's chart.
#[derive(Clone)]
pub struct Install {
    pub operator: Operator,
    pub namespace: String,
    pub testbed: Testbed,
}

/// An operator's pod, as it was when listed.
#[derive(Clone)]
pub struct Replica {
    pub name: String,
    pub node: String,
    pub ip: IpAddr,
    pub restarts: i32,
    pub pod: Pod,
}

impl Install {
    /// Where `just deploy` puts the operators.
    pub const NAMESPACE: &str = "quorate-system";

    /// The name of its Deployment, ServiceAccount and Lease.
    pub fn name(&self) -> String {
        format!("quorate-{}", self.operator.name())
    }

    /// What `status.managedBy` calls it.
    pub fn claim(&self) -> String {
        format!("{}/{}", self.namespace, self.name())
    }

    pub fn pods(&self) -> Api<Pod> {
        Api::namespaced(self.testbed.client.clone(), &self.namespace)
    }

    pub fn leases(&self) -> Api<Lease> {
        Api::namespaced(self.testbed.client.clone(), &self.namespace)
    }

    /// Installs the chart as `just deploy` does, with further arguments for Helm, and waits for a holder.
    pub async fn deploy(&self, args: &[&str]) -> Result<()> {
        let (release, chart) = (self.operator.name(), format!("charts/{}", self.operator.name()));
        let install = ["install", release, &chart, "--namespace", &self.namespace, "--values=e2e/values.yaml"];
        helm(&[&install, args].concat()).await?;
        self.scale(1).await.map(drop)
    }

    /// Returns once its pods are gone.
    pub async fn uninstall(&self) -> Result<()> {
        helm(&["uninstall", self.operator.name(), "--namespace", &self.namespace]).await?;
        eventually(&format!("the pods of {} to go", self.name()), async || {
            let left: Vec<_> = self.replicas().await?.into_iter().map(|replica| replica.name).collect();
            ensure!(left.is_empty(), "{left:?} are left");
            Ok(())
        })
        .await
    }

    /// Back to one replica, installed again if need be.
    pub(crate) async fn restore(&self) -> Result<()> {
        if self.exists().await? { self.scale(1).await.map(drop) } else { self.deploy(&[]).await }
    }

    pub(crate) async fn exists(&self) -> Result<bool> {
        Ok(self.deployments().get_opt(&self.name()).await?.is_some())
    }

    fn deployments(&self) -> Api<Deployment> {
        Api::namespaced(self.testbed.client.clone(), &self.namespace)
    }

    pub async fn lease(&self) -> Result<LeaseSpec> {
        Ok(self.leases().get(&self.name()).await?.spec.unwrap_or_default())
    }

    /// Its pods that have an address, those being deleted included.
    pub async fn replicas(&self) -> Result<Vec<Replica>> {
        let ours = ListParams::default().labels(&format!("app.kubernetes.io/name={}", self.operator.name()));
        Ok(self.pods().list(&ours).await?.into_iter().filter_map(Replica::of).collect())
    }

    /// Waits for a replica that is not being deleted, that the Lease names, and that itself says it holds it.
    pub async fn holder(&self) -> Result<Replica> {
        eventually(&format!("a holder of {}", self.name()), async || {
            let named = self.lease().await?.holder_identity.unwrap_or_default();
            let holder = self.replicas().await?.into_iter().find(|replica| replica.identity() == named);
            let holder = holder.with_context(|| format!("the Lease names {named:?}, which is no running pod"))?;
            ensure!(holder.pod.metadata.deletion_timestamp.is_none(), "{} is being deleted", holder.name);
            ensure!(holder.metric("quorate_lease_held").await? == 1.0, "{} says that it stands by", holder.name);
            Ok(holder)
        })
        .await
    }

    /// Waits for exactly this many pods, all ready, and for one of them to hold the lease.
    pub async fn scale(&self, replicas: usize) -> Result<Vec<Replica>> {
        self.deployments()
            .patch_scale(&self.name(), &Default::default(), &Patch::Merge(json!({"spec": {"replicas": replicas}})))
            .await?;
        let found = eventually(&format!("{replicas} ready replicas of {}", self.name()), async || {
            let found = self.replicas().await?;
            let seen: Vec<_> = found.iter().map(|replica| (&replica.name, replica.ready())).collect();
            ensure!(found.len() == replicas && found.iter().all(Replica::ready), "(pod, ready): {seen:?}");
            Ok(found)
        })
        .await?;
        if replicas > 0 {
            self.holder().await?;
        }
        Ok(found)
    }

    /// Deletes a pod with its usual grace period, and does not wait.
    pub async fn delete(&self, replica: &Replica) -> Result<()> {
        self.pods().delete(&replica.name, &Default::default()).await?;
        Ok(())
    }

    /// Kills the process outright. The kubelet restarts it in the same pod: at once the first time, then after 10 s.
    pub async fn kill(&self, replica: &Replica) -> Result<()> {
        self.testbed.signal(&replica.pod, "SIGKILL").await
    }
}

impl Replica {
    fn of(pod: Pod) -> Option<Self> {
        let status = pod.status.as_ref()?;
        Some(Self {
            name: pod.name_any(),
            node: pod.spec.as_ref()?.node_name.clone()?,
            ip: status.pod_ip.as_ref()?.parse().ok()?,
            restarts: status.container_statuses.iter().flatten().map(|container| container.restart_count).sum(),
            pod,
        })
    }

    /// What the Lease calls it.
    pub fn identity(&self) -> String {
        format!("{}_{}", self.name, self.pod.uid().unwrap_or_default())
    }

    /// Ready, and not being deleted.
    pub fn ready(&self) -> bool {
        let mut conditions = self.pod.status.iter().flat_map(|status| status.conditions.iter().flatten());
        self.pod.metadata.deletion_timestamp.is_none() && conditions.any(|c| c.type_ == "Ready" && c.status == "True")
    }

    /// Fetches a path such as `/healthz`, and fails unless it is served. Does not need the API.
    pub async fn get(&self, path: &str) -> Result<String> {
        let client = reqwest::Client::builder().timeout(Duration::from_secs(10)).build()?;
        let response = client.get(format!("http://{}{path}", SocketAddr::new(self.ip, 8080))).send().await?;
        Ok(response.error_for_status()?.text().await?)
    }

    /// The sum of a metric over its labels, or one series of it: `quorate_reconciles_total{result="error"}`.
    pub async fn metric(&self, name: &str) -> Result<f64> {
        self.scrape(name).await?.with_context(|| format!("{} has no metric {name}", self.name))
    }

    /// Like [`metric`](Self::metric), for a counter with labels: it is absent until it first counts.
    pub async fn count(&self, name: &str) -> Result<f64> {
        Ok(self.scrape(name).await?.unwrap_or_default())
    }

    async fn scrape(&self, name: &str) -> Result<Option<f64>> {
        let mut sum = None;
        for rest in self.get("/metrics").await?.lines().filter_map(|line| line.strip_prefix(name)) {
            if rest.starts_with([' ', '{']) {
                *sum.get_or_insert(0.0) += rest.rsplit(' ').next().unwrap_or(rest).parse::<f64>()?;
            }
        }
        Ok(sum)
    }
}
