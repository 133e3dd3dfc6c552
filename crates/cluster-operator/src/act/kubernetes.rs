//! Sends a plan's writes to the real Kubernetes and etcd.

use std::{collections::BTreeMap, time::Instant};

use jiff::Timestamp;
use k8s_openapi::api::{
    core::v1::{PersistentVolumeClaim, Pod, Secret, Service},
    networking::v1::NetworkPolicy,
};
use kube::{
    Api, Resource, ResourceExt,
    api::{DeleteParams, EvictParams, Patch, PatchParams, PostParams, Preconditions},
};
use quorate_core::{
    api::{EtcdCluster, EtcdClusterStatus, LEAVE_FINALIZER, PodPolicy},
    controller::Kind,
    pods,
    runtime::Operator,
    schedule::whole_second,
    status::StatusWriter,
};
use serde::Serialize;
use serde_json::json;

use super::{apply::Writer, error::WriteError, etcd, gate, secrets as contents, users};
use crate::{
    names::annotation,
    objects::{ChildContent, Write},
    observe::{ObjectId, Sources},
    resources::{little_resources, volume::set_size},
    status::Event,
    tls::{
        KeyringStep,
        keyring::{Keyring, Source},
    },
};

impl From<kube::Error> for WriteError {
    fn from(error: kube::Error) -> Self {
        match error {
            kube::Error::Api(status) if status.is_conflict() || status.is_not_found() => Self::Stale,
            // The disruption budget.
            kube::Error::Api(status) if status.code == 429 => Self::NotYet(status.message),
            kube::Error::Api(status) => Self::Failed(status.message),
            error => Self::Failed(error.to_string()),
        }
    }
}

pub struct ApiWriter<'a> {
    pub operator: &'a Operator,
    pub sources: &'a Sources,
    pub status: StatusWriter<EtcdCluster>,
    /// The member that let a call run into its deadline. Each further call would hold up the next reconcile as long.
    pub silent: Option<String>,
}

impl Writer for ApiWriter<'_> {
    async fn write_status(&mut self, status: &EtcdClusterStatus) -> Result<(), WriteError> {
        Ok(self.status.write(status).await?)
    }

    async fn write(&mut self, write: &Write) -> Result<(), WriteError> {
        let via = match write {
            Write::Etcd { via, .. } | Write::User { via, .. } => Some(via),
            _ => None,
        };
        if via.is_some() && via == self.silent.as_ref() {
            return Err(WriteError::Stale);
        }
        let start = Instant::now();
        let outcome = self.perform(write).await;
        if via.is_some() && start.elapsed() >= etcd::DEADLINE {
            self.silent = via.cloned();
        }
        match &outcome {
            Ok(()) => tracing::info!("did {write}"),
            Err(error @ WriteError::Failed(_)) => tracing::warn!("cannot {write}: {error}"),
            Err(error) => tracing::debug!("cannot {write}: {error}"),
        }
        outcome
    }

    async fn publish(&mut self, Event { is_warning, reason, note }: Event) {
        let cluster = self.status.stored().object_ref(&());
        if is_warning {
            self.operator.warn(&cluster, &reason, &note).await;
        } else {
            self.operator.note(&cluster, &reason, &note).await;
        }
    }
}

