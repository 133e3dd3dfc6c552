//! What happens by itself: scheduling, containers starting and stopping, raft, and a client that writes.

use std::hash::{DefaultHasher, Hash, Hasher};

use cluster_operator::{
    names::{TOKEN_KEY, join_keys},
    observe::{AlarmKind, Binding, Crash, PodState, SeedState},
};
use quorate_core::{
    api::{ClusterId, MemberId},
    reason::Reason,
};
use rand::RngExt;

use super::{
    model::{BAD_FLAG, BAD_REPOSITORY, Data, Model, NODES, minor},
    raft::Raft,
};

/// How long a dead node's pods stay Ready.
const NODE_GRACE: i64 = 45;
/// How long after that Kubernetes deletes them.
const TOLERATION: i64 = 300;

impl Model {
    pub fn tick(&mut self) {
        self.clock += self.random.random_range(1..=3);
        for name in self.pods.keys().cloned().collect::<Vec<_>>() {
            if self.chance(0.7) {
                self.advance_pod(&name);
            }
        }
        let used: Vec<_> =
            self.pods.values().filter(|pod| pod.node.is_some()).map(|pod| pod.spec.member.name.clone()).collect();
        self.volumes.retain(|name, volume| !volume.view.terminating || used.contains(name));
        for volume in self.volumes.values_mut().filter(|volume| volume.view.binding == Binding::Bound) {
            volume.view.capacity_bytes = volume.view.requested_bytes;
        }
        self.run_image_checks();
        self.run_source();
        self.run_schedule();
        self.refresh();
        self.replicate();
        self.update_readiness();
        self.follow_survivor();
    }

    fn set_state(&mut self, name: &str, state: PodState) {
        if self.pods[name].view.state != state {
            self.log(|| format!("    pod {name}: {state:?}"));
            // One more member with its data may be what makes a recovery needless.
            self.surprises += u64::from(state == PodState::Running && !self.survivor_restores.is_empty());
            let running_since = (state == PodState::Running).then(|| self.now());
            self.update_pod(name, |pod| {
                (pod.view.state, pod.view.running_since, pod.serving) = (state, running_since, false)
            });
        }
    }

    fn is_starved(&self, name: &str) -> bool {
        self.starved.get(name).is_some_and(|until| *until > self.clock)
    }

    pub fn is_damaged(&self, name: &str) -> bool {
        self.damaged.as_deref() == Some(name)
    }

    pub fn crash(&mut self, name: &str, cause: Crash) {
        self.pods.get_mut(name).unwrap().view.has_exited |= self.is_damaged(name);
        self.pods.get_mut(name).unwrap().view.was_out_of_memory = self.is_starved(name);
        let restarts = self.pods[name].view.inherited.is_none();
        let binary = minor(&self.pods[name].spec.settings.value.version);
        let is_too_old =
            self.data(name).and_then(|data| self.rafts.get(&data.cluster)).is_some_and(|raft| binary < raft.minor);
        let message = if is_too_old { "lower than determined cluster version" } else { "" }.to_owned();
        self.set_state(name, if restarts { PodState::Crashing { cause, message } } else { PodState::Finished });
    }

    fn advance_pod(&mut self, name: &str) {
        let pod = &self.pods[name];
        if let Some(since) = pod.node.and_then(|node| self.dead_nodes.get(&node)) {
            if self.clock - since > NODE_GRACE + TOLERATION && pod.view.terminating_since.is_none() {
                self.delete_pod(name);
                self.surprises += 1;
            }
            return;
        }
        if let Some(since) = pod.view.terminating_since {
            // Nothing foretells the end of a pod that has been stuck.
            self.surprises += u64::from(self.clock - since.as_second() >= 45);
            self.pods.remove(name);
        } else if pod.node.is_none() {
            self.schedule(name);
        } else if pod.view.state == PodState::Finished {
        } else if pod.spec.settings.value.image.starts_with(BAD_REPOSITORY) {
            self.set_state(name, PodState::Blocked("image".into()));
        } else if pod.view.seed == Some(SeedState::Working) {
            self.seed(name);
        } else if pod.view.state == PodState::Running {
            self.keep_running(name);
        } else if pod.view.seed_failure().is_none() {
            match self.start(name) {
                Ok(state) => self.set_state(name, state),
                Err(cause) => self.crash(name, cause),
            }
        }
    }

