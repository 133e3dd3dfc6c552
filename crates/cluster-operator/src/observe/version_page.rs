//! The cluster's version, as a member has it. Before 3.7, the metrics of one that began from a snapshot lack it.

use std::{
    net::{IpAddr, SocketAddr},
    time::Duration,
};

use quorate_core::{
    etcd::{ClientTls, tls_of},
    http::Pages,
};

use crate::names::CLIENT_PORT;

const LARGEST: usize = 4 << 10;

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
    let url = format!("{}://{host}:{CLIENT_PORT}/version", if tls.is_some() { "https" } else { "http" });
    let pages = Pages::new(tls_of(tls).ok()?, Some(SocketAddr::new(address, CLIENT_PORT)), deadline);
    let page = pages.get(&url, None, LARGEST).await.ok()?;
    Some(serde_json::from_slice::<Versions>(&page).ok()?.etcdcluster)
}
