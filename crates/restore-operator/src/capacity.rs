//! The largest database that a restore can use, and what to do about a larger one.

use k8s_openapi::api::core::v1::ResourceRequirements;
use quorate_core::{
    api::{EtcdCluster, WAL_RESERVE, parse_bytes},
    reason::{Finding, Reason},
};
use serde::{Deserialize, Serialize};

/// The limit when nothing else sets one. It is four times the largest size that etcd advises.
const FALLBACK: u64 = 32 << 30;
/// A drill's etcd starts with two preallocated WAL files of 64 MB beside its database.
const FIRST_WAL: u64 = 128_000_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Capacity {
    pub bytes: u64,
    bound: Bound,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
enum Bound {
    Quota,
    /// A quota that follows the size of the volume.
    QuotaOfVolume,
    Volume,
    Scratch,
}

impl Capacity {
    /// For the object as it is stored, with all its history. The pod keeps it beside the database that it becomes.
    pub fn of_pod(resources: Option<&ResourceRequirements>) -> Self {
        let scratch = resources.and_then(|resources| parse_bytes(resources.limits.as_ref()?.get("ephemeral-storage")?));
        Self { bytes: scratch.map_or(FALLBACK, |bytes| beside_wal(bytes, FIRST_WAL) / 2), bound: Bound::Scratch }
    }

    /// For the database without its history.
    pub fn of_cluster(target: &EtcdCluster) -> Option<Self> {
        let quota = if target.quota_follows_volume() { Bound::QuotaOfVolume } else { Bound::Quota };
        let bounds = [
            (target.quota().and_then(|bytes| bytes.try_into().ok()), quota),
            (target.volume_size().map(|bytes| beside_wal(bytes, WAL_RESERVE)), Bound::Volume),
        ];
        let known = bounds.into_iter().filter_map(|(bytes, bound)| Some(Self { bytes: bytes?, bound }));
        known.min_by_key(|capacity| capacity.bytes)
    }

    pub fn holds(&self, size: i64) -> bool {
        u64::try_from(size).is_ok_and(|size| size < self.bytes)
    }

    /// `size` is `None` for data that was not read to its end.
    pub fn too_large(&self, size: Option<i64>) -> Finding {
        let (reason, holder, remedy) = match self.bound {
            Bound::Quota => (
                Reason::QuotaTooSmall,
                "the cluster's quota is",
                "the EtcdCluster's spec.etcd.quota, or --quota-backend-bytes if its extraArgs have that",
            ),
            Bound::QuotaOfVolume => (
                Reason::QuotaTooSmall,
                "the quota that follows from the size of a new volume is",
                "the storage request in the EtcdCluster's spec.pod.persistentVolumeClaimSpec, or set spec.etcd.quota",
            ),
            Bound::Volume => (
                Reason::VolumeTooSmall,
                "beside etcd's WAL a new volume has room for",
                "the storage request in the EtcdCluster's spec.pod.persistentVolumeClaimSpec",
            ),
            Bound::Scratch => (
                Reason::TooLarge,
                "the restore's pod has room for",
                "spec.donor.resources.limits.ephemeral-storage to more than twice the database",
            ),
        };
        let found = size.map_or("is too large".to_owned(), |size| format!("has {size} bytes"));
        reason.because(format!("the database {found}: {holder} {} bytes. Raise {remedy}", self.bytes))
    }
}

/// A volume too small even for the WAL works only where its size is not enforced, so half of it is allowed.
fn beside_wal(bytes: u64, wal: u64) -> u64 {
    bytes - wal.min(bytes / 2)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::testing::cluster;

    #[test]
    fn the_smallest_bound_is_named() {
        let volume = |size| json!({"persistentVolumeClaimSpec": {"resources": {"requests": {"storage": size}}}});
        for (spec, bytes, reason) in [
            (json!({"size": 1}), 2 << 30, Reason::QuotaTooSmall),
            (json!({"size": 1, "etcd": {"quota": "4Gi"}, "pod": volume("2Gi")}), 1536 << 20, Reason::VolumeTooSmall),
        ] {
            let capacity = Capacity::of_cluster(&cluster(spec)).unwrap();
            assert_eq!((capacity.bytes, capacity.too_large(None).reason), (bytes, reason));
        }
        let limited = serde_json::from_value(json!({"limits": {"ephemeral-storage": "2128M"}})).unwrap();
        assert_eq!(
            [Some(&limited), None].map(|resources| Capacity::of_pod(resources).bytes),
            [1_000_000_000, FALLBACK]
        );
    }
}