    fn schedule(&mut self, name: &str) {
        let member = self.pods[name].spec.member.clone();
        let volume = self.volumes.get(&member.name).filter(|volume| !volume.view.terminating);
        let class = volume.and_then(|volume| volume.view.class.clone());
        let pinned = volume.and_then(|volume| volume.node);
        let unschedulable = |stranded| PodState::Unschedulable { message: String::new(), stranded };
        if member.has_volume && class.as_ref().is_none_or(|class| class == "missing") {
            return self.set_state(name, unschedulable(false));
        }
        let nodes = (0..NODES)
            .filter(|node| !self.dead_nodes.contains_key(node) && pinned.is_none_or(|pinned| pinned == *node));
        let Some(node) = nodes.min_by_key(|node| self.pods.values().filter(|pod| pod.node == Some(*node)).count())
        else {
            return self.set_state(name, unschedulable(true));
        };
        if member.has_volume {
            let pinned = (class.as_deref() == Some("local")).then_some(node);
            self.update_volume(&member.name, |volume| (volume.view.binding, volume.node) = (Binding::Bound, pinned));
        }
        let now = Some(self.now());
        self.update_pod(name, |pod| {
            (pod.node, pod.view.node, pod.view.scheduled) = (Some(node), Some(format!("n{node}")), now)
        });
        self.set_state(name, PodState::Starting);
    }

    fn seed(&mut self, name: &str) {
        let spec = self.pods[name].spec.clone();
        let seed = spec.seed.unwrap();
        let restore = &seed.restore;
        if self.chance(0.5) {
            return;
        }
        let recorded = self.maintenance.auth_secret.value().and_then(|stored| stored.restored.clone());
        let password = recorded.filter(|recorded| seed.has_password && recorded.member == spec.member.name);
        let lacks_input = (seed.has_password && password.is_none())
            || restore.from_member.as_ref().is_some_and(|survivor| !self.has_lasting_data(survivor));
        if lacks_input || self.data(&spec.member.name).is_some() || self.chance(0.05) {
            self.update_pod(name, |pod| pod.view.seed = Some(SeedState::Failed(Reason::DonorFailed.because(""))));
            return self.set_state(name, PodState::Blocked("restore".into()));
        }
        self.update_pod(name, |pod| pod.view.seed = Some(SeedState::Done(None)));
        self.require(!self.admitted.contains(name), || format!("{name} served clients, and was then seeded again"));
        let cluster = cluster_id(&restore.token);
        let mut raft = Raft::found([spec.member.peer_url], minor(&spec.settings.value.version), true);
        raft.revision = restore.revision;
        raft.password = password.map(|recorded| recorded.password).filter(|_| self.maintenance.backup_has_auth);
        self.rafts.entry(cluster).or_insert(raft);
        let data = Data::new(cluster, MemberId(1), restore.revision);
        *self.data_slot(&spec.member.name).unwrap() = Some(data);
        if spec.member.has_volume {
            self.set_state(name, PodState::Finished);
        }
    }

    fn start(&mut self, name: &str) -> Result<PodState, Crash> {
        let settings = self.pods[name].spec.settings.value.clone();
        let value = |key: &str| self.join_list.value().and_then(|list| list.get(key)).cloned();
        let ([Some(peers), Some(state)], Some(token)) = (join_keys(name).map(|key| value(&key)), value(TOKEN_KEY))
        else {
            return Ok(PodState::Blocked("no key in the join list".into()));
        };
        let is_short = self.is_starved(name) || self.pods[name].view.was_out_of_space;
        if settings.etcd.extra_args.iter().any(|arg| arg == BAD_FLAG) || is_short || self.is_damaged(name) {
            return Err(Crash::Other);
        }
        let ran_as = self.volume(name).and_then(|volume| volume.view.record.ran_as);
        let keeps_user = self.pods[name].view.inherited.or(self.pods[name].spec.ran_as) == ran_as;
        self.require(ran_as.is_none() || keeps_user, || format!("{name} came back as another user"));
        let data = match self.data(name).cloned() {
            Some(data) if data.corrupt => return Err(Crash::DataCorrupt),
            Some(data) => data,
            None => self.start_blank(name, &peers, (state == "new").then_some(&token))?,
        };
        let (raft, binary) = (&self.rafts[&data.cluster], minor(&settings.version));
        let has_run = raft.members.iter().any(|member| member.started);
        if raft.member(data.member).is_none() || (has_run && (binary < raft.minor || binary > raft.minor + 1)) {
            return Err(Crash::Other);
        }
        if binary >= 7 && raft.has_old_log() {
            return Err(Crash::Other);
        }
        if binary <= 5 {
            let raft = self.rafts.get_mut(&data.cluster).unwrap();
            raft.old_log_until = Some(raft.index());
        }
        *self.data_slot(name).unwrap() = Some(data);
        Ok(PodState::Running)
    }

    fn start_blank(&mut self, name: &str, peers: &str, token: Option<&str>) -> Result<Data, Crash> {
        let cluster = token.map(cluster_id).or(self.current).ok_or(Crash::Other)?;
        if !self.rafts.contains_key(&cluster) {
            self.require(self.acknowledged == 0, || "the cluster was bootstrapped a second time".into());
            let urls = peers.split(',').filter_map(|entry| Some(entry.split_once('=')?.1.to_owned()));
            let raft = Raft::found(urls, minor(&self.pods[name].spec.settings.value.version), self.chance(0.5));
            self.rafts.insert(cluster, raft);
            let is_taken = self.acknowledged > 0 || !self.status().applied_restores.is_empty();
            self.current = self.current.filter(|_| is_taken).or(Some(cluster));
        }
        let member = self.rafts[&cluster].start_blank(name, peers, token.is_some())?;
        self.require(!self.admitted.contains(name), || format!("{name} served clients, and then started blank"));
        Ok(Data::new(cluster, member, 0))
    }

