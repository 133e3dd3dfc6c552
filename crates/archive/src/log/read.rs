//! Reads a chain's revisions in order, while it may be merged.

use std::collections::VecDeque;

use bytes::Bytes;
use futures::{
    Stream, StreamExt, TryStreamExt,
    future::ready,
    stream::{self, BoxStream, Fuse},
};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use tokio_util::task::AbortOnDropHandle;

use super::{
    chain::{Chain, Part},
    merged::Segments,
    segment::{Header, Pieces, Segment, damaged},
};
use crate::{Archive, Error, Keys, fetch::read_whole};

const MOST_AHEAD: usize = 16;
const MOST_BYTES_AHEAD: u64 = 8 << 20;
/// No listing tells the size of a piece. The backup operator cuts them at about this.
const PIECE_SIZE: u64 = 2 << 20;
/// A revision that is looked for can move once for each level of merging.
const SEARCHES: usize = 4;

/// The part of a chain that takes a snapshot to a wanted point.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Replay {
    /// The chain's folder in the bucket.
    pub folder: String,
    /// The last revision to apply, unless `time` comes first.
    pub revision: i64,
    /// Revisions that the backup operator received after this time are not applied.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub time: Option<Timestamp>,
    /// The bounds of the snapshot's own revision.
    pub base_at_least: i64,
    pub base_at_most: Option<i64>,
}

impl Archive {
    /// The revisions after `after`, up to the end of `replay`. One that is missing ends the stream with an error.
    ///
    /// A very large revision comes in pieces, of which all but the last are marked as unfinished.
    pub fn changes(
        &self,
        replay: &Replay,
        after: i64,
        keys: &Keys,
    ) -> impl Stream<Item = Result<Segment, Error>> + Send + use<> {
        let reader = Reader {
            chain: Chain::new(self.store.clone(), replay.folder.clone()),
            keys: keys.clone(),
            reached: after,
            last: replay.revision,
            until: replay.time.map_or(i64::MAX, Timestamp::as_millisecond),
            searches: 0,
            objects: None,
            current: Default::default(),
            pieces: None,
        };
        stream::try_unfold(reader, async |mut reader| Ok(reader.next().await?.map(|segment| (segment, reader))))
    }
}

struct Reader {
    chain: Chain,
    keys: Keys,
    reached: i64,
    last: i64,
    until: i64,
    /// How often the store has been listed for the next revision.
    searches: usize,
    objects: Option<Downloads>,
    /// The path of the object that is being read, and what is left of it.
    current: (String, Segments),
    /// The pieces that are left of a segment's first revision, and that segment.
    pieces: Option<(Downloads, Segment)>,
}

impl Reader {
    async fn next(&mut self) -> Result<Option<Segment>, Error> {
        loop {
            if let Some((mut pieces, segment)) = self.pieces.take() {
                let piece = match pieces.next().await {
                    Ok(Some((path, part, object))) => {
                        Segment::piece_from_object(&path, part.first, &object, &self.keys)?
                    }
                    Ok(None) => return Ok(Some(segment)),
                    Err(Error::MissingObject { path }) => {
                        return Err(self.damaged(&format!("lacks the piece {path:?}")));
                    }
                    Err(error) => return Err(error),
                };
                self.pieces = Some((pieces, segment));
                return Ok(Some(piece));
            }
            if self.reached >= self.last {
                return Ok(None);
            }
            let (header, object) = self.next_object().await?;
            let segment = self.wanted(Segment::from_object(&self.current.0, &object, &self.keys)?)?;
            let first = segment.revisions.first().map(|first| first.number);
            match header.pieces.filter(|_| first == Some(header.first.revision)) {
                Some(pieces) => self.pieces = Some((self.pieces_of(header.first.revision, pieces), segment)),
                None => return Ok(Some(segment)),
            }
        }
    }

    /// The segment that holds the next revision, as it is stored.
    async fn next_object(&mut self) -> Result<(Header, Bytes), Error> {
        let next = self.reached + 1;
        loop {
            let (path, segments) = &mut self.current;
            if let Some(object) = segments.next(path)? {
                let header = Header::parse(path, &object)?.0;
                if header.first.revision > next {
                    (self.objects, self.current) = Default::default();
                } else if header.last.revision >= next {
                    self.searches = 0;
                    return Ok((header, object));
                }
                continue;
            }
            let Some(objects) = &mut self.objects else {
                self.objects = Some(self.search(next).await?);
                continue;
            };
            match objects.next().await {
                Ok(Some((path, part, object))) => self.current = (path.clone(), Segments::of(&path, part, object)?),
                // What is not here may have been merged.
                Ok(None) | Err(Error::MissingObject { .. }) => self.objects = None,
                Err(error) => return Err(error),
            }
        }
    }

