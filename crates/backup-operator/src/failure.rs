//! Why a backup failed, in the words of a condition.

use quorate_archive::{
    self as archive,
    spec::{self, Trouble},
};
use quorate_core::{
    api::{MissingStore, Store},
    quorum, secret,
};

use crate::source::Source;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Failure {
    pub reason: &'static str,
    pub message: String,
}

impl Failure {
    pub fn new(reason: &'static str, message: impl ToString) -> Self {
        Self { reason, message: message.to_string() }
    }

    pub fn of_selection(source: &Source, error: &quorum::Error) -> Self {
        let (reason, field) = match error {
            quorum::Error::Refused(_) => ("AuthFailed", source.auth_secret.as_ref().map_or(source.field, |it| it.1)),
            quorum::Error::NoQuorum(_) => ("NoQuorum", source.field),
            quorum::Error::MixedClusters(..) => ("MixedClusters", source.field),
            _ => ("EtcdUnavailable", source.field),
        };
        Self::new(reason, format!("{field}: {error}"))
    }

    /// Names the part of the spec that the archive's error is about.
    pub fn of_store(store: &Store, error: &archive::Error) -> Self {
        spec::blame(store, error).into()
    }
}

impl From<Trouble> for Failure {
    fn from(trouble: Trouble) -> Self {
        Self::new(trouble.reason, trouble.message)
    }
}

impl From<MissingStore> for Failure {
    fn from(error: MissingStore) -> Self {
        Self::new("InvalidSpec", error)
    }
}

impl From<secret::Error> for Failure {
    fn from(error: secret::Error) -> Self {
        Self::new(error.reason(), error)
    }
}
