//! EtcdRestore.

use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Condition, DonorOffer};

/// Replaces the data of an EtcdCluster with a backup.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, CustomResource, JsonSchema)]
#[kube(group = "etcd.database.coreos.com", version = "v1beta2", kind = "EtcdRestore", namespaced)]
#[kube(status = "EtcdRestoreStatus", derive = "PartialEq")]
#[serde(rename_all = "camelCase")]
pub struct EtcdRestoreSpec {
    /// The cluster whose data is replaced.
    pub etcd_cluster: ClusterReference,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct ClusterReference {
    /// The name of an EtcdCluster in this namespace.
    pub name: String,
}

// The cluster operator reads `phase`, `id` and `donor`, and `spec.etcdCluster.name`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct EtcdRestoreStatus {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub phase: Option<RestorePhase>,
    /// A hash of the name, source and `runID`. A cluster takes each identity once.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub id: Option<String>,
    /// The donor that the cluster is to clone, while the phase is `Staged`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub donor: Option<DonorOffer>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub conditions: Vec<Condition>,
    /// The generation of the spec that this status describes.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub observed_generation: Option<i64>,
    /// The install that manages this object, as `<namespace>/<lease name>`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub managed_by: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum RestorePhase {
    Staging,
    Staged,
    Succeeded,
}
