//! Each member's pod, its labels, and the readiness gate that admits it to the client Service.

use quorate_core::api::MemberState;

use super::{volumes, write::Write};
use crate::{
    observe::{Binding, Owner, PodState, PodView},
    resources::{NewPod, NewSeed},
    view::{Check, Cluster, ClusterView, Member},
};

/// A restored member waits for the old pods to stop.
pub(super) fn may_start(member: Member) -> bool {
    let cluster = member.cluster;
    let waits = cluster.is_switching() && cluster.unrecorded_pods().next().is_some();
    member.may_run() && cluster.checks.passes(Check::OldPodsGone, !waits)
}

pub(super) fn keep(view: &ClusterView, member: Member, writes: &mut Vec<Write>) {
    writes.extend(match member.pod() {
        None if has_storage(view, member) && member.has_current_join_entry() => create(member, leaving(view), None),
        Some(pod) if pod.terminating_since.is_none() => correct(view, member, pod),
        _ => None,
    });
}

fn has_storage(view: &ClusterView, member: Member) -> bool {
    if !member.has_volume {
        return volumes::may_start_blank(member);
    }
    member.volume().is_some_and(|volume| {
        let is_being_replaced = volume.binding == Binding::Pending && view.wanted.has_wrong_storage(member);
        !volume.terminating && volume.binding != Binding::Lost && !is_being_replaced
    })
}

/// The pods that a new one need not keep away from, since they will not stay.
fn leaving(view: &ClusterView) -> Vec<String> {
    let stays = |member: Member| member.state != MemberState::Leaving && !view.wanted.needs_replacement(member);
    view.observed.pods.keys().filter(|name| !view.member(name).is_some_and(stays)).cloned().collect()
}

/// `None` until the keyring holds the CAs that the member's settings trust.
pub(super) fn create(member: Member, leaving: Vec<String>, seed: Option<NewSeed>) -> Option<Write> {
    let (cluster, settings) = (member.cluster, member.assigned_settings()?);
    let trust = &settings.value.tls.trust;
    let can_mount = trust.is_empty() || cluster.keyring().is_some_and(|ring| ring.trusts.contains(trust));
    can_mount.then(|| {
        Write::CreatePod(Box::new(NewPod {
            member: member.record.clone(),
            settings: settings.clone(),
            certificates: current_certificates(cluster).to_owned(),
            adopted: cluster.status.adopted,
            keeps_history: cluster.status.adopted || cluster.defaults().keeps_history,
            ran_as: member.volume().and_then(|volume| volume.record.ran_as),
            leaving,
            seed,
        }))
    })
}

fn current_certificates<'a>(cluster: &Cluster<'a>) -> &'a str {
    cluster.keyring().map_or("", |ring| &ring.leaves)
}

/// The first thing that is wrong with the pod. A second write would carry a stale resourceVersion.
fn correct(view: &ClusterView, member: Member, pod: &PodView) -> Option<Write> {
    if pod.state == PodState::Finished {
        // The log of a member that died of its upgrade says why, so its pod stays.
        return (!view.wanted.died_of_upgrade(member)).then(|| Write::DeletePod(pod.object.clone()));
    }
    let waits_for_absent_claim = member.has_volume && member.volume().is_none_or(|volume| volume.terminating);
    // The budget is raised first, because one more counted pod under the old budget would allow two evictions.
    let voter = member.is_budgeted() && (pod.labelled_voter || view.budget_is_current());
    let certificates = current_certificates(view);
    if waits_for_absent_claim && volumes::may_start_blank(member) {
        Some(Write::DeletePod(pod.object.clone()))
    } else if !pod.labelled
        && view.is_switching()
        && view.status.restore.as_ref().is_some_and(|restore| !restore.reachable)
    {
        // A restored member joins the Services only once status says that clients may have reached it.
        None
    } else if !pod.labelled
        || pod.labelled_voter != voter
        || (pod.owner == Owner::ThisCluster) == view.observed.cluster.is_joined()
    {
        Some(Write::LabelPod { pod: pod.object.clone(), voter })
    } else if let Some(open) = gate(member, pod).filter(|open| *open != pod.gate_open) {
        Some(Write::Gate { pod: pod.object.clone(), open })
    } else if pod.certificates != certificates && !certificates.is_empty() {
        Some(Write::RefreshPod { pod: pod.object.clone(), certificates: certificates.to_owned() })
    } else {
        (pod.is_silent_on_eviction && member.data_outlives_pod()).then(|| Write::AllowEviction(pod.object.clone()))
    }
}

/// Whether clients should reach the pod, or `None` to leave that as it is. Its readiness probe then decides, so that
/// an operator that is cut off from a sound cluster does not take it out of service.
fn gate(member: Member, pod: &PodView) -> Option<bool> {
    let (cluster, status) = (member.cluster, &member.cluster.status);
    let is_foreign = member.probe().zip(status.cluster_id).is_some_and(|(answer, id)| answer.cluster_id != id);
    let defragmentation = status.defragmentation.as_ref().filter(|record| record.member == member.name);
    let is_defragmented = defragmentation.is_some_and(|record| record.out_of_service);
    if is_foreign || status.revision_dropped || member.state == MemberState::Leaving || is_defragmented {
        return Some(false);
    }
    if pod.gate_open && member.healthy {
        return None;
    }
    // An operator without credentials must not let the Service empty as pods come and go.
    let runs_unprobed = cluster.observed.no_access.is_some() && member.started && pod.state == PodState::Running;
    // Clients may write only once the loss of this member's data would be noticed, even if status were lost too.
    let loss_would_show = || {
        member.cannot_start_blank() && member.volume().is_none_or(|volume| volume.record == volumes::record_of(member))
    };
    let is_fit = (member.healthy || (runs_unprobed && !cluster.is_switching()))
        && member.is_active()
        && loss_would_show()
        && !cluster.awaits_protection();
    if cluster.checks.passes(Check::AdmitOnlyVoters, is_fit) {
        return Some(true);
    }
    (pod.gate_open && !member.healthy && cluster.sees_a_majority()).then_some(false)
}

/// A pause must not keep a member from its clients, so this runs even then.
pub(super) fn readmit_after_defragmentation(view: &ClusterView, writes: &mut Vec<Write>) {
    let member = view.status.defragmentation.as_ref().and_then(|record| view.member(&record.member));
    let pod = member.filter(|member| member.healthy && !view.status.revision_dropped).and_then(Member::live_pod);
    writes.extend(pod.map(|pod| Write::Gate { pod: pod.object.clone(), open: true }));
}
