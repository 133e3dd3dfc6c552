//! Takes a new snapshot from the first member that gives a whole one.

use std::time::Duration;

use jiff::Timestamp;
use kube::ResourceExt;
use quorate_archive::{self as archive, AuthVersion, Format, Moment, Origin};
use quorate_core::{
    api::{BackupAttempt, SkippedEndpoint, SourceMember},
    etcd::Metrics,
    quorum::{self, Member, Selection, WithoutQuorum},
    schedule::whole_second,
};

use super::{Run, Stop, Stored, origin, server};
use crate::{claims::Claim, cluster, failure::Failure, log, plan, report, source, status::StatusWriter};

impl<'a> Run<'a> {
    pub(super) async fn take(&self, status: &mut StatusWriter) -> Result<Stored, Stop> {
        let Selection { members, mut skipped, is_stale, .. } = self.select().await?;
        let mut broken = Vec::new();
        for mut member in members {
            let revision = if is_stale { Ok(member.revision) } else { source::revision(&mut member.client).await };
            let reason = match revision {
                Err(error) => error.to_string(),
                Ok(revision) => {
                    let (mut attempt, _claim) = self.name(&member, revision, is_stale, &skipped).await?;
                    if self.policy.continuous && !is_stale {
                        attempt.auth_version = Some(auth_version(&member).await.0);
                    }
                    if self.slot.is_none() {
                        self.make_room(&attempt, &mut status.draft).await?;
                    }
                    let Some(attempt) = self.begin(attempt, status).await? else {
                        let reason = "it is being defragmented".to_owned();
                        skipped.push(SkippedEndpoint { endpoint: member.endpoint, reason });
                        continue;
                    };
                    match self.upload(&member, &attempt).await {
                        Err(error @ archive::Error::Snapshot { .. }) => error.to_string(),
                        Err(error) => return Err(self.blame(&error).into()),
                        Ok(stored) => {
                            self.check_own(&stored.0, &member.cluster_id.to_string())?;
                            return Ok(stored);
                        }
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
        if let Some(slot) = self.slot {
            attempt.unscheduled = plan::is_unscheduled(&self.policy, &status.draft, slot);
            attempt.schedule_age = plan::schedule_age(&self.policy, &status.draft, slot);
        }
        if let Some(log) = status.draft.continuous.as_mut().filter(|_| !attempt.possibly_stale) {
            let at = Moment { revision: attempt.revision, time: attempt.started_at };
            attempt.chain = Some(log::join(log, &self.backup.spec, attempt.member.cluster_id, at, rand::random()));
            if let Some(new) = log.chain.as_mut().filter(|chain| !chain.has_base) {
                new.users.seen = new.users.seen.or(attempt.auth_version);
            }
        }
        // The write fails for a holder that has been replaced, and lets a successor find the object.
        let earlier = status.draft.attempt.take();
        report::started(&mut status.draft, attempt.clone(), Timestamp::now());
        status.save().await.map_err(Stop::Api)?;
        // At once, since etcd may compact during a long upload.
        self.shared.followers.tend(self.backup, &status.draft);

        let namespace = self.backup.namespace().unwrap_or_default();
        let is_busy = cluster::is_defragmenting(&self.shared.operator.client(), &namespace, attempt.member.id).await;
        if is_busy != Ok(false) {
            // Nothing was uploaded, so this attempt leaves nothing to recover and earns no back-off.
            status.draft.attempt = earlier;
        }
        Ok((!is_busy?).then_some(attempt))
    }

    pub(super) async fn select(&self) -> Result<Selection, Failure> {
        let without_quorum =
            if self.policy.allow_without_quorum { WithoutQuorum::Allow } else { WithoutQuorum::Refuse };
        source::select(&self.shared.operator, self.backup, without_quorum).await
    }

    /// Describes the attempt, under a name that no other upload is using, and that no other scheduled backup has.
    async fn name(
        &self,
        member: &Member,
        revision: i64,
        possibly_stale: bool,
        skipped: &[SkippedEndpoint],
    ) -> Result<(BackupAttempt, Claim<'a>), Failure> {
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
                unscheduled: false,
                schedule_age: None,
                chain: None,
                auth_version: None,
                member: SourceMember {
                    endpoint: endpoint.clone(),
                    name: name.clone(),
                    id: *id,
                    cluster_id: *cluster_id,
                },
                skipped: skipped.to_vec(),
            };
            attempt.path = self.path_of(&origin(&attempt));
            if let Some(claim) = self.shared.claims.claim(format!("{} {}", server(&self.store), attempt.path))
                && (self.slot.is_none()
                    || !self.series.is_taken(&origin(&attempt)).await.map_err(|error| self.blame(&error))?)
            {
                return Ok((attempt, claim));
            }
            // The name holds the time in seconds.
            tokio::time::sleep(Duration::from_secs(1)).await;
        }
    }

    async fn upload(&self, member: &Member, attempt: &BackupAttempt) -> Result<Stored, archive::Error> {
        let begun = source::snapshot(member.client.clone(), member.cluster_id).await;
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
}

/// A snapshot is worth taking even if this cannot be read.
async fn auth_version(member: &Member) -> AuthVersion {
    let Ok(metrics) = Metrics::of(&member.endpoint, member.tls.as_ref(), None) else { return AuthVersion::UNKNOWN };
    log::users::read(&member.client, &metrics, None).await.unwrap_or(AuthVersion::UNKNOWN)
}
