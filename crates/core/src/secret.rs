//! Reads the Secrets that an object names. Errors name the field, the Secret and the key, and never a value.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::Secret;
use kube::{Api, Client};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{field}: Secret {name:?} does not exist")]
    Missing { field: &'static str, name: String },
    #[error("{field}: Secret {name:?} has no key {key:?}, or it is empty")]
    MissingKey { field: &'static str, name: String, key: String },
    #[error("{field}: cannot read Secret {name:?}: {source}")]
    Unreadable { field: &'static str, name: String, source: Box<kube::Error> },
}

impl Error {
    /// The reason of a condition that reports this error.
    pub fn reason(&self) -> &'static str {
        match self {
            Self::Missing { .. } => "SecretNotFound",
            Self::MissingKey { .. } => "SecretKeyMissing",
            Self::Unreadable { .. } => "SecretUnreadable",
        }
    }
}

/// The content of one Secret. It has no `Debug`, so it cannot reach a log.
pub struct SecretData {
    field: &'static str,
    name: String,
    data: BTreeMap<String, Vec<u8>>,
}

impl SecretData {
    /// Reads the Secret that `field` of an object in `namespace` names.
    pub async fn read(client: &Client, namespace: &str, name: &str, field: &'static str) -> Result<Self, Error> {
        let found = Api::<Secret>::namespaced(client.clone(), namespace).get_opt(name).await;
        let name = name.to_owned();
        match found {
            Ok(Some(secret)) => {
                let data = secret.data.into_iter().flatten().map(|(key, value)| (key, value.0)).collect();
                Ok(Self { field, name, data })
            }
            Ok(None) => Err(Error::Missing { field, name }),
            Err(source) => Err(Error::Unreadable { field, name, source: Box::new(source) }),
        }
    }

    pub fn require(&self, key: &str) -> Result<&[u8], Error> {
        let value = self.data.get(key).map(Vec::as_slice).filter(|value| !value.is_empty());
        value.ok_or_else(|| Error::MissingKey { field: self.field, name: self.name.clone(), key: key.to_owned() })
    }

    pub fn into_data(self) -> BTreeMap<String, Vec<u8>> {
        self.data
    }
}
