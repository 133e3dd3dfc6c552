//! Status conditions, in the shape that all three kinds use.

use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// One aspect of an object's present state.
// Not metav1.Condition: its schema refuses the reasons with spaces that coreos/etcd-operator stored.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Condition {
    /// The aspect that this condition describes.
    #[serde(rename = "type")]
    pub type_: String,
    /// Whether it holds.
    pub status: ConditionStatus,
    /// The cause, as one word that the docs explain.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub reason: String,
    /// What happened, and what to do about it.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub message: String,
    /// When `status` last changed (RFC 3339).
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub last_transition_time: String,
    /// When `status`, `reason` or `message` last changed (RFC 3339).
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub last_update_time: String,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum ConditionStatus {
    True,
    False,
    #[default]
    Unknown,
}

impl From<bool> for ConditionStatus {
    fn from(holds: bool) -> Self {
        if holds { Self::True } else { Self::False }
    }
}

impl Condition {
    pub fn new(type_: &str, status: impl Into<ConditionStatus>, reason: &str, message: impl Into<String>) -> Self {
        Self {
            type_: type_.to_owned(),
            status: status.into(),
            reason: reason.to_owned(),
            message: message.into(),
            ..Self::default()
        }
    }

    pub fn find<'a>(conditions: &'a [Self], type_: &str) -> Option<&'a Self> {
        conditions.iter().find(|condition| condition.type_ == type_)
    }

    pub fn is_true(&self) -> bool {
        self.status == ConditionStatus::True
    }

    /// Puts this condition in place of the one of its type. Saying the same again changes nothing, not even a time.
    pub fn set_in(mut self, conditions: &mut Vec<Self>, now: Timestamp) {
        let stored = conditions.iter_mut().find(|stored| stored.type_ == self.type_);
        let says_the_same =
            |old: &Self| old.status == self.status && old.reason == self.reason && old.message == self.message;
        if stored.as_deref().is_some_and(says_the_same) {
            return;
        }
        self.last_update_time = format!("{now:.0}");
        self.last_transition_time = match &stored {
            Some(old) if old.status == self.status => old.last_transition_time.clone(),
            _ => self.last_update_time.clone(),
        };
        match stored {
            Some(stored) => *stored = self,
            None => conditions.push(self),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn times_move_only_with_what_they_describe() {
        let mut conditions = Vec::new();
        let mut set = |holds: bool, reason, second| {
            Condition::new("Available", holds, reason, "")
                .set_in(&mut conditions, Timestamp::from_second(second).unwrap());
            assert_eq!(conditions.len(), 1);
            (conditions[0].last_transition_time[17..].to_owned(), conditions[0].last_update_time[17..].to_owned())
        };
        assert_eq!(set(true, "A", 1), ("01Z".into(), "01Z".into()));
        assert_eq!(set(true, "A", 2), ("01Z".into(), "01Z".into()));
        assert_eq!(set(true, "B", 3), ("01Z".into(), "03Z".into()));
        assert_eq!(set(false, "B", 4), ("04Z".into(), "04Z".into()));
    }
}
