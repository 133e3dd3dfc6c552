//! The command line of the cluster operator.

use std::{process::ExitCode, time::Duration};

use clap::Parser;
use cluster_operator::{controller, metrics::Metrics};
use quorate_core::{
    api::{EtcdCluster, parse_duration},
    runtime::{self, Program},
};

const PROGRAM: Program = Program {
    name: "cluster-operator",
    old_name: "etcd-operator",
    old_port: Some(8080),
    rules: include_str!("../../../charts/cluster-operator/rules.yaml"),
    crd: runtime::Crd::of::<EtcdCluster>(),
};

/// Runs the etcd clusters that EtcdCluster objects describe.
#[derive(Parser)]
#[command(version)]
struct Cli {
    /// How often each cluster's members are asked for their health
    #[arg(long, value_name = "DURATION", default_value = "5s", value_parser = parse_period)]
    probe_period: Duration,
    #[command(flatten)]
    runtime: runtime::Args,
    #[command(flatten)]
    cluster: runtime::ClusterArgs,
}

fn parse_period(text: &str) -> Result<Duration, String> {
    let period = parse_duration(text).map_err(|error| error.to_string())?;
    let is_sensible = (Duration::from_secs(1)..=Duration::from_hours(1)).contains(&period);
    if is_sensible { Ok(period) } else { Err("it must be between 1s and 1h".to_owned()) }
}

fn main() -> ExitCode {
    let cli: Cli = runtime::parse_flags();
    let args = cli.runtime.for_clusters(cli.cluster);
    // One socket for each member of a settled cluster. Some container runtimes start a process with 1,024.
    if let Err(error) = rlimit::increase_nofile_limit(u64::MAX) {
        eprintln!("cannot raise the limit on open files: {error}");
    }
    let mut registry = Default::default();
    let metrics = Metrics::register(&mut registry);
    runtime::run(&PROGRAM, &args, registry, |operator| controller::run(operator, cli.probe_period, metrics.term()))
}
