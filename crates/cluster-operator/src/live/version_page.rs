//! The cluster's version, from a member whose metrics do not tell it.

use std::{
    net::{IpAddr, SocketAddr},
    time::Duration,
};

use quorate_core::etcd::ClientTls;
use reqwest::{Certificate, Client, Identity};

use crate::names::CLIENT_PORT;

pub(super) async fn cluster_version(
    host: &str,
    address: IpAddr,
    tls: Option<&ClientTls>,
    deadline: Duration,
) -> Option<String> {
    // etcd's client port takes HTTP/2 for gRPC.
    let client = Client::builder().no_proxy().http1_only().timeout(deadline);
    let client = client.resolve(host, SocketAddr::new(address, CLIENT_PORT));
    let (scheme, client) = match tls {
        None => ("http", client.tls_certs_only([])),
        Some(tls) => {
            let identity = Identity::from_pem(&[&tls.key[..], b"\n", &tls.certificate].concat()).ok()?;
            ("https", client.tls_certs_only(Certificate::from_pem_bundle(&tls.ca).ok()?).identity(identity))
        }
    };
    let page = client.build().ok()?.get(format!("{scheme}://{host}:{CLIENT_PORT}/version")).send().await.ok()?;
    let versions: serde_json::Value = serde_json::from_slice(&page.bytes().await.ok()?).ok()?;
    Some(versions.get("etcdcluster")?.as_str()?.to_owned())
}
