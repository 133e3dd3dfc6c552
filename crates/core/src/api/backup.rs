//! EtcdBackup.

use kube::{CustomResource, KubeSchema};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{
    BLANK_OR_NAME, ClusterReference, DURATION_PATTERN, EtcdBackupStatus, MissingStore, NAME_PATTERN, StorageType,
    Store, Stores,
};

/// A backup of an etcd cluster, taken once or on a schedule.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, CustomResource, KubeSchema)]
#[kube(group = "etcd.database.coreos.com", version = "v1beta2", kind = "EtcdBackup", namespaced)]
// Deleting a CRD deletes all its objects.
#[kube(annotation("argocd.argoproj.io/sync-options", "Prune=false,Delete=false"))]
#[kube(annotation("kustomize.toolkit.fluxcd.io/prune", "disabled"))]
#[kube(status = "EtcdBackupStatus", derive = "PartialEq", doc = "A backup of etcd, taken once or on a schedule.")]
#[kube(
    printcolumn = r#"{"name":"Store","type":"string","jsonPath":".spec.storageType"}"#,
    printcolumn = r#"{"name":"Schedule","type":"string","jsonPath":".status.cadence"}"#,
    printcolumn = r#"{"name":"State","type":"string","jsonPath":".status.conditions[?(@.type==\"Ready\")].reason"}"#,
    printcolumn = r#"{"name":"Revision","type":"integer","jsonPath":".status.etcdRevision"}"#,
    printcolumn = r#"{"name":"Last success","type":"date","jsonPath":".status.lastSuccessDate"}"#,
    printcolumn = r#"{"name":"Last failure","type":"date","jsonPath":".status.lastFailure.time"}"#,
    printcolumn = r#"{"name":"Next run","type":"string","jsonPath":".status.nextRun"}"#,
    printcolumn = r#"{"name":"Age","type":"date","jsonPath":".metadata.creationTimestamp"}"#,
    printcolumn = r#"{"name":"Change log","type":"string","priority":1,"jsonPath":".status.conditions[?(@.type==\"Continuous\")].reason"}"#,
    printcolumn = r#"{"name":"Message","type":"string","priority":1,"jsonPath":".status.conditions[?(@.type==\"Ready\")].message"}"#
)]
#[x_kube(
    validation = Rule::new("self.storageType != 'S3' || has(self.s3)").message("storageType S3 needs s3"),
    validation = Rule::new("self.storageType != 'ABS' || has(self.abs)").message("storageType ABS needs abs"),
    validation = Rule::new("self.storageType != 'GCS' || has(self.gcs)").message("storageType GCS needs gcs"),
    validation = Rule::new("self.storageType != 'OSS' || has(self.oss)").message("storageType OSS needs oss"),
    validation = Rule::new("!has(self.s3) || !(has(self.s3.includeDeleted) || has(self.s3.writtenBefore))").message("s3.includeDeleted and s3.writtenBefore are for an EtcdRestore"),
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
    #[schemars(regex(pattern = BLANK_OR_NAME), length(max = 253))]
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
    /// `zstd`, or `none`, which is the default.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub compression: Option<Compression>,
    /// Encrypts with age. The operator has no private key, and cannot read what it wrote.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub encryption: Option<Encryption>,
}

impl EtcdBackupSpec {
    pub fn store(&self) -> Result<Store, MissingStore> {
        self.stores.select(self.storage_type)
    }

