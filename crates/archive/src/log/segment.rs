//! One object of the change log: an unencrypted line of JSON, then the encoded revisions.

use std::{collections::BTreeMap, io::Read};

use bytes::Bytes;
use jiff::Timestamp;
use prost::Message;
use ring::digest::{SHA256, digest};
use serde::{Deserialize, Serialize};

use crate::{
    Encoding, Error, Keys, Moment,
    decode::{AGE_MAGIC, decoded, undecodable},
    versioned,
};

const FORMAT_VERSION: u64 = 1;
/// A reader that does not know of pieces would take the last one for the whole revision.
const FORMAT_VERSION_WITH_PIECES: u64 = 2;
/// The header ends within this many bytes.
pub(crate) const HEADER_LIMIT: usize = 1024;
/// Two bytes of input can decode to a revision or a change of about fifty bytes. To bound memory, their counts are
/// limited too, at several times what the backup operator puts in a segment.
const MAX_REVISIONS: usize = 1 << 18;
const MAX_CHANGES: usize = 1 << 21;

/// The TTL in seconds, ten years, for a lease that [`Segment::leases`] lacks. A shorter guess could delete its keys early.
pub const UNKNOWN_TTL: i64 = 315_360_000;

/// Revisions, in order and with none missing, or one piece of a very large revision.
#[derive(Clone, PartialEq, Message)]
pub struct Segment {
    #[prost(message, repeated, tag = "1")]
    pub revisions: Vec<Revision>,
    /// The TTL in seconds of each lease that the changes name, unless etcd could not be asked. A lease that had already
    /// expired gets a TTL longer than the time that it had left.
    #[prost(btree_map = "int64, int64", tag = "2")]
    pub leases: BTreeMap<i64, i64>,
}

#[derive(Clone, PartialEq, Message)]
pub struct Revision {
    #[prost(int64, tag = "1")]
    pub number: i64,
    /// When the backup operator received it, in milliseconds since 1970. It was committed earlier.
    #[prost(int64, tag = "2")]
    pub seen_at: i64,
    #[prost(message, repeated, tag = "3")]
    pub changes: Vec<Change>,
    /// It was read from history after an outage, and may be much older than `seen_at`.
    #[prost(bool, tag = "4")]
    pub is_caught_up: bool,
    /// More of its changes follow, under the same number.
    #[prost(bool, tag = "5")]
    pub is_unfinished: bool,
    /// If it was caught up, a time at which etcd did not have it yet, or 0.
    #[prost(int64, tag = "6")]
    pub committed_after: i64,
}

#[derive(Clone, PartialEq, Message)]
pub struct Change {
    #[prost(bytes = "vec", tag = "1")]
    pub key: Vec<u8>,
    /// Absent if the key was deleted.
    #[prost(bytes = "vec", optional, tag = "2")]
    pub value: Option<Vec<u8>>,
    #[prost(int64, tag = "3")]
    pub lease: i64,
}

/// Decodes a [`Segment`] only to count its entries, without allocating them.
#[derive(Message)]
struct Outline {
    #[prost(message, repeated, tag = "1")]
    revisions: Vec<()>,
    #[prost(message, repeated, tag = "2")]
    leases: Vec<()>,
}

/// Counts the changes of all revisions. Protobuf merges the occurrences of a field that is not declared `repeated`.
#[derive(Message)]
struct Merged {
    #[prost(message, required, tag = "1")]
    revisions: Changes,
}

#[derive(Message)]
struct Changes {
    #[prost(message, repeated, tag = "3")]
    changes: Vec<()>,
}

impl Revision {
    pub fn moment(&self) -> Moment {
        Moment { revision: self.number, time: Timestamp::from_millisecond(self.seen_at).unwrap_or(Timestamp::MAX) }
    }
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Header {
    format_version: u64,
    pub first: Moment,
    pub last: Moment,
    /// Of all that follows the header's line. A merged object has none, since each of its segments has.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    sha256: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub pieces: Option<Pieces>,
    /// The [IDs](crate::key_ids) of the keys that it is encrypted to. `None` if they are not known.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub recipients: Option<Vec<String>>,
    /// A merged object whose segments are for different keys.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub mixed: bool,
    /// Of the last revision.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub fingerprint: Option<Fingerprint>,
}

/// Tells a revision from another history's of the same number, by its first put. Without a put it is the default.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Fingerprint {
    pub create_revision: i64,
    pub version: i64,
    /// Of the key and the value together.
    pub size: usize,
    /// Of the key and the value. A header is never encrypted, so an encrypted segment's has none.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub crc: Option<u32>,
}

