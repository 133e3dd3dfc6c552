//! Takes one backup, or finds the one that an interrupted attempt left.

use std::{
    collections::HashSet,
    num::NonZeroUsize,
    sync::{Mutex, PoisonError},
    time::Duration,
};

use jiff::Timestamp;
use kube::{Client, ResourceExt};
use quorate_archive::{self as archive, Archive, Manifest, Origin, Series};
use quorate_core::{
    api::{BackupAttempt, EtcdBackup, SkippedEndpoint, SourceMember, Store},
    quorum::{self, Member, Selection},
    schedule::whole_second,
};

use crate::{
    cluster,
    failure::Failure,
    report::{self, Success},
    source::{self, Source},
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

/// The paths that are being uploaded. Two schedules with one `path` could otherwise choose the same name, and then
/// each one's retention would delete the other's backup.
#[derive(Default)]
pub struct Uploading(Mutex<HashSet<String>>);

struct Claim<'a>(&'a Uploading, String);

impl Uploading {
    fn claim(&self, path: String) -> Option<Claim<'_>> {
        let is_free = self.0.lock().unwrap_or_else(PoisonError::into_inner).insert(path.clone());
        is_free.then(|| Claim(self, path))
    }
}

impl Drop for Claim<'_> {
    fn drop(&mut self) {
        self.0.0.lock().unwrap_or_else(PoisonError::into_inner).remove(&self.1);
    }
}

pub struct Run<'a> {
    client: Client,
    backup: &'a EtcdBackup,
    uploading: &'a Uploading,
    store: Store,
    archive: Archive,
    series: Series,
    /// `None` for a one-shot backup.
    slot: Option<Timestamp>,
}

/// A manifest that is in the store, and what went wrong beside it.
type Stored = (Manifest, Option<Failure>);

impl<'a> Run<'a> {
    pub async fn prepare(
        client: Client,
        backup: &'a EtcdBackup,
        uploading: &'a Uploading,
        slot: Option<Timestamp>,
    ) -> Result<Self, Failure> {
        let store = backup.spec.store()?;
        let namespace = backup.namespace().unwrap_or_default();
        let archive = archive::spec::open_in(&client, &namespace, &store, false).await?;
        let series = archive.series(&namespace, &backup.name_any());
        Ok(Self { client, backup, uploading, store, archive, series, slot })
    }

    pub async fn execute(&self, status: &mut StatusWriter) -> Result<Success, Stop> {
        let policy = self.backup.spec.backup_policy.unwrap_or_default();
        let outcome = match policy.timeout_in_second.filter(|&seconds| seconds > 0) {
            None => self.find_or_take(status).await,
            Some(seconds) => {
                let limit = Duration::from_secs(seconds.unsigned_abs());
                let message = format!("spec.backupPolicy.timeoutInSecond: the backup took more than {seconds} s");
                let outcome = tokio::time::timeout(limit, self.find_or_take(status)).await;
                outcome.unwrap_or_else(|_| Err(Failure::new("TimedOut", message).into()))
            }
        };
        let (manifest, warning) = outcome.inspect_err(|_| report::abandon_earlier(&mut status.draft, self.slot))?;
        let attempt = status.draft.attempt.as_ref().or(status.draft.unfinished.as_ref());
        let mut success = Success::new(self.path_of(&manifest.origin), &manifest, attempt);
        success.warning = warning;
        if self.slot.is_some() {
            let keep = policy.max_backups.and_then(|count| NonZeroUsize::new(count as usize));
            // The upload may have outlasted the policy. The next backup prunes by the new one.
            let keep = if keep.is_some() && status.is_unedited(self.backup).await { keep } else { None };
            let pruned = self.series.prune(&manifest, keep).await;
            tracing::debug!(deleted = pruned.deleted, "applied retention");
            success.warning = report::retention_warning(&pruned, success.revision);
        }
        Ok(success)
    }

