//! S3: its address, and signing with a Secret's keys or the operator's identity.

mod profile;

use std::sync::Arc;

use async_trait::async_trait;
use object_store::{
    StaticCredentialProvider,
    aws::{AmazonS3Builder, AmazonS3ConfigKey, AwsAuthorizer, AwsCredential, AwsCredentialProvider},
    client::HttpRequest,
};
use url::Url;

use self::profile::{CONFIG, CREDENTIALS, Profile, is_plain};
use super::{
    ambient::Ambient,
    endpoint,
    target::{Api, Given, Target, retry},
    wire::{self, BoxError, Connected, Signer},
};
use crate::{Error, SecretData};

pub(super) fn target(given: &Given, mut force_path_style: bool) -> Result<Target, Error> {
    let empty = SecretData::new();
    let secret = given.secret.unwrap_or(&empty);
    let (credentials, region, secrets): (AwsCredentialProvider, _, _) = match (Profile::read(secret), given.ambient) {
        (Ok(Profile { key_id, secret_key, token, region }), _) => {
            let secrets = token.iter().chain([&secret_key]).cloned().collect();
            (Arc::new(StaticCredentialProvider::new(AwsCredential { key_id, secret_key, token })), region, secrets)
        }
        // A Secret may hold only the region. Unknown keys are likely a typo, so they do not select the identity.
        (Err(Error::MissingKey { .. }), Some(ambient))
            if given.secret.is_none_or(|secret| secret.keys().all(|key| key == CONFIG || key == CREDENTIALS)) =>
        {
            ambient.admit(given)?;
            // The administrator listed this host, and not every name below it.
            force_path_style |= given.endpoint.is_some();
            (identity(ambient)?, ambient_region(secret, ambient, given.endpoint.is_some())?, Vec::new())
        }
        (Err(error), _) => return Err(error),
    };
    let (address, hosted) = address(given.bucket, &region, given.endpoint.clone(), force_path_style)?;
    let bucket_url = if hosted { address } else { format!("{address}/{}", given.bucket) };
    Ok(Target { api: Api::S3, bucket_url, signer: Box::new(V4 { credentials, region }), secrets })
}

struct V4 {
    credentials: AwsCredentialProvider,
    region: String,
}

#[async_trait]
impl Signer for V4 {
    async fn sign(&self, request: &mut HttpRequest) -> Result<(), BoxError> {
        let credential = self.credentials.get_credential().await?;
        // A signed Content-MD5 already ties the body to the signature.
        let hash_body = !request.headers().contains_key("content-md5");
        let authorizer = AwsAuthorizer::new(&credential, "s3", &self.region).with_sign_payload(hash_body);
        Ok(authorizer.try_authorize(request, None)?)
    }
}

/// A web identity token, EKS Pod Identity, or else the node's role. Nothing from a spec decides where a token goes.
fn identity(ambient: &Ambient) -> Result<AwsCredentialProvider, Error> {
    use AmazonS3ConfigKey as Key;
    let region = own_region(ambient);
    let mut builder = AmazonS3Builder::new()
        .with_bucket_name("unused")
        .with_config(Key::StsEndpoint, format!("https://sts.{region}.{}", domain(region)))
        .with_http_connector(Connected(wire::token_client()))
        .with_retry(retry());
    for (variable, key) in [
        ("AWS_WEB_IDENTITY_TOKEN_FILE", Key::WebIdentityTokenFile),
        ("AWS_ROLE_ARN", Key::RoleArn),
        ("AWS_ROLE_SESSION_NAME", Key::RoleSessionName),
        ("AWS_ENDPOINT_URL_STS", Key::StsEndpoint),
        ("AWS_CONTAINER_CREDENTIALS_FULL_URI", Key::ContainerCredentialsFullUri),
        ("AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE", Key::ContainerAuthorizationTokenFile),
        ("AWS_EC2_METADATA_SERVICE_ENDPOINT", Key::MetadataEndpoint),
        ("AWS_ACCESS_KEY_ID", Key::AccessKeyId),
        ("AWS_SECRET_ACCESS_KEY", Key::SecretAccessKey),
        ("AWS_SESSION_TOKEN", Key::Token),
    ] {
        if let Some(value) = ambient.get(variable) {
            builder = builder.with_config(key, value);
        }
    }
    Ok(builder.build().map_err(|error| wire::unusable(&error))?.credentials().clone())
}

