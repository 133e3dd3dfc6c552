//! The effects of a pass on a real API server, store and donor.

use std::time::Duration;

use kube::{
    Api, Resource, ResourceExt,
    api::{DeleteParams, Patch, PatchParams, PostParams, Preconditions},
};
use quorate_core::{
    api::{EtcdRestore, ResolvedSource},
    controller::Kind,
    runtime::Operator,
};
use serde::Serialize;
use serde_json::json;

use crate::{
    donor::{PROGRESS_PORT, Settings},
    effects::{Effects, Located, Part},
    inside::Figures,
    inspect::{Contents, Unfit, inspect},
    note::Note,
    observe::World,
    source::Source,
};

const FIGURES_DEADLINE: Duration = Duration::from_secs(1);

pub struct Live<'a> {
    pub operator: &'a Operator,
    pub settings: &'a Settings,
    pub namespace: &'a str,
}

impl Live<'_> {
    fn api<K: Kind>(&self) -> Api<K> {
        Api::namespaced(self.operator.client(), self.namespace)
    }

    async fn post<K: Kind + Serialize>(&self, part: &K) -> Result<(), String> {
        match self.api().create(&PostParams::default(), part).await {
            Ok(_) => Ok(()),
            Err(kube::Error::Api(status)) if status.is_already_exists() => Ok(()),
            Err(kube::Error::Api(status)) => Err(status.message),
            Err(error) => Err(error.to_string()),
        }
    }

    /// With no grace: a donor holds nothing of its own, and one on a dead node would otherwise keep its name.
    async fn remove<K: Kind>(&self, part: &K) -> Result<(), kube::Error> {
        let preconditions = Preconditions { uid: part.uid(), resource_version: None };
        let parameters = DeleteParams::default().grace_period(0).preconditions(preconditions);
        match self.api::<K>().delete(&part.name_any(), &parameters).await {
            Err(kube::Error::Api(status)) if status.is_not_found() => Ok(()),
            outcome => outcome.map(drop),
        }
    }

    async fn source(&self, restore: &EtcdRestore) -> Result<Source, Note> {
        Source::of(self.operator.client(), restore, self.settings.ambient_credentials).await
    }
}

impl Effects for Live<'_> {
    type Error = kube::Error;

    async fn create(&self, part: Part) -> Result<(), String> {
        match &part {
            Part::Pod(pod) => self.post(pod).await,
            Part::Service(service) => self.post(service).await,
            Part::Secret(secret) => self.post(secret).await,
        }
    }

    async fn delete(&self, part: Part) -> Result<(), kube::Error> {
        match &part {
            Part::Pod(pod) => self.remove(pod).await,
            Part::Service(service) => self.remove(service).await,
            Part::Secret(secret) => self.remove(secret).await,
        }
    }

    async fn set_finalizers(&self, restore: &EtcdRestore, finalizers: Vec<String>) -> Result<(), kube::Error> {
        let patch = json!({"metadata": {"resourceVersion": restore.resource_version(), "finalizers": finalizers}});
        self.api::<EtcdRestore>().patch(&restore.name_any(), &PatchParams::default(), &Patch::Merge(patch)).await?;
        Ok(())
    }

    async fn warn(&self, restore: &EtcdRestore, note: &Note) {
        self.operator.warn(&restore.object_ref(&()), &note.reason, &note.message).await;
    }

    async fn resolve(&self, restore: &EtcdRestore) -> Result<ResolvedSource, Note> {
        self.source(restore).await?.resolve(&restore.spec).await
    }

    async fn locate(&self, restore: &EtcdRestore, source: &ResolvedSource) -> Result<Located, Note> {
        self.source(restore).await?.locate(&restore.spec, source).await
    }

    async fn figures(&self, world: &World) -> Option<Figures> {
        let client = reqwest::Client::builder().no_proxy().tls_certs_only([]).timeout(FIGURES_DEADLINE);
        let client = client.redirect(reqwest::redirect::Policy::none()).build().ok()?;
        let mut answer = client.get(format!("http://{}/", world.donor.address(PROGRESS_PORT)?)).send().await.ok()?;
        // One chunk is all that our own containers send, and bounds what any other could.
        serde_json::from_slice(&answer.chunk().await.ok()??).ok()
    }

    async fn inspect(&self, world: &World) -> Result<Contents, Unfit> {
        inspect(&self.operator.client(), world).await
    }
}
