//! How a restore passes from the restore operator to the cluster operator.
//!
//! Each writes only the status of its own kind. The restore operator puts a [`SeedOffer`] in an EtcdRestore. The
//! cluster operator runs it, and answers with [`RestoreProgress`] in the EtcdCluster.

use std::collections::BTreeMap;

use jiff::Timestamp;
use k8s_openapi::api::core::v1::{EnvVar, ResourceRequirements};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::ClusterId;

/// How far past the highest known revision a restored cluster starts.
pub const REVISION_BUMP: i64 = 1_000_000_000;

/// The container that writes the wanted snapshot.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct SeedOffer {
    /// Differs for each offer.
    pub id: String,
    /// The restore operator's image.
    pub image: String,
    /// Its pull policy.
    pub image_pull_policy: String,
    /// The container's argument, which only that image understands.
    pub job: String,
    /// The restore operator's settings for reaching stores.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub env: Vec<EnvVar>,
    /// The Secrets that the container reads, by the name of their volume.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub secrets: BTreeMap<String, String>,
    /// The resources of the container that checks etcd's answers: the least that the namespace allows.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub prover_resources: Option<ResourceRequirements>,
    /// The highest revision that the archive knows this data's cluster to have reached.
    #[serde(default)]
    pub highest_revision: i64,
    /// The UID of the EtcdCluster that the offer is for.
    #[serde(rename = "clusterUID")]
    pub cluster_uid: String,
    /// The member whose volume is read. Such an offer is committed only while the cluster has no quorum.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub from_member: Option<String>,
    /// Whether it holds only some keys. Such an offer is taken only by a cluster that has no data yet.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub partial: bool,
}

/// The snapshot that a seed has written.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct StagedSnapshot {
    /// The size in bytes of the object that it was made from, once decrypted and unpacked.
    pub size: i64,
    /// That object's SHA-256 then. Empty for a member's data, and for a database without etcd's checksum.
    pub sha256: String,
    /// The revision of the point.
    pub revision: i64,
    /// The revision at which the restored cluster starts.
    #[serde(default)]
    pub starts_at: i64,
    /// The number of keys. Absent for a storage version that is restored unread.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub keys: Option<i64>,
    /// What etcd's HashKV must answer. Absent in the same case.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub digest: Option<i64>,
    /// The number of leases whose TTL the change log lacks.
    #[serde(rename = "unknownTTLs", default)]
    pub unknown_ttls: i64,
    /// The positions in `drill.expect.keys` of the globs that match no key.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub unmatched: Vec<i64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct ReplacedCluster {
    /// Its ID.
    #[serde(rename = "clusterID")]
    pub cluster_id: ClusterId,
    /// The highest revision that it was seen to have.
    pub revision: i64,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct SeedFailure {
    /// When it was seen.
    pub time: Timestamp,
    /// A reason for the EtcdRestore's `Ready` condition.
    pub reason: String,
    /// Its message.
    pub message: String,
}

/// Asks a cluster without quorum to stop a member, for as long as the request stands.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct SurvivorRequest {
    /// The member's name.
    pub member: String,
    /// The UID of the EtcdCluster that is asked.
    #[serde(rename = "clusterUID")]
    pub cluster_uid: String,
}

/// The cluster's answer to a [`SurvivorRequest`].
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Survivor {
    /// The UID of the EtcdRestore that asked.
    pub uid: String,
    /// The member's name.
    pub member: String,
    /// Its volume claim. Set once its pod is gone, and for as long as it is kept from coming back.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub claim: Option<String>,
    /// The user that its files belong to, if coreos/etcd-operator made the volume.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub user: Option<i64>,
    /// Why the request is refused, which is final. Without this or `claim`, wait.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub refusal: String,
}

/// The restore that this cluster is taking, or took last.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct RestoreProgress {
    /// The name of the EtcdRestore.
    pub name: String,
    /// The UID of the EtcdRestore.
    pub uid: String,
    /// The restore's identity, from its status.
    pub id: String,
    /// Until `Committed` the old data serves and the restore can be withdrawn. From then on it ends as `Done`,
    /// or as `Failed` if the restored data was lost.
    pub phase: SwitchPhase,
    /// The ID of the offer that is run.
    #[serde(default)]
    pub offer: String,
    /// The member whose volume is read.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub from_member: Option<String>,
    /// The data, once it has been proven.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub staged: Option<StagedSnapshot>,
    /// The cluster that it replaces, as it was when the seed began, and then at the commit.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub replaces: Option<ReplacedCluster>,
    /// Why the seed failed. Another is tried after 30 s, if the offer still stands.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub failure: Option<SeedFailure>,
    /// The first member of the restored cluster.
    pub member: String,
    /// Whether that member's data is on a volume.
    #[serde(default)]
    pub has_volume: bool,
    /// The hash of the entry in `status.settings` that the member is to run.
    #[serde(default)]
    pub settings: String,
    /// The restored cluster's token.
    pub token: String,
    /// The revision at which the restored cluster starts.
    pub revision: i64,
    /// Whether clients may have reached the member. Until then one without a volume is seeded again if its pod is lost.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub reachable: bool,
    /// What the step waits for, or why its last attempt failed.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub message: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum SwitchPhase {
    Seeding,
    Committed,
    Switching,
    Done,
    // The restored member can never serve.
    Failed,
}

impl RestoreProgress {
    /// Without a volume the member's own pod is the seed.
    pub fn seed_pod(&self) -> String {
        if self.has_volume { format!("{}-seed", self.member) } else { self.member.clone() }
    }

    pub fn is_over(&self) -> bool {
        matches!(self.phase, SwitchPhase::Done | SwitchPhase::Failed)
    }

    /// A stored status may also say so as `Done` with a message.
    pub fn has_failed(&self) -> bool {
        self.phase == SwitchPhase::Failed || (self.phase == SwitchPhase::Done && !self.message.is_empty())
    }
}

/// A restore that a cluster has had, and will not take again.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct AppliedRestore {
    /// The restore's identity.
    pub id: String,
    /// The UID of the EtcdRestore that applied it.
    pub uid: String,
    /// Whether it ended without running. It must not run either if its object is created again.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub abandoned: bool,
    /// Whether it wrote some keys into the running cluster.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub keys: bool,
}
