//! From an object to a snapshot that has been decrypted, unpacked and verified.

use std::{
    collections::BTreeMap,
    env,
    fs::{self, File},
    io::{self, BufReader, Read, Seek},
    path::PathBuf,
    sync::{Mutex, PoisonError},
};

use futures::TryStreamExt;
use quorate_archive::{Error, Keys, Replay, SecretData, Segment};
use quorate_core::api::EtcdRestore;
use quorate_history::{self as history, Digest, Snapshot};

use super::{
    cache::Cache,
    credentials::read,
    source::{Place, Source},
};
use crate::{
    connection::Connection,
    exit::{Code, Failure, Outcome},
    output::{self, Progress},
    sources,
};

#[derive(clap::Args)]
pub struct Reading {
    #[command(flatten)]
    source: Source,
    /// A file with age private keys, for what is encrypted; may be repeated
    #[arg(short, long, value_name = "FILE")]
    identity: Vec<PathBuf>,
    /// With etcdbackup/NAME, a Secret with the private key [default: the one that its drill uses]
    #[arg(long, value_name = "SECRET", conflicts_with = "identity")]
    decryption_secret: Option<String>,
    /// Do not keep a downloaded snapshot for the next commands, or use one that was kept
    #[arg(long)]
    no_cache: bool,
    #[arg(skip)]
    files: Mutex<BTreeMap<PathBuf, Vec<u8>>>,
}

pub struct Reader {
    pub place: Place,
    pub keys: Keys,
    pub cache: Option<Cache>,
    /// The folder for temporary files. They have no names, so nothing decrypted outlives the process.
    pub scratch: PathBuf,
    /// The last snapshot, for a command that reads two points.
    last: Option<Opened>,
}

pub struct Opened {
    path: String,
    file: File,
    /// `None` if it has no checksum.
    pub digest: Option<Digest>,
}

impl Reading {
    pub async fn open(&self, connection: &Connection) -> Outcome<Reader> {
        let mut place = self.source.place(connection).await?;
        let keys = self.keys(&place).await?;
        let files = self.identity.iter().map(|path| ["--identity".to_owned(), path.display().to_string()]);
        let secret = self.decryption_secret.iter().map(|name| ["--decryption-secret".to_owned(), name.clone()]);
        place.flags.extend(files.chain(secret).flatten().chain(self.no_cache.then(|| "--no-cache".to_owned())));
        let cache = Cache::open().filter(|_| !self.no_cache);
        Ok(Reader { place, keys, cache, scratch: env::temp_dir(), last: None })
    }

    pub fn decryption_secret(&self) -> Option<&String> {
        self.decryption_secret.as_ref()
    }

    pub fn names_backup(&self) -> bool {
        self.source.backup_name().is_some()
    }

    /// The files of --identity, under keys that a Secret can have.
    pub fn identities(&self) -> Outcome<SecretData> {
        self.identity
            .iter()
            .enumerate()
            .map(|(index, path)| Ok((format!("key-{index}.txt"), self.read_identity(path)?)))
            .collect()
    }

    /// A pipe, as from a password manager, can be read only once.
    fn read_identity(&self, path: &PathBuf) -> Outcome<Vec<u8>> {
        let mut files = self.files.lock().unwrap_or_else(PoisonError::into_inner);
        if !files.contains_key(path) {
            files.insert(path.clone(), read(path)?);
        }
        Ok(files[path].clone())
    }

    async fn keys(&self, place: &Place) -> Outcome<Keys> {
        let mut files = SecretData::new();
        for path in &self.identity {
            let file = SecretData::from([(path.display().to_string(), self.read_identity(path)?)]);
            Keys::read(&file).map_err(|_| {
                let path = path.display();
                Failure::new(format!("--identity: {path} has no private key, which starts with AGE-SECRET-KEY-"))
            })?;
            files.extend(file);
        }
        let backup = match &place.backup {
            _ if !files.is_empty() => return Ok(Keys::read(&files)?),
            Some(backup) => backup,
            None if self.decryption_secret.is_none() => return Ok(Keys::default()),
            None => return Err(Failure::usage("--decryption-secret is for etcdbackup/NAME: use --identity")),
        };
        let mut secret = self.decryption_secret.clone();
        if secret.is_none() && backup.object.spec.encryption.is_some() {
            let restores: Vec<EtcdRestore> = backup.session.readable().await.unwrap_or_default();
            secret = sources::drill_key(&restores, &backup.object);
        }
        let Some(name) = secret else { return Ok(Keys::default()) };
        let keys = Keys::read(&backup.session.secret(&name).await?);
        keys.map_err(|error| Failure::new(format!("Secret {name:?}: {error}")))
    }
}

impl Reader {
    /// `kubectl quorate archive VERB SOURCE`, with these words and the flags that reach the source.
    pub fn command(&self, verb: &str, words: &[&str]) -> String {
        let start = ["kubectl", "quorate", "archive", verb, &self.place.typed];
        output::command(start.iter().chain(words).copied().chain(self.place.flags.iter().map(String::as_str)))
    }

    /// With `is_backup`, a missing checksum is damage, since the operator always stores one.
    pub async fn snapshot(&mut self, path: &str, is_backup: bool) -> Outcome<Snapshot> {
        let opened = match self.last.take().filter(|last| last.path == path) {
            Some(last) => last,
            None => {
                let opened = self.open(path, is_backup).await?;
                if opened.digest.is_none() {
                    output::warn(&format!(
                        "{path} has no checksum, and could not be verified. \
                         If it is a member's snap/db, the last writes may be only in that member's WAL"
                    ));
                }
                opened
            }
        };
        let file = self.last.insert(opened).file.try_clone().map_err(|error| unreadable(path, &error))?;
        Snapshot::open(file).map_err(snapshot_error(path))
    }

