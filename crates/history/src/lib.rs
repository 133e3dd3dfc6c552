//! What is in an etcd snapshot, and what a change log makes of it.
//!
//! A [`Snapshot`] is read where it lies, with no etcd running. A [`State`] is its keys at one revision, which the
//! revisions of a log take further, and which can be written as a snapshot that stock etcd restores.
//!
//! Every file is taken as hostile: damage gives an [`Error`], and memory follows the number of keys, not their values.

mod bolt;
mod checksum;
mod error;
mod fold;
mod glob;
#[cfg(test)]
#[cfg(feature = "real-etcd")]
mod real_etcd;
mod restore;
mod schema;
mod snapshot;
mod spill;
mod state;
#[cfg(any(test, feature = "testing"))]
pub mod testing;
#[cfg(test)]
mod tests;
mod unpack;

pub use checksum::Digest;
pub use error::Error;
pub use glob::{Glob, parse_key, show_key, show_value};
pub use restore::{Restore, Restored};
pub use snapshot::{Change, Snapshot};
pub use state::{Key, State};
pub use unpack::{is_database, unpack, unpack_within};
