//! Carries out a plan's writes.

use std::collections::BTreeMap;

use jiff::Timestamp;
use k8s_openapi::api::{
    core::v1::{PersistentVolumeClaim, Pod, Secret},
    networking::v1::NetworkPolicy,
};
use kube::{
    ResourceExt,
    api::{DeleteParams, EvictParams, Patch, PatchParams, PostParams, Preconditions},
};
use quorate_core::{controller::Kind, schedule::whole_second};
use serde::Serialize;
use serde_json::json;

use super::{Live, calls};
use crate::{
    names::{GATE, annotation},
    observed::Seen,
    resources::volume::set_size,
    tls::keyring::{Keyring, Source},
    write::{ChildContent, Refusal, Write},
};

impl From<kube::Error> for Refusal {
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

impl Live<'_> {
    pub(super) async fn perform(&self, write: &Write) -> Result<(), Refusal> {
        let (parent, pods) = (&self.parent, self.api::<Pod>());
        let volume = |seen: &Seen| self.read.volumes.get(&seen.name).cloned().ok_or(Refusal::Stale);
        match write {
            Write::Child { content, over } => self.write_child(content, over.as_ref()).await,
            Write::CreateVolume { name, claim, marks, owned, is_seed } => {
                self.save(parent.mark_volume(parent.new_volume(name, claim, *is_seed), marks, *owned)).await
            }
            Write::MarkVolume { volume: seen, marks, owned } => {
                let marked = parent.mark_volume(volume(seen)?, marks, *owned);
                self.patch(seen, &volume(seen)?, &marked).await
            }
            Write::GrowVolume { volume: seen, bytes } => {
                let mut grown = volume(seen)?;
                set_size(&mut grown, *bytes);
                self.patch(seen, &volume(seen)?, &grown).await
            }
            Write::DeleteVolume(seen) => self.delete::<PersistentVolumeClaim>(seen).await,
            Write::DeleteNetworkPolicy(seen) => self.delete::<NetworkPolicy>(seen).await,
            Write::CreatePod(pod) => self.save(parent.pod(pod)).await,
            Write::LabelPod { pod: seen, voter } => {
                let pod = self.read.pods.get(&seen.name).ok_or(Refusal::Stale)?;
                let mut labelled = pod.clone();
                labelled.labels_mut().extend(parent.member_labels(&seen.name, *voter));
                labelled.metadata.owner_references = Some(parent.owners(pod.owner_references(), true));
                self.patch(seen, pod, &labelled).await
            }
            Write::StampPod { pod: seen, settings, changes_image } => {
                let pod = self.read.pods.get(&seen.name).ok_or(Refusal::Stale)?;
                let stamp = Patch::Strategic(parent.stamp(pod, settings, *changes_image));
                Ok(pods.patch(&seen.name, &PatchParams::default(), &stamp).await.map(drop)?)
            }
            Write::CreateTrial { member, node, settings } => self.save(parent.trial(member, node, settings)).await,
            Write::Gate { pod, open } => {
                Ok(pods.patch_status(&pod.name, &PatchParams::default(), &gate_patch(pod, *open)).await.map(drop)?)
            }
            Write::RefreshPod { pod: seen, certificates } => {
                let pod = self.read.pods.get(&seen.name).ok_or(Refusal::Stale)?;
                let mut refreshed = pod.clone();
                refreshed.annotations_mut().insert(annotation::CERTIFICATES.to_owned(), certificates.clone());
                self.patch(seen, pod, &refreshed).await
            }
            Write::DeletePod(seen) | Write::DeleteTrial(seen) => self.delete::<Pod>(seen).await,
            // With 0 the API would not wait for the kubelet to say that it has stopped.
            Write::KillPod(seen) => {
                Ok(pods.delete(&seen.name, &only_if_unchanged(seen).grace_period(1)).await.map(drop)?)
            }
            Write::EvictPod(seen) => {
                let params = EvictParams { delete_options: Some(only_if_unchanged(seen)), ..EvictParams::default() };
                Ok(pods.evict(&seen.name, &params).await.map(drop)?)
            }
            Write::Etcd { via, call } => {
                calls::make(self.sessions.get(via).ok_or(Refusal::Stale)?.client.clone(), call, &self.secrets.passwords)
                    .await
            }
        }
    }

