//! Clears away the pods and volumes that no member uses, or may use.

use quorate_core::api::{Departure, JoinPhase, MemberState};

use super::{volumes, write::Write};
use crate::{
    observe::AlarmKind,
    resources::VolumeState,
    view::{Check, ClusterView, Member},
};

/// Whether etcd has removed it.
pub(super) fn has_left(member: Member) -> bool {
    member.state == MemberState::Leaving
        && member.cluster.checks.passes(Check::RemovedBeforeCleanup, member.id.is_none())
}

/// Returns the members of which nothing is left. Their records go last, so that a crash halfway forgets nothing.
pub(super) fn clean_up(view: &ClusterView, writes: &mut Vec<Write>) -> Vec<String> {
    let mut departed = Vec::new();
    for member in view.members().filter(|member| has_left(*member)) {
        match after_member(view, member) {
            Some(left) if left.is_empty() => departed.push(member.name.clone()),
            left => writes.extend(left.into_iter().flatten()),
        }
    }
    stop_copies(view, writes);
    clear_unrecorded(view, writes);
    clear_image_checks(view, writes);
    departed
}

/// `None` while its pod has to stay.
fn after_member(view: &ClusterView, member: Member) -> Option<Vec<Write>> {
    // If the others fail just as it leaves, its data is the best that there is.
    let others_are_sound =
        view.majority_is_healthy() && !view.status.revision_dropped && !view.has_alarm(AlarmKind::Corrupt);
    let has_sound_data = member.started && matches!(member.departure, Some(Departure::Surplus | Departure::Abandoned));
    if member.live_pod().is_some() && has_sound_data && !member.data_outlives_pod() && !others_are_sound {
        return None;
    }
    // The volume of a member that failed is evidence, and stays whatever the retention.
    let is_spare_copy = match member.departure {
        Some(Departure::Abandoned) => true,
        Some(Departure::Surplus) => view.wanted.deletes_volumes,
        _ => false,
    };
    let volume = member.volume().filter(|volume| !volume.terminating).and_then(|volume| {
        if is_spare_copy && others_are_sound {
            Some(Write::DeleteVolume(volume.object.clone()))
        } else {
            volumes::retire(view, volume)
        }
    });
    Some(member.live_pod().map(|pod| Write::DeletePod(pod.object.clone())).into_iter().chain(volume).collect())
}

/// A tool that copies volumes to another namespace may copy their pods too, and those would disrupt the original.
fn stop_copies(view: &ClusterView, writes: &mut Vec<Write>) {
    let copies = view.members().filter(|member| member.is_copy() && member.data_outlives_pod());
    writes.extend(copies.filter_map(Member::live_pod).map(|pod| Write::KillPod(pod.object.clone())));
}

/// A pod or volume without a record goes only once it is certain to be no member's: by etcd's member list, by a
/// restore, or because all our members have left the source.
fn clear_unrecorded(view: &ClusterView, writes: &mut Vec<Write>) {
    let is_certain = view.is_switching()
        || view.join_phase() == Some(JoinPhase::Left)
        || (view.majority_is_healthy() && !view.status.revision_dropped);
    let stop = if view.is_switching() { Write::KillPod } else { Write::DeletePod };
    let pods = view.unrecorded_pods().filter(|pod| pod.terminating_since.is_none() && (is_certain || !pod.labelled));
    writes.extend(pods.map(|pod| stop(pod.object.clone())));

    // A late write can give a claim to a member that has since been told to do without.
    let is_unused = |name: &str| view.is_unrecorded(name) || view.member(name).is_some_and(|member| !member.has_volume);
    let unused = view.observed.volumes.values().filter(|volume| is_unused(&volume.object.name) && !volume.terminating);
    writes.extend(unused.filter_map(|volume| match volume.record.state? {
        VolumeState::Joining if volume.is_seed && !view.is_switching() => {
            Some(Write::DeleteVolume(volume.object.clone()))
        }
        state if (is_certain && !hands_over(view)) || state == VolumeState::Retired => volumes::retire(view, volume),
        _ => None,
    }));
}

/// Whether the old volumes must stay active for now. An EtcdCluster that is created again needs some that are.
fn hands_over(view: &ClusterView) -> bool {
    let is_marked = |member: Member| match member.volume() {
        Some(volume) => volume.record.state == Some(VolumeState::Active),
        None => member.pod().is_some_and(|pod| pod.labelled),
    };
    view.is_switching() && !view.members().any(is_marked)
}

/// A check stays until its member runs the image, because that keeps the kubelet from removing the image.
fn clear_image_checks(view: &ClusterView, writes: &mut Vec<Write>) {
    let wanted = &view.wanted.settings;
    for (name, check) in &view.observed.image_checks {
        let is_waiting = view.member(name).is_some_and(|member| member.healthy_on.as_ref() != Some(&wanted.hash));
        if check.image != wanted.value.image || view.has_learners() || !is_waiting {
            writes.push(Write::DeleteImageCheck(check.object.clone()));
        }
    }
}
