//! The first step inside a donor pod: download the object, check it, and tell the operator how that went.

use std::{
    fs, io,
    path::{Path, PathBuf},
    process::ExitCode,
};

use quorate_archive::{
    self as archive, SecretData,
    spec::{self, Access},
};
use quorate_core::api::Store;
use serde::{Deserialize, Serialize};
use tokio::io::BufWriter;

use crate::note::Note;

/// The flags of the `fetch` subcommand.
#[derive(clap::Args)]
pub struct Fetch {
    /// The store and the object, as JSON
    #[arg(long, value_parser = |json: &str| serde_json::from_str::<Store>(json))]
    store: Store,
    /// Where the store's Secret is mounted
    #[arg(long)]
    secret: PathBuf,
    /// The file to write
    #[arg(long)]
    output: PathBuf,
    /// Refuse an object with any other SHA-256
    #[arg(long)]
    sha256: Option<String>,
    /// Where to write the outcome
    #[arg(long, default_value = "/dev/termination-log")]
    report: PathBuf,
}

/// The container's termination message. A pod may outlive the operator that made it, so only add to this.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) enum Outcome {
    Fetched(Fetched),
    Failed(Note),
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Fetched {
    pub size: i64,
    pub sha256: String,
}

impl Fetch {
    pub fn run(&self) -> ExitCode {
        let result = match tokio::runtime::Builder::new_current_thread().enable_all().build() {
            Ok(runtime) => runtime.block_on(self.fetch()),
            Err(error) => Err(Note::new("DonorFailed", error)),
        };
        let code = if result.is_ok() { ExitCode::SUCCESS } else { ExitCode::FAILURE };
        let outcome = serde_json::json!(result.map_or_else(Outcome::Failed, Outcome::Fetched)).to_string();
        eprintln!("{outcome}");
        if let Err(error) = fs::write(&self.report, outcome) {
            eprintln!("cannot write {}: {error}", self.report.display());
            return ExitCode::FAILURE;
        }
        code
    }

    async fn fetch(&self) -> Result<Fetched, Note> {
        let secret = read_secret(&self.secret)
            .map_err(|error| Note::new("SecretUnreadable", format!("{}: {error}", self.store.field())))?;
        let archive = spec::open(&self.store, &Access { secret: Some(secret), ..Access::default() })?;
        let download = async {
            let file = tokio::fs::File::create(&self.output).await.map_err(archive::Error::Write)?;
            archive.download(BufWriter::with_capacity(1 << 20, file), &Default::default(), None).await
        };
        let verified = download.await.map_err(|error| spec::blame(&self.store, &error))?;
        if self.sha256.as_ref().is_some_and(|expected| *expected != verified.sha256) {
            let message = format!("object {:?} was replaced after the cluster took it", self.store.path());
            return Err(Note::new("ObjectChanged", message));
        }
        Ok(Fetched { size: verified.size.try_into().unwrap_or(i64::MAX), sha256: verified.sha256 })
    }
}

/// The kubelet mounts each key as a link to a file, beside directories of its own.
fn read_secret(directory: &Path) -> io::Result<SecretData> {
    let mut secret = SecretData::new();
    for entry in fs::read_dir(directory)? {
        let entry = entry?;
        if entry.path().is_file() {
            secret.insert(entry.file_name().to_string_lossy().into_owned(), fs::read(entry.path())?);
        }
    }
    Ok(secret)
}
