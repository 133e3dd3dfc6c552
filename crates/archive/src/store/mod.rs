//! One bucket: its client, a deadline on every request, and errors that are safe to show.

mod ambient;
mod aws;
mod azure;
mod ca;
mod endpoint;
mod failure;
mod gcs;
pub(crate) mod list;
mod open;
mod oss;
mod target;
#[cfg(test)]
mod tests;
mod token;
mod unfinished;
mod versions;
mod wire;

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use backon::{ExponentialBuilder, Retryable};
use bytes::Bytes;
use http::Method;
use object_store::{
    GetOptions, GetResult, ObjectMeta, ObjectStore, ObjectStoreExt, PutMode, PutPayload, RetryConfig, UpdateVersion,
    client::{HttpClient, HttpRequestBody},
    list::PaginatedListStore,
    path::Path,
};

#[cfg(feature = "spec")]
pub(crate) use self::ca::KEY as CA_KEY;
pub use self::open::{Access, Provider, ServerSideEncryption};
use self::target::Api;
use crate::Error;

/// How long a small request, or the next chunk of a stream, may take.
pub(crate) const STALL: Duration = Duration::from_secs(30);
/// The deadline for a request that carries megabytes. It is longer because its progress cannot be observed.
pub(crate) const WRITE_DEADLINE: Duration = Duration::from_secs(120);

#[derive(Clone)]
pub(crate) struct Store {
    pub client: Arc<dyn ObjectStore>,
    /// Absent from a store in memory.
    remote: Option<Arc<Remote>>,
    bucket: String,
    secrets: Vec<String>,
}

/// What [`ObjectStore`] does not offer.
struct Remote {
    api: Api,
    http: HttpClient,
    bucket_url: String,
    pages: Arc<dyn PaginatedListStore>,
    /// Set once the store has shown that it has no conditional write.
    unconditional: AtomicBool,
}

impl Remote {
    async fn send(&self, method: Method, key: &str, query: &[(&str, &str)]) -> object_store::Result<Vec<u8>> {
        let url = format!("{}/{}?{}", self.bucket_url, wire::escape_path(key), wire::query(query));
        let attempt = || {
            let request = http::Request::builder().method(method.clone()).uri(url.trim_end_matches('?'));
            wire::send(&self.http, request.body(HttpRequestBody::empty()))
        };
        let RetryConfig { backoff, max_retries, .. } = target::retry();
        let pauses = ExponentialBuilder::new().with_min_delay(backoff.init_backoff).with_max_times(max_retries);
        attempt.retry(pauses.with_jitter()).when(failure::is_transient).await
    }
}

impl Store {
    pub fn new(client: Arc<dyn ObjectStore>, bucket: &str, secrets: Vec<String>) -> Self {
        Self { client, remote: None, bucket: bucket.to_owned(), secrets }
    }

    /// `<bucket>/<key>`, the form that specs and messages use.
    pub fn show(&self, key: &str) -> String {
        format!("{}/{key}", self.bucket)
    }

    /// `Path::from` would percent-encode the key, and so name another object than the user did.
    pub fn path(&self, key: &str) -> Result<Path, Error> {
        Path::parse(key).map_err(|_| Error::Path { path: self.show(key), problem: "is not a valid object key" })
    }

    pub async fn call<T>(
        &self,
        action: &'static str,
        key: &str,
        deadline: Duration,
        request: impl Future<Output = object_store::Result<T>>,
    ) -> Result<T, Error> {
        match tokio::time::timeout(deadline, request).await {
            Ok(result) => {
                result.map_err(|error| failure::classify(action, &self.bucket, self.show(key), &error, &self.secrets))
            }
            Err(_) => {
                let cause = format!("no answer within {} s", deadline.as_secs());
                Err(Error::Store { action, path: self.show(key), cause })
            }
        }
    }

    /// The deadline does not cover the body.
    pub async fn get(&self, key: &str, options: GetOptions) -> Result<GetResult, Error> {
        self.call("read", key, STALL, self.client.get_opts(&self.path(key)?, options)).await
    }

    /// Fails unless the object can be read. A HEAD would not tell a missing bucket from a missing object.
    pub async fn probe(&self, key: &str) -> Result<Option<String>, Error> {
        Ok(self.get(key, GetOptions::default()).await?.meta.e_tag)
    }

    /// `None` if the object, or its bucket, does not exist.
    pub async fn head(&self, key: &str) -> Result<Option<ObjectMeta>, Error> {
        match self.meta(key).await {
            Ok(meta) => Ok(Some(meta)),
            Err(Error::MissingObject { .. }) => Ok(None),
            Err(error) => Err(error),
        }
    }

    /// Writes a small object, whatever the key holds.
    pub async fn put(&self, key: &str, content: impl Into<PutPayload>) -> Result<(), Error> {
        let content = content.into();
        self.call("write", key, deadline_for(&content), self.client.put(&self.path(key)?, content)).await.map(drop)
    }

    /// Like [`head`](Self::head), for an object that must exist.
    pub async fn meta(&self, key: &str) -> Result<ObjectMeta, Error> {
        self.call("read", key, STALL, self.client.head(&self.path(key)?)).await
    }

