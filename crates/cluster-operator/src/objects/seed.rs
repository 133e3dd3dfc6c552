//! The volume and the pod into which a restore's data goes.

use super::{pods, write::Write};
use crate::{
    resources::{ClaimRecord, NewSeed, VolumeState},
    view::{ClusterView, SeedAction, restored_member},
};

pub(super) fn keep(view: &ClusterView, writes: &mut Vec<Write>) {
    let (Some(action), Some(restore)) = (&view.restore.action, &view.status.restore) else { return };
    let member = restored_member(view, restore);
    writes.extend(match action {
        SeedAction::CreateVolume => view.wanted.claim.as_ref().map(|claim| Write::CreateVolume {
            name: member.name,
            claim: Box::new(claim.clone()),
            record: ClaimRecord { state: Some(VolumeState::Joining), peer_url: member.peer_url, ..Default::default() },
            owned: view.wanted.deletes_volumes,
            is_seed: true,
        }),
        SeedAction::CreatePod => view.offer_of(restore).and_then(|offer| {
            let seed = NewSeed {
                restore: restore.clone(),
                offer: offer.seed.clone(),
                donor: offer.donor.clone(),
                has_password: view.seed_password().is_some(),
                survivor_user: view.status.survivor.as_ref().and_then(|survivor| survivor.user),
            };
            pods::create(view.join(&member), Vec::new(), Some(seed))
        }),
        SeedAction::DeletePod(pod) => Some(Write::DeletePod(pod.clone())),
        SeedAction::KillPod(pod) => Some(Write::KillPod(pod.clone())),
        SeedAction::Commit => None,
    });
}
