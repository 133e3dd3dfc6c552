//! Tells the operator how far a container is, and the kubelet when the replay has ended. Nothing here is secret.

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};

use axum::{Router, http::StatusCode, routing::get};
use quorate_core::reason::{Finding, Reason};
use tokio::{net::TcpListener, sync::watch};

use crate::donor::{DonorProgress, PROGRESS_PORT};

#[derive(Default)]
pub(super) struct Progress {
    current: watch::Sender<DonorProgress>,
    is_replayed: watch::Sender<bool>,
}

impl Progress {
    pub async fn serve() -> Result<Self, Finding> {
        // `[::]` takes both families; the second address is for hosts without IPv6.
        let everywhere: [SocketAddr; 2] =
            [(Ipv6Addr::UNSPECIFIED, PROGRESS_PORT).into(), (Ipv4Addr::UNSPECIFIED, PROGRESS_PORT).into()];
        let listener = TcpListener::bind(&everywhere[..])
            .await
            .map_err(|error| Reason::DonorFailed.because(format!("cannot listen on port {PROGRESS_PORT}: {error}")))?;
        let progress = Self::default();
        let (current, is_replayed) = (progress.current.subscribe(), progress.is_replayed.subscribe());
        let current = async move || serde_json::json!(*current.borrow()).to_string();
        let replayed =
            async move || if *is_replayed.borrow() { StatusCode::OK } else { StatusCode::SERVICE_UNAVAILABLE };
        let router = Router::new().route("/", get(current)).route("/replayed", get(replayed));
        tokio::spawn(axum::serve(listener, router).into_future());
        Ok(progress)
    }

    pub fn add_bytes(&self, bytes: u64) {
        self.current.send_modify(|now| now.bytes = Some(now.bytes.unwrap_or(0).saturating_add_unsigned(bytes)));
    }

    pub fn reach(&self, revision: i64) {
        self.current.send_modify(|now| now.revision = Some(revision));
    }

    pub fn count_unknown_ttls(&self, count: usize) {
        self.current.send_modify(|now| now.unknown_ttls = count);
    }

    pub fn end_replay(&self) {
        self.is_replayed.send_replace(true);
    }
}
