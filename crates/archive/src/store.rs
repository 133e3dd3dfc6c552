//! One bucket: its client, a deadline on every request, and errors that are safe to show.

use std::{sync::Arc, time::Duration};

use futures::{StreamExt, TryStreamExt};
use object_store::{ClientOptions, GetOptions, ObjectStore, ObjectStoreExt, RetryConfig, path::Path};

use crate::{Error, SecretData, aws, azure, endpoint};

/// How long a small request, or the next chunk of a stream, may take.
pub(crate) const STALL: Duration = Duration::from_secs(30);

/// The kind of store and how to address it.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Provider {
    /// S3 or a dialect of it. The Secret holds the AWS shared files `credentials` and `config`.
    S3 { endpoint: Option<String>, force_path_style: bool },
    /// Azure Blob. The Secret holds `storage-account`, `storage-key` and optionally `cloud`.
    Azure { endpoint: Option<String> },
}

#[derive(Clone)]
pub(crate) struct Store {
    pub client: Arc<dyn ObjectStore>,
    bucket: String,
    secrets: Vec<String>,
}

impl Store {
    pub fn open(provider: &Provider, bucket: &str, secret: &SecretData) -> Result<Self, Error> {
        install_tls_provider();
        // Callers retry with their own back-off and show the cause meanwhile, so give up early here.
        let retry = RetryConfig { max_retries: 3, retry_timeout: STALL, ..RetryConfig::default() };
        // The default timeout covers a whole body, which would cap the size of a download.
        let options = ClientOptions::new().with_timeout_disabled().with_allow_http(true);
        let (client, secrets) = match provider {
            Provider::S3 { endpoint, force_path_style } => {
                let profile = aws::Profile::read(secret)?;
                let secrets = profile.secrets();
                let builder = profile.builder(bucket, endpoint::parse(endpoint.as_deref())?, *force_path_style)?;
                (builder.with_retry(retry).with_client_options(options).build().map(shared), secrets)
            }
            Provider::Azure { endpoint } => {
                let account = azure::Account::read(secret, endpoint::parse(endpoint.as_deref())?)?;
                let secrets = account.secrets();
                (account.builder(bucket).with_retry(retry).with_client_options(options).build().map(shared), secrets)
            }
        };
        let client = client.map_err(|error| Error::Store {
            action: "set up a client for",
            path: bucket.to_owned(),
            cause: describe(&error, &secrets),
        })?;
        Ok(Self::new(client, bucket, secrets))
    }

    pub fn new(client: Arc<dyn ObjectStore>, bucket: &str, secrets: Vec<String>) -> Self {
        Self { client, bucket: bucket.to_owned(), secrets }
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
            Ok(result) => result.map_err(|error| self.classify(action, key, &error)),
            Err(_) => {
                let cause = format!("no answer within {} s", deadline.as_secs());
                Err(Error::Store { action, path: self.show(key), cause })
            }
        }
    }

    /// Fails unless the object can be read. A HEAD would not tell a missing bucket from a missing object.
    pub async fn probe(&self, key: &str) -> Result<Option<String>, Error> {
        let response =
            self.call("read", key, STALL, self.client.get_opts(&self.path(key)?, GetOptions::default())).await?;
        Ok(response.meta.e_tag)
    }

    /// Deleting what is already gone succeeds.
    pub async fn delete(&self, key: &str) -> Result<(), Error> {
        match self.call("delete", key, STALL, self.client.delete(&self.path(key)?)).await {
            Err(Error::MissingObject { .. }) => Ok(()),
            other => other,
        }
    }

    /// Every key below `folder`, in order.
    pub async fn list(&self, folder: &str) -> Result<Vec<String>, Error> {
        let mut listing = self.client.list(Some(&self.path(folder)?)).map_ok(|meta| String::from(meta.location));
        let mut keys = Vec::new();
        while let Some(key) = self.call("list", folder, STALL, async { listing.next().await.transpose() }).await? {
            keys.push(key);
        }
        keys.sort();
        Ok(keys)
    }

    fn classify(&self, action: &'static str, key: &str, error: &object_store::Error) -> Error {
        use object_store::Error::{NotFound, PermissionDenied, Unauthenticated};
        let (path, cause) = (self.show(key), describe(error, &self.secrets));
        // Listings and batch deletes report every status as `Generic`, so the text has to be read too.
        if cause.contains("NoSuchBucket") || cause.contains("ContainerNotFound") {
            Error::MissingBucket { bucket: self.bucket.clone() }
        } else if matches!(error, NotFound { .. }) && matches!(action, "read" | "delete") {
            Error::MissingObject { path }
        } else if matches!(error, PermissionDenied { .. } | Unauthenticated { .. }) || cause.starts_with("403") {
            Error::Denied { action, path, cause }
        } else {
            Error::Store { action, path, cause }
        }
    }
}

