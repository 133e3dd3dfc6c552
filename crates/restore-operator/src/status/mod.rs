//! Stage 5: what each step does to the status.

mod drill;

use jiff::Timestamp;
use quorate_core::{
    api::{
        DrillStatus, EtcdRestoreStatus, KeysResult, ResolvedSource, RestorePhase, SeedOffer, StagedSnapshot,
        StagingProgress,
    },
    reason::{Finding, Reason, condition::READY},
    schedule::{Cursor, Retry},
};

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
            // Another source or `runID` is tested at once, and what was proven before stays on record.
            drill: old.drill.map(|drill| DrillStatus {
                schedule: Cursor::new(self.now),
                next_run: None,
                running_since: None,
                passed: None,
                ..drill
            }),
            conditions: old.conditions,
            observed_generation: old.observed_generation,
            managed_by: old.managed_by,
            ..EtcdRestoreStatus::default()
        };
        self.progress(Reason::Checking.because("looking for the cluster and the backup"));
    }

    /// An earlier look's refusal must go at once, or the plugin takes it for the verdict on this source. A failed try
    /// stays on show until the next one starts.
    pub fn resolved(&mut self, source: ResolvedSource) {
        self.status.source = Some(source);
        if self.status.retry.is_none() && !self.status.reason.is_empty() {
            self.progress(Reason::Checking.because("the backup has been found"));
        }
    }

    pub fn withdraw(&mut self) {
        (self.status.phase, self.status.offer) = (Some(RestorePhase::Staging), None);
        self.progress(Reason::Withdrawn.because("the seed is no longer offered to the cluster"));
    }

    pub fn staging(&mut self, finding: Finding) {
        self.status.phase = Some(RestorePhase::Staging);
        self.progress(finding);
    }

    pub fn offer(&mut self, offer: SeedOffer) {
        (self.status.offer, self.status.snapshot) = (Some(offer), None);
        self.set_progress(0, None);
        self.staging(Reason::Offered.because("waiting for the cluster operator to start a seed"));
    }

    pub fn staged(&mut self, staged: StagedSnapshot) {
        self.set_progress(staged.size, Some(staged.revision));
        (self.status.phase, self.status.snapshot, self.status.retry) = (Some(RestorePhase::Staged), Some(staged), None);
    }

    pub fn finish_keys(&mut self, result: KeysResult, is_dry_run: bool) {
        let KeysResult { revision, matched, put_back, overwritten, deleted, changed_meanwhile, lease_ended } = &result;
        let message = format!(
            "{matched} keys match at revision {revision}. {} {} put back, {} overwritten and {} deleted; {} changed \
             meanwhile, and the leases of {} have ended",
            put_back.count,
            if is_dry_run { "would be" } else { "were" },
            overwritten.count,
            deleted.count,
            changed_meanwhile.count,
            lease_ended.count
        );
        self.finish(
            RestorePhase::Succeeded,
            if is_dry_run { Reason::DryRun } else { Reason::Restored }.because(message),
        );
        self.status.succeeded = !is_dry_run;
        if let Some(keys) = &mut self.status.keys {
            keys.result = Some(result);
        }
    }

    pub fn set_progress(&mut self, bytes: i64, revision: Option<i64>) {
        self.status.progress = Some(StagingProgress { bytes, revision, updated_at: self.now });
    }

    /// A pending restore has no pod, so it blocks no other restore. A drill that cannot go on has failed.
    pub fn postpone(&mut self, finding: Finding) {
        if self.status.drill.is_some() {
            return self.fail(finding);
        }
        (self.status.phase, self.status.survivor) = (Some(RestorePhase::Pending), None);
        self.blocked(finding);
    }

    pub fn fail(&mut self, finding: Finding) {
        self.status.retry = Some(Retry::after_failure(self.status.retry, self.now));
        (self.status.phase, self.status.offer) = (Some(RestorePhase::Pending), None);
        self.record_failure(&finding, None);
        self.blocked(finding);
    }

    /// The snapshot in `source` is gone. The first failure is not reported as that: a newer snapshot may serve, and
    /// the plugin would delete the restore before it is found.
    pub fn lose_source(&mut self, finding: Finding) {
        self.status.source = None;
        if self.status.retry.is_some() || self.status.drill.is_some() {
            return self.fail(finding);
        }
        self.fail(Reason::Checking.because(format!("looking for the backup again: {}", finding.message)));
    }

    pub fn finish(&mut self, phase: RestorePhase, finding: Finding) {
        self.status.succeeded = phase == RestorePhase::Succeeded;
        (self.status.phase, self.status.offer, self.status.retry) = (Some(phase), None, None);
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

#[cfg(test)]
mod tests {
    use quorate_core::api::Condition;

    use super::*;
    use crate::testing::at;

    #[test]
    fn a_point_that_the_log_has_reached_is_no_longer_called_unreachable() {
        let mut builder = StatusBuilder { status: EtcdRestoreStatus::default(), now: at(0) };
        builder.postpone(Reason::PointUnreachable.because("it is after the last point"));
        builder.resolved(ResolvedSource::default());
        assert_eq!(Condition::find(&builder.status.conditions, READY).unwrap().reason, "Checking");
        assert_eq!(builder.status.reason, "");
    }

    #[test]
    fn a_snapshot_that_has_gone_is_reported_only_after_another_look() {
        let mut builder = StatusBuilder { status: EtcdRestoreStatus::default(), now: at(0) };
        for expected in ["Checking", "ObjectNotFound"] {
            builder.resolved(ResolvedSource::default());
            builder.lose_source(Reason::ObjectNotFound.because("gone"));
            assert!(builder.status.source.is_none());
            assert_eq!(Condition::find(&builder.status.conditions, READY).unwrap().reason, expected);
        }
    }
}
