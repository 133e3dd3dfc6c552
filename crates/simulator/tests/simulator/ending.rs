//! Once faults stop, the cluster must reach its spec, with no help but what its status asks for.

use std::{cell::RefCell, rc::Rc};

use cluster_operator::{resources::VolumeState, settings};
use quorate_core::{
    api::{Condition, TokenSettings},
    reason::{
        Reason,
        condition::{AVAILABLE, READY, SPEC_ACCEPTED},
    },
};

use super::{
    faults::set_claim,
    model::{Model, minor},
    operator::{Reconcile, summary},
};

/// Enough for nine members to be replaced one by one after a dead node has been waited out.
const MOST_RECONCILES: u32 = 1000;
/// How long a person watches a condition before following its advice.
const PATIENCE: u32 = 60;

pub fn settle(model: &Rc<RefCell<Model>>) {
    model.borrow_mut().stop_faults();
    let (mut unchanged_for, mut held_for) = (0, 0);
    for _ in 0..MOST_RECONCILES {
        let (writes, conditions) = (model.borrow().writes, model.borrow().status().conditions.clone());
        let mut reconcile = Reconcile::start(model, 0, false);
        while !reconcile.step() {}
        let mut model = model.borrow_mut();
        unchanged_for = if model.status().conditions == conditions { unchanged_for + 1 } else { 0 };
        // Other conditions may keep changing while the spec is held.
        held_for = if model.holds_version() { held_for + 1 } else { 0 };
        if model.violation.is_some() {
            return;
        } else if model.reason(READY) == Some(Reason::Settled) && model.writes == writes {
            return model.judge_ending();
        } else if unchanged_for >= PATIENCE
            || held_for >= 3 * PATIENCE
            || model.reason(READY) == Some(Reason::VersionHeld)
        {
            model.follow_advice();
            (unchanged_for, held_for) = (0, 0);
        }
        model.tick();
    }
    let mut model = model.borrow_mut();
    let (reason, status) = (model.reason(READY), summary(model.status()));
    model.require(false, || format!("it never got past {reason:?}: {status}"));
}

impl Model {
    pub fn reason(&self, type_: &str) -> Option<Reason> {
        Condition::find(&self.cluster.status.as_ref()?.conditions, type_)?.known_reason()
    }

    fn holds_version(&self) -> bool {
        matches!(self.reason(SPEC_ACCEPTED), Some(Reason::VersionHeld | Reason::PreparingVersionChange))
    }

    fn stop_faults(&mut self) {
        // As the last fault, because new writes would soon cover it up.
        if self.chance(0.03) {
            let fault = self.roll_volumes_back();
            self.log(|| format!("FAULT {fault}"));
        }
        self.log(|| "FAULTS STOP".into());
        self.undo_mistakes();
        if self.cluster.spec.size == 0 {
            self.set_size(3);
        }
        self.starved.clear();
        self.maintenance.overwrites = false;
        for node in self.dead_nodes.keys().copied().collect::<Vec<_>>() {
            let there = |name: &&String| {
                self.pods.get(*name).and_then(|pod| pod.node).or(self.volumes.get(*name).and_then(|volume| volume.node))
                    == Some(node)
            };
            let voters = self.voters();
            let victims: Vec<_> = voters.iter().filter(there).collect();
            let can_do_without =
                self.dead_nodes.len() == 1 && matches!(victims[..], [one] if self.majority_survives(one));
            if !can_do_without || self.chance(0.3) {
                let back = self.revive(node);
                self.log(|| back);
            }
        }
        self.surprises += 1;
    }

