//! Finds the backups whose data the cluster may have lost.

use std::collections::HashSet;

use crate::Origin;

/// A restore raises the revision by 1,000,000,000. A cluster that is less than half of that ahead of a backup was not
/// restored after it.
const RESTORED_LEAD: i64 = 500_000_000;

/// Whether a cluster at revision `later` has been restored since it, or its predecessor, was at `earlier`.
pub fn is_restored_past(earlier: i64, later: i64) -> bool {
    later.saturating_sub(earlier) >= RESTORED_LEAD
}

/// For each backup, oldest first, whether it may be the only copy of data that the last one's cluster does not have.
///
/// A backup counts as lost if the cluster ID changed or the revision dropped after it, and no restore followed. It
/// stays lost even if the revision climbs back. So do the backups of another cluster that writes to the same path.
pub(crate) fn lost(backups: &[&Origin]) -> Vec<bool> {
    let Some(&current) = backups.last() else { return Vec::new() };
    let first_own = backups.iter().position(|backup| backup.cluster_id == current.cluster_id).unwrap_or(0);
    let mut lowest_since = current.revision;
    // A cluster that went on writing here was not replaced by this one.
    let still_alive: HashSet<_> = backups[first_own..].iter().map(|backup| &backup.cluster_id).collect();
    let judge = |backup: &&Origin| {
        let is_restored_past = is_restored_past(backup.revision, current.revision);
        let is_lost = match backup.cluster_id == current.cluster_id {
            true => backup.revision > lowest_since && !is_restored_past,
            false => still_alive.contains(&backup.cluster_id) || !is_restored_past,
        };
        // A stale member may be behind an earlier backup though nothing was lost.
        if backup.cluster_id == current.cluster_id && !backup.possibly_stale {
            lowest_since = lowest_since.min(backup.revision);
        }
        is_lost
    };
    let mut verdicts: Vec<_> = backups.iter().rev().map(judge).collect();
    verdicts.reverse();
    verdicts
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::origin;

    #[test]
    fn a_drop_or_another_cluster_lasts_until_a_restore() {
        const BUMPED: i64 = 1_000_005_000;
        for (history, expected) in [
            (&[("a", 5), ("a", 5), ("a", 9)][..], "..."),
            (&[("a", 900), ("a", 5), ("a", 5000)], "x.."),
            (&[("a", 900), ("b", 5000)], "x."),
            (&[("a", 900), ("b", 5), ("c", BUMPED)], "..."),
            (&[("a", 900), ("clone", BUMPED), ("a", 901), ("clone", BUMPED)], "x.x."),
        ] {
            let origins: Vec<_> =
                history.iter().map(|&(id, at)| Origin { cluster_id: id.into(), ..origin(at, 0) }).collect();
            let verdicts: String = lost(&origins.iter().collect::<Vec<_>>())
                .iter()
                .map(|&is_lost| if is_lost { 'x' } else { '.' })
                .collect();
            assert_eq!(verdicts, expected, "{history:?}");
        }
    }
}
