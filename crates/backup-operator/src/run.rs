//! Takes one backup, or finds the one that an interrupted attempt left.

use std::time::Duration;

use jiff::Timestamp;
use kube::{Client, ResourceExt};
use quorate_archive::{self as archive, Archive, Encoding, Format, Manifest, Moment, Origin, Retention, Series};
use quorate_core::{
    api::{BackupAttempt, BackupPolicy, EtcdBackup, SkippedEndpoint, SourceMember, Store},
    quorum::{self, Member, Selection, WithoutQuorum},
    schedule::whole_second,
};
use tokio::time::{Instant, timeout};

use crate::{
    claims::{Claim, Claims},
    cluster,
    failure::Failure,
    gate::Gate,
    log::{self, Followers},
    report::{self, Success},
    settings, source,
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
    pub client: Client,
    pub ambient: bool,
    pub claims: Claims,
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
}

/// A manifest that is in the store, and what went wrong beside it.
type Stored = (Manifest, Option<Failure>);

impl<'a> Run<'a> {
    pub async fn prepare(shared: &'a Shared, backup: &'a EtcdBackup, slot: Option<Timestamp>) -> Result<Self, Failure> {
        let (store, encoding) = (backup.spec.store()?, settings::encoding(&backup.spec)?);
        let namespace = backup.namespace().unwrap_or_default();
        let archive = archive::spec::open_in(&shared.client, &namespace, &store, shared.ambient).await?;
        let series = archive.series(&namespace, &backup.name_any());
        Ok(Self { shared, backup, policy: settings::policy(&backup.spec), encoding, store, archive, series, slot })
    }

    pub async fn execute(&self, status: &mut StatusWriter) -> Result<Success, Stop> {
        let outcome = self.find_or_take(status).await;
        let (manifest, warning) = outcome.inspect_err(|_| report::abandon_earlier(&mut status.draft, self.slot))?;
        let attempt = status.draft.attempt.as_ref().or(status.draft.unfinished.as_ref());
        let mut success = Success::new(self.path_of(&manifest.origin), &manifest, attempt);
        success.warning = warning;
        if self.slot.is_some() {
            // The upload may have outlasted the policy.
            let fresh = status
                .fresh()
                .await
                .filter(|it| settings::place_hash(&it.spec) == settings::place_hash(&self.backup.spec));
            let retention = fresh.map_or(Retention::All, |it| settings::retention(&settings::policy(&it.spec)));
            let pruned = self.series.prune(&manifest, &retention).await;
            tracing::debug!(deleted = pruned.deleted, "applied retention");
            (success.warning, success.log_from) = (report::retention_warning(&pruned, &manifest), pruned.log_from);
        }
        Ok(success)
    }

    async fn find_or_take(&self, status: &mut StatusWriter) -> Result<Stored, Stop> {
        let start = Instant::now();
        if let Some(manifest) = self.limited(Duration::ZERO, self.find_earlier(status)).await? {
            return Ok((manifest, None));
        }
        // Only a store that has just answered gets a place, and the wait for one is not the attempt's fault.
        let spent = start.elapsed();
        let _place = self.shared.gate.enter(self.server()).await;
        self.limited(spent, self.take(status)).await
    }

    async fn limited<T>(&self, spent: Duration, work: impl Future<Output = Result<T, Stop>>) -> Result<T, Stop> {
        let Some(seconds) = self.policy.timeout_in_second.filter(|&seconds| seconds > 0) else { return work.await };
        let message = format!("spec.backupPolicy.timeoutInSecond: the backup took more than {seconds} s");
        let outcome = timeout(Duration::from_secs(seconds.unsigned_abs()).saturating_sub(spent), work).await;
        outcome.unwrap_or_else(|_| Err(Failure::new("TimedOut", message).into()))
    }

    /// What stalls together: a self-hosted store as a whole, or one bucket of a cloud.
    fn server(&self) -> String {
        let bucket = self.store.bare_path().split('/').next().unwrap_or_default();
        format!("{} {}", self.store.kind(), self.store.endpoint().unwrap_or(bucket))
    }

    async fn find_earlier(&self, status: &mut StatusWriter) -> Result<Option<Manifest>, Stop> {
        if let Some(manifest) = self.recover(status.draft.unfinished.as_ref()).await? {
            return Ok(Some(manifest));
        }
        status.draft.unfinished = None;
        Ok(self.find().await?)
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
        let Some(attempt) = attempt.filter(|it| it.path == self.path_of(&origin(it))) else { return Ok(None) };
        let cleaned = match attempt.slot.filter(|_| self.slot.is_some()) {
            Some(slot) => match self.series.recover(slot, origin(attempt)).await {
                // A manifest that cannot be read spoils its own slot, and must not hold up the later ones.
                Ok(None) | Err(archive::Error::Manifest { .. }) => self.series.clean_up(&origin(attempt)).await,
                outcome => return outcome.map_err(|error| self.blame(&error)),
            },
            None => self.archive.clean_up().await,
        };
        match cleaned {
            Ok(0) => {}
            Ok(_) => tracing::info!(path = attempt.path, "removed the parts of an upload that was cut off"),
            Err(error) => tracing::warn!(%error, "the parts of an upload that was cut off may stay in the store"),
        }
        Ok(None)
    }

