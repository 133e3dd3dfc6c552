//! Metrics and probes. Neither probe depends on the API or on the lease: a standby is healthy and ready.

use std::{
    io,
    net::{Ipv4Addr, Ipv6Addr, SocketAddr},
    sync::Arc,
};

use axum::{
    Router,
    http::{StatusCode, header::CONTENT_TYPE},
    routing::get,
};
use prometheus_client::{encoding::text::encode, registry::Registry};
use tokio::net::TcpListener;

const DEFAULT_PORT: u16 = 8080;
const OPEN_METRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

pub(super) async fn listen(address: Option<SocketAddr>) -> io::Result<TcpListener> {
    // `[::]` takes both families; the second address is for hosts without IPv6.
    let everywhere = [(Ipv6Addr::UNSPECIFIED, DEFAULT_PORT).into(), (Ipv4Addr::UNSPECIFIED, DEFAULT_PORT).into()];
    TcpListener::bind(if address.is_some() { address.as_slice() } else { &everywhere }).await
}

pub(super) async fn serve(listener: TcpListener, registry: Registry) {
    let registry = Arc::new(registry);
    let metrics = async move || {
        let mut text = String::new();
        encode(&mut text, &registry)
            .map(|()| ([(CONTENT_TYPE, OPEN_METRICS)], text))
            .map_err(|_| StatusCode::INTERNAL_SERVER_ERROR)
    };
    let router = Router::new()
        .route("/metrics", get(metrics))
        .route("/healthz", get(async || "ok\n"))
        .route("/readyz", get(async || "ok\n"));
    if let Err(error) = axum::serve(listener, router).await {
        tracing::error!(%error, "stopped serving metrics and probes");
    }
}
