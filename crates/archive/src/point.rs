//! Points in a cluster's history.

use std::fmt;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

/// A revision, and a time by which it had been committed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Moment {
    pub revision: i64,
    pub time: Timestamp,
}

impl fmt::Display for Moment {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "revision {} at {}", self.revision, self.time)
    }
}

/// The point that a restore asks for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Point {
    /// The newest snapshot, and all of the change log after it.
    Latest,
    Revision(i64),
    /// The last revision that the backup operator had received by then.
    Time(Timestamp),
}

impl fmt::Display for Point {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Latest => write!(f, "the latest point"),
            Self::Revision(revision) => write!(f, "revision {revision}"),
            Self::Time(time) => write!(f, "{time}"),
        }
    }
}
