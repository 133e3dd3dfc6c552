//! How far the cluster's half of a restore has come: copy the data beside the live data, commit, and switch over.

use std::time::Duration;

use quorate_core::{
    api::{RestoreProgress, SwitchPhase},
    reason::{Finding, Reason},
};

use super::{
    checks::Check,
    cluster::{Cluster, Member},
    diagnosis::STOP_TIME,
    offer::{self, restored_member, seed_pod_name},
    survivor::{waiting_for_old_pod, why_quorum_may_return},
    wanted::Wanted,
};
use crate::observe::{AlarmKind, Binding, ClaimQuota, Crash, ObjectId, PodState, PodView, SeedState};

/// How long a failed copy stays, with its message in status, before another is tried.
const RETRY_AFTER: Duration = Duration::from_secs(30);

#[derive(Clone, Default)]
pub struct RestoreState {
    /// `None` unless a restore is under way.
    pub finding: Option<Finding>,
    pub action: Option<SeedAction>,
}

/// What the restore in status needs next.
#[derive(Clone, PartialEq)]
pub enum SeedAction {
    CreateVolume,
    CreatePod,
    DeletePod(ObjectId),
    KillPod(ObjectId),
    Commit,
}

/// The restore's next record. `None` gives this attempt up, and the next reconcile begins another.
type Next = (Option<RestoreProgress>, Option<SeedAction>);

pub(super) fn follow(cluster: &mut Cluster, wanted: &Wanted) -> RestoreState {
    // Even while paused, because an EtcdRestore that is being deleted waits for it.
    offer::drop_if_withdrawn(cluster);
    if cluster.spec().paused {
        return RestoreState::default();
    }
    if !cluster.is_switching() {
        offer::take_next(cluster, wanted);
    }
    let Some(restore) = cluster.status.restore.clone().filter(|_| cluster.is_restoring()) else {
        return RestoreState::default();
    };
    let (next, action) = if cluster.is_switching() { switch(cluster, restore) } else { seed(cluster, wanted, restore) };
    cluster.status.restore = next;
    let restore = cluster.status.restore.as_ref().filter(|_| cluster.is_restoring());
    let finding =
        restore.map(|restore| Reason::Restoring.because(format!("EtcdRestore {}: {}", restore.name, restore.message)));
    RestoreState { finding, action }
}

