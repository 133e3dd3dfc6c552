//! How far the cluster's half of a restore has come: seed the data beside the live data, commit, and switch over.

use std::time::Duration;

use quorate_core::{
    api::{RestoreProgress, SeedFailure, SwitchPhase},
    reason::{Finding, Reason},
};

use super::{
    checks::Check,
    cluster::{Cluster, Member},
    offer::{self, restored_member},
    survivor::{waiting_for_old_pod, why_quorum_may_return},
    wanted::Wanted,
};
use crate::observe::{AlarmKind, Binding, ClaimQuota, Crash, ObjectId, PodState, PodView, STOP_TIME, SeedState};

/// How long a failed seed stays, with its message in status, before another is tried.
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

fn seed(cluster: &Cluster, wanted: &Wanted, mut restore: RestoreProgress) -> Next {
    let (record, pod_name) = (restored_member(cluster, &restore), restore.seed_pod());
    let (member, pod) = (cluster.join(&record), cluster.observed.pods.get(&pod_name));
    // The data may have had a higher revision than any that was known.
    restore.revision = pod.and_then(PodView::staged).map_or(restore.revision, |staged| staged.starts_at);
    if let Some(Finding { reason, message }) = pod.and_then(|pod| failure(member, pod, &restore)) {
        restore.failure.get_or_insert(SeedFailure { time: cluster.observed.now, reason: reason.to_string(), message });
    }
    let serves = member.probe().is_some_and(|answer| answer.quorum.is_ok());
    let has_digest =
        member.probe().is_some_and(|answer| answer.hash.is_some()) || pod.and_then(PodView::staged).is_none();
    let is_proven = pod.is_some_and(|pod| !pod.is_seeding()) && (restore.has_volume || (serves && has_digest));
    restore.staged = pod.and_then(PodView::staged).filter(|_| is_proven && restore.failure.is_none()).cloned();

    let meanwhile = if cluster.quorum.is_some() { " The old data still serves." } else { "" };
    let says = |message: String, action| (Some(RestoreProgress { message, ..restore.clone() }), action);
    let seeding = |action| says(format!("Pod {pod_name} prepares the data.{meanwhile}"), action);
    match &restore.failure {
        Some(failure) if cluster.since(failure.time) >= RETRY_AFTER => return (None, None),
        Some(failure) => return says(format!("The seed failed ({}).{meanwhile}", failure.message), None),
        None => {}
    }
    if let Some(obstacle) = obstacle(cluster, wanted, &restore) {
        return says(format!("{obstacle}{meanwhile}"), None);
    }
    // After the commit, the wait for a pod that does not stop would be an outage.
    let is_stuck = |pod: &&PodView| pod.terminating_since.is_some_and(|since| cluster.since(since) >= STOP_TIME);
    let stuck = cluster.observed.pods.values().find(is_stuck).filter(|_| cluster.quorum.is_some());
    let wait_for = |stuck| says(format!("{}{meanwhile}", waiting_for_old_pod(stuck)), None);
    let Some(pod) = pod else {
        let may_start = (restore.has_volume || member.cannot_start_blank()) && cluster.has_recorded_seed_password();
        return match stuck {
            // Without a volume the seed is a running etcd, whose leases would run down during the wait.
            Some(stuck) if !restore.has_volume => wait_for(stuck),
            _ if wanted.claim.is_some() && member.volume().is_none() => seeding(Some(SeedAction::CreateVolume)),
            _ if member.has_deleted_claim() => (None, None),
            _ => seeding(may_start.then_some(SeedAction::CreatePod)),
        };
    };
    let has_storage =
        member.volume().map_or(!restore.has_volume, |volume| !volume.terminating && volume.binding != Binding::Lost);
    // Without the record, nobody knows which password the data has.
    if pod.terminating_since.is_some() || !has_storage || !cluster.has_recorded_seed_password() {
        return (None, None);
    }
    if let Some(stuck) = stuck.filter(|_| is_proven) {
        return wait_for(stuck);
    }
    let survivor = restore.from_member.as_ref().and_then(|name| cluster.member(name));
    if let Some(why) = survivor.filter(|_| is_proven).and_then(why_quorum_may_return) {
        return says(format!("The data is ready, and waits until it is certain that quorum is lost: {why}."), None);
    }
    if cluster.checks.passes(Check::SeedBeforeCommit, is_proven) && cluster.offer_of(&restore).is_some() {
        let is_first = cluster.status.awaiting_restore;
        let message = if is_first { "Starting the first member." } else { "Stopping the old members." };
        return says(message.to_owned(), Some(SeedAction::Commit));
    }
    match &pod.state {
        PodState::Unschedulable { message, .. } | PodState::Blocked(message) => {
            says(format!("Pod {pod_name} cannot start ({message}).{meanwhile}"), None)
        }
        _ => seeding(None),
    }
}

