//! How the model answers the operator's reads and writes.

use std::collections::BTreeMap;

use cluster_operator::{
    act::WriteError,
    names::seed_pod,
    objects::{ChildContent, Write},
    observe::{
        AlarmKind, Answer, Child, DataHash, ImageCheck, ObjectId, Owner, PodState, PodView, Position, Quorum,
        SeedState, VolumeView,
    },
    resources::NewPod,
};
use quorate_core::api::{EtcdClusterStatus, LEAVE_FINALIZER, MemberState, SwitchPhase};

use super::{
    kubelet::cluster_id,
    model::{Model, Pod, Volume, minor},
};

impl Model {
    /// Only the pods that the operator saw running are asked, and only if they are still the same pods.
    pub fn probes(&self, pods: &BTreeMap<String, PodView>) -> BTreeMap<String, Result<Answer, String>> {
        let asked = pods.values().filter(|pod| pod.state == PodState::Running && pod.terminating_since.is_none());
        asked
            .map(|pod| (pod.object.name.clone(), self.answer(&pod.object).ok_or_else(|| "timeout".to_owned())))
            .collect()
    }

    /// A process serves its metrics from the moment that it runs.
    pub fn positions(
        &self,
        probes: &BTreeMap<String, Result<Answer, String>>,
        pods: &BTreeMap<String, PodView>,
    ) -> BTreeMap<String, Position> {
        let position = |name: &String| {
            self.pods.get(name).filter(|pod| pod.view.object.uid == pods[name].object.uid && self.is_running(pod))?;
            let data = self.data(name)?;
            Some((name.clone(), Position { member_id: data.member, applied_index: data.revision.unsigned_abs() }))
        };
        let is_outage =
            !probes.values().flatten().any(|answer| answer.quorum.is_ok() && Some(answer.cluster_id) == self.current);
        probes.iter().filter(|(_, probe)| is_outage && probe.is_err()).filter_map(|(name, _)| position(name)).collect()
    }

    fn answer(&self, object: &ObjectId) -> Option<Answer> {
        let pod =
            self.pods.get(&object.name).filter(|pod| pod.view.object.uid == object.uid && self.is_up(&object.name))?;
        let data = self.data(&object.name)?;
        let raft = &self.rafts[&data.cluster];
        let member = raft.member(data.member).filter(|member| member.started)?;
        let is_current = self.maintenance.keyring.value().is_none_or(|ring| ring.expires > self.now());
        // A login needs quorum.
        if !is_current || !self.can_log_in(raft.password) || (raft.password.is_some() && !raft.has_quorum()) {
            return None;
        }
        let is_stopped = raft.alarms.iter().any(|alarm| alarm.kind == AlarmKind::Corrupt) && raft.has_quorum();
        let hash = DataHash {
            revision: raft.revision,
            compacted: 0,
            hash: if data.diverged { data.member.0 as u32 } else { 0 },
        };
        let version = pod.spec.settings.value.version.clone();
        let changes_minor = self.cluster.spec.requested_version().is_some_and(|asked| minor(&asked) != minor(&version));
        let quorum = Quorum { revision: raft.revision, members: raft.members.clone(), has_history: raft.has_history };
        Some(Answer {
            cluster_id: data.cluster,
            member_id: data.member,
            db_size: data.size,
            db_size_in_use: data.in_use,
            is_leader: raft.leader == Some(data.member),
            is_learner: member.is_learner,
            applied_index: data.revision.unsigned_abs() + raft.padding,
            alarms: raft.alarms.clone(),
            login: raft.password,
            hash: is_stopped.then_some(hash),
            cluster_minor: changes_minor.then_some(raft.minor),
            storage_minor: (minor(&version) >= 6).then_some(raft.minor),
            downgrading: minor(&version) >= 6 && raft.downgrading,
            unresolved: None,
            last_known: if pod.view.inherited.is_some() && !raft.has_quorum() {
                raft.members.clone()
            } else {
                Vec::new()
            },
            quorum: Some(quorum)
                .filter(|_| raft.has_quorum() && !member.is_learner)
                .ok_or_else(|| "no quorum".to_owned()),
            version,
        })
    }

