//! What a term of work is given: the API client, the scope, and a way to publish events.

use std::{
    collections::{BTreeSet, HashSet},
    sync::{Arc, Mutex, PoisonError},
};

use k8s_openapi::api::core::v1::ObjectReference;
use kube::{
    Api, Client,
    runtime::events::{Event, EventType, Recorder, Reporter},
};
use tokio::sync::watch;

use super::scope::Scope;
use crate::{metrics::Reconciles, watching::Kind};

/// The API refuses an event with a longer note.
const NOTE_LIMIT: usize = 1024;

#[derive(Clone)]
pub struct Operator {
    pub(super) client: Client,
    pub(crate) scope: Scope,
    pub(super) namespace: String,
    pub(super) install: String,
    pub(super) reporter: Reporter,
    pub(crate) reconciles: Reconciles,
    /// The namespaces in which coreos/etcd-operator holds its lock.
    pub(crate) old_operators: watch::Sender<BTreeSet<String>>,
    pub(super) warned: Arc<Mutex<HashSet<String>>>,
}

impl Operator {
    /// A client whose every request has a deadline, and that retries nothing by itself.
    pub fn client(&self) -> Client {
        self.client.clone()
    }

    /// This install's name in `status.managedBy`.
    pub fn install(&self) -> &str {
        &self.install
    }

    /// The operator's own namespace.
    pub fn namespace(&self) -> &str {
        &self.namespace
    }

    pub(crate) fn served<K: Kind>(&self) -> Api<K> {
        match self.scope.namespace() {
            Some(namespace) => Api::namespaced(self.client(), namespace),
            None => Api::all(self.client()),
        }
    }

    /// Logs, and publishes a Normal event. Call it on a change, not on every reconcile.
    pub async fn note(&self, object: &ObjectReference, reason: &str, note: &str) {
        tracing::info!(reason, "{note}");
        self.publish(object, EventType::Normal, reason, note).await;
    }

    /// Logs, and publishes a Warning event. Call it on a change, not on every reconcile.
    pub async fn warn(&self, object: &ObjectReference, reason: &str, note: &str) {
        tracing::warn!(reason, "{note}");
        self.publish(object, EventType::Warning, reason, note).await;
    }

    /// Warns once per process. For an object whose status we may not write, and so cannot record the warning in.
    pub(crate) async fn warn_once(&self, object: &ObjectReference, reason: &str, note: &str) {
        let key = format!("{:?} {note}", object.uid);
        if self.warned.lock().unwrap_or_else(PoisonError::into_inner).insert(key) {
            self.warn(object, reason, note).await;
        }
    }

    async fn publish(&self, object: &ObjectReference, type_: EventType, reason: &str, note: &str) {
        let note = Some(note[..note.floor_char_boundary(NOTE_LIMIT)].to_owned());
        let event = Event { type_, reason: reason.to_owned(), note, action: "Reconcile".to_owned(), secondary: None };
        // A new recorder each time: a shared one folds events by reason and keeps only the first note.
        if let Err(error) = Recorder::new(self.client(), self.reporter.clone()).publish(&event, object).await {
            tracing::warn!(%error, "cannot publish an event");
        }
    }
}
