//! Each member's volume claim, and the record on it from which a lost status can be rebuilt.

use quorate_core::api::{Departure, MemberState, REVISION_BUMP, SwitchPhase};

use super::write::Write;
use crate::{
    observe::{Binding, Owner, VolumeView},
    resources::{ClaimRecord, VolumeState},
    view::{ClusterView, Member},
};

pub(super) fn keep(view: &ClusterView, member: Member, writes: &mut Vec<Write>) {
    let (wanted, record) = (&view.wanted, record_of(member));
    let Some(volume) = member.volume() else {
        let is_needed = member.has_volume && may_start_blank(member) && member.pod().is_none();
        writes.extend(wanted.claim.as_ref().filter(|_| is_needed).map(|claim| Write::CreateVolume {
            name: member.name.clone(),
            claim: Box::new(claim.clone()),
            record,
            owned: wanted.deletes_volumes,
            is_seed: false,
        }));
        return;
    };
    let can_grow = volume.binding == Binding::Bound && !volume.terminating && !wanted.has_wrong_storage(member);
    // Kubernetes lets a request fall only to above the capacity, so that of a failed expansion may have to stay.
    let needs_request =
        |bytes| bytes > volume.requested_bytes || (bytes < volume.requested_bytes && bytes > volume.capacity_bytes);
    let larger = wanted.claim.as_ref().filter(|claim| can_grow && needs_request(claim.bytes));
    let growth = larger.map(|claim| Write::GrowVolume { volume: volume.object.clone(), bytes: claim.bytes });
    // These writes would carry the same resourceVersion, so only one can succeed.
    let metadata =
        Write::LabelVolume { volume: volume.object.clone(), record: record.clone(), owned: wanted.deletes_volumes };
    writes.extend(relabel(view, volume, record).or(growth).or(volume.has_other_metadata.then_some(metadata)));
}

/// Whether the member may be given empty storage: etcd expects it, and it has never held anything.
pub(super) fn may_start_blank(member: Member) -> bool {
    member.is_listed() && member.state != MemberState::Leaving && member.is_surely_unstarted()
}

pub(super) fn record_of(member: Member) -> ClaimRecord {
    let (status, stored) = (&member.cluster.status, member.volume().map(|volume| &volume.record));
    let has_voted = member.started
        && matches!(member.state, MemberState::Active | MemberState::Leaving)
        && member.departure != Some(Departure::Abandoned);
    let was_active = stored.is_some_and(|stored| stored.state == Some(VolumeState::Active));
    let committed = status.restore.iter().filter(|restore| restore.phase != SwitchPhase::Seeding);
    let known = committed.map(|restore| restore.revision).chain(stored.map(|stored| stored.revision_floor));
    let reached = known.fold(status.revision, i64::max);
    ClaimRecord {
        state: Some(if was_active || has_voted { VolumeState::Active } else { VolumeState::Joining }),
        cluster_id: status.cluster_id,
        member_id: member.id,
        peer_url: member.peer_url.clone(),
        version: member.version.clone(),
        applied_restores: status.applied_restores.clone(),
        revision_floor: reached - reached % (REVISION_BUMP / 10),
        adopted: status.adopted,
        defaults: status.defaults.filter(|defaults| defaults.network_policy || defaults.quota.is_some()),
        ran_as: stored.and_then(|stored| stored.ran_as),
    }
}

/// `None` if the claim has this record already, and the owner that `volumeRetention` calls for.
fn relabel(view: &ClusterView, volume: &VolumeView, record: ClaimRecord) -> Option<Write> {
    let owned = view.wanted.deletes_volumes;
    let differs = volume.record != record || (volume.owner == Owner::ThisCluster) != owned;
    differs.then(|| Write::LabelVolume { volume: volume.object.clone(), record, owned })
}

pub(super) fn retire(view: &ClusterView, volume: &VolumeView) -> Option<Write> {
    relabel(view, volume, ClaimRecord { state: Some(VolumeState::Retired), ..volume.record.clone() })
}

/// This runs even while paused. Otherwise deleting the cluster would take volumes that the spec says to retain.
pub(super) fn release(view: &ClusterView, writes: &mut Vec<Write>) {
    if !view.wanted.deletes_volumes {
        writes.extend(view.observed.volumes.values().filter_map(|volume| relabel(view, volume, volume.record.clone())));
    }
}
