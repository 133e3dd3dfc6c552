//! Downloads and checks a snapshot, and lays the change log over it.

use std::{io::BufReader, path::Path, pin::pin};

use futures::TryStreamExt;
use quorate_archive::{
    self as archive, Archive, Keys, Replay, decoded,
    spec::{self, blame},
};
use quorate_core::reason::{Finding, Reason};
use quorate_history::{self as history, Change, Snapshot, State, unpack_within};
use tokio_util::io::{InspectReader, SyncIoBridge};

use super::{globs::Globs, progress::Report};
use crate::job::Backup;

const BUFFER: usize = 1 << 20;

/// A snapshot that has passed its checksum or, if it has none, a check of every page.
pub(super) struct Fetched {
    pub snapshot: Snapshot,
    /// How messages begin that are about it.
    pub name: String,
    pub size: u64,
    pub sha256: String,
    pub log: Option<(Archive, Keys, Replay)>,
}

pub(super) async fn download(
    backup: &Backup,
    (archive, keys): (Archive, Keys),
    scratch: &Path,
    report: &Report,
) -> Result<Fetched, Finding> {
    let (path, name) = (backup.store.bare_path().to_owned(), format!("object {:?}", backup.store.bare_path()));
    let explain_store = |error: archive::Error| match spec::reason(&error) {
        reason @ Reason::DecryptionFailed => reason.because(format!("spec.decryptionSecret: {error}")),
        _ => blame(&backup.store, &error),
    };
    if archive.probe().await.map_err(explain_store)? != backup.etag {
        return Err(Reason::ObjectChanged.because(format!("{name} was replaced during the restore")));
    }
    let ((sink, stored), report) = (tokio::io::duplex(BUFFER), report.clone());
    let stored = InspectReader::new(stored, move |read| report.send_modify(|now| now.bytes += read.len() as i64));
    let (stored, own_keys, folder, most) =
        (SyncIoBridge::new(stored), keys.clone(), scratch.to_owned(), backup.scratch.bytes);
    let unpack = tokio::task::spawn_blocking(move || {
        let plain = decoded(&path, BufReader::with_capacity(BUFFER, stored), &own_keys)?;
        Ok(unpack_within(plain, &folder, most))
    });
    // A failed download is reported first, since it also looks like a snapshot that is cut short.
    match archive.copy(sink, &|_, _| {}).await {
        Ok(()) | Err(archive::Error::Write(_)) => {}
        Err(error) => return Err(explain_store(error)),
    }
    let file = match unpack.await.map_err(|error| Reason::DonorFailed.because(error))?.map_err(explain_store)? {
        Err(history::Error::TooLarge(_)) => return Err(backup.scratch.too_large(None)),
        file => file.map_err(|error| explain(&name, &error))?,
    };
    let mut fetched = Fetched::check(file, name)?;
    if backup.has_manifest && fetched.sha256.is_empty() {
        return Err(Reason::ObjectDamaged.because(format!("{} is damaged: it lacks etcd's checksum", fetched.name)));
    }
    if let Some(pinned) = &backup.replay {
        let replay = serde_json::from_value(pinned.log.clone())
            .map_err(|error| Reason::ReplayFailed.because(format!("status.source.replay cannot be read: {error}")))?;
        fetched.log = Some((archive, keys, replay));
    }
    Ok(fetched)
}

impl Fetched {
    pub fn check(file: std::fs::File, name: String) -> Result<Self, Finding> {
        let check = || {
            let size = file.metadata().map_err(history::Error::Read)?.len();
            let mut snapshot = Snapshot::open(file)?;
            let sha256 = match snapshot.verify()? {
                Some(digest) => digest.sha256,
                None => snapshot.check_pages().map(|()| String::new())?,
            };
            Ok((snapshot.has_corrupt_alarm()?, snapshot, size, sha256))
        };
        let (is_corrupt, snapshot, size, sha256) = check().map_err(|error| explain(&name, &error))?;
        if is_corrupt {
            return Err(Reason::CorruptAlarm.because("the data was stored under a CORRUPT alarm; use another source"));
        }
        Ok(Self { snapshot, name, size, sha256, log: None })
    }

    /// The wanted keys at the point.
    pub async fn replay(self, globs: Globs, scratch: &Path, report: &Report) -> Result<State, Finding> {
        let (start, fail) = (self.snapshot.revision(), |error| explain(&self.name, &error));
        let mut state = State::at(self.snapshot, start, move |key| globs.matches(key), scratch).map_err(fail)?;
        let Some((archive, keys, replay)) = &self.log else { return Ok(state) };
        if start < replay.base_at_least || replay.base_at_most.is_some_and(|most| start > most) {
            let message = format!("{} has revision {start}, which is not what its manifest says", self.name);
            return Err(Reason::ReplayDiverged.because(message));
        }
        let mut segments = pin!(archive.changes(replay, start, keys));
        while let Some(segment) = segments.try_next().await.map_err(|error| spec::reason(&error).because(error))? {
            segment.leases.iter().for_each(|(&id, &ttl)| state.note_lease(id, ttl));
            for revision in &segment.revisions {
                let changes = revision.changes.iter();
                let changes = changes.map(|change| Change {
                    key: &change.key,
                    value: change.value.as_deref(),
                    lease: change.lease,
                });
                state.apply(revision.number, changes).map_err(fail)?;
            }
            report.send_modify(|now| now.revision = Some(state.revision()));
        }
        Ok(state)
    }
}

pub(super) fn explain(name: &str, error: &history::Error) -> Finding {
    let reason = match error {
        history::Error::Diverged(_) => Reason::ReplayDiverged,
        history::Error::UnknownVersion(_) => Reason::VersionTooNew,
        history::Error::Read(_) | history::Error::Write(_) => Reason::WriteFailed,
        _ => Reason::ObjectDamaged,
    };
    reason.because(format!("{name} {error}"))
}