    /// Each remedy is allowed only where the operator really cannot do without it.
    fn follow_advice(&mut self) {
        let status = self.status().clone();
        let (voters, ready) = (self.voters(), self.reason(READY));
        let is_stuck = |name: &&String| self.pods[*name].view.terminating_since.is_some();
        let stuck: Vec<_> = self.pods.keys().filter(is_stuck).cloned().collect();
        let is_beyond_repair = |name: &&String| {
            let node = self.volumes.get(*name).and_then(|volume| volume.node);
            !self.is_up(name)
                && (!self.has_lasting_data(name) || node.is_some_and(|node| self.dead_nodes.contains_key(&node)))
        };
        let beyond_repair: Vec<_> = voters.iter().filter(is_beyond_repair).cloned().collect();
        let is_lost = status.revision_dropped
            || 2 * beyond_repair.len() >= voters.len()
            || self.raft().is_some_and(|raft| raft.revision < self.acknowledged);
        if self.holds_version() {
            let running = |name: &String| self.pods.get(name).map(|pod| pod.view.version.clone()).unwrap_or_default();
            let versions = status.members.details.iter().map(|member| {
                if status.bootstrap_token.is_some() { running(&member.name) } else { member.version.clone() }
            });
            let version = self.pick(versions.filter(|version| !version.is_empty()).collect::<Vec<_>>());
            let version = version.map(|version| version.to_string());
            self.edit(format_args!("as advised, version {version:?}"), |spec| spec.version.clone_from(&version));
        } else if let Some(version) = self.version_reached_unseen() {
            self.edit(format_args!("as etcd's exit says, version {version}"), |spec| {
                spec.version = Some(version.clone())
            });
        } else if matches!(ready, Some(Reason::Restoring | Reason::WaitingForCleanup)) && !stuck.is_empty() {
            self.log(|| format!("ADVICE {stuck:?} are force-deleted"));
            self.pods.retain(|name, _| !stuck.contains(name));
        } else if ready == Some(Reason::QuorumLost) && !is_lost && !stuck.is_empty() {
            // No operator may end a pod on a dead node.
            self.log(|| format!("ADVICE {stuck:?} are force-deleted"));
            self.pods.retain(|name, _| !stuck.contains(name));
        } else if matches!(ready, Some(Reason::DataLost | Reason::RevisionDropped | Reason::QuorumLost)) {
            self.require(is_lost, || format!("quorum could have come back: {}", summary(&status)));
            self.require(self.reason(AVAILABLE).is_some(), || "status is green on lost data".into());
            self.recover_as_advised();
        } else if let Some(record) = status.defragmentation.as_ref().filter(|_| ready == Some(Reason::Defragmenting)) {
            let serves = self.pods.get(&record.member).is_some_and(|pod| pod.view.gate_open);
            // One whose node died under the call counts as failing once Kubernetes has deleted its pod.
            let is_dead = self.pods.get(&record.member).is_some_and(|pod| !self.is_alive(pod));
            self.require(serves || is_dead, || {
                format!("{} waits for a backup, and is out of the Service", record.member)
            });
            self.log(|| "ADVICE the backup ends".into());
            self.maintenance.running_backups.clear();
        } else if ready == Some(Reason::InvalidSpec) && status.adopted && status.members.details.is_empty() {
            self.edit(format_args!("as advised, volumes"), |spec| set_claim(spec, Some("standard"), 3));
        } else if ready == Some(Reason::AmbiguousData) && status.adopted {
            // They get it one by one, and the status was lost halfway.
            self.log(|| "ADVICE the adopted claims without the cluster's ID are given it".into());
            let id = self.current;
            for name in self.volumes.keys().cloned().collect::<Vec<_>>() {
                self.update_volume(&name, |volume| {
                    volume.view.record.cluster_id = volume.view.record.cluster_id.or(id)
                });
            }
        } else if ready == Some(Reason::AwaitingRestore) {
            if self.chance(0.3) { self.set_bootstrap(false) } else { self.recover_as_advised() }
        } else if ready == Some(Reason::CorruptionUnclear) {
            self.settle_corruption();
        } else if matches!(ready, Some(Reason::RolloutStuck | Reason::Bootstrapping))
            && let Some(name) = self.pick(voters.iter().filter(|voter| !self.keeps_data(voter)).collect::<Vec<_>>())
        {
            self.log(|| format!("ADVICE the claim and pod of {name} are deleted"));
            self.volumes.remove(name);
            self.pods.remove(name);
        }
        self.surprises += 1;
    }

    /// An edit can overtake members that have started, but that the operator has not yet seen. etcd then refuses it.
    fn version_reached_unseen(&self) -> Option<String> {
        let (reached, asked) = (self.raft()?.minor, minor(&self.cluster.spec.requested_version()?));
        let was_seen = self
            .status()
            .members
            .details
            .iter()
            .all(|member| !member.version.is_empty() && minor(&member.version) >= reached);
        // Where the status was lost, a sole member that crashes may have been upgraded, and is given the next version.
        let was_seen = was_seen
            && !matches!(&self.status().members.details[..], [sole] if sole.healthy_on.is_none() && !self.is_up(&sole.name));
        let is_refused = !(reached..=reached + 1).contains(&asked) || (asked >= 7 && self.raft()?.has_old_log());
        (!was_seen && is_refused).then(|| format!("3.{reached}.40"))
    }

