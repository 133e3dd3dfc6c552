//! Brings the member records in line with what etcd and the pods show.

use quorate_core::{
    api::{Departure, MemberRole, MemberState, MemberStatus},
    reason::{Finding, Reason},
};

use super::{Check, Planner, version};
use crate::observe::{Answer, EtcdMember, Quorum};

impl<'a> Planner<'a> {
    pub(super) fn take_roll(&mut self) {
        if let Some((answer, quorum)) = self.find_quorum() {
            self.quorum = Some(quorum);
            self.status.cluster_id = Some(answer.cluster_id);
            self.status.bootstrap_token = None;
            // For good: clients with open connections could push the revision past the mark again.
            self.status.revision_dropped |= !Check::RevisionNeverDrops.passes(quorum.revision >= self.status.revision);
            if !self.status.revision_dropped {
                self.follow_membership(&quorum.members);
            }
        } else {
            self.learn_from_survivors();
            self.take_back_latecomers();
        }
        let mut members = self.members().to_vec();
        members.iter_mut().for_each(|member| self.note_health(member));
        self.status.members.details = members;
        let others_have_quorum = self.majority_is_healthy();
        for index in 0..self.members().len() {
            let member = &self.members()[index];
            // A fault that most members share is nobody's own, and does not count towards a replacement.
            let is_failing = !member.healthy && others_have_quorum && !self.is_defragmenting(member);
            let since = is_failing.then(|| member.failing_since.unwrap_or(self.seen.now));
            self.status.members.details[index].failing_since = since;
        }
        for settings in &mut self.status.settings {
            let works = |member: &MemberStatus| member.healthy_on.as_ref() == Some(&settings.hash);
            settings.proven |= self.status.members.details.iter().any(works);
        }
    }

    /// A pod's address may have passed to another etcd, so an answer counts only if it places itself at our member's URL.
    fn find_quorum(&self) -> Option<(&'a Answer, &'a Quorum)> {
        let answers = self.members().iter().filter_map(|member| {
            let answer = self.probe(member)?;
            let quorum = answer.quorum.as_ref().ok()?;
            let is_itself = quorum.members.iter().any(|it| it.id == answer.member_id && is_entry_of(it, member));
            let is_our_cluster = self.status.cluster_id.is_none_or(|id| id == answer.cluster_id);
            (is_itself && is_our_cluster).then_some((answer, quorum))
        });
        answers.max_by_key(|(answer, quorum)| (quorum.revision, answer.applied_index))
    }

    fn follow_membership(&mut self, listed: &[EtcdMember]) {
        for unknown in listed {
            self.record_unknown(unknown);
        }
        self.status.members.details.iter_mut().for_each(|member| {
            match listed.iter().find(|it| is_entry_of(it, member)) {
                Some(listed) => {
                    member.id = Some(listed.id);
                    member.peer_url.clone_from(&listed.peer_url);
                    member.started |= listed.started;
                    member.state = match (member.state, listed.is_learner) {
                        (MemberState::Leaving, _) | (MemberState::Promoting, true) => member.state,
                        (_, true) => MemberState::Joining,
                        (_, false) => MemberState::Active,
                    };
                }
                // Recorded, and yet to be added.
                None if member.state == MemberState::Joining && member.id.is_none() => {}
                None => {
                    member.id = None;
                    member.state = MemberState::Leaving;
                    member.departure.get_or_insert(Departure::RemovedByOthers);
                }
            }
        });
    }

    /// A member of ours with no record comes from a late call of a deposed operator, or from a lost status.
    pub(super) fn record_unknown(&mut self, listed: &EtcdMember) {
        let Some(name) = self.names.member_at(&listed.peer_url) else { return };
        if self.members().iter().any(|member| member.name == name || is_entry_of(listed, member)) {
            return;
        }
        let has_volume = self.seen.pods.get(name).is_none_or(|pod| pod.has_volume);
        self.status.members.details.push(MemberStatus {
            name: name.to_owned(),
            peer_url: listed.peer_url.clone(),
            has_volume,
            started: !listed.is_learner,
            settings: self.last_good_settings().map(|settings| settings.hash.clone()).unwrap_or_default(),
            state: if listed.is_learner { MemberState::Leaving } else { MemberState::Active },
            departure: listed.is_learner.then_some(Departure::Abandoned),
            ..MemberStatus::default()
        });
    }

    fn note_health(&self, member: &mut MemberStatus) {
        let (pod, answer) = (self.live_pod(member), self.answer(member));
        member.node = self.pod(member).and_then(|pod| pod.node.clone()).or(member.node.take());
        member.role = answer.map(|answer| match (answer.is_learner, answer.is_leader) {
            (true, _) => MemberRole::Learner,
            (false, true) => MemberRole::Leader,
            (false, false) => MemberRole::Follower,
        });
        let serves = |answer: &Answer| answer.quorum.is_ok() || (answer.is_learner && !self.is_voter(member));
        member.healthy = pod.is_some() && answer.is_some_and(serves) && !self.is_outvoted(member);
        if let Some(answer) = answer {
            member.started = true;
            member.version.clone_from(&answer.version);
        }
        // An image of another minor version than the spec claims has not proven itself, however well it runs.
        let runs_as_asked = |hash: &str| {
            self.settings(hash).is_none_or(|it| version::minor(&it.value.version) == version::minor(&member.version))
        };
        if let Some(pod) = pod.filter(|pod| member.healthy && runs_as_asked(&pod.settings)) {
            member.healthy_on = Some(pod.settings.clone());
        }
        member.problem = if member.healthy { String::new() } else { self.problem(member) };
        if !member.healthy && pod.is_some() && self.volume(member).is_some_and(|volume| volume.terminating) {
            member.problem.push_str(", and its volume claim has been deleted, so its data will go with the pod");
        }
    }

    pub(super) fn revision_dropped(&self) -> Option<Finding> {
        let highest = self.status.revision;
        self.status.revision_dropped.then(|| {
            Reason::RevisionDropped.because(format!(
                "The cluster answered below revision {highest}, which it had reached, so it has lost data. Clients are \
                 kept out. Restore a backup, or accept this data by deleting the EtcdCluster with --cascade=orphan \
                 and creating it again."
            ))
        })
    }

    pub(super) fn foreign_member(&self) -> Option<Finding> {
        let is_recorded = |listed: &&EtcdMember| self.members().iter().any(|member| member.id == Some(listed.id));
        let foreign = self.quorum?.members.iter().find(|listed| !is_recorded(listed))?;
        Some(Reason::ForeignMember.because(format!(
            "Member {} at {} was not added by this operator, so membership is left alone and nothing is rolled out. \
             Remove it with etcdctl member remove.",
            foreign.id, foreign.peer_url
        )))
    }
}

/// By ID as well, because somebody may have changed the URL with `etcdctl member update`. The domain of an adopted
/// member that has no pod is only a guess.
pub(super) fn is_entry_of(listed: &EtcdMember, member: &MemberStatus) -> bool {
    let up_to_domain = |url| str::rsplit_once(url, ".svc").map_or(url, |(start, _)| start);
    Some(listed.id) == member.id || up_to_domain(&listed.peer_url) == up_to_domain(&member.peer_url)
}
