//! Takes over a cluster of coreos/etcd-operator without restarting anything.
//!
//! Its pods and volumes are first labelled as ours would be. Its members are then taken back like those of any cluster
//! that has lost its status, so a crash halfway needs no record.

use quorate_core::{
    api::{EtcdVersion, MemberStatus, SettingsRecord},
    reason::{Finding, Reason},
};

use super::cluster::Cluster;
use crate::{
    observe::{Binding, ObjectId, Owner, PodView, VolumeView},
    resources::{ClaimRecord, RanAs, VolumeState},
    settings,
};

/// The objects that still have to be labelled.
#[derive(Default)]
pub struct Adoption {
    pub pods: Vec<(ObjectId, SettingsRecord)>,
    pub volumes: Vec<(ObjectId, ClaimRecord)>,
}

fn unlabelled_pods<'a>(cluster: &Cluster<'a>) -> impl Iterator<Item = &'a PodView> + use<'a> {
    cluster.observed.pods.values().filter(|pod| pod.settings.is_empty())
}

fn unlabelled_volumes<'a>(cluster: &Cluster<'a>) -> impl Iterator<Item = &'a VolumeView> + use<'a> {
    cluster.observed.volumes.values().filter(|volume| volume.record.state.is_none())
}

/// Whether the cluster comes from coreos/etcd-operator. It is refused if it has objects that neither operator made.
pub(super) fn is_inherited(cluster: &Cluster) -> Result<bool, Finding> {
    let pods = unlabelled_pods(cluster).filter(|pod| pod.inherited.is_none()).map(|pod| ("pod", &pod.object));
    let volumes = unlabelled_volumes(cluster).filter(|volume| !is_inherited_volume(cluster, volume));
    if let Some((kind, object)) = pods.chain(volumes.map(|volume| ("volume claim", &volume.object))).next() {
        return Err(Reason::NotAdopted.because(format!(
            "The {kind} {} is labelled {}, but was not made for this cluster by this operator or by \
             coreos/etcd-operator. Nothing is changed until it is gone, or has other labels.",
            object.name,
            cluster.names.selector()
        )));
    }
    let is_old_pod = |pod: &PodView| pod.owner != Owner::Predecessor && (pod.inherited.is_some() || pod.adopted);
    let is_old_volume = |volume: &VolumeView| {
        let is_in_use = !volume.terminating && volume.record.state != Some(VolumeState::Retired);
        volume.owner != Owner::Predecessor && is_in_use && (volume.record.state.is_none() || volume.record.adopted)
    };
    // Only coreos/etcd-operator leaves a phase and no member records.
    let has_old_status = !cluster.status.phase.is_empty() && !cluster.status.awaiting_restore;
    Ok(has_old_status
        || cluster.observed.pods.values().any(is_old_pod)
        || cluster.observed.volumes.values().any(is_old_volume))
}

fn is_inherited_volume(cluster: &Cluster, volume: &VolumeView) -> bool {
    let name = &volume.object.name;
    let is_mounted = cluster.observed.pods.get(name).is_some_and(|pod| pod.inherited.is_some() && pod.has_volume);
    let is_known = volume.owner != Owner::Nobody || last_listed(cluster).any(|listed| listed == name);
    is_mounted || (is_known && cluster.names.is_member_name(name))
}

/// The members in the status that coreos/etcd-operator left.
fn last_listed<'a>(cluster: &'a Cluster) -> impl Iterator<Item = &'a String> {
    let members = &cluster.status.members;
    members.ready.iter().chain(&members.unready).filter(|name| cluster.names.is_member_name(name))
}

