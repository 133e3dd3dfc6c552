//! Moving in: an EtcdCluster whose members join a running etcd that something else manages.

use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{EtcdCluster, EtcdVersion, MemberId, NAME_PATTERN};

/// Keeps a deleted EtcdCluster until its members have left the etcd that they joined.
pub const LEAVE_FINALIZER: &str = "etcd.database.coreos.com/leave-source";

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct JoinPolicy {
    /// Client URLs of the running etcd, as a pod in this namespace would dial them. One is enough.
    #[schemars(length(min = 1, max = 9))]
    pub endpoints: Vec<String>,
    /// A Secret with a client certificate for it: `tls.crt`, `tls.key` and `ca.crt`.
    #[serde(rename = "clientTLSSecret", skip_serializing_if = "Option::is_none")]
    #[schemars(regex(pattern = NAME_PATTERN), length(max = 253))]
    pub client_tls_secret: Option<String>,
    /// A Secret whose key `password` is the password of its user `root`.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(regex(pattern = NAME_PATTERN), length(max = 253))]
    pub auth_secret: Option<String>,
    /// Removes the other members, each once it has been stopped. Until then they are never touched.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub take_over: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct JoinStatus {
    /// `Joined` while the source has members, `Left` once ours have gone back out, and `Done` once only ours remain.
    pub phase: JoinPhase,
    /// The source's version when it was checked.
    pub version: EtcdVersion,
    /// The members that something else manages.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub members: Vec<SourceMemberStatus>,
    /// Why the first learner was taken out again. Another is tried after two minutes.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub refusal: Option<JoinRefusal>,
    /// The last member of ours that something else removed from etcd.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub last_removed: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum JoinPhase {
    Joined,
    Left,
    Done,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct SourceMemberStatus {
    /// Its name in etcd.
    pub name: String,
    /// Its ID in etcd.
    pub id: MemberId,
    /// The URLs at which its peers reach it.
    #[serde(rename = "peerURLs")]
    pub peer_urls: Vec<String>,
    /// The URL at which the operator asks it. Empty until it has started.
    #[serde(rename = "clientURL", default, skip_serializing_if = "String::is_empty")]
    pub client_url: String,
    /// Whether it is a learner.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub learner: bool,
    /// Whether it answered a linearizable read.
    #[serde(default)]
    pub healthy: bool,
    /// Since when it has not answered at all while the others had quorum.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub silent_since: Option<Timestamp>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct JoinRefusal {
    /// When it happened.
    pub time: Timestamp,
    /// The cause.
    pub message: String,
}

impl EtcdCluster {
    /// Whether its members are, or are about to be, in one etcd cluster with members that something else manages.
    pub fn is_joined(&self) -> bool {
        self.status.as_ref().and_then(|status| status.join.as_ref()).is_some_and(|join| join.phase == JoinPhase::Joined)
    }
}
