//! The cluster's version, from a member whose metrics do not tell it.

use std::{
    net::{IpAddr, SocketAddr},
    time::Duration,
};

use quorate_core::etcd::ClientTls;
use reqwest::{Certificate, Client, Identity};

use super::page;
use crate::names::CLIENT_PORT;

#[derive(serde::Deserialize)]
struct Versions {
    etcdcluster: String,
}

pub(super) async fn cluster_version(
    host: &str,
    address: IpAddr,
    tls: Option<&ClientTls>,
    deadline: Duration,
) -> Option<String> {
    // etcd's client port takes HTTP/2 for gRPC.
    let client = Client::builder().http1_only().resolve(host, SocketAddr::new(address, CLIENT_PORT));
    let (scheme, client) = match tls {
        None => ("http", client.tls_certs_only([])),
        Some(tls) => {
            let identity = Identity::from_pem(&[&tls.key[..], b"\n", &tls.certificate].concat()).ok()?;
            ("https", client.tls_certs_only(Certificate::from_pem_bundle(&tls.ca).ok()?).identity(identity))
        }
    };
    let page = page::get(client, format!("{scheme}://{host}:{CLIENT_PORT}/version"), deadline).await?;
    Some(serde_json::from_slice::<Versions>(&page).ok()?.etcdcluster)
}
