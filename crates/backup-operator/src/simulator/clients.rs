//! Serves a process's calls to the API server, etcd and the store from the models.

use std::{convert::Infallible, sync::Arc, time::Duration};

use async_trait::async_trait;
use bytes::Bytes;
use etcd_client::{
    ResponseHeader,
    proto::{PbEvent, PbKeyValue, PbResponseHeader, PbWatchResponse},
};
use futures::{
    StreamExt, TryStreamExt,
    stream::{self, BoxStream},
};
use http::{Request, Response};
use kube::client::Body;
use object_store::{
    CopyOptions, GetOptions, GetResult, ListResult, MultipartUpload, ObjectMeta, ObjectStore, PutMultipartOptions,
    PutOptions, PutPayload, PutResult, Result, memory::InMemory, path::Path,
};
use prost::Message;
use quorate_archive::{Archive, AuthVersion, Moment};
use quorate_core::{
    api::{ClusterId, EtcdBackup, MemberId, Store},
    etcd,
    quorum::{Member, Selection, WithoutQuorum},
    reason::{Finding, Reason},
};
use serde_json::{Value, json};
use tokio::time::Instant;

use super::process::Process;
use crate::{
    act::Clients,
    clock,
    log::{Connection, Events, RaftStatus},
    observe::source::Snapshot,
    status::Event,
};

#[async_trait]
impl Clients for Process {
    type Etcd = Self;

    fn kube(&self) -> kube::Client {
        let process = self.clone();
        let serve = move |request| {
            let process = process.clone();
            async move { Ok::<_, Infallible>(process.serve(request).await) }
        };
        kube::Client::new(tower::service_fn(serve), "ns")
    }

    async fn publish(&self, _: &EtcdBackup, event: Event) {
        self.round_trip().await;
        self.world.lock().note(match event {
            Event::Normal(reason, note) => format!("{reason}: {note}"),
            Event::Warning(reason, note) => format!("{reason}: {note}"),
        });
    }

    async fn open(&self, _: &EtcdBackup, store: &Store) -> Result<Archive, Finding> {
        Ok(Archive::over(Arc::new(self.clone()), store.path()).unwrap())
    }

    async fn select(&self, _: &EtcdBackup, _: WithoutQuorum) -> Result<Selection<Self>, Finding> {
        let header = self.header().await.map_err(|error| Reason::EtcdUnavailable.because(error))?;
        let member = |id| Member {
            endpoint: format!("http://db-{id}.invalid"),
            client: self.clone(),
            tls: None,
            id: MemberId(id),
            name: format!("db-{id}"),
            cluster_id: ClusterId(header.cluster_id),
            version: "3.6.0".into(),
            revision: header.revision,
            is_leader: false,
        };
        Ok(Selection { members: vec![member(1), member(2)], skipped: Vec::new(), is_stale: false })
    }

    async fn snapshot(&self, member: &Member<Self>) -> Result<Snapshot, etcd::Error> {
        self.header().await?;
        let mut file = self.world.lock().etcd.snapshot();
        let header = self.header().await?;
        if header.cluster_id != member.cluster_id.0 {
            return Err(etcd::Error::Failed("another cluster answers".into()));
        }
        let etcd = &mut self.world.lock().etcd;
        if let Some(left) = etcd.broken_snapshots.checked_sub(1) {
            etcd.broken_snapshots = left;
            file.truncate(100);
        }
        let at_most = Moment { revision: header.revision, time: clock::now() };
        Ok(Snapshot { at_most, size: file.len() as u64, chunks: stream::iter([Ok(file)]).boxed() })
    }
}

impl Process {
    async fn serve(&self, request: Request<Body>) -> Response<Body> {
        let reply = |code: u16, body: Vec<u8>| Response::builder().status(code).body(body.into()).unwrap();
        let failure = |code, reason| {
            reply(code, json!({"status": "Failure", "code": code, "reason": reason}).to_string().into_bytes())
        };
        let list = |items: &[Value]| json!({"metadata": {}, "items": items}).to_string().into_bytes();
        let resource = request.uri().path().rsplit('/').next().unwrap().to_owned();
        if resource == "status" {
            let sent: EtcdBackup = serde_json::from_slice(&request.into_body().collect_bytes().await.unwrap()).unwrap();
            return match self.write("write status".into(), move |world| world.replace_status(&sent)).await {
                Some(Some(stored)) => reply(200, serde_json::to_vec(&stored).unwrap()),
                Some(None) => failure(409, "Conflict"),
                None => failure(504, "Timeout"),
            };
        }
        self.round_trip().await;
        let world = self.world.lock();
        match resource.as_str() {
            "etcdclusters" => reply(200, list(&world.clusters)),
            "db" => reply(200, serde_json::to_vec(&world.clusters[0]).unwrap()),
            "etcdrestores" => reply(200, list(&world.restores)),
            _ => reply(200, serde_json::to_vec(&world.backup).unwrap()),
        }
    }

    async fn header(&self) -> Result<PbResponseHeader, etcd::Error> {
        self.round_trip().await;
        let etcd = &self.world.lock().etcd;
        if Instant::now() < etcd.down_until {
            return Err(etcd::Error::Failed("connection refused".into()));
        }
        Ok(PbResponseHeader { cluster_id: etcd.cluster_id, revision: etcd.revision(), ..Default::default() })
    }

