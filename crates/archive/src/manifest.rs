//! The JSON document that describes a backup.

use bytes::Bytes;
use futures::{
    StreamExt,
    stream::{self, BoxStream},
};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::{
    Encoding, Error, Format, Moment, encode::MAX_RECIPIENTS, fetch::read_whole, location::file_name, store::Store,
    upload::Uploaded, versioned,
};

/// Raised only for a change that an older reader would misread. Readers ignore fields that they do not know.
const FORMAT_VERSION: u64 = 1;
const MAX_BYTES: usize = 64 << 10;
const CONCURRENT_READS: usize = 8;
/// How many manifests are read where nothing depends on reading them all.
pub(crate) const RECENT: usize = 32;
/// How many manifests an operator holds at once for one object.
pub(crate) const MOST_READ: usize = 10_000;
/// Of all its names and versions together. The longest key takes two thirds of it.
const MAX_TEXT_BYTES: usize = 1024;

/// Rises with each change of users, roles or passwords, and when authentication is turned on or off.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct AuthVersion(pub i64);

impl AuthVersion {
    /// The version of a cluster that has never had a user.
    pub const UNTOUCHED: Self = Self::new(1, false);
    /// Authentication is on, and etcd does not tell its auth revision.
    pub const UNKNOWN: Self = Self::new(0, true);

    /// etcd raises its auth revision for each change but the one that turns authentication on.
    pub const fn new(auth_revision: i64, is_enabled: bool) -> Self {
        Self(auth_revision.saturating_mul(2).saturating_add(is_enabled as i64))
    }
}

/// Where, when and how a snapshot was taken.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Origin {
    pub started_at: Timestamp,
    /// Read just before the snapshot, which therefore holds at least this revision.
    pub revision: i64,
    pub etcd_version: String,
    /// In hex.
    #[serde(rename = "clusterID")]
    pub cluster_id: String,
    /// In hex.
    #[serde(rename = "memberID")]
    pub member_id: String,
    /// Read just after the snapshot began, which therefore holds nothing later. Unknown after a crash.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub at_most: Option<Moment>,
    /// The member had no quorum, so the cluster may have committed more.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub possibly_stale: bool,
    /// It was taken outside the schedule: on request, or for the change log.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub unscheduled: bool,
    /// The schedule's age in seconds at this slot, not counting the time in which a backup was overdue.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub schedule_age: Option<i64>,
    /// The chain of the change log that continues from it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub chain: Option<String>,
    /// Read just before a snapshot with a chain, which therefore holds at least these users, roles and passwords.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub auth_version: Option<AuthVersion>,
    /// The [IDs](crate::key_ids) of the keys that it is encrypted to. Older manifests lack them.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub recipients: Vec<String>,
    #[serde(flatten)]
    pub format: Format,
}

impl Origin {
    pub(crate) fn encoded(self, encoding: &Encoding) -> Self {
        Self { format: encoding.format(), recipients: encoding.key_ids.clone(), ..self }
    }

    /// `None` if it is encrypted to keys that were not recorded.
    pub fn known_recipients(&self) -> Option<Vec<String>> {
        (!self.format.encrypted || !self.recipients.is_empty()).then(|| self.recipients.clone())
    }

    pub(crate) fn highest(&self) -> i64 {
        self.at_most.map_or(self.revision, |at_most| at_most.revision)
    }

    /// How far the change log continues from this snapshot, given the first revision and the end of its chain.
    pub(crate) fn log_end(&self, extent: Option<(i64, Moment)>) -> Option<Moment> {
        match extent {
            Some((first, end)) if first - 1 <= self.revision && end.revision >= self.highest() => Some(end),
            _ => self.at_most.filter(|at_most| at_most.revision == self.revision),
        }
    }
}

/// A verified snapshot in the store.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct Manifest {
    format_version: u64,
    /// The last segment of the snapshot's key, so that a folder of backups can be moved.
    pub object: String,
    pub size: u64,
    /// Hex SHA-256 of the whole object.
    pub sha256: String,
    /// The size of what a compressed or encrypted object holds. Unknown after a crash, if it is encrypted.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    decoded_size: Option<u64>,
    /// The schedule's slot; absent for a one-shot backup.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub slot: Option<Timestamp>,
    #[serde(flatten)]
    pub origin: Origin,
}

impl Manifest {
    pub(crate) fn new(key: &str, uploaded: Uploaded, slot: Option<Timestamp>, origin: Origin) -> Self {
        let (Uploaded { size, sha256, decoded_size }, object) = (uploaded, file_name(key).to_owned());
        Self { format_version: FORMAT_VERSION, object, size, sha256, decoded_size, slot, origin }
    }

