//! What is wrong with a member, and whether only a replacement can cure it.

use std::time::Duration;

use quorate_core::api::{Departure, MemberState};

use super::{
    checks::Check,
    cluster::{Cluster, Member, majority},
};
use crate::observe::{Binding, Crash, DataHash, PodState, PodView, STOP_TIME};

/// A member that has been down for less than this may simply be restarting.
pub const RESTART_TIME: Duration = Duration::from_secs(30);
/// Time for a node to start, a volume to attach, an image to be pulled and a large database to open.
pub const START_TIME: Duration = Duration::from_mins(10);

impl Cluster<'_> {
    /// The hash of the data that a majority of all voters has. Hashes are known only under a CORRUPT alarm.
    pub fn agreed_hash(&self) -> Option<DataHash> {
        let hashes = self.voters().filter_map(Member::data_hash);
        hashes.clone().find(|hash| {
            let sharing = hashes.clone().filter(|other| other == hash).count();
            self.checks.passes(Check::MajorityJudges, sharing >= majority(self.voters().count()))
        })
    }
}

impl<'a> Member<'a> {
    pub fn data_hash(self) -> Option<DataHash> {
        self.answer()?.hash
    }

    /// Whether a majority agrees on the data, and this voter has other data.
    pub fn has_diverged(self) -> bool {
        let hash = self.data_hash().filter(|_| self.is_voter());
        hash.is_some_and(|hash| self.cluster.agreed_hash().is_some_and(|agreed| agreed != hash))
    }

    /// Evidence that its data is gone or unusable. A member that only does not answer gives none.
    pub fn data_loss(self) -> Option<Departure> {
        if self.healthy {
            return None;
        } else if self.has_diverged() {
            return Some(Departure::Corrupt);
        }
        let pod = self.live_pod().filter(|pod| pod.state != PodState::Finished);
        match pod.map(|pod| (&pod.state, &pod.settings)) {
            Some((PodState::Crashing { cause: Crash::DataGone, .. }, _)) => return Some(Departure::DataLost),
            // A version that cannot read the files exits in the same way, so the settings must be known to work.
            Some((PodState::Crashing { cause: Crash::DataCorrupt, .. }, hash)) if self.cluster.is_proven(hash) => {
                return Some(Departure::Corrupt);
            }
            _ => {}
        }
        let is_gone = match self.volume() {
            _ if !self.has_volume => pod.is_none(),
            // A claim that is being deleted lasts exactly as long as the pod that uses it.
            Some(volume) => volume.binding == Binding::Lost || (volume.terminating && pod.is_none()),
            None => true,
        };
        (self.started && is_gone).then_some(Departure::DataLost)
    }

    pub fn has_deleted_claim(self) -> bool {
        self.volume().is_some_and(|volume| volume.terminating)
    }

    pub fn has_full_volume(self) -> bool {
        !self.healthy && self.has_volume && self.live_pod().is_some_and(|pod| pod.was_out_of_space)
    }

    pub fn is_durable(self) -> bool {
        self.has_volume && !(self.is_active() && self.has_deleted_claim())
    }

    /// False without a volume, and with a deleted claim that only the pod still holds.
    pub fn data_outlives_pod(self) -> bool {
        self.cluster.checks.passes(Check::KeepEphemeralPod, self.volume().is_some_and(|volume| !volume.terminating))
    }

    /// Whether it has never run, and so may be given blank storage. Only quorum or a bootstrap can show that.
    pub fn is_surely_unstarted(self) -> bool {
        !self.started && (self.cluster.quorum.is_some() || self.cluster.status.bootstrap_token.is_some())
    }

    /// Its pod does not trust the CA of the certificates in use, so it reaches nobody until it restarts.
    pub fn is_locked_out(self) -> bool {
        self.cluster.keyring().zip(self.live_pod()).is_some_and(|(ring, pod)| !pod.trust.contains(&ring.installed))
    }

    /// Whether its pod is ready. The probe of coreos/etcd-operator passes without quorum, so ours overrules it.
    pub fn seems_to_serve(self) -> bool {
        let lacks_quorum = self.answer().is_some_and(|answer| answer.quorum.is_err());
        self.live_pod().is_some_and(|pod| pod.ready && !(pod.inherited.is_some() && lacks_quorum))
    }

    /// Whether all other voters are healthy, and the Service and the disruption budget count them as such.
    pub fn others_serve(self) -> bool {
        let serves = |voter: Member| {
            // Where no sidecar works, one member must be able to go first.
            let is_excused =
                voter.state == MemberState::Leaving || (voter.has_unready_sidecar() && self.has_unready_sidecar());
            voter.healthy && (is_excused || voter.pod().is_some_and(|pod| pod.ready))
        };
        let all_serve = self.cluster.voters().all(|voter| voter.name == self.name || serves(voter));
        self.cluster.checks.passes(Check::OthersHealthy, all_serve && self.cluster.source_is_healthy())
    }

    pub fn has_unready_sidecar(self) -> bool {
        self.live_pod().is_some_and(|pod| pod.unready_sidecar.is_some())
    }

    /// Whether it has been told to defragment, and so is expected not to answer. Its liveness probe limits that.
    pub fn is_defragmenting(self) -> bool {
        let mut stored = self.cluster.observed.cluster.status.iter().flat_map(|status| &status.defragmentation);
        stored.any(|record| record.member == self.name && record.calls > 0)
            && self.live_pod().is_some_and(|pod| pod.state == PodState::Running)
    }

    /// Whether it is kept without a pod, so that a restore can copy its volume.
    pub fn is_survivor(self) -> bool {
        self.cluster.survivor.as_ref() == Some(&self.name) && self.cluster.checks.has(Check::SurvivorStaysDown)
    }

