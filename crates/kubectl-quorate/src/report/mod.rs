//! `report`: one archive for a bug report.

mod gather;
mod redact;

use std::path::{Path, PathBuf};

use clap_complete::ArgValueCandidates;
use flate2::{Compression, write::GzEncoder};
use jiff::Timestamp;
use quorate_core::api::EtcdCluster;
use serde_json::json;
use tempfile::NamedTempFile;

use self::gather::Gathered;
use crate::{
    complete,
    exit::{Code, Failure, Outcome},
    output::{self, Format, Progress},
    session::Session,
};

#[derive(clap::Args)]
pub struct Args {
    /// An EtcdCluster. Without it, all of the namespace
    #[arg(add = ArgValueCandidates::new(complete::names::<EtcdCluster>))]
    name: Option<String>,
    /// The archive to write [default: quorate-report-<time>.tar.gz]
    #[arg(long, value_name = "FILE")]
    file: Option<PathBuf>,
    /// How many lines to take from the end of each log
    #[arg(long, value_name = "LINES", default_value_t = 5000)]
    tail: u32,
}

pub async fn run(session: &Session, args: Args, format: Format) -> Outcome {
    let now = Timestamp::now();
    let path = args.file.unwrap_or_else(|| format!("quorate-report-{}.tar.gz", now.strftime("%Y%m%dT%H%M%SZ")).into());
    let unwritable = |error: std::io::Error| Failure::new(format!("cannot write {}: {error}", path.display()));
    let draft = NamedTempFile::new_in(path.parent().unwrap_or(Path::new("."))).map_err(unwritable)?;

    let mut progress = Progress::new();
    progress.step("Reading objects, events, logs and metrics");
    let gathered = gather::gather(session, args.name.as_deref(), args.tail).await?;
    drop(progress);
    pack(&draft, &gathered, now).map_err(unwritable)?;
    draft.persist_noclobber(&path).map_err(|error| unwritable(error.error))?;

    gathered.missing.iter().for_each(|cause| output::warn(cause));
    let files: Vec<_> = gathered.files.keys().collect();
    format.print(
        &json!({"file": path.display().to_string(), "contents": files, "missing": gathered.missing}),
        |_| {
            let count = output::count(files.len(), "file");
            format!(
                "Wrote {count} to {}. It has no Secret's value, but it has names, addresses and paths.",
                path.display()
            )
        },
    )?;
    Ok(Code::DONE)
}

fn pack(file: &NamedTempFile, gathered: &Gathered, now: Timestamp) -> std::io::Result<()> {
    let mut archive = tar::Builder::new(GzEncoder::new(file, Compression::default()));
    for (name, text) in &gathered.files {
        let mut header = tar::Header::new_gnu();
        header.set_size(text.len() as u64);
        header.set_mode(0o600);
        header.set_mtime(now.as_second().unsigned_abs());
        archive.append_data(&mut header, format!("quorate-report/{name}"), text.as_bytes())?;
    }
    archive.into_inner()?.finish().map(drop)
}