    pub fn store_status(&mut self, status: &EtcdClusterStatus) {
        if self.cluster.status.as_ref() == Some(status) {
            return;
        }
        if let Some(restore) = status.restore.as_ref().filter(|restore| restore.phase == SwitchPhase::Committed) {
            self.current = Some(cluster_id(&restore.token));
        }
        // Not `update_cluster`, which would copy the old status only to drop it.
        let earlier = self.cluster.status.replace(status.clone());
        if self.stale_cluster.metadata.generation != self.cluster.metadata.generation {
            self.stale_cluster.spec.clone_from(&self.cluster.spec);
        }
        self.stale_cluster.metadata.clone_from(&self.cluster.metadata);
        self.stale_cluster.status = earlier;
        self.cluster.metadata.resource_version = Some(self.next_version());
    }

    pub fn apply(&mut self, write: &Write) -> Result<(), WriteError> {
        match write {
            Write::Child { content, over } => self.write_child(content, over.as_ref())?,
            Write::CreateVolume { name, .. } if self.volumes.contains_key(name) => return Err(WriteError::Stale),
            Write::CreateVolume { .. } if self.claim_limit.is_some_and(|limit| self.volumes.len() >= limit) => {
                return Err(WriteError::Failed("exceeded quota".into()));
            }
            Write::CreateVolume { name, claim, record, owned, is_seed } => {
                let view = VolumeView {
                    object: self.new_object(name),
                    owner: owner(*owned),
                    record: record.clone(),
                    is_seed: *is_seed,
                    class: claim.spec.storage_class_name.clone().or(self.default_class.clone()),
                    shape: claim.shape.clone(),
                    requested_bytes: claim.bytes,
                    ..VolumeView::default()
                };
                self.volumes.insert(name.clone(), Volume { view, data: None, node: None });
            }
            Write::LabelVolume { volume, record, owned } => {
                self.change_volume(volume, |view| (view.record, view.owner) = (record.clone(), owner(*owned)))?;
            }
            Write::GrowVolume { volume, bytes }
                if self.volumes.get(&volume.name).is_some_and(|stored| {
                    stored.view.object == *volume
                        && *bytes < stored.view.requested_bytes
                        && *bytes <= stored.view.capacity_bytes
                }) =>
            {
                return Err(WriteError::Failed("a request can not be less than the capacity".into()));
            }
            Write::GrowVolume { volume, bytes } => self.change_volume(volume, |view| view.requested_bytes = *bytes)?,
            Write::DeleteVolume(volume) => self.change_volume(volume, |view| view.terminating = true)?,
            Write::DeleteNetworkPolicy(_) => self.network_policy = Child::Missing,
            Write::Finalizer(is_wanted) => {
                self.update_cluster(|cluster| {
                    cluster.metadata.finalizers = is_wanted.then(|| vec![LEAVE_FINALIZER.into()])
                });
            }
            Write::DeleteSecret(_) | Write::User { .. } => unreachable!("the model declares no user and no kit"),
            Write::CreatePod(pod) => self.create_pod(pod)?,
            Write::LabelPod { pod, voter } => {
                let owned = !self.cluster.is_joined();
                self.change_pod(pod, |view| {
                    (view.labelled, view.labelled_voter, view.owner) = (true, *voter, owner(owned))
                })?;
            }
            Write::SetPodSettings { pod, settings, changes_image } => self.stamp(pod, settings, *changes_image)?,
            Write::CreateImageCheck { member, .. } if self.image_checks.contains_key(member) => {
                return Err(WriteError::Stale);
            }
            Write::CreateImageCheck { member, settings, .. } => {
                let check =
                    ImageCheck { object: self.new_object(member), image: settings.image.clone(), outcome: None };
                self.image_checks.insert(member.clone(), check);
            }
            Write::DeleteImageCheck(object) => self.image_checks.retain(|_, check| check.object != *object),
            Write::Gate { pod, open } => {
                self.change_pod(pod, |view| (view.gate_open, view.ready) = (*open, view.ready && *open))?;
                self.admitted.extend(open.then(|| pod.name.clone()));
            }
            Write::RefreshPod { pod, certificates } => {
                self.change_pod(pod, |view| view.certificates.clone_from(certificates))?
            }
            Write::AllowEviction(pod) => self.change_pod(pod, |view| view.is_silent_on_eviction = false)?,
            Write::EvictPod(pod) if self.pods.contains_key(&pod.name) && !self.budget_allows(&pod.name) => {
                return Err(WriteError::NotYet("the disruption budget".into()));
            }
            Write::DeletePod(pod) | Write::KillPod(pod) | Write::EvictPod(pod) => {
                let now = self.now();
                self.change_pod(pod, |view| view.terminating_since = view.terminating_since.or(Some(now)))?;
            }
            Write::Etcd { via, call } if let Some(outcome) = self.call_source(via, call) => outcome?,
            Write::Etcd { via, call } => {
                let data =
                    self.data(via).filter(|_| self.is_up(via)).cloned().ok_or(WriteError::Failed("refused".into()))?;
                self.rafts.get_mut(&data.cluster).unwrap().call(data.member, call)?;
                self.after_call(via, call);
            }
        }
        self.refresh();
        Ok(())
    }

