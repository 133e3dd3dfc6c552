//! A merged object: a header's line, then whole segments, each after its length. Making one needs no private key.

use std::collections::BTreeSet;

use bytes::{Buf, Bytes};

use super::{
    chain::Part,
    segment::{Header, damaged},
};
use crate::{Error, Moment};

/// The segments of an object, as they were first stored.
#[derive(Default)]
pub(super) struct Segments {
    rest: Bytes,
    is_merged: bool,
}

impl Segments {
    pub fn of(path: &str, part: Part, object: Bytes) -> Result<Self, Error> {
        let is_merged = part.level > 0;
        Ok(Self { rest: if is_merged { object.slice_ref(Header::parse(path, &object)?.1) } else { object }, is_merged })
    }

    pub fn next(&mut self, path: &str) -> Result<Option<Bytes>, Error> {
        if self.rest.is_empty() {
            return Ok(None);
        }
        let length = if self.is_merged {
            self.rest.try_get_u32().ok().map(|length| length as usize)
        } else {
            Some(self.rest.len())
        };
        let length = length.filter(|&length| length <= self.rest.len()).ok_or_else(|| damaged(path, "is cut short"))?;
        Ok(Some(self.rest.split_to(length)))
    }
}

/// Segments that match their checksums, with no revision missing between them.
pub(super) struct Contents {
    pub first: Moment,
    pub last: Moment,
    /// Those of each of its segments.
    pub recipients: BTreeSet<Option<Vec<String>>>,
    /// What follows the header of a merged object.
    chunks: Vec<Bytes>,
}

impl Contents {
    pub fn check(path: &str, part: Part, object: Bytes) -> Result<Self, Error> {
        let mut segments = Segments::of(path, part, object)?;
        let mut chunks = vec![segments.rest.clone()];
        if !segments.is_merged {
            chunks.insert(0, (segments.rest.len() as u32).to_be_bytes().to_vec().into());
        }
        let mut whole = None::<Self>;
        while let Some(segment) = segments.next(path)? {
            let Header { first, last, recipients, .. } = Header::verify(path, &segment)?.0;
            let next = Self { first, last, recipients: [recipients].into(), chunks: Vec::new() };
            match &mut whole {
                Some(whole) => whole.join(next).then_some(()).ok_or_else(|| damaged(path, "has a gap"))?,
                None => whole = Some(next),
            }
        }
        let is_as_named = |Self { first, last, .. }: &Self| {
            first.revision == part.first && (last.revision == part.last || part.level == 0 && last.revision > part.last)
        };
        let whole =
            whole.filter(is_as_named).ok_or_else(|| damaged(path, "does not hold the revisions of its name"))?;
        Ok(Self { chunks, ..whole })
    }

    /// Returns false, and stays as it is, if revisions are missing before `next`.
    pub fn join(&mut self, next: Self) -> bool {
        let follows = next.first.revision <= self.last.revision.saturating_add(1);
        if follows {
            self.last = std::cmp::max_by_key(self.last, next.last, |moment| moment.revision);
            self.chunks.extend(next.chunks);
            self.recipients.extend(next.recipients);
        }
        follows
    }

    pub fn into_object(mut self) -> Result<Vec<Bytes>, Error> {
        let mixed = self.recipients.len() > 1;
        let mut header = Header::of(self.first, self.last, self.recipients.pop_first().flatten().filter(|_| !mixed));
        header.mixed = mixed;
        Ok([header.to_line()?.into()].into_iter().chain(self.chunks).collect())
    }
}
