//! The size of a member's volume, and the quota at which etcd raises NOSPACE. Each follows the other unless it is set.

use k8s_openapi::{api::core::v1::PersistentVolumeClaimSpec, apimachinery::pkg::api::resource::Quantity};

use super::{ClusterDefaults, EtcdCluster, EtcdClusterSpec, EtcdSettings, MemberSettings, PodPolicy, parse_bytes};

const MIB: u64 = 1 << 20;
const GIB: u64 = 1 << 30;
/// etcd's own default, which it also takes for a quota of 0.
pub const DEFAULT_QUOTA: i64 = 2 << 30;
/// The largest database that etcd advises.
const LARGEST_DEFAULT_QUOTA: u64 = 8 * GIB;
/// The space that etcd's write-ahead log can reach beside the database.
pub const WAL_RESERVE: u64 = 512 * MIB;

/// The smallest volume on which a full database can be defragmented, which writes a second copy of it.
pub fn least_volume_for(quota: i64) -> u64 {
    quota.unsigned_abs().saturating_mul(2).saturating_add(WAL_RESERVE)
}

/// The quota for a volume of this size. A volume that is too small even for the log still gets one.
pub fn quota_for(volume: u64) -> i64 {
    let reserve = (volume / 2).clamp(WAL_RESERVE, GIB);
    let quota = (volume.saturating_sub(reserve) / 2).max(volume / 8).clamp(MIB, LARGEST_DEFAULT_QUOTA);
    (quota / MIB * MIB).cast_signed()
}

impl EtcdClusterSpec {
    pub fn claim_spec(&self) -> Option<&PersistentVolumeClaimSpec> {
        self.pod.as_ref()?.persistent_volume_claim_spec.as_ref()
    }

    /// The storage request, if the spec has one.
    pub fn requested_storage(&self) -> Option<&Quantity> {
        self.claim_spec()?.resources.as_ref()?.requests.as_ref()?.get("storage")
    }

    /// Whether a flag, the field or a variable sets the quota.
    pub fn sets_quota(&self) -> bool {
        given_quota(self.etcd.as_ref(), self.pod.as_ref()).is_some()
    }

    pub fn has_volumes(&self, defaults: &ClusterDefaults) -> bool {
        self.claim_spec().is_some() || !self.ephemeral.unwrap_or(defaults.ephemeral)
    }

    /// The size of a new member's volume in bytes. `None` without volumes, or if the request cannot be read.
    pub fn volume_size(&self, defaults: &ClusterDefaults) -> Option<u64> {
        if let Some(request) = self.requested_storage() {
            return parse_bytes(request);
        }
        let quota = match given_quota(self.etcd.as_ref(), self.pod.as_ref()) {
            Some(quota) => quota.map_or(LARGEST_DEFAULT_QUOTA, i64::unsigned_abs),
            None => defaults.quota.unwrap_or_default().max(DEFAULT_QUOTA).unsigned_abs(),
        };
        self.has_volumes(defaults).then(|| quota.div_ceil(MIB).saturating_mul(2 * MIB).saturating_add(GIB))
    }
}

impl ClusterDefaults {
    /// The defaults of a cluster that has no data yet.
    pub fn for_new(spec: &EtcdClusterSpec) -> Self {
        let defaults = Self { ephemeral: false, network_policy: true, quota: None, jwt: true, keeps_history: false };
        Self { quota: Some(spec.volume_size(&defaults).map_or(DEFAULT_QUOTA, quota_for)), ..defaults }
    }
}

impl EtcdCluster {
    /// The defaults recorded in status or, until then, those that the members run with.
    pub fn defaults(&self) -> ClusterDefaults {
        let status = self.status.as_ref();
        let members = status.map_or(&[][..], |status| &status.members.details);
        match status.and_then(|status| status.defaults) {
            Some(defaults) => defaults,
            None if members.is_empty() => ClusterDefaults::for_new(&self.spec),
            None => {
                ClusterDefaults { ephemeral: !members.iter().any(|member| member.has_volume), ..Default::default() }
            }
        }
    }

    /// As [`EtcdClusterSpec::volume_size`], with this cluster's defaults.
    pub fn volume_size(&self) -> Option<u64> {
        self.spec.volume_size(&self.defaults())
    }

    pub fn quota_follows_volume(&self) -> bool {
        !self.spec.sets_quota() && self.defaults().quota.is_some() && self.volume_size().is_some()
    }

    /// The quota of a member on a new volume, in bytes. `None` if there is no limit, or it cannot be read.
    pub fn quota(&self) -> Option<i64> {
        let following = self.volume_size().filter(|_| self.quota_follows_volume()).map(quota_for);
        let by_default = following.or(self.defaults().quota).unwrap_or(DEFAULT_QUOTA);
        given_quota(self.spec.etcd.as_ref(), self.spec.pod.as_ref()).unwrap_or(Some(by_default))
    }
}

