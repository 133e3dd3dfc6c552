//! Decrypts and decompresses an object. Its magic bytes tell whether it needs either.

use std::{
    io::{self, BufRead, BufReader, Cursor, Read},
    sync::Arc,
};

use crate::{Encoding, Error, SecretData, secret};

pub(crate) const AGE_MAGIC: &[u8] = b"age-encryption.org/";
const ZSTD_MAGIC: &[u8] = &[0x28, 0xb5, 0x2f, 0xfd];
/// About twice the size of a header with twenty post-quantum recipients, the most that a spec allows.
const AGE_HEADER_BYTES: u64 = 64 << 10;
const AGE_HEADER_LINES: usize = 1024;

/// Private keys. The default has none, which is enough for what is not encrypted.
#[derive(Clone, Default)]
pub struct Keys(Arc<[Box<dyn age::Identity + Send + Sync>]>);

impl Keys {
    /// Reads each value of the Secret as a file that `age-keygen` wrote. Values that hold something else are skipped.
    pub fn read(secret: &SecretData) -> Result<Self, Error> {
        let mut identities = Vec::new();
        for_each_word(secret, |file| identities.extend(file.into_identities().into_iter().flatten()));
        if identities.is_empty() {
            return Err(Error::NoPrivateKey);
        }
        Ok(Self(identities.into()))
    }
}

/// The public keys of the private ones that [`Keys::read`] finds.
pub fn recipients_of(secret: &SecretData) -> Vec<String> {
    let mut lines = Vec::new();
    // It fails for a word that holds no key.
    for_each_word(secret, |file| drop(file.write_recipients_file(&mut lines)));
    String::from_utf8_lossy(&lines).lines().map(str::to_owned).collect()
}

fn for_each_word(secret: &SecretData, mut visit: impl FnMut(age::IdentityFile<age::NoCallbacks>)) {
    for text in secret.values().map(|bytes| secret::decode(bytes)) {
        let words = text.split(|c: char| c.is_whitespace() || matches!(c, '\u{feff}' | '"' | '\''));
        words.filter_map(|word| age::IdentityFile::from_buffer(word.as_bytes()).ok()).for_each(&mut visit);
    }
}

/// The content of the object at `path`. An error while reading it means that the object is damaged.
pub fn decoded<'a>(path: &str, object: impl BufRead + 'a, keys: &Keys) -> Result<Box<dyn Read + 'a>, Error> {
    let damaged = |error| undecodable(path, &error);
    match starts_with(ZSTD_MAGIC, decrypted(path, object, keys)?).map_err(damaged)? {
        (true, plain) => Ok(Box::new(zstd::Decoder::with_buffer(plain).map_err(damaged)?)),
        (false, plain) => Ok(Box::new(plain)),
    }
}

/// Like [`decoded`], and leaves it compressed.
pub(crate) fn decrypted<'a>(
    path: &str,
    object: impl BufRead + 'a,
    keys: &Keys,
) -> Result<Box<dyn BufRead + 'a>, Error> {
    let damaged = |cause: &dyn std::fmt::Display| undecodable(path, cause);
    let (is_encrypted, object) = starts_with(AGE_MAGIC, object).map_err(|error| damaged(&error))?;
    let plain: Box<dyn BufRead + 'a> = if is_encrypted {
        let object = with_age_header(object).map_err(|error| damaged(&error))?;
        let decryptor = age::Decryptor::new_buffered(object).map_err(|error| damaged(&error))?;
        match decryptor.decrypt(keys.0.iter().map(|key| key.as_ref() as &dyn age::Identity)) {
            Ok(reader) => Box::new(BufReader::new(reader)),
            Err(age::DecryptError::NoMatchingKeys) => {
                let problem = if keys.0.is_empty() { "no key was given" } else { "none of the keys fits" };
                return Err(Error::Encrypted { path: path.to_owned(), problem });
            }
            Err(error) => return Err(damaged(&error)),
        }
    } else {
        Box::new(object)
    };
    Ok(plain)
}

/// The same small object for the keys of `encoding`, compressed as it was. `keys` must open both.
pub(crate) fn reencrypted(path: &str, object: &[u8], keys: &Keys, encoding: &Encoding) -> Result<Vec<u8>, Error> {
    let open = |object: &[u8]| {
        let mut plain = Vec::new();
        decrypted(path, object, keys)?.read_to_end(&mut plain).map_err(|error| undecodable(path, &error))?;
        Ok::<_, Error>(bytes::Bytes::from(plain))
    };
    let plain = open(object)?;
    let copy = encoding.compressing(false).encode_whole(plain.clone())?;
    if open(&copy)? == plain { Ok(copy) } else { Err(Error::Encode(io::Error::other("the copy differs"))) }
}

pub(crate) fn undecodable(path: &str, cause: &dyn std::fmt::Display) -> Error {
    Error::Damaged { path: path.to_owned(), problem: format!("cannot be decoded: {cause}") }
}

/// Limits the header's size. age would buffer a header of any length, and parse it again after each line.
fn with_age_header<R: BufRead>(mut reader: R) -> io::Result<impl BufRead + use<R>> {
    let (mut header, mut bounded) = (Vec::new(), reader.by_ref().take(AGE_HEADER_BYTES));
    for _ in 0..AGE_HEADER_LINES {
        let start = header.len();
        bounded.read_until(b'\n', &mut header)?;
        if header[start..].starts_with(b"---") && header.ends_with(b"\n") {
            return Ok(Cursor::new(header).chain(reader));
        }
    }
    Err(io::Error::other("its age header is cut short, or too long"))
}

/// Also returns a reader that is back at the start.
fn starts_with<R: BufRead>(magic: &[u8], mut reader: R) -> io::Result<(bool, impl BufRead + use<R>)> {
    let mut head = Vec::new();
    reader.by_ref().take(magic.len() as u64).read_to_end(&mut head)?;
    Ok((head == magic, Cursor::new(head).chain(reader)))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{private_key, public_key};

    #[test]
    fn a_key_file_is_read_as_people_save_it() {
        let private = private_key();
        let file = format!("# created: today\n# public key: {}\n{private}\n", public_key());
        let utf16 = format!("\u{feff}{file}").encode_utf16().flat_map(u16::to_le_bytes).collect();
        let texts = [
            file.replace('\n', "\r\n"),
            format!("\u{feff}{private}"),
            format!("  {private} "),
            format!("\"{private}\""),
        ];
        for bytes in texts.map(String::into_bytes).into_iter().chain([utf16]) {
            let secret = SecretData::from([("any name".into(), bytes), ("other".into(), vec![0xff])]);
            assert_eq!(Keys::read(&secret).unwrap().0.len(), 1);
        }
        let only_public = SecretData::from([("key".into(), public_key().into())]);
        assert_eq!(Keys::read(&only_public).err().unwrap().reason(), "SecretInvalid");
    }
}
