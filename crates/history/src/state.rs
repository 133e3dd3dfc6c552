//! The keys at one revision: an index in memory, whose values stay in files.

use std::{
    collections::{BTreeMap, HashMap},
    path::Path,
};

use prost::bytes::Bytes;

use crate::{
    Change, Error, Snapshot,
    schema::{KeyValue, Position},
    spill::Spill,
};

/// The values that a log has replaced may take this much disk, or as much as those that it has not.
const SLACK: u64 = if cfg!(test) { 1 << 20 } else { 64 << 20 };

type Filter = Box<dyn Fn(&[u8]) -> bool + Send>;

/// After an error from [`apply`](Self::apply) it may hold part of a revision, and must be dropped.
pub struct State {
    pub(crate) values: Values,
    pub(crate) keys: BTreeMap<Box<[u8]>, Key>,
    pub(crate) revision: i64,
    /// What the last revision deleted. A watch that starts there is still told of it.
    pub(crate) deletions: Vec<(Position, Box<[u8]>)>,
    pub(crate) ttls: HashMap<i64, i64>,
    wanted: Filter,
    /// How many changes of the last revision have been applied, unless that came with the snapshot.
    applied: Option<i64>,
    /// The bytes of the spill that a key still refers to.
    spilled: u64,
}

/// What etcd would answer for a key, but for its value.
#[derive(Clone, Copy, Debug)]
pub struct Key {
    pub create_revision: i64,
    pub mod_revision: i64,
    pub version: i64,
    /// 0 for none.
    pub lease: i64,
    /// Of the value.
    pub size: usize,
    pub(crate) sub: i64,
    place: Place,
}

#[derive(Clone, Copy, Debug)]
enum Place {
    /// A whole record.
    Snapshot {
        offset: u64,
        length: u32,
    },
    Spill {
        offset: u64,
    },
}

pub(crate) struct Values {
    pub snapshot: Snapshot,
    spill: Spill,
}

impl State {
    /// The `wanted` keys as they were at a revision that the snapshot holds.
    ///
    /// The values that are [applied](Self::apply) later go to a nameless file in the folder `scratch`.
    pub fn at(
        mut snapshot: Snapshot,
        revision: i64,
        wanted: impl Fn(&[u8]) -> bool + Send + 'static,
        scratch: &Path,
    ) -> Result<Self, Error> {
        let (oldest, newest) = (snapshot.oldest_revision(), snapshot.revision());
        if !(oldest..=newest).contains(&revision) {
            return Err(Error::NoSuchRevision { wanted: revision, oldest, newest });
        }
        let (mut keys, mut deletions) = (BTreeMap::<Box<[u8]>, _>::new(), Vec::new());
        snapshot.for_each_record(revision, |position, record, entry| {
            if !wanted(&record.key) {
                return Ok::<_, Error>(());
            }
            if position.is_deletion {
                keys.remove(&record.key[..]);
                deletions.extend((position.revision == revision).then(|| (position, record.key[..].into())));
                return Ok(());
            }
            let KeyValue { key, create_revision, version, value, lease, .. } = record;
            let place = Place::Snapshot { offset: entry.offset, length: entry.value.len() as u32 };
            let (mod_revision, sub, size) = (position.revision, position.sub, value.len());
            keys.insert(key[..].into(), Key { create_revision, mod_revision, version, lease, size, sub, place });
            Ok(())
        })?;
        let values = Values { snapshot, spill: Spill::new(scratch) };
        Ok(Self {
            values,
            keys,
            revision,
            deletions,
            ttls: HashMap::new(),
            wanted: Box::new(wanted),
            applied: None,
            spilled: 0,
        })
    }

    pub fn revision(&self) -> i64 {
        self.revision
    }

    /// In etcd's order.
    pub fn keys(&self) -> impl ExactSizeIterator<Item = (&[u8], &Key)> {
        self.keys.iter().map(|(name, key)| (&name[..], key))
    }

