//! Everything that a pass does outside the process, so that a simulator can stand in for the world.

use k8s_openapi::api::core::v1::{Pod, Secret, Service};
use quorate_core::api::{EtcdRestore, ResolvedSource, Store};

use crate::{
    inside::Figures,
    inspect::{Contents, Unfit},
    note::Note,
    observe::World,
};

/// One of a donor's objects.
#[allow(clippy::large_enum_variant, reason = "it is only ever passed to one call")]
pub enum Part {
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

    /// A part that exists already is no error.
    async fn create(&self, part: Part) -> Result<(), String>;
    /// At once, and only the object with this UID. One that is gone is no error.
    async fn delete(&self, part: Part) -> Result<(), Self::Error>;
    /// On the resourceVersion that was read.
    async fn set_finalizers(&self, restore: &EtcdRestore, finalizers: Vec<String>) -> Result<(), Self::Error>;
    async fn warn(&self, restore: &EtcdRestore, note: &Note);

    /// Finds the snapshot, and the part of the change log, that the spec means now.
    async fn resolve(&self, restore: &EtcdRestore) -> Result<ResolvedSource, Note>;
    /// Finds what is wrong with the Secrets, the bucket or the object's name without the cost of a pod.
    async fn locate(&self, restore: &EtcdRestore, source: &ResolvedSource) -> Result<Located, Note>;
    /// `None` if the donor does not say.
    async fn figures(&self, world: &World) -> Option<Figures>;
    /// Checks the donor's data, and mends what can be mended.
    async fn inspect(&self, world: &World) -> Result<Contents, Unfit>;
}
