//! EtcdBackup.

use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Condition, StorageType};

/// A backup of an etcd cluster, taken once or on a schedule.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, CustomResource, JsonSchema)]
#[kube(group = "etcd.database.coreos.com", version = "v1beta2", kind = "EtcdBackup", namespaced)]
#[kube(status = "EtcdBackupStatus", derive = "PartialEq")]
#[serde(rename_all = "camelCase")]
pub struct EtcdBackupSpec {
    /// The kind of object store.
    pub storage_type: StorageType,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct EtcdBackupStatus {
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub conditions: Vec<Condition>,
    /// The generation of the spec that this status describes.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub observed_generation: Option<i64>,
    /// The install that manages this object, as `<namespace>/<lease name>`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub managed_by: Option<String>,
}
