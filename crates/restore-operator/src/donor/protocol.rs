//! What the operator and its containers in a donor's pod agree on: paths, ports, the job, and its result.

use quorate_core::{
    api::{EtcdVersion, Store},
    reason::Finding,
};
use serde::{Deserialize, Serialize};

use super::capacity::Capacity;

pub const CLIENT_PORT: u16 = 2379;
/// Where our containers serve their [`DonorProgress`].
pub const PROGRESS_PORT: u16 = 2381;

/// The pod's volumes, and where containers see them.
pub mod mount {
    pub const WORK: &str = "work";
    pub const TLS: &str = "tls";
    pub const STORE: &str = "store";
    pub const CA: &str = "store-ca";
    pub const KEYS: &str = "keys";
    pub const SURVIVOR: &str = "survivor";

    pub fn path(volume: &str) -> String {
        format!("/var/donor/{volume}")
    }

    pub fn snapshot() -> String {
        format!("{}/snapshot.db", path(WORK))
    }

    pub fn data_dir() -> String {
        format!("{}/data", path(WORK))
    }
}

/// The one argument of the `donor` subcommand, as JSON. It is private to one release.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Job {
    /// Download a snapshot. Check that it has `sha256`, if that is set, and that etcd `version` can read it.
    Fetch { object: Object, capacity: Capacity, version: EtcdVersion, sha256: Option<String> },
    /// Copy a stopped member's data.
    Copy,
    /// Beside etcd: keep its leases alive, and replay the change log into it.
    Attend { host: String, log: Option<Log> },
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Object {
    pub store: Store,
    pub ambient: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Log {
    pub schedule: Object,
    pub replay: serde_json::Value,
    pub capacity: Capacity,
}

/// The container's termination message. A pod may outlive the operator that made it, so only add to this.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Outcome {
    Fetched(Fetched),
    Failed(Finding),
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Fetched {
    pub size: i64,
    pub sha256: String,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct DonorProgress {
    pub bytes: Option<i64>,
    pub revision: Option<i64>,
    /// After a replay, the number of leases whose TTL the log did not have.
    #[serde(default)]
    pub unknown_ttls: usize,
}
