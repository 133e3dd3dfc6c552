//! The change log: each revision after a snapshot, in immutable objects. `docs/bucket.md` describes them.
//!
//! ```text
//! <key>.log/<namespace>/<name>/<chain>/<first revision>.seg
//!                                     /merged/<last revision>-<first revision>-<level>.seg
//!                                     /pieces/<revision>-<id>-<index>.piece
//!                                     /quiet.json
//! ```

mod chain;
mod extent;
mod merge;
mod merged;
mod quiet;
mod read;
mod recipients;
mod segment;
#[cfg(test)]
mod tests;
mod trim;
mod users;
mod write;

pub use chain::Chain;
pub(crate) use extent::Runs;
pub use merge::Merger;
pub use read::Replay;
pub(crate) use recipients::Stored;
pub use segment::{Change, Fingerprint, Revision, Segment, UNKNOWN_TTL};
pub use write::{Sealed, Writer};
