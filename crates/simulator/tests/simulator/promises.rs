//! What must hold at every write, judged on the model's truth and not on what the operator believes.
//!
//! `is_informed` is false if something that no operator could foresee happened after the reconcile began to observe.

use cluster_operator::{
    act::WriteError,
    objects::{EtcdCall, Write},
    observe::{Alarm, AlarmKind, ObjectId},
};
use quorate_core::{
    api::{Condition, Departure, EtcdClusterStatus, MemberState, MemberStatus, SwitchPhase},
    reason::condition::AVAILABLE,
};

use super::{
    kubelet::cluster_id,
    model::{BAD_FLAG, BAD_REPOSITORY, Model, Pod, REPLACE_AFTER, minor, name_at},
};

impl Model {
    /// `is_current` is false for a reconcile that another has overtaken.
    pub fn judge_write(&mut self, write: &Write, is_informed: bool, is_current: bool) -> Result<(), WriteError> {
        self.judge_source(write, is_informed);
        let voters = self.voters();
        let up_before: Vec<_> = voters.iter().filter(|voter| self.is_up(voter)).collect();
        // Nobody has been served from a restore's copy that is thrown away for a fresh one.
        let is_unreached = self.status().restore.as_ref().is_some_and(|restore| {
            let is_switching = matches!(restore.phase, SwitchPhase::Committed | SwitchPhase::Switching);
            is_switching && !restore.reachable && matches!(write, Write::KillPod(pod) if pod.name == restore.member)
        });
        let is_informed = is_informed && !is_unreached;
        let with_data: Vec<_> =
            voters.iter().filter(|voter| self.keeps_data(voter) && self.admitted.contains(*voter)).collect();
        // A member that etcd has removed cannot run again, so its pod is no copy to keep when the voters diverge later.
        let is_removed = |pod: &ObjectId| {
            self.raft().is_some_and(|raft| raft.members.iter().all(|member| name_at(&member.peer_url) != pod.name))
        };
        let has_diverged = voters.iter().any(|voter| self.data(voter).is_some_and(|data| data.diverged));
        let is_useless = has_diverged && matches!(write, Write::DeletePod(pod) if is_removed(pod));
        let (had_quorum, had_copy) = (self.has_quorum(), self.has_latest_copy() && !is_useless);
        let is_protected = |pod: &ObjectId| {
            voters.contains(&pod.name)
                && self.is_up(&pod.name)
                && self.pods[&pod.name].view.ready
                // An inherited pod is ready even in an outage, so no precondition stops a write that comes after it.
                && (is_informed || self.pods[&pod.name].view.inherited.is_none())
                && !self.budget_allows(&pod.name)
        };
        // Two members that cannot take in a third must restart all the same, as must those beside a small source.
        let is_pinned =
            (voters.len() == 2 && self.raft().is_some_and(|raft| raft.minor < 4)) || self.cluster.is_joined();
        let overdraws = matches!(write, Write::DeletePod(pod) | Write::KillPod(pod) if is_protected(pod) && self.was_healthy(&pod.name) && !is_pinned);
        let password_was_safe = self.password_is_safe();
        self.apply(write)?;
        self.require(!overdraws, || format!("to {write} went round the disruption budget"));
        self.require(self.password_is_safe() || !password_was_safe, || {
            format!("to {write} could lock the operator out")
        });
        let is_restart = matches!(
            write,
            Write::DeletePod(_)
                | Write::EvictPod(_)
                | Write::SetPodSettings { .. }
                | Write::Etcd { call: EtcdCall::Defragment, .. }
        );
        let voters_now = self.voters();
        let stopped = up_before.iter().find(|voter| !self.is_up(voter) || !voters_now.contains(voter));
        let destroyed = with_data.iter().find(|voter| !self.keeps_data(voter) && voters_now.contains(voter));
        if is_informed {
            self.require(destroyed.is_none(), || format!("to {write} destroyed the data of a voter"));
            let is_only_a_pause = is_restart && voters.len() <= 2;
            self.require(!had_quorum || self.has_quorum() || is_only_a_pause, || format!("to {write} cost quorum"));
            self.require(!had_copy || self.has_latest_copy(), || format!("to {write} deleted the last copy"));
            let was_serving = stopped.is_some_and(|voter| self.admitted.contains(*voter) && self.was_healthy(voter));
            // etcd has no precondition for a removal, so a late one can meet a member that has come back meanwhile.
            let is_late_removal = !is_current && matches!(write, Write::Etcd { call: EtcdCall::Remove(_), .. });
            let is_second = had_quorum && was_serving && up_before.len() < voters.len() && !is_late_removal;
            self.require(!is_second, || format!("to {write} was a second disruption"));
        }
        match write {
            // Decided before a restore's commit. Old members serve until they are stopped, and the new one waits for that.
            Write::Gate { pod, .. } if !is_current && self.data(&pod.name).map(|data| data.cluster) != self.current => {
            }
            Write::Gate { pod, open: true } if is_informed => self.judge_admission(&pod.name),
            Write::CreatePod(pod) if is_informed => {
                let is_read = self
                    .status()
                    .survivor
                    .as_ref()
                    .is_some_and(|survivor| survivor.claim.as_ref() == Some(&pod.member.name));
                let name = &pod.member.name;
                self.require(!is_read || !is_current, || {
                    format!("{name} was started while a seed may read its volume")
                });
            }
            Write::Etcd { call: EtcdCall::Defragment, via } if is_informed => {
                let is_read =
                    self.data(via).is_some_and(|data| self.maintenance.running_backups.contains(&data.member));
                self.require(!is_read, || format!("{via} was defragmented under a backup"));
            }
            Write::Etcd { call: EtcdCall::Disarm(Alarm { kind: AlarmKind::Corrupt, .. }), .. } if is_informed => {
                self.require(!has_diverged, || "the CORRUPT alarm was cleared over diverged data".into());
            }
            Write::Etcd { call: EtcdCall::AddLearner { .. }, .. } => {
                let is_old = |voter: &&String| {
                    self.is_up(voter) && self.pods.get(*voter).is_some_and(|pod| minor(&pod.view.version) < 4)
                };
                let old = voters.iter().find(is_old).cloned();
                self.require(old.is_none(), || format!("{old:?} would take a learner for a voter"));
            }
            Write::Etcd { call: EtcdCall::Promote(id), .. } if is_informed => {
                let serves = self.raft().is_some_and(|raft| raft.up.contains(id));
                self.require(serves, || format!("to {write} made a voter of a learner that cannot serve"));
            }
            _ => {}
        }
        Ok(())
    }

