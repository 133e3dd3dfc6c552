//! Reads the few manifests that decide a restore, however many backups there are.

use std::collections::{BTreeMap, BTreeSet};

use futures::StreamExt;
use jiff::Timestamp;

use super::{anchors, entry::Entry, index::Index};
use crate::{
    Archive, Error, Manifest, Point,
    manifest::{MOST_READ, read_each},
    names,
};

/// A manifest's slot in seconds, and its schedule.
type Place<'a> = (i64, &'a str);

/// Some of the backups at a path.
pub(super) struct Sample<'a> {
    pub index: &'a Index,
    /// Oldest first.
    pub entries: Vec<Entry>,
    /// The manifests that the store holds and does not give out.
    withheld: BTreeMap<Place<'a>, Error>,
}

impl Sample<'_> {
    /// Two clusters take turns in one folder if their EtcdBackups have the same namespace and name.
    pub fn of_cluster(mut self, id: Option<&str>) -> Self {
        self.entries.retain(|entry| id.is_none_or(|id| entry.manifest.origin.cluster_id == id));
        self
    }

    /// Fails if a manifest from this second on was withheld.
    pub fn require_since(&mut self, second: i64) -> Result<(), Error> {
        self.withheld.split_off(&(second, "")).into_values().next_back().map_or(Ok(()), Err)
    }

    /// The positions in `entries` of each schedule's last `count` backups by this second. Fails if one was withheld.
    pub fn require_by(&mut self, second: i64, count: usize) -> Result<Vec<usize>, Error> {
        let mut found = Vec::new();
        for (owner, slots) in &self.index.schedules {
            for &slot in slots[..slots.partition_point(|&slot| slot <= second)].iter().rev().take(count) {
                let place = (slot, owner.as_str());
                self.withheld.remove(&place).map_or(Ok(()), Err)?;
                found.extend(self.entries.binary_search_by(|entry| (entry.slot, entry.owner.as_str()).cmp(&place)));
            }
        }
        Ok(found)
    }
}

impl Archive {
    /// Reads `reach` manifests of each schedule on either side of each anchor.
    ///
    /// A damaged manifest is skipped, unless it is the newest and the point is the latest.
    pub(super) async fn sample<'a>(&self, index: &'a Index, point: Point, reach: usize) -> Result<Sample<'a>, Error> {
        let anchors = index.snapshots.as_ref().map(|names| anchors::all(names, point));
        let mut wanted = BTreeSet::new();
        for (owner, slots) in &index.schedules {
            let around = |&anchor: &i64| {
                let at = slots.partition_point(|&slot| slot <= anchor);
                &slots[at.saturating_sub(reach)..slots.len().min(at + reach)]
            };
            let without_names = if anchors.is_none() { &slots[..] } else { &[] };
            for &slot in anchors.iter().flatten().flat_map(around).chain(without_names) {
                wanted.insert((slot, owner.as_str()));
                self.within_limit(wanted.len(), MOST_READ, "manifests that would have to be read")?;
            }
        }
        let needed = wanted.last().copied().filter(|_| point == Point::Latest);
        let (mut read, mut withheld) = (BTreeMap::new(), BTreeMap::new());
        while !wanted.is_empty() {
            self.read_into(&mut read, &mut withheld, wanted, needed).await?;
            self.within_limit(read.len(), MOST_READ, "manifests that would have to be read")?;
            wanted = between_clusters(index, &read);
        }
        Ok(Sample { index, entries: entries(read), withheld })
    }

    /// Every backup whose manifest can be read, oldest first.
    pub(super) async fn entries(&self) -> Result<Vec<Entry>, Error> {
        let (mut index, mut read) = (Index::default(), BTreeMap::new());
        self.add_slots(&mut index, &names::manifests(&self.location.key), None).await?;
        let all = index.schedules.iter().flat_map(|(owner, slots)| slots.iter().map(|&slot| (slot, owner.as_str())));
        let all = all.collect();
        self.read_into(&mut read, &mut BTreeMap::new(), all, None).await?;
        Ok(entries(read))
    }

    async fn read_into<'a>(
        &self,
        read: &mut BTreeMap<Place<'a>, Option<Manifest>>,
        withheld: &mut BTreeMap<Place<'a>, Error>,
        wanted: BTreeSet<Place<'a>>,
        needed: Option<Place<'a>>,
    ) -> Result<(), Error> {
        let key = |&(slot, owner): &Place| {
            names::manifest(&self.location.key, owner, Timestamp::from_second(slot).unwrap_or_default())
        };
        let mut outcomes = read_each(&self.store, wanted.iter().map(key).collect());
        for place in wanted {
            let Some(outcome) = outcomes.next().await else { break };
            let manifest = match outcome {
                Ok(manifest) => manifest,
                Err(error) if error.is_withheld() => {
                    withheld.insert(place, error);
                    None
                }
                Err(error @ Error::Manifest { .. }) if needed != Some(place) => {
                    tracing::warn!(%error, "skipping an older backup");
                    None
                }
                Err(error) => return Err(error),
            };
            read.insert(place, manifest);
        }
        Ok(())
    }
}

fn entries(read: BTreeMap<Place, Option<Manifest>>) -> Vec<Entry> {
    let entry = |((slot, owner), manifest): (Place, _)| Some(Entry { slot, owner: owner.into(), manifest: manifest? });
    read.into_iter().filter_map(entry).collect()
}

/// Names do not tell the cluster's ID. So where it changes between two manifests, the one halfway is read next.
fn between_clusters<'a>(index: &'a Index, read: &BTreeMap<Place<'a>, Option<Manifest>>) -> BTreeSet<Place<'a>> {
    let (mut last_of, mut halfway) = (BTreeMap::new(), BTreeSet::new());
    for (&(slot, owner), manifest) in read {
        let (slots, cluster) = (&index.schedules[owner], manifest.as_ref().map(|manifest| &manifest.origin.cluster_id));
        if let Some((earlier, Some(other))) = last_of.insert(owner, (slot, cluster))
            && cluster.is_some_and(|cluster| cluster != other)
        {
            let between = &slots[slots.partition_point(|&at| at <= earlier)..slots.partition_point(|&at| at < slot)];
            halfway.extend(between.get(between.len() / 2).map(|&slot| (slot, owner)));
        }
    }
    halfway
}
