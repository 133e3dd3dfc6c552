//! Reads a bbolt file one page at a time, and trusts none of it.

use std::{
    collections::BTreeMap,
    io::{Read, Seek, SeekFrom},
};

use prost::bytes::Bytes;

use super::{BRANCH, BUCKET_HEADER, ELEMENT, HEADER, IS_BUCKET, LEAF, Meta, number, page_sizes};
use crate::Error;

/// A branch has at least two children, and etcd's have dozens.
const DEEPEST: usize = 40;
/// etcd has a dozen.
const MOST_BUCKETS: usize = 256;

pub(crate) trait Source: Read + Seek + Send {}

impl<T: Read + Seek + Send> Source for T {}

pub(crate) struct Database {
    pub file: Box<dyn Source>,
    meta: Meta,
}

#[derive(Clone)]
pub(crate) enum Bucket {
    Paged(u64),
    Inline(Page),
}

#[derive(Clone)]
pub(crate) struct Page {
    /// Where it is in the file.
    offset: u64,
    bytes: Bytes,
}

pub(crate) struct Entry<'a> {
    pub key: &'a [u8],
    pub value: &'a [u8],
    /// Where the value is in the file.
    pub offset: u64,
    is_bucket: bool,
    page: &'a Bytes,
}

impl Entry<'_> {
    /// The value without a copy. It keeps its whole page in memory.
    pub fn shared_value(&self) -> Bytes {
        self.page.slice_ref(self.value)
    }
}

enum Element<'a> {
    Child(u64),
    Entry(Entry<'a>),
}

/// A bit for each page that has been read. No page is in a file's trees twice, so this also ends every loop.
pub(crate) struct Visited(Vec<u8>);

impl Database {
    /// `size` leaves out what follows the database in the file.
    pub fn open(mut file: Box<dyn Source>, size: u64) -> Result<Self, Error> {
        let mut meta_at = |offset: u64| {
            let mut page = [0; Meta::SIZE];
            if offset + Meta::SIZE as u64 <= size {
                read_at(&mut file, offset, &mut page)?;
            }
            Ok::<_, Error>(Meta::parse(&page).filter(|meta| offset == 0 || offset == meta.page_size))
        };
        // A member that died may have torn one of the two. Without the first, the page size is not known.
        let mut metas = Vec::from_iter(meta_at(0)?);
        let places: Vec<_> = metas.first().map_or_else(|| page_sizes().collect(), |first| vec![first.page_size]);
        for offset in places {
            metas.extend(meta_at(offset)?);
        }
        let meta = metas.into_iter().max_by_key(|meta| meta.transaction);
        let meta = meta.ok_or_else(|| Error::damaged("holds no etcd database"))?;
        let needed = meta.pages.saturating_mul(meta.page_size);
        if needed > size {
            return Err(Error::damaged(format!("is cut short: it has {size} of its database's {needed} bytes")));
        }
        Ok(Self { file, meta })
    }

    pub fn page_size(&self) -> u64 {
        self.meta.page_size
    }

    pub fn nothing_visited(&self) -> Visited {
        Visited(vec![0; self.meta.pages.div_ceil(8) as usize])
    }

    pub fn buckets(&mut self) -> Result<BTreeMap<Vec<u8>, Bucket>, Error> {
        let mut buckets = BTreeMap::new();
        let (root, mut visited) = (Bucket::Paged(self.meta.root), self.nothing_visited());
        self.walk(&root, true, &mut visited, |entry| {
            let bucket = match number(entry.value, 0, 8).zip(entry.value.get(BUCKET_HEADER..)) {
                Some((0, leaf)) => Bucket::Inline(Page {
                    offset: entry.offset + BUCKET_HEADER as u64,
                    bytes: Bytes::copy_from_slice(leaf),
                }),
                Some((root, _)) => Bucket::Paged(root),
                None => return Err(Error::damaged("has a bucket that is cut short")),
            };
            buckets.insert(entry.key.to_vec(), bucket);
            match buckets.len() {
                ..=MOST_BUCKETS => Ok(()),
                _ => Err(Error::damaged(format!("has more than {MOST_BUCKETS} buckets"))),
            }
        })?;
        Ok(buckets)
    }

    /// Visits a bucket's entries in the order of their keys.
    pub fn for_each<E: From<Error>>(
        &mut self,
        bucket: &Bucket,
        visited: &mut Visited,
        visit: impl FnMut(Entry) -> Result<(), E>,
    ) -> Result<(), E> {
        self.walk(bucket, false, visited, visit)
    }

    pub fn last_key(&mut self, bucket: &Bucket) -> Result<Option<Vec<u8>>, Error> {
        let mut visited = self.nothing_visited();
        let (mut page, mut is_root) = (self.root_of(bucket, &mut visited)?, true);
        loop {
            page = match page.elements()?.pop() {
                Some(Element::Child(id)) => self.page(id, &mut visited)?,
                Some(Element::Entry(entry)) => return Ok(Some(entry.key.to_vec())),
                None if is_root => return Ok(None),
                None => return Err(page.damage("is empty")),
            };
            is_root = false;
        }
    }

