//! Finds, from the bucket alone, how to restore a schedule's data as it was at some point.

mod anchors;
mod entry;
mod histories;
mod history;
mod index;
mod listing;
mod sample;
mod window;

use std::collections::{BTreeSet, HashMap};

use entry::Entry;
pub use entry::ResolvedPoint;
use futures::{StreamExt, TryStreamExt};
pub use histories::History;
use history::lost_by_schedule;
use index::Index;
pub use listing::{Listed, Listing, Prefix, Window};
use sample::Sample;
use window::Span;

use crate::{
    Archive, Chain, Error, Manifest, Moment, Point, Replay,
    location::file_name,
    manifest::{RECENT, read_each},
    names,
};

/// How many manifests are read on either side of an anchor: first, and if none of those leads to the point.
const NEAR: usize = 4;
const FAR: usize = 64;

impl Archive {
    /// Finds the snapshot and the part of the log that restore `point`. The archive must be at a schedule's path.
    /// `owner` is the schedule's namespace and name; without it, every schedule at this path is considered.
    pub async fn resolve(&self, owner: Option<(&str, &str)>, point: Point) -> Result<ResolvedPoint, Error> {
        self.resolve_among(owner, None, point).await
    }

    /// Like [`resolve`](Self::resolve), within one [`History`]. If `owner` has none of it, any schedule's will do.
    pub async fn resolve_among(
        &self,
        owner: Option<(&str, &str)>,
        history: Option<&str>,
        point: Point,
    ) -> Result<ResolvedPoint, Error> {
        let owner = owner.map(|(namespace, name)| format!("{namespace}/{name}"));
        let mut index = self.index(owner.as_deref()).await?;
        let Some(id) = history else { return self.resolve_by(&index, None, point).await };
        let mut all = self.histories(&index).await?;
        if owner.is_some() && all.iter().all(|history| history.id != id) {
            index = self.index(None).await?;
            all = self.histories(&index).await?;
        }
        let chosen: Vec<_> = all.iter().filter(|history| history.id == id).cloned().collect();
        let Some(History { cluster_id, .. }) = chosen.first() else {
            return Err(Error::NoHistory {
                path: self.path(),
                id: id.to_owned(),
                histories: histories::describe(&all),
            });
        };
        index.narrow(&chosen);
        let resolved = self.resolve_by(&index, Some(cluster_id), point).await?;
        // Clients may have seen the revisions of this schedule's other histories.
        let related = all.iter().filter(|other| chosen.iter().any(|history| history.schedule == other.schedule));
        let highest_revision = related.map(|other| other.to.revision).fold(resolved.highest_revision, i64::max);
        Ok(ResolvedPoint { highest_revision, ..resolved })
    }

    /// A sample has the first and the last backup of each history.
    async fn histories(&self, index: &Index) -> Result<Vec<History>, Error> {
        Ok(histories::of(&self.sample(index, Point::Revision(i64::MAX), NEAR).await?.entries))
    }

    /// The manifest and the history of a snapshot at this schedule's path, if it has a manifest.
    pub async fn provenance(&self, snapshot: &str) -> Result<Option<(Manifest, History)>, Error> {
        let Some((_, at)) = names::parse_snapshot(snapshot) else { return Ok(None) };
        let index = self.index(None).await?;
        let entries = self.sample(&index, Point::Time(at.time), NEAR).await?.entries;
        let found = entries
            .iter()
            .zip(histories::ids(&entries))
            .find(|(entry, _)| entry.manifest.object == file_name(snapshot));
        Ok(found.and_then(|(entry, id)| {
            let is_its = |history: &History| history.id == id && history.schedule == entry.owner;
            Some((entry.manifest.clone(), histories::of(&entries).into_iter().find(is_its)?))
        }))
    }

    async fn resolve_by(&self, index: &Index, cluster_id: Option<&str>, point: Point) -> Result<ResolvedPoint, Error> {
        match self.resolve_in(self.sample(index, point, NEAR).await?.of_cluster(cluster_id), point).await {
            Err(Error::Unreachable { is_after_end: false, .. }) => {
                self.resolve_in(self.sample(index, point, FAR).await?.of_cluster(cluster_id), point).await
            }
            outcome => outcome,
        }
    }

