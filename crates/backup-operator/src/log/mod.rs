//! The change log: a watch on all keys, written to the store in segments.

mod assemble;
mod follow;
mod record;
mod tasks;
pub mod ttl;
pub mod users;
mod window;

pub use follow::{End, Progress, follow};
pub(crate) use record::{base_wanted_at, based, join, lacks_encoding, review};
pub(crate) use tasks::Followers;
pub(crate) use window::{adopt, shown};
