//! Backs up etcd to object stores, once or on a schedule.
//!
//! Data flows down this list, and no module imports one below it.

// What the stages share. `log` follows etcd in the background, between reconciles.
mod clock;

mod settings;

pub mod log;

// The stages of a reconcile. Only the first and the last do I/O.
mod observe;

mod view;

mod steps;

mod status;

mod metrics;

mod act;

// The process around them.
mod controller;

#[cfg(test)]
mod simulator;
#[cfg(test)]
mod testing;

pub use controller::{Options, run};
