//! Reads a cluster's objects afresh, with no cache between a decision and its grounds.

use std::{collections::BTreeMap, net::IpAddr};

use futures::future::join_all;
use jiff::Timestamp;
use k8s_openapi::{
    api::{
        core::v1::{ConfigMap, Node, PersistentVolumeClaim, Pod, ResourceQuota, Service},
        networking::v1::NetworkPolicy,
    },
    apimachinery::pkg::util::intstr::IntOrString,
};
use kube::{Api, Resource, ResourceExt, api::ListParams, core::DeserializeGuard};
use quorate_core::{
    api::{Condition, EtcdBackup, EtcdRestore, SwitchPhase, parse_bytes},
    controller::Kind,
    schedule::whole_second,
};

use super::{
    Live, Read, claim_quotas, inherited,
    login::Dialer,
    pod_view,
    probe::{Prober, position},
};
use crate::{
    names::{annotation, label},
    observed::{
        Answer, Binding, Child, ClaimQuota, GivenCertificates, KeyringView, Observed, Offer, Owner, PodState, PodView,
        Position, Seen, SurvivorAsk, VolumeView, old_restore,
    },
    reason::{Finding, Reason, condition::AVAILABLE},
    resources::{network_policy::clients_of, volume::read_marks},
    settings,
    tls::keyring::Keyring,
};

