//! Makes the calls of one observation, and puts their answers together.

use std::{collections::BTreeMap, pin::pin, time::Duration};

use jiff::Timestamp;
use k8s_openapi::{
    api::core::v1::{ConfigMap, ResourceQuota},
    apimachinery::pkg::util::intstr::IntOrString,
};
use kube::{Client, Resource, ResourceExt};
use quorate_core::{
    api::{EtcdCluster, EtcdRestore, SwitchPhase},
    reason::{Finding, Reason},
    runtime::Operator,
    schedule::whole_second,
};
use tokio::time::timeout;

use super::{
    answer::Answer,
    backups,
    claim_quotas::{self, ClaimQuota},
    credentials::{self, Credentials},
    inherited,
    login::{Dialer, Session},
    object::{Child, Owner, child},
    observed::Observed,
    pod,
    pod_view::{PodState, PodView, STOP_TIME, SeedState},
    position::Positions,
    probe::{Prober, Probes, lacks_pods},
    restores::{Offer, SurvivorRestore, finished_restore},
    secrets::{self, GivenCertificates, Secrets},
    source::{self, Asker},
    stored::{Stored, list_all},
    stranded::{is_node_lost, is_node_open, is_stranded},
    users::{self, KnownUsers, Question},
    volume,
    zones::ZoneCache,
};
use crate::{
    names::{Names, ROOT, label},
    resources::{Parent, network_policy::clients_of},
    tls::{KeyringView, keyring::Keyring},
};

/// Members with quorum answer well within this.
const SLOW_PROBE: Duration = Duration::from_millis(300);

/// What is known of a cluster before its members answer.
#[derive(Clone, Copy)]
pub struct Objects<'a> {
    pub cluster: &'a EtcdCluster,
    pub parent: &'a Parent,
    pub pods: &'a BTreeMap<String, PodView>,
    pub stored: &'a Stored,
    pub secrets: &'a Secrets,
}

/// What an observation was made from. Only `act` uses it, to build its writes.
pub struct Sources {
    pub parent: Parent,
    pub stored: Stored,
    pub secrets: Secrets,
    /// The connections that were probed, by member.
    pub sessions: BTreeMap<String, Session>,
    pub users: Option<KnownUsers>,
}