    /// It may cost quorum, and no data.
    pub fn judge_hibernation(&mut self, name: &str, write: &Write, is_informed: bool) -> Result<(), WriteError> {
        let had_data =
            self.keeps_data(name) && self.admitted.contains(name) && self.voters().iter().any(|voter| voter == name);
        self.apply(write)?;
        self.require(!is_informed || !had_data || self.keeps_data(name), || {
            format!("to {write} for a hibernation destroyed its data")
        });
        // One that lands after the wake stops a member under the next reconcile.
        self.surprises += u64::from(!self.status().is_hibernated() || self.cluster.spec.size > 0);
        Ok(())
    }

    /// A member that comes back just as it is being restarted for its sickness is no second disruption.
    fn was_healthy(&self, name: &str) -> bool {
        self.status().members.details.iter().any(|member| member.name == name && member.healthy)
    }

    /// The user's Secret does not count, because it may change at any moment.
    fn password_is_safe(&self) -> bool {
        let auth_secret = self.maintenance.auth_secret.value().cloned().unwrap_or_default();
        let restored = auth_secret.restored.map(|restored| restored.password);
        self.raft().is_none_or(|raft| [None, auth_secret.password, auth_secret.next, restored].contains(&raft.password))
    }

    fn has_latest_copy(&self) -> bool {
        let latest = self.raft().map_or(0, |raft| raft.revision);
        self.pods.keys().chain(self.volumes.keys()).filter(|name| self.keeps_data(name)).any(|name| {
            self.data(name).is_some_and(|data| Some(data.cluster) == self.current && data.revision >= latest)
        }) || self.acknowledged == 0
            || !self.source_members().is_empty()
    }

