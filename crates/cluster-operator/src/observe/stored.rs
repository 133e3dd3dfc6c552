//! Reads the Kubernetes objects of one cluster.

use std::{collections::BTreeMap, net::IpAddr};

use k8s_openapi::api::{
    core::v1::{ConfigMap, PersistentVolumeClaim, Pod, Service},
    networking::v1::NetworkPolicy,
    policy::v1::PodDisruptionBudget,
};
use kube::{Api, Client, ResourceExt, api::ListParams};
use quorate_core::{api::EtcdCluster, controller::Kind};

use crate::names::{Names, label};

/// Writes build on these, and so carry their resourceVersions.
pub struct Stored {
    pub pods: BTreeMap<String, Pod>,
    pub volumes: BTreeMap<String, PersistentVolumeClaim>,
    pub client_service: Option<Service>,
    pub peer_service: Option<Service>,
    pub join_list: Option<ConfigMap>,
    pub budget: Option<PodDisruptionBudget>,
    pub network_policy: Option<NetworkPolicy>,
}

impl Stored {
    pub(super) async fn read(client: &Client, names: &Names, cluster: &EtcdCluster) -> Result<Self, kube::Error> {
        let mut selectors = vec![format!("{}={}", label::PART_OF, names.cluster)];
        // Before a bootstrap, anything that the cluster's Services would select counts, whoever made it.
        if cluster.status.as_ref().is_none_or(|status| status.members.details.is_empty()) {
            selectors.push(names.selector());
        }
        let (pods, volumes, client_service, peer_service, join_list, budget, network_policy) = tokio::try_join!(
            list(client, names, &selectors),
            list(client, names, &selectors),
            get(client, names, names.client_service()),
            get(client, names, names.cluster.clone()),
            get(client, names, names.join_list()),
            get(client, names, names.cluster.clone()),
            get(client, names, names.network_policy()),
        )?;
        Ok(Self { pods, volumes, client_service, peer_service, join_list, budget, network_policy })
    }

    pub fn address(&self, pod: &str) -> Option<IpAddr> {
        self.pods.get(pod)?.status.as_ref()?.pod_ip.as_ref()?.parse().ok()
    }
}

async fn get<K: Kind>(client: &Client, names: &Names, name: String) -> Result<Option<K>, kube::Error> {
    Api::namespaced(client.clone(), &names.namespace).get_opt(&name).await
}

async fn list<K: Kind>(
    client: &Client,
    names: &Names,
    selectors: &[String],
) -> Result<BTreeMap<String, K>, kube::Error> {
    let (api, mut found) = (Api::<K>::namespaced(client.clone(), &names.namespace), BTreeMap::new());
    for selector in selectors {
        let list = api.list(&ListParams::default().labels(selector)).await?;
        found.extend(list.into_iter().map(|object| (object.name_any(), object)));
    }
    Ok(found)
}

/// All readable objects of a kind in the namespace, or none if it is not installed. `None` if the list failed.
pub(super) async fn list_all<K: Kind>(client: &Client, names: &Names) -> Option<Vec<K>> {
    match quorate_core::listing::valid(&Api::namespaced(client.clone(), &names.namespace), |_| true).await {
        Ok(list) => Some(list),
        Err(kube::Error::Api(status)) if status.is_not_found() => Some(Vec::new()),
        Err(error) => {
            tracing::warn!(%error, kind = %K::kind(&()), "cannot list");
            None
        }
    }
}
