//! Backs up etcd to object stores, once or on a schedule.

mod audit;
mod claims;
mod cluster;
mod failure;
mod foreign;
mod gate;
pub mod log;
mod metrics;
mod plan;
mod reconcile;
mod report;
mod restores;
mod run;
mod settings;
mod source;
mod status;
#[cfg(test)]
mod testing;

use std::{num::NonZeroUsize, process::ExitCode};

use futures::{StreamExt, channel::mpsc};
use kube::CustomResourceExt;
use prometheus_client::registry::Registry;
use quorate_core::{api::EtcdBackup, controller, runtime};

const PROGRAM: runtime::Program = runtime::Program {
    name: "backup-operator",
    old_name: "etcd-backup-operator",
    old_port: None,
    rules: include_str!("../../../charts/backup-operator/rules.yaml"),
    crd: EtcdBackup::crd,
};

/// The backup operator's own flags.
#[derive(Clone, Copy, Debug, clap::Args)]
pub struct Options {
    /// Let an EtcdBackup that names no Secret use this process's cloud identity
    #[arg(long)]
    ambient_credentials: bool,
    /// How many snapshots may be uploaded at once. One store gets at most half of the places that others leave
    #[arg(long, value_name = "COUNT", default_value = "10")]
    max_concurrent_backups: NonZeroUsize,
}

/// Runs the operator until it is told to stop.
pub fn run(args: &runtime::Args, options: Options) -> ExitCode {
    let mut registry = Registry::default();
    let metrics = metrics::Metrics::register(&mut registry);
    runtime::run(&PROGRAM, args, registry, |operator| {
        let (wake, news) = mpsc::unbounded();
        let reconciler = reconcile::Backups::new(operator.clone(), options, metrics.clone(), wake);
        controller::run(operator, reconciler, news.boxed())
    })
}
