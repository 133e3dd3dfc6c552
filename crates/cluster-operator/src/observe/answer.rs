//! What the members said.

use quorate_core::api::{ClusterId, EtcdVersion, MemberId};

use super::secrets::Password;

/// What one etcd process said.
#[derive(Clone, Debug)]
pub struct Answer {
    pub cluster_id: ClusterId,
    pub member_id: MemberId,
    pub version: EtcdVersion,
    pub db_size: i64,
    pub db_size_in_use: i64,
    pub is_leader: bool,
    pub is_learner: bool,
    pub applied_index: u64,
    pub alarms: Vec<Alarm>,
    /// The password that it accepted, or `None` if it asked for none.
    pub login: Option<Password>,
    /// Asked for only under a CORRUPT alarm, and of a seed.
    pub hash: Option<DataHash>,
    /// The minor version of the cluster as a whole. Asked for only while the spec names another than this member's.
    pub cluster_minor: Option<u64>,
    /// The minor version of its data's format, from etcd 3.6 on.
    pub storage_minor: Option<u64>,
    pub downgrading: bool,
    /// For a learner, the name in its peer URL, if that is in a domain where it does not resolve.
    pub unresolved: Option<String>,
    /// The members that it last knew of. Asked for only without quorum, until an adopted cluster's ID is known.
    pub last_known: Vec<EtcdMember>,
    /// A linearizable read and the member list after it. A learner serves neither.
    pub quorum: Result<Quorum, String>,
}

impl Answer {
    pub fn new(cluster_id: ClusterId, member_id: MemberId, quorum: Result<Quorum, String>) -> Self {
        Self {
            cluster_id,
            member_id,
            version: EtcdVersion::default(),
            db_size: 0,
            db_size_in_use: 0,
            is_leader: false,
            is_learner: false,
            applied_index: 0,
            alarms: Vec::new(),
            login: None,
            hash: None,
            cluster_minor: None,
            storage_minor: None,
            downgrading: false,
            unresolved: None,
            last_known: Vec::new(),
            quorum,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Alarm {
    pub kind: AlarmKind,
    pub member: MemberId,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AlarmKind {
    NoSpace,
    Corrupt,
}

impl AlarmKind {
    /// As etcd spells it.
    pub fn name(self) -> &'static str {
        match self {
            Self::NoSpace => "NOSPACE",
            Self::Corrupt => "CORRUPT",
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DataHash {
    pub revision: i64,
    pub compacted: i64,
    pub hash: u32,
}

#[derive(Clone, Debug)]
pub struct Quorum {
    pub revision: i64,
    /// Under NOSPACE, whether there are older revisions to compact.
    pub has_history: bool,
    pub members: Vec<EtcdMember>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct EtcdMember {
    pub id: MemberId,
    pub name: String,
    pub peer_url: String,
    /// Ours have only one.
    pub more_peer_urls: Vec<String>,
    pub client_urls: Vec<String>,
    pub is_learner: bool,
    /// It has published its client URL through raft, so it has a log.
    pub started: bool,
}

/// How far a member has applied its log.
#[derive(Clone, Copy, Debug)]
pub struct Position {
    pub member_id: MemberId,
    pub applied_index: u64,
}
