//! The status of an EtcdRestore. It is also the operator's only memory.

use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{
    ClusterId, Condition, EtcdVersion, LogPoint, ReplacedCluster, SeedOffer, StagedSnapshot, SurvivorRequest,
    any_object,
};
use crate::schedule::{Cursor, Retry};

// The cluster operator reads `phase`, `id`, `offer` and `survivor`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[schemars(extend("default" = super::unobserved()))]
pub struct EtcdRestoreStatus {
    /// Whether this object restored the data.
    #[serde(default)]
    pub succeeded: bool,
    /// What keeps the restore from running.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub reason: String,
    /// `Succeeded`, `Failed`, `AlreadyApplied` and `Superseded` are final until the identity changes. Between runs, a
    /// drill shows its last result.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub phase: Option<RestorePhase>,
    /// A hash of the name, cluster, source, target point and `runID`. A cluster takes each identity once.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub id: Option<String>,
    /// When the object was created or, after an edit, when the operator first saw this identity.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub requested_at: Option<Timestamp>,
    /// The annotation `etcd.database.coreos.com/requested-by` that the object was created with. The plugin sets it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub requested_by: Option<String>,
    /// The cluster whose data was replaced, as it was at the commit.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub replaced: Option<ReplacedCluster>,
    /// Since when the restore has waited without a running pod, or for the cluster to commit its offer. After an hour
    /// it ends as `Expired`, if the cluster is serving.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub held_since: Option<Timestamp>,
    /// The identities that the cluster had taken, or that were ahead in its queue, when this one first saw it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub predecessors: Option<Vec<String>>,
    /// What the spec's source was found to mean. Every try of this restore uses it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub source: Option<ResolvedSource>,
    /// How far the latest try has come. It is updated at most every 5 s.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub progress: Option<StagingProgress>,
    /// A drill's schedule and results.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub drill: Option<DrillStatus>,
    /// The object's ETag when the latest try began.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub etag: Option<String>,
    /// Why the object cannot be restored. It is not fetched again until something changes.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub refusal: Option<CachedFailure>,
    /// The data that was proven.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub snapshot: Option<StagedSnapshot>,
    /// For the newest point or a member's data: how many revisions the staged data is behind the highest that the
    /// cluster is known to have reached. Absent if the data is another cluster's.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub revisions_behind: Option<i64>,
    /// What the cluster is to run in its seed pod.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub offer: Option<SeedOffer>,
    /// A restore of `keys` into a running cluster.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub keys: Option<KeysStatus>,
    /// The member that the cluster is asked to stop, so that its volume can be copied.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub survivor: Option<SurvivorRequest>,
    /// The back-off after a try failed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub retry: Option<Retry>,
    /// `Ready` is True once the cluster has served this backup, or if the last drill passed. Otherwise its reason is the
    /// step or the obstacle.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub conditions: Vec<Condition>,
    /// The generation of the spec that this status describes, or -1 until an operator has seen the object.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub observed_generation: Option<i64>,
    /// The install that manages this object, as `<namespace>/<lease name>`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub managed_by: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct CachedFailure {
    /// The reason of the `Ready` condition.
    pub reason: String,
    /// Its message.
    pub message: String,
    /// A hash of the ETag and the settings under which the object was refused.
    pub inputs: String,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct KeysStatus {
    /// The cluster's revision before the first write. A key that others change after it is left alone. Restoring the
    /// same keys to this revision, in the mode `Exact`, undoes the restore.
    pub since: i64,
    /// The ID of the cluster.
    #[serde(rename = "clusterID")]
    pub cluster_id: ClusterId,
    /// What was done or, in a dry run, would be.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub result: Option<KeysResult>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct KeysResult {
    /// The revision of the point.
    pub revision: i64,
    /// How many keys match at the point.
    pub matched: i64,
    /// The keys that were gone.
    pub put_back: KeyCount,
    /// The keys that had another value or lease.
    pub overwritten: KeyCount,
    /// The keys that the point does not have.
    pub deleted: KeyCount,
    /// The keys that were left alone, because somebody else changed them during the restore.
    pub changed_meanwhile: KeyCount,
    /// The keys that were skipped, because their lease has ended.
    pub lease_ended: KeyCount,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct KeyCount {
    /// How many.
    pub count: i64,
    /// The first three, cut to 80 bytes.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub examples: Vec<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ResolvedSource {
    /// The snapshot, as `<bucket>/<key>`.
    pub path: String,
    /// The snapshot's size in bytes once decrypted and decompressed, if its manifest tells.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub size: Option<i64>,
    /// The etcd that wrote it, if its manifest tells.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub etcd_version: Option<EtcdVersion>,
    /// The highest revision that the archive knows this data's cluster to have reached.
    #[serde(default)]
    pub highest_revision: i64,
    /// Whether the snapshot was taken without quorum, and so may lack writes that had been acknowledged by then.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub possibly_stale: bool,
    /// When the snapshot began, if its name or its manifest tells.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub taken_at: Option<Timestamp>,
    /// The last 16 characters of each public key that the snapshot is encrypted to, if its manifest tells.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub recipients: Option<Vec<String>>,
    /// For the newest point: its revision, and when the backup operator saw that.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub latest: Option<LogPoint>,
    /// For the newest point: the ID of the cluster that it is from.
    #[serde(rename = "clusterID", skip_serializing_if = "Option::is_none")]
    pub cluster_id: Option<String>,
    /// The last point that is known to have the snapshot's users, roles and passwords, if the one restored is later.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub users_changed_after: Option<LogPoint>,
    /// The changes that are replayed onto the snapshot.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub replay: Option<PinnedReplay>,
}

impl ResolvedSource {
    /// For the newest point or a snapshot: when the cluster had that data.
    pub fn data_time(&self) -> Option<Timestamp> {
        self.latest.map(|end| end.time).or(self.taken_at)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct PinnedReplay {
    /// The schedule's path.
    pub path: String,
    /// The last revision that is replayed. A `to.time` may end the replay before it.
    pub revision: i64,
    /// Which part of the change log holds them.
    // Its shape belongs to the archive's format.
    #[schemars(schema_with = "any_object")]
    pub log: serde_json::Value,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct StagingProgress {
    /// The bytes of the snapshot, or of the member's data, that have been read. They end at `source.size`.
    pub bytes: i64,
    /// The revision that the replay of the change log has reached.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub revision: Option<i64>,
    /// When these values were measured.
    pub updated_at: Timestamp,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct DrillStatus {
    /// How far the schedule has come.
    pub schedule: Cursor,
    /// When the next drill is due. Absent while one runs or is tried again.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub next_run: Option<Timestamp>,
    /// When the drill that is under way began.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub running_since: Option<Timestamp>,
    /// Whether the latest drill passed. The `Ready` condition says why one did not. Absent while no result is about the
    /// present source and recipients.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub passed: Option<bool>,
    /// The latest drill that passed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub last_success: Option<DrillResult>,
    /// The last ten runs, newest first. Tries that fail in the same way count as one.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub results: Vec<DrillRun>,
    /// The value of the annotation `etcd.database.coreos.com/run-now` when the latest drill began.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub request: Option<String>,
    /// The EtcdBackup's latest snapshot at that time.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub newest_backup: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct DrillResult {
    /// When it began.
    pub started_at: Timestamp,
    /// The time from then until etcd had answered with the data, rounded up.
    pub seconds: i64,
    /// The snapshot that it began from.
    pub path: String,
    /// The revision that it reached.
    pub revision: i64,
    /// The number of keys at that revision.
    pub keys: i64,
    /// The time at which the cluster had that data, if the bucket tells.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub data_time: Option<Timestamp>,
    /// The recipients that it is proof for, as in `source.recipients`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub recipients: Option<Vec<String>>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct DrillRun {
    /// When it began.
    pub started_at: Timestamp,
    /// Whether it passed.
    pub passed: bool,
    /// The reason that `Ready` gave.
    pub reason: String,
    /// Its message, cut to 512 bytes.
    pub message: String,
    /// The time at which the cluster had the data that was found, if the bucket tells.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub data_time: Option<Timestamp>,
    /// The revision that it reached.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub revision: Option<i64>,
    /// The number of keys at that revision.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub keys: Option<i64>,
    /// The value of the annotation `etcd.database.coreos.com/run-now` when it began.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub request: Option<String>,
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

impl RestorePhase {
    pub fn is_final(self) -> bool {
        !matches!(self, Self::Pending | Self::Staging | Self::Staged)
    }
}
