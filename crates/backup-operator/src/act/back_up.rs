//! One backup: find the one that an interrupted attempt left or upload a new one, then apply retention.

use std::{sync::Arc, time::Duration};

use jiff::Timestamp;
use kube::{Api, ResourceExt};
use quorate_archive::{self as archive, AuthVersion, Format, Manifest, Origin, Reservation, Retention, Room};
use quorate_core::{
    api::{BackupAttempt, BackupPolicy, EtcdBackup, EtcdBackupSpec, EtcdBackupStatus, SkippedEndpoint, SourceMember},
    etcd::Metrics,
    quorum::{self, Member, Selection},
    reason::{Finding, Reason},
    schedule::whole_second,
};
use tokio::time::{Instant, timeout};

use super::{
    clients::Clients,
    kit,
    run::{Reconcile, Run, Stop, origin, server},
};
use crate::{
    clock,
    log::Connection,
    observe::{objects, source},
    settings,
    status::{self, Event, Success},
    view,
};

/// A manifest that is in the store, and a warning for `Degraded`.
type Uploaded = (Manifest, Option<Finding>);

pub async fn run<C: Clients>(reconcile: &mut Reconcile<'_, C>, slot: Option<Timestamp>) -> Result<Success, Stop> {
    let run = &Run::open(reconcile, slot).await?;
    let outcome = find_or_upload(run, reconcile).await;
    let status = &mut reconcile.status;
    let (manifest, warning) = outcome.inspect_err(|_| status::abandon_earlier_slot(status, slot))?;
    let attempt = status.attempt.as_ref().or(status.unfinished.as_ref());
    let mut success = Success::new(run.path_of(&manifest.origin), &manifest, attempt);
    success.encoding = status.attempt.is_some().then(|| settings::encoding_hash(&run.backup.spec));
    for attempt in std::mem::take(&mut status.leftovers) {
        if recover(run, &attempt).await.is_err() || !clean_up(run, &attempt).await {
            status.leftovers.push(attempt);
        }
    }
    if let Some(slot) = slot
        && let Err(error @ archive::Error::NotListed { .. }) = run.series.check_listed(slot).await
    {
        success.not_listed = Some(run.explain(&error));
    }
    // Before retention, which deletes the kits of the snapshots that it deletes.
    Box::pin(kit::store(run, &success.stored, status)).await;
    success.warning = if slot.is_some() { prune(run, &manifest).await } else { warning };
    Ok(success)
}

async fn find_or_upload<C: Clients>(run: &Run<'_, C>, reconcile: &mut Reconcile<'_, C>) -> Result<Uploaded, Stop> {
    let start = Instant::now();
    // Both futures are boxed, or each reconcile of an idle schedule would take as much memory as an upload.
    let earlier = Box::pin(find_earlier(run, &mut reconcile.status));
    if let Some(manifest) = within_timeout(&run.policy, Duration::ZERO, earlier).await? {
        return Ok((manifest, None));
    }
    // Only a store that has just answered gets a permit. The wait for one does not count towards the timeout.
    let spent = start.elapsed();
    let _permit = reconcile.wait_for_turn(&run.context.uploads, &run.store).await;
    within_timeout(&run.policy, spent, Box::pin(upload_new(run, reconcile))).await
}

async fn within_timeout<T>(
    policy: &BackupPolicy,
    spent: Duration,
    work: impl Future<Output = Result<T, Stop>>,
) -> Result<T, Stop> {
    let Some(seconds) = policy.timeout_in_second.filter(|&seconds| seconds > 0) else { return work.await };
    let message = format!("spec.backupPolicy.timeoutInSecond: the backup took more than {seconds} s");
    let outcome = timeout(Duration::from_secs(seconds.unsigned_abs()).saturating_sub(spent), work).await;
    outcome.unwrap_or_else(|_| Err(Reason::TimedOut.because(message).into()))
}

async fn find_earlier<C: Clients>(run: &Run<'_, C>, status: &mut EtcdBackupStatus) -> Result<Option<Manifest>, Stop> {
    if let Some(attempt) = status.unfinished.clone() {
        if let Some(manifest) = recover(run, &attempt).await? {
            run.check_cluster(&manifest, attempt.member.cluster_id)?;
            return Ok(Some(manifest));
        }
        status.unfinished = None;
        if !clean_up(run, &attempt).await {
            status::add_leftover(status, attempt);
        }
    }
    let Some(manifest) = run.find().await? else { return Ok(None) };
    if let Some(member) = run.select().await?.members.first() {
        run.check_cluster(&manifest, member.cluster_id)?;
    }
    Ok(Some(manifest))
}

