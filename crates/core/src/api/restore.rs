//! EtcdRestore.

use jiff::Timestamp;
use kube::{CustomResource, KubeSchema};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Condition, DonorOffer, MissingStore, NAME_PATTERN, StorageType, Store, Stores, SurvivorRequest};
use crate::schedule::Retry;

/// Replaces the data of an EtcdCluster with a backup.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, CustomResource, KubeSchema)]
#[kube(group = "etcd.database.coreos.com", version = "v1beta2", kind = "EtcdRestore", namespaced)]
#[kube(status = "EtcdRestoreStatus", derive = "PartialEq", doc = "Replaces an EtcdCluster's data with a backup, once.")]
#[kube(
    printcolumn = r#"{"name":"Cluster","type":"string","jsonPath":".spec.etcdCluster.name"}"#,
    printcolumn = r#"{"name":"Phase","type":"string","jsonPath":".status.phase"}"#,
    printcolumn = r#"{"name":"State","type":"string","jsonPath":".status.conditions[?(@.type==\"Ready\")].reason"}"#,
    printcolumn = r#"{"name":"Age","type":"date","jsonPath":".metadata.creationTimestamp"}"#,
    printcolumn = r#"{"name":"Message","type":"string","priority":1,"jsonPath":".status.conditions[?(@.type==\"Ready\")].message"}"#
)]
#[x_kube(
    validation = Rule::new("self.backupStorageType != 'S3' || has(self.s3)").message("backupStorageType S3 needs s3"),
    validation = Rule::new("self.backupStorageType != 'ABS' || has(self.abs)").message("backupStorageType ABS needs abs"),
    validation = Rule::new("self.backupStorageType != 'GCS' || has(self.gcs)").message("backupStorageType GCS needs gcs"),
    validation = Rule::new("self.backupStorageType != 'OSS' || has(self.oss)").message("backupStorageType OSS needs oss"),
    validation = Rule::new("self.etcdCluster.name == oldSelf.etcdCluster.name").message("etcdCluster.name cannot be changed: create another EtcdRestore")
)]
#[serde(rename_all = "camelCase")]
pub struct EtcdRestoreSpec {
    /// The cluster whose data is replaced. It cannot be changed.
    pub etcd_cluster: ClusterReference,
    /// The kind of object store, which selects `s3`, `abs`, `gcs` or `oss`.
    pub backup_storage_type: StorageType,
    #[serde(flatten)]
    pub stores: Stores,
    /// Any text. A cluster takes the same restore only once; a new value here makes it another.
    #[serde(rename = "runID", default, skip_serializing_if = "String::is_empty")]
    #[schemars(length(max = 253))]
    pub run_id: String,
}

impl EtcdRestoreSpec {
    pub fn store(&self) -> Result<Store, MissingStore> {
        self.stores.select(self.backup_storage_type)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct ClusterReference {
    /// The name of an EtcdCluster in this namespace.
    #[schemars(regex(pattern = NAME_PATTERN), length(max = 253))]
    pub name: String,
}

// The cluster operator reads `phase`, `id` and `donor`, and `spec.etcdCluster.name`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct EtcdRestoreStatus {
    /// Whether this object replaced the cluster's data.
    #[serde(default)]
    pub succeeded: bool,
    /// What keeps the restore from running.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub reason: String,
    /// `Succeeded`, `Failed`, `AlreadyApplied` and `Superseded` are final until the identity changes.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub phase: Option<RestorePhase>,
    /// A hash of the name, cluster, storage type, path and `runID`. A cluster takes each identity once.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub id: Option<String>,
    /// When the object was created or, after an edit, when the operator first saw this identity.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub requested_at: Option<Timestamp>,
    /// The identities that the cluster had taken, or that were ahead in its queue, when this one first saw it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub predecessors: Option<Vec<String>>,
    /// The object's ETag when the latest donor was created.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub etag: Option<String>,
    /// Why the object cannot be restored. It is not fetched again until something changes.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub refusal: Option<Refusal>,
    /// The object that was fetched and checked.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub snapshot: Option<StagedSnapshot>,
    /// The donor that the cluster is to clone, while the phase is `Staged`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub donor: Option<DonorOffer>,
    /// The member that the cluster is asked to stop, so that its volume can be copied.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub survivor: Option<SurvivorRequest>,
    /// The back-off after a donor failed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub retry: Option<Retry>,
    /// `Ready` is True once the cluster has served this backup. Until then its reason is the step or the obstacle.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub conditions: Vec<Condition>,
    /// The generation of the spec that this status describes.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub observed_generation: Option<i64>,
    /// The install that manages this object, as `<namespace>/<lease name>`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub managed_by: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Refusal {
    /// The reason of the `Ready` condition.
    pub reason: String,
    /// Its message.
    pub message: String,
    /// A hash of the ETag and the settings that it holds for.
    pub inputs: String,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct StagedSnapshot {
    /// Its size in bytes.
    pub size: i64,
    /// Its SHA-256, as `sha256sum` prints it.
    pub sha256: String,
    /// The revision of its data.
    pub revision: i64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum RestorePhase {
    Pending,
    Staging,
    Staged,
    Succeeded,
    Failed,
    AlreadyApplied,
    Superseded,
}
