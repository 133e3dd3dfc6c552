//! Decides, from one observation alone, the next status and the writes that follow it.
//!
//! Writes of one plan do not depend on each other: whatever a write needs must have been observed. At most one of
//! them disrupts a member.

use std::time::Duration;

use jiff::Timestamp;
use quorate_core::{
    api::{Departure, EtcdClusterStatus, MemberState, MemberStatus, SettingsRecord},
    reason::{Finding, Reason},
};

use crate::{
    names::Names,
    objects::Write,
    observe::{Answer, Observed, PodView, Quorum, VolumeView},
    settings,
};

mod adoption;
mod auth;
mod certificates;
mod children;
mod copies;
mod corruption;
mod defaults;
mod diagnosis;
mod goal;
mod membership;
mod network;
mod old_etcd;
mod old_log;
mod origin;
mod placement;
mod report;
mod restore;
mod rollout;
mod roster;
mod space;
mod storage;
mod survivor;
mod upkeep;
mod version;

use crate::view::Check;
use goal::Goal;
use quorate_core::api::EtcdVersion;

pub struct Plan {
    /// Complete but for the `Ready` condition.
    pub status: EtcdClusterStatus,
    pub writes: Vec<Write>,
    /// What the operator is doing or waiting for, or `None` if the cluster is settled.
    pub waiting: Option<Finding>,
}

pub fn plan(seen: &Observed) -> Plan {
    let mut planner = Planner {
        seen,
        names: seen.names(),
        status: seen.cluster.status.clone().unwrap_or_default(),
        departed: Vec::new(),
        quorum: None,
        held: None,
        writes: Vec::new(),
    };
    let waiting = planner.decide();
    Plan { status: planner.status, writes: planner.writes, waiting }
}

struct Planner<'a> {
    seen: &'a Observed,
    names: Names,
    /// The status to be written.
    status: EtcdClusterStatus,
    departed: Vec<String>,
    /// What a member of this cluster answered with quorum behind it.
    quorum: Option<&'a Quorum>,
    /// The member that is kept without a pod, for a restore to copy.
    held: Option<String>,
    writes: Vec<Write>,
}

impl<'a> Planner<'a> {
    fn decide(&mut self) -> Option<Finding> {
        if self.members().is_empty()
            && let Err(held) = self.begin()
        {
            self.report_held(&held);
            return Some(held);
        }
        self.status.awaiting_admission |= self.status.bootstrap_token.is_some() || self.is_switching();
        self.take_roll();
        self.status.corruption_explained &= self.quorum.is_none() || self.has_alarm(crate::observe::AlarmKind::Corrupt);
        self.update_defaults();
        self.record_old_restores();
        let goal = self.goal();
        let surviving = self.answer_for_survivor();
        let waiting = if self.seen.cluster.spec.paused {
            self.release_volumes(&goal);
            self.drop_withdrawn_seed();
            self.end_defragmentation();
            Some(paused())
        } else {
            let was_switching = self.is_switching();
            let stops_survivor = !self.writes.is_empty();
            let restoring = self.advance_restore(&goal).or(surviving);
            self.stand_down_canary(&goal);
            self.refound(&goal);
            let step = if self.is_switching() {
                self.status.defragmentation = None;
                if was_switching { self.roll_sick_member(&goal) } else { None }
            } else {
                self.step(&goal, stops_survivor)
            };
            if !self.is_switching() && self.may_relieve() {
                self.relieve();
            }
            let (certificates, auth) = (self.keep_certificates(), self.keep_auth());
            let name_taken = self.keep_children(&goal).or(self.keep_network_policy());
            if !self.is_switching() {
                self.stop_copies();
            }
            let upkeep = self.keep_members(&goal);
            self.clear_trials(&goal);
            let chores =
                (!self.writes.is_empty()).then(|| Reason::Reconciling.because("Updating the cluster's objects."));
            let (trouble, rotating): (Vec<_>, Vec<_>) = certificates.into_iter().partition(|it| it.reason.is_trouble());
            let findings = [
                self.no_storage_class(),
                restoring,
                name_taken,
                trouble.into_iter().next(),
                step,
                goal.hold.clone(),
                auth,
                rotating.into_iter().next(),
                upkeep,
                chores,
                self.upgrade_needed(),
            ];
            findings.into_iter().flatten().next()
        };
        let departed = self.departed.clone();
        self.status.members.details.retain(|it| !departed.contains(&it.name));
        self.report(&goal);
        waiting
    }

    /// The one step that may disrupt a member, or the reason to take none.
    fn step(&mut self, goal: &Goal, skip: bool) -> Option<Finding> {
        let defragmentation = self.status.defragmentation.take();
        if let Some(finding) = if skip { Some(paused()) } else { self.urgent_step(goal) } {
            // Something else goes first, unless it is only that the member is still at it.
            let is_busy = |name: &str| self.members().iter().any(|member| member.name == name && !member.healthy);
            self.status.defragmentation = defragmentation.filter(|record| record.calls > 0 && is_busy(&record.member));
            return Some(finding);
        }
        // An older etcd does not say how much of its database is in use.
        if !self.has_learners() {
            return self.unavailability();
        }
        self.defragment(defragmentation, goal).or_else(|| self.unavailability())
    }

