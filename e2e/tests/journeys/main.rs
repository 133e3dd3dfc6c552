//! The operators as their charts install them, on the testbed. Run with `e2e/run journeys [FILTER]`.
//!
//! Tests in a module named `slow`, at any depth, run only with `e2e/run slow`, and those of `versions` only
//! with `e2e/run upgrades`.

mod adoption;
mod backup;
mod charts;
mod cluster;
mod lease;
mod legacy;
mod monitoring;
mod plugin;
mod restore;
mod stores;
mod testbed;
mod versions;
mod work;
