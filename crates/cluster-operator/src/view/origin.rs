//! Where the members of a cluster without records come from: its volumes, its pods, or, only if there are none, a
//! bootstrap or a first restore.

use std::collections::BTreeSet;

use quorate_core::{
    api::{ClusterDefaults, JoinPhase, MemberStatus},
    reason::{Finding, Reason},
};

use super::{
    adoption::{self, Adoption},
    availability::paused,
    checks::Check,
    cluster::Cluster,
    defaults, join_checks,
    membership::member_on,
    wanted::Wanted,
};
use crate::{
    names::{ROOT, label, seed_pod},
    observe::{Binding, Owner, PodView, VolumeView},
    resources::VolumeState,
};

/// What must happen before a cluster can have members.
pub enum Obstacle {
    /// Something that the operator can only wait for.
    Waiting(Finding),
    /// The members' settings name the CAs and the token key, so those come first.
    NoSecrets,
    Adoption(Adoption),
}

impl From<Finding> for Obstacle {
    fn from(finding: Finding) -> Self {
        Self::Waiting(finding)
    }
}

/// A cluster that has gone back, and is given a size again, begins anew.
pub(super) fn forget_source_once_left(cluster: &mut Cluster) {
    let is_wanted = cluster.spec().size > 0 && !cluster.is_deleted() && !cluster.has_finalizer();
    // A claim that came late is retired first, since only `status.join` shows that it is no member's.
    let is_in_use = |volume: &VolumeView| {
        !volume.terminating && matches!(volume.record.state, Some(VolumeState::Joining | VolumeState::Active))
    };
    if cluster.join_phase() == Some(JoinPhase::Left) && is_wanted && !cluster.observed.volumes.values().any(is_in_use) {
        let status = &mut cluster.status;
        (status.join, status.cluster_id, status.revision, status.auth_secret) = (None, None, 0, None);
        status.phase.clear();
    }
}

/// Leaves the cluster without members only if it is to wait for a restore, or has joined a source.
pub(super) fn find_members(cluster: &mut Cluster) -> Result<(), Obstacle> {
    let spec = cluster.spec();
    cluster.status.adopted |= adoption::is_inherited(cluster)?;
    let is_adopted = cluster.status.adopted;
    let never_starts_empty = is_adopted
        || spec.join().is_some()
        || (spec.bootstraps_from_restore() && cluster.checks.has(Check::AwaitRestore));
    let has_data = has_data(cluster, never_starts_empty);
    let defaults = if has_data || is_adopted { defaults::found(cluster) } else { ClusterDefaults::for_new(spec) };
    cluster.status.defaults = Some(defaults);
    if spec.paused {
        return Err(paused().into());
    }
    wait_for_cleanup(cluster)?;
    if spec.size == 0 && !has_data {
        return Err(Reason::Hibernated.because("spec.size is 0, so no member has been made yet.").into());
    }
    let source = spec.join().filter(|_| !has_data && !is_adopted).map(|_| join_checks::check(cluster));
    // A Secret that is wrong would fail the checks too, and is the better thing to name.
    let source = source.map(|source| match &cluster.observed.secret_problem {
        Some(problem) => Err(Reason::SecretProblem.because(format!("{problem}."))),
        None => source,
    });
    let source = source.transpose()?;
    cluster.status.defaults = source.as_ref().map(|source| source.defaults).or(cluster.status.defaults);
    let wanted = Wanted::resolve(cluster);
    // An adopted cluster may run an older etcd than any that we would start.
    if let Some(hold) = wanted.hold.clone().filter(|hold| !(is_adopted && hold.reason == Reason::VersionHeld)) {
        return Err(hold.into());
    }
    if lacks_secrets(cluster) {
        return Err(Obstacle::NoSecrets);
    }
    if let Some(adoption) = adoption::pending(cluster)? {
        return Err(Obstacle::Adoption(adoption));
    }
    cluster.status.awaiting_admission = true;
    if !cluster.checks.passes(Check::NothingBeforeBootstrap, !has_data) {
        take_back(cluster)?;
    } else if let Some(source) = source {
        let status = &mut cluster.status;
        (status.join, status.cluster_id, status.settings) = (Some(source.join), Some(source.cluster_id), Vec::new());
    } else if !never_starts_empty {
        bootstrap(cluster, &wanted);
    }
    cluster.status.awaiting_restore = cluster.status.members.details.is_empty() && !cluster.is_joined();
    Ok(())
}

