use std::io;

/// Each message completes a sentence that begins with the snapshot's name.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    #[error("is damaged: it {0}")]
    Damaged(String),
    #[error("is from etcd {0}, whose storage this version of Quorate does not know. It reads up to 3.7")]
    UnknownVersion(String),
    #[error("holds the revisions {oldest} to {newest}, and not {wanted}")]
    NoSuchRevision { wanted: i64, oldest: i64, newest: i64 },
    #[error("does not fit its change log: {0}")]
    Diverged(String),
    #[error("holds several databases, {0:?} and {1:?} among them. Unpack the one that you want")]
    SeveralDatabases(String, String),
    #[error("unpacks to more than {0} bytes")]
    TooLarge(u64),
    #[error("could not be read: {0}")]
    Read(#[source] io::Error),
    #[error("could not be written out: {0}")]
    Write(#[source] io::Error),
}

impl Error {
    pub(crate) fn damaged(problem: impl Into<String>) -> Self {
        Self::Damaged(problem.into())
    }
}
