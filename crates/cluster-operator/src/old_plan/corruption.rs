//! Finds out, from the members' hashes, whose data has diverged. etcd's alarm may name the wrong one.

use quorate_core::{
    api::{Departure, MemberStatus},
    reason::{Finding, Reason},
};

use super::{Check, Planner, majority};
use crate::observe::{AlarmKind, DataHash};

impl Planner<'_> {
    fn hash_of(&self, member: &MemberStatus) -> Option<DataHash> {
        self.answer(member)?.hash
    }

    /// The hash that a majority of all voters shares.
    fn agreed_hash(&self) -> Option<DataHash> {
        let hashes: Vec<_> = self.voters().filter_map(|voter| self.hash_of(voter)).collect();
        let has_majority =
            |hash: &DataHash| hashes.iter().filter(|it| *it == hash).count() >= majority(self.voters().count());
        hashes.iter().copied().find(|hash| Check::MajorityJudges.passes(has_majority(hash)))
    }

    /// Whether a majority agrees among itself and not with this voter.
    pub(super) fn is_outvoted(&self, member: &MemberStatus) -> bool {
        self.hash_of(member)
            .filter(|_| self.is_voter(member))
            .is_some_and(|hash| self.agreed_hash().is_some_and(|it| it != hash))
    }

    /// Under a CORRUPT alarm, nothing happens but the removal of those outvoted and then the end of the alarm.
    pub(super) fn resolve_corruption(&mut self) -> Option<Finding> {
        if !self.has_alarm(AlarmKind::Corrupt) {
            self.status.corruption_explained &= self.quorum.is_none();
            return None;
        }
        // Nobody tells a hash without quorum, and an edit may be what brings that back.
        self.quorum?;
        let culprit = self.members().iter().find(|it| self.is_outvoted(it));
        if let Some(name) = culprit.map(|culprit| culprit.name.clone()).filter(|_| self.majority_is_healthy()) {
            self.status.corruption_explained = true;
            return self.depart(&name, Departure::Corrupt);
        }
        let agreed = self.agreed_hash();
        if self.status.corruption_explained && self.majority_is_healthy() {
            // One that counts as healthy again has lost the majority that outvoted it.
            let is_condemned = |member: &MemberStatus| member.departure == Some(Departure::Corrupt) && !member.healthy;
            if self.members().iter().any(|member| is_condemned(member) && member.id.is_some()) {
                return self.finish_departure();
            } else if agreed.is_some() && self.voters().all(|voter| self.hash_of(voter) == agreed) {
                self.disarm(AlarmKind::Corrupt);
                return Some(
                    Reason::ReplacingMember.because("The remaining members agree. Clearing the CORRUPT alarm."),
                );
            }
        }
        let hashes = self.voters().map(|voter| match self.hash_of(voter) {
            Some(DataHash { revision, hash, .. }) => format!("{}: {hash:08x} at revision {revision}", voter.name),
            None => format!("{}: no answer", voter.name),
        });
        Some(Reason::CorruptionUnclear.because(format!(
            "etcd has raised its CORRUPT alarm, and no majority shows which member is wrong. Nothing is touched. {}.",
            hashes.collect::<Vec<_>>().join("; ")
        )))
    }
}
