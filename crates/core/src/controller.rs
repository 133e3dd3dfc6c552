//! Runs a [`Reconciler`]: watches its kind, reads each object fresh, and keeps one object's failure from the others.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap, HashSet},
    convert::Infallible,
    hash::{DefaultHasher, Hash, Hasher},
    panic::AssertUnwindSafe,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::{Duration, Instant},
};

use backon::{BackoffBuilder, ExponentialBuilder};
use futures::{FutureExt, StreamExt, TryStreamExt, future::ready, stream::BoxStream};
use jiff::Timestamp;
use kube::{
    Api, Resource, ResourceExt,
    api::{ObjectMeta, PartialObjectMeta, Patch, PatchParams, PostParams},
    runtime::{
        Controller, Predicate, WatchStreamExt, controller::Action, predicates, reflector, reflector::ObjectRef, watcher,
    },
};
use serde::Serialize;
use serde_json::{
    Value, json,
    value::{RawValue, to_raw_value},
};
use tokio::sync::Semaphore;
use tracing::Instrument;

pub use crate::watching::{Kind, ObjectKey};
use crate::{
    Guarded,
    api::{Condition, ConditionStatus, MANAGED_BY_ANNOTATION},
    guarded::Unparsed,
    limiter::start_in_turn,
    ownership,
    reason::Reason,
    runtime::{Operator, SCOPE_ANNOTATION, is_theirs},
    watching::watch,
};

/// The requeue interval for an object that cannot be parsed, or that another install manages.
const RECHECK: Duration = Duration::from_secs(15);
/// The requeue interval for an object that coreos/etcd-operator may still be working on.
const RECHECK_LOCK: Duration = Duration::from_secs(5);

/// When to reconcile an object again, unless an edit or a trigger comes first. A status write is no trigger.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Next {
    After(Duration),
    OnChange,
}

pub trait Reconciler: Send + Sync + 'static {
    /// Its status must keep `managedBy` and `conditions`, which the controller writes too.
    type Object: Kind;
    type Error: std::error::Error + Send;
    /// The conditions that become Unknown, with reason `InvalidObject`, while an object cannot be parsed.
    const CONDITIONS: &'static [&'static str];
    /// The longest back-off after a failed reconcile.
    const MAX_BACKOFF: Duration = Duration::from_secs(30);
    /// How many reconciles may be in their first second at once. The others wait in line.
    const MOST_RECONCILES: usize = usize::MAX;
    /// A finalizer of coreos/etcd-operator. It is removed even from an object that cannot be parsed.
    const OLD_FINALIZER: Option<&'static str> = None;

    /// Reconciles an object that was just read and that this install manages.
    ///
    /// Reconciles of one object never overlap. One is cancelled, at any await, when the lease is lost or
    /// coreos/etcd-operator starts running.
    fn reconcile(&self, object: Self::Object) -> impl Future<Output = Result<Next, Self::Error>> + Send;

    /// Called when an object is deleted or another install manages it.
    fn forget(&self, _key: &ObjectKey) {}
}

/// Reconciles every object in scope, and again whenever `triggers` names it. Dropping the future cancels all work.
pub async fn run<R: Reconciler>(operator: Operator, reconciler: R, triggers: BoxStream<'static, ObjectKey>) {
    let api = operator.served::<Guarded<PartialObjectMeta<R::Object>>>();
    let driver = Arc::new(Driver {
        operator,
        reconciler,
        permits: Semaphore::new(R::MOST_RECONCILES.min(Semaphore::MAX_PERMITS)),
        failures: Mutex::default(),
    });
    let (store, writer) = reflector::store();
    let (on_delete, on_list) = (Arc::clone(&driver), driver.operator.clone());
    let mut known = KnownObjects::default();
    let edits = watch(api, watcher::Config::default())
        .map(Ok)
        .modify(|object| shrink(object.meta_mut()))
        .reflect(writer)
        .inspect_ok(move |event| known.deleted_by(event).iter().for_each(|key| on_delete.forget(key)))
        .inspect_ok(move |event| {
            if matches!(event, watcher::Event::InitDone) {
                on_list.reconciles.listed(on_list.install());
            }
        })
        .applied_objects()
        .predicate_filter(predicates::generation.combine(predicates::annotations), Default::default());
    Controller::for_stream(edits, store.clone())
        .reconcile_on(triggers.map(|key| ObjectRef::new(&key.name).within(&key.namespace)))
        .run(
            |object, driver: Arc<Driver<R>>| {
                let store = store.clone();
                async move {
                    let key = ObjectKey::of(&*object);
                    let span = tracing::info_span!("reconcile", namespace = key.namespace, name = key.name);
                    let action =
                        start_in_turn(&driver.permits, || driver.reconcile(key.clone())).instrument(span).await;
                    // If the object was deleted meanwhile, this reconcile may have cached it again, and no other will
                    // clean up.
                    if store.get(&ObjectRef::from_obj(&*object)).is_none() {
                        driver.forget(&key);
                    }
                    Ok::<_, Infallible>(action)
                }
            },
            |_, never, _| match *never {},
            driver,
        )
        .for_each(|_| ready(()))
        .await;
}

