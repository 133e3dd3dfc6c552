//! The condition `Spread`: whether quorum would outlast the loss of any one node or zone.

use std::collections::BTreeMap;

use quorate_core::{
    api::Condition,
    reason::{Reason, condition::SPREAD},
};

use crate::view::{ClusterView, Member, majority};

/// `None` while members come and go, or have no node yet, or while it depends on zones that are unknown.
pub(super) fn of(view: &ClusterView) -> Option<Condition> {
    if view.is_joined() || view.voters().count() != view.wanted.size || view.voters().any(|voter| voter.node.is_none())
    {
        return None;
    }
    let on_one_node = crowded(view, "node", |voter| voter.record.node.as_ref());
    if on_one_node.is_none() && view.observed.zones.are_unknown {
        return None;
    }
    let in_one_zone = || crowded(view, "zone", Member::zone).filter(|_| view.observed.zones.are_several);
    let finding = (on_one_node.map(|message| Reason::OneNode.because(message)))
        .or_else(|| in_one_zone().map(|message| Reason::OneZone.because(message)));
    Some(finding.map_or(Reason::Spread.because("").condition(SPREAD, true), |finding| finding.condition(SPREAD, false)))
}

/// Describes a node or zone with several voters, without which the others have no quorum.
fn crowded<'a>(view: &'a ClusterView, kind: &str, place: impl Fn(Member<'a>) -> Option<&'a String>) -> Option<String> {
    let (voters, mut groups) = (view.voters().count(), BTreeMap::<_, Vec<&str>>::new());
    for (place, voter) in view.voters().filter_map(|voter| Some((place(voter)?, voter))) {
        groups.entry(place).or_default().push(&voter.record.name);
    }
    let (place, members) =
        groups.into_iter().find(|(_, group)| group.len() > 1 && voters - group.len() < majority(voters))?;
    let remedy = if voters.is_multiple_of(2) {
        format!("Raise spec.size to {}.", voters + 1)
    } else {
        format!(
            "Once another {kind} has room, delete the pod of one of them. If its volume is tied to this {kind}, delete \
             its claim instead, and a new member takes its place."
        )
    };
    Some(format!("Losing {kind} {place} would cost quorum: it has {}. {remedy}", members.join(", ")))
}
