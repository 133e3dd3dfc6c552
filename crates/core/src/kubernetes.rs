//! A client for the Kubernetes API, with the same TLS as every other connection.

use std::{fs, time::Duration};

use base64::{Engine, prelude::BASE64_STANDARD};
use hyper_timeout::TimeoutConnector;
use hyper_util::{
    client::legacy,
    rt::{TokioExecutor, TokioTimer},
};
use kube::{
    Client, Config,
    client::{ConfigExt, retry::RetryPolicy},
};
use quorate_net::{BoxError, Certificate, Connector, Identity, Proxies, Roots, Tls};
use secrecy::ExposeSecret;
use tower::{ServiceBuilder, retry::RetryLayer};

const CONNECT_DEADLINE: Duration = Duration::from_secs(30);

/// In place of `Client::try_from`, whose TLS refuses some certificates that kubectl takes, takes a common name for a
/// host, and does not follow a change of the cluster's CA.
pub fn client(config: &Config) -> Result<Client, BoxError> {
    let server_name = config.tls_server_name.clone().filter(|name| !name.is_empty());
    let tls = Tls { roots: roots(config)?, identity: identity(config)?, server_name, http2: false };
    let mut connector = Connector::new(tls, config.connect_timeout.unwrap_or(CONNECT_DEADLINE));
    let mut headers = config.clone();
    if let Some(proxy) = &config.proxy_url {
        let proxies = Proxies::builder().all(proxy.to_string()).build();
        proxies.intercept(&config.cluster_url).ok_or("the proxy must start with http://, https:// or socks5://")?;
        connector = connector.with_proxies(proxies);
        let credentials = connector.proxy_authorization(&config.cluster_url);
        headers.headers.extend(credentials.map(|value| (http::header::PROXY_AUTHORIZATION, value)));
    }
    let mut connector = TimeoutConnector::new(connector);
    connector.set_read_timeout(config.read_timeout);
    connector.set_write_timeout(config.write_timeout);
    connector.set_reset_reader_on_write(config.reset_reader_on_write);
    let service = ServiceBuilder::new()
        .layer(config.base_uri_layer())
        .option_layer(config.default_retry.then(|| RetryLayer::new(RetryPolicy::server_retry())))
        .option_layer(config.auth_layer()?)
        .layer(headers.extra_headers_layer()?)
        .map_err(BoxError::from)
        .service(legacy::Client::builder(TokioExecutor::new()).pool_timer(TokioTimer::new()).build(connector));
    Ok(Client::new(service, &config.default_namespace))
}

fn roots(config: &Config) -> Result<Roots, BoxError> {
    Ok(match (&config.root_cert_file, &config.root_cert) {
        _ if config.accept_invalid_certs => Roots::Unchecked,
        (Some(file), _) => Roots::File(file.clone()),
        (None, Some(roots)) => {
            let roots = roots.iter().map(|der| Certificate::from_der(der)).collect::<Option<_>>();
            Roots::Only(roots.ok_or("certificate-authority holds a damaged certificate")?)
        }
        (None, None) => Roots::System,
    })
}

fn identity(config: &Config) -> Result<Option<Identity>, BoxError> {
    let user = &config.auth_info;
    if user.exec.is_some() {
        // Only kube can run the credential plugin, and this is the one way in which it gives out the certificate.
        let identity = Identity::of_connector(config.openssl_ssl_connector_builder()?);
        return Ok(identity.transpose().map_err(|problem| format!("the user's key {problem}"))?);
    }
    let key_data = user.client_key_data.as_ref().map(ExposeSecret::expose_secret);
    let chain = load("client-certificate", user.client_certificate_data.as_deref(), user.client_certificate.as_deref());
    match (chain?, load("client-key", key_data, user.client_key.as_deref())?) {
        (None, None) => Ok(None),
        (Some(chain), Some(key)) => {
            let chain = Certificate::read_all(&chain).map_err(|problem| format!("client-certificate {problem}"))?;
            Ok(Some(Identity::new(chain, &key).map_err(|problem| format!("client-key {problem}"))?))
        }
        _ => Err("client-certificate and client-key must be given together".into()),
    }
}

