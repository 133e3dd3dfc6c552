//! The cluster's half of a restore: seed a copy beside the live data, commit, and switch over.

use std::time::Duration;

use quorate_core::{
    api::{
        AppliedRestore, ClusterDefaults, MemberStatus, REVISION_BUMP, RestoreProgress, SettingsRecord, SwitchPhase,
        quota_for,
    },
    reason::{Finding, Reason},
};

use super::{Check, Planner, goal::Goal};
use crate::{
    names::seed_pod,
    objects::Write,
    observe::{AlarmKind, Binding, Crash, Offer, PodState, PodView, SeedState},
    resources::{ClaimRecord, VolumeState},
    settings,
    settings::flags,
};

/// How long a spoiled seed stays, with its message in status, before another is tried.
const RETRY_AFTER: Duration = Duration::from_secs(30);
/// A pod that has been terminating for this long has outlived its grace period.
const STUCK_AFTER: Duration = Duration::from_secs(45);

impl<'a> Planner<'a> {
    fn restore_phase(&self) -> SwitchPhase {
        self.status.restore.as_ref().map_or(SwitchPhase::Done, |restore| restore.phase)
    }

    pub(super) fn is_restoring(&self) -> bool {
        !matches!(self.restore_phase(), SwitchPhase::Done | SwitchPhase::Failed)
    }

    pub(super) fn is_switching(&self) -> bool {
        matches!(self.restore_phase(), SwitchPhase::Committed | SwitchPhase::Switching)
    }

    /// Whether a pod or volume of this name is neither a member's nor the present seed's.
    pub(super) fn is_stray(&self, name: &str) -> bool {
        let seeding = self.status.restore.as_ref().filter(|restore| restore.phase == SwitchPhase::Seeding);
        self.members().iter().all(|member| member.name != name)
            && seeding.is_none_or(|restore| restore.member != name && seed_pod(&restore.member) != name)
    }

