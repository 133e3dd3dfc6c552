//! Follows one member, and appends what it commits to a chain.
//!
//! Nothing is buffered for a store that is down: etcd's own history is the buffer, until it is compacted.

use std::{collections::BTreeMap, convert::Infallible, pin::pin, time::Duration};

use etcd_client::{Error::GRpcStatus, WatchResponse};
use futures::{StreamExt, stream};
use jiff::Timestamp;
use quorate_archive::{self as archive, Chain, Change, Encoding, Segment};
use quorate_core::{etcd, schedule::until};
use tokio::{
    sync::{mpsc, watch},
    time::{Instant, sleep, sleep_until},
};

use super::{
    assemble::Assembler,
    connection::{CALL_DEADLINE, Connection},
    progress::{OUTAGE, Progress},
    ttl,
};
use crate::clock;

/// A segment is written when its first revision is this old, or when it is this large.
const SEGMENT_AGE: Duration = Duration::from_secs(1);
const SEGMENT_SIZE: usize = 2 << 20;
/// A read with quorum shows that the member still has a leader, and how far the watch should have come.
const CHECK_EVERY: Duration = Duration::from_secs(1);
const STALL: Duration = Duration::from_secs(15);
/// After so many timeouts in a row while catching up, the chain is ended.
const MOST_TIMEOUTS: u8 = 3;
/// etcd's time for a fragment grows with the square of its events, and is minutes for short keys.
const MOST_DELETIONS_IN_FRAGMENTS: i64 = 100_000;
/// etcd puts at most so many revisions in a response.
const REVISIONS_IN_RESPONSE: i64 = 1000;
/// The gRPC codes for a message that is too large to send, and to receive.
const TOO_LARGE: [i32; 2] = [8, 11];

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
pub async fn follow<C: Connection>(
    client: &C,
    others: &[C],
    chain: &Chain,
    encoding: &Encoding,
    progress: &watch::Sender<Progress>,
) -> End {
    let known = progress.borrow().stored.revision;
    if let Err(error) = find_end(chain, known, progress).await {
        return End::Store(error);
    }
    let assembler = Assembler::after(progress.borrow().stored.revision);
    let (sender, segments) = mpsc::channel(1);
    let collect = async move {
        let mut collector = Collector { client, assembler, segments: sender, progress };
        let Err(end) = collector.collect().await;
        collector.flush().await;
        Ok(end)
    };
    let members: Vec<_> = [client].into_iter().chain(others).cloned().collect();
    let outcome = tokio::try_join!(collect, store(&members, chain, encoding, segments, progress));
    outcome.map_or_else(|end| end, |(end, ())| end)
}

/// Returns whether a segment begins after `known`, and then goes on from the last one. Write-only keys cannot tell.
async fn find_end(chain: &Chain, known: i64, progress: &watch::Sender<Progress>) -> Result<bool, archive::Error> {
    match chain.end_after(known).await {
        Ok(Some(end)) => progress.send_modify(|progress| progress.stored = end),
        Ok(None) | Err(archive::Error::Denied { .. }) => return Ok(false),
        Err(error) => return Err(error),
    }
    Ok(true)
}

struct Collector<'a, C> {
    client: &'a C,
    assembler: Assembler,
    segments: mpsc::Sender<Segment>,
    progress: &'a watch::Sender<Progress>,
}

/// Why a watch was closed although its member is healthy.
enum Closed {
    TooLarge,
    /// It is past the revisions that needed fragments.
    FragmentsDone,
    Stalled,
}

