//! The seed: a pod that turns a backup into an etcd data directory, and proves it.
//!
//! The cluster operator runs one for a restore, and the restore operator for a drill.

mod containers;
mod health;
mod protocol;

pub use containers::{Seed, job_container, job_volumes, policy};
pub use health::{Health, health, is_stuck};
pub use protocol::{Outcome, Request, container, port, volume};
