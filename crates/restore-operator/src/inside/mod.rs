//! What our own image does inside a donor's pod, and how it tells the operator.

mod attend;
mod bolt;
mod copy;
mod fetch;
mod progress;
#[cfg(test)]
#[cfg(feature = "real-etcd")]
mod real_etcd;
mod wal;

use std::{fs, io, process::ExitCode};

pub use progress::Figures;
use quorate_archive::{
    Archive, Keys, SecretData,
    spec::{self, Access},
};
use quorate_core::api::Store;
use serde::{Deserialize, Serialize};

use crate::{capacity::Capacity, note::Note};

const TERMINATION_LOG: &str = "/dev/termination-log";

/// The pod's volumes, and where containers see them.
pub mod mount {
    pub const WORK: &str = "work";
    pub const TLS: &str = "tls";
    pub const STORE: &str = "store";
    pub const CA: &str = "store-ca";
    pub const KEYS: &str = "keys";
    pub const SURVIVOR: &str = "survivor";

    pub fn path(volume: &str) -> String {
        format!("/var/donor/{volume}")
    }

    pub fn snapshot() -> String {
        format!("{}/snapshot.db", path(WORK))
    }

    pub fn data_dir() -> String {
        format!("{}/data", path(WORK))
    }
}

/// The one argument of the `donor` subcommand, as JSON. It is private to one release.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Job {
    /// Download a snapshot and check it. `sha256` refuses any other, and `version` is the etcd that must read it.
    Fetch { object: Object, capacity: Capacity, version: String, sha256: Option<String> },
    /// Copy a stopped member's data.
    Copy,
    /// Beside etcd: keep its leases alive, and replay the change log into it.
    Attend { host: String, log: Option<Log> },
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Object {
    pub store: Store,
    pub ambient: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Log {
    pub schedule: Object,
    pub replay: serde_json::Value,
    pub capacity: Capacity,
}

/// The container's termination message. A pod may outlive the operator that made it, so only add to this.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Outcome {
    Fetched(Fetched),
    Failed(Note),
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Fetched {
    pub size: i64,
    pub sha256: String,
}

impl Job {
    pub fn run(&self) -> ExitCode {
        // Leases must be kept alive also while the replay decodes.
        let outcome = match tokio::runtime::Builder::new_multi_thread().worker_threads(2).enable_all().build() {
            Ok(runtime) => runtime.block_on(self.work()).map_or_else(Outcome::Failed, Outcome::Fetched),
            Err(error) => Outcome::Failed(Note::new("DonorFailed", error)),
        };
        let message = serde_json::json!(outcome).to_string();
        eprintln!("{message}");
        match fs::write(TERMINATION_LOG, message) {
            Ok(()) if matches!(outcome, Outcome::Fetched(_)) => return ExitCode::SUCCESS,
            Ok(()) => {}
            Err(error) => eprintln!("cannot write {TERMINATION_LOG}: {error}"),
        }
        ExitCode::FAILURE
    }

    async fn work(&self) -> Result<Fetched, Note> {
        let progress = progress::Progress::serve().await?;
        match self {
            Self::Fetch { object, capacity, version, sha256 } => {
                fetch::fetch(object, *capacity, version, sha256.as_deref(), &progress).await
            }
            Self::Copy => {
                // The cluster operator gives members the directory `data` of their volume.
                let from = format!("{}/data", mount::path(mount::SURVIVOR));
                let size = copy::copy(from.as_ref(), mount::data_dir().as_ref(), &|bytes| progress.add_bytes(bytes))?;
                Ok(Fetched { size: size.try_into().unwrap_or(i64::MAX), sha256: String::new() })
            }
            Self::Attend { host, log } => match attend::attend(host, log.as_ref(), &progress).await? {},
        }
    }
}

impl Object {
    fn open(&self) -> Result<(Archive, Keys), Note> {
        let access = Access { secret: read_secret(mount::STORE)?, ca: read_secret(mount::CA)?, ambient: self.ambient };
        let keys = read_secret(mount::KEYS)?.as_ref().map(Keys::read).transpose();
        let keys = keys.map_err(|error| Note::new(error.reason(), format!("spec.decryptionSecret: {error}")))?;
        Ok((spec::open(&self.store, &access)?, keys.unwrap_or_default()))
    }
}

/// `None` if the pod has no such volume. The kubelet mounts each key as a link to a file, beside directories of its own.
fn read_secret(volume: &str) -> Result<Option<SecretData>, Note> {
    let read = || {
        let entries = match fs::read_dir(mount::path(volume)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
            entries => entries?,
        };
        let mut secret = SecretData::new();
        for entry in entries {
            let entry = entry?;
            if entry.path().is_file() {
                secret.insert(entry.file_name().to_string_lossy().into_owned(), fs::read(entry.path())?);
            }
        }
        Ok(Some(secret))
    };
    read().map_err(|error: io::Error| Note::new("SecretUnreadable", format!("the donor's volume {volume}: {error}")))
}
