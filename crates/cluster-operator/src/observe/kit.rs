//! Gathers the Secrets that `spec.recovery` has encrypted for the backups.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::Secret;
use quorate_core::{api::EtcdCluster, kit};
use ring::digest::{SHA256, digest};

use super::secret_cache::{SecretCache, value};
use crate::names::{Names, ROOT, label};

/// Tells whether the content has changed, since encrypting gives other bytes each time.
const DIGEST_KEY: &str = "digest";

#[derive(Default)]
pub struct Kit {
    pub stored: Option<Secret>,
    /// `None` while the keyring or a Secret that the spec names is missing, so that no partial kit replaces a whole one.
    pub plaintext: Option<Vec<u8>>,
    digest: Vec<u8>,
}

impl Kit {
    pub fn files(&self, encrypted: Vec<u8>) -> BTreeMap<String, Vec<u8>> {
        [(kit::SECRETS_KEY.to_owned(), encrypted), (DIGEST_KEY.to_owned(), self.digest.clone())].into()
    }

    pub fn encrypted(&self) -> Vec<u8> {
        value(&self.stored, kit::SECRETS_KEY).unwrap_or_default().to_vec()
    }

    pub fn is_current(&self) -> bool {
        value(&self.stored, DIGEST_KEY) == Some(&self.digest) && !self.encrypted().is_empty()
    }

    /// The backup operator copies only bytes that have this hash.
    pub fn id(&self) -> String {
        hex::encode(&digest(&SHA256, &self.encrypted()).as_ref()[..8])
    }
}

pub(super) async fn read(cache: &mut SecretCache, names: &Names, cluster: &EtcdCluster) -> Result<Kit, kube::Error> {
    let has_one = cluster.status.as_ref().is_some_and(|status| status.recovery.is_some());
    let Some(recovery) = &cluster.spec.recovery else {
        return Ok(Kit {
            stored: if has_one { cache.get(&names.kit_secret()).await? } else { None },
            ..Kit::default()
        });
    };
    let stored = cache.get(&names.kit_secret()).await?;
    let users = cluster.spec.users().iter().map(|user| user.name.as_str()).chain([ROOT]);
    let own = [names.keyring(), names.auth_secret(), names.token_secret()];
    let own = own.into_iter().chain(users.map(|user| names.user_secret(user))).map(|name| (name, true));
    let all: BTreeMap<_, _> = named(cluster).into_iter().map(|name| (name.to_owned(), false)).chain(own).collect();
    let has_tls = cluster.spec.uses_tls();
    let mut secrets = Vec::new();
    for (name, own) in all {
        let is_ours = |secret: &Secret| {
            secret.metadata.labels.iter().flatten().any(|(key, of)| key == label::CLUSTER && *of == names.cluster)
        };
        match cache.get(&name).await? {
            Some(secret) if own && !is_ours(&secret) => {}
            Some(Secret { type_, data, .. }) => {
                secrets.push(kit::Secret { name, type_, own, data: data.unwrap_or_default() });
            }
            // The other Secrets of ours are made again, but lost CAs are not, and the kit may be their last copy.
            None if own && !(has_tls && name == names.keyring()) => {}
            None => return Ok(Kit { stored, ..Kit::default() }),
        }
    }
    let secrets = kit::Secrets { format_version: kit::FORMAT_VERSION, cluster: names.cluster.clone(), secrets };
    let plaintext = serde_json::to_vec(&secrets).unwrap_or_default();
    let content = [&plaintext, recovery.recipients.join(",").as_bytes()].concat();
    Ok(Kit { stored, digest: hex::encode(digest(&SHA256, &content)).into(), plaintext: Some(plaintext) })
}

/// The Secrets without which the spec cannot be carried out.
fn named(cluster: &EtcdCluster) -> Vec<&str> {
    let spec = &cluster.spec;
    let tls = spec.tls.iter().flat_map(|tls| [tls.peer_secret(), tls.server_secret(), tls.operator_secret()]);
    let auth = spec.auth.iter().flat_map(|auth| [&auth.root_secret, &auth.token_key_secret]);
    let others = auth.chain(spec.users().iter().map(|user| &user.password_secret));
    let others = others.chain(spec.auto_tls().map(|auto| &auto.client_ca_secret)).map(Option::as_deref);
    tls.chain(others).flatten().collect()
}
