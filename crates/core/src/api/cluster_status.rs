//! The status of an EtcdCluster. It is also the operator's only memory.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{AppliedRestore, ClusterId, Condition, RestoreProgress};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct EtcdClusterStatus {
    /// `Available` is True while the cluster can commit a write. `Ready` says what the operator is doing or waiting for.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub conditions: Vec<Condition>,
    /// The generation of the spec that this status describes.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub observed_generation: Option<i64>,
    /// The install that manages this object, as `<namespace>/<lease name>`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub managed_by: Option<String>,
    /// The name of the client Service.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub service_name: String,
    /// The version that every member runs.
    #[serde(default)]
    pub current_version: String,
    /// etcd's ID for this cluster. Only a restore changes it.
    #[serde(rename = "clusterID", skip_serializing_if = "Option::is_none")]
    pub cluster_id: Option<ClusterId>,
    /// The highest revision seen, at most a minute old.
    #[serde(default)]
    pub revision: i64,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub restore: Option<RestoreProgress>,
    /// The restores that this cluster has taken.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub applied_restores: Vec<AppliedRestore>,
}
