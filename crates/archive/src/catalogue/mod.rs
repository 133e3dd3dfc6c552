//! Finds, from the bucket alone, how to restore a schedule's data as it was at some point.

mod entry;
mod history;
mod listing;
mod window;

use std::collections::HashMap;

use entry::Entry;
pub use entry::Recipe;
use history::lost_by_schedule;
pub use listing::{Listed, Listing, Prefix, Window};
use window::Span;

use crate::{
    Archive, Chain, Error, Manifest, Moment, Point, Replay,
    manifest::{RECENT, read_last},
    names,
};

impl Archive {
    /// Finds the snapshot and the part of the log that restore `point`. The archive must be at a schedule's path.
    /// `owner` is the schedule's namespace and name; without it, every schedule at this path is considered.
    pub async fn resolve(&self, owner: Option<(&str, &str)>, point: Point) -> Result<Recipe, Error> {
        let entries = self.entries(owner, point == Point::Latest).await?;
        let Some(newest) = entries.last() else { return self.newest_without_manifest(point).await };
        if point == Point::Latest {
            self.check_one_history(&entries).await?;
            self.check_not_below_older_objects(newest).await?;
        }
        // The chain's end is read for the newest backup too, to know the highest revision.
        let newest_good = entries.iter().rposition(|entry| !entry.manifest.origin.possibly_stale);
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
            |index: usize| entries[index].manifest.origin.highest().max(ends[index].map_or(0, |end| end.revision));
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
                (manifest.origin.revision, manifest.origin.at_most.map(|at_most| at_most.revision));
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

    /// Returns `chosen`, or if its snapshot was deleted, the newest earlier one whose chain reaches the same revision.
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
}

#[cfg(test)]
mod tests;
