//! What Quorate's operators share: API types, lease election, etcd access, scheduling and the process runtime.

pub mod api;
#[cfg(feature = "operator")]
pub mod controller;
pub mod cron;
mod cursor;
#[cfg(feature = "operator")]
mod election;
#[cfg(feature = "operator")]
pub mod etcd;
pub mod guarded;
pub mod health;
#[cfg(feature = "operator")]
pub mod http;
pub mod kit;
pub mod kubernetes;
#[cfg(feature = "operator")]
pub mod limiter;
#[cfg(feature = "operator")]
pub mod listing;
#[cfg(feature = "operator")]
pub mod metrics;
#[cfg(feature = "operator")]
mod ownership;
pub mod pods;
#[cfg(feature = "operator")]
pub mod quorum;
pub mod reason;
#[cfg(feature = "operator")]
pub mod runtime;
pub mod schedule;
pub mod secret;
pub mod seed;
pub mod status;
#[cfg(feature = "operator")]
mod watching;

pub use guarded::Guarded;
