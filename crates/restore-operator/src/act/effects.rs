//! All I/O of a step, as a trait, so that the simulator can replace it.

use k8s_openapi::api::core::v1::{Pod, Secret, Service};
use quorate_core::{
    api::{EtcdRestore, ResolvedSource, Store},
    reason::Finding,
};

use crate::{
    donor::{CheckError, Contents, DonorProgress},
    view::RestoreView,
};

#[allow(clippy::large_enum_variant, reason = "it is only ever passed to one call")]
pub enum DonorObject {
    Pod(Pod),
    Service(Service),
    Secret(Secret),
}

/// A snapshot that could be read a moment ago.
pub struct Located {
    /// The store, at the snapshot's path.
    pub store: Store,
    pub etag: Option<String>,
}

/// Each method makes at most one write to the API.
#[allow(async_fn_in_trait, reason = "callers know the concrete type, and so whether its futures are Send")]
pub trait Effects {
    type Error;

    /// An object that exists already is no error.
    async fn create(&self, object: DonorObject) -> Result<(), String>;
    /// Deletes the object with this UID, with no grace period. One that is already gone is no error.
    async fn delete(&self, object: DonorObject) -> Result<(), Self::Error>;
    /// Fails unless the object still has the resourceVersion that was read.
    async fn set_finalizers(&self, restore: &EtcdRestore, finalizers: Vec<String>) -> Result<(), Self::Error>;
    async fn warn(&self, restore: &EtcdRestore, finding: &Finding);

    /// Finds the snapshot, and the part of the change log, that the spec means now.
    async fn resolve(&self, restore: &EtcdRestore) -> Result<ResolvedSource, Finding>;
    /// Checks the Secrets, the bucket and the object's name, which is cheaper than a pod that fails.
    async fn locate(&self, restore: &EtcdRestore, source: &ResolvedSource) -> Result<Located, Finding>;
    /// `None` if the donor does not answer.
    async fn progress(&self, view: &RestoreView) -> Option<DonorProgress>;
    /// Checks the donor's data, and prepares it for the cluster.
    async fn inspect(&self, view: &RestoreView) -> Result<Contents, CheckError>;
}
