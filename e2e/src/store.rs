//! Buckets in the testbed's MinIO and Azurite.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use anyhow::{Result, ensure};
use bytes::Bytes;
use futures::TryStreamExt;
use http_body_util::BodyExt;
use object_store::{
    ClientOptions, ObjectStore, ObjectStoreExt,
    aws::{AmazonS3Builder, AwsAuthorizer, AwsCredential},
    azure::{AzureAccessKey, AzureAuthorizer, AzureCredential, MicrosoftAzureBuilder},
    client::{
        HttpClient, HttpConnector, HttpError, HttpErrorKind, HttpRequest, HttpRequestBody, HttpResponse,
        HttpResponseBody, HttpService,
    },
    path::Path,
};
use serde_json::{Value, json};

use crate::{Namespace, stock};

// As `testbed/hub.sh` starts MinIO.
const S3_USER: &str = "testbed";
const S3_PASSWORD: &str = "testbed-secret";
/// Only the proxy can resolve this name of MinIO.
const BEHIND_PROXY: &str = "http://store.outside.test:9000";
const REGION: &str = "us-east-1";
// The account that every Azurite has; the key is published.
const AZURE_ACCOUNT: &str = "devstoreaccount1";
const AZURE_KEY: &str = "Eby8vdM02xNOcqFlqUwJPLlmEtlCDXJ1OUzFT50uSRZ6IFsuFq2UVErCz4I6tq/K1SZFPTOtr/KBHBeksoGMGw==";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Store {
    S3,
    Azure,
}

/// object_store's own client needs a TLS library that nothing else here uses.
#[derive(Clone, Debug)]
struct Plain(reqwest::Client);

impl Plain {
    fn new() -> Self {
        Self(reqwest::Client::new())
    }
}

impl HttpConnector for Plain {
    fn connect(&self, _: &ClientOptions) -> object_store::Result<HttpClient> {
        Ok(HttpClient::new(self.clone()))
    }
}

#[async_trait::async_trait]
impl HttpService for Plain {
    async fn call(&self, request: HttpRequest) -> Result<HttpResponse, HttpError> {
        let failed = |error: reqwest::Error| HttpError::new(HttpErrorKind::Request, error);
        let mut request = reqwest::Request::try_from(request.map(reqwest::Body::wrap)).map_err(failed)?;
        *request.timeout_mut() = Some(Duration::from_secs(30));
        let response = http::Response::from(self.0.execute(request).await.map_err(failed)?);
        Ok(response.map(|body| HttpResponseBody::new(body.map_err(failed))))
    }
}

/// A bucket or container, and the name of the Secret that opens it.
#[derive(Clone)]
pub struct Bucket {
    pub store: Store,
    pub name: String,
    pub secret: String,
    pub endpoint: String,
    /// Direct access, for what the methods here do not cover.
    pub objects: Arc<dyn ObjectStore>,
    namespace: Namespace,
    is_behind_proxy: bool,
}

impl Namespace {
    /// Creates a bucket named after the namespace, and its Secret.
    pub async fn bucket(&self, store: Store) -> Result<Bucket> {
        let bucket = Bucket::named(self, store, &self.name)?;
        bucket.create().await?;
        bucket.create_secret().await?;
        Ok(bucket)
    }
}

impl Bucket {
    /// Creates neither the bucket nor its Secret, for tests of their absence.
    pub fn named(namespace: &Namespace, store: Store, name: &str) -> Result<Self> {
        // Keys are always given: without them object_store would ask the cloud's metadata address.
        let (secret, endpoint, objects): (_, _, Arc<dyn ObjectStore>) = match store {
            Store::S3 => {
                let endpoint = namespace.testbed.url(9000);
                let builder = AmazonS3Builder::new().with_access_key_id(S3_USER).with_secret_access_key(S3_PASSWORD);
                let builder = builder.with_endpoint(&endpoint).with_http_connector(Plain::new()).with_bucket_name(name);
                ("s3", endpoint, Arc::new(builder.build()?))
            }
            Store::Azure => {
                let endpoint = format!("{}/{AZURE_ACCOUNT}", namespace.testbed.url(10000));
                let builder = MicrosoftAzureBuilder::new().with_account(AZURE_ACCOUNT).with_access_key(AZURE_KEY);
                let builder =
                    builder.with_endpoint(endpoint.clone()).with_http_connector(Plain::new()).with_container_name(name);
                ("abs", endpoint, Arc::new(builder.build()?))
            }
        };
        Ok(Self {
            store,
            name: name.into(),
            secret: secret.into(),
            endpoint,
            objects,
            namespace: namespace.clone(),
            is_behind_proxy: false,
        })
    }

    /// An S3 bucket is versioned, so each delete leaves a marker.
    pub async fn create(&self) -> Result<()> {
        if self.store == Store::Azure {
            return self.send(reqwest::Method::PUT, "?restype=container", "").await.map(drop);
        }
        self.send(reqwest::Method::PUT, "", "").await?;
        let versioned = "<VersioningConfiguration><Status>Enabled</Status></VersioningConfiguration>";
        self.send(reqwest::Method::PUT, "?versioning=", versioned).await.map(drop)
    }

    /// The same S3 bucket, with specs that reach it only through the proxy of `values.yaml`.
    pub fn behind_proxy(self) -> Self {
        Self { is_behind_proxy: true, ..self }
    }

