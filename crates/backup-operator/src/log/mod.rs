//! The change log: a watch on all keys, written to the store in segments.
//!
//! `collect` reads the watch into a `backlog`, which `store` empties. The `budget` bounds all backlogs together.

mod backlog;
mod budget;
mod collect;
mod connection;
mod end;
mod follow;
mod merge;
mod progress;
mod responses;
mod store;
pub mod ttl;
pub mod users;

pub use budget::Budget;
pub use connection::{Connection, Events, RaftStatus};
pub use end::End;
pub use follow::follow;
pub use merge::keep_merged;
pub(crate) use progress::{Health, NOT_SERVING, REPORT_AFTER, Report};
pub use progress::{Progress, UsersAt};
pub use store::Target;
