/// Why an operation on an archive failed. No message holds a credential, so any may be shown in a status.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    #[error("path {path:?} {problem}")]
    Path { path: String, problem: &'static str },
    /// The endpoint is not quoted, since a pasted URL may hold a password or a signature.
    #[error("endpoint {problem}")]
    Endpoint { problem: String },
    #[error("key {key:?} is missing or empty")]
    MissingKey { key: &'static str },
    #[error("key {key:?} {problem}")]
    BadKey { key: &'static str, problem: String },
    #[error("bucket or container {bucket:?} does not exist")]
    MissingBucket { bucket: String },
    #[error("object {path:?} does not exist")]
    MissingObject { path: String },
    #[error("the store refused to {action} {path:?}: {cause}")]
    Denied { action: &'static str, path: String, cause: String },
    #[error("could not {action} {path:?}: {cause}")]
    Store { action: &'static str, path: String, cause: String },
    /// The stream from etcd broke, stalled or failed its checksum. Another member may do better.
    #[error("the snapshot from etcd {problem}")]
    Snapshot { problem: String },
    #[error("object {path:?} is not an intact etcd snapshot: it {problem}")]
    Damaged { path: String, problem: String },
    #[error("manifest {path:?} {problem}")]
    Manifest { path: String, problem: String },
    #[error("could not write the downloaded snapshot: {0}")]
    Write(#[source] std::io::Error),
}

impl Error {
    /// A fixed CamelCase category, fit for a condition's reason or a metric's label.
    pub fn reason(&self) -> &'static str {
        match self {
            Self::Path { .. } | Self::Endpoint { .. } => "InvalidSpec",
            Self::MissingKey { .. } => "SecretKeyMissing",
            Self::BadKey { .. } => "SecretInvalid",
            Self::MissingBucket { .. } => "BucketNotFound",
            Self::MissingObject { .. } => "ObjectNotFound",
            Self::Denied { .. } => "AccessDenied",
            Self::Store { .. } => "StoreError",
            Self::Snapshot { .. } => "SnapshotFailed",
            Self::Damaged { .. } => "ObjectDamaged",
            Self::Manifest { .. } => "ManifestUnreadable",
            Self::Write(_) => "WriteFailed",
        }
    }
}
