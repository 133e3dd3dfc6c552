//! etcd's snapshot format: a database of whole pages, then its SHA-256.

use ring::digest::{Context, SHA256, SHA256_OUTPUT_LEN as TRAILER};

/// etcd's own restore recognises the trailer by the length modulo this.
const SECTOR: u64 = 512;

/// A snapshot whose trailing checksum matched.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Verified {
    /// Length in bytes, trailer included.
    pub size: u64,
    /// Hex SHA-256 of the whole file, as `sha256sum` prints it.
    pub sha256: String,
}

pub(crate) struct Verifier {
    digest: Context,
    /// The last bytes seen, kept out of the digest because they may be the trailer.
    tail: Vec<u8>,
    size: u64,
}

impl Verifier {
    pub fn new() -> Self {
        Self { digest: Context::new(&SHA256), tail: Vec::new(), size: 0 }
    }

    pub fn size(&self) -> u64 {
        self.size
    }

    pub fn update(&mut self, chunk: &[u8]) {
        self.size += chunk.len() as u64;
        let surplus = (self.tail.len() + chunk.len()).saturating_sub(TRAILER);
        let from_tail = surplus.min(self.tail.len());
        self.digest.update(self.tail.drain(..from_tail).as_slice());
        let (body, rest) = chunk.split_at(surplus - from_tail);
        self.digest.update(body);
        self.tail.extend_from_slice(rest);
    }

    /// The error completes the sentence "the snapshot …".
    pub fn finish(mut self) -> Result<Verified, String> {
        if self.size < SECTOR || self.size % SECTOR != TRAILER as u64 {
            return Err(format!("ends after {} bytes without etcd's checksum", self.size));
        }
        if self.digest.clone().finish().as_ref() != self.tail {
            return Err("does not match its own SHA-256 checksum".to_owned());
        }
        self.digest.update(&self.tail);
        Ok(Verified { size: self.size, sha256: hex::encode(self.digest.finish()) })
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::testing::{seeded, snapshot};

    fn verify(bytes: &[u8], chunk: usize) -> Result<Verified, String> {
        let mut verifier = Verifier::new();
        bytes.chunks(chunk).for_each(|chunk| verifier.update(chunk));
        verifier.finish()
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn chunking_does_not_matter(chunk in 1..200usize) {
            let file = snapshot(1024);
            let sha256 = hex::encode(ring::digest::digest(&SHA256, &file));
            prop_assert_eq!(verify(&file, chunk), Ok(Verified { size: 1056, sha256 }));
        }
    }

    #[test]
    fn every_cut_and_every_flipped_byte_is_caught() {
        let file = snapshot(1024);
        for at in 0..file.len() {
            assert!(verify(&file[..at], 100).is_err(), "cut at {at}");
            let mut flipped = file.to_vec();
            flipped[at] ^= 1;
            assert!(verify(&flipped, 100).is_err(), "flip at {at}");
        }
    }

    #[test]
    fn the_checksum_of_nothing_is_not_a_snapshot() {
        assert!(verify(&snapshot(0), 32).is_err());
    }
}
