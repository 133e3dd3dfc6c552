//! Everything outside the process: Kubernetes, the store and etcd.

use async_trait::async_trait;
use kube::{Resource, ResourceExt};
use quorate_archive::{Archive, spec};
use quorate_core::{
    api::{EtcdBackup, Store},
    etcd,
    quorum::{Member, Selection, WithoutQuorum},
    reason::Finding,
    runtime::Operator,
};

use crate::{
    log::Connection,
    observe::source::{self, Snapshot},
    status::Event,
};

/// [`Live`], or the simulator's model.
#[async_trait]
pub trait Clients: Send + Sync + 'static {
    type Etcd: Connection;

    fn kube(&self) -> kube::Client;
    async fn publish(&self, backup: &EtcdBackup, event: Event);
    async fn open(&self, backup: &EtcdBackup, store: &Store) -> Result<Archive, Finding>;
    async fn select(&self, backup: &EtcdBackup, stale: WithoutQuorum) -> Result<Selection<Self::Etcd>, Finding>;
    async fn snapshot(&self, member: &Member<Self::Etcd>) -> Result<Snapshot, etcd::Error>;
}

pub struct Live {
    pub operator: Operator,
    pub ambient_credentials: bool,
}

#[async_trait]
impl Clients for Live {
    type Etcd = etcd_client::Client;

    fn kube(&self) -> kube::Client {
        self.operator.client()
    }

    async fn publish(&self, backup: &EtcdBackup, event: Event) {
        match event {
            Event::Normal(reason, note) => self.operator.note(&backup.object_ref(&()), reason, &note).await,
            Event::Warning(reason, note) => self.operator.warn(&backup.object_ref(&()), &reason, &note).await,
        }
    }

    async fn open(&self, backup: &EtcdBackup, store: &Store) -> Result<Archive, Finding> {
        spec::open_in(&self.kube(), &backup.namespace().unwrap_or_default(), store, self.ambient_credentials).await
    }

    async fn select(&self, backup: &EtcdBackup, stale: WithoutQuorum) -> Result<Selection, Finding> {
        source::select(&self.operator, backup, stale).await
    }

    async fn snapshot(&self, member: &Member) -> Result<Snapshot, etcd::Error> {
        source::snapshot(member.client.clone(), member.cluster_id).await
    }
}