/// Keeps only what tells an edit, because the metadata of every object stays in memory.
fn shrink(metadata: &mut ObjectMeta) {
    let ObjectMeta { name, namespace, uid, resource_version, generation, annotations, .. } = std::mem::take(metadata);
    let mut hash = DefaultHasher::new();
    annotations.unwrap_or_default().hash(&mut hash);
    let annotations = Some([(String::new(), hash.finish().to_string())].into());
    *metadata = ObjectMeta { name, namespace, uid, resource_version, generation, annotations, ..ObjectMeta::default() };
}

/// Triggers for [`run`]: maps each change of a `K` with these labels to the object that `affected` returns.
///
/// `K` need not be installed yet. Use `PartialObjectMeta<K>` where metadata is enough, and `Guarded<K>` for a
/// custom kind, so that one bad object cannot stop the watch.
pub fn changes<K: Kind>(
    operator: &Operator,
    labels: &str,
    affected: impl Fn(&K) -> Option<ObjectKey> + Send + 'static,
) -> BoxStream<'static, ObjectKey> {
    watch(operator.served::<K>(), watcher::Config::default().labels(labels))
        .filter_map(move |event| {
            ready(match event {
                watcher::Event::Apply(object) | watcher::Event::InitApply(object) | watcher::Event::Delete(object) => {
                    affected(&object)
                }
                watcher::Event::Init | watcher::Event::InitDone => None,
            })
        })
        .boxed()
}

/// Tracks which objects exist, to notice deletions that the watch missed.
#[derive(Default)]
struct KnownObjects {
    present: HashSet<ObjectKey>,
    listed: HashSet<ObjectKey>,
}

impl KnownObjects {
    /// An object that is deleted while the watch is down has no event: it is only missing from the next list.
    fn deleted_by<K: Resource>(&mut self, event: &watcher::Event<K>) -> Vec<ObjectKey> {
        match event {
            watcher::Event::Init => self.listed.clear(),
            watcher::Event::InitApply(object) => self.listed.extend([ObjectKey::of(object)]),
            watcher::Event::Apply(object) => self.present.extend([ObjectKey::of(object)]),
            watcher::Event::Delete(object) => {
                self.present.remove(&ObjectKey::of(object));
                return vec![ObjectKey::of(object)];
            }
            watcher::Event::InitDone => {
                let before = std::mem::replace(&mut self.present, std::mem::take(&mut self.listed));
                return before.difference(&self.present).cloned().collect();
            }
        }
        Vec::new()
    }
}

struct Driver<R> {
    operator: Operator,
    reconciler: R,
    permits: Semaphore,
    failures: Mutex<HashMap<ObjectKey, usize>>,
}

impl<R> Drop for Driver<R> {
    fn drop(&mut self) {
        self.operator.reconciles.end_term();
    }
}

