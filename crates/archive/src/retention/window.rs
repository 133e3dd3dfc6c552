//! Which snapshots keep every point of the window restorable. Backups are oldest first, and none is stale.

use std::{collections::HashMap, time::Duration};

use jiff::Timestamp;

use super::Backup;
use crate::Moment;

/// Where the window begins. Time in which a backup was overdue does not count.
pub(super) fn horizon(backups: &[Backup], length: Duration) -> Timestamp {
    let mut left = i64::try_from(length.as_secs()).unwrap_or(i64::MAX);
    let time = |second| Timestamp::from_second(second).unwrap_or(Timestamp::MIN);
    for pair in backups.windows(2).rev() {
        let aged = seconds_aged(&pair[0], &pair[1]);
        if aged >= left {
            // When a backup was overdue between the two is not known, so take the earliest start that fits.
            return time(pair[0].slot.as_second() + aged - left);
        }
        left -= aged;
    }
    backups.first().map_or(Timestamp::MIN, |oldest| time(oldest.slot.as_second().saturating_sub(left)))
}

/// The slots alone cannot tell: a backup that was pruned looks like one that was missed.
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
        let (members, ended_by) = chains.entry(name.as_str()).or_default();
        members.push(*backup);
        *ended_by = backups
            .get(index + 1)
            .map_or(Timestamp::MAX, |next| next.origin.at_most.map_or(next.origin.started_at, |at_most| at_most.time));
    }
    let in_window = chains.values().filter(|(_, ended_by)| *ended_by > horizon);
    in_window.flat_map(|(members, _)| bases_of_chain(members, horizon, length)).collect()
}

/// The newest snapshot from before `horizon`, and each later one that gives a point which the log does not.
///
/// Also one for each half of the window's length. The window starts from those later on, and without them the log
/// could never be cut.
fn bases_of_chain(members: &[Backup], horizon: Timestamp, length: Duration) -> Vec<Timestamp> {
    let is_before = |backup: &Backup| backup.origin.at_most.is_some_and(|at_most| at_most.time <= horizon);
    let members = &members[members.iter().rposition(is_before).unwrap_or(0)..];
    let half = |backup: &Backup| backup.slot.as_second().unsigned_abs() / (length.as_secs() / 2).max(1);
    let mut needed: Vec<_> = members.chunk_by(|a, b| half(a) == half(b)).map(|same_half| same_half[0].slot).collect();
    // The log holds no users, so the points after a change of them need the first snapshot that has it.
    let with_new_users = members.windows(2).filter(|pair| pair[0].origin.auth_version != pair[1].origin.auth_version);
    needed.extend(with_new_users.map(|pair| pair[1].slot));
    let (mut reached, mut latest_idle) = (None::<Moment>, None);
    for backup in members {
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
            // It was found after a crash, so what it holds is not known.
            (None, _) => needed.push(backup.slot),
        }
    }
    needed.extend(latest_idle);
    needed
}
