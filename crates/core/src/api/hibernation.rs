//! The status of an EtcdCluster with `size: 0`.

use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::EtcdClusterStatus;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Hibernation {
    /// `Waiting` until the backups have caught up, then `Stopped`. `Waking` while the members start again.
    pub phase: HibernationPhase,
    /// When the phase began.
    pub since: Timestamp,
    /// The revision that each change log must have before the members stop.
    pub revision: i64,
    /// The number of voters that is kept until then.
    pub size: i32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum HibernationPhase {
    Waiting,
    Stopped,
    Waking,
}

impl EtcdClusterStatus {
    pub fn hibernation_phase(&self) -> Option<HibernationPhase> {
        self.hibernation.map(|hibernation| hibernation.phase)
    }

    /// Whether the members are stopped on request, or are only just starting again.
    pub fn is_hibernated(&self) -> bool {
        matches!(self.hibernation_phase(), Some(HibernationPhase::Stopped | HibernationPhase::Waking))
    }
}
