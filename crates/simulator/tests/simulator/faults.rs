//! What people and machines do to a cluster.

use cluster_operator::{
    observe::{Child, Crash, Owner, PodState},
    resources::VolumeState,
};
use quorate_core::api::{BootstrapPolicy, EtcdClusterSpec, VolumeRetention};
use rand::RngExt;
use serde_json::json;

use super::model::{BAD_FLAG, BAD_REPOSITORY, Model, NODES, REPLACE_AFTER};

const VERSIONS: [&str; 7] = ["3.4.45", "3.5.19", "3.5.33", "3.5.33", "3.6.10", "3.6.14", "3.7.1"];

impl Model {
    pub fn first_spec(&mut self) {
        let (size, version) = (self.pick([1, 2, 3, 3, 3, 3, 4, 5, 5]).unwrap(), self.pick(VERSIONS).unwrap());
        let class = self.pick([None, Some("standard"), Some("standard"), Some("local")]).unwrap();
        self.edit(format_args!("size {size}, version {version}, class {class:?}"), |spec| {
            (spec.size, spec.version) = (size, Some(version.into()));
            spec.replace_after = Some(format!("{REPLACE_AFTER}s"));
            set_claim(spec, class, 1);
        });
        if self.chance(0.12) {
            self.set_bootstrap(true);
            if self.chance(0.7) {
                self.offer_restore("first");
            }
        }
    }

    pub fn set_bootstrap(&mut self, restore: bool) {
        let policy = restore.then_some(BootstrapPolicy { restore, join: None });
        self.edit(format_args!("bootstrap.restore {restore}"), |spec| spec.bootstrap = policy);
    }

    pub fn edit(&mut self, what: std::fmt::Arguments, edit: impl FnOnce(&mut EtcdClusterSpec)) {
        self.log(|| format!("EDIT {what}"));
        self.update_cluster(|cluster| {
            edit(&mut cluster.spec);
            *cluster.metadata.generation.get_or_insert(0) += 1;
        });
    }

    pub fn random_edit(&mut self) {
        match self.random.random_range(0..15) {
            0..3 => {
                let size = self.pick([0, 0, 1, 2, 3, 3, 4, 5, 5, 7, 9]).unwrap();
                self.set_size(size);
            }
            3..5 => {
                let mark = self.clock.to_string();
                self.edit(format_args!("an annotation"), |spec| {
                    spec.pod.get_or_insert_default().annotations.insert("edited".into(), mark);
                });
            }
            5 => self.edit(format_args!("a bad image"), |spec| spec.repository = Some(BAD_REPOSITORY.into())),
            6 => {
                let flag = self.pick([BAD_FLAG, BAD_FLAG, "--data-dir=/x"]).unwrap();
                self.edit(format_args!("{flag}"), |spec| {
                    spec.etcd.get_or_insert_default().extra_args = vec![flag.into()]
                });
            }
            7 => self.undo_mistakes(),
            8..11 => {
                let version = self.pick(VERSIONS).unwrap();
                self.edit(format_args!("version {version}"), |spec| spec.version = Some(version.into()));
            }
            11 => {
                let class = self.pick([None, Some("standard"), Some("local"), Some("missing")]).unwrap();
                let size = self.random.random_range(1..=3);
                self.edit(format_args!("class {class:?}, {size}Gi"), |spec| set_claim(spec, class, size));
            }
            12 => {
                let retention = self.pick([VolumeRetention::Retain, VolumeRetention::Delete]);
                self.edit(format_args!("{retention:?}"), |spec| spec.volume_retention = retention);
            }
            13 => self.set_bootstrap(!self.cluster.spec.bootstraps_from_restore()),
            _ => {
                let paused = self.chance(0.4);
                self.edit(format_args!("paused {paused}"), |spec| spec.paused = paused);
            }
        }
    }

    pub fn undo_mistakes(&mut self) {
        self.edit(format_args!("mistakes undone"), |spec| {
            (spec.repository, spec.paused) = (None, false);
            spec.etcd.iter_mut().for_each(|etcd| etcd.extra_args.clear());
            let claim = spec.pod.as_ref().and_then(|pod| pod.persistent_volume_claim_spec.as_ref());
            if let Some(class) = claim.and_then(|claim| claim.storage_class_name.clone()) {
                set_claim(spec, Some(if class == "missing" { "standard" } else { &class }), 3);
            }
        });
    }

