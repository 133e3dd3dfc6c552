//! What etcd keeps in its buckets.

use prost::{Message, bytes::Bytes};

use crate::Error;

pub(crate) const KEYS: &[u8] = b"key";
pub(crate) const LEASES: &[u8] = b"lease";
pub(crate) const ALARMS: &[u8] = b"alarm";
pub(crate) const MEMBERS: &[u8] = b"members";
pub(crate) const REMOVED_MEMBERS: &[u8] = b"members_removed";

pub(crate) const AUTH: &[u8] = b"auth";
pub(crate) const AUTH_ENABLED: &[u8] = b"authEnabled";
pub(crate) const AUTH_REVISION: &[u8] = b"authRevision";
pub(crate) const USERS: &[u8] = b"authUsers";
pub(crate) const ROLES: &[u8] = b"authRoles";
pub(crate) const ROOT: &[u8] = b"root";

pub(crate) const CLUSTER: &[u8] = b"cluster";
pub(crate) const CLUSTER_VERSION: &[u8] = b"clusterVersion";

pub(crate) const META: &[u8] = b"meta";
/// From etcd 3.6 on.
pub(crate) const STORAGE_VERSION: &[u8] = b"storageVersion";
pub(crate) const COMPACTIONS: [&[u8]; 2] = [b"finishedCompactRev", b"scheduledCompactRev"];

/// A key of the bucket `key`: the revision, and the change's place in it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Position {
    pub revision: i64,
    pub sub: i64,
    pub is_deletion: bool,
}

impl Position {
    pub fn parse(bytes: &[u8]) -> Result<Self, Error> {
        let parse = || {
            let (revision, rest) = bytes.split_first_chunk()?;
            let (sub, mark) = rest.strip_prefix(b"_")?.split_first_chunk()?;
            let (revision, sub) = (i64::from_be_bytes(*revision), i64::from_be_bytes(*sub));
            let is_sound = (0..i64::MAX).contains(&revision) && sub >= 0 && matches!(mark, b"" | b"t");
            is_sound.then_some(Self { revision, sub, is_deletion: !mark.is_empty() })
        };
        parse().ok_or_else(|| Error::damaged("has an entry whose revision cannot be read"))
    }

    pub fn start_of(revision: i64) -> Self {
        Self { revision, sub: 0, is_deletion: false }
    }

    pub fn to_bytes(self) -> Vec<u8> {
        let mark: &[u8] = if self.is_deletion { b"t" } else { b"" };
        [&self.revision.to_be_bytes()[..], b"_", &self.sub.to_be_bytes(), mark].concat()
    }
}

/// `mvccpb.KeyValue`. A deletion has only its key.
#[derive(Message)]
pub(crate) struct KeyValue {
    #[prost(bytes = "bytes", tag = "1")]
    pub key: Bytes,
    #[prost(int64, tag = "2")]
    pub create_revision: i64,
    #[prost(int64, tag = "3")]
    pub mod_revision: i64,
    #[prost(int64, tag = "4")]
    pub version: i64,
    #[prost(bytes = "bytes", tag = "5")]
    pub value: Bytes,
    #[prost(int64, tag = "6")]
    pub lease: i64,
}

impl KeyValue {
    pub fn parse(bytes: impl Into<Bytes>, revision: i64) -> Result<Self, Error> {
        Self::decode(bytes.into())
            .map_err(|error| Error::damaged(format!("has an entry of revision {revision} that is not a key: {error}")))
    }
}

/// `leasepb.Lease`, under its ID in big-endian order.
#[derive(Message)]
pub(crate) struct Lease {
    #[prost(int64, tag = "1")]
    pub id: i64,
    #[prost(int64, tag = "2")]
    pub ttl: i64,
}

/// `authpb.User`, without the option that lets it have no password.
#[derive(Message)]
pub(crate) struct User {
    #[prost(bytes = "vec", tag = "1")]
    pub name: Vec<u8>,
    #[prost(bytes = "vec", tag = "2")]
    pub password_hash: Vec<u8>,
    #[prost(string, repeated, tag = "3")]
    pub roles: Vec<String>,
}

/// `etcdserverpb.AlarmMember`, which is the key of its entry.
#[derive(Message)]
pub(crate) struct Alarm {
    #[prost(int32, tag = "2")]
    pub kind: i32,
}

impl Alarm {
    pub const NO_SPACE: i32 = 1;
    pub const CORRUPT: i32 = 2;
}
