//! Where in an object store a backup is.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

const PATH_PATTERN: &str = "^((s3|gs|oss)://)?[A-Za-z0-9][A-Za-z0-9._-]*/[^/].*$";
pub(super) const NAME_PATTERN: &str = "^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$";
/// coreos/etcd-operator stored an unset name as an empty one.
pub(super) const BLANK_OR_NAME: &str = "^([a-z0-9]([-a-z0-9.]*[a-z0-9])?)?$";

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum StorageType {
    S3,
    #[serde(rename = "ABS")]
    Abs,
    #[serde(rename = "GCS")]
    Gcs,
    #[serde(rename = "OSS")]
    Oss,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct S3Store {
    /// `<bucket>/<key>`. The bucket must exist.
    #[schemars(regex(pattern = PATH_PATTERN), length(max = 900))]
    pub path: String,
    /// A Secret of this namespace with the AWS shared files `credentials` and, for the region, `config`.
    /// May be left out only if the operator runs with `--ambient-credentials`.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(regex(pattern = BLANK_OR_NAME), length(max = 253))]
    pub aws_secret: Option<String>,
    /// The address of a store other than AWS. Without a scheme it is HTTPS.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub endpoint: Option<String>,
    /// Puts the bucket in the URL's path instead of its host name, as most self-hosted stores need.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub force_path_style: bool,
    /// A Secret of this namespace whose `ca.crt` holds the only CAs to trust for this store.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(regex(pattern = BLANK_OR_NAME), length(max = 253))]
    pub ca_secret: Option<String>,
    /// Asks the store to encrypt each object, as a bucket's policy may demand. Reading needs no setting.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub server_side_encryption: Option<ServerSideEncryption>,
    /// For an EtcdRestore from a versioned bucket: reads each object as it was last written, even if it was deleted since.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub include_deleted: bool,
    /// With `includeDeleted`: ignores what was written from this time on, such as an intruder's versions.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub written_before: Option<jiff::Timestamp>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct ServerSideEncryption {
    /// The value of the header `x-amz-server-side-encryption`.
    #[serde(rename = "type")]
    pub type_: ServerSideEncryptionType,
    /// The KMS key, spelt as the bucket's policy spells it. By default the store chooses. Not for `AES256`.
    #[serde(rename = "keyID", skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 2048))]
    pub key_id: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema, strum::IntoStaticStr)]
pub enum ServerSideEncryptionType {
    #[serde(rename = "AES256")]
    #[strum(serialize = "AES256")]
    Aes256,
    #[serde(rename = "aws:kms")]
    #[strum(serialize = "aws:kms")]
    Kms,
    #[serde(rename = "aws:kms:dsse")]
    #[strum(serialize = "aws:kms:dsse")]
    DualLayerKms,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct AbsStore {
    /// `<container>/<blob>`. The container must exist.
    #[schemars(regex(pattern = PATH_PATTERN), length(max = 900))]
    pub path: String,
    /// A Secret of this namespace with `storage-account`, `storage-key` and optionally `cloud`.
    /// May be left out only if the operator runs with `--ambient-credentials`.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(regex(pattern = BLANK_OR_NAME), length(max = 253))]
    pub abs_secret: Option<String>,
    /// The account's blob service URL, in place of the one that `cloud` implies. Without a scheme it is HTTPS.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub endpoint: Option<String>,
    /// A Secret of this namespace whose `ca.crt` holds the only CAs to trust for this store.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(regex(pattern = BLANK_OR_NAME), length(max = 253))]
    pub ca_secret: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct GcsStore {
    /// `<bucket>/<key>`. The bucket must exist.
    #[schemars(regex(pattern = PATH_PATTERN), length(max = 900))]
    pub path: String,
    /// A Secret of this namespace with `access-token` or `credentials.json`; the token wins.
    /// May be left out only if the operator runs with `--ambient-credentials`.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(regex(pattern = BLANK_OR_NAME), length(max = 253))]
    pub gcp_secret: Option<String>,
    /// The address of the XML API, in place of `https://storage.googleapis.com`. Without a scheme it is HTTPS.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub endpoint: Option<String>,
    /// A Secret of this namespace whose `ca.crt` holds the only CAs to trust for this store.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(regex(pattern = BLANK_OR_NAME), length(max = 253))]
    pub ca_secret: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct OssStore {
    /// `<bucket>/<key>`. The bucket must exist.
    #[schemars(regex(pattern = PATH_PATTERN), length(max = 900))]
    pub path: String,
    /// A Secret of this namespace with `accessKeyID` and `accessKeySecret`.
    /// May be left out only if the operator runs with `--ambient-credentials`.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(regex(pattern = BLANK_OR_NAME), length(max = 253))]
    pub oss_secret: Option<String>,
    /// The region's address, by default `https://oss-cn-hangzhou.aliyuncs.com`. Without a scheme it is HTTPS.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub endpoint: Option<String>,
    /// `endpoint` is a domain that is bound to the bucket. The Secret then needs a key `region`.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub custom_domain: bool,
    /// A Secret of this namespace whose `ca.crt` holds the only CAs to trust for this store.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(regex(pattern = BLANK_OR_NAME), length(max = 253))]
    pub ca_secret: Option<String>,
}

/// The store that a spec selects.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Store {
    S3(S3Store),
    Abs(AbsStore),
    Gcs(GcsStore),
    Oss(OssStore),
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
    /// Google Cloud Storage.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub gcs: Option<GcsStore>,
    /// Alibaba Cloud Object Storage Service.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub oss: Option<OssStore>,
}

impl Stores {
    pub fn select(&self, type_: StorageType) -> Result<Store, MissingStore> {
        match type_ {
            StorageType::S3 => self.s3.clone().map(Store::S3).ok_or(MissingStore("s3")),
            StorageType::Abs => self.abs.clone().map(Store::Abs).ok_or(MissingStore("abs")),
            StorageType::Gcs => self.gcs.clone().map(Store::Gcs).ok_or(MissingStore("gcs")),
            StorageType::Oss => self.oss.clone().map(Store::Oss).ok_or(MissingStore("oss")),
        }
    }
}

impl Store {
    /// The storage type, as a spec spells it.
    pub fn kind(&self) -> &'static str {
        match self {
            Self::S3(_) => "S3",
            Self::Abs(_) => "ABS",
            Self::Gcs(_) => "GCS",
            Self::Oss(_) => "OSS",
        }
    }

    /// The spec's field that holds this store.
    pub fn field(&self) -> &'static str {
        match self {
            Self::S3(_) => "spec.s3",
            Self::Abs(_) => "spec.abs",
            Self::Gcs(_) => "spec.gcs",
            Self::Oss(_) => "spec.oss",
        }
    }