    /// Only a `disaster` may destroy the data of a majority.
    pub fn random_fault(&mut self, disaster: bool) {
        let name = self.pick(self.pods.keys().cloned().collect::<Vec<_>>()).unwrap_or_default();
        let may_destroy = disaster || self.majority_survives(&name);
        let pod = self.pods.get(&name).filter(|pod| self.is_alive(pod) && pod.view.terminating_since.is_none());
        let (is_live, is_running) = (pod.is_some(), pod.is_some_and(|pod| self.is_running(pod)));
        let may_delete =
            is_live && (may_destroy || self.volumes.get(&name).is_some_and(|volume| !volume.view.terminating));
        let fault = match self.random.random_range(0..22) {
            0..3 if may_delete => self.delete_pod(&name),
            3..6 if may_delete => self.drain(&name),
            6 if is_running => self.stop_process(&name, "crashes", |_, _| {}),
            7 if is_running => self.stop_process(&name, "runs out of memory", |model, name| {
                model.starved.insert(name.into(), model.clock + 2 * REPLACE_AFTER);
            }),
            8 if is_running && may_destroy => {
                self.stop_process(&name, "is wiped", |model, name| *model.data_slot(name).unwrap() = None)
            }
            9 if is_running && may_destroy => self.stop_process(&name, "is corrupted", |model, name| {
                model.data_slot(name).unwrap().as_mut().unwrap().corrupt = true;
            }),
            10 if may_destroy && self.volumes.contains_key(&name) => {
                self.update_volume(&name, |volume| volume.view.terminating = true);
                format!("the claim of {name} is deleted")
            }
            11 if may_delete => {
                self.update_pod(&name, |pod| (pod.view.state, pod.view.ready) = (PodState::Finished, false));
                format!("the kubelet ends {name}")
            }
            12..15 => self.toggle_node(),
            15 => self.delete_child(),
            16..18 => self.toggle_restore(),
            18 if !disaster => self.recreate_cluster(),
            19 if disaster => self.roll_volumes_back(),
            20 | 21 if self.offers.is_empty() => self.ask_for_survivor_in_haste(&name),
            _ => return,
        };
        self.log(|| format!("FAULT {fault}"));
        self.surprises += 1;
        self.refresh();
    }

    pub fn majority_survives(&self, victim: &str) -> bool {
        let is_safe = |voter: &&String| {
            *voter != victim
                && self.keeps_data(voter)
                && self.volumes.get(*voter).is_none_or(|volume| !volume.view.terminating)
        };
        let voters = self.voters();
        2 * voters.iter().filter(is_safe).count() > voters.len()
    }

    pub fn delete_pod(&mut self, name: &str) -> String {
        let now = self.now();
        self.update_pod(name, |pod| pod.view.terminating_since = Some(now));
        format!("pod {name} is deleted")
    }

    pub fn racing_drain(&mut self) {
        let ready =
            self.pods.iter().filter(|(name, pod)| pod.view.ready && self.is_up(name) && self.has_lasting_data(name));
        if let Some(name) =
            self.pick(ready.map(|(name, _)| name.clone()).collect::<Vec<_>>()).filter(|_| self.chance(0.1))
        {
            let drained = self.drain(&name);
            self.log(|| format!("FAULT {drained}"));
            self.surprises += 1;
        }
    }

    fn drain(&mut self, name: &str) -> String {
        if !self.budget_allows(name) {
            return format!("the budget keeps {name} from a drain");
        }
        // The budget can only be as good as what it has been told.
        let status = self.status();
        let is_truthful =
            self.pods.iter().all(|(name, pod)| !pod.view.ready || (self.is_up(name) && self.has_quorum()));
        let is_current =
            self.budget.value().is_some() && status.observed_generation == self.cluster.metadata.generation;
        // A new voter comes under the budget once that has held still, and it follows the health of a joined source.
        let is_counted = self.pods[name].view.labelled_voter || !self.cluster.is_joined();
        let is_protected =
            is_truthful && is_current && is_counted && self.voters().len() >= 3 && self.pods[name].view.ready;
        self.delete_pod(name);
        self.refresh();
        self.require(!is_protected || self.has_quorum(), || format!("the budget let a drain of {name} cost quorum"));
        format!("{name} is drained")
    }

