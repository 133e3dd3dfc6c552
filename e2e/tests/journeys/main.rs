//! The operators as their charts install them, on the testbed. Run with `e2e/run journeys [FILTER]`.
//!
//! Tests in a module named `slow`, at any depth, run only with `e2e/run slow`. `versions`, `enforcer` and
//! `from_release` have recipes of their own.

mod adoption;
mod applications;
mod backup;
mod charts;
mod cluster;
mod cluster_chart;
mod enforcer;
mod from_release;
mod gitops;
mod import;
mod join;
mod lease;
mod legacy;
mod manual;
mod monitoring;
mod placement;
mod plugin;
mod recover;
mod report;
mod restore;
mod shell;
mod stores;
mod testbed;
mod versions;
mod work;