fn seed(cluster: &Cluster, wanted: &Wanted, restore: RestoreProgress) -> Next {
    let meanwhile = if cluster.quorum.is_some() { " The old data still serves." } else { "" };
    let says = |message: String, action| (Some(RestoreProgress { message, ..restore.clone() }), action);
    let copying = |action| says(format!("Copying the donor.{meanwhile}"), action);
    if let Some(obstacle) = obstacle(cluster, wanted, &restore) {
        return says(format!("{obstacle}{meanwhile}"), None);
    }
    let (record, pod_name) = (restored_member(cluster, &restore), seed_pod_name(&restore));
    let member = cluster.join(&record);
    // After the commit, the wait for a pod that does not stop would be an outage.
    let is_stuck = |pod: &&PodView| pod.terminating_since.is_some_and(|since| cluster.since(since) >= STOP_TIME);
    let stuck = cluster.observed.pods.values().find(is_stuck).filter(|_| cluster.quorum.is_some());
    let wait_for = |stuck| says(format!("{}{meanwhile}", waiting_for_old_pod(stuck)), None);
    let Some(pod) = cluster.observed.pods.get(&pod_name) else {
        return match stuck {
            // Without a volume the copy is a running etcd, whose leases would run down during the wait.
            Some(stuck) if !restore.has_volume => wait_for(stuck),
            _ if wanted.claim.is_some() && member.volume().is_none() => copying(Some(SeedAction::CreateVolume)),
            _ if member.has_deleted_claim() => (None, None),
            _ => copying((restore.has_volume || member.cannot_start_blank()).then_some(SeedAction::CreatePod)),
        };
    };
    if has_lost_keys(cluster, &restore) {
        return (None, None);
    }
    let has_storage =
        member.volume().map_or(!restore.has_volume, |volume| !volume.terminating && volume.binding != Binding::Lost);
    let is_sound = pod.terminating_since.is_none() && has_storage;
    let serves = member.probe().is_some_and(|answer| answer.quorum.is_ok());
    let is_complete = is_sound && pod.seed == Some(SeedState::Done) && (restore.has_volume || serves);
    if let Some(stuck) = stuck.filter(|_| is_complete) {
        return wait_for(stuck);
    }
    let survivor = restore.donor.from_member.as_ref().and_then(|name| cluster.member(name));
    if let Some(why) = survivor.filter(|_| is_complete).and_then(why_quorum_may_return) {
        return says(format!("The copy is ready, and waits until it is certain that quorum is lost: {why}."), None);
    }
    let is_offered = offer::stands(cluster, &restore) == Some(true);
    if cluster.checks.passes(Check::SeedBeforeCommit, is_complete) && is_offered && cluster.has_recorded_seed_password()
    {
        let is_first = cluster.status.awaiting_restore;
        let message = if is_first { "Starting the first member." } else { "Stopping the old members." };
        return says(message.to_owned(), Some(SeedAction::Commit));
    }
    let has_failed =
        pod.seed == Some(SeedState::Failed) || matches!(pod.state, PodState::Finished | PodState::Crashing { .. });
    match &pod.state {
        _ if !is_sound || (has_failed && !is_complete && cluster.since(pod.created) >= RETRY_AFTER) => (None, None),
        PodState::Unschedulable { message, .. } | PodState::Blocked(message) | PodState::Crashing { message, .. } => {
            says(format!("Pod {pod_name} cannot copy the donor ({message}).{meanwhile}"), None)
        }
        _ => copying(None),
    }
}

/// What the user must settle before the old data may be replaced.
fn obstacle(cluster: &Cluster, wanted: &Wanted, restore: &RestoreProgress) -> Option<String> {
    let offer = cluster.observed.offers.iter().flatten().find(|offer| offer.uid == restore.uid);
    if cluster.serves_v2() && !offer.is_some_and(|offer| offer.discards_v2_keys) {
        return Some(
            "The members serve etcd's v2 API, whose keys no restore brings back. Save any that you need, then set \
             `discardV2Keys: true` on the EtcdRestore."
                .to_owned(),
        );
    }
    // In an outage one member is better than none, and status then names what keeps the others out.
    let claim = wanted.claim.as_ref().filter(|_| cluster.unavailability().is_none())?;
    let Some(quotas) = &cluster.observed.claim_quotas else {
        return Some("Waiting until the namespace's ResourceQuotas can be read.".to_owned());
    };
    let seed = cluster.observed.volumes.get(&restore.member);
    let class = claim.spec.storage_class_name.as_ref().or(seed.and_then(|seed| seed.class.as_ref()));
    let count = (wanted.size as u64).saturating_sub(seed.is_some().into());
    let is_too_small = |quota: &&ClaimQuota| {
        let needed = if quota.counts_bytes { count.saturating_mul(claim.bytes) } else { count };
        (quota.class.is_none() || quota.class.as_ref() == class) && quota.left < needed
    };
    Some(format!(
        "The ResourceQuota {} has no room for {count} more volume claims of {}Mi, which the restored members need \
         while the old claims are kept. Raise it.{}",
        quotas.iter().find(is_too_small)?.name,
        claim.bytes >> 20,
        retired_claims(&cluster.status.retired_volumes)
    ))
}

/// A sentence to append where claims are refused.
pub fn retired_claims(names: &[String]) -> String {
    if names.is_empty() {
        return String::new();
    }
    format!(" These retired claims count against any quota, and hold earlier data: {}.", names.join(", "))
}

