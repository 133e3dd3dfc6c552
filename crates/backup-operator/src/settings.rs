//! An EtcdBackup's spec, in the terms of the schedule and the archive.

use std::{
    num::{NonZeroU32, NonZeroUsize},
    time::Duration,
};

use jiff::{Timestamp, tz::TimeZone};
use quorate_archive::{Count, Encoding, Retention};
use quorate_core::{
    api::{BackupPolicy, Compression, EtcdBackupSpec, Store, parse_duration},
    cron::time_zone,
    reason::{Finding, Reason},
    schedule::{Schedule, until},
};
use ring::digest::{SHA256, digest};
use serde_json::{Value, json};

pub const DEFAULT_FLUSH_INTERVAL: Duration = Duration::from_secs(1);
const LONGEST_FLUSH_INTERVAL: Duration = Duration::from_hours(1);
const SHORTEST_DEFAULT_WINDOW: Duration = Duration::from_hours(24);
/// The longest that an hour, a day, a week and a month can be.
const TIER_HOURS: [u64; 4] = [1, 24, 7 * 24, 31 * 24];
/// A cron expression is walked for this many slots, and any further ones are taken to be like those.
const MOST_SLOTS_WALKED: u32 = 1000;

pub fn policy(spec: &EtcdBackupSpec) -> BackupPolicy {
    spec.backup_policy.clone().unwrap_or_default()
}

pub fn store(spec: &EtcdBackupSpec) -> Result<Store, Finding> {
    spec.store().map_err(|error| Reason::InvalidSpec.because(error))
}

/// `None` for a one-shot backup.
pub fn schedule(policy: &BackupPolicy) -> Result<Option<Schedule>, Finding> {
    let Some(expression) = &policy.schedule else {
        return Ok(policy.backup_interval_in_second.and_then(NonZeroU32::new).map(Schedule::Every));
    };
    let schedule = Schedule::parse(expression, policy.time_zone.as_deref());
    schedule.map(Some).map_err(|error| Reason::InvalidSpec.because(format!("spec.backupPolicy.{error}")))
}

pub fn flush_interval(spec: &EtcdBackupSpec) -> Result<Duration, Finding> {
    let Some(typed) = policy(spec).flush_interval else { return Ok(DEFAULT_FLUSH_INTERVAL) };
    let interval = parse_duration(&typed).ok();
    let interval = interval.filter(|interval| (DEFAULT_FLUSH_INTERVAL..=LONGEST_FLUSH_INTERVAL).contains(interval));
    interval.ok_or_else(|| Reason::InvalidSpec.because("spec.backupPolicy.flushInterval must be from 1s to 1h"))
}

/// The schedule in words. It changes when the slots do.
pub fn cadence(policy: &BackupPolicy) -> String {
    match (&policy.schedule, policy.backup_interval_in_second) {
        (Some(expression), _) => format!("{} {}", expression.trim(), policy.time_zone.as_deref().unwrap_or("UTC")),
        (None, Some(seconds @ 1..)) => format!("every {seconds}s"),
        (None, _) => "once".to_owned(),
    }
}

/// What to keep after the backup of `slot`.
pub fn retention(policy: &BackupPolicy, slot: Timestamp) -> Retention {
    let Ok(Some(schedule)) = schedule(policy) else { return Retention::keep_all() };
    let tiers = policy.retention.map_or([0; 4], |tiers| {
        [tiers.hourly, tiers.daily, tiers.weekly, tiers.monthly].map(|count| count.unwrap_or(0))
    });
    let finest = tiers.into_iter().zip(TIER_HOURS).find(|(count, _)| *count > 0);
    let newest = policy.max_backups.unwrap_or(0);
    let (count, span) = match (finest, NonZeroUsize::new(newest as usize)) {
        (Some((count, hours)), _) => {
            let zone = time_zone(policy.time_zone.as_deref()).unwrap_or(TimeZone::UTC);
            // Only periods that have a backup count, so slots that are further apart stretch the tier.
            let span = Duration::from_hours(hours * u64::from(count)).max(span_of_slots(&schedule, count, slot));
            (Count::Tiers { counts: tiers.map(|count| count as usize), zone }, Some(span))
        }
        (None, Some(count)) => (Count::Newest(count), Some(span_of_slots(&schedule, newest, slot))),
        (None, None) => (Count::All, None),
    };
    let window = match &policy.window {
        Some(window) => parse_duration(window).ok(),
        None => span.map(|span| span.max(SHORTEST_DEFAULT_WINDOW)),
    };
    Retention { count, window, in_use: Vec::new() }
}

