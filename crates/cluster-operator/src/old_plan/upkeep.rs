//! Gives each recorded member its volume, pod, labels and gate, and clears away what no member uses.

use quorate_core::{
    api::{Departure, MemberState, MemberStatus, REVISION_BUMP, RestoreProgress, SwitchPhase},
    reason::{Finding, Reason},
};

use super::{Check, Planner, goal::Goal};
use crate::{
    objects::Write,
    observe::{AlarmKind, Binding, Owner, PodState, PodView, VolumeView},
    resources::{ClaimRecord, NewPod, VolumeState},
};

impl Planner<'_> {
    pub(super) fn keep_members(&mut self, goal: &Goal) -> Option<Finding> {
        // During a switch the restored member waits for the old ones to stop.
        let may_start = !self.is_switching() || Check::OldPodsGone.passes(self.old_pod().is_none());
        for member in self.members().to_vec() {
            let is_out =
                member.state == MemberState::Leaving && Check::RemovedBeforeCleanup.passes(member.id.is_none());
            if is_out {
                self.clean_up_after(&member, goal);
            } else if may_start && !self.is_held(&member) && !self.is_copy(&member) {
                self.keep_volume(&member, goal);
                self.keep_pod(&member, goal);
            }
        }
        self.clear_strays(goal);
        self.growing_volume()
    }

    fn marks(&self, member: &MemberStatus) -> ClaimRecord {
        let is_active = member.started && matches!(member.state, MemberState::Active | MemberState::Leaving);
        let was_active = self.volume(member).is_some_and(|volume| volume.record.state == Some(VolumeState::Active));
        let is_learner = member.departure == Some(Departure::Abandoned);
        let restored_at =
            self.status.restore.iter().filter(|it| it.phase != SwitchPhase::Seeding).map(|it| it.revision);
        let reached = restored_at
            .chain(self.volume(member).map(|it| it.record.revision_floor))
            .fold(self.status.revision, i64::max);
        ClaimRecord {
            state: Some(if was_active || (is_active && !is_learner) {
                VolumeState::Active
            } else {
                VolumeState::Joining
            }),
            cluster_id: self.status.cluster_id,
            member_id: member.id,
            peer_url: member.peer_url.clone(),
            version: member.version.clone(),
            applied_restores: self.status.applied_restores.clone(),
            revision_floor: reached - reached % (REVISION_BUMP / 10),
            adopted: self.status.adopted,
            defaults: self.status.defaults.filter(|defaults| defaults.network_policy || defaults.quota.is_some()),
            ran_as: self.volume(member).and_then(|volume| volume.record.ran_as),
        }
    }

    fn mark(&mut self, volume: &VolumeView, marks: ClaimRecord, goal: &Goal) {
        let owned = goal.deletes_volumes;
        if volume.record != marks || (volume.owner == Owner::ThisCluster) != owned {
            self.writes.push(Write::LabelVolume { volume: volume.object.clone(), record: marks, owned });
        }
    }

    /// Even while paused: otherwise deleting the cluster would take volumes that the spec says to retain.
    pub(super) fn release_volumes(&mut self, goal: &Goal) {
        for volume in
            self.seen.volumes.values().filter(|volume| volume.owner == Owner::ThisCluster && !goal.deletes_volumes)
        {
            self.mark(volume, volume.record.clone(), goal);
        }
    }

    fn retire(&mut self, volume: &VolumeView, goal: &Goal) {
        if volume.record.state != Some(VolumeState::Retired)
            || (volume.owner == Owner::ThisCluster) != goal.deletes_volumes
        {
            self.mark(volume, ClaimRecord { state: Some(VolumeState::Retired), ..volume.record.clone() }, goal);
        }
    }

    /// Whether the member may be given empty storage: etcd expects it, and it has never held anything.
    fn may_start_blank(&self, member: &MemberStatus) -> bool {
        let is_expected =
            member.state == MemberState::Active || (member.state != MemberState::Leaving && member.id.is_some());
        is_expected && self.is_surely_unstarted(member)
    }

    fn keep_volume(&mut self, member: &MemberStatus, goal: &Goal) {
        let marks = self.marks(member);
        match (self.volume(member), &goal.claim) {
            (None, Some(claim)) if member.has_volume && self.may_start_blank(member) && self.pod(member).is_none() => {
                let (name, claim) = (member.name.clone(), Box::new(claim.clone()));
                self.writes.push(Write::CreateVolume {
                    name,
                    claim,
                    record: marks,
                    owned: goal.deletes_volumes,
                    is_seed: false,
                });
            }
            (None, _) => {}
            (Some(volume), claim) => {
                let can_grow =
                    volume.binding == Binding::Bound && !volume.terminating && !self.has_wrong_storage(member, goal);
                let before = self.writes.len();
                self.mark(volume, marks, goal);
                let larger = claim.as_ref().filter(|claim| can_grow && claim.bytes > volume.requested_bytes);
                if let Some(claim) = larger.filter(|_| self.writes.len() == before) {
                    self.writes.push(Write::GrowVolume { volume: volume.object.clone(), bytes: claim.bytes });
                }
            }
        }
    }

    fn growing_volume(&self) -> Option<Finding> {
        let mut volumes = self.members().iter().filter_map(|member| self.volume(member));
        let volume = volumes.find(|it| it.binding == Binding::Bound && it.capacity_bytes < it.requested_bytes)?;
        Some(Reason::GrowingVolumes.because(format!(
            "Waiting for the storage driver to grow volume claim {}. Its events show the progress.",
            volume.object.name
        )))
    }

    fn keep_pod(&mut self, member: &MemberStatus, goal: &Goal) {
        let Some(pod) = self.pod(member) else { return self.create_pod(member, goal) };
        // The log of one that died of its upgrade says why.
        if pod.terminating_since.is_some() || (pod.state == PodState::Finished && self.died_of_upgrade(member, goal)) {
            return;
        }
        // The budget is raised first: one more counted pod under the old budget would allow two evictions.
        let voter = self.wears_voter_label(member) && (pod.labelled_voter || self.budget_is_current(goal));
        let waits_for_absent_claim = member.has_volume && self.volume(member).is_none_or(|volume| volume.terminating);
        if pod.state == PodState::Finished || (waits_for_absent_claim && self.may_start_blank(member)) {
            self.writes.push(Write::DeletePod(pod.object.clone()));
        } else if !pod.labelled && self.is_switching() && self.status.restore.as_ref().is_some_and(|it| !it.reachable) {
            // It joins the Services only once status says that it may have.
        } else if !pod.labelled || pod.labelled_voter != voter || pod.owner != Owner::ThisCluster {
            self.writes.push(Write::LabelPod { pod: pod.object.clone(), voter });
        } else if let Some(open) = self.gate(member, pod).filter(|open| *open != pod.gate_open) {
            self.writes.push(Write::Gate { pod: pod.object.clone(), open });
        } else if pod.certificates != self.current_leaves() && !self.current_leaves().is_empty() {
            self.writes
                .push(Write::RefreshPod { pod: pod.object.clone(), certificates: self.current_leaves().to_owned() });
        }
    }

    fn create_pod(&mut self, member: &MemberStatus, goal: &Goal) {
        let has_storage = match self.volume(member) {
            _ if !member.has_volume => self.may_start_blank(member),
            Some(volume) => {
                let is_being_replaced = volume.binding == Binding::Pending && self.has_wrong_storage(member, goal);
                !volume.terminating && volume.binding != Binding::Lost && !is_being_replaced
            }
            None => false,
        };
        if has_storage && self.join_entry_is_current(member) {
            self.start_pod(member.clone(), self.leaving_pods(goal), None);
        }
    }

    pub(super) fn start_pod(&mut self, member: MemberStatus, leaving: Vec<String>, seed: Option<RestoreProgress>) {
        if let Some(settings) =
            self.settings(&member.settings).filter(|it| self.can_mount(&it.value.tls.trust)).cloned()
        {
            let certificates = self.current_leaves().to_owned();
            let (adopted, ran_as) = (self.status.adopted, self.volume(&member).and_then(|volume| volume.record.ran_as));
            let pod = NewPod { member, settings, certificates, adopted, ran_as, leaving, seed };
            self.writes.push(Write::CreatePod(Box::new(pod)));
        }
    }

    /// Whether clients should reach the pod, or `None` if we cannot tell. Then its own readiness probe decides, so
    /// that an operator cut off from a sound cluster does not take it out of service.
    fn gate(&self, member: &MemberStatus, pod: &PodView) -> Option<bool> {
        let answer = self.seen.probes.get(&member.name).and_then(|probe| probe.as_ref().ok());
        let is_foreign = answer.is_some_and(|it| self.status.cluster_id.is_some_and(|id| id != it.cluster_id));
        if is_foreign
            || self.revision_dropped().is_some()
            || member.state == MemberState::Leaving
            || self.is_set_aside(member)
        {
            return Some(false);
        }
        // Clients may write only once the loss of this member's data could be noticed, even with status lost.
        let is_marked = || self.volume(member).is_none_or(|volume| volume.record == self.marks(member));
        // An operator without credentials must not let the Service empty as pods come and go.
        let runs = member.started && pod.state == PodState::Running;
        let is_sound = member.healthy || (self.seen.no_access.is_some() && runs && !self.is_switching());
        if pod.gate_open && member.healthy {
            return None;
        }
        let is_fit = is_sound
            && member.state == MemberState::Active
            && self.is_sealed(member)
            && is_marked()
            && !self.awaits_auth()
            && !self.awaits_network_policy();
        if Check::AdmitOnlyVoters.passes(is_fit) {
            return Some(true);
        }
        (pod.gate_open && !member.healthy && self.majority_is_healthy()).then_some(false)
    }

    /// The record goes last, so that a crash in between forgets nothing.
    fn clean_up_after(&mut self, member: &MemberStatus, goal: &Goal) {
        let before = self.writes.len();
        // Should the others fail just as it leaves, its data is the best that there is.
        let others_are_sound =
            self.majority_is_healthy() && !self.status.revision_dropped && !self.has_alarm(AlarmKind::Corrupt);
        if let Some(pod) = self.live_pod(member) {
            let is_sound =
                member.started && matches!(member.departure, Some(Departure::Surplus | Departure::Abandoned));
            if is_sound && !self.data_outlives_pod(member) && !others_are_sound {
                return;
            }
            self.writes.push(Write::DeletePod(pod.object.clone()));
        }
        if let Some(volume) = self.volume(member).filter(|volume| !volume.terminating) {
            // The volume of a member that failed is evidence, and stays whatever the retention.
            let is_spare_copy = match member.departure {
                Some(Departure::Abandoned) => true,
                Some(Departure::Surplus) => goal.deletes_volumes,
                _ => false,
            };
            if is_spare_copy && others_are_sound {
                self.writes.push(Write::DeleteVolume(volume.object.clone()));
            } else {
                self.retire(volume, goal);
            }
        }
        if self.writes.len() == before {
            self.departed.push(member.name.clone());
        }
    }

    /// A pod or volume without a record is let go only when etcd's own list, or a restore, shows that it is no member's.
    fn clear_strays(&mut self, goal: &Goal) {
        let seen = self.seen;
        let is_certain = self.is_switching() || (self.majority_is_healthy() && self.revision_dropped().is_none());
        let pods: Vec<_> =
            seen.pods.values().filter(|pod| self.is_stray(&pod.object.name) && !pod.settings.is_empty()).collect();
        // A late write can give a claim to a member that has since been told to do without.
        let is_unused =
            |name: &str| self.is_stray(name) || self.members().iter().any(|it| it.name == name && !it.has_volume);
        let volumes: Vec<_> =
            seen.volumes.values().filter(|it| is_unused(&it.object.name) && !it.terminating).collect();
        for pod in pods {
            if pod.terminating_since.is_none() && (is_certain || !pod.labelled) {
                let stop = if self.is_switching() { Write::KillPod } else { Write::DeletePod };
                self.writes.push(stop(pod.object.clone()));
            }
        }
        for volume in volumes {
            match volume.record.state {
                None => {}
                Some(VolumeState::Joining) if volume.is_seed && !self.is_switching() => {
                    self.writes.push(Write::DeleteVolume(volume.object.clone()));
                }
                Some(state) if is_certain || state == VolumeState::Retired => self.retire(volume, goal),
                Some(_) => {}
            }
        }
    }
}
