//! Reads one member's watch into the backlog.
//!
//! It reads on while the store is slow or down, as far as the budget allows. etcd cancels a watch that has fallen
//! behind when it compacts, and some clusters keep only a hundred revisions.

use std::{
    collections::VecDeque,
    convert::Infallible,
    sync::{Mutex, MutexGuard, PoisonError},
    time::Duration,
};

use etcd_client::{
    EventType,
    proto::{PbEvent, PbWatchResponse},
};
use jiff::Timestamp;
use quorate_archive::{Change, Fingerprint, Moment, Revision};
use quorate_core::{etcd, schedule::until};
use tokio::{
    sync::watch,
    task::coop::consume_budget,
    time::{Instant, sleep, timeout},
};

use super::{
    backlog::Backlog,
    budget::{Hold, Share},
    connection::{CALL_DEADLINE, Connection},
    end::End,
    progress::{OUTAGE, Progress},
    responses::Responses,
};
use crate::clock;

/// A read with quorum shows that the member still has a leader, and how far the watch should have come.
const CHECK_EVERY: Duration = Duration::from_secs(1);
/// How long etcd may send nothing although it has more, on each connection in a row. It builds a whole response before
/// it sends any of it. After the last, the chain is ended.
const PATIENCE: [Duration; 3] = [Duration::from_secs(15), Duration::from_mins(1), Duration::from_mins(4)];
/// etcd takes requests of 1.5 MiB by default, and advises against more than 10 MiB.
const LARGEST_CHANGE: usize = 32 << 20;
const CHANGE_DEADLINE: Duration = Duration::from_mins(1);
/// What a change and its revision take in memory, beside the key and the value.
const OVERHEAD: usize = 256;
const MOST_CHECKS_AHEAD: usize = 64;
/// How gRPC refuses to send a message of over 2 GiB.
const TOO_LARGE: &str = "larger than max";

pub(super) struct Collector<'a, C> {
    client: &'a C,
    backlog: &'a Backlog,
    share: Share,
    progress: &'a watch::Sender<Progress>,
    pace: Mutex<Pace>,
}

/// How far the watch is behind etcd.
struct Pace {
    /// All that etcd had committed by then has been received.
    current_at: Timestamp,
    /// What later checks have found.
    ahead: VecDeque<Moment>,
    /// Since when etcd is known to have more, and has sent nothing.
    silent_since: Option<Instant>,
    waits_for_room: bool,
}

impl Pace {
    fn reach(&mut self, received: i64) {
        while let Some(check) = self.ahead.pop_front_if(|check| check.revision <= received) {
            self.current_at = self.current_at.max(check.time);
        }
    }

    /// The times of a revision that arrives now, and a time by which etcd had no later one.
    fn stamp(&mut self, number: i64) -> (Revision, Timestamp) {
        self.reach(number - 1);
        let now = clock::now();
        let is_caught_up = until(now, self.current_at) > OUTAGE;
        let committed_after = if is_caught_up { self.current_at.as_millisecond() } else { 0 };
        self.reach(number);
        // Rounded up, so that no revision seems older than it is.
        let seen_at = now.as_millisecond() + 1;
        (Revision { seen_at, is_caught_up, committed_after, ..Revision::default() }, self.current_at)
    }
}

impl<'a, C: Connection> Collector<'a, C> {
    pub fn new(client: &'a C, backlog: &'a Backlog, share: Share, progress: &'a watch::Sender<Progress>) -> Self {
        let current_at = progress.borrow().missing_since().unwrap_or_else(clock::now);
        let pace = Pace { current_at, ahead: VecDeque::new(), silent_since: None, waits_for_room: false };
        Self { client, backlog, share, progress, pace: Mutex::new(pace) }
    }

    pub async fn collect(&self) -> Result<Infallible, End> {
        let (start, (cluster_id, present)) = (self.backlog.received(), self.present().await?);
        if present.revision < start {
            return Err(End::Broken(format!("etcd went back from revision {start} to {}", present.revision)));
        }
        let earlier = self.progress.borrow().timeouts;
        let patience = PATIENCE[usize::from(earlier).min(PATIENCE.len() - 1)];
        let Err(end) = tokio::select! {
            // A fixed order makes the simulator repeatable. Checks come once a second, so they starve nothing.
            biased;
            end = self.keep_checking(cluster_id, patience) => end,
            end = self.keep_watching(cluster_id, present) => end,
        };
        let is_stuck = matches!(end, End::Etcd(etcd::Error::Timeout(time)) if time == patience)
            && self.backlog.received() == start;
        let timeouts = if is_stuck { earlier.saturating_add(1) } else { 0 };
        self.progress.send_modify(|progress| progress.timeouts = timeouts);
        Err(if usize::from(timeouts) >= PATIENCE.len() { self.undelivered() } else { end })
    }

    /// The cluster's ID, and a revision that holds all that it had committed by the time.
    async fn present(&self) -> Result<(u64, Moment), End> {
        let time = clock::now();
        let header = self.client.linearizable_read(CALL_DEADLINE).await.map_err(End::Etcd)?;
        Ok((header.cluster_id(), Moment { revision: header.revision(), time }))
    }

    async fn keep_checking(&self, cluster_id: u64, patience: Duration) -> Result<Infallible, End> {
        loop {
            sleep(CHECK_EVERY).await;
            let (found, present) = self.present().await?;
            check_cluster(found, cluster_id)?;
            let is_ahead = self.note(present);
            let mut pace = self.pace();
            if is_ahead
                && !pace.waits_for_room
                && pace.silent_since.get_or_insert_with(Instant::now).elapsed() > patience
            {
                return Err(End::Etcd(etcd::Error::Timeout(patience)));
            }
        }
    }