    async fn resolve_in(&self, mut sample: Sample<'_>, point: Point) -> Result<ResolvedPoint, Error> {
        let index = sample.index;
        // Only with one schedule is it known whose snapshots the names are.
        let own_names = index.snapshots.as_deref().filter(|_| !index.is_shared).unwrap_or_default();
        let newest_good = sample.entries.iter().rposition(|entry| !entry.manifest.origin.possibly_stale);
        if point == Point::Latest || sample.entries.is_empty() {
            sample.require_since(newest_good.map_or(i64::MIN, |good| sample.entries[good].slot))?;
        }
        // Only its manifest tells whether such a backup holds data that the cluster has lost.
        for name in anchors::before_losses(own_names) {
            if point == Point::Latest || matches!(point, Point::Revision(revision) if revision <= name.revision) {
                sample.require_by(name.second, 1)?;
            }
        }
        if sample.entries.is_empty() {
            return self.newest_without_manifest(index, point);
        }
        if point == Point::Latest {
            self.check_one_history(&sample.entries).await?;
            self.check_not_below_older_objects(index, &sample.entries).await?;
        }
        // The chain's end is read for the newest backup too, to know the highest revision.
        let (mut extents, mut unreadable) = (HashMap::new(), HashMap::new());
        for (position, entry) in sample.entries.iter().enumerate() {
            if let Some(folder) = self.chain_folder(entry)
                && (point != Point::Latest || Some(position) == newest_good)
                && !extents.contains_key(&folder)
                && !unreadable.contains_key(&folder)
            {
                match Chain::new(self.store.clone(), folder.clone()).extent().await {
                    Ok(extent) => drop(extents.insert(folder, extent)),
                    Err(error @ Error::Store { .. }) => return Err(error),
                    Err(error) if point == Point::Latest => return Err(error),
                    Err(error) => drop(unreadable.insert(folder, error)),
                }
            }
        }
        let ends: Vec<_> = sample.entries.iter().map(|entry| self.log_end(entry, &sample.entries, &extents)).collect();
        let entries = &sample.entries;
        let reach =
            |index: usize| entries[index].manifest.origin.highest().max(ends[index].map_or(0, |end| end.revision));
        let chosen = match point {
            Point::Latest => {
                // A stale member may be behind an earlier backup, or behind another stale one.
                (newest_good.unwrap_or(0)..entries.len()).rev().max_by_key(|&index| reach(index)).unwrap_or(0)
            }
            _ => match self.locate(entries, &ends, point) {
                Ok(chosen) => chosen,
                Err(miss) => return self.check_needed(sample, unreadable, point, miss.is_after_end()).and(Err(miss)),
            },
        };
        let chosen = self.present_base(entries, &ends, chosen).await;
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
        Ok(ResolvedPoint {
            users_changed_after,
            latest: (point == Point::Latest).then(|| (end, origin.cluster_id.clone())),
            path: self.store.show(&names::snapshot(&self.location.key, &manifest.origin)),
            size: manifest.snapshot_size(),
            taken_at: origin.started_at,
            recipients: origin.known_recipients(),
            etcd_version: Some(manifest.origin.etcd_version.clone()),
            highest_revision: (0..entries.len())
                .map(reach)
                .chain(own_names.iter().map(|name| name.revision))
                .max()
                .unwrap_or(0),
            possibly_stale: manifest.origin.possibly_stale,
            replay: replay.filter(|replay| replay.revision > manifest.origin.revision),
        })
    }

    /// For a point that what was read does not reach: fails with the manifest or the chain that might have.
    fn check_needed(
        &self,
        mut sample: Sample<'_>,
        mut unreadable: HashMap<String, Error>,
        point: Point,
        is_after_end: bool,
    ) -> Result<(), Error> {
        let Some(names) = &sample.index.snapshots else {
            sample.require_since(i64::MIN)?;
            return unreadable.into_values().next().map_or(Ok(()), Err);
        };
        // A snapshot may hold more than its name says, so the one before it may be the base.
        let count = if is_after_end { 1 } else { 2 };
        for base in anchors::bases(names, point) {
            for position in sample.require_by(base, count)? {
                let folder = self.chain_folder(&sample.entries[position]);
                folder.and_then(|folder| unreadable.remove(&folder)).map_or(Ok(()), Err)?;
            }
        }
        Ok(())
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
        let (mut listing, mut recent) = (self.store.objects(&names::manifests(key), None), BTreeSet::new());
        while let Some(object) = listing.try_next().await? {
            recent.extend(names::parse_manifest(key, &object.key).map(|(_, slot)| (slot, object.key.clone())));
            if recent.len() > RECENT {
                recent.pop_first();
            }
        }
        let read: Vec<_> = read_each(&self.store, recent.into_iter().map(|(_, key)| key).collect()).collect().await;
        Ok(read.into_iter().filter_map(|read| Some(read.ok()??.origin.highest())).max())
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
        let newest_good = entries.iter().rfind(|entry| !entry.manifest.origin.possibly_stale);
        let has_log = newest_good.is_some_and(|entry| entry.manifest.origin.chain.is_some());
        found.map(|position| known[position].0).map_err(|miss| Error::Unreachable {
            path: self.path(),
            problem: miss.problem,
            is_after_end: miss.is_after_all && has_log,
        })
    }
}

#[cfg(test)]
mod sample_tests;
#[cfg(test)]
mod tests;
