//! One path in one store.

use std::{fmt::Display, path::Path, sync::Arc};

use bytes::Bytes;
use futures::Stream;
use jiff::Timestamp;
use object_store::{ObjectStore, local::LocalFileSystem};
use tokio::io::AsyncWrite;

use crate::{
    Access, Encoding, Error, Keys, Manifest, Origin, Provider, Verified,
    download::{download, download_as_stored, pipe},
    fetch::{Progress, fetch},
    location::Location,
    names::{self, ONE_SHOT_MANIFEST},
    store::Store,
    upload::upload,
};

/// A `<bucket>/<key>` path and a client for its store. Requests time out when they stall, however long they run.
#[derive(Clone)]
pub struct Archive {
    pub(crate) store: Store,
    pub(crate) location: Location,
}

/// The outcome of [`Archive::save`].
#[derive(Debug)]
#[non_exhaustive]
pub struct Saved {
    pub manifest: Manifest,
    /// Why the manifest could not be stored. The snapshot is good without it.
    pub warning: Option<Error>,
}

impl Archive {
    /// Checks the path, the endpoint and the credentials. Sends no request.
    pub fn open(provider: &Provider, path: &str, access: &Access) -> Result<Self, Error> {
        let location = Location::parse(path)?;
        Ok(Self { store: Store::open(provider, &location.bucket, access)?, location })
    }

    /// An archive in a store that is already open, such as one in memory. The path's bucket is used only in messages.
    pub fn over(client: Arc<dyn ObjectStore>, path: &str) -> Result<Self, Error> {
        let location = Location::parse(path)?;
        Ok(Self { store: Store::new(client, &location.bucket, Vec::new()), location })
    }

    /// An archive in a copy of a bucket on disk. The path's folder, which must exist, stands for the bucket.
    pub fn local(path: &str) -> Result<Self, Error> {
        let (bucket, key) = path.rsplit_once(std::path::is_separator).unwrap_or((".", path));
        let unusable = |_| Error::Path { path: path.to_owned(), problem: "is not in a folder that exists" };
        let files = LocalFileSystem::new_with_prefix(Path::new(&format!("{bucket}/"))).map_err(unusable)?;
        let location = Location { bucket: bucket.to_owned(), key: key.to_owned() };
        Ok(Self { store: Store::new(Arc::new(files), bucket, Vec::new()), location })
    }

    /// A view, for reading, of a versioned S3 bucket. It has each object as it was last written, or last written before
    /// a time, whether or not it was deleted since.
    pub fn including_deleted(self, before: Option<jiff::Timestamp>) -> Result<Self, Error> {
        Ok(Self { store: self.store.including_deleted(before)?, ..self })
    }

    /// Writes a snapshot to exactly this path, with an advisory manifest beside it.
    ///
    /// An object that is already there is replaced only by a verified one. Call [`make_room`](Self::make_room) first.
    /// Cancelling aborts the upload.
    pub async fn save<E: Display>(
        &self,
        origin: Origin,
        encoding: &Encoding,
        snapshot: impl Stream<Item = Result<Bytes, E>>,
    ) -> Result<Saved, Error> {
        let key = self.location.object()?;
        let uploaded = upload(&self.store, key, encoding, snapshot).await?;
        let manifest = Manifest::new(key, uploaded, None, origin.encoded(encoding));
        let (store, beside) = (&self.store, format!("{key}{ONE_SHOT_MANIFEST}"));
        let warning = store.put(&beside, manifest.to_json()?).await.err();
        Ok(Saved { manifest, warning })
    }

    /// Removes the parts of a [`save`](Self::save) that was killed, which the store would keep and bill.
    pub async fn clean_up(&self) -> Result<usize, Error> {
        self.store.abort_uploads(self.location.object()?).await
    }

    /// Fails unless the object at this path can be read, without downloading it. Returns its ETag, if it has one.
    pub async fn probe(&self) -> Result<Option<String>, Error> {
        self.store.probe(self.location.object()?).await
    }

    /// When the snapshot at this path began, and its recipients, as far as its name or a manifest beside it tells.
    pub async fn describe(&self) -> Result<(Option<Timestamp>, Option<Vec<String>>), Error> {
        let key = self.location.object()?;
        if let Some((_, at)) = names::parse_snapshot(key) {
            return Ok((Some(at.time), None));
        }
        match Manifest::read(&self.store, &format!("{key}{ONE_SHOT_MANIFEST}")).await {
            Ok(Some(Manifest { origin, .. })) => Ok((Some(origin.started_at), origin.known_recipients())),
            Err(error @ Error::Store { .. }) => Err(error),
            // The snapshot is good without it.
            Ok(None) | Err(_) => Ok((None, None)),
        }
    }

    /// Like [`probe`](Self::probe), for another `<bucket>/<key>` of the same bucket.
    pub async fn check_present(&self, path: &str) -> Result<(), Error> {
        self.store.probe(path.strip_prefix(&self.store.show("")).unwrap_or(path)).await.map(drop)
    }

    /// Decodes the object at this path into `sink` and checks it. After an error, discard what `sink` received.
    pub async fn download(&self, sink: impl AsyncWrite + Unpin, keys: &Keys) -> Result<Verified, Error> {
        download(&self.store, self.location.object()?, sink, keys).await
    }

    /// Like [`download`](Self::download), and reports progress.
    pub async fn download_showing(
        &self,
        sink: impl AsyncWrite + Unpin,
        keys: &Keys,
        progress: Progress<'_>,
    ) -> Result<Verified, Error> {
        let (store, key) = (&self.store, self.location.object()?);
        pipe(store.show(key), |decoder| fetch(store, key, decoder, progress), sink, keys).await
    }

    /// Copies the object at this path into `sink`, neither [decoded](crate::decoded) nor checked.
    pub async fn copy(&self, sink: impl AsyncWrite + Unpin, progress: Progress<'_>) -> Result<(), Error> {
        download_as_stored(&self.store, self.location.object()?, sink, progress).await
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{chunks, keys, memory, origin, snapshot};

    #[tokio::test]
    async fn a_one_shot_replaces_exactly_its_path_and_comes_back_verified() {
        let store = memory();
        let archive = Archive { store: store.clone(), location: Location::parse("bucket/été/50% db").unwrap() };
        assert_eq!(archive.probe().await.unwrap_err().reason(), "ObjectNotFound");
        archive.save(origin(1, 0), &Encoding::default(), chunks(snapshot(512))).await.unwrap();
        let saved = archive.save(origin(2, 0), &Encoding::default(), chunks(snapshot(1024))).await.unwrap();

        assert_eq!(keys(&store).await, ["été/50% db", "été/50% db.manifest.json"]);
        assert_eq!(Manifest::read(&store, "été/50% db.manifest.json").await.unwrap().unwrap(), saved.manifest);
        let mut file = Vec::new();
        assert_eq!(archive.download(&mut file, &Keys::default()).await.unwrap().sha256, saved.manifest.sha256);
        assert_eq!(file, snapshot(1024));
    }

    #[test]
    fn a_store_without_credentials_cannot_be_opened() {
        let endpoint = Some("http://127.0.0.1:1".to_owned());
        for provider in [
            Provider::S3 { endpoint: endpoint.clone(), force_path_style: true, encryption: None },
            Provider::Azure { endpoint },
        ] {
            let error = Archive::open(&provider, "b/k", &Access::default()).err().unwrap();
            assert_eq!(error.reason(), "SecretKeyMissing");
        }
    }
}
