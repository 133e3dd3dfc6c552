use std::process::ExitCode;

use clap::{CommandFactory, Parser, error::ErrorKind};
use restore_operator::{OwnImage, Task};

/// Restores backups into EtcdClusters, as EtcdRestore objects ask.
#[derive(Parser)]
#[command(version, disable_help_subcommand = true)]
struct Cli {
    /// This program's own image, with which pods fetch a backup [default: that of the pod $MY_POD_NAME]
    #[arg(long, value_name = "REFERENCE")]
    image: Option<String>,
    /// The pull policy of that image [default: IfNotPresent, or without --image that of the pod]
    #[arg(long, value_name = "POLICY", value_parser = ["Always", "IfNotPresent", "Never"])]
    image_pull_policy: Option<String>,
    /// Let a store that names no Secret be read with the cloud identity of this process, and of each restore's pod
    #[arg(long)]
    ambient_credentials: bool,
    #[command(flatten)]
    runtime: quorate_core::runtime::Args,
    #[command(subcommand)]
    command: Option<Command>,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Runs inside a restore's pod
    #[command(hide = true, subcommand)]
    Seed(Task),
}

fn main() -> ExitCode {
    let cli: Cli = quorate_core::runtime::parse_flags();
    if let Some(Command::Seed(task)) = cli.command {
        return restore_operator::run_task(&task);
    }
    match OwnImage::new(cli.image, cli.image_pull_policy, std::env::var("MY_POD_NAME").ok()) {
        Ok(image) => restore_operator::run(&cli.runtime, &image, cli.ambient_credentials),
        Err(problem) => Cli::command().error(ErrorKind::InvalidValue, problem).exit(),
    }
}
