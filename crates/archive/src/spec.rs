//! Opens the store that an EtcdBackup or an EtcdRestore names, and turns its errors into conditions.

use kube::Client;
use quorate_core::{api::Store, secret};

pub use crate::Access;
use crate::{Archive, Error, Provider, store::CA_KEY};

/// An error in the words of a condition. The message names the spec's field.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Trouble {
    pub reason: &'static str,
    pub message: String,
}

pub fn provider(store: &Store) -> Provider {
    match store {
        Store::S3(s3) => Provider::S3 { endpoint: s3.endpoint.clone(), force_path_style: s3.force_path_style },
        Store::Abs(abs) => Provider::Azure { endpoint: abs.endpoint.clone() },
        Store::Gcs(gcs) => Provider::Gcs { endpoint: gcs.endpoint.clone() },
        Store::Oss(oss) => Provider::Oss { endpoint: oss.endpoint.clone() },
    }
}

/// Sends no request to the store.
pub fn open(store: &Store, access: &Access) -> Result<Archive, Trouble> {
    Archive::open(&provider(store), store.path(), access).map_err(|error| blame(store, &error))
}

/// Like [`open`], with the Secrets of `namespace`.
pub async fn open_in(client: &Client, namespace: &str, store: &Store, ambient: bool) -> Result<Archive, Trouble> {
    let read = async |named: Option<(&str, &'static str)>| {
        let Some((name, field)) = named else { return Ok(None) };
        match secret::SecretData::read(client, namespace, name, field).await {
            Ok(secret) => Ok(Some(secret.into_data())),
            Err(error) => Err(Trouble { reason: error.reason(), message: error.to_string() }),
        }
    };
    open(store, &Access { secret: read(store.secret()).await?, ca: read(store.ca_secret()).await?, ambient })
}

/// Names the part of the spec that an error is about.
pub fn blame(store: &Store, error: &Error) -> Trouble {
    let message = match error {
        Error::MissingKey { key } | Error::BadKey { key, .. } => {
            match if *key == CA_KEY { store.ca_secret() } else { store.secret() } {
                Some((secret, field)) => format!("{field}: Secret {secret:?}: {error}"),
                None if matches!(error, Error::BadKey { .. }) => {
                    format!("{} is not set: {error}", store.secret_field())
                }
                None => format!(
                    "{} is not set: name a Secret with the key {key:?}, or have an administrator set up \
                     --ambient-credentials",
                    store.secret_field()
                ),
            }
        }
        Error::Snapshot { .. } | Error::Write(_) => error.to_string(),
        _ => format!("{}: {error}", store.field()),
    };
    Trouble { reason: error.reason(), message }
}
