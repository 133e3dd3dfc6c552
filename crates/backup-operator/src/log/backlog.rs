//! The revisions that have been received and are not stored yet.

use std::{
    collections::VecDeque,
    sync::{Mutex, MutexGuard, PoisonError},
    time::Duration,
};

use jiff::Timestamp;
use quorate_archive::{Change, Fingerprint, Revision, Segment};
use tokio::{
    sync::Notify,
    time::{Instant, timeout_at},
};

use super::budget::Hold;

/// A segment is written early when it takes this much memory. A larger revision is written in pieces of this size.
const SEGMENT_SIZE: usize = 2 << 20;
/// Not zero, or each write would cost a request for as long as the cluster waits for another backup.
const WHILE_AWAITED: Duration = Duration::from_secs(1);

pub(super) struct Backlog {
    state: Mutex<State>,
    changed: Notify,
}

#[derive(Default)]
struct State {
    /// The last revision that is whole.
    received: i64,
    /// That of the revision that the chain ends with, until etcd has sent it again.
    expected: Option<Fingerprint>,
    /// Whole revisions, and pieces.
    ready: VecDeque<Entry>,
    size: usize,
    /// The revision of the latest change. More of it may follow.
    open: Option<Entry>,
    /// What is ready does not wait for the flush interval.
    is_urgent: bool,
    is_awaited: bool,
    is_closed: bool,
}

struct Entry {
    revision: Revision,
    fingerprint: Option<Fingerprint>,
    hold: Hold,
    received_at: Instant,
    current_at: Timestamp,
}

/// What is written at once.
pub(super) struct Batch {
    pub segment: Segment,
    /// Of its last revision.
    pub fingerprint: Fingerprint,
    /// All that etcd had committed by then is in this batch or an earlier one.
    pub current_at: Timestamp,
    pub hold: Hold,
}

pub(super) enum Next {
    Batch(Batch),
    Idle,
    Closed,
}

impl Backlog {
    pub fn after(received: i64, expected: Option<Fingerprint>) -> Self {
        Self { state: Mutex::new(State { received, expected, ..State::default() }), changed: Notify::new() }
    }

    pub fn received(&self) -> i64 {
        self.state().received
    }

    /// Adds a change of the revision `number`. If it is the first, `begin` gives the revision's times, and a time by
    /// which etcd had committed no later one. The error says why the log cannot go on.
    pub fn push(
        &self,
        number: i64,
        change: Change,
        put: Option<Fingerprint>,
        hold: Hold,
        begin: impl FnOnce() -> (Revision, Timestamp),
    ) -> Result<(), String> {
        let mut state = self.state();
        let is_repeat = number == state.received;
        if let Some(expected) = state.expected.take_if(|_| put.is_some() || !is_repeat)
            && !put.filter(|_| is_repeat).unwrap_or_default().fits(expected)
        {
            return Err(format!("etcd's revision {} is not the one in the log", state.received));
        }
        if state.open.as_ref().is_some_and(|open| open.revision.number != number) {
            self.finish(&mut state);
        }
        if let Some(open) = &mut state.open {
            open.revision.changes.push(change);
            open.fingerprint = open.fingerprint.or(put);
            open.hold.absorb(hold);
            if open.hold.bytes() >= SEGMENT_SIZE {
                self.cut(&mut state);
            }
        } else if number > state.received {
            if number - 1 != state.received {
                return Err(format!("etcd went from revision {} to {number}", state.received));
            }
            let (times, current_at) = begin();
            let revision = Revision { number, changes: vec![change], ..times };
            state.open = Some(Entry { revision, fingerprint: put, hold, received_at: Instant::now(), current_at });
        }
        Ok(())
    }

    /// Call it after a response that is not a fragment.
    pub fn end_revision(&self) {
        self.finish(&mut self.state());
    }

    /// Has something written at once, out of the `held` bytes of this log, unless that is under way.
    pub fn make_room(&self, held: usize) {
        let mut state = self.state();
        if state.open.as_ref().is_some_and(|open| open.hold.bytes() == held) {
            self.cut(&mut state);
        }
        state.is_urgent = !state.ready.is_empty();
        self.changed.notify_one();
    }

    pub fn set_awaited(&self, is_awaited: bool) {
        if std::mem::replace(&mut self.state().is_awaited, is_awaited) != is_awaited {
            self.changed.notify_one();
        }
    }

    /// Nothing more will come. The whole revisions are still to be written.
    pub fn close(&self) {
        let mut state = self.state();
        while let Some(piece) = state.ready.pop_back_if(|last| last.revision.is_unfinished) {
            state.size -= piece.hold.bytes();
        }
        (state.open, state.is_closed) = (None, true);
        self.changed.notify_one();
    }

    /// Waits until a batch is due, or there is nothing to write at `idle_at`.
    pub async fn next(&self, flush_interval: Duration, idle_at: Instant) -> Next {
        loop {
            let wake_at = {
                let mut state = self.state();
                let wait = if state.is_awaited { flush_interval.min(WHILE_AWAITED) } else { flush_interval };
                let due_at = state.ready.front().map(|oldest| oldest.received_at + wait);
                let is_due = due_at.is_some_and(|time| time <= Instant::now()) || state.size >= SEGMENT_SIZE;
                if (is_due || state.is_urgent || state.is_closed)
                    && let Some(batch) = state.take()
                {
                    return Next::Batch(batch);
                }
                match due_at {
                    Some(time) => time,
                    None if state.is_closed => return Next::Closed,
                    None if idle_at <= Instant::now() => return Next::Idle,
                    None => idle_at,
                }
            };
            let _ = timeout_at(wake_at, self.changed.notified()).await;
        }
    }

