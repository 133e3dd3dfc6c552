//! Where a chain begins and ends, and what it lacks in between.

use futures::{StreamExt, TryStreamExt, stream};

use super::{
    chain::{Chain, Part},
    segment::Fingerprint,
};
use crate::{Error, Moment};

/// The newest segments are never merged, so one goes only if many are written between two requests.
const TRIES: usize = 3;
/// A merge that was cut short leaves fewer objects than this before the one that covers them.
const OLDEST: usize = 64;
/// Each costs a request. A chain that is being merged has a tenth of this.
const MOST_LOOSE_CHECKED: usize = 300;
const CONCURRENT_REQUESTS: usize = 16;

/// The unbroken ranges of a chain.
#[derive(Debug, Default, PartialEq, Eq)]
pub(crate) struct Runs {
    /// The first revision and the end of each, in order.
    pub extents: Vec<(i64, Moment)>,
    /// False if there are too many loose segments to look for gaps between them.
    pub is_checked: bool,
}

impl Chain {
    /// Where the chain ends, if it has a segment that begins after `revision`.
    pub async fn end_after(&self, revision: i64) -> Result<Option<Moment>, Error> {
        let revision = revision.max(0);
        let mut tries = 1..TRIES;
        while let Some(newest) = self.last_loose(revision, i64::MAX, revision).await? {
            match self.header(newest).await {
                Err(Error::MissingObject { .. }) if tries.next().is_some() => {}
                // Only a follower that has stored a revision marks it as quiet, so the segment ends there.
                Err(error @ Error::Archived { .. }) => {
                    return self.quiet().await?.filter(|at| at.revision >= newest.first).map(Some).ok_or(error);
                }
                header => return Ok(Some(header?.last)),
            }
        }
        Ok(None)
    }

    /// `None` unless a loose segment ends with this revision, has its fingerprint, and may be read.
    pub async fn fingerprint(&self, revision: i64) -> Result<Option<Fingerprint>, Error> {
        let read = async {
            let Some(part) = self.loose_around(revision).await? else { return Ok(None) };
            let header = self.header(part).await?;
            Ok(header.fingerprint.filter(|_| header.last.revision == revision))
        };
        match read.await {
            Err(Error::Denied { .. } | Error::Archived { .. } | Error::MissingObject { .. }) => Ok(None),
            found => found,
        }
    }

    /// Its first revision and its end, with the last time at which that is known to have been the cluster's state.
    pub(crate) async fn extent(&self) -> Result<Option<(i64, Moment)>, Error> {
        let (first, quiet) = (self.first().await?, self.quiet().await?);
        let Some(first) = first else { return Ok(quiet.map(|at| (at.revision.saturating_add(1), at))) };
        let end = match self.end_after(0).await? {
            Some(end) => end,
            None => {
                let newest = self.merged(0).try_fold(first, async |_, part| Ok(part)).await?;
                self.header(newest).await?.last
            }
        };
        let end = quiet.filter(|at| at.revision == end.revision && at.time > end.time).unwrap_or(end);
        Ok(Some((first.first, end)))
    }

    /// The key of the object that the chain begins with.
    pub(crate) async fn first_key(&self) -> Result<Option<String>, Error> {
        Ok(self.first().await?.map(|part| self.key(part)))
    }

    async fn first(&self) -> Result<Option<Part>, Error> {
        // Loose ones first: a merge writes its object before it deletes them, so one of the listings has it.
        let oldest = self.loose(0, i64::MAX).take(1).chain(self.merged(0).take(OLDEST));
        Ok(oldest.try_collect::<Vec<_>>().await?.into_iter().min_by_key(|part| part.first))
    }

    /// Like [`extent`](Self::extent), and split at the gaps.
    pub(crate) async fn runs(&self) -> Result<Runs, Error> {
        let Some(extent @ (_, end)) = self.extent().await? else {
            return Ok(Runs { extents: Vec::new(), is_checked: true });
        };
        let mut parts: Vec<_> = self.loose(0, end.revision).take(MOST_LOOSE_CHECKED + 1).try_collect().await?;
        let mut is_checked = parts.len() <= MOST_LOOSE_CHECKED;
        if is_checked {
            let headers = stream::iter(parts).map(async |part| (part, self.header(part).await));
            let headers: Vec<_> = headers.buffered(CONCURRENT_REQUESTS).collect().await;
            parts = Vec::new();
            for (part, header) in headers {
                match header {
                    Ok(header) => parts.push(Part { last: header.last.revision, ..part }),
                    Err(Error::MissingObject { .. } | Error::Damaged { .. }) => {}
                    Err(Error::Archived { .. }) => {
                        is_checked = false;
                        parts.push(Part { last: end.revision, ..part });
                    }
                    Err(error) => return Err(error),
                }
            }
        } else {
            parts = vec![Part { last: end.revision, ..parts[0] }];
        }
        parts.extend(self.merged(0).try_collect::<Vec<_>>().await?);
        parts.sort_by_key(|part| part.first);
        // Each has its first revision, and the part that it ends with.
        let mut runs = Vec::<(i64, Part)>::new();
        for part in parts {
            match runs.last_mut().filter(|(_, last)| part.first - 1 <= last.last) {
                Some((_, last)) if last.last < part.last => *last = part,
                Some(_) => {}
                None => runs.push((part.first, part)),
            }
        }
        let mut extents = Vec::new();
        for (first, last) in runs {
            extents.push((first, if last.last >= end.revision { end } else { self.header(last).await?.last }));
        }
        Ok(Runs { extents: if extents.is_empty() { vec![extent] } else { extents }, is_checked })
    }
}
