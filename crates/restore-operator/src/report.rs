//! What each step does to the status.

use jiff::Timestamp;
use quorate_core::{
    api::{Condition, DonorOffer, EtcdRestoreStatus, RestorePhase, StagedSnapshot},
    schedule::Retry,
};

use crate::{fetch::Fetched, note::Note};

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
        self.status.snapshot =
            Some(StagedSnapshot { size: fetched.size, sha256: fetched.sha256, revision: offer.revision });
        (self.status.phase, self.status.donor, self.status.retry) = (Some(RestorePhase::Staged), Some(offer), None);
        self.progress(note);
    }

    /// A pending restore holds no donor, so it keeps no other restore waiting.
    pub fn stand_by(&mut self, note: Note) {
        self.status.phase = Some(RestorePhase::Pending);
        self.obstacle(note);
    }

    pub fn fail(&mut self, note: Note) {
        self.back_off();
        self.stand_by(note);
    }

    pub fn back_off(&mut self) {
        self.status.retry = Some(Retry::after_failure(self.status.retry, self.now));
    }

    pub fn conclude(&mut self, phase: RestorePhase, note: Note) {
        self.status.succeeded = phase == RestorePhase::Succeeded;
        (self.status.phase, self.status.donor, self.status.retry) = (Some(phase), None, None);
        self.status.reason = if self.status.succeeded { String::new() } else { note.message.clone() };
        // What was asked for holds, so a tool that waits for Ready after applying the same manifest again must pass.
        self.ready(matches!(phase, RestorePhase::Succeeded | RestorePhase::AlreadyApplied), note);
    }

    /// Leaves `observedGeneration` unset, which is what marks the result as inherited.
    pub fn inherited(&mut self) {
        let message = "coreos/etcd-operator finished this restore. To run it again, set spec.runID";
        self.ready(self.status.succeeded, Note::new("Inherited", message));
    }

    pub fn progress(&mut self, note: Note) {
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