    /// The size of the last [`snapshot`](Self::snapshot), decoded.
    pub fn last_size(&self) -> Option<u64> {
        Some(self.last.as_ref()?.file.metadata().ok()?.len())
    }

    pub async fn open(&self, path: &str, is_backup: bool) -> Outcome<Opened> {
        let (stored, cached) = match self.place.is_local() {
            true => File::open(path).map(|file| (file, None)).map_err(|error| match error.kind() {
                io::ErrorKind::NotFound => Error::MissingObject { path: path.to_owned() }.into(),
                _ => unreadable(path, &error),
            })?,
            false => self.download(path).await?,
        };
        let (path, keys, scratch) = (path.to_owned(), self.keys.clone(), self.scratch.clone());
        let opened = blocking(move || {
            let file = database(&path, stored, &keys, &scratch)?;
            let mut snapshot = Snapshot::open(file.try_clone().map_err(|error| unreadable(&path, &error))?)
                .map_err(snapshot_error(&path))?;
            let digest = snapshot.verify().map_err(snapshot_error(&path))?;
            match digest {
                None if is_backup => Err(Failure::bad_news(format!("{path:?} is damaged: it lacks etcd's checksum"))),
                None => snapshot.check_pages().map_err(snapshot_error(&path)),
                Some(_) => Ok(()),
            }?;
            Ok(Opened { path, file, digest })
        });
        opened.await.inspect_err(|failure| {
            if let Some(cached) = cached.filter(|_| failure.code == Code::BAD_NEWS) {
                let _ = fs::remove_file(cached);
            }
        })
    }

    /// Also returns the file's path in the cache.
    async fn download(&self, path: &str) -> Outcome<(File, Option<PathBuf>)> {
        let (archive, bar) = (self.place.archive(path)?, Progress::new());
        let unwritable = |error: io::Error| Failure::new(format!("cannot store the download of {path:?}: {error}"));
        let etag = if self.cache.is_some() { archive.probe().await? } else { None };
        let entry = self.cache.as_ref().zip(etag.as_ref());
        let cached = entry.map(|(cache, etag)| cache.path(&self.place.address(path), etag));
        if let Some(file) = cached.as_deref().and_then(Cache::take) {
            return Ok((file, cached));
        }
        let partial = entry.and_then(|(cache, _)| cache.partial());
        let file = partial.as_ref().map_or_else(|| tempfile::tempfile_in(&self.scratch), |partial| partial.reopen());
        let mut file = tokio::fs::File::from_std(file.map_err(unwritable)?);
        archive.copy(&mut file, &|done, total| bar.bytes(done, total)).await?;
        // A one-shot may have been replaced meanwhile.
        if let Some((partial, cached)) = partial.zip(cached.as_ref())
            && archive.probe().await? == etag
        {
            partial.persist(cached).map_err(|error| unwritable(error.error))?;
        }
        let mut file = file.into_std().await;
        file.rewind().map_err(unwritable)?;
        Ok((file, cached))
    }

    /// Visits the segments of a schedule's log, from the revision after `after`, for as long as `visit` returns true.
    pub async fn segments(
        &self,
        (replay, after): (&Replay, i64),
        bar: &Progress,
        mut visit: impl FnMut(&Segment) -> Outcome<bool>,
    ) -> Outcome<()> {
        let mut segments = std::pin::pin!(self.place.archive(&self.place.path)?.changes(replay, after, &self.keys));
        while let Some(segment) = segments.try_next().await?
            && visit(&segment)?
        {
            if let Some(last) = segment.revisions.last() {
                bar.count(last.number.abs_diff(after), replay.revision.abs_diff(after));
            }
            // If the next segment is always ready, this task would otherwise never handle a signal.
            tokio::task::yield_now().await;
        }
        Ok(())
    }
}

/// A plain file is read where it lies.
fn database(path: &str, mut stored: File, keys: &Keys, scratch: &std::path::Path) -> Outcome<File> {
    let mut head = Vec::new();
    (&mut stored).take(20).read_to_end(&mut head).map_err(|error| unreadable(path, &error))?;
    if history::is_database(&head) && stored.metadata().is_ok_and(|metadata| metadata.is_file()) {
        return Ok(stored);
    }
    let decoded = quorate_archive::decoded(path, BufReader::with_capacity(256 << 10, head.chain(stored)), keys)?;
    history::unpack(decoded, scratch).map_err(snapshot_error(path))
}

fn unreadable(path: &str, error: &io::Error) -> Failure {
    Failure::new(format!("could not read {path:?}: {error}"))
}

/// Turns an error into a message about the snapshot at `path`.
pub fn snapshot_error(path: &str) -> impl Fn(history::Error) -> Failure + use<> {
    let path = path.to_owned();
    move |error| match error {
        history::Error::Damaged(_) | history::Error::Diverged(_) => Failure::bad_news(format!("{path:?} {error}")),
        _ => Failure::new(format!("{path:?} {error}")),
    }
}

/// Runs long work on another thread, with a spinner, so that signals are still handled.
pub async fn blocking<T: Send + 'static>(work: impl FnOnce() -> Outcome<T> + Send + 'static) -> Outcome<T> {
    let _spinner = Progress::new();
    blocking_without_spinner(work).await
}

/// Like [`blocking`], for work that prints.
pub async fn blocking_without_spinner<T: Send + 'static>(
    work: impl FnOnce() -> Outcome<T> + Send + 'static,
) -> Outcome<T> {
    tokio::task::spawn_blocking(work).await.map_err(|error| Failure::new(error.to_string()))?
}
