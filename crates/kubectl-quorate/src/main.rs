//! `kubectl quorate`.

use clap::Parser;

/// Looks after Quorate's etcd clusters, backups and restores
#[derive(Parser)]
#[command(version, arg_required_else_help = true)]
struct Cli {}

fn main() {
    Cli::parse();
}