impl ApiWriter<'_> {
    fn api<K: Kind>(&self) -> Api<K> {
        Api::namespaced(self.operator.client(), &self.sources.parent.names.namespace)
    }

    async fn perform(&self, write: &Write) -> Result<(), WriteError> {
        let (Sources { parent, stored, secrets, sessions, .. }, pods) = (self.sources, self.api::<Pod>());
        let volume = |id: &ObjectId| stored.volumes.get(&id.name).cloned().ok_or(WriteError::Stale);
        match write {
            Write::Child { content, over } => self.write_child(content, over.as_ref()).await,
            Write::CreateVolume { name, claim, record, owned, is_seed } => {
                self.create(parent.label_volume(parent.new_volume(name, claim, *is_seed), record, *owned)).await
            }
            Write::LabelVolume { volume: id, record, owned } => {
                let marked = parent.label_volume(volume(id)?, record, *owned);
                self.patch(id, &volume(id)?, &marked).await
            }
            Write::GrowVolume { volume: id, bytes } => {
                let mut grown = volume(id)?;
                set_size(&mut grown, *bytes);
                self.patch(id, &volume(id)?, &grown).await
            }
            Write::DeleteVolume(id) => self.delete::<PersistentVolumeClaim>(id).await,
            Write::DeleteNetworkPolicy(id) => self.delete::<NetworkPolicy>(id).await,
            Write::DeleteSecret(id) => self.delete::<Secret>(id).await,
            Write::Finalizer(is_wanted) => {
                let cluster = self.status.stored();
                let others = cluster.finalizers().iter().map(String::as_str).filter(|name| *name != LEAVE_FINALIZER);
                let finalizers: Vec<_> = others.chain(is_wanted.then_some(LEAVE_FINALIZER)).collect();
                let patch =
                    json!({"metadata": {"resourceVersion": cluster.resource_version(), "finalizers": finalizers}});
                Ok(self
                    .api::<EtcdCluster>()
                    .patch(&cluster.name_any(), &PatchParams::default(), &Patch::Merge(patch))
                    .await
                    .map(drop)?)
            }
            Write::User { via, name, calls } => {
                let password = secrets.users.get(name).and_then(|user| user.published());
                users::change(sessions.get(via).ok_or(WriteError::Stale)?.client.clone(), name, calls, password).await
            }
            Write::CreatePod(pod) => self.create_pod(parent.pod(pod), &pod.settings.value.pod).await,
            Write::LabelPod { pod: id, voter } => {
                let pod = stored.pods.get(&id.name).ok_or(WriteError::Stale)?;
                let mut labelled = pod.clone();
                labelled.labels_mut().extend(parent.member_labels(&id.name, *voter));
                labelled.metadata.owner_references = Some(parent.owners(pod.owner_references(), true));
                self.patch(id, pod, &labelled).await
            }
            Write::SetPodSettings { pod: id, settings, changes_image } => {
                let pod = stored.pods.get(&id.name).ok_or(WriteError::Stale)?;
                let patch = Patch::Strategic(parent.settings_patch(pod, settings, *changes_image));
                Ok(pods.patch(&id.name, &PatchParams::default(), &patch).await.map(drop)?)
            }
            Write::CreateImageCheck { member, node, settings } => {
                let check =
                    |resources| self.create_pod(parent.image_check(member, node, settings, resources), &settings.pod);
                // The members' own requests might not fit on the node twice, but only they are sure to be admitted.
                match check(Some(little_resources())).await {
                    Err(WriteError::Failed(_)) => check(settings.pod.resources.clone()).await,
                    outcome => outcome,
                }
            }
            Write::Gate { pod, open } => {
                Ok(gate::set(&pods, stored.pods.get(&pod.name).ok_or(WriteError::Stale)?, *open).await?)
            }
            Write::RefreshPod { pod: id, certificates } => {
                self.annotate_pod(id, annotation::CERTIFICATES, certificates).await
            }
            Write::AllowEviction(id) => self.annotate_pod(id, annotation::SAFE_TO_EVICT, "true").await,
            Write::DeletePod(id) | Write::DeleteImageCheck(id) => self.delete::<Pod>(id).await,
            // With 0 the API would not wait for the kubelet to say that it has stopped.
            Write::KillPod(id) => Ok(pods.delete(&id.name, &only_if_unchanged(id).grace_period(1)).await.map(drop)?),
            Write::EvictPod(id) => {
                let params = EvictParams { delete_options: Some(only_if_unchanged(id)), ..EvictParams::default() };
                Ok(pods.evict(&id.name, &params).await.map(drop)?)
            }
            Write::Etcd { via, call } => {
                etcd::make(sessions.get(via).ok_or(WriteError::Stale)?.client.clone(), call, &secrets.passwords).await
            }
        }
    }

    async fn write_child(&self, content: &ChildContent, over: Option<&ObjectId>) -> Result<(), WriteError> {
        let Sources { parent, stored, secrets, .. } = self.sources;
        let secret = async |old: &Option<Secret>, name: String, files: BTreeMap<_, _>| {
            self.apply(over.zip(old.as_ref()), |old| parent.secret(old, &name, files.clone())).await
        };
        match content {
            ChildContent::Keyring { step, spec, trusts } => {
                let source = spec.as_ref().map(Source::Own).or(secrets.given.as_ref().map(Source::Given));
                let ring = Keyring::after(
                    secrets.keyring.as_ref(),
                    *step,
                    source,
                    trusts.clone(),
                    whole_second(Timestamp::now()),
                );
                let mut ring = ring.map_err(|error| WriteError::Failed(error.to_string()))?;
                if *step == KeyringStep::TrustClients {
                    ring = ring.trusting_clients(secrets.client_authority.as_ref());
                }
                let files = ring.files();
                secret(&secrets.keyring_secret, parent.names.keyring(), files).await
            }
            ChildContent::ClientSecret => {
                let files = secrets.keyring.as_ref().ok_or(WriteError::Stale)?.client_secret();
                secret(&secrets.client_secret, parent.names.client_secret(), files).await
            }
            ChildContent::AuthSecret(passwords) => {
                secret(&secrets.auth_secret, parent.names.auth_secret(), secrets.auth_files(passwords)).await
            }
            ChildContent::TokenKey => {
                secret(&secrets.token.stored, parent.names.token_secret(), contents::token_key(secrets).await?).await
            }
            ChildContent::Kit => {
                secret(&secrets.kit.stored, parent.names.kit_secret(), contents::kit(secrets, self.status.stored())?)
                    .await
            }
            ChildContent::UserSecret(user) => {
                let files = contents::user(secrets, self.status.stored(), user)?;
                let old = secrets.users.get(user).and_then(|user| user.stored.as_ref());
                self.apply(over.zip(old), |old| parent.user_secret(old, user, files.clone())).await
            }
            ChildContent::ClientService => {
                self.write_service(over.zip(stored.client_service.as_ref()), |old| parent.client_service(old)).await
            }
            ChildContent::PeerService => {
                self.write_service(over.zip(stored.peer_service.as_ref()), |old| parent.peer_service(old)).await
            }
            ChildContent::JoinList(data) => {
                self.apply(over.zip(stored.join_list.as_ref()), |old| parent.join_list(old, data.clone())).await
            }
            ChildContent::NetworkPolicy(clients) => {
                let old = over.zip(stored.network_policy.as_ref());
                self.apply(old, |policy| parent.network_policy(policy, clients.clone(), self.operator.namespace()))
                    .await
            }
            ChildContent::Budget(min) => {
                self.apply(over.zip(stored.budget.as_ref()), |old| parent.budget(old, *min)).await
            }
        }
    }

    /// A missing one may have been written while the members were asked.
    async fn write_service(
        &self,
        old: Option<(&ObjectId, &Service)>,
        build: impl Fn(Service) -> Service,
    ) -> Result<(), WriteError> {
        if old.is_some() {
            return self.apply(old, build).await;
        }
        match self.api().create(&PostParams::default(), &build(Service::default())).await {
            Err(kube::Error::Api(status)) if status.is_already_exists() => Err(WriteError::Stale),
            outcome => Ok(outcome.map(drop)?),
        }
    }

    async fn apply<K: Kind + Serialize + Default>(
        &self,
        old: Option<(&ObjectId, &K)>,
        build: impl Fn(K) -> K,
    ) -> Result<(), WriteError> {
        match old {
            Some((id, old)) => self.patch(id, old, &build(old.clone())).await,
            None => self.create(build(K::default())).await,
        }
    }

    async fn annotate_pod(&self, id: &ObjectId, key: &str, value: &str) -> Result<(), WriteError> {
        let pod = self.sources.stored.pods.get(&id.name).ok_or(WriteError::Stale)?;
        let mut annotated = pod.clone();
        annotated.annotations_mut().insert(key.to_owned(), value.to_owned());
        self.patch(id, pod, &annotated).await
    }

    async fn create_pod(&self, mut pod: Pod, policy: &PodPolicy) -> Result<(), WriteError> {
        pods::assign_user(&self.operator.client(), &self.sources.parent.names.namespace, policy, &mut pod).await?;
        self.create(pod).await
    }

    async fn create<K: Kind + Serialize>(&self, object: K) -> Result<(), WriteError> {
        Ok(self.api::<K>().create(&PostParams::default(), &object).await.map(drop)?)
    }

    /// Sends only the difference, so that fields newer than our types survive.
    async fn patch<K: Kind + Serialize>(&self, id: &ObjectId, old: &K, new: &K) -> Result<(), WriteError> {
        let mut patch = merge_patch(&json!(old), json!(new));
        patch["metadata"]["resourceVersion"] = json!(id.resource_version);
        Ok(self.api::<K>().patch(&id.name, &PatchParams::default(), &Patch::Merge(patch)).await.map(drop)?)
    }

    async fn delete<K: Kind>(&self, id: &ObjectId) -> Result<(), WriteError> {
        Ok(self.api::<K>().delete(&id.name, &only_if_unchanged(id)).await.map(drop)?)
    }
}

fn only_if_unchanged(id: &ObjectId) -> DeleteParams {
    let preconditions =
        Preconditions { uid: Some(id.uid.clone()), resource_version: Some(id.resource_version.clone()) };
    DeleteParams { preconditions: Some(preconditions), ..DeleteParams::default() }
}

/// The JSON merge patch (RFC 7386) that turns `old` into `new`.
fn merge_patch(old: &serde_json::Value, new: serde_json::Value) -> serde_json::Value {
    let (Some(old), Some(fields)) = (old.as_object(), new.as_object()) else { return new };
    let removed = old.keys().filter(|key| !fields.contains_key(*key)).map(|key| (key.clone(), json!(null)));
    let changed = fields.iter().filter(|(key, value)| old.get(*key) != Some(value)).map(|(key, value)| {
        (key.clone(), old.get(key).map_or_else(|| value.clone(), |old| merge_patch(old, value.clone())))
    });
    removed.chain(changed).collect::<serde_json::Map<_, _>>().into()
}