    fn settle_corruption(&mut self) {
        let voters = self.voters();
        let (diverged, sound): (Vec<_>, Vec<_>) =
            voters.iter().filter(|voter| self.is_up(voter)).partition(|voter| !self.keeps_data(voter));
        if diverged.is_empty() {
            self.log(|| "ADVICE the alarm is cleared by hand".into());
            self.rafts.values_mut().for_each(|raft| raft.alarms.clear());
        } else {
            self.require(2 * sound.len() <= voters.len(), || "a majority shows who is corrupt".into());
            self.recover_as_advised();
        }
    }

    fn judge_ending(&mut self) {
        let (spec, voters, status) = (self.cluster.spec.clone(), self.voters(), self.status().clone());
        let ring = self.maintenance.keyring.value().cloned();
        let (defaults, trust) = (self.cluster.defaults(), ring.as_ref().map_or("", |ring| &ring.installed));
        let key = self.token_key.value().filter(|_| spec.auth.is_some() && defaults.jwt);
        let tokens = key.map(|key| TokenSettings { key: key.clone(), seconds: 600 });
        let wanted = settings::with_tokens(
            settings::from_spec(&spec, &defaults, &spec.requested_version().unwrap(), trust),
            tokens,
        )
        .hash;
        let given = self.maintenance.given.as_ref();
        let is_certified = ring.is_none_or(|ring| {
            ring.expires > self.now() && given.is_none_or(|given| given.made_from == ring.made_from)
        });
        self.require(is_certified, || "it is settled with the wrong certificates".into());
        let is_tended =
            self.raft().is_some_and(|raft| raft.alarms.is_empty() && raft.password == self.maintenance.wanted_password);
        self.require(is_tended, || "it is settled with an alarm, or the wrong password".into());
        let claim = settings::ClaimTemplate::from_spec(&spec, &defaults)
            .unwrap()
            .map(|claim| (claim.spec.storage_class_name, claim.bytes));
        let is_closed = !defaults.network_policy || spec.tls.is_some() || self.network_policy.value().is_some();
        self.require(is_closed, || "it is settled without its NetworkPolicy".into());
        let is_as_asked = |name: &String| {
            // One that grew before the size was set back stays larger.
            let asked = claim.as_ref().map_or(0, |(_, bytes)| *bytes);
            let volume =
                self.volume(name).map(|volume| (volume.view.class.clone(), volume.view.requested_bytes.min(asked)));
            let pod = &self.pods[name].view;
            self.is_up(name) && pod.ready && pod.settings == wanted && pod.seed.is_none() && volume == claim
        };
        let members = self.raft().map_or(0, |raft| raft.members.len());
        let matches = members == spec.size as usize && voters.len() == members && voters.iter().all(is_as_asked);
        self.require(matches, || format!("it is settled, but not as its spec says: {}", summary(&status)));

        let pods = self.pods.iter().filter(|(_, pod)| pod.view.terminating_since.is_none()).map(|(name, _)| name);
        let is_in_use = |name: &&String| {
            !self.volumes[*name].view.terminating && self.volumes[*name].view.record.state != Some(VolumeState::Retired)
        };
        let leftover = pods.chain(self.volumes.keys().filter(is_in_use)).find(|name| !voters.contains(name)).cloned();
        self.require(leftover.is_none(), || format!("{leftover:?} was left behind"));

        let revision = self.raft().map_or(0, |raft| raft.revision);
        self.require(revision >= status.revision && !status.revision_dropped, || {
            "it is green below a revision that it had reached".into()
        });
        let is_applied = |id: &String| status.applied_restores.iter().any(|applied| applied.id == *id);
        let is_refused = status.survivor.as_ref().is_some_and(|survivor| !survivor.refusal.is_empty());
        self.require(is_refused || self.offers.iter().all(|offer| is_applied(&offer.id)), || {
            "a restore was never taken".into()
        });
    }
}
