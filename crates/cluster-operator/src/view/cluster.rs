//! A cluster and its members: each record in status, joined with the pod, the volume and the answer that belong to it.

use std::{ops::Deref, time::Duration};

use jiff::Timestamp;
use quorate_core::api::{
    ClusterDefaults, Departure, EtcdClusterSpec, EtcdClusterStatus, EtcdVersion, MemberRole, MemberState, MemberStatus,
    RestoreProgress, SettingsRecord, SwitchPhase,
};
use ring::digest::{SHA256, digest};

use super::checks::Checks;
use crate::{
    names::{Names, seed_pod},
    observe::{AlarmKind, Answer, Observed, PodView, Quorum, VolumeView},
    settings,
    tls::KeyringView,
};

#[derive(Clone)]
pub struct Cluster<'a> {
    pub observed: &'a Observed,
    pub checks: Checks,
    pub names: Names,
    /// The records of members, settings and restores, which become part of the next status.
    pub status: EtcdClusterStatus,
    /// What a member of this cluster answered with quorum behind it.
    pub quorum: Option<&'a Quorum>,
    /// The member that is kept without a pod, so that a restore can copy its volume.
    pub survivor: Option<String>,
}

/// A member's record, in its cluster.
#[derive(Clone, Copy)]
pub struct Member<'a> {
    pub cluster: &'a Cluster<'a>,
    pub record: &'a MemberStatus,
}

impl Deref for Member<'_> {
    type Target = MemberStatus;

    fn deref(&self) -> &MemberStatus {
        self.record
    }
}

impl<'a> Cluster<'a> {
    pub(super) fn as_stored(observed: &'a Observed, checks: Checks) -> Self {
        let status = observed.cluster.status.clone().unwrap_or_default();
        Self { observed, checks, names: observed.names(), status, quorum: None, survivor: None }
    }

    pub fn spec(&self) -> &'a EtcdClusterSpec {
        &self.observed.cluster.spec
    }

    pub fn since(&self, then: Timestamp) -> Duration {
        elapsed(then, self.observed.now)
    }

    /// Also for a record that is not in status yet.
    pub fn join<'b>(&'b self, record: &'b MemberStatus) -> Member<'b> {
        Member { cluster: self, record }
    }

    pub fn members(&self) -> impl Iterator<Item = Member<'_>> + Clone {
        self.status.members.details.iter().map(|record| self.join(record))
    }

    pub fn member(&self, name: &str) -> Option<Member<'_>> {
        self.members().find(|member| member.name == name)
    }

    pub(super) fn record_mut(&mut self, name: &str) -> Option<&mut MemberStatus> {
        self.status.members.details.iter_mut().find(|member| member.name == name)
    }

    pub fn active(&self) -> impl Iterator<Item = Member<'_>> + Clone {
        self.members().filter(|member| member.is_active())
    }

    pub fn voters(&self) -> impl Iterator<Item = Member<'_>> + Clone {
        self.members().filter(|member| member.is_voter())
    }

    pub fn answers(&self) -> impl Iterator<Item = &Answer> + Clone {
        self.members().filter_map(Member::answer)
    }

    /// Stricter than having quorum: a majority of the voters has answered us.
    pub fn majority_is_healthy(&self) -> bool {
        self.majority_is_healthy_with(0)
    }

    /// The silence of one voter that is being stopped is no sign that we are cut off, while another serves.
    pub fn sees_a_majority(&self) -> bool {
        let is_stopping =
            |voter: Member| !voter.healthy && voter.pod().is_some_and(|pod| pod.terminating_since.is_some());
        self.majority_is_healthy_with((self.voters().any(is_stopping) && self.voters().any(Member::is_ready)).into())
    }

    fn majority_is_healthy_with(&self, more: usize) -> bool {
        let Some(quorum) = self.quorum else { return false };
        let voters = quorum.members.iter().filter(|listed| !listed.is_learner).count();
        let of_source = self.source_voters().filter(|voter| voter.healthy).count();
        self.voters().filter(|voter| voter.healthy).count() + of_source + more >= majority(voters)
    }

    pub fn has_alarm(&self, kind: AlarmKind) -> bool {
        self.answers().flat_map(|answer| &answer.alarms).any(|alarm| alarm.kind == kind)
    }

    /// A member of an adopted cluster that runs an etcd before 3.4.
    pub fn member_without_learners(&self) -> Option<Member<'_>> {
        self.members().find(|member| !member.version.has_learners() && member.state != MemberState::Leaving)
    }

    pub fn has_learners(&self) -> bool {
        self.member_without_learners().is_none()
    }

    pub fn defaults(&self) -> ClusterDefaults {
        self.status.defaults.unwrap_or_else(|| self.observed.cluster.defaults())
    }

    pub fn settings(&self, hash: &str) -> Option<&SettingsRecord> {
        self.status.settings.iter().find(|settings| settings.hash == hash)
    }

    /// Whether some member has been healthy with these settings.
    pub fn is_proven(&self, hash: &str) -> bool {
        self.settings(hash).is_some_and(|settings| settings.proven)
    }

    /// Whether only pods of coreos/etcd-operator have been healthy with these settings.
    pub(super) fn is_presumed(&self, hash: &str) -> bool {
        self.settings(hash).is_some_and(|settings| settings.presumed)
    }

    /// The newest settings that a member was last healthy with or, failing that, the newest.
    pub fn last_good_settings(&self) -> Option<&SettingsRecord> {
        let all = &self.status.settings;
        let worked = |settings: &&SettingsRecord| {
            self.members().any(|member| member.healthy_on.as_ref() == Some(&settings.hash))
        };
        all.iter().rfind(worked).or_else(|| all.iter().rfind(|settings| settings.proven)).or(all.last())
    }

    pub fn keyring(&self) -> Option<&'a KeyringView> {
        self.observed.keyring.value()
    }

    /// The CAs that a pod made now must trust.
    pub fn trust(&self) -> String {
        let recorded = || self.last_good_settings().map(|settings| settings.value.tls.trust.clone());
        self.keyring().map(KeyringView::trust).or_else(recorded).unwrap_or_default()
    }

    pub fn settings_from_spec(&self, version: &EtcdVersion) -> SettingsRecord {
        settings::with_tokens(
            settings::from_spec(self.spec(), &self.defaults(), version, &self.trust()),
            self.token_settings(),
        )
    }

    /// The assigned settings, and those that a canary has left only to try its earlier ones.
    pub fn begun_settings(&self) -> impl Iterator<Item = &SettingsRecord> {
        let hashes =
            self.status.members.details.iter().flat_map(|member| member.failed_on.iter().chain([&member.settings]));
        hashes.filter_map(|hash| self.settings(hash))
    }

    /// Whether the members may hold keys of the v2 API.
    pub fn serves_v2(&self) -> bool {
        let mut assigned = self.members().filter_map(Member::assigned_settings);
        assigned.any(|settings| settings::flags::serves_v2(&settings.value))
    }

    /// The restore whose data is being copied while the old data still counts.
    pub fn seeding(&self) -> Option<&RestoreProgress> {
        self.status.restore.as_ref().filter(|restore| restore.phase == SwitchPhase::Seeding)
    }

    /// Whether a restore is committed, and its member does not serve yet.
    pub fn is_switching(&self) -> bool {
        let phase = self.status.restore.as_ref().map(|restore| restore.phase);
        matches!(phase, Some(SwitchPhase::Committed | SwitchPhase::Switching))
    }

    pub fn is_restoring(&self) -> bool {
        self.seeding().is_some() || self.is_switching()
    }

    /// Whether a pod or volume of this name is neither a member's nor the present seed's.
    pub fn is_unrecorded(&self, name: &str) -> bool {
        self.member(name).is_none()
            && self.seeding().is_none_or(|restore| restore.member != name && seed_pod(&restore.member) != name)
    }

    /// The pods of ours that belong to no member, as those of the old members do after a restore's commit.
    pub fn unrecorded_pods(&self) -> impl Iterator<Item = &'a PodView> {
        self.observed.pods.values().filter(|pod| self.is_unrecorded(&pod.object.name) && !pod.settings.is_empty())
    }

    /// Differs for each purpose and in each reconcile. It has no vowels, so that it never spells anything.
    pub fn random_word(&self, purpose: &str, length: usize) -> String {
        const LETTERS: &[u8] = b"bcdfghjklmnpqrstvwxz2456789";
        let bytes = digest(&SHA256, &[&self.observed.entropy.to_be_bytes(), purpose.as_bytes()].concat());
        bytes.as_ref().iter().take(length).map(|byte| char::from(LETTERS[usize::from(*byte) % LETTERS.len()])).collect()
    }

    pub fn new_member_name(&self, purpose: &str) -> String {
        format!("{}-{}", self.names.cluster, self.random_word(purpose, 10))
    }
}