    pub fn key(&self, name: &[u8]) -> Option<Key> {
        self.keys.get(name).copied()
    }

    pub fn value(&mut self, name: &[u8]) -> Result<Option<Vec<u8>>, Error> {
        self.keys.get(name).map(|key| Ok(self.values.read(key)?.into())).transpose()
    }

    /// Takes it to the next revision, which `revision` must be, or adds a further piece of the one applied last.
    pub fn apply<'a>(&mut self, revision: i64, changes: impl IntoIterator<Item = Change<'a>>) -> Result<(), Error> {
        let start = match self.applied {
            Some(applied) if revision == self.revision => applied,
            _ if self.revision.checked_add(1) == Some(revision) && revision != i64::MAX => {
                self.deletions.clear();
                0
            }
            _ => return Err(Error::Diverged(format!("revision {revision} does not follow {}", self.revision))),
        };
        (self.revision, self.applied) = (revision, Some(start));
        for (sub, change) in (start..).zip(changes) {
            self.applied = Some(sub + 1);
            if change.key.is_empty() {
                return Err(Error::Diverged(format!("revision {revision} changes an empty key")));
            }
            if (self.wanted)(change.key) {
                self.change(sub, change)?;
            }
        }
        if self.values.spill.size() - self.spilled > self.spilled.max(SLACK) {
            self.reclaim().map_err(Error::Write)?;
        }
        Ok(())
    }

    /// Gives the TTL in seconds of a lease that may be younger than the snapshot.
    pub fn note_lease(&mut self, id: i64, ttl: i64) {
        self.ttls.insert(id, ttl);
    }

    fn change(&mut self, sub: i64, Change { key: name, value, lease }: Change) -> Result<(), Error> {
        let revision = self.revision;
        let replaced = if let Some(value) = value {
            let place = Place::Spill { offset: self.values.spill.push(value).map_err(Error::Write)? };
            let size = value.len();
            let new = Key { create_revision: revision, mod_revision: revision, version: 1, lease, size, sub, place };
            self.spilled += size as u64;
            match self.keys.get_mut(name) {
                Some(old) => {
                    let (create_revision, version) = (old.create_revision, old.version.saturating_add(1));
                    Some(std::mem::replace(old, Key { create_revision, version, ..new }))
                }
                None => self.keys.insert(name.into(), new),
            }
        } else {
            let (name, old) = self.keys.remove_entry(name).ok_or_else(|| {
                Error::Diverged(format!("revision {revision} deletes a key that does not exist by then"))
            })?;
            self.deletions.push((Position { revision, sub, is_deletion: true }, name));
            Some(old)
        };
        if let Some(Key { place: Place::Spill { .. }, size, .. }) = replaced {
            self.spilled -= size as u64;
        }
        Ok(())
    }

    /// The source compacted as it went, so a long log may hold far more than its database ever did.
    fn reclaim(&mut self) -> std::io::Result<()> {
        let mut fresh = self.values.spill.another();
        for key in self.keys.values_mut() {
            if let Place::Spill { offset } = &mut key.place {
                *offset = fresh.push(&self.values.spill.read(*offset, key.size)?)?;
            }
        }
        self.values.spill = fresh;
        Ok(())
    }

    #[cfg(test)]
    pub(crate) fn scratch_size(&self) -> u64 {
        self.values.spill.size()
    }
}

impl Values {
    pub fn read(&mut self, key: &Key) -> Result<Bytes, Error> {
        match key.place {
            Place::Spill { offset } => self.spill.read(offset, key.size).map(Bytes::from).map_err(Error::Read),
            Place::Snapshot { offset, length } => {
                let mut record = vec![0; length as usize];
                self.snapshot.database.read_at(offset, &mut record)?;
                Ok(KeyValue::parse(record, key.mod_revision)?.value)
            }
        }
    }
}
