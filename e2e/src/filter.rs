//! Faults between one pod and what it talks to.

use std::{
    net::{IpAddr, SocketAddr},
    process::Command,
    sync::{Arc, Mutex, PoisonError},
};

use anyhow::Result;
use bytes::Bytes;
use h2::{RecvStream, SendStream, client::SendRequest, server::SendResponse};
use http::{Request, Response};
use tokio::{
    net::{TcpListener, TcpStream},
    task::JoinSet,
};

use crate::{Member, Replica, Testbed, command::against_testbed, repository};

const SCRIPT: &str = "e2e/testbed/cluster";
const MEMBERSHIP_CALLS: [&str; 3] = ["MemberAdd", "MemberPromote", "MemberRemove"];

/// Packet filter rules about one pod. Dropping this removes them.
pub struct Filter {
    hub: IpAddr,
    pod: String,
    node: String,
    proxies: JoinSet<()>,
    dropped: Arc<Mutex<Vec<String>>>,
}

impl Testbed {
    pub fn filter(&self, replica: &Replica) -> Filter {
        self.filter_at(replica.ip, &replica.node)
    }

    fn filter_at(&self, pod: IpAddr, node: &str) -> Filter {
        let (pod, node) = (pod.to_string(), node.trim_start_matches('n').to_owned());
        Filter { hub: self.hub, pod, node, proxies: JoinSet::new(), dropped: Arc::default() }
    }

    /// Drops a member's raft traffic. Clients and the operators still reach it.
    pub async fn cut_from_peers(&self, member: &Member) -> Result<Filter> {
        let filter = self.filter_at(member.ip, &member.node);
        filter.run("cut-peers", &[]).await?;
        Ok(filter)
    }

    /// Drops the calls of clients and the operators to a member. It still votes.
    pub async fn cut_from_clients(&self, member: &Member) -> Result<Filter> {
        let filter = self.filter_at(member.ip, &member.node);
        filter.run("cut-clients", &[]).await?;
        Ok(filter)
    }
}

impl Filter {
    async fn run(&self, command: &str, args: &[&str]) -> Result<String> {
        against_testbed(repository().join(SCRIPT), &[&[command, &self.node, &self.pod], args].concat(), "").await
    }

    /// Drops, from now on, every packet of the pod's open watches. Returns how many there are.
    pub async fn swallow_watches(&self) -> Result<usize> {
        Ok(self.run("swallow-watches", &[]).await?.lines().count())
    }

    /// Sends the pod's calls to a member without TLS through a proxy. It passes on every call, and every reply but
    /// that to a change of membership that worked.
    pub async fn drop_membership_replies(&mut self, member: &Member) -> Result<()> {
        let listener = TcpListener::bind((self.hub, 0)).await?;
        let port = listener.local_addr()?.port().to_string();
        let (upstream, dropped) = (SocketAddr::new(member.ip, 2379), self.dropped.clone());
        self.proxies.spawn(async move {
            while let Ok((connection, _)) = listener.accept().await {
                tokio::spawn(proxy(connection, upstream, dropped.clone()));
            }
        });
        self.run("divert", &[&member.ip.to_string(), &port]).await.map(drop)
    }

    /// The calls whose replies were dropped, in order.
    pub fn dropped(&self) -> Vec<String> {
        self.dropped.lock().unwrap_or_else(PoisonError::into_inner).clone()
    }
}

impl Drop for Filter {
    fn drop(&mut self) {
        let removed = Command::new(repository().join(SCRIPT)).args(["unfilter", &self.node, &self.pod]).status();
        if !removed.is_ok_and(|status| status.success()) {
            eprintln!("the packet filter of {} is still in place", self.pod);
        }
    }
}

async fn proxy(connection: TcpStream, upstream: SocketAddr, dropped: Arc<Mutex<Vec<String>>>) -> Result<()> {
    let upstream = TcpStream::connect(upstream).await?;
    for stream in [&connection, &upstream] {
        stream.set_nodelay(true)?;
    }
    let (sender, driver) = h2::client::handshake(upstream).await?;
    tokio::spawn(driver);
    let mut calls = h2::server::handshake(connection).await?;
    while let Some((request, reply)) = calls.accept().await.transpose()? {
        tokio::spawn(relay(request, reply, sender.clone(), dropped.clone()));
    }
    Ok(())
}

async fn relay(
    request: Request<RecvStream>,
    mut reply: SendResponse<Bytes>,
    upstream: SendRequest<Bytes>,
    dropped: Arc<Mutex<Vec<String>>>,
) -> Result<()> {
    let (head, body) = request.into_parts();
    let call = head.uri.path().rsplit('/').next().unwrap_or_default().to_owned();
    let (response, sink) = upstream.ready().await?.send_request(Request::from_parts(head, ()), false)?;
    copy(body, sink).await?;
    let (head, body) = response.await?.into_parts();
    // gRPC puts the status in the head only when there is no answer to follow.
    let is_refusal = head.headers.contains_key("grpc-status");
    if !is_refusal && MEMBERSHIP_CALLS.contains(&call.as_str()) {
        dropped.lock().unwrap_or_else(PoisonError::into_inner).push(call);
        // Send no reply, until the caller gives up.
        std::future::poll_fn(|context| reply.poll_reset(context)).await?;
        return Ok(());
    }
    let sink = reply.send_response(Response::from_parts(head, ()), is_refusal)?;
    if is_refusal { Ok(()) } else { copy(body, sink).await }
}

async fn copy(mut from: RecvStream, mut to: SendStream<Bytes>) -> Result<()> {
    while let Some(data) = from.data().await.transpose()? {
        from.flow_control().release_capacity(data.len())?;
        to.send_data(data, false)?;
    }
    match from.trailers().await? {
        Some(trailers) => Ok(to.send_trailers(trailers)?),
        None => Ok(to.send_data(Bytes::new(), true)?),
    }
}