    /// How many delete markers this S3 bucket has, among its first 1,000 versions.
    pub async fn delete_markers(&self) -> Result<usize> {
        Ok(self.send(reqwest::Method::GET, "?versions=", "").await?.matches("<DeleteMarker>").count())
    }

    /// How many multipart uploads to this S3 bucket are neither completed nor aborted. Only plain keys count.
    pub async fn unfinished(&self) -> Result<usize> {
        // Without a key, MinIO lists those of every bucket.
        let all = self.send(reqwest::Method::GET, "?uploads=", "").await?;
        let keys: BTreeSet<_> = all.split("<Key>").skip(1).filter_map(|rest| rest.split('<').next()).collect();
        let mut count = 0;
        for key in
            keys.into_iter().filter(|key| key.bytes().all(|c| c.is_ascii_alphanumeric() || b"-_.:/".contains(&c)))
        {
            count += self
                .send(reqwest::Method::GET, &format!("?prefix={key}&uploads="), "")
                .await?
                .matches("<Upload>")
                .count();
        }
        Ok(count)
    }

    /// A request to the bucket itself.
    async fn send(&self, method: reqwest::Method, query: &str, body: &str) -> Result<String> {
        let mut request = HttpRequest::new(HttpRequestBody::from(body.to_owned()));
        *request.method_mut() = method;
        request.headers_mut().insert(reqwest::header::CONTENT_LENGTH, body.len().into());
        let url = format!("{}/{}{query}", self.endpoint, self.name);
        *request.uri_mut() = url.parse()?;
        match self.store {
            Store::S3 => {
                let key = AwsCredential { key_id: S3_USER.into(), secret_key: S3_PASSWORD.into(), token: None };
                AwsAuthorizer::new(&key, "s3", REGION).try_authorize(&mut request, None)?;
            }
            Store::Azure => {
                let key = AzureCredential::AccessKey(AzureAccessKey::try_new(AZURE_KEY)?);
                AzureAuthorizer::new(&key, AZURE_ACCOUNT).try_authorize(&mut request)?;
            }
        }
        let response = Plain::new().call(request).await?;
        let (status, body) = (response.status(), response.into_body().bytes().await?);
        let body = String::from_utf8_lossy(&body).into_owned();
        ensure!(status.is_success(), "{url}: {status}: {body}");
        Ok(body)
    }

    /// The endpoint with MinIO's keys, as `mc` takes it in `MC_HOST_<alias>`.
    pub fn mc_host(&self) -> String {
        self.endpoint.replace("://", &format!("://{S3_USER}:{S3_PASSWORD}@"))
    }

    /// Buckets outlive their test, so one with large objects should end with this.
    pub async fn empty(&self) -> Result<()> {
        if self.store == Store::S3 {
            let (host, bucket) = (format!("MC_HOST_store={}", self.mc_host()), format!("store/{}", self.name));
            let config = format!("MC_CONFIG_DIR={}", self.namespace.testbed.state.join("mc").display());
            return stock("env", &[&host, &config, "mc", "rm", "--recursive", "--force", "--versions", &bucket])
                .await
                .map(drop);
        }
        for key in self.keys().await? {
            self.objects.delete(&Path::parse(key)?).await?;
        }
        Ok(())
    }

    pub async fn create_secret(&self) -> Result<()> {
        let credentials = format!("[default]\naws_access_key_id = {S3_USER}\naws_secret_access_key = {S3_PASSWORD}\n");
        let config = format!("[default]\nregion = {REGION}\n");
        let data = match self.store {
            Store::S3 => [("credentials", credentials.as_str()), ("config", &config)],
            Store::Azure => [("storage-account", AZURE_ACCOUNT), ("storage-key", AZURE_KEY)],
        };
        self.namespace.secret(&self.secret, &data).await
    }

    /// The spec of an EtcdBackup of these endpoints to `key`.
    pub fn backup_spec(&self, key: &str, endpoints: &[String]) -> Value {
        let (kind, field, location) = self.location(key);
        json!({"etcdEndpoints": endpoints, "storageType": kind, field: location})
    }

    /// The spec of an EtcdRestore of `key` into a cluster.
    pub fn restore_spec(&self, key: &str, cluster: &str) -> Value {
        let (kind, field, location) = self.location(key);
        json!({"etcdCluster": {"name": cluster}, "backupStorageType": kind, field: location})
    }

    fn location(&self, key: &str) -> (&str, &str, Value) {
        let (path, secret) = (format!("{}/{key}", self.name), &self.secret);
        let endpoint = if self.is_behind_proxy { BEHIND_PROXY } else { &self.endpoint };
        match self.store {
            Store::S3 => {
                ("S3", "s3", json!({"path": path, "awsSecret": secret, "endpoint": endpoint, "forcePathStyle": true}))
            }
            Store::Azure => ("ABS", "abs", json!({"path": path, "absSecret": secret, "endpoint": endpoint})),
        }
    }

    /// Every key in the bucket, sorted.
    pub async fn keys(&self) -> Result<Vec<String>> {
        let mut keys: Vec<_> = self.objects.list(None).map_ok(|meta| meta.location.to_string()).try_collect().await?;
        keys.sort();
        Ok(keys)
    }

    pub async fn read(&self, key: &str) -> Result<Bytes> {
        Ok(self.objects.get(&Path::parse(key)?).await?.bytes().await?)
    }

    pub async fn write(&self, key: &str, content: impl Into<Bytes>) -> Result<()> {
        self.objects.put(&Path::parse(key)?, content.into().into()).await?;
        Ok(())
    }
}
