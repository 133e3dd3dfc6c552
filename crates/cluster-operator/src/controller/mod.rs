//! Runs the stages for each cluster, and decides when to run them again.

use std::{
    collections::{BTreeMap, HashMap},
    net::SocketAddr,
    sync::{Mutex, MutexGuard, PoisonError},
    time::{Duration, Instant},
};

use futures::{StreamExt, channel::mpsc, stream};
use k8s_openapi::api::{
    core::v1::{ConfigMap, PersistentVolumeClaim, Pod, Service},
    networking::v1::NetworkPolicy,
    policy::v1::PodDisruptionBudget,
};
use kube::{Resource, ResourceExt, api::PartialObjectMeta};
use quorate_core::{
    Guarded,
    api::{EtcdCluster, EtcdRestore, LEAVE_FINALIZER},
    controller::{self, Kind, Next, ObjectKey, Reconciler},
    reason::condition,
    runtime::Operator,
    status::StatusWriter,
};
use tokio::time::timeout;
use tokio_util::task::AbortOnDropHandle;
use tracing::Instrument;

use crate::{
    act::{ApiWriter, Remedies, Requeue, WriteError, apply},
    metrics::{self, Readings},
    names::{METRICS_PORT, label},
    observe::{KnownUsers, Objects, SESSION_LIFE, Session, Sources, ZoneCache, observe},
    plan::{idle_time, plan},
    resources::Parent,
    status::set_ready,
    view::Checks,
};

mod health_watch;
mod repeats;

use repeats::Repeats;

/// Every call has a deadline of its own. This bounds their sum, so that status cannot go stale behind them.
const DEADLINE: Duration = Duration::from_secs(60);
/// Settled clusters take turns at one reconcile in this time, so their load on the API does not grow with their number.
const ROUTINE_SPACING: Duration = Duration::from_millis(250);

pub async fn run(operator: Operator, probe_period: Duration, metrics: metrics::Term) {
    let restores = controller::changes(&operator, "", |restore: &Guarded<EtcdRestore>| {
        let restore = restore.0.as_ref().ok()?;
        Some(ObjectKey { namespace: restore.namespace()?, name: restore.spec.cluster_name()?.to_owned() })
    });
    let (unhealthy, reported_unhealthy) = mpsc::unbounded();
    let triggers = stream::select_all([
        children::<Pod>(&operator),
        children::<PersistentVolumeClaim>(&operator),
        children::<Service>(&operator),
        children::<ConfigMap>(&operator),
        children::<PodDisruptionBudget>(&operator),
        children::<NetworkPolicy>(&operator),
        restores,
        reported_unhealthy.boxed(),
    ]);
    let (memory, zones) = Default::default();
    let clusters = Clusters { operator: operator.clone(), probe_period, metrics, unhealthy, memory, zones };
    controller::run(operator, clusters, triggers.boxed()).await;
}

fn children<K: Kind>(operator: &Operator) -> stream::BoxStream<'static, ObjectKey> {
    controller::changes(operator, label::PART_OF, |child: &PartialObjectMeta<K>| {
        Some(ObjectKey { namespace: child.namespace()?, name: child.labels().get(label::PART_OF)?.clone() })
    })
}

struct Clusters {
    operator: Operator,
    probe_period: Duration,
    metrics: metrics::Term,
    /// Triggers a reconcile of a cluster whose health check has failed.
    unhealthy: mpsc::UnboundedSender<ObjectKey>,
    memory: Mutex<HashMap<ObjectKey, Memory>>,
    zones: ZoneCache,
}

/// It only saves work: losing it costs one login for each member and user, and a few writes.
#[derive(Default)]
struct Memory {
    sessions: BTreeMap<String, Session>,
    users: Option<KnownUsers>,
    repeats: Repeats,
    health_watch: Option<AbortOnDropHandle<()>>,
    remedies: Remedies,
    /// Whether an event has said that status cannot be written.
    has_warned: bool,
}

#[derive(Debug, thiserror::Error)]
enum Error {
    #[error(transparent)]
    Observe(#[from] kube::Error),
    #[error("cannot write status: {0}")]
    Status(#[from] WriteError),
    #[error("the reconcile took more than {DEADLINE:?}")]
    Deadline,
}

impl Error {
    fn label(&self) -> &'static str {
        match self {
            Self::Observe(_) => "ObserveFailed",
            Self::Status(_) => "StatusRefused",
            Self::Deadline => "TimedOut",
        }
    }
}

impl Reconciler for Clusters {
    type Object = EtcdCluster;
    type Error = Error;
    const CONDITIONS: &'static [&'static str] = &[condition::AVAILABLE, condition::READY];
    const MAX_BACKOFF: Duration = Duration::from_secs(5);
    /// A reconcile holds a connection to each member, and a new lease holder has one to make for every cluster.
    const MOST_RECONCILES: usize = 16;

