//! Alibaba Cloud OSS, configured from the keys `accessKeyID` and `accessKeySecret`.
//!
//! Its own API has the requests and the XML of S3, so object_store's S3 client makes them. What differs is the
//! signature, and the header for a conditional write.

use std::time::Duration;

use async_trait::async_trait;
use http::{HeaderValue, Method, header};
use jiff::Timestamp;
use object_store::client::{HttpClient, HttpRequest};
use ring::{digest, hmac};
use serde::Deserialize;
use url::Url;

use super::{
    ambient::Ambient,
    endpoint,
    target::{Api, Given, Target},
    token::{self, Cache},
    wire::{self, BoxError, Signer},
};
use crate::{Error, SecretData, secret};

const KEY_ID: &str = "accessKeyID";
const KEY_SECRET: &str = "accessKeySecret";
const REGION: &str = "region";
const DEFAULT_ENDPOINT: &str = "https://oss-cn-hangzhou.aliyuncs.com";
const ALGORITHM: &str = "OSS4-HMAC-SHA256";

#[derive(Clone, Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Key {
    access_key_id: String,
    access_key_secret: String,
    security_token: Option<String>,
}

enum Keys {
    Fixed(Key),
    Role(Role),
}

struct V4 {
    keys: Keys,
    region: String,
    /// The bucket, if the host name stands for it. The signature always has it in the path.
    hosted: Option<String>,
}

pub(super) fn target(given: &Given, custom_domain: bool) -> Result<Target, Error> {
    let refuse = |problem: &str| Error::Endpoint { problem: problem.to_owned() };
    if custom_domain && given.endpoint.is_none() {
        return Err(Error::Setting { field: "customDomain", problem: "needs the domain in endpoint" });
    }
    // A Secret may hold only the region.
    let ambient = given.ambient.filter(|_| given.secret.is_none_or(|secret| secret.keys().eq([REGION])));
    let mut url =
        given.endpoint.clone().map_or_else(|| Url::parse(DEFAULT_ENDPOINT), Ok).map_err(|_| refuse("is not a URL"))?;
    if url.path() != "/" {
        return Err(refuse("must not have a path; the bucket belongs in path"));
    }
    let empty = SecretData::new();
    let secret = given.secret.unwrap_or(&empty);
    let (keys, secrets) = if let Some(ambient) = ambient {
        // The endpoint is the only way to name a region, so Alibaba's own need not be listed.
        if given.private_ca || !is_alibabas(&url) {
            ambient.admit(given)?;
        }
        (Keys::Role(Role::new(ambient)?), Vec::new())
    } else {
        let required = |key| secret::word(secret, key)?.ok_or(Error::MissingKey { key });
        let (access_key_id, access_key_secret) = (required(KEY_ID)?, required(KEY_SECRET)?);
        let secrets = vec![access_key_secret.clone()];
        (Keys::Fixed(Key { access_key_id, access_key_secret, security_token: None }), secrets)
    };
    let region = secret::word(secret, REGION)?.or_else(|| region_of(url.domain()?).map(str::to_owned));
    let region = region.ok_or_else(|| {
        refuse(match custom_domain {
            true => "is a custom domain, which names no region: give the Secret a key \"region\"",
            false => {
                "names no region, as oss-cn-hangzhou.aliyuncs.com does: leave the bucket out, or give the Secret a \
                 key \"region\". For a domain that is bound to the bucket, also set customDomain"
            }
        })
    })?;
    let host = url.domain().map(|domain| format!("{}.{domain}", given.bucket));
    let bucket_url = match &host {
        _ if custom_domain => endpoint::base(&url),
        Some(_) if !given.bucket.chars().all(|c| c.is_ascii_lowercase() || c.is_ascii_digit() || c == '-') => {
            let problem = "must start with a bucket name made of lower-case letters, digits and '-'";
            return Err(Error::Path { path: given.bucket.to_owned(), problem });
        }
        Some(host) => {
            url.set_host(Some(host)).map_err(|_| refuse("cannot be joined with the bucket's name"))?;
            endpoint::base(&url)
        }
        None => format!("{}/{}", endpoint::base(&url), given.bucket),
    };
    let region = region.trim_start_matches("oss-").to_owned();
    let signer = V4 { keys, region, hosted: (custom_domain || host.is_some()).then(|| given.bucket.to_owned()) };
    Ok(Target { api: Api::S3, bucket_url, signer: Box::new(signer), secrets })
}

