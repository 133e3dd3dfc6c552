//! Finds the problems that `status` lists for a cluster.

use std::{cmp::Reverse, time::Duration};

use jiff::{SignedDuration, Timestamp};
use kube::ResourceExt;
use quorate_core::{
    api::{Condition, ConditionStatus, EtcdBackup, EtcdCluster, EtcdClusterStatus, EtcdRestore, parse_duration},
    reason::{
        Reason,
        condition::{
            AVAILABLE, CONTINUOUS, DEGRADED, DURABLE, PROTECTED, QUOTA_FITS, READY, RECOVERABLE, SPEC_ACCEPTED, SPREAD,
            V2_KEYS,
        },
    },
};

use super::{
    report::Report,
    survey::{
        Concern,
        Severity::{self, Critical, Note, Warning},
        Survey,
    },
};
use crate::{conditions, lease::Liveness, output::relative, sources};

const FULL_PERCENT: i64 = 80;
const EXPIRY_NOTICE: Duration = Duration::from_hours(14 * 24);
const LATE: SignedDuration = SignedDuration::from_mins(10);
const LAG: SignedDuration = SignedDuration::from_mins(1);

struct Collector<'a> {
    survey: &'a Survey,
    now: Timestamp,
    /// The object that is being looked at.
    object: String,
    found: Vec<Concern>,
}

impl Report {
    pub(super) fn of(cluster: &EtcdCluster, survey: &Survey, now: Timestamp) -> Self {
        let backups: Vec<_> = survey.backups.iter().filter(|backup| sources::backs_up(backup, cluster)).collect();
        let drills: Vec<_> = survey
            .restores
            .iter()
            .filter(|restore| backups.iter().any(|backup| sources::drills(restore, backup)))
            .collect();
        let report = Self::facts(cluster, &backups, &drills, survey);
        Self { attention: gather(cluster, &report, &backups, &drills, survey, now), ..report }
    }
}

fn gather(
    cluster: &EtcdCluster,
    report: &Report,
    backups: &[&EtcdBackup],
    drills: &[&EtcdRestore],
    survey: &Survey,
    now: Timestamp,
) -> Vec<Concern> {
    let errors = survey
        .read_errors
        .iter()
        .filter(|(namespace, _)| namespace.iter().all(|namespace| *namespace == report.namespace));
    let found: Vec<_> = errors.map(|(_, concern)| concern.clone()).collect();
    let sees_all = found.is_empty();
    let mut all = Collector { survey, now, object: format!("EtcdCluster/{}", report.name), found };
    all.cluster(cluster);
    all.space(report);
    all.certificates(cluster, report);
    if sees_all && !backups.iter().any(|backup| backup.spec.is_scheduled()) {
        all.add(Warning, "NoSchedule", "No EtcdBackup backs it up on a schedule.");
    } else if sees_all && drills.is_empty() {
        all.add(Note, "NoDrill", "No drill proves that its backups can be restored.");
    }
    backups.iter().for_each(|backup| all.backup(backup));
    drills.iter().for_each(|drill| all.drill(drill));
    let targets_cluster = |restore: &&EtcdRestore| {
        restore.namespace() == cluster.namespace() && restore.spec.cluster_name() == Some(&report.name)
    };
    survey.restores.iter().filter(targets_cluster).for_each(|restore| all.restore(restore));
    all.found.sort_by_key(|finding| Reverse(finding.severity));
    all.found
}

/// `Ready` of a paused cluster or a suspended schedule, which may be True although nothing protects the data.
fn stopped(conditions: &[Condition]) -> Option<&Condition> {
    let ready = Condition::find(conditions, READY);
    ready.filter(|ready| matches!(ready.known_reason(), Some(Reason::Paused | Reason::Suspended)))
}