impl<C: Connection> Collector<'_, C> {
    async fn collect(&mut self) -> Result<Infallible, End> {
        let header = self.client.linearizable_read(CALL_DEADLINE).await.map_err(End::Etcd)?;
        let (start, present) = (self.assembler.received, header.revision());
        if present < start {
            return Err(End::Broken(format!("etcd went back from revision {start} to {present}")));
        }
        if self.progress.borrow().is_after_an_outage(clock::now()) {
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
                (Closed::FragmentsDone, _) => None,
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
        Ok(self.client.linearizable_read(CALL_DEADLINE).await.map_err(End::Etcd)?.revision())
    }

    async fn check_fit_for_fragments(&self, present: i64) -> Result<(), End> {
        let first = self.assembler.received;
        let last = present.min(first.saturating_add(REVISIONS_IN_RESPONSE));
        let before = self.client.count_keys(first).await.map_err(End::Etcd)?;
        match before.saturating_sub(self.client.count_keys(last).await.map_err(End::Etcd)?) {
            ..=MOST_DELETIONS_IN_FRAGMENTS => Ok(()),
            deleted => Err(End::Broken(format!("{deleted} keys were deleted at once after revision {first}"))),
        }
    }

    async fn watch(&mut self, cluster_id: u64, present: i64, fragments_until: Option<i64>) -> Result<Closed, End> {
        // From one revision earlier than is needed: a compaction at a revision may already have taken its deletions.
        let (client, progress, from) = (self.client, self.progress, self.assembler.received);
        let mut events = client.watch_all(from, fragments_until.is_some()).await.map_err(End::Etcd)?;
        progress.send_modify(|progress| progress.want(present));

        let mut checks = pin!(stream::repeat_with(|| client.clone()).then(|client| async move {
            sleep(CHECK_EVERY).await;
            client.linearizable_read(CALL_DEADLINE).await.map_err(End::Etcd)
        }));
        let (mut flush_at, mut expected_since) = ((self.assembler.size > 0).then(Instant::now), None);
        loop {
            tokio::select! {
                // A fixed order makes the simulator repeatable. Checks come once a second, so they starve nothing.
                biased;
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
                response = events.next() => {
                    let response = match response.transpose() {
                        Ok(Some(response)) => response,
                        Ok(None) => return Err(End::Etcd(etcd::Error::Failed("etcd closed the watch".to_owned()))),
                        Err(GRpcStatus(got)) if TOO_LARGE.contains(&got.code().into()) => return Ok(Closed::TooLarge),
                        Err(error) => return Err(End::Etcd(error.into())),
                    };
                    let is_whole = !response.0.fragment;
                    self.receive(response, cluster_id)?;
                    expected_since = None;
                    if self.assembler.size > 0 {
                        flush_at.get_or_insert(Instant::now() + SEGMENT_AGE);
                    }
                    // Wait for one revision more, since the next watch reads the last one again.
                    if is_whole && fragments_until.is_some_and(|last| self.assembler.received > last) {
                        return Ok(Closed::FragmentsDone);
                    }
                }
                () = sleep_until(flush_at.unwrap_or_else(Instant::now)), if flush_at.is_some() => {}
            }
            if self.assembler.size >= SEGMENT_SIZE || flush_at.is_some_and(|time| time <= Instant::now()) {
                let began = Instant::now();
                self.flush().await;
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
        if progress.is_after_an_outage(clock::now()) {
            self.assembler.missed = self.assembler.missed.max(progress.wanted);
        }
        take(response, &mut self.assembler)?;
        if self.assembler.size > 0 {
            self.progress.send_modify(|progress| progress.want(self.assembler.received));
        }
        Ok(())
    }

    async fn flush(&mut self) {
        if let Some(segment) = self.assembler.take() {
            // The receiver is dropped only when storing fails, which ends the collector too.
            let _ = self.segments.send(segment).await;
        }
    }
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
    let now = clock::now().as_millisecond() + 1;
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
    members: &[impl Connection],
    chain: &Chain,
    encoding: &Encoding,
    mut segments: mpsc::Receiver<Segment>,
    progress: &watch::Sender<Progress>,
) -> Result<(), End> {
    let (mut ttls, mut appended_at) = (BTreeMap::new(), clock::now());
    // No revision that is still to come was committed much earlier.
    let mut earliest = progress.borrow().missing_since().unwrap_or_else(clock::now);
    // The store is current up to a time once it has the revision that etcd had then.
    let (mut sampled_at, mut sampled_revision) = (Timestamp::MIN, 0);
    while let Some(mut segment) = segments.recv().await {
        if let Some(first) = segment.revisions.first().filter(|first| !first.is_caught_up) {
            earliest = first.moment().time;
        }
        ttls = ttl::ask(members, &segment, &ttls, earliest).await.map_err(End::Etcd)?;
        segment.leases = ttls.clone();
        let known = progress.borrow().stored.revision;
        if !chain.append(&segment, encoding).await.map_err(End::Store)? {
            return Err(match find_end(chain, known, progress).await.map_err(End::Store)? {
                true => End::Overtaken,
                false => End::Broken("the log is longer than the operator knew, and it may not read it".to_owned()),
            });
        }
        // After a pause, the key may be free only because another holder has gone on and retention has trimmed it.
        let pause = until(clock::now(), std::mem::replace(&mut appended_at, clock::now()));
        if pause > OUTAGE && find_end(chain, known + 1, progress).await.map_err(End::Store)? {
            return Err(End::Overtaken);
        }
        let Some(last) = segment.revisions.last().map(|revision| revision.moment()) else { continue };
        progress.send_modify(|progress| {
            (progress.stored, progress.is_following, progress.has_followed) = (last, true, true);
            if last.revision >= progress.wanted {
                progress.behind_since = None;
            } else if last.revision >= sampled_revision {
                progress.behind_since = progress.behind_since.max(Some(sampled_at));
            }
            if last.revision >= sampled_revision {
                (sampled_at, sampled_revision) = (clock::now(), progress.wanted);
            }
        });
    }
    Ok(())
}
