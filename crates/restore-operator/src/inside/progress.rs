//! Tells the operator how far a container is, and the kubelet when the replay has ended. Nothing here is secret.

use std::{
    net::{Ipv4Addr, Ipv6Addr, SocketAddr},
    sync::{Arc, Mutex, MutexGuard, PoisonError},
};

use axum::{Router, http::StatusCode, routing::get};
use serde::{Deserialize, Serialize};
use tokio::net::TcpListener;

use crate::{donor::PROGRESS_PORT, note::Note};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Figures {
    pub bytes: Option<i64>,
    pub revision: Option<i64>,
    /// After a replay, the number of leases whose TTL the log did not have.
    #[serde(default)]
    pub unknown_ttls: usize,
}

#[derive(Default)]
struct State {
    figures: Figures,
    is_replayed: bool,
}

#[derive(Clone, Default)]
pub(super) struct Progress(Arc<Mutex<State>>);

impl Progress {
    pub async fn serve() -> Result<Self, Note> {
        // `[::]` takes both families; the second address is for hosts without IPv6.
        let everywhere: [SocketAddr; 2] =
            [(Ipv6Addr::UNSPECIFIED, PROGRESS_PORT).into(), (Ipv4Addr::UNSPECIFIED, PROGRESS_PORT).into()];
        let listener = TcpListener::bind(&everywhere[..])
            .await
            .map_err(|error| Note::new("DonorFailed", format!("cannot listen on port {PROGRESS_PORT}: {error}")))?;
        let progress = Self::default();
        let (figures, replay) = (progress.clone(), progress.clone());
        let figures = async move || serde_json::json!(figures.state().figures).to_string();
        let replayed =
            async move || if replay.state().is_replayed { StatusCode::OK } else { StatusCode::SERVICE_UNAVAILABLE };
        let router = Router::new().route("/", get(figures)).route("/replayed", get(replayed));
        tokio::spawn(axum::serve(listener, router).into_future());
        Ok(progress)
    }

    pub fn add_bytes(&self, bytes: u64) {
        let figures = &mut self.state().figures;
        figures.bytes = Some(figures.bytes.unwrap_or(0).saturating_add_unsigned(bytes));
    }

    pub fn reach(&self, revision: i64) {
        self.state().figures.revision = Some(revision);
    }

    pub fn count_unknown_ttls(&self, count: usize) {
        self.state().figures.unknown_ttls = count;
    }

    pub fn end_replay(&self) {
        self.state().is_replayed = true;
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
