//! Appends segments to a chain, with one request each.

use bytes::Bytes;
use ring::rand::{SystemRandom, generate};

use super::{
    chain::{Chain, Part},
    segment::{Fingerprint, Pieces, Segment},
};
use crate::{Encoding, Error};

pub struct Writer {
    chain: Chain,
    encoding: Encoding,
    /// Whether the store refuses a conditional write to a key that is taken, once that has been tried.
    honours_conditions: Option<bool>,
    /// Those of the revision that is unfinished.
    pieces: Option<Pieces>,
}

/// A segment as it will be stored. Writing it again is harmless.
pub struct Sealed {
    key: String,
    object: Bytes,
    is_piece: bool,
}

impl Writer {
    pub fn new(chain: Chain, encoding: Encoding) -> Self {
        Self { chain, encoding, honours_conditions: None, pieces: None }
    }

    /// `None` if it is empty. An unfinished revision must be alone in its segment, and the next must go on with it.
    pub fn seal(&mut self, segment: &Segment, last: Option<Fingerprint>) -> Result<Option<Sealed>, Error> {
        let Some(first) = segment.revisions.first() else { return Ok(None) };
        let (key, named) = if first.is_unfinished {
            let earlier = self.pieces.map_or_else(no_pieces, Ok)?;
            self.pieces = Some(Pieces { count: earlier.count + 1, ..earlier });
            (self.chain.piece_key(first.number, earlier, earlier.count), None)
        } else {
            (self.chain.key(Part::loose(first.number)), self.pieces.take())
        };
        let object = segment.to_object(&self.encoding, named, last)?;
        Ok(object.map(|object| Sealed { key, object, is_piece: first.is_unfinished }))
    }

    /// Returns false if a segment with the same first revision exists. That one may end at a different revision.
    pub async fn write(&mut self, Sealed { key, object, is_piece }: &Sealed) -> Result<bool, Error> {
        let store = &self.chain.store;
        if *is_piece || self.honours_conditions == Some(true) {
            return Ok(store.create_unseen(key, object.clone().into()).await? || *is_piece);
        }
        let is_new = store.create(key, object.clone()).await?;
        // Some stores accept the condition and ignore it. There, each write goes on looking first.
        if is_new && self.honours_conditions.is_none() {
            self.honours_conditions = match store.create_unseen(key, object.clone().into()).await {
                Ok(was_written_again) => Some(!was_written_again),
                Err(Error::Store { .. }) => None,
                Err(_) => Some(false),
            };
        }
        Ok(is_new)
    }
}

/// Two writers cut a revision at different places, so each has an ID of its own.
fn no_pieces() -> Result<Pieces, Error> {
    let random =
        generate(&SystemRandom::new()).map_err(|_| Error::Encode(std::io::Error::other("no random numbers")))?;
    Ok(Pieces { id: u32::from_be_bytes(random.expose()), count: 0 })
}

impl Chain {
    /// Writes one segment of whole revisions, as [`Writer::write`] does.
    pub async fn append(&self, segment: &Segment, encoding: &Encoding) -> Result<bool, Error> {
        match Writer::new(self.clone(), encoding.clone()).seal(segment, None)? {
            Some(Sealed { key, object, .. }) => self.store.create(&key, object).await,
            None => Ok(true),
        }
    }
}
