//! The status of an EtcdCluster. It is also the operator's only memory.

use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{
    AppliedRestore, ClusterId, Condition, EtcdSettings, EtcdVersion, Hibernation, JoinStatus, MemberId, PodPolicy,
    RecoveryStatus, RestoreProgress, Survivor, any_object,
};
use crate::schedule::Cursor;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[schemars(extend("default" = super::unobserved()))]
pub struct EtcdClusterStatus {
    /// `Creating` until the members first reach quorum, then `Running`. `Failed` while too much data is gone.
    #[serde(default)]
    pub phase: String,
    /// Why the phase is `Failed`.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub reason: String,
    /// Whether `spec.paused` has taken effect.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub control_paused: bool,
    /// `Available` is True while the cluster can commit a write. `Ready` says what the operator does or waits for.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub conditions: Vec<Condition>,
    /// The generation of the spec that this status describes, or -1 until an operator has seen the object.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub observed_generation: Option<i64>,
    /// The install that manages this object, as `<namespace>/<lease name>`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub managed_by: Option<String>,
    /// The number of members in etcd's membership, learners included.
    #[serde(default)]
    pub size: i32,
    /// The number of voters that answered a linearizable read.
    #[serde(default)]
    pub healthy: i32,
    /// The label selector of the members' pods.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub selector: String,
    /// The name of the client Service.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub service_name: String,
    /// The port of the client Service.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub client_port: Option<i32>,
    /// The cluster's members.
    #[serde(default)]
    pub members: Members,
    /// The version that every member last ran.
    #[serde(default)]
    pub current_version: EtcdVersion,
    /// The version being rolled out, if any.
    #[serde(default)]
    pub target_version: EtcdVersion,
    /// The versions that are still to come on the way to `spec.version`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub upgrade: Option<UpgradeStatus>,
    /// Set while `spec.size` is 0, and until the members are back.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub hibernation: Option<Hibernation>,
    /// How far `spec.bootstrap.join` has come.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub join: Option<JoinStatus>,
    /// While an upgrade to 3.6 or 3.7 is prepared: the raft index that every member must have a snapshot past.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub upgrade_log_index: Option<i64>,
    /// etcd's ID for this cluster. Only a restore changes it.
    #[serde(rename = "clusterID", skip_serializing_if = "Option::is_none")]
    pub cluster_id: Option<ClusterId>,
    /// The highest revision seen.
    #[serde(default)]
    pub revision: i64,
    /// Whether the cluster has answered below `revision`, and so has lost data. Only a restore clears it.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub revision_dropped: bool,
    /// When `revision` or a member's `dbSize` was last updated. That happens at most once a minute.
    #[serde(rename = "figuresTime", skip_serializing_if = "Option::is_none")]
    pub measured_at: Option<Timestamp>,
    /// The token that the first members start with. It is dropped, for good, once they reach quorum.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub bootstrap_token: Option<String>,
    /// Whether the cluster has no members yet, because `spec.bootstrap.restore` has it wait for an EtcdRestore.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub awaiting_restore: bool,
    /// Whether the cluster was taken over from coreos/etcd-operator. Its history is then compacted only on request.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub adopted: bool,
    /// What the fields that the spec leaves unset mean for this cluster. A new operator does not change them.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub defaults: Option<ClusterDefaults>,
    /// Whether clients have yet to be admitted to new or restored data. That waits for `auth` and the NetworkPolicy.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub awaiting_admission: bool,
    /// The settings that members run, oldest first. A lost pod comes back with its own, whatever the spec says by then.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub settings: Vec<SettingsRecord>,
    /// The certificates that the members have.
    #[serde(rename = "TLS", skip_serializing_if = "Option::is_none")]
    pub tls: Option<TlsStatus>,
    /// While authentication is on, the operator's Secret whose key `password` is root's present one.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub auth_secret: Option<String>,
    /// The users for which the operator keeps a Secret `<cluster>-user-<name>`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub users: Vec<String>,
    /// The encrypted Secrets that `spec.recovery` asks for.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub recovery: Option<RecoveryStatus>,
    /// The member that is being defragmented, or is about to be. Backups keep away from it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub defragmentation: Option<Defragmentation>,
    /// How far `spec.defragment` has come.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub defragment_schedule: Option<Cursor>,
    /// Whether the member behind the present CORRUPT alarm has been found.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub corruption_explained: bool,
    /// The member that an EtcdRestore with `fromMember` has asked for.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub survivor: Option<Survivor>,
    /// Volume claims that no member uses any more. They are kept until you delete them.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub retired_volumes: Vec<String>,
    /// The restore that this cluster is taking, or took last.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub restore: Option<RestoreProgress>,
    /// The restores that this cluster has taken.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub applied_restores: Vec<AppliedRestore>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct UpgradeStatus {
    /// The versions, in their order.
    pub plan: Vec<EtcdVersion>,
    /// The next minor version waits for a backup that began at or after this time. Schedules take one when they see it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub backup_after: Option<Timestamp>,
}

