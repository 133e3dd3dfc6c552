//! Takes one backup, or finds the one that an interrupted attempt left.

mod prune;
mod room;
mod take;

use std::time::Duration;

use jiff::Timestamp;
use kube::{Resource, ResourceExt};
use quorate_archive::{self as archive, Archive, Encoding, Format, Manifest, Origin, Series};
use quorate_core::{
    api::{BackupAttempt, BackupPolicy, Condition, EtcdBackup, Store},
    runtime::Operator,
};
use tokio::time::{Instant, timeout};

use crate::{
    claims::Claims,
    failure::Failure,
    gate::{Gate, Ticket},
    log::Followers,
    report::{self, Success},
    settings,
    status::StatusWriter,
};

pub enum Stop {
    Failed(Failure),
    /// The status could not be written, so this process may no longer be the one in charge.
    Api(kube::Error),
}

impl<E: Into<Failure>> From<E> for Stop {
    fn from(error: E) -> Self {
        Self::Failed(error.into())
    }
}

/// What the runs of all EtcdBackups share.
pub struct Shared {
    pub operator: Operator,
    pub ambient: bool,
    pub claims: Claims,
    /// Bounds the runs that have opened their store, each of which holds a client and a connection.
    pub lobby: Gate,
    /// Bounds the uploads among them.
    pub gate: Gate,
    pub followers: Followers,
}

pub struct Run<'a> {
    shared: &'a Shared,
    backup: &'a EtcdBackup,
    policy: BackupPolicy,
    encoding: Encoding,
    store: Store,
    archive: Archive,
    series: Series,
    /// `None` for a one-shot backup.
    slot: Option<Timestamp>,
    _admitted: Ticket<'a>,
}

/// A manifest that is in the store, and what went wrong beside it.
type Stored = (Manifest, Option<Failure>);

impl<'a> Run<'a> {
    pub async fn prepare(shared: &'a Shared, backup: &'a EtcdBackup, slot: Option<Timestamp>) -> Result<Self, Failure> {
        let (store, encoding) = (backup.spec.store()?, settings::encoding(&backup.spec)?);
        let namespace = backup.namespace().unwrap_or_default();
        let _admitted = shared.lobby.enter(server(&store)).await;
        let archive = archive::spec::open_in(&shared.operator.client(), &namespace, &store, shared.ambient).await?;
        let degraded = backup.status.as_ref().and_then(|status| Condition::find(&status.conditions, report::DEGRADED));
        let has_gone_back = degraded.is_some_and(|it| it.reason == report::WENT_BACK);
        let series = archive.series(&namespace, &backup.name_any()).reading_all(has_gone_back);
        Ok(Self {
            shared,
            backup,
            policy: settings::policy(&backup.spec),
            encoding,
            store,
            archive,
            series,
            slot,
            _admitted,
        })
    }

    pub async fn execute(&self, status: &mut StatusWriter) -> Result<Success, Stop> {
        let outcome = self.find_or_take(status).await;
        let (manifest, warning) = outcome.inspect_err(|_| report::abandon_earlier(&mut status.draft, self.slot))?;
        let attempt = status.draft.attempt.as_ref().or(status.draft.unfinished.as_ref());
        let mut success = Success::new(self.path_of(&manifest.origin), &manifest, attempt);
        success.warning = warning;
        success.encoding = status.draft.attempt.is_some().then(|| settings::encoding_hash(&self.backup.spec));
        for attempt in std::mem::take(&mut status.draft.leftovers) {
            if self.recover(&attempt).await.is_err() || !self.clean_up(&attempt).await {
                status.draft.leftovers.push(attempt);
            }
        }
        if self.slot.is_some() {
            success.warning = self.prune(&manifest, status).await;
        }
        Ok(success)
    }

    pub fn series(&self) -> &Series {
        &self.series
    }

    async fn note(&self, reason: &str, note: &str) {
        self.shared.operator.note(&self.backup.object_ref(&()), reason, note).await;
    }

    async fn find_or_take(&self, status: &mut StatusWriter) -> Result<Stored, Stop> {
        let start = Instant::now();
        if let Some(manifest) = self.limited(Duration::ZERO, Box::pin(self.find_earlier(status))).await? {
            return Ok((manifest, None));
        }
        // Only a store that has just answered gets a place, and the wait for one is not the attempt's fault.
        let spent = start.elapsed();
        let _place = self.shared.gate.enter(server(&self.store)).await;
        // Boxed, or every pass over an idle schedule would be as large as an upload.
        self.limited(spent, Box::pin(self.take(status))).await
    }

