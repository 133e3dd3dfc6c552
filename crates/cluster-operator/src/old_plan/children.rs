//! The objects that each cluster has one of: two Services, the join list and the disruption budget.

use std::collections::BTreeMap;

use quorate_core::{
    api::{MemberState, MemberStatus, SwitchPhase},
    reason::{Finding, Reason},
};

use super::{Check, Planner, goal::Goal};
use crate::{
    names::{NO_BLANK_START, TOKEN_KEY, join_keys},
    objects::{ChildContent, Write},
    observe::Child,
};

impl Planner<'_> {
    pub(super) fn keep_children(&mut self, goal: &Goal) -> Option<Finding> {
        let (seen, names) = (self.seen, self.names.clone());
        let (list, budget) = (self.join_list(), self.min_available(goal));
        let taken = [
            self.keep(&seen.peer_service, (), |()| ChildContent::PeerService)
                .then(|| ("Service", names.cluster.clone())),
            self.keep(&seen.client_service, (), |()| ChildContent::ClientService)
                .then(|| ("Service", names.client_service())),
            self.keep(&seen.join_list, list, ChildContent::JoinList).then(|| ("ConfigMap", names.join_list())),
            self.keep(&seen.budget, budget, ChildContent::Budget)
                .then(|| ("PodDisruptionBudget", names.cluster.clone())),
        ];
        let (kind, name) = taken.into_iter().flatten().next()?;
        Some(name_taken(kind, &name))
    }

    /// Returns whether the name is taken.
    pub(super) fn keep<T: PartialEq>(
        &mut self,
        child: &Child<T>,
        wanted: T,
        content: impl Fn(T) -> ChildContent,
    ) -> bool {
        let over = match child {
            Child::Foreign => return true,
            Child::Missing => None,
            // One that is being deleted still works, and is made again as soon as it is gone.
            Child::Present { value, intact, terminating, .. } if *value == wanted && (*intact || *terminating) => {
                return false;
            }
            Child::Present { object: seen, .. } => Some(seen.clone()),
        };
        self.writes.push(Write::Child { content: content(wanted), over });
        false
    }

    /// Measured against the larger of the spec and the voters, so that it does not refill during a replacement.
    fn min_available(&self, goal: &Goal) -> i32 {
        let counted = |member: &&MemberStatus| member.state == MemberState::Promoting || self.wears_voter_label(member);
        // A cluster that cannot grow yet must still be able to restart for its upgrade.
        let size = if self.has_learners() { goal.size } else { 0 };
        let base = size.max(self.members().iter().filter(counted).count());
        let eviction_is_fatal = base <= 2 && self.members().iter().any(|member| !self.is_durable(member));
        i32::try_from(if eviction_is_fatal { base } else { base.saturating_sub(1) }).unwrap_or(i32::MAX)
    }

    /// A leaving member is counted until its record goes, which is after its pod has been told to stop.
    pub(super) fn wears_voter_label(&self, member: &MemberStatus) -> bool {
        member.state == MemberState::Active
            || (member.state == MemberState::Leaving && self.pod(member).is_some_and(|pod| pod.labelled_voter))
    }

    pub(super) fn budget_is_current(&self, goal: &Goal) -> bool {
        let wanted = self.min_available(goal);
        matches!(self.seen.budget, Child::Present { value, intact: true, .. } if value == wanted)
    }

    fn join_list(&self) -> BTreeMap<String, String> {
        let token = self.status.bootstrap_token.clone().unwrap_or_else(|| "unused".to_owned());
        let mut list = BTreeMap::from([(TOKEN_KEY.to_owned(), token)]);
        for member in self.members() {
            list.extend(self.join_entry(member).into_iter().flatten());
        }
        let seeding = self.status.restore.as_ref().filter(|it| it.phase == SwitchPhase::Seeding && !it.has_volume);
        list.extend(seeding.into_iter().flat_map(|restore| sealed(&restore.member)));
        list
    }

    fn join_entry(&self, member: &MemberStatus) -> Option<[(String, String); 2]> {
        let is_listed = |member: &MemberStatus| member.id.is_some() || member.state == MemberState::Active;
        let is_restored = self.status.restore.as_ref().is_some_and(|restore| restore.member == member.name);
        if (member.started && Check::NoBlankRestart.is_on()) || is_restored {
            return Some(sealed(&member.name));
        }
        if !is_listed(member) {
            return None;
        }
        let peers = self.members().iter().filter(|peer| is_listed(peer));
        let peers: Vec<_> = peers.map(|peer| format!("{}={}", peer.name, peer.peer_url)).collect();
        let state = if self.status.bootstrap_token.is_some() { "new" } else { "existing" };
        Some(entry(&member.name, &peers.join(","), state))
    }

    fn is_published(&self, entry: &[(String, String); 2]) -> bool {
        self.seen.join_list.value().is_some_and(|list| entry.iter().all(|(key, value)| list.get(key) == Some(value)))
    }

    /// Whether the stored join list tells the member what it should.
    pub(super) fn join_entry_is_current(&self, member: &MemberStatus) -> bool {
        self.join_entry(member).is_some_and(|entry| self.is_published(&entry))
    }

    pub(super) fn is_sealed(&self, member: &MemberStatus) -> bool {
        Check::NoBlankRestart.passes(self.is_published(&sealed(&member.name)))
    }
}

pub(super) fn name_taken(kind: &str, name: &str) -> Finding {
    Reason::NameTaken.because(format!(
        "The {kind} {name} exists but does not belong to this cluster, which needs that name. Save a copy of it, \
         and delete it."
    ))
}

fn sealed(member: &str) -> [(String, String); 2] {
    entry(member, NO_BLANK_START, "existing")
}

fn entry(member: &str, peers: &str, state: &str) -> [(String, String); 2] {
    let [peers_key, state_key] = join_keys(member);
    [(peers_key, peers.to_owned()), (state_key, state.to_owned())]
}
