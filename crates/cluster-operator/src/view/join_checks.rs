//! What must hold of a source before the first change to it.

use quorate_core::{
    api::{ClusterDefaults, ClusterId, EtcdVersion, JoinStatus},
    reason::{Finding, Reason},
};

use super::{checks::Check, cluster::Cluster, source, upgrade_path::unfit};
use crate::observe::{Answer, Child, Quorum, Source, client_url};

const OTHER_WAY: &str = "Where no join can work, back the source up and restore that: see docs/move-in.md";

pub(super) struct Checked {
    pub cluster_id: ClusterId,
    pub join: JoinStatus,
    pub defaults: ClusterDefaults,
}

pub(super) fn check(cluster: &Cluster) -> Result<Checked, Finding> {
    let refuse = |cause: String| Reason::JoinRefused.because(format!("{cause}. The source has not been changed."));
    let source = cluster.observed.source.as_ref().ok_or_else(|| Reason::Joining.because("Checking the source."))?;
    if let Some(problem) = own_problem(cluster).or(source.problem.clone()) {
        return Err(refuse(problem));
    }
    let listed = source.answers.values().find_map(|answer| Some((answer, answer.quorum.as_ref().ok()?)));
    let Some((first, quorum)) = listed else {
        let errors: Vec<_> = source.errors.values().map(String::as_str).collect();
        return Err(refuse(format!("No member of the source serves at its own client URL: {}", errors.join("; "))));
    };
    let version = source.answers.values().map(|answer| &answer.version).min().unwrap_or(&first.version);
    let problem = health_problem(source, first, quorum)
        .or_else(|| version_problem(cluster, source, version))
        .or_else(|| quota_problem(cluster, source))
        .or_else(|| peer_problem(cluster, source, quorum));
    if let Some(problem) = problem.filter(|_| cluster.checks.has(Check::SourceChecked)) {
        return Err(refuse(problem));
    }
    // Its clients may be anywhere, and may rely on old revisions. Simple tokens beside JWT ones can be guessed.
    let defaults = ClusterDefaults {
        network_policy: false,
        keeps_history: true,
        jwt: !source.issues_simple_tokens,
        ..cluster.defaults()
    };
    let join = source::begun(version.clone(), quorum.members.iter().map(source::record_of).collect());
    Ok(Checked { cluster_id: first.cluster_id, join, defaults })
}

fn own_problem(cluster: &Cluster) -> Option<String> {
    let (observed, names) = (cluster.observed, &cluster.names);
    let taken = [
        (observed.peer_service == Child::Foreign, "Service", names.cluster.clone()),
        (observed.client_service == Child::Foreign, "Service", names.client_service()),
        (observed.budget == Child::Foreign, "PodDisruptionBudget", names.cluster.clone()),
    ];
    if let Some((_, kind, name)) = taken.into_iter().find(|(is_taken, ..)| *is_taken) {
        return Some(format!(
            "The {kind} {name} exists, and this cluster needs that name. Give the EtcdCluster another"
        ));
    }
    (!cluster.spec().has_volumes(&cluster.defaults())).then(|| {
        "spec.ephemeral: the source's quorum would rest on members without volumes. Remove the field".to_owned()
    })
}

fn health_problem(source: &Source, first: &Answer, quorum: &Quorum) -> Option<String> {
    let sick = quorum.members.iter().find_map(|member| {
        let cause = match source.answers.get(&member.id) {
            _ if member.is_learner => format!(
                "it is a learner at {}, and etcd takes one at a time. If nothing runs there, take it out with \
                 `etcdctl member remove {}`",
                member.peer_url, member.id
            ),
            Some(answer) if answer.cluster_id != first.cluster_id => "it belongs to another etcd cluster".to_owned(),
            Some(answer) => format!("it cannot serve a linearizable read ({})", answer.quorum.as_ref().err()?),
            None => source.errors.get(&member.id).cloned().unwrap_or_else(|| "it has only just joined".to_owned()),
        };
        Some(format!("The source's member {} is not healthy: {cause}", source::record_of(member).name))
    });
    let alarm = source.answers.values().flat_map(|answer| &answer.alarms).next().map(|alarm| {
        let name = alarm.kind.name();
        format!("The source has raised the alarm {name}. Mend its cause, and clear it with `etcdctl alarm disarm`")
    });
    sick.or(alarm)
}

fn version_problem(cluster: &Cluster, source: &Source, lowest: &EtcdVersion) -> Option<String> {
    let (spec, asked) = (cluster.spec(), cluster.spec().requested_version());
    if lowest.release().is_none() || lowest.is_before(4, 16) {
        return Some(format!("The source runs etcd {lowest}, and a join needs 3.4.16 or later. {OTHER_WAY}"));
    }
    if source.answers.values().any(|answer| answer.version.minor() != lowest.minor() || answer.downgrading) {
        return Some("The source is in the middle of a change of version. Finish that first".to_owned());
    }
    match asked {
        Some(asked) if asked.minor() == lowest.minor() => None,
        Some(asked) if asked.minor() < lowest.minor() || spec.has_own_image() => Some(format!(
            "spec.version is {asked}, and members must join at the source's minor version. Set {lowest} for now"
        )),
        _ => unfit(spec, lowest).map(|cause| format!("spec.version: {cause}")),
    }
}

/// One member that reaches its quota stops the writes of all.
fn quota_problem(cluster: &Cluster, source: &Source) -> Option<String> {
    let largest = source.answers.values().map(|answer| answer.db_size).max()?;
    let quota = cluster.settings_from_spec(&EtcdVersion::default()).value.quota()?;
    (largest > quota / 10 * 8).then(|| {
        format!(
            "The source's database of {}Mi is too large for this cluster's quota of {}Mi. Raise spec.etcd.quota, or \
             defragment the source",
            largest >> 20,
            quota >> 20
        )
    })
}

fn peer_problem(cluster: &Cluster, source: &Source, quorum: &Quorum) -> Option<String> {
    let (spec, has_tls) = (cluster.spec(), quorum.members.iter().any(|member| member.peer_url.starts_with("https")));
    if has_tls && spec.tls.as_ref().and_then(|tls| tls.peer_secret()).is_none() {
        return Some(format!(
            "The source's peers use TLS, so spec.TLS.static.member.peerSecret must be from their CA. {OTHER_WAY}"
        ));
    } else if !has_tls && spec.secures_peers() {
        return Some(format!("The source's peers use no TLS, so spec.TLS cannot secure ours. {OTHER_WAY}"));
    }
    let mut client_urls = quorum.members.iter().map(client_url);
    if client_urls.any(|url| url.starts_with("https")) && !spec.secures_clients() {
        return Some("The source's clients use TLS, and ours would serve its data without. Set spec.TLS.static.member.serverSecret and operatorSecret".to_owned());
    }
    let cause = source.unreachable_peer.as_ref()?;
    Some(format!(
        "The source's peer URL {cause}. A short name needs this EtcdCluster in the source's namespace. {OTHER_WAY}"
    ))
}
