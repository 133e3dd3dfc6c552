//! The typed reasons behind an EtcdCluster's conditions. `docs/troubleshooting.md` explains each.

use quorate_core::api::{Condition, ConditionStatus};

pub mod condition {
    pub const AVAILABLE: &str = "Available";
    pub const READY: &str = "Ready";
    pub const DURABLE: &str = "Durable";
    pub const PROTECTED: &str = "Protected";
    pub const SPREAD: &str = "Spread";
    pub const QUOTA_FITS: &str = "QuotaFits";
    pub const V2_KEYS: &str = "V2Keys";
    pub const SPEC_ACCEPTED: &str = "SpecAccepted";
    pub const SCALING: &str = "Scaling";
    pub const UPGRADING: &str = "Upgrading";
}

macro_rules! reasons {
    (routine: $($routine:ident),+; trouble: $($trouble:ident),+;) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum Reason {
            $($routine,)+
            $($trouble,)+
        }

        impl Reason {
            pub const ALL: &[Self] = &[$(Self::$routine,)+ $(Self::$trouble,)+];

            pub fn name(self) -> &'static str {
                match self {
                    $(Self::$routine => stringify!($routine),)+
                    $(Self::$trouble => stringify!($trouble),)+
                }
            }

            /// Whether somebody should have a look.
            pub fn is_trouble(self) -> bool {
                matches!(self, $(Self::$trouble)|+)
            }
        }
    };
}

reasons! {
    routine: Settled, Accepted, OnVolumes, NoVolumes, Paused, Bootstrapping, Adopting, AwaitingRestore, WaitingForCleanup, Reconciling,
        AddingMember, RemovingMember, RollingOut, PreparingVersionChange, GrowingVolumes, Restoring, RotatingCA,
        UpdatingAuth, Defragmenting, ReclaimingSpace, Protected, Spread, QuotaFits;
    trouble: InvalidSpec, SecretProblem, VersionHeld, VolumeShrinkRefused, NameTaken, NotAdopted, AmbiguousData,
        QuorumLost, DataLost, RevisionDropped, Alarm, NoMemberServing, NoClientService, MemberUnhealthy, ReplacingMember, RolloutStuck,
        ForeignMember, PodRefused, VolumeRefused, VolumeGrowthRefused, WriteRefused, EtcdCallFailed,
        CredentialsNeeded, QuotaFull, TooLittleDisk, CorruptionUnclear, UpgradeNeeded, OpenToAll, PeerPortOpen, OneNode, OneZone,
        VolumeTooSmall, VolumeFull, NoStorageClass, CopiedVolumes, V2Unprotected;
}

/// A message may quote the spec or an API error, and status must stay small.
const MESSAGE_LIMIT: usize = 4096;

/// A reason, and what it means for this cluster right now.
#[derive(Clone, Debug, PartialEq)]
pub struct Finding {
    pub reason: Reason,
    pub message: String,
}

impl Reason {
    pub fn because(self, message: impl Into<String>) -> Finding {
        let mut message = message.into();
        message.truncate(message.floor_char_boundary(MESSAGE_LIMIT));
        Finding { reason: self, message }
    }

    pub fn named(name: &str) -> Option<Self> {
        Self::ALL.iter().copied().find(|reason| reason.name() == name)
    }
}

impl Finding {
    pub fn condition(&self, type_: &str, status: impl Into<ConditionStatus>) -> Condition {
        Condition::new(type_, status, self.reason.name(), &self.message)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_runbook_has_a_row_for_every_reason() {
        let runbook = include_str!("../../../docs/troubleshooting.md");
        let rows: Vec<_> = runbook.lines().filter_map(|line| line.strip_prefix("| ")?.split(" | ").next()).collect();
        // Those that coreos/etcd-operator spelt with spaces, and the one that all three operators share.
        let others = ["Cluster available", "Scaling up", "Scaling down", "Cluster upgrading", "InvalidObject"];
        for name in Reason::ALL.iter().map(|reason| reason.name()).chain(others) {
            assert!(rows.iter().any(|row| row.contains(&format!("`{name}`"))), "docs/troubleshooting.md lacks {name}");
        }
    }
}