    pub fn stop_process(&mut self, name: &str, what: &str, then: impl FnOnce(&mut Self, &str)) -> String {
        then(self, name);
        self.crash(name, Crash::Other);
        format!("{name} {what}")
    }

    fn toggle_node(&mut self) -> String {
        let revived = self.pick(self.dead_nodes.keys().copied().collect::<Vec<_>>());
        match revived.filter(|_| self.dead_nodes.len() > 1 || self.chance(0.6)) {
            Some(node) => self.revive(node),
            None => {
                let node = self.random.random_range(0..NODES);
                self.dead_nodes.entry(node).or_insert(self.clock);
                format!("node n{node} dies")
            }
        }
    }

    pub fn revive(&mut self, node: usize) -> String {
        self.dead_nodes.remove(&node);
        self.revived.insert(node, self.now());
        // The operator reads that from the node, not from the pod.
        for (name, pod) in &mut self.pods {
            if let PodState::Unschedulable { stranded, .. } = &mut pod.view.state {
                *stranded &= self.volumes.get(name).and_then(|volume| volume.node).is_some_and(|tied| tied != node);
            }
        }
        let was_running =
            self.pods.iter().filter(|(_, pod)| pod.node == Some(node) && pod.view.state == PodState::Running);
        for name in was_running.map(|(name, _)| name.clone()).collect::<Vec<_>>() {
            self.update_pod(&name, |pod| {
                (pod.view.state, pod.serving, pod.view.ready) = (PodState::Starting, false, false)
            });
        }
        format!("node n{node} is back")
    }

    fn delete_child(&mut self) -> String {
        match self.random.random_range(0..4) {
            0 => self.join_list = Child::Missing,
            1 => self.budget = Child::Missing,
            service => self.services[service - 2] = Child::Missing,
        }
        "a Service, the join list or the budget is deleted".into()
    }

    /// Deleting the EtcdCluster and applying it again loses the status, and with it every recorded intent.
    pub fn recreate_cluster(&mut self) -> String {
        let status = self.status();
        let is_marked = |voter: &String| {
            self.volumes.get(voter).is_some_and(|volume| {
                volume.view.record.state == Some(VolumeState::Active)
                    && volume.view.owner == Owner::Nobody
                    && !volume.view.terminating
            })
        };
        let is_restoring = status.restore.is_some() && status.members.details.len() == 1;
        let is_plain = status.members.details.iter().all(|member| member.has_volume) && !is_restoring;
        if self.acknowledged == 0 || !is_plain || !self.voters().iter().all(is_marked) {
            return "nothing".into();
        }
        let orphan = self.chance(0.5);
        for name in self.pods.keys().cloned().collect::<Vec<_>>() {
            self.update_pod(&name, |pod| pod.view.owner = if orphan { Owner::Nobody } else { Owner::Predecessor });
            if !orphan {
                self.delete_pod(&name);
            }
        }
        if !orphan {
            // The Secrets stay, since the volumes own them too.
            (self.services, self.join_list, self.budget, self.network_policy) = Default::default();
        }
        self.delete_restore();
        self.update_cluster(|cluster| cluster.status = None);
        format!("the EtcdCluster is deleted (orphan: {orphan}) and created again")
    }

    pub fn roll_volumes_back(&mut self) -> String {
        let Some(raft) = self.current.and_then(|current| self.rafts.get_mut(&current)) else { return "nothing".into() };
        // The snapshot has the cluster's version, so it is not from before the padding for that.
        if !raft.has_old_log() {
            raft.old_log_until = None;
        }
        raft.revision = (raft.revision - 1000).max(1);
        "all volumes are rolled back to a snapshot".into()
    }
}

pub fn set_claim(spec: &mut EtcdClusterSpec, class: Option<&str>, gibibytes: u32) {
    let claim =
        |class| json!({"storageClassName": class, "resources": {"requests": {"storage": format!("{gibibytes}Gi")}}});
    spec.ephemeral = class.is_none().then_some(true);
    spec.pod.get_or_insert_default().persistent_volume_claim_spec =
        class.map(|class| serde_json::from_value(claim(class)).unwrap());
}
