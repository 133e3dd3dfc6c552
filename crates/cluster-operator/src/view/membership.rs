//! Brings the members' records in line with what etcd and the pods show.

use quorate_core::api::{Departure, JoinPhase, MemberRole, MemberState, MemberStatus};

use super::{
    checks::Check,
    cluster::{Cluster, Member},
    source,
};
use crate::{
    observe::{AlarmKind, Answer, EtcdMember, PodView, Quorum, VolumeView},
    resources::VolumeState,
};

pub(super) fn follow_etcd(cluster: &mut Cluster) {
    if let Some((answer, quorum)) = find_quorum(cluster) {
        let has_dropped = !cluster.checks.passes(Check::RevisionNeverDrops, quorum.revision >= cluster.status.revision);
        cluster.quorum = Some(quorum);
        (cluster.status.cluster_id, cluster.status.bootstrap_token) = (Some(answer.cluster_id), None);
        // It stays set, because clients with open connections could push the revision past the old one again.
        cluster.status.revision_dropped |= has_dropped;
        if !cluster.status.revision_dropped {
            follow_member_list(cluster, &quorum.members);
        }
    } else {
        learn_from_last_known_list(cluster);
        take_back_late_volumes(cluster);
    }
    source::follow(cluster);
    cluster.status.members.details = cluster.members().map(with_health).collect();
    note_failures(cluster);
    note_proven_settings(cluster);
    cluster.status.corruption_explained &= cluster.quorum.is_none() || cluster.has_alarm(AlarmKind::Corrupt);
}

/// A pod's address may have passed to another etcd, so an answer counts only if it lists itself at our member's URL.
fn find_quorum<'a>(cluster: &Cluster<'a>) -> Option<(&'a Answer, &'a Quorum)> {
    let answers = cluster.members().filter(|member| !member.is_copy()).filter_map(|member| {
        let answer = cluster.observed.probes.get(&member.name)?.as_ref().ok()?;
        let quorum = answer.quorum.as_ref().ok()?;
        let is_our_cluster = cluster.status.cluster_id.is_none_or(|id| id == answer.cluster_id);
        (lists_itself(answer, &quorum.members, &member) && is_our_cluster).then_some((answer, quorum))
    });
    answers.chain(source::quorums(cluster)).max_by_key(|(answer, quorum)| (quorum.revision, answer.applied_index))
}

fn lists_itself(answer: &Answer, list: &[EtcdMember], member: &MemberStatus) -> bool {
    list.iter().any(|listed| listed.id == answer.member_id && is_entry_of(listed, member))
}

/// Also by ID, because `etcdctl member update` can change the URL. The DNS domain is left out, because it is only a
/// guess for an adopted member that has no pod.
fn is_entry_of(listed: &EtcdMember, member: &MemberStatus) -> bool {
    let up_to_domain = |url| str::rsplit_once(url, ".svc").map_or(url, |(start, _)| start);
    Some(listed.id) == member.id || up_to_domain(&listed.peer_url) == up_to_domain(&member.peer_url)
}

fn follow_member_list(cluster: &mut Cluster, list: &[EtcdMember]) {
    list.iter().for_each(|listed| record_if_unknown(cluster, listed));
    for member in &mut cluster.status.members.details {
        match list.iter().find(|listed| is_entry_of(listed, member)) {
            Some(listed) => {
                member.id = Some(listed.id);
                member.peer_url.clone_from(&listed.peer_url);
                member.started |= listed.started;
                member.state = match (member.state, listed.is_learner) {
                    (MemberState::Leaving, _) | (MemberState::Promoting, true) => member.state,
                    (_, true) => MemberState::Joining,
                    (_, false) => MemberState::Active,
                };
            }
            // It is recorded, and has not been added yet.
            None if member.state == MemberState::Joining && member.id.is_none() => {}
            None => {
                (member.id, member.state) = (None, MemberState::Leaving);
                member.departure.get_or_insert(Departure::RemovedByOthers);
            }
        }
    }
}

/// etcd can list a member of ours that has no record after a late call of an earlier lease holder, or a lost status.
fn record_if_unknown(cluster: &mut Cluster, listed: &EtcdMember) {
    if cluster.members().any(|member| is_entry_of(listed, &member)) {
        return;
    }
    let Some(name) = cluster.names.member_at(&listed.peer_url).filter(|name| cluster.member(name).is_none()) else {
        return;
    };
    let record = MemberStatus {
        name: name.to_owned(),
        peer_url: listed.peer_url.clone(),
        has_volume: cluster.observed.pods.get(name).is_none_or(|pod| pod.has_volume),
        started: !listed.is_learner,
        settings: cluster.last_good_settings().map(|settings| settings.hash.clone()).unwrap_or_default(),
        state: if listed.is_learner { MemberState::Leaving } else { MemberState::Active },
        departure: listed.is_learner.then_some(Departure::Abandoned),
        ..MemberStatus::default()
    };
    cluster.status.members.details.push(record);
}

