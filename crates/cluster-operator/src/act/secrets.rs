//! Makes the keys, passwords and certificates that a Secret still lacks.

use std::collections::BTreeMap;

use jiff::Timestamp;
use quorate_core::api::EtcdCluster;
use rand::distr::{Alphanumeric, SampleString};

use super::error::WriteError;
use crate::{
    names::ROOT,
    observe::Secrets,
    tls::{TokenKey, recipients},
};

type Files = BTreeMap<String, Vec<u8>>;

const PASSWORD_LENGTH: usize = 32;

fn failed(error: impl ToString) -> WriteError {
    WriteError::Failed(error.to_string())
}

pub(super) async fn token_key(secrets: &Secrets) -> Result<Files, WriteError> {
    let key = match secrets.token.wanted.clone() {
        Some(key) => key,
        // The search for primes can take a second.
        None => tokio::task::spawn_blocking(TokenKey::generate).await.map_err(failed)?.map_err(failed)?,
    };
    Ok(secrets.token.files(Some(&key)))
}

pub(super) fn user(secrets: &Secrets, cluster: &EtcdCluster, name: &str) -> Result<Files, WriteError> {
    let (mut user, ring) = (secrets.users.get(name).ok_or(WriteError::Stale)?.clone(), secrets.keyring.as_ref());
    let in_use = secrets.present_root_password().filter(|_| name == ROOT).cloned();
    user.password =
        user.password.or(in_use).or_else(|| Some(Alphanumeric.sample_string(&mut rand::rng(), PASSWORD_LENGTH)));
    if let Some(ring) = ring.filter(|_| user.wants_login && user.login.is_none()) {
        user.login = Some(ring.issue_login(name, Timestamp::now()).map_err(failed)?);
    }
    user.files(name, cluster, ring).ok_or(WriteError::Stale)
}

pub(super) fn kit(secrets: &Secrets, cluster: &EtcdCluster) -> Result<Files, WriteError> {
    let kit = &secrets.kit;
    let (plaintext, recovery) = kit.plaintext.as_ref().zip(cluster.spec.recovery.as_ref()).ok_or(WriteError::Stale)?;
    // New bytes would make every schedule store the kit again, when only the Secret's owners have changed.
    let encrypted = if kit.is_current() {
        kit.encrypted()
    } else {
        recipients::encrypt(&recovery.recipients, plaintext).map_err(failed)?
    };
    Ok(kit.files(encrypted))
}