fn own_region(ambient: &Ambient) -> &str {
    ambient.get("AWS_REGION").or(ambient.get("AWS_DEFAULT_REGION")).unwrap_or("us-east-1")
}

/// The region becomes part of a host name, and under amazonaws.com there are names that customers control.
fn ambient_region(secret: &SecretData, ambient: &Ambient, has_endpoint: bool) -> Result<String, Error> {
    let settings = profile::config(secret)?;
    let refuse = |problem: &str| Err(Error::BadKey { key: CONFIG, problem: problem.to_owned() });
    if settings.contains_key("role_arn") {
        return refuse("sets role_arn, but the operator's identity assumes no further role");
    }
    let Some(region) = settings.get("region") else { return Ok(own_region(ambient).to_owned()) };
    let word = |word: &&str| !word.is_empty() && word.bytes().all(|c| c.is_ascii_lowercase());
    let fits = match region.split('-').collect::<Vec<_>>()[..] {
        _ if has_endpoint => true,
        [ref words @ .., number] => words.len() >= 2 && words.iter().all(word) && number.parse::<u8>().is_ok(),
        [] => false,
    };
    if fits && is_plain(region) { Ok(region.clone()) } else { refuse("has a region that is not of the form eu-west-1") }
}

fn domain(region: &str) -> &'static str {
    if region.starts_with("cn-") { "amazonaws.com.cn" } else { "amazonaws.com" }
}

/// The base URL, and whether the bucket is part of its host name.
fn address(bucket: &str, region: &str, endpoint: Option<Url>, force_path_style: bool) -> Result<(String, bool), Error> {
    let invalid = |error| Error::Endpoint { problem: format!("cannot be made from the bucket and region: {error}") };
    let mut url = match endpoint {
        Some(url) => url,
        None => Url::parse(&format!("https://s3.{region}.{}", domain(region))).map_err(invalid)?,
    };
    // A wildcard certificate covers one label, so a dotted bucket cannot be a host name under HTTPS.
    let fits =
        |c: char| c.is_ascii_lowercase() || c.is_ascii_digit() || c == '-' || (c == '.' && url.scheme() == "http");
    let host = url.domain().filter(|_| !force_path_style && bucket.chars().all(fits)).map(|d| format!("{bucket}.{d}"));
    if let Some(host) = &host {
        url.set_host(Some(host)).map_err(invalid)?;
    }
    Ok((endpoint::base(&url), host.is_some()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_bucket_is_in_the_host_name_unless_it_cannot_or_must_not_be() {
        for (bucket, region, typed, force, expected) in [
            ("b", "eu-west-1", "", false, ("https://b.s3.eu-west-1.amazonaws.com", true)),
            ("b", "cn-north-1", "", true, ("https://s3.cn-north-1.amazonaws.com.cn", false)),
            ("b.c", "eu-west-1", "", false, ("https://s3.eu-west-1.amazonaws.com", false)),
            ("b", "x", "s3.example:9000", false, ("https://b.s3.example:9000", true)),
            ("b", "x", "s3.example:9000", true, ("https://s3.example:9000", false)),
            ("b", "x", "http://127.0.0.1:9000", false, ("http://127.0.0.1:9000", false)),
        ] {
            let (url, hosted) = address(bucket, region, endpoint::parse(Some(typed)).unwrap(), force).unwrap();
            assert_eq!((url.as_str(), hosted), expected);
        }
    }
}