    pub fn budget_allows(&self, name: &str) -> bool {
        let counts = |view: &PodView| view.labelled_voter && view.ready && view.terminating_since.is_none();
        let others = self.pods.values().filter(|pod| pod.view.object.name != name && counts(&pod.view)).count();
        let pod = &self.pods[name];
        !pod.view.labelled_voter || pod.node.is_none() || self.budget.value().is_none_or(|min| others as i32 >= *min)
    }

    pub fn change_pod(&mut self, object: &ObjectId, change: impl FnOnce(&mut PodView)) -> Result<(), WriteError> {
        self.pods.get(&object.name).filter(|pod| pod.view.object == *object).ok_or(WriteError::Stale)?;
        self.update_pod(&object.name, |pod| change(&mut pod.view));
        Ok(())
    }

    fn change_volume(&mut self, object: &ObjectId, change: impl FnOnce(&mut VolumeView)) -> Result<(), WriteError> {
        self.volumes.get(&object.name).filter(|volume| volume.view.object == *object).ok_or(WriteError::Stale)?;
        self.update_volume(&object.name, |volume| change(&mut volume.view));
        Ok(())
    }

    fn create_pod(&mut self, spec: &NewPod) -> Result<(), WriteError> {
        let (member, is_seed) = (&spec.member, spec.seed.is_some());
        let name = if is_seed && member.has_volume { seed_pod(&member.name) } else { member.name.clone() };
        if self.pods.contains_key(&name) {
            return Err(WriteError::Stale);
        }
        let view = PodView {
            object: self.new_object(&name),
            created: self.now(),
            adopted: spec.adopted,
            settings: spec.settings.hash.clone(),
            version: spec.settings.value.version.clone(),
            peer_url: member.peer_url.clone(),
            trust: spec.settings.value.tls.trust.clone(),
            certificates: spec.certificates.clone(),
            has_volume: member.has_volume,
            labelled: !is_seed,
            labelled_voter: !is_seed && member.state == MemberState::Active,
            seed: is_seed.then_some(SeedState::Working),
            ..PodView::default()
        };
        self.pods.insert(name, Pod { view, spec: spec.clone(), node: None, data: None, serving: false });
        Ok(())
    }

    fn write_child(&mut self, content: &ChildContent, over: Option<&ObjectId>) -> Result<(), WriteError> {
        let object = self.new_object("child");
        match content {
            ChildContent::ClientService => replace(&mut self.services[0], over, object, ()),
            ChildContent::PeerService => replace(&mut self.services[1], over, object, ()),
            ChildContent::JoinList(list) => replace(&mut self.join_list, over, object, list.clone()),
            ChildContent::Keyring { step, spec, trusts } => {
                let ring = self.keyring_after(*step, spec.as_ref(), trusts)?;
                replace(&mut self.maintenance.keyring, over, object, ring)
            }
            ChildContent::ClientSecret => {
                let content = self.to_publish();
                replace(&mut self.maintenance.client_secret, over, object, content)
            }
            ChildContent::AuthSecret(auth_secret) => {
                replace(&mut self.maintenance.auth_secret, over, object, auth_secret.clone())
            }
            ChildContent::TokenKey => {
                let key = object.uid.clone();
                replace(&mut self.token_key, over, object, key)
            }
            ChildContent::UserSecret(_) | ChildContent::Kit => unreachable!("the model declares no user and no kit"),
            ChildContent::NetworkPolicy(clients) => replace(&mut self.network_policy, over, object, clients.clone()),
            ChildContent::Budget(min_available) => replace(&mut self.budget, over, object, *min_available),
        }
    }
}

fn replace<T>(child: &mut Child<T>, over: Option<&ObjectId>, object: ObjectId, value: T) -> Result<(), WriteError> {
    let stored = match child {
        Child::Present { object, .. } => Some(&*object),
        Child::Missing | Child::Foreign => None,
    };
    if stored != over {
        return Err(WriteError::Stale);
    }
    *child = Child::Present { object, value, intact: true, terminating: false };
    Ok(())
}

fn owner(owned: bool) -> Owner {
    if owned { Owner::ThisCluster } else { Owner::Nobody }
}
