//! Builds the Kubernetes objects of a cluster.

use std::collections::BTreeMap;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::{ObjectMeta, OwnerReference};

use crate::names::{Names, label};

pub mod children;
pub mod flags;
pub mod inherited;
pub mod network_policy;
pub mod pod;
mod seed;
pub mod volume;

/// The EtcdCluster that the objects belong to.
pub struct Parent {
    pub names: Names,
    pub owner: OwnerReference,
    /// Its volume claims, which own its Secrets together with it.
    pub volumes: Vec<OwnerReference>,
}

pub fn strings<const N: usize>(pairs: [(&str, &str); N]) -> BTreeMap<String, String> {
    pairs.into_iter().map(|(key, value)| (key.to_owned(), value.to_owned())).collect()
}

impl Parent {
    pub fn selector(&self) -> BTreeMap<String, String> {
        strings([(label::APP, "etcd"), (label::CLUSTER, &self.names.cluster)])
    }

    /// None of the EtcdCluster's own labels: a GitOps tool would take its tracking label as a licence to prune.
    pub fn labels(&self) -> BTreeMap<String, String> {
        let mut labels = self.selector();
        labels.insert(label::PART_OF.to_owned(), self.names.cluster.clone());
        labels
    }

    fn metadata(&self, name: &str) -> ObjectMeta {
        ObjectMeta {
            name: Some(name.to_owned()),
            namespace: Some(self.names.namespace.clone()),
            labels: Some(self.labels()),
            owner_references: Some(vec![self.owner.clone()]),
            ..ObjectMeta::default()
        }
    }

    /// The given owners with this cluster, or without it, in place of any EtcdCluster among them.
    pub fn owners(&self, existing: &[OwnerReference], owned: bool) -> Vec<OwnerReference> {
        let others = existing.iter().filter(|owner| owner.kind != self.owner.kind).cloned();
        // That of coreos/etcd-operator is good as it is.
        let ours = existing.iter().find(|owner| owner.uid == self.owner.uid).unwrap_or(&self.owner);
        owned.then(|| ours.clone()).into_iter().chain(others).collect()
    }
}
