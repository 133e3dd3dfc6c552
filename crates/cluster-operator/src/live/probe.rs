//! Asks every member about itself, all at once.
//!
//! Members are dialled at their pod's address, with their name checked in TLS, so that neither a DNS cache nor a DNS
//! outage stands between the operator and the truth.

use std::{
    collections::BTreeMap,
    net::{IpAddr, SocketAddr},
    time::Duration,
};

use etcd_client::Client;
use futures::future::join_all;
use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use quorate_core::{
    api::{ClusterId, MemberId},
    etcd::{self, ClientTls, within},
};
use tokio::time::timeout;

use super::pod_view;
use crate::{
    names::{CLIENT_PORT, METRICS_PORT, Names, PEER_PORT, host_of},
    observed::{Answer, EtcdMember, Owner, PodState, Quorum},
};

/// Longer than an election with etcd's default timeout, so that a change of leader is not taken for an outage.
const DEADLINE: Duration = Duration::from_secs(3);
const LOOKUP_DEADLINE: Duration = Duration::from_millis(500);

pub(super) struct Prober<'a> {
    pub names: &'a Names,
    pub tls: Option<&'a ClientTls>,
    pub wanted_version: Option<&'a str>,
}

type Probes = BTreeMap<String, Result<Answer, String>>;

impl Prober<'_> {
    pub async fn probe_all(&self, pods: impl Iterator<Item = &Pod>) -> (Probes, BTreeMap<String, Client>) {
        let mut targets = Vec::new();
        for pod in pods {
            let view = pod_view::view(pod, Owner::ThisCluster);
            let address = pod.status.as_ref().and_then(|status| status.pod_ip.as_ref()?.parse::<IpAddr>().ok());
            // One that is terminating counts as down whatever it says, and on a dead node would only cost the deadline.
            let is_up = view.state == PodState::Running && view.terminating_since.is_none();
            if let Some(address) = address.filter(|_| is_up) {
                targets.push(self.probe(pod.name_any(), address, view.peer_url));
            }
        }
        let (mut probes, mut connections) = (Probes::new(), BTreeMap::new());
        for (name, outcome) in join_all(targets).await {
            let answer = outcome.map(|(answer, client)| {
                connections.insert(name.clone(), client);
                answer
            });
            probes.insert(name, answer);
        }
        (probes, connections)
    }

    async fn probe(
        &self,
        name: String,
        address: IpAddr,
        peer_url: String,
    ) -> (String, Result<(Answer, Client), String>) {
        let host = host_of(&peer_url);
        let outcome = match self.ask(&name, address).await {
            Ok((mut answer, client)) => {
                let has_domain = host != self.names.short_host(&name);
                answer.unresolved = (answer.is_learner && has_domain && !resolves(host).await).then(|| host.to_owned());
                Ok((answer, client))
            }
            // It listens but does not serve, as a member does that cannot find its peers.
            Err(error @ etcd::Error::Timeout(_)) if !resolves(host).await => {
                Err(format!("{error}, and its name {host} does not resolve"))
            }
            Err(error) => Err(error.to_string()),
        };
        (name, outcome)
    }

    async fn ask(&self, name: &str, address: IpAddr) -> Result<(Answer, Client), etcd::Error> {
        let scheme = if self.tls.is_some() { "https" } else { "http" };
        let endpoint = format!("{scheme}://{}", SocketAddr::new(address, CLIENT_PORT));
        let mut client = etcd::connect_as(&endpoint, self.tls, &self.names.short_host(name)).await?;
        let status = within(DEADLINE, client.status()).await?;
        let header = status.header().ok_or_else(|| etcd::Error::Failed("the answer had no header".to_owned()))?;
        let quorum = if status.is_learner() { Err("it is a learner".to_owned()) } else { quorum(&mut client).await };
        let changes_minor = self.wanted_version.is_some_and(|wanted| minor(wanted) != minor(status.version()));
        let alarms = status.errors().iter().filter_map(|error| error.split_once("alarm:"));
        let answer = Answer {
            cluster_id: ClusterId(header.cluster_id()),
            member_id: MemberId(header.member_id()),
            version: status.version().to_owned(),
            db_size: status.db_size(),
            is_leader: status.leader() == header.member_id(),
            is_learner: status.is_learner(),
            applied_index: status.raft_applied_index(),
            alarms: alarms.map(|(_, alarm)| alarm.trim().to_owned()).collect(),
            cluster_minor: if changes_minor { cluster_minor(address).await } else { None },
            storage_minor: minor(status.storage_version()),
            downgrading: status.downgrade_info().is_some_and(|downgrade| downgrade.enabled()),
            unresolved: None,
            quorum,
        };
        Ok((answer, client))
    }
}

/// The member list is served from local state, so it is current only after a linearizable read on the same member.
async fn quorum(client: &mut Client) -> Result<Quorum, String> {
    let header = match etcd::linearizable_read(client, DEADLINE).await {
        // etcd fails the reads that are in flight when it gets a new leader, which is no sign of an outage.
        Err(error) if error.to_string().contains("leader changed") => etcd::linearizable_read(client, DEADLINE).await,
        outcome => outcome,
    };
    let header = header.map_err(|error| error.to_string())?;
    let list = within(DEADLINE, client.member_list()).await.map_err(|error| error.to_string())?;
    let members = list.members().iter().map(|member| EtcdMember {
        id: MemberId(member.id()),
        peer_url: member.peer_urls().first().cloned().unwrap_or_default(),
        is_learner: member.is_learner(),
        started: !member.client_urls().is_empty(),
    });
    Ok(Quorum { revision: header.revision(), members: members.collect() })
}

async fn resolves(host: &str) -> bool {
    matches!(timeout(LOOKUP_DEADLINE, tokio::net::lookup_host((host, PEER_PORT))).await, Ok(Ok(_)))
}

fn minor(version: &str) -> Option<u64> {
    version.split('.').nth(1)?.parse().ok()
}

/// No gRPC call tells the cluster's version.
async fn cluster_minor(address: IpAddr) -> Option<u64> {
    let client = reqwest::Client::builder().no_proxy().tls_certs_only([]).timeout(DEADLINE).build().ok()?;
    let url = format!("http://{}/metrics", SocketAddr::new(address, METRICS_PORT));
    let metrics = client.get(url).send().await.ok()?.text().await.ok()?;
    // Versions that the cluster has left stay, at 0.
    let current = metrics.lines().filter_map(|line| line.strip_prefix("etcd_cluster_version{cluster_version=\""));
    current.filter_map(|line| minor(line.strip_suffix("\"} 1")?)).max()
}
