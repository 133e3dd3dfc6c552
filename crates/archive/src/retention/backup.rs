//! What retention knows about one backup.

use jiff::Timestamp;

use crate::{Moment, Origin};

/// A snapshot that a restore reads, or has read.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct InUse {
    pub path: String,
    pub is_finished: bool,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Backup<'a> {
    /// A schedule serves its slots in order, whatever the clocks of its operators say.
    pub slot: Timestamp,
    pub origin: &'a Origin,
    /// False if only its manifest is left.
    pub is_present: bool,
    /// How far the change log carries on from it.
    pub log_end: Option<Moment>,
    pub restore: Option<&'a InUse>,
}
