//! How members are spread over nodes and zones.

use std::collections::BTreeMap;

use quorate_core::{
    api::{Condition, MemberState, MemberStatus},
    reason::{Reason, condition::SPREAD},
};

use super::{Planner, goal::Goal, majority};

impl Planner<'_> {
    fn zone(&self, member: &MemberStatus) -> Option<&String> {
        self.seen.zones.by_node.get(member.node.as_ref()?)
    }

    /// How many active members are on this one's node, and how many in its zone.
    pub(super) fn crowding(&self, member: &MemberStatus) -> (usize, usize) {
        let active = self.members().iter().filter(|other| other.state == MemberState::Active);
        let in_zone = active.clone().filter(|other| self.zone(other) == self.zone(member)).count();
        (active.filter(|other| other.node == member.node).count(), in_zone)
    }

    /// The pods that a new one need not keep away from, since they will not stay.
    pub(super) fn leaving_pods(&self, goal: &Goal) -> Vec<String> {
        let stays = |name: &String| {
            let member = self.members().iter().find(|member| member.name == *name);
            member.is_some_and(|member| member.state != MemberState::Leaving && !self.needs_successor(member, goal))
        };
        self.seen.pods.keys().filter(|name| !stays(name)).cloned().collect()
    }

    /// `None` while members come and go, or have no node yet.
    pub(super) fn spread(&self, goal: &Goal) -> Option<Condition> {
        let voters: Vec<_> = self.voters().collect();
        if voters.len() != goal.size || voters.iter().any(|voter| voter.node.is_none()) {
            return None;
        }
        let on_one_node = fatal_group(&voters, |voter| voter.node.clone());
        let in_one_zone = fatal_group(&voters, |voter| self.zone(voter).cloned());
        let finding = match (on_one_node, in_one_zone.filter(|_| self.seen.zones.are_several)) {
            (Some((node, members)), _) => Reason::OneNode.because(crowded("node", &node, &members, voters.len())),
            (None, Some((zone, members))) => Reason::OneZone.because(crowded("zone", &zone, &members, voters.len())),
            (None, None) => Reason::Spread.because(""),
        };
        Some(finding.condition(SPREAD, finding.reason == Reason::Spread))
    }
}

/// A node or zone with several voters, without which the others have no quorum.
fn fatal_group<'a>(
    voters: &[&'a MemberStatus],
    place: impl Fn(&MemberStatus) -> Option<String>,
) -> Option<(String, Vec<&'a str>)> {
    let mut groups = BTreeMap::<String, Vec<&str>>::new();
    for (place, voter) in voters.iter().filter_map(|voter| Some((place(voter)?, voter))) {
        groups.entry(place).or_default().push(&voter.name);
    }
    groups.into_iter().find(|(_, group)| group.len() > 1 && voters.len() - group.len() < majority(voters.len()))
}

fn crowded(kind: &str, place: &str, members: &[&str], voters: usize) -> String {
    let remedy = if voters < 3 || voters.is_multiple_of(2) {
        format!("Raise spec.size to {}.", voters + 1)
    } else {
        format!(
            "Once another {kind} has room, delete the pod of one of them. If its volume is tied to this {kind}, delete \
             its claim instead, and a new member takes its place."
        )
    };
    format!("Losing {kind} {place} would cost quorum: it has {}. {remedy}", members.join(", "))
}
