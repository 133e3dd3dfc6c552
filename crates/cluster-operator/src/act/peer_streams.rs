//! Makes a member that has no leader give up the connections on which it writes to its peers.
//!
//! From 3.5 on, etcd does not time these streams out. After a partition they stay silent until TCP retransmits, which
//! takes about as long again as the partition did. A member keeps only the newest stream that was asked for in a peer's
//! name. So one that is opened and closed makes it dial that peer for each message, until the peer comes back.

use std::{
    net::{IpAddr, SocketAddr},
    time::Duration,
};

use futures::future::join_all;
use http_body_util::{BodyExt, Limited};
use hyper::Request;
use quorate_core::{
    api::{ClusterId, MemberId},
    etcd::{ClientTls, tls_of},
};
use quorate_net::{BoxError, Client, Connector, Tls};
use tokio::time::{sleep, timeout};

use crate::names::{METRICS_PORT, PEER_PORT};

const PERIOD: Duration = Duration::from_secs(1);
/// A reset loses a few messages, so elections get this long between two.
const SPACING: Duration = Duration::from_secs(10);
const LONGEST_ANSWER: usize = 1024;
/// One for log entries, and one for all other messages.
const STREAMS: [&str; 2] = ["msgapp", "message"];

#[derive(Clone, PartialEq, Eq)]
pub(super) struct PeerStreams {
    pub cluster: ClusterId,
    pub member: MemberId,
    pub peer_url: String,
    pub address: IpAddr,
    pub peers: Vec<MemberId>,
    pub tls: Option<ClientTls>,
}

impl PeerStreams {
    pub async fn reset_while_leaderless(self) {
        loop {
            if !matches!(timeout(PERIOD, self.is_leaderless()).await, Ok(Ok(true))) {
                sleep(PERIOD).await;
                continue;
            }
            let resets = self.peers.iter().flat_map(|peer| STREAMS.map(|stream| self.reset(*peer, stream)));
            // While its peer port is cut off, keep trying, so that the reset comes as soon as it can help.
            let Ok(outcomes) = timeout(PERIOD * 2, join_all(resets)).await else { continue };
            let failure = outcomes.into_iter().find_map(Result::err);
            tracing::debug!(member = %self.member, ?failure, "reset the streams of a member that has no leader");
            sleep(SPACING).await;
        }
    }

    async fn is_leaderless(&self) -> Result<bool, BoxError> {
        let url = format!("http://{}/health?exclude=NOSPACE", SocketAddr::new(self.address, METRICS_PORT));
        let client = Client::new(Connector::new(Tls::default(), PERIOD));
        let answer = client.send(Request::get(url).body(String::new())?).await?;
        let page = Limited::new(answer.into_body(), LONGEST_ANSWER).collect().await?.to_bytes();
        Ok(str::from_utf8(&page)?.contains("RAFT NO LEADER"))
    }

    async fn reset(&self, peer: MemberId, stream: &str) -> Result<(), BoxError> {
        let address = SocketAddr::new(self.address, PEER_PORT);
        let connector = Connector::new(tls_of(self.tls.as_ref())?, SPACING).with_route(move |_, _| Some(address));
        let request = Request::get(format!("{}/raft/stream/{stream}/{peer}", self.peer_url))
            // etcd only checks that it is 3 or later.
            .header("X-Server-Version", "3.5.0")
            .header("X-Etcd-Cluster-ID", self.cluster.to_string())
            .header("X-Raft-To", self.member.to_string());
        let status = Client::new(connector).send(request.body(String::new())?).await?.status();
        if status.is_success() { Ok(()) } else { Err(format!("etcd answers {status}").into()) }
    }
}
