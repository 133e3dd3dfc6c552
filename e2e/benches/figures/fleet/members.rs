//! Stands in for the kubelets, and for the etcd in each pod, on loopback addresses of the hub.

use std::{
    collections::HashMap,
    net::Ipv4Addr,
    pin::pin,
    sync::{
        Arc, Mutex, MutexGuard, PoisonError,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use anyhow::{Context, Result, bail};
use axum::routing::get;
use bytes::Bytes;
use etcd_client::proto::{PbMember, PbMemberListResponse, PbRangeResponse, PbResponseHeader, PbStatusResponse};
use futures::TryStreamExt;
use h2::{RecvStream, server::SendResponse};
use http::{HeaderMap, Request, Response};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Pod;
use kube::{
    Api, Client, ResourceExt,
    api::Patch,
    runtime::{WatchStreamExt, watcher},
};
use prost::Message;
use quorate_e2e::{ETCD, condition};
use serde_json::{Value, json};
use tokio::{
    net::{TcpListener, TcpStream},
    sync::Notify,
    task::JoinSet,
};

pub const SIZE: usize = 3;
const FIRST_ADDRESS: Ipv4Addr = Ipv4Addr::new(127, 78, 0, 0);

pub struct Cluster {
    members: Vec<PbMember>,
    /// Its members then accept connections, and answer nothing.
    pub is_frozen: AtomicBool,
    /// At the last call of a reconcile.
    pub listed: Notify,
}

/// By name, which must be unique across namespaces.
#[derive(Default)]
pub struct Members(Mutex<HashMap<String, Arc<Cluster>>>);

impl Members {
    fn clusters(&self) -> MutexGuard<'_, HashMap<String, Arc<Cluster>>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn of(&self, cluster: &str) -> Result<Arc<Cluster>> {
        self.clusters().get(cluster).cloned().with_context(|| format!("{cluster} has no members"))
    }

    /// Starts a cluster's pods once it has them all, and keeps each Ready while its gate is open. Ends only in failure.
    pub async fn run(&self, client: &Client) -> Result<()> {
        let mut changes = pin!(watcher(Api::<Pod>::all(client.clone()), Default::default()).applied_objects());
        let (mut waiting, mut tasks, mut next_id) = (HashMap::<_, Vec<Pod>>::new(), JoinSet::new(), 1);
        loop {
            let pod = tokio::select! {
                pod = changes.try_next() => pod?.context("the watch ended")?,
                Some(ended) = tasks.join_next() => { ended??; continue }
            };
            let (name, status) = (pod.labels().get("etcd_cluster").context("no label")?.clone(), json!(pod.status));
            if self.clusters().contains_key(&name) {
                let gate = &condition(&status, "etcd.database.coreos.com/serving")["status"];
                if gate == "True" && condition(&status, "Ready")["status"] != "True" {
                    let ready = json!({"conditions": [{"type": "Ready", "status": "True"}]});
                    tasks.spawn(set_status(client.clone(), pod, ready));
                }
                continue;
            }
            let founders = waiting.entry(name.clone()).or_default();
            founders.retain(|other| other.name_any() != pod.name_any());
            founders.push(pod);
            if founders.len() < SIZE {
                continue;
            }
            let founders = std::mem::take(founders);
            let members = founders.iter().zip(next_id..).map(|(pod, id)| member(pod, id)).collect();
            let cluster = Arc::new(Cluster { members, is_frozen: false.into(), listed: Notify::new() });
            for pod in founders {
                let address = Ipv4Addr::from_bits(FIRST_ADDRESS.to_bits() + u32::try_from(next_id)?);
                let ports = [TcpListener::bind((address, 2379)).await?, TcpListener::bind((address, 2381)).await?];
                tasks.spawn(Arc::clone(&cluster).serve(next_id, ports));
                tasks.spawn(set_status(client.clone(), pod, running(address)));
                next_id += 1;
            }
            self.clusters().insert(name, cluster);
        }
    }
}

fn member(pod: &Pod, id: u64) -> PbMember {
    let peer_urls: Vec<_> = pod.annotations().get("etcd.database.coreos.com/peer-url").cloned().into_iter().collect();
    let client_urls = peer_urls.iter().map(|url| url.replace(":2380", ":2379")).collect();
    PbMember { id, name: pod.name_any(), peer_ur_ls: peer_urls, client_ur_ls: client_urls, is_learner: false }
}

fn running(address: Ipv4Addr) -> Value {
    let now = format!("{:.0}", Timestamp::now());
    let conditions = ["PodScheduled", "Initialized", "PodReadyToStartContainers", "ContainersReady"]
        .map(|type_| json!({"type": type_, "status": "True", "lastTransitionTime": now}));
    json!({"phase": "Running", "podIP": address, "startTime": now, "conditions": conditions, "containerStatuses": [{
        "name": "etcd", "image": "etcd", "imageID": "", "ready": true, "restartCount": 0,
        "state": {"running": {"startedAt": now}},
    }]})
}

async fn set_status(client: Client, pod: Pod, status: Value) -> Result<()> {
    let pods = Api::<Pod>::namespaced(client, &pod.namespace().unwrap_or_default());
    pods.patch_status(&pod.name_any(), &Default::default(), &Patch::Strategic(json!({"status": status}))).await?;
    Ok(())
}

impl Cluster {
    async fn serve(self: Arc<Self>, id: u64, [clients, metrics]: [TcpListener; 2]) -> Result<()> {
        let cluster = Arc::clone(&self);
        let health = async move || {
            if cluster.is_frozen.load(Relaxed) {
                std::future::pending::<()>().await;
            }
            r#"{"health":"true","reason":""}"#
        };
        let pages = axum::serve(metrics, axum::Router::new().route("/health", get(health)));
        let calls = async {
            loop {
                // A connection ends with whatever error its client's hanging up gives.
                tokio::spawn(Arc::clone(&self).converse(id, clients.accept().await?.0));
            }
        };
        tokio::select! {
            ended = pages => Ok(ended?),
            ended = calls => ended,
        }
    }

    async fn converse(self: Arc<Self>, id: u64, connection: TcpStream) -> Result<()> {
        connection.set_nodelay(true)?;
        let (mut calls, mut unanswered) = (h2::server::handshake(connection).await?, Vec::new());
        while let Some((request, reply)) = calls.accept().await.transpose()? {
            if self.is_frozen.load(Relaxed) {
                unanswered.push((request, reply));
            } else {
                let message = self.answer(id, request.uri().path())?;
                tokio::spawn(send(request, reply, message));
            }
        }
        Ok(())
    }

    fn answer(&self, member_id: u64, call: &str) -> Result<Vec<u8>> {
        let leader = self.members[0].id;
        let header = Some(PbResponseHeader { cluster_id: leader, member_id, revision: 1, raft_term: 2 });
        Ok(match call {
            "/etcdserverpb.Maintenance/Status" => {
                let (version, db_size, db_size_in_use) = (ETCD.to_owned(), 20_480, 16_384);
                PbStatusResponse { header, version, db_size, db_size_in_use, leader, ..Default::default() }
                    .encode_to_vec()
            }
            "/etcdserverpb.KV/Range" => PbRangeResponse { header, ..Default::default() }.encode_to_vec(),
            "/etcdserverpb.Cluster/MemberList" => {
                self.listed.notify_waiters();
                PbMemberListResponse { header, members: self.members.clone() }.encode_to_vec()
            }
            _ => bail!("{call} is not simulated"),
        })
    }
}

/// One gRPC message, uncompressed, once the request has ended.
async fn send(request: Request<RecvStream>, mut reply: SendResponse<Bytes>, message: Vec<u8>) -> Result<()> {
    let mut asked = request.into_body();
    while asked.data().await.transpose()?.is_some() {}
    let mut body =
        reply.send_response(Response::builder().header("content-type", "application/grpc").body(())?, false)?;
    body.send_data([&[0][..], &u32::try_from(message.len())?.to_be_bytes(), &message].concat().into(), false)?;
    Ok(body.send_trailers(HeaderMap::from_iter([("grpc-status".try_into()?, 0.into())]))?)
}
