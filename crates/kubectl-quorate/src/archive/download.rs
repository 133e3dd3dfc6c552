//! `archive download`.

use std::{
    fs::{self, File},
    io,
    path::{Path, PathBuf},
};

use jiff::Timestamp;
use quorate_archive::UNKNOWN_TTL;
use quorate_history::{Digest, Snapshot};
use serde::Serialize;

use super::{
    point::{Chosen, To, check_users},
    reader::{Reader, Reading, blocking, snapshot_error},
};
use crate::{
    connection::Connection,
    exit::{Code, Failure, Outcome},
    output::{self, Format, bytes, command, count, plain},
};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    reading: Reading,
    /// The file to write. It appears only once it is whole
    file: PathBuf,
    #[command(flatten)]
    to: To,
    /// Replace FILE. Unless it is an earlier snapshot of the same cluster, it is kept under a dated name
    #[arg(long)]
    force: bool,
    /// Go on although users, roles or passwords changed after the point's snapshot. They are then the snapshot's
    #[arg(long)]
    accept_older_users: bool,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Written {
    /// The URL of the stored snapshot that the file was made from.
    path: String,
    /// Null if that had no checksum.
    intact: Option<bool>,
    revision: i64,
    /// Of the file, as is the checksum.
    size: u64,
    sha256: String,
    /// Where the file that was there has gone.
    kept: Option<String>,
}

pub async fn run(connection: &Connection, args: Args, format: Format) -> Outcome {
    let Args { reading, file, to, force, accept_older_users } = args;
    let unwritable = |error: io::Error| Failure::new(format!("cannot write {}: {error}", file.display()));
    match file.metadata() {
        Ok(found) if !found.is_file() => return Err(Failure::usage(format!("{} is not a plain file", file.display()))),
        Ok(_) if !force => {
            return Err(Failure::new(format!("{} exists: name another file, or pass --force", file.display())));
        }
        _ => {}
    }
    let folder = file.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."));
    let partial = tempfile::Builder::new().prefix(".partial-").tempfile_in(folder).map_err(unwritable)?;
    let mut reader = reading.open(connection).await?;
    // There is room for a snapshot here, which the usual temporary folder may lack.
    reader.scratch = folder.to_owned();
    let chosen = reader.choose(to.point()).await?;
    check_users(chosen.users_changed_after, accept_older_users)?;
    let snapshot = reader.snapshot(&chosen.path, chosen.is_backup).await?;
    let intact = snapshot.has_checksum().then_some(true);
    let (revision, digest) = write(&reader, &chosen, snapshot, partial.reopen().map_err(unwritable)?).await?;

    let (old, new) = (file.clone(), partial.reopen().map_err(unwritable)?);
    let is_superseded = force && blocking(move || Ok(supersedes(new, &old))).await?;
    let kept = if force && !is_superseded { set_aside(&file).map_err(unwritable)? } else { None };
    if let Some(kept) = &kept {
        let file = file.display();
        output::warn(&format!("{file} was not an earlier snapshot of this cluster, so it is kept as {kept}"));
    }
    let persisted = if is_superseded { partial.persist(&file) } else { partial.persist_noclobber(&file) };
    persisted.map_err(|error| unwritable(error.error))?;

    let (path, name) = (reader.place.url(&chosen.path), file.display().to_string());
    let written = Written { path, intact, revision, size: digest.size, sha256: digest.sha256, kept };
    format.print(&written, |written| {
        format!("Wrote revision {revision} to {} ({}).", plain(&name), bytes(written.size))
    })?;
    if format == Format::Text {
        let data = format!("{name}.etcd");
        let restore = command(["etcdutl", "snapshot", "restore", &name, "--data-dir", &data]);
        output::say(format!(
            "To serve it on localhost:2379:\n  {restore} && {}",
            command(["etcd", "--data-dir", &data])
        ));
    }
    Ok(Code::DONE)
}

/// Returns the revision too.
async fn write(reader: &Reader, chosen: &Chosen, mut snapshot: Snapshot, file: File) -> Outcome<(i64, Digest)> {
    let fail = snapshot_error(&chosen.path);
    let synced = |file: &File, digest| file.sync_all().map(|()| digest).map_err(quorate_history::Error::Write);
    if chosen.is_only(&snapshot) {
        let revision = snapshot.revision();
        let copy = move || snapshot.copy_to(&file).and_then(|digest| synced(&file, digest)).map_err(fail);
        return Ok((revision, blocking(copy).await?));
    }
    let mut state = reader.state((chosen, snapshot), |_| true, |_| {}).await?;
    let (revision, unknown) = (state.revision(), state.unknown_leases().map_err(&fail)?.len());
    if unknown > 0 {
        let leases = count(unknown, "lease");
        output::warn(&format!("the TTL of {leases} is not known, and is set to {UNKNOWN_TTL} s"));
    }
    let fold = move || state.write(&file, UNKNOWN_TTL).and_then(|digest| synced(&file, digest)).map_err(fail);
    Ok((revision, blocking(fold).await?))
}

/// Whether nothing is lost with the file at `old` but an earlier snapshot of the same cluster. When unsure, it is not.
fn supersedes(new: File, old: &Path) -> bool {
    let Ok(old) = File::open(old) else { return false };
    let is_empty = old.metadata().is_ok_and(|metadata| metadata.len() == 0);
    let carries_on = || {
        let mut old = Snapshot::open(old)?;
        // One with no checksum may be a member's own database.
        Ok::<_, quorate_history::Error>(old.has_checksum() && Snapshot::open(new)?.carries_on_from(&mut old)?)
    };
    is_empty || carries_on().unwrap_or(false)
}

/// Returns the file's new name, if there is a file.
fn set_aside(file: &Path) -> io::Result<Option<String>> {
    if file.symlink_metadata().is_err() {
        return Ok(None);
    }
    let mut name = file.as_os_str().to_owned();
    name.push(Timestamp::now().strftime("_replaced_%Y%m%dT%H%M%SZ").to_string());
    while Path::new(&name).symlink_metadata().is_ok() {
        name.push("_");
    }
    fs::rename(file, &name)?;
    Ok(Some(name.display().to_string()))
}