    async fn take(&self, status: &mut StatusWriter) -> Result<Stored, Stop> {
        let Selection { members, mut skipped, is_stale, .. } = self.select().await?;
        let mut broken = Vec::new();
        for mut member in members {
            let revision = if is_stale { Ok(member.revision) } else { source::revision(&mut member.client).await };
            let reason = match revision {
                Err(error) => error.to_string(),
                Ok(revision) => {
                    let (attempt, _claim) = self.name(&member, revision, is_stale, &skipped).await?;
                    let Some(attempt) = self.begin(attempt, status).await? else {
                        let reason = "it is being defragmented".to_owned();
                        skipped.push(SkippedEndpoint { endpoint: member.endpoint, reason });
                        continue;
                    };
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

    /// Records the attempt. Returns it, with its chain, unless its member is being defragmented.
    async fn begin(
        &self,
        mut attempt: BackupAttempt,
        status: &mut StatusWriter,
    ) -> Result<Option<BackupAttempt>, Stop> {
        if let Some(log) = status.draft.continuous.as_mut().filter(|_| !attempt.possibly_stale) {
            let at = Moment { revision: attempt.revision, time: attempt.started_at };
            attempt.chain = Some(log::join(log, &self.backup.spec, attempt.member.cluster_id, at, rand::random()));
        }
        // The write fails for a holder that has been replaced, and lets a successor find the object.
        let earlier = status.draft.attempt.take();
        report::started(&mut status.draft, attempt.clone(), Timestamp::now());
        status.save().await.map_err(Stop::Api)?;
        // At once, since etcd may compact during a long upload.
        self.shared.followers.tend(self.backup, &status.draft);

        let namespace = self.backup.namespace().unwrap_or_default();
        let is_busy = cluster::is_defragmenting(&self.shared.client, &namespace, attempt.member.id).await;
        if is_busy != Ok(false) {
            // Nothing was uploaded, so this attempt leaves nothing to recover and earns no back-off.
            status.draft.attempt = earlier;
        }
        Ok((!is_busy?).then_some(attempt))
    }

    async fn select(&self) -> Result<Selection, Failure> {
        let without_quorum =
            if self.policy.allow_without_quorum { WithoutQuorum::Allow } else { WithoutQuorum::Refuse };
        source::select(&self.shared.client, self.backup, without_quorum).await
    }

    /// Describes the attempt, under a name that no other backup has.
    async fn name(
        &self,
        member: &Member,
        revision: i64,
        possibly_stale: bool,
        skipped: &[SkippedEndpoint],
    ) -> Result<(BackupAttempt, Option<Claim<'a>>), Failure> {
        let Member { endpoint, name, id, cluster_id, version, .. } = member;
        let Format { compressed, encrypted } = self.encoding.format();
        loop {
            let mut attempt = BackupAttempt {
                slot: self.slot,
                path: String::new(),
                started_at: whole_second(Timestamp::now()),
                revision,
                etcd_version: version.clone(),
                compressed,
                encrypted,
                possibly_stale,
                chain: None,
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
            if let Some(claim) = self.shared.claims.claim(attempt.path.clone())
                && !self.series.is_taken(&origin(&attempt)).await.map_err(|error| self.blame(&error))?
            {
                return Ok((attempt, Some(claim)));
            }
            // The name holds the time in seconds.
            tokio::time::sleep(Duration::from_secs(1)).await;
        }
    }

    async fn upload(&self, member: &Member, attempt: &BackupAttempt) -> Result<Stored, archive::Error> {
        let begun = source::snapshot(member.client.clone()).await;
        let (at_most, snapshot) =
            begun.map_err(|error| archive::Error::Snapshot { problem: format!("did not begin: {error}") })?;
        let origin = Origin { at_most: Some(at_most), ..origin(attempt) };
        match self.slot {
            Some(slot) => Ok((self.series.save(slot, origin, &self.encoding, snapshot).await?, None)),
            None => {
                let saved = self.archive.save(origin, &self.encoding, snapshot).await?;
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
        at_most: None,
        possibly_stale: attempt.possibly_stale,
        chain: attempt.chain.clone(),
        format: Format { compressed: attempt.compressed, encrypted: attempt.encrypted },
    }
}
