//! Which of a schedule's backups to delete.

mod count;
#[cfg(test)]
mod tests;
mod window;

use std::{collections::HashSet, time::Duration};

pub use count::Count;
use jiff::Timestamp;

use crate::{Moment, Origin, lineage};

/// What a schedule keeps, beside the backup that it has just taken.
#[derive(Clone, Debug)]
pub struct Retention {
    pub count: Count,
    /// How far back the change log, and backups outside the schedule, are kept. `None` is for ever.
    pub window: Option<Duration>,
    pub in_use: Vec<InUse>,
}

/// A snapshot that a restore reads, or has read.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct InUse {
    pub path: String,
    pub is_finished: bool,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Backup<'a> {
    /// A schedule serves its slots in order, whatever the clocks of its operators say.
    pub slot: Timestamp,
    pub origin: &'a Origin,
    /// False if only its manifest is left.
    pub is_present: bool,
    /// How far the change log carries on from it.
    pub log_end: Option<Moment>,
    pub restore: Option<&'a InUse>,
}

#[derive(Debug)]
pub(crate) struct Verdict {
    /// The slots to delete, oldest first.
    pub expired: Vec<Timestamp>,
    /// The slots whose snapshots keep the change log after them.
    pub bases: HashSet<Timestamp>,
    /// Where the window begins.
    pub horizon: Timestamp,
    /// The slots whose data the cluster may have lost. They are neither counted nor deleted.
    pub lost: HashSet<Timestamp>,
}

impl Retention {
    pub fn keep_all() -> Self {
        Self { count: Count::All, window: None, in_use: Vec::new() }
    }

    pub fn keeps_all(&self) -> bool {
        matches!(self.count, Count::All) && self.window.is_none()
    }

    /// Only slots before `current` are judged. A holder that wakes up late has an old `current`, and the slots after
    /// it hold its successor's backups.
    pub(crate) fn judge(&self, backups: &[Backup], current: Backup) -> Verdict {
        let mut history = only(backups, |backup| backup.slot < current.slot);
        history.sort_by_key(|backup| backup.slot);
        history.push(current);
        let is_lost = lineage::lost(&history.iter().map(|backup| backup.origin).collect::<Vec<_>>());
        let lost: HashSet<_> =
            history.iter().zip(is_lost).filter_map(|(backup, is_lost)| is_lost.then_some(backup.slot)).collect();
        let length = self.window.unwrap_or(Duration::MAX);
        let horizon = window::horizon(&only(&history, |backup| !backup.origin.possibly_stale), length);

        let mut bases: HashSet<_> = lost.iter().copied().chain([current.slot]).collect();
        let mut kept: HashSet<_> = evidence_of_loss(&history, &lost).into_iter().collect();
        // A snapshot that has gone stands in for no other. It may yet be put back, so it keeps what it would need.
        for known in [only(&history, |backup| backup.is_present), history.clone()] {
            bases.extend(window::bases(&only(&known, |backup| !backup.origin.possibly_stale), horizon, length));
            kept.extend(self.counted(&only(&known, |backup| !lost.contains(&backup.slot)), current, horizon));
        }
        for backup in &history {
            let Some(restore) = backup.restore else { continue };
            kept.insert(backup.slot);
            // After a restore into another cluster the chain goes on, and would grow without end.
            if !restore.is_finished || backup.origin.chain != current.origin.chain {
                bases.insert(backup.slot);
            }
        }
        let slots = history.iter().map(|backup| backup.slot);
        let expired = slots.filter(|slot| !kept.contains(slot) && !bases.contains(slot)).collect();
        Verdict { expired, bases, horizon, lost }
    }

    /// The snapshots that are kept for their own sake. A stale one is no substitute for a good one.
    fn counted(&self, backups: &[Backup], current: Backup, horizon: Timestamp) -> Vec<Timestamp> {
        let is_stale = current.origin.possibly_stale;
        let (alike, unlike): (Vec<Backup>, Vec<Backup>) =
            backups.iter().partition(|backup| backup.origin.possibly_stale == is_stale);
        let scheduled = self.count.tiers(&only(&alike, |backup| !backup.origin.unscheduled));
        let oldest_of_finest = scheduled.first().and_then(|finest| finest.last()).copied().unwrap_or(current.slot);
        let unlike = unlike.iter().filter(|backup| {
            is_stale || matches!(self.count, Count::All) || backup.slot >= oldest_of_finest.min(horizon)
        });
        // A backup outside the schedule stays while it is young, and then for as long as it would if it were counted.
        let young = alike.iter().filter(|backup| backup.origin.unscheduled && backup.slot >= horizon);
        let by_count = scheduled.into_iter().chain(self.count.tiers(&alike)).flatten();
        by_count.chain(young.chain(unlike).map(|backup| backup.slot)).collect()
    }
}

/// The backups without which a loss would no longer show.
fn evidence_of_loss(history: &[Backup], lost: &HashSet<Timestamp>) -> Vec<Timestamp> {
    let (mut evidence, mut is_after_a_loss) = (Vec::new(), false);
    for backup in history {
        if lost.contains(&backup.slot) {
            is_after_a_loss = true;
        } else if !backup.origin.possibly_stale && std::mem::take(&mut is_after_a_loss) {
            // Once the revision has climbed back, only this one shows that it had dropped.
            evidence.push(backup.slot);
        }
    }
    // The cluster's first backup shows that another one went on writing beside it.
    let is_own =
        |backup: &Backup| history.last().is_some_and(|last| last.origin.cluster_id == backup.origin.cluster_id);
    if let Some(first) = history.iter().position(is_own).filter(|&first| !history[first..].iter().all(is_own)) {
        evidence.push(history[first].slot);
    }
    evidence
}

fn only<'a>(backups: &[Backup<'a>], wanted: impl Fn(&Backup) -> bool) -> Vec<Backup<'a>> {
    backups.iter().copied().filter(|backup| wanted(backup)).collect()
}
