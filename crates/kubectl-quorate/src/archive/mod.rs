//! `archive`: reads backups straight from their store, or from disk.

mod credentials;
mod fetch;
mod list;
mod source;

use quorate_archive::Error;

use crate::{
    exit::{Failure, Outcome},
    output::Format,
};

#[derive(clap::Subcommand)]
pub enum Command {
    /// List the snapshots whose paths start with SOURCE, and the stretches of their change logs
    List(source::Source),
    /// Read a snapshot whole, and exit with 0 only if it is intact
    Verify(fetch::Verify),
    /// Decrypt, decompress and check a snapshot into a file that etcdutl restores
    Download(fetch::Download),
}

pub async fn run(command: Command, format: Format) -> Outcome {
    match command {
        Command::List(source) => list::run(&source, format).await,
        Command::Verify(args) => fetch::verify(&args, format).await,
        Command::Download(args) => fetch::download(&args, format).await,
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
            _ => Self::new(error.to_string()),
        }
    }
}
