//! `archive verify`.

use std::path::Path;

use console::style;
use quorate_archive::{Error, Point, decode_file};
use quorate_history::{Digest, is_database};
use serde::Serialize;
use tokio_util::io::InspectWriter;

use super::{
    list,
    point::Chosen,
    reader::{Reader, Reading},
};
use crate::{
    connection::Connection,
    exit::{Code, Failure, Outcome},
    output::{Format, Progress, bytes, or_dash, plain},
};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    reading: Reading,
    /// SOURCE is a schedule's path: verify its newest snapshot, and the change log after it
    #[arg(long)]
    latest: bool,
    /// Verify every snapshot that `list` shows for SOURCE
    #[arg(long, conflicts_with = "latest")]
    all: bool,
}

#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
struct Verdict {
    path: String,
    /// Null if that could not be found out.
    intact: Option<bool>,
    /// Of the decoded snapshot, as is the checksum.
    size: Option<u64>,
    sha256: Option<String>,
    /// How far the change log after it was read, and found whole.
    log_revision: Option<i64>,
    problem: Option<String>,
}

pub async fn run(connection: &Connection, Args { reading, latest, all }: Args, format: Format) -> Outcome {
    let mut reader = reading.open(connection).await?;
    // It is the store's copy that is in question.
    reader.cache = None;
    let wanted = if all {
        let snapshots = list::read(&reader.place).await?.snapshots;
        snapshots.into_iter().map(|listed| Chosen::alone(listed.path, listed.manifest.is_some())).collect()
    } else if latest || reader.place.backup.is_some() {
        vec![reader.choose(Some(Point::Latest)).await?]
    } else {
        vec![Chosen::alone(reader.place.path.clone(), false)]
    };
    let (mut verdicts, mut code) = (Vec::new(), Code::DONE);
    for chosen in wanted {
        let blank = Verdict { path: reader.place.url(&chosen.path), ..Verdict::default() };
        let (outcome, verdict) = match check(&reader, &chosen).await {
            Ok(Some(Digest { size, sha256 })) => {
                let log_revision = chosen.replay.map(|replay| replay.revision);
                (
                    Code::DONE,
                    Verdict { intact: Some(true), size: Some(size), sha256: Some(sha256), log_revision, ..blank },
                )
            }
            Ok(None) => {
                let problem =
                    format!("{:?} has no checksum, like a member's snap/db. Its pages are sound", chosen.path);
                (Code::ERROR, Verdict { problem: Some(problem), ..blank })
            }
            Err(failure) if failure.code == Code::BAD_NEWS || all => {
                let intact = (failure.code == Code::BAD_NEWS).then_some(false);
                (failure.code, Verdict { intact, problem: Some(failure.message), ..blank })
            }
            Err(failure) => return Err(failure),
        };
        code = Code(code.0.max(outcome.0));
        verdicts.push(verdict);
    }
    match &verdicts[..] {
        [only] if !all => format.print(only, Verdict::line)?,
        _ => format.print(&verdicts, |verdicts| verdicts.iter().map(Verdict::line).collect())?,
    }
    Ok(code)
}

/// `None` if it has no checksum.
async fn check(reader: &Reader, chosen: &Chosen) -> Outcome<Option<Digest>> {
    let is_pipe = reader.place.is_local() && Path::new(&chosen.path).metadata().is_ok_and(|found| !found.is_file());
    let streamed = if is_pipe { None } else { stream(reader, chosen).await? };
    let digest = match streamed {
        None => reader.open(&chosen.path, chosen.is_backup).await?.digest,
        verified => verified,
    };
    if let Some(replay) = &chosen.replay {
        reader.segments((replay, replay.base_at_least), &Progress::new(), |_| Ok(true)).await?;
    }
    Ok(digest)
}

/// Needs no disk. `None` for what must be read as a file: one that another tool has packed, or that has no checksum.
async fn stream(reader: &Reader, Chosen { path, is_backup, .. }: &Chosen) -> Outcome<Option<Digest>> {
    let (bar, mut head, mut size) = (Progress::new(), Vec::new(), 0);
    let sink = InspectWriter::new(tokio::io::sink(), |chunk| {
        head.extend(chunk.iter().take(20 - head.len()));
        size += chunk.len() as u64;
    });
    let show = |done, total| bar.bytes(done, total);
    let read = match reader.place.is_local() {
        true => decode_file(Path::new(path), sink, &reader.keys, &show).await,
        false => reader.place.archive(path)?.download_showing(sink, &reader.keys, &show).await,
    };
    match read {
        Ok(verified) if is_database(&head) => Ok(Some(Digest { size: verified.size, sha256: verified.sha256 })),
        Ok(_) => Err(Failure::bad_news(format!("object {path:?} matches its checksum, but holds no etcd database"))),
        Err(Error::Packed { .. }) => Ok(None),
        Err(Error::Damaged { .. }) if is_database(&head) && size % 512 == 0 => Ok(None),
        Err(Error::MissingObject { .. }) if *is_backup => {
            Err(Failure::bad_news(format!("only the manifest of {path:?} is left")))
        }
        Err(error @ Error::MissingObject { .. }) => {
            Err(Failure::new(format!("{error}. If it is a schedule's path, pass --latest")))
        }
        Err(error) => Err(error.into()),
    }
}

impl Verdict {
    fn line(&self) -> String {
        let log = self.log_revision.map(|end| format!(", and the change log to revision {end}")).unwrap_or_default();
        let (word, text) = match (self.intact, &self.problem) {
            (Some(false), Some(problem)) => (style("damaged:").red(), problem.clone()),
            (_, Some(problem)) => (style("not checked:").yellow(), problem.clone()),
            (_, None) => (style("intact:").green(), format!("{} ({}){log}", self.path, or_dash(self.size.map(bytes)))),
        };
        format!("{} {}\n", word.bold(), plain(&text))
    }
}
