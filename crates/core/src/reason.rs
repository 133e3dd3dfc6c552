//! The reasons in conditions and events. `docs/troubleshooting.md` explains each.

use serde::{Deserialize, Serialize};

use crate::api::{Condition, ConditionStatus, MissingStore};

/// The types of conditions.
pub mod condition {
    pub const READY: &str = "Ready";
    pub const STALLED: &str = "Stalled";
    pub const AVAILABLE: &str = "Available";
    pub const SPEC_ACCEPTED: &str = "SpecAccepted";
    pub const DURABLE: &str = "Durable";
    pub const PROTECTED: &str = "Protected";
    pub const SPREAD: &str = "Spread";
    pub const QUOTA_FITS: &str = "QuotaFits";
    pub const V2_KEYS: &str = "V2Keys";
    pub const SCALING: &str = "Scaling";
    pub const UPGRADING: &str = "Upgrading";
    pub const DEGRADED: &str = "Degraded";
    pub const CONTINUOUS: &str = "Continuous";
    pub const WAITING: &str = "Waiting";
    pub const RECOVERABLE: &str = "Recoverable";
}

/// A message may quote a spec or an API error, and status must stay small.
const MESSAGE_LIMIT: usize = 4096;

#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    Serialize,
    Deserialize,
    strum::Display,
    strum::EnumIter,
    strum::EnumString,
    strum::IntoStaticStr,
)]
pub enum Reason {
    // Any kind.
    InvalidObject,
    InvalidSpec,
    OutOfScope,

    // An EtcdCluster, as coreos/etcd-operator spelt them.
    #[strum(serialize = "Cluster available")]
    Available,
    #[strum(serialize = "Scaling up")]
    ScalingUp,
    #[strum(serialize = "Scaling down")]
    ScalingDown,
    #[strum(serialize = "Cluster upgrading")]
    Upgrading,

    // An EtcdCluster.
    Accepted,
    AddingMember,
    Adopting,
    Alarm,
    AmbiguousData,
    AwaitingRestore,
    Bootstrapping,
    CopiedVolumes,
    CorruptionUnclear,
    CredentialsNeeded,
    DataLost,
    Defragmenting,
    EtcdCallFailed,
    ForeignMember,
    GrowingVolumes,
    Hibernated,
    Hibernating,
    Joined,
    Joining,
    JoinRefused,
    LeavingSource,
    MemberUnhealthy,
    NameTaken,
    NoClientService,
    NoMemberServing,
    NoStorageClass,
    NoVolumes,
    NotAdopted,
    OnVolumes,
    OneNode,
    OneZone,
    OpenToAll,
    Paused,
    PeerPortOpen,
    PodRefused,
    PreparingVersionChange,
    Protected,
    QuorumLost,
    QuotaFits,
    QuotaFull,
    ReclaimingSpace,
    Reconciling,
    RemovingMember,
    ReplacingMember,
    Restoring,
    RevisionDropped,
    RollingOut,
    RolloutStuck,
    RotatingCA,
    SecretProblem,
    Settled,
    SourceUnhealthy,
    Spread,
    TakingOver,
    TooLittleDisk,
    UpdatingAuth,
    UpgradeNeeded,
    UserTaken,
    V2Unprotected,
    VersionHeld,
    VolumeFull,
    VolumeGrowthRefused,
    VolumeRefused,
    VolumeShrinkRefused,
    VolumeTooSmall,
    WaitingForCleanup,
    Waking,
    WriteRefused,

    // A Secret or a store, for an EtcdBackup or an EtcdRestore.
    AccessDenied,
    BucketNotFound,
    DecryptionFailed,
    EncodingFailed,
    ManifestUnreadable,
    NoBackup,
    ObjectArchived,
    ObjectDamaged,
    ObjectNotFound,
    PathOccupied,
    PointUnreachable,
    RevisionWentBack,
    SecretInvalid,
    SecretKeyMissing,
    SecretNotFound,
    SecretUnreadable,
    SharedPath,
    SnapshotFailed,
    StoreError,
    TooLarge,
    TooManyObjects,
    WriteFailed,

    // An EtcdBackup.
    AsExpected,
    AuthFailed,
    AuthorityChanged,
    BackedUp,
    BackupMissing,
    BackupNotListed,
    Behind,
    ClusterInvalid,
    ClusterNotFound,
    ClusterNotReady,
    ClusterUnreadable,
    EtcdUnavailable,
    Following,
    ForeignCluster,
    Gap,
    Inherited,
    KitNotWritten,
    KitStored,
    ManifestNotWritten,
    MixedClusters,
    NoQuorum,
    PasswordWithheld,
    PossiblyStale,
    Queued,
    RetentionFailed,
    Running,
    SecretsNotInKit,
    Starting,
    Suspended,
    TimedOut,
    WatchFailed,

