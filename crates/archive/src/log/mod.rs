//! The change log: each revision after a snapshot, in immutable segments.
//!
//! ```text
//! <key>.log/<namespace>/<name>/<chain>/<first revision>.seg
//! ```

mod segment;
mod users;

use futures::{Stream, StreamExt, TryStreamExt, future::ready, stream};
use jiff::Timestamp;
use object_store::{GetOptions, GetRange};
pub use segment::{Change, Revision, Segment, UNKNOWN_TTL};
use segment::{HEADER_LIMIT, Header};
use serde::{Deserialize, Serialize};

use crate::{
    Archive, Encoding, Error, Keys, Moment,
    fetch::read_whole,
    location::file_name,
    store::{STALL, Store},
};

const CONCURRENT_REQUESTS: usize = 8;

/// An unbroken run of one cluster's revisions.
#[derive(Clone)]
pub struct Chain {
    store: Store,
    folder: String,
}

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

impl Chain {
    pub(crate) fn new(store: Store, folder: String) -> Self {
        Self { store, folder }
    }

    /// Returns false if a segment with the same first revision exists. That one may end at a different revision.
    pub async fn append(&self, segment: &Segment, encoding: &Encoding) -> Result<bool, Error> {
        match segment.revisions.first().zip(segment.to_object(encoding)?) {
            Some((first, object)) => self.store.create(&self.key(first.number), object).await,
            None => Ok(true),
        }
    }

    /// Where the chain ends, if it has a segment that begins after `revision`.
    pub async fn end_after(&self, revision: i64) -> Result<Option<Moment>, Error> {
        let later = self.store.objects(&self.folder, Some(&self.key(revision)));
        match later.try_fold(None, |last, object| ready(Ok(last.max(self.first_of(&object.key))))).await? {
            Some(first) => Ok(Some(self.header(first).await?.last)),
            None => Ok(None),
        }
    }

    /// Its first revision and its end, unless it is empty.
    pub(crate) async fn extent(&self) -> Result<Option<(i64, Moment)>, Error> {
        let starts = self.starts().await?;
        let Some((&oldest, &newest)) = starts.first().zip(starts.last()) else { return Ok(None) };
        Ok(Some((oldest, self.header(newest).await?.last)))
    }

    /// Deletes the segments that a snapshot at `revision` does not need, or all of them for `None`. Returns how many.
    pub(crate) async fn trim(&self, revision: Option<i64>) -> Result<usize, Error> {
        let mut starts = self.starts().await?;
        if let Some(revision) = revision {
            starts.truncate(segment_index(&starts, revision.saturating_add(1)));
        }
        let count = starts.len();
        let deletes = stream::iter(starts).map(|first| async move { self.store.delete(&self.key(first)).await });
        deletes.buffered(CONCURRENT_REQUESTS).try_collect::<()>().await?;
        self.trim_auth_changes(revision).await.map(|()| count)
    }

    /// The first revision of each segment, in order. Only the numbers are kept, since a day can have 86,400 segments.
    async fn starts(&self) -> Result<Vec<i64>, Error> {
        let (mut listing, mut starts) = (self.store.objects(&self.folder, None), Vec::new());
        while let Some(object) = listing.try_next().await? {
            starts.extend(self.first_of(&object.key));
        }
        starts.sort_unstable();
        Ok(starts)
    }

    fn first_of(&self, key: &str) -> Option<i64> {
        file_name(key).strip_suffix(".seg")?.parse().ok().filter(|&first| first > 0 && self.key(first) == key)
    }

    async fn header(&self, first: i64) -> Result<Header, Error> {
        let (store, key) = (&self.store, self.key(first));
        let (path, range) = (store.path(&key)?, Some(GetRange::Bounded(0..HEADER_LIMIT as u64)));
        let read =
            async { store.client.get_opts(&path, GetOptions { range, ..GetOptions::default() }).await?.bytes().await };
        Ok(Header::parse(&store.show(&key), &store.call("read", &key, STALL, read).await?)?.0)
    }

    async fn read(&self, first: i64, keys: &Keys) -> Result<Segment, Error> {
        let key = self.key(first);
        Segment::from_object(&self.store.show(&key), &read_whole(&self.store, &key, Segment::LIMIT).await?, keys)
    }

    pub(crate) fn key(&self, first: i64) -> String {
        format!("{}/{first:020}.seg", self.folder)
    }
}

/// The position of the segment in which `revision` is, or would be.
fn segment_index(starts: &[i64], revision: i64) -> usize {
    starts.partition_point(|&first| first <= revision).saturating_sub(1)
}

