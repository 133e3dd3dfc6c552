//! The donor: a pod with the backup's data, a Service that gives it a lasting name, and a Secret with its certificates.

mod commands;
mod health;
mod pod;
pub mod tls;

use std::{collections::BTreeMap, net::SocketAddr};

pub use health::{Health, health, is_overdue, is_stuck, staging};
use k8s_openapi::{
    api::core::v1::{Pod, Secret, Service, ServicePort, ServiceSpec},
    apimachinery::pkg::apis::meta::v1::{ObjectMeta, OwnerReference},
};
use kube::{Api, Client, Resource, ResourceExt};
pub use pod::{Blueprint, FINGERPRINT, Launch};
use quorate_core::{api::EtcdRestore, controller::Kind, etcd::ClientTls};

use crate::{
    effects::{Effects, Part},
    identity,
    note::Note,
};

/// Selects one donor's pod. A donor has none of the cluster's labels, so that it is in none of the cluster's Services.
pub const LABEL: &str = "etcd.database.coreos.com/donor";
pub const CLIENT_PORT: u16 = 2379;
/// Where our own containers tell how far they are.
pub const PROGRESS_PORT: u16 = 2381;

/// The variable that lists the custom endpoints to which a process may show its own cloud identity.
pub const AMBIENT_ENDPOINTS: &str = "QUORATE_AMBIENT_ENDPOINTS";

/// What the operator's flags say about donors.
#[derive(Clone, Debug, Default)]
pub struct Settings {
    /// The operator's own image.
    pub image: String,
    pub pull_policy: String,
    /// Whether a store without a Secret may be read with the pod's own cloud identity.
    pub ambient_credentials: bool,
    /// The value of [`AMBIENT_ENDPOINTS`], which donors are given too.
    pub ambient_endpoints: Option<String>,
}

/// The donor of one identity of one EtcdRestore, and those of its parts that exist.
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
            // Without blockOwnerDeletion, which would need the right to update the owner's finalizers.
            owner: restore.owner_ref(&()).map(|owner| OwnerReference { controller: Some(true), ..owner }),
            ..Self::default()
        }
    }

    pub async fn observe(mut self, client: &Client) -> Result<Self, kube::Error> {
        let (pods, services, secrets) = (self.api(client), self.api(client), self.api(client));
        (self.pod, self.service, self.secret) =
            futures::try_join!(pods.get_opt(&self.name), services.get_opt(&self.name), secrets.get_opt(&self.name))?;
        Ok(self)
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

    /// Creates the pod, and its Secret if that is missing.
    pub async fn start(&self, effects: &impl Effects, pod: Pod) -> Result<(), Note> {
        if self.secret.is_none() {
            let secret = tls::secret(self.metadata(), &self.host()).map_err(|it| self.refused("Secret", it))?;
            effects.create(Part::Secret(secret)).await.map_err(|cause| self.refused("Secret", cause))?;
        }
        effects.create(Part::Pod(pod)).await.map_err(|cause| self.refused("pod", cause))
    }

    /// Creates the Service, through which the cluster clones the donor.
    pub async fn publish(&self, effects: &impl Effects) -> Result<(), Note> {
        if self.service.is_none() {
            effects.create(Part::Service(self.service())).await.map_err(|cause| self.refused("Service", cause))?;
        }
        Ok(())
    }

    pub async fn unpublish<E: Effects>(&self, effects: &E) -> Result<(), E::Error> {
        delete(effects, self.service.clone().map(Part::Service)).await
    }

    fn refused(&self, part: &str, cause: impl std::fmt::Display) -> Note {
        Note::new("DonorRefused", format!("cannot create the donor's {part} {}: {cause}", self.name))
    }

    pub async fn remove_pod<E: Effects>(&self, effects: &E) -> Result<(), E::Error> {
        delete(effects, self.pod.clone().map(Part::Pod)).await
    }

    pub async fn remove<E: Effects>(&self, effects: &E) -> Result<(), E::Error> {
        self.remove_pod(effects).await?;
        self.unpublish(effects).await?;
        delete(effects, self.secret.clone().map(Part::Secret)).await
    }

    fn metadata(&self) -> ObjectMeta {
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

    fn service(&self) -> Service {
        let spec = ServiceSpec {
            selector: Some(BTreeMap::from([(LABEL.to_owned(), self.name.clone())])),
            ports: Some(vec![ServicePort {
                name: Some("client".into()),
                port: CLIENT_PORT.into(),
                ..ServicePort::default()
            }]),
            // The operator asks etcd itself whether it is ready, so an injected sidecar has no say.
            publish_not_ready_addresses: Some(true),
            ..ServiceSpec::default()
        };
        Service { metadata: self.metadata(), spec: Some(spec), status: None }
    }

    fn api<K: Kind>(&self, client: &Client) -> Api<K> {
        Api::namespaced(client.clone(), &self.namespace)
    }
}

async fn delete<E: Effects>(effects: &E, part: Option<Part>) -> Result<(), E::Error> {
    match part {
        Some(part) => effects.delete(part).await,
        None => Ok(()),
    }
}
