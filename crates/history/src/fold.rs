//! Writes a state as a snapshot.
//!
//! The file is loaded afresh with the live keys, as if etcd had compacted and defragmented at that revision. Appending
//! to the old file would keep all of the log's history, which can exceed any quota.

use std::{
    collections::{BTreeMap, BTreeSet},
    io::{Read, Seek, Write},
};

use crc_fast::CrcAlgorithm;
use prost::{Message, bytes::Bytes};

use crate::{
    Digest, Error, Key, State,
    bolt::Writer,
    checksum,
    schema::{self, Alarm, KeyValue, Lease, Position},
};

pub(crate) type Entries = BTreeMap<Vec<u8>, Vec<u8>>;

impl State {
    /// The leases of its keys whose TTL neither the snapshot nor [`note_lease`](Self::note_lease) has given.
    pub fn unknown_leases(&mut self) -> Result<BTreeSet<i64>, Error> {
        let mut leases = self.leases_in_use();
        leases.retain(|id| !self.ttls.contains_key(id));
        self.values.snapshot.for_each(schema::LEASES, |entry| {
            if let Ok(id) = entry.key.try_into() {
                leases.remove(&i64::from_be_bytes(id));
            }
            Ok::<_, Error>(())
        })?;
        Ok(leases)
    }

    /// Writes a snapshot that stock etcd restores, into an empty file.
    ///
    /// Users, roles and members are the source's. So are its leases, beside those that keys have taken since, of which
    /// the [unknown](Self::unknown_leases) ones get `unknown_ttl` seconds.
    pub fn write(&mut self, mut file: impl Read + Write + Seek, unknown_ttl: i64) -> Result<Digest, Error> {
        self.write_database(&mut file, unknown_ttl, |_, _| Ok(()))?;
        checksum::append(file).map_err(Error::Write)
    }

    /// `edit` has the last word on each small bucket. Returns what etcd's HashKV gives for the file.
    pub(crate) fn write_database(
        &mut self,
        file: impl Write + Seek,
        unknown_ttl: i64,
        mut edit: impl FnMut(&[u8], &mut Entries) -> Result<(), Error>,
    ) -> Result<u32, Error> {
        let mut writer = Writer::new(file, self.values.snapshot.database.page_size()).map_err(Error::Write)?;
        let digest = self.write_keys(&mut writer)?;
        let mut others: BTreeSet<_> = self.values.snapshot.buckets.keys().cloned().collect();
        others.extend([schema::LEASES.to_vec(), schema::META.to_vec()]);
        others.remove(schema::KEYS);
        let mut visited = self.values.snapshot.database.nothing_visited();
        for name in others {
            let (snapshot, mut entries) = (&mut self.values.snapshot, Entries::new());
            if let Some(bucket) = snapshot.buckets.get(&name) {
                snapshot.database.for_each(bucket, &mut visited, |entry| {
                    entries.insert(entry.key.to_vec(), entry.value.to_vec());
                    Ok::<_, Error>(())
                })?;
            }
            self.bring_up_to_date(&name, &mut entries, unknown_ttl);
            edit(&name, &mut entries)?;
            entries.iter().try_for_each(|(key, value)| writer.put(key, value)).map_err(Error::Write)?;
            writer.end_bucket(&name).map_err(Error::Write)?;
        }
        writer.finish().map(|()| digest).map_err(Error::Write)
    }

    fn write_keys(&mut self, writer: &mut Writer<impl Write + Seek>) -> Result<u32, Error> {
        let mut digest = crc_fast::Digest::new(CrcAlgorithm::Crc32Iscsi);
        digest.update(schema::KEYS);
        let mut put = |position: Position, record: &[u8]| {
            let position = position.to_bytes();
            digest.update(&position);
            digest.update(record);
            writer.put(&position, record).map_err(Error::Write)
        };
        let live = self.keys.iter().map(|(name, key)| {
            (Position { revision: key.mod_revision, sub: key.sub, is_deletion: false }, &name[..], Some(key))
        });
        // One key may be deleted twice in a revision, but etcd takes a second tombstone only after a put.
        let gone: BTreeMap<_, _> = self.deletions.iter().map(|(position, name)| (&name[..], *position)).collect();
        let gone = gone.into_iter().filter(|(name, _)| !self.keys.contains_key(*name));
        let mut records: Vec<_> = live.chain(gone.map(|(name, position)| (position, name, None))).collect();
        records.sort_unstable_by_key(|(position, ..)| *position);
        for &(position, name, key) in &records {
            let mut record = KeyValue { key: Bytes::copy_from_slice(name), ..KeyValue::default() };
            if let Some(key @ &Key { create_revision, mod_revision, version, lease, .. }) = key {
                let value = self.values.read(key)?;
                record = KeyValue { key: record.key, create_revision, mod_revision, version, value, lease };
            }
            put(position, &record.encode_to_vec())?;
        }
        // etcdutl takes the revision from the last entry, and adds an empty one like this when it moves it on.
        if records.last().map_or(1, |(position, ..)| position.revision) < self.revision {
            put(Position::start_of(self.revision), &[])?;
        }
        writer.end_bucket(schema::KEYS).map(|()| digest.finalize() as u32).map_err(Error::Write)
    }

    fn bring_up_to_date(&self, bucket: &[u8], entries: &mut Entries, unknown_ttl: i64) {
        match bucket {
            schema::META if self.revision > 1 => {
                let compacted = Position::start_of(self.revision).to_bytes();
                entries.extend(schema::COMPACTIONS.map(|name| (name.to_vec(), compacted.clone())));
            }
            schema::LEASES => {
                for id in self.leases_in_use() {
                    let lease = Lease { id, ttl: self.ttls.get(&id).copied().unwrap_or(unknown_ttl) };
                    entries.entry(id.to_be_bytes().to_vec()).or_insert_with(|| lease.encode_to_vec());
                }
            }
            // It was about another file, and would make etcd refuse every write.
            schema::ALARMS => {
                entries.retain(|key, _| !Alarm::decode(&key[..]).is_ok_and(|alarm| alarm.kind == Alarm::NO_SPACE));
            }
            _ => {}
        }
    }

    pub(crate) fn leases_in_use(&self) -> BTreeSet<i64> {
        self.keys.values().map(|key| key.lease).filter(|&id| id != 0).collect()
    }
}
