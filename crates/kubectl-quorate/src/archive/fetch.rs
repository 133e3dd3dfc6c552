//! `archive verify` and `archive download`.

use std::path::{Path, PathBuf};

use console::style;
use futures::TryStreamExt;
use quorate_archive::{Error, Keys, Point, Recipe, Replay, SecretData, Verified, decode_file};
use serde::Serialize;
use tokio::io::{AsyncWrite, sink};
use tokio_util::io::InspectWriter;

use super::{
    credentials::read,
    list,
    source::{Place, Source},
};
use crate::{
    exit::{Code, Failure, Outcome},
    output::{self, Format, Progress, bytes, or_dash, plain},
};

/// In a database's first page, after the 16 bytes of the page's header, in the byte order of its machine.
const BOLT_MAGIC: u32 = 0xed0c_daed;

#[derive(clap::Args)]
struct Reading {
    #[command(flatten)]
    source: Source,
    /// A file with age private keys, for what is encrypted; may be repeated
    #[arg(short, long, value_name = "FILE")]
    identity: Vec<PathBuf>,
    /// SOURCE is a schedule's path: take its newest snapshot
    #[arg(long)]
    latest: bool,
}

#[derive(clap::Args)]
pub struct Verify {
    #[command(flatten)]
    reading: Reading,
    /// Verify every snapshot that `list` shows for SOURCE
    #[arg(long, conflicts_with = "latest")]
    all: bool,
}

#[derive(clap::Args)]
pub struct Download {
    #[command(flatten)]
    reading: Reading,
    /// The file to write. It appears only once the snapshot has proved intact
    file: PathBuf,
    /// Replace FILE if it exists
    #[arg(long)]
    force: bool,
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

impl Reading {
    fn keys(&self) -> Outcome<Keys> {
        let mut files = SecretData::new();
        for path in &self.identity {
            let file = SecretData::from([(path.display().to_string(), read(path)?)]);
            Keys::read(&file).map_err(|_| {
                Failure::new(format!(
                    "--identity: {} has no private key, which starts with AGE-SECRET-KEY-",
                    path.display()
                ))
            })?;
            files.extend(file);
        }
        Ok(if files.is_empty() { Keys::default() } else { Keys::read(&files)? })
    }