    fn walk<E: From<Error>>(
        &mut self,
        bucket: &Bucket,
        holds_buckets: bool,
        visited: &mut Visited,
        mut visit: impl FnMut(Entry) -> Result<(), E>,
    ) -> Result<(), E> {
        // The pages that are still to be read, the next one last, with their depths.
        let (mut waiting, mut previous) = (Vec::new(), Vec::new());
        let (mut page, mut depth) = (self.root_of(bucket, visited)?, 0);
        loop {
            let siblings = waiting.len();
            for element in page.elements()? {
                match element {
                    Element::Child(_) if depth == DEEPEST => return Err(page.damage("is too deep in its tree").into()),
                    Element::Child(id) => waiting.push((id, depth + 1)),
                    Element::Entry(entry) if entry.is_bucket != holds_buckets => {
                        return Err(page.damage("has a bucket in place of a key, or the reverse").into());
                    }
                    Element::Entry(entry) if entry.key <= previous.as_slice() => {
                        return Err(page.damage("has keys out of order").into());
                    }
                    Element::Entry(entry) => {
                        entry.key.clone_into(&mut previous);
                        visit(entry)?;
                    }
                }
            }
            waiting[siblings..].reverse();
            let Some((id, below)) = waiting.pop() else { return Ok(()) };
            (page, depth) = (self.page(id, visited)?, below);
        }
    }

    fn root_of(&mut self, bucket: &Bucket, visited: &mut Visited) -> Result<Page, Error> {
        match bucket {
            Bucket::Paged(id) => self.page(*id, visited),
            Bucket::Inline(page) => Ok(page.clone()),
        }
    }

    fn page(&mut self, id: u64, visited: &mut Visited) -> Result<Page, Error> {
        let Meta { page_size, pages, .. } = self.meta;
        if !(2..pages).contains(&id) {
            return Err(Error::damaged(format!("refers to page {id}, but its data is in the pages 2 to {pages}")));
        }
        let (offset, mut bytes) = (id * page_size, vec![0; page_size as usize]);
        read_at(&mut self.file, offset, &mut bytes)?;
        let span = number(&bytes, 12, 4).unwrap_or_default() + 1;
        if number(&bytes, 0, 8) != Some(id) || span > pages - id {
            return Err(damage(offset, "has a wrong header"));
        }
        for id in id..id + span {
            let (byte, bit) = (&mut visited.0[(id / 8) as usize], 1 << (id % 8));
            if *byte & bit != 0 {
                return Err(damage(offset, "is used twice"));
            }
            *byte |= bit;
        }
        bytes.resize((span * page_size) as usize, 0);
        self.file.read_exact(&mut bytes[page_size as usize..]).map_err(Error::Read)?;
        Ok(Page { offset, bytes: bytes.into() })
    }

    pub fn read_at(&mut self, offset: u64, buffer: &mut [u8]) -> Result<(), Error> {
        read_at(&mut self.file, offset, buffer)
    }
}

fn read_at(file: &mut Box<dyn Source>, offset: u64, buffer: &mut [u8]) -> Result<(), Error> {
    file.seek(SeekFrom::Start(offset)).and_then(|_| file.read_exact(buffer)).map_err(Error::Read)
}

impl Page {
    fn elements(&self) -> Result<Vec<Element<'_>>, Error> {
        let (kind, count) = (self.field(8, 2)?, self.field(10, 2)? as usize);
        if !(kind == LEAF || kind == BRANCH && count > 0) {
            return Err(self.damage("is neither a leaf nor a branch"));
        }
        // Elements that shared their bytes could make a small file hold a great deal.
        let mut free = (HEADER + count * ELEMENT) as u64;
        let element = |at: usize| {
            if kind == BRANCH {
                return Ok(Element::Child(self.field(at + 8, 8)?));
            }
            let key_at = at as u64 + self.field(at + 4, 4)?;
            let value_at = key_at + self.field(at + 8, 4)?;
            let end = value_at + self.field(at + 12, 4)?;
            if key_at < free || end > self.bytes.len() as u64 {
                return Err(self.damage("has an entry that is out of place"));
            }
            free = end;
            let (key, value) = self.bytes[key_at as usize..end as usize].split_at((value_at - key_at) as usize);
            let is_bucket = self.field(at, 4)? & IS_BUCKET != 0;
            Ok(Element::Entry(Entry { key, value, offset: self.offset + value_at, is_bucket, page: &self.bytes }))
        };
        (0..count).map(|index| HEADER + index * ELEMENT).map(element).collect()
    }

    fn field(&self, offset: usize, width: usize) -> Result<u64, Error> {
        number(&self.bytes, offset, width).ok_or_else(|| self.damage("is cut short"))
    }

    fn damage(&self, problem: &str) -> Error {
        damage(self.offset, problem)
    }
}

fn damage(offset: u64, problem: &str) -> Error {
    Error::damaged(format!("has a page at byte {offset} that {problem}"))
}
