//! What this operator tells its container in a restore's pod, and hears back. It is private to one release.

use quorate_core::api::{ClusterId, KeysMode, Leases, PinnedReplay, Store};
use serde::{Deserialize, Serialize};

use crate::capacity::Capacity;

/// The volumes of the Secrets that a job reads.
pub mod secret {
    pub const STORE: &str = "store";
    pub const CA: &str = "store-ca";
    pub const KEYS: &str = "keys";
    pub const CLIENT_TLS: &str = "client-tls";
    pub const AUTH: &str = "auth";
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Job {
    pub source: Source,
    /// Empty for all keys.
    pub globs: Vec<String>,
    pub work: Work,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Source {
    Backup(Box<Backup>),
    /// With the revision that it must have reached, and the EtcdBackup that holds that.
    Member(Option<(i64, String)>),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Backup {
    /// At the snapshot's path.
    pub store: Store,
    pub ambient: bool,
    pub etag: Option<String>,
    /// Whether it has a manifest, and so was stored with etcd's checksum.
    pub has_manifest: bool,
    pub replay: Option<PinnedReplay>,
    pub scratch: Capacity,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Work {
    /// Write the database that a cluster starts from.
    Stage {
        leases: Leases,
        capacity: Option<Capacity>,
        drops_users: bool,
        /// The globs of which a drill must find a key each.
        expected: Vec<String>,
    },
    Keys(KeysJob),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct KeysJob {
    pub endpoints: Vec<String>,
    pub cluster_id: ClusterId,
    pub since: i64,
    pub mode: KeysMode,
    pub dry_run: bool,
    pub quota: Option<i64>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Progress {
    pub bytes: i64,
    /// Set while the change log is replayed.
    pub revision: Option<i64>,
}
