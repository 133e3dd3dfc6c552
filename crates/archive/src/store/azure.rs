//! Azure Blob, configured from the keys `storage-account`, `storage-key` and `cloud`.

use std::sync::Arc;

use async_trait::async_trait;
use object_store::{
    StaticCredentialProvider,
    azure::{
        AzureAccessKey, AzureAuthorizer, AzureConfigKey, AzureCredential, AzureCredentialProvider,
        MicrosoftAzureBuilder, authority_hosts,
    },
    client::HttpRequest,
};

use super::{
    ambient::Ambient,
    endpoint,
    target::{Api, Given, Target, retry},
    wire::{self, BoxError, Connected, Signer},
};
use crate::{Error, SecretData, secret};

const ACCOUNT: &str = "storage-account";
const KEY: &str = "storage-key";
const CLOUD: &str = "cloud";

struct Cloud {
    /// As the Go SDK and as the `az` program spell it.
    names: &'static [&'static str],
    domain: &'static str,
    authority: &'static str,
}

const PUBLIC: Cloud = Cloud {
    names: &["AzurePublicCloud", "AzureCloud"],
    domain: "core.windows.net",
    authority: authority_hosts::AZURE_PUBLIC_CLOUD,
};
const CLOUDS: &[Cloud] = &[
    PUBLIC,
    Cloud { names: &["AzureChinaCloud"], domain: "core.chinacloudapi.cn", authority: authority_hosts::AZURE_CHINA },
    Cloud {
        names: &["AzureUSGovernmentCloud", "AzureUSGovernment"],
        domain: "core.usgovcloudapi.net",
        authority: authority_hosts::AZURE_GOVERNMENT,
    },
    Cloud { names: &["AzureGermanCloud"], domain: "core.cloudapi.de", authority: authority_hosts::AZURE_GERMANY },
];

pub(super) fn target(given: &Given) -> Result<Target, Error> {
    let empty = SecretData::new();
    let secret = given.secret.unwrap_or(&empty);
    // A Secret may hold only the account. Unknown keys are likely a typo, so they do not select the identity.
    let ambient = given.ambient.filter(|_| secret.keys().all(|key| key == ACCOUNT || key == CLOUD));
    let own_account = || Some(ambient?.get("AZURE_STORAGE_ACCOUNT_NAME")?.to_owned());
    let account = secret::value(secret, ACCOUNT)?.or_else(own_account).ok_or(Error::MissingKey { key: ACCOUNT })?;
    if account.len() > 63 || !account.chars().all(|c| c.is_ascii_lowercase() || c.is_ascii_digit()) {
        let problem = "must be an account's name, made of lower-case letters and digits".to_owned();
        return Err(Error::BadKey { key: ACCOUNT, problem });
    }
    let (credentials, secrets): (AzureCredentialProvider, _) = if let Some(ambient) = ambient {
        ambient.admit(given)?;
        (identity(ambient)?, Vec::new())
    } else {
        let key = secret::value(secret, KEY)?.ok_or(Error::MissingKey { key: KEY })?;
        // `base64` wraps a key's 88 characters over two lines.
        let key: String = key.split_whitespace().collect();
        let problem = "must be an account key in base64, not a connection string or a SAS token".to_owned();
        let parsed = AzureAccessKey::try_new(&key).map_err(|_| Error::BadKey { key: KEY, problem })?;
        (Arc::new(StaticCredentialProvider::new(AzureCredential::AccessKey(parsed))), vec![key])
    };
    let address = match &given.endpoint {
        Some(url) => endpoint::base(url),
        None => format!("https://{account}.blob.{}", cloud(secret, ambient)?.domain),
    };
    let bucket_url = format!("{address}/{}", given.bucket);
    Ok(Target { api: Api::Azure, bucket_url, signer: Box::new(Account { account, credentials }), secrets })
}

/// The operator's identity belongs to one cloud, and its token goes to no other.
fn cloud(secret: &SecretData, ambient: Option<&Ambient>) -> Result<&'static Cloud, Error> {
    let refuse = |problem: &str| Err(Error::BadKey { key: CLOUD, problem: problem.to_owned() });
    let home =
        ambient.map(|ambient| CLOUDS.iter().find(|cloud| cloud.authority == authority(ambient)).unwrap_or(&PUBLIC));
    let Some(name) = secret::value(secret, CLOUD)? else { return Ok(home.unwrap_or(&PUBLIC)) };
    match CLOUDS.iter().find(|cloud| cloud.names.iter().any(|known| known.eq_ignore_ascii_case(&name))) {
        None => refuse("must be AzurePublicCloud, AzureChinaCloud, AzureUSGovernmentCloud or AzureGermanCloud"),
        Some(cloud) if home.is_some_and(|home| home.domain != cloud.domain) => {
            refuse("names another cloud than the operator's identity is in, going by its AZURE_AUTHORITY_HOST")
        }
        Some(cloud) => Ok(cloud),
    }
}

