//! A read-only view of a versioned S3 bucket that looks behind its delete markers.

use std::{fmt, sync::Arc};

use async_trait::async_trait;
use futures::{
    StreamExt,
    stream::{self, BoxStream},
};
use http::Method;
use jiff::Timestamp;
use object_store::{
    CopyOptions, GetOptions, GetResult, ListResult, MultipartUpload, ObjectMeta, ObjectStore, PutMultipartOptions,
    PutOptions, PutPayload, PutResult, Result,
    list::{PaginatedListOptions, PaginatedListResult, PaginatedListStore},
    path::Path,
};
use serde::{Deserialize, Serialize};

use super::{Api, Remote, Store, wire::BoxError};
use crate::Error;

/// An object that was deleted or written again many times has its wanted version further down.
const FIRST_LOOK: usize = 8;

impl Store {
    /// Shows each object as it was last written, or last written before a time, whether or not it was deleted since.
    pub fn including_deleted(self, before: Option<Timestamp>) -> Result<Self, Error> {
        let Some(remote) = self.remote.clone().filter(|remote| remote.api == Api::S3) else {
            return Err(Error::Setting { field: "reading deleted objects", problem: "needs a versioned S3 bucket" });
        };
        let (api, http, bucket_url) = (remote.api, remote.http.clone(), remote.bucket_url.clone());
        let versions = Arc::new(Versions { client: self.client.clone(), remote, before });
        let remote = Remote { api, http, bucket_url, pages: versions.clone(), unconditional: false.into() };
        Ok(Self { client: versions, remote: Some(Arc::new(remote)), ..self })
    }
}

struct Versions {
    client: Arc<dyn ObjectStore>,
    remote: Arc<Remote>,
    before: Option<Timestamp>,
}

/// Versions and delete markers come mixed, by key and then newest first.
#[derive(Deserialize)]
struct Page {
    #[serde(rename = "$value", default)]
    elements: Vec<Element>,
}

#[derive(Deserialize)]
enum Element {
    Version(Version),
    CommonPrefixes {
        #[serde(rename = "Prefix")]
        prefix: String,
    },
    IsTruncated(bool),
    NextKeyMarker(String),
    NextVersionIdMarker(String),
    #[serde(other)]
    Other,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Version {
    key: String,
    version_id: String,
    last_modified: Timestamp,
    size: u64,
}

/// Where the next page begins.
#[derive(Default, Serialize, Deserialize)]
struct Token {
    key: String,
    version: String,
    /// The last key that was given out. Its older versions may follow on the next page.
    given: String,
}

fn failed(source: impl Into<BoxError>) -> object_store::Error {
    object_store::Error::Generic { store: "S3", source: source.into() }
}

fn read_only() -> object_store::Error {
    failed("a view of deleted objects can only be read")
}

#[async_trait]
impl PaginatedListStore for Versions {
    async fn list_paginated(&self, prefix: Option<&str>, options: PaginatedListOptions) -> Result<PaginatedListResult> {
        let from = match options.page_token {
            Some(token) => serde_json::from_str(&token).map_err(failed)?,
            None => Token { key: options.offset.unwrap_or_default(), ..Token::default() },
        };
        let most = options.max_keys.map(|most| most.to_string()).unwrap_or_default();
        let mut query = vec![
            ("delimiter", options.delimiter.as_deref().unwrap_or_default()),
            ("key-marker", &from.key),
            ("max-keys", &most),
            ("prefix", prefix.unwrap_or_default()),
            ("version-id-marker", &from.version),
        ];
        query.retain(|(_, value)| !value.is_empty());
        query.push(("versions", ""));
        let xml = self.remote.send(Method::GET, "", &query).await?;
        let page: Page = quick_xml::de::from_reader(xml.as_slice()).map_err(failed)?;

        let mut result =
            ListResult { common_prefixes: Vec::new(), objects: Vec::new(), extensions: Default::default() };
        let (mut next, mut is_truncated) = (Token { given: from.given, ..Token::default() }, false);
        for element in page.elements {
            match element {
                Element::Version(Version { key, version_id, last_modified, size })
                    if key != next.given && self.before.is_none_or(|before| last_modified < before) =>
                {
                    let last_modified = std::time::SystemTime::from(last_modified).into();
                    // No backup has a key that is not a valid path.
                    result.objects.extend(Path::parse(&key).ok().map(|location| ObjectMeta {
                        location,
                        last_modified,
                        size,
                        e_tag: None,
                        version: Some(version_id),
                    }));
                    next.given = key;
                }
                Element::CommonPrefixes { prefix } => result.common_prefixes.extend(Path::parse(prefix).ok()),
                Element::IsTruncated(is) => is_truncated = is,
                Element::NextKeyMarker(key) => next.key = key,
                Element::NextVersionIdMarker(version) => next.version = version,
                Element::Version(_) | Element::Other => {}
            }
        }
        let page_token = is_truncated.then(|| serde_json::to_string(&next)).transpose().map_err(failed)?;
        Ok(PaginatedListResult { result, page_token })
    }
}

#[async_trait]
impl ObjectStore for Versions {
    /// The caller's deadline ends a store's endless pages.
    async fn get_opts(&self, location: &Path, options: GetOptions) -> Result<GetResult> {
        let mut listing = PaginatedListOptions { max_keys: Some(FIRST_LOOK), ..PaginatedListOptions::default() };
        // A key sorts before all others that start with it.
        let first = loop {
            let page = self.list_paginated(Some(location.as_ref()), listing).await?;
            match (page.result.objects.into_iter().next(), page.page_token) {
                (None, page_token @ Some(_)) => listing = PaginatedListOptions { page_token, ..Default::default() },
                (first, _) => break first,
            }
        };
        match first.filter(|first| first.location == *location) {
            Some(ObjectMeta { version, .. }) => self.client.get_opts(location, GetOptions { version, ..options }).await,
            None => {
                Err(object_store::Error::NotFound { path: location.to_string(), source: "it has no version".into() })
            }
        }
    }

    // A remote store is listed by its pages.
    fn list(&self, _: Option<&Path>) -> BoxStream<'static, Result<ObjectMeta>> {
        stream::iter([Err(failed("versions are listed by pages"))]).boxed()
    }

    async fn list_with_delimiter(&self, _: Option<&Path>) -> Result<ListResult> {
        Err(failed("versions are listed by pages"))
    }

    async fn put_opts(&self, _: &Path, _: PutPayload, _: PutOptions) -> Result<PutResult> {
        Err(read_only())
    }

    async fn put_multipart_opts(&self, _: &Path, _: PutMultipartOptions) -> Result<Box<dyn MultipartUpload>> {
        Err(read_only())
    }

    fn delete_stream(&self, locations: BoxStream<'static, Result<Path>>) -> BoxStream<'static, Result<Path>> {
        locations.map(|_| Err(read_only())).boxed()
    }

    async fn copy_opts(&self, _: &Path, _: &Path, _: CopyOptions) -> Result<()> {
        Err(read_only())
    }
}

impl fmt::Debug for Versions {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Versions")
    }
}

impl fmt::Display for Versions {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(self, f)
    }
}