/// From `oss-<region>.…`, `oss-<region>-internal.…` or the dual-stack `<region>.oss.…`.
fn region_of(host: &str) -> Option<&str> {
    let (first, rest) = host.split_once('.')?;
    let region = if rest.starts_with("oss.") { first } else { first.strip_prefix("oss-")? };
    Some(region.trim_end_matches("-internal")).filter(|region| !region.starts_with("accelerate"))
}

fn is_alibabas(url: &Url) -> bool {
    let own = |(first, rest): (&str, &str)| first.starts_with("oss-") && rest == "aliyuncs.com";
    url.scheme() == "https"
        && url.port().is_none()
        && url.domain().and_then(|host| host.split_once('.')).is_some_and(own)
}

#[async_trait]
impl Signer for V4 {
    async fn sign(&self, request: &mut HttpRequest) -> Result<(), BoxError> {
        if request.method() == Method::PUT && request.headers_mut().remove(header::IF_NONE_MATCH).is_some() {
            request.headers_mut().insert("x-oss-forbid-overwrite", HeaderValue::from_static("true"));
        }
        // Otherwise a range that reaches past the end is answered with the whole object.
        if request.headers().contains_key(header::RANGE) {
            request.headers_mut().insert("x-oss-range-behavior", HeaderValue::from_static("standard"));
        }
        let key = match &self.keys {
            Keys::Fixed(key) => key.clone(),
            Keys::Role(role) => role.cache.get(role.assume()).await?,
        };
        self.sign_at(request, &key, Timestamp::now())
    }
}

impl V4 {
    fn sign_at(&self, request: &mut HttpRequest, key: &Key, now: Timestamp) -> Result<(), BoxError> {
        let time = now.strftime("%Y%m%dT%H%M%SZ").to_string();
        let scope = format!("{}/{}/oss/aliyun_v4_request", now.strftime("%Y%m%d"), self.region);
        let mut url = Url::parse(&request.uri().to_string())?;
        let query = canonical_query(&url);
        // Send the query exactly as it was signed, so that the server cannot read a `+` differently.
        url.set_query(Some(query.as_str()).filter(|query| !query.is_empty()));
        *request.uri_mut() = url.as_str().parse()?;
        let mut path = self.hosted.as_ref().map_or(String::new(), |bucket| format!("/{bucket}")) + url.path();
        if path.matches('/').count() == 1 {
            path.push('/');
        }

        let headers = request.headers_mut();
        headers.insert("x-oss-date", time.parse()?);
        headers.insert("x-oss-content-sha256", HeaderValue::from_static("UNSIGNED-PAYLOAD"));
        if let Some(token) = &key.security_token {
            headers.insert("x-oss-security-token", token.parse()?);
        }
        let mut signed = Vec::new();
        for (name, value) in headers.iter().map(|(name, value)| (name.as_str(), value)) {
            if name.starts_with("x-oss-") || matches!(name, "content-md5" | "content-type") {
                signed.push((name, value.to_str()?.trim()));
            }
        }
        signed.sort_unstable();
        let signed: String = signed.iter().map(|(name, value)| format!("{name}:{value}\n")).collect();

        let canonical = format!("{}\n{path}\n{query}\n{signed}\n\nUNSIGNED-PAYLOAD", request.method());
        let hashed = hex::encode(digest::digest(&digest::SHA256, canonical.as_bytes()));
        let text = format!("{ALGORITHM}\n{time}\n{scope}\n{hashed}");
        let mac = |key: Vec<u8>, data: &str| {
            hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, &key), data.as_bytes()).as_ref().to_vec()
        };
        let signing_key = scope.split('/').fold(format!("aliyun_v4{}", key.access_key_secret).into_bytes(), mac);
        let signature = hex::encode(mac(signing_key, &text));
        let value = format!("{ALGORITHM} Credential={}/{scope},Signature={signature}", key.access_key_id);
        request.headers_mut().insert(header::AUTHORIZATION, value.parse()?);
        Ok(())
    }
}