impl Archive {
    /// The revisions after `after`, up to the end of `replay`. One that is missing ends the stream with an error.
    pub fn changes(
        &self,
        replay: &Replay,
        after: i64,
        keys: &Keys,
    ) -> impl Stream<Item = Result<Segment, Error>> + Send + use<> {
        let (chain, keys, last) =
            (Chain::new(self.store.clone(), replay.folder.clone()), keys.clone(), replay.revision);
        let path = self.store.show(&replay.folder);
        let segments = stream::once(async move {
            let mut starts = chain.starts().await?;
            starts.drain(..segment_index(&starts, after.saturating_add(1)));
            starts.retain(|&first| first <= last);
            let read = move |first| {
                let (chain, keys) = (chain.clone(), keys.clone());
                async move { chain.read(first, &keys).await }
            };
            Ok::<_, Error>(stream::iter(starts).map(read).buffered(CONCURRENT_REQUESTS))
        });
        let until = replay.time.map_or(i64::MAX, Timestamp::as_millisecond);
        // The trailing `None` shows a chain that ends too early.
        let terminated = segments.try_flatten().map_ok(Some).chain(stream::once(ready(Ok(None))));
        stream::try_unfold((Box::pin(terminated), after), move |(mut segments, reached)| {
            let path = path.clone();
            async move {
                if reached >= last {
                    return Ok(None);
                }
                let mut segment = segments.try_next().await?.flatten().unwrap_or_default();
                segment.revisions.retain(|revision| reached < revision.number && revision.number <= last);
                if segment.revisions.first().is_none_or(|first| first.number != reached + 1) {
                    return Err(Error::Damaged { path, problem: format!("lacks revision {}", reached + 1) });
                }
                let late = segment.revisions.iter().position(|revision| revision.seen_at > until);
                if let Some(next) = late.map(|index| &segment.revisions[index]).filter(|next| next.is_caught_up) {
                    let problem = format!(
                        "that time falls in an outage of the log. The nearest points are revision {}, and {}",
                        next.number - 1,
                        next.moment()
                    );
                    return Err(Error::Unreachable { path, problem, is_after_end: false });
                }
                let reached = if late.is_some() { last } else { reached + segment.revisions.len() as i64 };
                segment.revisions.truncate(late.unwrap_or(usize::MAX));
                Ok(Some((segment, (segments, reached))))
            }
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{archive, at, keys, memory, segment};

    async fn chain_of(store: &Store, ranges: &[(i64, i64)]) -> Chain {
        let chain = Chain::new(store.clone(), "log".into());
        for &(first, last) in ranges {
            assert!(chain.append(&segment(first..=last), &Encoding::default()).await.unwrap());
        }
        chain
    }

    async fn replayed(store: &Store, after: i64, revision: i64, time: Option<i64>) -> Result<Vec<i64>, String> {
        let replay =
            Replay { folder: "log".into(), revision, time: time.map(at), base_at_least: after, base_at_most: None };
        let segments: Result<Vec<_>, _> = archive(store).changes(&replay, after, &Keys::default()).try_collect().await;
        Ok(segments
            .map_err(|error| error.to_string())?
            .into_iter()
            .flat_map(|segment| segment.revisions)
            .map(|revision| revision.number)
            .collect())
    }

    #[tokio::test]
    async fn a_late_writer_cannot_repeat_revisions_and_finds_the_end() {
        let chain = chain_of(&memory(), &[(8, 9), (10, 12)]).await;
        assert!(!chain.append(&segment(10..=11), &Encoding::default()).await.unwrap());
        assert_eq!(chain.end_after(9).await.unwrap(), Some(Moment { revision: 12, time: at(12) }));
        assert_eq!(chain.end_after(12).await.unwrap(), None);
    }

    #[tokio::test]
    async fn every_stretch_comes_back_exactly() {
        let store = memory();
        chain_of(&store, &[(8, 9), (10, 10), (11, 14)]).await;
        for (after, last) in (7..=14).flat_map(|after| (7..=14).map(move |last| (after, last))) {
            let expected = Ok((after + 1..=last).collect());
            assert_eq!(replayed(&store, after, last, None).await, expected);
            assert_eq!(replayed(&store, after, 14, Some(last)).await, expected);
        }
    }

    #[tokio::test]
    async fn a_time_within_an_outage_is_refused() {
        let (store, mut caught_up) = (memory(), segment(10..=11));
        caught_up.revisions.iter_mut().for_each(|revision| (revision.seen_at, revision.is_caught_up) = (100_000, true));
        chain_of(&store, &[(8, 9)]).await.append(&caught_up, &Encoding::default()).await.unwrap();
        assert_eq!(replayed(&store, 7, 11, Some(8)).await, Ok(vec![8]));
        assert!(replayed(&store, 7, 11, Some(50)).await.unwrap_err().contains("are revision 9, and revision 10 at"));
        assert_eq!(replayed(&store, 7, 11, Some(100)).await, Ok(vec![8, 9, 10, 11]));
    }

    #[tokio::test]
    async fn a_missing_revision_is_named() {
        let store = memory();
        chain_of(&store, &[(8, 9), (11, 14)]).await;
        for (after, last, missing) in [(5, 9, 6), (8, 12, 10), (9, 12, 10), (12, 15, 15)] {
            assert!(
                replayed(&store, after, last, None).await.unwrap_err().ends_with(&format!("lacks revision {missing}"))
            );
        }
    }

    #[tokio::test]
    async fn trimming_keeps_what_the_snapshot_needs_and_the_end() {
        let store = memory();
        let chain = chain_of(&store, &[(8, 9), (10, 12), (13, 14)]).await;
        for (snapshot, first) in [(8, 8), (9, 10), (11, 10), (99, 13)] {
            chain.trim(Some(snapshot)).await.unwrap();
            assert_eq!(chain.extent().await.unwrap().unwrap().0, first);
        }
        chain.trim(None).await.unwrap();
        assert_eq!(keys(&store).await, [""; 0]);
    }
}