    /// False for a one-shot backup.
    pub fn is_scheduled(&self) -> bool {
        let policy = self.backup_policy.as_ref();
        policy.is_some_and(|policy| {
            policy.schedule.is_some() || policy.backup_interval_in_second.is_some_and(|seconds| seconds > 0)
        })
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, KubeSchema)]
#[x_kube(
    validation = Rule::new("!has(self.schedule) || !has(self.backupIntervalInSecond) || self.backupIntervalInSecond == 0").message("set only one of schedule and backupIntervalInSecond"),
    validation = Rule::new("!has(self.timeZone) || has(self.schedule)").message("timeZone needs schedule"),
    validation = Rule::new("!has(self.retention) || !has(self.maxBackups) || self.maxBackups == 0").message("set only one of retention and maxBackups"),
    validation = Rule::new("!has(self.retention) || (has(self.retention.hourly) && self.retention.hourly > 0) || (has(self.retention.daily) && self.retention.daily > 0) || (has(self.retention.weekly) && self.retention.weekly > 0) || (has(self.retention.monthly) && self.retention.monthly > 0)").message("retention needs a tier above 0"),
    validation = Rule::new("!(has(self.retention) || (has(self.continuous) && self.continuous)) || has(self.schedule) || (has(self.backupIntervalInSecond) && self.backupIntervalInSecond > 0)").message("retention and continuous need schedule or backupIntervalInSecond"),
    validation = Rule::new("!has(self.window) || (has(self.continuous) && self.continuous)").message("window needs continuous"),
    validation = Rule::new("!has(self.flushInterval) || (has(self.continuous) && self.continuous)").message("flushInterval needs continuous"),
    validation = Rule::new("!has(self.flushInterval) || (duration(self.flushInterval) >= duration('1s') && duration(self.flushInterval) <= duration('1h'))").message("flushInterval must be from 1s to 1h")
)]
#[serde(rename_all = "camelCase")]
pub struct BackupPolicy {
    /// A limit on one whole attempt. Unset or not above 0, an attempt fails only if it stalls.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub timeout_in_second: Option<i64>,
    /// Above 0, backs up at once and then at this interval, to `<path>_v<revision>_<time>`.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 0, max = u32::MAX))]
    pub backup_interval_in_second: Option<u32>,
    /// Above 0, the number of this schedule's own backups to keep. Otherwise all are kept. Those that `window` or a
    /// restore needs, and those taken on request, are kept beside them.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 0, max = u32::MAX))]
    pub max_backups: Option<u32>,
    /// Backs up at once, and then by this schedule, as a CronJob takes it: `30 2 * * *`, `@daily` or `@every 6h`.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(min = 1, max = 256))]
    pub schedule: Option<String>,
    /// The IANA time zone of `schedule` and `retention`. The default is UTC.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(min = 1, max = 64))]
    pub time_zone: Option<String>,
    /// Stops backups and the change log. A backup that is asked for by annotation still runs.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub suspend: bool,
    /// Keeps backups by their age, in place of `maxBackups`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub retention: Option<RetentionTiers>,
    /// Also stores each change between the snapshots, so that any moment can be restored.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub continuous: bool,
    /// How long a change may wait before it is stored, and so the most data at risk: from `1s`, the default, to `1h`.
    /// A longer one saves requests.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(regex(pattern = DURATION_PATTERN), length(max = 21))]
    pub flush_interval: Option<String>,
    /// How far back every point can be restored, such as `72h`. Time in which a backup is overdue does not count.
    /// The default is the time that `maxBackups` or the finest tier spans, and at least 24 hours. Without either, it
    /// has no end.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(regex(pattern = DURATION_PATTERN))]
    pub window: Option<String>,
    /// If no member has quorum, backs up the most advanced one that answers. It is marked as possibly stale.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub allow_without_quorum: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct RetentionTiers {
    /// For how many hours to keep the newest backup. Only hours that have one count.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 0, max = 100_000))]
    pub hourly: Option<u32>,
    /// The same for days, in the schedule's time zone.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 0, max = 100_000))]
    pub daily: Option<u32>,
    /// The same for weeks, which start on Monday.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 0, max = 100_000))]
    pub weekly: Option<u32>,
    /// The same for months.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 0, max = 100_000))]
    pub monthly: Option<u32>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Compression {
    None,
    Zstd,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Encryption {
    /// Public keys, as `age-keygen -y` prints them. The private key of any one of them can decrypt.
    #[schemars(length(min = 1, max = 16), inner(length(max = 4096), regex(pattern = r"^\s*age1[0-9a-z]+\s*$")))]
    pub recipients: Vec<String>,
}