/// `sessions` and `users` are those of the last reconcile, and may still be good. `when_slow` is called if the
/// members keep it waiting.
pub async fn observe(
    operator: &Operator,
    zones: &ZoneCache,
    cluster: EtcdCluster,
    mut parent: Parent,
    sessions: BTreeMap<String, Session>,
    users: Option<KnownUsers>,
    when_slow: impl FnOnce(Objects),
) -> Result<(Observed, Sources), kube::Error> {
    // Taken first, so that a reconcile that stalls does not take what it read to have lasted all that time.
    let now = whole_second(Timestamp::now());
    let (client, names) = (&operator.client(), &parent.names);
    let (stored, secrets, restores, backups) = tokio::join!(
        Stored::read(client, names, &cluster),
        secrets::read(client, names, &cluster, source::policy(&cluster)),
        list_all::<EtcdRestore>(client, names),
        backups::list(client, names, &cluster),
    );
    let (stored, secrets) = (stored?, secrets?);
    let lasting = stored.volumes.values().filter(|volume| volume.metadata.deletion_timestamp.is_none());
    parent.volumes = lasting.filter_map(|volume| volume.owner_ref(&())).collect();

    let pods = pod_views(client, &parent, &stored).await;
    let members = cluster.status.iter().flat_map(|status| &status.members.details);
    let nodes = pods.values().flat_map(|pod| &pod.node).chain(members.flat_map(|member| &member.node)).collect();
    let zones = zones.of(client.clone(), nodes).await;
    let asker = Asker { names, secrets: &secrets, earlier: &sessions };
    let objects = Objects { cluster: &cluster, parent: &parent, pods: &pods, stored: &stored, secrets: &secrets };
    let uid = &parent.owner.uid;
    let survivor_restores: Option<Vec<_>> =
        restores.as_ref().map(|all| all.iter().filter_map(|restore| SurvivorRestore::of(restore, uid)).collect());
    let wants_survivor = survivor_restores.as_ref().is_some_and(|all| !all.is_empty());
    let positions = Positions::ask(&cluster, &stored, wants_survivor);
    let probing = async {
        let mut probing = pin!(probe(objects, &sessions));
        if let Ok(probes) = timeout(SLOW_PROBE, &mut probing).await {
            return probes;
        }
        when_slow(objects);
        probing.await
    };
    let ((mut probes, no_access), source) = tokio::join!(probing, asker.observe(client, &cluster));
    let (source, source_sessions) = source.unzip();
    probes.sessions.extend(source_sessions.into_iter().flatten());
    let users = etcd_users(&cluster, &stored, &secrets, &probes, users).await;
    let etcd_users = users.clone().map(|known| Ok(known?.users));
    let offers: Option<Vec<_>> =
        restores.as_ref().map(|all| all.iter().filter_map(|restore| Offer::of(restore, uid)).collect());
    let claim_quotas = claim_quotas(client, names, &cluster, offers.as_ref().is_some_and(|all| !all.is_empty())).await;
    let positions = positions.of_silent(&cluster, &probes.answers).await;

    let (keyring, client_secret) = keyring(&parent, &secrets);
    let entries = |list: &ConfigMap| list.data.clone().unwrap_or_default();
    let min_available = match stored.budget.as_ref().and_then(|budget| budget.spec.as_ref()?.min_available.as_ref()) {
        Some(IntOrString::Int(min_available)) => *min_available,
        _ => -1,
    };
    let volumes = stored.volumes.iter().map(|(name, claim)| (name.clone(), volume::view(claim, &parent)));
    let observed = Observed {
        now,
        entropy: rand::random(),
        no_access,
        secret_problem: secrets.problem.clone(),
        given_certificates: (secrets.given.as_ref()).map(|given| GivenCertificates {
            authority: given.authority.id(),
            peer_authority: given.authority.peer_id(),
            made_from: given.leaves.made_from.clone(),
        }),
        keyring,
        client_secret,
        wanted_password: secrets.wanted_password,
        auth_secret: child(
            &parent,
            &secrets.auth_secret,
            |_| secrets.root.clone(),
            |secret| parent.secret(secret, &names.auth_secret(), secrets.auth_files(&secrets.root)),
        ),
        credentials: Credentials { etcd_users, ..credentials::of(&parent, &cluster, &secrets) },
        source,
        backups: backups.as_ref().map(|all| backups::views(all, &cluster)),
        load_balancer: load_balancer(&stored),
        running_backups: backups.as_ref().and_then(|all| backups::reading(all, &cluster)),
        operator_namespace: operator.namespace().to_owned(),
        backup_operators: (backups.as_ref())
            .filter(|_| restores.is_some() || stored.network_policy.is_none())
            .map(|all| backups::operator_namespaces(all, restores.as_deref().unwrap_or_default())),
        network_policy: child(&parent, &stored.network_policy, clients_of, |policy| {
            parent.network_policy(policy.clone(), clients_of(&policy), operator.namespace())
        }),
        zones,
        claim_quotas,
        pods,
        volumes: volumes.collect(),
        image_checks: stored.pods.values().filter_map(inherited::image_check).collect(),
        probes: probes.answers,
        positions,
        client_service: child(&parent, &stored.client_service, |_| (), |service| parent.client_service(service)),
        peer_service: child(&parent, &stored.peer_service, |_| (), |service| parent.peer_service(service)),
        join_list: child(&parent, &stored.join_list, entries, |list| parent.join_list(list.clone(), entries(&list))),
        budget: child(&parent, &stored.budget, |_| min_available, |budget| parent.budget(budget, min_available)),
        offers,
        finished_restores: (restores.iter().flatten())
            .filter_map(|restore| finished_restore(restore, &cluster))
            .collect(),
        survivor_restores,
        cluster,
    };
    Ok((observed, Sources { parent, stored, secrets, sessions: probes.sessions, users: users.and_then(Result::ok) }))
}

async fn pod_views(client: &Client, parent: &Parent, stored: &Stored) -> BTreeMap<String, PodView> {
    let mut views = BTreeMap::new();
    for (name, pod) in stored.pods.iter().filter(|(_, pod)| !pod.labels().contains_key(label::IMAGE_CHECK_FOR)) {
        let mut view = pod::view(pod, Owner::of(pod, parent));
        inherited::complete(&mut view, pod, &parent.names);
        if let PodState::Unschedulable { stranded, .. } = &mut view.state
            && let Some(claim) = pod::claim(pod).and_then(|claim| stored.volumes.get(claim))
        {
            *stranded = is_stranded(client, claim).await;
        }
        if let (Some(SeedState::Done(_)), PodState::Finished, Some(node)) = (&view.seed, &view.state, &view.node) {
            view.is_on_lost_node = is_node_lost(client, node).await;
        }
        if let Some(node) = view.node.as_ref().filter(|_| view.is_backed_off && view.gate_open) {
            view.is_on_open_node = is_node_open(client, node).await;
        }
        views.insert(name.clone(), view);
    }
    views
}

