//! `kubectl quorate`.

mod archive;
mod backup;
mod complete;
mod conditions;
mod connection;
mod drill;
mod etcdctl;
mod exit;
mod forward;
mod import;
mod lease;
mod output;
mod recover;
mod report;
mod restore;
mod session;
mod sources;
mod status;
#[cfg(test)]
mod testing;
mod time;
mod wait;
mod window;

use std::{process::ExitCode, time::Duration};

use clap::{ColorChoice, CommandFactory, Parser, Subcommand};

use crate::{
    connection::Connection,
    exit::{Code, Failure, Outcome},
    output::Format,
};

/// Looks after Quorate's etcd clusters, backups and restores
#[derive(Parser)]
#[command(name = "kubectl-quorate", bin_name = "kubectl quorate", version, after_help = exit::HELP)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    /// The form of what goes to standard output
    #[arg(short, long, global = true, value_name = "FORMAT", default_value = "text", display_order = 100)]
    output: Format,
    /// Whether to use colour. With auto, a terminal gets it unless NO_COLOR is set
    #[arg(long, global = true, value_name = "WHEN", default_value = "auto", display_order = 100)]
    color: ColorChoice,
    #[command(flatten)]
    connection: Connection,
}

#[derive(Subcommand)]
enum Command {
    /// Say whether the data is safe, and what needs attention
    Status(status::Args),
    /// Take a backup now, and wait for it
    Backup(backup::Args),
    /// Replace a cluster's data with a backup, or put back some keys
    Restore(restore::Args),
    /// Run a drill now, and wait for its result
    Drill(drill::Args),
    /// Bring back a cluster, its Secrets and its schedule from the bucket alone
    Recover(recover::Args),
    /// Run your etcdctl against a cluster, with its endpoints and credentials filled in
    Etcdctl(etcdctl::Args),
    /// Read backups and any moment of their past, with no cluster
    #[command(subcommand)]
    Archive(archive::Command),
    /// Print how to move a StatefulSet's etcd to an EtcdCluster; changes nothing
    Import(import::Args),
    /// Write an archive for a bug report, with no Secret's value
    Report(report::Args),
    /// Print a script that completes `kubectl-quorate` in a shell
    #[command(after_help = complete::HELP)]
    Completion(complete::Args),
}

impl Cli {
    async fn run(self) -> Outcome {
        let Self { command, output, connection, .. } = self;
        match command {
            Command::Status(args) => status::run(&connection.open().await?, args, output).await,
            Command::Backup(args) => backup::run(&connection.open().await?, args, output).await,
            Command::Restore(args) => restore::run(&connection, args, output).await,
            Command::Drill(args) => drill::run(&connection.open().await?, args, output).await,
            Command::Recover(args) => Box::pin(recover::run(&connection, args, output)).await,
            Command::Etcdctl(args) => etcdctl::run(&connection.open().await?, args, output).await,
            Command::Import(args) => import::run(&connection, args, output).await,
            Command::Report(args) => report::run(&connection.open().await?, args, output).await,
            Command::Completion(_) if connection != Connection::default() => {
                Err(Failure::usage("this command uses no Kubernetes, so it takes none of kubectl's flags"))
            }
            Command::Archive(command) => archive::run(&connection, command, output).await,
            Command::Completion(args) => complete::script(&args),
        }
    }

    /// A signal drops the work, which removes its temporary files.
    async fn run_until_signal(self) -> Outcome {
        // etcdctl gets the terminal's signal too, and may have a lock to release.
        let grace = Duration::from_secs(if matches!(self.command, Command::Etcdctl(_)) { 2 } else { 0 });
        let interrupted = async {
            signal().await;
            tokio::time::sleep(grace).await;
        };
        tokio::select! {
            outcome = self.run() => outcome,
            () = interrupted => Ok(Code::INTERRUPTED),
        }
    }
}

#[cfg(unix)]
async fn signal() {
    use tokio::signal::unix::{SignalKind, signal};
    let arrives = async |kind| match signal(kind) {
        Ok(mut signals) => drop(signals.recv().await),
        Err(_) => std::future::pending().await,
    };
    // A handler would undo `nohup`, which also takes stderr off the terminal.
    let hangup = std::io::IsTerminal::is_terminal(&std::io::stderr()).then(SignalKind::hangup);
    let kinds = [SignalKind::interrupt(), SignalKind::terminate()].into_iter().chain(hangup);
    futures::future::select_all(kinds.map(|kind| Box::pin(arrives(kind)))).await;
}

#[cfg(not(unix))]
async fn signal() {
    if tokio::signal::ctrl_c().await.is_err() {
        std::future::pending().await
    }
}

fn main() -> ExitCode {
    if complete::answer(Cli::command) {
        return ExitCode::SUCCESS;
    }
    let cli = Cli::parse();
    output::choose_colour(cli.color);
    let runtime = tokio::runtime::Runtime::new().map_err(|error| Failure::new(format!("cannot start: {error}")));
    let outcome = runtime.and_then(|runtime| {
        let outcome = runtime.block_on(cli.run_until_signal());
        // A thread may still be reading the terminal.
        runtime.shutdown_background();
        outcome
    });
    ExitCode::from(outcome.unwrap_or_else(output::report).0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_manual_names_every_command_and_flag() {
        fn check(command: &clap::Command) {
            let page = include_str!("../../../docs/plugin.md");
            for flag in command.get_arguments().filter_map(clap::Arg::get_long) {
                let is_named = ["`", " "].iter().any(|end| page.contains(&format!("--{flag}{end}")));
                assert!(is_named, "docs/plugin.md lacks --{flag}");
            }
            assert!(page.contains(command.get_name()), "docs/plugin.md lacks {}", command.get_name());
            command.get_subcommands().for_each(check);
        }
        Cli::command().debug_assert();
        check(&Cli::command());
    }
}
