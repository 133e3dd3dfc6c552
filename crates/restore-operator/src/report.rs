//! What each step does to the status.

use jiff::Timestamp;
use quorate_core::{
    api::{
        Condition, DonorOffer, DrillResult, DrillStatus, EtcdRestoreStatus, RestorePhase, StagedSnapshot,
        StagingProgress,
    },
    schedule::{Cursor, Retry},
};

use crate::{inside::Fetched, inspect::Contents, note::Note};

pub const READY: &str = "Ready";

/// A status being written at one moment.
pub struct Report {
    pub status: EtcdRestoreStatus,
    pub now: Timestamp,
}

impl Report {
    /// `created` is the time of a first request, which the operator may see late and out of order.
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
        self.progress(Note::new("Checking", "looking for the cluster and the backup"));
    }

    pub fn withdraw(&mut self) {
        (self.status.phase, self.status.donor) = (Some(RestorePhase::Staging), None);
        self.progress(Note::new("Withdrawn", "the staged data is no longer offered to the cluster"));
    }

    pub fn staging(&mut self, note: Note) {
        self.status.phase = Some(RestorePhase::Staging);
        self.progress(note);
    }

    pub fn offer(&mut self, offer: DonorOffer, fetched: Fetched, note: Note) {
        self.staged(fetched, offer.revision);
        self.status.held_since = Some(self.now);
        (self.status.phase, self.status.donor, self.status.retry) = (Some(RestorePhase::Staged), Some(offer), None);
        self.progress(note);
    }

    fn staged(&mut self, fetched: Fetched, revision: i64) {
        self.figures(fetched.size, Some(revision));
        self.status.snapshot = Some(StagedSnapshot { size: fetched.size, sha256: fetched.sha256, revision });
    }

    pub fn figures(&mut self, bytes: i64, revision: Option<i64>) {
        self.status.progress = Some(StagingProgress { bytes, revision, updated_at: self.now });
    }

    /// A pending restore holds no donor, so it keeps no other restore waiting. A drill does not wait: it has failed.
    pub fn stand_by(&mut self, note: Note) {
        if self.status.drill.is_some() {
            return self.fail(note);
        }
        (self.status.phase, self.status.survivor) = (Some(RestorePhase::Pending), None);
        self.obstacle(note);
    }

    pub fn fail(&mut self, note: Note) {
        self.back_off();
        self.status.phase = Some(RestorePhase::Pending);
        if let Some(drill) = &mut self.status.drill {
            (drill.passed, drill.running_since, drill.next_run) = (Some(false), None, None);
        }
        self.obstacle(note);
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
        self.ready(true, Note::new("DrillPassed", message));
    }

    pub fn back_off(&mut self) {
        self.status.retry = Some(Retry::after_failure(self.status.retry, self.now));
    }

    pub fn conclude(&mut self, phase: RestorePhase, note: Note) {
        self.status.succeeded = phase == RestorePhase::Succeeded;
        (self.status.phase, self.status.donor, self.status.retry) = (Some(phase), None, None);
        self.status.survivor = None;
        self.status.reason = if self.status.succeeded { String::new() } else { note.message.clone() };
        // What was asked for holds, so a tool that waits for Ready after applying the same manifest again must pass.
        self.ready(matches!(phase, RestorePhase::Succeeded | RestorePhase::AlreadyApplied), note);
    }

    /// Leaves `observedGeneration` unset, which is what marks the result as inherited. The identity is for the cluster
    /// to record, so that the same object, created again, does not run.
    pub fn inherited(&mut self, id: Option<String>, created: Option<Timestamp>) {
        // The first one stays: a spec that is edited later has not run.
        (self.status.id, self.status.requested_at) = (self.status.id.take().or(id), created);
        let message = "coreos/etcd-operator finished this restore. To run it again, set spec.runID";
        self.ready(self.status.succeeded, Note::new("Inherited", message));
    }

    /// A drill's last result stands until the next one's is known.
    pub fn progress(&mut self, note: Note) {
        if self.status.drill.as_ref().is_some_and(|drill| drill.passed.is_some()) {
            return;
        }
        self.status.reason.clear();
        self.ready(false, note);
    }

    pub fn obstacle(&mut self, note: Note) {
        self.status.reason.clone_from(&note.message);
        self.ready(false, note);
    }

    fn ready(&mut self, holds: bool, note: Note) {
        Condition::new(READY, holds, &note.reason, note.message).set_in(&mut self.status.conditions, self.now);
    }
}
