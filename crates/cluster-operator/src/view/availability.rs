//! Why clients cannot write, and the way back.

use quorate_core::{
    api::MemberState,
    reason::{Finding, Reason},
};

use super::{
    cluster::{Cluster, Member, majority},
    diagnosis::{RESTART_TIME, START_TIME},
    upgrade_path::minor_left_behind,
};
use crate::observe::{AlarmKind, PodState, PodView};

pub fn paused() -> Finding {
    Reason::Paused.because("spec.paused is set: nothing is changed or repaired.")
}

impl Cluster<'_> {
    /// Why a client of the Service could not commit a write now.
    pub fn unavailability(&self) -> Option<Finding> {
        if let Some(finding) = self.copied_volumes().or(self.observed.no_access.clone()) {
            return Some(finding);
        }
        let alarms = [AlarmKind::Corrupt, AlarmKind::NoSpace];
        if let Some(alarm) = alarms.into_iter().find(|kind| self.has_alarm(*kind)).map(AlarmKind::name) {
            return Some(Reason::Alarm.because(format!("etcd refuses writes while this alarm is raised: {alarm}.")));
        }
        if let Some(dropped) = self.revision_dropped() {
            return Some(dropped);
        }
        if self.members().any(Member::is_ready) {
            return self.observed.client_service.value().is_none().then(|| {
                let name = self.names.client_service();
                Reason::NoClientService.because(format!("The Service {name} is missing, or is not this cluster's."))
            });
        }
        Some(if self.is_switching() {
            Reason::Restoring.because("The restored member does not serve yet.")
        } else if self.quorum.is_none() || self.status.is_hibernated() {
            self.no_majority()
        } else if self.is_joined() && self.voters().next().is_none() {
            Reason::Joining.because("No member of ours serves. Clients go on using the source.")
        } else if self.status.awaiting_admission {
            Reason::Bootstrapping.because("Admitting the first members to the Service.")
        } else {
            Reason::NoMemberServing.because("The cluster has quorum, but no member's pod is ready yet.")
        })
    }

    pub fn copied_volumes(&self) -> Option<Finding> {
        let original = self.members().find_map(|member| self.names.other_cluster_at(&member.peer_url))?;
        Some(Reason::CopiedVolumes.because(format!(
            "These volumes are copies of those of the EtcdCluster {original}. Members would disrupt it, so none is \
             started. To use the data here, {}.",
            self.remedy()
        )))
    }

    pub fn revision_dropped(&self) -> Option<Finding> {
        let highest = self.status.revision;
        self.status.revision_dropped.then(|| {
            Reason::RevisionDropped.because(format!(
                "The cluster answered below revision {highest}, which it had reached, so it has lost data. Clients are \
                 kept out. Restore a backup, or accept this data by deleting the EtcdCluster with --cascade=orphan \
                 and creating it again."
            ))
        })
    }

    pub fn full_volumes(&self) -> Option<Finding> {
        let full = self.active().filter(|member| member.has_full_volume());
        let names: Vec<_> = full.map(|member| member.record.name.as_str()).collect();
        (!names.is_empty()).then(|| {
            Reason::VolumeFull.because(format!(
                "etcd has exited on the full volume of {}. Raise \
                 spec.pod.persistentVolumeClaimSpec.resources.requests.storage.",
                names.join(", ")
            ))
        })
    }

    /// Each unhealthy member with its problem.
    pub fn problems(&self) -> String {
        let unhealthy = self.members().filter(|member| !member.healthy);
        let of_source = self.source_voters().filter(|voter| !voter.healthy).map(|voter| self.source_problem(voter));
        unhealthy
            .map(|member| format!("{}: {}", member.name, member.problem))
            .chain(of_source)
            .collect::<Vec<_>>()
            .join("; ")
    }

    /// Explains why no majority of the voters is healthy.
    pub fn no_majority(&self) -> Finding {
        if let Some(finding) = self.no_joint_majority() {
            return finding;
        }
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
        let (problems, voters) = (self.problems(), self.voters().count());
        let with_data = self.voters().filter(|voter| voter.data_loss().is_none()).count();
        if with_data < majority(voters) {
            return Reason::DataLost.because(format!(
                "Only {with_data} of {voters} voters still have their data, too few for quorum. Nothing is deleted or \
                 started afresh. To recover, {}. {problems}.",
                self.remedy()
            ));
        }
        if let Some(finding) = self.hibernated().or_else(|| self.full_volumes()) {
            return finding;
        }
        if self.status.bootstrap_token.is_some() {
            return Reason::Bootstrapping
                .because(format!("Waiting for the first members to reach quorum. {problems}."));
        }
        // One member can prove quorum before the kubelets have reported the others' pods.
        if self.quorum.is_some() {
            let is_new = self.voters().any(|voter| voter.healthy_on.is_none());
            let reason = if is_new { Reason::Bootstrapping } else { Reason::MemberUnhealthy };
            return reason
                .because(format!("The cluster has quorum, but most voters are not seen to serve. {problems}."));
        }
        if self.status.survivor.is_none() && self.voters().all(Member::is_starting_for_the_first_time) {
            return Reason::Bootstrapping.because(format!("Starting the members on their volumes. {problems}."));
        }
        let asked = self.spec().requested_version().and_then(|version| version.minor());
        let is_recorded = |minor: u64| self.voters().any(|voter| voter.version.minor() == Some(minor));
        if let Some(left) = minor_left_behind(self).filter(|left| asked <= Some(*left) && is_recorded(*left)) {
            let image = if self.spec().has_own_image() { " and spec.image" } else { "" };
            return Reason::QuorumLost.because(format!(
                "etcd has moved the cluster on to 3.{0}, so members exit on 3.{left}. Unless they return by \
                 themselves, set spec.version{image} to a release of 3.{0}. {problems}.",
                left + 1
            ));
        }
        Reason::QuorumLost.because(format!(
            "{} of {voters} voters are healthy, and quorum needs {}. Membership stays as it is until enough are back. \
             If they cannot come back, {}. {problems}.",
            self.voters().filter(|voter| voter.healthy).count(),
            majority(voters),
            self.remedy()
        ))
    }

    /// The ways back for a cluster that cannot regain quorum.
    fn remedy(&self) -> String {
        let fit =
            self.active().filter(|member| member.started && member.data_outlives_pod() && member.data_loss().is_none());
        let Some(best) = fit.clone().max_by_key(|member| (member.is_survivor(), member.applied_index())) else {
            let running = self.voters().filter(|voter| voter.answer().is_some());
            let last_copy = running.max_by_key(|member| member.applied_index()).map(|member| {
                format!(". An EtcdBackup with `allowWithoutQuorum` can still save the data of {}", member.name)
            });
            return format!("restore a backup with an EtcdRestore{}", last_copy.unwrap_or_default());
        };
        let name = &best.name;
        let why = match (fit.clone().count(), fit.filter(|member| member.runs_on_its_data()).count()) {
            _ if best.is_survivor() => return format!("let the EtcdRestore that has stopped {name} finish"),
            (1, _) => "the only survivor",
            (_, 0) => "a survivor, though none says how advanced it is",
            (all, running) if running < all => "the most advanced survivor that answers",
            _ => "the most advanced survivor",
        };
        if best.makes_quorum_with(Member::runs_on_its_data) {
            return "restore a backup with an EtcdRestore".to_owned();
        }
        format!(
            "apply an EtcdRestore with `fromMember: {name}` ({why}), or with a backup if that is newer: see \
             docs/disaster-recovery.md"
        )
    }
}

