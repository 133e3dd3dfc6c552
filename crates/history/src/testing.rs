//! Snapshots for tests, laid out as etcd would with no compaction.

use std::{
    collections::HashMap,
    io::{self, Cursor, Read, Seek, Write},
};

use prost::{Message, bytes::Bytes};

use crate::{
    Change,
    bolt::Writer,
    checksum,
    schema::{self, KeyValue, Position},
};

pub struct Builder<W: Write> {
    writer: Writer<W>,
    revision: i64,
    /// Each key's creation and version.
    keys: HashMap<Vec<u8>, (i64, i64)>,
}

impl<W: Write + Seek> Builder<W> {
    /// The file must be empty.
    pub fn new(file: W, page_size: u64) -> io::Result<Self> {
        Ok(Self { writer: Writer::new(file, page_size)?, revision: 1, keys: HashMap::new() })
    }

    /// Adds the next revision. The first is 2.
    pub fn commit<'a>(&mut self, changes: impl IntoIterator<Item = Change<'a>>) -> io::Result<()> {
        self.revision += 1;
        for (sub, Change { key, value, lease }) in (0..).zip(changes) {
            let (revision, mut record) = (self.revision, KeyValue { key: key.to_vec().into(), ..KeyValue::default() });
            let (create_revision, version) = self.keys.remove(key).unwrap_or((revision, 0));
            if let Some(value) = value {
                let (value, version) = (Bytes::copy_from_slice(value), version + 1);
                self.keys.insert(key.to_vec(), (create_revision, version));
                record = KeyValue { key: record.key, create_revision, mod_revision: revision, version, value, lease };
            }
            let position = Position { revision, sub, is_deletion: value.is_none() };
            self.writer.put(&position.to_bytes(), &record.encode_to_vec())?;
        }
        Ok(())
    }

    /// Ends the database, which has no checksum yet.
    pub fn finish(mut self, member: &str, version: &str) -> io::Result<()> {
        self.writer.end_bucket(schema::KEYS)?;
        self.writer.put(member.as_bytes(), b"{}")?;
        self.writer.end_bucket(schema::MEMBERS)?;
        self.writer.put(schema::CLUSTER_VERSION, version.as_bytes())?;
        self.writer.end_bucket(schema::CLUSTER)?;
        // etcdutl exits without it.
        self.writer.end_bucket(schema::META)?;
        self.writer.finish()
    }
}

pub fn append_checksum(database: impl Read + Write + Seek) -> io::Result<()> {
    checksum::append(database).map(drop)
}

/// A snapshot with small pages, of a cluster that has this member and etcd version.
pub fn snapshot(member: &str, version: &str, revisions: &[Vec<Change>]) -> io::Result<Vec<u8>> {
    let mut file = Cursor::new(Vec::new());
    let mut builder = Builder::new(&mut file, 512)?;
    revisions.iter().try_for_each(|changes| builder.commit(changes.iter().copied()))?;
    builder.finish(member, version)?;
    append_checksum(&mut file)?;
    Ok(file.into_inner())
}

pub fn put<'a>(key: &'a str, value: &'a str) -> Change<'a> {
    Change { key: key.as_bytes(), value: Some(value.as_bytes()), lease: 0 }
}

pub fn delete(key: &str) -> Change<'_> {
    Change { key: key.as_bytes(), value: None, lease: 0 }
}

/// A database with these entries, each a bucket, a key and a value, and no others beside its keys.
#[cfg(test)]
pub(crate) fn with_entries(revisions: &[Vec<Change>], entries: &[(&[u8], &[u8], &[u8])]) -> crate::Snapshot {
    let (file, mut entries) = (tempfile::tempfile().unwrap(), entries.to_vec());
    let mut builder = Builder::new(file.try_clone().unwrap(), 512).unwrap();
    revisions.iter().for_each(|changes| builder.commit(changes.iter().copied()).unwrap());
    builder.writer.end_bucket(schema::KEYS).unwrap();
    entries.sort();
    for bucket in entries.chunk_by(|one, other| one.0 == other.0) {
        bucket.iter().for_each(|(_, key, value)| builder.writer.put(key, value).unwrap());
        builder.writer.end_bucket(bucket[0].0).unwrap();
    }
    builder.writer.finish().unwrap();
    crate::Snapshot::open(file).unwrap()
}
