//! Follows one member, and appends what it commits to a chain.
//!
//! Nothing is buffered for a store that is down: etcd's own history is the buffer, until it is compacted.

use std::{collections::HashMap, pin::pin, time::Duration};

use etcd_client::{Client, WatchOptions, WatchResponse};
use futures::{StreamExt, stream};
use jiff::Timestamp;
use quorate_archive::{self as archive, Chain, Change, Encoding, Moment, Segment};
use quorate_core::{etcd, schedule::until};
use tokio::{
    sync::{mpsc, watch},
    time::{Instant, sleep, sleep_until},
};

use super::assemble::{Assembler, LARGEST_REVISION};

/// A segment is written when its first revision is this old, or when it is this large.
const SEGMENT_AGE: Duration = Duration::from_secs(1);
const SEGMENT_SIZE: usize = 2 << 20;
/// A read with quorum shows that the member still has a leader, and how far the watch should have come.
const CHECK_EVERY: Duration = Duration::from_secs(1);
const CALL_DEADLINE: Duration = Duration::from_secs(5);
const STALL: Duration = Duration::from_secs(15);
/// After a shorter break, the time at which a revision is seen still passes for its own.
const OUTAGE: Duration = Duration::from_secs(10);
const LEASES_DEADLINE: Duration = Duration::from_millis(500);
const LEASES_REMEMBERED: usize = 10_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Progress {
    /// The end of the chain in the store.
    pub stored: Moment,
    /// The highest revision that etcd is known to have.
    pub wanted: i64,
    /// The store has all that was committed before this. `None` while it has everything.
    pub behind_since: Option<Timestamp>,
    /// Whether this connection has shown that it works, by storing a segment or finding nothing to store.
    pub is_following: bool,
    /// Until this process has followed, it cannot know when the one before it stopped.
    pub has_followed: bool,
}

impl Progress {
    pub fn at(stored: Moment, behind_since: Timestamp) -> Self {
        Self {
            stored,
            wanted: stored.revision,
            behind_since: Some(behind_since),
            is_following: false,
            has_followed: false,
        }
    }

    fn is_after_an_outage(&self, now: Timestamp) -> bool {
        let since = if self.has_followed { self.behind_since } else { Some(self.stored.time) };
        since.is_some_and(|since| until(now, since) > OUTAGE)
    }

    fn want(&mut self, revision: i64) {
        self.wanted = self.wanted.max(revision);
        if self.stored.revision < self.wanted {
            self.behind_since.get_or_insert_with(Timestamp::now);
        } else {
            (self.behind_since, self.is_following, self.has_followed) = (None, true, true);
        }
    }
}

/// Why following ended.
#[derive(Debug)]
pub enum End {
    /// The chain cannot go on. A new one needs a new snapshot.
    Broken(String),
    Etcd(etcd::Error),
    Store(archive::Error),
    /// Another holder of the lease, or a repeated request of our own, has written the segment. Go on from its end.
    Overtaken,
}

/// Goes on from wherever the chain ends in the store. `client` is of the chain's own cluster.
pub async fn follow(client: &Client, chain: &Chain, encoding: &Encoding, progress: &watch::Sender<Progress>) -> End {
    if let Err(error) = find_end(chain, progress).await {
        return End::Store(error);
    }
    let mut assembler = Assembler::after(progress.borrow().stored.revision);
    let (sender, segments) = mpsc::channel(1);
    let collect = async move {
        let Err(end) = collect(client, &mut assembler, &sender, progress).await;
        hand_over(&mut assembler, &sender).await;
        Ok(end)
    };
    let outcome = tokio::try_join!(collect, store(client, chain, encoding, segments, progress));
    outcome.map_or_else(|end| end, |(end, ())| end)
}

/// Returns whether the chain is longer than was known. Keys that may only write cannot tell.
async fn find_end(chain: &Chain, progress: &watch::Sender<Progress>) -> Result<bool, archive::Error> {
    let known = progress.borrow().stored.revision;
    match chain.end_after(known).await {
        Ok(Some(end)) => progress.send_modify(|it| it.stored = end),
        Ok(None) | Err(archive::Error::Denied { .. }) => return Ok(false),
        Err(error) => return Err(error),
    }
    Ok(true)
}

