//! A schedule's position, which is kept in status.

use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// How far a schedule has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Cursor {
    /// The first slot: when the operator first saw the schedule.
    pub anchor: Timestamp,
    /// The latest slot whose run succeeded.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub last_slot: Option<Timestamp>,
}

impl Cursor {
    /// A new schedule, which is due at once. Store it before acting on it.
    pub fn new(now: Timestamp) -> Self {
        Self { anchor: whole_second(now), last_slot: None }
    }

    /// Records that a slot's run succeeded. The cursor never moves back.
    pub fn complete(&mut self, slot: Timestamp) {
        self.last_slot = self.last_slot.max(Some(slot));
    }
}

/// Drops the fraction of a second, which neither status nor an object's name shows.
pub fn whole_second(time: Timestamp) -> Timestamp {
    Timestamp::from_second(time.as_second()).unwrap_or(time)
}
