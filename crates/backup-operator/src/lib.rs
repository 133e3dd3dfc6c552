//! Backs up etcd to object stores, once or on a schedule.

mod cluster;
mod failure;
mod metrics;
mod plan;
mod reconcile;
mod report;
mod run;
mod source;
mod status;
#[cfg(test)]
mod testing;

use std::process::ExitCode;

use futures::{StreamExt, stream};
use prometheus_client::registry::Registry;
use quorate_core::{controller, runtime};

/// Runs the operator until it is told to stop.
pub fn run(args: &runtime::Args) -> ExitCode {
    let mut registry = Registry::default();
    let metrics = metrics::Metrics::register(&mut registry);
    runtime::run("backup-operator", args, registry, |operator| {
        let reconciler = reconcile::Backups::new(operator.clone(), metrics.clone());
        controller::run(operator, reconciler, stream::pending().boxed())
    })
}
