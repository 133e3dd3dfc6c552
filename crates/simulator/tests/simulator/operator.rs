//! An operator process: the real stages, which the simulator can stop, freeze or deceive at every call.

use std::{
    cell::RefCell,
    collections::BTreeMap,
    pin::Pin,
    rc::Rc,
    task::{Context, Poll, Waker},
};

use cluster_operator::{
    act,
    act::{WriteError, Writer},
    objects::{EtcdCall, Write},
    observe::{Child, ClaimQuota, Credentials, Observed, PodState, PodView, SeedState},
    plan::plan,
    status::Event,
};
use quorate_core::{
    api::{Condition, EtcdClusterStatus, HibernationPhase},
    reason::{Reason, condition::READY},
};
use rand::RngExt;

use super::model::Model;

/// One reconcile in progress. Dropping it is a crash.
pub struct Reconcile(pub Pin<Box<dyn Future<Output = ()>>>);

impl Reconcile {
    /// `unreliable` adds stale reads, and calls that fail before or after they take effect.
    pub fn start(model: &Rc<RefCell<Model>>, name: u32, unreliable: bool) -> Self {
        let mut link = Link::new(model, name, unreliable);
        Self(Box::pin(async move {
            let (observed, checks) = (link.observe().await, link.model.borrow().checks);
            let plan = plan(&observed, checks);
            let outcome = act::apply(&mut link, &observed, plan, checks).await;
            let mut model = link.model.borrow_mut();
            let is_up_to_date =
                link.version == model.cluster.metadata.resource_version && link.surprises == model.surprises;
            if outcome.is_ok() && is_up_to_date && !link.had_quorum {
                model.judge_outage();
            }
        }))
    }

    /// Makes the next call, and returns whether the reconcile is over.
    pub fn step(&mut self) -> bool {
        self.0.as_mut().poll(&mut Context::from_waker(Waker::noop())).is_ready()
    }
}

/// What a reconcile would see now.
pub fn observe(model: &Rc<RefCell<Model>>) -> Observed {
    let mut link = Link::new(model, 0, false);
    let mut looking = std::pin::pin!(link.observe());
    loop {
        if let Poll::Ready(observed) = looking.as_mut().poll(&mut Context::from_waker(Waker::noop())) {
            return observed;
        }
    }
}

/// Where a reconcile can be stopped.
pub async fn next_step() {
    let mut waited = false;
    std::future::poll_fn(|_| if std::mem::replace(&mut waited, true) { Poll::Ready(()) } else { Poll::Pending }).await;
}

struct Link {
    model: Rc<RefCell<Model>>,
    name: u32,
    unreliable: bool,
    /// The EtcdCluster's resourceVersion, as read or last written.
    version: Option<String>,
    /// As they were when the reconcile began.
    surprises: u64,
    had_quorum: bool,
    /// As it was when the reconcile logged in.
    logins_ended: u64,
    /// Whether the status that it wrote has the members stop.
    hibernates: bool,
}

impl Link {
    fn new(model: &Rc<RefCell<Model>>, name: u32, unreliable: bool) -> Self {
        let model = Rc::clone(model);
        Self {
            model,
            name,
            unreliable,
            version: None,
            surprises: 0,
            had_quorum: false,
            logins_ended: 0,
            hibernates: false,
        }
    }

    async fn call<T>(&mut self, call: impl FnOnce(&mut Self, &mut Model) -> T) -> T {
        next_step().await;
        let model = Rc::clone(&self.model);
        call(self, &mut model.borrow_mut())
    }

    fn mishap(&self, model: &mut Model) -> bool {
        self.unreliable && model.chance(0.04)
    }

    async fn change(
        &mut self,
        what: impl Fn() -> String,
        change: impl FnOnce(&mut Self, &mut Model, bool) -> Result<(), WriteError>,
    ) -> Result<(), WriteError> {
        self.call(|link, model| {
            let (name, timeout) = (link.name, Err(WriteError::Failed("timeout".into())));
            model.writes += 1;
            if link.mishap(model) {
                model.log(|| format!("  operator {name}: {}: request lost", what()));
                return timeout;
            }
            model.log(|| format!("  operator {name}: {}", what()));
            let is_informed = link.surprises == model.surprises;
            let outcome = change(link, model, is_informed);
            if let Err(refusal) = &outcome {
                model.log(|| format!("    refused: {refusal}"));
            } else if link.mishap(model) {
                model.log(|| "    reply lost".into());
                return timeout;
            }
            outcome
        })
        .await
    }

