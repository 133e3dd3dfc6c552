//! The backups of one schedule.
//!
//! ```text
//! <key>_v<revision>_<YYYY-MM-DD-HH:MM:SS>             a snapshot
//! <key>.manifests/<namespace>/<name>/<slot>.json      makes it a backup, and the schedule's own
//! ```

use std::{fmt::Display, num::NonZeroUsize};

use bytes::Bytes;
use futures::{Stream, StreamExt, stream};
use jiff::{Timestamp, civil::DateTime};
use object_store::PutMode;

use crate::{
    Error, Manifest, Origin,
    download::download,
    location::file_name,
    retention::{self, Backup},
    store::Store,
    upload::upload,
};

const NAME_TIME: &str = "%Y-%m-%d-%H:%M:%S";
const SLOT_TIME: &str = "%Y%m%dT%H%M%SZ";
/// How many manifests are read where nothing depends on reading them all.
const RECENT: usize = 32;
const READS_AT_ONCE: usize = 8;

/// The backups that one schedule wrote, at most one a slot.
///
/// To survive a crash, record the slot and the [`Origin`] durably before [`save`](Self::save), and hand them to
/// [`recover`](Self::recover) afterwards.
pub struct Series {
    store: Store,
    key: String,
    folder: String,
}

/// What [`Series::prune`] did and saw.
#[derive(Debug, Default)]
#[non_exhaustive]
pub struct Pruned {
    pub deleted: usize,
    /// The highest backup whose revision is above the current one's. Retention leaves all such backups alone.
    pub ahead: Option<Manifest>,
    /// What could not be listed, read or deleted, and was left as it is.
    pub warnings: Vec<Error>,
}

impl Series {
    pub(crate) fn new(store: Store, key: &str, namespace: &str, name: &str) -> Self {
        Self { store, key: key.to_owned(), folder: format!("{key}.manifests/{namespace}/{name}") }
    }

    /// The `<bucket>/<key>` that a snapshot of this origin gets.
    pub fn path_of(&self, origin: &Origin) -> String {
        self.store.show(&self.key_of(origin))
    }

    /// Whether an object is known to have the name that this origin would get.
    pub async fn is_taken(&self, origin: &Origin) -> Result<bool, Error> {
        match self.store.probe(&self.key_of(origin)).await {
            Ok(_) => Ok(true),
            Err(Error::MissingObject { .. } | Error::Denied { .. }) => Ok(false),
            Err(error) => Err(error),
        }
    }

    /// The backup of a slot, if there is one and the credentials may read it.
    pub async fn find(&self, slot: Timestamp) -> Result<Option<Manifest>, Error> {
        match Manifest::read(&self.store, &self.manifest_key(slot)).await {
            // S3 also says this of a missing key, to a caller who may not list.
            Err(Error::Denied { .. }) => Ok(None),
            other => other,
        }
    }

    /// Uploads a snapshot and makes it the backup of `slot`. If the slot already has one, returns that one instead.
    pub async fn save<E: Display>(
        &self,
        slot: Timestamp,
        origin: Origin,
        snapshot: impl Stream<Item = Result<Bytes, E>>,
    ) -> Result<Manifest, Error> {
        let key = self.key_of(&origin);
        let verified = upload(&self.store, &key, snapshot).await?;
        self.commit(slot, Manifest::new(&key, verified, Some(slot), origin)).await
    }

    /// Finishes a [`save`](Self::save) whose outcome is unknown. `None` means that it left no backup.
    pub async fn recover(&self, slot: Timestamp, origin: Origin) -> Result<Option<Manifest>, Error> {
        if let Some(manifest) = self.find(slot).await? {
            return Ok(Some(manifest));
        }
        let key = self.key_of(&origin);
        match download(&self.store, &key, tokio::io::sink()).await {
            Ok(verified) => self.commit(slot, Manifest::new(&key, verified, Some(slot), origin)).await.map(Some),
            Err(Error::MissingObject { .. } | Error::Denied { .. } | Error::Damaged { .. }) => Ok(None),
            Err(error) => Err(error),
        }
    }

    async fn commit(&self, slot: Timestamp, ours: Manifest) -> Result<Manifest, Error> {
        let key = self.manifest_key(slot);
        if ours.write(&self.store, &key, PutMode::Create).await? {
            return Ok(ours);
        }
        // Either an earlier lease holder was quicker, or our own write was retried after it had succeeded.
        let Some(first) = Manifest::read(&self.store, &key).await? else {
            return Err(Error::Store { action: "write", path: self.store.show(&key), cause: "conflict".to_owned() });
        };
        if first.object != ours.object
            && let Err(error) = self.store.delete(&self.key_of(&ours.origin)).await
        {
            tracing::warn!(%error, "a second snapshot of one slot stays in the store");
        }
        Ok(first)
    }

