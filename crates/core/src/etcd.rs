//! Connections to single etcd members, with deadlines and readable errors.

use std::{net::SocketAddr, time::Duration};

use etcd_client::{Channel, Client, ConnectOptions, GetOptions, ResponseHeader};
use http::Uri;
use quorate_net::{BoxError, Certificate, Connector, Identity, Roots, Tls};
use tonic::transport::Endpoint;
use tower::{ServiceExt, util::BoxCloneSyncService};

pub use self::raw_watch::raw_watch;
use crate::{
    http::Pages,
    secret::{self, SecretData},
};

mod raw_watch;
#[cfg(test)]
#[cfg(feature = "real-etcd")]
mod real_etcd;

const CONNECT_DEADLINE: Duration = Duration::from_secs(5);
const METRICS_DEADLINE: Duration = Duration::from_secs(5);
const LARGEST_METRICS: usize = 4 << 20;
/// While users keep changing, a token can be stale again by the time that it is used.
const MOST_LOGINS: usize = 20;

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

    fn parse(&self) -> Result<Tls, Error> {
        let unusable = |file: &'static str| move |problem| Error::Failed(format!("the file of the {file} {problem}"));
        let chain = Certificate::read_all(&self.certificate).map_err(unusable("client certificate"))?;
        let identity = Identity::new(chain, &self.key).map_err(unusable("client key"))?;
        let roots = Certificate::read_all(&self.ca).map_err(unusable("CA"))?;
        Ok(Tls { roots: Roots::Only(roots), identity: Some(identity), ..Tls::default() })
    }
}

/// Without the files of a client, no server is trusted.
pub fn tls_of(tls: Option<&ClientTls>) -> Result<Tls, Error> {
    tls.map_or_else(|| Ok(Tls { roots: Roots::Only(Vec::new()), ..Tls::default() }), ClientTls::parse)
}

/// Makes a client for one endpoint. It connects at its first call; give each call a deadline with [`within`].
pub async fn connect(endpoint: &str, tls: Option<&ClientTls>) -> Result<Client, Error> {
    // Calls that find the token expired at the same time then share one login.
    let options = ConnectOptions::new().with_auto_token_refresh(true);
    Ok(Client::from_channel(channel(endpoint, tls, None)?, Some(options)).await?)
}

/// Like [`connect`], for an endpoint given by address whose certificate holds `server_name`.
pub async fn connect_as(endpoint: &str, tls: Option<&ClientTls>, server_name: &str) -> Result<Client, Error> {
    Ok(Client::from_channel(channel(endpoint, tls, Some(server_name))?, None).await?)
}

fn channel(endpoint: &str, tls: Option<&ClientTls>, server_name: Option<&str>) -> Result<Channel, Error> {
    let url = url(endpoint, tls.is_some())?;
    let tls = Tls { server_name: server_name.map(str::to_owned), http2: true, ..tls_of(tls)? };
    let connector = Connector::new(tls, CONNECT_DEADLINE);
    let endpoint = Endpoint::from(url)
        // etcd closes connections that ping while idle, or less than 5 s apart.
        .http2_keep_alive_interval(Duration::from_secs(10))
        .keep_alive_timeout(Duration::from_secs(10))
        .keep_alive_while_idle(false);
    let dialer = connector.clone();
    let channel = raw_watch::routed(move |window| {
        endpoint.clone().initial_stream_window_size(window).connect_with_connector_lazy(dialer.clone())
    });
    let channel = channel.map_err(move |error| connector.rejection().map_or_else(|| error.into(), BoxError::from));
    Ok(Channel::Custom(BoxCloneSyncService::new(channel)))
}

/// As in etcdctl, an endpoint with no scheme uses TLS if there is a certificate.
fn url(endpoint: &str, has_tls: bool) -> Result<Uri, Error> {
    let refuse = |problem: &str| Error::Failed(format!("the endpoint {problem}"));
    let url = match endpoint.split_once("://") {
        None => format!("{}://{endpoint}", if has_tls { "https" } else { "http" }),
        Some(("http", _)) if has_tls => return Err(refuse("must start with https:// to use a client certificate")),
        Some(("http" | "https", _)) => endpoint.to_owned(),
        Some(_) => return Err(refuse("must start with http:// or https://")),
    };
    url.parse().map_err(|error| refuse(&format!("is not a URL: {error}")))
}

/// Runs one call, or one read from a stream, under a deadline.
pub async fn within<T>(
    deadline: Duration,
    call: impl Future<Output = Result<T, etcd_client::Error>>,
) -> Result<T, Error> {
    tokio::time::timeout(deadline, call).await.map_err(|_| Error::Timeout(deadline))?.map_err(Error::from)
}

/// Whether etcd refused a call only because its token has expired, or is older than a change of any user or role.
pub fn is_stale_token(error: &str) -> bool {
    error.contains("invalid auth token") || error.contains("revision of auth store is old")
}

/// Like [`within`], and logs in again whenever the token is stale. A call that was refused for that had no effect.
///
/// etcd-client's own refresh knows nothing of changed users, or of a refusal in a stream.
pub async fn logged_in<T, Call: Future<Output = Result<T, etcd_client::Error>>>(
    client: &Client,
    deadline: Duration,
    call: impl Fn(Client) -> Call,
) -> Result<T, Error> {
    let calls = async {
        for _ in 0..MOST_LOGINS {
            match call(client.clone()).await {
                Err(error) if is_stale_token(&error.to_string()) => {}
                outcome => return outcome,
            }
            client.refresh_token().await?;
        }
        call(client.clone()).await
    };
    within(deadline, Box::pin(calls)).await
}

/// A linearizable read. An answer proves that the member has quorum and is current, which Status does not.
pub async fn linearizable_read(client: &mut Client, deadline: Duration) -> Result<ResponseHeader, Error> {
    let read =
        |mut client: Client| async move { client.get("health", Some(GetOptions::new().with_count_only())).await };
    let mut response = logged_in(client, deadline, read).await?;
    response.take_header().ok_or_else(|| Error::Failed("the answer had no header".to_owned()))
}

/// The metrics that a member serves on its client port. Some of its state is reported nowhere else.
#[derive(Clone)]
pub struct Metrics {
    pages: Pages,
    url: String,
}

impl Metrics {
    /// `route` resolves a host name to a fixed address, without DNS.
    pub fn of(endpoint: &str, tls: Option<&ClientTls>, route: Option<(&str, SocketAddr)>) -> Result<Self, Error> {
        let url = url(endpoint, tls.is_some())?;
        let address = route.filter(|(host, _)| url.host() == Some(host)).map(|(_, address)| address);
        let url = format!("{}/metrics", url.to_string().trim_end_matches('/'));
        Ok(Self { pages: Pages::new(tls_of(tls)?, address, METRICS_DEADLINE), url })
    }

    /// The value of a series that has no labels and counts something.
    pub async fn count(&self, name: &str) -> Result<i64, Error> {
        let page = self.pages.start_of(&self.url, None, LARGEST_METRICS).await;
        let page = page.map_err(|error| Error::Failed(format!("cannot read {}: {error}", self.url)))?;
        let value = |line: &str| line.strip_prefix(name)?.strip_prefix(' ')?.strip_suffix('\n')?.parse::<f64>().ok();
        let found = String::from_utf8_lossy(&page).split_inclusive('\n').find_map(value);
        found.map(|value| value as i64).ok_or_else(|| Error::Failed(format!("{} lacks {name}", self.url)))
    }
}
