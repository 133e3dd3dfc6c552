//! Google Cloud Storage through its XML API, configured from the keys `access-token` and `credentials.json`.

use std::time::Duration;

use async_trait::async_trait;
use object_store::{
    client::{HttpClient, HttpRequest, HttpRequestBody},
    gcp::{GcpCredentialProvider, GoogleCloudStorageBuilder},
};
use serde::Deserialize;
use serde_json::{Value, json};

use super::{
    ambient::Ambient,
    endpoint,
    target::{Api, Given, Target},
    token::{self, Cache},
    wire::{self, BoxError, Connected, Signer},
};
use crate::{Error, SecretData, secret};

const TOKEN: &str = "access-token";
const FILE: &str = "credentials.json";
const SERVICE: &str = "https://storage.googleapis.com";
const OAUTH: &str = "https://oauth2.googleapis.com/token";

enum Bearer {
    Fixed(String),
    /// Signs its own tokens, so it needs no token service.
    ServiceAccount(GcpCredentialProvider),
    Fetched {
        client: HttpClient,
        request: Box<HttpRequest>,
        cache: Cache<String>,
    },
}

pub(super) fn target(given: &Given) -> Result<Target, Error> {
    let (bearer, secrets) = match (given.secret, given.ambient) {
        (Some(secret), _) => read(secret, OAUTH)?,
        (None, Some(ambient)) => {
            ambient.admit(given)?;
            (metadata(ambient)?, Vec::new())
        }
        (None, None) => return Err(Error::MissingKey { key: FILE }),
    };
    let bucket_url = format!("{}/{}", given.endpoint.as_ref().map_or(SERVICE.to_owned(), endpoint::base), given.bucket);
    Ok(Target { api: Api::Gcs, bucket_url, signer: Box::new(bearer), secrets })
}

/// Takes only the key's own fields from the file. The others hold URLs, which a user's Secret must not choose.
fn read(secret: &SecretData, oauth: &str) -> Result<(Bearer, Vec<String>), Error> {
    if let Some(token) = secret::word(secret, TOKEN)? {
        return Ok((Bearer::Fixed(token.clone()), vec![token]));
    }
    let refuse = |problem: String| Error::BadKey { key: FILE, problem };
    let text = secret::file(secret, FILE)?.ok_or(Error::MissingKey { key: FILE })?;
    let file: Value = serde_json::from_str(&text)
        .map_err(|error| refuse(format!("is not JSON: see its line {}, column {}", error.line(), error.column())))?;
    let field = |name: &str| {
        let value = file[name].as_str().map(str::trim).filter(|value| !value.is_empty());
        value.ok_or_else(|| refuse(format!("has no {name}")))
    };
    match field("type")? {
        "service_account" => {
            // Templates often escape the key's line breaks twice.
            let key = field("private_key")?.replace("\\n", "\n");
            let (id, email) = (field("private_key_id")?, field("client_email")?);
            let built = GoogleCloudStorageBuilder::new()
                .with_bucket_name("unused")
                .with_service_account_key(
                    json!({"private_key": key, "private_key_id": id, "client_email": email}).to_string(),
                )
                .with_http_connector(Connected(wire::token_client()))
                .build()
                .map_err(|_| refuse("has a private_key that is not an RSA key in PEM".to_owned()))?;
            Ok((Bearer::ServiceAccount(built.credentials().clone()), Vec::new()))
        }
        "authorized_user" => {
            let (id, password, refresh) = (field("client_id")?, field("client_secret")?, field("refresh_token")?);
            let form = [
                ("grant_type", "refresh_token"),
                ("client_id", id),
                ("client_secret", password),
                ("refresh_token", refresh),
            ];
            Ok((fetched(token::post(oauth, &form))?, vec![password.to_owned(), refresh.to_owned()]))
        }
        _ => Err(refuse("must have the type service_account or authorized_user".to_owned())),
    }
}

/// GKE's workload identity, or else the node's service account.
fn metadata(ambient: &Ambient) -> Result<Bearer, Error> {
    let host = ambient.get("GCE_METADATA_HOST").unwrap_or("metadata.google.internal");
    let url = format!("http://{host}/computeMetadata/v1/instance/service-accounts/default/token");
    fetched(http::Request::get(url).header("metadata-flavor", "Google").body(HttpRequestBody::empty()))
}

fn fetched(request: http::Result<HttpRequest>) -> Result<Bearer, Error> {
    let request = request.map_err(|_| Error::Endpoint { problem: "in GCE_METADATA_HOST is not a host".to_owned() })?;
    Ok(Bearer::Fetched { client: wire::token_client(), request: Box::new(request), cache: Cache::new() })
}

#[derive(Deserialize)]
struct Granted {
    access_token: String,
    expires_in: u64,
}