fn canonical_query(url: &Url) -> String {
    let mut pairs: Vec<_> =
        url.query_pairs().map(|(name, value)| (wire::escape(&name), wire::escape(&value))).collect();
    pairs.sort();
    let pair = |(name, value): (String, String)| if value.is_empty() { name } else { format!("{name}={value}") };
    pairs.into_iter().map(pair).collect::<Vec<_>>().join("&")
}

/// RAM Roles for Service Accounts: the pod's token is exchanged for a role's key.
struct Role {
    client: HttpClient,
    sts: String,
    arn: String,
    provider: String,
    token_file: String,
    cache: Cache<Key>,
}

impl Role {
    const LIFETIME: u64 = 3600;

    fn new(ambient: &Ambient) -> Result<Self, Error> {
        let required = |key| {
            let problem = "is missing from the operator's environment".to_owned();
            ambient.get(key).map(str::to_owned).ok_or(Error::BadKey { key, problem })
        };
        let sts = endpoint::parse(ambient.get("ALIBABA_CLOUD_STS_ENDPOINT"))?;
        Ok(Self {
            arn: required("ALIBABA_CLOUD_ROLE_ARN")?,
            provider: required("ALIBABA_CLOUD_OIDC_PROVIDER_ARN")?,
            token_file: required("ALIBABA_CLOUD_OIDC_TOKEN_FILE")?,
            sts: sts.as_ref().map_or("https://sts.aliyuncs.com".to_owned(), endpoint::base),
            client: wire::token_client(),
            cache: Cache::new(),
        })
    }

    async fn assume(&self) -> Result<(Key, Duration), BoxError> {
        #[derive(Deserialize)]
        #[serde(rename_all = "PascalCase")]
        struct Assumed {
            credentials: Key,
        }
        let token = tokio::fs::read_to_string(&self.token_file).await;
        let token = token.map_err(|error| format!("cannot read {}: {error}", self.token_file))?;
        let now = Timestamp::now().strftime("%Y-%m-%dT%H:%M:%SZ").to_string();
        let action =
            [("Action", "AssumeRoleWithOIDC"), ("Format", "JSON"), ("Version", "2015-04-01"), ("Timestamp", &now)];
        let form = [
            ("RoleArn", self.arn.as_str()),
            ("OIDCProviderArn", &self.provider),
            ("OIDCToken", token.trim()),
            ("RoleSessionName", "quorate"),
            ("DurationSeconds", &Self::LIFETIME.to_string()),
        ];
        let request = token::post(&format!("{}/?{}", self.sts, wire::query(&action)), &form);
        let assumed: Assumed = token::ask(&self.client, request).await?;
        Ok((assumed.credentials, Duration::from_secs(Self::LIFETIME)))
    }
}

#[cfg(test)]
mod tests {
    use object_store::client::HttpRequestBody;

    use super::*;
    use crate::{store::tests::secret, testing::at};

    fn open(bucket: &str, typed: &str, pairs: &[(&str, &str)]) -> Result<Target, Error> {
        let (endpoint, secret) = (endpoint::parse(Some(typed)).unwrap(), secret(pairs));
        target(&Given { bucket, endpoint, secret: Some(&secret), private_ca: false, ambient: None }, false)
    }