    async fn limited<T>(&self, spent: Duration, work: impl Future<Output = Result<T, Stop>>) -> Result<T, Stop> {
        let Some(seconds) = self.policy.timeout_in_second.filter(|&seconds| seconds > 0) else { return work.await };
        let message = format!("spec.backupPolicy.timeoutInSecond: the backup took more than {seconds} s");
        let outcome = timeout(Duration::from_secs(seconds.unsigned_abs()).saturating_sub(spent), work).await;
        outcome.unwrap_or_else(|_| Err(Failure::new("TimedOut", message).into()))
    }

    async fn find_earlier(&self, status: &mut StatusWriter) -> Result<Option<Manifest>, Stop> {
        if let Some(attempt) = status.draft.unfinished.clone() {
            if let Some(manifest) = self.recover(&attempt).await? {
                self.check_own(&manifest, &attempt.member.cluster_id.to_string())?;
                return Ok(Some(manifest));
            }
            status.draft.unfinished = None;
            if !self.clean_up(&attempt).await {
                report::leave_over(&mut status.draft, attempt);
            }
        }
        let Some(manifest) = self.find().await? else { return Ok(None) };
        for member in self.select().await?.members.iter().take(1) {
            self.check_own(&manifest, &member.cluster_id.to_string())?;
        }
        Ok(Some(manifest))
    }

    /// The same manifests in another Kubernetes cluster give the same slots, and their backups are not ours.
    fn check_own(&self, manifest: &Manifest, cluster_id: &str) -> Result<(), Failure> {
        if manifest.origin.cluster_id == cluster_id {
            return Ok(());
        }
        let (field, theirs) = (self.store.field(), &manifest.origin.cluster_id);
        let message = format!(
            "{field}.path: this slot has a backup of cluster {theirs}, and ours is {cluster_id}. Give each cluster its own path"
        );
        Err(Failure::new("SharedPath", message))
    }

    /// Whether the store and etcd can be reached as the spec says. Writes nothing.
    pub async fn check(&self) -> Result<(), Failure> {
        self.find().await?;
        self.select().await.map(drop)
    }

    /// The slot's backup. Asking also finds a missing bucket before etcd is troubled for a snapshot.
    async fn find(&self) -> Result<Option<Manifest>, Failure> {
        let existing = match self.slot {
            Some(slot) => self.series.find(slot).await,
            None => match self.archive.probe().await {
                Ok(_) | Err(archive::Error::MissingObject { .. } | archive::Error::Denied { .. }) => Ok(None),
                Err(error) => Err(error),
            },
        };
        existing.map_err(|error| self.blame(&error))
    }

    /// A one-shot backup is not recovered but taken again: its object may be one that was there before.
    async fn recover(&self, attempt: &BackupAttempt) -> Result<Option<Manifest>, Failure> {
        let Some(slot) = attempt.slot.filter(|_| self.slot.is_some() && self.reaches(attempt)) else { return Ok(None) };
        match self.series.recover(slot, origin(attempt)).await {
            // It spoils its own slot, and must not hold up the later ones.
            Err(archive::Error::Manifest { .. }) => Ok(None),
            outcome => outcome.map_err(|error| self.blame(&error)),
        }
    }

    /// Removes the parts of an upload that was cut off. Returns false if that is worth another try.
    async fn clean_up(&self, attempt: &BackupAttempt) -> bool {
        let outcome = match self.slot {
            _ if !self.reaches(attempt) => return true,
            Some(_) => self.series.clean_up(&origin(attempt)).await,
            None => self.archive.clean_up().await,
        };
        let Err(error) = outcome else { return true };
        tracing::warn!(%error, "the parts of an upload that was cut off may stay in the store");
        matches!(error, archive::Error::Denied { .. })
    }

    /// False after an edit of the path.
    fn reaches(&self, attempt: &BackupAttempt) -> bool {
        attempt.path == self.path_of(&origin(attempt))
    }

    fn path_of(&self, origin: &Origin) -> String {
        if self.slot.is_some() { self.series.path_of(origin) } else { self.store.path().to_owned() }
    }

    fn blame(&self, error: &archive::Error) -> Failure {
        Failure::of_store(&self.store, error)
    }
}

/// What stalls together: a self-hosted store as a whole, or one bucket of a cloud.
fn server(store: &Store) -> String {
    let bucket = store.bare_path().split('/').next().unwrap_or_default();
    format!("{} {}", store.kind(), store.endpoint().unwrap_or(bucket))
}

fn origin(attempt: &BackupAttempt) -> Origin {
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
