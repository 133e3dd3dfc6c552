//! Where in an object store a backup is.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

const PATH_PATTERN: &str = "^(s3://)?[A-Za-z0-9][A-Za-z0-9._-]*/[^/].*$";
pub(super) const NAME_PATTERN: &str = "^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$";

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum StorageType {
    S3,
    #[serde(rename = "ABS")]
    Abs,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct S3Store {
    /// `<bucket>/<key>`. The bucket must exist.
    #[schemars(regex(pattern = PATH_PATTERN), length(max = 900))]
    pub path: String,
    /// A Secret of this namespace with the AWS shared files `credentials` and, for the region, `config`.
    #[schemars(regex(pattern = NAME_PATTERN), length(max = 253))]
    pub aws_secret: String,
    /// The address of a store other than AWS. Without a scheme it is HTTPS.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub endpoint: Option<String>,
    /// Puts the bucket in the URL's path instead of its host name, as most self-hosted stores need.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub force_path_style: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct AbsStore {
    /// `<container>/<blob>`. The container must exist.
    #[schemars(regex(pattern = PATH_PATTERN), length(max = 900))]
    pub path: String,
    /// A Secret of this namespace with `storage-account`, `storage-key` and optionally `cloud`.
    #[schemars(regex(pattern = NAME_PATTERN), length(max = 253))]
    pub abs_secret: String,
    /// The account's blob service URL, in place of the one that `cloud` implies. Without a scheme it is HTTPS.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub endpoint: Option<String>,
}

/// The store that a spec selects.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Store {
    S3(S3Store),
    Abs(AbsStore),
}

#[derive(Debug, thiserror::Error)]
#[error("spec.{0} must be set for this storage type")]
pub struct MissingStore(&'static str);

/// The blocks of a spec among which its storage type chooses.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Stores {
    /// S3, or a store that speaks its protocol.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub s3: Option<S3Store>,
    /// Azure Blob Storage.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub abs: Option<AbsStore>,
}

impl Stores {
    pub fn select(&self, type_: StorageType) -> Result<Store, MissingStore> {
        match type_ {
            StorageType::S3 => self.s3.clone().map(Store::S3).ok_or(MissingStore("s3")),
            StorageType::Abs => self.abs.clone().map(Store::Abs).ok_or(MissingStore("abs")),
        }
    }
}

impl Store {
    /// The storage type, as a spec spells it.
    pub fn kind(&self) -> &'static str {
        match self {
            Self::S3(_) => "S3",
            Self::Abs(_) => "ABS",
        }
    }

    /// The spec's field that holds this store.
    pub fn field(&self) -> &'static str {
        match self {
            Self::S3(_) => "spec.s3",
            Self::Abs(_) => "spec.abs",
        }
    }

    pub fn path(&self) -> &str {
        match self {
            Self::S3(S3Store { path, .. }) | Self::Abs(AbsStore { path, .. }) => path,
        }
    }

    /// The same store and Secrets, at another path.
    pub fn at(mut self, other: &str) -> Self {
        match &mut self {
            Self::S3(S3Store { path, .. }) | Self::Abs(AbsStore { path, .. }) => other.clone_into(path),
        }
        self
    }

    /// The name of the Secret with the store's credentials, and the spec's field that gives it.
    pub fn secret(&self) -> Option<(&str, &'static str)> {
        match self {
            Self::S3(s3) => Some((&s3.aws_secret, "spec.s3.awsSecret")),
            Self::Abs(abs) => Some((&abs.abs_secret, "spec.abs.absSecret")),
        }
    }

    /// The name of the Secret with the store's CA, and the spec's field that gives it.
    pub fn ca_secret(&self) -> Option<(&str, &'static str)> {
        None
    }
}