    /// The objects of one kind from the one that holds `next`.
    async fn search(&mut self, next: i64) -> Result<Downloads, Error> {
        self.searches += 1;
        if self.searches > SEARCHES {
            return Err(self.damaged(&format!("lacks revision {next}")));
        }
        let (chain, last) = (self.chain.clone(), self.last);
        let mut merged = chain.merged(next - 1).boxed();
        // While a merge is unfinished, the object that covers the others comes after them.
        let mut parts = merged.by_ref().take(MOST_AHEAD * 4).try_collect::<Vec<_>>().await?;
        let parts = if let Some(start) = parts.iter().position(|part| part.first <= next) {
            let rest = if parts.len() == MOST_AHEAD * 4 { merged } else { stream::empty().boxed() };
            stream::iter(parts.split_off(start)).map(Ok).chain(rest).boxed()
        } else if let Some(start) = chain.loose_around(next).await? {
            chain.loose(start.first - 1, last).boxed()
        } else {
            stream::empty().boxed()
        };
        let needed = parts.try_take_while(move |part| ready(Ok(part.first <= last)));
        Ok(Downloads::of(&self.chain, needed.map_ok(move |part| (chain.key(part), part)).boxed()))
    }

    fn pieces_of(&self, revision: i64, pieces: Pieces) -> Downloads {
        let (chain, part) = (self.chain.clone(), Part { size: PIECE_SIZE, ..Part::loose(revision) });
        let keys = (0..pieces.count).map(move |index| Ok((chain.piece_key(revision, pieces, index), part)));
        Downloads::of(&self.chain, stream::iter(keys).boxed())
    }

    /// Cuts a segment that holds the next revision to the wanted ones.
    fn wanted(&mut self, mut segment: Segment) -> Result<Segment, Error> {
        segment.revisions.retain(|revision| self.reached < revision.number && revision.number <= self.last);
        let late = segment.revisions.iter().position(|revision| revision.seen_at > self.until);
        if let Some(next) = late.map(|index| &segment.revisions[index])
            && next.is_caught_up
            && next.committed_after < self.until
        {
            let problem = format!(
                "that time falls in an outage of the log. The nearest points are revision {}, and {}",
                next.number - 1,
                next.moment()
            );
            return Err(Error::Unreachable {
                path: self.chain.store.show(&self.chain.folder),
                problem,
                is_after_end: false,
            });
        }
        self.reached = if late.is_some() { self.last } else { self.reached + segment.revisions.len() as i64 };
        segment.revisions.truncate(late.unwrap_or(usize::MAX));
        Ok(segment)
    }

    fn damaged(&self, problem: &str) -> Error {
        damaged(&self.chain.store.show(&self.chain.folder), problem)
    }
}

type Download = AbortOnDropHandle<Result<Vec<u8>, Error>>;

/// Downloads ahead in tasks of their own. A future that waited for a slow reader would run into its deadline.
struct Downloads {
    chain: Chain,
    keys: Fuse<BoxStream<'static, Result<(String, Part), Error>>>,
    started: VecDeque<(String, Part, Download)>,
}

impl Downloads {
    fn of(chain: &Chain, keys: BoxStream<'static, Result<(String, Part), Error>>) -> Self {
        Self { chain: chain.clone(), keys: keys.fuse(), started: VecDeque::new() }
    }

    /// The next object and its path.
    async fn next(&mut self) -> Result<Option<(String, Part, Bytes)>, Error> {
        while self.started.len() < MOST_AHEAD
            && self.started.iter().map(|(_, part, _)| part.size.min(MOST_BYTES_AHEAD)).sum::<u64>() < MOST_BYTES_AHEAD
            && let Some((key, part)) = self.keys.try_next().await?
        {
            let (store, path) = (self.chain.store.clone(), self.chain.store.show(&key));
            let task = tokio::spawn(async move { read_whole(&store, &key, Segment::LIMIT).await });
            self.started.push_back((path, part, AbortOnDropHandle::new(task)));
        }
        let Some((path, part, task)) = self.started.pop_front() else { return Ok(None) };
        match task.await {
            Ok(object) => Ok(Some((path, part, object?.into()))),
            Err(error) => Err(Error::Store { action: "read", path, cause: error.to_string() }),
        }
    }
}