    async fn observe(&mut self) -> Observed {
        let cluster = self.call(|link, model| {
            let cluster = if link.mishap(model) { model.stale_cluster.clone() } else { model.cluster.clone() };
            (link.version, link.surprises) = (cluster.metadata.resource_version.clone(), model.surprises);
            link.had_quorum = model.has_quorum();
            (cluster, model.now())
        });
        let (cluster, now) = cluster.await;
        let pods = self.call(|_, model| pod_views(model)).await;
        let observed = self.call(|_, model| Observed {
            now,
            entropy: model.random.random(),
            cluster,
            secret_problem: None,
            no_access: None,
            given_certificates: model.maintenance.given.clone(),
            keyring: model.maintenance.keyring.clone(),
            client_secret: match model.maintenance.client_secret.clone() {
                Child::Present { object, value, .. } => {
                    Child::Present { object, value: (), intact: value == model.to_publish(), terminating: false }
                }
                _ => Child::Missing,
            },
            wanted_password: model.maintenance.wanted_password,
            auth_secret: model.maintenance.auth_secret.clone(),
            running_backups: Some(
                model.maintenance.running_backups.iter().map(|member| (*member, "hourly".into())).collect(),
            ),
            credentials: Credentials { token_key: model.token_key.clone(), ..Credentials::default() },
            source: None,
            backups: Some(model.schedule.iter().map(|schedule| schedule.view.clone()).collect()),
            load_balancer: Vec::new(),
            operator_namespace: "operators".into(),
            backup_operators: Some(Default::default()),
            network_policy: model.network_policy.clone(),
            zones: model.zones.clone(),
            claim_quotas: Some(Vec::from_iter(model.claim_limit.map(|limit| ClaimQuota {
                name: "claims".into(),
                class: None,
                counts_bytes: false,
                left: limit.saturating_sub(model.volumes.len()) as u64,
            }))),
            pods,
            volumes: views(&model.volumes, |volume| &volume.view),
            image_checks: model.image_checks.clone(),
            probes: Default::default(),
            positions: Default::default(),
            client_service: model.services[0].clone(),
            peer_service: model.services[1].clone(),
            join_list: model.join_list.clone(),
            budget: model.budget.clone(),
            offers: Some(model.offers.clone()),
            finished_restores: model.finished_restores.clone(),
            survivor_restores: Some(model.survivor_restores.clone()),
        });
        let observed = observed.await;
        let probed = self.call(|link, model| {
            link.logins_ended = model.maintenance.logins_ended;
            let has_expired = observed.keyring.value().is_some_and(|ring| ring.expires <= model.now());
            let no_access = has_expired.then(|| Reason::SecretProblem.because("A certificate has expired."));
            let probes = if has_expired { Default::default() } else { model.probes(&observed.pods) };
            Observed {
                source: model.observe_source(&observed.cluster),
                positions: model.positions(&probes, &observed.pods),
                probes,
                no_access,
                ..observed
            }
        });
        probed.await
    }
}

impl Writer for Link {
    async fn write_status(&mut self, status: &EtcdClusterStatus) -> Result<(), WriteError> {
        let store = |link: &mut Self, model: &mut Model, is_informed| {
            if link.version != model.cluster.metadata.resource_version {
                return Err(WriteError::Stale);
            }
            model.judge_status(status, is_informed);
            model.store_status(status);
            link.hibernates = status.hibernation_phase() == Some(HibernationPhase::Stopped);
            link.version.clone_from(&model.cluster.metadata.resource_version);
            Ok(())
        };
        self.change(|| summary(status), store).await
    }

    async fn write(&mut self, write: &Write) -> Result<(), WriteError> {
        // The worst moment for a drain is too short to be hit by chance.
        if self.unreliable && matches!(write, Write::EvictPod(_) | Write::DeletePod(_) | Write::KillPod(_)) {
            self.model.borrow_mut().racing_drain();
        }
        let perform = |link: &mut Self, model: &mut Model, is_informed: bool| match write {
            Write::Etcd { .. } if link.logins_ended != model.maintenance.logins_ended => {
                Err(WriteError::Failed("invalid token".into()))
            }
            Write::Finalizer(_) if link.version != model.cluster.metadata.resource_version => Err(WriteError::Stale),
            Write::DeletePod(pod) if link.hibernates => model.judge_hibernation(&pod.name, write, is_informed),
            // etcd has no precondition for it. Landing late, it blocks one member once more, and loses nothing.
            Write::Etcd { call: EtcdCall::Defragment, .. }
                if link.version != model.cluster.metadata.resource_version =>
            {
                model.surprises += 1;
                model.judge_write(write, false, false)
            }
            _ => model.judge_write(write, is_informed, link.version == model.cluster.metadata.resource_version),
        };
        self.change(|| write.to_string(), perform).await
    }

    async fn publish(&mut self, _: Event) {}
}

/// Cheaper than `collect`, which would first sort them.
fn pod_views(model: &Model) -> BTreeMap<String, PodView> {
    let mut pods = views(&model.pods, |pod| &pod.view);
    for (name, pod) in &mut pods {
        let has_finished = matches!((&pod.seed, &pod.state), (Some(SeedState::Done(_)), PodState::Finished));
        pod.is_on_lost_node = has_finished && !model.is_alive(&model.pods[name]);
    }
    pods
}

fn views<T, V: Clone>(objects: &BTreeMap<String, T>, view: impl Fn(&T) -> &V) -> BTreeMap<String, V> {
    let mut views = BTreeMap::new();
    views.extend(objects.iter().map(|(name, object)| (name.clone(), view(object).clone())));
    views
}

pub fn summary(status: &EtcdClusterStatus) -> String {
    let members = status.members.details.iter().map(|member| {
        let health = if member.healthy { "" } else { " down" };
        format!("{} {:?} {}{health}", member.name, member.state, member.settings)
    });
    let ready = Condition::find(&status.conditions, READY).cloned().unwrap_or_default();
    format!("status [{}] {}: {}", members.collect::<Vec<_>>().join(", "), ready.reason, ready.message)
}