#[async_trait]
impl Signer for Bearer {
    async fn sign(&self, request: &mut HttpRequest) -> Result<(), BoxError> {
        let token = match self {
            Self::Fixed(token) => token.clone(),
            Self::ServiceAccount(key) => key.get_credential().await?.bearer.clone(),
            Self::Fetched { client, request, cache } => {
                let fetch = async {
                    let granted: Granted = token::ask(client, Ok((**request).clone())).await?;
                    Ok((granted.access_token, Duration::from_secs(granted.expires_in)))
                };
                cache.get(fetch).await?
            }
        };
        request.headers_mut().insert(http::header::AUTHORIZATION, format!("Bearer {token}").try_into()?);
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD};
    use ring::signature::{RSA_PKCS1_2048_8192_SHA256, RsaKeyPair, UnparsedPublicKey};

    use super::*;
    use crate::{store::tests::secret, testing::serve};

    /// Made for these tests; it opens nothing.
    const RSA_KEY: &str = include_str!("tests/throwaway-rsa.pem");

    fn key_file() -> String {
        let file = json!({
            "type": "service_account", "private_key": RSA_KEY, "private_key_id": "k1", "client_email": "a@b.test",
            "token_uri": "http://127.0.0.1:1", "gcs_base_url": "http://127.0.0.1:1", "disable_oauth": true,
        });
        serde_json::to_string_pretty(&file).unwrap()
    }

    async fn token_of(bearer: &dyn Signer) -> String {
        let mut request = HttpRequest::new(HttpRequestBody::empty());
        bearer.sign(&mut request).await.unwrap();
        request.headers()["authorization"].to_str().unwrap().strip_prefix("Bearer ").unwrap().to_owned()
    }

    #[tokio::test]
    async fn a_key_file_signs_its_own_token_and_chooses_no_address() {
        let public = RsaKeyPair::from_pkcs8(pem::parse(RSA_KEY).unwrap().contents()).unwrap().public().clone();
        let clean = key_file();
        for file in [format!("\u{feff}{clean}\n"), clean.replace('\n', "\r\n"), clean.replace("\\n", "\\\\n"), clean] {
            let secret = secret(&[(FILE, &file), (TOKEN, "\n")]);
            let given = Given { bucket: "b", endpoint: None, secret: Some(&secret), private_ca: false, ambient: None };
            let target = target(&given).unwrap();
            assert_eq!(target.bucket_url, "https://storage.googleapis.com/b");
            let token = token_of(target.signer.as_ref()).await;
            let (signed, signature) = token.rsplit_once('.').unwrap();
            let decode = |part| BASE64_URL_SAFE_NO_PAD.decode(part).unwrap();
            let verifier = UnparsedPublicKey::new(&RSA_PKCS1_2048_8192_SHA256, &public);
            verifier.verify(signed.as_bytes(), &decode(signature)).unwrap();
            let claims: Value = serde_json::from_slice(&decode(signed.split_once('.').unwrap().1)).unwrap();
            assert_eq!(claims["iss"], "a@b.test");
        }
    }

    #[tokio::test]
    async fn a_token_wins_over_a_key_file() {
        let (bearer, _) = read(&secret(&[(FILE, &key_file()), (TOKEN, "ya29.x\r\n")]), "").unwrap();
        assert_eq!(token_of(&bearer).await, "ya29.x");
    }

    #[tokio::test]
    async fn a_users_refresh_token_is_exchanged() {
        let oauth = serve(axum::Router::new().fallback(|form: String| async move {
            assert_eq!(form, "grant_type=refresh_token&client_id=i&client_secret=s&refresh_token=1%2F%2Fr");
            r#"{"access_token": "fresh", "expires_in": 3599}"#
        }))
        .await;
        let file = r#"{"type": "authorized_user", "client_id": "i", "client_secret": "s", "refresh_token": "1//r",
                       "token_uri": "http://127.0.0.1:1"}"#;
        assert_eq!(token_of(&read(&secret(&[(FILE, file)]), &oauth).unwrap().0).await, "fresh");
    }

    #[test]
    fn unusable_keys_are_refused_by_name_without_being_quoted() {
        for (key, value, cause) in [
            ("key.json", "hunter2", "\"credentials.json\" is missing"),
            (TOKEN, "Bearer hunter2", "\"access-token\" must be one word"),
            (FILE, "{\n\"hunter2\" 1}", "line 2"),
            (FILE, "\"hunter2\"", "has no type"),
            (FILE, r#"{"type": "external_account", "token_url": "hunter2"}"#, "service_account or authorized_user"),
            (FILE, r#"{"type": "service_account", "private_key": "hunter2"}"#, "has no private_key_id"),
            (FILE, &key_file().replace("MII", "hunter2"), "not an RSA key"),
        ] {
            let message = read(&secret(&[(key, value)]), "").err().unwrap().to_string();
            assert!(message.contains(cause) && !message.contains("hunter2"), "{message}");
        }
    }
}
