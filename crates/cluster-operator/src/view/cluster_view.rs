//! The result of this stage, and the only way to derive another from it.

use std::ops::Deref;

use quorate_core::{
    api::{
        AppliedRestore, Defragmentation, Defragmented, Departure, JoinPhase, JoinRefusal, MemberState, MemberStatus,
        SwitchPhase,
    },
    schedule::Cursor,
};

use super::{
    cluster::Cluster, offer::restored_member, restore::RestoreState, survivor::SurvivorProgress, wanted::Wanted,
};

#[derive(Clone)]
pub struct ClusterView<'a> {
    pub cluster: Cluster<'a>,
    pub wanted: Wanted,
    pub survivor: Option<SurvivorProgress>,
    pub restore: RestoreState,
}

impl<'a> Deref for ClusterView<'a> {
    type Target = Cluster<'a>;

    fn deref(&self) -> &Cluster<'a> {
        &self.cluster
    }
}

/// A decision that is written to status before anything is done about it, so that any lease holder can finish it.
#[derive(Clone, Debug)]
pub enum Intent {
    Add(Box<MemberStatus>),
    Promote(String),
    Remove(String, Departure),
    /// The member is to run the wanted settings.
    Restart(String),
    /// The same for a member that keeps its pod.
    ChangeImage(String),
    /// The member is to run the settings that it was last healthy with.
    TryEarlierSettings(String),
    /// A member that has never run is to get the wanted kind of storage.
    ChangeStorage(String),
    /// The member behind the CORRUPT alarm has been found.
    ExplainCorruption,
    Defragment(Defragmentation),
    FinishDefragmenting(String, Defragmented),
    MoveDefragmentSchedule(Option<Cursor>),
    CommitRestore,
    /// The source cannot reach our first learner, for this reason.
    RefuseJoin(String),
    /// Nothing is left of a member that has been removed.
    Forget(String),
}

impl ClusterView<'_> {
    /// The view once these intents are recorded.
    pub fn with(mut self, intents: &[Intent]) -> Self {
        for intent in intents {
            record(&mut self.cluster, &self.wanted, intent.clone());
        }
        self
    }
}

/// `None` if the member or restore that it is about does not exist.
fn record(cluster: &mut Cluster, wanted: &Wanted, intent: Intent) -> Option<()> {
    let hash = &wanted.settings.hash;
    match intent {
        Intent::Add(member) => cluster.status.members.details.push(*member),
        Intent::Promote(name) => cluster.record_mut(&name)?.state = MemberState::Promoting,
        Intent::Remove(name, why) => {
            let member = cluster.record_mut(&name)?;
            (member.state, member.departure) = (MemberState::Leaving, Some(why));
        }
        Intent::Restart(name) => {
            let is_cut_short = !cluster.majority_is_healthy() || cluster.member(&name)?.is_locked_out();
            let member = cluster.record_mut(&name).filter(|member| member.settings != *hash)?;
            (member.settings, member.failing_since) = (hash.clone(), None);
            // A try of its earlier settings that is cut short has shown nothing.
            member.failed_on.take_if(|_| is_cut_short);
        }
        Intent::TryEarlierSettings(name) => {
            let member = cluster.record_mut(&name)?;
            member.failed_on = Some(std::mem::replace(&mut member.settings, member.healthy_on.clone()?));
            member.failing_since = None;
        }
        Intent::ChangeImage(name) => cluster.record_mut(&name)?.settings.clone_from(hash),
        Intent::ChangeStorage(name) => cluster.record_mut(&name)?.has_volume = wanted.claim.is_some(),
        Intent::ExplainCorruption => cluster.status.corruption_explained = true,
        Intent::Defragment(record) => cluster.status.defragmentation = Some(record),
        Intent::FinishDefragmenting(name, result) => cluster.record_mut(&name)?.defragmented = Some(result),
        Intent::MoveDefragmentSchedule(cursor) => cluster.status.defragment_schedule = cursor,
        Intent::CommitRestore => commit(cluster)?,
        Intent::RefuseJoin(message) => {
            cluster.status.join.as_mut()?.refusal = Some(JoinRefusal { time: cluster.observed.now, message });
        }
        Intent::Forget(name) => cluster.status.members.details.retain(|member| member.name != name),
    }
    Some(())
}

/// The old members lose their records. That is what has their pods stopped and their volumes retired.
fn commit(cluster: &mut Cluster) -> Option<()> {
    let member = restored_member(cluster, cluster.seeding()?);
    let status = &mut cluster.status;
    let restore = status.restore.as_mut()?;
    restore.phase = SwitchPhase::Committed;
    if let Some(replaced) = &mut restore.replaces {
        replaced.revision = replaced.revision.max(cluster.quorum.map_or(status.revision, |quorum| quorum.revision));
    }
    status.applied_restores.push(AppliedRestore {
        id: restore.id.clone(),
        uid: restore.uid.clone(),
        ..Default::default()
    });
    status.members.details = vec![member];
    (status.revision_dropped, status.corruption_explained, status.defragmentation) = (false, false, None);
    (status.cluster_id, status.bootstrap_token) = (None, None);
    (status.awaiting_restore, status.awaiting_admission) = (false, true);
    status.hibernation = None;
    status.join.iter_mut().for_each(|join| (join.phase, join.members) = (JoinPhase::Done, Vec::new()));
    (cluster.quorum, cluster.survivor) = (None, None);
    Some(())
}
