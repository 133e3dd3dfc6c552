//! Holds what a schedule's status says against what its store has.

use std::{
    collections::HashMap,
    sync::{Mutex, MutexGuard, PoisonError},
    time::Duration,
};

use jiff::Timestamp;
use quorate_archive::{self as archive, Series, Stretch};
use quorate_core::{
    api::{BackupPolicy, EtcdBackup, EtcdBackupStatus},
    controller::ObjectKey,
};
use tokio::time::Instant;

use crate::{failure::Failure, log, report};

/// A pass comes at least once a minute, so a loss is noticed within three.
const EVERY: Duration = Duration::from_mins(2);

/// The latest audit of each schedule. It only saves requests: after a restart, each is due.
#[derive(Default)]
pub struct Audits(Mutex<HashMap<ObjectKey, Audit>>);

struct Audit {
    began: Instant,
    generation: Option<i64>,
    slot: Timestamp,
    stretches: Vec<Stretch>,
}

#[derive(Debug)]
pub struct Findings {
    pub has_lost_latest: bool,
    pub stretches: Vec<Stretch>,
    /// False if they are those of the audit before, and so do not tell where the log ends now.
    pub are_fresh: bool,
}

impl Audits {
    /// If an audit is due, the stretches that the last one found. `slot` is that of the latest backup.
    pub fn begin(&self, key: &ObjectKey, backup: &EtcdBackup, slot: Timestamp) -> Option<Vec<Stretch>> {
        let (mut audits, generation) = (self.audits(), backup.metadata.generation);
        let last = audits.get(key).filter(|last| last.generation == generation);
        if !backup.spec.is_scheduled() || last.is_some_and(|last| last.slot == slot && last.began.elapsed() < EVERY) {
            return None;
        }
        let stretches = last.map(|last| last.stretches.clone()).unwrap_or_default();
        audits.insert(key.clone(), Audit { began: Instant::now(), generation, slot, stretches: stretches.clone() });
        Some(stretches)
    }

    pub fn remember(&self, key: &ObjectKey, stretches: Vec<Stretch>) {
        if let Some(audit) = self.audits().get_mut(key) {
            audit.stretches = stretches;
        }
    }

    pub fn forget(&self, key: &ObjectKey) {
        self.audits().remove(key);
    }

    fn audits(&self) -> MutexGuard<'_, HashMap<ObjectKey, Audit>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Lists the log again only if something that `known` rests on has gone, or it does not have the present chain.
pub async fn observe(
    series: &Series,
    slot: Timestamp,
    status: &EtcdBackupStatus,
    known: &[Stretch],
) -> Result<Findings, archive::Error> {
    let has_lost_latest = series.has_lost(slot).await?;
    let Some(log) = &status.continuous else {
        return Ok(Findings { has_lost_latest, stretches: Vec::new(), are_fresh: false });
    };
    let is_current = known.last().is_some_and(|last| {
        // A segment that was written since is not among the keys, so its loss would not show.
        log.chain.as_ref().is_none_or(|chain| {
            chain.name == last.chain
                && chain.has_base
                && (last.has_segments() || chain.stored.revision <= last.to.revision)
        })
    });
    if is_current && series.still_holds(known).await? {
        return Ok(Findings { has_lost_latest, stretches: known.to_vec(), are_fresh: false });
    }
    Ok(Findings { has_lost_latest, stretches: log::shown(log, series.stretches(slot).await?), are_fresh: true })
}

/// Returns whether something has gone that a new backup must replace.
pub fn apply(findings: &Findings, status: &mut EtcdBackupStatus, policy: &BackupPolicy, now: Timestamp) -> bool {
    let wanted_before = log::base_wanted_at(status, policy);
    if let Some(log) = status.continuous.as_mut().filter(|_| findings.are_fresh) {
        log::adopt(log, &findings.stretches);
    }
    let lost = status.last_backup.as_ref().filter(|_| findings.has_lost_latest && status.succeeded);
    let Some(message) = lost.map(|lost| format!("{} or its manifest is no longer at the spec's path", lost.path))
    else {
        return log::base_wanted_at(status, policy) != wanted_before;
    };
    report::failed(status, &Failure::new("BackupMissing", message), policy, now);
    true
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::{
        plan::{Step, plan},
        settings,
        testing::{at, backup, success},
    };

    #[test]
    fn a_backup_that_has_gone_is_reported_and_taken_again() {
        let (backup, mut status) = (backup(json!({"backupIntervalInSecond": 3600})), EtcdBackupStatus::default());
        let policy = settings::policy(&backup.spec);
        plan(&backup, &mut status, at(0));
        report::succeeded(&mut status, success(Some(at(0)), 0), &policy, at(0));
        let findings = |has_lost_latest| Findings { has_lost_latest, stretches: Vec::new(), are_fresh: false };
        let before = status.clone();
        assert!(!apply(&findings(false), &mut status, &policy, at(100)) && status == before);
        assert!(apply(&findings(true), &mut status, &policy, at(200)));
        assert_eq!(plan(&backup, &mut status, at(200)), Step::Run { slot: Some(at(200)) });
        assert_eq!(status.last_failure.unwrap().reason, "BackupMissing");
    }

    #[test]
    fn an_audit_is_due_after_a_backup_and_after_an_edit() {
        let (audits, mut backup) = (Audits::default(), backup(json!({"backupIntervalInSecond": 3600})));
        let key = ObjectKey::of(&backup);
        let due = [0, 0, 1].map(|slot| audits.begin(&key, &backup, at(slot)).is_some());
        backup.metadata.generation = Some(3);
        assert_eq!((due, audits.begin(&key, &backup, at(1)).is_some()), ([true, false, true], true));
    }
}
