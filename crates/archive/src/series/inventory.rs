//! Reads what the store holds of one schedule.

use std::{
    collections::{BTreeSet, HashMap, HashSet},
    ops::RangeInclusive,
};

use futures::{StreamExt, TryStreamExt, future::ready};
use jiff::Timestamp;

use super::Series;
use crate::{Error, Manifest, Moment, manifest::read_each, names};

/// The first revision and the end of each chain that has segments.
pub(super) type Extents = HashMap<String, (i64, Moment)>;

#[derive(Default)]
pub(super) struct Inventory {
    /// Oldest first.
    pub manifests: Vec<(Timestamp, Manifest)>,
    /// The manifests in an archive tier, oldest first.
    pub archived: Vec<(Timestamp, Error)>,
    /// Spans the slots whose manifests are archived or unreadable, or were too old to be read.
    pub unread: Option<RangeInclusive<Timestamp>>,
}

impl Inventory {
    /// The first backup with quorum after all that were not read.
    pub fn first_after_unread(&self) -> Option<&(Timestamp, Manifest)> {
        let unread = self.unread.as_ref()?;
        self.manifests.iter().find(|(slot, manifest)| slot > unread.end() && !manifest.origin.possibly_stale)
    }

    fn add_unread(&mut self, slot: Timestamp) {
        let (from, to) = self.unread.take().map_or((slot, slot), RangeInclusive::into_inner);
        self.unread = Some(from.min(slot)..=to.max(slot));
    }
}

/// What the names of the snapshots tell.
#[derive(Default)]
pub(super) struct Snapshots {
    /// The slots of the inventory whose snapshots are in the store.
    pub present: HashSet<Timestamp>,
    /// The highest revision from before the first backup that follows the unread ones.
    pub highest_unread: i64,
}

impl Series {
    /// Reads the newest `most` manifests.
    pub(super) async fn inventory(&self, most: usize, errors: &mut Vec<Error>) -> Inventory {
        let (mut inventory, mut slots) = (Inventory::default(), BTreeSet::new());
        let listed = self.store.objects(&self.manifest_folder(), None).try_for_each(|object| {
            let own = names::parse_manifest(&self.key, &object.key).filter(|(owner, _)| *owner == self.owner);
            slots.extend(own.map(|(_, slot)| slot));
            if slots.len() > most
                && let Some(oldest) = slots.pop_first()
            {
                inventory.add_unread(oldest);
            }
            ready(Ok(()))
        });
        if let Err(error) = listed.await {
            errors.push(error);
            return Inventory::default();
        }
        let mut outcomes = read_each(&self.store, slots.iter().map(|&slot| self.manifest_key(slot)).collect());
        for slot in slots {
            let Some(read) = outcomes.next().await else { break };
            match read.and_then(|read| read.map(|manifest| self.own(&self.manifest_key(slot), manifest)).transpose()) {
                Ok(backup) => inventory.manifests.extend(backup),
                Err(error @ Error::Archived { .. }) => {
                    inventory.add_unread(slot);
                    inventory.archived.push((slot, error));
                }
                Err(error) => {
                    inventory.add_unread(slot);
                    errors.push(error);
                }
            }
        }
        inventory
    }

    pub(super) async fn snapshots(&self, inventory: &Inventory) -> Result<Snapshots, Error> {
        let slots: HashMap<_, _> =
            inventory.manifests.iter().map(|(slot, manifest)| (self.key_of(&manifest.origin), *slot)).collect();
        let unread_before = inventory.first_after_unread().map(|(_, manifest)| manifest.origin.started_at.as_second());
        let (mut listing, mut snapshots) = (self.store.beside(&names::snapshots(&self.key)), Snapshots::default());
        while let Some(object) = listing.try_next().await? {
            if let Some(slot) = slots.get(&object.key) {
                snapshots.present.insert(*slot);
            } else if let Some((key, at)) = names::parse_snapshot(&object.key)
                && key == self.key
                && Some(at.time.as_second()) < unread_before
            {
                snapshots.highest_unread = snapshots.highest_unread.max(at.revision);
            }
        }
        Ok(snapshots)
    }

    /// Of the chains that these manifests name. One whose end is archived restores nothing, and is left out.
    pub(super) async fn extents(&self, manifests: &[(Timestamp, Manifest)], errors: &mut Vec<Error>) -> Extents {
        let chains: BTreeSet<_> = manifests.iter().filter_map(|(_, manifest)| manifest.origin.chain.clone()).collect();
        let mut extents = Extents::new();
        for name in chains {
            match self.chain(&name).extent().await {
                Ok(extent) => extents.extend(extent.map(|extent| (name, extent))),
                Err(Error::Archived { .. }) => {}
                Err(error) => errors.push(error),
            }
        }
        extents
    }

    /// Fails if the slot's manifest is in the store and a listing does not show it. Keys that may not list pass.
    pub async fn check_listed(&self, slot: Timestamp) -> Result<(), Error> {
        let key = self.manifest_key(slot);
        let listing = self.store.objects(&self.manifest_folder(), key.strip_suffix(".json"));
        let problem = match listing.try_any(|object| ready(object.key == key)).await {
            Ok(true) | Err(Error::Denied { .. }) => return Ok(()),
            Ok(false) => "the bucket's listing lacks it".to_owned(),
            // The store took the request for one about an object.
            Err(Error::Store { cause, .. }) if ["400", "404", "405", "501"].iter().any(|is| cause.starts_with(is)) => {
                format!("the bucket cannot be listed ({cause})")
            }
            Err(error) => return Err(error),
        };
        match self.store.head(&key).await {
            Ok(None) => Ok(()),
            Ok(Some(_)) | Err(Error::Denied { .. }) => Err(Error::NotListed { path: self.store.show(&key), problem }),
            Err(error) => Err(error),
        }
    }

    pub(super) fn manifest_folder(&self) -> String {
        names::manifests_of(&self.key, &self.owner)
    }
}
