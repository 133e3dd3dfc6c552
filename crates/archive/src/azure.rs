//! Azure Blob, configured from the keys `storage-account`, `storage-key` and `cloud`.

use object_store::azure::{AzureAccessKey, MicrosoftAzureBuilder};
use url::Url;

use crate::{Error, SecretData, endpoint, secret};

const ACCOUNT: &str = "storage-account";
const KEY: &str = "storage-key";
const CLOUD: &str = "cloud";

pub(crate) struct Account {
    name: String,
    key: String,
    address: String,
}

impl Account {
    pub fn read(secret: &SecretData, endpoint: Option<Url>) -> Result<Self, Error> {
        let required = |key| secret::text(secret, key)?.ok_or(Error::MissingKey { key });
        let (name, key) = (required(ACCOUNT)?, required(KEY)?);
        if name.len() > 63 || !name.chars().all(|c| c.is_ascii_lowercase() || c.is_ascii_digit()) {
            let problem = "must be an account's name, made of lower-case letters and digits".to_owned();
            return Err(Error::BadKey { key: ACCOUNT, problem });
        }
        if AzureAccessKey::try_new(&key).is_err() {
            let problem = "must be an account key in base64, not a connection string or a SAS token".to_owned();
            return Err(Error::BadKey { key: KEY, problem });
        }
        let address = match endpoint {
            Some(url) => endpoint::base(&url),
            None => format!("https://{name}.blob.{}", domain(secret::text(secret, CLOUD)?.as_deref())?),
        };
        Ok(Self { name, key, address })
    }

    /// The values that must never appear in a message.
    pub fn secrets(&self) -> Vec<String> {
        vec![self.key.clone()]
    }

    /// Always sets the account key, which keeps object_store away from the managed identity service.
    pub fn builder(self, container: &str) -> MicrosoftAzureBuilder {
        MicrosoftAzureBuilder::new()
            .with_endpoint(self.address)
            .with_account(self.name)
            .with_access_key(self.key)
            .with_container_name(container)
    }
}

fn domain(cloud: Option<&str>) -> Result<&'static str, Error> {
    match cloud.map(str::to_ascii_lowercase).as_deref() {
        None | Some("azurepubliccloud" | "azurecloud") => Ok("core.windows.net"),
        Some("azurechinacloud") => Ok("core.chinacloudapi.cn"),
        Some("azureusgovernmentcloud" | "azureusgovernment") => Ok("core.usgovcloudapi.net"),
        Some("azuregermancloud") => Ok("core.cloudapi.de"),
        Some(_) => Err(Error::BadKey {
            key: CLOUD,
            problem: "must be AzurePublicCloud, AzureChinaCloud, AzureUSGovernmentCloud or AzureGermanCloud".to_owned(),
        }),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(pairs: &[(&str, &str)], typed: &str) -> Result<Account, Error> {
        let secret = pairs.iter().map(|&(key, value)| (key.into(), value.into())).collect();
        Account::read(&secret, endpoint::parse(Some(typed)).unwrap())
    }

    #[test]
    fn the_address_comes_from_the_endpoint_or_else_the_cloud() {
        for (cloud, typed, expected) in [
            ("", "", "https://acct.blob.core.windows.net"),
            ("AZURECHINACLOUD\n", "", "https://acct.blob.core.chinacloudapi.cn"),
            ("AzureChinaCloud", "http://127.0.0.1:10000/acct/", "http://127.0.0.1:10000/acct"),
        ] {
            let account = read(&[(ACCOUNT, "\u{feff}acct\r\n"), (KEY, "a2V5\n"), (CLOUD, cloud)], typed).unwrap();
            assert_eq!((account.address.as_str(), account.key.as_str()), (expected, "a2V5"));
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
