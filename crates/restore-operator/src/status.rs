//! Stage 4: what each step does to the status.

use jiff::Timestamp;
use quorate_core::{
    api::{DonorOffer, DrillResult, DrillStatus, EtcdRestoreStatus, RestorePhase, StagedSnapshot, StagingProgress},
    reason::{Finding, Reason, condition::READY},
    schedule::{Cursor, Retry},
};

use crate::donor::{Contents, Fetched};

/// The status that one reconcile will write.
pub struct StatusBuilder {
    pub status: EtcdRestoreStatus,
    pub now: Timestamp,
}

impl StatusBuilder {
    /// `created` counts as the time of the request, since the operator may see new objects late and out of order.
    pub fn begin(&mut self, id: &str, created: Option<Timestamp>) {
        let old = std::mem::take(&mut self.status);
        self.status = EtcdRestoreStatus {
            phase: Some(RestorePhase::Pending),
            id: Some(id.to_owned()),
            requested_at: Some(created.unwrap_or(self.now)),
            conditions: old.conditions,
            observed_generation: old.observed_generation,
            managed_by: old.managed_by,
            ..EtcdRestoreStatus::default()
        };
        self.progress(Reason::Checking.because("looking for the cluster and the backup"));
    }

    pub fn withdraw(&mut self) {
        (self.status.phase, self.status.donor) = (Some(RestorePhase::Staging), None);
        self.progress(Reason::Withdrawn.because("the staged data is no longer offered to the cluster"));
    }

    pub fn staging(&mut self, finding: Finding) {
        self.status.phase = Some(RestorePhase::Staging);
        self.progress(finding);
    }

    pub fn offer(&mut self, offer: DonorOffer, fetched: Fetched, finding: Finding) {
        self.staged(fetched, offer.revision);
        self.status.held_since = Some(self.now);
        (self.status.phase, self.status.donor, self.status.retry) = (Some(RestorePhase::Staged), Some(offer), None);
        self.progress(finding);
    }

    fn staged(&mut self, fetched: Fetched, revision: i64) {
        self.donor_progress(fetched.size, Some(revision));
        self.status.snapshot = Some(StagedSnapshot { size: fetched.size, sha256: fetched.sha256, revision });
    }

    pub fn donor_progress(&mut self, bytes: i64, revision: Option<i64>) {
        self.status.progress = Some(StagingProgress { bytes, revision, updated_at: self.now });
    }

    /// A pending restore has no donor, so it blocks no other restore. A drill that cannot go on has failed.
    pub fn postpone(&mut self, finding: Finding) {
        if self.status.drill.is_some() {
            return self.fail(finding);
        }
        (self.status.phase, self.status.survivor) = (Some(RestorePhase::Pending), None);
        self.blocked(finding);
    }

    pub fn fail(&mut self, finding: Finding) {
        self.back_off();
        self.status.phase = Some(RestorePhase::Pending);
        if let Some(drill) = &mut self.status.drill {
            (drill.passed, drill.running_since, drill.next_run) = (Some(false), None, None);
        }
        self.blocked(finding);
    }

    /// Each run looks for the newest backup afresh.
    pub fn start_drill(&mut self) {
        let schedule = Cursor::new(self.now);
        let new = DrillStatus { schedule, next_run: None, running_since: None, passed: None, last_success: None };
        let drill = self.status.drill.get_or_insert(new);
        (drill.running_since, drill.next_run) = (Some(self.now), None);
        (self.status.phase, self.status.source) = (Some(RestorePhase::Staging), None);
    }

    pub fn pass_drill(&mut self, fetched: Fetched, Contents { revision, keys }: Contents) {
        self.staged(fetched, revision);
        (self.status.phase, self.status.retry) = (Some(RestorePhase::Pending), None);
        let path = self.status.source.as_ref().map(|source| source.path.clone()).unwrap_or_default();
        let Some(drill) = &mut self.status.drill else { return };
        let started_at = drill.running_since.take().unwrap_or(self.now);
        // The run covers every slot up to its start.
        drill.schedule.complete(started_at);
        let seconds = self.now.duration_since(started_at).as_secs() + 1;
        drill.last_success = Some(DrillResult { started_at, seconds, path, revision, keys });
        drill.passed = Some(true);
        self.await_drill(None);
    }

    pub fn await_drill(&mut self, next: Option<Timestamp>) {
        let Some(drill) = &mut self.status.drill else { return };
        let Some(DrillResult { revision, keys, seconds, .. }) = drill.last_success else { return };
        drill.next_run = next;
        self.status.reason.clear();
        let message = format!("revision {revision}, with {keys} keys, was restored in {seconds} s");
        self.ready(true, Reason::DrillPassed.because(message));
    }

    pub fn back_off(&mut self) {
        self.status.retry = Some(Retry::after_failure(self.status.retry, self.now));
    }

    pub fn finish(&mut self, phase: RestorePhase, finding: Finding) {
        self.status.succeeded = phase == RestorePhase::Succeeded;
        (self.status.phase, self.status.donor, self.status.retry) = (Some(phase), None, None);
        self.status.survivor = None;
        self.status.reason = if self.status.succeeded { String::new() } else { finding.message.clone() };
        // AlreadyApplied is Ready too, so that a tool that applies the same manifest again and waits does not hang.
        self.ready(matches!(phase, RestorePhase::Succeeded | RestorePhase::AlreadyApplied), finding);
    }

    /// Leaves `observedGeneration` unset, which is what marks the result as inherited. The cluster records the
    /// identity, so that the restore does not run if the same object is created again.
    pub fn inherited(&mut self, id: Option<String>, created: Option<Timestamp>) {
        // Keep the first identity, because a spec that was edited later has not run.
        (self.status.id, self.status.requested_at) = (self.status.id.take().or(id), created);
        let message = "coreos/etcd-operator finished this restore. To run it again, set spec.runID";
        self.ready(self.status.succeeded, Reason::Inherited.because(message));
    }

    /// A drill's last result stands until the next one's is known.
    pub fn progress(&mut self, finding: Finding) {
        if self.status.drill.as_ref().is_some_and(|drill| drill.passed.is_some()) {
            return;
        }
        self.status.reason.clear();
        self.ready(false, finding);
    }

    pub fn blocked(&mut self, finding: Finding) {
        self.status.reason.clone_from(&finding.message);
        self.ready(false, finding);
    }

    fn ready(&mut self, holds: bool, finding: Finding) {
        finding.condition(READY, holds).set_in(&mut self.status.conditions, self.now);
    }
}
