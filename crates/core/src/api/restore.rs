//! EtcdRestore.

use std::collections::BTreeMap;

use jiff::Timestamp;
use k8s_openapi::api::core::v1::{
    Affinity, LocalObjectReference, PodSecurityContext, ResourceRequirements, SecurityContext, Toleration,
};
use kube::{CustomResource, KubeSchema, core::Rule};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{DURATION_PATTERN, EtcdBackup, EtcdRestoreStatus, MissingStore, NAME_PATTERN, StorageType, Store, Stores};

/// Replaces the data of an EtcdCluster with a backup, or rehearses that.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, CustomResource, KubeSchema)]
#[kube(group = "etcd.database.coreos.com", version = "v1beta2", kind = "EtcdRestore", namespaced)]
// Deleting a CRD deletes all its objects.
#[kube(annotation("argocd.argoproj.io/sync-options", "Prune=false,Delete=false"))]
#[kube(annotation("kustomize.toolkit.fluxcd.io/prune", "disabled"))]
#[kube(
    status = "EtcdRestoreStatus",
    derive = "PartialEq",
    doc = "Replaces an EtcdCluster's data once, or tests a backup on a schedule."
)]
#[kube(
    printcolumn = r#"{"name":"Cluster","type":"string","jsonPath":".spec.etcdCluster.name"}"#,
    printcolumn = r#"{"name":"Phase","type":"string","jsonPath":".status.phase"}"#,
    printcolumn = r#"{"name":"State","type":"string","jsonPath":".status.conditions[?(@.type==\"Ready\")].reason"}"#,
    printcolumn = r#"{"name":"Age","type":"date","jsonPath":".metadata.creationTimestamp"}"#,
    printcolumn = r#"{"name":"Message","type":"string","priority":1,"jsonPath":".status.conditions[?(@.type==\"Ready\")].message"}"#
)]
#[x_kube(
    validation = store_block("S3", "s3"),
    validation = store_block("ABS", "abs"),
    validation = store_block("GCS", "gcs"),
    validation = store_block("OSS", "oss"),
    validation = Rule::new("has(self.etcdCluster) != has(self.drill)").message("set exactly one of etcdCluster and drill"),
    validation = Rule::new("has(self.etcdCluster) ? has(oldSelf.etcdCluster) && self.etcdCluster.name == oldSelf.etcdCluster.name : !has(oldSelf.etcdCluster)").message("etcdCluster.name cannot be changed: create another EtcdRestore"),
    validation = Rule::new("[has(self.backupStorageType), has(self.etcdBackup), has(self.fromMember)].exists_one(given, given)").message("set exactly one of backupStorageType, etcdBackup and fromMember"),
    validation = Rule::new("!self.?latest.orValue(false) || has(self.backupStorageType)").message("latest describes the path of a store, so it needs backupStorageType"),
    validation = Rule::new("!has(self.to) || self.?latest.orValue(false) || has(self.etcdBackup)").message("to needs a schedule: set etcdBackup, or latest with the schedule's path"),
    validation = Rule::new("!has(self.storeSecret) || has(self.etcdBackup)").message("storeSecret replaces the keys of an etcdBackup: a store's block names its own"),
    validation = Rule::new("!has(self.users) || !has(self.drill)").message("a drill has no clients: remove users"),
    validation = Rule::new("!has(self.history) || self.?latest.orValue(false) || has(self.etcdBackup)").message("history needs a schedule: set etcdBackup, or latest with the schedule's path"),
    validation = Rule::new("!self.?s3.?writtenBefore.hasValue() || self.?s3.?includeDeleted.orValue(false)").message("s3.writtenBefore needs s3.includeDeleted"),
    validation = Rule::new("!has(self.fromMember) || !has(self.decryptionSecret)").message("fromMember reads no backup: remove decryptionSecret"),
    validation = Rule::new("!has(self.drill) || !(has(self.to) || has(self.fromMember))").message("a drill restores the newest point of a backup: remove to and fromMember"),
    validation = Rule::new("has(self.drill) || !has(self.donor) || !(has(self.donor.version) || has(self.donor.repository) || has(self.donor.image))").message("donor.version, donor.repository and donor.image are for a drill: any other restore runs the cluster's etcd"),
    validation = Rule::new("!has(self.keys) || !(has(self.drill) || has(self.fromMember))").message("keys needs etcdCluster and a backup: remove drill and fromMember")
)]
#[serde(rename_all = "camelCase")]
pub struct EtcdRestoreSpec {
    /// The cluster whose data is replaced. It cannot be changed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub etcd_cluster: Option<ClusterReference>,
    /// In place of `etcdCluster`: restores into a throwaway pod on a schedule, and checks the data.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub drill: Option<Drill>,
    /// The kind of object store, which selects the block of that name.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub backup_storage_type: Option<StorageType>,
    #[serde(flatten)]
    pub stores: Stores,
    /// The store's `path` is a schedule's, not an object's. Without `to`, its newest point is restored.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub latest: bool,
    /// In place of a store: the EtcdBackup whose store, Secrets and path are used.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub etcd_backup: Option<BackupReference>,
    /// In place of a backup: the surviving member of a cluster that has lost its quorum for good.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(regex(pattern = NAME_PATTERN), length(max = 253))]
    pub from_member: Option<String>,
    /// The point of a schedule to restore.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub to: Option<RestorePoint>,
    /// One of the histories under the schedule's path, by the ID that `kubectl quorate archive list` shows. Without `to`,
    /// its end is restored.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(min = 1, max = 64))]
    pub history: Option<String>,
    /// A Secret of this namespace with age identities, under any keys.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(regex(pattern = NAME_PATTERN), length(max = 253))]
    pub decryption_secret: Option<String>,
    /// A Secret of this namespace with the store's keys to read with, in place of those of the `etcdBackup`.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(regex(pattern = NAME_PATTERN), length(max = 253))]
    pub store_secret: Option<String>,
    /// Restores only these keys, into the running cluster. A cluster that waits for its first restore starts with them.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub keys: Option<RestoreKeys>,
    /// `End`, the default, gives each lease of a restored cluster a new ID. Its keys last one more TTL, and its holder's
    /// next renewal fails, so no client goes on believing in a lock that the restore took away. `Keep` keeps the IDs.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub leases: Option<Leases>,
    /// `Keep`, the default, restores the backup's users and roles. `Drop` leaves only root, with the cluster's password.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub users: Option<RestoredUsers>,
    /// Settings of the pods that the restore runs. Each one that is set replaces the one in the cluster's `pod`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub donor: Option<DonorPolicy>,
    /// Restores over a cluster that serves the v2 API, although no backup holds its v2 keys and they are lost.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub discard_v2_keys: bool,
    /// Restores a point although users, roles or passwords changed between its snapshot and it. They are then the
    /// snapshot's.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub accept_older_users: bool,
    /// Restores `fromMember` although an EtcdBackup holds later revisions than that member.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub accept_older_member: bool,
    /// Any text. A cluster takes the same restore only once; a new value here makes it another.
    #[serde(rename = "runID", default, skip_serializing_if = "String::is_empty")]
    #[schemars(length(max = 253))]
    pub run_id: String,
}

