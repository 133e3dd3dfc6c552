//! How a write can fail.

/// Why a write was not confirmed. It may still have taken effect.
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
