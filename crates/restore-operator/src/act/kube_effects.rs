//! The effects of a step on a real API server, store and donor.

use std::time::Duration;

use kube::{
    Api, Resource, ResourceExt,
    api::{DeleteParams, Patch, PatchParams, PostParams, Preconditions},
};
use quorate_core::{
    api::{EtcdRestore, ResolvedSource},
    controller::Kind,
    reason::Finding,
    runtime::Operator,
};
use serde::Serialize;
use serde_json::json;

use super::{
    effects::{DonorObject, Effects, Located},
    inspect::inspect,
    source::Source,
};
use crate::{
    donor::{CheckError, Contents, DonorProgress, PROGRESS_PORT, Settings},
    view::RestoreView,
};

const PROGRESS_DEADLINE: Duration = Duration::from_secs(1);

pub struct KubeEffects<'a> {
    pub operator: &'a Operator,
    pub settings: &'a Settings,
    pub namespace: &'a str,
}

impl KubeEffects<'_> {
    fn api<K: Kind>(&self) -> Api<K> {
        Api::namespaced(self.operator.client(), self.namespace)
    }

    async fn post<K: Kind + Serialize>(&self, object: &K) -> Result<(), String> {
        match self.api().create(&PostParams::default(), object).await {
            Ok(_) => Ok(()),
            Err(kube::Error::Api(status)) if status.is_already_exists() => Ok(()),
            Err(kube::Error::Api(status)) => Err(status.message),
            Err(error) => Err(error.to_string()),
        }
    }

    /// With no grace period: a donor has only a copy of the data, and a pod on a dead node would keep its name taken.
    async fn remove<K: Kind>(&self, object: &K) -> Result<(), kube::Error> {
        let preconditions = Preconditions { uid: object.uid(), resource_version: None };
        let parameters = DeleteParams::default().grace_period(0).preconditions(preconditions);
        match self.api::<K>().delete(&object.name_any(), &parameters).await {
            Err(kube::Error::Api(status)) if status.is_not_found() => Ok(()),
            outcome => outcome.map(drop),
        }
    }

    async fn source(&self, restore: &EtcdRestore) -> Result<Source, Finding> {
        Source::of(self.operator.client(), restore, self.settings.ambient_credentials).await
    }
}

impl Effects for KubeEffects<'_> {
    type Error = kube::Error;

    async fn create(&self, object: DonorObject) -> Result<(), String> {
        match &object {
            DonorObject::Pod(pod) => self.post(pod).await,
            DonorObject::Service(service) => self.post(service).await,
            DonorObject::Secret(secret) => self.post(secret).await,
        }
    }

    async fn delete(&self, object: DonorObject) -> Result<(), kube::Error> {
        match &object {
            DonorObject::Pod(pod) => self.remove(pod).await,
            DonorObject::Service(service) => self.remove(service).await,
            DonorObject::Secret(secret) => self.remove(secret).await,
        }
    }

    async fn set_finalizers(&self, restore: &EtcdRestore, finalizers: Vec<String>) -> Result<(), kube::Error> {
        let patch = json!({"metadata": {"resourceVersion": restore.resource_version(), "finalizers": finalizers}});
        self.api::<EtcdRestore>().patch(&restore.name_any(), &PatchParams::default(), &Patch::Merge(patch)).await?;
        Ok(())
    }

    async fn warn(&self, restore: &EtcdRestore, finding: &Finding) {
        self.operator.warn(&restore.object_ref(&()), finding.reason.name(), &finding.message).await;
    }

    async fn resolve(&self, restore: &EtcdRestore) -> Result<ResolvedSource, Finding> {
        self.source(restore).await?.resolve(&restore.spec).await
    }

    async fn locate(&self, restore: &EtcdRestore, source: &ResolvedSource) -> Result<Located, Finding> {
        self.source(restore).await?.locate(&restore.spec, source).await
    }

    async fn progress(&self, view: &RestoreView) -> Option<DonorProgress> {
        let url = format!("http://{}/", view.donor.address(PROGRESS_PORT)?);
        serde_json::from_slice(&quorate_core::http::get(&url, None, PROGRESS_DEADLINE, 64 << 10).await.ok()?).ok()
    }

    async fn inspect(&self, view: &RestoreView) -> Result<Contents, CheckError> {
        inspect(&self.operator.client(), view).await
    }
}
