//! One pass over an EtcdBackup: plan, act, report.

use std::{
    collections::HashMap,
    sync::{Mutex, MutexGuard, PoisonError},
    time::Duration,
};

use futures::{
    channel::mpsc::UnboundedSender,
    future::{AbortHandle, abortable},
};
use jiff::Timestamp;
use kube::{Api, Resource};
use quorate_core::{
    api::{Condition, EtcdBackup, EtcdBackupStatus, LogGap},
    controller::{Next, ObjectKey, Reconciler},
    runtime::Operator,
    schedule::until,
};

use crate::{
    Options,
    audit::{self, Audits},
    claims::Claims,
    gate::Gate,
    log::{self, Followers},
    metrics::Metrics,
    plan::{self, Step},
    report::{self, CONTINUOUS, DEGRADED, READY, Success},
    run::{Run, Shared, Stop},
    settings,
    status::StatusWriter,
};

/// Secrets, buckets and endpoints are not watched, so a fix to one is found by looking again.
const RECHECK: Duration = Duration::from_secs(5);
/// Timers run on the monotonic clock and slots on the wall clock, which can jump.
const LONGEST_WAIT: Duration = Duration::from_secs(60);
/// Enough that it takes seven stores which have all stalled to keep another waiting.
const WAITING_RUNS: usize = 90;

pub struct Backups {
    operator: Operator,
    metrics: Metrics,
    shared: Shared,
    audits: Audits,
    /// Stops the pass over an object that is deleted during an upload.
    passes: Mutex<HashMap<ObjectKey, AbortHandle>>,
}

impl Reconciler for Backups {
    type Object = EtcdBackup;
    type Error = kube::Error;
    const CONDITIONS: &'static [&'static str] = &[READY];
    const OLD_FINALIZER: Option<&'static str> = Some("backup-operator-periodic");

    async fn reconcile(&self, backup: EtcdBackup) -> Result<Next, kube::Error> {
        let key = ObjectKey::of(&backup);
        let (pass, handle) = abortable(self.pass(&key, backup));
        self.passes().insert(key.clone(), handle);
        pass.await.unwrap_or(Ok(Next::OnChange))
    }

    fn forget(&self, key: &ObjectKey) {
        if let Some(pass) = self.passes().remove(key) {
            pass.abort();
        }
        self.shared.followers.stop(key);
        self.audits.forget(key);
        self.metrics.forget(key);
    }
}

impl Drop for Backups {
    fn drop(&mut self) {
        self.metrics.forget_all();
    }
}

impl Backups {
    pub fn new(operator: Operator, options: Options, metrics: Metrics, wake: UnboundedSender<ObjectKey>) -> Self {
        let ambient = options.ambient_credentials;
        let followers = Followers::new(operator.clone(), ambient, metrics.clone(), wake);
        let shared = Shared {
            operator: operator.clone(),
            ambient,
            claims: Claims::default(),
            lobby: Gate::new(options.max_concurrent_backups.saturating_add(WAITING_RUNS)),
            gate: Gate::new(options.max_concurrent_backups),
            followers,
        };
        Self { operator, metrics, shared, audits: Audits::default(), passes: Mutex::default() }
    }