/// They are resolved when a cluster is created. One that was adopted, or already ran, has what it ran with.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct ClusterDefaults {
    /// Whether members have no volumes unless the spec asks for them.
    pub ephemeral: bool,
    /// Whether the cluster gets a NetworkPolicy unless it has TLS for both clients and peers.
    pub network_policy: bool,
    /// The quota in bytes, which follows the size of the volumes. If absent, it is etcd's 2Gi.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub quota: Option<i64>,
    /// Whether tokens are JWT unless `spec.auth.tokens` says otherwise.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub jwt: bool,
    /// Whether history is compacted only on request, as in a cluster that joined another etcd.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub keeps_history: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Members {
    /// Members that are healthy and in the client Service.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub ready: Vec<String>,
    /// All other members.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub unready: Vec<String>,
    /// Each member in full.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub details: Vec<MemberStatus>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct MemberStatus {
    /// The name of the member, of its pod and of its volume claim. It is never used again.
    pub name: String,
    /// etcd's ID for the member, while it is in the membership.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub id: Option<MemberId>,
    /// `Joining`, `Promoting` and `Leaving` are recorded before the call to etcd, and any operator finishes them.
    pub state: MemberState,
    /// Why the member is leaving.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub departure: Option<Departure>,
    /// The member's role in raft, if it answered.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub role: Option<MemberRole>,
    /// Whether it answered the last probe: a linearizable read, or Status for a learner.
    #[serde(default)]
    pub healthy: bool,
    /// What is wrong with an unhealthy member.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub problem: String,
    /// Since when it has been unhealthy while the others had quorum.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub failing_since: Option<Timestamp>,
    /// The etcd version that it last reported.
    #[serde(default, skip_serializing_if = "EtcdVersion::is_empty")]
    pub version: EtcdVersion,
    /// The size of its database in bytes.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub db_size: Option<i64>,
    /// Its last defragmentation.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub defragmented: Option<Defragmented>,
    /// The node that its pod runs on, or last did.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub node: Option<String>,
    /// The URL at which its peers reach it.
    #[serde(rename = "peerURL")]
    pub peer_url: String,
    /// Whether its data is on a volume.
    #[serde(default)]
    pub has_volume: bool,
    /// Whether it has ever held data. From then on it is never started blank.
    #[serde(default)]
    pub started: bool,
    /// The hash of the entry in `settings` that it is to run.
    pub settings: String,
    /// The hash of the settings that it was last healthy with. A failure under any others is blamed on the spec.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub healthy_on: Option<String>,
    /// The hash of new settings that it kept exiting on, once it is tried on the earlier ones to find the cause.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub failed_on: Option<String>,
}

impl MemberStatus {
    /// Whether status shows it as a voter, and so as one that a client may dial.
    pub fn takes_clients(&self) -> bool {
        matches!(self.state, MemberState::Active | MemberState::Leaving) && self.role != Some(MemberRole::Learner)
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum MemberState {
    Joining,
    Promoting,
    #[default]
    Active,
    Leaving,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum MemberRole {
    Leader,
    Follower,
    Learner,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum Departure {
    Surplus,
    Abandoned,
    DataLost,
    Corrupt,
    Failed,
    RemovedByOthers,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct SettingsRecord {
    /// Identifies these settings, here and on pods.
    pub hash: String,
    /// Whether a member has been healthy with them.
    #[serde(default)]
    pub proven: bool,
    /// Whether only pods of coreos/etcd-operator vouch for them. It did not apply every edit, so they may not work.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub presumed: bool,
    /// A copy of the parts of the spec that shape a pod.
    // The spec's schema has checked these values already, and a second copy would double the CRD.
    #[schemars(schema_with = "any_object")]
    pub value: MemberSettings,
}

/// What the user asked of a member's pod.
// Its JSON is hashed, so a new field must be left out when unset, or an operator upgrade would restart every member.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct MemberSettings {
    pub version: EtcdVersion,
    pub image: String,
    #[serde(default)]
    pub pod: PodPolicy,
    #[serde(default)]
    pub etcd: EtcdSettings,
    #[serde(default, rename = "TLS")]
    pub tls: TlsSettings,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub tokens: Option<TokenSettings>,
}

/// JWT tokens.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct TokenSettings {
    /// A hash of the public key. etcd reads the key only at start.
    pub key: String,
    pub seconds: u64,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct TlsSettings {
    pub peers: bool,
    pub clients: bool,
    /// The IDs of the CAs that it trusts, joined by `-`.
    pub trust: String,
    /// Whether clients are not asked for a certificate.
    #[serde(default, rename = "serverOnly", skip_serializing_if = "std::ops::Not::not")]
    pub server_only: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct TlsStatus {
    /// The operator's Secret with a client certificate that the members accept now.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub operator_secret: Option<String>,
    /// Identifies the CAs that signed the certificates in use.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub authority: String,
    /// When the first of the certificates expires.
    pub certificates_expire: Timestamp,
    /// When the cluster's own CAs expire.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ca_expires: Option<Timestamp>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Defragmentation {
    /// The member's name.
    pub member: String,
    /// The member's ID.
    #[serde(rename = "memberID")]
    pub member_id: MemberId,
    /// The size of its database before.
    pub db_size: i64,
    /// How often etcd has been asked.
    pub calls: i32,
    /// Whether the member is kept out of the client Service. It stays in while it waits for its turn.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub out_of_service: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Defragmented {
    /// When it ended.
    pub time: Timestamp,
    /// The cluster's revision then.
    pub revision: i64,
    /// Whether it won any space.
    pub shrank: bool,
}
