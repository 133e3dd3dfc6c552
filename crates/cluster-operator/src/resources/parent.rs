//! The names, labels and owner that all objects of one cluster share.

use std::collections::BTreeMap;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::{ObjectMeta, OwnerReference};

use kube::{Resource, ResourceExt};
use quorate_core::api::EtcdCluster;

use crate::{
    names::{Names, label},
    settings::{
        Metadata,
        access::{self, ClientService},
    },
};

/// The EtcdCluster that the objects belong to.
pub struct Parent {
    pub names: Names,
    pub owner: OwnerReference,
    /// Its volume claims, which own its Secrets together with it.
    pub volumes: Vec<OwnerReference>,
    /// Whether the quorum of a joined source may rest on the members. Nothing is owned then, because a deletion in the
    /// foreground would stop them before they have left.
    pub is_joined: bool,
    /// The peer URLs of that source's members.
    pub(super) source_peers: Vec<String>,
    /// Each is `None` while the spec's is refused, and the objects then stay as they are.
    pub(super) service: Option<ClientService>,
    pub(super) claims: Option<Metadata>,
}

pub(super) fn strings<const N: usize>(pairs: [(&str, &str); N]) -> BTreeMap<String, String> {
    pairs.into_iter().map(|(key, value)| (key.to_owned(), value.to_owned())).collect()
}

impl Parent {
    /// `None` for an object that the API has not stored.
    pub fn of(cluster: &EtcdCluster) -> Option<Self> {
        let join = cluster.status.iter().flat_map(|status| &status.join).filter(|_| cluster.is_joined());
        Some(Self {
            names: Names { cluster: cluster.name_any(), namespace: cluster.namespace()? },
            // A foreground deletion then waits for the pods.
            owner: OwnerReference { block_owner_deletion: Some(true), ..cluster.controller_owner_ref(&())? },
            volumes: Vec::new(),
            is_joined: cluster.is_joined(),
            source_peers: join.flat_map(|join| &join.members).flat_map(|member| member.peer_urls.clone()).collect(),
            service: access::client_service(&cluster.spec, &cluster.defaults()).ok(),
            claims: Metadata::of_claims(&cluster.spec).ok(),
        })
    }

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
        metadata.owner_references.take_if(|owners| owners.is_empty());
    }

    pub(super) fn metadata(&self, name: &str) -> ObjectMeta {
        ObjectMeta {
            name: Some(name.to_owned()),
            namespace: Some(self.names.namespace.clone()),
            labels: Some(self.labels()),
            owner_references: Some(self.owners(&[], true)),
            ..ObjectMeta::default()
        }
    }

    /// The given owners with this cluster, or without it, in place of any EtcdCluster among them.
    pub fn owners(&self, existing: &[OwnerReference], owned: bool) -> Vec<OwnerReference> {
        let others = existing.iter().filter(|owner| owner.kind != self.owner.kind).cloned();
        // That of coreos/etcd-operator is good as it is.
        let ours = existing.iter().find(|owner| owner.uid == self.owner.uid).unwrap_or(&self.owner);
        (owned && !self.is_joined).then(|| ours.clone()).into_iter().chain(others).collect()
    }
}
