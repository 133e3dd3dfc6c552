//! Writes a new bbolt file in one pass, from entries that are in order. It has no free page.

use std::{
    io::{self, BufWriter, Seek, Write},
    mem,
};

use super::{BRANCH, ELEMENT, HEADER, IS_BUCKET, LEAF, Meta, header};

pub(crate) struct Writer<W: Write> {
    file: BufWriter<W>,
    page_size: usize,
    pages: u64,
    /// The leaf that is being filled: each entry's key length and value length, and their bytes.
    lengths: Vec<(u32, u32)>,
    data: Vec<u8>,
    leaf_flags: u32,
    /// The leaves of the bucket that is being written.
    leaves: Vec<Child>,
    /// The buckets that are whole, by name.
    buckets: Vec<Child>,
}

struct Child {
    key: Box<[u8]>,
    page: u64,
}

impl<W: Write + Seek> Writer<W> {
    /// `file` must be empty.
    pub fn new(file: W, page_size: u64) -> io::Result<Self> {
        let (mut file, page_size) = (BufWriter::with_capacity(256 << 10, file), page_size as usize);
        file.write_all(&vec![0; 2 * page_size])?;
        let (lengths, data, leaves, buckets) = Default::default();
        Ok(Self { file, page_size, pages: 2, lengths, data, leaf_flags: 0, leaves, buckets })
    }

    /// Adds an entry to the bucket that is being written. Its key must be above the one before.
    pub fn put(&mut self, key: &[u8], value: &[u8]) -> io::Result<()> {
        let used = HEADER + self.lengths.len() * ELEMENT + self.data.len();
        let room = used.next_multiple_of(self.page_size);
        // A leaf spans more pages until it fills them well. Otherwise values of half a page would double the file.
        if used + ELEMENT + key.len() + value.len() > room && room - used <= room / 8 {
            self.end_leaf()?;
        }
        let length = |bytes: &[u8]| i32::try_from(bytes.len()).map(i32::unsigned_abs).map_err(io::Error::other);
        self.lengths.push((length(key)?, length(value)?));
        self.data.extend_from_slice(key);
        self.data.extend_from_slice(value);
        Ok(())
    }

    /// Names the bucket whose entries have been put.
    pub fn end_bucket(&mut self, name: &[u8]) -> io::Result<()> {
        let page = self.end_tree()?;
        self.buckets.push(Child { key: name.into(), page });
        Ok(())
    }

    pub fn finish(mut self) -> io::Result<()> {
        let mut buckets = mem::take(&mut self.buckets);
        buckets.sort_by(|one, other| one.key.cmp(&other.key));
        self.leaf_flags = IS_BUCKET as u32;
        for Child { key, page } in buckets {
            self.put(&key, [page, 0].map(u64::to_le_bytes).as_flattened())?;
        }
        let root = self.end_tree()?;
        self.file.rewind()?;
        for transaction in [2, 3] {
            let meta = Meta { page_size: self.page_size as u64, root, pages: self.pages, transaction };
            self.file.write_all(&meta.to_page())?;
        }
        self.file.flush()
    }

    fn end_leaf(&mut self) -> io::Result<()> {
        let (lengths, data) = (mem::take(&mut self.lengths), mem::take(&mut self.data));
        let (mut elements, mut before) = (Vec::with_capacity(lengths.len() * ELEMENT), 0);
        for (index, &(key, value)) in lengths.iter().enumerate() {
            let offset = u32::try_from((lengths.len() - index) * ELEMENT + before).map_err(io::Error::other)?;
            elements.extend([self.leaf_flags, offset, key, value].map(u32::to_le_bytes).as_flattened());
            before += key as usize + value as usize;
        }
        let key = data[..lengths.first().map_or(0, |&(key, _)| key as usize)].into();
        let page = self.write_page(LEAF, &elements, &data)?;
        self.leaves.push(Child { key, page });
        Ok(())
    }

    /// Returns the root.
    fn end_tree(&mut self) -> io::Result<u64> {
        // A leaf ends only when another entry comes, so this one is empty only if the tree is.
        self.end_leaf()?;
        let mut level = mem::take(&mut self.leaves);
        while level.len() > 1 {
            let (mut rest, mut parents) = (level.as_slice(), Vec::new());
            while !rest.is_empty() {
                let (children, later) = rest.split_at(self.next_branch(rest));
                parents.push(self.write_branch(children)?);
                rest = later;
            }
            level = parents;
        }
        Ok(level[0].page)
    }

    /// How many of `children` it takes. bbolt panics when it rebalances below a branch with only one.
    fn next_branch(&self, children: &[Child]) -> usize {
        let mut used = HEADER;
        let fits = |child: &&Child| {
            used += ELEMENT + child.key.len();
            used <= self.page_size
        };
        let count = children.iter().take_while(fits).count().max(2);
        if children.len() <= count + 1 { children.len() } else { count }
    }

    fn write_branch(&mut self, children: &[Child]) -> io::Result<Child> {
        let (mut elements, mut keys) = (Vec::new(), Vec::new());
        for (index, Child { key, page }) in children.iter().enumerate() {
            let offset = u32::try_from((children.len() - index) * ELEMENT + keys.len()).map_err(io::Error::other)?;
            elements.extend([offset, key.len() as u32].map(u32::to_le_bytes).as_flattened());
            elements.extend(page.to_le_bytes());
            keys.extend_from_slice(key);
        }
        Ok(Child { key: children[0].key.clone(), page: self.write_page(BRANCH, &elements, &keys)? })
    }

    fn write_page(&mut self, kind: u64, elements: &[u8], data: &[u8]) -> io::Result<u64> {
        let (id, used) = (self.pages, HEADER + elements.len() + data.len());
        let span = used.div_ceil(self.page_size);
        let header = header(id, kind, elements.len() / ELEMENT, span as u64 - 1);
        for part in [&header, elements, data, &vec![0; span * self.page_size - used]] {
            self.file.write_all(part)?;
        }
        self.pages += span as u64;
        Ok(id)
    }
}
