//! Reads the Secrets that an object names. Errors name the field, the Secret and the key, and never a value.

use std::collections::BTreeMap;

use encoding_rs::UTF_8;
use k8s_openapi::api::core::v1::Secret;
use kube::{Api, Client};

use crate::reason::{Finding, Reason};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{field}: Secret {name:?} does not exist")]
    Missing { field: &'static str, name: String },
    #[error("{field}: Secret {name:?} has no key {key:?}, or it is empty")]
    MissingKey { field: &'static str, name: String, key: String },
    #[error("{field}: Secret {name:?} has a password that is blank, or is not text: save it as UTF-8")]
    BadPassword { field: &'static str, name: String },
    #[error("{field}: cannot read Secret {name:?}: {source}")]
    Unreadable { field: &'static str, name: String, source: Box<kube::Error> },
}

impl Error {
    /// The reason of a condition that reports this error.
    pub fn reason(&self) -> Reason {
        match self {
            Self::Missing { .. } => Reason::SecretNotFound,
            Self::MissingKey { .. } => Reason::SecretKeyMissing,
            Self::BadPassword { .. } => Reason::SecretInvalid,
            Self::Unreadable { .. } => Reason::SecretUnreadable,
        }
    }
}

impl From<Error> for Finding {
    fn from(error: Error) -> Self {
        error.reason().because(error)
    }
}

/// The content of one Secret. It has no `Debug`, so it cannot reach a log.
pub struct SecretData {
    field: &'static str,
    name: String,
    data: BTreeMap<String, Vec<u8>>,
}

impl SecretData {
    pub fn new(field: &'static str, name: &str, data: BTreeMap<String, Vec<u8>>) -> Self {
        Self { field, name: name.to_owned(), data }
    }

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

    /// Names the field, the Secret and the key, as the start of an error message.
    pub fn place(&self, key: &str) -> String {
        format!("{}: Secret {:?}, key {key:?}", self.field, self.name)
    }

    /// The keys of the certificate, its key and the CA: those of coreos/etcd-operator, or of `kubernetes.io/tls`.
    pub fn tls_keys(&self, stem: &str) -> [String; 3] {
        let legacy = [".crt", ".key", "-ca.crt"].map(|ending| format!("{stem}{ending}"));
        let is_usual = self.data.contains_key("tls.crt") && !self.data.contains_key(&legacy[0]);
        if is_usual { ["tls.crt", "tls.key", "ca.crt"].map(str::to_owned) } else { legacy }
    }

    /// The key `password`, without the line end or byte-order mark that editors and `echo` leave.
    pub fn password(&self) -> Result<String, Error> {
        let (text, _, is_malformed) = UTF_8.decode(self.require("password")?);
        let password =
            Some(text.trim_end_matches(['\r', '\n'])).filter(|password| !password.is_empty() && !is_malformed);
        password.map(str::to_owned).ok_or_else(|| Error::BadPassword { field: self.field, name: self.name.clone() })
    }

    /// The key `username`, without white space or quotes around it.
    pub fn username(&self) -> Option<String> {
        let (text, ..) = UTF_8.decode(self.require("username").ok()?);
        Some(text.trim().trim_matches(['"', '\'']).to_owned()).filter(|name| !name.is_empty())
    }

    pub fn into_data(self) -> BTreeMap<String, Vec<u8>> {
        self.data
    }
}

/// What an editor or a shell may have added to a password. It could be meant, so it is named only once etcd refuses.
pub fn oddity(password: &str) -> Option<&'static str> {
    if password.contains(char::is_control) {
        Some("has several lines, or control characters")
    } else if password.trim() != password {
        Some("starts or ends with a space")
    } else {
        ['"', '\'']
            .iter()
            .any(|&quote| password.starts_with(quote) && password.ends_with(quote))
            .then_some("is in quotes")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn secret(bytes: &[u8]) -> SecretData {
        SecretData::new("field", "name", ["username", "password"].map(|key| (key.to_owned(), bytes.to_vec())).into())
    }

    #[test]
    fn a_login_is_read_as_people_save_it() {
        let utf16 = "\u{feff}été\r\n".encode_utf16().flat_map(u16::to_le_bytes).collect();
        for bytes in [Vec::from("été"), "\u{feff}été\r\n".into(), utf16] {
            assert_eq!([secret(&bytes).username().unwrap(), secret(&bytes).password().unwrap()], ["été"; 2]);
        }
        assert_eq!(secret(b"\xe9t\xe9").password().unwrap_err().reason(), Reason::SecretInvalid);
    }

    #[test]
    fn what_may_be_part_of_a_password_stays_and_can_be_named() {
        for (typed, word) in [("\"p\"", "quotes"), ("p ", "space"), ("# ours\np", "lines")] {
            assert_eq!(secret(typed.as_bytes()).password().unwrap(), typed);
            assert!(oddity(typed).unwrap().contains(word));
        }
        assert_eq!(oddity("it's p\""), None);
    }
}
