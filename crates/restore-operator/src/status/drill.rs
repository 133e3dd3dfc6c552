//! A drill's results.

use jiff::Timestamp;
use quorate_core::{
    api::{DrillResult, DrillRun, DrillStatus, ResolvedSource, RestorePhase, StagedSnapshot},
    reason::{Finding, Reason},
    schedule::Cursor,
};

use super::StatusBuilder;
use crate::view::RestoreView;

const RESULTS_KEPT: usize = 10;
const MESSAGE_LIMIT: usize = 512;

impl StatusBuilder {
    /// Each run looks for the newest backup afresh.
    pub fn start_drill(&mut self, view: &RestoreView) {
        let drill = self.status.drill.get_or_insert(DrillStatus {
            schedule: Cursor::new(self.now),
            next_run: None,
            running_since: None,
            passed: None,
            last_success: None,
            results: Vec::new(),
            request: None,
            newest_backup: None,
        });
        (drill.running_since, drill.next_run) = (Some(self.now), None);
        drill.request = view.request().or(drill.request.take());
        drill.newest_backup = view.newest_backup().map(|backup| backup.path.clone());
        self.doubt_other_recipients(view);
        (self.status.phase, self.status.source) = (Some(RestorePhase::Staging), None);
    }

    pub fn pass_drill(&mut self, staged: StagedSnapshot, view: &RestoreView) {
        let (revision, keys) = (staged.revision, staged.keys.unwrap_or(0));
        let source = self.status.source.clone().unwrap_or_default();
        let Some(drill) = &mut self.status.drill else { return };
        let started_at = drill.running_since.unwrap_or(self.now);
        // The run covers every slot up to its start.
        drill.schedule.complete(started_at);
        let (seconds, data_time) = (self.now.duration_since(started_at).as_secs() + 1, source.data_time());
        // A snapshot that does not record its recipients is no proof for new ones.
        let recipients = source.recipients.or(drill.last_success.take().and_then(|last| last.recipients));
        let success = DrillResult { started_at, seconds, path: source.path, revision, keys, data_time, recipients };
        let finding = passed(&success);
        drill.last_success = Some(success);
        self.record_run(&finding, Some(&staged));
        self.staged(staged);
        self.await_drill(None, view);
    }

    /// The data is not what the drill expects. It is not tried again before its next slot.
    pub fn fail_drill(&mut self, staged: StagedSnapshot, finding: Finding) {
        if let Some(drill) = &mut self.status.drill {
            drill.schedule.complete(drill.running_since.unwrap_or(self.now));
        }
        self.staged(staged.clone());
        self.record_failure(&finding, Some(&staged));
        self.blocked(finding);
    }

    pub fn await_drill(&mut self, next: Option<Timestamp>, view: &RestoreView) {
        let Some(drill) = &mut self.status.drill else { return };
        drill.next_run = next;
        let Some(success) = drill.last_success.as_mut().filter(|_| drill.passed != Some(false)) else { return };
        // If the snapshot did not tell them, at least a later change must be noticed.
        success.recipients = success.recipients.take().or(view.recipients());
        let finding = passed(success);
        if !self.doubt_other_recipients(view)
            && let Some(drill) = &mut self.status.drill
        {
            (self.status.phase, drill.passed) = (Some(RestorePhase::Succeeded), Some(true));
            self.status.reason.clear();
            self.ready(true, finding);
        }
    }

    /// Withdraws a pass that was for other recipients than the backups have now. Returns whether it was.
    fn doubt_other_recipients(&mut self, view: &RestoreView) -> bool {
        let Some(drill) = self.status.drill.as_mut().filter(|drill| drill.passed != Some(false)) else { return false };
        let proven = drill.last_success.as_ref().and_then(|success| success.recipients.clone());
        if proven.zip(view.recipients()).is_none_or(|(proven, wanted)| proven == wanted) {
            return false;
        }
        (self.status.phase, drill.passed) = (Some(RestorePhase::Pending), None);
        self.blocked(Reason::RecipientsChanged.because(
            "the EtcdBackup has other recipients than the last drill proved. A drill follows its next snapshot, which \
             `kubectl quorate backup` takes now",
        ));
        true
    }

    /// Does nothing to a restore that is no drill.
    pub(super) fn record_failure(&mut self, finding: &Finding, staged: Option<&StagedSnapshot>) {
        if self.status.drill.is_some() {
            self.status.phase = Some(RestorePhase::Failed);
            self.record_run(finding, staged);
        }
    }

    /// Ends the run that is under way.
    fn record_run(&mut self, finding: &Finding, staged: Option<&StagedSnapshot>) {
        let Some(drill) = &mut self.status.drill else { return };
        let run = DrillRun {
            started_at: drill.running_since.take().unwrap_or(self.now),
            passed: finding.reason == Reason::DrillPassed,
            reason: finding.reason.to_string(),
            message: finding.message[..finding.message.floor_char_boundary(MESSAGE_LIMIT)].to_owned(),
            data_time: staged.and(self.status.source.as_ref()).and_then(ResolvedSource::data_time),
            revision: staged.map(|staged| staged.revision),
            keys: staged.and_then(|staged| staged.keys),
            request: drill.request.clone(),
        };
        (drill.passed, drill.next_run) = (Some(run.passed), None);
        // Otherwise twenty minutes of retries would push out every other result.
        if staged.is_none() && drill.results.first().is_some_and(|last| last.reason == run.reason) {
            drill.results.remove(0);
        }
        drill.results.insert(0, run);
        drill.results.truncate(RESULTS_KEPT);
    }
}

fn passed(DrillResult { revision, keys, seconds, .. }: &DrillResult) -> Finding {
    Reason::DrillPassed.because(format!("revision {revision}, with {keys} keys, was restored in {seconds} s"))
}
