//! What one reconcile can do.

use jiff::Timestamp;
use quorate_core::{
    api::{KeysResult, RestorePhase, StagedSnapshot},
    reason::{Finding, Reason},
};

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Step {
    /// Delete the pod of an earlier identity, and record the current identity.
    Begin,
    /// Record the identities of the restores that were requested before this one.
    RecordPredecessors(Vec<String>),
    /// Ask the cluster to stop the member whose data is wanted.
    AskForSurvivor,
    /// Let that member run again.
    ReleaseSurvivor,
    /// Record the cluster's revision, before any key is written.
    RecordRevision,
    /// Find the backup that the spec means, and record it.
    Resolve,
    /// Offer the cluster a seed.
    Offer,
    /// Take back the offer. This comes before any other change of course, because the cluster may yet commit.
    Withdraw,
    /// Change nothing until the cluster has given up its seed, or has recorded a restore of keys.
    AwaitCluster,
    /// Create the pod of a drill, or of a restore of keys.
    CreatePod,
    DeletePod,
    /// Report the progress of a pod that is at work.
    Watch(Finding),
    /// Delete the pod or take back the offer, and back off.
    Fail(Finding),
    /// Do nothing until this time.
    BackOff(Timestamp),
    /// Add the finalizer, or remove it.
    SetFinalizer(bool),
    /// Record the data that the cluster has proven.
    RecordStaged(StagedSnapshot),
    /// Change nothing, and report why.
    Wait(Finding),
    /// The same, once the cluster has committed.
    FollowSwitch(Finding),
    /// Delete the pod, let other restores of the cluster run, and try again later.
    Postpone(Finding),
    /// Delete the pod and record a final phase.
    Finish(RestorePhase, Finding),
    FinishKeys(Box<KeysResult>),
    /// Nothing is left to do.
    Idle,
    /// No drill is due until this time. Delete what is left of the last.
    AwaitDrill(Option<Timestamp>),
    StartDrill,
    PassDrill(StagedSnapshot),
    /// The data was restored, and is not what the drill expects.
    FailDrill(Box<StagedSnapshot>, Finding),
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
