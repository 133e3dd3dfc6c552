use std::process::ExitCode;

use clap::{CommandFactory, Parser, error::ErrorKind};
use restore_operator::{Fetch, Image};

/// Restores backups into EtcdClusters, as EtcdRestore objects ask.
#[derive(Parser)]
#[command(version, subcommand_negates_reqs = true, disable_help_subcommand = true)]
struct Cli {
    /// This program's own image, with which donor pods fetch a backup
    #[arg(long, required = true, value_name = "REFERENCE")]
    image: Option<String>,
    /// The pull policy of that image
    #[arg(long, value_name = "POLICY", default_value = "IfNotPresent", value_parser = ["Always", "IfNotPresent", "Never"])]
    image_pull_policy: String,
    #[command(flatten)]
    runtime: quorate_core::runtime::Args,
    #[command(subcommand)]
    command: Option<Command>,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Runs inside a donor pod. Its flags are private to one release
    #[command(hide = true)]
    Fetch(Fetch),
}

fn main() -> ExitCode {
    let cli = Cli::parse();
    match (cli.command, cli.image.filter(|image| !image.is_empty())) {
        (Some(Command::Fetch(fetch)), _) => fetch.run(),
        (None, Some(reference)) => {
            restore_operator::run(&cli.runtime, &Image { reference, pull_policy: cli.image_pull_policy })
        }
        (None, None) => Cli::command().error(ErrorKind::InvalidValue, "--image must not be empty").exit(),
    }
}
