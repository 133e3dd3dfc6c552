//! The state that actions work with: that of the process, of one reconcile, and of one run with its store.

use std::{
    num::NonZeroUsize,
    pin::pin,
    sync::{Arc, Mutex, PoisonError, Weak},
    time::Duration,
};

use futures::channel::mpsc::UnboundedSender;
use jiff::Timestamp;
use kube::ResourceExt;
use quorate_archive::{self as archive, Archive, Encoding, Format, Manifest, Origin, Series, spec};
use quorate_core::{
    api::{BackupAttempt, BackupPolicy, ClusterId, EtcdBackup, EtcdBackupStatus, Store},
    controller::ObjectKey,
    health::set_stalled,
    limiter::{Limiter, Permit, Share},
    quorum::{Selection, WithoutQuorum},
    reason::{Finding, Reason},
    status::StatusWriter,
};
use tokio::time::timeout;
use url::Url;

use super::{clients::Clients, followers::Followers};
use crate::{
    clock,
    metrics::Metrics,
    observe::{audit::Audits, demands::Demands},
    settings, status,
};

/// With this many, seven stores, in several namespaces, have to stall before a run for another has to wait.
const WAITING_RUNS: usize = 90;
/// A shorter wait is not worth a write of status.
const UNNAMED_WAIT: Duration = Duration::from_secs(5);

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
    pub demands: Demands,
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

    /// Says so in status if a backup that is due has to wait for long.
    pub async fn wait_for_turn<'l>(&mut self, limiter: &'l Limiter, store: &Store) -> Permit<'l> {
        let share = Share { server: server(store), namespace: self.backup.namespace().unwrap_or_default() };
        let mut turn = pin!(limiter.acquire(share));
        if let Ok(permit) = timeout(UNNAMED_WAIT, &mut turn).await {
            return permit;
        }
        if !self.status.succeeded || self.status.due_slot.is_some() || self.status.request.is_some() {
            status::queued(&mut self.status, clock::now());
            set_stalled(&mut self.status.conditions, false, clock::now());
            // `Ready` does not yet describe an edited spec.
            let observed_generation =
                self.writer.stored().status.as_ref().and_then(|status| status.observed_generation);
            let status = EtcdBackupStatus { observed_generation, ..self.status.clone() };
            // If another process has taken over, the write before the upload fails too.
            if let Err(error) = self.writer.write_despite_edits(&status).await {
                tracing::debug!(%error, "cannot report that the backup waits");
            }
        }
        let permit = turn.await;
        status::dequeued(&mut self.status);
        permit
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
    pub async fn open(reconcile: &mut Reconcile<'a, C>, slot: Option<Timestamp>) -> Result<Self, Finding> {
        let (context, backup) = (reconcile.context, reconcile.backup);
        let (store, encoding) = (settings::store(&backup.spec)?, settings::encoding(&backup.spec)?);
        let _open_store = reconcile.wait_for_turn(&context.open_stores, &store).await;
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
                Ok(_) | Err(archive::Error::MissingObject { .. }) => Ok(None),
                Err(archive::Error::Denied { .. } | archive::Error::Archived { .. }) => Ok(None),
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

/// Names what stalls together: an endpoint's host and port, however they are spelt, or one bucket of a cloud.
pub fn server(store: &Store) -> String {
    let address = store.endpoint().map(str::trim).and_then(|typed| {
        let url =
            if typed.contains("://") { Url::parse(typed) } else { Url::parse(&format!("https://{typed}")) }.ok()?;
        Some(format!("{}:{}", url.host_str()?.trim_end_matches('.'), url.port_or_known_default()?))
    });
    address.unwrap_or_else(|| format!("{} {}", store.kind(), store.bare_path().split('/').next().unwrap_or_default()))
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
        recipients: attempt.recipients.clone(),
        format: Format { compressed: attempt.compressed, encrypted: attempt.encrypted },
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;

    #[test]
    fn a_server_is_its_host_and_port_however_they_are_spelt() {
        let of = |kind: &str, endpoint: &str| {
            server(&from_value(json!({kind: {"path": "b/k", "endpoint": endpoint}})).unwrap())
        };
        for (kind, typed) in [("s3", "https://STORE.test/a"), ("s3", "store.test.:443/b/"), ("gcs", " store.test\n")] {
            assert_eq!(of(kind, typed), "store.test:443");
        }
        assert_eq!([of("s3", "http://store.test:9000"), of("s3", "")], ["store.test:9000", "S3 b"]);
    }
}
