//! Tells the histories under one path apart. A history is one etcd cluster's, for as long as its revision only rose.

use std::collections::HashMap;

use jiff::Timestamp;
use serde::Serialize;

use super::{entry::Entry, index::Index};
use crate::{Manifest, Moment, Origin};

/// A message names no more.
const MOST_NAMED: usize = 8;

/// What one schedule has stored of a history.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct History {
    /// The cluster's ID. After the cluster has started afresh under the same ID, `-2`, `-3` and so on follow it.
    pub id: String,
    /// `<namespace>/<name>`.
    pub schedule: String,
    #[serde(rename = "clusterID")]
    pub cluster_id: String,
    pub from: Moment,
    /// Its last snapshot. In a listing, the end of the change log after that.
    pub to: Moment,
    #[serde(skip)]
    pub first_slot: Timestamp,
    #[serde(skip)]
    pub last_slot: Timestamp,
}

/// The ID of each entry's history. Retention never deletes the backups from before a drop, so the IDs are stable.
pub(super) fn ids(entries: &[Entry]) -> Vec<String> {
    let mut clusters = HashMap::<&str, (usize, &Entry)>::new();
    let mut ids = Vec::new();
    for entry in entries {
        let origin = &entry.manifest.origin;
        let (number, last) = clusters.entry(&origin.cluster_id).or_insert((1, entry));
        // Two schedules may read their revisions in another order than that of their slots.
        let is_later = last.owner == entry.owner || last.manifest.origin.started_at < origin.started_at;
        if is_later && !origin.possibly_stale {
            *number += usize::from(origin.highest() < last.manifest.origin.revision);
            *last = entry;
        }
        ids.push(if *number == 1 { origin.cluster_id.clone() } else { format!("{}-{number}", origin.cluster_id) });
    }
    ids
}

/// In the order in which they began.
pub(super) fn of(entries: &[Entry]) -> Vec<History> {
    let (mut histories, mut positions) = (Vec::<History>::new(), HashMap::new());
    for (entry, id) in entries.iter().zip(ids(entries)) {
        let Manifest { origin: Origin { revision, started_at, cluster_id, .. }, .. } = &entry.manifest;
        let at = Moment { revision: *revision, time: *started_at };
        let slot = Timestamp::from_second(entry.slot).unwrap_or_default();
        let position = *positions.entry((id.clone(), &entry.owner)).or_insert(histories.len());
        match histories.get_mut(position) {
            Some(history) => (history.to, history.last_slot) = (at, slot),
            None => {
                let (schedule, cluster_id) = (entry.owner.clone(), cluster_id.clone());
                histories.push(History {
                    id,
                    schedule,
                    cluster_id,
                    from: at,
                    to: at,
                    first_slot: slot,
                    last_slot: slot,
                });
            }
        }
    }
    histories
}

/// For a message: those that were written to last.
pub(crate) fn describe(histories: &[History]) -> String {
    let mut recent: Vec<_> = histories.iter().collect();
    recent.sort_by_key(|history| std::cmp::Reverse(history.to.time));
    let words = |history: &&History| format!("{} (schedule {}, up to {})", history.id, history.schedule, history.to);
    let named: Vec<_> = recent.iter().take(MOST_NAMED).map(words).collect();
    if named.is_empty() { "none".to_owned() } else { named.join(", ") }
}

impl Index {
    /// Leaves only the slots within these histories.
    pub(super) fn narrow(&mut self, histories: &[History]) {
        for (owner, slots) in &mut self.schedules {
            let own = histories.iter().find(|history| history.schedule == *owner);
            let span = own.map(|history| history.first_slot.as_second()..=history.last_slot.as_second());
            slots.retain(|slot| span.as_ref().is_some_and(|span| span.contains(slot)));
        }
        (self.is_shared, self.inherited) = (true, None);
    }
}
