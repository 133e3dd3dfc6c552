//! All I/O of a step, as a trait, so that the simulator can replace it.

use k8s_openapi::api::core::v1::Pod;
use quorate_core::{
    api::{EtcdCluster, EtcdRestore, KeysStatus, PodPolicy, ResolvedSource},
    reason::Finding,
};

use crate::{job::Progress, objects::Inputs, steps::point::Unresolved, view::RestoreView};

/// Each method makes at most one write to the API.
#[allow(async_fn_in_trait, reason = "callers know the concrete type, and so whether its futures are Send")]
pub trait Effects {
    type Error;

    /// A pod that exists already is no error.
    async fn create(&self, pod: Pod, policy: &PodPolicy) -> Result<(), String>;
    /// Deletes the pod with this UID, with no grace period. One that is already gone is no error.
    async fn delete(&self, pod: &Pod) -> Result<(), Self::Error>;
    /// Fails unless the object still has the resourceVersion that was read.
    async fn set_finalizers(&self, restore: &EtcdRestore, finalizers: Vec<String>) -> Result<(), Self::Error>;
    async fn warn(&self, restore: &EtcdRestore, finding: &Finding);

    /// Finds the snapshot, and the part of the change log, that the spec means now.
    async fn resolve(&self, restore: &EtcdRestore) -> Result<ResolvedSource, Unresolved>;
    /// Also checks the Secrets, the bucket and the object's name, which is cheaper than a pod that fails.
    async fn inputs(&self, view: &RestoreView) -> Result<Inputs, Finding>;
    /// Asks the running cluster.
    async fn revision(&self, cluster: &EtcdCluster) -> Result<KeysStatus, Finding>;
    /// `None` if the pod does not answer.
    async fn progress(&self, pod: &Pod) -> Option<Progress>;
}
