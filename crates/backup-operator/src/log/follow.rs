//! Follows one member, and appends what it commits to a chain.
//!
//! Nothing is buffered for a store that is down: etcd's own history is the buffer, until it is compacted.

use std::{collections::BTreeMap, convert::Infallible, pin::pin, time::Duration};

use etcd_client::{Client, GetOptions, WatchOptions, WatchResponse};
use futures::{StreamExt, stream};
use jiff::Timestamp;
use quorate_archive::{self as archive, Chain, Change, Encoding, Moment, Segment};
use quorate_core::{etcd, schedule::until};
use tokio::{
    sync::{mpsc, watch},
    time::{Instant, sleep, sleep_until},
};

use super::{
    assemble::{Assembler, LARGEST_REVISION},
    ttl,
    users::Seen,
};

/// A segment is written when its first revision is this old, or when it is this large.
const SEGMENT_AGE: Duration = Duration::from_secs(1);
const SEGMENT_SIZE: usize = 2 << 20;
/// A read with quorum shows that the member still has a leader, and how far the watch should have come.
const CHECK_EVERY: Duration = Duration::from_secs(1);
const CALL_DEADLINE: Duration = Duration::from_secs(5);
const STALL: Duration = Duration::from_secs(15);
/// After a shorter break, the time at which a revision is seen still passes for its own.
const OUTAGE: Duration = Duration::from_secs(10);
/// A catch-up that times out so often in a row is not asked of etcd again.
const MOST_TIMEOUTS: u8 = 3;
/// A decoded response takes up to twenty times its size, so a larger one is asked for in fragments.
const LARGEST_RESPONSE: usize = 8 << 20;
/// etcd's time for a fragment grows with the square of its events, and is minutes for short keys.
const MOST_DELETIONS_IN_FRAGMENTS: i64 = 100_000;
/// etcd puts at most so many revisions in a response.
const REVISIONS_IN_RESPONSE: i64 = 1000;
/// The gRPC codes for a message that is too large to send, and to receive.
const TOO_LARGE: [i32; 2] = [8, 11];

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
    /// How many connections in a row have timed out before the first revision that they were owed.
    pub timeouts: u8,
    /// The store has a mark for each change of users up to this.
    pub users: Option<Seen>,
}

impl Progress {
    pub fn at(stored: Moment, behind_since: Timestamp) -> Self {
        Self {
            stored,
            wanted: stored.revision,
            behind_since: Some(behind_since),
            is_following: false,
            has_followed: false,
            timeouts: 0,
            users: None,
        }
    }

    fn missing_since(&self) -> Option<Timestamp> {
        if self.has_followed { self.behind_since } else { Some(self.stored.time) }
    }