impl Live<'_> {
    pub(super) async fn look(&mut self) -> Result<Observed, kube::Error> {
        // First, so that a pass that stalls does not take what it read to have lasted all that time.
        let now = whole_second(Timestamp::now());
        let (read, secrets, restores, backups) = tokio::join!(
            self.read_objects(),
            self.read_secrets(),
            self.list_installed::<EtcdRestore>(),
            self.backups()
        );
        (self.read, self.secrets) = (read?, secrets?);
        let lasting = self.read.volumes.values().filter(|volume| volume.metadata.deletion_timestamp.is_none());
        self.parent.volumes = lasting.filter_map(|volume| volume.owner_ref(&())).collect();
        let pods = self.pod_views().await;
        let members = self.cluster.status.iter().flat_map(|status| &status.members.details);
        let nodes = pods.values().flat_map(|pod| &pod.node).chain(members.flat_map(|member| &member.node)).collect();
        let zones = self.zones.of(self.operator.client(), nodes).await;
        let (probes, blind) = self.probe(&pods).await;
        let uid = &self.parent.owner.uid;
        let offers: Option<Vec<_>> =
            restores.as_ref().map(|all| all.iter().filter_map(|it| Offer::of(it, uid)).collect());
        let claim_quotas = self.claim_quotas(offers.as_ref().is_some_and(|offers| !offers.is_empty())).await;
        let cluster = &self.parent.names.cluster;
        let old_restores = restores.iter().flatten().filter_map(|it| old_restore(it, cluster)).collect();
        let asks: Option<Vec<_>> = restores.map(|all| all.iter().filter_map(|it| SurvivorAsk::of(it, uid)).collect());
        let positions = self.positions(&probes, asks.as_ref().is_some_and(|asks| !asks.is_empty())).await;
        let (read, secrets, parent, (keyring, published)) = (&self.read, &self.secrets, &self.parent, self.keyring());
        let join_list = |list: &ConfigMap| list.data.clone().unwrap_or_default();
        let min_available = read.budget.as_ref().and_then(|budget| match budget.spec.as_ref()?.min_available {
            Some(IntOrString::Int(min_available)) => Some(min_available),
            _ => None,
        });
        let min_available = min_available.unwrap_or(-1);
        Ok(Observed {
            now,
            entropy: rand::random(),
            cluster: self.cluster.clone(),
            blind,
            secret_problem: secrets.problem.clone(),
            given_certificates: secrets
                .given
                .as_ref()
                .map(|it| GivenCertificates { authority: it.authority.id(), recipe: it.leaves.recipe.clone() }),
            keyring,
            published,
            wanted_password: secrets.wanted_password,
            vault: self.child(
                &secrets.vault_secret,
                |_| secrets.vault.clone(),
                |it| parent.secret(it, &parent.names.vault(), secrets.vault_files(&secrets.vault)),
            ),
            donor_password: secrets.donor_password,
            snapshotted: backups.as_ref().filter(|_| self.is_defragmenting()).map(|backups| {
                let reading = |backup: &EtcdBackup| {
                    Some((backup.status.as_ref()?.attempt.as_ref()?.member.id, backup.name_any()))
                };
                backups.iter().filter_map(reading).collect()
            }),
            operator_namespace: self.operator.namespace().to_owned(),
            backup_operators: backups.as_ref().map(|backups| {
                let installs = backups.iter().filter_map(|backup| backup.status.as_ref()?.managed_by.as_ref());
                installs.filter_map(|install| Some(install.split_once('/')?.0.to_owned())).collect()
            }),
            network_policy: self.child(&read.network_policy, clients_of, |policy| {
                parent.network_policy(policy.clone(), clients_of(&policy))
            }),
            zones,
            claim_quotas,
            pods,
            volumes: read.volumes.iter().map(|(name, volume)| (name.clone(), self.volume_view(volume))).collect(),
            trials: read.pods.values().filter_map(inherited::trial).collect(),
            probes,
            positions,
            client_service: self.child(&read.client_service, |_| (), |service| parent.client_service(service)),
            peer_service: self.child(&read.peer_service, |_| (), |service| parent.peer_service(service)),
            join_list: self.child(&read.join_list, join_list, |list| parent.join_list(list.clone(), join_list(&list))),
            budget: self.child(&read.budget, |_| min_available, |budget| parent.budget(budget, min_available)),
            offers,
            old_restores,
            survivor_asks: asks,
        })
    }

    async fn pod_views(&self) -> BTreeMap<String, PodView> {
        let mut views = BTreeMap::new();
        for (name, pod) in self.read.pods.iter().filter(|(_, pod)| !pod.labels().contains_key(label::TRIAL_FOR)) {
            let mut view = pod_view::view(pod, self.owner(pod));
            inherited::complete(&mut view, pod, &self.parent.names);
            // The scheduler's words say that a volume is pinned, but not what is the matter with its node.
            if let PodState::Unschedulable { message, stranded } = &mut view.state {
                let is_pinned =
                    message.contains("volume node affinity") || message.contains("PersistentVolume's node affinity");
                *stranded = is_pinned && self.last_node_is_lost(name).await;
            }
            views.insert(name.clone(), view);
        }
        views
    }

    /// Unknown means no, as it does for an install that has no right to read nodes.
    async fn last_node_is_lost(&self, member: &str) -> bool {
        let mut members = self.cluster.status.iter().flat_map(|status| &status.members.details);
        let Some(node) = members.find(|it| it.name == member).and_then(|it| it.node.as_ref()) else { return false };
        let is_dead = |node: Node| {
            let mut conditions = node.status.iter().flat_map(|status| status.conditions.iter().flatten());
            let is_ready = conditions.any(|condition| condition.type_ == "Ready" && condition.status == "True");
            !is_ready && node.spec.and_then(|spec| spec.unschedulable) != Some(true)
        };
        Api::<Node>::all(self.operator.client()).get_opt(node).await.is_ok_and(|node| node.is_none_or(is_dead))
    }

    async fn read_objects(&self) -> Result<Read, kube::Error> {
        let names = &self.parent.names;
        let (services, lists, budgets) = (self.api::<Service>(), self.api::<ConfigMap>(), self.api());
        let (client_name, list_name, policy_name) = (names.client_service(), names.join_list(), names.network_policy());
        let policies = self.api::<NetworkPolicy>();
        let (pods, volumes, client_service, peer_service, join_list, budget, network_policy) = tokio::try_join!(
            self.list::<Pod>(),
            self.list::<PersistentVolumeClaim>(),
            services.get_opt(&client_name),
            services.get_opt(&names.cluster),
            lists.get_opt(&list_name),
            budgets.get_opt(&names.cluster),
            policies.get_opt(&policy_name),
        )?;
        Ok(Read { pods, volumes, client_service, peer_service, join_list, budget, network_policy })
    }

    async fn list<K: Kind>(&self) -> Result<BTreeMap<String, K>, kube::Error> {
        let names = &self.parent.names;
        let mut selectors = vec![format!("{}={}", label::PART_OF, names.cluster)];
        // Before a bootstrap, anything that the cluster's Services would select counts, whoever made it.
        if self.cluster.status.as_ref().is_none_or(|status| status.members.details.is_empty()) {
            selectors.push(names.selector());
        }
        let mut found = BTreeMap::new();
        for selector in selectors {
            let list = self.api::<K>().list(&ListParams::default().labels(&selector)).await?;
            found.extend(list.into_iter().map(|object| (object.name_any(), object)));
        }
        Ok(found)
    }

    /// Only once status tells of the outage, or for a restore that asks, so that it never delays that news.
    async fn positions(
        &self,
        probes: &BTreeMap<String, Result<Answer, String>>,
        is_asked: bool,
    ) -> BTreeMap<String, Position> {
        let status = self.cluster.status.as_ref().filter(|status| status.cluster_id.is_some());
        let available = status.and_then(|status| Condition::find(&status.conditions, AVAILABLE));
        let is_wanted = is_asked || available.is_some_and(|available| !available.is_true());
        // A restore's seed has a quorum of its own.
        let is_ours = |answer: &&Answer| Some(answer.cluster_id) == status.and_then(|status| status.cluster_id);
        if !is_wanted || probes.values().flatten().filter(is_ours).any(|answer| answer.quorum.is_ok()) {
            return BTreeMap::new();
        }
        let mut asked = Vec::new();
        for (name, _) in probes.iter().filter(|(_, answer)| answer.is_err()) {
            asked.push(async move { Some((name.clone(), position(self.address(name)?).await?)) });
        }
        join_all(asked).await.into_iter().flatten().collect()
    }

    pub(super) fn address(&self, pod: &str) -> Option<IpAddr> {
        self.read.pods.get(pod)?.status.as_ref()?.pod_ip.as_ref()?.parse().ok()
    }

    fn is_defragmenting(&self) -> bool {
        self.cluster.status.as_ref().is_some_and(|status| status.defragmentation.is_some())
    }

    /// Listed only for a defragmentation, or for a NetworkPolicy that may have to admit their operator.
    async fn backups(&self) -> Option<Vec<EtcdBackup>> {
        let spec = &self.cluster.spec;
        let may_be_closed =
            spec.allow_from.is_some() || (self.cluster.defaults().network_policy && !spec.secures_clients());
        if self.is_defragmenting() || may_be_closed { self.list_installed().await } else { Some(Vec::new()) }
    }

    async fn claim_quotas(&self, has_offer: bool) -> Option<Vec<ClaimQuota>> {
        let restore = self.cluster.status.as_ref().and_then(|status| status.restore.as_ref());
        if !has_offer && restore.is_none_or(|restore| restore.phase != SwitchPhase::Seeding) {
            return Some(Vec::new());
        }
        Some(self.list_installed::<ResourceQuota>().await?.iter().flat_map(claim_quotas::of).collect())
    }

    /// The objects of another operator's kind, of which there are none if its chart is not installed.
    async fn list_installed<K: Kind>(&self) -> Option<Vec<K>> {
        match self.api::<DeserializeGuard<K>>().list(&ListParams::default()).await {
            Ok(list) => Some(list.into_iter().filter_map(|object| object.0.ok()).collect()),
            Err(kube::Error::Api(status)) if status.is_not_found() => Some(Vec::new()),
            Err(error) => {
                tracing::warn!(%error, kind = %K::kind(&()), "cannot list");
                None
            }
        }
    }

    async fn probe(
        &mut self,
        pods: &BTreeMap<String, PodView>,
    ) -> (BTreeMap<String, Result<Answer, String>>, Option<Finding>) {
        let (spec, earlier) = (&self.cluster.spec, std::mem::take(&mut self.sessions));
        let tls = self.secrets.keyring.as_ref().filter(|_| spec.secures_clients()).map(Keyring::client_tls);
        if spec.secures_clients() && tls.is_none() {
            let cause = self.secrets.problem.as_deref().unwrap_or("the operator has no client certificate");
            return (
                BTreeMap::new(),
                Some(Reason::SecretProblem.because(format!("The members cannot be asked: {cause}."))),
            );
        }
        if let Some(expired) = self
            .secrets
            .keyring
            .as_ref()
            .map(|ring| ring.view().expires)
            .filter(|it| tls.is_some() && *it <= Timestamp::now())
        {
            let message = format!(
                "A certificate in use expired at {expired}, so the members cannot be asked. With TLS.static, renew it from the same CA."
            );
            return (BTreeMap::new(), Some(Reason::SecretProblem.because(message)));
        }
        // One that is terminating counts as down whatever it says, and on a dead node would only cost the deadline.
        let running = pods.values().filter(|pod| pod.state == PodState::Running && pod.terminating_since.is_none());
        let prober = Prober {
            dialer: Dialer { names: &self.parent.names, tls, passwords: &self.secrets.passwords, earlier },
            wanted_version: spec.requested_version(),
            cluster_id: self.cluster.status.as_ref().and_then(|status| status.cluster_id),
        };
        let probes =
            prober.probe_all(running.filter_map(|pod| Some((pod, self.address(&pod.seen.name)?))).collect()).await;
        self.sessions = probes.sessions;
        let is_shut_out = probes.refused && !probes.answers.values().flatten().any(|answer| answer.quorum.is_ok());
        let advice = "etcd's authentication is on, and the operator has no password for root that works. Nothing is \
                      restarted. Name a Secret with the key `password` in spec.auth.rootSecret.";
        (probes.answers, is_shut_out.then(|| Reason::CredentialsNeeded.because(advice)))
    }

    /// A Secret of ours that cannot be read is left alone, as somebody else's is.
    fn keyring(&self) -> (Child<KeyringView>, Child<()>) {
        let (secrets, parent) = (&self.secrets, &self.parent);
        let Some(ring) = &secrets.keyring else {
            return (if secrets.keyring_secret.is_some() { Child::Foreign } else { Child::Missing }, Child::Missing);
        };
        (
            self.child(
                &secrets.keyring_secret,
                |_| ring.view(),
                |it| parent.secret(it, &parent.names.keyring(), ring.files()),
            ),
            self.child(&secrets.published, |_| (), |it| parent.secret(it, &parent.names.published(), ring.published())),
        )
    }

    fn owner(&self, object: &impl Resource) -> Owner {
        match object.owner_references().iter().find(|owner| owner.kind == self.parent.owner.kind) {
            Some(owner) if owner.uid == self.parent.owner.uid => Owner::ThisCluster,
            Some(_) => Owner::Predecessor,
            None => Owner::Nobody,
        }
    }

    fn child<K: Resource + Clone + PartialEq, T>(
        &self,
        object: &Option<K>,
        value: impl Fn(&K) -> T,
        build: impl Fn(K) -> K,
    ) -> Child<T> {
        let Some(object) = object else { return Child::Missing };
        let is_labelled = object.labels().get(label::CLUSTER) == Some(&self.parent.names.cluster);
        let is_controlled = object.owner_references().iter().any(|owner| owner.controller == Some(true));
        match self.owner(object) {
            Owner::Nobody if !is_labelled || is_controlled => Child::Foreign,
            Owner::Predecessor if !is_labelled => Child::Foreign,
            _ => Child::Present {
                seen: seen(object),
                value: value(object),
                intact: build(object.clone()) == *object,
                terminating: object.meta().deletion_timestamp.is_some(),
            },
        }
    }

    fn volume_view(&self, volume: &PersistentVolumeClaim) -> VolumeView {
        let (spec, status) = (volume.spec.as_ref(), volume.status.as_ref());
        let capacity = status.and_then(|status| status.capacity.as_ref()?.get("storage"));
        VolumeView {
            seen: seen(volume),
            owner: self.owner(volume),
            terminating: volume.metadata.deletion_timestamp.is_some(),
            binding: match status.and_then(|status| status.phase.as_deref()) {
                Some("Bound") => Binding::Bound,
                Some("Lost") => Binding::Lost,
                _ => Binding::Pending,
            },
            marks: read_marks(volume),
            is_seed: volume.annotations().contains_key(annotation::SEED),
            class: volume
                .annotations()
                .get(annotation::CLAIM_CLASS)
                .or(spec.and_then(|it| it.storage_class_name.as_ref()))
                .cloned(),
            shape: (volume.annotations().get(annotation::CLAIM_SHAPE).cloned())
                .or_else(|| spec.map(settings::shape))
                .unwrap_or_default(),
            requested_bytes: spec.and_then(settings::requested_bytes).unwrap_or_default(),
            capacity_bytes: capacity.and_then(parse_bytes).unwrap_or_default(),
        }
    }
}

pub(super) fn seen(object: &impl Resource) -> Seen {
    Seen {
        name: object.name_any(),
        uid: object.uid().unwrap_or_default(),
        version: object.resource_version().unwrap_or_default(),
    }
}