/// For a cluster that is adopted without quorum. A running member's own list may be old, so it only adds members.
fn learn_from_last_known_list(cluster: &mut Cluster) {
    let observed = cluster.observed;
    let answers = cluster.members().filter_map(|member| {
        let answer = observed.probes.get(&member.name)?.as_ref().ok()?;
        lists_itself(answer, &answer.last_known, &member).then_some(answer)
    });
    let best = answers.max_by_key(|answer| answer.applied_index);
    let Some(answer) = best.filter(|_| cluster.status.cluster_id.is_none()) else { return };
    cluster.status.cluster_id = Some(answer.cluster_id);
    for listed in &answer.last_known {
        record_if_unknown(cluster, listed);
        if let Some(member) = cluster.status.members.details.iter_mut().find(|member| is_entry_of(listed, member)) {
            member.id = Some(listed.id);
        }
    }
}

/// Claims may be labelled, or put back from a backup, one by one, and quorum may need the later ones.
fn take_back_late_volumes(cluster: &mut Cluster) {
    let Some(cluster_id) = cluster.status.cluster_id.filter(|_| cluster.join_phase() != Some(JoinPhase::Left)) else {
        return;
    };
    let settings = cluster.last_good_settings().map(|settings| settings.hash.clone()).unwrap_or_default();
    let late = cluster.observed.volumes.values().filter(|volume| {
        let is_active = volume.record.state == Some(VolumeState::Active) && !volume.terminating;
        is_active && volume.record.cluster_id == Some(cluster_id) && cluster.is_unrecorded(&volume.object.name)
    });
    let late: Vec<_> = late.map(|volume| MemberStatus { settings: settings.clone(), ..member_on(volume) }).collect();
    cluster.status.members.details.extend(late);
}

/// The record that a volume's labels stand for.
pub(super) fn member_on(volume: &VolumeView) -> MemberStatus {
    MemberStatus {
        name: volume.object.name.clone(),
        id: volume.record.member_id,
        peer_url: volume.record.peer_url.clone(),
        version: volume.record.version.clone(),
        has_volume: true,
        started: volume.record.state == Some(VolumeState::Active),
        ..MemberStatus::default()
    }
}

fn with_health(member: Member) -> MemberStatus {
    let (cluster, pod, answer) = (member.cluster, member.live_pod(), member.answer());
    let mut record = member.record.clone();
    record.node = member.pod().and_then(|pod| pod.node.clone()).or(record.node);
    record.role = answer.map(|answer| match (answer.is_learner, answer.is_leader) {
        (true, _) => MemberRole::Learner,
        (false, true) => MemberRole::Leader,
        (false, false) => MemberRole::Follower,
    });
    let works = |answer: &Answer| answer.quorum.is_ok() || (answer.is_learner && !member.is_voter());
    record.healthy = pod.is_some() && answer.is_some_and(works) && !member.has_diverged();
    if let Some(answer) = answer {
        record.started = true;
        record.version.clone_from(&answer.version);
    }
    // An image of another minor version than the spec names does not prove the settings, however well it runs.
    let has_named_version = |hash: &str| {
        cluster.settings(hash).is_none_or(|settings| settings.value.version.minor() == record.version.minor())
    };
    if let Some(pod) =
        pod.filter(|pod| record.healthy && pod.unready_sidecar.is_none() && has_named_version(&pod.settings))
    {
        record.healthy_on = Some(pod.settings.clone());
        record.failed_on.take_if(|hash| *hash == pod.settings);
    }
    record.problem = if record.healthy { String::new() } else { cluster.join(&record).describe_problem() };
    if !record.healthy && pod.is_some() && member.has_deleted_claim() {
        record.problem.push_str(", and its volume claim has been deleted, so its data will go with the pod");
    }
    record
}

fn note_proven_settings(cluster: &mut Cluster) {
    let (status, pods) = (&mut cluster.status, &cluster.observed.pods);
    for settings in &mut status.settings {
        let mut members =
            status.members.details.iter().filter(|member| member.healthy_on.as_ref() == Some(&settings.hash));
        let is_proven = members.clone().next().is_some();
        let is_ours = |pod: &PodView| pod.inherited.is_none() && pod.settings == settings.hash;
        let run_in_our_pod = members.any(|member| member.healthy && pods.get(&member.name).is_some_and(is_ours));
        settings.presumed = !run_in_our_pod && (settings.presumed || (is_proven && !settings.proven));
        settings.proven |= is_proven;
    }
}

/// Only time in which the others had quorum counts towards a replacement, since a shared fault is not a member's own.
fn note_failures(cluster: &mut Cluster) {
    let others_have_quorum = cluster.majority_is_healthy();
    let failing_since = cluster.members().map(|member| {
        let is_failing = !member.healthy && others_have_quorum && !member.is_defragmenting();
        is_failing.then(|| member.failing_since.unwrap_or(cluster.observed.now))
    });
    for (index, since) in failing_since.collect::<Vec<_>>().into_iter().enumerate() {
        cluster.status.members.details[index].failing_since = since;
    }
}