fn lacks_secrets(cluster: &Cluster) -> bool {
    let (spec, credentials) = (cluster.spec(), &cluster.observed.credentials);
    let has_certificates = cluster.keyring().is_some_and(|ring| ring.client_authority == credentials.client_authority);
    (spec.uses_tls() && !has_certificates)
        || (cluster.wants_jwt() && cluster.token_key().is_none())
        || credentials.user_secrets.get(ROOT).is_some_and(|root| root.is_wanted && !root.has_password)
}

/// Retired volumes keep a cluster from starting empty, but not from waiting for a restore.
fn has_data(cluster: &Cluster, never_starts_empty: bool) -> bool {
    let is_seed = |pod: &PodView| expects_seeds(cluster) && pod.seed.is_some() && !pod.labelled;
    let is_retired = |volume: &VolumeView| never_starts_empty && volume.record.state == Some(VolumeState::Retired);
    // A late write of an earlier lease holder can make the claim or the pod of a member that has left the source.
    let (joins, volumes) = (cluster.spec().join().is_some(), &cluster.observed.volumes);
    let is_unused = |volume: &VolumeView| {
        let is_late = joins && volume.record.state == Some(VolumeState::Joining) && volume.binding == Binding::Pending;
        is_late || is_retired(volume) || is_unused_seed(cluster, volume)
    };
    let is_late = |pod: &PodView| joins && pod.has_volume && volumes.get(&pod.object.name).is_none_or(is_unused);
    !cluster.observed.pods.values().all(|pod| is_seed(pod) || is_late(pod)) || !volumes.values().all(is_unused)
}

fn expects_seeds(cluster: &Cluster) -> bool {
    cluster.status.awaiting_restore || cluster.spec().bootstraps_from_restore()
}

/// Clients reach a volume only once it is labelled active, so this one holds nothing but a copy of a backup.
fn is_unused_seed(cluster: &Cluster, volume: &VolumeView) -> bool {
    expects_seeds(cluster) && volume.is_seed && volume.record.state == Some(VolumeState::Joining)
}

fn wait_for_cleanup(cluster: &Cluster) -> Result<(), Finding> {
    let observed = cluster.observed;
    let is_live = |name: &String| observed.pods.get(name).is_some_and(|pod| pod.terminating_since.is_none());
    let is_going = |volume: &&VolumeView| {
        let is_mounted = is_live(&volume.object.name) || is_live(&seed_pod(&volume.object.name));
        volume.owner == Owner::Predecessor || (volume.terminating && !is_mounted && !is_unused_seed(cluster, volume))
    };
    let pods = observed.pods.values().filter(|pod| pod.owner == Owner::Predecessor).map(|pod| &pod.object);
    match pods.chain(observed.volumes.values().filter(is_going).map(|volume| &volume.object)).next() {
        None => Ok(()),
        Some(leftover) => Err(Reason::WaitingForCleanup.because(format!(
            "Waiting until the pod or volume claim {} of an earlier EtcdCluster of this name is gone.",
            leftover.name
        ))),
    }
}

fn bootstrap(cluster: &mut Cluster, wanted: &Wanted) {
    let names = (0..wanted.size).map(|index| cluster.new_member_name(&format!("first member {index}")));
    cluster.status.members.details = names.map(|name| wanted.new_member(cluster, name, &wanted.settings)).collect();
    cluster.status.bootstrap_token = Some(cluster.random_word("bootstrap token", 24));
}

