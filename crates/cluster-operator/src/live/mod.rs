//! The real world: Kubernetes and etcd.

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
use kube::{Api, Resource, ResourceExt, api::PartialObjectMeta, core::DeserializeGuard};
use quorate_core::{
    api::{EtcdCluster, EtcdClusterStatus, EtcdRestore},
    controller::{self, Kind, Next, ObjectKey, Reconciler},
    runtime::Operator,
};
use tokio_util::task::AbortOnDropHandle;
use tracing::Instrument;

use crate::{
    metrics::{self, Readings},
    names::{METRICS_PORT, Names, label},
    observed::Observed,
    pass::{self, Pace, World},
    plan::{self, Event},
    reason::condition,
    resources::Parent,
    write::{Refusal, Write},
};

mod act;
pub mod calls;
mod claim_quotas;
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
mod vigil;
mod zones;

use login::{SESSION_LIFE, Session};
use repeats::Repeats;
use zones::ZoneCache;

/// No call in a pass lacks a deadline. This bounds their sum, so that status cannot go stale behind one.
const PASS_DEADLINE: Duration = Duration::from_secs(60);
/// Settled clusters take turns at one pass in this time, so their load on the API does not grow with their number.
const ROUTINE_SPACING: Duration = Duration::from_millis(250);

pub async fn run(operator: Operator, probe_period: Duration, metrics: metrics::Term) {
    let restores = controller::changes(&operator, "", |restore: &DeserializeGuard<EtcdRestore>| {
        let restore = restore.0.as_ref().ok()?;
        Some(ObjectKey { namespace: restore.namespace()?, name: restore.spec.cluster_name()?.to_owned() })
    });
    let (doubt, doubts) = mpsc::unbounded();
    let triggers = stream::select_all([
        children::<Pod>(&operator),
        children::<PersistentVolumeClaim>(&operator),
        children::<Service>(&operator),
        children::<ConfigMap>(&operator),
        children::<PodDisruptionBudget>(&operator),
        children::<NetworkPolicy>(&operator),
        restores,
        doubts.boxed(),
    ]);
    let (memory, zones) = Default::default();
    let clusters = Clusters { operator: operator.clone(), probe_period, metrics, doubt, memory, zones };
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
    /// Calls for a pass before its time.
    doubt: mpsc::UnboundedSender<ObjectKey>,
    memory: Mutex<HashMap<ObjectKey, Memory>>,
    zones: ZoneCache,
}

/// Only saves work: losing it costs one login a member, and a few writes.
#[derive(Default)]
struct Memory {
    sessions: BTreeMap<String, Session>,
    repeats: Repeats,
    vigil: Option<AbortOnDropHandle<()>>,
    /// Whether an event has said that status cannot be written.
    has_warned: bool,
}

impl Clusters {
    fn memory(&self) -> MutexGuard<'_, HashMap<ObjectKey, Memory>> {
        self.memory.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn longest_rest(&self) -> Duration {
        let clusters = u32::try_from(self.memory().len()).unwrap_or(u32::MAX);
        (ROUTINE_SPACING * clusters).max(self.probe_period * 2)
    }

    fn keep_vigil(&self, key: ObjectKey, world: &Live) -> AbortOnDropHandle<()> {
        let addresses = world.sessions.keys().filter_map(|member| world.address(member));
        let members = addresses.map(|address| SocketAddr::new(address, METRICS_PORT)).collect();
        let (period, doubt) = (self.probe_period, self.doubt.clone());
        let vigil = async move {
            let cause = vigil::keep(members, period).await;
            tracing::debug!(%cause, "a member is in doubt");
            let _term_is_over = doubt.unbounded_send(key);
        };
        AbortOnDropHandle::new(tokio::spawn(vigil.in_current_span()))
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
    /// A pass holds a connection to each member, and a new term has a pass to make for every cluster.
    const MOST_PASSES: usize = 64;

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
        let Memory { sessions, mut repeats, vigil, has_warned } = self.memory().remove(&key).unwrap_or_default();
        drop(vigil);
        let (parent, read, secrets) =
            (Parent { names, owner, volumes: Vec::new() }, Read::default(), Default::default());
        let mut world = Live {
            operator: &self.operator,
            zones: &self.zones,
            parent,
            cluster,
            read,
            secrets,
            sessions,
            written: Vec::new(),
            readings: Readings::default(),
            rest: self.longest_rest(),
        };
        let start = Instant::now();
        let outcome = tokio::time::timeout(PASS_DEADLINE, pass::pass(&mut world)).await;
        let outcome = outcome.map_or(Err(Error::Deadline), |outcome| Ok(outcome?));
        let unwritten = match &outcome {
            Err(Error::Pass(error @ pass::Error::Status(_))) => Some(error),
            _ => None,
        };
        // The status that could not be written is still the truth, and the metrics are then the only place for it.
        let readings = (outcome.is_ok() || unwritten.is_some()).then_some(&world.readings);
        self.metrics.record(&world.cluster, readings, outcome.as_ref().err().map(Error::reason), start.elapsed());
        if let Some(error) = unwritten {
            if !has_warned {
                let note = format!("Status is out of date, and nothing is repaired, until this is mended: {error}");
                self.operator.warn(&world.cluster.object_ref(&()), "StatusNotWritten", &note).await;
            }
            self.memory().insert(key.clone(), Memory { has_warned: true, ..Memory::default() });
        }
        let pace = outcome?;
        let rests = pace == Pace::Routine && world.rest > self.probe_period;
        let vigil = rests.then(|| self.keep_vigil(key.clone(), &world));
        world.sessions.retain(|_, session| session.login.is_some() && world.rest < SESSION_LIFE / 2);
        let pause = repeats.pause_after(world.written).min(self.probe_period);
        self.memory().insert(key, Memory { sessions: world.sessions, repeats, vigil, has_warned: false });
        Ok(Next::After(match pace {
            Pace::AtOnce => pause,
            Pace::Soon => Duration::from_millis(400),
            Pace::Routine => world.rest.max(self.probe_period),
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
    zones: &'a ZoneCache,
    parent: Parent,
    cluster: EtcdCluster,
    read: Read,
    secrets: secrets::Secrets,
    /// The connections that were probed, by member.
    sessions: BTreeMap<String, Session>,
    written: Vec<String>,
    readings: Readings,
    /// How long the cluster may go without a pass. The observation can only shorten it.
    rest: Duration,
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
    network_policy: Option<NetworkPolicy>,
}

impl Live<'_> {
    fn api<K: Kind>(&self) -> Api<K> {
        Api::namespaced(self.operator.client(), &self.parent.names.namespace)
    }
}

impl World for Live<'_> {
    type Error = kube::Error;

    async fn observe(&mut self) -> Result<Observed, kube::Error> {
        let seen = self.look().await?;
        (self.readings, self.rest) = (Readings::of(&seen), plan::rest(&seen, self.rest));
        Ok(seen)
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
