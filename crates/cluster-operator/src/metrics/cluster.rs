//! One cluster's series.

use std::collections::BTreeMap;

use quorate_core::{
    api::{Condition, ConditionStatus, EtcdClusterSpec, EtcdClusterStatus, MemberRole, MemberStatus, parse_duration},
    metrics::Series,
    reason::{Reason, condition},
};

use crate::observe::{AlarmKind, Answer, Observed};

/// What a reconcile saw, and status lacks or has only once a minute. By member.
#[derive(Default)]
pub struct Readings {
    pub(super) answers: BTreeMap<String, Answer>,
    /// The hash of the settings that its pod runs.
    pub(super) settings: BTreeMap<String, String>,
}

impl Readings {
    pub fn of(observed: &Observed) -> Self {
        let answers =
            observed.probes.iter().filter_map(|(name, probe)| Some((name.clone(), probe.as_ref().ok()?.clone())));
        let settings = observed.pods.iter().map(|(name, pod)| (name.clone(), pod.settings.clone()));
        Self { answers: answers.collect(), settings: settings.collect() }
    }

    /// Only if it came from that member of that cluster.
    fn answer(&self, status: &EtcdClusterStatus, member: &MemberStatus) -> Option<&Answer> {
        let is_its =
            |answer: &&Answer| Some(answer.cluster_id) == status.cluster_id && Some(answer.member_id) == member.id;
        self.answers.get(&member.name).filter(is_its)
    }

    fn quota(&self, status: &EtcdClusterStatus, member: &MemberStatus) -> Option<i64> {
        let running = self.settings.get(&member.name)?;
        status.settings.iter().find(|settings| settings.hash == *running)?.value.quota()
    }
}

pub(super) fn state(status: &EtcdClusterStatus) -> Option<Reason> {
    Condition::find(&status.conditions, condition::READY)?.known_reason()
}

pub(super) fn series(spec: &EtcdClusterSpec, status: &EtcdClusterStatus, readings: &Readings) -> Series {
    let mut all = Series::default();
    // With no series of its health, no alert fires for a cluster that is stopped on request.
    let is_hibernated =
        (status.is_hibernated() || state(status) == Some(Reason::Hibernated)) && status.phase != "Failed";
    all.add("quorate_cluster_hibernated", "Whether spec.size 0 has stopped the members.", is_hibernated);
    if is_hibernated {
        return all;
    }
    add_health(&mut all, spec, status);
    add_certificates(&mut all, spec, status);
    for member in &status.members.details {
        add_member(&mut all, member, readings.answer(status, member), readings.quota(status, member));
    }
    let answers: Vec<_> = status.members.details.iter().filter_map(|member| readings.answer(status, member)).collect();
    for kind in [AlarmKind::NoSpace, AlarmKind::Corrupt] {
        let is_raised = answers.iter().map(|answer| answer.alarms.iter().any(|alarm| alarm.kind == kind)).max();
        all.add_by("quorate_cluster_alarm", "Whether etcd has raised this alarm.", ("alarm", kind.name()), is_raised);
    }
    let revision = answers.iter().filter_map(|answer| Some(answer.quorum.as_ref().ok()?.revision)).min();
    all.add("quorate_cluster_revision", "The cluster's revision.", revision);
    all
}

fn add_health(all: &mut Series, spec: &EtcdClusterSpec, status: &EtcdClusterStatus) {
    let said = |type_| {
        Condition::find(&status.conditions, type_).map_or(ConditionStatus::Unknown, |condition| condition.status)
    };
    let holds = |type_| said(type_) == ConditionStatus::True;
    // Without a certificate or a password the operator cannot tell, and must not report an outage of etcd's.
    let healthy = (said(condition::AVAILABLE) != ConditionStatus::Unknown).then_some(status.healthy);
    // One that is held over the data of an earlier cluster has no phase, and is down.
    let has_past =
        matches!(state(status), Some(Reason::AmbiguousData | Reason::NotAdopted | Reason::WaitingForCleanup));
    let is_new = matches!(status.phase.as_str(), "" | "Creating") && !has_past;
    all.add("quorate_cluster_available", "Whether the cluster is known to commit writes.", holds(condition::AVAILABLE));
    all.add(
        "quorate_cluster_has_quorum",
        "Whether a voter answers linearizable reads.",
        healthy.map(|voters| voters > 0),
    );
    all.add("quorate_cluster_ready", "Whether the cluster is healthy and matches its spec.", holds(condition::READY));
    all.add("quorate_cluster_durable", "Whether every member has a volume.", holds(condition::DURABLE));
    let known = |type_| Condition::find(&status.conditions, type_).map(Condition::is_true);
    all.add("quorate_cluster_protected", "Whether strangers are kept from the data.", known(condition::PROTECTED));
    all.add("quorate_cluster_spread", "Whether quorum outlasts any node or zone.", known(condition::SPREAD));
    all.add("quorate_cluster_quota_fits", "Whether the volumes can hold the quota.", known(condition::QUOTA_FITS));
    all.add("quorate_cluster_creating", "Whether the cluster has yet to reach quorum.", is_new);
    all.add("quorate_cluster_paused", "Whether spec.paused has taken effect.", status.control_paused);
    all.add("quorate_cluster_desired_members", "The size in the spec.", spec.size);
    all.add("quorate_cluster_members", "The members in etcd's membership, learners included.", status.size);
    all.add("quorate_cluster_healthy_voters", "The voters that answer linearizable reads.", healthy);
    if let Some(id) = status.cluster_id {
        all.add_by("quorate_cluster_info", "1 for etcd's ID of the cluster.", ("cluster_id", &id.to_string()), 1);
    }
    if let Some(reason) = state(status) {
        all.add_by("quorate_cluster_state", "1 for the reason of the Ready condition.", ("reason", reason.name()), 1);
    }
}

fn add_certificates(all: &mut Series, spec: &EtcdClusterSpec, status: &EtcdClusterStatus) {
    let Some(tls) = &status.tls else { return };
    let lifetime = spec.tls.as_ref().and_then(|tls| parse_duration(tls.auto.as_ref()?.lifetime.as_deref()?).ok());
    all.add(
        "quorate_cluster_certificate_expiry_timestamp_seconds",
        "When the first of the certificates expires.",
        tls.certificates_expire,
    );
    all.add("quorate_cluster_ca_expiry_timestamp_seconds", "When the cluster's own CAs expire.", tls.ca_expires);
    all.add(
        "quorate_cluster_certificate_lifetime_seconds",
        "The lifetime that spec.TLS.auto asks for.",
        lifetime.and_then(|lifetime| i64::try_from(lifetime.as_secs()).ok()),
    );
}

fn add_member(all: &mut Series, member: &MemberStatus, answer: Option<&Answer>, quota: Option<i64>) {
    let by = ("member", member.name.as_str());
    let is_leader = member.role == Some(MemberRole::Leader);
    // The last known size stands while a member is silent, as it is during a defragmentation.
    let size = answer.map(|answer| answer.db_size).or(member.db_size);
    let in_use = answer.map(|answer| answer.db_size_in_use).filter(|bytes| *bytes > 0);
    all.add_by("quorate_member_healthy", "Whether the member answered its last probe.", by, member.healthy);
    all.add_by("quorate_member_leader", "Whether the member is the raft leader.", by, is_leader);
    all.add_by("quorate_member_db_size_bytes", "The size of the member's database.", by, size);
    all.add_by("quorate_member_db_in_use_bytes", "What a defragmentation would leave of it.", by, in_use);
    all.add_by("quorate_member_quota_bytes", "The size at which the member raises NOSPACE.", by, quota);
}
