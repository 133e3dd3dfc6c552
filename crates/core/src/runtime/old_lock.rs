//! Keeps coreos/etcd-operator and this process from working at the same time.
//!
//! Its lock is an annotation on an Endpoints object in its own namespace. While it renews that lock, we leave alone
//! every object that it could be serving. Once the lock expires, we take and renew it. Standbys renew it too, so that
//! it does not lapse while our lease changes hands. We never create a lock, so without one this costs one watch.

use std::{
    collections::{BTreeMap, BTreeSet},
    pin::pin,
    time::Duration,
};

use futures::{StreamExt, future::join_all};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::{Endpoints, ObjectReference};
use kube::{
    Api, Resource, ResourceExt,
    api::{Patch, PatchParams},
    runtime::watcher,
};
use serde_json::{Map, Value, json};
use tokio::{
    sync::watch,
    time::{Instant, MissedTickBehavior, interval, timeout},
};

use super::{Operator, scope::Scope};

const RECORD: &str = "control-plane.alpha.kubernetes.io/leader";
/// The prefix of our identity. The old operator's is a host name, which cannot contain a colon.
const OURS: &str = "quorate:";
/// The old operator takes a lock whose record has not changed for this long, whatever the record says.
const LEASE: Duration = Duration::from_secs(15);
/// Counted from any install's renewal, so that more processes make no more writes.
const RENEW_AFTER: Duration = Duration::from_secs(3);
const POLL: Duration = Duration::from_secs(2);
/// One hung connection must not cost the lock.
const DEADLINE: Duration = Duration::from_secs(5);

/// One lock's record, and when to write it unless it changes first.
struct Lock {
    record: String,
    write_at: Instant,
}

impl Lock {
    fn new(record: &str, now: Instant) -> Self {
        // Renew our own lock at once, since it may be about to expire.
        Self { record: record.to_owned(), write_at: if old_holder(record).is_some() { now + LEASE } else { now } }
    }

    fn observe(&mut self, record: &str, now: Instant) {
        if self.record != record {
            record.clone_into(&mut self.record);
            self.write_at = now + if old_holder(record).is_some() { LEASE } else { RENEW_AFTER };
        }
    }
}

fn fields(record: &str) -> Map<String, Value> {
    serde_json::from_str(record).unwrap_or_default()
}

/// The holder, unless that is any install of ours.
fn old_holder(record: &str) -> Option<String> {
    let holder = fields(record).get("holderIdentity").and_then(Value::as_str).unwrap_or_default().to_owned();
    (!holder.starts_with(OURS)).then_some(holder)
}

fn renewed(record: &str, install: &str, now: Timestamp) -> String {
    let (before, now) = (fields(record), json!(format!("{now:.0}")));
    let transitions = before.get("leaderTransitions").and_then(Value::as_u64).unwrap_or(0);
    let (acquired, transitions) = match (old_holder(record), before.get("acquireTime")) {
        (None, Some(acquired)) => (acquired, transitions),
        _ => (&now, transitions.saturating_add(1)),
    };
    let record = json!({
        "holderIdentity": format!("{OURS}{install}"),
        "leaseDurationSeconds": LEASE.as_secs(),
        "acquireTime": acquired,
        "renewTime": now,
        "leaderTransitions": transitions,
    });
    record.to_string()
}

/// Whether an old operator in one of the namespaces `running` may be working on an object.
///
/// Any tenant can write such a lock, so it must stop no work that the old operator would not touch.
pub(crate) fn is_theirs(running: &BTreeSet<String>, namespace: &str, scope_annotation: Option<&str>) -> bool {
    running.contains(namespace) || (!running.is_empty() && Scope::ClusterWide.admits(scope_annotation))
}

pub(super) struct OldLocks {
    operator: Operator,
    name: &'static str,
    /// The CRD must not change under an old operator in any namespace.
    installs_crd: bool,
    /// Whether every lock is known, and none stops all work.
    is_clear: watch::Sender<bool>,
}

impl OldLocks {
    pub fn new(operator: Operator, name: &'static str, installs_crd: bool) -> Self {
        Self { operator, name, installs_crd, is_clear: watch::Sender::new(false) }
    }

    /// Runs `work` while no lock stops all of it. It is dropped when one does, and begun again afterwards.
    pub async fn while_clear<F: Future<Output = ()>>(&self, work: impl Fn() -> F) {
        let mut is_clear = self.is_clear.subscribe();
        loop {
            // Neither wait can fail: the sender is in `self`.
            drop(is_clear.wait_for(|is_clear| *is_clear).await);
            tokio::select! {
                biased;
                _ = is_clear.wait_for(|is_clear| !is_clear) => {}
                () = work() => return,
            }
        }
    }

    /// Never returns. The watch only finds locks: each decision is made on a fresh read.
    pub async fn keep(&self) {
        let named = watcher::Config::default().fields(&format!("metadata.name={}", self.name));
        let mut events = pin!(crate::watching::watch(self.operator.served::<Endpoints>(), named).fuse());
        let mut poll = interval(POLL);
        poll.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let (mut locks, mut is_listed, mut announced) = (BTreeMap::new(), false, BTreeMap::new());
        loop {
            tokio::select! {
                Some(event) = events.next() => match event {
                    watcher::Event::Apply(found) | watcher::Event::InitApply(found) => {
                        if let Some((namespace, record)) = found.namespace().zip(found.annotations().get(RECORD)) {
                            locks.entry(namespace).or_insert_with(|| Lock::new(record, Instant::now()));
                        }
                    }
                    watcher::Event::InitDone => is_listed = true,
                    watcher::Event::Init | watcher::Event::Delete(_) => {}
                },
                _ = poll.tick(), if !locks.is_empty() => {
                    let synced = locks.into_iter().map(|(namespace, lock)| self.sync(namespace, lock));
                    locks = join_all(synced).await.into_iter().flatten().collect();
                }
            }
            let old_holders: BTreeMap<_, _> = locks
                .iter()
                .filter_map(|(namespace, lock)| Some((namespace.clone(), old_holder(&lock.record)?)))
                .collect();
            let running: BTreeSet<_> = old_holders.keys().cloned().collect();
            let is_clear = is_listed && !running.iter().any(|namespace| self.stops_all(namespace));
            if *self.operator.old_operators.borrow() != running {
                self.operator.reconciles.set_old_operators(self.operator.install(), &running);
                self.operator.old_operators.send_replace(running);
            }
            self.is_clear.send_if_modified(|was| std::mem::replace(was, is_clear) != is_clear);
            let changed = old_holders.iter().filter(|(namespace, holder)| announced.get(*namespace) != Some(*holder));
            join_all(changed.map(|(namespace, holder)| self.announce(namespace, holder))).await;
            announced = old_holders;
        }
    }