fn store_block(type_: &str, block: &str) -> Rule {
    let rule = format!(
        "has(self.backupStorageType) ? self.backupStorageType != '{type_}' || has(self.{block}) : !has(self.{block})"
    );
    Rule::new(rule)
        .message(format!("backupStorageType {type_} needs {block}, and {block} needs backupStorageType").as_str())
}

impl EtcdRestoreSpec {
    /// The store that the spec itself names, if it has a storage type.
    pub fn store(&self) -> Result<Option<Store>, MissingStore> {
        self.backup_storage_type.map(|type_| self.stores.select(type_)).transpose()
    }

    pub fn is_dry_run(&self) -> bool {
        self.keys.as_ref().is_some_and(|keys| keys.dry_run)
    }

    pub fn drops_users(&self) -> bool {
        self.users == Some(RestoredUsers::Drop)
    }

    /// `None` for a drill.
    pub fn cluster_name(&self) -> Option<&str> {
        self.etcd_cluster.as_ref().map(|cluster| cluster.name.as_str())
    }
}

impl EtcdRestore {
    /// Whether it reads what this EtcdBackup writes, by its name or by its path.
    pub fn reads(&self, backup: &EtcdBackup) -> bool {
        let is_same_place = match (self.spec.store(), backup.spec.store()) {
            (Ok(Some(read)), Ok(written)) => {
                (read.kind(), read.bare_path(), read.endpoint())
                    == (written.kind(), written.bare_path(), written.endpoint())
            }
            _ => false,
        };
        let is_named = self.metadata.namespace == backup.metadata.namespace
            && self.spec.etcd_backup.as_ref().is_some_and(|named| Some(&named.name) == backup.metadata.name.as_ref());
        is_named || is_same_place
    }

