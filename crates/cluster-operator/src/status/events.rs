//! The Kubernetes events that a change of status is worth.

use quorate_core::{
    api::{Condition, Departure, EtcdClusterStatus, MemberState, MemberStatus},
    reason::{Reason, condition::*},
};

#[derive(Debug, PartialEq)]
pub struct Event {
    pub is_warning: bool,
    pub reason: String,
    pub note: String,
}

pub fn events(old: &EtcdClusterStatus, new: &EtcdClusterStatus) -> Vec<Event> {
    let mut events: Vec<Event> = Vec::new();
    for type_ in [SPEC_ACCEPTED, AVAILABLE, READY] {
        let was = Condition::find(&old.conditions, type_).map(|condition| &condition.reason);
        let Some(now) = Condition::find(&new.conditions, type_).filter(|now| Some(&now.reason) != was) else {
            continue;
        };
        let reason = now.known_reason();
        let is_noise = matches!(reason, Some(Reason::Accepted | Reason::Reconciling));
        if !is_noise && events.iter().all(|event| event.reason != now.reason) {
            let note = if now.message.is_empty() { "The cluster accepts writes." } else { &now.message };
            let is_warning = reason.is_some_and(Reason::is_trouble);
            events.push(Event { is_warning, reason: now.reason.clone(), note: note.to_owned() });
        }
    }
    for member in &new.members.details {
        let before = old.members.details.iter().find(|before| before.name == member.name);
        events.extend(before.and_then(|before| member_event(before, member, new.adopted)));
    }
    events
}

/// The reasons are those of coreos/etcd-operator.
fn member_event(before: &MemberStatus, now: &MemberStatus, adopted: bool) -> Option<Event> {
    let name = &now.name;
    let has_failed = matches!(now.departure, Some(Departure::DataLost | Departure::Corrupt | Departure::Failed));
    let (reason, note) = if before.id.is_some() && now.id.is_none() {
        ("Member Removed", format!("{name} is no longer a member."))
    } else if before.departure.is_none() && has_failed {
        ("Replacing Dead Member", format!("Replacing {name}: {}.", now.problem))
    } else if now.state == MemberState::Active
        && (before.state != now.state || (before.id.is_none() && now.id.is_some() && !(adopted && before.started)))
    {
        ("New Member Added", format!("{name} is a voter."))
    } else if !before.version.is_empty() && before.version != now.version {
        ("Member Upgraded", format!("{name} went from {} to {}.", before.version, now.version))
    } else {
        return None;
    };
    Some(Event { is_warning: false, reason: reason.to_owned(), note })
}