#[derive(Debug, thiserror::Error)]
enum Failure<E> {
    #[error("cannot read or claim the object: {0}")]
    Api(#[from] kube::Error),
    #[error(transparent)]
    Reconcile(E),
    #[error("the reconciler panicked")]
    Panic,
}

impl<R: Reconciler> Driver<R> {
    async fn reconcile(&self, key: ObjectKey) -> Action {
        let start = Instant::now();
        let outcome = AssertUnwindSafe(self.try_reconcile(&key)).catch_unwind().await.unwrap_or(Err(Failure::Panic));
        self.operator.reconciles.count(outcome.is_ok(), start.elapsed());
        match outcome {
            Ok(next) => {
                self.failures().remove(&key);
                match next {
                    Next::After(delay) => Action::requeue(delay),
                    Next::OnChange => Action::await_change(),
                }
            }
            Err(error) => {
                self.operator.reconciles.set_failing(&key, true);
                let earlier = *self.failures().entry(key).and_modify(|count| *count += 1).or_default();
                let backoff = ExponentialBuilder::new().with_min_delay(Duration::from_millis(100)).with_max_times(16);
                let delay = backoff.build().nth(earlier).unwrap_or(R::MAX_BACKOFF).min(R::MAX_BACKOFF);
                tracing::warn!(%error, retry_in = ?delay, "reconcile failed");
                Action::requeue(delay)
            }
        }
    }

    async fn try_reconcile(&self, key: &ObjectKey) -> Result<Next, Failure<R::Error>> {
        let api = Api::<Unparsed<R::Object>>::namespaced(self.operator.client(), &key.namespace);
        let Some(raw) = api.get_opt(&key.name).await? else {
            self.forget(key);
            return Ok(Next::OnChange);
        };
        let scope = raw.annotations().get(SCOPE_ANNOTATION).cloned();
        let is_locked = |running: &BTreeSet<String>| is_theirs(running, &key.namespace, scope.as_deref());
        let mut old_operators = self.operator.old_operators.subscribe();
        let locked = old_operators.wait_for(is_locked).map(drop);
        tokio::select! {
            biased;
            () = locked => {
                self.forget(key);
                Ok(Next::After(RECHECK_LOCK))
            }
            outcome = self.claim_and_reconcile(key, &api, raw) => outcome,
        }
    }

    async fn claim_and_reconcile(
        &self,
        key: &ObjectKey,
        api: &Api<Unparsed<R::Object>>,
        mut raw: Unparsed<R::Object>,
    ) -> Result<Next, Failure<R::Error>> {
        let (me, manager) = (self.operator.install(), raw.status_field::<String>("managedBy"));
        let manager = manager.as_deref();
        let is_ours = manager == Some(me);
        if !self.operator.scope.admits(raw.annotations().get(SCOPE_ANNOTATION).map(String::as_str)) {
            self.forget(key);
            if is_ours {
                // Clear `managedBy`, or the install whose scope it is in now would leave it to us.
                let message =
                    format!("{me} no longer serves this object, because of its annotation {SCOPE_ANNOTATION}");
                self.report_unknown(api, &raw, None, Reason::OutOfScope, &message).await?;
            }
            return Ok(Next::OnChange);
        }
        let claims = [raw.annotations().get(MANAGED_BY_ANNOTATION).map(String::as_str), manager];
        if let Some(other) = ownership::other_manager(&self.operator.client(), me, claims).await? {
            self.forget(key);
            let note = format!(
                "{me} leaves this object to {other}. To hand it over, annotate it with {MANAGED_BY_ANNOTATION}={me}"
            );
            self.operator.warn_once(&raw.object_ref(&()), "ManagedElsewhere", &note).await;
            return Ok(Next::After(RECHECK));
        }
        if let Some(old) = R::OLD_FINALIZER.filter(|old| raw.finalizers().iter().any(|finalizer| finalizer == old)) {
            let others: Vec<_> = raw.finalizers().iter().filter(|finalizer| *finalizer != old).collect();
            let patch = json!({"metadata": {"resourceVersion": raw.resource_version(), "finalizers": others}});
            api.patch(&key.name, &PatchParams::default(), &Patch::Merge(patch)).await?;
            // Removing the finalizer may have deleted the object, so read it again.
            return Ok(Next::After(Duration::ZERO));
        }
        if !is_ours {
            raw = set_status_fields(api, &raw, &[("managedBy", json!(me))]).await?;
        }
        match raw.parse() {
            Ok(object) => {
                let next = self.reconciler.reconcile(object).await.map_err(Failure::Reconcile)?;
                self.operator.reconciles.set_failing(key, false);
                Ok(next)
            }
            Err(error) => {
                self.operator.reconciles.set_failing(key, true);
                let message = format!("{error}. Nothing is done for this object until that field is corrected.");
                self.report_unknown(api, &raw, Some(me), Reason::InvalidObject, &message).await?;
                Ok(Next::After(RECHECK))
            }
        }
    }

