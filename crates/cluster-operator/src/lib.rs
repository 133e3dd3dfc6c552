//! Runs etcd clusters on Kubernetes. It is a library only so that the simulator can run the same code.
//!
//! Data flows down this list, and no module imports one below it.

// What the stages share: names, the settings that a spec stands for, and how each object is laid out.
pub mod names;

pub mod settings;

pub mod tls;

pub mod resources;

// The stages of a reconcile. Only the first and the last do I/O.
pub mod observe;

pub mod view;

pub mod steps;

pub mod objects;

pub mod status;

pub mod plan;

pub mod act;

// The process around them.
pub mod metrics;

pub mod controller;
