//! `archive`: reads backups straight from their store, or from disk.

mod binary;
mod cache;
mod credentials;
mod diff;
mod download;
mod du;
mod keys;
mod list;
mod log;
mod pin;
pub mod point;
pub mod reader;
mod reencrypt;
pub mod source;
mod summary;
mod upkeep;
mod verify;

use quorate_archive::Error;

use crate::{
    connection::Connection,
    exit::{Failure, Outcome},
    output::Format,
};

#[derive(clap::Subcommand)]
pub enum Command {
    /// List the snapshots whose paths start with SOURCE, and the ranges of their change logs
    List(source::Source),
    /// Show the changes. With --summary, find the minute of an accident
    Log(log::Args),
    /// List the keys at a point
    Keys(keys::Keys),
    /// Print a key's value at a point
    Get(keys::Get),
    /// Show what was added, changed and deleted between two points
    Diff(diff::Args),
    /// Show bytes and keys by prefix, live and as history
    Du(du::Args),
    /// Write a point, change log included, as a snapshot that etcdutl restores
    Download(download::Args),
    /// Read a snapshot whole, and exit with 0 only if it is intact
    Verify(verify::Args),
    /// Keep a schedule's snapshot from retention until a date
    Pin(pin::Args),
    /// Move snapshots, change logs and kits to other keys
    Reencrypt(reencrypt::Args),
}

pub async fn run(connection: &Connection, command: Command, format: Format) -> Outcome {
    match command {
        Command::List(source) => list::run(&source.place(connection).await?, format).await,
        Command::Log(args) => log::run(connection, args, format).await,
        Command::Keys(args) => keys::keys(connection, args, format).await,
        Command::Get(args) => keys::get(connection, args, format).await,
        Command::Diff(args) => diff::run(connection, args, format).await,
        Command::Du(args) => du::run(connection, args, format).await,
        Command::Download(args) => download::run(connection, args, format).await,
        Command::Pin(args) => pin::run(connection, args, format).await,
        Command::Reencrypt(args) => reencrypt::run(connection, args, format).await,
        Command::Verify(args) => verify::run(connection, args, format).await,
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        match error {
            Error::Damaged { .. } | Error::Manifest { .. } => Self::bad_news(error.to_string()),
            Error::Path { .. } => Self::usage(error.to_string()),
            Error::Endpoint { .. } => Self::usage(format!("--{}", error.to_string().replace("caSecret", "--ca-file"))),
            Error::Encrypted { .. } => Self::new(format!("{error}: name its private key's file with --identity")),
            Error::BadKey { key: "ca.crt", problem } => Self::new(format!("--ca-file {problem}")),
            Error::MissingKey { key: "ca.crt" } => Self::new("--ca-file is empty"),
            Error::BadKey { .. } | Error::MissingKey { .. } => Self::new(format!("the store's credentials: {error}")),
            Error::WentBack { .. } => {
                Self::new(format!("{error}. Give a time as --to-time, a history as --history, and a path as SOURCE"))
            }
            Error::SharedPath { .. } => Self::new(format!("{error}. Give it as --history")),
            _ => Self::new(error.to_string()),
        }
    }
}
