//! The SHA-256 that follows the database in a snapshot.

use std::io::{self, Read, Seek, Write};

use ring::digest::{Context, SHA256};

pub(crate) const TRAILER: u64 = 32;
/// etcd's own restore recognises the trailer by the length modulo this.
pub(crate) const SECTOR: u64 = 512;

/// Describes a whole file, trailer included.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Digest {
    pub size: u64,
    /// In hex, as `sha256sum` prints it.
    pub sha256: String,
}

/// The hash of a database, which is all of a snapshot but its trailer.
pub(crate) struct Hash {
    context: Context,
    size: u64,
}

impl Hash {
    /// Reads the first `size` bytes of `file`, and leaves it after them.
    pub fn of(mut file: impl Read + Seek, size: u64) -> io::Result<Self> {
        file.rewind()?;
        let (mut context, mut buffer) = (Context::new(&SHA256), vec![0; size.min(256 << 10) as usize]);
        let mut left = size;
        while left > 0 {
            let length = left.min(buffer.len() as u64);
            let chunk = &mut buffer[..length as usize];
            file.read_exact(chunk)?;
            context.update(chunk);
            left -= length;
        }
        Ok(Self { context, size })
    }

    pub fn trailer(&self) -> Vec<u8> {
        self.context.clone().finish().as_ref().to_vec()
    }

    pub fn with_trailer(mut self) -> Digest {
        self.context.update(&self.trailer());
        Digest { size: self.size + TRAILER, sha256: hex::encode(self.context.finish()) }
    }
}

/// Makes a snapshot of the database that fills `file`.
pub(crate) fn append(mut file: impl Read + Write + Seek) -> io::Result<Digest> {
    let size = file.seek(io::SeekFrom::End(0))?;
    let hash = Hash::of(&mut file, size)?;
    file.write_all(&hash.trailer())?;
    file.flush()?;
    Ok(hash.with_trailer())
}
