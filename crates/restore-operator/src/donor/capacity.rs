//! The largest database that a restore can use, and what to do about a larger one.

use k8s_openapi::api::core::v1::ResourceRequirements;
use quorate_core::{
    api::{EtcdCluster, WAL_RESERVE, parse_bytes},
    reason::{Finding, Reason},
};
use serde::{Deserialize, Serialize};

/// The limit when nothing else sets one. It is four times the largest size that etcd advises.
const FALLBACK: u64 = 32 << 30;
/// A donor's etcd starts with two preallocated WAL files of 64 MB beside its database.
const DONOR_WAL: u64 = 128_000_000;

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
    Donor,
}

impl Capacity {
    /// `donor` holds the resources of the donor's pod, which keeps both the snapshot and its unpacked copy.
    pub fn of(target: Option<&EtcdCluster>, donor: Option<&ResourceRequirements>) -> Self {
        let scratch = donor.and_then(|resources| parse_bytes(resources.limits.as_ref()?.get("ephemeral-storage")?));
        let quota =
            if target.is_some_and(EtcdCluster::quota_follows_volume) { Bound::QuotaOfVolume } else { Bound::Quota };
        let bounds = [
            (target.and_then(EtcdCluster::quota).and_then(|bytes| bytes.try_into().ok()), quota),
            (target.and_then(EtcdCluster::volume_size).map(|bytes| beside_wal(bytes, WAL_RESERVE)), Bound::Volume),
            (scratch.map(|bytes| beside_wal(bytes, DONOR_WAL) / 2), Bound::Donor),
        ];
        let known = bounds.into_iter().filter_map(|(bytes, bound)| Some(Self { bytes: bytes?, bound }));
        known.min_by_key(|capacity| capacity.bytes).unwrap_or(Self { bytes: FALLBACK, bound: Bound::Donor })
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
            Bound::Donor => (
                Reason::TooLarge,
                "the donor has room for",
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
    use serde_json::{from_value, json};

    use super::*;
    use crate::testing::cluster;

    #[test]
    fn the_tightest_bound_is_the_one_that_is_named() {
        for (claim, scratch, bytes, reason) in [
            ("8Gi", "20Gi", 2 << 30, Reason::QuotaTooSmall),
            ("2Gi", "20Gi", 1536 << 20, Reason::VolumeTooSmall),
            ("8Gi", "1128M", 500_000_000, Reason::TooLarge),
        ] {
            let pod = json!({"persistentVolumeClaimSpec": {"resources": {"requests": {"storage": claim}}}});
            let donor = from_value(json!({"limits": {"ephemeral-storage": scratch}})).unwrap();
            let capacity =
                Capacity::of(Some(&cluster(json!({"size": 1, "pod": pod, "etcd": {"quota": "2Gi"}}))), Some(&donor));
            assert_eq!((capacity.bytes, capacity.too_large(None).reason), (bytes, reason));
        }
        let by_default = Capacity::of(Some(&cluster(json!({"size": 1}))), None).too_large(None);
        assert!(by_default.message.contains("storage request"), "{by_default:?}");
        assert_eq!(Capacity::of(None, None).bytes, FALLBACK);
    }
}
