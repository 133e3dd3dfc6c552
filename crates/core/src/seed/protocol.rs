//! What a seed's containers and the operators agree on.

use serde::{Deserialize, Serialize};

use crate::{
    api::{EtcdVersion, KeysResult, StagedSnapshot},
    reason::Finding,
};

/// The containers, in the order in which they start.
pub mod container {
    /// Copies a survivor's files.
    pub const COPY: &str = "copy";
    /// Stock etcd, which applies the write-ahead log in that copy.
    pub const REPLAY: &str = "replay-wal";
    /// Runs the offered job.
    pub const FETCH: &str = "fetch";
    /// The stock restore tool.
    pub const RESTORE: &str = "restore-snapshot";
    /// Stock etcd, on the restored data.
    pub const PROOF: &str = "proof";
    /// Compares its answers with what `FETCH` wrote.
    pub const PROVE: &str = "prove";
}

pub mod port {
    /// Where our containers tell how far they are. A cluster's NetworkPolicy leaves it open.
    pub const PROGRESS: u16 = 2381;
    /// The client, peer and metrics ports of an etcd that listens only inside the pod.
    pub const PROOF: [u16; 3] = [12379, 12380, 12381];
    pub const REPLAY: [u16; 3] = [22379, 22380, 22381];
}

pub mod volume {
    pub const SCRATCH: &str = "scratch";
    pub const SURVIVOR: &str = "survivor";
    /// Root's password, and the member that it was recorded for.
    pub const ROOT: &str = "root";
    pub const ROOT_FILES: [&str; 2] = ["restored-password", "restored-member"];

    /// The files in `SCRATCH`.
    pub const DATABASE: &str = "snapshot.db";
    pub const SURVIVOR_COPY: &str = "survivor";
    pub const NO_DNS: &str = "resolv.conf";

    pub fn path(volume: &str) -> String {
        format!("/var/seed/{volume}")
    }

    pub fn scratch(file: &str) -> String {
        format!("{}/{file}", path(SCRATCH))
    }
}

/// What the operator that runs a seed asks of the offered job. The two may be of different releases.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Request {
    /// The etcd that must be able to read the data.
    pub version: EtcdVersion,
    /// The least revision at which the data is to start.
    pub revision: i64,
    /// The member that receives it. Empty for a drill, which leaves root's password as it is.
    pub member: String,
    /// The seconds for which an ended lease must keep its keys.
    pub least_ttl: i64,
}

/// The termination message of one of our containers. A pod may outlive the operator that made it, so only add to this.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Outcome {
    Copied,
    Staged(StagedSnapshot),
    Keys(Box<KeysResult>),
    Failed(Finding),
}
