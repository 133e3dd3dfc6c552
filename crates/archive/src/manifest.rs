//! The JSON document that describes a backup.

use jiff::Timestamp;
use object_store::{ObjectStoreExt, PutMode};
use serde::{Deserialize, Serialize};

use crate::{
    Error, Verified,
    location::file_name,
    store::{STALL, Store},
};

/// Raised only for a change that an older reader would misread. Readers ignore fields that they do not know.
const FORMAT_VERSION: u64 = 1;
const MAX_BYTES: u64 = 64 << 10;

/// Where and when a snapshot was taken.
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
    /// The schedule's slot; absent for a one-shot backup.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub slot: Option<Timestamp>,
    #[serde(flatten)]
    pub origin: Origin,
}

impl Manifest {
    pub(crate) fn new(key: &str, verified: Verified, slot: Option<Timestamp>, origin: Origin) -> Self {
        let Verified { size, sha256 } = verified;
        Self { format_version: FORMAT_VERSION, object: file_name(key).to_owned(), size, sha256, slot, origin }
    }

    fn parse(json: &[u8]) -> Result<Self, String> {
        #[derive(Deserialize)]
        #[serde(rename_all = "camelCase")]
        struct Header {
            format_version: u64,
        }
        let invalid = |error| format!("cannot be parsed: {error}");
        match serde_json::from_slice::<Header>(json).map_err(invalid)?.format_version {
            FORMAT_VERSION => serde_json::from_slice(json).map_err(invalid),
            other => Err(format!("has formatVersion {other}, and this release reads only {FORMAT_VERSION}")),
        }
    }

    pub(crate) async fn read(store: &Store, key: &str) -> Result<Option<Self>, Error> {
        let refuse = |problem| Error::Manifest { path: store.show(key), problem };
        let response = match store.call("read", key, STALL, store.client.get(&store.path(key)?)).await {
            Err(Error::MissingObject { .. }) => return Ok(None),
            other => other?,
        };
        if response.meta.size > MAX_BYTES {
            return Err(refuse(format!("has {} bytes, and the limit is {MAX_BYTES}", response.meta.size)));
        }
        Self::parse(&store.call("read", key, STALL, response.bytes()).await?).map(Some).map_err(refuse)
    }

    /// Returns false if the mode is `Create` and the key is taken.
    pub(crate) async fn write(&self, store: &Store, key: &str, mode: PutMode) -> Result<bool, Error> {
        let mut json = serde_json::to_vec_pretty(self)
            .map_err(|error| Error::Manifest { path: store.show(key), problem: error.to_string() })?;
        json.push(b'\n');
        let path = store.path(key)?;
        let put = async {
            match store.client.put_opts(&path, json.into(), mode.into()).await {
                Err(object_store::Error::AlreadyExists { .. } | object_store::Error::Precondition { .. }) => Ok(false),
                other => other.map(|_| true),
            }
        };
        store.call("write", key, STALL, put).await
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{memory, write};

    /// Buckets hold this for ever: it must keep parsing.
    const VERSION_1: &str = r#"{"formatVersion":1,"object":"db_v7_2026-01-02-03:04:06","size":544,"sha256":"ab","slot":"2026-01-02T03:04:05Z","startedAt":"2026-01-02T03:04:06Z","revision":7,"etcdVersion":"3.5.30","clusterID":"c1","memberID":"a2"}"#;

    #[test]
    fn version_1_round_trips_and_tolerates_new_fields() {
        let manifest = Manifest::parse(VERSION_1.replace("\"size\"", "\"later\":[1],\"size\"").as_bytes()).unwrap();
        assert_eq!(serde_json::to_string(&manifest).unwrap(), VERSION_1);
    }

    #[tokio::test]
    async fn unreadable_manifests_are_refused_by_name() {
        let store = memory();
        for (json, cause) in [
            (r#"{"formatVersion":2}"#.to_owned(), "has formatVersion 2"),
            (r#"{"formatVersion":1}"#.to_owned(), "missing field"),
            (format!("{VERSION_1}{}", " ".repeat(65536)), "the limit is 65536"),
        ] {
            write(&store, "m", json.into()).await;
            let message = Manifest::read(&store, "m").await.unwrap_err().to_string();
            assert!(message.contains("bucket/m") && message.contains(cause), "{message}");
        }
    }
}