/// `None` once everything is labelled.
pub(super) fn pending(cluster: &Cluster) -> Result<Option<Adoption>, Finding> {
    if let Some(volume) = unlabelled_volumes(cluster).next().filter(|_| cluster.spec().claim_spec().is_none()) {
        return Err(Reason::InvalidSpec.because(format!(
            "spec.pod.persistentVolumeClaimSpec is missing, although {} has a volume, so the members would not keep \
             theirs as they are. Put it back.",
            volume.object.name
        )));
    }
    let (pods, mut adoption) = (&cluster.observed.pods, Adoption::default());
    for pod in unlabelled_pods(cluster) {
        adoption.pods.push((pod.object.clone(), inherited_member(cluster, &pod.object.name)?.1));
    }
    for volume in unlabelled_volumes(cluster) {
        let (member, settings) = inherited_member(cluster, &volume.object.name)?;
        let ran_as = pods.get(&member.name).into_iter().chain(pods.values()).find_map(|pod| pod.inherited);
        let record = ClaimRecord {
            state: Some(if volume.binding == Binding::Pending { VolumeState::Joining } else { VolumeState::Active }),
            peer_url: member.peer_url,
            adopted: true,
            ran_as: Some(ran_as.unwrap_or_else(|| RanAs::from(settings::named_user(&settings.value.pod)))),
            version: settings.value.version,
            ..ClaimRecord::default()
        };
        adoption.volumes.push((volume.object.clone(), record));
    }
    Ok((!adoption.pods.is_empty() || !adoption.volumes.is_empty()).then_some(adoption))
}

/// A member without a pod gets the newest version that is known, since etcd can open data of the minor version before.
fn inherited_member(cluster: &Cluster, name: &str) -> Result<(MemberStatus, SettingsRecord), Finding> {
    let pod = cluster.observed.pods.get(name);
    let known = cluster.observed.pods.values().map(|pod| &pod.version).chain([&cluster.status.current_version]);
    let newest = known.filter(|version| version.release().is_some()).max();
    let version = pod.map(|pod| &pod.version).filter(|version| !version.is_empty()).or(newest);
    let peer_url = pod.map_or_else(|| usual_peer_url(cluster, name), |pod| pod.peer_url.clone());
    let member = MemberStatus { name: name.to_owned(), peer_url, ..MemberStatus::default() };
    let settings = settings_for_data(cluster, &member, version)?;
    Ok((member, settings))
}

fn usual_peer_url(cluster: &Cluster, name: &str) -> String {
    settings::peer_url(&cluster.names, name, &cluster.settings_from_spec(&EtcdVersion::default()).value)
}

/// The spec's settings, but at the version that wrote the member's data. Any change of version then takes its path.
pub(super) fn settings_for_data(
    cluster: &Cluster,
    member: &MemberStatus,
    written_by: Option<&EtcdVersion>,
) -> Result<SettingsRecord, Finding> {
    let asked = cluster.spec().requested_version();
    let found = written_by.or(asked.as_ref()).cloned().unwrap_or_else(EtcdVersion::for_new_clusters);
    let in_image = asked.filter(|_| cluster.spec().has_own_image());
    if in_image.as_ref().is_some_and(|in_image| in_image.minor() != found.minor()) {
        return Err(Reason::VersionHeld.because(format!(
            "spec.image: the data of {} was written by etcd {found}. Start with an image of that version.",
            member.name
        )));
    }
    let settings = cluster.settings_from_spec(&in_image.unwrap_or(found));
    if member.peer_url.starts_with("https") != settings.value.tls.peers {
        let message = format!("spec.TLS does not fit the existing member at {}.", member.peer_url);
        return Err(Reason::InvalidSpec.because(message));
    }
    Ok(settings)
}

/// Members of which nothing is left still count towards quorum.
pub(super) fn vanished_members(cluster: &Cluster, found: &[MemberStatus]) -> Vec<MemberStatus> {
    let vanished = last_listed(cluster).filter(|name| found.iter().all(|member| member.name != **name));
    let record = |name: &String| MemberStatus {
        name: name.clone(),
        peer_url: usual_peer_url(cluster, name),
        started: true,
        ..MemberStatus::default()
    };
    vanished.map(record).collect()
}

/// Records the restores that have run without this operator, so that one which is created again does not run.
pub(super) fn record_finished_restores(cluster: &mut Cluster) {
    for old in &cluster.observed.finished_restores {
        if cluster.status.applied_restores.iter().all(|applied| applied.id != old.id) {
            cluster.status.applied_restores.insert(0, old.clone());
        }
    }
}
