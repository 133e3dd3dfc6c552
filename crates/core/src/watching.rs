//! Watches of namespaced kinds, and the keys of their objects.

use std::fmt::Debug;

use futures::{Stream, StreamExt, future::ready};
use k8s_openapi::NamespaceResourceScope;
use kube::{
    Api, Resource, ResourceExt,
    runtime::{WatchStreamExt, watcher},
};
use serde::de::DeserializeOwned;

use crate::api::EtcdCluster;

/// Watches are renewed this often, which bounds how long one that was silently dropped goes unnoticed.
const WATCH_TIMEOUT_SECONDS: u32 = 55;
/// A page of the first list is held whole, and each object in it may take 1.5 MiB.
const PAGE_OF_OURS: u32 = 20;
/// Parsed, even a pod's metadata takes tens of KiB, for its `managedFields`.
const PAGE: u32 = 100;

/// A namespaced Kubernetes kind.
pub trait Kind:
    Resource<DynamicType = (), Scope = NamespaceResourceScope> + DeserializeOwned + Clone + Debug + Send + Sync + 'static
{
}

impl<K> Kind for K where
    K: Resource<DynamicType = (), Scope = NamespaceResourceScope>
        + DeserializeOwned
        + Clone
        + Debug
        + Send
        + Sync
        + 'static
{
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct ObjectKey {
    pub namespace: String,
    pub name: String,
}

impl ObjectKey {
    pub fn of(object: &impl Resource) -> Self {
        Self { namespace: object.namespace().unwrap_or_default(), name: object.name_any() }
    }
}

/// A watch that never ends and backs off by itself, so that a failing one delays no other.
pub(crate) fn watch<K: Kind>(api: Api<K>, config: watcher::Config) -> impl Stream<Item = watcher::Event<K>> + Send {
    let config = config.page_size(if K::group(&()) == EtcdCluster::group(&()) { PAGE_OF_OURS } else { PAGE });
    watcher(api, config.timeout(WATCH_TIMEOUT_SECONDS)).default_backoff().filter_map(|event| {
        match &event {
            Err(watcher::Error::InitialListFailed(kube::Error::Api(status))) if status.is_not_found() => {
                tracing::debug!(kind = %K::kind(&()), "this kind is not installed yet");
            }
            Err(error) => tracing::warn!(kind = %K::kind(&()), %error, "watch failed, and will be started again"),
            Ok(_) => {}
        }
        ready(event.ok())
    })
}
