use std::process::ExitCode;

use clap::Parser;

/// Backs up etcd to object stores, as EtcdBackup objects ask.
#[derive(Parser)]
#[command(version)]
struct Cli {
    #[command(flatten)]
    runtime: quorate_core::runtime::Args,
}

fn main() -> ExitCode {
    backup_operator::run(&Cli::parse().runtime)
}