impl Fingerprint {
    pub fn fits(self, stored: Self) -> bool {
        Self { crc: stored.crc.and(self.crc), ..self } == stored
    }
}

/// The objects that hold the earlier changes of a segment's first revision.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Pieces {
    pub id: u32,
    pub count: u32,
}

impl Header {
    pub fn of(first: Moment, last: Moment, recipients: Option<Vec<String>>) -> Self {
        Self {
            format_version: FORMAT_VERSION,
            first,
            last,
            sha256: String::new(),
            pieces: None,
            recipients,
            mixed: false,
            fingerprint: None,
        }
    }

    /// The segment that has this header, and a body that `encoding` wrote.
    pub fn with_body(self, body: &[u8], encoding: &Encoding) -> Result<Bytes, Error> {
        let (sha256, recipients) =
            (hex::encode(digest(&SHA256, body)), Some(encoding.key_ids.clone()).filter(|ids| !ids.is_empty()));
        Ok([&Self { sha256, recipients, ..self }.to_line()?, body].concat().into())
    }

    pub fn to_line(&self) -> Result<Vec<u8>, Error> {
        let mut line = serde_json::to_vec(self).map_err(|error| Error::Encode(error.into()))?;
        line.push(b'\n');
        Ok(line)
    }

    /// Also returns the rest of the object.
    pub fn parse<'a>(path: &str, object: &'a [u8]) -> Result<(Self, &'a [u8]), Error> {
        let end = object.iter().take(HEADER_LIMIT).position(|&byte| byte == b'\n');
        let (line, rest) = object.split_at(end.ok_or_else(|| damaged(path, "has no header"))? + 1);
        let mut header: Self =
            versioned::parse(line, FORMAT_VERSION_WITH_PIECES).map_err(|problem| damaged(path, &problem))?;
        // A segment that is not encrypted names no keys, and neither does one of an earlier release.
        if !header.sha256.is_empty() && !rest.starts_with(AGE_MAGIC) {
            header.recipients.get_or_insert_default();
        }
        Ok((header, rest))
    }

    /// Like [`parse`](Self::parse), for a whole segment.
    pub fn verify<'a>(path: &str, object: &'a [u8]) -> Result<(Self, &'a [u8]), Error> {
        let (header, body) = Self::parse(path, object)?;
        if hex::encode(digest(&SHA256, body)) != header.sha256 {
            return Err(damaged(path, "does not match its SHA-256 checksum"));
        }
        if header.pieces.is_some() != (header.format_version == FORMAT_VERSION_WITH_PIECES) {
            return Err(damaged(path, "has the wrong formatVersion"));
        }
        Ok((header, body))
    }
}

impl Segment {
    /// The most that a segment may hold, before it is encoded and after.
    pub const LIMIT: usize = 64 << 20;

    /// `None` if it is empty.
    pub(crate) fn to_object(
        &self,
        encoding: &Encoding,
        pieces: Option<Pieces>,
        mut fingerprint: Option<Fingerprint>,
    ) -> Result<Option<Bytes>, Error> {
        let (Some(first), Some(last)) = (self.revisions.first(), self.revisions.last()) else { return Ok(None) };
        let plain = self.encode_to_vec();
        // Refuse an oversized segment now, so that a restore does not fail on it later.
        check_size(&format!("the segment from revision {}", first.number), &plain)?;
        let body = encoding.encode_whole(plain.into())?;
        let format_version = if pieces.is_some() { FORMAT_VERSION_WITH_PIECES } else { FORMAT_VERSION };
        if let Some(fingerprint) = fingerprint.as_mut().filter(|_| encoding.format().encrypted) {
            fingerprint.crc = None;
        }
        let header = Header { format_version, pieces, fingerprint, ..Header::of(first.moment(), last.moment(), None) };
        header.with_body(&body, encoding).map(Some)
    }

    pub(crate) fn from_object(path: &str, object: &[u8], keys: &Keys) -> Result<Self, Error> {
        let segment = Self::open(path, object, keys)?;
        match segment.revisions.iter().find(|revision| revision.is_unfinished) {
            Some(revision) => Err(damaged(path, &format!("holds only a piece of revision {}", revision.number))),
            None => Ok(segment),
        }
    }

    pub(crate) fn piece_from_object(path: &str, revision: i64, object: &[u8], keys: &Keys) -> Result<Self, Error> {
        let piece = Self::open(path, object, keys)?;
        match &piece.revisions[..] {
            [only] if only.number == revision && only.is_unfinished => Ok(piece),
            _ => Err(damaged(path, &format!("is no piece of revision {revision}"))),
        }
    }