fn shared(store: impl ObjectStore) -> Arc<dyn ObjectStore> {
    Arc::new(store)
}

/// reqwest panics without a process-wide provider. One that is already installed stays.
#[allow(deprecated, reason = "ring lacks post-quantum key exchange, but builds with a C compiler alone")]
fn install_tls_provider() {
    let _ = rustls::crypto::ring::default_provider().install_default();
}

/// The root cause in one line. A response's body is never passed on whole: on a bad signature S3 echoes the
/// request, session token included.
fn describe(error: &(dyn std::error::Error + 'static), secrets: &[String]) -> String {
    let root = std::iter::successors(Some(error), |error| error.source()).last().unwrap_or(error).to_string();
    let summary = root.split_once("status code: ").map_or(root.as_str(), |(_, response)| response);
    let head = summary.split('<').next().unwrap_or_default().trim_end_matches([':', ' ', '\u{feff}']);
    let element = |name: &str| root.split_once(&format!("<{name}>"))?.1.split('<').next();
    let parts = [Some(head), element("Code"), element("Message")];
    let line = parts.into_iter().flatten().filter_map(|part| part.lines().next()).collect::<Vec<_>>().join(": ");
    secrets.iter().fold(line, |line, secret| line.replace(secret, "[redacted]")).chars().take(300).collect()
}

#[cfg(test)]
mod tests {
    use axum::http::StatusCode;

    use super::*;
    use crate::testing::{s3_at, serve};

    async fn answering(status: StatusCode, body: &'static str) -> Store {
        s3_at(&serve(axum::Router::new().fallback(move || async move { (status, body) })).await)
    }

    #[tokio::test]
    async fn a_missing_bucket_is_told_from_a_missing_object() {
        let store = answering(StatusCode::NOT_FOUND, "<Error><Code>NoSuchBucket</Code></Error>").await;
        assert_eq!(store.probe("k").await.unwrap_err().to_string(), "bucket or container \"bucket\" does not exist");
        assert_eq!(store.list("k").await.unwrap_err().reason(), "BucketNotFound");
        let store = answering(StatusCode::NOT_FOUND, "<Error><Code>NoSuchKey</Code></Error>").await;
        assert_eq!(store.probe("k").await.unwrap_err().to_string(), "object \"bucket/k\" does not exist");
    }

    #[tokio::test]
    async fn a_refusal_does_not_repeat_the_credentials() {
        let body = "<?xml?><Error><Code>SignatureDoesNotMatch</Code><Message>Bad key secret-key.\nTime:1</Message>\
                    <CanonicalRequest>x-amz-security-token:session-token</CanonicalRequest></Error>";
        let store = answering(StatusCode::FORBIDDEN, body).await;
        assert_eq!(
            store.probe("k").await.unwrap_err().to_string(),
            "the store refused to read \"bucket/k\": 403 Forbidden: SignatureDoesNotMatch: Bad key [redacted]."
        );
        assert_eq!(store.list("k").await.unwrap_err().reason(), "AccessDenied");
    }

    #[tokio::test(start_paused = true)]
    async fn a_silent_store_runs_into_the_deadline() {
        let store = crate::testing::memory();
        let error = store.call("read", "k", STALL, std::future::pending::<object_store::Result<()>>()).await;
        assert_eq!(error.unwrap_err().to_string(), "could not read \"bucket/k\": no answer within 30 s");
    }
}