    async fn reconcile(&self, mut cluster: EtcdCluster) -> Result<Next, Error> {
        let key = ObjectKey::of(&cluster);
        let has_to_leave = cluster.finalizers().iter().any(|name| name == LEAVE_FINALIZER);
        let Some(parent) =
            Parent::of(&cluster).filter(|_| cluster.metadata.deletion_timestamp.is_none() || has_to_leave)
        else {
            self.forget(&key);
            return Ok(Next::OnChange);
        };
        let mut memory = self.memory().remove(&key).unwrap_or_default();
        memory.health_watch = None;

        let (start, mut readings) = (Instant::now(), None);
        let stages = self.run_stages(&mut cluster, parent, &mut memory, &mut readings);
        let outcome = timeout(DEADLINE, stages).await.unwrap_or(Err(Error::Deadline));
        self.metrics.record(&cluster, readings.as_ref(), outcome.as_ref().err().map(Error::label), start.elapsed());
        if let (Err(error @ Error::Status(_)), false) = (&outcome, memory.has_warned) {
            let note = format!("Status is out of date, and nothing is repaired, until this is mended: {error}");
            self.operator.warn(&cluster.object_ref(&()), "StatusNotWritten", &note).await;
        }
        memory.has_warned = matches!(outcome, Err(Error::Status(_)));
        self.memory().insert(key, memory);
        outcome.map(Next::After)
    }

    fn forget(&self, key: &ObjectKey) {
        self.memory().remove(key);
        self.metrics.forget(key);
    }
}

impl Clusters {
    fn memory(&self) -> MutexGuard<'_, HashMap<ObjectKey, Memory>> {
        self.memory.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Returns the time until the next reconcile. `cluster` and `readings` are left as the metrics should show them.
    async fn run_stages(
        &self,
        cluster: &mut EtcdCluster,
        parent: Parent,
        memory: &mut Memory,
        readings: &mut Option<Readings>,
    ) -> Result<Duration, Error> {
        let (operator, sessions) = (&self.operator, std::mem::take(&mut memory.sessions));
        let (users, remedies) = (memory.users.take(), &mut memory.remedies);
        let when_slow = |objects: Objects| remedies.begin_early(operator.client(), objects);
        let (observed, sources) =
            observe(operator, &self.zones, cluster.clone(), parent, sessions, users, when_slow).await?;
        memory.users.clone_from(&sources.users);
        memory.remedies.follow(operator.client(), &observed, &sources);
        let plan = plan(&observed, Checks::default());
        let writes = plan.writes.iter().map(ToString::to_string).collect();
        // If status cannot be written, the metrics are the only place for it.
        set_ready(cluster.status.insert(plan.status.clone()), plan.waiting.as_ref(), observed.now);
        *readings = Some(Readings::of(&observed));

        let status = StatusWriter::new(operator.client(), observed.cluster.clone());
        let mut writer = ApiWriter { operator, sources: &sources, status, silent: None };
        let requeue = apply(&mut writer, &observed, plan, Checks::default()).await?;
        cluster.clone_from(writer.status.stored());

        let idle = idle_time(&observed, self.longest_idle_time());
        if requeue == Requeue::Routine && idle > self.probe_period {
            memory.health_watch = Some(self.watch_health(ObjectKey::of(cluster), &sources));
        }
        memory.sessions = sources.sessions;
        memory.sessions.retain(|_, session| session.login.is_some() && idle < SESSION_LIFE / 2);
        let pause = memory.repeats.pause_after(writes).min(self.probe_period);
        Ok(match requeue {
            Requeue::AtOnce => pause,
            Requeue::Soon => Duration::from_millis(400),
            Requeue::Routine => idle.max(self.probe_period),
        })
    }

    fn longest_idle_time(&self) -> Duration {
        let clusters = u32::try_from(self.memory().len()).unwrap_or(u32::MAX);
        (ROUTINE_SPACING * clusters).max(self.probe_period * 2)
    }

    fn watch_health(&self, key: ObjectKey, sources: &Sources) -> AbortOnDropHandle<()> {
        let addresses = sources.sessions.keys().filter_map(|member| sources.stored.address(member));
        let members = addresses.map(|address| SocketAddr::new(address, METRICS_PORT)).collect();
        let (period, unhealthy) = (self.probe_period, self.unhealthy.clone());
        let watch = async move {
            let cause = health_watch::until_failure(members, period).await;
            tracing::debug!(%cause, "a member's health check failed");
            // The receiver is gone only once the lease is lost.
            let _ = unhealthy.unbounded_send(key);
        };
        AbortOnDropHandle::new(tokio::spawn(watch.in_current_span()))
    }
}