/// No client has reached the copy, so only the end of a lease can have moved its revision.
fn has_lost_keys(cluster: &Cluster, restore: &RestoreProgress) -> bool {
    let answer = cluster.observed.probes.get(&restore.member).and_then(|probe| probe.as_ref().ok());
    let revision = answer.and_then(|answer| answer.quorum.as_ref().ok()).map(|quorum| quorum.revision);
    !restore.has_volume && !restore.reachable && revision > Some(restore.revision)
}

fn switch(cluster: &Cluster, restore: RestoreProgress) -> Next {
    let record = cluster.status.members.details.first().cloned().unwrap_or_default();
    let (member, old_pod) = (cluster.join(&record), cluster.unrecorded_pods().next());
    let can_copy_again = !restore.has_volume && !restore.reachable && offer::stands(cluster, &restore) == Some(true);
    if let Some(pod) =
        member.live_pod().filter(|_| can_copy_again && old_pod.is_none() && has_lost_keys(cluster, &restore))
    {
        let message = "Leases ran out while the old members stopped. Copying the donor again.".to_owned();
        return (Some(RestoreProgress { message, ..restore }), Some(SeedAction::KillPod(pod.object.clone())));
    }
    let is_served = member.pod().is_some_and(|pod| pod.ready) || cluster.has_alarm(AlarmKind::Corrupt);
    let mut action = None;
    let (phase, message) = match old_pod {
        Some(old) if cluster.checks.has(Check::OldPodsGone) => (SwitchPhase::Switching, waiting_for_old_pod(old)),
        _ if member.healthy && is_served => (SwitchPhase::Done, String::new()),
        _ if can_copy_again && member.live_pod().is_none_or(|pod| pod.seed == Some(SeedState::Failed)) => {
            let failed = member.live_pod().filter(|pod| cluster.since(pod.created) >= RETRY_AFTER);
            action = match member.pod() {
                None => Some(SeedAction::CreatePod),
                Some(_) => failed.map(|pod| SeedAction::DeletePod(pod.object.clone())),
            };
            (SwitchPhase::Switching, "The restored member's pod was lost. Copying the donor again.".to_owned())
        }
        _ if is_lost(member, &restore) => (SwitchPhase::Failed, "The restored data was lost.".to_owned()),
        _ if member.healthy => (SwitchPhase::Switching, format!("Admitting {} to the Service.", member.name)),
        _ => (SwitchPhase::Switching, format!("Waiting for {}: {}.", member.name, member.problem)),
    };
    // This is recorded before the pod gets the labels that put it in the Services.
    let has_copy = member.live_pod().is_some_and(|pod| !pod.is_seeding());
    let reachable = restore.reachable || (has_copy && old_pod.is_none());
    (Some(RestoreProgress { phase, reachable, message, ..restore }), action)
}

/// Whether the restored member can never serve. Ending the restore then lets another be taken.
fn is_lost(member: Member, restore: &RestoreProgress) -> bool {
    let cluster = member.cluster;
    let cannot_work = member.pod().is_some_and(|pod| match pod.state {
        // This counts even with settings that have not worked yet, since nothing is deleted for it.
        PodState::Crashing { cause: Crash::DataCorrupt, .. } => true,
        PodState::Blocked(_) | PodState::Crashing { .. } => member.has_deleted_claim(),
        _ => false,
    });
    let offered = offer::stands(cluster, restore);
    let copy_cannot_finish = member.live_pod().is_some_and(|pod| match pod.seed {
        Some(SeedState::Failed) => offered.is_some(),
        Some(SeedState::Copying) => offered == Some(false) && cluster.since(pod.created) >= RETRY_AFTER,
        Some(SeedState::Done) | None => false,
    });
    member.data_loss().is_some()
        || cannot_work
        || (member.is_locked_out() && !member.data_outlives_pod())
        || copy_cannot_finish
        || cluster.status.revision_dropped
}
