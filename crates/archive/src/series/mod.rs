//! The backups of one schedule.

mod inventory;
mod kits;
mod neighbours;
mod prune;
mod ranges;

use std::fmt::Display;

use bytes::Bytes;
use futures::Stream;
use jiff::Timestamp;
pub use kits::KitName;
pub use neighbours::Neighbour;
pub use prune::{Pruned, Trimmed};
pub use ranges::RestorableRange;

use crate::{
    Archive, Chain, Encoding, Error, Manifest, Origin, download::examine, location::file_name, names, store::Store,
    upload::upload,
};

/// The backups that one schedule wrote, at most one a slot.
///
/// To survive a crash, record the slot and the [`Origin`] durably before [`save`](Self::save), and hand them to
/// [`recover`](Self::recover) afterwards.
pub struct Series {
    store: Store,
    key: String,
    /// `<namespace>/<name>`.
    owner: String,
    reads_all: bool,
}

impl Archive {
    /// The backups that the schedule with this namespace and name keeps under this path.
    pub fn series(&self, namespace: &str, name: &str) -> Series {
        let (store, key) = (self.store.clone(), self.location.key.clone());
        Series { store, key, owner: format!("{namespace}/{name}"), reads_all: false }
    }
}

impl Series {
    /// One chain of this schedule's change log.
    pub fn chain(&self, name: &str) -> Chain {
        Chain::new(self.store.clone(), names::chain(&self.key, &self.owner, name))
    }

    /// The `<bucket>/<key>` that a snapshot of this origin gets.
    pub fn path_of(&self, origin: &Origin) -> String {
        self.store.show(&self.key_of(origin))
    }

    /// Whether an object is known to have the name that this origin would get.
    pub async fn is_taken(&self, origin: &Origin) -> Result<bool, Error> {
        match self.store.probe(&self.key_of(origin)).await {
            Ok(_) | Err(Error::Archived { .. }) => Ok(true),
            Err(Error::MissingObject { .. } | Error::Denied { .. }) => Ok(false),
            Err(error) => Err(error),
        }
    }

    /// The backup of a slot, if there is one and the credentials may read it.
    pub async fn find(&self, slot: Timestamp) -> Result<Option<Manifest>, Error> {
        match Manifest::read(&self.store, &self.manifest_key(slot)).await {
            // S3 also answers 403 for a missing key if the caller may not list the bucket.
            Err(Error::Denied { .. }) => Ok(None),
            other => other,
        }
    }

    /// Whether the manifest of a slot's backup, or its snapshot, has gone from the store.
    pub async fn has_lost(&self, slot: Timestamp) -> Result<bool, Error> {
        match Manifest::read(&self.store, &self.manifest_key(slot)).await {
            Ok(Some(manifest)) => Ok(self.store.head(&self.key_of(&manifest.origin)).await?.is_none()),
            Ok(None) | Err(Error::MissingBucket { .. }) => Ok(true),
            Err(Error::Archived { .. }) => Ok(false),
            Err(error) => Err(error),
        }
    }

    /// Uploads a snapshot and makes it the backup of `slot`. If the slot already has one, returns that one instead.
    pub async fn save<E: Display>(
        &self,
        slot: Timestamp,
        origin: Origin,
        encoding: &Encoding,
        snapshot: impl Stream<Item = Result<Bytes, E>>,
    ) -> Result<Manifest, Error> {
        let origin = origin.encoded(encoding);
        let key = self.key_of(&origin);
        let uploaded = upload(&self.store, &key, encoding, snapshot).await?;
        self.commit(slot, Manifest::new(&key, uploaded, Some(slot), origin)).await
    }

    /// Finishes a [`save`](Self::save) whose outcome is unknown. `None` means that it left no backup.
    pub async fn recover(&self, slot: Timestamp, origin: Origin) -> Result<Option<Manifest>, Error> {
        if let Some(manifest) = self.find(slot).await? {
            return Ok(Some(manifest));
        }
        let key = self.key_of(&origin);
        match examine(&self.store, &key, origin.format).await {
            Ok(uploaded) => self.commit(slot, Manifest::new(&key, uploaded, Some(slot), origin)).await.map(Some),
            Err(Error::MissingObject { .. } | Error::Denied { .. } | Error::Damaged { .. }) => Ok(None),
            Err(error) => Err(error),
        }
    }

    /// Removes the parts of a [`save`](Self::save) that was killed, which the store would keep and bill.
    pub async fn clean_up(&self, origin: &Origin) -> Result<usize, Error> {
        self.store.abort_uploads(&self.key_of(origin)).await
    }

    async fn commit(&self, slot: Timestamp, ours: Manifest) -> Result<Manifest, Error> {
        let key = self.manifest_key(slot);
        if self.store.create(&key, ours.to_json()?).await? {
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

    /// A manifest that was copied or edited must not be able to point retention at another object.
    fn own(&self, key: &str, manifest: Manifest) -> Result<(Timestamp, Manifest), Error> {
        match manifest.slot {
            Some(slot)
                if self.manifest_key(slot) == key && file_name(&self.key_of(&manifest.origin)) == manifest.object =>
            {
                Ok((slot, manifest))
            }
            _ => {
                let problem = "does not describe a backup of this schedule".to_owned();
                Err(Error::Manifest { path: self.store.show(key), problem })
            }
        }
    }

    fn key_of(&self, origin: &Origin) -> String {
        names::snapshot(&self.key, origin)
    }

    fn manifest_key(&self, slot: Timestamp) -> String {
        names::manifest(&self.key, &self.owner, slot)
    }
}

#[cfg(test)]
mod partial_tests;
#[cfg(test)]
mod tests;
#[cfg(test)]
mod window_tests;
