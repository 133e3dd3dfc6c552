//! The `donor` subcommand, which runs in a donor's pod and not in the operator.

mod attend;
mod copy;
mod fetch;
mod mounts;
mod progress;
#[cfg(test)]
#[cfg(feature = "real-etcd")]
mod real_etcd;
mod wal;

use std::{fs, process::ExitCode};

use quorate_core::reason::{Finding, Reason};

use crate::donor::{Fetched, Job, Outcome, mount};

const TERMINATION_LOG: &str = "/dev/termination-log";

/// Writes the job's outcome as the container's termination message.
pub fn run_job(job: &Job) -> ExitCode {
    // Two threads, so that leases are renewed while the replay decodes a segment.
    let outcome = match tokio::runtime::Builder::new_multi_thread().worker_threads(2).enable_all().build() {
        Ok(runtime) => runtime.block_on(work(job)).map_or_else(Outcome::Failed, Outcome::Fetched),
        Err(error) => Outcome::Failed(Reason::DonorFailed.because(error)),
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

async fn work(job: &Job) -> Result<Fetched, Finding> {
    let progress = progress::Progress::serve().await?;
    match job {
        Job::Fetch { object, capacity, version, sha256 } => {
            fetch::fetch(object, *capacity, version, sha256.as_deref(), &progress).await
        }
        Job::Copy => {
            // The cluster operator gives members the directory `data` of their volume.
            let from = format!("{}/data", mount::path(mount::SURVIVOR));
            let size = copy::copy(from.as_ref(), mount::data_dir().as_ref(), &|bytes| progress.add_bytes(bytes))?;
            Ok(Fetched { size: size.try_into().unwrap_or(i64::MAX), sha256: String::new() })
        }
        Job::Attend { host, log } => match attend::attend(host, log.as_ref(), &progress).await? {},
    }
}