    /// Whether coreos/etcd-operator finished it. That left a result without a generation, and had no `runID`.
    pub fn is_inherited(&self) -> bool {
        let has_old_result = |status: &EtcdRestoreStatus| {
            status.observed_generation.is_none() && (status.succeeded || !status.reason.is_empty())
        };
        self.status.as_ref().is_some_and(has_old_result) && self.spec.run_id.is_empty()
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct RestoreKeys {
    /// Globs, in which `*` stands for any bytes, `/` too. `\xNN` is one byte, `\*` a star and `\\` a backslash.
    #[serde(rename = "match")]
    #[schemars(length(min = 1, max = 32), inner(length(min = 1, max = 1024)))]
    pub globs: Vec<String>,
    /// `Missing`, the default, puts back what is gone. `Overwrite` also restores what differs. `Exact` also deletes
    /// what is new.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub mode: Option<KeysMode>,
    /// Only counts.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub dry_run: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum KeysMode {
    #[default]
    Missing,
    Overwrite,
    Exact,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum Leases {
    #[default]
    End,
    Keep,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum RestoredUsers {
    #[default]
    Keep,
    Drop,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct BackupReference {
    /// The name of an EtcdBackup in this namespace.
    #[schemars(regex(pattern = NAME_PATTERN), length(max = 253))]
    pub name: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, KubeSchema)]
#[x_kube(validation = Rule::new("has(self.revision) != has(self.time)").message("set exactly one of revision and time"))]
pub struct RestorePoint {
    /// The last revision to keep.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 1))]
    pub revision: Option<i64>,
    /// Keeps what had been written by this time, such as `2026-03-01T12:00:00Z`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub time: Option<Timestamp>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Drill {
    /// A cron expression of five fields, or a name such as `@daily`. A new drill also runs at once.
    #[schemars(length(min = 1, max = 200))]
    pub schedule: String,
    /// A zone of the IANA database, such as `Europe/Berlin`. Defaults to UTC.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub time_zone: Option<String>,
    /// What a drill must find in order to pass.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub expect: Option<DrillExpectation>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct DrillExpectation {
    /// The least number of keys.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 0))]
    pub min_keys: Option<i64>,
    /// Keys, or globs as in `keys.match`. Each must match at least one key.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 32), inner(length(min = 1, max = 1024)))]
    pub keys: Vec<String>,
    /// How old the newest point may be when the drill begins, such as `2h`. Time in hibernation does not count.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(regex(pattern = DURATION_PATTERN), length(max = 21))]
    pub max_age: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, KubeSchema)]
#[serde(rename_all = "camelCase")]
pub struct DonorPolicy {
    /// A drill's etcd version. Defaults to that of a schedule's manifest, of its cluster, or else of new clusters.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(regex(pattern = r"^v?[0-9]+\.[0-9]+\.[0-9]+(-[0-9A-Za-z.-]+)?$"))]
    pub version: Option<String>,
    /// A drill's image repository. The image is `<repository>:v<version>`. Defaults to `quay.io/coreos/etcd`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub repository: Option<String>,
    /// A drill's whole image reference, in place of `repository`. `version` must say which etcd it holds.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub image: Option<String>,
    /// Labels for the pod. Keys that start with `etcd_` or `etcd.database.coreos.com/` are reserved.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    #[schemars(extend("maxProperties" = 200))]
    #[x_kube(validation = Rule::new("self.all(key, !key.startsWith('etcd_') && !key.startsWith('etcd.database.coreos.com/'))").message("labels that start with 'etcd_' or 'etcd.database.coreos.com/' are reserved"))]
    pub labels: BTreeMap<String, String>,
    /// Annotations for the pod.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub annotations: Option<BTreeMap<String, String>>,
    /// Labels that the pod's node must have. A seed makes a member's volume, so it is placed as the members are.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub node_selector: Option<BTreeMap<String, String>>,
    /// The pod's affinity, with the same exception.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub affinity: Option<Affinity>,
    /// The pod's tolerations.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tolerations: Option<Vec<Toleration>>,
    /// Resources for each step. A drill takes those of the cluster that its `etcdBackup` names.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub resources: Option<ResourceRequirements>,
    /// Replaces the default, which runs as user and group 1000 and meets Pod Security `restricted`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub security_context: Option<PodSecurityContext>,
    /// Replaces the containers' default, which drops all capabilities and makes the root file system read-only.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub container_security_context: Option<SecurityContext>,
    /// The pod's priority class.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub priority_class_name: Option<String>,
    /// The pod's service account. Its token is not mounted.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub service_account_name: Option<String>,
    /// Secrets for pulling the etcd image and the operator's.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub image_pull_secrets: Option<Vec<LocalObjectReference>>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct ClusterReference {
    /// The name of an EtcdCluster in this namespace.
    #[schemars(regex(pattern = NAME_PATTERN), length(max = 253))]
    pub name: String,
}