    fn urgent_step(&mut self, goal: &Goal) -> Option<Finding> {
        // Before the health gate, which must let through the edit that repairs.
        let before_gate = (self.copied_volumes())
            .or_else(|| self.seen.no_access.clone())
            .or_else(|| self.revision_dropped())
            .or_else(|| self.resolve_corruption())
            .or_else(|| self.roll_sick_member(goal))
            .or_else(|| (!self.majority_is_healthy()).then(|| self.without_quorum()));
        if before_gate.is_some() {
            return before_gate;
        }
        let finding = self
            .foreign_member()
            .or_else(|| self.prepare_version(goal))
            .or_else(|| self.change_membership(goal))
            .or_else(|| self.sick_member(goal))
            .or_else(|| self.roll_healthy_member(goal))
            .or_else(|| self.upgrade_in_place(goal))
            .or_else(|| self.pad_log(goal));
        finding
    }

    fn members(&self) -> &[MemberStatus] {
        &self.status.members.details
    }

    fn member_mut(&mut self, name: &str) -> Option<&mut MemberStatus> {
        self.status.members.details.iter_mut().find(|member| member.name == name)
    }

    fn pod(&self, member: &MemberStatus) -> Option<&'a PodView> {
        self.seen.pods.get(&member.name)
    }

    /// The member's pod, unless it is on its way out.
    fn live_pod(&self, member: &MemberStatus) -> Option<&'a PodView> {
        self.pod(member).filter(|pod| pod.terminating_since.is_none())
    }

    fn volume(&self, member: &MemberStatus) -> Option<&'a VolumeView> {
        self.seen.volumes.get(&member.name).filter(|_| member.has_volume)
    }

    /// What the member's pod answered, if that really is this member of this cluster.
    fn answer(&self, member: &MemberStatus) -> Option<&'a Answer> {
        let answer = self.probe(member)?;
        (Some(answer.cluster_id) == self.status.cluster_id && Some(answer.member_id) == member.id).then_some(answer)
    }

    /// What answered at the member's address. A copy would answer for the original, which is not ours to change.
    fn probe(&self, member: &MemberStatus) -> Option<&'a Answer> {
        self.seen.probes.get(&member.name)?.as_ref().ok().filter(|_| !self.is_copy(member))
    }

    fn settings_from_spec(&self, version: &EtcdVersion, trust: &str) -> SettingsRecord {
        settings::from_spec(&self.seen.cluster.spec, &self.defaults(), version, trust)
    }

    fn settings(&self, hash: &str) -> Option<&SettingsRecord> {
        self.status.settings.iter().find(|settings| settings.hash == hash)
    }

    fn is_proven(&self, hash: &str) -> bool {
        self.settings(hash).is_some_and(|settings| settings.proven)
    }

    /// Whether the member counts towards quorum: by etcd's word where we have it, and otherwise by our record.
    fn is_voter(&self, member: &MemberStatus) -> bool {
        match self.quorum {
            Some(quorum) => quorum.members.iter().any(|listed| Some(listed.id) == member.id && !listed.is_learner),
            None => match member.state {
                MemberState::Active => true,
                MemberState::Leaving => member.id.is_some() && member.departure != Some(Departure::Abandoned),
                MemberState::Joining | MemberState::Promoting => false,
            },
        }
    }

    fn voters(&self) -> impl Iterator<Item = &MemberStatus> {
        self.members().iter().filter(|member| self.is_voter(member))
    }

    /// More than `quorum.is_some()`: we can see for ourselves who makes up the majority.
    fn majority_is_healthy(&self) -> bool {
        let Some(quorum) = self.quorum else { return false };
        let voters = quorum.members.iter().filter(|listed| !listed.is_learner).count();
        self.voters().filter(|voter| voter.healthy).count() >= majority(voters)
    }

    fn since(&self, then: Timestamp) -> Duration {
        elapsed(then, self.seen.now)
    }

    fn may_relieve(&self) -> bool {
        self.has_learners()
            && self.majority_is_healthy()
            && !self.status.revision_dropped
            && !self.has_alarm(crate::observe::AlarmKind::Corrupt)
    }

    fn fresh_word(&mut self, purpose: &str, length: usize) -> String {
        const LETTERS: &[u8] = b"bcdfghjklmnpqrstvwxz2456789";
        let bytes = ring::digest::digest(
            &ring::digest::SHA256,
            &[&self.seen.entropy.to_be_bytes(), purpose.as_bytes()].concat(),
        );
        bytes.as_ref().iter().take(length).map(|byte| char::from(LETTERS[usize::from(*byte) % LETTERS.len()])).collect()
    }

    fn fresh_member_name(&mut self, purpose: &str) -> String {
        let suffix = self.fresh_word(purpose, 10);
        format!("{}-{suffix}", self.names.cluster)
    }
}

fn predates_learners(version: &EtcdVersion) -> bool {
    !version.has_learners()
}

impl Check {
    fn is_on(self) -> bool {
        true
    }

    fn passes(self, condition: bool) -> bool {
        condition
    }
}

fn paused() -> Finding {
    Reason::Paused.because("spec.paused is set: nothing is changed or repaired.")
}

fn majority(voters: usize) -> usize {
    voters / 2 + 1
}

pub fn elapsed(then: Timestamp, now: Timestamp) -> Duration {
    now.duration_since(then).try_into().unwrap_or_default()
}
