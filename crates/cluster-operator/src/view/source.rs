//! The members of a joined source. They count towards quorum like ours, and something else manages them.

use std::time::Duration;

use quorate_core::{
    api::{Departure, EtcdVersion, JoinPhase, JoinStatus, LEAVE_FINALIZER, MemberId, SourceMemberStatus},
    reason::{Finding, Reason},
};

use super::cluster::{Cluster, Member, majority};
use crate::{
    names::source_member,
    observe::{Answer, EtcdMember, Quorum, client_url},
};

/// How long a deleted EtcdCluster that has lost all its members waits for the source to answer.
const LAST_CHANCE: Duration = Duration::from_mins(1);

impl<'a> Cluster<'a> {
    pub fn join_phase(&self) -> Option<JoinPhase> {
        self.status.join.as_ref().map(|join| join.phase)
    }

    pub fn is_joined(&self) -> bool {
        self.join_phase() == Some(JoinPhase::Joined)
    }

    pub fn takes_over(&self) -> bool {
        self.is_joined() && self.spec().join().is_some_and(|join| join.take_over)
    }

    pub fn is_deleted(&self) -> bool {
        self.observed.cluster.metadata.deletion_timestamp.is_some()
    }

    /// Whether our members are to leave the source.
    pub fn is_going_back(&self) -> bool {
        self.source_voters().next().is_some() && (self.spec().size == 0 || self.is_deleted())
    }

    pub fn has_finalizer(&self) -> bool {
        self.observed.cluster.metadata.finalizers.iter().flatten().any(|name| name == LEAVE_FINALIZER)
    }

    pub fn source_members(&self) -> &[SourceMemberStatus] {
        self.status.join.as_ref().map_or(&[], |join| &join.members)
    }

    pub fn source_voters(&self) -> impl Iterator<Item = &SourceMemberStatus> + Clone {
        self.source_members().iter().filter(|member| !member.learner)
    }

    pub fn source_is_healthy(&self) -> bool {
        self.source_voters().all(|voter| voter.healthy)
    }

    pub fn source_answer(&self, id: MemberId) -> Option<&'a Answer> {
        let answer = self.observed.source.as_ref()?.answers.get(&id)?;
        (Some(answer.cluster_id) == self.status.cluster_id).then_some(answer)
    }

    pub fn source_answers(&self) -> impl Iterator<Item = &'a Answer> + Clone {
        self.source_members().iter().filter_map(|member| self.source_answer(member.id))
    }

    /// The healthy voters of the source, by the names that calls go by, and whether each leads.
    pub(super) fn source_voters_to_call(&self) -> impl Iterator<Item = (String, bool)> {
        let healthy = self.source_voters().filter(|voter| voter.healthy);
        healthy.filter_map(|voter| Some((source_member(voter.id), self.source_answer(voter.id)?.is_leader)))
    }

    /// A member of the source that has not reached our first learner.
    pub fn cut_off_from_learner(&self) -> Option<&SourceMemberStatus> {
        let cut_off = &self.observed.source.as_ref()?.cut_off;
        self.source_members().iter().find(|member| cut_off.contains(&member.id))
    }

    pub fn source_problem(&self, member: &SourceMemberStatus) -> String {
        let source = self.observed.source.as_ref();
        let cause = match (
            source.and_then(|source| source.problem.as_ref()),
            source.and_then(|source| source.answers.get(&member.id)),
        ) {
            _ if member.learner => "it is a learner".to_owned(),
            (_, Some(Answer { quorum: Err(error), .. })) => format!("it cannot serve a linearizable read ({error})"),
            (_, Some(answer)) => format!("it belongs to another etcd cluster, {}", answer.cluster_id),
            (Some(problem), None) => problem.clone(),
            (None, None) => source
                .and_then(|source| source.errors.get(&member.id))
                .map_or("it could not be asked", String::as_str)
                .to_owned(),
        };
        format!("{} of the source: {cause}", member.name)
    }

    /// Explains why no majority is healthy, while the source's members count too.
    pub(super) fn no_joint_majority(&self) -> Option<Finding> {
        if self.join_phase() == Some(JoinPhase::Left) {
            let message =
                "Our members have left the source, which runs as it did before. Any other size joins it again.";
            return Some(Reason::Hibernated.because(message));
        }
        let (ours, problems) = (self.voters().count(), self.problems());
        let voters = ours + self.source_voters().count();
        let healthy = self.voters().filter(|voter| voter.healthy).count()
            + self.source_voters().filter(|voter| voter.healthy).count();
        let finding = if ours == 0 {
            Reason::SourceUnhealthy.because(format!("Most of the source's members are not seen to serve. {problems}."))
        } else {
            Reason::QuorumLost.because(format!(
                "{healthy} of {voters} voters are healthy, the source's included, and quorum needs {}. If you have \
                 stopped several of the source's members, start them again: they have to go one at a time. If they \
                 cannot come back, set takeOver and apply an EtcdRestore. {problems}.",
                majority(voters)
            ))
        };
        self.is_joined().then_some(finding)
    }
}