    fn is_after_an_outage(&self, now: Timestamp) -> bool {
        self.missing_since().is_some_and(|since| until(now, since) > OUTAGE)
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

/// Goes on from wherever the chain ends in the store. `client` is of the chain's own cluster, and so are `others`,
/// which are asked for the TTLs of leases if it fails.
pub async fn follow(
    client: &Client,
    others: &[Client],
    chain: &Chain,
    encoding: &Encoding,
    progress: &watch::Sender<Progress>,
) -> End {
    if let Err(error) = find_end(chain, progress).await {
        return End::Store(error);
    }
    let assembler = Assembler::after(progress.borrow().stored.revision);
    let (sender, segments) = mpsc::channel(1);
    let collect = async move {
        let mut collector = Collector { client, assembler, segments: sender, progress };
        let Err(end) = collector.collect().await;
        collector.hand_over().await;
        Ok(end)
    };
    let members: Vec<_> = [client].into_iter().chain(others).cloned().collect();
    let outcome = tokio::try_join!(collect, store(&members, chain, encoding, segments, progress));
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

struct Collector<'a> {
    client: &'a Client,
    assembler: Assembler,
    segments: mpsc::Sender<Segment>,
    progress: &'a watch::Sender<Progress>,
}

/// Why a watch was closed while its member was sound.
enum Closed {
    TooLarge,
    /// It is past the revisions that needed fragments.
    Passed,
    Stalled,
}

impl Collector<'_> {
    async fn collect(&mut self) -> Result<Infallible, End> {
        let header = etcd::linearizable_read(&mut self.client.clone(), CALL_DEADLINE).await.map_err(End::Etcd)?;
        let (start, present) = (self.assembler.received, header.revision());
        if present < start {
            return Err(End::Broken(format!("etcd went back from revision {start} to {present}")));
        }
        if self.progress.borrow().is_after_an_outage(Timestamp::now()) {
            self.assembler.missed = present;
        }
        let Err(end) = self.watch_on(header.cluster_id(), present).await;
        let is_stuck =
            matches!(end, End::Etcd(etcd::Error::Timeout(_))) && present > start && self.assembler.received == start;
        let timeouts = if is_stuck { self.progress.borrow().timeouts.saturating_add(1) } else { 0 };
        self.progress.send_modify(|progress| progress.timeouts = timeouts);
        Err(if timeouts >= MOST_TIMEOUTS { self.undelivered() } else { end })
    }

    /// Asks for fragments only while responses are too large without them.
    async fn watch_on(&mut self, cluster_id: u64, mut present: i64) -> Result<Infallible, End> {
        let mut fragments_until = None;
        loop {
            fragments_until = match (self.watch(cluster_id, present, fragments_until).await?, fragments_until) {
                (Closed::TooLarge, None) => {
                    present = self.present().await?;
                    self.check_fit_for_fragments(present).await?;
                    Some(present)
                }
                (Closed::Passed, _) => None,
                (Closed::Stalled, None) => return Err(End::Etcd(etcd::Error::Timeout(STALL))),
                // etcd goes on with a fragment whose watch is closed, so each new try would add to its load.
                (Closed::TooLarge | Closed::Stalled, Some(_)) => return Err(self.undelivered()),
            };
        }
    }

    fn undelivered(&self) -> End {
        End::Broken(format!("etcd does not deliver the revisions after {}", self.assembler.received))
    }

    async fn present(&self) -> Result<i64, End> {
        Ok(etcd::linearizable_read(&mut self.client.clone(), CALL_DEADLINE).await.map_err(End::Etcd)?.revision())
    }

    async fn check_fit_for_fragments(&self, present: i64) -> Result<(), End> {
        let (first, mut client) = (self.assembler.received, self.client.kv_client());
        let last = present.min(first.saturating_add(REVISIONS_IN_RESPONSE));
        let mut counts = [first, last];
        for count in &mut counts {
            let options = GetOptions::new().with_all_keys().with_count_only().with_revision(*count);
            *count = etcd::within(STALL, client.get("", Some(options))).await.map_err(End::Etcd)?.count();
        }
        match counts[0].saturating_sub(counts[1]) {
            ..=MOST_DELETIONS_IN_FRAGMENTS => Ok(()),
            deleted => Err(End::Broken(format!("{deleted} keys were deleted at once after revision {first}"))),
        }
    }

    async fn watch(&mut self, cluster_id: u64, present: i64, fragments_until: Option<i64>) -> Result<Closed, End> {
        // From one revision earlier than is needed: a compaction at a revision may already have taken its deletions.
        let options = WatchOptions::new().with_all_keys().with_start_revision(self.assembler.received);
        let (options, limit) = match fragments_until {
            Some(_) => (options.with_fragment(), LARGEST_REVISION),
            None => (options, LARGEST_RESPONSE),
        };
        let (client, progress) = (self.client, self.progress);
        let mut watcher = client.watch_client().max_decoding_message_size(limit);
        let mut events = etcd::within(CALL_DEADLINE, watcher.watch("", Some(options))).await.map_err(End::Etcd)?;
        progress.send_modify(|progress| progress.want(present));

        let mut checks = pin!(stream::repeat_with(|| client.clone()).then(|mut client| async move {
            sleep(CHECK_EVERY).await;
            etcd::linearizable_read(&mut client, CALL_DEADLINE).await.map_err(End::Etcd)
        }));
        let (mut flush_at, mut expected_since) = ((self.assembler.size > 0).then(Instant::now), None);
        loop {
            tokio::select! {
                response = events.message() => {
                    let response = match response {
                        Ok(Some(response)) => response,
                        Ok(None) => return Err(End::Etcd(etcd::Error::Failed("etcd closed the watch".to_owned()))),
                        Err(error) if is_too_large(&error) => return Ok(Closed::TooLarge),
                        Err(error) => return Err(End::Etcd(error.into())),
                    };
                    let is_whole = !response.0.fragment;
                    self.receive(response, cluster_id)?;
                    expected_since = None;
                    if self.assembler.size > 0 {
                        flush_at.get_or_insert(Instant::now() + SEGMENT_AGE);
                    }
                    // Only beyond it, since the next watch reads the last revision again.
                    if is_whole && fragments_until.is_some_and(|last| self.assembler.received > last) {
                        return Ok(Closed::Passed);
                    }
                }
                Some(check) = checks.next() => {
                    let header = check?;
                    check_cluster(header.cluster_id(), cluster_id)?;
                    progress.send_modify(|progress| progress.want(header.revision()));
                    if header.revision() > self.assembler.received
                        && expected_since.get_or_insert_with(Instant::now).elapsed() > STALL
                    {
                        return Ok(Closed::Stalled);
                    }
                }
                () = sleep_until(flush_at.unwrap_or_else(Instant::now)), if flush_at.is_some() => {}
            }
            if self.assembler.size >= SEGMENT_SIZE || flush_at.is_some_and(|time| time <= Instant::now()) {
                let began = Instant::now();
                self.hand_over().await;
                // What etcd committed while a slow store held up the watch is seen late, as after an outage.
                if began.elapsed() > OUTAGE {
                    self.assembler.missed = self.present().await?;
                }
                (flush_at, expected_since) = (None, None);
            }
        }
    }

    fn receive(&mut self, response: WatchResponse, cluster_id: u64) -> Result<(), End> {
        if let Some(header) = response.header() {
            check_cluster(header.cluster_id(), cluster_id)?;
        }
        // A log that is far behind sees each revision late.
        let progress = *self.progress.borrow();
        if progress.is_after_an_outage(Timestamp::now()) {
            self.assembler.missed = self.assembler.missed.max(progress.wanted);
        }
        take(response, &mut self.assembler)?;
        if self.assembler.size > 0 {
            self.progress.send_modify(|progress| progress.want(self.assembler.received));
        }
        Ok(())
    }

    async fn hand_over(&mut self) {
        if let Some(segment) = self.assembler.take() {
            // The receiver goes only by failing, and that ends the collector too.
            let _ = self.segments.send(segment).await;
        }
    }
}

fn is_too_large(error: &etcd_client::Error) -> bool {
    matches!(error, etcd_client::Error::GRpcStatus(status) if TOO_LARGE.contains(&i32::from(status.code())))
}

/// The client reconnects by itself, and the address may be another cluster's by then.
fn check_cluster(found: u64, expected: u64) -> Result<(), End> {
    if found == expected {
        return Ok(());
    }
    Err(End::Etcd(etcd::Error::Failed(format!("cluster {found:x} answers in place of {expected:x}"))))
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

async fn store(
    members: &[Client],
    chain: &Chain,
    encoding: &Encoding,
    mut segments: mpsc::Receiver<Segment>,
    progress: &watch::Sender<Progress>,
) -> Result<(), End> {
    let mut ttls = BTreeMap::new();
    // No revision that is still to come was committed much earlier.
    let mut earliest = progress.borrow().missing_since().unwrap_or_else(Timestamp::now);
    // The store is current up to a time once it has the revision that etcd had then.
    let mut mark = (Timestamp::MIN, 0);
    while let Some(mut segment) = segments.recv().await {
        if let Some(first) = segment.revisions.first().filter(|first| !first.is_caught_up) {
            earliest = first.moment().time;
        }
        ttls = ttl::ask(members, &segment, &ttls, earliest).await.map_err(End::Etcd)?;
        segment.leases = ttls.clone();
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
