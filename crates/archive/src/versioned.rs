//! JSON documents that carry a `formatVersion`.

use serde::{Deserialize, de::DeserializeOwned};

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Version {
    format_version: u64,
}

/// Whether a later release wrote the document.
pub(crate) fn is_later(json: &[u8], known: u64) -> bool {
    serde_json::from_slice::<Version>(json).is_ok_and(|version| version.format_version > known)
}

/// The error completes a sentence about the document. Fields that `T` does not know are ignored.
pub(crate) fn parse<T: DeserializeOwned>(json: &[u8], known: u64) -> Result<T, String> {
    let invalid = |error| format!("cannot be parsed: {error}");
    match serde_json::from_slice::<Version>(json).map_err(invalid)?.format_version {
        version if (1..=known).contains(&version) => serde_json::from_slice(json).map_err(invalid),
        other => Err(format!("has formatVersion {other}, and this release reads only up to {known}")),
    }
}