/// Presumes that every volume and pod in use is a voter's. etcd's member list then corrects that.
fn take_back(cluster: &mut Cluster) -> Result<(), Finding> {
    let volumes = volumes_in_use(cluster)?;
    let pods = cluster.observed.pods.values().filter(|pod| pod.labelled && !pod.has_volume);
    let from_pods = pods.map(|pod| MemberStatus {
        name: pod.object.name.clone(),
        peer_url: pod.peer_url.clone(),
        version: pod.version.clone(),
        started: true,
        ..MemberStatus::default()
    });
    let mut members: Vec<_> = volumes.iter().copied().map(member_on).chain(from_pods).collect();
    members.extend(adoption::vanished_members(cluster, &members));
    if !members.iter().any(|member| member.started) {
        return Err(ambiguous(cluster, "none of them is marked active"));
    }
    let newest = members.iter().map(|member| member.version.clone()).max().unwrap_or_default();
    let mut all_settings = Vec::new();
    for member in &mut members {
        let version = [&member.version, &newest].into_iter().find(|version| !version.is_empty());
        let settings = adoption::settings_for_data(cluster, member, version)?;
        member.settings = settings.hash.clone();
        if !all_settings.contains(&settings) {
            all_settings.push(settings);
        }
    }
    let applied = volumes.iter().map(|volume| &volume.record.applied_restores).max_by_key(|applied| applied.len());
    let status = &mut cluster.status;
    (status.settings, status.members.details) = (all_settings, members);
    status.cluster_id = volumes.iter().find_map(|volume| volume.record.cluster_id);
    status.applied_restores = applied.cloned().unwrap_or_default();
    // The settings of any seed are gone from status now. If its offer stands, it is taken again.
    status.restore = None;
    Ok(())
}

fn volumes_in_use<'a>(cluster: &Cluster<'a>) -> Result<Vec<&'a VolumeView>, Finding> {
    let all = cluster.observed.volumes.values();
    // A switch marks the restored volume before it retires the old ones.
    let is_active = |volume: &&VolumeView| volume.record.state == Some(VolumeState::Active);
    let restored = all.clone().filter(|volume| is_active(volume) && volume.is_seed);
    let restored = restored.max_by_key(|volume| volume.record.revision_floor).map(|volume| &volume.record);
    let is_replaced = |volume: &VolumeView| {
        restored.is_some_and(|new| {
            new.revision_floor > volume.record.revision_floor && new.cluster_id != volume.record.cluster_id
        })
    };
    let all = all.filter(|volume| !is_replaced(volume));
    // No ID counts as another, since claims that were just adopted may be newer than those that have one.
    let ids: BTreeSet<_> = all.clone().filter(is_active).map(|volume| volume.record.cluster_id).collect();
    if ids.len() > 1 {
        return Err(ambiguous(cluster, "the active ones belong to more than one etcd cluster"));
    }
    // A learner may have been promoted, or a first member may have started, before its volume was labelled active.
    let is_joining = |volume: &VolumeView| {
        let cluster_id = volume.record.cluster_id;
        let is_of_this_cluster = cluster_id.is_none() || ids.iter().all(|id| *id == cluster_id);
        volume.record.state == Some(VolumeState::Joining) && !volume.is_seed && is_of_this_cluster
    };
    Ok(all.filter(|volume| is_active(volume) || is_joining(volume)).collect())
}

fn ambiguous(cluster: &Cluster, cause: &str) -> Finding {
    let is_seed = |volume: &&VolumeView| volume.is_seed && volume.record.state == Some(VolumeState::Joining);
    let seeds = cluster.observed.volumes.values().filter(is_seed);
    let seeds: String = seeds.map(|seed| format!(" A restore wrote to the claim {}.", seed.object.name)).collect();
    Reason::AmbiguousData.because(format!(
        "Volume claims or pods labelled {}={} exist, but {cause}. Label the claims to use with {}=active and all \
         others with retired, or delete them all to start an empty cluster.{seeds}",
        label::PART_OF,
        cluster.names.cluster,
        label::STATE
    ))
}