    // An EtcdRestore.
    AlreadyApplied,
    AnotherRestoreRunning,
    AppliedBefore,
    AuthEnabled,
    BackupInvalid,
    BackupNotFound,
    BackupNotReady,
    BehindCluster,
    Checking,
    ClusterPaused,
    ClusterPending,
    CorruptAlarm,
    DonorEvicted,
    DonorFailed,
    DonorPending,
    DonorRefused,
    DonorSilent,
    DrillPassed,
    DryRun,
    ExpectationFailed,
    Expired,
    KeysFailed,
    LeasesExpired,
    MemberBehindBackup,
    ObjectChanged,
    Offered,
    ProofFailed,
    QuotaTooSmall,
    RecipientsChanged,
    ReplayDiverged,
    ReplayFailed,
    Replaying,
    Restored,
    RestoringKeys,
    Seeding,
    SharedCredentials,
    Staging,
    StoppingSurvivor,
    Superseded,
    SurvivorRefused,
    SurvivorUnreadable,
    SwitchFailed,
    Switching,
    UnknownTTL,
    UsersChanged,
    VersionTooNew,
    VersionTooOld,
    Withdrawn,
}

impl Reason {
    pub fn because(self, message: impl ToString) -> Finding {
        let mut message = message.to_string();
        message.truncate(message.floor_char_boundary(MESSAGE_LIMIT));
        Finding { reason: self, message }
    }

    pub fn name(self) -> &'static str {
        self.into()
    }

    /// Whether it stands for work that ends by itself.
    pub fn is_progress(self) -> bool {
        use Reason::*;
        [
            AddingMember,
            Adopting,
            Bootstrapping,
            Defragmenting,
            GrowingVolumes,
            Hibernating,
            Joining,
            LeavingSource,
            TakingOver,
            Waking,
            PreparingVersionChange,
            ReclaimingSpace,
            Reconciling,
            RemovingMember,
            Restoring,
            RollingOut,
            RotatingCA,
            ScalingDown,
            ScalingUp,
            UpdatingAuth,
            Upgrading,
            WaitingForCleanup,
            Queued,
            Running,
            Starting,
            Checking,
            Offered,
            Replaying,
            RestoringKeys,
            Seeding,
            Staging,
            StoppingSurvivor,
            Switching,
        ]
        .contains(&self)
    }

    /// Whether somebody should have a look. A reason counts as trouble unless it is listed here or as progress.
    pub fn is_trouble(self) -> bool {
        use Reason::*;
        let as_asked = [
            Accepted,
            AsExpected,
            BackedUp,
            Following,
            KitStored,
            DrillPassed,
            DryRun,
            Restored,
            Suspended,
            Available,
            AwaitingRestore,
            Hibernated,
            Joined,
            NoVolumes,
            OnVolumes,
            Paused,
            Protected,
            QuotaFits,
            Settled,
            Spread,
        ];
        !as_asked.contains(&self) && !self.is_progress()
    }
}

/// A reason, and what it means for one object right now.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Finding {
    pub reason: Reason,
    pub message: String,
}

impl Finding {
    pub fn condition(&self, type_: &str, status: impl Into<ConditionStatus>) -> Condition {
        Condition::new(type_, status, self.reason.name(), &self.message)
    }
}

impl From<MissingStore> for Finding {
    fn from(error: MissingStore) -> Self {
        Reason::InvalidSpec.because(error)
    }
}

impl Condition {
    /// `None` for a reason that another version, or another program, wrote.
    pub fn known_reason(&self) -> Option<Reason> {
        self.reason.parse().ok()
    }
}

#[cfg(test)]
mod tests {
    use strum::IntoEnumIterator;

    use super::*;

    #[test]
    fn the_troubleshooting_page_has_a_row_for_every_reason() {
        let page = include_str!("../../../docs/troubleshooting.md");
        let rows: Vec<_> = page.lines().filter_map(|line| line.strip_prefix("| ")?.split(" | ").next()).collect();
        let needs_no_advice = [Reason::AsExpected, Reason::BackedUp, Reason::Following];
        for reason in Reason::iter().filter(|reason| !needs_no_advice.contains(reason)) {
            assert!(
                rows.iter().any(|row| row.contains(&format!("`{reason}`"))),
                "docs/troubleshooting.md lacks {reason}"
            );
        }
    }
}
