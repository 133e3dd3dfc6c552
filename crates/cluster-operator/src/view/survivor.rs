//! Answers an EtcdRestore with `fromMember`, which needs that member kept stopped while its volume is copied.

use quorate_core::{
    api::Survivor,
    reason::{Finding, Reason},
};

use super::{
    checks::Check,
    cluster::{Cluster, Member},
    diagnosis::RESTART_TIME,
};
use crate::{
    observe::{ObjectId, PodState, PodView, SurvivorRestore},
    resources::RanAs,
};

/// A request that has not been refused.
#[derive(Clone)]
pub struct SurvivorProgress {
    pub finding: Finding,
    pub pod_to_stop: Option<ObjectId>,
}

/// Sets `status.survivor`, and `cluster.survivor` if the member is to be kept stopped.
pub(super) fn answer(cluster: &mut Cluster) -> Option<SurvivorProgress> {
    let Some(restores) = &cluster.observed.survivor_restores else {
        // The request may still stand, and a seed may be reading the volume.
        let granted = cluster.status.survivor.as_ref().filter(|survivor| survivor.claim.is_some());
        cluster.survivor = granted.map(|survivor| survivor.member.clone());
        return None;
    };
    let earlier = cluster.status.survivor.take();
    let is_answered = |restore: &SurvivorRestore| {
        earlier.as_ref().is_some_and(|answer| answer.uid == restore.uid && answer.member == restore.member)
    };
    let is_applied =
        |restore: &SurvivorRestore| cluster.status.applied_restores.iter().any(|applied| applied.id == restore.id);
    let open = restores.iter().filter(|restore| !is_applied(restore) && !restore.is_deleted);
    let Some(restore) = open.min_by_key(|restore| !is_answered(restore)).filter(|_| !cluster.is_switching()) else {
        // After the commit the volume is no member's, and a new seed may have to read it again.
        let stands = restores.iter().any(|restore| is_answered(restore) && is_applied(restore));
        cluster.status.survivor = earlier.filter(|_| stands);
        return None;
    };
    let new = || Survivor { uid: restore.uid.clone(), member: restore.member.clone(), ..Survivor::default() };
    let mut answer = earlier.clone().filter(|_| is_answered(restore)).unwrap_or_else(new);
    // A refusal is final, or a forgotten request would fire at the next short outage.
    let outcome = if answer.refusal.is_empty() { find_fit(cluster, &answer) } else { Err(answer.refusal.clone()) };
    let (mut progress, mut is_granted) = (None, false);
    match outcome {
        Ok(member) => {
            let (message, pod_to_stop) = match why_quorum_may_return(member).filter(|_| answer.claim.is_none()) {
                Some(why) => {
                    (format!("{} is stopped once it is certain that quorum is lost: {why}.", member.name), None)
                }
                None => {
                    is_granted = true;
                    grant(member, &mut answer)
                }
            };
            let finding = Reason::Restoring.because(format!("EtcdRestore {}: {message}", restore.name));
            progress = Some(SurvivorProgress { finding, pod_to_stop });
        }
        Err(refusal) => (answer.claim, answer.refusal) = (None, refusal),
    }
    cluster.survivor = is_granted.then(|| answer.member.clone());
    cluster.status.survivor = Some(answer);
    progress
}

fn find_fit<'a>(cluster: &'a Cluster, asked: &Survivor) -> Result<Member<'a>, String> {
    let (name, checks) = (&asked.member, cluster.checks);
    let member = cluster.member(name).ok_or_else(|| format!("{name:?} is not in status.members of the EtcdCluster"))?;
    if cluster.status.is_hibernated() {
        Err("the cluster is hibernated. Give it a size, and it starts on its volumes".to_owned())
    } else if cluster.is_joined() && !cluster.takes_over() {
        Err("the cluster has joined another etcd, and spec.bootstrap.join.takeOver is not set".to_owned())
    } else if !checks.passes(Check::SurvivorNeedsOutage, cluster.quorum.is_none()) {
        Err("the cluster has quorum, and replaces lost members by itself".to_owned())
    } else if !checks.passes(Check::SurvivorNeedsOutage, !member.makes_quorum_with(Member::runs_on_its_data)) {
        Err(format!(
            "{name} and the other voters that run on their data are enough for quorum, which loses nothing. Mend \
             what keeps them from it"
        ))
    } else if asked.claim.is_some() {
        // Whatever has become of the claim since it was granted, the seed may hold the only copy.
        Ok(member)
    } else if !member.is_active() || !member.started {
        Err(format!("{name} is not an active voter"))
    } else if !checks.passes(Check::SurvivorKeepsData, member.has_volume) {
        Err(format!("{name} has no volume, so stopping it would destroy its data"))
    } else if member.data_loss().is_some() {
        Err(format!("the data of {name} is gone or corrupt"))
    } else if !checks.passes(Check::SurvivorKeepsData, member.data_outlives_pod()) {
        Err(format!("the volume claim of {name} has been deleted, so stopping it would destroy its data"))
    } else if cluster.spec().paused {
        Err("the EtcdCluster is paused".to_owned())
    } else {
        Ok(member)
    }
}

/// Returns what to report, and the pod that is still to be stopped.
fn grant(member: Member, answer: &mut Survivor) -> (String, Option<ObjectId>) {
    let name = &member.name;
    let ran_as = member.volume().and_then(|volume| volume.record.ran_as);
    answer.user = ran_as.map(|user| if let RanAs::User(id) = user { id } else { 0 }).or(answer.user);
    // A late write of an earlier lease holder can bring a pod back, so the claim is granted anew each time.
    answer.claim = member.pod().is_none().then(|| name.clone());
    match member.pod() {
        None => (format!("{name} is stopped, so that its volume can be copied."), None),
        Some(pod) if pod.terminating_since.is_some() => (waiting_for_old_pod(pod), None),
        Some(pod) => {
            let may_stop = member.cluster.checks.passes(Check::SurvivorKeepsData, member.data_outlives_pod());
            (format!("Stopping {name}, so that its volume can be copied."), may_stop.then(|| pod.object.clone()))
        }
    }
}

/// Why the cluster may have quorum, or be about to, although no member has answered with it.
pub(super) fn why_quorum_may_return(survivor: Member) -> Option<String> {
    let cluster = survivor.cluster;
    if let Some(finding) = &cluster.observed.no_access {
        return Some(format!("the members cannot be asked ({})", finding.reason));
    }
    // The operator may be the one that is cut off. A dead node's pod stays ready for most of a minute.
    if let Some(ready) = cluster.members().find(|member| member.seems_to_serve()) {
        return Some(format!("the pod of {} is still ready", ready.name));
    }
    let is_starting = |other: Member| {
        let began = other.live_pod().and_then(|pod| match pod.state {
            PodState::Starting => Some(pod.created),
            PodState::Running => pod.running_since,
            _ => None,
        });
        began.is_some_and(|began| cluster.since(began) < RESTART_TIME) && other.data_loss().is_none()
    };
    let may_return = survivor.makes_quorum_with(|other| other.runs_on_its_data() || is_starting(other));
    may_return.then(|| "other voters are starting".to_owned())
}

pub(super) fn waiting_for_old_pod(pod: &PodView) -> String {
    format!(
        "Waiting for the old pod {} on node {} to stop. If that node is dead, make sure that it is off, then \
         force-delete the pod.",
        pod.object.name,
        pod.node.as_deref().unwrap_or("none")
    )
}
