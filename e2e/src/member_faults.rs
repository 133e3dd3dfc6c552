//! Faults of one cluster's members that do not affect other namespaces.

use std::time::Duration;

use anyhow::{Result, ensure};
use k8s_openapi::api::core::v1::Pod;
use kube::{
    ResourceExt,
    api::{DeleteParams, EvictParams},
};
use serde_json::{Value, json};
use tokio::time::timeout;

use crate::{Etcd, eventually};

/// A pod whose anti-affinity keeps the scheduler from placing members.
pub struct Hold {
    etcd: Etcd,
    pod: String,
    node: String,
}

impl Hold {
    /// Also places the pods that were held: the scheduler would take five minutes to look at them again.
    pub async fn release(self) -> Result<()> {
        let pods = self.etcd.namespace.api::<Pod>();
        pods.delete(&self.pod, &DeleteParams::default().grace_period(0)).await?;
        let is_pending = |pod: &&Pod| pod.spec.as_ref().is_some_and(|spec| spec.node_name.is_none());
        for name in self.etcd.pods().await?.iter().filter(is_pending).map(Pod::name_any) {
            let binding = json!({"metadata": {"name": name}, "target": {"kind": "Node", "name": self.node}});
            match pods.create_subresource::<_, Value>("binding", &name, &Default::default(), &binding).await {
                Err(kube::Error::Api(status)) if status.is_conflict() => {}
                outcome => drop(outcome?),
            }
        }
        Ok(())
    }
}

impl Etcd {
    /// Makes every new pod unschedulable, but for those of these members.
    pub async fn hold_all_but(&self, members: &[String]) -> Result<Hold> {
        self.hold("kubernetes.io/os", "n1", members).await
    }

    /// Keeps new pods off one node.
    pub async fn hold_off(&self, node: &str) -> Result<Hold> {
        self.hold("kubernetes.io/hostname", node, &[]).await
    }

    async fn hold(&self, topology: &str, node: &str, spared: &[String]) -> Result<Hold> {
        let name = format!("hold-{:04x}", rand::random::<u16>());
        let others = json!({"key": "etcd_node", "operator": "NotIn", "values": ([spared, &["none".into()]].concat())});
        let selector = json!({"matchLabels": {"etcd_cluster": self.name}, "matchExpressions": [others]});
        let apart = json!([{"topologyKey": topology, "labelSelector": selector}]);
        let pod = json!({"metadata": {"name": name}, "spec": {
            "nodeName": node,
            "affinity": {"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": apart}},
            "terminationGracePeriodSeconds": 0,
            "securityContext": self.namespace.security_context(),
            "containers": [{
                "name": "idle",
                "image": "local.test/busybox:1",
                "securityContext": {"allowPrivilegeEscalation": false, "capabilities": {"drop": ["ALL"]}},
            }],
        }});
        self.namespace.api::<Pod>().create(&Default::default(), &serde_json::from_value(pod)?).await?;
        Ok(Hold { etcd: self.clone(), pod: name, node: node.into() })
    }

    /// Sends `SIGKILL`, `SIGSTOP` or `SIGCONT` to a member's etcd.
    pub async fn signal(&self, member: &str, signal: &str) -> Result<()> {
        self.namespace.testbed.signal(&self.pod(member).await?, signal).await
    }

    /// Freezes a member, runs `damage` on its data directory, and kills it. The kubelet starts it again.
    pub async fn damage(&self, member: &str, damage: fn(&std::path::Path) -> std::io::Result<()>) -> Result<()> {
        let (testbed, pod) = (&self.namespace.testbed, self.pod(member).await?);
        let directory = self.namespace.claim_directory(member).await?.join("data");
        testbed.signal(&pod, "SIGSTOP").await?;
        let damaged = damage(&directory);
        testbed.signal(&pod, "SIGKILL").await?;
        Ok(damaged?)
    }

    /// Fills a member's volume, and writes until its etcd has used up the blocks that it already held, and exits.
    pub async fn run_out_of_disk(&self, member: &str) -> Result<()> {
        self.namespace.fill_volume(member).await?;
        eventually(&format!("{member} to exit"), async || {
            let key = format!("/growth/{:08x}", rand::random::<u32>());
            // The write that ends it may get no answer.
            let put = timeout(Duration::from_secs(1), self.put(&key, &"x".repeat(512 << 10))).await;
            let containers = json!(self.pod(member).await?)["status"]["containerStatuses"].to_string();
            ensure!(containers.contains("terminated"), "it runs, and the last write gave {put:?}");
            Ok(())
        })
        .await
    }

    /// Deletes a member's pod, and waits until that pod is gone.
    pub async fn delete_pod(&self, member: &str) -> Result<()> {
        let (pods, old) = (self.namespace.api::<Pod>(), self.pod(member).await?.metadata.uid);
        pods.delete(member, &Default::default()).await?;
        eventually(&format!("the pod of {member} to go"), async || {
            ensure!(pods.get_opt(member).await?.is_none_or(|pod| pod.metadata.uid != old), "it is there");
            Ok(())
        })
        .await
    }

    /// Asks for an eviction, as a drain does. Returns whether the disruption budget allowed it.
    pub async fn evict(&self, member: &str) -> Result<bool> {
        match self.namespace.api::<Pod>().evict(member, &EvictParams::default()).await {
            Ok(_) => Ok(true),
            Err(kube::Error::Api(status)) if status.code == 429 => Ok(false),
            Err(error) => Err(error.into()),
        }
    }
}