/// Without a volume the seed's last step is the member itself, so its answers are checked here.
fn failure(member: Member, pod: &PodView, restore: &RestoreProgress) -> Option<Finding> {
    let (name, expected) = (&pod.object.name, pod.staged().and_then(|staged| staged.digest));
    let found = member.probe().and_then(|answer| answer.hash).filter(|hash| hash.revision <= restore.revision);
    match &pod.state {
        _ if pod.terminating_since.is_some() => None,
        // A class that binds at once may have put the new volume out of the survivor's reach. Another may be luckier.
        PodState::Unschedulable { message, .. }
            if restore.from_member.is_some()
                && message.to_lowercase().replace("'s", "").contains("volume node affinity") =>
        {
            Some(Reason::DonorPending.because(format!("pod {name} cannot start: {message}")))
        }
        // The new volume may be out of reach with that node, and the commit would stop the members that still serve.
        _ if pod.is_on_lost_node => Some(Reason::DonorFailed.because(format!("the node of pod {name} is down"))),
        PodState::Finished if pod.seed == Some(SeedState::Working) => {
            Some(Reason::DonorFailed.because(format!("pod {name} has ended")))
        }
        _ if pod.is_seeding() || restore.has_volume => pod.seed_failure().cloned(),
        _ if has_lost_keys(member.cluster, restore) => {
            Some(Reason::LeasesExpired.because(format!("leases ran out in pod {name} before the commit")))
        }
        _ if found.zip(expected).is_some_and(|(found, expected)| i64::from(found.hash) != expected) => {
            Some(Reason::ProofFailed.because(format!("etcd in pod {name} does not have the data that was written")))
        }
        PodState::Crashing { message, .. } => Some(Reason::DonorFailed.because(format!("pod {name}: {message}"))),
        PodState::Finished => Some(Reason::DonorFailed.because(format!("pod {name} has ended"))),
        _ => None,
    }
}

/// What the user must settle before the old data may be replaced.
fn obstacle(cluster: &Cluster, wanted: &Wanted, restore: &RestoreProgress) -> Option<String> {
    if let Some(problem) = cluster.observed.secret_problem.as_ref().filter(|_| cluster.lacks_seed_password()) {
        return Some(format!("{problem}."));
    }
    let offer = cluster.offer_of(restore);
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

/// No client has reached the seed, so only the end of a lease can have moved its revision.
fn has_lost_keys(cluster: &Cluster, restore: &RestoreProgress) -> bool {
    let answer = cluster.observed.probes.get(&restore.member).and_then(|probe| probe.as_ref().ok());
    let revision = answer.and_then(|answer| answer.quorum.as_ref().ok()).map(|quorum| quorum.revision);
    !restore.has_volume && !restore.reachable && revision > Some(restore.revision)
}

fn switch(cluster: &Cluster, restore: RestoreProgress) -> Next {
    let record = cluster.status.members.details.first().cloned().unwrap_or_default();
    let (member, old_pod) = (cluster.join(&record), cluster.unrecorded_pods().next());
    let can_seed_again = !restore.has_volume && !restore.reachable && offer::stands(cluster, &restore) == Some(true);
    if let Some(pod) =
        member.live_pod().filter(|_| can_seed_again && old_pod.is_none() && has_lost_keys(cluster, &restore))
    {
        let message = "Leases ran out while the old members stopped. Seeding it again.".to_owned();
        return (Some(RestoreProgress { message, ..restore }), Some(SeedAction::KillPod(pod.object.clone())));
    }
    let is_served = member.pod().is_some_and(|pod| pod.ready) || cluster.has_alarm(AlarmKind::Corrupt);
    let is_stranded =
        member.pod().is_some_and(|pod| matches!(pod.state, PodState::Unschedulable { stranded: true, .. }));
    let mut action = None;
    let (phase, message) = match old_pod {
        Some(old) if cluster.checks.has(Check::OldPodsGone) => (SwitchPhase::Switching, waiting_for_old_pod(old)),
        _ if member.healthy && is_served => (SwitchPhase::Done, String::new()),
        _ if can_seed_again && member.live_pod().is_none_or(|pod| pod.seed_failure().is_some()) => {
            let failed = member.live_pod().filter(|pod| cluster.since(pod.created) >= RETRY_AFTER);
            action = match member.pod() {
                None => Some(SeedAction::CreatePod),
                Some(_) => failed.map(|pod| SeedAction::DeletePod(pod.object.clone())),
            };
            (SwitchPhase::Switching, "The restored member's pod was lost. Seeding it again.".to_owned())
        }
        _ if is_lost(member, &restore) => (SwitchPhase::Failed, "The restored data was lost.".to_owned()),
        _ if member.healthy => (SwitchPhase::Switching, format!("Admitting {} to the Service.", member.name)),
        _ if is_stranded => {
            let message = format!(
                "The volume of {0} is on a node that is down. If that will not return, delete the claim {0}, and \
                 restore again.",
                member.name
            );
            (SwitchPhase::Switching, message)
        }
        _ => (SwitchPhase::Switching, format!("Waiting for {}: {}.", member.name, member.problem)),
    };
    // This is recorded before the pod gets the labels that put it in the Services.
    let has_data = member.live_pod().is_some_and(|pod| !pod.is_seeding());
    let reachable = restore.reachable || (has_data && old_pod.is_none());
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
    let seed_cannot_finish = member.live_pod().is_some_and(|pod| match pod.seed {
        Some(SeedState::Failed(_)) => offered.is_some(),
        Some(SeedState::Working) => offered == Some(false) && cluster.since(pod.created) >= RETRY_AFTER,
        Some(SeedState::Done(_)) | None => false,
    });
    member.data_loss().is_some()
        || cannot_work
        || (member.is_locked_out() && !member.data_outlives_pod())
        || seed_cannot_finish
        || cluster.status.revision_dropped
}
