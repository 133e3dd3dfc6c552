//! The real world: Kubernetes and etcd.

use std::{
    collections::{BTreeMap, HashMap},
    sync::{Mutex, MutexGuard, PoisonError},
    time::{Duration, Instant},
};

use futures::{StreamExt, stream};
use k8s_openapi::api::{
    core::v1::{ConfigMap, PersistentVolumeClaim, Pod, Service},
    policy::v1::PodDisruptionBudget,
};
use kube::{Api, Resource, ResourceExt, api::PartialObjectMeta, core::DeserializeGuard};
use quorate_core::{
    api::{EtcdCluster, EtcdClusterStatus, EtcdRestore},
    controller::{self, Kind, Next, ObjectKey, Reconciler},
    runtime::Operator,
};

use crate::{
    metrics::{self, Readings},
    names::{Names, label},
    observed::Observed,
    pass::{self, Pace, World},
    plan::Event,
    reason::condition,
    resources::Parent,
    write::{Refusal, Write},
};

mod act;
pub mod calls;
mod inherited;
mod login;
mod metrics_port;
mod observe;
mod page;
pub mod pod_view;
mod probe;
mod repeats;
mod secrets;
mod version_page;

use login::Session;
use repeats::Repeats;

/// No call in a pass lacks a deadline. This bounds their sum, so that status cannot go stale behind one.
const PASS_DEADLINE: Duration = Duration::from_secs(60);

pub async fn run(operator: Operator, probe_period: Duration, metrics: metrics::Term) {
    let restores = controller::changes(&operator, "", |restore: &DeserializeGuard<EtcdRestore>| {
        let restore = restore.0.as_ref().ok()?;
        Some(ObjectKey { namespace: restore.namespace()?, name: restore.spec.cluster_name()?.to_owned() })
    });
    let triggers = stream::select_all([
        children::<Pod>(&operator),
        children::<PersistentVolumeClaim>(&operator),
        children::<Service>(&operator),
        children::<ConfigMap>(&operator),
        children::<PodDisruptionBudget>(&operator),
        restores,
    ]);
    let clusters = Clusters { operator: operator.clone(), probe_period, metrics, memory: Mutex::default() };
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
    memory: Mutex<HashMap<ObjectKey, Memory>>,
}

/// Only saves work: losing it costs one login a member, and a few writes.
#[derive(Default)]
struct Memory {
    sessions: BTreeMap<String, Session>,
    repeats: Repeats,
}

impl Clusters {
    fn memory(&self) -> MutexGuard<'_, HashMap<ObjectKey, Memory>> {
        self.memory.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

#[derive(Debug, thiserror::Error)]
enum Error {
    #[error(transparent)]
    Pass(#[from] pass::Error<kube::Error>),
    #[error("the pass took more than {PASS_DEADLINE:?}")]
    Deadline,
}

impl Error {
    fn reason(&self) -> &'static str {
        match self {
            Self::Pass(pass::Error::Observe(_)) => "ObserveFailed",
            Self::Pass(pass::Error::Status(_)) => "StatusRefused",
            Self::Deadline => "TimedOut",
        }
    }
}

impl Reconciler for Clusters {
    type Object = EtcdCluster;
    type Error = Error;
    const CONDITIONS: &'static [&'static str] = &[condition::AVAILABLE, condition::READY];
    const MAX_BACKOFF: Duration = Duration::from_secs(5);

    async fn reconcile(&self, cluster: EtcdCluster) -> Result<Next, Error> {
        let owner = cluster.controller_owner_ref(&()).filter(|_| cluster.metadata.deletion_timestamp.is_none());
        let Some(mut owner) = owner else {
            self.metrics.forget(&ObjectKey::of(&cluster));
            return Ok(Next::OnChange);
        };
        // A foreground deletion then waits for the pods.
        owner.block_owner_deletion = Some(true);
        let names = Names { cluster: cluster.name_any(), namespace: cluster.namespace().unwrap_or_default() };
        let key = ObjectKey::of(&cluster);
        let Memory { sessions, mut repeats } = self.memory().remove(&key).unwrap_or_default();
        let (parent, read, secrets) = (Parent { names, owner }, Read::default(), Default::default());
        let mut world = Live {
            operator: &self.operator,
            parent,
            cluster,
            read,
            secrets,
            sessions,
            written: Vec::new(),
            readings: Readings::default(),
        };
        let start = Instant::now();
        let outcome = tokio::time::timeout(PASS_DEADLINE, pass::pass(&mut world)).await;
        let outcome = outcome.map_or(Err(Error::Deadline), |outcome| Ok(outcome?));
        let readings = outcome.as_ref().map(|_| &world.readings).map_err(Error::reason);
        self.metrics.record(&world.cluster, readings, start.elapsed());
        let pace = outcome?;
        world.sessions.retain(|_, session| session.login.is_some());
        let pause = repeats.pause_after(world.written).min(self.probe_period);
        self.memory().insert(key, Memory { sessions: world.sessions, repeats });
        Ok(Next::After(match pace {
            Pace::AtOnce => pause,
            Pace::Soon => Duration::from_millis(400),
            Pace::Routine => self.probe_period,
        }))
    }

    fn forget(&self, key: &ObjectKey) {
        self.memory().remove(key);
        self.metrics.forget(key);
    }
}

/// One pass's access to one cluster.
struct Live<'a> {
    operator: &'a Operator,
    parent: Parent,
    cluster: EtcdCluster,
    read: Read,
    secrets: secrets::Secrets,
    /// The connections that were probed, by member.
    sessions: BTreeMap<String, Session>,
    written: Vec<String>,
    readings: Readings,
}

/// The objects behind the observation. Writes build on them, and so carry their revisions.
#[derive(Default)]
struct Read {
    pods: BTreeMap<String, Pod>,
    volumes: BTreeMap<String, PersistentVolumeClaim>,
    client_service: Option<Service>,
    peer_service: Option<Service>,
    join_list: Option<ConfigMap>,
    budget: Option<PodDisruptionBudget>,
}

impl Live<'_> {
    fn api<K: Kind>(&self) -> Api<K> {
        Api::namespaced(self.operator.client(), &self.parent.names.namespace)
    }
}

impl World for Live<'_> {
    type Error = kube::Error;

    async fn observe(&mut self) -> Result<Observed, kube::Error> {
        self.look().await.inspect(|seen| self.readings = Readings::of(seen))
    }

    async fn write_status(&mut self, status: &EtcdClusterStatus) -> Result<(), Refusal> {
        self.cluster.status = Some(status.clone());
        let api = self.api::<EtcdCluster>();
        self.cluster = api.replace_status(&self.parent.names.cluster, &Default::default(), &self.cluster).await?;
        Ok(())
    }

    async fn write(&mut self, write: &Write) -> Result<(), Refusal> {
        self.written.push(write.to_string());
        let outcome = self.perform(write).await;
        match &outcome {
            Ok(()) => tracing::info!("did {write}"),
            Err(refusal @ Refusal::Failed(_)) => tracing::warn!("cannot {write}: {refusal}"),
            Err(refusal) => tracing::debug!("cannot {write}: {refusal}"),
        }
        outcome
    }

    async fn publish(&mut self, Event { is_warning, reason, note }: Event) {
        let cluster = self.cluster.object_ref(&());
        if is_warning {
            self.operator.warn(&cluster, &reason, &note).await;
        } else {
            self.operator.note(&cluster, &reason, &note).await;
        }
    }
}
