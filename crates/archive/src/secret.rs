//! Text from the keys of a Secret.

use std::collections::BTreeMap;

use crate::Error;

/// The keys and values of a store's Secret.
pub type SecretData = BTreeMap<String, Vec<u8>>;

/// The value of `key` without a byte-order mark or surrounding white space; `None` if that leaves nothing.
pub(crate) fn text(secret: &SecretData, key: &'static str) -> Result<Option<String>, Error> {
    let Some(bytes) = secret.get(key) else { return Ok(None) };
    let text = decode(bytes).ok_or_else(|| Error::BadKey { key, problem: "is not text".to_owned() })?;
    let text = text.trim_start_matches('\u{feff}').trim();
    Ok((!text.is_empty()).then(|| text.to_owned()))
}

/// Like [`text`], for a file that is parsed whole, which can take a hundred times its size.
pub(crate) fn file(secret: &SecretData, key: &'static str) -> Result<Option<String>, Error> {
    match secret.get(key) {
        Some(bytes) if bytes.len() > 64 << 10 => {
            Err(Error::BadKey { key, problem: "is larger than 64 KiB".to_owned() })
        }
        _ => text(secret, key),
    }
}

/// Like [`text`], for a key or a token that goes into an HTTP header.
pub(crate) fn word(secret: &SecretData, key: &'static str) -> Result<Option<String>, Error> {
    match text(secret, key)? {
        Some(word) if !word.chars().all(|c| c.is_ascii_graphic() && !matches!(c, '"' | '\'')) => {
            Err(Error::BadKey { key, problem: "must be one word of printable ASCII, without quotes".to_owned() })
        }
        word => Ok(word),
    }
}

pub(crate) fn decode(bytes: &[u8]) -> Option<String> {
    // UTF-16 is what `>` writes in Windows PowerShell.
    let unit: fn([u8; 2]) -> u16 = match bytes {
        [0xff, 0xfe, ..] => u16::from_le_bytes,
        [0xfe, 0xff, ..] => u16::from_be_bytes,
        _ => return String::from_utf8(bytes.to_vec()).ok(),
    };
    let (pairs, []) = bytes.as_chunks::<2>() else { return None };
    char::decode_utf16(pairs.iter().copied().map(unit)).collect::<Result<_, _>>().ok()
}