fn load(field: &str, data: Option<&str>, path: Option<&str>) -> Result<Option<Vec<u8>>, String> {
    match (data.filter(|data| !data.is_empty()), path.filter(|path| !path.is_empty())) {
        (Some(data), _) => {
            let data: String = data.split_whitespace().collect();
            BASE64_STANDARD.decode(data).map(Some).map_err(|_| format!("{field}-data is not base64"))
        }
        (None, Some(path)) => fs::read(path).map(Some).map_err(|error| format!("{field}: cannot read {path}: {error}")),
        (None, None) => Ok(None),
    }
}

#[cfg(test)]
mod tests {
    use kube::config::KubeConfigOptions;
    use quorate_net::testing::{KEYS, Made, P256};
    use serde_json::{Value, json};

    use super::*;

    fn data(text: &str) -> String {
        BASE64_STANDARD.encode(format!("\u{feff}# Ours\r\n{}", text.replace('\n', "\r\n  ")))
    }

    /// The head of the request as the server saw it, or the error with its causes.
    async fn ask(port: u16, mut cluster: Value, user: Value) -> Result<String, String> {
        cluster["server"] = format!("https://127.0.0.1:{port}").into();
        let file = json!({
            "current-context": "a",
            "contexts": [{"name": "a", "context": {"cluster": "a", "user": "a"}}],
            "clusters": [{"name": "a", "cluster": cluster}],
            "users": [{"name": "a", "user": user}],
        });
        let file = serde_json::from_value(file).unwrap();
        let mut config = Config::from_custom_kubeconfig(file, &KubeConfigOptions::default()).await.unwrap();
        config.proxy_url = None;
        let client = client(&config).map_err(|error| error.to_string())?;
        client.request_text(http::Request::get("/version").body(Vec::new()).unwrap()).await.map_err(|error| {
            let causes = std::iter::successors(Some::<&dyn std::error::Error>(&error), |error| error.source());
            causes.map(ToString::to_string).collect()
        })
    }

    #[tokio::test]
    async fn a_kubeconfig_may_hold_every_kind_of_key_and_a_certificate_with_no_extensions() {
        for key in KEYS {
            let ca = Made::self_signed("ca", key);
            let me = ca.sign("me", key, "", "");
            let user = json!({"client-certificate-data": data(&me.certificate), "client-key-data": data(&me.key)});
            let cluster = json!({"certificate-authority-data": data(&ca.certificate)});
            ask(ca.serve(Some(&ca)).await, cluster, user).await.unwrap();
        }
    }

    #[tokio::test]
    async fn a_credential_plugin_may_give_a_certificate_or_a_token() {
        const VERSION: &str = "client.authentication.k8s.io/v1";
        let ca = Made::self_signed("ca", P256);
        let me = ca.sign("me", P256, "", "");
        let cluster = json!({"certificate-authority-data": data(&ca.certificate)});
        let giving = |status| {
            let output = json!({"apiVersion": VERSION, "kind": "ExecCredential", "status": status}).to_string();
            json!({"exec": {"apiVersion": VERSION, "command": "printf", "args": ["%s", output], "interactiveMode": "Never"}})
        };
        let user = giving(json!({"clientCertificateData": me.certificate, "clientKeyData": me.key}));
        ask(ca.serve(Some(&ca)).await, cluster.clone(), user).await.unwrap();
        let head = ask(ca.serve(None).await, cluster, giving(json!({"token": "t"}))).await.unwrap();
        assert!(head.contains("Bearer t"), "{head}");
    }

    #[tokio::test]
    async fn the_server_is_checked_unless_the_kubeconfig_says_not_to() {
        let (ca, other) = (Made::self_signed("ca", P256), Made::self_signed("other", P256));
        let (port, [ours, theirs]) = (ca.serve(None).await, [&ca, &other].map(|made| data(&made.certificate)));
        for (cluster, refusal) in [
            (json!({"certificate-authority-data": theirs}), Some("\"CN=ca\" is not signed by a trusted CA")),
            (json!({"certificate-authority-data": ours, "tls-server-name": "ca"}), Some("\"CN=ca\" lacks ca among")),
            (json!({"certificate-authority-data": ours, "tls-server-name": "localhost"}), None),
            (json!({"insecure-skip-tls-verify": true}), None),
        ] {
            match (ask(port, cluster, json!({})).await, refusal) {
                (Ok(_), None) => {}
                (Err(error), Some(words)) if error.contains(words) => {}
                other => panic!("{other:?}"),
            }
        }
    }
}
