//! Compresses with zstd, then encrypts with age.

use std::{
    collections::BTreeSet,
    io::{self, Write},
    mem,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
};

use age::stream::StreamWriter;
use bytes::Bytes;
use serde::{Deserialize, Serialize};

use crate::Error;

/// Higher levels save little on etcd's pages, and would make the CPU the slowest part of a backup.
const ZSTD_LEVEL: i32 = 1;
/// A post-quantum key has 2,000 characters, and sixteen keys must fit in a segment's header.
const KEY_ID_LENGTH: usize = 16;
pub(crate) const MAX_RECIPIENTS: usize = 16;

/// How objects name the public keys that they are encrypted to: by their last characters, sorted.
pub fn key_ids(recipients: &[String]) -> Vec<String> {
    let id = |key: &str| key[key.floor_char_boundary(key.len().saturating_sub(KEY_ID_LENGTH))..].to_ascii_lowercase();
    recipients.iter().map(|key| id(key.trim())).collect::<BTreeSet<_>>().into_iter().collect()
}

/// How an object is encoded.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Format {
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub compressed: bool,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub encrypted: bool,
}

/// How to write objects. The default leaves them as they are.
#[derive(Clone, Default)]
pub struct Encoding {
    compressed: bool,
    recipients: Vec<Arc<dyn age::Recipient + Send + Sync>>,
    pub(crate) key_ids: Vec<String>,
    /// The size that etcd has announced for the snapshot, or 0.
    pub(crate) expected_size: u64,
}

impl Encoding {
    /// `recipients` are age's public keys, either classic or post-quantum.
    pub fn new(compressed: bool, recipients: &[String]) -> Result<Self, Error> {
        Self::with_at_most(MAX_RECIPIENTS, compressed, recipients)
    }

    pub(crate) fn with_at_most(most: usize, compressed: bool, recipients: &[String]) -> Result<Self, Error> {
        let parse = |(index, text): (usize, &String)| {
            recipient(text.trim()).ok_or_else(|| Error::Recipients {
                problem: format!("[{index}] is not an age public key, as `age-keygen -y` prints it"),
            })
        };
        if recipients.len() > most {
            return Err(Error::Recipients { problem: format!(" has more than {most} keys") });
        }
        let key_ids = key_ids(recipients);
        let recipients = recipients.iter().enumerate().map(parse).collect::<Result<_, _>>()?;
        let encoding = Self { compressed, recipients, key_ids, expected_size: 0 };
        encoding.encryptor()?;
        Ok(encoding)
    }

    /// For a snapshot of about this size, which decides how large the parts of its upload are.
    pub fn for_size(&self, expected_size: u64) -> Self {
        Self { expected_size, ..self.clone() }
    }

    pub(crate) fn compressing(&self, compressed: bool) -> Self {
        Self { compressed, ..self.clone() }
    }

    /// For small objects.
    pub(crate) fn encode_whole(&self, plain: Bytes) -> Result<Vec<u8>, Error> {
        let mut encoder = self.encoder()?;
        Ok([encoder.push(plain)?, encoder.finish()?].concat())
    }

    pub fn format(&self) -> Format {
        Format { compressed: self.compressed, encrypted: !self.recipients.is_empty() }
    }

    fn encryptor(&self) -> Result<Option<age::Encryptor>, Error> {
        let recipients = self.recipients.iter().map(|key| key.as_ref() as &dyn age::Recipient);
        let problem = match age::Encryptor::with_recipients(recipients) {
            Ok(encryptor) => return Ok(Some(encryptor)),
            Err(age::EncryptError::MissingRecipients) => return Ok(None),
            Err(age::EncryptError::IncompatibleRecipients { .. }) => {
                " mixes post-quantum keys with classic ones, which age does not allow".to_owned()
            }
            Err(error) => format!(" cannot be used: {error}"),
        };
        Err(Error::Recipients { problem })
    }

    pub(crate) fn encoder(&self) -> Result<Encoder, Error> {
        let output = SharedBuffer::default();
        let zstd = self.compressed.then(|| {
            let mut zstd = zstd::Encoder::new(Vec::new(), ZSTD_LEVEL)?;
            zstd.include_checksum(true).map(|()| zstd)
        });
        let age = self.encryptor()?.map(|encryptor| encryptor.wrap_output(output.clone()));
        Ok(Encoder {
            zstd: zstd.transpose().map_err(Error::Encode)?,
            age: age.transpose().map_err(Error::Encode)?,
            output,
        })
    }
}

#[allow(deprecated, reason = "classic keys are what age-keygen makes unless it is told otherwise")]
fn recipient(text: &str) -> Option<Arc<dyn age::Recipient + Send + Sync>> {
    match text.parse::<age::x25519::Recipient>() {
        Ok(classic) => Some(Arc::new(classic)),
        Err(_) => Some(Arc::new(text.parse::<age::pq::Recipient>().ok()?)),
    }
}

/// Encodes one object, a chunk at a time.
pub(crate) struct Encoder {
    zstd: Option<zstd::Encoder<'static, Vec<u8>>>,
    age: Option<StreamWriter<SharedBuffer>>,
    output: SharedBuffer,
}

impl Encoder {
    /// Returns what is ready of the output, which may be nothing.
    pub fn push(&mut self, mut chunk: Bytes) -> Result<Bytes, Error> {
        if let Some(zstd) = &mut self.zstd {
            zstd.write_all(&chunk).map_err(Error::Encode)?;
            chunk = take_exactly(zstd.get_mut());
        }
        if let Some(age) = &mut self.age {
            age.write_all(&chunk).map_err(Error::Encode)?;
            chunk = take_exactly(&mut self.output.bytes());
        }
        Ok(chunk)
    }

    pub fn finish(self) -> Result<Bytes, Error> {
        let rest = self.zstd.map(zstd::Encoder::finish).transpose().map_err(Error::Encode)?.unwrap_or_default();
        let Some(mut age) = self.age else { return Ok(rest.into()) };
        age.write_all(&rest).and_then(|()| age.finish()).map_err(Error::Encode)?;
        Ok(mem::take(&mut *self.output.bytes()).into())
    }
}

/// Spare capacity would stay allocated until the chunk's part has been uploaded.
fn take_exactly(buffer: &mut Vec<u8>) -> Bytes {
    let chunk = Bytes::copy_from_slice(buffer);
    buffer.clear();
    chunk
}

/// A shared output buffer, because age gives no access to its writer until the stream is finished.
#[derive(Clone, Default)]
struct SharedBuffer(Arc<Mutex<Vec<u8>>>);

impl SharedBuffer {
    fn bytes(&self) -> MutexGuard<'_, Vec<u8>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Write for SharedBuffer {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.bytes().write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{private_key, public_key};

    #[test]
    fn a_bad_recipient_is_named_by_its_position_and_not_quoted() {
        let post_quantum = age::pq::Identity::generate().to_public().to_string();
        assert!(Encoding::new(false, &[format!(" {post_quantum}\r\n")]).unwrap().format().encrypted);
        for (second, cause) in
            [(private_key().as_str(), "[1] is not"), (&public_key()[1..], "[1] is not"), (&post_quantum, "mixes")]
        {
            let message = Encoding::new(false, &[public_key(), second.to_owned()]).err().unwrap().to_string();
            assert!(message.contains(cause) && !message.contains(second), "{message}");
        }
    }
}