    pub async fn check_unchanged(&self, key: &str, before: &ObjectMeta) -> Result<(), Error> {
        if self.meta(key).await? == *before { Ok(()) } else { Err(Error::Changed { path: self.show(key) }) }
    }

    /// Writes only if the object is still as `before` describes it, and returns its new ETag.
    ///
    /// On a store without a conditional write, a change between the last look and the write is undone.
    pub async fn replace(&self, key: &str, content: Bytes, before: &ObjectMeta) -> Result<Option<String>, Error> {
        use object_store::Error::{NotFound, NotImplemented, Precondition};
        let (path, content) = (self.path(key)?, PutPayload::from(content));
        let put = |mode: PutMode| self.client.put_opts(&path, content.clone(), mode.into());
        // Some stores accept the condition and ignore it.
        self.check_unchanged(key, before).await?;
        if before.e_tag.is_some() {
            let version = UpdateVersion { e_tag: before.e_tag.clone(), version: before.version.clone() };
            let write = async {
                match put(PutMode::Update(version)).await {
                    Err(Precondition { .. } | NotFound { .. } | NotImplemented { .. }) => Ok(None),
                    Err(error) if lacks_condition(&error) => Ok(None),
                    outcome => outcome.map(Some),
                }
            };
            if let Some(written) = self.call("write", key, deadline_for(&content), write).await? {
                return Ok(written.e_tag);
            }
            // If the object is the same, the store has refused the condition itself.
            self.check_unchanged(key, before).await?;
        }
        Ok(self.call("write", key, deadline_for(&content), put(PutMode::Overwrite)).await?.e_tag)
    }

    /// Writes only if the key is free, and returns whether it was.
    ///
    /// On a store without a conditional write, two writers at once can both succeed, as can one that may not read.
    /// If the answer to a write is lost, `false` may refer to this call's own object.
    pub async fn create(&self, key: &str, content: impl Into<Bytes>) -> Result<bool, Error> {
        // Some stores accept the condition and ignore it, as OSS does in a bucket with versions.
        match self.meta(key).await {
            Ok(_) => return Ok(false),
            Err(Error::MissingObject { .. } | Error::Denied { .. }) => {}
            Err(error) => return Err(error),
        }
        self.create_unseen(key, content.into().into()).await
    }

    /// Like [`create`](Self::create), in one request. A store that lacks or ignores the condition replaces the object.
    pub async fn create_unseen(&self, key: &str, content: PutPayload) -> Result<bool, Error> {
        let path = self.path(key)?;
        let deadline = deadline_for(&content);
        let put = |mode: PutMode| self.client.put_opts(&path, content.clone(), mode.into());
        let dialect = self.remote.as_ref().filter(|remote| remote.api == Api::S3);
        let write = async {
            if !dialect.is_some_and(|remote| remote.unconditional.load(Ordering::Relaxed)) {
                match put(PutMode::Create).await {
                    Ok(_) => return Ok(true),
                    Err(error) if is_taken(&error) => return Ok(false),
                    Err(error) if dialect.is_some() && lacks_condition(&error) => {}
                    Err(error) => return Err(error),
                }
            }
            put(PutMode::Overwrite).await?;
            dialect.inspect(|remote| remote.unconditional.store(true, Ordering::Relaxed));
            Ok(true)
        };
        self.call("write", key, deadline, write).await
    }

    /// Deleting what is already gone succeeds.
    pub async fn delete(&self, key: &str) -> Result<(), Error> {
        let path = self.path(key)?;
        let delete = async {
            match &self.remote {
                // object_store sends Azure a batch, whose answer loses the reason for a refusal.
                Some(remote) if remote.api == Api::Azure => remote.send(Method::DELETE, key, &[]).await.map(drop),
                _ => self.client.delete(&path).await,
            }
        };
        match self.call("delete", key, STALL, delete).await {
            Err(Error::MissingObject { .. }) => Ok(()),
            other => other,
        }
    }
}

fn deadline_for(content: &PutPayload) -> Duration {
    if content.content_length() > 64 << 10 { WRITE_DEADLINE } else { STALL }
}

/// object_store reads every 409 as "exists", though some mean "try again".
fn is_taken(error: &object_store::Error) -> bool {
    let cause = failure::describe(error, &[]);
    matches!(error, object_store::Error::AlreadyExists { .. } | object_store::Error::Precondition { .. })
        && !["ConditionalRequestConflict", "OperationAborted", "BeingDeleted"].iter().any(|code| cause.contains(code))
}

/// Whether the store lacks conditional writes. S3 dialects use different codes, so any 400 counts unless it is about
/// the transfer.
fn lacks_condition(error: &object_store::Error) -> bool {
    let cause = failure::describe(error, &[]);
    let in_transit = ["BadDigest", "InvalidDigest", "IncompleteBody", "RequestTimeout"];
    cause.starts_with("501") || (cause.starts_with("400") && !in_transit.iter().any(|code| cause.contains(code)))
}
