//! EtcdBackup.

use jiff::Timestamp;
use kube::{CustomResource, KubeSchema};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{ClusterId, ClusterReference, Condition, MemberId, MissingStore, NAME_PATTERN, StorageType, Store, Stores};
use crate::schedule::{Cursor, Retry};

/// A backup of an etcd cluster, taken once or on a schedule.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, CustomResource, KubeSchema)]
#[kube(group = "etcd.database.coreos.com", version = "v1beta2", kind = "EtcdBackup", namespaced)]
#[kube(status = "EtcdBackupStatus", derive = "PartialEq", doc = "A backup of etcd, taken once or on a schedule.")]
#[kube(
    printcolumn = r#"{"name":"Store","type":"string","jsonPath":".spec.storageType"}"#,
    printcolumn = r#"{"name":"State","type":"string","jsonPath":".status.conditions[?(@.type==\"Ready\")].reason"}"#,
    printcolumn = r#"{"name":"Revision","type":"integer","jsonPath":".status.etcdRevision"}"#,
    printcolumn = r#"{"name":"Last success","type":"date","jsonPath":".status.lastSuccessDate"}"#,
    printcolumn = r#"{"name":"Next run","type":"string","jsonPath":".status.nextRun"}"#,
    printcolumn = r#"{"name":"Age","type":"date","jsonPath":".metadata.creationTimestamp"}"#,
    printcolumn = r#"{"name":"Message","type":"string","priority":1,"jsonPath":".status.conditions[?(@.type==\"Ready\")].message"}"#
)]
#[x_kube(
    validation = Rule::new("self.storageType != 'S3' || has(self.s3)").message("storageType S3 needs s3"),
    validation = Rule::new("self.storageType != 'ABS' || has(self.abs)").message("storageType ABS needs abs"),
    validation = Rule::new("self.storageType != 'GCS' || has(self.gcs)").message("storageType GCS needs gcs"),
    validation = Rule::new("self.storageType != 'OSS' || has(self.oss)").message("storageType OSS needs oss"),
    validation = Rule::new("has(self.etcdCluster) != has(self.etcdEndpoints)").message("set exactly one of etcdCluster and etcdEndpoints"),
    validation = Rule::new("!has(self.etcdCluster) || !(has(self.clientTLSSecret) || has(self.authSecret))").message("etcdCluster brings its own credentials: remove clientTLSSecret and authSecret")
)]
#[serde(rename_all = "camelCase")]
pub struct EtcdBackupSpec {
    /// The cluster to back up, in place of `etcdEndpoints`, `clientTLSSecret` and `authSecret`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub etcd_cluster: Option<ClusterReference>,
    /// Client URLs of one etcd cluster: its members, or a Service in front of them. One with quorum is enough.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(min = 1, max = 32), inner(length(min = 1, max = 512)))]
    pub etcd_endpoints: Vec<String>,
    /// A Secret of this namespace with `etcd-client.crt`, `etcd-client.key` and `etcd-client-ca.crt`, or with
    /// `tls.crt`, `tls.key` and `ca.crt`.
    #[serde(rename = "clientTLSSecret", skip_serializing_if = "Option::is_none")]
    #[schemars(regex(pattern = "^([a-z0-9]([-a-z0-9.]*[a-z0-9])?)?$"), length(max = 253))]
    pub client_tls_secret: Option<String>,
    /// A Secret of this namespace with the `password` of an etcd administrator, and a `username` unless that is `root`.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(regex(pattern = NAME_PATTERN), length(max = 253))]
    pub auth_secret: Option<String>,
    /// The kind of object store, which selects `s3`, `abs`, `gcs` or `oss`.
    pub storage_type: StorageType,
    #[serde(flatten)]
    pub stores: Stores,
    /// When to back up and what to keep. Without it, one backup is taken.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub backup_policy: Option<BackupPolicy>,
}

impl EtcdBackupSpec {
    pub fn store(&self) -> Result<Store, MissingStore> {
        self.stores.select(self.storage_type)
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct BackupPolicy {
    /// A limit on one whole attempt. Unset or not above 0, an attempt fails only if it stalls.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub timeout_in_second: Option<i64>,
    /// Above 0, backs up at once and then at this interval, to `<path>_v<revision>_<time>`.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 0, max = u32::MAX))]
    pub backup_interval_in_second: Option<u32>,
    /// Above 0, the number of this schedule's own backups to keep. Otherwise all are kept.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 0, max = u32::MAX))]
    pub max_backups: Option<u32>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct EtcdBackupStatus {
    /// Whether the latest attempt succeeded.
    #[serde(default)]
    pub succeeded: bool,
    /// Why the latest attempt failed.
    #[serde(rename = "Reason", default, skip_serializing_if = "String::is_empty")]
    pub reason: String,
    /// The version of the member that gave the latest backup.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub etcd_version: String,
    /// The latest backup holds at least this revision.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub etcd_revision: Option<i64>,
    /// When the latest backup started.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub last_success_date: Option<Timestamp>,
    /// The latest backup.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub last_backup: Option<StoredBackup>,
    /// When the next backup is due. Absent while one is overdue, and once a one-shot backup is done.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub next_run: Option<Timestamp>,
    /// How far the schedule has come.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub schedule: Option<Cursor>,
    /// The upload that is under way. The cluster operator does not defragment its member meanwhile.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub attempt: Option<BackupAttempt>,
    /// An upload that has ended, and may have left its object in the store.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub unfinished: Option<BackupAttempt>,
    /// The back-off after a failed upload.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub retry: Option<Retry>,
    /// `Ready` is True if the latest attempt succeeded. `Degraded` is True if it left something to look at.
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
#[serde(rename_all = "camelCase")]
pub struct StoredBackup {
    /// The object, in the form that an EtcdRestore's `path` takes.
    pub path: String,
    /// Its size in bytes.
    pub size: i64,
    /// Its SHA-256, as `sha256sum` prints it.
    pub sha256: String,
    /// The member that it came from.
    pub member: SourceMember,
    /// The endpoints that could not be used.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub skipped: Vec<SkippedEndpoint>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct BackupAttempt {
    /// The schedule's slot that it is for.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub slot: Option<Timestamp>,
    /// The object that is written.
    pub path: String,
    /// When it started.
    pub started_at: Timestamp,
    /// The revision that was read just before.
    pub revision: i64,
    /// The member's etcd version.
    pub etcd_version: String,
    /// The member that is read.
    pub member: SourceMember,
    /// The endpoints that could not be used.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub skipped: Vec<SkippedEndpoint>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct SourceMember {
    /// The endpoint through which it was reached.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub endpoint: String,
    /// Its name in etcd.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub name: String,
    /// Its ID in etcd.
    pub id: MemberId,
    /// The ID of its cluster.
    #[serde(rename = "clusterID")]
    pub cluster_id: ClusterId,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct SkippedEndpoint {
    /// The endpoint.
    pub endpoint: String,
    /// What was wrong with it.
    pub reason: String,
}
