//! The names, labels and owner that all objects of one cluster share.

use std::collections::BTreeMap;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::{ObjectMeta, OwnerReference};

use crate::names::{Names, label};

/// The EtcdCluster that the objects belong to.
pub struct Parent {
    pub names: Names,
    pub owner: OwnerReference,
    /// Its volume claims, which own its Secrets together with it.
    pub volumes: Vec<OwnerReference>,
}

pub(super) fn strings<const N: usize>(pairs: [(&str, &str); N]) -> BTreeMap<String, String> {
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

    pub fn member_labels(&self, member: &str, voter: bool) -> BTreeMap<String, String> {
        let mut labels = self.labels();
        labels.extend(strings([(label::MEMBER, member), (label::VOTER, if voter { "true" } else { "false" })]));
        labels
    }

    /// Makes an object, new or stored, this cluster's.
    pub(super) fn adopt(&self, metadata: &mut ObjectMeta, name: &str) {
        metadata.name = Some(name.to_owned());
        metadata.labels.get_or_insert_default().extend(self.labels());
        metadata.owner_references = Some(self.owners(metadata.owner_references.as_deref().unwrap_or_default(), true));
    }

    pub(super) fn metadata(&self, name: &str) -> ObjectMeta {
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
