//! Which snapshots keep every point of the window restorable. Backups are oldest first, and none is stale.

use std::{collections::HashMap, time::Duration};

use jiff::Timestamp;

use super::backup::Backup;
use crate::Moment;

/// Where the window begins. Time in which a backup was overdue does not count.
pub(super) fn horizon(backups: &[Backup], length: Duration) -> Timestamp {
    let mut left = i64::try_from(length.as_secs()).unwrap_or(i64::MAX);
    let time = |second| Timestamp::from_second(second).unwrap_or(Timestamp::MIN);
    for pair in backups.windows(2).rev() {
        let aged = seconds_aged(&pair[0], &pair[1]);
        if aged >= left {
            // It is not known when between the two a backup was overdue, so take the earliest possible start.
            return time(pair[0].slot.as_second() + aged - left);
        }
        left -= aged;
    }
    backups.first().map_or(Timestamp::MIN, |oldest| time(oldest.slot.as_second().saturating_sub(left)))
}

/// Uses the recorded schedule age, because by slots alone a pruned backup looks like a missed one.
fn seconds_aged(earlier: &Backup, later: &Backup) -> i64 {
    let [before, after] = [earlier, later].map(|backup| backup.origin.schedule_age.unwrap_or(0));
    // An EtcdBackup that is created again counts from 0.
    let aged = if after < before { after } else { after.saturating_sub(before) };
    aged.min(later.slot.as_second() - earlier.slot.as_second()).max(0)
}

/// The slots of the snapshots that the points from `horizon` on need.
pub(super) fn bases(backups: &[Backup], horizon: Timestamp, length: Duration) -> Vec<Timestamp> {
    // A chain's last write may be much older than its end, so it counts as running until the next snapshot.
    let mut chains = HashMap::<&str, (Vec<Backup>, Timestamp)>::new();
    for (index, backup) in backups.iter().enumerate() {
        let Some(name) = &backup.origin.chain else { continue };
        let (of_chain, ended_by) = chains.entry(name.as_str()).or_default();
        of_chain.push(*backup);
        *ended_by = backups
            .get(index + 1)
            .map_or(Timestamp::MAX, |next| next.origin.at_most.map_or(next.origin.started_at, |at_most| at_most.time));
    }
    let in_window = chains.values().filter(|(_, ended_by)| *ended_by > horizon);
    in_window.flat_map(|(backups, _)| bases_of_chain(backups, horizon, length)).collect()
}

/// The newest snapshot from before `horizon`, and each later one that gives a point which the log does not.
///
/// Also keeps one snapshot per half window. As the window moves on, these become its start, which lets the log before
/// them be trimmed.
fn bases_of_chain(backups: &[Backup], horizon: Timestamp, length: Duration) -> Vec<Timestamp> {
    let is_before = |backup: &Backup| backup.origin.at_most.is_some_and(|at_most| at_most.time <= horizon);
    let backups = &backups[backups.iter().rposition(is_before).unwrap_or(0)..];
    let half = |backup: &Backup| backup.slot.as_second().unsigned_abs() / (length.as_secs() / 2).max(1);
    let mut needed: Vec<_> = backups.chunk_by(|a, b| half(a) == half(b)).map(|same_half| same_half[0].slot).collect();
    // The log holds no users, so the points after a change of them need the first snapshot that has it.
    let with_new_users = backups.windows(2).filter(|pair| pair[0].origin.auth_version != pair[1].origin.auth_version);
    needed.extend(with_new_users.map(|pair| pair[1].slot));
    let (mut reached, mut latest_idle) = (None::<Moment>, None);
    for backup in backups {
        match (backup.origin.at_most, reached) {
            (Some(at_most), Some(end)) if at_most.revision <= end.revision => {
                // An idle cluster writes no segments. Only this snapshot shows that nothing had changed by its time.
                if at_most.time > end.time {
                    latest_idle = Some(backup.slot);
                }
            }
            (Some(_), _) => {
                needed.extend(latest_idle.take().into_iter().chain([backup.slot]));
                reached = backup.log_end;
            }
            // It was recovered after a crash, so its exact revision is not known.
            (None, _) => needed.push(backup.slot),
        }
    }
    needed.extend(latest_idle);
    needed
}