    /// The size of the file that etcd restores.
    pub fn snapshot_size(&self) -> Option<u64> {
        if self.origin.format == Format::default() { Some(self.size) } else { self.decoded_size }
    }

    pub(crate) fn parse(json: &[u8]) -> Result<Self, String> {
        let manifest: Self = versioned::parse(json, FORMAT_VERSION)?;
        let Origin { etcd_version, cluster_id, member_id, chain, .. } = &manifest.origin;
        let texts = [&manifest.object, &manifest.sha256, etcd_version, cluster_id, member_id].into_iter().chain(chain);
        if texts.map(String::len).sum::<usize>() > MAX_TEXT_BYTES {
            return Err(format!("has more than {MAX_TEXT_BYTES} bytes of names and versions"));
        }
        if manifest.origin.recipients.len() > MAX_RECIPIENTS
            || manifest.origin.recipients.iter().any(|id| id.len() > 16)
        {
            return Err(format!("has more than {MAX_RECIPIENTS} recipients, or one of more than 16 bytes"));
        }
        Ok(manifest)
    }

    pub(crate) async fn read(store: &Store, key: &str) -> Result<Option<Self>, Error> {
        let refuse = |problem| Error::Manifest { path: store.show(key), problem };
        match read_whole(store, key, MAX_BYTES).await {
            Ok(json) => Self::parse(&json).map(Some).map_err(refuse),
            Err(Error::MissingObject { .. }) => Ok(None),
            Err(Error::TooLarge { limit, .. }) => Err(refuse(format!("is too large: the limit is {limit} bytes"))),
            Err(error) => Err(error),
        }
    }

    pub(crate) fn to_json(&self) -> Result<Bytes, Error> {
        let mut json = serde_json::to_vec_pretty(self).map_err(|error| Error::Encode(error.into()))?;
        json.push(b'\n');
        Ok(json.into())
    }
}

/// The outcome for each of `keys`, in their order.
pub(crate) fn read_each(store: &Store, keys: Vec<String>) -> BoxStream<'_, Result<Option<Manifest>, Error>> {
    let read = move |key: String| async move { Manifest::read(store, &key).await };
    stream::iter(keys).map(read).buffered(CONCURRENT_READS).boxed()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{memory, write};

    /// Buckets hold this for ever: it must keep parsing.
    const VERSION_1: &str = r#"{"formatVersion":1,"object":"db_v7_2026-01-02-03:04:06","size":544,"sha256":"ab","slot":"2026-01-02T03:04:05Z","startedAt":"2026-01-02T03:04:06Z","revision":7,"etcdVersion":"3.5.30","clusterID":"c1","memberID":"a2"}"#;

    const WITH_EVERY_FIELD: &str = r#"{"formatVersion":1,"object":"o","size":5,"sha256":"ab","decodedSize":544,"slot":"2026-01-02T03:04:05Z","startedAt":"2026-01-02T03:04:06Z","revision":7,"etcdVersion":"3.5.30","clusterID":"c1","memberID":"a2","atMost":{"revision":8,"time":"2026-01-02T03:04:06.5Z"},"possiblyStale":true,"unscheduled":true,"scheduleAge":60,"chain":"c","authVersion":5,"compressed":true,"encrypted":true}"#;

    #[test]
    fn version_1_round_trips_and_tolerates_new_fields() {
        for json in [VERSION_1, WITH_EVERY_FIELD] {
            let manifest = Manifest::parse(json.replace("\"size\"", "\"later\":[1],\"size\"").as_bytes()).unwrap();
            assert_eq!(serde_json::to_string(&manifest).unwrap(), json);
        }
    }

    #[tokio::test]
    async fn unreadable_manifests_are_refused_by_name() {
        let store = memory();
        for (json, cause) in [
            (r#"{"formatVersion":2}"#.to_owned(), "has formatVersion 2"),
            (r#"{"formatVersion":1}"#.to_owned(), "missing field"),
            (format!("{VERSION_1}{}", " ".repeat(65536)), "the limit is 65536"),
            (VERSION_1.replace("c1", &"c".repeat(1000)), "more than 1024 bytes of names"),
        ] {
            write(&store, "m", json.into()).await;
            let message = Manifest::read(&store, "m").await.unwrap_err().to_string();
            assert!(message.contains("bucket/m") && message.contains(cause), "{message}");
        }
    }
}
