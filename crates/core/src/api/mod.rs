//! The `etcd.database.coreos.com/v1beta2` API. The CRDs in the charts are generated from these types.

mod access;
mod backup;
mod backup_status;
mod cluster;
mod cluster_status;
mod condition;
mod crd;
mod handover;
mod hibernation;
mod join;
mod member_policy;
mod restore;
mod restore_status;
mod scalar;
mod storage;
mod store;
mod version;

pub use access::*;
pub use backup::*;
pub use backup_status::*;
pub use cluster::*;
pub use cluster_status::*;
pub use condition::*;
pub use crd::*;
pub use handover::*;
pub use hibernation::*;
pub use join::*;
pub use member_policy::*;
pub use restore::*;
pub use restore_status::*;
pub use scalar::*;
pub use storage::*;
pub use store::*;
pub use version::*;

/// Hands an object over to the install that it names, as `<namespace>/<lease name>`.
pub const MANAGED_BY_ANNOTATION: &str = "etcd.database.coreos.com/managed-by";
/// A new value replaces the CAs of an EtcdCluster with `TLS.auto`.
pub const ROTATE_CA_ANNOTATION: &str = "etcd.database.coreos.com/rotate-ca";
/// A new value replaces the key that signs an EtcdCluster's JWT tokens.
pub const ROTATE_TOKEN_KEY_ANNOTATION: &str = "etcd.database.coreos.com/rotate-token-key";
/// Who asked for an EtcdRestore, in the words of whoever created it.
pub const REQUESTED_BY_ANNOTATION: &str = "etcd.database.coreos.com/requested-by";
/// A new value makes an EtcdBackup take a backup, or a drill run, now.
pub const RUN_NOW_ANNOTATION: &str = "etcd.database.coreos.com/run-now";

/// The schema of an object that the API server stores unchecked.
fn any_object(_: &mut schemars::SchemaGenerator) -> schemars::Schema {
    schemars::json_schema!({"type": "object", "x-kubernetes-preserve-unknown-fields": true})
}

/// The status of a new object. With none at all, Flux and Helm would take the object for ready.
fn unobserved() -> serde_json::Value {
    serde_json::json!({"observedGeneration": -1})
}
