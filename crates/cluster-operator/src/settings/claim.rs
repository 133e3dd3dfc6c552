//! Turns a spec into the volume claim of a member, and refuses one that members cannot use.

use k8s_openapi::api::core::v1::PersistentVolumeClaimSpec;
use quorate_core::api::{ClusterDefaults, EtcdClusterSpec, parse_bytes};

use crate::names::hash;

/// The volume that each member is to have.
#[derive(Clone, Debug)]
pub struct ClaimTemplate {
    pub spec: PersistentVolumeClaimSpec,
    pub bytes: u64,
    /// A hash of all that cannot change on a claim, other than the class, which Kubernetes may fill in.
    pub shape: String,
}

impl ClaimTemplate {
    pub fn from_spec(cluster: &EtcdClusterSpec, defaults: &ClusterDefaults) -> Result<Option<Self>, String> {
        const FIELD: &str = "spec.pod.persistentVolumeClaimSpec";
        if !cluster.has_volumes(defaults) {
            return Ok(None);
        }
        if cluster.ephemeral == Some(true) {
            return Err(format!("spec.ephemeral is true, and {FIELD} asks for volumes: remove one"));
        }
        let mut spec = cluster.claim_spec().cloned().unwrap_or_default();
        if spec.volume_name.as_ref().is_some_and(|name| !name.is_empty()) {
            return Err(format!("{FIELD}.volumeName cannot be used: each member needs a volume of its own"));
        }
        if spec.data_source.is_some() || spec.data_source_ref.is_some() {
            return Err(format!("{FIELD}.dataSource cannot be used: a new member must start empty"));
        }
        if spec.volume_mode.as_ref().is_some_and(|mode| mode != "Filesystem") {
            return Err(format!("{FIELD}.volumeMode must be Filesystem"));
        }
        let bytes = cluster
            .volume_size(defaults)
            .filter(|bytes| *bytes > 0)
            .ok_or_else(|| format!("{FIELD}.resources.requests.storage must be a size, such as 8Gi"))?;
        spec.access_modes.get_or_insert_with(|| vec!["ReadWriteOnce".to_owned()]);
        Ok(Some(Self { shape: shape(&spec), spec, bytes }))
    }
}

pub fn shape(claim: &PersistentVolumeClaimSpec) -> String {
    hash(&(&claim.access_modes, &claim.selector, &claim.volume_attributes_class_name))
}

pub fn requested_bytes(claim: &PersistentVolumeClaimSpec) -> Option<u64> {
    parse_bytes(claim.resources.as_ref()?.requests.as_ref()?.get("storage")?)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_claim_that_members_cannot_use_is_refused_by_field() {
        let size = json!({"requests": {"storage": "1Gi"}});
        for (claim, field) in [
            (json!({"resources": {"requests": {"storage": "0"}}}), "resources.requests.storage"),
            (json!({"resources": size, "volumeName": "pv"}), "volumeName"),
            (json!({"resources": size, "volumeMode": "Block"}), "volumeMode"),
            (json!({"resources": size, "dataSource": {"kind": "VolumeSnapshot", "name": "x"}}), "dataSource"),
        ] {
            let spec = serde_json::from_value(json!({"size": 1, "pod": {"persistentVolumeClaimSpec": claim}})).unwrap();
            let error = ClaimTemplate::from_spec(&spec, &ClusterDefaults::default());
            assert!(error.unwrap_err().contains(field), "{field}");
        }
    }
}
