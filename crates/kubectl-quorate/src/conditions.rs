//! Reads the conditions that the operators write.

use quorate_core::{api::Condition, reason::condition::READY};

/// It has no reason until an operator has set it.
pub fn ready(conditions: &[Condition]) -> Condition {
    Condition::find(conditions, READY).cloned().unwrap_or_default()
}

/// The condition of this type, if it is True.
pub fn holding<'a>(conditions: &'a [Condition], type_: &str) -> Option<&'a Condition> {
    Condition::find(conditions, type_).filter(|condition| condition.is_true())
}

pub fn describe(condition: &Condition) -> String {
    format!("{}: {}", condition.reason, condition.message)
}