/// The time that the last `count` slots before `slot` span.
fn span_of_slots(schedule: &Schedule, count: u32, slot: Timestamp) -> Duration {
    let cron = match schedule {
        Schedule::Every(seconds) => return Duration::from_secs(u64::from(seconds.get()) * u64::from(count)),
        Schedule::Cron(cron) => cron,
    };
    let before = |slot: &Timestamp| cron.at_or_before(slot.checked_sub(Duration::from_secs(1)).ok()?);
    let walked = count.min(MOST_SLOTS_WALKED);
    let earliest = std::iter::successors(cron.at_or_before(slot), before).nth(walked as usize);
    earliest.map_or(Duration::MAX, |earliest| (until(slot, earliest) / walked).saturating_mul(count))
}

pub fn recipients(spec: &EtcdBackupSpec) -> &[String] {
    spec.encryption.as_ref().map_or(&[], |encryption| &encryption.recipients)
}

pub fn encoding(spec: &EtcdBackupSpec) -> Result<Encoding, Finding> {
    Encoding::new(spec.compression == Some(Compression::Zstd), recipients(spec))
        .map_err(|error| Reason::InvalidSpec.because(format!("spec.encryption.{error}")))
}

/// Changes when objects would be written for other keys, or in another form.
pub fn encoding_hash(spec: &EtcdBackupSpec) -> String {
    let mut keys: Vec<_> = recipients(spec).iter().map(|key| key.trim()).collect();
    keys.sort_unstable();
    hash(&json!([spec.compression == Some(Compression::Zstd), keys]))
}

/// Changes when objects would go elsewhere.
pub fn location_hash(spec: &EtcdBackupSpec) -> String {
    let store = spec.store().ok();
    hash(&json!(store.as_ref().map(|store| (store.kind(), store.endpoint(), store.bare_path()))))
}

pub fn hash(value: &Value) -> String {
    hex::encode(&digest(&SHA256, value.to_string().as_bytes()).as_ref()[..8])
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::backup;

    #[test]
    fn the_window_is_what_the_policy_spans_and_at_least_a_day() {
        let monday = "2026-03-02T00:00:00Z".parse().unwrap();
        for (typed, hours) in [
            (json!({"backupIntervalInSecond": 60, "maxBackups": 2}), Some(24)),
            (json!({"backupIntervalInSecond": 7200, "maxBackups": 20}), Some(40)),
            (json!({"schedule": "0 0 * * 1-5", "maxBackups": 5}), Some(7 * 24)),
            (json!({"schedule": "@every 6h", "maxBackups": 5}), Some(30)),
            (json!({"schedule": "@hourly", "maxBackups": 5000}), Some(5000)),
            (json!({"schedule": "@hourly", "retention": {"daily": 7, "monthly": 12}}), Some(7 * 24)),
            (json!({"schedule": "@daily", "retention": {"hourly": 3}}), Some(3 * 24)),
            (json!({"schedule": "@hourly", "maxBackups": 100, "window": "2h"}), Some(2)),
            (json!({"schedule": "@hourly", "window": "2h"}), Some(2)),
            (json!({"schedule": "@hourly"}), None),
        ] {
            let window = retention(&policy(&backup(typed.clone()).spec), monday).window;
            assert_eq!(window, hours.map(Duration::from_hours), "{typed}");
        }
    }
}
