//! Reads one value from a snapshot, which is a bbolt database: a B+tree of buckets, each a B+tree of keys.

use std::{fs::File, io, os::unix::fs::FileExt};

const MAGIC: u64 = 0xED0C_DAED;
/// A page begins with its number (8 bytes), flags (2), count of elements (2) and count of overflow pages (4).
const HEADER: usize = 16;
const ELEMENT: usize = 16;
const BRANCH: u64 = 1;
const LEAF: u64 = 2;
/// The buckets that we read are small, so anything beyond these is damage.
const LARGEST_PAGE: u64 = 16 << 20;
const DEEPEST: usize = 16;

/// `None` if the bucket or the key does not exist.
pub(super) fn read(file: &File, bucket: &[u8], key: &[u8]) -> io::Result<Option<Vec<u8>>> {
    // In a snapshot both meta pages name the same root.
    let mut meta = [0; HEADER + 24];
    file.read_exact_at(&mut meta, 0)?;
    if number(&meta, HEADER, 4)? != MAGIC {
        return Err(damage());
    }
    let largest_page = file.metadata()?.len().min(LARGEST_PAGE);
    let tree = Tree { file, page_size: number(&meta, HEADER + 8, 4)?, largest_page };
    let Some(bucket) = tree.find(tree.page(number(&meta, HEADER + 16, 8)?)?, bucket)? else { return Ok(None) };
    // A bucket is its root's number and a counter. A small one has no page of its own, but follows those two.
    let root = match number(&bucket, 0, 8)? {
        0 => bucket.get(16..).ok_or_else(damage)?.to_vec(),
        root => tree.page(root)?,
    };
    tree.find(root, key)
}

struct Tree<'a> {
    file: &'a File,
    page_size: u64,
    largest_page: u64,
}

impl Tree<'_> {
    fn page(&self, id: u64) -> io::Result<Vec<u8>> {
        let (start, mut header) = (id.checked_mul(self.page_size).ok_or_else(damage)?, [0; HEADER]);
        self.file.read_exact_at(&mut header, start)?;
        let size = (number(&header, 12, 4)? + 1).saturating_mul(self.page_size);
        let mut page = vec![0; Some(size).filter(|size| *size <= self.largest_page).ok_or_else(damage)? as usize];
        self.file.read_exact_at(&mut page, start)?;
        Ok(page)
    }

    fn find(&self, mut page: Vec<u8>, key: &[u8]) -> io::Result<Option<Vec<u8>>> {
        for _ in 0..DEEPEST {
            let (kind, mut child) = (number(&page, 8, 2)?, None);
            for element in (0..number(&page, 10, 2)? as usize).map(|index| HEADER + index * ELEMENT) {
                let field = |index: usize| number(&page, element + 4 * index, 4).map(|it| it as usize);
                let bytes = |offset, length| page.get(element + offset..element + offset + length).ok_or_else(damage);
                match kind {
                    // Flags, the offset of the key, its length, and the length of the value that follows it.
                    LEAF if bytes(field(1)?, field(2)?)? == key => {
                        return Ok(Some(bytes(field(1)? + field(2)?, field(3)?)?.to_vec()));
                    }
                    // The offset of the child's first key, its length, and the child's number.
                    BRANCH if bytes(field(0)?, field(1)?)? <= key => child = Some(number(&page, element + 8, 8)?),
                    LEAF | BRANCH => {}
                    _ => return Err(damage()),
                }
            }
            let Some(child) = child else { return Ok(None) };
            page = self.page(child)?;
        }
        Err(damage())
    }
}

/// bbolt writes in the machine's own byte order, and we build only for little-endian ones.
fn number(bytes: &[u8], offset: usize, width: usize) -> io::Result<u64> {
    let digits = bytes.get(offset..offset + width).ok_or_else(damage)?;
    Ok(digits.iter().rev().fold(0, |number, byte| number << 8 | u64::from(*byte)))
}

fn damage() -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, "its pages are not those of bbolt")
}

#[cfg(test)]
mod tests {
    use quorate_fuzz::{Allowance, fuzz};

    use super::*;

    /// Small, so that damage seldom lands in padding.
    const PAGE: usize = 96;

    fn words(words: &[u32]) -> Vec<u8> {
        words.iter().flat_map(|word| word.to_le_bytes()).collect()
    }

    /// A page of one element, which `rest` follows.
    fn page(kind: u64, element: [u32; 4], rest: &[u8]) -> Vec<u8> {
        [&words(&[0, 0, 1 << 16 | kind as u32, 0]), &words(&element), rest].concat()
    }

    fn leaf(key: &[u8], value: &[u8]) -> Vec<u8> {
        page(LEAF, [0, ELEMENT as u32, key.len() as u32, value.len() as u32], &[key, value].concat())
    }

    /// A branch leads to the bucket `b`, whose key `k` is inline or on a page of its own.
    fn database(is_inline: bool) -> Vec<u8> {
        let meta = words(&[0, 0, 4, 0, MAGIC as u32, 2, PAGE as u32, 0, 1, 0]);
        let bucket = if is_inline { [vec![0; 16], leaf(b"k", b"v")].concat() } else { words(&[3, 0, 0, 0]) };
        let mut pages = [meta, page(BRANCH, [ELEMENT as u32, 1, 2, 0], b"a"), leaf(b"b", &bucket), leaf(b"k", b"v")];
        pages.iter_mut().for_each(|page| page.resize(PAGE, 0));
        pages.concat()
    }

    #[test]
    fn a_fuzzed_database_is_read_or_refused() {
        let file = tempfile::tempfile().unwrap();
        fuzz(&[database(true), database(false)], Allowance::USUAL, |bytes| {
            file.set_len(0).and_then(|()| file.write_all_at(bytes, 0)).unwrap();
            read(&file, b"b", b"k").is_ok_and(|value| value.as_deref() == Some(b"v"))
        });
    }
}
