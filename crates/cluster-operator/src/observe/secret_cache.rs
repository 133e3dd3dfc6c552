//! Reads each Secret once in an observation.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::Secret;
use kube::{Api, Client};
use quorate_core::secret::{self, SecretData};

pub(super) struct SecretCache {
    api: Api<Secret>,
    read: BTreeMap<String, Option<Secret>>,
}

impl SecretCache {
    pub fn new(client: &Client, namespace: &str) -> Self {
        Self { api: Api::namespaced(client.clone(), namespace), read: BTreeMap::new() }
    }

    pub async fn get(&mut self, name: &str) -> Result<Option<Secret>, kube::Error> {
        if !self.read.contains_key(name) {
            self.read.insert(name.to_owned(), self.api.get_opt(name).await?);
        }
        Ok(self.read.get(name).cloned().flatten())
    }

    /// The Secret that `field` names. The error is for the user to mend.
    pub async fn named(&mut self, field: &'static str, name: &str) -> Result<SecretData, String> {
        let error = match self.get(name).await {
            Ok(Some(secret)) => return Ok(data_of(field, &secret)),
            Ok(None) => secret::Error::Missing { field, name: name.to_owned() },
            Err(source) => secret::Error::Unreadable { field, name: name.to_owned(), source: Box::new(source) },
        };
        Err(error.to_string())
    }
}

pub(super) fn data_of(field: &'static str, secret: &Secret) -> SecretData {
    let data = secret.data.iter().flatten().map(|(key, value)| (key.clone(), value.0.clone())).collect();
    SecretData::new(field, secret.metadata.name.as_deref().unwrap_or_default(), data)
}

pub(super) fn value<'a>(secret: &'a Option<Secret>, key: &str) -> Option<&'a [u8]> {
    Some(&secret.as_ref()?.data.as_ref()?.get(key)?.0)
}
