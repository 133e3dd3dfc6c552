//! One snapshot, or a member's `snap/db`.

use std::{
    collections::{BTreeMap, BTreeSet},
    io::{self, Read, Seek, SeekFrom, Write},
};

use crate::{
    Digest, Error,
    bolt::{Bucket, Database, Entry, Source},
    checksum::{self, Hash, SECTOR, TRAILER},
    schema::{self, KeyValue, Position},
};

const NEWEST_KNOWN: (u64, u64) = (3, 7);

/// Opening it reads a few pages, and does not [verify](Self::verify) it.
pub struct Snapshot {
    pub(crate) database: Database,
    pub(crate) buckets: BTreeMap<Vec<u8>, Bucket>,
    /// Of the database, without the checksum.
    size: u64,
    has_checksum: bool,
    revision: i64,
    oldest: i64,
    version: Option<String>,
}

/// What one revision did to one key.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Change<'a> {
    pub key: &'a [u8],
    /// `None` if the key was deleted.
    pub value: Option<&'a [u8]>,
    /// 0 for none.
    pub lease: i64,
}

impl Snapshot {
    pub fn open(mut file: impl Read + Seek + Send + 'static) -> Result<Self, Error> {
        let length = file.seek(SeekFrom::End(0)).map_err(Error::Read)?;
        if length < SECTOR || ![0, TRAILER].contains(&(length % SECTOR)) {
            return Err(Error::damaged(format!("ends after {length} bytes without etcd's checksum")));
        }
        let size = length - length % SECTOR;
        let mut database = Database::open(Box::new(file) as Box<dyn Source>, size)?;
        let buckets = database.buckets()?;
        let keys = buckets.get(schema::KEYS).ok_or_else(|| Error::damaged("holds a database that is not etcd's"))?;
        let last = database.last_key(keys)?;
        let has_checksum = size < length;
        let mut snapshot = Self { database, buckets, size, has_checksum, revision: 1, oldest: 1, version: None };
        let version = match snapshot.get(schema::META, schema::STORAGE_VERSION)? {
            None => snapshot.get(schema::CLUSTER, schema::CLUSTER_VERSION)?,
            found => found,
        };
        snapshot.version = version.map(|text| String::from_utf8_lossy(&text).chars().take(32).collect());
        // A compaction that was under way has already removed some of what it was to.
        for name in schema::COMPACTIONS {
            if let Some(position) = snapshot.get(schema::META, name)? {
                snapshot.oldest = snapshot.oldest.max(Position::parse(&position)?.revision);
            }
        }
        // A compaction may also have removed the last revision, if that only deleted.
        let last = last.as_deref().map(Position::parse).transpose()?;
        snapshot.revision = last.map_or(1, |last| last.revision).max(snapshot.oldest);
        Ok(snapshot)
    }

    pub fn revision(&self) -> i64 {
        self.revision
    }

    /// The revision of its last compaction, or else 1. It holds every state from there on.
    pub fn oldest_revision(&self) -> i64 {
        self.oldest
    }

    /// The version that its members had agreed on, such as `3.5.0`. A new cluster may not have recorded one yet.
    pub fn cluster_version(&mut self) -> Result<Option<String>, Error> {
        let version = self.get(schema::CLUSTER, schema::CLUSTER_VERSION)?;
        Ok(version.map(|text| String::from_utf8_lossy(&text).into_owned()))
    }

    /// A member's `snap/db` has none.
    pub fn has_checksum(&self) -> bool {
        self.has_checksum
    }

    /// Compares it with its checksum. `None` if it has none.
    pub fn verify(&mut self) -> Result<Option<Digest>, Error> {
        if !self.has_checksum {
            return Ok(None);
        }
        let hash = Hash::of(&mut self.database.file, self.size).map_err(Error::Read)?;
        let mut trailer = [0; TRAILER as usize];
        self.database.read_at(self.size, &mut trailer)?;
        if hash.trailer() != trailer {
            return Err(Error::damaged("does not match its own SHA-256 checksum"));
        }
        Ok(Some(hash.with_trailer()))
    }

    /// Reads every page that is in use.
    pub fn check_pages(&mut self) -> Result<(), Error> {
        let mut visited = self.database.nothing_visited();
        self.buckets.values().try_for_each(|bucket| self.database.for_each(bucket, &mut visited, |_| Ok(())))
    }

