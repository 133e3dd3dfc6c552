//! Which of a schedule's backups to delete.

use std::{cmp::Reverse, num::NonZeroUsize};

use jiff::Timestamp;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Backup {
    pub slot: Timestamp,
    pub revision: i64,
}

impl Backup {
    /// A revision above the current one belongs to data that the cluster no longer has, so this may be its only copy.
    pub fn is_ahead_of(&self, current: &Self) -> bool {
        self.revision > current.revision
    }
}

/// The slots to delete, oldest first.
///
/// Only slots before `current` count. A holder that wakes up late has an old `current`, and the slots after it hold
/// its successor's backups.
pub(crate) fn expired(backups: &[Backup], current: &Backup, keep: NonZeroUsize) -> Vec<Timestamp> {
    let counted = backups.iter().filter(|backup| backup.slot < current.slot && !backup.is_ahead_of(current));
    let mut slots: Vec<_> = counted.map(|backup| backup.slot).collect();
    slots.sort_by_key(|&slot| Reverse(slot));
    slots.into_iter().skip(keep.get() - 1).rev().collect()
}

#[cfg(test)]
mod tests {
    use proptest::{collection::btree_map, prelude::*, sample::Index};

    use super::*;
    use crate::testing::{at, seeded};

    /// Deletes the oldest backup that may go, until few enough remain.
    fn naive(mut backups: Vec<Backup>, current: Backup, keep: usize) -> Vec<Timestamp> {
        backups.retain(|backup| backup.revision <= current.revision && backup.slot <= current.slot);
        let mut deleted = Vec::new();
        while backups.len() > keep {
            let oldest = *backups.iter().filter(|backup| **backup != current).min_by_key(|backup| backup.slot).unwrap();
            backups.retain(|backup| *backup != oldest);
            deleted.push(oldest.slot);
        }
        deleted
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn agrees_with_the_naive_rule(
            backups in btree_map(0..100i64, 995..1005i64, 1..20)
                .prop_map(|map| map.into_iter().map(|(s, revision)| Backup { slot: at(s), revision }).collect::<Vec<_>>())
                .prop_shuffle(),
            current: Index,
            keep in 1..8usize,
        ) {
            let current = *current.get(&backups);
            let deleted = expired(&backups, &current, NonZeroUsize::new(keep).unwrap());
            prop_assert!(deleted.iter().all(|slot| *slot < current.slot));
            prop_assert_eq!(deleted, naive(backups, current, keep));
        }
    }
}