    fn finish(&self, state: &mut State) {
        if let Some(whole) = state.open.take() {
            state.received = whole.revision.number;
            self.add(state, whole);
        }
    }

    /// Makes a piece of what the open revision has so far.
    fn cut(&self, state: &mut State) {
        let Some(open) = &mut state.open else { return };
        let changes = std::mem::take(&mut open.revision.changes);
        let revision = Revision { changes, is_unfinished: true, ..open.revision };
        let piece = Entry { revision, hold: open.hold.take(), ..*open };
        state.is_urgent = true;
        self.add(state, piece);
    }

    fn add(&self, state: &mut State, entry: Entry) {
        state.size += entry.hold.bytes();
        state.ready.push_back(entry);
        if state.ready.len() == 1 || state.size >= SEGMENT_SIZE || state.is_urgent {
            self.changed.notify_one();
        }
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl State {
    /// One piece, or whole revisions.
    fn take(&mut self) -> Option<Batch> {
        let Entry { revision, mut fingerprint, mut hold, mut current_at, .. } = self.ready.pop_front()?;
        let mut revisions = vec![revision];
        while !revisions[0].is_unfinished
            && hold.bytes() < SEGMENT_SIZE
            && let Some(next) = self.ready.pop_front_if(|next| !next.revision.is_unfinished)
        {
            revisions.push(next.revision);
            hold.absorb(next.hold);
            (fingerprint, current_at) = (next.fingerprint, next.current_at);
        }
        self.size -= hold.bytes();
        if self.ready.is_empty() {
            // A burst must not leave its capacity behind.
            (self.ready, self.is_urgent) = (VecDeque::new(), false);
        }
        let fingerprint = fingerprint.unwrap_or_default();
        Some(Batch { segment: Segment { revisions, ..Segment::default() }, fingerprint, current_at, hold })
    }
}

#[cfg(test)]
mod tests {
    use super::{
        super::budget::{Budget, Share},
        *,
    };

    fn push(backlog: &Backlog, share: &Share, number: i64, size: usize) -> Result<(), String> {
        backlog.push(number, Change::default(), None, share.try_hold(size).unwrap(), Default::default)
    }

    /// Each batch's revisions, with their counts of changes, and whether they are unfinished.
    async fn batches(backlog: &Backlog) -> Vec<Vec<(i64, usize, bool)>> {
        let mut batches = Vec::new();
        while let Next::Batch(batch) = backlog.next(Duration::ZERO, Instant::now()).await {
            let shape = |revision: &Revision| (revision.number, revision.changes.len(), revision.is_unfinished);
            batches.push(batch.segment.revisions.iter().map(shape).collect());
        }
        batches
    }

    #[tokio::test]
    async fn a_revision_is_held_back_until_it_is_whole_and_a_jump_ends_the_chain() {
        let (backlog, share) = (Backlog::after(4, None), Share::of(&Budget::default()));
        [4, 5, 6].into_iter().for_each(|number| push(&backlog, &share, number, 1).unwrap());
        assert_eq!(batches(&backlog).await, [[(5, 1, false)]]);
        push(&backlog, &share, 6, 1).unwrap();
        backlog.end_revision();
        assert_eq!(batches(&backlog).await, [[(6, 2, false)]]);
        assert_eq!(push(&backlog, &share, 8, 1).unwrap_err(), "etcd went from revision 6 to 8");
    }

    #[tokio::test]
    async fn a_last_revision_of_deletions_alone_cannot_come_back_with_a_put() {
        let (share, put) = (Share::of(&Budget::default()), Some(Fingerprint { size: 1, ..Fingerprint::default() }));
        let goes_on = |events: &[(i64, Option<Fingerprint>)]| {
            let backlog = Backlog::after(4, Some(Fingerprint::default()));
            events.iter().all(|(number, put)| {
                backlog.push(*number, Change::default(), *put, share.try_hold(1).unwrap(), Default::default).is_ok()
            })
        };
        assert!(goes_on(&[(4, None), (5, put)]));
        assert!(goes_on(&[(5, put)]), "a compaction may have dropped the deletions");
        assert!(!goes_on(&[(4, None), (4, put)]));
    }

    #[tokio::test]
    async fn a_large_revision_is_cut_into_pieces_that_count_only_once_it_has_ended() {
        let (backlog, share) = (Backlog::after(4, None), Share::of(&Budget::default()));
        for number in [5, 6, 6, 6, 7, 8, 8, 8] {
            push(&backlog, &share, number, SEGMENT_SIZE / 2).unwrap();
        }
        backlog.close();
        let expected = [vec![(5, 1, false)], vec![(6, 2, true)], vec![(6, 1, false), (7, 1, false)]];
        assert_eq!(batches(&backlog).await, expected);
    }
}
