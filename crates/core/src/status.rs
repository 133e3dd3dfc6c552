//! Writes an object's status, and only on top of what the reconcile has read.

use std::fmt::Debug;

use kube::{
    Api, Client, Resource, ResourceExt,
    api::PostParams,
    core::{NamespaceResourceScope, object::HasStatus},
};
use serde::{Serialize, de::DeserializeOwned};

use crate::Guarded;

/// Each write carries the resourceVersion that was last read or written, so that of an earlier lease holder fails.
pub struct StatusWriter<K> {
    api: Api<K>,
    stored: K,
}

impl<K> StatusWriter<K>
where
    K: Resource<DynamicType = (), Scope = NamespaceResourceScope>
        + HasStatus
        + Clone
        + Debug
        + Serialize
        + DeserializeOwned,
    K::Status: PartialEq + Clone,
{
    pub fn new(client: Client, stored: K) -> Self {
        Self { api: Api::namespaced(client, &stored.namespace().unwrap_or_default()), stored }
    }

    pub fn stored(&self) -> &K {
        &self.stored
    }

    /// Fails with a conflict if anything about the object has changed, even if the status is the stored one.
    pub async fn write(&mut self, status: &K::Status) -> Result<(), kube::Error> {
        let mut object = self.stored.clone();
        *object.status_mut() = Some(status.clone());
        self.stored = self.api.replace_status(&object.name_any(), &PostParams::default(), &object).await?;
        Ok(())
    }

    /// For the result of long work, which an edit of the spec or the labels must not throw away.
    ///
    /// It writes only a status that differs, and fails if anyone else has written status meanwhile.
    pub async fn write_despite_edits(&mut self, status: &K::Status) -> Result<(), kube::Error> {
        if self.stored.status() == Some(status) {
            return Ok(());
        }
        match self.write(status).await {
            Err(kube::Error::Api(conflict)) if conflict.is_conflict() => {
                let namespace = self.stored.namespace().unwrap_or_default();
                let api = Api::<Guarded<K>>::namespaced(self.api.clone().into_client(), &namespace);
                let fresh = api.get(&self.stored.name_any()).await?.0.ok();
                let is_same = |fresh: &K| fresh.uid() == self.stored.uid() && fresh.status() == self.stored.status();
                self.stored = fresh.filter(is_same).ok_or(kube::Error::Api(conflict))?;
                self.write(status).await
            }
            outcome => outcome,
        }
    }
}
