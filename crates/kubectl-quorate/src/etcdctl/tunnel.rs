//! An HTTP proxy on loopback that forwards each connection to a member's pod, through the API server.
//!
//! Unlike a forwarded port, it lets etcdctl use the members' own names. So their certificates match, and `--cluster`
//! works.

use std::{
    collections::BTreeSet,
    net::{Ipv4Addr, SocketAddr},
};

use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use quorate_core::api::{CLIENT_PORT, EtcdCluster};
use tokio::{
    io::{self, AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader},
    net::{TcpListener, TcpStream},
    task::JoinSet,
};

use crate::{
    exit::{Failure, Outcome},
    output,
    session::Session,
};

const MAX_REQUEST: u64 = 8 << 10;

pub struct Tunnel {
    listener: TcpListener,
    address: SocketAddr,
    session: Session,
    members: Vec<String>,
}

impl Tunnel {
    pub async fn open(session: &Session, cluster: &EtcdCluster) -> Outcome<Self> {
        let failed = |error| Failure::new(format!("cannot listen on loopback for {}: {error}", cluster.name_any()));
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await.map_err(failed)?;
        let members = cluster
            .status
            .iter()
            .flat_map(|status| &status.members.details)
            .map(|member| member.name.clone())
            .collect();
        Ok(Self { address: listener.local_addr().map_err(failed)?, listener, session: session.clone(), members })
    }

    pub fn url(&self) -> String {
        format!("http://{}", self.address)
    }

    /// Ends only if it can take no more connections.
    pub async fn serve(&self) -> Failure {
        let (mut connections, mut told) = (JoinSet::new(), BTreeSet::new());
        loop {
            tokio::select! {
                accepted = self.listener.accept() => match accepted {
                    Ok((socket, _)) => drop(connections.spawn(forward(self.session.clone(), self.members.clone(), socket))),
                    Err(error) => return Failure::new(format!("cannot accept etcdctl's connection: {error}")),
                },
                // etcdctl keeps retrying and then reports only a timeout, so the cause is printed here.
                Some(ended) = connections.join_next() => {
                    if let Ok(Err(failure)) = ended && told.insert(failure.message.clone()) {
                        output::warn(&failure.message);
                    }
                }
            }
        }
    }
}

async fn forward(session: Session, members: Vec<String>, socket: TcpStream) -> Outcome<()> {
    let _ = socket.set_nodelay(true);
    let mut socket = BufReader::new(socket);
    let Some(target) = request(&mut socket).await else { return Ok(()) };
    let pod =
        member_of(&target, &members).ok_or_else(|| Failure::new(format!("{target} is not a member of the cluster")))?;
    let (api, action) =
        (session.api::<Pod>(), format!("forward a port to {pod}, which needs the right to pods/portforward"));
    let mut forwarder = session
        .call(&action, api.portforward(pod, &[CLIENT_PORT]))
        .await?
        .ok_or_else(|| session.missing("Pod", pod))?;
    if let Some(mut stream) = forwarder.take_stream(CLIENT_PORT)
        && socket.write_all(b"HTTP/1.1 200 OK\r\n\r\n").await.is_ok()
    {
        // Either side may hang up at any moment, and etcdctl decides whether that is an error.
        let _ = io::copy_bidirectional(&mut socket, &mut stream).await;
    }
    forwarder.abort();
    Ok(())
}

/// Reads a CONNECT request, and returns its `host:port`.
async fn request(socket: &mut BufReader<TcpStream>) -> Option<String> {
    let (mut limited, mut head) = (socket.take(MAX_REQUEST), String::new());
    while !head.ends_with("\r\n\r\n") {
        limited.read_line(&mut head).await.ok().filter(|length| *length > 0)?;
    }
    Some(head.strip_prefix("CONNECT ")?.split(' ').next()?.to_owned())
}

fn member_of<'a>(target: &str, members: &'a [String]) -> Option<&'a str> {
    let pod = target.strip_suffix(&format!(":{CLIENT_PORT}"))?.split('.').next()?;
    members.iter().map(String::as_str).find(|member| *member == pod)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_client_port_of_a_member_is_reached() {
        let members = ["db-a".to_owned()];
        assert_eq!(member_of("db-a.db.ns.svc.cluster.local:2379", &members), Some("db-a"));
        for target in ["db-a.db.ns.svc:2380", "other.db.ns.svc:2379", "db-a"] {
            assert_eq!(member_of(target, &members), None, "{target}");
        }
    }
}
