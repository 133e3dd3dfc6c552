//! What a follower knows, and tells the reconciler.

use std::time::Duration;

use jiff::Timestamp;
use quorate_archive::{AuthVersion, Moment};
use quorate_core::{
    reason::{Finding, Reason},
    schedule::until,
};

use crate::clock;

/// After a shorter break, the time at which a revision is seen still counts as the time of its commit.
pub(super) const OUTAGE: Duration = Duration::from_secs(10);
/// A change of etcd's leader, or one lost request, is over sooner than this and is not worth a condition.
pub const REPORT_AFTER: Duration = Duration::from_secs(10);
/// How connecting fails while a restore replaces the members, or they start again.
pub const NOT_SERVING: [Reason; 3] = [Reason::ClusterNotReady, Reason::EtcdUnavailable, Reason::NoQuorum];
/// A log that is further behind than this is reported as failing.
const LONGEST_LAG: Duration = Duration::from_secs(15);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Progress {
    /// The end of the chain in the store.
    pub stored: Moment,
    /// The highest revision that etcd is known to have.
    pub wanted: i64,
    /// The store has all that was committed before this. `None` while it has everything.
    pub behind_since: Option<Timestamp>,
    /// The last segment completed all that was committed by then. The lag may be noticed only later.
    pub complete_at: Timestamp,
    /// How much later than by default revisions are meant to be stored. It does not count as lag.
    pub grace: Duration,
    /// The last time at which etcd was seen to have no more than the store.
    pub quiet: Option<Moment>,
    /// How many this process has stored.
    pub segments: u64,
    /// Whether this connection has shown that it works, by storing a segment or finding nothing to store.
    pub is_following: bool,
    /// Until this process has followed, it cannot know when the one before it stopped.
    pub has_followed: bool,
    /// Set by the reconciler while the cluster waits for the log, to cut a long flush interval short.
    pub is_awaited: bool,
    /// How many connections in a row have timed out without delivering a revision that etcd has.
    pub timeouts: u8,
    /// The store records each change of users up to this version.
    pub users: Option<UsersAt>,
}

impl Progress {
    pub fn at(stored: Moment, behind_since: Timestamp) -> Self {
        Self {
            stored,
            wanted: stored.revision,
            behind_since: Some(behind_since),
            complete_at: stored.time,
            grace: Duration::ZERO,
            quiet: None,
            segments: 0,
            is_following: false,
            has_followed: false,
            is_awaited: false,
            timeouts: 0,
            users: None,
        }
    }

    pub fn lag(&self, now: Timestamp) -> Duration {
        self.behind_since.map_or(Duration::ZERO, |since| until(now, since).saturating_sub(self.grace))
    }

    pub(super) fn quiet_at_end(&self) -> Option<Moment> {
        self.quiet.filter(|at| at.revision == self.stored.revision)
    }

    pub(super) fn missing_since(&self) -> Option<Timestamp> {
        let since = if self.has_followed { self.behind_since?.min(self.complete_at) } else { self.stored.time };
        Some(self.quiet_at_end().map_or(since, |at| at.time.max(since)))
    }

    /// After a read with quorum.
    pub(super) fn see(&mut self, present: Moment) {
        self.want(present.revision);
        if present.revision == self.stored.revision {
            self.quiet = Some(present);
        }
    }

    /// After a segment has been written, which completes all that was committed by `current_at`.
    pub(super) fn store(&mut self, last: Moment, current_at: Timestamp) {
        (self.stored, self.is_following, self.has_followed) = (last, true, true);
        self.behind_since = self.behind_since.max(Some(current_at)).filter(|_| last.revision < self.wanted);
        self.complete_at = self.complete_at.max(current_at);
        self.segments += 1;
    }

    pub(super) fn want(&mut self, revision: i64) {
        self.wanted = self.wanted.max(revision);
        if self.stored.revision < self.wanted {
            self.behind_since.get_or_insert_with(clock::now);
        } else {
            (self.behind_since, self.is_following, self.has_followed) = (None, true, true);
        }
    }
}

/// A version of the users, and the last moment at which the cluster still had it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct UsersAt {
    pub version: AuthVersion,
    pub at: Moment,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Health {
    Starting,
    Following,
    Failing(Finding),
    Broken(String),
    /// The chain has ended as planned, which is no failure.
    Restored,
}

impl Health {
    pub fn is_sound(&self) -> bool {
        matches!(self, Self::Starting | Self::Following)
    }

    /// Of a follower whose connection works.
    pub fn of_lag(lag: Duration) -> Self {
        if lag <= LONGEST_LAG {
            return Self::Following;
        }
        Self::Failing(Reason::Behind.because(format!("the store is more than {LONGEST_LAG:?} behind etcd")))
    }
}

#[derive(Clone)]
pub struct Report {
    pub chain: String,
    pub progress: Progress,
    pub health: Health,
}
