//! Where the URL of a joined source leads, for a pod in the cluster's namespace.

use std::{net::SocketAddr, time::Duration};

use hyper::Uri;
use quorate_core::etcd::{ClientTls, tls_of};
use quorate_net::{Connector, root_cause};
use tokio::{
    net::{TcpStream, lookup_host},
    time::timeout,
};
use tower::ServiceExt;

use super::login::DEADLINE;
use crate::names::CLIENT_PORT;

const LOOKUP_DEADLINE: Duration = Duration::from_secs(2);

pub(super) struct Address {
    pub url: Uri,
    pub host: String,
    pub socket: SocketAddr,
    pub is_https: bool,
}

impl Address {
    /// As in etcdctl, a URL with no scheme uses TLS if there is a certificate. The error follows the URL.
    pub async fn of(url: &str, has_tls: bool, namespace: &str) -> Result<Self, String> {
        let (scheme, rest) =
            url.trim().split_once("://").unwrap_or((if has_tls { "https" } else { "http" }, url.trim()));
        let url = format!("{scheme}://{rest}").parse::<Uri>().ok().filter(|_| ["http", "https"].contains(&scheme));
        let url = url.ok_or("is no URL that starts with http:// or https://")?;
        let (host, port) =
            (url.host().unwrap_or_default().trim_matches(['[', ']']).to_owned(), url.port_u16().unwrap_or(CLIENT_PORT));
        // The operator's search domains are those of its own namespace.
        let is_short = host.matches('.').count() <= 1 && !host.contains(':');
        let nearby = is_short.then(|| format!("{host}.{namespace}.svc"));
        for name in nearby.into_iter().chain([host.clone()]) {
            let found = timeout(LOOKUP_DEADLINE, lookup_host((name, port))).await.ok().and_then(Result::ok);
            if let Some(socket) = found.and_then(|mut sockets| sockets.next()) {
                return Ok(Self { url, host, socket, is_https: scheme == "https" });
            }
        }
        Err(format!("does not resolve from the namespace {namespace}"))
    }

    pub async fn is_open(&self) -> bool {
        matches!(timeout(LOOKUP_DEADLINE, TcpStream::connect(self.socket)).await, Ok(Ok(_)))
    }

    /// Opens a connection, and checks the server's certificate.
    pub async fn connect(&self, tls: Option<&ClientTls>) -> Result<(), String> {
        let (tls, socket) = (tls_of(tls).map_err(|error| error.to_string())?, self.socket);
        let connector = Connector::new(tls, DEADLINE).with_route(move |_, _| Some(socket));
        connector
            .oneshot(self.url.clone())
            .await
            .map(drop)
            .map_err(|error| format!("cannot be reached ({})", root_cause(&*error)))
    }
}
