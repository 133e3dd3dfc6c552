//! A donor's name, addresses and metadata, and its Service.

use std::{collections::BTreeMap, net::SocketAddr};

use k8s_openapi::{
    api::core::v1::{Pod, Secret, Service, ServicePort, ServiceSpec},
    apimachinery::pkg::apis::meta::v1::{ObjectMeta, OwnerReference},
};
use kube::{Resource, ResourceExt};
use quorate_core::{api::EtcdRestore, etcd::ClientTls};

use super::{protocol::CLIENT_PORT, tls};
use crate::identity;

/// Selects one donor's pod. A donor has none of the cluster's labels, so that it is in none of the cluster's Services.
pub const LABEL: &str = "etcd.database.coreos.com/donor";

/// The donor of one identity of one EtcdRestore, and those of its objects that exist.
#[derive(Clone, Default)]
pub struct Donor {
    pub name: String,
    pub namespace: String,
    owner: Option<OwnerReference>,
    pub pod: Option<Pod>,
    pub service: Option<Service>,
    pub secret: Option<Secret>,
}

impl Donor {
    pub fn named(restore: &EtcdRestore, id: &str) -> Self {
        // A Service's name is stricter than an EtcdRestore's: no dots, a letter first, and at most 63 characters.
        let readable: String = restore.name_any().replace('.', "-").chars().take(40).collect();
        let unique = identity::hash(&[&restore.uid().unwrap_or_default(), id]);
        Self {
            name: format!("donor-{readable}-{}", &unique[..10]),
            namespace: restore.namespace().unwrap_or_default(),
            // Without blockOwnerDeletion, which would need permission to update the owner's finalizers.
            owner: restore.owner_ref(&()).map(|owner| OwnerReference { controller: Some(true), ..owner }),
            ..Self::default()
        }
    }

    pub fn host(&self) -> String {
        format!("{}.{}.svc", self.name, self.namespace)
    }

    pub fn endpoint(&self) -> String {
        format!("https://{}:{CLIENT_PORT}", self.host())
    }

    /// The pod's own address, which an operator can reach without the cluster's DNS.
    pub fn address(&self, port: u16) -> Option<SocketAddr> {
        let ip = self.pod.as_ref()?.status.as_ref()?.pod_ip.as_ref()?;
        Some(SocketAddr::new(ip.parse().ok()?, port))
    }

    pub fn client_tls(&self) -> Option<ClientTls> {
        tls::client(self.secret.as_ref()?)
    }

    pub fn has_service_and_secret(&self) -> bool {
        self.secret.is_some() && self.service.is_some()
    }

    pub fn metadata(&self) -> ObjectMeta {
        let labels = [
            (LABEL, self.name.as_str()),
            ("app.kubernetes.io/name", "etcd-donor"),
            ("app.kubernetes.io/managed-by", "restore-operator"),
        ];
        ObjectMeta {
            name: Some(self.name.clone()),
            labels: Some(labels.into_iter().map(|(key, value)| (key.to_owned(), value.to_owned())).collect()),
            owner_references: Some(self.owner.iter().cloned().collect()),
            ..ObjectMeta::default()
        }
    }

    pub fn new_service(&self) -> Service {
        let spec = ServiceSpec {
            selector: Some(BTreeMap::from([(LABEL.to_owned(), self.name.clone())])),
            ports: Some(vec![ServicePort {
                name: Some("client".into()),
                port: CLIENT_PORT.into(),
                ..ServicePort::default()
            }]),
            // The operator asks etcd itself whether it is ready, so an unready injected sidecar must not matter.
            publish_not_ready_addresses: Some(true),
            ..ServiceSpec::default()
        };
        Service { metadata: self.metadata(), spec: Some(spec), status: None }
    }
}
