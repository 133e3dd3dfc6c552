//! The names of a chain's objects, and how to find them.

use futures::{Stream, StreamExt, TryStreamExt, future::ready};
use object_store::{GetOptions, GetRange};

use super::segment::{HEADER_LIMIT, Header, Pieces};
use crate::{
    Error,
    location::file_name,
    store::{STALL, Store},
};

/// The most keys that one list request returns.
pub(super) const PAGE: usize = 1000;

/// An unbroken run of one cluster's revisions.
#[derive(Clone)]
pub struct Chain {
    pub(super) store: Store,
    pub(super) folder: String,
}

/// An object that holds revisions, as a listing shows it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Part {
    /// How often its segments have been merged. At 0 it is one loose segment.
    pub level: u8,
    pub first: i64,
    /// The name of a loose segment does not tell it, so there it equals `first`.
    pub last: i64,
    pub size: u64,
}

impl Part {
    pub fn loose(first: i64) -> Self {
        Self { level: 0, first, last: first, size: 0 }
    }
}

impl Chain {
    pub(crate) fn new(store: Store, folder: String) -> Self {
        Self { store, folder }
    }

    /// A merged object is named by its last revision, so that a listing can begin with the one that a reader needs.
    pub(super) fn key(&self, Part { level, first, last, .. }: Part) -> String {
        match level {
            0 => format!("{}/{first:020}.seg", self.folder),
            _ => format!("{}/merged/{last:020}-{first:020}-{level}.seg", self.folder),
        }
    }

    pub(super) fn piece_key(&self, revision: i64, Pieces { id, .. }: Pieces, index: u32) -> String {
        format!("{}/pieces/{revision:020}-{id}-{index}.piece", self.folder)
    }

    /// The loose segments that begin after `after` and no later than `up_to`, in order.
    pub(super) fn loose(&self, after: i64, up_to: i64) -> impl Stream<Item = Result<Part, Error>> + Send + use<> {
        let (start, end) = (self.key(Part::loose(after.max(0))), self.key(Part::loose(up_to.max(0))));
        let (chain, objects) = (self.clone(), self.store.objects(&self.folder, Some(&start)));
        objects
            .try_take_while(move |object| ready(Ok(object.key <= end)))
            .try_filter_map(move |object| ready(Ok(chain.part(&object.key, object.size))))
    }

    /// The merged objects that end after `after`, in the order of their ends.
    pub(super) fn merged(&self, after: i64) -> impl Stream<Item = Result<Part, Error>> + Send + use<> {
        let (chain, folder) = (self.clone(), format!("{}/merged", self.folder));
        // A full stop sorts after the hyphen that follows the last revision.
        let objects = self.store.objects(&folder, Some(&format!("{folder}/{:020}.", after.max(0))));
        objects.try_filter_map(move |object| ready(Ok(chain.part(&object.key, object.size))))
    }

    fn part(&self, key: &str, size: u64) -> Option<Part> {
        let words: Vec<_> = file_name(key).strip_suffix(".seg")?.splitn(4, '-').collect();
        let part = match words[..] {
            [first] => Part { size, ..Part::loose(first.parse().ok()?) },
            [last, first, level] => {
                Part { level: level.parse().ok()?, first: first.parse().ok()?, last: last.parse().ok()?, size }
            }
            _ => return None,
        };
        (0 < part.first && part.first <= part.last && self.key(part) == key).then_some(part)
    }

    /// The last loose segment that begins after `low` and no later than `high`.
    ///
    /// Stores list only forwards, and a chain that was never merged has 86 pages a day. So this lists one page after
    /// `from`, then jumps ever further until it has passed the answer, and bisects.
    pub(super) async fn last_loose(&self, mut low: i64, mut high: i64, mut from: i64) -> Result<Option<Part>, Error> {
        let (mut found, mut jump) = (None, PAGE as i64);
        loop {
            let page: Vec<_> = self.loose(from, high).take(PAGE).try_collect().await?;
            match page.last() {
                Some(&last) if page.len() < PAGE => return Ok(Some(last)),
                Some(&last) => (found, low, jump) = (Some(last), last.first, jump.max(last.first - page[0].first)),
                None if from <= low => return Ok(found),
                None => high = from,
            }
            jump = jump.saturating_mul(8);
            from = match found {
                _ if high - low < PAGE as i64 => low,
                None => high.saturating_sub(jump).max(low),
                Some(_) => low.saturating_add(jump).min(low.midpoint(high)),
            };
        }
    }

    /// The loose segment that holds `revision`, if one does.
    pub(super) async fn loose_around(&self, revision: i64) -> Result<Option<Part>, Error> {
        let revision = revision.max(0);
        self.last_loose(0, revision, (revision - PAGE as i64 + 1).max(0)).await
    }

    pub(super) async fn header(&self, part: Part) -> Result<Header, Error> {
        self.header_at(&self.key(part)).await
    }

    pub(super) async fn header_at(&self, key: &str) -> Result<Header, Error> {
        let store = &self.store;
        let (path, range) = (store.path(key)?, Some(GetRange::Bounded(0..HEADER_LIMIT as u64)));
        let read =
            async { store.client.get_opts(&path, GetOptions { range, ..GetOptions::default() }).await?.bytes().await };
        Ok(Header::parse(&store.show(key), &store.call("read", key, STALL, read).await?)?.0)
    }
}