    fn open(path: &str, object: &[u8], keys: &Keys) -> Result<Self, Error> {
        let (header, body) = Header::verify(path, object)?;
        let mut plain = Vec::new();
        let mut bounded = decoded(path, body, keys)?.take(Self::LIMIT as u64 + 1);
        bounded.read_to_end(&mut plain).map_err(|error| undecodable(path, &error))?;
        check_size(path, &plain)?;
        let segment = Self::decode(plain.as_slice()).map_err(|error| undecodable(path, &error))?;
        if !segment.revisions.iter().map(|revision| revision.number).eq(header.first.revision..=header.last.revision) {
            return Err(damaged(path, "does not hold the revisions that its header names"));
        }
        Ok(segment)
    }
}

fn check_size(path: &str, plain: &[u8]) -> Result<(), Error> {
    let within = |count: usize, most: usize, unit: &str| {
        if count > most { Err(damaged(path, &format!("holds more than {most} {unit}"))) } else { Ok(()) }
    };
    within(plain.len(), Segment::LIMIT, "bytes")?;
    let Outline { revisions, leases } = Outline::decode(plain).map_err(|error| undecodable(path, &error))?;
    within(revisions.len(), MAX_REVISIONS, "revisions")?;
    within(leases.len(), MAX_CHANGES, "leases")?;
    let merged = Merged::decode(plain).map_err(|error| undecodable(path, &error))?;
    within(merged.revisions.changes.len(), MAX_CHANGES, "changes")
}

pub(super) fn damaged(path: &str, problem: &str) -> Error {
    Error::Damaged { path: path.to_owned(), problem: problem.to_owned() }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{encodings, private_keys, segment};

    #[test]
    fn version_1_stays_readable() {
        let body = hex::decode("0a1b080710e8071a080a016b12017618051a030a01641a050a01651200120408051005").unwrap();
        let moment = r#"{"revision":7,"time":"1970-01-01T00:00:01Z"}"#;
        let sha256 = hex::encode(digest(&SHA256, &body));
        let header = format!("{{\"formatVersion\":1,\"first\":{moment},\"last\":{moment},\"sha256\":\"{sha256}\"}}\n");
        let object = [header.as_bytes(), &body].concat();

        let change =
            |key: &str, value: Option<&str>, lease| Change { key: key.into(), value: value.map(Into::into), lease };
        let changes = vec![change("k", Some("v"), 5), change("d", None, 0), change("e", Some(""), 0)];
        let expected = Segment {
            revisions: vec![Revision { number: 7, seen_at: 1000, changes, ..Revision::default() }],
            leases: [(5, 5)].into(),
        };
        assert_eq!(Segment::from_object("p", &object, &Keys::default()).unwrap(), expected);
        assert_eq!(expected.to_object(&Encoding::default(), None, None).unwrap().unwrap(), object);

        let newer = [header.replace("\"formatVersion\":1", "\"formatVersion\":3").as_bytes(), &body].concat();
        assert!(
            Segment::from_object("p", &newer, &Keys::default()).unwrap_err().to_string().contains("formatVersion 3")
        );
    }

    #[test]
    fn only_a_plain_segment_shows_the_checksum_of_its_last_put() {
        let put = Fingerprint { size: 9, crc: Some(7), ..Fingerprint::default() };
        for encoding in encodings() {
            let object = segment(3..=5).to_object(&encoding, None, Some(put)).unwrap().unwrap();
            let (stored, is_encrypted) =
                (Header::parse("p", &object).unwrap().0.fingerprint.unwrap(), encoding.format().encrypted);
            assert_eq!(stored.crc.is_none(), is_encrypted);
            assert!(put.fits(stored) && !Fingerprint { size: 8, ..put }.fits(stored));
            assert_eq!(Fingerprint { crc: Some(8), ..put }.fits(stored), is_encrypted);
        }
    }

    #[test]
    fn the_range_needs_no_key_and_no_damage_passes_for_other_revisions() {
        let (written, keys) = (segment(3..=5), private_keys());
        for encoding in encodings() {
            let object = written.to_object(&encoding, None, None).unwrap().unwrap();
            assert_eq!(Header::parse("p", &object).unwrap().0.last.revision, 5);
            assert_eq!(Segment::from_object("p", &object, &keys).unwrap(), written);
            assert_eq!(Segment::from_object("p", &object, &Keys::default()).is_err(), encoding.format().encrypted);
            for at in (0..object.len()).step_by(3) {
                assert!(Segment::from_object("p", &object[..at], &keys).is_err(), "cut at {at}");
                let mut flipped = object.to_vec();
                flipped[at] ^= 1;
                assert!(
                    Segment::from_object("p", &flipped, &keys).ok().is_none_or(|read| read == written),
                    "flip at {at}"
                );
            }
        }
    }
}
