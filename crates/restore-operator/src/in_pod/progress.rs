//! Tells the operator how far a container is. Nothing here is secret.

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};

use axum::{Router, routing::get};
use quorate_core::{
    reason::{Finding, Reason},
    seed::port::PROGRESS,
};
use tokio::{net::TcpListener, sync::watch};

use crate::job::Progress;

pub(super) type Report = watch::Sender<Progress>;

pub(super) async fn serve() -> Result<Report, Finding> {
    // `[::]` takes both families; the second address is for hosts without IPv6.
    let everywhere: [SocketAddr; 2] =
        [(Ipv6Addr::UNSPECIFIED, PROGRESS).into(), (Ipv4Addr::UNSPECIFIED, PROGRESS).into()];
    let listener = TcpListener::bind(&everywhere[..]).await;
    let listener =
        listener.map_err(|error| Reason::DonorFailed.because(format!("cannot listen on port {PROGRESS}: {error}")))?;
    let (report, current) = watch::channel(Progress::default());
    let current = async move || serde_json::json!(*current.borrow()).to_string();
    tokio::spawn(axum::serve(listener, Router::new().route("/", get(current))).into_future());
    Ok(report)
}
