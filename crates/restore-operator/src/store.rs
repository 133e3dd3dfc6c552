//! Opens the object that a restore names.

use kube::Client;
use quorate_archive::{
    self as archive,
    spec::{blame, open_in},
};
use quorate_core::api::Store;

use crate::note::Note;

/// Finds what is wrong with the Secret, the bucket or the object's name without the cost of a pod. Returns the ETag.
pub async fn check(client: &Client, namespace: &str, store: &Store) -> Result<Option<String>, Note> {
    open_in(client, namespace, store, false).await?.probe().await.map_err(|error| blame(store, &error).into())
}

/// The highest revision that later backups of the same schedule show, or 0. Credentials need not be able to list.
pub async fn highest_revision(client: &Client, namespace: &str, store: &Store) -> Result<i64, Note> {
    match open_in(client, namespace, store, false).await?.highest_sibling_revision().await {
        Ok(revision) => Ok(revision.unwrap_or(0)),
        Err(archive::Error::Denied { .. }) => Ok(0),
        Err(error) => Err(blame(store, &error).into()),
    }
}