    pub fn path(&self) -> &str {
        match self {
            Self::S3(S3Store { path, .. })
            | Self::Abs(AbsStore { path, .. })
            | Self::Gcs(GcsStore { path, .. })
            | Self::Oss(OssStore { path, .. }) => path,
        }
    }

    /// The path without the scheme that it may start with.
    pub fn bare_path(&self) -> &str {
        ["s3://", "gs://", "oss://"].iter().find_map(|scheme| self.path().strip_prefix(scheme)).unwrap_or(self.path())
    }

    /// The address that the spec gives, if any.
    pub fn endpoint(&self) -> Option<&str> {
        match self {
            Self::S3(S3Store { endpoint, .. })
            | Self::Abs(AbsStore { endpoint, .. })
            | Self::Gcs(GcsStore { endpoint, .. })
            | Self::Oss(OssStore { endpoint, .. }) => {
                endpoint.as_deref().filter(|endpoint| !endpoint.trim().is_empty())
            }
        }
    }

    /// The same store and Secrets, at another path.
    pub fn at(mut self, other: &str) -> Self {
        match &mut self {
            Self::S3(S3Store { path, .. })
            | Self::Abs(AbsStore { path, .. })
            | Self::Gcs(GcsStore { path, .. })
            | Self::Oss(OssStore { path, .. }) => other.clone_into(path),
        }
        self
    }

    /// The same store, read with the keys of another Secret if one is given.
    pub fn with_secret(mut self, other: Option<&str>) -> Self {
        let (Self::S3(S3Store { aws_secret: own, .. })
        | Self::Abs(AbsStore { abs_secret: own, .. })
        | Self::Gcs(GcsStore { gcp_secret: own, .. })
        | Self::Oss(OssStore { oss_secret: own, .. })) = &mut self;
        *own = other.map(str::to_owned).or(own.take());
        self
    }

    /// The spec's field for the Secret with the store's credentials.
    pub fn secret_field(&self) -> &'static str {
        self.secret_slot().1
    }

    /// The name of the Secret with the store's credentials, and the spec's field that gives it.
    pub fn secret(&self) -> Option<(&str, &'static str)> {
        named(self.secret_slot())
    }

    fn secret_slot(&self) -> (&Option<String>, &'static str) {
        match self {
            Self::S3(s3) => (&s3.aws_secret, "spec.s3.awsSecret"),
            Self::Abs(abs) => (&abs.abs_secret, "spec.abs.absSecret"),
            Self::Gcs(gcs) => (&gcs.gcp_secret, "spec.gcs.gcpSecret"),
            Self::Oss(oss) => (&oss.oss_secret, "spec.oss.ossSecret"),
        }
    }

    /// The name of the Secret with the store's CA, and the spec's field that gives it.
    pub fn ca_secret(&self) -> Option<(&str, &'static str)> {
        named(match self {
            Self::S3(s3) => (&s3.ca_secret, "spec.s3.caSecret"),
            Self::Abs(abs) => (&abs.ca_secret, "spec.abs.caSecret"),
            Self::Gcs(gcs) => (&gcs.ca_secret, "spec.gcs.caSecret"),
            Self::Oss(oss) => (&oss.ca_secret, "spec.oss.caSecret"),
        })
    }
}

fn named<'a>((name, field): (&'a Option<String>, &'static str)) -> Option<(&'a str, &'static str)> {
    Some((name.as_deref().filter(|name| !name.is_empty())?, field))
}