/// Whether the members are stopped on request, or are starting again with no trouble so far.
fn is_as_asked(status: &EtcdClusterStatus) -> bool {
    let ready = Condition::find(&status.conditions, READY).and_then(Condition::known_reason);
    status.is_hibernated() && ready.is_some_and(|reason| !reason.is_trouble())
}

impl Collector<'_> {
    /// Several conditions often give the same reason. Only the first, which is the most severe, is kept.
    fn add(&mut self, severity: Severity, reason: &str, message: impl Into<String>) {
        if !self.found.iter().any(|finding| finding.object == self.object && finding.reason == reason) {
            self.found.push(Concern::new(severity, &self.object, reason, message));
        }
    }

    fn condition(&mut self, severity: Severity, condition: Option<&Condition>) {
        if let Some(condition) = condition {
            self.add(severity, &condition.reason, &condition.message);
        }
    }

    fn operator(&mut self, severity: Severity, install: &Option<String>) {
        match install.as_ref().map(|install| self.survey.operators.get(install)) {
            None => self.add(severity, "NotManaged", "No operator has taken it up. Is one installed that serves it?"),
            Some(Some(Liveness::Stopped(why))) => {
                self.add(severity, "OperatorDown", format!("What it reports may be out of date: {why}."));
            }
            // Users of one namespace often lack permission to read the Leases in the operators' namespace.
            Some(Some(Liveness::Unknown(why)))
                if self.found.iter().all(|finding| finding.reason != "OperatorUnknown") =>
            {
                self.add(Note, "OperatorUnknown", format!("This is out of date if an operator is down: {why}"));
            }
            Some(_) => {}
        }
    }

    fn cluster(&mut self, cluster: &EtcdCluster) {
        let status = cluster.status.clone().unwrap_or_default();
        let failing = |type_| Condition::find(&status.conditions, type_).filter(|condition| !condition.is_true());
        self.operator(Critical, &status.managed_by);
        self.condition(Critical, failing(AVAILABLE).filter(|_| !is_as_asked(&status)));
        let is_routine = |condition: &Condition| condition.known_reason().is_some_and(Reason::is_progress);
        for condition in [READY, SPEC_ACCEPTED, PROTECTED, SPREAD, QUOTA_FITS].into_iter().filter_map(failing) {
            self.condition(if is_routine(condition) { Note } else { Warning }, Some(condition));
        }
        self.condition(Warning, stopped(&status.conditions));
        // `Ready` then tells only of the pause.
        let unhealthy = status.members.details.iter().filter(|member| status.control_paused && !member.healthy);
        let problems: Vec<_> = unhealthy.map(|member| format!("{}: {}", member.name, member.problem)).collect();
        if !problems.is_empty() {
            let message = format!("{}. Nothing is repaired while spec.paused is set.", problems.join("; "));
            self.add(Warning, Reason::MemberUnhealthy.name(), message);
        }
        self.condition(if cluster.spec.ephemeral == Some(true) { Note } else { Warning }, failing(DURABLE));
        self.condition(Warning, conditions::holding(&status.conditions, V2_KEYS));
        if status.managed_by.is_some() && status.observed_generation != cluster.metadata.generation {
            self.add(Note, "EditPending", "The operator has not yet seen the latest edit.");
        }
    }

    fn space(&mut self, report: &Report) {
        let fullest = report.members.iter().filter_map(|member| Some((member.fullness()?, &member.name))).max();
        if let Some((percent, name)) = fullest.filter(|(percent, _)| *percent >= FULL_PERCENT) {
            let message = format!(
                "{name} uses {percent}% of its quota. Raise spec.etcd.quota. `archive du` shows what takes the space."
            );
            self.add(Warning, "LowOnSpace", message);
        }
    }

    fn certificates(&mut self, cluster: &EtcdCluster, report: &Report) {
        let Some(certificates) = &report.certificates else { return };
        let lifetime = cluster.spec.auto_tls().and_then(|auto| parse_duration(auto.lifetime.as_ref()?).ok());
        // The operator renews when a third of the lifetime is left, so a quarter left means that renewal has failed.
        let notice = lifetime.map_or(EXPIRY_NOTICE, |lifetime| EXPIRY_NOTICE.min(lifetime / 4));
        let first = certificates.ca_expires.map_or(certificates.expire, |ca| ca.min(certificates.expire));
        let when = relative(first, self.now);
        if first <= self.now {
            self.add(Critical, "CertificateExpired", format!("A certificate expired {when}."));
        } else if first.duration_since(self.now).unsigned_abs() < notice {
            self.add(Warning, "CertificateExpiring", format!("A certificate expires {when}."));
        }
    }

    fn backup(&mut self, backup: &EtcdBackup) {
        self.object = format!("EtcdBackup/{}", backup.name_any());
        let status = backup.status.clone().unwrap_or_default();
        let find =
            |type_, wanted| Condition::find(&status.conditions, type_).filter(|condition| condition.status == wanted);
        if backup.spec.is_scheduled() || !status.succeeded {
            self.operator(Warning, &status.managed_by);
        }
        self.condition(Warning, find(READY, ConditionStatus::False).or(stopped(&status.conditions)));
        self.condition(Warning, find(DEGRADED, ConditionStatus::True));
        self.condition(Warning, find(CONTINUOUS, ConditionStatus::False));
        self.condition(Warning, find(RECOVERABLE, ConditionStatus::False));
        if status.last_success_date.is_none() && !status.succeeded {
            self.add(Warning, "NoBackupYet", "It has not stored a backup yet.");
        }
        let woke = status.hibernation.map_or(Timestamp::MIN, |hibernation| hibernation.until.unwrap_or(self.now));
        if let Some(due) = self.late(status.due_slot.or(status.next_run).map(|due| due.max(woke))) {
            let severity = if status.attempt.is_some() { Note } else { Warning };
            self.add(severity, "Overdue", format!("The backup that was due {due} is not in the store."));
        }
        let behind = status.continuous.and_then(|log| log.behind_since);
        if let Some(since) = behind.filter(|since| self.now.duration_since(*since) > LAG) {
            let message = format!("The store lacks the writes since {}.", relative(since, self.now));
            self.add(Warning, "LogBehind", message);
        }
    }

    fn drill(&mut self, restore: &EtcdRestore) {
        self.object = format!("EtcdRestore/{}", restore.name_any());
        let status = restore.status.clone().unwrap_or_default();
        self.operator(Warning, &status.managed_by);
        let has_failed =
            status.drill.as_ref().is_some_and(|drill| drill.passed == Some(false)) || !status.reason.is_empty();
        self.condition(Warning, Condition::find(&status.conditions, READY).filter(|_| has_failed));
        if let Some(due) = self.late(status.drill.and_then(|drill| drill.next_run)) {
            self.add(Warning, "Overdue", format!("The drill that was due {due} has not begun."));
        }
    }

    fn restore(&mut self, restore: &EtcdRestore) {
        self.object = format!("EtcdRestore/{}", restore.name_any());
        let status = restore.status.clone().unwrap_or_default();
        // coreos/etcd-operator left a result, and no phase.
        let is_open = status.phase.map_or(!status.succeeded && status.reason.is_empty(), |phase| !phase.is_final());
        if is_open && !restore.spec.is_dry_run() {
            let step =
                Condition::find(&status.conditions, READY).map(|ready| format!(" {}", conditions::describe(ready)));
            let what = if restore.spec.keys.is_some() { "restore some keys" } else { "replace the data" };
            self.add(Warning, "RestoreUnderWay", format!("It is to {what}.{}", step.unwrap_or_default()));
        }
    }

    fn late(&self, due: Option<Timestamp>) -> Option<String> {
        due.filter(|due| self.now.duration_since(*due) > LATE).map(|due| relative(due, self.now))
    }
}