    async fn report_unknown(
        &self,
        api: &Api<Unparsed<R::Object>>,
        raw: &Unparsed<R::Object>,
        manager: Option<&str>,
        reason: Reason,
        message: &str,
    ) -> Result<(), kube::Error> {
        let reason: &str = reason.into();
        let stored: Vec<Condition> = raw.status_field("conditions").unwrap_or_default();
        let mut conditions = stored.clone();
        for type_ in R::CONDITIONS {
            Condition::new(type_, ConditionStatus::Unknown, reason, message).set_in(&mut conditions, Timestamp::now());
        }
        crate::health::set_stalled(&mut conditions, false, Timestamp::now());
        // An object of coreos/etcd-operator's is known by having none, so it gets none.
        let observed = raw.status_field::<i64>("observedGeneration");
        let current = observed.and(manager.and(raw.meta().generation).or(observed));
        if conditions != stored || manager.is_none() || current != observed {
            let mut fields = vec![("conditions", json!(conditions)), ("managedBy", json!(manager))];
            fields.extend(current.map(|generation| ("observedGeneration", json!(generation))));
            set_status_fields(api, raw, &fields).await?;
            self.operator.warn(&raw.object_ref(&()), reason, message).await;
        }
        Ok(())
    }

    fn forget(&self, key: &ObjectKey) {
        self.failures().remove(key);
        self.operator.reconciles.forget(key);
        self.reconciler.forget(key);
    }

    fn failures(&self) -> MutexGuard<'_, HashMap<ObjectKey, usize>> {
        self.failures.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Passes the rest of status on as text, since it may be invalid. The API ignores the spec in a write of status.
async fn set_status_fields<K: Kind>(
    api: &Api<Unparsed<K>>,
    object: &Unparsed<K>,
    fields: &[(&str, Value)],
) -> Result<Unparsed<K>, kube::Error> {
    #[derive(Serialize)]
    struct Update<'a> {
        #[serde(flatten)]
        head: Value,
        status: BTreeMap<String, &'a RawValue>,
    }
    let texts = fields.iter().map(|(name, value)| Ok(((*name).to_owned(), to_raw_value(value)?)));
    let texts: Vec<_> = texts.collect::<Result<_, _>>().map_err(kube::Error::SerdeError)?;
    let mut status = object.status_fields();
    status.extend(texts.iter().map(|(name, text)| (name.clone(), &**text)));
    let metadata = json!({"name": object.name_any(), "resourceVersion": object.resource_version()});
    let head = json!({"apiVersion": K::api_version(&()), "kind": K::kind(&()), "metadata": metadata});
    api.replace_subresource("status", &object.name_any(), &PostParams::default(), &Update { head, status }).await
}

#[cfg(test)]
mod tests {
    use k8s_openapi::api::core::v1::Pod;
    use watcher::Event::{Apply, Init, InitApply, InitDone};

    use super::*;

    #[test]
    fn what_is_kept_of_metadata_is_small_and_still_tells_an_edit() {
        let kept = |note: &str| {
            let many = json!({"a": note.repeat(1000)});
            let mut metadata =
                serde_json::from_value(json!({"name": "db", "labels": many, "annotations": many})).unwrap();
            shrink(&mut metadata);
            json!(metadata).to_string()
        };
        assert!(kept("a").len() < 100 && kept("a") == kept("a") && kept("a") != kept("b"));
    }

    #[test]
    fn an_object_that_a_new_list_lacks_is_gone() {
        let pod = |name: &str| serde_json::from_value::<Pod>(json!({"metadata": {"name": name}})).unwrap();
        let events =
            [Init, InitApply(pod("kept")), InitDone, Apply(pod("gone")), Init, InitApply(pod("kept")), InitDone];
        let mut known = KnownObjects::default();
        let gone: Vec<_> = events.iter().flat_map(|event| known.deleted_by(event)).map(|key| key.name).collect();
        assert_eq!(gone, ["gone"]);
    }
}
