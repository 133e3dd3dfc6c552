//! bbolt's file format: two meta pages, then a B+tree of buckets, each of which is a B+tree of keys.
//!
//! bbolt writes numbers in its machine's byte order. Only little-endian files are read.

mod read;
#[cfg(test)]
mod tests;
mod write;

use std::hash::Hasher;

use fnv::FnvHasher;
pub(crate) use read::{Bucket, Database, Entry, Source};
pub(crate) use write::Writer;

pub(crate) const MAGIC: u32 = 0xed0c_daed;
const VERSION: u32 = 2;
/// A page begins with its ID (8 bytes), its kind (2), its number of elements (2) and of overflow pages (4).
pub(crate) const HEADER: usize = 16;
/// In a branch: the key's offset (4), its length (4) and the child (8).
/// In a leaf: flags (4), the key's offset (4), its length (4) and that of the value after it (4).
const ELEMENT: usize = 16;
/// A bucket is its root page (8) and a sequence number (8). With no root page, a leaf follows.
const BUCKET_HEADER: usize = 16;

const BRANCH: u64 = 1;
const LEAF: u64 = 2;
const META: u64 = 4;
/// The flag of a leaf's element whose value is a bucket.
const IS_BUCKET: u64 = 1;

#[derive(Clone, Copy)]
struct Meta {
    page_size: u64,
    root: u64,
    /// The number of pages in use. The file may be longer.
    pages: u64,
    transaction: u64,
}

impl Meta {
    const SIZE: usize = HEADER + 64;

    fn parse(page: &[u8; Self::SIZE]) -> Option<Self> {
        let field = |offset, width| number(page, HEADER + offset, width);
        let meta =
            Self { page_size: field(8, 4)?, root: field(16, 8)?, pages: field(40, 8)?, transaction: field(48, 8)? };
        let is_sound = (field(0, 4)?, field(4, 4)?) == (MAGIC.into(), VERSION.into())
            && field(56, 8)? == fnv(&page[HEADER..HEADER + 56])
            && page_sizes().any(|size| size == meta.page_size);
        is_sound.then_some(meta)
    }

    fn to_page(self) -> Vec<u8> {
        let mut page = header(self.transaction % 2, META, 0, 0);
        page.extend([MAGIC, VERSION, self.page_size as u32, 0].map(u32::to_le_bytes).as_flattened());
        // All ones stands for no freelist, which is how etcd writes its files.
        page.extend([self.root, 0, u64::MAX, self.pages, self.transaction].map(u64::to_le_bytes).as_flattened());
        page.extend(fnv(&page[HEADER..]).to_le_bytes());
        page.resize(self.page_size as usize, 0);
        page
    }
}

/// etcd uses its operating system's page size.
fn page_sizes() -> impl Iterator<Item = u64> {
    (9..=16).map(|power| 1 << power)
}

fn header(id: u64, kind: u64, elements: usize, overflow: u64) -> Vec<u8> {
    [id, kind | (elements as u64) << 16 | overflow << 32].map(u64::to_le_bytes).concat()
}

fn number(bytes: &[u8], offset: usize, width: usize) -> Option<u64> {
    let mut digits = [0; 8];
    digits[..width].copy_from_slice(bytes.get(offset..offset + width)?);
    Some(u64::from_le_bytes(digits))
}

fn fnv(bytes: &[u8]) -> u64 {
    let mut hasher = FnvHasher::default();
    hasher.write(bytes);
    hasher.finish()
}