    async fn write_child(&self, content: &ChildContent, over: Option<&Seen>) -> Result<(), Refusal> {
        let (parent, read, secrets) = (&self.parent, &self.read, &self.secrets);
        let secret = async |old: &Option<Secret>, name: String, files: BTreeMap<_, _>| {
            self.apply(over.zip(old.as_ref()), |it| parent.secret(it, &name, files.clone())).await
        };
        match content {
            ChildContent::Keyring { step, recipe, trusts } => {
                let source = recipe.as_ref().map(Source::Own).or(secrets.given.as_ref().map(Source::Given));
                let ring = Keyring::after(
                    secrets.keyring.as_ref(),
                    *step,
                    source,
                    trusts.clone(),
                    whole_second(Timestamp::now()),
                );
                let files = ring.map_err(|error| Refusal::Failed(error.to_string()))?.files();
                secret(&secrets.keyring_secret, parent.names.keyring(), files).await
            }
            ChildContent::Published => {
                let files = secrets.keyring.as_ref().ok_or(Refusal::Stale)?.published();
                secret(&secrets.published, parent.names.published(), files).await
            }
            ChildContent::Vault(vault) => {
                secret(&secrets.vault_secret, parent.names.vault(), secrets.vault_files(vault)).await
            }
            ChildContent::ClientService => {
                self.apply(over.zip(read.client_service.as_ref()), |it| parent.client_service(it)).await
            }
            ChildContent::PeerService => {
                self.apply(over.zip(read.peer_service.as_ref()), |it| parent.peer_service(it)).await
            }
            ChildContent::JoinList(data) => {
                self.apply(over.zip(read.join_list.as_ref()), |it| parent.join_list(it, data.clone())).await
            }
            ChildContent::NetworkPolicy(clients) => {
                let old = over.zip(read.network_policy.as_ref());
                self.apply(old, |policy| parent.network_policy(policy, clients.clone())).await
            }
            ChildContent::Budget(min) => self.apply(over.zip(read.budget.as_ref()), |it| parent.budget(it, *min)).await,
        }
    }

    async fn apply<K: Kind + Serialize + Default>(
        &self,
        old: Option<(&Seen, &K)>,
        build: impl Fn(K) -> K,
    ) -> Result<(), Refusal> {
        match old {
            Some((seen, old)) => self.patch(seen, old, &build(old.clone())).await,
            None => self.save(build(K::default())).await,
        }
    }

    async fn save<K: Kind + Serialize>(&self, object: K) -> Result<(), Refusal> {
        Ok(self.api::<K>().create(&PostParams::default(), &object).await.map(drop)?)
    }

    /// Sends only the difference, so that fields newer than our types survive.
    async fn patch<K: Kind + Serialize>(&self, seen: &Seen, old: &K, new: &K) -> Result<(), Refusal> {
        let mut patch = merge_patch(&json!(old), json!(new));
        patch["metadata"]["resourceVersion"] = json!(seen.version);
        Ok(self.api::<K>().patch(&seen.name, &PatchParams::default(), &Patch::Merge(patch)).await.map(drop)?)
    }

    async fn delete<K: Kind>(&self, seen: &Seen) -> Result<(), Refusal> {
        Ok(self.api::<K>().delete(&seen.name, &only_if_unchanged(seen)).await.map(drop)?)
    }
}

fn only_if_unchanged(seen: &Seen) -> DeleteParams {
    let preconditions = Preconditions { uid: Some(seen.uid.clone()), resource_version: Some(seen.version.clone()) };
    DeleteParams { preconditions: Some(preconditions), ..DeleteParams::default() }
}

fn gate_patch(pod: &Seen, open: bool) -> Patch<serde_json::Value> {
    let now = format!("{:.0}", Timestamp::now());
    let condition =
        |type_| json!({"type": type_, "status": if open { "True" } else { "False" }, "lastTransitionTime": now});
    // Only the kubelet derives Ready from the gate, and a dead node's would leave it True for most of a minute.
    let conditions = if open { vec![condition(GATE)] } else { vec![condition(GATE), condition("Ready")] };
    Patch::Strategic(json!({"metadata": {"resourceVersion": pod.version}, "status": {"conditions": conditions}}))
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
