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
    S3 { endpoint: Option<String>, force_path_style: bool },
    /// Azure Blob. The Secret holds `storage-account`, `storage-key` and optionally `cloud`.
    Azure { endpoint: Option<String> },
    /// Google Cloud Storage. The Secret holds `access-token` or `credentials.json`.
    Gcs { endpoint: Option<String> },
    /// Alibaba Cloud OSS. The Secret holds `accessKeyID` and `accessKeySecret`.
    Oss { endpoint: Option<String> },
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
        | Provider::Oss { endpoint }) = provider;
        let roots = access.ca.as_ref().map(ca::read).transpose()?;
        let endpoint = endpoint::parse(endpoint.as_deref())?;
        let given = Given { bucket, endpoint, secret: access.secret.as_ref(), private_ca: roots.is_some(), ambient };
        let Target { api, bucket_url, signer, secrets } = match provider {
            Provider::S3 { force_path_style, .. } => aws::target(&given, *force_path_style),
            Provider::Azure { .. } => azure::target(&given),
            Provider::Gcs { .. } => gcs::target(&given),
            Provider::Oss { .. } => oss::target(&given),
        }?;
        if roots.is_some() && bucket_url.starts_with("http://") {
            return Err(Error::Endpoint { problem: "must be HTTPS when caSecret is set".to_owned() });
        }
        let http = wire::signing(wire::client(roots)?, signer);
        let (client, pages) =
            clients(api, &bucket_url, bucket, Connected(http.clone())).map_err(|error| wire::unusable(&error))?;
        let remote = Remote { api, http, bucket_url, pages, unconditional: false.into() };
        Ok(Self { remote: Some(Arc::new(remote)), ..Self::new(client, bucket, secrets) })
    }
}

type Clients = (Arc<dyn ObjectStore>, Arc<dyn PaginatedListStore>);

/// Our HTTP client signs the requests. Blank credentials stop object_store from looking for its own at the cloud's
/// metadata address.
fn clients(api: Api, bucket_url: &str, bucket: &str, wire: Connected) -> object_store::Result<Clients> {
    fn both(store: impl ObjectStore + PaginatedListStore) -> Clients {
        let store = Arc::new(store);
        (store.clone(), store)
    }
    fn blank<T>(credential: T) -> Arc<StaticCredentialProvider<T>> {
        Arc::new(StaticCredentialProvider::new(credential))
    }
    let service_url = bucket_url.rsplit_once('/').map_or(bucket_url, |(service, _)| service);
    match api {
        Api::S3 => AmazonS3Builder::new()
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
