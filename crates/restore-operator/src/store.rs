//! Opens the object that a restore names.

use kube::Client;
use quorate_archive::{self as archive, Archive, Provider};
use quorate_core::{api::Store, secret::SecretData};

use crate::note::Note;

pub fn open(store: &Store, secret: &archive::SecretData) -> Result<Archive, Note> {
    let provider = match store {
        Store::S3(s3) => Provider::S3 { endpoint: s3.endpoint.clone(), force_path_style: s3.force_path_style },
        Store::Abs(abs) => Provider::Azure { endpoint: abs.endpoint.clone() },
    };
    Archive::open(&provider, store.path(), secret).map_err(|error| blame(store, &error))
}

async fn open_in(client: &Client, namespace: &str, store: &Store) -> Result<Archive, Note> {
    let (name, field) = store.secret();
    open(store, &SecretData::read(client, namespace, name, field).await?.into_data())
}

/// Finds what is wrong with the Secret, the bucket or the object's name without the cost of a pod. Returns the ETag.
pub async fn check(client: &Client, namespace: &str, store: &Store) -> Result<Option<String>, Note> {
    open_in(client, namespace, store).await?.probe().await.map_err(|error| blame(store, &error))
}

/// The highest revision that later backups of the same schedule show, or 0. Credentials need not be able to list.
pub async fn highest_revision(client: &Client, namespace: &str, store: &Store) -> Result<i64, Note> {
    match open_in(client, namespace, store).await?.highest_sibling_revision().await {
        Ok(revision) => Ok(revision.unwrap_or(0)),
        Err(archive::Error::Denied { .. }) => Ok(0),
        Err(error) => Err(blame(store, &error)),
    }
}

/// Names the part of the spec that the archive's error is about.
pub fn blame(store: &Store, error: &archive::Error) -> Note {
    let (secret, secret_field) = store.secret();
    let message = match error {
        archive::Error::MissingKey { .. } | archive::Error::BadKey { .. } => {
            format!("{secret_field}: Secret {secret:?}: {error}")
        }
        archive::Error::Write(_) => error.to_string(),
        _ => format!("{}: {error}", store.field()),
    };
    Note::new(error.reason(), message)
}
