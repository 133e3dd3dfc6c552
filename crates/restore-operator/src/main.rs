use std::process::ExitCode;

use clap::{CommandFactory, Parser, error::ErrorKind};
use restore_operator::{AMBIENT_ENDPOINTS, Job, Settings};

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
    /// Let a store that names no Secret be read with the cloud identity of this process, and of each donor pod
    #[arg(long)]
    ambient_credentials: bool,
    #[command(flatten)]
    runtime: quorate_core::runtime::Args,
    #[command(subcommand)]
    command: Option<Command>,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Runs inside a donor pod. Its argument is private to one release
    #[command(hide = true)]
    Donor {
        #[arg(value_parser = |json: &str| serde_json::from_str::<Job>(json))]
        job: Job,
    },
}

fn main() -> ExitCode {
    let cli = Cli::parse();
    match (cli.command, cli.image.filter(|image| !image.is_empty())) {
        (Some(Command::Donor { job }), _) => job.run(),
        (None, Some(image)) => {
            let (pull_policy, ambient_credentials) = (cli.image_pull_policy, cli.ambient_credentials);
            let ambient_endpoints = std::env::var(AMBIENT_ENDPOINTS).ok();
            restore_operator::run(
                &cli.runtime,
                &Settings { image, pull_policy, ambient_credentials, ambient_endpoints },
            )
        }
        (None, None) => Cli::command().error(ErrorKind::InvalidValue, "--image must not be empty").exit(),
    }
}
