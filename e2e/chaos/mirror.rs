//! Watched copies of objects. Clients and checks read these, and so go on while the API server hangs.

use std::fmt::Debug;

use anyhow::Result;
use futures::StreamExt;
use k8s_openapi::api::{
    coordination::v1::Lease,
    core::v1::{Pod, Secret},
};
use kube::{
    Api, Resource,
    runtime::{WatchStreamExt, reflector, reflector::Store, watcher},
};
use quorate_core::api::EtcdCluster;
use quorate_e2e::{Namespace, Operator};
use serde::de::DeserializeOwned;

#[derive(Clone)]
pub struct Mirror {
    pub clusters: Store<EtcdCluster>,
    pub pods: Store<Pod>,
    pub secrets: Store<Secret>,
    pub leases: Store<Lease>,
}

impl Mirror {
    pub async fn start(ns: &Namespace) -> Result<Self> {
        Ok(Self {
            clusters: follow(ns.api()).await?,
            pods: follow(ns.api()).await?,
            secrets: follow(ns.api()).await?,
            leases: follow(ns.operator(Operator::Cluster).leases()).await?,
        })
    }

    /// Those that have exited, and that a kubelet will start again.
    pub fn backed_off_containers(&self) -> usize {
        let pods = self.pods.state();
        let live = pods.iter().filter(|pod| pod.metadata.deletion_timestamp.is_none());
        let running =
            live.filter_map(|pod| pod.status.as_ref().filter(|status| status.phase.as_deref() == Some("Running")));
        let containers = running.flat_map(|status| status.container_statuses.iter().flatten());
        containers.filter(|container| container.state.as_ref().is_some_and(|state| state.running.is_none())).count()
    }
}

async fn follow<K>(api: Api<K>) -> Result<Store<K>>
where
    K: Resource<DynamicType = ()> + Clone + Debug + DeserializeOwned + Send + Sync + 'static,
{
    let (store, writer) = reflector::store();
    tokio::spawn(watcher(api, Default::default()).default_backoff().reflect(writer).count());
    store.wait_until_ready().await?;
    Ok(store)
}
