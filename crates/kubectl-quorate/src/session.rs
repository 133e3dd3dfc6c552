//! Calls to Kubernetes, each with a deadline and an error that a person can read.

use std::{collections::BTreeMap, fmt::Debug, time::Duration};

use k8s_openapi::{
    NamespaceResourceScope,
    api::{authentication::v1::SelfSubjectReview, core::v1::Secret},
};
use kube::{
    Api, Client, Resource, ResourceExt,
    api::{ListParams, Patch, PatchParams, PostParams},
};
use quorate_core::{Guarded, api::RUN_NOW_ANNOTATION};
use serde::{Serialize, de::DeserializeOwned};
use serde_json::json;

use crate::exit::{Failure, Outcome};

#[derive(Clone)]
pub struct Session {
    pub client: Client,
    pub server: String,
    pub namespace: String,
    pub deadline: Duration,
}

pub trait Kind: Resource<Scope = NamespaceResourceScope, DynamicType = ()> + Clone + Debug + DeserializeOwned {}

impl<K: Resource<Scope = NamespaceResourceScope, DynamicType = ()> + Clone + Debug + DeserializeOwned> Kind for K {}

impl Session {
    pub fn api<K: Kind>(&self) -> Api<K> {
        Api::namespaced(self.client.clone(), &self.namespace)
    }

    pub fn within(&self, namespace: &str) -> Self {
        Self { namespace: namespace.to_owned(), ..self.clone() }
    }

    /// `None` if the object is missing, or its kind is not installed. `action` completes "cannot …".
    pub async fn call<T>(&self, action: &str, request: impl Future<Output = kube::Result<T>>) -> Outcome<Option<T>> {
        let cause = match tokio::time::timeout(self.deadline, request).await {
            Ok(Ok(answer)) => return Ok(Some(answer)),
            Ok(Err(kube::Error::Api(status))) if status.is_not_found() => return Ok(None),
            Ok(Err(kube::Error::Api(status))) => status.message,
            Ok(Err(error)) => format!("{}: {}", self.server, causes(&error)),
            Err(_) => format!("{} gave no answer within {:?}", self.server, self.deadline),
        };
        Err(Failure::new(format!("cannot {action}: {cause}")))
    }

    pub async fn find<K: Kind>(&self, name: &str) -> Outcome<Option<K>> {
        // The name goes into the URL as it is.
        if name.is_empty() || !name.chars().all(|c| c.is_ascii_alphanumeric() || matches!(c, '-' | '.')) {
            return Err(Failure::usage(format!("{name:?} is not a name that a Kubernetes object can have")));
        }
        self.call(&format!("read {} {name:?}", K::kind(&())), self.api::<K>().get(name)).await
    }

    pub async fn get<K: Kind>(&self, name: &str) -> Outcome<K> {
        self.find(name).await?.ok_or_else(|| self.missing(&K::kind(&()), name))
    }

    pub async fn secret(&self, name: &str) -> Outcome<BTreeMap<String, Vec<u8>>> {
        let secret: Secret = self.get(name).await?;
        Ok(secret.data.into_iter().flatten().map(|(key, value)| (key, value.0)).collect())
    }

    pub async fn create<K: Kind + Serialize>(&self, object: &K, dry_run: bool) -> Outcome<K> {
        let (kind, api, params) = (K::kind(&()), self.api::<K>(), PostParams { dry_run, ..PostParams::default() });
        let created = self.call(&format!("create {kind} {:?}", object.name_any()), api.create(&params, object)).await?;
        created.ok_or_else(|| {
            Failure::new(format!("cannot create {kind}s in the namespace {:?}: install the operators", self.namespace))
        })
    }

    /// Asks an EtcdBackup or a drill to run. Returns the object with the request.
    pub async fn run_now<K: Kind>(&self, object: &K, request: &str) -> Outcome<K> {
        let (kind, name, api, params) = (K::kind(&()), object.name_any(), self.api::<K>(), PatchParams::default());
        let patch =
            Patch::Merge(json!({"metadata": {"uid": object.uid(), "annotations": {RUN_NOW_ANNOTATION: request}}}));
        let asked = self.call(&format!("annotate {kind} {name:?}"), api.patch(&name, &params, &patch)).await?;
        asked.ok_or_else(|| self.missing(&kind, &name))
    }

    /// Who the API server takes the caller for, if it tells.
    pub async fn user(&self) -> Option<String> {
        let (api, params, review) =
            (Api::all(self.client.clone()), PostParams::default(), SelfSubjectReview::default());
        self.call("ask who you are", api.create(&params, &review)).await.ok()??.status?.user_info?.username
    }

    pub fn missing(&self, kind: &str, name: &str) -> Failure {
        Failure::new(format!("there is no {kind} {name:?} in the namespace {:?}", self.namespace))
    }

    /// `None` if the kind is not installed.
    pub async fn list<K: Kind>(&self, everywhere: bool) -> Outcome<Option<Vec<Guarded<K>>>> {
        let client = self.client.clone();
        let api = if everywhere { Api::all(client) } else { Api::namespaced(client, &self.namespace) };
        let list = self.call(&format!("list {}s", K::kind(&())), api.list(&ListParams::default())).await?;
        Ok(list.map(|list| list.items))
    }

    /// Leaves out what cannot be parsed.
    pub async fn readable<K: Kind>(&self) -> Outcome<Vec<K>> {
        Ok(self.list(false).await?.into_iter().flatten().filter_map(|guard| guard.0.ok()).collect())
    }
}

/// An error with those of its sources that it does not already quote.
pub fn causes(error: &(dyn std::error::Error + 'static)) -> String {
    let sources = std::iter::successors(error.source(), |error| error.source()).map(ToString::to_string);
    sources.fold(error.to_string(), |text, cause| if text.contains(&cause) { text } else { format!("{text}: {cause}") })
}
