//! What one reconcile can do.

use jiff::Timestamp;
use quorate_core::{
    api::RestorePhase,
    reason::{Finding, Reason},
};

use crate::donor::Fetched;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Step {
    /// Delete the donor of an earlier identity, and record the current identity.
    Begin,
    /// Record the identities of the restores that were requested before this one.
    RecordPredecessors(Vec<String>),
    /// Ask the cluster to stop the member whose data is wanted.
    AskForSurvivor,
    /// Let that member run again. No donor mounts its volume.
    ReleaseSurvivor,
    /// Find the backup that the spec means, and record it.
    Resolve,
    CreateDonor,
    /// Report the progress of a donor that is starting.
    WatchDonor(Finding),
    /// Delete the donor's pod, and keep its Service and Secret.
    DeletePod,
    /// Delete a donor that failed, and back off.
    FailDonor(Finding),
    /// Do nothing until this time.
    BackOff(Timestamp),
    /// Add the finalizer, or remove it.
    SetFinalizer(bool),
    /// Check the donor's data and offer it to the cluster.
    Offer(Fetched),
    /// Take back the offer. This comes before any change to the donor, so that no offer outlives its data.
    Withdraw,
    /// Change nothing, and report why.
    Wait(Finding),
    /// Delete the donor, so that other restores of the cluster can run, and try again later.
    Postpone(Finding),
    /// The cluster has committed. Report its progress, and keep a donor running while it may need one.
    FollowSwitch(Finding, DonorRepair),
    /// Delete the donor and record a final phase.
    Finish(RestorePhase, Finding),
    /// Nothing is left to do.
    Idle,
    /// No drill is due until this time. Delete what is left of a donor.
    AwaitDrill(Option<Timestamp>),
    StartDrill,
    /// Check the donor's data, and record the drill's result.
    FinishDrill(Fetched),
}

/// How to rebuild a donor that is lost after the commit.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DonorRepair {
    Nothing,
    DeletePod,
    /// Create the pod without a Service, so that it is not cloned with the snapshot's own password and alarms.
    CreatePod,
    /// Check and prepare the data as before the offer, then create the Service.
    Publish,
}

impl Step {
    pub(super) fn superseded(cause: &str) -> Self {
        let message = format!("{cause}. To run this one after all, and lose the present data, set a new spec.runID");
        Self::Finish(RestorePhase::Superseded, Reason::Superseded.because(message))
    }
}

pub(super) fn with_detail(reason: Reason, summary: &str, detail: &str) -> Finding {
    reason.because(if detail.is_empty() { summary.to_owned() } else { format!("{summary}: {detail}") })
}
