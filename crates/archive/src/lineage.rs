//! Tells the backups that a cluster carries on from those whose data it may have lost.

use std::collections::HashSet;

use crate::Origin;

/// A restore moves the revision on by a thousand million. A cluster that is not even half as far ahead of a backup was
/// not restored after it.
const RESTORED_LEAD: i64 = 500_000_000;

/// Whether a cluster at revision `later` has been restored since it, or its predecessor, was at `earlier`.
pub fn is_restored_past(earlier: i64, later: i64) -> bool {
    later.saturating_sub(earlier) >= RESTORED_LEAD
}

/// For each backup, oldest first, whether it may be the only copy of data that the last one's cluster does not have.
///
/// That is so after the cluster ID has changed or the revision has dropped, however far it has climbed since, until
/// there is a restore. It is also so for another cluster that writes to the same path.
pub(crate) fn lost(backups: &[&Origin]) -> Vec<bool> {
    let Some(&current) = backups.last() else { return Vec::new() };
    let first_own = backups.iter().position(|it| it.cluster_id == current.cluster_id).unwrap_or(0);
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
            let marks: String =
                lost(&origins.iter().collect::<Vec<_>>()).iter().map(|&it| if it { 'x' } else { '.' }).collect();
            assert_eq!(marks, expected, "{history:?}");
        }
    }
}
