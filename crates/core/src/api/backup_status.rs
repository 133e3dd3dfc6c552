//! The status of an EtcdBackup. It is also the operator's only memory.

use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{ClusterId, Condition, MemberId};
use crate::schedule::{Cursor, Retry};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[schemars(extend("default" = super::unobserved()))]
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
    /// The latest failure. It stays after a later success.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub last_failure: Option<BackupFailure>,
    /// The latest value of the annotation `etcd.database.coreos.com/run-now` for which a backup was taken.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub last_request: Option<String>,
    /// A value of that annotation that still waits for its backup.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub request: Option<BackupRequest>,
    /// A hash of the path and the cluster. Set once a one-shot backup with write-only credentials has checked that it
    /// replaces no other backup.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reserved: Option<String>,
    /// The change log.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub continuous: Option<ChangeLogStatus>,
    /// The EtcdCluster's latest hibernation.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub hibernation: Option<BackupHibernation>,
    /// The latest recovery kit.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub kit: Option<StoredKit>,
    /// The schedule in words.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub cadence: String,
    /// The slot that is due and has no backup yet. It stays due if the schedule is edited.
    #[serde(rename = "owed", skip_serializing_if = "Option::is_none")]
    pub due_slot: Option<Timestamp>,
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
    /// Earlier uploads of that kind. The store is checked for their objects again after the next backup.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub leftovers: Vec<BackupAttempt>,
    /// The back-off after a failed upload.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub retry: Option<Retry>,
    /// `Ready` is True if the latest attempt succeeded. `Degraded` is True if it succeeded with a warning.
    /// `Continuous` is True while the change log follows etcd. `Waiting` is there while a backup waits for its turn.
    /// `Recoverable` is True if the recovery kit brings back a cluster that its clients recognise.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub conditions: Vec<Condition>,
    /// The generation of the spec that this status describes, or -1 until an operator has seen the object.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub observed_generation: Option<i64>,
    /// The install that manages this object, as `<namespace>/<lease name>`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub managed_by: Option<String>,
}

impl EtcdBackupStatus {
    /// Whether it rests, because its EtcdCluster hibernates.
    pub fn is_hibernated(&self) -> bool {
        self.hibernation.is_some_and(|hibernation| hibernation.until.is_none())
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct BackupHibernation {
    /// When the cluster was last stopped.
    pub since: Timestamp,
    /// When it woke. Absent until then.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub until: Option<Timestamp>,
    /// For how long it was stopped between the latest backup and the next slot. The window leaves that time out.
    pub seconds: i64,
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
    /// The last 16 characters of each public key that it is encrypted to.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub recipients: Vec<String>,
    /// How many seconds it took, retention included, rounded up. Absent for one that was found after a crash.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub seconds: Option<i64>,
    /// The slot that it is for.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub slot: Option<Timestamp>,
    /// For how many seconds the schedule had run by this slot, less the time in which a backup was overdue.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub schedule_age: Option<i64>,
    /// Whether its member had no quorum, so that newer writes may be missing.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub possibly_stale: bool,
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
    /// Whether the object is compressed.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub compressed: bool,
    /// Whether it is encrypted.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub encrypted: bool,
    /// The last 16 characters of each public key that it is encrypted to.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub recipients: Vec<String>,
    /// Whether the member has no quorum.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub possibly_stale: bool,
    /// Whether it is outside the schedule: on request, or for the change log.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub unscheduled: bool,
    /// For how many seconds the schedule had run by this slot, less the time in which a backup was overdue.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub schedule_age: Option<i64>,
    /// The chain of the change log that continues from it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub chain: Option<String>,
    /// With a chain: the version of the users, roles and passwords that was read just before.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub auth_version: Option<i64>,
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

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct BackupFailure {
    /// When it happened. A check that keeps failing in the same way does not move this.
    pub time: Timestamp,
    /// The reason that `Ready` gave.
    pub reason: String,
    /// Its message.
    pub message: String,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct BackupRequest {
    /// The annotation's value.
    pub value: String,
    /// A backup of this slot, or of a later one, satisfies the request.
    pub slot: Timestamp,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ChangeLogStatus {
    /// The earliest point of this cluster's history that can be restored through the log. Absent if there is none.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub from: Option<LogPoint>,
    /// The latest one, as of `figuresTime`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub to: Option<LogPoint>,
    /// For how long the store had been behind etcd, as of `figuresTime`.
    #[serde(default)]
    pub lag_seconds: i64,
    /// The store lacks writes from this time on. Set only while the log fails, or is more than 15 s behind.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub behind_since: Option<Timestamp>,
    /// When `to` or `lagSeconds` last changed. While nothing else does, that is at most once a minute.
    #[serde(rename = "figuresTime", skip_serializing_if = "Option::is_none")]
    pub measured_at: Option<Timestamp>,
    /// The ranges after `from` that cannot be restored, oldest first.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub gaps: Vec<LogGap>,
    /// How often the log has broken recently, and when the next snapshot may be taken to restart it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub breaks: Option<Retry>,
    /// The unbroken run of revisions that is being written.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub chain: Option<LogChain>,
    /// A hash of the store and the path that this status describes.
    #[serde(rename = "place", default)]
    pub location: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct LogPoint {
    /// etcd's revision.
    pub revision: i64,
    /// When the operator saw it.
    pub time: Timestamp,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct LogGap {
    /// The last point before the gap.
    pub after: LogPoint,
    /// The first point after it. Absent until there is a new snapshot.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub before: Option<LogPoint>,
    /// Why the log broke off.
    pub cause: String,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct LogChain {
    /// Its folder in the store.
    pub name: String,
    /// The cluster whose revisions it holds.
    #[serde(rename = "clusterID")]
    pub cluster_id: ClusterId,
    /// A hash of the compression and the recipients. Empty after an edit of those, until there is a new snapshot.
    pub encoding: String,
    /// The store holds at least this much of it.
    pub stored: LogPoint,
    /// Whether a snapshot is in the store from which it can be replayed.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub has_base: bool,
    /// Whether a snapshot has the present users, roles and passwords, which the log cannot hold.
    #[serde(default)]
    pub users: LogUsers,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct LogUsers {
    /// Their latest version: twice etcd's auth revision, plus one while authentication is on.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub seen: Option<i64>,
    /// The version that the newest snapshot has. While it is lower, another snapshot is wanted.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub in_snapshot: Option<i64>,
    /// How many snapshots their changes have caused recently, and when the next may be taken.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pause: Option<Retry>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct StoredKit {
    /// Its key in the bucket.
    pub key: String,
    /// A hash of what it holds, and of the snapshot that it belongs to.
    pub hash: String,
    /// The UID of its EtcdCluster.
    #[serde(rename = "clusterUID")]
    pub cluster_uid: String,
    /// The `status.recovery.id` of the encrypted Secrets in it. Absent if it has none.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub secrets: Option<String>,
    /// A hash of the cluster's `status.TLS.authority`, with `TLS.auto`.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub authority: String,
    /// When the cluster was found to have been created again under other CAs.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub authority_changed_at: Option<Timestamp>,
}