async fn collect(
    client: &Client,
    assembler: &mut Assembler,
    segments: &mpsc::Sender<Segment>,
    progress: &watch::Sender<Progress>,
) -> Result<std::convert::Infallible, End> {
    let present = etcd::linearizable_read(&mut client.clone(), CALL_DEADLINE).await.map_err(End::Etcd)?.revision();
    if present < assembler.received {
        return Err(End::Broken(format!("etcd went back from revision {} to {present}", assembler.received)));
    }
    if progress.borrow().is_after_an_outage(Timestamp::now()) {
        assembler.missed = present;
    }
    // From one revision earlier than is needed: a compaction at a revision may already have taken its deletions.
    let options = WatchOptions::new().with_all_keys().with_start_revision(assembler.received).with_fragment();
    let mut watcher = client.watch_client().max_decoding_message_size(LARGEST_REVISION);
    let mut events = etcd::within(CALL_DEADLINE, watcher.watch("", Some(options))).await.map_err(End::Etcd)?;
    progress.send_modify(|it| it.want(present));

    let mut checks = pin!(stream::repeat_with(|| client.clone()).then(|mut client| async move {
        sleep(CHECK_EVERY).await;
        etcd::linearizable_read(&mut client, CALL_DEADLINE).await.map_err(End::Etcd)
    }));
    let (mut flush_at, mut expected_since) = (None, None);
    loop {
        tokio::select! {
            response = events.message() => {
                let closed = || End::Etcd(etcd::Error::Failed("etcd closed the watch".to_owned()));
                take(response.map_err(|error| End::Etcd(error.into()))?.ok_or_else(closed)?, assembler)?;
                expected_since = None;
                if assembler.size > 0 {
                    flush_at.get_or_insert(Instant::now() + SEGMENT_AGE);
                    progress.send_modify(|it| it.want(assembler.received));
                }
            }
            Some(check) = checks.next() => {
                let present = check?.revision();
                progress.send_modify(|it| it.want(present));
                if present > assembler.received && expected_since.get_or_insert_with(Instant::now).elapsed() > STALL {
                    return Err(End::Etcd(etcd::Error::Timeout(STALL)));
                }
            }
            () = sleep_until(flush_at.unwrap_or_else(Instant::now)), if flush_at.is_some() => {}
        }
        if assembler.size >= SEGMENT_SIZE || flush_at.is_some_and(|time| time <= Instant::now()) {
            hand_over(assembler, segments).await;
            (flush_at, expected_since) = (None, None);
        }
    }
}

fn take(response: WatchResponse, assembler: &mut Assembler) -> Result<(), End> {
    let response = response.0;
    if response.compact_revision > 0 {
        let (compacted, received) = (response.compact_revision, assembler.received);
        return Err(End::Broken(format!("etcd compacted up to revision {compacted} while the log was at {received}")));
    }
    if response.canceled {
        return Err(End::Etcd(etcd::Error::Failed(format!("etcd cancelled the watch: {}", response.cancel_reason))));
    }
    // Rounded up, so that no revision seems older than it is.
    let now = Timestamp::now().as_millisecond() + 1;
    for event in response.events {
        let is_put = event.r#type == etcd_client::EventType::Put as i32;
        let Some(pair) = event.kv else { return Err(End::Broken("etcd sent an event without a key".to_owned())) };
        let change = Change { key: pair.key, value: is_put.then_some(pair.value), lease: pair.lease };
        assembler.push(pair.mod_revision, change, now).map_err(End::Broken)?;
    }
    if !response.fragment {
        assembler.close().map_err(End::Broken)?;
    }
    Ok(())
}

async fn hand_over(assembler: &mut Assembler, segments: &mpsc::Sender<Segment>) {
    if let Some(segment) = assembler.take() {
        // The receiver goes only by failing, and that ends the collector too.
        let _ = segments.send(segment).await;
    }
}

async fn store(
    client: &Client,
    chain: &Chain,
    encoding: &Encoding,
    mut segments: mpsc::Receiver<Segment>,
    progress: &watch::Sender<Progress>,
) -> Result<(), End> {
    let mut lifetimes = HashMap::new();
    // The store is current up to a time once it has the revision that etcd had then.
    let mut mark = (Timestamp::MIN, 0);
    while let Some(mut segment) = segments.recv().await {
        note_leases(client, &mut segment, &mut lifetimes).await;
        if !chain.append(&segment, encoding).await.map_err(End::Store)? {
            return Err(match find_end(chain, progress).await.map_err(End::Store)? {
                true => End::Overtaken,
                false => End::Broken("the log is longer than the operator knew, and it may not read it".to_owned()),
            });
        }
        let Some(last) = segment.revisions.last().map(|it| it.moment()) else { continue };
        progress.send_modify(|it| {
            (it.stored, it.is_following, it.has_followed) = (last, true, true);
            if last.revision >= it.wanted {
                it.behind_since = None;
            } else if last.revision >= mark.1 {
                it.behind_since = it.behind_since.max(Some(mark.0));
            }
            if last.revision >= mark.1 {
                mark = (Timestamp::now(), it.wanted);
            }
        });
    }
    Ok(())
}

/// Events name leases but not their TTLs. One that etcd does not tell in time gets a default at replay.
async fn note_leases(client: &Client, segment: &mut Segment, known: &mut HashMap<i64, i64>) {
    if known.len() > LEASES_REMEMBERED {
        known.clear();
    }
    let mut leases: Vec<_> =
        segment.revisions.iter().flat_map(|it| &it.changes).map(|it| it.lease).filter(|&id| id != 0).collect();
    leases.sort_unstable();
    leases.dedup();
    let unknown: Vec<_> = leases.iter().copied().filter(|id| !known.contains_key(id)).collect();
    let ask = |id| {
        let mut client = client.lease_client();
        async move { (id, client.time_to_live(id, None).await.map_or(0, |it| it.granted_ttl())) }
    };
    let answers: Vec<_> =
        stream::iter(unknown).map(ask).buffer_unordered(16).take_until(sleep(LEASES_DEADLINE)).collect().await;
    known.extend(answers.into_iter().filter(|(_, ttl)| *ttl > 0));
    segment.leases = leases.into_iter().filter_map(|id| Some((id, *known.get(&id)?))).collect();
}
