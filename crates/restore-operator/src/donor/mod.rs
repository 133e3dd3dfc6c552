//! The donor: a pod with the backup's data, a Service that gives it a lasting name, and a Secret with its certificates.

mod health;
mod pod;
mod tls;

use std::{collections::BTreeMap, net::SocketAddr};

pub use health::{Health, health, is_overdue, staging};
use k8s_openapi::{
    api::core::v1::{Pod, Secret, Service, ServicePort, ServiceSpec},
    apimachinery::pkg::apis::meta::v1::{ObjectMeta, OwnerReference},
};
use kube::{
    Api, Client, Resource, ResourceExt,
    api::{DeleteParams, PostParams, Preconditions},
};
pub use pod::{Blueprint, FINGERPRINT};
use quorate_core::{api::EtcdRestore, controller::Kind, etcd::ClientTls};

use crate::{identity, note::Note};

/// Selects one donor's pod. A donor has none of the cluster's labels, so that it is in none of the cluster's Services.
pub const LABEL: &str = "etcd.database.coreos.com/donor";
const CLIENT_PORT: u16 = 2379;

/// The operator's own image.
#[derive(Clone, Debug)]
pub struct Image {
    pub reference: String,
    pub pull_policy: String,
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
    pub fn address(&self) -> Option<SocketAddr> {
        let ip = self.pod.as_ref()?.status.as_ref()?.pod_ip.as_ref()?;
        Some(SocketAddr::new(ip.parse().ok()?, CLIENT_PORT))
    }

    pub fn client_tls(&self) -> Option<ClientTls> {
        tls::client(self.secret.as_ref()?)
    }

    /// Creates whichever parts are missing.
    pub async fn create(&self, client: &Client, pod: Pod) -> Result<(), Note> {
        self.publish(client).await?;
        self.start(client, pod).await
    }

    /// Creates the pod, and its Secret if that is missing.
    pub async fn start(&self, client: &Client, pod: Pod) -> Result<(), Note> {
        if self.secret.is_none() {
            let secret = tls::secret(self.metadata(), &self.host()).map_err(|it| self.refused("Secret", it))?;
            self.post(client, &secret).await.map_err(|cause| self.refused("Secret", cause))?;
        }
        self.post(client, &pod).await.map_err(|cause| self.refused("pod", cause))
    }

    /// Creates the Service, through which the cluster clones the donor.
    pub async fn publish(&self, client: &Client) -> Result<(), Note> {
        if self.service.is_none() {
            self.post(client, &self.service()).await.map_err(|cause| self.refused("Service", cause))?;
        }
        Ok(())
    }

    pub async fn unpublish(&self, client: &Client) -> Result<(), kube::Error> {
        self.delete(client, self.service.as_ref()).await
    }

    fn refused(&self, part: &str, cause: impl std::fmt::Display) -> Note {
        Note::new("DonorRefused", format!("cannot create the donor's {part} {}: {cause}", self.name))
    }

    pub async fn remove_pod(&self, client: &Client) -> Result<(), kube::Error> {
        self.delete(client, self.pod.as_ref()).await
    }

    pub async fn remove(&self, client: &Client) -> Result<(), kube::Error> {
        self.remove_pod(client).await?;
        self.unpublish(client).await?;
        self.delete(client, self.secret.as_ref()).await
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

    async fn post<K: Kind + serde::Serialize>(&self, client: &Client, part: &K) -> Result<(), String> {
        match self.api(client).create(&PostParams::default(), part).await {
            Ok(_) => Ok(()),
            Err(kube::Error::Api(status)) if status.is_already_exists() => Ok(()),
            Err(kube::Error::Api(status)) => Err(status.message),
            Err(error) => Err(error.to_string()),
        }
    }

    /// With no grace: a donor holds nothing of its own, and one on a dead node would otherwise keep its name.
    async fn delete<K: Kind>(&self, client: &Client, part: Option<&K>) -> Result<(), kube::Error> {
        let Some(part) = part else { return Ok(()) };
        let preconditions = Preconditions { uid: part.uid(), resource_version: None };
        match self
            .api::<K>(client)
            .delete(&self.name, &DeleteParams::default().grace_period(0).preconditions(preconditions))
            .await
        {
            Err(kube::Error::Api(status)) if status.is_not_found() => Ok(()),
            outcome => outcome.map(drop),
        }
    }
}
