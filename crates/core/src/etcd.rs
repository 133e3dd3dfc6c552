//! Connections to single etcd members, with deadlines and readable errors.

use std::{net::SocketAddr, time::Duration};

use etcd_client::{Certificate, Client, ConnectOptions, GetOptions, Identity, ResponseHeader, TlsOptions};

use crate::secret::{self, SecretData};

const CONNECT_DEADLINE: Duration = Duration::from_secs(5);
const METRICS_DEADLINE: Duration = Duration::from_secs(5);
const LARGEST_METRICS: usize = 4 << 20;

/// A failed call. After either kind, a call that changes something may still have taken effect.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    #[error("no answer within {0:?}")]
    Timeout(Duration),
    #[error("{0}")]
    Failed(String),
}

impl From<etcd_client::Error> for Error {
    fn from(error: etcd_client::Error) -> Self {
        let (summary, cause) = match &error {
            etcd_client::Error::GRpcStatus(status) => (status.message().to_owned(), root_cause(status)),
            etcd_client::Error::TransportError(transport) => (transport.to_string(), root_cause(transport)),
            other => (other.to_string(), None),
        };
        Self::Failed(match cause {
            Some(cause) if !summary.contains(&cause) => format!("{summary}: {cause}"),
            _ => summary,
        })
    }
}

impl From<reqwest::Error> for Error {
    fn from(error: reqwest::Error) -> Self {
        Self::Failed(root_cause(&error).map_or_else(|| error.to_string(), |cause| format!("{error}: {cause}")))
    }
}

fn root_cause(error: &dyn std::error::Error) -> Option<String> {
    std::iter::successors(error.source(), |cause| cause.source()).last().map(ToString::to_string)
}

/// A client certificate, its key, and the CA that signed the servers, in PEM.
#[derive(Clone, PartialEq, Eq)]
pub struct ClientTls {
    pub certificate: Vec<u8>,
    pub key: Vec<u8>,
    pub ca: Vec<u8>,
}

impl ClientTls {
    pub fn from_secret(secret: &SecretData) -> Result<Self, secret::Error> {
        let [certificate, key, ca] = secret.tls_keys("etcd-client").map(|key| secret.require(&key).map(<[u8]>::to_vec));
        Ok(Self { certificate: certificate?, key: key?, ca: ca? })
    }
}

/// Makes a client for one endpoint. It connects at its first call; give each call a deadline with [`within`].
pub async fn connect(endpoint: &str, tls: Option<&ClientTls>) -> Result<Client, Error> {
    open(endpoint, tls, TlsOptions::new()).await
}

/// Like [`connect`], for an endpoint given by address whose certificate holds `server_name`.
pub async fn connect_as(endpoint: &str, tls: Option<&ClientTls>, server_name: &str) -> Result<Client, Error> {
    open(endpoint, tls, TlsOptions::new().domain_name(server_name)).await
}

async fn open(endpoint: &str, tls: Option<&ClientTls>, tls_options: TlsOptions) -> Result<Client, Error> {
    let mut options = ConnectOptions::new()
        .with_connect_timeout(CONNECT_DEADLINE)
        // etcd closes connections that ping while idle, or less than 5 s apart.
        .with_keep_alive(Duration::from_secs(10), Duration::from_secs(10))
        .with_keep_alive_while_idle(false);
    if let Some(tls) = tls {
        let identity = Identity::from_pem(&tls.certificate, &tls.key);
        options = options.with_tls(tls_options.ca_certificate(Certificate::from_pem(&tls.ca)).identity(identity));
    }
    within(CONNECT_DEADLINE, Client::connect([endpoint], Some(options))).await
}

/// Runs one call, or one read from a stream, under a deadline.
pub async fn within<T>(
    deadline: Duration,
    call: impl Future<Output = Result<T, etcd_client::Error>>,
) -> Result<T, Error> {
    tokio::time::timeout(deadline, call).await.map_err(|_| Error::Timeout(deadline))?.map_err(Error::from)
}

/// A linearizable read. An answer proves that the member has quorum and is current, which Status does not.
pub async fn linearizable_read(client: &mut Client, deadline: Duration) -> Result<ResponseHeader, Error> {
    let mut response = within(deadline, client.get("health", Some(GetOptions::new().with_count_only()))).await?;
    response.take_header().ok_or_else(|| Error::Failed("the answer had no header".to_owned()))
}

/// The metrics that a member serves on its client port. Some of its state is reported nowhere else.
#[derive(Clone)]
pub struct Metrics {
    http: reqwest::Client,
    url: String,
}

impl Metrics {
    /// `route` resolves a host name to a fixed address, without DNS.
    pub fn of(endpoint: &str, tls: Option<&ClientTls>, route: Option<(&str, SocketAddr)>) -> Result<Self, Error> {
        let mut http = reqwest::Client::builder().no_proxy().redirect(reqwest::redirect::Policy::none());
        http = match tls {
            Some(tls) => http
                .tls_certs_only(reqwest::Certificate::from_pem_bundle(&tls.ca)?)
                .identity(reqwest::Identity::from_pem(&[&tls.certificate[..], &tls.key].join(&b'\n'))?),
            None => http.tls_certs_only([]),
        };
        if let Some((host, address)) = route {
            http = http.resolve(host, address);
        }
        Ok(Self { http: http.http1_only().timeout(METRICS_DEADLINE).build()?, url: format!("{endpoint}/metrics") })
    }

    /// The value of a series that has no labels and counts something.
    pub async fn count(&self, name: &str) -> Result<i64, Error> {
        let (mut answer, mut page) = (self.http.get(&self.url).send().await?.error_for_status()?, Vec::new());
        while page.len() < LARGEST_METRICS
            && let Some(chunk) = answer.chunk().await?
        {
            page.extend_from_slice(&chunk);
        }
        let value = |line: &str| line.strip_prefix(name)?.strip_prefix(' ')?.strip_suffix('\n')?.parse::<f64>().ok();
        let found = String::from_utf8_lossy(&page).split_inclusive('\n').find_map(value);
        found.map(|value| value as i64).ok_or_else(|| Error::Failed(format!("{} lacks {name}", self.url)))
    }
}