/// Also returns why the members could not be asked, if that is for want of credentials.
async fn probe(
    Objects { cluster, parent: Parent { names, .. }, pods, stored, secrets }: Objects<'_>,
    earlier: &BTreeMap<String, Session>,
) -> (Probes, Option<Finding>) {
    let keyring = secrets.keyring.as_ref().filter(|_| cluster.spec.secures_clients());
    if cluster.spec.secures_clients() && keyring.is_none() {
        let cause = secrets.problem.as_deref().unwrap_or("the operator has no client certificate");
        return (
            Probes::default(),
            Some(Reason::SecretProblem.because(format!("The members cannot be asked: {cause}."))),
        );
    }
    if let Some(expired) = keyring.map(|ring| ring.view().expires).filter(|expires| *expires <= Timestamp::now()) {
        let message = format!(
            "A certificate in use expired at {expired}, so the members cannot be asked. With TLS.static, renew it \
             from the same CA."
        );
        return (Probes::default(), Some(Reason::SecretProblem.because(message)));
    }
    // A terminating pod counts as down whatever it says, and on a dead node asking it would only cost the deadline.
    let running = pods.values().filter(|pod| pod.state == PodState::Running && pod.terminating_since.is_none());
    // One that is stuck may still vote, and gets no successor.
    let stays = |pod: &PodView| pod.terminating_since.is_none_or(|since| since < Timestamp::now() - STOP_TIME);
    let prober = Prober {
        dialer: Dialer { names, tls: keyring.map(Keyring::client_tls), passwords: &secrets.passwords, earlier },
        wanted_version: cluster.spec.requested_version(),
        cluster_id: cluster.status.as_ref().and_then(|status| status.cluster_id),
        seed: (cluster.status.as_ref().and_then(|status| status.restore.as_ref()))
            .filter(|restore| restore.phase == SwitchPhase::Seeding)
            .map(|restore| restore.member.clone()),
        down: (cluster.status.iter().flat_map(|status| &status.members.details))
            .filter(|member| !member.healthy)
            .map(|member| member.name.as_str())
            .collect(),
        lacks_pods: lacks_pods(cluster, |name| pods.get(name).is_some_and(stays)),
    };
    let probes =
        prober.probe_all(running.filter_map(|pod| Some((pod, stored.address(&pod.object.name)?))).collect()).await;
    let is_shut_out = probes.refused && !probes.answers.values().flatten().any(|answer| answer.quorum.is_ok());
    (probes, is_shut_out.then(|| credentials_needed(cluster, names, secrets)))
}

fn credentials_needed(cluster: &EtcdCluster, names: &Names, secrets: &Secrets) -> Finding {
    let no_password = "etcd's authentication is on, and the operator has no password for root that works.";
    let message = match (&cluster.spec.auth, secrets.wanted_password, &secrets.problem) {
        (Some(auth), Some(_), _) => format!(
            "etcd refuses root's password in the Secret {:?}, as it does after a change by hand. Put the current \
             password there, under the key `password`.",
            auth.root_secret.clone().unwrap_or_else(|| names.user_secret(ROOT))
        ),
        (Some(_), None, Some(problem)) => format!("{no_password} {problem}."),
        _ => format!("{no_password} Name a Secret with the key `password` in spec.auth.rootSecret."),
    };
    Reason::CredentialsNeeded.because(format!("{message} Nothing is restarted."))
}

fn load_balancer(stored: &Stored) -> Vec<String> {
    let status = stored.client_service.as_ref().and_then(|service| service.status.as_ref()?.load_balancer.as_ref());
    let points = status.into_iter().flat_map(|status| status.ingress.iter().flatten());
    points.flat_map(|point| point.ip.iter().chain(&point.hostname)).cloned().collect()
}

/// `None` unless a member of this cluster has let root in.
async fn etcd_users(
    cluster: &EtcdCluster,
    stored: &Stored,
    secrets: &Secrets,
    probes: &Probes,
    earlier: Option<KnownUsers>,
) -> Option<Result<KnownUsers, String>> {
    let cluster_id = cluster.status.as_ref()?.cluster_id.filter(|_| !cluster.is_joined())?;
    let is_fit = |answer: &Answer| answer.cluster_id == cluster_id && answer.login.is_some() && answer.quorum.is_ok();
    let (name, _) = probes.answers.iter().find(|(_, answer)| answer.as_ref().is_ok_and(is_fit))?;
    let declared =
        cluster.spec.users().iter().map(|user| {
            (user.name.clone(), secrets.users.get(&user.name).and_then(|secret| secret.published().cloned()))
        });
    let question = Question { cluster_id, declared: declared.collect() };
    Some(users::read(probes.sessions.get(name)?.client.clone(), stored.address(name)?, question, earlier).await)
}

async fn claim_quotas(
    client: &Client,
    names: &Names,
    cluster: &EtcdCluster,
    has_offer: bool,
) -> Option<Vec<ClaimQuota>> {
    let restore = cluster.status.as_ref().and_then(|status| status.restore.as_ref());
    if !has_offer && restore.is_none_or(|restore| restore.phase != SwitchPhase::Seeding) {
        return Some(Vec::new());
    }
    Some(list_all::<ResourceQuota>(client, names).await?.iter().flat_map(claim_quotas::of).collect())
}

/// The keyring, and the Secret for clients that is made from it. One that cannot be read counts as somebody else's.
fn keyring(parent: &Parent, secrets: &Secrets) -> (Child<KeyringView>, Child<()>) {
    let Some(ring) = &secrets.keyring else {
        return (if secrets.keyring_secret.is_some() { Child::Foreign } else { Child::Missing }, Child::Missing);
    };
    let names = &parent.names;
    (
        child(
            parent,
            &secrets.keyring_secret,
            |_| ring.view(),
            |secret| parent.secret(secret, &names.keyring(), ring.files()),
        ),
        child(
            parent,
            &secrets.client_secret,
            |_| (),
            |secret| parent.secret(secret, &names.client_secret(), ring.client_secret()),
        ),
    )
}
