//! The change log: a watch on all keys, written to the store in segments.

mod assemble;
mod connection;
mod follow;
mod progress;
pub mod ttl;
pub mod users;

pub use connection::{Connection, Events};
pub use follow::{End, follow};
pub(crate) use progress::{Health, Report};
pub use progress::{Progress, UsersAt};