/// A one-shot backup is taken again instead, because the object at its path may be an older one.
async fn recover<C: Clients>(run: &Run<'_, C>, attempt: &BackupAttempt) -> Result<Option<Manifest>, Finding> {
    let Some(slot) = attempt.slot.filter(|_| run.slot.is_some() && has_same_path(run, attempt)) else {
        return Ok(None);
    };
    match run.series.recover(slot, origin(attempt)).await {
        // An unreadable manifest blocks its own slot, and must not block the later ones.
        Err(archive::Error::Manifest { .. }) => Ok(None),
        outcome => outcome.map_err(|error| run.explain(&error)),
    }
}

/// Removes the parts of an upload that was cut off. Returns false if that is worth another try.
async fn clean_up<C: Clients>(run: &Run<'_, C>, attempt: &BackupAttempt) -> bool {
    let outcome = match run.slot {
        _ if !has_same_path(run, attempt) => return true,
        Some(_) => run.series.clean_up(&origin(attempt)).await,
        None => run.archive.clean_up().await,
    };
    let Err(error) = outcome else { return true };
    tracing::warn!(%error, "the parts of an upload that was cut off may stay in the store");
    matches!(error, archive::Error::Denied { .. })
}

/// False if the spec's path was edited after the attempt.
fn has_same_path<C: Clients>(run: &Run<'_, C>, attempt: &BackupAttempt) -> bool {
    attempt.path == run.path_of(&origin(attempt))
}

/// Uploads a new snapshot from the first member that gives a whole one.
async fn upload_new<C: Clients>(run: &Run<'_, C>, reconcile: &mut Reconcile<'_, C>) -> Result<Uploaded, Stop> {
    let Selection { members, mut skipped, is_stale } = run.select().await?;
    let mut errors = Vec::new();
    for member in members {
        let revision = if is_stale { Ok(member.revision) } else { source::revision(&member.client).await };
        let reason = match revision {
            Err(error) => error.to_string(),
            Ok(revision) => {
                let (mut attempt, _lock) = new_attempt(run, &member, revision, is_stale, &skipped).await?;
                if run.policy.continuous && !is_stale {
                    // A snapshot is worth taking even if this cannot be read.
                    let page = Metrics::of(&member.endpoint, member.tls.as_ref(), None);
                    let version = async { member.client.auth_version(&page?, None).await };
                    attempt.auth_version = Some(version.await.unwrap_or(AuthVersion::UNKNOWN).0);
                }
                if run.slot.is_none() {
                    protect_existing(run, &attempt, &mut reconcile.status).await?;
                }
                let Some(attempt) = record(run, attempt, reconcile).await? else {
                    let reason = "it is being defragmented".to_owned();
                    skipped.push(SkippedEndpoint { endpoint: member.endpoint, reason });
                    continue;
                };
                match upload(run, &member, &attempt).await {
                    Err(error @ archive::Error::Snapshot { .. }) => error.to_string(),
                    Err(error) => return Err(run.explain(&error).into()),
                    Ok(uploaded) => {
                        run.check_cluster(&uploaded.0, member.cluster_id)?;
                        return Ok(uploaded);
                    }
                }
            }
        };
        errors.push(format!("{}: {reason}", member.endpoint));
        skipped.push(SkippedEndpoint { endpoint: member.endpoint, reason });
    }
    if errors.is_empty() {
        return Err(Reason::Defragmenting.because("every usable member is being defragmented").into());
    }
    let is_refused = errors.iter().all(|error| quorum::is_refusal(error));
    Err(if is_refused { Reason::AuthFailed } else { Reason::SnapshotFailed }.because(errors.join("; ")).into())
}

