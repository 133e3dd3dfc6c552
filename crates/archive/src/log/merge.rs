//! Merges old segments into few large objects. A part goes only once the object that covers it has been read back.

use std::cmp::Reverse;

use futures::{StreamExt, TryStreamExt};
use tokio::sync::{Semaphore, SemaphorePermit};

use super::{
    chain::{Chain, PAGE, Part},
    merged::Contents,
    segment::HEADER_LIMIT,
};
use crate::{Error, fetch::read_whole};

const FAN_IN: usize = 16;
/// The last level holds 4,096 segments: at one a second, over an hour.
const LEVELS: usize = 3;
/// They show where the chain ends, and their keys stop a second writer.
const KEPT_LOOSE: usize = 2;
/// What a merge holds beside its parts, in connections and buffers.
const OVERHEAD: u64 = 1 << 20;

/// Merges one chain. It may be dropped at any point, and several may work on a chain at once.
pub struct Merger {
    chain: Chain,
    /// `None` until the store has been listed, and after a failure.
    cursor: Option<Cursor>,
}

/// Saves listing from the start, which in a bucket with versions goes through every delete marker.
struct Cursor {
    /// The loose segments that begin up to here have been merged, or cannot be.
    done: i64,
    /// The parts of each level that wait for more of their kind.
    waiting: [Vec<Part>; LEVELS],
}

impl Merger {
    /// The most that one merge takes from `memory`.
    pub const MEMORY: usize = 16 << 20;
    const LARGEST: u64 = Self::MEMORY as u64 - OVERHEAD;

    pub fn new(chain: Chain) -> Self {
        Self { chain, cursor: None }
    }

    /// Merges all that is due, holding a permit of `memory` for each byte. Returns how many more segments make the next
    /// merge due.
    pub async fn run(&mut self, memory: &Semaphore) -> Result<usize, Error> {
        let mut cursor = match self.cursor.take() {
            Some(cursor) => cursor,
            None => self.recover(memory).await?,
        };
        loop {
            let mut loose: Vec<_> = self.chain.loose(cursor.done, i64::MAX).take(PAGE).try_collect().await?;
            let (has_more, kept) = (loose.len() == PAGE, loose.len().min(KEPT_LOOSE));
            loose.truncate(loose.len() - kept);
            cursor.waiting[0] = loose;
            // The highest level goes first, so that few objects exist at any time.
            while let Some((level, count)) =
                (0..LEVELS).rev().find_map(|level| Some((level, due(&cursor.waiting[level])?)))
            {
                let (used, merged) = self.merge(&cursor.waiting[level][..count], memory).await?;
                if level == 0 {
                    cursor.done = cursor.waiting[0][used - 1].first;
                }
                cursor.waiting[level].drain(..used);
                if let Some(above) = cursor.waiting.get_mut(level + 1) {
                    above.extend(merged);
                }
            }
            if !has_more {
                let lacking = FAN_IN + KEPT_LOOSE - kept - cursor.waiting[0].len();
                self.cursor = Some(cursor);
                return Ok(lacking);
            }
        }
    }

    /// Finishes the merges that were cut short.
    async fn recover(&self, memory: &Semaphore) -> Result<Cursor, Error> {
        let mut merged: Vec<_> = self.chain.merged(0).try_collect().await?;
        merged.sort_by_key(|part| (part.first, Reverse((part.last, part.level))));
        // Each object that no other covers, and the parts that it covers.
        let mut covers = Vec::<(Part, Vec<Part>)>::new();
        for part in merged {
            match covers.last_mut().filter(|(cover, _)| part.last <= cover.last) {
                Some((_, covered)) => covered.push(part),
                None => covers.push((part, Vec::new())),
            }
        }
        let done = covers.last().map_or(0, |(cover, _)| cover.last);
        for part in self.chain.loose(0, done).take(PAGE).try_collect::<Vec<_>>().await? {
            let before = covers.partition_point(|(cover, _)| cover.first <= part.first);
            if let Some((cover, covered)) = covers[..before].last_mut().filter(|(cover, _)| part.first <= cover.last)
                && sound(self.chain.header(part).await)?.is_some_and(|header| header.last.revision <= cover.last)
            {
                covered.push(part);
            }
        }
        let mut waiting = <[Vec<Part>; LEVELS]>::default();
        for (cover, covered) in covers {
            if !covered.is_empty() {
                let permit = hold(memory, cover.size).await;
                let is_sound = sound(self.read(cover).await)?.is_some();
                drop(permit);
                self.delete(if is_sound { &covered[..] } else { &[] }).await?;
            }
            if let Some(level) = waiting.get_mut(usize::from(cover.level)) {
                level.push(cover);
            }
        }
        Ok(Cursor { done, waiting })
    }

