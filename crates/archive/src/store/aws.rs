//! S3, configured from the AWS shared `credentials` and `config` files.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use async_trait::async_trait;
use ini::{Ini, ParseOption};
use object_store::{
    StaticCredentialProvider,
    aws::{AmazonS3Builder, AmazonS3ConfigKey, AwsAuthorizer, AwsCredential, AwsCredentialProvider},
    client::HttpRequest,
};
use url::Url;

use super::{
    ambient::Ambient,
    endpoint,
    open::{Api, Given, Target, retry},
    wire::{self, BoxError, Connected, Signer},
};
use crate::{Error, SecretData, secret};

const CREDENTIALS: &str = "credentials";
const CONFIG: &str = "config";
const DEFAULT: &str = "default";

type Settings = BTreeMap<String, String>;

pub(super) fn target(given: &Given, mut force_path_style: bool) -> Result<Target, Error> {
    let empty = SecretData::new();
    let secret = given.secret.unwrap_or(&empty);
    let (credentials, region, secrets): (AwsCredentialProvider, _, _) = match (Profile::read(secret), given.ambient) {
        (Ok(Profile { key_id, secret_key, token, region }), _) => {
            let secrets = token.iter().chain([&secret_key]).cloned().collect();
            (Arc::new(StaticCredentialProvider::new(AwsCredential { key_id, secret_key, token })), region, secrets)
        }
        // A Secret may be there for the region alone. One with other keys is a mistake, not a wish for the identity.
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
        .with_http_connector(Connected(wire::client(None)?))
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
    let mut config = profiles(secret, CONFIG)?;
    let settings = if config.is_empty() { None } else { config.remove(&choose(CONFIG, &config)?) }.unwrap_or_default();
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

fn is_plain(region: &str) -> bool {
    region.chars().all(|c| c.is_ascii_alphanumeric() || matches!(c, '-' | '_'))
}

fn domain(region: &str) -> &'static str {
    if region.starts_with("cn-") { "amazonaws.com.cn" } else { "amazonaws.com" }
}

#[derive(PartialEq, Eq)]
#[cfg_attr(test, derive(Debug))]
struct Profile {
    key_id: String,
    secret_key: String,
    token: Option<String>,
    region: String,
}

impl Profile {
    fn read(secret: &SecretData) -> Result<Self, Error> {
        let mut credentials = profiles(secret, CREDENTIALS)?;
        let mut config = profiles(secret, CONFIG)?;
        if credentials.is_empty() && !config.values().any(|settings| settings.contains_key("aws_access_key_id")) {
            return Err(Error::MissingKey { key: CREDENTIALS });
        }
        let (file, name) = match credentials.is_empty() {
            false => (CREDENTIALS, choose(CREDENTIALS, &credentials)?),
            true => (CONFIG, choose(CONFIG, &config)?),
        };
        let mut settings = match config.remove(&name) {
            Some(settings) => settings,
            None if config.is_empty() => Settings::new(),
            None => config.remove(&choose(CONFIG, &config)?).unwrap_or_default(),
        };
        let keys = credentials.remove(&name).unwrap_or_default();
        if keys.contains_key("aws_access_key_id") {
            // A token is valid only with the key that it was issued for.
            settings.retain(|setting, _| !setting.starts_with("aws_"));
        }
        settings.extend(keys);
        Self::from_settings(file, &name, &settings)
    }

    fn from_settings(file: &'static str, name: &str, settings: &Settings) -> Result<Self, Error> {
        let refuse = |problem: String| Error::BadKey { key: file, problem: format!("{problem} in profile {name:?}") };
        if settings.contains_key("role_arn") {
            return Err(refuse("can only give static keys, but role_arn is set".to_owned()));
        }
        // These go into HTTP headers, where object_store panics on anything else.
        let optional = |setting: &str| match settings.get(setting) {
            Some(value) if !value.chars().all(|c| c == ' ' || c.is_ascii_graphic()) => {
                Err(refuse(format!("has a character outside printable ASCII in {setting}")))
            }
            value => Ok(value.cloned()),
        };
        let required = |setting: &str| optional(setting)?.ok_or_else(|| refuse(format!("has no {setting}")));
        let region = settings.get("region").map_or("us-east-1", String::as_str);
        if !is_plain(region) {
            let problem = "has a region that is not made of letters, digits, '-' and '_'".to_owned();
            return Err(Error::BadKey { key: CONFIG, problem });
        }
        Ok(Self {
            key_id: required("aws_access_key_id")?,
            secret_key: required("aws_secret_access_key")?,
            token: optional("aws_session_token")?.or(optional("aws_security_token")?),
            region: region.to_owned(),
        })
    }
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

/// `default`, or else the only profile there is.
fn choose(file: &'static str, profiles: &BTreeMap<String, Settings>) -> Result<String, Error> {
    let names: BTreeSet<&str> = profiles.keys().map(String::as_str).collect();
    match names.first() {
        _ if names.contains(DEFAULT) => Ok(DEFAULT.to_owned()),
        Some(only) if names.len() == 1 => Ok((*only).to_owned()),
        _ => Err(Error::BadKey {
            key: file,
            problem: format!("has the profiles {names:?}; name the one to use [default]"),
        }),
    }
}

fn profiles(secret: &SecretData, file: &'static str) -> Result<BTreeMap<String, Settings>, Error> {
    let mut profiles = BTreeMap::<String, Settings>::new();
    let Some(text) = secret::text(secret, file)? else { return Ok(profiles) };
    let lines: Vec<&str> = text.split('\n').flat_map(|line| line.trim().split('\r')).map(without_comment).collect();
    // The parser would join such a line to the next one. Neither its text nor the parser's message may be quoted.
    let not_ini = |line| Error::BadKey { key: file, problem: format!("is not an AWS INI file: see its line {line}") };
    let well_formed = |line: &&str| line.is_empty() || line.contains(['=', ':']) || line.ends_with(']');
    if let Some(index) = lines.iter().position(|line| !well_formed(line)) {
        return Err(not_ini(index + 1));
    }
    let options = ParseOption { enabled_escape: false, ..ParseOption::default() };
    let ini = Ini::load_from_str_opt(&lines.join("\n"), options).map_err(|error| not_ini(error.line))?;
    for (section, properties) in &ini {
        let name = match section.unwrap_or(DEFAULT).split_whitespace().collect::<Vec<_>>()[..] {
            [name] | ["profile", name] if name.eq_ignore_ascii_case(DEFAULT) => DEFAULT.to_owned(),
            ["sso-session" | "services", _] => continue,
            ["profile", ref name @ ..] | ref name => name.join(" "),
        };
        for (setting, value) in properties.iter().filter(|(_, value)| !value.is_empty()) {
            profiles.entry(name.clone()).or_default().insert(setting.to_ascii_lowercase(), value.to_owned());
        }
    }
    Ok(profiles)
}

/// A comment starts a line or follows white space, so that `#` and `;` may occur inside a password.
fn without_comment(line: &str) -> &str {
    let starts_comment = |&(at, _): &(usize, &str)| at == 0 || line[..at].ends_with(char::is_whitespace);
    line.match_indices(['#', ';']).find(starts_comment).map_or(line, |(at, _)| &line[..at]).trim()
}

#[cfg(test)]
mod tests {
    use super::*;

    const CLEAN: &str = "[default]\naws_access_key_id = AKID\naws_secret_access_key = s3/cr+t#\\=\n";
    const REGION: &str = "[default]\nregion = eu-west-1\n";

    fn read(credentials: impl Into<Vec<u8>>, config: &str) -> Result<Profile, Error> {
        Profile::read(&SecretData::from([(CREDENTIALS.into(), credentials.into()), (CONFIG.into(), config.into())]))
    }

    fn clean() -> Profile {
        Profile { key_id: "AKID".into(), secret_key: "s3/cr+t#\\=".into(), token: None, region: "eu-west-1".into() }
    }

    #[test]
    fn files_as_people_save_them_read_like_the_clean_form() {
        let utf16 = format!("\u{feff}{CLEAN}").encode_utf16().flat_map(u16::to_le_bytes).collect::<Vec<_>>();
        assert_eq!(read(utf16, REGION).unwrap(), clean());
        for credentials in [
            CLEAN.to_owned(),
            CLEAN.trim_end().to_owned(),
            CLEAN.replace('\n', "\r\n"),
            CLEAN.replace('\n', "\r"),
            format!("\u{feff}{CLEAN}"),
            format!("# ours\n  ; theirs\n\n{}", CLEAN.replace('\n', "  # note\n    ")),
            CLEAN.replace("[default]", "[profile default]"),
            CLEAN.replace("[default]", "[ Default ]"),
            CLEAN.replace("[default]", "[backups]"),
            CLEAN.replace("[default]\n", ""),
            CLEAN.replace("aws_access_key_id = AKID", "AWS_ACCESS_KEY_ID=\"AKID\""),
            format!("[other]\naws_access_key_id = WRONG\n{CLEAN}aws_session_token =\n"),
        ] {
            assert_eq!(read(credentials.clone(), REGION).unwrap(), clean(), "{credentials:?}");
        }
    }

    #[test]
    fn settings_may_be_in_either_file() {
        let both = format!("{CLEAN}region = eu-west-1\n");
        assert_eq!(read(both.clone(), "").unwrap(), clean());
        assert_eq!(read("", &both).unwrap(), clean());
        assert_eq!(read(CLEAN, "[profile default]\r\nregion=eu-west-1\r\ns3 =\r\n  a = b\r\n").unwrap(), clean());
        assert_eq!(read(CLEAN, "").unwrap().region, "us-east-1");
    }

    #[test]
    fn a_session_token_is_used_only_with_its_own_key() {
        assert_eq!(read(format!("{CLEAN}aws_session_token = tok==\n"), REGION).unwrap().token.unwrap(), "tok==");
        assert_eq!(read(CLEAN, &format!("{REGION}aws_session_token = other\n")).unwrap(), clean());
    }

    #[test]
    fn unusable_files_are_refused_by_name_without_being_quoted() {
        for (credentials, config, cause) in [
            ("", REGION, "\"credentials\" is missing"),
            ("[default]\naws_access_key_id = hunter2", "", "no aws_secret_access_key"),
            ("[default]\naws_secret_access_key = hunter2", "", "no aws_access_key_id"),
            ("[a]\nx = hunter2\n[b]\nx = y", "", "profiles {\"a\", \"b\"}"),
            ("[default]\nhunter2\nx = y", "", "line 2"),
            (&format!("{CLEAN}aws_session_token = hunter2\u{7}x"), "", "aws_session_token"),
            (CLEAN, "[default]\nregion = hunter2.example/", "region"),
            (CLEAN, "[default]\nrole_arn = hunter2", "role_arn"),
        ] {
            let message = read(credentials, config).unwrap_err().to_string();
            assert!(message.contains(cause) && !message.contains("hunter2"), "{message}");
        }
    }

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
