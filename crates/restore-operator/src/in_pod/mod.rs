//! The `seed` subcommand, which runs in a restore's pod and not in the operator.

mod fetch;
mod globs;
mod keys;
mod mounts;
mod progress;
mod prove;
#[cfg(test)]
#[cfg(feature = "real-etcd")]
mod real_etcd;
mod stage;
mod survivor;
mod wal;

use std::{fs, path::Path, process::ExitCode};

use quorate_core::{
    reason::{Finding, Reason},
    seed::{Outcome, Request, port, volume},
};

use crate::job::{Job, Source, Work};

const TERMINATION_LOG: &str = "/dev/termination-log";

#[derive(clap::Subcommand)]
pub enum Task {
    Copy,
    Run { job: String, request: String },
    Prove,
}

/// Writes the task's outcome as the container's termination message.
pub fn run_task(task: &Task) -> ExitCode {
    // The task blocks this thread on files, while the runtime's own download and report.
    let outcome = match tokio::runtime::Builder::new_multi_thread().worker_threads(2).enable_all().build() {
        Ok(runtime) => runtime.block_on(work(task)).unwrap_or_else(Outcome::Failed),
        Err(error) => Outcome::Failed(Reason::DonorFailed.because(error)),
    };
    // Not the log, which must show no key.
    match (fs::write(TERMINATION_LOG, serde_json::json!(outcome).to_string()), outcome) {
        (_, Outcome::Failed(Finding { reason, message })) => eprintln!("{reason}: {message}"),
        (Err(error), _) => eprintln!("cannot write {TERMINATION_LOG}: {error}"),
        (Ok(()), _) => return ExitCode::SUCCESS,
    }
    ExitCode::FAILURE
}

async fn work(task: &Task) -> Result<Outcome, Finding> {
    let (progress, scratch) = (progress::serve().await?, volume::path(volume::SCRATCH));
    let scratch = Path::new(&scratch);
    let (job, request): (Job, Request) = match task {
        // The cluster operator gives members the directory `data` of their volume.
        Task::Copy => {
            return survivor::copy(&Path::new(&volume::path(volume::SURVIVOR)).join("data"), scratch, &progress);
        }
        Task::Prove => return prove::prove(scratch, port::PROOF).await.map(Outcome::Staged),
        Task::Run { job, request } => serde_json::from_str(&format!("[{job},{request}]"))
            .map_err(|error| Reason::DonorFailed.because(format!("the job is not for this release: {error}")))?,
    };
    let globs = globs::Globs::parse(&job.globs)?;
    let fetched = match &job.source {
        Source::Backup(backup) => fetch::download(backup, mounts::open_store(backup)?, scratch, &progress).await?,
        Source::Member(backed_up) => survivor::read(scratch, port::REPLAY, backed_up.as_ref()).await?,
    };
    match &job.work {
        Work::Stage { leases, capacity, drops_users, expected } => {
            let wanted = stage::Wanted {
                request: &request,
                leases: *leases,
                capacity: *capacity,
                globs,
                drops_users: *drops_users,
                expected,
            };
            let password = mounts::root_password(&request.member)?;
            stage::stage(fetched, wanted, password.as_deref(), scratch, &progress).await.map(Outcome::Staged)
        }
        Work::Keys(job) => {
            let point = fetched.replay(globs.clone(), scratch, &progress).await?;
            let result = keys::restore(mounts::connect(job).await?, point, &globs, job).await?;
            Ok(Outcome::Keys(Box::new(result)))
        }
    }
}
