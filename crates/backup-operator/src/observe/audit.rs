//! Reads what a schedule's store holds, so that status claims nothing that has gone.

use std::{
    collections::HashMap,
    sync::{Mutex, MutexGuard, PoisonError},
    time::Duration,
};

use jiff::Timestamp;
use quorate_archive::{self as archive, RestorableRange, Series};
use quorate_core::{
    api::{ChangeLogStatus, EtcdBackup, EtcdBackupStatus, LogChain},
    controller::ObjectKey,
};
use tokio::time::Instant;

/// A reconcile comes at least once a minute, so a loss is noticed within three.
const EVERY: Duration = Duration::from_mins(2);
/// Status lists at most so many gaps.
pub const GAPS_SHOWN: usize = 8;

/// The latest audit of each schedule. It only saves requests: after a restart, each is due.
#[derive(Default)]
pub struct Audits(Mutex<HashMap<ObjectKey, Audit>>);

struct Audit {
    began: Instant,
    generation: Option<i64>,
    slot: Timestamp,
    ranges: Vec<RestorableRange>,
}

/// What an audit found in the store.
pub struct Contents {
    pub has_lost_latest: bool,
    pub ranges: Vec<RestorableRange>,
    /// False if they are those of the audit before, and so do not tell where the log ends now.
    pub are_fresh: bool,
}

impl Audits {
    /// If an audit is due, the ranges that the last one found. `slot` is that of the latest backup.
    pub fn begin(&self, backup: &EtcdBackup, slot: Timestamp) -> Option<Vec<RestorableRange>> {
        let (mut audits, key, generation) = (self.audits(), ObjectKey::of(backup), backup.metadata.generation);
        let last = audits.get(&key).filter(|last| last.generation == generation);
        if !backup.spec.is_scheduled() || last.is_some_and(|last| last.slot == slot && last.began.elapsed() < EVERY) {
            return None;
        }
        let ranges = last.map(|last| last.ranges.clone()).unwrap_or_default();
        audits.insert(key, Audit { began: Instant::now(), generation, slot, ranges: ranges.clone() });
        Some(ranges)
    }

    pub fn remember(&self, backup: &EtcdBackup, ranges: Vec<RestorableRange>) {
        if let Some(audit) = self.audits().get_mut(&ObjectKey::of(backup)) {
            audit.ranges = ranges;
        }
    }

    pub fn forget(&self, key: &ObjectKey) {
        self.audits().remove(key);
    }

    fn audits(&self) -> MutexGuard<'_, HashMap<ObjectKey, Audit>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Lists the log again only if an object that `known` needs has gone, or `known` lacks the present chain.
pub async fn read(
    series: &Series,
    slot: Timestamp,
    status: &EtcdBackupStatus,
    known: &[RestorableRange],
) -> Result<Contents, archive::Error> {
    let has_lost_latest = series.has_lost(slot).await?;
    let Some(log) = &status.continuous else {
        return Ok(Contents { has_lost_latest, ranges: Vec::new(), are_fresh: false });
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
        return Ok(Contents { has_lost_latest, ranges: known.to_vec(), are_fresh: false });
    }
    Ok(Contents { has_lost_latest, ranges: shown(log, series.restorable_ranges(slot).await?), are_fresh: true })
}

/// Whether the segments that are written to `chain` from now on can be replayed from this range.
pub fn is_live(range: &RestorableRange, chain: Option<&LogChain>) -> bool {
    chain.is_some_and(|chain| chain.name == range.chain && range.to.revision >= chain.stored.revision)
}

/// The ranges that status has room for. `log` is from before the store was read.
pub fn shown(log: &ChangeLogStatus, mut ranges: Vec<RestorableRange>) -> Vec<RestorableRange> {
    // A later snapshot that the log has yet to reach is no gap.
    if let Some(live) = ranges.iter().position(|range| is_live(range, log.chain.as_ref())) {
        ranges.truncate(live + 1);
    }
    // An old snapshot that has outlived its log is not part of the window.
    ranges.retain(|range| range.from != range.to || is_live(range, log.chain.as_ref()));
    let has_open_gap = !ranges.last().is_some_and(|last| is_live(last, log.chain.as_ref()));
    ranges.split_off(ranges.len().saturating_sub(GAPS_SHOWN + usize::from(!has_open_gap)))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::testing::{at, backup};

    #[test]
    fn an_audit_is_due_after_a_backup_and_after_an_edit() {
        let (audits, mut backup) = (Audits::default(), backup(json!({"backupIntervalInSecond": 3600})));
        let due = [0, 0, 1].map(|slot| audits.begin(&backup, at(slot)).is_some());
        backup.metadata.generation = Some(3);
        assert_eq!((due, audits.begin(&backup, at(1)).is_some()), ([true, false, true], true));
    }
}