fn authority(ambient: &Ambient) -> &str {
    ambient.get("AZURE_AUTHORITY_HOST").unwrap_or(PUBLIC.authority).trim_end_matches('/')
}

/// A federated token, or else the node's managed identity.
fn identity(ambient: &Ambient) -> Result<AzureCredentialProvider, Error> {
    let mut builder = MicrosoftAzureBuilder::new()
        .with_account("unused")
        .with_container_name("unused")
        .with_authority_host(authority(ambient))
        .with_http_connector(Connected(wire::token_client()))
        .with_retry(retry());
    for (variable, key) in [
        ("AZURE_CLIENT_ID", AzureConfigKey::ClientId),
        ("AZURE_TENANT_ID", AzureConfigKey::AuthorityId),
        ("AZURE_FEDERATED_TOKEN_FILE", AzureConfigKey::FederatedTokenFile),
        ("IDENTITY_ENDPOINT", AzureConfigKey::MsiEndpoint),
    ] {
        if let Some(value) = ambient.get(variable) {
            builder = builder.with_config(key, value);
        }
    }
    Ok(builder.build().map_err(|error| wire::unusable(&error))?.credentials().clone())
}

struct Account {
    account: String,
    credentials: AzureCredentialProvider,
}

#[async_trait]
impl Signer for Account {
    async fn sign(&self, request: &mut HttpRequest) -> Result<(), BoxError> {
        let credential = self.credentials.get_credential().await?;
        Ok(AzureAuthorizer::new(&credential, &self.account).try_authorize(request)?)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(pairs: &[(&str, &str)], typed: &str) -> Result<Target, Error> {
        let secret = pairs.iter().map(|&(key, value)| (key.into(), value.into())).collect();
        let endpoint = endpoint::parse(Some(typed)).unwrap();
        target(&Given { bucket: "c", endpoint, secret: Some(&secret), private_ca: false, ambient: None })
    }

    #[test]
    fn the_address_comes_from_the_endpoint_or_else_the_cloud() {
        for (cloud, typed, expected) in [
            ("", "", "https://acct.blob.core.windows.net"),
            ("AZURECHINACLOUD\n", "", "https://acct.blob.core.chinacloudapi.cn"),
            ("AzureUSGovernment", "", "https://acct.blob.core.usgovcloudapi.net"),
            ("AzureGermanCloud", "", "https://acct.blob.core.cloudapi.de"),
            ("AzureChinaCloud", "http://127.0.0.1:10000/acct/", "http://127.0.0.1:10000/acct"),
        ] {
            let account = read(&[(ACCOUNT, "\u{feff}acct\r\n"), (KEY, "\"a2\nV5\"\n"), (CLOUD, cloud)], typed).unwrap();
            assert_eq!((account.bucket_url, account.secrets), (format!("{expected}/c"), vec!["a2V5".to_owned()]));
        }
    }

    #[test]
    fn the_operators_identity_stays_in_the_cloud_of_its_authority() {
        let china = "https://login.chinacloudapi.cn/";
        for (authority, cloud, expected) in [
            ("", "", Ok("https://acct.blob.core.windows.net/c")),
            (china, "", Ok("https://acct.blob.core.chinacloudapi.cn/c")),
            ("https://login.microsoftonline.us", "AzureUSGovernment", Ok("https://acct.blob.core.usgovcloudapi.net/c")),
            (china, "AzurePublicCloud", Err("SecretInvalid")),
            ("", "AzureChinaCloud", Err("SecretInvalid")),
        ] {
            let ambient = Ambient::of(&[("AZURE_AUTHORITY_HOST", authority)]);
            let secret = SecretData::from([(ACCOUNT.into(), "acct".into()), (CLOUD.into(), cloud.into())]);
            let given = Given {
                bucket: "c",
                endpoint: None,
                secret: Some(&secret),
                private_ca: false,
                ambient: Some(&ambient),
            };
            let url = target(&given).map(|target| target.bucket_url).map_err(|error| error.reason());
            assert_eq!(url, expected.map(str::to_owned), "{authority} {cloud}");
        }
    }

    #[test]
    fn unusable_keys_are_refused_by_name_without_being_quoted() {
        for (pairs, cause) in [
            (&[(KEY, "a2V5")][..], "\"storage-account\" is missing"),
            (&[(ACCOUNT, "acct"), (KEY, "\n")], "\"storage-key\" is missing"),
            (&[(ACCOUNT, "hunter2.example/"), (KEY, "a2V5")], "\"storage-account\" must"),
            (&[(ACCOUNT, "acct"), (KEY, "AccountKey=hunter2;")], "base64"),
            (&[(ACCOUNT, "acct"), (KEY, "a2V5"), (CLOUD, "hunter2")], "AzurePublicCloud"),
        ] {
            let message = read(pairs, "").err().unwrap().to_string();
            assert!(message.contains(cause) && !message.contains("hunter2"), "{message}");
        }
    }
}