    /// Merges the first parts, up to a gap or to one that is damaged. Returns how many are dealt with, at least one.
    async fn merge(&self, parts: &[Part], memory: &Semaphore) -> Result<(usize, Option<Part>), Error> {
        let [first, _, ..] = *parts else { return Ok((1, None)) };
        let permit = hold(memory, parts.iter().map(|part| part.size).sum()).await;
        let Some(mut whole) = sound(self.read(first).await)? else { return Ok((1, None)) };
        let mut used = 1;
        while let Some(&part) = parts.get(used)
            && sound(self.read(part).await)?.is_some_and(|next| whole.join(next))
        {
            used += 1;
        }
        if used == 1 {
            return Ok((1, None));
        }
        let (last, object) = (whole.last.revision, whole.into_object()?);
        let size = object.iter().map(|chunk| chunk.len() as u64).sum();
        let merged = Part { level: first.level + 1, last, size, ..first };
        let is_ours = self.chain.store.create_unseen(&self.chain.key(merged), object.into_iter().collect()).await?;
        match self.read(merged).await {
            // Readers would take it in place of its parts.
            Err(error @ (Error::Damaged { .. } | Error::TooLarge { .. })) if is_ours => {
                return self.delete(&[merged]).await.and(Err(error));
            }
            read => drop((read?, permit)),
        }
        self.delete(&parts[..used]).await?;
        Ok((used, Some(merged)))
    }

    async fn read(&self, part: Part) -> Result<Contents, Error> {
        let (store, key) = (&self.chain.store, self.chain.key(part));
        let limit = part.size.saturating_add(HEADER_LIMIT as u64).min(Self::MEMORY as u64);
        Contents::check(&store.show(&key), part, read_whole(store, &key, limit as usize).await?.into())
    }

    /// One at a time, since a connection that a log has opened stays open.
    async fn delete(&self, parts: &[Part]) -> Result<(), Error> {
        for &part in parts {
            self.chain.store.delete(&self.chain.key(part)).await?;
        }
        Ok(())
    }
}

/// How many of these parts to merge now, unless more can still join them. One means that the first stays as it is.
fn due(parts: &[Part]) -> Option<usize> {
    let mut size = parts.first()?.size;
    for (count, pair) in (1..).zip(parts.windows(2)) {
        size = size.saturating_add(pair[1].size);
        if size > Merger::LARGEST || pair[1].level > 0 && pair[1].first - 1 > pair[0].last {
            return Some(count);
        }
        if count + 1 == FAN_IN {
            return Some(FAN_IN);
        }
    }
    None
}

async fn hold(memory: &Semaphore, bytes: u64) -> Option<SemaphorePermit<'_>> {
    memory.acquire_many((bytes.min(Merger::LARGEST) + OVERHEAD) as u32).await.ok()
}

/// `None` for an object that no further try could read. It is left as it is, and does not hold up the others.
fn sound<T>(read: Result<T, Error>) -> Result<Option<T>, Error> {
    match read {
        Err(error @ (Error::Damaged { .. } | Error::TooLarge { .. } | Error::Archived { .. })) => {
            tracing::warn!(%error, "a part of the change log is not merged");
            Ok(None)
        }
        // Retention, or another holder of the lease, has deleted it.
        Err(Error::MissingObject { .. }) => Ok(None),
        read => read.map(Some),
    }
}
