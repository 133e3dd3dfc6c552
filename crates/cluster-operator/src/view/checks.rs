//! The safety checks, by name, so that the simulator can show that each is needed.

#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::EnumIter)]
pub enum Check {
    /// Status is written, with the resourceVersion that was read, before anything else.
    StatusFirst,
    /// A cluster bootstraps only where no pod or volume of it exists.
    NothingBeforeBootstrap,
    /// A member that has started can never start blank.
    NoBlankRestart,
    /// Clients reach only healthy voters that cannot start blank.
    AdmitOnlyVoters,
    /// A revision below one that was seen means lost data.
    RevisionNeverDrops,
    /// A voter is stopped or removed by choice only while all others are healthy.
    OthersHealthy,
    /// A pod that may be serving is stopped only through the disruption budget.
    Evict,
    /// A learner is promoted only when it shows that it has caught up.
    CaughtUp,
    /// A member's pod and volume go only once etcd has forgotten it.
    RemovedBeforeCleanup,
    /// Only one member tries settings that have not worked yet.
    OneCanary,
    /// A failure that the spec may have caused replaces nobody.
    SpecFaultReplacesNobody,
    /// Without evidence of lost data, a member is replaced only after a restart and `replaceAfter`.
    Patience,
    /// A pod is never deleted for a restart if its data would go with it.
    KeepEphemeralPod,
    /// Versions change only along etcd's supported paths.
    VersionPath,
    /// A restore is committed only when its copy is complete.
    SeedBeforeCommit,
    /// The restored member serves only once every old pod is gone.
    OldPodsGone,
    /// A cluster that is to wait for a restore never starts empty.
    AwaitRestore,
    /// A cluster is rebuilt from one member only while that and the others which run are too few for quorum.
    SurvivorNeedsOutage,
    /// A survivor is not stopped if its data would go with its pod.
    SurvivorKeepsData,
    /// A survivor gets no pod while its volume may be read.
    SurvivorStaysDown,
    /// A copy of a survivor is taken only while the survivor is kept stopped for it.
    OfferNeedsSurvivor,
    /// Certificates change only once everyone trusts their CA, and the old CA goes only after they have spread.
    TrustFirst,
    /// A password is recorded before etcd gets it, and is never dropped until then.
    PasswordFirst,
    /// New or restored data is served only once the authentication that the spec asks for is on.
    AuthBeforeClients,
    /// A member is not defragmented while a backup reads it.
    NoSnapshot,
    /// The members are stopped for a hibernation only once the change logs have caught up.
    LogBeforeHibernation,
    /// A cluster with a schedule begins a new minor version only after a fresh backup.
    BackupBeforeMinor,
    /// A source is joined only if it is healthy, and fits the spec.
    SourceChecked,
    /// A source's member is removed only once its own manager has stopped it.
    SourceStopped,
    /// Only a majority can show that a member's data is corrupt.
    MajorityJudges,
}

/// The checks that are in force. The operator has all of them, and the simulator removes one at a time.
#[derive(Clone, Copy, Debug, Default)]
pub struct Checks {
    pub removed: Option<Check>,
}

impl Checks {
    pub fn has(self, check: Check) -> bool {
        self.removed != Some(check)
    }

    /// Whether `holds`, or the check is removed.
    pub fn passes(self, check: Check, holds: bool) -> bool {
        holds || !self.has(check)
    }
}
