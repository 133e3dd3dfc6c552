/// Why an operation on an archive failed. No message holds a credential, so any may be shown in a status.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    #[error("path {path:?} {problem}")]
    Path { path: String, problem: &'static str },
    /// The endpoint is not quoted, since a pasted URL may hold a password or a signature.
    #[error("endpoint {problem}")]
    Endpoint { problem: String },
    #[error("{field} {problem}")]
    Setting { field: &'static str, problem: &'static str },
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
    #[error("object {path:?} is damaged: it {problem}")]
    Damaged { path: String, problem: String },
    #[error("object {path:?} {problem}. Use a later release")]
    LaterFormat { path: String, problem: String },
    #[error("object {path:?} is in {format} format. Unpack it first, as `kubectl quorate archive download` does")]
    Packed { path: String, format: &'static str },
    #[error("manifest {path:?} {problem}")]
    Manifest { path: String, problem: String },
    /// `problem` starts with an index such as `[1]`, or with a space.
    #[error("recipients{problem}")]
    Recipients { problem: String },
    #[error("could not compress or encrypt: {0}")]
    Encode(#[source] std::io::Error),
    #[error("no key holds an age private key, which starts with AGE-SECRET-KEY-")]
    NoPrivateKey,
    #[error("object {path:?} is encrypted, and {problem}")]
    Encrypted { path: String, problem: &'static str },
    #[error("object {path:?} holds more than {limit} bytes")]
    TooLarge { path: String, limit: u64 },
    #[error("no schedule has a backup at {path:?}")]
    NoBackup { path: String },
    #[error("in {path:?}, {problem}")]
    Unreachable { path: String, problem: String, is_after_end: bool },
    #[error(
        "object {path:?} is in an archive tier, and cannot be read until it is thawed: {thaw}. \
         Keep lifecycle rules from archiving what a restore needs"
    )]
    Archived { path: String, thaw: &'static str },
    #[error("{path:?} has more than {limit} {what}, which is the limit. Delete or move the oldest")]
    TooMany { path: String, what: &'static str, limit: usize },
    #[error(
        "{path:?} was written, but {problem}, so a restore would not find it. \
         Check that endpoint is the store's own address, without the bucket in its host name or path"
    )]
    NotListed { path: String, problem: String },
    #[error(
        "the newest backup, {newest:?}, does not carry on from {ahead:?}: the cluster may have started afresh. \
         For the earlier data, ask for {}. For the new start, ask for {}",
        .hints[0],
        .hints[1]
    )]
    WentBack { newest: String, ahead: String, hints: Box<[String; 2]> },
    #[error("the schedules {one} and {other} back up different clusters to {path:?}. Choose a history: {histories}")]
    SharedPath { path: String, one: String, other: String, histories: String },
    #[error("{path:?} has no history {id:?}. It has: {histories}")]
    NoHistory { path: String, id: String, histories: String },
    #[error("{path:?} is left as it is: {problem}. Choose another path, or move that object and its manifest away")]
    Occupied { path: String, problem: String },
    #[error("object {path:?} changed while it was copied, and is left as it is")]
    Changed { path: String },
    #[error("could not write the downloaded snapshot: {0}")]
    Write(#[source] std::io::Error),
}

impl Error {
    /// Whether the store holds the object and does not give it out, as when it is archived or its key is disabled.
    pub(crate) fn is_withheld(&self) -> bool {
        matches!(self, Self::Archived { .. } | Self::Denied { .. })
    }

    /// Whether the point lies after the end of a change log, which may yet get there.
    pub fn is_after_end(&self) -> bool {
        matches!(self, Self::Unreachable { is_after_end: true, .. })
    }

    /// A fixed CamelCase category, fit for a condition's reason or a metric's label.
    pub fn reason(&self) -> &'static str {
        match self {
            Self::Path { .. } | Self::Endpoint { .. } => "InvalidSpec",
            Self::Setting { .. } | Self::Recipients { .. } => "InvalidSpec",
            Self::MissingKey { .. } => "SecretKeyMissing",
            Self::BadKey { .. } | Self::NoPrivateKey => "SecretInvalid",
            Self::MissingBucket { .. } => "BucketNotFound",
            Self::MissingObject { .. } => "ObjectNotFound",
            Self::Denied { .. } => "AccessDenied",
            Self::Store { .. } => "StoreError",
            Self::Snapshot { .. } => "SnapshotFailed",
            Self::Damaged { .. } | Self::Packed { .. } => "ObjectDamaged",
            Self::Manifest { .. } | Self::LaterFormat { .. } => "ManifestUnreadable",
            Self::Encode(_) => "EncodingFailed",
            Self::Encrypted { .. } => "DecryptionFailed",
            Self::TooLarge { .. } => "TooLarge",
            Self::NoBackup { .. } | Self::NoHistory { .. } => "NoBackup",
            Self::Unreachable { .. } => "PointUnreachable",
            Self::Archived { .. } => "ObjectArchived",
            Self::TooMany { .. } => "TooManyObjects",
            Self::NotListed { .. } => "BackupNotListed",
            Self::WentBack { .. } => "RevisionWentBack",
            Self::SharedPath { .. } => "SharedPath",
            Self::Occupied { .. } => "PathOccupied",
            Self::Changed { .. } => "ObjectChanged",
            Self::Write(_) => "WriteFailed",
        }
    }
}
