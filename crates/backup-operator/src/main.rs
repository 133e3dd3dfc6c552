use std::process::ExitCode;

use clap::Parser;

/// Backs up etcd to object stores, as EtcdBackup objects ask.
#[derive(Parser)]
#[command(version)]
struct Cli {
    #[command(flatten)]
    options: backup_operator::Options,
    #[command(flatten)]
    runtime: quorate_core::runtime::Args,
}

fn main() -> ExitCode {
    let cli: Cli = quorate_core::runtime::parse_flags();
    backup_operator::run(&cli.runtime, cli.options)
}