/// What a member of the source answered with quorum behind it.
pub(super) fn quorums<'a>(cluster: &Cluster<'a>) -> Vec<(&'a Answer, &'a Quorum)> {
    cluster.source_answers().filter_map(|answer| Some((answer, answer.quorum.as_ref().ok()?))).collect()
}

pub(super) fn record_of(listed: &EtcdMember) -> SourceMemberStatus {
    SourceMemberStatus {
        name: if listed.name.is_empty() { listed.id.to_string() } else { listed.name.clone() },
        id: listed.id,
        peer_urls: [&listed.peer_url].into_iter().chain(&listed.more_peer_urls).cloned().collect(),
        client_url: client_url(listed),
        learner: listed.is_learner,
        healthy: false,
        silent_since: None,
    }
}

/// Every member that etcd lists, and that is not ours, is the source's.
pub(super) fn follow(cluster: &mut Cluster) {
    let list = cluster.quorum.filter(|_| !cluster.status.revision_dropped).map(|quorum| &quorum.members);
    // A cluster that has lost its status knows from its volumes that it once joined.
    if cluster.status.join.is_none()
        && list.is_some()
        && cluster.spec().join().is_some()
        && cluster.defaults().keeps_history
    {
        let version = cluster.members().map(|member| member.version.clone()).max().unwrap_or_default();
        cluster.status.join = Some(begun(version, Vec::new()));
    }
    let Some(mut join) = cluster.status.join.clone().filter(|_| cluster.is_joined()) else { return };
    if let Some(list) = list {
        let others = list.iter().filter(|listed| cluster.members().all(|member| member.id != Some(listed.id)));
        let silent_since = |id| join.members.iter().find(|member| member.id == id)?.silent_since;
        let members =
            others.map(|listed| SourceMemberStatus { silent_since: silent_since(listed.id), ..record_of(listed) });
        join.members = members.collect();
    }
    for member in &mut join.members {
        let answer = cluster.source_answer(member.id);
        member.healthy = answer.is_some_and(|answer| answer.quorum.is_ok());
        let source = cluster.observed.source.as_ref();
        let may_run = source.is_none_or(|source| source.problem.is_some() || source.listening.contains(&member.id));
        let is_silent = answer.is_none() && !may_run && cluster.quorum.is_some();
        member.silent_since = is_silent.then(|| member.silent_since.unwrap_or(cluster.observed.now));
    }
    let removed = cluster.members().find(|member| member.departure == Some(Departure::RemovedByOthers));
    join.last_removed = removed.map(|member| member.name.clone()).or(join.last_removed);

    join.refusal.take_if(|_| cluster.active().next().is_some());

    // Without `takeOver` they may be about to return: some charts take a member out whenever its pod stops.
    if join.members.is_empty() && cluster.takes_over() {
        (join.phase, join.refusal, join.last_removed) = (JoinPhase::Done, None, None);
    } else if (cluster.is_going_back() && cluster.members().next().is_none()) || is_beyond_help(cluster) {
        (join.phase, join.members) = (JoinPhase::Left, Vec::new());
        (cluster.status.members.details, cluster.quorum) = (Vec::new(), None);
    }
    cluster.status.join = Some(join);
}

/// As when the namespace is deleted with the source in it. The finalizer would otherwise hold that for ever.
fn is_beyond_help(cluster: &Cluster) -> bool {
    let deleted = cluster.observed.cluster.metadata.deletion_timestamp.as_ref();
    let is_gone = |member: Member| member.pod().is_none() && member.volume().is_none_or(|volume| volume.terminating);
    deleted.is_some_and(|time| cluster.since(time.0) >= LAST_CHANCE)
        && cluster.quorum.is_none()
        && cluster.members().all(is_gone)
}

pub(super) fn begun(version: EtcdVersion, members: Vec<SourceMemberStatus>) -> JoinStatus {
    JoinStatus { phase: JoinPhase::Joined, version, members, refusal: None, last_removed: None }
}
