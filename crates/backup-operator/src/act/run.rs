//! The state that actions work with: that of the process, of one reconcile, and of one run with its store.

use std::{
    num::NonZeroUsize,
    sync::{Arc, Mutex, PoisonError, Weak},
};

use futures::channel::mpsc::UnboundedSender;
use jiff::Timestamp;
use kube::ResourceExt;
use quorate_archive::{self as archive, Archive, Encoding, Format, Manifest, Origin, Series, spec};
use quorate_core::{
    api::{BackupAttempt, BackupPolicy, ClusterId, EtcdBackup, EtcdBackupStatus, Store},
    controller::ObjectKey,
    health::set_stalled,
    limiter::{Limiter, Permit},
    quorum::{Selection, WithoutQuorum},
    reason::{Finding, Reason},
    status::StatusWriter,
};

use super::{clients::Clients, followers::Followers};
use crate::{clock, metrics::Metrics, observe::audit::Audits, settings, status};

/// With this many, seven stores have to stall before a run for another has to wait.
const WAITING_RUNS: usize = 90;

/// What the reconciles of all EtcdBackups share.
pub struct Context<C> {
    pub clients: Arc<C>,
    pub metrics: Metrics,
    pub followers: Followers<C>,
    pub audits: Audits,
    pub uploads: Limiter,
    /// Each open store costs a client and a connection, also while its run waits to upload.
    open_stores: Limiter,
    locked_paths: Mutex<Vec<Weak<String>>>,
}

impl<C: Clients> Context<C> {
    pub fn new(clients: C, uploads: NonZeroUsize, metrics: Metrics, trigger: UnboundedSender<ObjectKey>) -> Self {
        let clients = Arc::new(clients);
        Self {
            followers: Followers::new(clients.clone(), metrics.clone(), trigger),
            clients,
            metrics,
            audits: Audits::default(),
            uploads: Limiter::new(uploads),
            open_stores: Limiter::new(uploads.saturating_add(WAITING_RUNS)),
            locked_paths: Mutex::default(),
        }
    }

    /// Keeps other uploads off `path` until the result is dropped. `None` if one is using it.
    ///
    /// Otherwise two schedules could choose the same name and prune each other's backup, and two one-shots could both
    /// find a path free.
    pub fn lock_path(&self, path: String) -> Option<Arc<String>> {
        let (mut locked, path) = (self.locked_paths.lock().unwrap_or_else(PoisonError::into_inner), Arc::new(path));
        locked.retain(|other| other.strong_count() > 0);
        let is_free = !locked.iter().filter_map(Weak::upgrade).any(|other| other == path);
        locked.push(Arc::downgrade(&path));
        is_free.then_some(path)
    }
}

pub struct Reconcile<'a, C> {
    pub context: &'a Context<C>,
    pub backup: &'a EtcdBackup,
    pub writer: StatusWriter<EtcdBackup>,
    /// What the next write of status stores.
    pub status: EtcdBackupStatus,
}

impl<C> Reconcile<'_, C> {
    /// Fails if anyone else has written status meanwhile, as a later holder of the lease would have.
    pub async fn write_status(&mut self) -> Result<(), kube::Error> {
        set_stalled(&mut self.status.conditions, false, clock::now());
        self.writer.write_despite_edits(&self.status).await
    }
}

/// Why a run ended without a backup.
pub enum Stop {
    Failed(Finding),
    /// This process may have lost the lease.
    StatusNotWritten(kube::Error),
}

impl From<Finding> for Stop {
    fn from(finding: Finding) -> Self {
        Self::Failed(finding)
    }
}

/// The work for one slot, with the store open.
pub struct Run<'a, C> {
    pub context: &'a Context<C>,
    pub backup: &'a EtcdBackup,
    pub policy: BackupPolicy,
    pub encoding: Encoding,
    pub store: Store,
    pub archive: Archive,
    pub series: Series,
    /// `None` for a one-shot backup.
    pub slot: Option<Timestamp>,
    _open_store: Permit<'a>,
}

impl<'a, C: Clients> Run<'a, C> {
    pub async fn open(reconcile: &Reconcile<'a, C>, slot: Option<Timestamp>) -> Result<Self, Finding> {
        let (context, backup) = (reconcile.context, reconcile.backup);
        let (store, encoding) = (settings::store(&backup.spec)?, settings::encoding(&backup.spec)?);
        let _open_store = context.open_stores.acquire(server(&store)).await;
        let archive = context.clients.open(backup, &store).await?;
        let series = archive
            .series(&backup.namespace().unwrap_or_default(), &backup.name_any())
            .reading_all(backup.status.as_ref().is_some_and(status::revision_went_back));
        let policy = settings::policy(&backup.spec);
        Ok(Self { context, backup, policy, encoding, store, archive, series, slot, _open_store })
    }

    pub async fn select(&self) -> Result<Selection<C::Etcd>, Finding> {
        let stale = if self.policy.allow_without_quorum { WithoutQuorum::Allow } else { WithoutQuorum::Refuse };
        self.context.clients.select(self.backup, stale).await
    }

    /// The slot's backup. The request also finds a missing bucket before etcd is asked for a snapshot.
    pub async fn find(&self) -> Result<Option<Manifest>, Finding> {
        let existing = match self.slot {
            Some(slot) => self.series.find(slot).await,
            None => match self.archive.probe().await {
                Ok(_) | Err(archive::Error::MissingObject { .. } | archive::Error::Denied { .. }) => Ok(None),
                Err(error) => Err(error),
            },
        };
        existing.map_err(|error| self.explain(&error))
    }

    /// The same EtcdBackup in another Kubernetes cluster has the same slots, and its backups must not count as ours.
    pub fn check_cluster(&self, manifest: &Manifest, ours: ClusterId) -> Result<(), Finding> {
        let (field, theirs) = (self.store.field(), &manifest.origin.cluster_id);
        if *theirs == ours.to_string() {
            return Ok(());
        }
        Err(Reason::SharedPath.because(format!(
            "{field}.path: this slot has a backup of cluster {theirs}, and ours is {ours}. \
             Give each cluster its own path"
        )))
    }

    pub fn path_of(&self, origin: &Origin) -> String {
        if self.slot.is_some() { self.series.path_of(origin) } else { self.store.path().to_owned() }
    }

    pub fn explain(&self, error: &archive::Error) -> Finding {
        spec::blame(&self.store, error)
    }
}

/// Names what stalls together: a self-hosted store as a whole, or one bucket of a cloud.
pub fn server(store: &Store) -> String {
    let bucket = store.bare_path().split('/').next().unwrap_or_default();
    format!("{} {}", store.kind(), store.endpoint().unwrap_or(bucket))
}

pub fn origin(attempt: &BackupAttempt) -> Origin {
    Origin {
        started_at: attempt.started_at,
        revision: attempt.revision,
        etcd_version: attempt.etcd_version.clone(),
        cluster_id: attempt.member.cluster_id.to_string(),
        member_id: attempt.member.id.to_string(),
        at_most: None,
        possibly_stale: attempt.possibly_stale,
        unscheduled: attempt.unscheduled,
        schedule_age: attempt.schedule_age,
        chain: attempt.chain.clone(),
        auth_version: attempt.auth_version.map(archive::AuthVersion),
        format: Format { compressed: attempt.compressed, encrypted: attempt.encrypted },
    }
}