impl<'a> Member<'a> {
    /// Whether it is a healthy voter in the client Service.
    pub fn is_ready(self) -> bool {
        self.healthy && self.is_voter() && self.pod().is_some_and(|pod| pod.ready && pod.gate_open)
    }

    /// Whether it was taken back from its volume a moment ago, and has not had the time to start.
    fn is_starting_for_the_first_time(self) -> bool {
        let is_starting = |pod: &PodView| match pod.state {
            // The scheduler also refuses a pod whose restored claim has yet to be bound, or whose node has yet to start.
            PodState::Starting | PodState::Unschedulable { stranded: false, .. } => {
                self.cluster.since(pod.created) < START_TIME
            }
            PodState::Running => {
                let started = pod.running_since.filter(|_| !pod.has_exited).unwrap_or(pod.created);
                self.cluster.since(started) < RESTART_TIME
            }
            _ => false,
        };
        self.healthy_on.is_none() && self.pod().is_none_or(is_starting)
    }

    /// Whether it and the voters that `counts` picks are a majority. It counts even if we keep it stopped.
    pub(super) fn makes_quorum_with(self, counts: impl Fn(Member<'a>) -> bool) -> bool {
        // Without quorum nobody can say whether a promotion went through.
        let voters =
            self.cluster.members().filter(|member| member.is_voter() || member.state == MemberState::Promoting);
        let counted = voters.clone().filter(|voter| voter.name == self.name || counts(*voter));
        // This is asked without quorum, so none of a source's voters is healthy.
        !self.is_copy() && counted.count() >= majority(voters.count() + self.cluster.source_voters().count())
    }

    /// A member that has started can never start blank, so one that runs has its data.
    pub(super) fn runs_on_its_data(self) -> bool {
        self.started && self.applied_index().is_some()
    }

    fn applied_index(self) -> Option<u64> {
        // In a cluster that was adopted during an outage, no member's ID may be known yet.
        let is_of_this_cluster = |id| self.cluster.status.cluster_id.is_none_or(|known| known == id);
        let unchecked = self.probe().filter(|answer| self.id.is_none() && is_of_this_cluster(answer.cluster_id));
        let answer = self.answer().or(unchecked);
        let position = self.cluster.observed.positions.get(&self.name);
        let position = position.filter(|position| self.id.is_none_or(|id| id == position.member_id));
        answer.map(|answer| answer.applied_index).or(position.map(|position| position.applied_index))
    }
}