    /// The one snapshot that is meant, and the change log after it.
    async fn choose(&self, place: &Place) -> Outcome<(String, Option<Replay>)> {
        if !self.latest {
            return Ok((place.path.clone(), None));
        }
        let Recipe { path, replay, possibly_stale, .. } =
            place.archive(&place.path)?.resolve(None, Point::Latest).await?;
        if possibly_stale {
            output::warn("this snapshot was taken without quorum, and may lack writes");
        }
        Ok((path, replay))
    }
}

pub async fn verify(Verify { reading, all }: &Verify, format: Format) -> Outcome {
    let (place, keys) = (reading.source.place()?, reading.keys()?);
    let wanted = match all {
        true => list::read(&place).await?.snapshots.into_iter().map(|it| (it.path, None, it.missing)).collect(),
        false => reading.choose(&place).await.map(|(path, replay)| vec![(path, replay, false)])?,
    };
    let (mut verdicts, mut code) = (Vec::new(), Code::DONE);
    for (path, replay, is_missing) in wanted {
        let check = async {
            if is_missing {
                return Err(Failure::bad_news(format!("only the manifest of {path:?} is left")));
            }
            let verified = fetch(&place, &path, sink(), &keys, reading).await?;
            if let Some(replay) = &replay {
                read_log(&place, replay, &keys).await?;
            }
            Ok(verified)
        };
        let blank = Verdict { path: place.url(&path), ..Verdict::default() };
        verdicts.push(match check.await {
            Ok(verified) => Verdict { log_revision: replay.map(|it| it.revision), ..blank.of(verified) },
            Err(failure) if failure.code == Code::BAD_NEWS || *all => {
                code = Code(code.0.max(failure.code.0));
                let intact = (failure.code == Code::BAD_NEWS).then_some(false);
                Verdict { intact, problem: Some(failure.message), ..blank }
            }
            Err(failure) => return Err(failure),
        });
    }
    match &verdicts[..] {
        [only] if !all => format.print(only, Verdict::line)?,
        _ => format.print(&verdicts, |verdicts| verdicts.iter().map(Verdict::line).collect())?,
    }
    Ok(code)
}

pub async fn download(Download { reading, file, force }: &Download, format: Format) -> Outcome {
    let unwritable = |error: std::io::Error| Failure::new(format!("cannot write {}: {error}", file.display()));
    match file.metadata() {
        Ok(found) if !found.is_file() => return Err(Failure::usage(format!("{} is not a plain file", file.display()))),
        Ok(_) if !force => return Err(Failure::new(format!("{} exists: pass --force to replace it", file.display()))),
        _ => {}
    }
    let (place, keys) = (reading.source.place()?, reading.keys()?);
    let (path, replay) = reading.choose(&place).await?;
    let folder = file.parent().filter(|it| !it.as_os_str().is_empty()).unwrap_or(Path::new("."));
    let partial = tempfile::Builder::new().prefix(".partial-").tempfile_in(folder).map_err(unwritable)?;
    let mut writer = tokio::fs::File::from_std(partial.as_file().try_clone().map_err(unwritable)?);
    let verified = fetch(&place, &path, &mut writer, &keys, reading).await?;
    writer.sync_all().await.map_err(unwritable)?;
    if *force { partial.persist(file) } else { partial.persist_noclobber(file) }.map_err(|it| unwritable(it.error))?;
    if let Some(Replay { revision, .. }) = replay {
        output::warn(&format!("the change log goes on to revision {revision}. Only an EtcdRestore can replay it"));
    }
    let verdict = Verdict { path: place.url(&path), ..Verdict::default() }.of(verified);
    format.print(&verdict, |it| {
        format!("Wrote {} ({}) from {}.", file.display(), or_dash(it.size.map(bytes)), plain(&it.path))
    })?;
    Ok(Code::DONE)
}

async fn fetch(
    place: &Place,
    path: &str,
    sink: impl AsyncWrite + Unpin,
    keys: &Keys,
    reading: &Reading,
) -> Outcome<Verified> {
    let (bar, mut head) = (Progress::new(), Vec::new());
    let sink = InspectWriter::new(sink, |chunk| head.extend(chunk.iter().take(20 - head.len())));
    let show = |done, total| bar.bytes(done, total);
    let read = match place.is_local() {
        true => decode_file(Path::new(path), sink, keys, &show).await,
        false => place.archive(path)?.download_showing(sink, keys, &show).await,
    };
    let verified = read.map_err(|error| match error {
        Error::MissingObject { .. } if reading.latest => {
            Failure::bad_news(format!("only the manifest of {path:?} is left"))
        }
        Error::MissingObject { .. } => Failure::new(format!("{error}. If it is a schedule's path, pass --latest")),
        other => other.into(),
    })?;
    if ![BOLT_MAGIC.to_le_bytes(), BOLT_MAGIC.to_be_bytes()].iter().any(|magic| head.ends_with(magic)) {
        return Err(Failure::bad_news(format!("object {path:?} matches its checksum, but holds no etcd database")));
    }
    Ok(verified)
}

async fn read_log(place: &Place, replay: &Replay, keys: &Keys) -> Outcome<()> {
    let (bar, base) = (Progress::new(), replay.base_at_least);
    let segments = place.archive(&place.path)?.changes(replay, base, keys);
    let count = segments.try_for_each(|segment| {
        bar.count(segment.revisions.last().map_or(0, |it| it.number.abs_diff(base)), replay.revision.abs_diff(base));
        std::future::ready(Ok(()))
    });
    Ok(count.await?)
}

impl Verdict {
    fn of(self, verified: Verified) -> Self {
        Self { intact: Some(true), size: Some(verified.size), sha256: Some(verified.sha256), ..self }
    }

    fn line(&self) -> String {
        let log = self.log_revision.map(|it| format!(", and the change log to revision {it}")).unwrap_or_default();
        let (word, text) = match (self.intact, &self.problem) {
            (Some(false), Some(problem)) => (style("damaged:").red(), problem.clone()),
            (_, Some(problem)) => (style("not checked:").yellow(), problem.clone()),
            (_, None) => (style("intact:").green(), format!("{} ({}){log}", self.path, or_dash(self.size.map(bytes)))),
        };
        format!("{} {}\n", word.bold(), plain(&text))
    }
}
