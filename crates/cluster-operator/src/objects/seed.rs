//! The volume and the pod into which a restore's data is copied.

use super::{pods, write::Write};
use crate::{
    resources::{ClaimRecord, VolumeState},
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
        SeedAction::CreatePod => pods::create(view.join(&member), Vec::new(), Some(restore.clone())),
        SeedAction::DeletePod(pod) => Some(Write::DeletePod(pod.clone())),
        SeedAction::KillPod(pod) => Some(Write::KillPod(pod.clone())),
        SeedAction::Commit => None,
    });
}
