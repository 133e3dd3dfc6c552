//! Which keys a chain's objects are encrypted to, and the same objects for other keys.

use std::collections::BTreeSet;

use bytes::Bytes;
use futures::{Stream, StreamExt, TryStreamExt};

use super::{
    chain::{Chain, Part},
    merged::{Contents, Segments},
    segment::{Header, Segment, damaged},
};
use crate::{
    Encoding, Error, Keys,
    decode::{AGE_MAGIC, reencrypted},
    fetch::read_whole,
};

/// Each costs a request. A chain that is being merged has fewer, unless it is weeks long.
const MOST_SAMPLED: usize = 300;
const CONCURRENT_REQUESTS: usize = 16;

/// An object of a chain that holds revisions.
pub(crate) struct Stored {
    pub key: String,
    /// A piece has the form of a loose segment.
    part: Part,
}

impl Chain {
    /// Pieces come first, so that those of a segment that has been moved to other keys have been moved too.
    pub(crate) fn stored(&self) -> impl Stream<Item = Result<Stored, Error>> + Send + use<> {
        let pieces = self.store.objects(&format!("{}/pieces", self.folder), None);
        let (chain, parts) = (self.clone(), self.loose(0, i64::MAX).chain(self.merged(0)));
        let pieces = pieces.map_ok(|object| Stored { key: object.key, part: Part::loose(0) });
        pieces.chain(parts.map_ok(move |part| Stored { key: chain.key(part), part }))
    }

    /// The recipients of all its segments, loose or merged. Of very many, those of an even sample with the first and last.
    pub(crate) async fn sample_recipients(&self) -> Result<BTreeSet<Option<Vec<String>>>, Error> {
        let parts = self.loose(0, i64::MAX).chain(self.merged(0));
        let mut parts: Vec<_> = parts.try_collect().await?;
        parts.sort_by_key(|part| part.first);
        let step = parts.len().div_ceil(MOST_SAMPLED).max(1);
        let last = parts.pop();
        let sample = futures::stream::iter(parts.into_iter().step_by(step).chain(last));
        let mut reads = sample.map(|part| self.recipients_in(part)).buffered(CONCURRENT_REQUESTS);
        let mut all = BTreeSet::new();
        while let Some(read) = reads.next().await {
            match read {
                Ok(found) => all.extend(found),
                // It has been merged or trimmed meanwhile, or no key would open it.
                Err(Error::MissingObject { .. } | Error::Damaged { .. }) => {}
                Err(Error::Archived { .. }) => drop(all.insert(None)),
                Err(error) => return Err(error),
            }
        }
        Ok(all)
    }

    async fn recipients_in(&self, part: Part) -> Result<BTreeSet<Option<Vec<String>>>, Error> {
        let (header, key) = (self.header(part).await?, self.key(part));
        if !header.mixed {
            return Ok([header.recipients].into());
        }
        let object = read_whole(&self.store, &key, Segment::LIMIT).await?;
        Ok(Contents::check(&self.store.show(&key), part, object.into())?.recipients)
    }

    /// `None` if they were not recorded, or differ between its segments.
    pub(crate) async fn recipients_of(&self, stored: &Stored) -> Result<Option<Vec<String>>, Error> {
        Ok(self.header_at(&stored.key).await?.recipients)
    }
}

impl Stored {
    /// The same revisions for the keys of `encoding`. `None` if none of them is encrypted.
    pub fn reencrypt(
        &self,
        path: &str,
        object: Bytes,
        keys: &Keys,
        encoding: &Encoding,
    ) -> Result<Option<Bytes>, Error> {
        let is_merged = self.part.level > 0;
        let (mut segments, mut chunks) = (Segments::of(path, self.part, object.clone())?, Vec::new());
        let mut is_encrypted = false;
        while let Some(segment) = segments.next(path)? {
            let (header, body) = Header::verify(path, &segment)?;
            is_encrypted |= body.starts_with(AGE_MAGIC);
            let new = header.with_body(&reencrypted(path, body, keys, encoding)?, encoding)?;
            chunks.extend(is_merged.then(|| Bytes::from((new.len() as u32).to_be_bytes().to_vec())));
            chunks.push(new);
        }
        if is_merged {
            let Header { first, last, .. } = Header::parse(path, &object)?.0;
            chunks.insert(0, Header::of(first, last, Some(encoding.key_ids.clone())).to_line()?.into());
        }
        let new = Bytes::from(chunks.concat());
        if new.len() > Segment::LIMIT {
            return Err(damaged(path, "would be too large for a restore to read with that many keys"));
        }
        if is_merged {
            Contents::check(path, self.part, new.clone())?;
        }
        Ok(is_encrypted.then_some(new))
    }
}
