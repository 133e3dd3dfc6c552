//! Reads what a ResourceQuota leaves for volume claims.

use k8s_openapi::api::core::v1::ResourceQuota;
use kube::ResourceExt;
use quorate_core::api::parse_bytes;

/// One limit of one ResourceQuota.
#[derive(Clone, Debug)]
pub struct ClaimQuota {
    pub name: String,
    /// The storage class that it is limited to.
    pub class: Option<String>,
    /// Whether it counts bytes. Otherwise it counts claims.
    pub counts_bytes: bool,
    pub left: u64,
}

pub(super) fn of(quota: &ResourceQuota) -> Vec<ClaimQuota> {
    // The only scope that selects claims is by their attributes class, which we do not know of a new one.
    let unscoped = quota.spec.as_ref().filter(|spec| spec.scope_selector.is_none());
    let limits = unscoped.into_iter().flat_map(|spec| spec.hard.iter().flatten());
    let used = |resource: &str| parse_bytes(quota.status.as_ref()?.used.as_ref()?.get(resource)?);
    let for_claims = limits.filter_map(|(resource, hard)| {
        let (class, counted) = match resource.split_once(".storageclass.storage.k8s.io/") {
            Some((class, counted)) => (Some(class.to_owned()), counted),
            None => (None, resource.as_str()),
        };
        let counts_bytes = match counted {
            "requests.storage" => true,
            "persistentvolumeclaims" | "count/persistentvolumeclaims" => false,
            _ => return None,
        };
        let left = parse_bytes(hard)?.saturating_sub(used(resource).unwrap_or_default());
        Some(ClaimQuota { name: quota.name_any(), class, counts_bytes, left })
    });
    for_claims.collect()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn each_limit_on_claims_is_read_with_what_is_left() {
        let fast = "fast.storageclass.storage.k8s.io/requests.storage";
        let quota = json!({
            "spec": {"hard": {"count/persistentvolumeclaims": "4", fast: "10Gi", "pods": "1"}},
            "status": {"used": {"count/persistentvolumeclaims": "3", fast: "9Gi"}},
        });
        let found = of(&serde_json::from_value(quota).unwrap());
        let found: Vec<_> =
            found.iter().map(|quota| (quota.class.as_deref(), quota.counts_bytes, quota.left)).collect();
        assert_eq!(found, [(None, false, 1), (Some("fast"), true, 1 << 30)]);
    }
}
