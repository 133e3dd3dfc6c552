//! The operator's Secret with the key that signs JWT tokens. Members mount this, and never the user's.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::Secret;
use kube::ResourceExt;
use quorate_core::api::{EtcdCluster, ROTATE_TOKEN_KEY_ANNOTATION};

use super::secret_cache::{SecretCache, value};
use crate::{names::Names, settings::flags::TOKEN_KEY_FILE, tls::TokenKey};

/// Holds the value of the annotation that the key was made under.
const REQUEST_KEY: &str = "request";

#[derive(Default)]
pub struct TokenSecret {
    pub stored: Option<Secret>,
    /// The ID of the stored key. Empty if that cannot be read.
    pub stored_id: String,
    /// The given key, or else the stored one. `None` if a new one has to be made.
    pub wanted: Option<TokenKey>,
    request: Vec<u8>,
}

impl TokenSecret {
    pub fn files(&self, key: Option<&TokenKey>) -> BTreeMap<String, Vec<u8>> {
        let key = key.map(|key| (TOKEN_KEY_FILE.to_owned(), key.pem.clone()));
        key.into_iter().chain([(REQUEST_KEY.to_owned(), self.request.clone())]).collect()
    }
}

/// Also returns what is wrong with `tokenKeySecret`.
pub(super) async fn read(
    cache: &mut SecretCache,
    names: &Names,
    cluster: &EtcdCluster,
) -> Result<(TokenSecret, Option<String>), kube::Error> {
    let (spec, settings) = (&cluster.spec, cluster.status.as_ref().map_or(&[][..], |status| &status.settings));
    let is_used = settings.is_empty() || settings.iter().any(|settings| settings.value.tokens.is_some());
    if spec.auth.is_none() && !is_used {
        return Ok(Default::default());
    }
    let stored = cache.get(&names.token_secret()).await?;
    let key = value(&stored, TOKEN_KEY_FILE).and_then(|file| TokenKey::parse(file).ok());
    let answered = value(&stored, REQUEST_KEY).unwrap_or(b"none");
    let request = cluster.annotations().get(ROTATE_TOKEN_KEY_ANNOTATION).map_or(answered, String::as_bytes).to_vec();
    let stored_id = key.as_ref().map(|key| key.id.clone()).unwrap_or_default();
    let (wanted, problem) = match spec.auth.as_ref().and_then(|auth| auth.token_key_secret.as_ref()) {
        Some(name) => match given(cache, name).await {
            Ok(given) if request != answered && key.as_ref() == Some(&given) => {
                let problem = format!(
                    "The annotation {ROTATE_TOKEN_KEY_ANNOTATION} cannot replace the key in spec.auth.tokenKeySecret. Change it in the Secret {name:?}, or remove the field"
                );
                (key, Some(problem))
            }
            Ok(given) => (Some(given), None),
            Err(problem) => (key, Some(problem)),
        },
        None => (key.filter(|_| request == answered), None),
    };
    Ok((TokenSecret { stored, stored_id, wanted, request }, problem))
}

async fn given(cache: &mut SecretCache, name: &str) -> Result<TokenKey, String> {
    let secret = cache.named("spec.auth.tokenKeySecret", name).await?;
    let file = secret.require(TOKEN_KEY_FILE).map_err(|error| error.to_string())?;
    TokenKey::parse(file).map_err(|problem| format!("{} {problem}", secret.place(TOKEN_KEY_FILE)))
}