    /// The next response of a watch that has yet to deliver `next`, and the revision after it.
    async fn watch_response(self, next: i64, in_fragments: bool) -> Result<Option<(Bytes, i64)>, etcd::Error> {
        let committed = self.world.lock().etcd.committed.clone();
        while self.world.lock().etcd.revision() < next {
            committed.notified().await;
        }
        let header = self.header().await?;
        let etcd = &mut self.world.lock().etcd;
        let (compacted, last) = (etcd.compacted, header.revision.min(next + 5));
        if !in_fragments && etcd.needs_fragments.is_some_and(|revision| (next..=last).contains(&revision)) {
            return Err(etcd::Error::Failed("trying to send message larger than max".into()));
        }
        let mut response = PbWatchResponse { header: Some(header), ..Default::default() };
        if next < compacted {
            response.compact_revision = compacted;
        } else {
            let pair = |mod_revision: i64| {
                let value = [&mod_revision.to_be_bytes()[..], &vec![0; etcd.padding]].concat();
                PbKeyValue { key: etcd.key.into(), value, mod_revision, ..Default::default() }
            };
            response.events =
                (next..=last).map(|number| PbEvent { kv: Some(pair(number)), ..Default::default() }).collect();
        }
        let message = response.encode_to_vec();
        etcd.sent += message.len();
        Ok(Some(([&[0][..], &(message.len() as u32).to_be_bytes(), &message].concat().into(), last + 1)))
    }

    fn store_is_up(&self) -> Result<()> {
        if Instant::now() < self.world.lock().store_down_until { Err(unavailable()) } else { Ok(()) }
    }

    fn readable_bucket(&self) -> Result<Arc<InMemory>> {
        self.store_is_up()?;
        let world = self.world.lock();
        if world.has_write_only_keys {
            return Err(object_store::Error::PermissionDenied { path: String::new(), source: "403".into() });
        }
        Ok(world.bucket.clone())
    }
}

#[async_trait]
impl Connection for Process {
    async fn linearizable_read(&self, _: Duration) -> Result<ResponseHeader, etcd::Error> {
        self.header().await.map(ResponseHeader)
    }

    async fn watch_all(&self, from_revision: i64, in_fragments: bool) -> Result<Events, etcd::Error> {
        self.world.lock().etcd.watches.push(in_fragments);
        self.header().await?;
        let process = self.clone();
        Ok(stream::try_unfold(from_revision, move |next| process.clone().watch_response(next, in_fragments)).boxed())
    }

    async fn granted_ttl(&self, _: i64, _: Vec<u8>) -> Result<Option<i64>, etcd::Error> {
        Ok(None)
    }

    async fn raft_status(&self) -> Result<RaftStatus, etcd::Error> {
        Err(etcd::Error::Failed("the model has no raft log".into()))
    }

    async fn auth_version(&self, _: &etcd::Metrics, _: Option<AuthVersion>) -> Result<AuthVersion, etcd::Error> {
        Ok(AuthVersion::UNTOUCHED)
    }
}

fn unavailable() -> object_store::Error {
    object_store::Error::Generic { store: "model", source: "no answer".into() }
}

#[async_trait]
impl ObjectStore for Process {
    async fn put_opts(&self, location: &Path, payload: PutPayload, options: PutOptions) -> Result<PutResult> {
        self.store_is_up()?;
        let (key, content, sender) = (location.clone(), Bytes::from(payload), self.lease_lost.clone());
        let put = self.write(format!("put {key}"), move |world| {
            if sender.is_cancelled() {
                world.promises.written_late.insert(key.to_string());
            }
            world.put(&key, content.clone(), options.mode.clone())
        });
        put.await.unwrap_or_else(|| Err(unavailable()))
    }

    async fn get_opts(&self, location: &Path, options: GetOptions) -> Result<GetResult> {
        // A snapshot is decoded on a blocking thread, and tokio's paused clock stands still while one runs.
        if !location.as_ref().starts_with("db_v") || options.head {
            self.round_trip().await;
        }
        let mut result = self.readable_bucket()?.get_opts(location, options).await?;
        result.meta.last_modified = std::time::SystemTime::from(self.world.lock().modified[location]).into();
        Ok(result)
    }

    fn delete_stream(&self, locations: BoxStream<'static, Result<Path>>) -> BoxStream<'static, Result<Path>> {
        let process = self.clone();
        let delete = move |location: Path| {
            let (process, key) = (process.clone(), location.clone());
            async move {
                process.readable_bucket()?;
                let deleted = process.write(format!("delete {key}"), move |world| world.delete(&key)).await;
                deleted.map(|()| location).ok_or_else(unavailable)
            }
        };
        locations.and_then(delete).boxed()
    }

    fn list(&self, prefix: Option<&Path>) -> BoxStream<'static, Result<ObjectMeta>> {
        let (process, prefix) = (self.clone(), prefix.cloned());
        let listing = async move {
            process.round_trip().await;
            process.readable_bucket().map(|bucket| bucket.list(prefix.as_ref()))
        };
        stream::once(listing).try_flatten().boxed()
    }

    async fn list_with_delimiter(&self, prefix: Option<&Path>) -> Result<ListResult> {
        self.round_trip().await;
        self.readable_bucket()?.list_with_delimiter(prefix).await
    }

    async fn put_multipart_opts(&self, _: &Path, _: PutMultipartOptions) -> Result<Box<dyn MultipartUpload>> {
        unreachable!("the model's snapshots fit into one request")
    }

    async fn copy_opts(&self, _: &Path, _: &Path, _: CopyOptions) -> Result<()> {
        unreachable!("the archive copies through the process")
    }
}