    /// Writes it as it is, with a checksum, into an empty file. Its version need not be known.
    pub fn copy_to(&mut self, mut file: impl Read + Write + Seek) -> Result<Digest, Error> {
        self.database.file.rewind().map_err(Error::Read)?;
        let mut database = io::BufReader::with_capacity(256 << 10, (&mut self.database.file).take(self.size));
        io::copy(&mut database, &mut file).and_then(|_| checksum::append(file)).map_err(Error::Write)
    }

    /// Visits every change that it holds, with its revision, oldest first.
    ///
    /// Up to the [oldest revision](Self::oldest_revision), these are only what the compaction has left.
    pub fn for_each_change<E: From<Error>>(
        &mut self,
        mut visit: impl FnMut(i64, Change) -> Result<(), E>,
    ) -> Result<(), E> {
        self.for_each_record(i64::MAX, |position, record, _| {
            let value = (!position.is_deletion).then_some(&record.value[..]);
            visit(position.revision, Change { key: &record.key, value, lease: record.lease })
        })
    }

    /// Whether this is the same cluster as `earlier`, and went through the state in which that ends.
    pub fn carries_on_from(&mut self, earlier: &mut Self) -> Result<bool, Error> {
        let mut ever = self.names(schema::MEMBERS)?;
        ever.extend(self.names(schema::REMOVED_MEMBERS)?);
        let members = earlier.names(schema::MEMBERS)?;
        if self.revision < earlier.revision || members.is_empty() || !members.is_subset(&ever) {
            return Ok(false);
        }
        // A cluster that is made again under the same names gets the same member IDs, so the keys must agree too.
        let shared = earlier.revision;
        let (theirs, ours) = (earlier.live_keys(shared)?, self.live_keys(shared)?);
        Ok(if self.oldest <= shared {
            ours == theirs
        } else {
            ours.iter().all(|(key, at)| theirs.get(key) == Some(at))
        })
    }

    /// With the revision that wrote each, and a hash of what it wrote.
    fn live_keys(&mut self, until: i64) -> Result<BTreeMap<Vec<u8>, (i64, u32)>, Error> {
        let mut keys = BTreeMap::new();
        self.for_each_record(until, |position, record, entry| {
            let mut hash = flate2::Crc::new();
            hash.update(entry.value);
            match position.is_deletion {
                true => keys.remove(&record.key[..]),
                false => keys.insert(record.key.to_vec(), (position.revision, hash.sum())),
            };
            Ok::<_, Error>(())
        })?;
        Ok(keys)
    }

    pub(crate) fn for_each_record<E: From<Error>>(
        &mut self,
        until: i64,
        mut visit: impl FnMut(Position, KeyValue, &Entry) -> Result<(), E>,
    ) -> Result<(), E> {
        self.check_version()?;
        self.for_each(schema::KEYS, |entry| {
            let position = Position::parse(entry.key)?;
            if position.revision > until {
                return Ok(());
            }
            let record = KeyValue::parse(entry.shared_value(), position.revision)?;
            // A restore moves the revision on with an entry that has no key.
            if record.key.is_empty() { Ok(()) } else { visit(position, record, &entry) }
        })
    }

    /// A bucket that does not exist is empty.
    pub(crate) fn for_each<E: From<Error>>(
        &mut self,
        bucket: &[u8],
        visit: impl FnMut(Entry) -> Result<(), E>,
    ) -> Result<(), E> {
        let mut visited = self.database.nothing_visited();
        self.buckets.get(bucket).map_or(Ok(()), |bucket| self.database.for_each(bucket, &mut visited, visit))
    }

    fn check_version(&self) -> Result<(), Error> {
        let Some(version) = &self.version else { return Ok(()) };
        let mut numbers = version.split('.').map(|number| number.parse::<u64>().ok());
        match numbers.next().flatten().zip(numbers.next().flatten()) {
            Some(minor) if minor <= NEWEST_KNOWN => Ok(()),
            _ => Err(Error::UnknownVersion(version.clone())),
        }
    }

    pub(crate) fn get(&mut self, bucket: &[u8], key: &[u8]) -> Result<Option<Vec<u8>>, Error> {
        let mut found = None;
        self.for_each(bucket, |entry| {
            if entry.key == key {
                found = Some(entry.value.to_vec());
            }
            Ok::<_, Error>(())
        })?;
        Ok(found)
    }

    pub(crate) fn names(&mut self, bucket: &[u8]) -> Result<BTreeSet<Vec<u8>>, Error> {
        let mut names = BTreeSet::new();
        self.for_each(bucket, |entry| {
            names.insert(entry.key.to_vec());
            Ok::<_, Error>(())
        })?;
        Ok(names)
    }
}