    /// The expected values are from the signer of Alibaba's Python SDK, alibabacloud-oss-v2.
    #[test]
    fn signatures_equal_those_of_alibabas_sdk() {
        let key =
            Key { access_key_id: "id".into(), access_key_secret: "secret".into(), security_token: Some("t".into()) };
        let signer = V4 { keys: Keys::Fixed(key.clone()), region: "cn-hangzhou".into(), hosted: Some("b".into()) };
        for (method, rest, expected) in [
            (
                "PUT",
                "/%C3%A9/50%25%20a%3Ab?uploadId=u%2B1&partNumber=2",
                "54ee1d3d6322457d24f72a695b14ab9bc4a8755ecd2ca50e057ffb477cc17864",
            ),
            ("POST", "/k?uploads=", "f198b5ab04a78e7dd011e6be13e6d5bf964dfc0ad1006b21a14abb6377bc16a1"),
            ("GET", "?list-type=2&prefix=a+b%2F", "ac08d9fc357e8e8e31a528cebebe44d86f934e8628ce0f1ed0c68bbb98c9ff96"),
        ] {
            let request = http::Request::builder().method(method).uri(format!("https://b.oss.test{rest}"));
            let request = request.header("content-md5", "bWQ1").header("range", "bytes=1-");
            let mut request = request.body(HttpRequestBody::empty()).unwrap();
            signer.sign_at(&mut request, &key, at(1_700_000_000)).unwrap();
            let scope = "id/20231114/cn-hangzhou/oss/aliyun_v4_request";
            assert_eq!(
                request.headers()["authorization"],
                format!("{ALGORITHM} Credential={scope},Signature={expected}")
            );
        }
    }

    #[tokio::test]
    async fn the_address_and_the_region_come_from_the_endpoint() {
        for (typed, named, url, region) in [
            ("", "", "https://b.oss-cn-hangzhou.aliyuncs.com", "cn-hangzhou"),
            ("oss-eu-west-1-internal.aliyuncs.com/", "", "https://b.oss-eu-west-1-internal.aliyuncs.com", "eu-west-1"),
            ("cn-beijing.oss.aliyuncs.com", "", "https://b.cn-beijing.oss.aliyuncs.com", "cn-beijing"),
            ("oss-accelerate.aliyuncs.com", "oss-us-west-1\n", "https://b.oss-accelerate.aliyuncs.com", "us-west-1"),
            ("http://127.0.0.1:9", "cn-x", "http://127.0.0.1:9/b", "cn-x"),
        ] {
            let target = open("b", typed, &[(KEY_ID, "\u{feff}id\r\n"), (KEY_SECRET, "s\n"), (REGION, named)]).unwrap();
            let mut request = http::Request::get(&target.bucket_url).body(HttpRequestBody::empty()).unwrap();
            target.signer.sign(&mut request).await.unwrap();
            let header = request.headers()["authorization"].to_str().unwrap();
            assert!(header.contains("Credential=id/") && header.contains(&format!("/{region}/oss/")), "{header}");
            assert_eq!((target.bucket_url.as_str(), target.secrets), (url, vec!["s".to_owned()]));
        }
    }

    #[test]
    fn what_cannot_work_is_refused_by_name_without_being_quoted() {
        let good = [(KEY_ID, "id"), (KEY_SECRET, "hunter2")];
        for (bucket, typed, pairs, cause) in [
            ("b", "", &good[..1], "\"accessKeySecret\" is missing"),
            ("b", "", &[("accessKeyId", "id"), good[1]], "\"accessKeyID\" is missing"),
            ("b", "", &[good[0], (KEY_SECRET, "\"hunter2")], "without quotes"),
            ("b", "oss-accelerate.aliyuncs.com", &good, "names no region"),
            ("b", "backups.example", &good, "set customDomain"),
            ("b", "b.oss-cn-beijing.aliyuncs.com", &good, "leave the bucket out"),
            ("b", "oss-cn-beijing.aliyuncs.com/b", &good, "must not have a path"),
            ("b.c", "", &good, "lower-case letters"),
        ] {
            let message = open(bucket, typed, pairs).err().unwrap().to_string();
            assert!(message.contains(cause) && !message.contains("hunter2"), "{message}");
        }
    }
}