    fn stops_all(&self, namespace: &str) -> bool {
        self.installs_crd || namespace == self.operator.namespace()
    }

    /// Reads the lock, and takes or renews it if that is due. `None` once the lock is gone.
    async fn sync(&self, namespace: String, mut lock: Lock) -> Option<(String, Lock)> {
        let name = self.name;
        match timeout(DEADLINE, self.try_sync(&namespace, &mut lock)).await {
            Ok(Ok(true)) => {}
            Ok(Ok(false)) => return None,
            Ok(Err(kube::Error::Api(status))) if status.is_conflict() => {}
            Ok(Err(error)) => tracing::warn!(%error, "cannot read or write the lock {namespace}/{name}"),
            Err(_) => tracing::warn!("cannot read or write the lock {namespace}/{name}: the API did not answer"),
        }
        Some((namespace, lock))
    }

    async fn try_sync(&self, namespace: &str, lock: &mut Lock) -> Result<bool, kube::Error> {
        let api = Api::<Endpoints>::namespaced(self.operator.client(), namespace);
        let Some(stored) = api.get_opt(self.name).await? else { return Ok(false) };
        let Some(record) = stored.annotations().get(RECORD) else { return Ok(false) };
        lock.observe(record, Instant::now());
        if Instant::now() >= lock.write_at {
            let ours = renewed(record, self.operator.install(), Timestamp::now());
            let metadata = json!({"resourceVersion": stored.resource_version(), "annotations": {RECORD: ours}});
            api.patch(self.name, &PatchParams::default(), &Patch::Merge(json!({"metadata": metadata}))).await?;
            lock.observe(&ours, Instant::now());
            if let Some(holder) = old_holder(record) {
                tracing::info!(holder, "took the lock {namespace}/{} from coreos/etcd-operator", self.name);
            }
        }
        Ok(true)
    }

    async fn announce(&self, namespace: &str, holder: &str) {
        let (name, install) = (self.name, self.operator.install());
        let lock = ObjectReference {
            namespace: Some(namespace.to_owned()),
            name: Some(name.to_owned()),
            ..Endpoints::default().object_ref(&())
        };
        let scope = if self.stops_all(namespace) { "" } else { " in this namespace" };
        let note = format!(
            "{install} changes nothing{scope} while coreos/etcd-operator may be running: its pod {holder:?} holds the lock \
             in the Endpoints {namespace}/{name}. Work begins once that has not been renewed for {LEASE:?}"
        );
        // A slow event must not delay the lock's renewal. The note has been logged already.
        let _ = timeout(DEADLINE, self.operator.warn(&lock, "OldOperatorRunning", &note)).await;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn old(second: u8) -> String {
        format!(r#"{{"holderIdentity":"pod","renewTime":"2019-01-01T00:00:{second:02}Z","leaderTransitions":4}}"#)
    }

    #[test]
    fn the_old_operators_lock_is_free_a_lease_after_its_last_change_whatever_times_it_holds() {
        let at = |start: Instant, seconds| start + Duration::from_secs(seconds);
        let start = Instant::now();
        let mut lock = Lock::new(&old(0), start);
        lock.observe(&old(0), at(start, 10));
        assert_eq!(lock.write_at, at(start, 15));
        lock.observe(&old(1), at(start, 14));
        assert_eq!(lock.write_at, at(start, 29));
        assert_eq!(Lock::new("not JSON", start).write_at, at(start, 15));
    }

    #[test]
    fn any_install_of_ours_renews_the_lock_and_none_waits_for_another() {
        let time = |second| Timestamp::from_second(second).unwrap();
        let taken = renewed(&old(0), "a/lease", time(1));
        let again = renewed(&taken, "b/lease", time(2));
        let expected = json!({
            "holderIdentity": "quorate:b/lease",
            "leaseDurationSeconds": 15,
            "acquireTime": "1970-01-01T00:00:01Z",
            "renewTime": "1970-01-01T00:00:02Z",
            "leaderTransitions": 5,
        });
        assert_eq!(Value::Object(fields(&again)), expected);

        let now = Instant::now();
        let mut lock = Lock::new(&taken, now);
        assert_eq!((old_holder(&taken), lock.write_at), (None, now));
        lock.observe(&again, now);
        assert!(now < lock.write_at && lock.write_at + 2 * POLL + DEADLINE < now + LEASE);
    }

    #[test]
    fn a_lock_covers_its_own_namespace_and_the_objects_that_are_served_cluster_wide() {
        let running = BTreeSet::from(["old".to_owned()]);
        assert!(is_theirs(&running, "old", None) && is_theirs(&running, "other", Some("clusterwide")));
        assert!(!is_theirs(&running, "other", None) && !is_theirs(&BTreeSet::new(), "other", Some("clusterwide")));
    }
}