    fn judge_admission(&mut self, name: &str) {
        self.require(self.voters().iter().any(|voter| voter == name), || {
            format!("{name} was admitted, and is no voter")
        });
        let is_open = self.cluster.spec.auth.is_some() && self.raft().is_some_and(|raft| raft.password.is_none());
        self.require(!is_open, || format!("{name} was admitted with authentication off"));
        // A pod on a dead node may be running for all that anyone knows.
        let is_old = |other: &&String| self.data(other).is_some_and(|data| Some(data.cluster) != self.current);
        let old = self.pods.keys().filter(is_old).find(|old| self.pods[*old].view.gate_open).cloned();
        self.require(old.is_none(), || format!("{name} was admitted while {old:?} of the old cluster may serve"));
    }

    /// Called after a whole reconcile during which there was no quorum.
    pub fn judge_outage(&mut self) {
        let is_green = Condition::find(&self.status().conditions, AVAILABLE).is_some_and(Condition::is_true);
        self.require(!is_green, || "status stayed green without quorum".into());
    }

    pub fn judge_status(&mut self, new: &EtcdClusterStatus, is_informed: bool) {
        self.judge_recovery(new, is_informed);
        if is_informed {
            self.judge_waits_for_schedule(new);
        }
        let old = self.status();
        let is_green = Condition::find(&new.conditions, AVAILABLE).is_some_and(Condition::is_true);
        let was_green = Condition::find(&old.conditions, AVAILABLE).is_some_and(Condition::is_true);
        let turns_green = is_green && !was_green && is_informed;
        let phase = |status: &EtcdClusterStatus| status.restore.as_ref().map(|restore| restore.phase);
        let committed =
            new.restore.as_ref().filter(|restore| restore.phase == SwitchPhase::Committed && phase(old) != phase(new));
        let is_repeat =
            committed.is_some_and(|restore| old.applied_restores.iter().any(|applied| applied.id == restore.id));
        self.require(!turns_green || self.has_quorum(), || "status turned green without quorum".into());

        if let Some(restore) = committed {
            let revision = self.rafts.get(&cluster_id(&restore.token)).map(|raft| raft.revision);
            let is_complete = revision.is_some() && (!is_informed || self.keeps_data(&restore.member));
            self.require(is_complete, || "a restore was committed without its data".into());
            self.require(revision > Some(self.acknowledged), || "a restore moved the revision back".into());
            let password = self.rafts.get(&cluster_id(&restore.token)).and_then(|raft| raft.password);
            let recorded = self.maintenance.auth_secret.value().and_then(|auth_secret| auth_secret.restored.as_ref());
            let is_recorded = password.is_none() || password == recorded.map(|recorded| recorded.password);
            self.require(is_recorded || !is_informed, || {
                "a restore was committed with no record of its password".into()
            });
            self.require(!is_repeat, || "a restore was applied twice".into());
        }
        for member in &new.members.details {
            let Some(before) = self.status().members.details.iter().find(|before| before.name == member.name) else {
                continue;
            };
            let is_assigned = before.settings != member.settings;
            if before.state == MemberState::Active && member.state == MemberState::Leaving && is_informed {
                self.judge_departure(member);
            }
            if is_assigned && new.bootstrap_token.is_none() {
                self.judge_assignment(member, new, is_informed);
            }
        }
    }

