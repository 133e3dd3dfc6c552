//! An EtcdBackup's spec, in the terms of the schedule and the archive.

use std::num::{NonZeroU32, NonZeroUsize};

use jiff::tz::TimeZone;
use quorate_archive::{Encoding, Retention};
use quorate_core::{
    api::{BackupPolicy, Compression, EtcdBackupSpec},
    cron::Cron,
    schedule::Schedule,
};
use ring::digest::{SHA256, digest};
use serde_json::{Value, json};

use crate::failure::Failure;

pub fn policy(spec: &EtcdBackupSpec) -> BackupPolicy {
    spec.backup_policy.clone().unwrap_or_default()
}

/// `None` for a one-shot backup.
pub fn schedule(policy: &BackupPolicy) -> Result<Option<Schedule>, Failure> {
    let Some(expression) = &policy.schedule else {
        return Ok(policy.backup_interval_in_second.and_then(NonZeroU32::new).map(Schedule::Every));
    };
    match Cron::new(expression, policy.time_zone.as_deref()) {
        Ok(cron) => Ok(Some(Schedule::Cron(Box::new(cron)))),
        Err(error) => Err(Failure::new("InvalidSpec", format!("spec.backupPolicy.{error}"))),
    }
}

/// The schedule in words. It changes when the slots do.
pub fn cadence(policy: &BackupPolicy) -> String {
    match (&policy.schedule, policy.backup_interval_in_second) {
        (Some(expression), _) => format!("{} {}", expression.trim(), policy.time_zone.as_deref().unwrap_or("UTC")),
        (None, Some(seconds @ 1..)) => format!("every {seconds}s"),
        (None, _) => "once".to_owned(),
    }
}

pub fn retention(policy: &BackupPolicy) -> Retention {
    let tiers =
        policy.retention.map(|it| [it.hourly, it.daily, it.weekly, it.monthly].map(|n| n.unwrap_or(0) as usize));
    match (tiers.filter(|counts| *counts != [0; 4]), schedule(policy)) {
        (_, Ok(None) | Err(_)) => Retention::All,
        (Some(counts), Ok(Some(Schedule::Cron(cron)))) => Retention::Tiers { counts, zone: cron.zone().clone() },
        (Some(counts), _) => Retention::Tiers { counts, zone: TimeZone::UTC },
        (None, _) => {
            policy.max_backups.and_then(|n| NonZeroUsize::new(n as usize)).map_or(Retention::All, Retention::Newest)
        }
    }
}

fn recipients(spec: &EtcdBackupSpec) -> &[String] {
    spec.encryption.as_ref().map_or(&[], |it| &it.recipients)
}

pub fn encoding(spec: &EtcdBackupSpec) -> Result<Encoding, Failure> {
    Encoding::new(spec.compression == Some(Compression::Zstd), recipients(spec))
        .map_err(|error| Failure::new(error.reason(), format!("spec.encryption.{error}")))
}

/// Changes when objects would be written for other keys, or in another form.
pub fn encoding_hash(spec: &EtcdBackupSpec) -> String {
    let mut keys: Vec<_> = recipients(spec).iter().map(|key| key.trim()).collect();
    keys.sort_unstable();
    hash(&json!([spec.compression == Some(Compression::Zstd), keys]))
}

/// Changes when objects would go elsewhere.
pub fn place_hash(spec: &EtcdBackupSpec) -> String {
    let store = spec.store().ok();
    hash(&json!(store.as_ref().map(|store| (store.kind(), store.endpoint(), store.bare_path()))))
}

fn hash(value: &Value) -> String {
    hex::encode(&digest(&SHA256, value.to_string().as_bytes()).as_ref()[..8])
}
