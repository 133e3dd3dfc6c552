//! How a write can fail.

/// Why a write did not go through. In any of these cases it may have done so all the same.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum WriteError {
    #[error("the object had changed")]
    Stale,
    /// A refusal that is part of the normal course, such as etcd's wait after a membership change.
    #[error("{0}")]
    NotYet(String),
    #[error("{0}")]
    Failed(String),
}
