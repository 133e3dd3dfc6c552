//! Text from the keys of a Secret.

use std::{borrow::Cow, collections::BTreeMap};

use crate::Error;

/// The keys and values of a store's Secret.
pub type SecretData = BTreeMap<String, Vec<u8>>;

/// The value of `key` without a byte-order mark or surrounding white space; `None` if that leaves nothing.
pub(crate) fn text(secret: &SecretData, key: &'static str) -> Result<Option<String>, Error> {
    let Some(bytes) = secret.get(key) else { return Ok(None) };
    let text = decode(bytes);
    if text.contains('\0') {
        return Err(Error::BadKey { key, problem: "is not text: save it as UTF-8".to_owned() });
    }
    let text = text.trim();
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

/// Like [`text`], for one value: without lines of comment, or quotes around it. Its lines are joined by spaces.
pub(crate) fn value(secret: &SecretData, key: &'static str) -> Result<Option<String>, Error> {
    let Some(text) = text(secret, key)? else { return Ok(None) };
    let lines: Vec<_> =
        text.split(['\r', '\n']).map(str::trim).filter(|line| !line.is_empty() && !line.starts_with('#')).collect();
    let value = lines.join(" ");
    let bare = ['"', '\''].iter().find_map(|&quote| value.strip_prefix(quote)?.strip_suffix(quote)).unwrap_or(&value);
    Ok((!bare.is_empty()).then(|| bare.to_owned()))
}

/// Like [`value`], for a key or a token that goes into an HTTP header.
pub(crate) fn word(secret: &SecretData, key: &'static str) -> Result<Option<String>, Error> {
    match value(secret, key)? {
        Some(word) if !word.chars().all(|c| c.is_ascii_graphic() && !matches!(c, '"' | '\'')) => {
            Err(Error::BadKey { key, problem: "must be one word of printable ASCII, without quotes".to_owned() })
        }
        word => Ok(word),
    }
}

/// UTF-8, or what a byte-order mark says: `>` in Windows PowerShell writes UTF-16.
pub(crate) fn decode(bytes: &[u8]) -> Cow<'_, str> {
    encoding_rs::UTF_8.decode(bytes).0
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(bytes: &[u8]) -> Result<Option<String>, Error> {
        word(&[("token".to_owned(), bytes.to_vec())].into(), "token")
    }

    #[test]
    fn a_value_is_read_as_people_save_it() {
        let utf16 = |unit: fn(u16) -> [u8; 2]| "\u{feff}t0k#n \r\n".encode_utf16().flat_map(unit).collect::<Vec<_>>();
        let texts = ["\u{feff}t0k#n\r\n", "\"t0k#n\" \r\n", "'t0k#n'", "# ours\r\rt0k#n\n  # until May\n"];
        let others = [utf16(u16::to_le_bytes), utf16(u16::to_be_bytes), b"# cl\xe9\nt0k#n".to_vec()];
        for bytes in texts.map(Vec::from).into_iter().chain(others) {
            assert_eq!(read(&bytes).unwrap().as_deref(), Some("t0k#n"), "{bytes:?}");
        }
        assert!(read(&utf16(u16::to_le_bytes)[2..]).unwrap_err().to_string().ends_with("save it as UTF-8"));
        assert!(read(b"one\ntwo").unwrap_err().to_string().contains("one word"));
    }
}
