//! Opens the store that an EtcdBackup or an EtcdRestore names, and turns its errors into conditions.

use kube::Client;
use quorate_core::{
    api::Store,
    reason::{Finding, Reason},
    secret,
};

pub use crate::Access;
use crate::{Archive, Error, Provider, ServerSideEncryption, store::CA_KEY};

pub fn provider(store: &Store) -> Provider {
    match store {
        Store::S3(s3) => Provider::S3 {
            endpoint: s3.endpoint.clone(),
            force_path_style: s3.force_path_style,
            encryption: s3.server_side_encryption.as_ref().map(|encryption| ServerSideEncryption {
                algorithm: encryption.type_.into(),
                key_id: encryption.key_id.clone(),
            }),
        },
        Store::Abs(abs) => Provider::Azure { endpoint: abs.endpoint.clone() },
        Store::Gcs(gcs) => Provider::Gcs { endpoint: gcs.endpoint.clone() },
        Store::Oss(oss) => Provider::Oss { endpoint: oss.endpoint.clone(), custom_domain: oss.custom_domain },
    }
}

/// Sends no request to the store.
pub fn open(store: &Store, access: &Access) -> Result<Archive, Finding> {
    let archive = Archive::open(&provider(store), store.path(), access).and_then(|archive| match store {
        Store::S3(s3) if s3.include_deleted => archive.including_deleted(s3.written_before),
        _ => Ok(archive),
    });
    archive.map_err(|error| blame(store, &error))
}

/// Like [`open`], with the Secrets of `namespace`.
pub async fn open_in(client: &Client, namespace: &str, store: &Store, ambient: bool) -> Result<Archive, Finding> {
    let read = async |named: Option<(&str, &'static str)>| {
        let Some((name, field)) = named else { return Ok(None) };
        secret::SecretData::read(client, namespace, name, field).await.map(|secret| Some(secret.into_data()))
    };
    open(store, &Access { secret: read(store.secret()).await?, ca: read(store.ca_secret()).await?, ambient })
}

/// Names the part of the spec that an error is about.
pub fn blame(store: &Store, error: &Error) -> Finding {
    let message = match error {
        Error::MissingKey { key } | Error::BadKey { key, .. } => {
            match if *key == CA_KEY { store.ca_secret() } else { store.secret() } {
                Some((secret, field)) => format!("{field}: Secret {secret:?}: {error}"),
                None if matches!(error, Error::BadKey { .. }) => {
                    format!("{} is not set: {error}", store.secret_field())
                }
                None => format!(
                    "{} is not set: name a Secret with the key {key:?}, or have an administrator set up \
                     --ambient-credentials",
                    store.secret_field()
                ),
            }
        }
        Error::Snapshot { .. } | Error::Write(_) => error.to_string(),
        _ => format!("{}: {error}{}", store.field(), advice(store, error)),
    };
    reason(error).because(message)
}

/// Names a setting whose absence the store's own answer does not give away.
fn advice(store: &Store, error: &Error) -> &'static str {
    match (store, error) {
        (Store::S3(s3), Error::Denied { action: "write", cause, .. })
            if s3.server_side_encryption.is_none() && cause.contains("AccessDenied") =>
        {
            " (if the bucket's policy demands encryption, set spec.s3.serverSideEncryption)"
        }
        (Store::Oss(oss), Error::Store { .. } | Error::Denied { .. } | Error::MissingBucket { .. })
            if !oss.custom_domain && store.endpoint().is_some_and(|endpoint| !endpoint.contains(".aliyuncs.com")) =>
        {
            " (if endpoint is a domain that is bound to the bucket, set spec.oss.customDomain)"
        }
        _ => "",
    }
}

pub fn reason(error: &Error) -> Reason {
    error.reason().parse().unwrap_or(Reason::StoreError)
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;

    #[test]
    fn a_failure_that_a_setting_may_mend_names_it_until_it_is_set() {
        let error = Error::Denied { action: "write", path: "b/k".into(), cause: "403: AccessDenied".into() };
        for (kind, field, value) in
            [("s3", "serverSideEncryption", json!({"type": "AES256"})), ("oss", "customDomain", json!(true))]
        {
            let mut typed = json!({kind: {"path": "b/k", "endpoint": "backups.example"}});
            assert!(blame(&from_value(typed.clone()).unwrap(), &error).message.contains(field));
            typed[kind][field] = value;
            assert!(!blame(&from_value(typed).unwrap(), &error).message.contains(field));
        }
    }

    #[test]
    fn the_spec_spells_encryption_as_the_header_does() {
        for name in ["AES256", "aws:kms", "aws:kms:dsse"] {
            let typed = json!({"s3": {"path": "b/k", "serverSideEncryption": {"type": name, "keyID": "k"}}});
            let encryption = Some(ServerSideEncryption { algorithm: name, key_id: Some("k".into()) });
            let expected = Provider::S3 { endpoint: None, force_path_style: false, encryption };
            assert_eq!(provider(&from_value(typed).unwrap()), expected);
        }
    }

    #[test]
    fn each_category_of_error_is_a_reason() {
        let categories =
            include_str!("error.rs").lines().filter_map(|line| line.split_once("=> \"")?.1.split('"').next());
        let reasons: Vec<_> = categories.map(|name| name.parse::<Reason>().map_err(|_| name)).collect();
        assert!(reasons.len() > 10 && reasons.iter().all(Result::is_ok), "{reasons:?}");
    }
}