    /// Deletes the oldest backups until `keep` remain; `None` keeps all. `current` and later slots always stay.
    pub async fn prune(&self, current: &Manifest, keep: Option<NonZeroUsize>) -> Pruned {
        let mut pruned = Pruned::default();
        let backups = self.survey(if keep.is_some() { usize::MAX } else { RECENT }, &mut pruned.warnings).await;
        let Some(slot) = current.slot else { return pruned };
        let current = Backup { slot, revision: current.origin.revision };
        let ahead = backups.iter().filter(|(backup, _)| backup.is_ahead_of(&current));
        pruned.ahead = ahead.max_by_key(|(backup, _)| backup.revision).map(|(_, manifest)| manifest.clone());

        let summaries: Vec<_> = backups.iter().map(|(backup, _)| *backup).collect();
        let expired = keep.map(|keep| retention::expired(&summaries, &current, keep)).unwrap_or_default();
        for (backup, manifest) in backups.iter().filter(|(backup, _)| expired.binary_search(&backup.slot).is_ok()) {
            match self.delete(backup.slot, manifest).await {
                Ok(()) => pruned.deleted += 1,
                // A lock on one object says nothing of the next, but a store in trouble would cost a deadline each.
                Err(error @ Error::Denied { .. }) => pruned.warnings.push(error),
                Err(error) => {
                    pruned.warnings.push(error);
                    break;
                }
            }
        }
        pruned
    }

    /// The snapshot goes first: without its manifest it would be nobody's, and stay for ever.
    async fn delete(&self, slot: Timestamp, manifest: &Manifest) -> Result<(), Error> {
        self.store.delete(&self.key_of(&manifest.origin)).await?;
        self.store.delete(&self.manifest_key(slot)).await
    }

    /// The newest `most` backups, oldest first.
    async fn survey(&self, most: usize, warnings: &mut Vec<Error>) -> Vec<(Backup, Manifest)> {
        let keys = self.store.list(&self.folder).await.unwrap_or_else(|error| {
            warnings.push(error);
            Vec::new()
        });
        let mut backups = Vec::new();
        for (key, read) in read_last(&self.store, keys, most).await {
            match read.and_then(|manifest| manifest.map(|manifest| self.own(&key, manifest)).transpose()) {
                Ok(backup) => backups.extend(backup),
                Err(error) => warnings.push(error),
            }
        }
        backups
    }

    /// A manifest that was copied or edited must not be able to point retention at another object.
    fn own(&self, key: &str, manifest: Manifest) -> Result<(Backup, Manifest), Error> {
        match manifest.slot {
            Some(slot)
                if self.manifest_key(slot) == key && file_name(&self.key_of(&manifest.origin)) == manifest.object =>
            {
                Ok((Backup { slot, revision: manifest.origin.revision }, manifest))
            }
            _ => {
                let problem = "does not describe a backup of this schedule".to_owned();
                Err(Error::Manifest { path: self.store.show(key), problem })
            }
        }
    }

    fn key_of(&self, origin: &Origin) -> String {
        format!("{}_v{}_{}", self.key, origin.revision, origin.started_at.strftime(NAME_TIME))
    }

    fn manifest_key(&self, slot: Timestamp) -> String {
        format!("{}/{}.json", self.folder, slot.strftime(SLOT_TIME))
    }
}

async fn read_last(store: &Store, keys: Vec<String>, most: usize) -> Vec<(String, Result<Option<Manifest>, Error>)> {
    let older = keys.len().saturating_sub(most);
    let read = |key: String| async move {
        let manifest = Manifest::read(store, &key).await;
        (key, manifest)
    };
    stream::iter(keys).skip(older).map(read).buffered(READS_AT_ONCE).collect().await
}

pub(crate) async fn highest_sibling_revision(store: &Store, object: &str) -> Result<Option<i64>, Error> {
    let Some(key) = schedule_key(object) else { return Ok(None) };
    let mut keys = store.list(&format!("{key}.manifests")).await?;
    keys.sort_by(|a, b| file_name(a).cmp(file_name(b)));
    let manifests = read_last(store, keys, RECENT).await.into_iter().filter_map(|(_, read)| read.ok().flatten());
    Ok(manifests.map(|manifest| manifest.origin.revision).max())
}

/// The schedule's key, if `object` is named like one of its snapshots.
fn schedule_key(object: &str) -> Option<&str> {
    let (rest, time) = object.rsplit_once('_')?;
    let (key, revision) = rest.rsplit_once("_v")?;
    (revision.parse::<u64>().is_ok() && DateTime::strptime(NAME_TIME, time).is_ok()).then_some(key)
}

#[cfg(test)]
mod tests;