    /// Returns whether etcd has more than has been received.
    fn note(&self, present: Moment) -> bool {
        self.progress.send_modify(|progress| progress.see(present));
        let (received, mut pace) = (self.backlog.received(), self.pace());
        pace.ahead.truncate(MOST_CHECKS_AHEAD);
        pace.ahead.push_back(present);
        pace.reach(received);
        present.revision > received
    }

    /// Asks for fragments only for as long as etcd cannot send its responses without them.
    async fn keep_watching(&self, cluster_id: u64, present: Moment) -> Result<Infallible, End> {
        let is_too_large = |end: &End| matches!(end, End::Etcd(error) if error.to_string().contains(TOO_LARGE));
        loop {
            match self.watch(cluster_id, present, None).await {
                Err(end) if is_too_large(&end) => {}
                outcome => outcome?,
            }
            let until = self.progress.borrow().wanted;
            let outcome = self.watch(cluster_id, present, Some(until)).await;
            outcome.map_err(|end| if is_too_large(&end) { self.undelivered() } else { end })?;
        }
    }

    /// Ends without an error only once it is past `fragments_until`.
    async fn watch(&self, cluster_id: u64, present: Moment, fragments_until: Option<i64>) -> Result<(), End> {
        // From one revision earlier than is needed: a compaction at a revision may already have taken its deletions.
        let open = || self.client.watch_all(self.backlog.received(), fragments_until.is_some());
        let mut responses = Responses::of(open().await.map_err(End::Etcd)?);
        self.note(present);
        loop {
            let response = self.receive(&mut responses, cluster_id).await?;
            if response.compact_revision > 0 {
                let (compacted, received) = (response.compact_revision, self.backlog.received());
                let cause = format!("etcd compacted up to revision {compacted} while the log was at {received}");
                return Err(End::Broken(cause));
            }
            // etcd looks at the token only when a watch begins. The read logs in again.
            if response.canceled && etcd::is_stale_token(&response.cancel_reason) {
                self.present().await?;
                responses = Responses::of(open().await.map_err(End::Etcd)?);
                continue;
            }
            if response.canceled {
                let cause = format!("etcd cancelled the watch: {}", response.cancel_reason);
                return Err(End::Etcd(etcd::Error::Failed(cause)));
            }
            if response.fragment {
                continue;
            }
            self.backlog.end_revision();
            let received = self.backlog.received();
            if received > self.progress.borrow().wanted {
                self.progress.send_modify(|progress| progress.want(received));
            }
            // Wait for one revision more, since the next watch reads the last one again.
            if fragments_until.is_some_and(|last| received > last) {
                return Ok(());
            }
        }
    }

    /// Moves the events of one response to the backlog, and returns the rest of it.
    async fn receive(&self, responses: &mut Responses, cluster_id: u64) -> Result<PbWatchResponse, End> {
        let mut response = PbWatchResponse::default();
        while let Some(field) = responses.next().await.map_err(End::Etcd)? {
            if field.size > LARGEST_CHANGE {
                let (received, most) = (self.backlog.received(), LARGEST_CHANGE >> 20);
                return Err(End::Broken(format!("a key and its value after revision {received} take over {most} MiB")));
            }
            let hold = self.room(field.size + OVERHEAD).await;
            let read = timeout(CHANGE_DEADLINE, responses.read(field, &mut response)).await;
            read.unwrap_or(Err(etcd::Error::Timeout(CHANGE_DEADLINE))).map_err(End::Etcd)?;
            if let Some(header) = &response.header {
                check_cluster(header.cluster_id, cluster_id)?;
            }
            if let Some(event) = response.events.pop() {
                self.add(event, hold)?;
            }
            consume_budget().await;
        }
        Ok(response)
    }

    async fn room(&self, bytes: usize) -> Hold {
        self.pace().waits_for_room = true;
        let hold = self.share.hold(bytes, |held| self.backlog.make_room(held)).await;
        let mut pace = self.pace();
        (pace.waits_for_room, pace.silent_since) = (false, None);
        hold
    }

    fn add(&self, event: PbEvent, hold: Hold) -> Result<(), End> {
        let is_put = event.r#type == EventType::Put as i32;
        let Some(pair) = event.kv else { return Err(End::Broken("etcd sent an event without a key".to_owned())) };
        let (create_revision, version, size) = (pair.create_revision, pair.version, pair.key.len() + pair.value.len());
        let mut crc = crc_fast::Digest::new(crc_fast::CrcAlgorithm::Crc32Iscsi);
        crc.update(&pair.key);
        crc.update(&pair.value);
        let put = is_put.then_some(Fingerprint { create_revision, version, size, crc: crc.finalize().try_into().ok() });
        let (number, change) =
            (pair.mod_revision, Change { key: pair.key, value: is_put.then_some(pair.value), lease: pair.lease });
        self.backlog.push(number, change, put, hold, || self.pace().stamp(number)).map_err(End::Broken)
    }

    fn undelivered(&self) -> End {
        End::Broken(format!("etcd does not deliver the revisions after {}", self.backlog.received()))
    }

    fn pace(&self) -> MutexGuard<'_, Pace> {
        self.pace.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// The client reconnects by itself, and the address may be another cluster's by then.
fn check_cluster(found: u64, expected: u64) -> Result<(), End> {
    if found == expected {
        return Ok(());
    }
    Err(End::Etcd(etcd::Error::Failed(format!("cluster {found:x} answers in place of {expected:x}"))))
}