    pub(super) fn old_pod(&self) -> Option<&'a PodView> {
        self.seen.pods.values().find(|pod| self.is_stray(&pod.object.name) && !pod.settings.is_empty())
    }

    /// So that one which is created again does not run. They came before any of ours.
    pub(super) fn record_old_restores(&mut self) {
        // A later cluster of the same name has not had them.
        if !self.status.adopted {
            return;
        }
        for old in &self.seen.old_restores {
            if self.status.applied_restores.iter().all(|applied| applied.id != old.id) {
                self.status.applied_restores.insert(0, old.clone());
            }
        }
    }

    pub(super) fn advance_restore(&mut self, goal: &Goal) -> Option<Finding> {
        if !self.is_switching() {
            self.follow_offers(goal);
        }
        let restore = self.status.restore.clone().filter(|_| self.is_restoring())?;
        let message = if self.is_switching() { self.switch(&restore) } else { self.seed(&restore, goal) };
        if let Some(restore) = &mut self.status.restore {
            restore.message.clone_from(&message);
        }
        self.is_restoring().then(|| Reason::Restoring.because(format!("EtcdRestore {}: {message}", restore.name)))
    }

    fn is_offered(&self, restore: &RestoreProgress) -> Option<bool> {
        let is_it = |offer: &Offer| offer.uid == restore.uid && offer.id == restore.id && offer.donor == restore.donor;
        let holds = |offer: &Offer| self.is_switching() || self.offer_holds(offer);
        self.seen.offers.as_ref().map(|offers| offers.iter().any(|offer| is_it(offer) && holds(offer)))
    }

    /// Even while paused: an EtcdRestore that is being deleted waits for it.
    pub(super) fn drop_withdrawn_seed(&mut self) {
        let seeding = self.status.restore.as_ref().filter(|restore| restore.phase == SwitchPhase::Seeding);
        if seeding.is_some_and(|restore| self.is_offered(restore) == Some(false)) {
            self.status.restore = None;
        }
    }

    fn follow_offers(&mut self, goal: &Goal) {
        self.drop_withdrawn_seed();
        match self.status.restore.as_ref().filter(|restore| restore.phase == SwitchPhase::Seeding) {
            Some(restore) if self.is_outdated_seed(restore, goal) => {
                self.status.restore = None;
            }
            Some(_) => return,
            None => {}
        }
        let is_new = |offer: &&Offer| {
            self.status.applied_restores.iter().all(|applied| applied.id != offer.id) && self.offer_holds(offer)
        };
        if let Some(offer) = self.seen.offers.iter().flatten().find(is_new).filter(|_| !goal.claim_refused)
            && !super::predates_learners(&self.settings_for_seed(goal).value.version)
        {
            self.status.restore = Some(self.accept(offer, goal));
        }
    }

    /// Whether an edit has made this attempt useless, or may mend one that is not getting anywhere.
    fn is_outdated_seed(&self, restore: &RestoreProgress, goal: &Goal) -> bool {
        let pod = self.seen.pods.get(&seed_pod_name(restore));
        let is_stuck =
            pod.is_none_or(|pod| !matches!(pod.state, PodState::Starting | PodState::Running | PodState::Finished));
        let member = self.seeded_member(restore);
        self.has_wrong_storage(&member, goal)
            || ((is_stuck || self.is_locked_out(&member)) && restore.settings != self.settings_for_seed(goal).hash)
    }

    /// The only member of the new cluster is no place to try out settings, unless the old ones work no more.
    fn settings_for_seed(&self, goal: &Goal) -> SettingsRecord {
        let base = self.last_good_settings().filter(|_| self.quorum.is_some()).unwrap_or(&goal.settings);
        let spec = &self.seen.cluster.spec;
        if let Some(version) = spec.requested_version().filter(|_| super::predates_learners(&base.value.version)) {
            return self.settings_from_spec(&version, &self.trust());
        }
        // The data was checked against the spec's quota, which no member may have run with yet.
        let defaults = self.defaults();
        let quota = defaults.quota.map(|quota| goal.claim.as_ref().map_or(quota, |claim| quota_for(claim.bytes)));
        let asked = settings::from_spec(spec, &ClusterDefaults { quota, ..defaults }, &base.value.version, "");
        match flags::with_quota_of(&base.value, &asked.value) {
            Some(roomier) => settings::trusting(roomier, &base.value.tls.trust),
            None => base.clone(),
        }
    }

    fn accept(&mut self, offer: &Offer, goal: &Goal) -> RestoreProgress {
        let live = self.quorum.map_or(0, |quorum| quorum.revision);
        let marked = self.seen.volumes.values().map(|volume| volume.record.revision_floor);
        let highest = marked
            .chain([self.status.revision, offer.donor.revision, offer.donor.highest_revision])
            .fold(live, i64::max);
        let record = self.settings_for_seed(goal);
        let settings = record.hash.clone();
        if self.settings(&settings).is_none() {
            self.status.settings.insert(0, record);
        }
        RestoreProgress {
            name: offer.name.clone(),
            uid: offer.uid.clone(),
            id: offer.id.clone(),
            phase: SwitchPhase::Seeding,
            donor: offer.donor.clone(),
            member: self.fresh_member_name("restored member"),
            has_volume: goal.claim.is_some(),
            settings,
            token: self.fresh_word("restore token", 24),
            revision: highest.saturating_add(REVISION_BUMP),
            reachable: false,
            message: String::new(),
        }
    }

    fn seeded_member(&self, restore: &RestoreProgress) -> MemberStatus {
        let settings = self.settings(&restore.settings).map(|it| it.value.clone()).unwrap_or_default();
        MemberStatus {
            name: restore.member.clone(),
            peer_url: settings::peer_url(&self.names, &restore.member, &settings),
            has_volume: restore.has_volume,
            started: true,
            settings: restore.settings.clone(),
            version: settings.version,
            problem: "it is starting".to_owned(),
            ..MemberStatus::default()
        }
    }

    fn create_seed_pod(&mut self, restore: &RestoreProgress) {
        self.start_pod(self.seeded_member(restore), Vec::new(), Some(restore.clone()));
    }

    /// What the user must settle before the old data may be replaced.
    fn obstacle_to_restore(&self, restore: &RestoreProgress, goal: &Goal) -> Option<String> {
        let offer = self.seen.offers.iter().flatten().find(|offer| offer.uid == restore.uid);
        if self.serves_v2() && !offer.is_some_and(|offer| offer.discards_v2_keys) {
            return Some(
                "The members serve etcd's v2 API, whose keys no restore brings back. Save any that you need, then set \
                 `discardV2Keys: true` on the EtcdRestore."
                    .to_owned(),
            );
        }
        // In an outage one member is better than none, and status then names what keeps the others out.
        let claim = goal.claim.as_ref().filter(|_| self.unavailability().is_none())?;
        let seed = self.seen.volumes.get(&restore.member);
        let class = claim.spec.storage_class_name.as_ref().or(seed.and_then(|seed| seed.class.as_ref()));
        self.lack_of_room(claim, class, (goal.size as u64).saturating_sub(seed.is_some().into()))
    }

    pub(super) fn serves_v2(&self) -> bool {
        let mut assigned = self.members().iter().filter_map(|member| self.settings(&member.settings));
        assigned.any(|settings| flags::serves_v2(&settings.value))
    }

    fn seed(&mut self, restore: &RestoreProgress, goal: &Goal) -> String {
        let meanwhile = if self.quorum.is_some() { " The old data still serves." } else { "" };
        if let Some(obstacle) = self.obstacle_to_restore(restore, goal) {
            return format!("{obstacle}{meanwhile}");
        }
        let copying = format!("Copying the donor.{meanwhile}");
        let member = self.seeded_member(restore);
        let volume = self.volume(&member);
        let pod_name = seed_pod_name(restore);
        let is_stuck = |old: &&PodView| old.terminating_since.is_some_and(|since| self.since(since) >= STUCK_AFTER);
        // After the commit the wait for it would be an outage.
        let stuck = self.seen.pods.values().find(is_stuck).filter(|_| self.quorum.is_some());
        let Some(pod) = self.seen.pods.get(&pod_name) else {
            // Without a volume the copy is a running etcd, whose leases would run down during the wait.
            if let Some(stuck) = stuck.filter(|_| !restore.has_volume) {
                return format!("{}{meanwhile}", waiting_for(stuck));
            }
            match &goal.claim {
                Some(claim) if volume.is_none() => {
                    let marks = ClaimRecord {
                        state: Some(VolumeState::Joining),
                        peer_url: member.peer_url,
                        ..Default::default()
                    };
                    let (claim, owned) = (Box::new(claim.clone()), goal.deletes_volumes);
                    self.writes.push(Write::CreateVolume {
                        name: member.name,
                        claim,
                        record: marks,
                        owned,
                        is_seed: true,
                    });
                }
                _ if volume.is_some_and(|volume| volume.terminating) => self.status.restore = None,
                _ if restore.has_volume || self.is_sealed(&member) => self.create_seed_pod(restore),
                _ => {}
            }
            return copying;
        };
        let volume_is_sound = volume.is_some_and(|volume| !volume.terminating && volume.binding != Binding::Lost);
        let is_sound = pod.terminating_since.is_none() && (volume_is_sound || !restore.has_volume);
        let serves = self.seen.probes.get(&pod_name).is_some_and(|it| it.as_ref().is_ok_and(|it| it.quorum.is_ok()));
        let is_complete = is_sound && pod.seed == Some(SeedState::Done) && (restore.has_volume || serves);
        if self.has_lost_keys(restore) {
            self.status.restore = None;
            return copying;
        }
        if let Some(stuck) = stuck.filter(|_| is_complete) {
            return format!("{}{meanwhile}", waiting_for(stuck));
        }
        let survivor = self.members().iter().find(|it| restore.donor.from_member.as_ref() == Some(&it.name));
        if let Some(doubt) = survivor.filter(|_| is_complete).and_then(|survivor| self.doubt_of_outage(survivor)) {
            return format!("The copy is ready, and waits until it is certain that quorum is lost: {doubt}.");
        }
        let is_offered = self.is_offered(restore) == Some(true);
        if Check::SeedBeforeCommit.passes(is_complete) && is_offered && self.has_recorded_seed_password() {
            return self.commit(restore, member);
        }
        let has_failed =
            pod.seed == Some(SeedState::Failed) || matches!(pod.state, PodState::Finished | PodState::Crashing { .. });
        if !is_sound || (has_failed && !is_complete && self.since(pod.created) >= RETRY_AFTER) {
            self.status.restore = None;
        }
        match &pod.state {
            PodState::Unschedulable { message, .. }
            | PodState::Blocked(message)
            | PodState::Crashing { message, .. } => {
                format!("Pod {pod_name} cannot copy the donor ({message}).{meanwhile}")
            }
            _ => copying,
        }
    }

    /// No client has reached the copy, so only the end of a lease can have moved its revision.
    fn has_lost_keys(&self, restore: &RestoreProgress) -> bool {
        let answer = self.seen.probes.get(&restore.member).and_then(|probe| probe.as_ref().ok());
        let revision = answer.and_then(|answer| answer.quorum.as_ref().ok()).map(|quorum| quorum.revision);
        !restore.has_volume && !restore.reachable && revision > Some(restore.revision)
    }

    /// One status write. The old members lose their records, which makes their pods and volumes strays.
    fn commit(&mut self, restore: &RestoreProgress, member: MemberStatus) -> String {
        self.status.restore = Some(RestoreProgress { phase: SwitchPhase::Committed, ..restore.clone() });
        self.status.applied_restores.push(AppliedRestore { id: restore.id.clone(), uid: restore.uid.clone() });
        self.status.members.details = vec![member];
        (self.status.revision_dropped, self.status.corruption_explained, self.status.defragmentation) =
            (false, false, None);
        (self.status.cluster_id, self.status.bootstrap_token, self.quorum) = (None, None, None);
        (self.held, self.status.awaiting_admission) = (None, true);
        let is_first = std::mem::take(&mut self.status.awaiting_restore);
        if is_first { "Starting the first member." } else { "Stopping the old members." }.to_owned()
    }

    fn switch(&mut self, restore: &RestoreProgress) -> String {
        let member = self.members().first().cloned().unwrap_or_default();
        let can_copy_again = self.old_pod().is_none() && self.is_offered(restore) == Some(true);
        if let Some(pod) = self.live_pod(&member).filter(|_| can_copy_again && self.has_lost_keys(restore)) {
            self.writes.push(Write::KillPod(pod.object.clone()));
            return "Leases ran out while the old members stopped. Copying the donor again.".to_owned();
        }
        let (phase, message) = match self.old_pod() {
            Some(old) if Check::OldPodsGone.is_on() => (SwitchPhase::Switching, waiting_for(old)),
            _ if member.healthy
                && (self.pod(&member).is_some_and(|pod| pod.ready) || self.has_alarm(AlarmKind::Corrupt)) =>
            {
                (SwitchPhase::Done, String::new())
            }
            _ if self.may_seed_again(restore, &member) => {
                match self.pod(&member) {
                    None => self.create_seed_pod(restore),
                    Some(pod) if pod.terminating_since.is_none() && self.since(pod.created) >= RETRY_AFTER => {
                        self.writes.push(Write::DeletePod(pod.object.clone()));
                    }
                    Some(_) => {}
                }
                (SwitchPhase::Switching, "The restored member's pod was lost. Copying the donor again.".to_owned())
            }
            // Done, so that another restore can be taken.
            _ if self.data_loss(&member).is_some()
                || self.is_beyond_restart(&member)
                || self.copy_cannot_finish(restore, &member)
                || self.status.revision_dropped =>
            {
                (SwitchPhase::Failed, "The restored data was lost.".to_owned())
            }
            _ if member.healthy => (SwitchPhase::Switching, format!("Admitting {} to the Service.", member.name)),
            _ => (SwitchPhase::Switching, format!("Waiting for {}: {}.", member.name, member.problem)),
        };
        // Recorded before the pod gets the labels that put it in the Services.
        let has_copy = self.live_pod(&member).is_some_and(|pod| !pod.is_seeding());
        let reachable = restore.reachable || (has_copy && self.old_pod().is_none());
        self.status.restore = Some(RestoreProgress { phase, reachable, ..restore.clone() });
        message
    }

    /// Its pod cannot work, and its data would go with that pod.
    fn is_beyond_restart(&self, member: &MemberStatus) -> bool {
        let is_broken = |pod: &PodView| matches!(pod.state, PodState::Blocked(_) | PodState::Crashing { .. });
        let has_lost_claim = self.volume(member).is_some_and(|volume| volume.terminating);
        // Even with settings that have not worked yet: nothing is deleted for it, and no other way leads on.
        let is_unreadable = |pod: &PodView| matches!(pod.state, PodState::Crashing { cause: Crash::DataCorrupt, .. });
        self.pod(member).is_some_and(|pod| is_unreadable(pod) || (has_lost_claim && is_broken(pod)))
            || (self.is_locked_out(member) && !self.data_outlives_pod(member))
    }

    fn copy_cannot_finish(&self, restore: &RestoreProgress, member: &MemberStatus) -> bool {
        self.live_pod(member).is_some_and(|pod| match pod.seed {
            Some(SeedState::Failed) => self.is_offered(restore).is_some(),
            Some(SeedState::Copying) => {
                self.is_offered(restore) == Some(false) && self.since(pod.created) >= RETRY_AFTER
            }
            Some(SeedState::Done) | None => false,
        })
    }

    fn may_seed_again(&self, restore: &RestoreProgress, member: &MemberStatus) -> bool {
        !restore.has_volume
            && self.live_pod(member).is_none_or(|pod| pod.seed == Some(SeedState::Failed))
            && !restore.reachable
            && self.is_offered(restore) == Some(true)
    }
}

fn seed_pod_name(restore: &RestoreProgress) -> String {
    if restore.has_volume { seed_pod(&restore.member) } else { restore.member.clone() }
}

pub(super) fn waiting_for(old: &PodView) -> String {
    format!(
        "Waiting for the old pod {} on node {} to stop. If that node is dead, make sure that it is off, then \
         force-delete the pod.",
        old.object.name,
        old.node.as_deref().unwrap_or("none")
    )
}
