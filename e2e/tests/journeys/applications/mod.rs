//! What applications need from their cluster, with clients that others wrote.

mod hibernation;
pub mod page;
mod slow;
mod users;

use std::fmt::Debug;

use anyhow::Result;
use quorate_e2e::{Namespace, Store, holds, merged};
use serde_json::{Value, json};

use crate::backup::{BACKUP, spec_for_cluster};

/// Creates the schedule `yearly` of the cluster `example`, and waits for its first backup.
pub async fn schedule(ns: &Namespace, policy: Value) -> Result<quorate_e2e::Bucket> {
    let bucket = ns.bucket(Store::S3).await?;
    let policy = merged(json!({"schedule": "@every 8760h"}), policy);
    ns.put(BACKUP, "yearly", merged(spec_for_cluster("example", &bucket, "example"), json!({"backupPolicy": policy})))
        .await?;
    ns.succeeded(BACKUP, "yearly").await?;
    Ok(bucket)
}

fn refused<T: Debug>(outcome: Result<T>, words: &str) -> Result<()> {
    let is_so = outcome.as_ref().is_err_and(|error| format!("{error:#}").contains(words));
    holds!(is_so, "expected {words:?}, and got {outcome:?}")
}
