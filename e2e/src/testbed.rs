//! The testbed that the process runs in, and the faults that it can be given.

use std::{
    env,
    net::{IpAddr, SocketAddr},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use k8s_openapi::api::core::v1::{PersistentVolumeClaim, Pod};
use kube::{
    Api, Client, Config, ResourceExt,
    api::ListParams,
    config::{KubeConfigOptions, Kubeconfig},
};

use crate::{command::against_testbed, kubectl, repository};

fn setting(name: &str) -> Result<String> {
    env::var(name).with_context(|| format!("{name} is not set: run this in the testbed, with `e2e/run journeys`"))
}

pub(crate) fn state() -> Result<PathBuf> {
    setting("TESTBED_STATE").map(PathBuf::from)
}

/// A client for exactly this kubeconfig, whatever the environment names.
pub async fn connect(kubeconfig: &Path) -> Result<Client> {
    let kubeconfig = Kubeconfig::read_from(kubeconfig)?;
    let mut config = Config::from_custom_kubeconfig(kubeconfig, &KubeConfigOptions::default()).await?;
    // A retry would hide a refused eviction.
    config.default_retry = false;
    quorate_core::kubernetes::client(&config).map_err(anyhow::Error::from_boxed)
}

/// Faults need [`Journey::alone`](crate::Journey::alone), which also undoes them afterwards.
#[derive(Clone)]
pub struct Testbed {
    /// Has every permission.
    pub client: Client,
    /// Holds the kubeconfig, the volumes and the logs.
    pub state: PathBuf,
    /// This process's own address, which pods can reach. The object stores and DNS are there too.
    pub hub: IpAddr,
    /// The cluster's DNS domain.
    pub domain: String,
}

impl Testbed {
    pub const NODES: [&str; 3] = ["n1", "n2", "n3"];

    /// Fails unless the process was started by `cluster run`.
    pub async fn connect() -> Result<Self> {
        let state = state()?;
        let client = connect(&state.join("kubeconfig")).await?;
        Ok(Self { client, state, hub: setting("TESTBED_HUB")?.parse()?, domain: setting("TESTBED_DOMAIN")? })
    }

    /// The URL of a port on the hub.
    pub fn url(&self, port: u16) -> String {
        format!("http://{}", SocketAddr::new(self.hub, port))
    }

    /// Kills all of the node's processes and takes it off the network. Its disk, page cache included, stays.
    pub async fn stop_node(&self, node: &str) -> Result<()> {
        cluster(&["stop-node", number(node)]).await
    }

    /// Drops what was written to the volumes of a stopped node's pods and never synced, as a power cut does.
    pub async fn lose_unsynced_writes(&self, node: &str) -> Result<()> {
        let on_node = ListParams::default().fields(&format!("spec.nodeName={node}"));
        for pod in Api::<Pod>::all(self.client.clone()).list(&on_node).await? {
            let claims =
                Api::<PersistentVolumeClaim>::namespaced(self.client.clone(), &pod.namespace().unwrap_or_default());
            let volumes = pod.spec.into_iter().flat_map(|spec| spec.volumes).flatten();
            for claim in volumes.filter_map(|volume| volume.persistent_volume_claim) {
                let Some(volume) = claims.get_opt(&claim.claim_name).await?.and_then(|claim| claim.spec?.volume_name)
                else {
                    continue;
                };
                let directory = self.state.join("volumes").join(volume);
                against_testbed(self.state.join("volume"), &["crash", &directory.to_string_lossy()], "").await?;
            }
        }
        Ok(())
    }

    pub async fn start_node(&self, node: &str) -> Result<()> {
        cluster(&["start-node", number(node)]).await
    }

    /// Drops all packets to and from the node. Its pods keep running.
    pub async fn cut_node(&self, node: &str) -> Result<()> {
        cluster(&["cut-node", number(node)]).await
    }

    pub async fn heal_node(&self, node: &str) -> Result<()> {
        cluster(&["heal-node", number(node)]).await
    }

    /// Stops Kubernetes' own etcd, so that API calls hang.
    pub async fn freeze_api(&self) -> Result<()> {
        cluster(&["freeze-api"]).await
    }

    /// Returns once the API answers again.
    pub async fn thaw_api(&self) -> Result<()> {
        cluster(&["thaw-api"]).await
    }

    pub async fn stop_dns(&self) -> Result<()> {
        cluster(&["stop-dns"]).await
    }

    pub async fn start_dns(&self) -> Result<()> {
        cluster(&["start-dns"]).await
    }

    /// Takes the zone labels off all nodes.
    pub async fn drop_zones(&self) -> Result<()> {
        cluster(&["drop-zones"]).await
    }

    /// Leaves no storage class as the default.
    pub async fn drop_default_class(&self) -> Result<()> {
        cluster(&["drop-default-class"]).await
    }

    /// Sends a signal (`SIGKILL`, `SIGSTOP`, `SIGCONT`) to the first container of a pod, behind the kubelet's back.
    pub async fn signal(&self, pod: &Pod, signal: &str) -> Result<()> {
        let spec = pod.spec.as_ref().context("the pod has no spec")?;
        let node = spec.node_name.as_deref().context("the pod has no node")?;
        let name = &spec.containers.first().context("the pod has no container")?.name;
        let mut statuses = pod.status.iter().flat_map(|status| status.container_statuses.iter().flatten());
        let id = statuses.find(|status| &status.name == name).and_then(|status| status.container_id.as_deref());
        let id = id.context("the container has not started")?.trim_start_matches("containerd://");
        cluster(&["signal", number(node), id, signal]).await
    }

    /// Undoes every fault above but signals, and every cordon. Returns once all nodes are ready.
    pub async fn reset(&self) -> Result<()> {
        cluster(&["reset"]).await?;
        kubectl(&[&["uncordon"], &Self::NODES[..]].concat()).await.map(drop)
    }
}

fn number(node: &str) -> &str {
    node.trim_start_matches('n')
}

async fn cluster(args: &[&str]) -> Result<()> {
    against_testbed(repository().join("e2e/testbed/cluster"), args, "").await.map(drop)
}
