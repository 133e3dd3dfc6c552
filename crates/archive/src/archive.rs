//! One path in one store.

use std::fmt::Display;

use bytes::Bytes;
use futures::Stream;
use object_store::PutMode;
use tokio::io::AsyncWrite;

use crate::{
    Access, Error, Manifest, Origin, Provider, Series, Verified, download::download, location::Location, series,
    store::Store, upload::upload,
};

/// A `<bucket>/<key>` path and the means to reach it. Every request has a deadline on stalls, and none on totals.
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

    /// Writes a snapshot to exactly this path, with an advisory manifest beside it.
    ///
    /// An object that is already there is replaced only by a verified one. Cancelling aborts the upload.
    pub async fn save<E: Display>(
        &self,
        origin: Origin,
        snapshot: impl Stream<Item = Result<Bytes, E>>,
    ) -> Result<Saved, Error> {
        let key = self.location.object()?;
        let manifest = Manifest::new(key, upload(&self.store, key, snapshot).await?, None, origin);
        let warning = manifest.write(&self.store, &format!("{key}.manifest.json"), PutMode::Overwrite).await.err();
        Ok(Saved { manifest, warning })
    }

    /// The backups that one schedule keeps under this path. Its namespace and name tell them from any other's.
    pub fn series(&self, namespace: &str, name: &str) -> Series {
        Series::new(self.store.clone(), &self.location.key, namespace, name)
    }

    /// Fails unless the object at this path can be read, without downloading it. Returns its ETag, if it has one.
    pub async fn probe(&self) -> Result<Option<String>, Error> {
        self.store.probe(self.location.object()?).await
    }

    /// Copies the object at this path into `sink` and checks it. After an error, discard what `sink` received.
    pub async fn download(&self, sink: impl AsyncWrite + Unpin) -> Result<Verified, Error> {
        download(&self.store, self.location.object()?, sink).await
    }

    /// If this path names a scheduled backup, the highest revision in the recent manifests of its siblings.
    pub async fn highest_sibling_revision(&self) -> Result<Option<i64>, Error> {
        series::highest_sibling_revision(&self.store, self.location.object()?).await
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
        archive.save(origin(1, 0), chunks(snapshot(512))).await.unwrap();
        let saved = archive.save(origin(2, 0), chunks(snapshot(1024))).await.unwrap();

        assert_eq!(keys(&store).await, ["été/50% db", "été/50% db.manifest.json"]);
        assert_eq!(Manifest::read(&store, "été/50% db.manifest.json").await.unwrap().unwrap(), saved.manifest);
        let mut file = Vec::new();
        assert_eq!(archive.download(&mut file).await.unwrap().sha256, saved.manifest.sha256);
        assert_eq!(file, snapshot(1024));
    }

    #[test]
    fn a_store_without_credentials_cannot_be_opened() {
        let endpoint = Some("http://127.0.0.1:1".to_owned());
        for provider in
            [Provider::S3 { endpoint: endpoint.clone(), force_path_style: true }, Provider::Azure { endpoint }]
        {
            let error = Archive::open(&provider, "b/k", &Access::default()).err().unwrap();
            assert_eq!(error.reason(), "SecretKeyMissing");
        }
    }
}
