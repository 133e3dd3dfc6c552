//! From a provider and its Secrets to a client.

use std::sync::Arc;

use object_store::{
    ObjectStore, StaticCredentialProvider,
    aws::{AmazonS3Builder, AwsCredential},
    azure::{AzureCredential, MicrosoftAzureBuilder},
    gcp::{GcpCredential, GoogleCloudStorageBuilder},
    list::PaginatedListStore,
};

use super::{
    Remote, Store,
    ambient::Ambient,
    aws, azure, ca, endpoint, gcs, oss,
    target::{Api, Given, Target, retry},
    wire::{self, Connected},
};
use crate::{Error, SecretData};

/// The kind of store and how to address it.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Provider {
    /// S3 or a dialect of it. The Secret holds the AWS shared files `credentials` and `config`.
    S3 { endpoint: Option<String>, force_path_style: bool, encryption: Option<ServerSideEncryption> },
    /// Azure Blob. The Secret holds `storage-account`, `storage-key` and optionally `cloud`.
    Azure { endpoint: Option<String> },
    /// Google Cloud Storage. The Secret holds `access-token` or `credentials.json`.
    Gcs { endpoint: Option<String> },
    /// Alibaba Cloud OSS. The Secret holds `accessKeyID` and `accessKeySecret`.
    /// With `custom_domain`, the endpoint is the bucket's own address.
    Oss { endpoint: Option<String>, custom_domain: bool },
}

/// What each write asks S3 to encrypt the object with.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ServerSideEncryption {
    /// As in the header `x-amz-server-side-encryption`.
    pub algorithm: &'static str,
    pub key_id: Option<String>,
}

impl ServerSideEncryption {
    fn key_id(&self) -> Result<Option<&str>, Error> {
        let refuse = |problem| Err(Error::Setting { field: "serverSideEncryption.keyID", problem });
        match self.key_id.as_deref().map(str::trim).filter(|id| !id.is_empty()) {
            Some(_) if !self.algorithm.starts_with("aws:kms") => refuse("needs the type aws:kms or aws:kms:dsse"),
            Some(id) if !id.chars().all(|c| c.is_ascii_graphic()) => refuse("must be a key's ID, alias or ARN"),
            id => Ok(id),
        }
    }
}

/// What a store is opened with.
#[derive(Default)]
pub struct Access {
    /// The content of the Secret with the credentials.
    pub secret: Option<SecretData>,
    /// The content of the Secret with `ca.crt`.
    pub ca: Option<SecretData>,
    /// Whether the process's own cloud identity may stand in for missing credentials.
    pub ambient: bool,
}

impl Store {
    pub fn open(provider: &Provider, bucket: &str, access: &Access) -> Result<Self, Error> {
        Self::open_as(provider, bucket, access, access.ambient.then(Ambient::of_process).as_ref())
    }

    pub(super) fn open_as(
        provider: &Provider,
        bucket: &str,
        access: &Access,
        ambient: Option<&Ambient>,
    ) -> Result<Self, Error> {
        let (Provider::S3 { endpoint, .. }
        | Provider::Azure { endpoint }
        | Provider::Gcs { endpoint }
        | Provider::Oss { endpoint, .. }) = provider;
        let roots = access.ca.as_ref().map(ca::read).transpose()?;
        let endpoint = endpoint::parse(endpoint.as_deref())?;
        if let Some(url) = &endpoint {
            endpoint::refuse_link_local(url)?;
            endpoint::refuse_bucket(url, bucket, matches!(provider, Provider::Azure { .. }))?;
        }
        let given = Given { bucket, endpoint, secret: access.secret.as_ref(), private_ca: roots.is_some(), ambient };
        let Target { api, bucket_url, signer, secrets } = match provider {
            Provider::S3 { force_path_style, .. } => aws::target(&given, *force_path_style),
            Provider::Azure { .. } => azure::target(&given),
            Provider::Gcs { .. } => gcs::target(&given),
            Provider::Oss { custom_domain, .. } => oss::target(&given, *custom_domain),
        }?;
        if roots.is_some() && bucket_url.starts_with("http://") {
            return Err(Error::Endpoint { problem: "must be HTTPS when caSecret is set".to_owned() });
        }
        let http = wire::signing(wire::store_client(roots), signer);
        let encryption = match provider {
            Provider::S3 { encryption: Some(encryption), .. } => Some((encryption.algorithm, encryption.key_id()?)),
            _ => None,
        };
        let (client, pages) = clients(api, &bucket_url, bucket, encryption, Connected(http.clone()))
            .map_err(|error| wire::unusable(&error))?;
        let remote = Remote { api, http, bucket_url, pages, unconditional: false.into() };
        Ok(Self { remote: Some(Arc::new(remote)), ..Self::new(client, bucket, secrets) })
    }
}

type Clients = (Arc<dyn ObjectStore>, Arc<dyn PaginatedListStore>);

/// Our HTTP client signs the requests. Blank credentials stop object_store from looking for its own at the cloud's
/// metadata address.
fn clients(
    api: Api,
    bucket_url: &str,
    bucket: &str,
    encryption: Option<(&str, Option<&str>)>,
    wire: Connected,
) -> object_store::Result<Clients> {
    fn both(store: impl ObjectStore + PaginatedListStore) -> Clients {
        let store = Arc::new(store);
        (store.clone(), store)
    }
    fn blank<T>(credential: T) -> Arc<StaticCredentialProvider<T>> {
        Arc::new(StaticCredentialProvider::new(credential))
    }
    let service_url = bucket_url.rsplit_once('/').map_or(bucket_url, |(service, _)| service);
    let mut s3 = AmazonS3Builder::new();
    if let Some((algorithm, key_id)) = encryption {
        s3 = s3.with_config("aws_server_side_encryption".parse()?, algorithm);
        if let Some(key_id) = key_id {
            s3 = s3.with_config("aws_sse_kms_key_id".parse()?, key_id);
        }
    }
    match api {
        Api::S3 => s3
            .with_bucket_name(bucket)
            .with_endpoint(bucket_url)
            // This makes object_store use the endpoint as it is, without appending the bucket.
            .with_virtual_hosted_style_request(true)
            .with_credentials(blank(AwsCredential { key_id: String::new(), secret_key: String::new(), token: None }))
            .with_skip_signature(true)
            .with_http_connector(wire)
            .with_retry(retry())
            // Not every S3 dialect has DeleteObjects, and it hides a refusal inside a 200.
            .with_disable_bulk_delete(true)
            .build()
            .map(both),
        Api::Azure => MicrosoftAzureBuilder::new()
            .with_container_name(bucket)
            .with_endpoint(service_url.to_owned())
            .with_account("")
            .with_credentials(blank(AzureCredential::BearerToken(String::new())))
            .with_skip_signature(true)
            .with_http_connector(wire)
            .with_retry(retry())
            .build()
            .map(both),
        Api::Gcs => GoogleCloudStorageBuilder::new()
            .with_bucket_name(bucket)
            .with_base_url(service_url)
            .with_credentials(blank(GcpCredential { bearer: String::new() }))
            .with_skip_signature(true)
            .with_http_connector(wire)
            .with_retry(retry())
            .build()
            .map(both),
    }
}