/// Chooses a name that no other upload is using and no other scheduled backup has. Also returns the lock on it.
async fn new_attempt<C: Clients>(
    run: &Run<'_, C>,
    member: &Member<C::Etcd>,
    revision: i64,
    possibly_stale: bool,
    skipped: &[SkippedEndpoint],
) -> Result<(BackupAttempt, Arc<String>), Finding> {
    let Member { endpoint, name, id, cluster_id, version, .. } = member.clone();
    let Format { compressed, encrypted } = run.encoding.format();
    let mut attempt = BackupAttempt {
        slot: run.slot,
        path: String::new(),
        started_at: whole_second(clock::now()),
        revision,
        etcd_version: version,
        compressed,
        encrypted,
        recipients: archive::key_ids(settings::recipients(&run.backup.spec)),
        possibly_stale,
        unscheduled: false,
        schedule_age: None,
        chain: None,
        auth_version: None,
        member: SourceMember { endpoint, name, id, cluster_id },
        skipped: skipped.to_vec(),
    };
    loop {
        attempt.path = run.path_of(&origin(&attempt));
        if let Some(lock) = run.context.lock_path(format!("{} {}", server(&run.store), attempt.path))
            && (run.slot.is_none()
                || !run.series.is_taken(&origin(&attempt)).await.map_err(|error| run.explain(&error))?)
        {
            return Ok((attempt, lock));
        }
        // The name holds the time in seconds.
        tokio::time::sleep(Duration::from_secs(1)).await;
        attempt.started_at = whole_second(clock::now());
    }
}

/// Writes the attempt to status. Returns it, with its chain, unless its member is being defragmented.
async fn record<C: Clients>(
    run: &Run<'_, C>,
    mut attempt: BackupAttempt,
    reconcile: &mut Reconcile<'_, C>,
) -> Result<Option<BackupAttempt>, Stop> {
    let status = &mut reconcile.status;
    if let Some(slot) = run.slot {
        attempt.unscheduled = view::is_unscheduled(&run.policy, status, slot)
            || view::is_for_upgrade(&run.policy, reconcile.demands, status, slot);
        // An attempt that was given up while the store was down may have served the schedule's slot after all.
        for earlier in view::leftovers_for(&run.policy, status, slot) {
            attempt.unscheduled |= matches!(recover(run, &earlier).await, Ok(Some(_)));
        }
        attempt.schedule_age = view::schedule_age(&run.policy, status, slot);
    }
    if let Some(log) = status.continuous.as_mut().filter(|_| !attempt.possibly_stale) {
        attempt.chain = Some(status::log::chain_for(log, &run.backup.spec, &attempt, rand::random()));
    }
    let earlier = status.attempt.take();
    status::started(status, attempt.clone(), clock::now());
    // This write fails if another process has taken over, and otherwise lets a successor find the object.
    reconcile.write_status().await.map_err(Stop::StatusNotWritten)?;
    // Follow a new chain at once, since etcd may compact during a long upload.
    run.context.followers.sync(run.backup, &reconcile.status);

    let namespace = run.backup.namespace().unwrap_or_default();
    let is_busy = objects::is_defragmenting(&run.context.clients.kube(), &namespace, attempt.member.id).await;
    if is_busy != Ok(false) {
        // Nothing was uploaded, so there is nothing to recover and no reason to back off.
        reconcile.status.attempt = earlier;
    }
    Ok((!is_busy?).then_some(attempt))
}

async fn upload<C: Clients>(
    run: &Run<'_, C>,
    member: &Member<C::Etcd>,
    attempt: &BackupAttempt,
) -> Result<Uploaded, archive::Error> {
    let begun = run.context.clients.snapshot(member).await;
    let snapshot = begun.map_err(|error| archive::Error::Snapshot { problem: format!("did not begin: {error}") })?;
    let origin = Origin { at_most: Some(snapshot.at_most), ..origin(attempt) };
    let encoding = run.encoding.for_size(snapshot.size);
    let Some(slot) = run.slot else {
        let saved = run.archive.save(origin, &encoding, snapshot.chunks).await?;
        return Ok((saved.manifest, saved.warning.map(|error| Reason::ManifestNotWritten.because(error))));
    };
    Ok((run.series.save(slot, origin, &encoding, snapshot.chunks).await?, None))
}

