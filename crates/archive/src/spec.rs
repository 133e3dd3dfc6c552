//! Opens the store that an EtcdBackup or an EtcdRestore names, and words its errors for their status.

use kube::Client;
use quorate_core::{api::Store, secret};

use crate::{Archive, Error, Provider, SecretData};

/// What the Secrets of a [`Store`] hold.
#[derive(Default)]
pub struct Access {
    /// The content of [`Store::secret`].
    pub secret: Option<SecretData>,
    /// The content of [`Store::ca_secret`].
    pub ca: Option<SecretData>,
    /// Whether the process's own cloud identity may be used.
    pub ambient: bool,
}

/// An error in the words of a condition. The message names the spec's field.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Trouble {
    pub reason: &'static str,
    pub message: String,
}

/// Sends no request to the store.
pub fn open(store: &Store, access: &Access) -> Result<Archive, Trouble> {
    let provider = match store {
        Store::S3(s3) => Provider::S3 { endpoint: s3.endpoint.clone(), force_path_style: s3.force_path_style },
        Store::Abs(abs) => Provider::Azure { endpoint: abs.endpoint.clone() },
    };
    let secret = access.secret.clone().unwrap_or_default();
    Archive::open(&provider, store.path(), &secret).map_err(|error| blame(store, &error))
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
    let message = match (error, store.secret()) {
        (Error::MissingKey { .. } | Error::BadKey { .. }, Some((secret, field))) => {
            format!("{field}: Secret {secret:?}: {error}")
        }
        (Error::Snapshot { .. } | Error::Write(_), _) => error.to_string(),
        _ => format!("{}: {error}", store.field()),
    };
    Trouble { reason: error.reason(), message }
}
