//! Finds, from the bucket alone, how to restore a schedule's data as it was at some point.

mod history;
mod listing;
mod window;

use std::{collections::HashMap, fmt};

use history::lost_by_schedule;
use jiff::Timestamp;
pub use listing::{Listed, Listing, Prefix, Window};
use serde::{Deserialize, Serialize};
use window::Span;

use crate::{
    Archive, Chain, Error, Manifest, Moment, Replay,
    location::file_name,
    manifest::{RECENT, read_last},
    names,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Point {
    /// The newest snapshot, and all of the change log after it.
    Latest,
    Revision(i64),
    /// The last revision that had been seen by then.
    Time(Timestamp),
}

impl fmt::Display for Point {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Latest => write!(f, "the latest point"),
            Self::Revision(revision) => write!(f, "revision {revision}"),
            Self::Time(time) => write!(f, "{time}"),
        }
    }
}

/// What to download and replay. Following it gives the same data each time.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Recipe {
    /// `<bucket>/<key>` of the snapshot.
    pub path: String,
    /// Its size once decoded.
    pub size: Option<u64>,
    pub etcd_version: Option<String>,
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

struct Entry {
    /// The schedule's `<namespace>/<name>`.
    owner: String,
    manifest: Manifest,
}

impl Archive {
    /// For an archive at a schedule's path. `owner` is its namespace and name; without one, any schedule's will do.
    pub async fn resolve(&self, owner: Option<(&str, &str)>, point: Point) -> Result<Recipe, Error> {
        let entries = self.entries(owner, point == Point::Latest).await?;
        let Some(newest) = entries.last() else { return self.newest_without_manifest(point).await };
        if point == Point::Latest {
            self.check_one_history(&entries).await?;
            self.check_not_below_older_objects(newest).await?;
        }
        // The chain's end is read for the newest backup too, to know the highest revision.
        let newest_good = entries.iter().rposition(|it| !it.manifest.origin.possibly_stale);
        let mut extents = HashMap::new();
        for (index, entry) in entries.iter().enumerate() {
            if let Some(folder) = self.chain_folder(entry)
                && (point != Point::Latest || Some(index) == newest_good)
                && !extents.contains_key(&folder)
            {
                extents.insert(folder.clone(), Chain::new(self.store.clone(), folder).extent().await?);
            }
        }
        let ends: Vec<_> = entries.iter().map(|entry| self.log_end(entry, &entries, &extents)).collect();
        let reach =
            |index: usize| entries[index].manifest.origin.highest().max(ends[index].map_or(0, |it| it.revision));
        let chosen = match point {
            Point::Latest => {
                // A stale member may be behind an earlier backup, or behind another stale one.
                (newest_good.unwrap_or(0)..entries.len()).rev().max_by_key(|&index| reach(index)).unwrap_or(0)
            }
            _ => self.locate(&entries, &ends, point)?,
        };
        let chosen = self.present_base(&entries, &ends, chosen).await;
        let Entry { manifest, .. } = &entries[chosen];
        if let Some(folder) = self.chain_folder(&entries[chosen]).filter(|_| point == Point::Latest)
            && extents.get(&folder).copied().flatten().is_some_and(|(first, _)| first - 1 > manifest.origin.revision)
        {
            let problem = format!("lacks revision {}", manifest.origin.revision.saturating_add(1));
            return Err(Error::Damaged { path: self.store.show(&folder), problem });
        }
        let replay = self.chain_folder(&entries[chosen]).zip(ends[chosen]).map(|(folder, end)| {
            let (revision, time) = match point {
                Point::Latest => (end.revision, None),
                Point::Revision(revision) => (revision, None),
                Point::Time(time) => (end.revision, Some(time)),
            };
            let (base_at_least, base_at_most) =
                (manifest.origin.revision, manifest.origin.at_most.map(|it| it.revision));
            Replay { folder, revision, time, base_at_least, base_at_most }
        });
        let origin = &manifest.origin;
        let end = ends[chosen].unwrap_or(Moment { revision: origin.revision, time: origin.started_at });
        let users_changed_after = match self.chain_folder(&entries[chosen]) {
            Some(folder) => Chain::new(self.store.clone(), folder).users_changed_before(point, origin, end).await?,
            None => None,
        };
        Ok(Recipe {
            users_changed_after,
            latest: (point == Point::Latest).then(|| (end, origin.cluster_id.clone())),
            path: self.store.show(&names::snapshot(&self.location.key, &manifest.origin)),
            size: manifest.snapshot_size(),
            etcd_version: Some(manifest.origin.etcd_version.clone()),
            highest_revision: (0..entries.len()).map(reach).max().unwrap_or(0),
            possibly_stale: manifest.origin.possibly_stale,
            replay: replay.filter(|replay| replay.revision > manifest.origin.revision),
        })
    }