    fn passes(&self) -> MutexGuard<'_, HashMap<ObjectKey, AbortHandle>> {
        self.passes.lock().unwrap_or_else(PoisonError::into_inner)
    }

    async fn pass(&self, key: &ObjectKey, backup: EtcdBackup) -> Result<Next, kube::Error> {
        let api = Api::namespaced(self.operator.client(), &key.namespace);
        if backup.metadata.deletion_timestamp.is_some() {
            self.shared.followers.stop(key);
            self.metrics.forget(key);
            return Ok(Next::OnChange);
        }
        let mut status = StatusWriter::new(api, backup.clone());
        let before = status.draft.clone();
        self.metrics.show(&backup, &before);

        // Passes over one object do not overlap, so an attempt that is still there was cut off.
        report::set_aside(&mut status.draft);

        let now = Timestamp::now();
        let followers = &self.shared.followers;
        log::review(&mut status.draft, &backup.spec, followers.report(key), now);
        // Not after this pass's upload, which may be long. A chain is only ever added by a write to the status.
        followers.tend(&backup, &status.draft);
        let mut next = match plan::plan(&backup, &mut status.draft, now) {
            Step::Invalid(failure) => {
                report::not_ready(&mut status.draft, &failure, now);
                status.draft.next_run = None;
                Next::After(LONGEST_WAIT)
            }
            Step::Suspended => {
                report::suspended(&mut status.draft, now);
                // For the audit.
                Next::After(LONGEST_WAIT)
            }
            Step::Inherited => {
                report::inherited(&mut status.draft, now);
                Next::OnChange
            }
            Step::Finished => {
                report::latest_result(&mut status.draft, now);
                (status.draft.next_run, status.draft.unfinished) = (None, None);
                Next::OnChange
            }
            Step::Wait { until } => {
                status.draft.next_run = Some(until);
                wake_at(until)
            }
            Step::Check { next } => self.check(&backup, next, &mut status.draft).await,
            Step::Run { slot } => self.back_up(&backup, slot, &mut status).await?,
        };
        log::review(&mut status.draft, &backup.spec, followers.report(key), Timestamp::now());
        if self.audit(key, &backup, &before, &mut status).await? {
            next = Next::After(Duration::ZERO);
        }
        status.save().await?;
        followers.tend(&backup, &status.draft);
        self.metrics.show(&backup, &status.draft);
        self.announce(&backup, &before, &status.draft).await;
        Ok(next)
    }

    /// Holds status against the store, if that is due. Returns whether a backup has to be taken again.
    async fn audit(
        &self,
        key: &ObjectKey,
        backup: &EtcdBackup,
        before: &EtcdBackupStatus,
        status: &mut StatusWriter,
    ) -> Result<bool, kube::Error> {
        let Some(slot) = status.draft.last_backup.as_ref().and_then(|stored| stored.slot) else { return Ok(false) };
        let Some(known) = self.audits.begin(key, backup, slot) else { return Ok(false) };
        // A silent store must not hold back what is known already. A new backup waits for the window that it left.
        if status.draft.last_backup == before.last_backup {
            status.save().await?;
        }
        let findings = match Run::prepare(&self.shared, backup, Some(slot)).await {
            Ok(run) => {
                audit::observe(run.series(), slot, &status.draft, &known).await.map_err(|error| error.to_string())
            }
            Err(failure) => Err(failure.message),
        };
        let Ok(findings) = findings.inspect_err(|cause| tracing::debug!(cause, "cannot check what the store holds"))
        else {
            return Ok(false);
        };
        let policy = settings::policy(&backup.spec);
        let needs_backup = audit::apply(&findings, &mut status.draft, &policy, Timestamp::now());
        self.audits.remember(key, findings.stretches);
        log::review(&mut status.draft, &backup.spec, self.shared.followers.report(key), Timestamp::now());
        Ok(needs_backup)
    }

    async fn check(&self, backup: &EtcdBackup, next: Timestamp, status: &mut EtcdBackupStatus) -> Next {
        status.next_run = Some(next);
        let run = Run::prepare(&self.shared, backup, Some(next));
        match async { run.await?.check().await }.await {
            Ok(()) => {
                report::latest_result(status, Timestamp::now());
                wake_at(next)
            }
            Err(failure) => {
                report::not_ready(status, &failure, Timestamp::now());
                Next::After(RECHECK.min(until(next, Timestamp::now())))
            }
        }
    }

    async fn back_up(
        &self,
        backup: &EtcdBackup,
        slot: Option<Timestamp>,
        status: &mut StatusWriter,
    ) -> Result<Next, kube::Error> {
        let policy = settings::policy(&backup.spec);
        let outcome: Result<Success, Stop> =
            async { Run::prepare(&self.shared, backup, slot).await?.execute(status).await }.await;
        self.metrics.count_attempt(outcome.is_ok());
        let status = &mut status.draft;
        match outcome {
            Ok(success) => {
                report::succeeded(status, success, &policy, Timestamp::now());
                // A request or the change log may want another.
                Ok(Next::After(Duration::ZERO))
            }
            Err(Stop::Failed(failure)) => {
                report::failed(status, &failure, &policy, Timestamp::now());
                Ok(status.next_run.map_or(Next::After(RECHECK), wake_at))
            }
            Err(Stop::Api(error)) => Err(error),
        }
    }

    /// Publishes an event for each backup, and for each new kind of trouble.
    async fn announce(&self, backup: &EtcdBackup, before: &EtcdBackupStatus, after: &EtcdBackupStatus) {
        let reference = backup.object_ref(&());
        if let Some(stored) = after.last_backup.as_ref().filter(|_| after.last_backup != before.last_backup) {
            let doubt = if stored.possibly_stale { ", possibly stale," } else { "" };
            let note = format!("{} bytes from member {}{doubt} are in {}", stored.size, stored.member.id, stored.path);
            self.operator.note(&reference, "BackedUp", &note).await;
            for skipped in &stored.skipped {
                let note = format!("{}: {}", skipped.endpoint, skipped.reason);
                self.operator.warn(&reference, "EndpointSkipped", &note).await;
            }
        }
        let known = |gap: &LogGap| before.continuous.iter().flat_map(|log| &log.gaps).any(|it| it.after == gap.after);
        for gap in after.continuous.iter().flat_map(|log| &log.gaps).filter(|gap| !known(gap)) {
            let note = format!("the change log broke off after revision {}: {}", gap.after.revision, gap.cause);
            self.operator.warn(&reference, "ChangeLogGap", &note).await;
        }
        for (type_, bad) in [(READY, false), (DEGRADED, true), (CONTINUOUS, false)] {
            let [old, new] = [before, after].map(|status| Condition::find(&status.conditions, type_));
            if let Some(new) =
                new.filter(|new| new.status == bad.into() && old.is_none_or(|it| it.reason != new.reason))
            {
                self.operator.warn(&reference, &new.reason, &new.message).await;
            }
        }
    }
}

fn wake_at(time: Timestamp) -> Next {
    Next::After(until(time, Timestamp::now()).min(LONGEST_WAIT))
}