impl MemberSettings {
    /// As [`EtcdCluster::quota`], for a member that runs these settings.
    pub fn quota(&self) -> Option<i64> {
        given_quota(Some(&self.etcd), Some(&self.pod)).unwrap_or(Some(DEFAULT_QUOTA))
    }
}

/// A flag beats the field, which beats the variable. `Some(None)` if there is no limit, or it cannot be read.
fn given_quota(etcd: Option<&EtcdSettings>, pod: Option<&PodPolicy>) -> Option<Option<i64>> {
    let args = etcd.into_iter().flat_map(|etcd| &etcd.extra_args);
    let flag = args.rev().find_map(|arg| arg.strip_prefix("--quota-backend-bytes="));
    let variable = pod.and_then(|pod| pod.etcd_env.iter().rfind(|env| env.name == "ETCD_QUOTA_BACKEND_BYTES"));
    let bytes: Option<i64> = match (flag, etcd.and_then(|etcd| etcd.quota.as_ref()), variable) {
        (Some(text), ..) => text.parse().ok(),
        (_, Some(field), _) => parse_bytes(field).and_then(|bytes| bytes.try_into().ok()),
        (.., Some(variable)) if variable.value_from.is_some() => None,
        // etcd ignores an empty variable.
        (.., variable) => variable?.value.as_deref().filter(|value| !value.is_empty())?.parse().ok(),
    };
    Some(bytes.filter(|bytes| *bytes >= 0).map(|bytes| if bytes == 0 { DEFAULT_QUOTA } else { bytes }))
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;

    fn cluster(spec: serde_json::Value) -> EtcdCluster {
        EtcdCluster::new("db", from_value(spec).unwrap())
    }

    fn storage(size: &str) -> serde_json::Value {
        json!({"persistentVolumeClaimSpec": {"resources": {"requests": {"storage": size}}}})
    }

    #[test]
    fn the_volume_and_the_quota_follow_each_other() {
        for (spec, volume, quota) in [
            (json!({"size": 3}), Some(5 * GIB), 2 * GIB),
            (json!({"size": 3, "pod": {"persistentVolumeClaimSpec": {}}}), Some(5 * GIB), 2 * GIB),
            (json!({"size": 3, "etcd": {"quota": "8Gi"}}), Some(17 * GIB), 8 * GIB),
            (json!({"size": 3, "pod": storage("1Gi")}), Some(GIB), 256 * MIB),
            (json!({"size": 3, "pod": storage("9Gi")}), Some(9 * GIB), 4 * GIB),
            (json!({"size": 3, "pod": storage("1Ti")}), Some(1024 * GIB), 8 * GIB),
            (json!({"size": 3, "ephemeral": true}), None, 2 * GIB),
        ] {
            let cluster = cluster(spec.clone());
            assert_eq!((cluster.volume_size(), cluster.quota()), (volume, Some(quota.cast_signed())), "{spec}");
        }
    }

    #[test]
    fn a_quota_that_follows_a_volume_fits_it_and_grows_with_it() {
        let sizes = (700..20_000).map(|mebibytes| mebibytes * MIB);
        assert!(sizes.clone().all(|size| least_volume_for(quota_for(size)) <= size));
        assert!(sizes.map(quota_for).is_sorted());
    }

    #[test]
    fn a_cluster_that_ran_before_defaults_were_recorded_has_what_it_ran_with() {
        for (pod, has_volume, volume) in [(json!({}), false, None), (storage("1Gi"), true, Some(GIB))] {
            let mut cluster = cluster(json!({"size": 1, "pod": pod}));
            let member =
                json!({"name": "a", "state": "Active", "peerURL": "", "settings": "", "hasVolume": has_volume});
            cluster.status = from_value(json!({"members": {"details": [member]}})).unwrap();
            assert_eq!((cluster.volume_size(), cluster.quota()), (volume, Some(DEFAULT_QUOTA)));
        }
    }

    #[test]
    fn the_quota_is_the_one_that_etcd_ends_up_with() {
        let name = "ETCD_QUOTA_BACKEND_BYTES";
        let five = json!([{"name": name, "value": "5"}]);
        for (etcd, variables, expected) in [
            (json!({}), json!([]), Some(DEFAULT_QUOTA)),
            (json!({}), five.clone(), Some(5)),
            (json!({"quota": "64Mi"}), five.clone(), Some(64 << 20)),
            (json!({"quota": "64Mi", "extraArgs": ["--quota-backend-bytes=7"]}), five.clone(), Some(7)),
            (json!({"extraArgs": ["--quota-backend-bytes=0"]}), five, Some(DEFAULT_QUOTA)),
            (json!({"extraArgs": ["--quota-backend-bytes=-1"]}), json!([]), None),
            (json!({}), json!([{"name": name}]), Some(DEFAULT_QUOTA)),
            (json!({}), json!([{"name": name, "valueFrom": {}}]), None),
        ] {
            let spec = json!({"size": 1, "etcd": etcd, "pod": {"etcdEnv": variables}});
            assert_eq!(cluster(spec.clone()).quota(), expected, "{spec}");
        }
    }
}