/// Keeps a one-shot backup from destroying what its path holds.
async fn protect_existing<C: Clients>(
    run: &Run<'_, C>,
    attempt: &BackupAttempt,
    status: &mut EtcdBackupStatus,
) -> Result<(), Finding> {
    let (path, cluster_id) = (&attempt.path, attempt.member.cluster_id.to_string());
    let reservation = format!("{}-{cluster_id}", settings::location_hash(&run.backup.spec));
    match run.archive.make_room(&cluster_id, attempt.revision).await.map_err(|error| run.explain(&error))? {
        Room::Free => {}
        Room::KeptAs(copy) => {
            let event = Event::Normal("KeptEarlier", format!("what {path} held is kept as {copy}"));
            run.context.clients.publish(run.backup, event).await;
        }
        Room::Unknown if holds_own_backup(status, attempt, &reservation) => {}
        Room::Unknown => match run.archive.reserve().await.map_err(|error| run.explain(&error))? {
            Reservation::Made => {}
            Reservation::NotNeeded => return Ok(()),
            Reservation::Impossible => {
                // Each try writes to the store, so it backs off as a failed upload does.
                status.attempt = Some(attempt.clone());
                return Err(Reason::AccessDenied.because(format!(
                    "{}.path: the credentials may not read {path:?} and the store has no conditional write, so a \
                     backup that is there could be lost. Allow reading it, or use a schedule",
                    run.store.field()
                )));
            }
        },
    }
    status.reserved = Some(reservation);
    Ok(())
}

/// Whether status shows that the path holds nothing but an earlier snapshot of the same cluster.
fn holds_own_backup(status: &EtcdBackupStatus, attempt: &BackupAttempt, reservation: &str) -> bool {
    let last = status.last_backup.as_ref();
    let wrote_here =
        last.is_some_and(|last| last.path == attempt.path && last.member.cluster_id == attempt.member.cluster_id);
    // The reservation also names the store, which an edit may have changed under the same path.
    let is_ours = status.reserved.as_ref().map_or(wrote_here, |reserved| reserved == reservation);
    is_ours && (!wrote_here || status.etcd_revision <= Some(attempt.revision))
}

/// Returns what `Degraded` should report.
async fn prune<C: Clients>(run: &Run<'_, C>, current: &Manifest) -> Option<Finding> {
    let (retention, failure) = match retention(run, current).await {
        Ok(retention) => (retention, None),
        Err(finding) => (Retention::keep_all(), Some(finding)),
    };
    let pruned = run.series.prune(current, &retention).await;
    if let Some(event) = status::pruned_event(&pruned) {
        run.context.clients.publish(run.backup, event).await;
    }
    status::retention_warning(&pruned, current).or(failure)
}

/// The policy is read again, since it may have been edited during the upload. After any other edit, all is kept.
async fn retention<C: Clients>(run: &Run<'_, C>, current: &Manifest) -> Result<Retention, Finding> {
    let (client, namespace) = (run.context.clients.kube(), run.backup.namespace().unwrap_or_default());
    let api = Api::<quorate_core::Guarded<EtcdBackup>>::namespaced(client.clone(), &namespace);
    let fresh = objects::read_optional(api.get(&run.backup.name_any())).await.ok().flatten();
    let fresh = fresh.and_then(|fresh| fresh.0.ok());
    let others = |backup: &EtcdBackup| (backup.uid(), EtcdBackupSpec { backup_policy: None, ..backup.spec.clone() });
    let fresh = fresh.filter(|fresh| others(fresh) == others(run.backup));
    let Some((fresh, slot)) = fresh.zip(current.slot) else { return Ok(Retention::keep_all()) };
    let mut retention = settings::retention(&settings::policy(&fresh.spec), slot);
    if !retention.keeps_all() {
        retention.in_use = objects::snapshots_in_use(&client, &namespace).await?;
    }
    Ok(retention)
}

#[cfg(test)]
mod tests {
    use quorate_core::api::{BackupPolicy, ClusterId};

    use super::*;
    use crate::testing::{at, attempt, success};

    #[test]
    fn keys_that_only_write_replace_nothing_but_their_own_earlier_snapshot() {
        let (mut status, mut next) = (EtcdBackupStatus::default(), attempt(None, 5));
        assert!(!holds_own_backup(&status, &next, "here-c"));
        status.reserved = Some("here-c".into());
        assert!(holds_own_backup(&status, &next, "here-c"), "a failed upload is tried again");
        status::succeeded(&mut status, success(None, 0), &BackupPolicy::default(), at(1));
        assert!(holds_own_backup(&status, &next, "here-c"));
        assert!(!holds_own_backup(&status, &BackupAttempt { revision: 1, ..next.clone() }, "here-c"));
        assert!(!holds_own_backup(&status, &next, "elsewhere-c"), "the same path in another store");
        next.member.cluster_id = ClusterId(0xd);
        assert!(!holds_own_backup(&status, &next, "here-d"));
    }
}
