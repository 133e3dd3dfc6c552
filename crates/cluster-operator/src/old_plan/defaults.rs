//! What the spec's unset fields mean for this cluster. It is resolved once, so a new operator changes nothing.

use quorate_core::api::{ClusterDefaults, MemberState, MemberStatus, quota_for};

use super::Planner;
use crate::{observe::Binding, resources::VolumeState};

impl Planner<'_> {
    pub(super) fn defaults(&self) -> ClusterDefaults {
        self.status.defaults.unwrap_or_else(|| self.seen.cluster.defaults())
    }

    /// For a cluster that finds pods or volumes: what they ran with.
    pub(super) fn found_defaults(&self) -> ClusterDefaults {
        let mut in_use = self.seen.volumes.values().filter(|volume| volume.record.state != Some(VolumeState::Retired));
        in_use.clone().find_map(|volume| volume.record.defaults).unwrap_or_else(|| ClusterDefaults {
            ephemeral: in_use.next().is_none(),
            network_policy: self.seen.network_policy.value().is_some() && self.seen.cluster.spec.allow_from.is_none(),
            quota: None,
        })
    }

    pub(super) fn update_defaults(&mut self) {
        let mut defaults = self.defaults();
        let active = self.members().iter().filter(|member| member.state == MemberState::Active);
        // Once members have volumes, only `ephemeral: true` takes them away again.
        defaults.ephemeral &= !active.clone().any(|member| member.has_volume);
        let sizes: Option<Vec<u64>> = active.clone().map(|member| self.usable_bytes(member)).collect();
        let following = sizes.and_then(|sizes| sizes.into_iter().min()).map(quota_for);
        if let Some((quota, following)) = defaults.quota.as_mut().zip(following) {
            // A quota below the data would stop all writes.
            let largest = active.filter_map(|member| member.db_size).max().unwrap_or_default();
            if following > *quota || largest < following / 2 {
                *quota = following;
            }
        }
        self.status.defaults = Some(defaults);
    }

    /// A claim that is growing counts with its old size, and one that the provisioner rounded up with its request.
    fn usable_bytes(&self, member: &MemberStatus) -> Option<u64> {
        let volume = self.volume(member).filter(|volume| volume.binding == Binding::Bound)?;
        Some(volume.capacity_bytes.min(volume.requested_bytes)).filter(|bytes| *bytes > 0)
    }
}
