//! The facts about one cluster. Their JSON is the output of `status -o json`.

use jiff::Timestamp;
use kube::{ResourceExt, api::ObjectMeta};
use quorate_core::{
    api::{
        ChangeLogStatus, Condition, ConditionStatus, DrillResult, EtcdBackup, EtcdCluster, EtcdClusterStatus,
        EtcdRestore, Hibernation, HibernationPhase, LogGap, LogPoint, MemberRole, MemberState, MemberStatus,
        SourceMemberStatus, UpgradeStatus,
    },
    reason::condition::AVAILABLE,
};
use serde::Serialize;

use super::{
    retired,
    survey::{Concern, Severity, Survey},
};
use crate::{lease::Liveness, window};

#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Report {
    pub namespace: String,
    pub name: String,
    /// The condition `Available`, or `Unknown` if no running operator updates the status.
    pub available: ConditionStatus,
    pub version: String,
    pub revision: i64,
    pub size: i32,
    pub healthy: i32,
    pub leader: Option<String>,
    pub endpoint: Option<String>,
    pub authentication: bool,
    pub members: Vec<Member>,
    pub hibernation: Option<Hibernation>,
    pub upgrade: Option<UpgradeStatus>,
    /// The members that something else manages, in an etcd that ours have joined.
    pub source_members: Vec<SourceMemberStatus>,
    pub certificates: Option<Certificates>,
    pub backups: Vec<Backup>,
    pub drills: Vec<Drill>,
    pub retired_claims: Vec<retired::Claim>,
    /// The worst first.
    pub attention: Vec<Concern>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Member {
    pub name: String,
    pub role: Option<MemberRole>,
    pub state: MemberState,
    pub healthy: bool,
    pub problem: String,
    pub node: Option<String>,
    pub version: String,
    pub db_size: Option<i64>,
    pub quota: Option<i64>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Certificates {
    /// Whether the operator renews them.
    pub automatic: bool,
    pub expire: Timestamp,
    pub ca_expires: Option<Timestamp>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Backup {
    pub name: String,
    pub schedule: String,
    pub encrypted: bool,
    pub last_success: Option<Timestamp>,
    pub revision: Option<i64>,
    pub path: Option<String>,
    pub size: Option<i64>,
    pub next_run: Option<Timestamp>,
    /// Whether it is to keep a change log.
    pub continuous: bool,
    /// Absent if that log gives no point.
    pub window: Option<Window>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Window {
    pub from: LogPoint,
    /// Up to a minute old.
    pub to: LogPoint,
    /// Whether each new write is known to extend it.
    pub following: bool,
    /// As of `measured_at`.
    pub lag_seconds: i64,
    #[serde(rename = "figuresTime")]
    pub measured_at: Option<Timestamp>,
    /// The store lacks the writes from this time on.
    pub behind_since: Option<Timestamp>,
    pub gaps: Vec<LogGap>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Drill {
    pub name: String,
    pub passed: Option<bool>,
    pub last_success: Option<DrillResult>,
    pub next_run: Option<Timestamp>,
}

impl Report {
    /// All but `attention`.
    pub(super) fn facts(
        cluster: &EtcdCluster,
        backups: &[&EtcdBackup],
        drills: &[&EtcdRestore],
        survey: &Survey,
    ) -> Self {
        let status = cluster.status.clone().unwrap_or_default();
        let (namespace, members) = (cluster.namespace().unwrap_or_default(), &status.members.details);
        let scheme = cluster.spec.client_scheme();
        let available = Condition::find(&status.conditions, AVAILABLE);
        Self {
            name: cluster.name_any(),
            available: available
                .filter(|_| !survey.has_stopped(&status.managed_by))
                .map(|condition| condition.status)
                .unwrap_or_default(),
            version: status.current_version.to_string(),
            revision: status.revision,
            size: cluster.spec.size,
            healthy: status.healthy,
            leader: members
                .iter()
                .find(|member| member.role == Some(MemberRole::Leader))
                .map(|member| member.name.clone()),
            endpoint: status
                .client_port
                .map(|port| format!("{scheme}://{}.{namespace}.svc:{port}", status.service_name)),
            namespace,
            authentication: status.auth_secret.is_some(),
            members: members.iter().map(|member| Member::of(member, &status)).collect(),
            hibernation: status.hibernation,
            upgrade: status.upgrade.clone(),
            source_members: status.join.clone().map(|join| join.members).unwrap_or_default(),
            certificates: status.tls.as_ref().map(|tls| Certificates {
                automatic: cluster.spec.auto_tls().is_some(),
                expire: tls.certificates_expire,
                ca_expires: tls.ca_expires,
            }),
            backups: backups.iter().map(|backup| Backup::of(backup, survey)).collect(),
            drills: drills.iter().map(|drill| Drill::of(drill)).collect(),
            retired_claims: retired::of(cluster),
            attention: Vec::new(),
        }
    }

    pub(super) fn unreadable(metadata: &ObjectMeta, error: &str) -> Self {
        let name = metadata.name.clone().unwrap_or_default();
        let attention = vec![Concern::new(Severity::Critical, &format!("EtcdCluster/{name}"), "InvalidObject", error)];
        Self { name, namespace: metadata.namespace.clone().unwrap_or_default(), attention, ..Self::default() }
    }

    pub fn is_in(&self, phase: HibernationPhase) -> bool {
        self.hibernation.is_some_and(|hibernation| hibernation.phase == phase)
    }

    pub fn worst(&self) -> Option<Severity> {
        self.attention.iter().map(|finding| finding.severity).max()
    }
}

impl Member {
    fn of(member: &MemberStatus, status: &EtcdClusterStatus) -> Self {
        let running = member.healthy_on.as_ref().unwrap_or(&member.settings);
        let MemberStatus { name, role, state, healthy, problem, node, version, db_size, .. } = member.clone();
        let quota =
            status.settings.iter().find(|record| record.hash == *running).and_then(|record| record.value.quota());
        Self { name, role, state, healthy, problem, node, version: version.to_string(), db_size, quota }
    }

    /// Its database as a percentage of its quota.
    pub fn fullness(&self) -> Option<i64> {
        Some(self.db_size?.saturating_mul(100) / self.quota?)
    }
}

impl Backup {
    fn of(backup: &EtcdBackup, survey: &Survey) -> Self {
        let status = backup.status.clone().unwrap_or_default();
        let liveness = status.managed_by.as_ref().and_then(|install| survey.operators.get(install));
        let following = window::is_following(&status) && liveness == Some(&Liveness::Alive);
        let (path, size) = status.last_backup.map(|stored| (stored.path, stored.size)).unzip();
        Self {
            name: backup.name_any(),
            schedule: status.cadence,
            encrypted: backup.spec.encryption.is_some(),
            last_success: status.last_success_date,
            revision: status.etcd_revision,
            path,
            size,
            next_run: status.next_run,
            continuous: status.continuous.is_some(),
            window: status.continuous.and_then(|log| {
                let ChangeLogStatus { from, to, lag_seconds, measured_at, behind_since, gaps, .. } = log;
                Some(Window { from: from?, to: to?, following, lag_seconds, measured_at, behind_since, gaps })
            }),
        }
    }
}

impl Drill {
    fn of(restore: &EtcdRestore) -> Self {
        let drill = restore.status.as_ref().and_then(|status| status.drill.as_ref());
        Self {
            name: restore.name_any(),
            passed: drill.and_then(|drill| drill.passed),
            last_success: drill.and_then(|drill| drill.last_success.clone()),
            next_run: drill.and_then(|drill| drill.next_run),
        }
    }
}