    async fn find_or_take(&self, status: &mut StatusWriter) -> Result<Stored, Stop> {
        if let Some(manifest) = self.recover(status.draft.unfinished.as_ref()).await? {
            return Ok((manifest, None));
        }
        status.draft.unfinished = None;
        match self.find().await? {
            Some(manifest) => Ok((manifest, None)),
            None => self.take(status).await,
        }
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
    async fn recover(&self, attempt: Option<&BackupAttempt>) -> Result<Option<Manifest>, Failure> {
        let Some(attempt) = attempt.filter(|it| self.slot.is_some() && it.path == self.path_of(&origin(it))) else {
            return Ok(None);
        };
        let Some(slot) = attempt.slot else { return Ok(None) };
        match self.series.recover(slot, origin(attempt)).await {
            // It spoils its own slot, and must not hold up the later ones.
            Err(archive::Error::Manifest { .. }) => Ok(None),
            outcome => outcome.map_err(|error| self.blame(&error)),
        }
    }

    async fn take(&self, status: &mut StatusWriter) -> Result<Stored, Stop> {
        let Selection { members, mut skipped, .. } = self.select().await?;
        let namespace = self.backup.namespace().unwrap_or_default();
        let mut broken = Vec::new();
        for mut member in members {
            let reason = match source::revision(&mut member.client).await {
                Err(error) => error.to_string(),
                Ok(revision) => {
                    let (attempt, _claim) = self.name(&member, revision, &skipped).await?;
                    // The write fails for a holder that has been replaced, and lets a successor find the object.
                    let earlier = status.draft.attempt.take();
                    report::started(&mut status.draft, attempt.clone(), Timestamp::now());
                    status.save().await.map_err(Stop::Api)?;
                    let is_busy = cluster::is_defragmenting(&self.client, &namespace, member.id).await;
                    if is_busy != Ok(false) {
                        // Nothing was uploaded, so this attempt leaves nothing to recover and earns no back-off.
                        status.draft.attempt = earlier;
                        is_busy?;
                        let reason = "it is being defragmented".to_owned();
                        skipped.push(SkippedEndpoint { endpoint: member.endpoint, reason });
                        continue;
                    }
                    match self.upload(&member, &attempt).await {
                        Err(error @ archive::Error::Snapshot { .. }) => error.to_string(),
                        outcome => return Ok(outcome.map_err(|error| self.blame(&error))?),
                    }
                }
            };
            broken.push(format!("{}: {reason}", member.endpoint));
            skipped.push(SkippedEndpoint { endpoint: member.endpoint, reason });
        }
        if broken.is_empty() {
            return Err(Failure::new("Defragmenting", "every usable member is being defragmented").into());
        }
        let reason = if broken.iter().all(|it| quorum::is_refusal(it)) { "AuthFailed" } else { "SnapshotFailed" };
        Err(Failure::new(reason, broken.join("; ")).into())
    }

    async fn select(&self) -> Result<Selection, Failure> {
        let namespace = self.backup.namespace().unwrap_or_default();
        let source = match &self.backup.spec.etcd_cluster {
            Some(reference) => cluster::source(&self.client, &namespace, &reference.name).await?,
            None => Source::typed(&self.backup.spec)?,
        };
        source.select(&self.client, &namespace).await
    }

    /// Describes the attempt, under a name that no other backup has.
    async fn name(
        &self,
        member: &Member,
        revision: i64,
        skipped: &[SkippedEndpoint],
    ) -> Result<(BackupAttempt, Option<Claim<'a>>), Failure> {
        let Member { endpoint, name, id, cluster_id, version, .. } = member;
        loop {
            let mut attempt = BackupAttempt {
                slot: self.slot,
                path: String::new(),
                started_at: whole_second(Timestamp::now()),
                revision,
                etcd_version: version.clone(),
                member: SourceMember {
                    endpoint: endpoint.clone(),
                    name: name.clone(),
                    id: *id,
                    cluster_id: *cluster_id,
                },
                skipped: skipped.to_vec(),
            };
            attempt.path = self.path_of(&origin(&attempt));
            if self.slot.is_none() {
                return Ok((attempt, None));
            }
            if let Some(claim) = self.uploading.claim(attempt.path.clone())
                && !self.series.is_taken(&origin(&attempt)).await.map_err(|error| self.blame(&error))?
            {
                return Ok((attempt, Some(claim)));
            }
            // The name holds the time in seconds.
            tokio::time::sleep(Duration::from_secs(1)).await;
        }
    }

    async fn upload(&self, member: &Member, attempt: &BackupAttempt) -> Result<Stored, archive::Error> {
        let snapshot = source::snapshot(member.client.clone());
        match self.slot {
            Some(slot) => Ok((self.series.save(slot, origin(attempt), snapshot).await?, None)),
            None => {
                let saved = self.archive.save(origin(attempt), snapshot).await?;
                Ok((saved.manifest, saved.warning.map(|error| Failure::new("ManifestNotWritten", error))))
            }
        }
    }

    fn path_of(&self, origin: &Origin) -> String {
        if self.slot.is_some() { self.series.path_of(origin) } else { self.store.path().to_owned() }
    }

    fn blame(&self, error: &archive::Error) -> Failure {
        Failure::of_store(&self.store, error)
    }
}

fn origin(attempt: &BackupAttempt) -> Origin {
    Origin {
        started_at: attempt.started_at,
        revision: attempt.revision,
        etcd_version: attempt.etcd_version.clone(),
        cluster_id: attempt.member.cluster_id.to_string(),
        member_id: attempt.member.id.to_string(),
    }
}
