//! Reads what goes into a recovery kit.

use kube::{Client, ResourceExt};
use quorate_core::{
    Guarded,
    api::{EtcdBackup, EtcdCluster, RecoveryStatus},
    kit::SECRETS_KEY,
    reason::{Finding, Reason},
    secret::SecretData,
};
use ring::digest::{SHA256, digest};

use super::objects::{api, read_clusters};

/// Fewer digits of a hash would prove nothing.
const SHORTEST_ID: usize = 16;

/// `None` unless the backup names an EtcdCluster that exists and can be read.
pub async fn cluster(client: &Client, backup: &EtcdBackup) -> Result<Option<EtcdCluster>, Finding> {
    let Some(reference) = &backup.spec.etcd_cluster else { return Ok(None) };
    let found = read_clusters(api(client, &backup.namespace().unwrap_or_default()).get(&reference.name)).await?;
    Ok(found.and_then(|Guarded(cluster)| cluster.ok()))
}

/// The encrypted Secrets that the cluster's status names.
pub async fn secrets(client: &Client, namespace: &str, recovery: &RecoveryStatus) -> Result<Vec<u8>, Finding> {
    let field = "the EtcdCluster's status.recovery.secret";
    checked(&SecretData::read(client, namespace, &recovery.secret, field).await?, &recovery.id)
}

/// Only the cluster operator writes the ID, so bytes that match it are that operator's, and for that cluster.
fn checked(secret: &SecretData, id: &str) -> Result<Vec<u8>, Finding> {
    let bytes = secret.require(SECRETS_KEY)?;
    if id.len() >= SHORTEST_ID && hex::encode(digest(&SHA256, bytes)).starts_with(id) {
        return Ok(bytes.to_vec());
    }
    let problem = "does not match status.recovery.id, so it is not what the cluster operator made";
    Err(Reason::SecretInvalid.because(format!("{} {problem}", secret.place(SECRETS_KEY))))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_bytes_that_status_vouches_for_are_copied() {
        let secret = |bytes: &str| SecretData::new("field", "name", [(SECRETS_KEY.to_owned(), bytes.into())].into());
        let id = hex::encode(digest(&SHA256, b"ours"));
        assert_eq!(checked(&secret("ours"), &id[..SHORTEST_ID]), Ok(b"ours".to_vec()));
        assert!(checked(&secret("another cluster's"), &id).is_err() && checked(&secret("ours"), "").is_err());
    }
}
