//! Reads everything that the plan depends on.

use futures::{StreamExt, stream, stream::BoxStream};
use k8s_openapi::api::core::v1::Pod;
use kube::{
    Api, Client, ResourceExt,
    api::{ListParams, PartialObjectMeta},
    core::DeserializeGuard,
};
use quorate_core::{
    api::{EtcdCluster, EtcdRestore, EtcdRestoreStatus, Survivor},
    controller::{ObjectKey, changes},
    runtime::Operator,
};

use crate::donor::{self, Blueprint, Donor};

pub struct World {
    pub restore: EtcdRestore,
    pub status: EtcdRestoreStatus,
    /// The identity that the spec has now. The status may still be about an earlier one.
    pub id: String,
    pub target: Target,
    /// The other restores of the same cluster.
    pub rivals: Vec<EtcdRestore>,
    /// The donor of the identity in the status.
    pub donor: Donor,
}

impl World {
    pub fn cluster(&self) -> Option<&EtcdCluster> {
        match &self.target {
            Target::Present(cluster) => Some(cluster),
            _ => None,
        }
    }

    /// Whether the spec has changed since the last pass. That ends a back-off.
    pub fn is_edited(&self) -> bool {
        self.status.observed_generation != self.restore.metadata.generation
    }

    pub fn blueprint(&self) -> Blueprint<'_> {
        Blueprint { spec: &self.restore.spec, source: self.status.source.as_ref(), cluster: self.cluster() }
    }

    /// The cluster's answer to this object's request for a survivor.
    pub fn survivor(&self) -> Option<&Survivor> {
        let answer = self.cluster()?.status.as_ref()?.survivor.as_ref()?;
        (self.restore.metadata.uid.as_ref() == Some(&answer.uid)).then_some(answer)
    }
}

pub enum Target {
    /// Also if its kind is not installed, or it is being deleted. A drill has no other.
    Missing,
    Unreadable(String),
    Present(Box<EtcdCluster>),
}

pub async fn observe(client: &Client, restore: EtcdRestore, id: String) -> Result<World, kube::Error> {
    let namespace = restore.namespace().unwrap_or_default();
    let status = restore.status.clone().unwrap_or_default();
    let donor = Donor::named(&restore, status.id.as_ref().unwrap_or(&id)).observe(client).await?;
    let Some(name) = restore.spec.cluster_name() else {
        return Ok(World { restore, status, id, target: Target::Missing, rivals: Vec::new(), donor });
    };

    let restores = Api::<DeserializeGuard<EtcdRestore>>::namespaced(client.clone(), &namespace);
    let all = restores.list(&ListParams::default()).await?.into_iter().filter_map(|guard| guard.0.ok());
    let all = all.filter(|it| it.metadata.deletion_timestamp.is_none());
    let rivals =
        all.filter(|it| it.uid() != restore.uid() && it.spec.etcd_cluster == restore.spec.etcd_cluster).collect();

    let clusters = Api::<DeserializeGuard<EtcdCluster>>::namespaced(client.clone(), &namespace);
    let target = match clusters.get(name).await {
        Ok(DeserializeGuard(Ok(cluster))) if cluster.metadata.deletion_timestamp.is_some() => Target::Missing,
        Ok(DeserializeGuard(Ok(cluster))) => Target::Present(Box::new(cluster)),
        Ok(DeserializeGuard(Err(invalid))) => Target::Unreadable(invalid.error),
        Err(kube::Error::Api(status)) if status.is_not_found() => Target::Missing,
        Err(error) => return Err(error),
    };
    Ok(World { restore, status, id, target, rivals, donor })
}

/// A restore is looked at as soon as its donor's pod changes, or the cluster that has taken it up.
pub fn triggers(operator: &Operator) -> BoxStream<'static, ObjectKey> {
    let pods = changes(operator, donor::LABEL, |pod: &PartialObjectMeta<Pod>| {
        Some(ObjectKey { namespace: pod.namespace()?, name: pod.owner_references().first()?.name.clone() })
    });
    let clusters = changes(operator, "", |cluster: &DeserializeGuard<EtcdCluster>| {
        let cluster = cluster.0.as_ref().ok()?;
        Some(ObjectKey {
            namespace: cluster.namespace()?,
            name: cluster.status.as_ref()?.restore.as_ref()?.name.clone(),
        })
    });
    stream::select(pods, clusters).boxed()
}
