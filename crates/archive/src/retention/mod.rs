//! Which of a schedule's backups to delete.

mod backup;
mod count;
#[cfg(test)]
mod tests;
mod window;

use std::{collections::HashSet, time::Duration};

pub(crate) use backup::Backup;
pub use backup::InUse;
pub use count::Count;
use jiff::Timestamp;

use crate::lineage;

/// What a schedule keeps, beside the backup that it has just taken.
#[derive(Clone, Debug)]
pub struct Retention {
    pub count: Count,
    /// How far back the change log, and backups outside the schedule, are kept. `None` is for ever.
    pub window: Option<Duration>,
    pub in_use: Vec<InUse>,
}

#[derive(Debug)]
pub(crate) struct Verdict {
    /// The slots to delete, oldest first.
    pub expired: Vec<Timestamp>,
    /// The slots whose snapshots the change log is replayed from. The log after them is kept.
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

    /// Only slots before `current` can expire. A deposed lease holder may run with an old `current`, and must not
    /// delete the backups of the new holder.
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
        // Decide twice and keep both results. A missing snapshot must not displace one that is present, but it may be
        // put back, so what it needs is kept too.
        for known in [only(&history, |backup| backup.is_present), history.clone()] {
            bases.extend(window::bases(&only(&known, |backup| !backup.origin.possibly_stale), horizon, length));
            kept.extend(self.counted(&only(&known, |backup| !lost.contains(&backup.slot)), current, horizon));
        }
        for backup in &history {
            let Some(restore) = backup.restore else { continue };
            kept.insert(backup.slot);
            // A finished restore must not pin the log of the running chain, which would then grow without end.
            if !restore.is_finished || backup.origin.chain != current.origin.chain {
                bases.insert(backup.slot);
            }
        }
        let slots = history.iter().map(|backup| backup.slot);
        let expired = slots.filter(|slot| !kept.contains(slot) && !bases.contains(slot)).collect();
        Verdict { expired, bases, horizon, lost }
    }

    /// The snapshots that [`Count`] keeps. Stale ones are counted separately, so they never displace a good one.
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

/// The backups that [`lineage::lost`] needs in order to keep detecting a loss.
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
