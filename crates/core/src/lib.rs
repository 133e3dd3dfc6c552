//! What Quorate's operators share: API types, lease election, etcd access, scheduling and the process runtime.

pub mod api;
pub mod controller;
pub mod cron;
mod election;
pub mod etcd;
mod ownership;
pub mod quorum;
pub mod runtime;
pub mod schedule;
pub mod secret;