impl<'a> Member<'a> {
    pub fn pod(self) -> Option<&'a PodView> {
        self.cluster.observed.pods.get(&self.name)
    }

    /// Its pod, unless that is terminating.
    pub fn live_pod(self) -> Option<&'a PodView> {
        self.pod().filter(|pod| pod.terminating_since.is_none())
    }

    pub fn volume(self) -> Option<&'a VolumeView> {
        self.cluster.observed.volumes.get(&self.name).filter(|_| self.has_volume)
    }

    /// The settings that its next pod gets.
    pub fn assigned_settings(self) -> Option<&'a SettingsRecord> {
        self.cluster.settings(&self.settings)
    }

    /// Whether its volume was copied from another cluster. Its data then names that cluster's members as its peers.
    pub fn is_copy(self) -> bool {
        self.cluster.names.other_cluster_at(&self.peer_url).is_some()
    }

    /// What answered at its address. A copy would answer for the original cluster, which is not ours to change.
    pub fn probe(self) -> Option<&'a Answer> {
        self.cluster.observed.probes.get(&self.name)?.as_ref().ok().filter(|_| !self.is_copy())
    }

    /// What its pod answered, if that really is this member of this cluster.
    pub fn answer(self) -> Option<&'a Answer> {
        let answer = self.probe()?;
        let is_itself = Some(answer.cluster_id) == self.cluster.status.cluster_id && Some(answer.member_id) == self.id;
        is_itself.then_some(answer)
    }

    pub fn is_active(self) -> bool {
        self.state == MemberState::Active
    }

    pub fn leads(self) -> bool {
        self.role == Some(MemberRole::Leader)
    }

    /// Whether it counts towards quorum: by etcd's member list where there is one, and otherwise by its record.
    pub fn is_voter(self) -> bool {
        match (self.cluster.quorum, self.state) {
            (Some(quorum), _) => quorum.members.iter().any(|listed| Some(listed.id) == self.id && !listed.is_learner),
            (None, MemberState::Active) => true,
            (None, MemberState::Leaving) => self.id.is_some() && self.departure != Some(Departure::Abandoned),
            (None, MemberState::Joining | MemberState::Promoting) => false,
        }
    }
}

pub fn majority(voters: usize) -> usize {
    voters / 2 + 1
}

/// Zero if `then` is later.
pub fn elapsed(then: Timestamp, now: Timestamp) -> Duration {
    now.duration_since(then).try_into().unwrap_or_default()
}
