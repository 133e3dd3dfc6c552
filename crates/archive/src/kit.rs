//! The recovery kit: what is needed, beside a snapshot, to bring back its cluster and its schedule.

use bytes::Bytes;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use std::io::Read;

use crate::{
    Archive, Encoding, Error, Keys,
    decode::{AGE_MAGIC, decoded, undecodable},
    fetch::{is_encrypted, read_whole},
    names::ONE_SHOT_KIT,
    versioned,
};

const FORMAT_VERSION: u64 = 1;

/// The specs are JSON here, since this crate knows nothing of Kubernetes.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct Kit {
    format_version: u64,
    pub written_at: Timestamp,
    /// The EtcdCluster: its name, namespace and spec, and what its status has resolved.
    pub cluster: Value,
    /// The EtcdBackup's name and spec.
    pub backup: Value,
    /// The cluster's Secrets, as the cluster operator encrypted them.
    #[serde(default, skip_serializing_if = "Option::is_none", with = "base64_bytes")]
    pub secrets: Option<Vec<u8>>,
}

impl Kit {
    /// As stored and as decoded. It is above two specs and a Secret of the largest size.
    pub const LIMIT: usize = 4 << 20;

    pub fn new(written_at: Timestamp, cluster: Value, backup: Value, secrets: Option<Vec<u8>>) -> Self {
        Self { format_version: FORMAT_VERSION, written_at, cluster, backup, secrets }
    }

    pub(crate) fn to_object(&self, encoding: &Encoding) -> Result<Bytes, Error> {
        let json = serde_json::to_vec(self).map_err(|error| Error::Encode(error.into()))?;
        Ok(encoding.encode_whole(json.into())?.into())
    }

    pub(crate) fn from_object(path: &str, object: &[u8], keys: &Keys) -> Result<Self, Error> {
        let (json, path) = (decode(path, object, keys)?, path.to_owned());
        versioned::parse(&json, FORMAT_VERSION).map_err(|problem| {
            if versioned::is_later(&json, FORMAT_VERSION) {
                Error::LaterFormat { path, problem }
            } else {
                Error::Damaged { path, problem }
            }
        })
    }

    /// Decrypts [`secrets`](Self::secrets). `path` names the kit in errors.
    pub fn open_secrets(&self, path: &str, keys: &Keys) -> Result<Option<Vec<u8>>, Error> {
        self.secrets.as_deref().map(|secrets| decode(path, secrets, keys)).transpose()
    }
}

fn decode(path: &str, object: &[u8], keys: &Keys) -> Result<Vec<u8>, Error> {
    let (mut plain, limit) = (Vec::new(), Kit::LIMIT as u64);
    decoded(path, object, keys)?.take(limit + 1).read_to_end(&mut plain).map_err(|error| undecodable(path, &error))?;
    if plain.len() > Kit::LIMIT { Err(Error::TooLarge { path: path.to_owned(), limit }) } else { Ok(plain) }
}

impl Archive {
    /// The key of the kit of a one-shot backup to this path.
    pub fn one_shot_kit(&self) -> Result<String, Error> {
        Ok(format!("{}{ONE_SHOT_KIT}", self.location.object()?))
    }

    /// `key` is within the bucket.
    pub async fn write_kit(&self, key: &str, kit: &Kit, encoding: &Encoding) -> Result<(), Error> {
        self.store.put(key, kit.to_object(encoding)?).await
    }

    /// `None` if there is no such object. Refuses a plain kit if the object at the path of `snapshot` is encrypted.
    pub async fn read_kit_beside(&self, snapshot: &Archive, key: &str, keys: &Keys) -> Result<Option<Kit>, Error> {
        let object = match read_whole(&self.store, key, Kit::LIMIT).await {
            Err(Error::MissingObject { .. }) => return Ok(None),
            object => object?,
        };
        let path = self.store.show(key);
        if !object.starts_with(AGE_MAGIC) && is_encrypted(&snapshot.store, &snapshot.location.key).await? {
            let problem = "it is not encrypted although the snapshot is, so it may be forged".to_owned();
            return Err(Error::Damaged { path, problem });
        }
        Kit::from_object(&path, &object, keys).map(Some)
    }
}

mod base64_bytes {
    use base64::{Engine, prelude::BASE64_STANDARD};
    use serde::{Deserialize, Deserializer, Serialize, Serializer, de::Error};

    pub fn serialize<S: Serializer>(bytes: &Option<Vec<u8>>, serializer: S) -> Result<S::Ok, S::Error> {
        bytes.as_ref().map(|bytes| BASE64_STANDARD.encode(bytes)).serialize(serializer)
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<Vec<u8>>, D::Error> {
        let text = Option::<String>::deserialize(deserializer)?;
        text.map(|text| BASE64_STANDARD.decode(text).map_err(Error::custom)).transpose()
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::testing::{archive, at, encodings, memory, private_keys, read, write};

    #[tokio::test]
    async fn a_kit_is_encoded_as_asked_and_one_that_is_not_ours_is_refused() {
        let (archive, keys) = (archive(&memory()), private_keys());
        let kit = Kit::new(at(1), json!({"spec": "private"}), json!({}), Some(vec![0, 255]));
        write(&archive.store, "db", "data".into()).await;
        assert_eq!(archive.read_kit_beside(&archive, "k", &keys).await.unwrap(), None);
        for encoding in encodings() {
            archive.write_kit("k", &kit, &encoding).await.unwrap();
            assert_eq!(archive.read_kit_beside(&archive, "k", &keys).await.unwrap().unwrap(), kit);
            assert_eq!(
                archive.read_kit_beside(&archive, "k", &Keys::default()).await.is_err(),
                encoding.format().encrypted
            );
        }
        assert!(!String::from_utf8_lossy(&read(&archive.store, "k").await.unwrap()).contains("private"));

        let file = format!("# a comment\n\n{}\n", crate::testing::private_key());
        assert_eq!(crate::recipients_of(&[("key".to_owned(), file.into())].into()), [crate::testing::public_key()]);

        let later = br#"{"formatVersion":2}"#.to_vec();
        let bomb = zstd::encode_all(&vec![b' '; Kit::LIMIT + 1][..], 1).unwrap();
        for (object, reason) in [(bomb, "TooLarge"), (b"{".to_vec(), "ObjectDamaged"), (later, "ManifestUnreadable")] {
            write(&archive.store, "k", object.into()).await;
            assert_eq!(archive.read_kit_beside(&archive, "k", &keys).await.unwrap_err().reason(), reason);
        }
    }

    #[tokio::test]
    async fn a_plain_kit_is_refused_beside_an_encrypted_snapshot() {
        let (archive, kit) = (archive(&memory()), Kit::new(at(1), json!({}), json!({}), None));
        for of_snapshot in encodings() {
            write(&archive.store, "db", of_snapshot.encode_whole("data".into()).unwrap().into()).await;
            for of_kit in encodings() {
                archive.write_kit("k", &kit, &of_kit).await.unwrap();
                let is_refused = archive.read_kit_beside(&archive, "k", &private_keys()).await.is_err();
                assert_eq!(is_refused, of_snapshot.format().encrypted && !of_kit.format().encrypted);
            }
        }
    }
}
