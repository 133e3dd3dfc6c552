//! What the spec's unset fields mean for this cluster. It is resolved once, so a new operator changes nothing.

use quorate_core::api::{ClusterDefaults, DEFAULT_QUOTA, quota_for};

use super::cluster::{Cluster, Member};
use crate::resources::VolumeState;

/// For a cluster that finds pods or volumes: what they ran with.
pub(super) fn found(cluster: &Cluster) -> ClusterDefaults {
    let observed = cluster.observed;
    let mut in_use = observed.volumes.values().filter(|volume| volume.record.state != Some(VolumeState::Retired));
    in_use.clone().find_map(|volume| volume.record.defaults).unwrap_or_else(|| ClusterDefaults {
        ephemeral: in_use.next().is_none(),
        network_policy: observed.network_policy.value().is_some() && cluster.spec().allow_from.is_none(),
        quota: None,
        jwt: cluster.token_key().is_some(),
        keeps_history: false,
    })
}

pub(super) fn update(cluster: &mut Cluster) {
    let mut defaults = cluster.defaults();
    // Once members have volumes, only `ephemeral: true` takes them away again.
    defaults.ephemeral &= !cluster.active().any(|member| member.has_volume);
    // `None` sorts first, so the quota stays as it is until every member has its volume.
    let following = cluster.active().map(Member::usable_bytes).min().flatten().map(quota_for);
    // An edit before the first start may have given up the volumes that the quota was chosen for.
    let has_no_volumes = cluster.spec().ephemeral == Some(true) && cluster.status.bootstrap_token.is_some();
    let following = following.or(has_no_volumes.then_some(DEFAULT_QUOTA));
    if let Some((quota, following)) = defaults.quota.as_mut().zip(following) {
        // A quota below the data would stop all writes.
        let largest = cluster.active().filter_map(|member| member.db_size).max().unwrap_or_default();
        if following > *quota || largest < following / 2 {
            *quota = following;
        }
    }
    cluster.status.defaults = Some(defaults);
}

impl Member<'_> {
    pub fn usable_bytes(self) -> Option<u64> {
        self.volume()?.usable_bytes()
    }
}