    pub fn may_run(self) -> bool {
        !self.is_survivor() && !self.is_copy() && !self.cluster.is_stopped()
    }

    /// Its pod, if that fails in a way that a new member's would not.
    pub fn failed_pod(self) -> Option<&'a PodView> {
        let pod = self.pod().filter(|_| !self.healthy)?;
        let is_stranded = matches!(pod.state, PodState::Unschedulable { stranded: true, .. });
        let has_worked_before = match &self.healthy_on {
            _ if pod.inherited.is_none() && self.cluster.is_presumed(&pod.settings) => false,
            Some(settings) => *settings == pod.settings || self.crashes_where_another_serves(pod),
            None => self.cluster.is_proven(&pod.settings),
        };
        let would_recur = match pod.state {
            PodState::Unschedulable { stranded, .. } => !stranded,
            // A member that differs from its peers may be the only one that is right.
            PodState::Blocked(_) | PodState::Crashing { cause: Crash::Inconsistent, .. } => true,
            PodState::Starting | PodState::Running | PodState::Crashing { .. } | PodState::Finished => {
                pod.was_out_of_memory || self.has_full_volume()
            }
        };
        // No edit of the spec can bring back a node.
        let is_nodes_fault = pod.terminating_since.is_some() || is_stranded;
        let is_own_fault = has_worked_before && self.cluster.observed.secret_problem.is_none() && !would_recur;
        self.cluster.checks.passes(Check::SpecFaultReplacesNobody, is_nodes_fault || is_own_fault).then_some(pod)
    }

    /// That another voter serves with the same settings shows that a rollout is not why this one exits.
    pub fn crashes_where_another_serves(self, pod: &PodView) -> bool {
        let serves = |voter: Member| voter.healthy && voter.live_pod().is_some_and(|own| own.settings == pod.settings);
        pod.has_exited && self.cluster.is_proven(&pod.settings) && self.cluster.voters().any(serves)
    }

    /// Halfway to `replaceAfter`, a failing member gets a new pod, in case that is all it needs.
    pub fn is_due_a_restart(self, replace_after: Duration) -> bool {
        let (Some(pod), Some(since)) = (self.failed_pod(), self.failing_since) else { return false };
        let is_long_ago = |time| self.cluster.since(time) >= replace_after / 2;
        self.data_outlives_pod()
            && pod.terminating_since.is_none()
            && pod.created <= since
            && pod.running_since.is_none_or(is_long_ago)
            && is_long_ago(since)
    }

    pub fn has_failed_for_good(self, replace_after: Duration) -> bool {
        let cluster = self.cluster;
        let (Some(pod), Some(since)) = (self.failed_pod(), self.failing_since) else { return false };
        if pod.terminating_since.is_some_and(|since| cluster.since(since) < STOP_TIME) {
            return false;
        }
        let is_long_ago = |time| cluster.since(time) >= replace_after / 2;
        let restarted = pod.terminating_since.or(Some(pod.created).filter(|created| *created > since));
        let restart_did_not_help = restarted.is_some_and(is_long_ago) || !self.data_outlives_pod();
        let has_just_started = pod.running_since.or(pod.scheduled).is_some_and(|started| !is_long_ago(started));
        let is_due = cluster.since(since) >= replace_after;
        cluster.checks.passes(Check::Patience, is_due && restart_did_not_help && !has_just_started)
    }

    /// Why an unhealthy member is so, in words for its status.
    pub(super) fn describe_problem(self) -> String {
        let stopped_claim = self.cluster.status.survivor.as_ref().and_then(|survivor| survivor.claim.as_ref());
        match (self.data_loss(), self.pod()) {
            (Some(Departure::Corrupt), _) => "its data is corrupt".to_owned(),
            (Some(_), _) => "its data is gone".to_owned(),
            (None, None) if stopped_claim == Some(&self.name) => "it is stopped for a restore".to_owned(),
            (None, _) if self.cluster.is_stopped() => "it is hibernated".to_owned(),
            (None, _) if self.is_copy() => "its volume is a copy".to_owned(),
            (None, _) if self.has_full_volume() => "its volume is full".to_owned(),
            (None, None) => "it has no pod".to_owned(),
            (None, Some(pod)) if pod.terminating_since.is_some() => "its pod is terminating".to_owned(),
            (None, Some(pod)) => match &pod.state {
                PodState::Unschedulable { message, .. } => format!("its pod cannot be scheduled ({message})"),
                PodState::Starting if self.volume().is_some_and(|volume| volume.binding == Binding::Pending) => {
                    "its volume claim is not bound".to_owned()
                }
                PodState::Starting => "its pod is starting".to_owned(),
                PodState::Blocked(message) => format!("its pod cannot start ({message})"),
                PodState::Crashing { message, .. } => format!("etcd exited ({message})"),
                PodState::Finished => "the kubelet has ended its pod".to_owned(),
                PodState::Running => self.describe_probe(),
            },
        }
    }

    fn describe_probe(self) -> String {
        match self.cluster.observed.probes.get(&self.name) {
            None => "it could not be asked".to_owned(),
            Some(Err(error)) => format!("it does not answer ({error})"),
            Some(Ok(answer)) if self.cluster.status.cluster_id.is_some_and(|id| id != answer.cluster_id) => {
                format!("it belongs to another etcd cluster, {}", answer.cluster_id)
            }
            Some(Ok(answer)) => match &answer.quorum {
                Err(error) => format!("it cannot serve a linearizable read ({error})"),
                Ok(_) => format!("it answers as another member, {}", answer.member_id),
            },
        }
    }
}
