//! The backups at a schedule's path, read from their manifests.

use std::collections::HashMap;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::{Archive, Manifest, Moment, Replay, names};

/// What a restore downloads and replays. It always gives the same data.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ResolvedPoint {
    /// `<bucket>/<key>` of the snapshot.
    pub path: String,
    /// Its size once decoded.
    pub size: Option<u64>,
    pub etcd_version: Option<String>,
    /// When the snapshot began.
    pub taken_at: Timestamp,
    /// As [`Origin::known_recipients`](crate::Origin::known_recipients).
    pub recipients: Option<Vec<String>>,
    /// The highest revision that the store shows its cluster to have reached.
    pub highest_revision: i64,
    /// Whether the snapshot was taken without quorum.
    pub possibly_stale: bool,
    pub replay: Option<Replay>,
    /// The last moment that is known to have the snapshot's users, roles and passwords, if the point is later.
    pub users_changed_after: Option<Moment>,
    /// For the latest point: where it is, and the ID of its cluster.
    pub latest: Option<(Moment, String)>,
}

pub(super) struct Entry {
    /// In seconds.
    pub slot: i64,
    /// The schedule's `<namespace>/<name>`.
    pub owner: String,
    pub manifest: Manifest,
}

impl Archive {
    pub(super) fn chain_folder(&self, entry: &Entry) -> Option<String> {
        Some(names::chain(&self.location.key, &entry.owner, entry.manifest.origin.chain.as_ref()?))
    }

    /// The last point that the log can restore from this snapshot.
    pub(super) fn log_end(
        &self,
        entry: &Entry,
        all: &[Entry],
        extents: &HashMap<String, Option<(i64, Moment)>>,
    ) -> Option<Moment> {
        let origin = &entry.manifest.origin;
        let mut end = origin.log_end(*extents.get(&self.chain_folder(entry)?)?)?;
        // An idle cluster writes no segments, but its later snapshots show that nothing had changed by their time.
        let siblings =
            all.iter().filter(|other| other.owner == entry.owner && other.manifest.origin.chain == origin.chain);
        let unchanged = siblings
            .filter_map(|other| other.manifest.origin.at_most)
            .filter(|at_most| at_most.revision <= end.revision);
        end.time = unchanged.map(|at_most| at_most.time).fold(end.time, Timestamp::max);
        Some(end)
    }

    pub(super) fn path(&self) -> String {
        self.store.show(&self.location.key)
    }
}
