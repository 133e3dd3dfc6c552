//! What a joined source adds to the rules. Our members come and go by the ordinary ones.

use std::time::Duration;

use quorate_core::{
    api::{Departure, MemberState, SourceMemberStatus},
    reason::Reason,
};

use super::{
    removal,
    step::{Action, Call, Disruption, Step},
};
use crate::{
    names::source_member,
    observe::Manager,
    view::{Check, ClusterView, Intent},
};

/// A member with no known manager counts as stopped after this long, which is more than a restart takes.
const SILENCE: Duration = Duration::from_mins(1);
/// The source probes its peers every few seconds.
const TIME_TO_BE_REACHED: Duration = Duration::from_secs(45);
const RETRY_AFTER: Duration = Duration::from_mins(2);

pub(super) fn remove_stopped_member(view: &ClusterView) -> Option<Step> {
    let is_named = view.active().count() >= view.wanted.size && view.wanted.size > 0;
    let is_stopped = |member: &&SourceMemberStatus| match (manager(view, member), member.silent_since) {
        (_, None) => false,
        (Some(Manager::Stopped), _) => true,
        (Some(Manager::Unknown), Some(since)) => is_named && view.since(since) >= SILENCE,
        _ => !view.checks.has(Check::SourceStopped),
    };
    let member = view.source_members().iter().find(is_stopped).filter(|_| view.takes_over())?;
    let finding =
        Reason::TakingOver.because(format!("Removing {} of the source, which has been stopped.", member.name));
    let removal = view.member_to_reconfigure(None).map(|via| Disruption::RemoveMember { via, id: member.id });
    Some(Step::from(finding).disrupting(removal))
}

/// Nothing makes etcd dial an address but a member there, so a learner, which has no vote, is the test.
pub(super) fn refuse_unreached_learner(view: &ClusterView) -> Option<Step> {
    let learner = view.members().find(|member| member.state == MemberState::Joining && member.id.is_some())?;
    let started = learner.live_pod()?.running_since.filter(|_| view.source_is_healthy())?;
    let cut_off = view.cut_off_from_learner().filter(|_| view.since(started) >= TIME_TO_BE_REACHED)?;
    let message = format!(
        "{} of the source cannot reach our learner at {}, which is therefore taken out again. The source must \
         resolve that name, reach the pod, and with TLS trust its CA. Where that cannot be, back the source up and \
         restore that: see docs/move-in.md.",
        cut_off.name, learner.peer_url
    );
    Some(removal::begin(view, learner, Departure::Abandoned)?.recording(Intent::RefuseJoin(message)))
}

/// While this holds, no member of ours is added or restarted.
pub(super) fn wait_for_source(view: &ClusterView) -> Option<Step> {
    let join = view.status.join.as_ref().filter(|_| view.is_joined() && !view.is_going_back())?;
    if let Some(member) = view.source_members().iter().find(|member| !member.healthy || member.learner) {
        let is_going = matches!(manager(view, member), Some(Manager::Stopping | Manager::Stopped | Manager::Unknown));
        let is_there = member.silent_since.is_none() && matches!(manager(view, member), Some(Manager::Unknown));
        let finding = if is_going && !is_there && view.active().count() >= view.wanted.size {
            Reason::TakingOver
                .because(format!("{} of the source is removed once it is certain that it has stopped.", member.name))
        } else {
            Reason::SourceUnhealthy
                .because(format!("{}. No member of ours joins or restarts meanwhile.", view.source_problem(member)))
        };
        return Some(finding.into());
    }
    if let Some(alarm) = view.source_answers().flat_map(|answer| &answer.alarms).next() {
        let name = alarm.kind.name();
        let message = format!("etcd has raised the alarm {name}. While the source has members, it is yours to clear.");
        return Some(Reason::SourceUnhealthy.because(message).into());
    }
    if !view.has_finalizer() {
        return Some(Reason::Joining.because("The source has passed its checks.").into());
    }
    let refusal = join.refusal.as_ref().filter(|refusal| view.since(refusal.time) < RETRY_AFTER);
    let refusal = refusal.map(|refusal| Reason::JoinRefused.because(&refusal.message));
    refusal
        .or(view.wanted.hold.clone().filter(|_| view.wanted.frozen))
        .filter(|_| view.active().next().is_none())
        .map(Step::from)
}

/// Asks for the source's members to be stopped, the highest ordinal first, once none of them leads.
pub(super) fn take_over(view: &ClusterView) -> Option<Step> {
    let last = view.source_members().iter().max_by_key(|member| (member.name.len(), &member.name));
    let (last, left) = (last.filter(|_| view.takes_over())?, view.source_members().len());
    let progress = |message: String| Step::from(Reason::TakingOver.because(message));
    if view.active().count() < view.wanted.size || !view.voters().all(|voter| voter.is_ready()) {
        return Some(progress("Waiting until all our members serve.".to_owned()));
    }
    if let Some(leader) = view.source_answers().find(|answer| answer.is_leader) {
        let call = Call::MoveLeader(view.voters().next()?.id?);
        let moving = Action::Call { via: source_member(leader.member_id), call };
        return Some(progress("Moving raft leadership to one of our members.".to_owned()).doing(Some(moving)));
    }
    let stopping = view
        .source_members()
        .iter()
        .find(|member| matches!(manager(view, member), Some(Manager::Stopping | Manager::Stopped)));
    let name = &stopping.unwrap_or(last).name;
    Some(progress(match manager(view, stopping.unwrap_or(last)) {
        Some(Manager::Runs { namespace, stateful_set, replicas }) => format!(
            "The source has {left} left. Stop {name}, and no other yet: kubectl --namespace {namespace} scale \
             statefulset {stateful_set} --replicas={replicas}"
        ),
        Some(Manager::Stopping | Manager::Stopped) => format!("Waiting for {name} of the source to stop."),
        Some(Manager::Unreadable(error)) => format!("Cannot tell whether {name} of the source is stopped: {error}"),
        Some(Manager::Unknown) | None => format!(
            "The source has {left} left. Stop {name}, and no other yet, so that nothing starts it again: for a systemd \
             unit, `systemctl disable --now etcd`. It is removed after a minute of silence."
        ),
    }))
}

fn manager<'a>(view: &'a ClusterView, member: &SourceMemberStatus) -> Option<&'a Manager> {
    view.observed.source.as_ref()?.managers.get(&member.id)
}