    /// If the snapshot of `chosen` has gone, the newest earlier one from which the same chain reaches as far.
    async fn present_base(&self, entries: &[Entry], ends: &[Option<Moment>], chosen: usize) -> usize {
        let Some(end) = ends[chosen] else { return chosen };
        let folder = self.chain_folder(&entries[chosen]);
        let reaches_as_far = |&index: &usize| {
            self.chain_folder(&entries[index]) == folder && ends[index].is_some_and(|own| own.revision >= end.revision)
        };
        let candidates: Vec<_> = (0..=chosen).rev().filter(reaches_as_far).collect();
        for index in candidates {
            let key = names::snapshot(&self.location.key, &entries[index].manifest.origin);
            // The download reports any other trouble.
            if !matches!(self.store.head(&key).await, Ok(None)) {
                return index;
            }
        }
        chosen
    }

    /// If this path names a scheduled backup, the highest revision in the recent manifests of its siblings.
    pub async fn highest_sibling_revision(&self) -> Result<Option<i64>, Error> {
        let Some((key, _)) = names::parse_snapshot(self.location.object()?) else { return Ok(None) };
        let keys = self.manifest_keys(&names::manifests(key)).await?;
        let manifests = read_last(&self.store, keys, RECENT).await.into_iter().filter_map(|(_, read)| read.ok()?);
        Ok(manifests.map(|manifest| manifest.origin.highest()).max())
    }

    /// In the order of their slots.
    async fn manifest_keys(&self, folder: &str) -> Result<Vec<String>, Error> {
        let mut keys = self.store.list(folder).await?;
        keys.retain(|key| key.ends_with(".json"));
        keys.sort_by(|a, b| file_name(a).cmp(file_name(b)));
        Ok(keys)
    }

    /// Oldest first. A damaged manifest is passed over, unless it is the newest and that one is needed.
    async fn entries(&self, owner: Option<(&str, &str)>, needs_newest: bool) -> Result<Vec<Entry>, Error> {
        let root = names::manifests(&self.location.key);
        let folder = owner.map_or_else(|| root.clone(), |(namespace, name)| format!("{root}/{namespace}/{name}"));
        let keys = self.manifest_keys(&folder).await?;
        let (newest, mut entries) = (keys.last().cloned(), Vec::new());
        for (key, read) in read_last(&self.store, keys, usize::MAX).await {
            let owner = key.get(root.len() + 1..).and_then(|rest| rest.rsplit_once('/')).unwrap_or_default().0;
            match read {
                Ok(manifest) => entries.extend(manifest.map(|manifest| Entry { owner: owner.to_owned(), manifest })),
                Err(error @ Error::Manifest { .. }) if !needs_newest || Some(&key) != newest.as_ref() => {
                    tracing::warn!(%error, "passing over an older backup");
                }
                Err(error) => return Err(error),
            }
        }
        Ok(entries)
    }

    fn chain_folder(&self, entry: &Entry) -> Option<String> {
        Some(format!("{}/{}", names::log(&self.location.key, &entry.owner), entry.manifest.origin.chain.as_ref()?))
    }

    /// How far the log carries on from a snapshot.
    fn log_end(
        &self,
        entry: &Entry,
        all: &[Entry],
        extents: &HashMap<String, Option<(i64, Moment)>>,
    ) -> Option<Moment> {
        let origin = &entry.manifest.origin;
        let mut end = origin.log_end(*extents.get(&self.chain_folder(entry)?)?)?;
        // An idle cluster writes no segments, but its later snapshots show that nothing had changed by their time.
        let siblings = all.iter().filter(|it| it.owner == entry.owner && it.manifest.origin.chain == origin.chain);
        let unchanged = siblings.filter_map(|it| it.manifest.origin.at_most).filter(|it| it.revision <= end.revision);
        end.time = unchanged.map(|it| it.time).fold(end.time, Timestamp::max);
        Some(end)
    }

    fn locate(&self, entries: &[Entry], ends: &[Option<Moment>], point: Point) -> Result<usize, Error> {
        let span = |(index, Entry { manifest: Manifest { origin, .. }, .. }): (usize, &'_ Entry)| {
            let from = origin.at_most?;
            Some((index, from, from.revision == origin.revision))
        };
        let known: Vec<_> = entries.iter().enumerate().filter_map(span).collect();
        let lost = lost_by_schedule(entries);
        let spans = known.iter().map(|&(index, from, is_exact)| Span {
            cluster: &entries[index].manifest.origin.cluster_id,
            is_lost: lost[index],
            from,
            to: ends[index],
            is_exact,
        });
        let found = window::locate(&spans.collect::<Vec<_>>(), point);
        found.map(|position| known[position].0).map_err(|problem| Error::Unreachable { path: self.path(), problem })
    }

    fn path(&self) -> String {
        self.store.show(&self.location.key)
    }
}

#[cfg(test)]
mod tests;
