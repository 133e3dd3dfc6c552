//! The operator's own identity. Every address at which a cloud hands out tokens is pointed at a server of the test.

use std::sync::{Arc, Mutex};

use http::{HeaderMap, StatusCode, Uri};
use tempfile::NamedTempFile;

use super::{
    Access, Provider, Store, access,
    mock::{BUCKET, Dialect, KEY_ID, Mock, PASSWORD},
    s3, secret,
};
use crate::{Error, store::ambient::Ambient, testing::serve};

/// Stands in for the token services of all four clouds.
struct Issuer {
    address: String,
    pod_token: NamedTempFile,
    asked: Arc<Mutex<Vec<String>>>,
}

fn issue(uri: &Uri, headers: &HeaderMap, body: &str) -> Result<String, (StatusCode, &'static str)> {
    let has = |name, value: &str| headers.get(name).is_some_and(|given| given == value);
    let query = uri.query().unwrap_or("");
    let oauth = format!(r#"{{"access_token": "{PASSWORD}", "expires_in": 3599, "expires_on": "4000000000"}}"#);
    let expiry = "2999-01-01T00:00:00Z";
    let aws = format!(
        r#"{{"AccessKeyId": "{KEY_ID}", "SecretAccessKey": "{PASSWORD}", "Token": "session", "Expiration": "{expiry}"}}"#
    );
    Ok(match uri.path() {
        "/sts" if query.contains("WebIdentityToken=pod-token") && query.contains("RoleArn=role") => format!(
            "<R><AssumeRoleWithWebIdentityResult><Credentials><AccessKeyId>{KEY_ID}</AccessKeyId><SecretAccessKey>\
             {PASSWORD}</SecretAccessKey><SessionToken>session</SessionToken><Expiration>{expiry}</Expiration>\
             </Credentials></AssumeRoleWithWebIdentityResult></R>"
        ),
        "/pod-identity" if has("authorization", "pod-token") => aws,
        "/latest/api/token" | "/latest/meta-data/iam/security-credentials/" => "node".to_owned(),
        "/latest/meta-data/iam/security-credentials/node" => aws,
        "/tenant/oauth2/v2.0/token" if body.contains("client_assertion=pod-token") => oauth,
        "/managed" if has("metadata", "true") => oauth,
        "/computeMetadata/v1/instance/service-accounts/default/token" if has("metadata-flavor", "Google") => oauth,
        "/" if query.contains("Action=AssumeRoleWithOIDC") && body.contains("OIDCToken=pod-token&") => format!(
            r#"{{"Credentials": {{"AccessKeyId": "{KEY_ID}", "AccessKeySecret": "{PASSWORD}", "SecurityToken": "session"}}}}"#
        ),
        _ => return Err((StatusCode::BAD_REQUEST, r#"{"error": "invalid_client", "echo": "pod-token"}"#)),
    })
}

impl Issuer {
    async fn start() -> Self {
        let asked = Arc::<Mutex<Vec<String>>>::default();
        let log = asked.clone();
        let handler = move |uri: Uri, headers: HeaderMap, body: String| async move {
            log.lock().unwrap().push(uri.path().to_owned());
            issue(&uri, &headers, &body)
        };
        let pod_token = NamedTempFile::new().unwrap();
        std::fs::write(&pod_token, "pod-token").unwrap();
        Self { address: serve(axum::Router::new().fallback(handler)).await, pod_token, asked }
    }

    /// `FILE` stands for the path of the pod's token.
    fn ambient(&self, trusted: &str, more: &[(&str, &str)]) -> Ambient {
        let at = |path: &str| format!("{}{path}", self.address);
        let (sts, pod, managed, root) = (at("/sts"), at("/pod-identity"), at("/managed"), at("/"));
        let trusted = format!("https://other.test, {trusted}/");
        let mut variables = vec![
            ("AWS_ENDPOINT_URL_STS", sts.as_str()),
            ("AWS_CONTAINER_CREDENTIALS_FULL_URI", &pod),
            ("AWS_EC2_METADATA_SERVICE_ENDPOINT", &self.address),
            ("AZURE_AUTHORITY_HOST", &root),
            ("AZURE_STORAGE_ACCOUNT_NAME", "account"),
            ("IDENTITY_ENDPOINT", &managed),
            ("GCE_METADATA_HOST", self.address.trim_start_matches("http://")),
            ("ALIBABA_CLOUD_STS_ENDPOINT", &self.address),
            ("ALIBABA_CLOUD_ROLE_ARN", "role"),
            ("ALIBABA_CLOUD_OIDC_PROVIDER_ARN", "provider"),
            ("ALIBABA_CLOUD_OIDC_TOKEN_FILE", self.pod_token.path().to_str().unwrap()),
            ("QUORATE_AMBIENT_ENDPOINTS", &trusted),
        ];
        let file = self.pod_token.path().to_str().unwrap();
        variables.extend(more.iter().map(|&(name, value)| (name, if value == "FILE" { file } else { value })));
        Ambient::of(&variables)
    }

    fn take_asked(&self) -> Vec<String> {
        std::mem::take(&mut self.asked.lock().unwrap())
    }
}

fn providers(endpoint: Option<&str>) -> [Provider; 4] {
    let endpoint = || endpoint.map(str::to_owned);
    [
        Provider::S3 { endpoint: endpoint(), force_path_style: false, encryption: None },
        Provider::Azure { endpoint: endpoint() },
        Provider::Gcs { endpoint: endpoint() },
        Provider::Oss { endpoint: endpoint(), custom_domain: false },
    ]
}

const FEDERATED: [(&str, &str); 3] =
    [("AZURE_CLIENT_ID", "client"), ("AZURE_TENANT_ID", "tenant"), ("AZURE_FEDERATED_TOKEN_FILE", "FILE")];

#[tokio::test]
async fn each_kind_of_identity_is_fetched_once_and_accepted_by_its_store() {
    let issuer = Issuer::start().await;
    let (s3, amz) = (Dialect::PickyS3(None), Some("x-amz-security-token"));
    for (dialect, variables, first, asks, header) in [
        (s3, &[("AWS_WEB_IDENTITY_TOKEN_FILE", "FILE"), ("AWS_ROLE_ARN", "role")][..], "/sts", 1, amz),
        (s3, &[("AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE", "FILE")], "/pod-identity", 1, amz),
        (s3, &[], "/latest", 3, amz),
        (Dialect::Gcs, &[], "/computeMetadata", 1, None),
        (Dialect::Oss, &[], "/", 1, Some("x-oss-security-token")),
    ] {
        let mock = Mock::start(dialect).await;
        let ambient = issuer.ambient(&mock.endpoint, variables);
        let store = Store::open_as(&mock.provider(), BUCKET, &Access::default(), Some(&ambient)).unwrap();
        assert!(store.create("k", "x").await.unwrap());
        assert_eq!(store.list("").await.unwrap(), ["k"]);
        let asked = issuer.take_asked();
        assert!(asked.len() == asks && asked[0].starts_with(first), "{asked:?}");
        assert!(header.is_none_or(|name| mock.state().requests.iter().all(|(_, sent)| sent[name] == "session")));
    }
}

#[tokio::test]
async fn azure_gets_the_token_of_a_federated_or_a_managed_identity() {
    let issuer = Issuer::start().await;
    let endpoint = serve(axum::Router::new().fallback(|headers: HeaderMap| async move {
        if headers["authorization"] == format!("Bearer {PASSWORD}") {
            StatusCode::ACCEPTED
        } else {
            StatusCode::FORBIDDEN
        }
    }))
    .await;
    let provider = Provider::Azure { endpoint: Some(endpoint.clone()) };
    let open = |variables| {
        Store::open_as(&provider, "c", &Access::default(), Some(&issuer.ambient(&endpoint, variables))).unwrap()
    };
    for (variables, path) in [(&FEDERATED[..], "/tenant/oauth2/v2.0/token"), (&[], "/managed")] {
        open(variables).delete("k").await.unwrap();
        assert_eq!(issuer.take_asked(), [path]);
    }
    let refused = open(&[FEDERATED[0], ("AZURE_TENANT_ID", "other"), FEDERATED[2]]).delete("k").await.unwrap_err();
    assert_eq!(refused.to_string(), "could not delete \"c/k\": no token could be had: 400 Bad Request: invalid_client");
}

#[tokio::test]
async fn a_spec_cannot_choose_where_the_operators_token_goes() {
    let issuer = Issuer::start().await;
    let ambient = issuer.ambient("https://oss-x.trusted.test", &[]);
    let open = |provider: &Provider, access: &Access| Store::open_as(provider, "b", access, Some(&ambient)).map(drop);
    let ca = rcgen::generate_simple_self_signed(["ca".to_owned()]).unwrap().cert.pem();
    let with_ca = Access { ca: Some(secret(&[("ca.crt", &ca)])), ..Access::default() };
    for (endpoint, access, admitted) in [
        (None, &Access::default(), true),
        (Some("oss-x.trusted.test"), &with_ca, true),
        (None, &with_ca, false),
        (Some("http://oss-x.trusted.test"), &Access::default(), false),
        (Some("oss-x.trusted.test:444"), &Access::default(), false),
        (Some("oss-x.aliyuncs.com.mine.test"), &Access::default(), false),
        (Some("http://oss-x.aliyuncs.com"), &Access::default(), false),
    ] {
        for provider in providers(endpoint) {
            match open(&provider, access) {
                Ok(()) => assert!(admitted, "{provider:?}"),
                Err(error) => assert!(!admitted && error.to_string().contains("QUORATE_AMBIENT_ENDPOINTS"), "{error}"),
            }
        }
    }
    open(&providers(Some("oss-eu-west-1-internal.aliyuncs.com"))[3], &Access::default()).unwrap();
    for (region, admitted) in [("us-gov-west-1", true), ("s3", false), ("s3-us-west-2", false), ("compute-1", false)] {
        let result = open(&providers(None)[0], &access(&[("config", &format!("[default]\nregion = {region}"))]));
        assert_eq!(result.is_ok(), admitted, "{region}");
    }
}

#[tokio::test]
async fn the_identity_stands_in_only_when_allowed_and_never_for_a_mistyped_secret() {
    let issuer = Issuer::start().await;
    let ambient = issuer.ambient("", &[]);
    for provider in providers(None) {
        let mistyped = access(&[("storage-account", "a"), ("Credentials", "x")]);
        for (access, ambient) in [(Access::default(), None), (mistyped, Some(&ambient))] {
            let result = Store::open_as(&provider, "b", &access, ambient).map(drop);
            assert!(matches!(result, Err(Error::MissingKey { .. })), "{provider:?}: {result:?}");
        }
    }
    let mock = Mock::start(Dialect::PickyS3(None)).await;
    let keys = super::aws_keys(KEY_ID, PASSWORD);
    Store::open_as(&s3(&mock.endpoint), BUCKET, &keys, Some(&ambient)).unwrap().list("").await.unwrap();
    assert_eq!(issuer.take_asked(), [""; 0]);
}

#[tokio::test]
async fn a_secret_without_keys_uses_the_identity_at_exactly_the_listed_host() {
    let issuer = Issuer::start().await;
    let ambient = issuer.ambient("https://listed.test", &[]);
    for blank in [access(&[]), access(&[("credentials", "\n"), ("config", "[default]\nregion = x")])] {
        let store = Store::open_as(&providers(Some("listed.test"))[0], "b", &blank, Some(&ambient)).unwrap();
        assert_eq!(store.remote.unwrap().bucket_url, "https://listed.test/b");
    }
}
