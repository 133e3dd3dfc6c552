//! What is wrong with a member, and whether only a replacement can cure it.

use std::time::Duration;

use quorate_core::{
    api::{Departure, MemberState, MemberStatus},
    reason::{Finding, Reason},
};

use super::{Check, Planner, goal::Goal, majority};
use crate::observe::{Binding, Crash, PodState, PodView};

/// A member that has been down for less than this may simply be restarting.
pub(super) const RESTART_TIME: Duration = Duration::from_secs(30);
/// A pod's grace period, and time for its kubelet to report. Only after that is a pod stuck in stopping.
const STOP_TIME: Duration = Duration::from_secs(45);

impl Planner<'_> {
    /// Evidence that the member's data is gone or unusable. Silence is none.
    pub(super) fn data_loss(&self, member: &MemberStatus) -> Option<Departure> {
        if member.healthy {
            return None;
        } else if self.is_outvoted(member) {
            return Some(Departure::Corrupt);
        }
        let pod = self.live_pod(member).filter(|pod| pod.state != PodState::Finished);
        match pod.map(|pod| &pod.state) {
            Some(PodState::Crashing { cause: Crash::DataGone, .. }) => return Some(Departure::DataLost),
            // A version that cannot read the files looks the same, so the settings must be known to work.
            Some(PodState::Crashing { cause: Crash::DataCorrupt, .. })
                if pod.is_some_and(|it| self.is_proven(&it.settings)) =>
            {
                return Some(Departure::Corrupt);
            }
            _ => {}
        }
        let is_gone = match self.volume(member) {
            _ if !member.has_volume => pod.is_none(),
            // A claim that is being deleted lasts exactly as long as the pod that uses it.
            Some(volume) => volume.binding == Binding::Lost || (volume.terminating && pod.is_none()),
            None => true,
        };
        (member.started && is_gone).then_some(Departure::DataLost)
    }

    pub(super) fn has_full_volume(&self, member: &MemberStatus) -> bool {
        !member.healthy && member.has_volume && self.live_pod(member).is_some_and(|pod| pod.was_out_of_space)
    }

    pub(super) fn is_durable(&self, member: &MemberStatus) -> bool {
        member.has_volume
            && !(member.state == MemberState::Active && self.volume(member).is_some_and(|it| it.terminating))
    }

    /// Not so without a volume, nor with a claim that somebody has deleted and only the pod holds on to.
    pub(super) fn data_outlives_pod(&self, member: &MemberStatus) -> bool {
        Check::KeepEphemeralPod.passes(member.has_volume && self.volume(member).is_some_and(|it| !it.terminating))
    }

    /// Whether the member has run well with the settings that it now fails with.
    fn spec_is_cleared(&self, member: &MemberStatus) -> bool {
        let Some(pod) = self.pod(member) else { return false };
        Check::SpecFaultReplacesNobody.passes(match &member.healthy_on {
            // No settings can bring back a node.
            _ if pod.terminating_since.is_some()
                || matches!(pod.state, PodState::Unschedulable { stranded: true, .. }) =>
            {
                true
            }
            _ if self.seen.secret_problem.is_some() => false,
            Some(settings) => *settings == pod.settings,
            None => self.is_proven(&pod.settings),
        })
    }

    /// The member's pod, if it fails in a way that a new member would not share.
    fn failed_pod(&self, member: &MemberStatus) -> Option<&PodView> {
        let pod = self.pod(member).filter(|_| !member.healthy && self.spec_is_cleared(member))?;
        let would_recur = match pod.state {
            PodState::Unschedulable { stranded, .. } => !stranded,
            // It may be the only one that is right.
            PodState::Blocked(_) | PodState::Crashing { cause: Crash::Inconsistent, .. } => true,
            PodState::Starting | PodState::Running | PodState::Crashing { .. } | PodState::Finished => {
                pod.was_out_of_memory || self.has_full_volume(member)
            }
        };
        (pod.terminating_since.is_some() || Check::SpecFaultReplacesNobody.passes(!would_recur)).then_some(pod)
    }

    /// Halfway to `replaceAfter`, a failing member gets a new pod, in case that is all it needs.
    pub(super) fn is_due_a_restart(&self, member: &MemberStatus, goal: &Goal) -> bool {
        let (Some(pod), Some(since)) = (self.failed_pod(member), member.failing_since) else { return false };
        self.data_outlives_pod(member)
            && pod.terminating_since.is_none()
            && pod.created <= since
            && pod.running_since.is_none_or(|started| self.since(started) >= goal.replace_after / 2)
            && self.since(since) >= goal.replace_after / 2
    }

    pub(super) fn has_failed_for_good(&self, member: &MemberStatus, goal: &Goal) -> bool {
        if self.pod(member).and_then(|pod| pod.terminating_since).is_some_and(|since| self.since(since) < STOP_TIME) {
            return false;
        }
        let (Some(pod), Some(since)) = (self.failed_pod(member), member.failing_since) else { return false };
        let had_its_chance = |restarted| self.since(restarted) >= goal.replace_after / 2;
        let restarted = pod.terminating_since.or(Some(pod.created).filter(|created| *created > since));
        let restart_did_not_help = restarted.is_some_and(had_its_chance) || !self.data_outlives_pod(member);
        let has_just_started = pod.running_since.or(pod.scheduled).is_some_and(|started| !had_its_chance(started));
        Check::Patience.passes(self.since(since) >= goal.replace_after && restart_did_not_help && !has_just_started)
    }

    /// Why an unhealthy member is so, in words for its status.
    pub(super) fn problem(&self, member: &MemberStatus) -> String {
        let volume = self.volume(member);
        match (self.data_loss(member), self.pod(member)) {
            (Some(Departure::Corrupt), _) => "its data is corrupt".to_owned(),
            (Some(_), _) => "its data is gone".to_owned(),
            (None, None) if self.is_stopped_survivor(member) => "it is stopped for a restore".to_owned(),
            (None, _) if self.is_copy(member) => "its volume is a copy".to_owned(),
            (None, _) if self.has_full_volume(member) => "its volume is full".to_owned(),
            (None, None) => "it has no pod".to_owned(),
            (None, Some(pod)) if pod.terminating_since.is_some() => "its pod is terminating".to_owned(),
            (None, Some(pod)) => match &pod.state {
                PodState::Unschedulable { message, .. } => format!("its pod cannot be scheduled ({message})"),
                PodState::Starting if volume.is_some_and(|volume| volume.binding == Binding::Pending) => {
                    "its volume claim is not bound".to_owned()
                }
                PodState::Starting => "its pod is starting".to_owned(),
                PodState::Blocked(message) => format!("its pod cannot start ({message})"),
                PodState::Crashing { message, .. } => format!("etcd exited ({message})"),
                PodState::Finished => "the kubelet has ended its pod".to_owned(),
                PodState::Running => self.probe_problem(member),
            },
        }
    }

    fn probe_problem(&self, member: &MemberStatus) -> String {
        match self.seen.probes.get(&member.name) {
            None => "it could not be asked".to_owned(),
            Some(Err(error)) => format!("it does not answer ({error})"),
            Some(Ok(answer)) if self.status.cluster_id.is_some_and(|id| id != answer.cluster_id) => {
                format!("it belongs to another etcd cluster, {}", answer.cluster_id)
            }
            Some(Ok(answer)) => match &answer.quorum {
                Err(error) => format!("it cannot serve a linearizable read ({error})"),
                Ok(_) => format!("it answers as another member, {}", answer.member_id),
            },
        }
    }

    pub(super) fn problems(&self) -> String {
        let unhealthy = self.members().iter().filter(|member| !member.healthy);
        unhealthy.map(|member| format!("{}: {}", member.name, member.problem)).collect::<Vec<_>>().join("; ")
    }

    pub(super) fn without_quorum(&self) -> Finding {
        if self.status.awaiting_restore && self.status.adopted {
            return Reason::DataLost.because(
                "No pod or volume is left of the cluster that coreos/etcd-operator ran, and it is not started empty. \
                 Restore a backup with an EtcdRestore and a spec.version from 3.4 on, or delete the EtcdCluster and \
                 create it again.",
            );
        }
        if self.status.awaiting_restore {
            return Reason::AwaitingRestore.because(format!(
                "spec.bootstrap.restore is set, so no member starts until an EtcdRestore with `etcdCluster: {{name: \
                 {}}}` has supplied the data. Apply one, or remove the field to start empty.",
                self.names.cluster
            ));
        }
        let problems = self.problems();
        let voters = self.voters().count();
        let with_data = self.voters().filter(|voter| self.data_loss(voter).is_none()).count();
        if with_data < majority(voters) {
            return Reason::DataLost.because(format!(
                "Only {with_data} of {voters} voters still have their data, too few for quorum. Nothing is deleted or \
                 started afresh. To recover, {}. {problems}.",
                self.remedy()
            ));
        }
        if let Some(full) = self.full_volume() {
            return full;
        }
        if self.status.bootstrap_token.is_some() {
            return Reason::Bootstrapping
                .because(format!("Waiting for the first members to reach quorum. {problems}."));
        }
        // One member's word proves quorum, as when the kubelets have yet to report the others' pods.
        if self.quorum.is_some() {
            let is_new = self.voters().any(|voter| voter.healthy_on.is_none());
            let reason = if is_new { Reason::Bootstrapping } else { Reason::MemberUnhealthy };
            return reason
                .because(format!("The cluster has quorum, but most voters are not seen to serve. {problems}."));
        }
        if self.voters().all(|voter| self.is_first_start(voter)) {
            return Reason::Bootstrapping.because(format!("Starting the members on their volumes. {problems}."));
        }
        Reason::QuorumLost.because(format!(
            "{} of {voters} voters are healthy, and quorum needs {}. Membership stays as it is until enough are back. \
             If they cannot come back, {}. {problems}.",
            self.voters().filter(|voter| voter.healthy).count(),
            majority(voters),
            self.remedy()
        ))
    }

    /// Whether a member that was taken back from its volume has yet to have its chance.
    fn is_first_start(&self, member: &MemberStatus) -> bool {
        let is_starting = |pod: &PodView| {
            matches!(pod.state, PodState::Starting | PodState::Running) && self.since(pod.created) < RESTART_TIME
        };
        member.healthy_on.is_none() && self.status.survivor.is_none() && self.pod(member).is_none_or(is_starting)
    }

    /// Explains the wait for an unhealthy voter.
    pub(super) fn sick_member(&self, goal: &Goal) -> Option<Finding> {
        let member = self.members().iter().find(|member| member.state == MemberState::Active && !member.healthy)?;
        let (name, problem) = (&member.name, &member.problem);
        if self.is_defragmenting(member) {
            return Some(Reason::Defragmenting.because(format!("Defragmenting {name}.")));
        }
        if let Some(full) = self.full_volume() {
            return Some(full);
        }
        let is_canary =
            !self.is_proven(&member.settings) && self.pod(member).is_some_and(|pod| pod.settings == member.settings);
        if member.healthy_on.as_ref().map_or(is_canary, |before| *before != member.settings) {
            return Some(self.on_new_settings(member));
        }
        let outlook = match member.failing_since {
            Some(since) if self.failed_pod(member).is_some() => {
                let due = since.checked_add(goal.replace_after).unwrap_or(since);
                let fate = if self.has_learners() { "replaced" } else { "removed, with no successor before etcd 3.4" };
                format!("If it does not recover it is {fate}, at {due:.0} at the earliest.")
            }
            _ => "It is not replaced for this: mend the cause.".to_owned(),
        };
        let is_starting =
            self.live_pod(member).is_none_or(|pod| matches!(pod.state, PodState::Starting | PodState::Running));
        let is_early =
            member.healthy_on.is_none() && member.failing_since.is_none_or(|since| self.since(since) < RESTART_TIME);
        Some(if is_early && is_starting {
            Reason::Bootstrapping.because(format!("Waiting for {name}: {problem}."))
        } else {
            Reason::MemberUnhealthy.because(format!("{name}: {problem}. {outlook}"))
        })
    }

    /// Explains the wait for a member that is trying settings which are new to it.
    pub(super) fn on_new_settings(&self, member: &MemberStatus) -> Finding {
        let (name, problem) = (&member.name, &member.problem);
        let cannot_work = self.live_pod(member).is_some_and(|pod| {
            pod.settings == member.settings && matches!(pod.state, PodState::Blocked(_) | PodState::Crashing { .. })
        });
        if cannot_work || member.failing_since.is_some_and(|since| self.since(since) > RESTART_TIME) {
            Reason::RolloutStuck.because(format!(
                "{name} does not come up with the new settings: {problem}. No other member is touched. Correct or \
                 undo the edit. If its own data is at fault, delete its volume claim and pod."
            ))
        } else {
            Reason::RollingOut.because(format!("Waiting for {name} to come up with the new settings."))
        }
    }
}
