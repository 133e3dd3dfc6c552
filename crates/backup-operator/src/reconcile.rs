//! One pass over an EtcdBackup: plan, act, report.

use std::{
    collections::HashMap,
    sync::{Mutex, MutexGuard, PoisonError},
    time::Duration,
};

use futures::future::{AbortHandle, abortable};
use jiff::Timestamp;
use kube::{
    Api, Resource, ResourceExt,
    api::{Patch, PatchParams},
};
use quorate_core::{
    api::{Condition, EtcdBackup, EtcdBackupStatus},
    controller::{Next, ObjectKey, Reconciler},
    runtime::Operator,
    schedule::{Cursor, until},
};
use serde_json::json;

use crate::{
    metrics::Metrics,
    plan::{self, Step},
    report::{self, DEGRADED, READY, Success},
    run::{Run, Stop, Uploading},
    status::StatusWriter,
};

/// coreos/etcd-operator put this on schedules. Nothing else removes it, and it blocks their deletion.
const LEGACY_FINALIZER: &str = "backup-operator-periodic";
/// Secrets, buckets and endpoints are not watched, so a fix to one is found by looking again.
const RECHECK: Duration = Duration::from_secs(5);
/// Timers run on the monotonic clock and slots on the wall clock, which can jump.
const LONGEST_WAIT: Duration = Duration::from_secs(60);

pub struct Backups {
    operator: Operator,
    metrics: Metrics,
    uploading: Uploading,
    /// Stops the pass over an object that is deleted during an upload.
    passes: Mutex<HashMap<ObjectKey, AbortHandle>>,
}

impl Reconciler for Backups {
    type Object = EtcdBackup;
    type Error = kube::Error;
    const CONDITIONS: &'static [&'static str] = &[READY];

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
        self.metrics.forget(key);
    }
}

impl Drop for Backups {
    fn drop(&mut self) {
        self.metrics.forget_all();
    }
}

impl Backups {
    pub fn new(operator: Operator, metrics: Metrics) -> Self {
        Self { operator, metrics, uploading: Uploading::default(), passes: Mutex::default() }
    }

    fn passes(&self) -> MutexGuard<'_, HashMap<ObjectKey, AbortHandle>> {
        self.passes.lock().unwrap_or_else(PoisonError::into_inner)
    }

    async fn pass(&self, key: &ObjectKey, backup: EtcdBackup) -> Result<Next, kube::Error> {
        let api = Api::namespaced(self.operator.client(), &key.namespace);
        let backup = drop_legacy_finalizer(&api, backup).await?;
        if backup.metadata.deletion_timestamp.is_some() {
            return Ok(Next::OnChange);
        }
        let mut status = StatusWriter::new(api, backup.clone());
        let before = status.draft.clone();
        self.metrics.set_last_success(key, before.last_success_date);

        // Passes over one object do not overlap, so an attempt that is still there was cut off.
        report::set_aside(&mut status.draft);

        let now = Timestamp::now();
        let step = plan::plan(&backup, &before, now);
        if step != Step::Inherited {
            status.draft.observed_generation = backup.metadata.generation;
        }
        status.draft.schedule = plan::schedule(&backup.spec).map(|_| before.schedule.unwrap_or(Cursor::new(now)));
        let next = match step {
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
        status.save().await?;
        self.metrics.set_last_success(key, status.draft.last_success_date);
        self.announce(&backup, &before, &status.draft).await;
        Ok(next)
    }

    async fn check(&self, backup: &EtcdBackup, next: Timestamp, status: &mut EtcdBackupStatus) -> Next {
        status.next_run = Some(next);
        let run = Run::prepare(self.operator.client(), backup, &self.uploading, Some(next));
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
        let schedule = plan::schedule(&backup.spec);
        let outcome: Result<Success, Stop> =
            async { Run::prepare(self.operator.client(), backup, &self.uploading, slot).await?.execute(status).await }
                .await;
        self.metrics.count_attempt(outcome.is_ok());
        let status = &mut status.draft;
        match outcome {
            Ok(success) => {
                report::succeeded(status, success, schedule, Timestamp::now());
                Ok(status.next_run.map_or(Next::OnChange, wake_at))
            }
            Err(Stop::Failed(failure)) => {
                let next_slot = schedule.zip(slot).map(|(schedule, slot)| schedule.after(slot));
                report::failed(status, &failure, next_slot, Timestamp::now());
                Ok(status.next_run.map_or(Next::After(RECHECK), wake_at))
            }
            Err(Stop::Api(error)) => Err(error),
        }
    }

    /// Publishes an event for each backup, and for each new kind of trouble.
    async fn announce(&self, backup: &EtcdBackup, before: &EtcdBackupStatus, after: &EtcdBackupStatus) {
        let reference = backup.object_ref(&());
        if let Some(stored) = after.last_backup.as_ref().filter(|_| after.last_backup != before.last_backup) {
            let note = format!("{} bytes from member {} are in {}", stored.size, stored.member.id, stored.path);
            self.operator.note(&reference, "BackedUp", &note).await;
            for skipped in &stored.skipped {
                let note = format!("{}: {}", skipped.endpoint, skipped.reason);
                self.operator.warn(&reference, "EndpointSkipped", &note).await;
            }
        }
        for (type_, bad) in [(READY, false), (DEGRADED, true)] {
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

async fn drop_legacy_finalizer(api: &Api<EtcdBackup>, backup: EtcdBackup) -> Result<EtcdBackup, kube::Error> {
    let others: Vec<_> = backup.finalizers().iter().filter(|name| *name != LEGACY_FINALIZER).collect();
    if others.len() == backup.finalizers().len() {
        return Ok(backup);
    }
    let patch = json!({"metadata": {"resourceVersion": backup.resource_version(), "finalizers": others}});
    api.patch(&backup.name_any(), &PatchParams::default(), &Patch::Merge(patch)).await
}