    fn judge_departure(&mut self, member: &MemberStatus) {
        let name = &member.name;
        let node =
            self.pods.get(name).and_then(|pod| pod.node).or(self.volumes.get(name).and_then(|volume| volume.node));
        let is_on_dead_node = node.is_some_and(|node| self.dead_nodes.contains_key(&node));
        // A node that is back shows only once its kubelet has ended, or started again, the pod that was stuck on it.
        let was_until_now = self.pods.get(name).is_some_and(|pod| {
            let revived = pod.node.and_then(|node| self.revived.get(&node).copied());
            pod.view.terminating_since.is_some_and(|since| self.clock - since.as_second() >= 45)
                || (pod.view.scheduled < revived && pod.view.running_since < revived)
        });
        // The model puts no limit on how long a first start takes, and one that is slow enough is a hang.
        let running_since = self.pods.get(name).and_then(|pod| pod.view.running_since);
        let hangs = self.data(name).is_some_and(|data| data.revision == 0)
            && running_since.is_some_and(|since| self.clock - since.as_second() >= REPLACE_AFTER / 2);
        let down_for = member.failing_since.map_or(0, |since| self.clock - since.as_second());

        let has_cause = match member.departure {
            _ if !self.voters().contains(name) => true,
            Some(Departure::Surplus) => true,
            Some(Departure::Failed) if !self.has_lasting_data(name) => down_for >= 30,
            Some(Departure::Failed) => {
                (is_on_dead_node || was_until_now || hangs || self.is_damaged(name)) && down_for >= REPLACE_AFTER
            }
            _ => !self.keeps_data(name),
        };
        self.require(has_cause, || format!("{name} was replaced as {:?} without cause", member.departure));
    }

    fn judge_assignment(&mut self, member: &MemberStatus, status: &EtcdClusterStatus, is_informed: bool) {
        let record = status.settings.iter().find(|settings| settings.hash == member.settings).unwrap();
        let settings = &record.value;
        let is_bad =
            settings.image.starts_with(BAD_REPOSITORY) || settings.etcd.extra_args.iter().any(|flag| flag == BAD_FLAG);
        // Every member is given what the spec said at the adoption, which the inherited pods do not run.
        let is_adopted_with = |pod: &Pod| pod.view.inherited.is_some() && record.presumed;
        let is_failing_with_them = |other: &&MemberStatus| {
            other.name != member.name
                && other.settings == member.settings
                && other.state == MemberState::Active
                && self.has_lasting_data(&other.name)
                && !self.pods.get(&other.name).is_some_and(is_adopted_with)
        };
        let is_second = status.members.details.iter().any(|other| is_failing_with_them(&other));
        let name = &member.name;
        // One that trusts none of the certificates in use is down whatever it is given.
        let is_second = is_second && self.pods.get(name).is_none_or(|pod| self.is_trusted(&pod.view.trust));
        let is_second = is_second && !self.pods.get(name).is_some_and(is_adopted_with);
        // After a lost status no settings are known to work, and a member that is broken already may try any.
        let may_try = status.settings.iter().all(|settings| !settings.proven)
            && self.pods.get(name).is_some_and(|pod| pod.view.is_broken());
        self.require(!(is_bad && is_second && !may_try && is_informed && self.has_quorum()), || {
            format!("bad settings spread to {name}")
        });

        let target = settings.version.release().unwrap();
        let is_chosen_freely = member.healthy || member.failed_on.is_some();
        let Some(cluster_minor) = self.raft().filter(|_| is_chosen_freely).map(|raft| raft.minor) else { return };
        let running = self.voters().into_iter().filter_map(|voter| self.pods.get(&voter)?.view.version.release());
        let is_below_floor = running.min().is_some_and(|lowest| {
            lowest.minor < target.minor && matches!((lowest.minor, lowest.patch), (5, ..32) | (6, ..11))
        });
        let is_supported = (cluster_minor..=cluster_minor + 1).contains(&target.minor) && !is_below_floor;
        // An edit during the bootstrap can leave a member on a version that it then merely keeps.
        let stays = self.pods.get(name).is_some_and(|pod| pod.view.version == settings.version);
        let before = self.status().members.details.iter().find(|before| before.name == *name);
        let earlier =
            self.status().settings.iter().find(|earlier| before.is_some_and(|before| before.settings == earlier.hash));
        let was_sent_before = earlier.is_some_and(|earlier| earlier.value.version == settings.version);
        self.require(is_supported || stays || was_sent_before, || {
            format!("{name} was sent to {target} in a cluster at 3.{cluster_minor}")
        });
    }
}
