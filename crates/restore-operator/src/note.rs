//! A step or an obstacle, in the words of a condition.

use quorate_core::{api::MissingStore, reason::Finding, secret};
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Note {
    pub reason: String,
    pub message: String,
}

impl Note {
    pub fn new(reason: &str, message: impl ToString) -> Self {
        Self { reason: reason.to_owned(), message: message.to_string() }
    }
}

impl From<MissingStore> for Note {
    fn from(error: MissingStore) -> Self {
        Self::new("InvalidSpec", error)
    }
}

impl From<secret::Error> for Note {
    fn from(error: secret::Error) -> Self {
        Finding::from(error).into()
    }
}

impl From<Finding> for Note {
    fn from(finding: Finding) -> Self {
        Self::new(finding.reason.name(), finding.message)
    }
}