    fn keep_running(&mut self, name: &str) {
        let Some(data) = self.data(name).cloned() else { return self.crash(name, Crash::Other) };
        let raft = self.rafts.get_mut(&data.cluster).unwrap();
        let has_quorum = raft.has_quorum();
        match raft.members.iter_mut().find(|member| member.id == data.member) {
            None => self.crash(name, Crash::Other),
            // A newcomer has the log some time before it has applied it.
            Some(member) if member.is_learner && !member.started => member.started = has_quorum,
            Some(member) if member.is_learner || data.revision == 0 => {
                self.pods.get_mut(name).unwrap().serving |= self.random.random_bool(0.4);
            }
            Some(_) => self.pods.get_mut(name).unwrap().serving = true,
        }
    }

    /// Tells each raft who is up. Call it after anything that may have stopped a process.
    pub fn refresh(&mut self) {
        let up = self.pods.keys().filter(|name| self.is_up(name)).filter_map(|name| self.data(name));
        let up: Vec<_> = up.map(|data| (data.cluster, data.member)).chain(self.running_source_members()).collect();
        for (id, raft) in &mut self.rafts {
            let had_quorum = raft.has_quorum();
            raft.up = up.iter().filter(|(cluster, _)| cluster == id).map(|(_, member)| *member).collect();
            self.surprises += u64::from(raft.has_quorum() && !had_quorum);
            let can_lead = |id: &MemberId| raft.has_quorum() && raft.up.contains(id) && raft.is_voter(*id);
            raft.leader = raft.leader.filter(can_lead).or_else(|| raft.voters().find(can_lead));
        }
    }

    fn replicate(&mut self) {
        let up: Vec<_> = self.pods.keys().filter(|name| self.is_up(name)).cloned().collect();
        for cluster in self.rafts.keys().copied().collect::<Vec<_>>() {
            let is_member = |name: &&String| self.data(name).is_some_and(|data| data.cluster == cluster);
            let members: Vec<_> = up.iter().filter(is_member).collect();
            let has_client = members.iter().any(|name| self.pods[*name].view.ready && self.pods[*name].view.labelled)
                || !self.running_source_members().is_empty();
            let versions: Vec<_> =
                members.iter().map(|name| minor(&self.pods[*name].spec.settings.value.version)).collect();
            let (writes, monitors) =
                (has_client && self.rafts[&cluster].alarms.is_empty() && self.chance(0.5), self.chance(0.3));
            let raft = self.rafts.get_mut(&cluster).unwrap();
            if !raft.has_quorum() {
                continue;
            }
            let is_first = !raft.members.iter().any(|member| member.started);
            if is_first
                || (monitors && !versions.is_empty() && raft.members.iter().all(|member| raft.up.contains(&member.id)))
            {
                agree_on_version(raft, &versions, is_first);
            }
            raft.revision += i64::from(writes);
            let (revision, up) = (raft.revision, raft.up.clone());
            raft.members.iter_mut().for_each(|member| member.started |= up.contains(&member.id));
            if writes {
                self.use_space(&members);
            }
            for name in members {
                self.data_slot(name).unwrap().as_mut().unwrap().revision = revision;
            }
            if writes && self.current == Some(cluster) {
                self.acknowledged = self.acknowledged.max(revision);
            }
        }
    }

    fn update_readiness(&mut self) {
        for name in self.pods.keys().cloned().collect::<Vec<_>>() {
            let pod = &self.pods[&name];
            let dead_since = pod.node.and_then(|node| self.dead_nodes.get(&node));
            let serves = self.data(&name).filter(|_| self.is_up(&name)).is_some_and(|data| {
                let raft = &self.rafts[&data.cluster];
                raft.has_quorum()
                    && raft.is_voter(data.member)
                    && raft.alarms.iter().all(|alarm| alarm.kind != AlarmKind::Corrupt)
            });
            let ready = match dead_since {
                Some(since) => pod.view.ready && self.clock - since < NODE_GRACE,
                None if pod.view.inherited.is_some() => self.is_up(&name),
                None => serves && pod.view.gate_open,
            };
            if ready != pod.view.ready {
                self.update_pod(&name, |pod| pod.view.ready = ready);
            }
        }
    }
}

fn agree_on_version(raft: &mut Raft, versions: &[u64], is_first: bool) {
    let minors = versions.iter().copied();
    let (lowest, highest) = (minors.clone().min().unwrap(), minors.max().unwrap());
    if raft.downgrading {
        raft.downgrading = highest > raft.minor;
    } else if is_first || lowest > raft.minor {
        raft.minor = lowest;
    }
}

pub fn cluster_id(token: &str) -> ClusterId {
    let mut hasher = DefaultHasher::new();
    token.hash(&mut hasher);
    ClusterId(hasher.finish() >> 16)
}
