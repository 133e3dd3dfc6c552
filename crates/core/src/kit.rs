//! The Secrets in a recovery kit. The cluster operator encrypts them, and only the plugin reads them.

use std::collections::BTreeMap;

use k8s_openapi::ByteString;
use serde::{Deserialize, Serialize};

/// The key, in the Secret that `status.recovery` names, of [`Secrets`] as JSON encrypted with age.
pub const SECRETS_KEY: &str = "secrets.age";
pub const FORMAT_VERSION: u32 = 1;

/// It has no `Debug`, so it cannot reach a log.
#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Secrets {
    pub format_version: u32,
    /// The name of the EtcdCluster.
    pub cluster: String,
    pub secrets: Vec<Secret>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Secret {
    pub name: String,
    #[serde(rename = "type")]
    pub type_: Option<String>,
    /// Whether the operator made it. It takes such a Secret back if that has the label `etcd_cluster`.
    pub own: bool,
    pub data: BTreeMap<String, ByteString>,
}
