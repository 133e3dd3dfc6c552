//! Which of a schedule's backups to delete.

use std::{collections::HashSet, num::NonZeroUsize};

use jiff::{Timestamp, Zoned, tz::TimeZone};

use crate::{Origin, lineage};

/// Which backups a schedule keeps, beside the one that it has just taken.
#[derive(Clone, Debug)]
pub enum Retention {
    All,
    Newest(NonZeroUsize),
    /// The newest backup of each of so many hours, days, weeks and months. Periods without a backup do not count.
    Tiers {
        counts: [usize; 4],
        zone: TimeZone,
    },
}

/// Tells one hour, day, week or month from the next.
type Period = fn(&Zoned) -> (i64, i64);

const PERIODS: [Period; 4] = [
    // With the offset, since an hour comes twice when clocks go back.
    |time| {
        let offset = i64::from(time.offset().seconds());
        ((time.timestamp().as_second() + offset).div_euclid(3600), offset)
    },
    |time| (time.year().into(), time.day_of_year().into()),
    |time| (time.date().iso_week_date().year().into(), time.date().iso_week_date().week().into()),
    |time| (time.year().into(), time.month().into()),
];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Backup<'a> {
    /// A schedule serves its slots in order, whatever the clocks of its operators say.
    pub slot: Timestamp,
    pub origin: &'a Origin,
}

#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Verdict {
    /// The slots to delete, oldest first.
    pub expired: Vec<Timestamp>,
    /// The change log is kept from this slot's backup on: the oldest that the finest tier keeps.
    pub log_from: Timestamp,
    /// The slots whose data the cluster may have lost. They are neither counted nor deleted.
    pub lost: Vec<Timestamp>,
}

impl Retention {
    /// Only slots before `current` are judged. A holder that wakes up late has an old `current`, and the slots after
    /// it hold its successor's backups.
    pub(crate) fn judge(&self, backups: &[Backup], current: Backup) -> Verdict {
        let mut history: Vec<_> =
            backups.iter().copied().filter(|it| it.slot < current.slot).chain([current]).collect();
        history.sort_by_key(|backup| backup.slot);
        let verdicts = lineage::lost(&history.iter().map(|it| it.origin).collect::<Vec<_>>());
        let (mut earlier, mut lost, mut witnesses, mut after_a_loss) = (Vec::new(), Vec::new(), Vec::new(), false);
        for (backup, is_lost) in history.into_iter().zip(verdicts).filter(|(it, _)| it.slot < current.slot) {
            if is_lost {
                lost.push(backup.slot);
                after_a_loss = true;
                continue;
            }
            // The first backup after a loss is the only sign of it, once the revision has climbed back.
            if !backup.origin.possibly_stale && std::mem::take(&mut after_a_loss) {
                witnesses.push(backup.slot);
            }
            earlier.push(backup);
        }
        earlier.reverse();
        // A stale backup is no substitute for a good one, so each kind is counted by itself.
        let is_stale = current.origin.possibly_stale;
        let (mut alike, unlike): (Vec<_>, Vec<_>) =
            earlier.into_iter().partition(|it| it.origin.possibly_stale == is_stale);
        alike.insert(0, current);

        let tiers = self.keep(&alike);
        let log_from = tiers.first().and_then(|finest| finest.last()).copied().unwrap_or(current.slot);
        let kept: HashSet<_> = tiers.into_iter().flatten().chain([current.slot]).chain(witnesses).collect();
        let outlived = unlike.iter().filter(|it| !is_stale && it.slot < log_from && !matches!(self, Self::All));
        let mut expired: Vec<_> =
            alike.iter().chain(outlived).map(|it| it.slot).filter(|it| !kept.contains(it)).collect();
        expired.sort();
        Verdict { expired, log_from, lost }
    }

    /// The slots that each tier keeps, finest tier and newest slot first.
    fn keep(&self, newest_first: &[Backup]) -> Vec<Vec<Timestamp>> {
        let slots = newest_first.iter().map(|backup| backup.slot);
        match self {
            Self::All => vec![slots.collect()],
            Self::Newest(count) => vec![slots.take(count.get()).collect()],
            Self::Tiers { counts, zone } => {
                let tier = |(&count, period): (&usize, Period)| {
                    let mut seen = HashSet::new();
                    let is_first = |it: &&Backup| seen.insert(period(&it.origin.started_at.to_zoned(zone.clone())));
                    newest_first.iter().filter(is_first).take(count).map(|backup| backup.slot).collect()
                };
                counts.iter().zip(PERIODS).filter(|(count, _)| **count > 0).map(tier).collect()
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::{collection::btree_map, prelude::*, sample::Index};

    use super::*;
    use crate::testing::{at, origin, seeded};

    fn backup(origin: &Origin) -> Backup<'_> {
        Backup { slot: origin.started_at, origin }
    }

    /// Asks of each backup by itself whether some rule keeps it, with periods named as a calendar would.
    fn naive(all: &[Origin], current: &Origin, retention: &Retention) -> Vec<Timestamp> {
        let past = || all.iter().filter(|it| it.started_at <= current.started_at);
        let is_lost = |one: &Origin| past().any(|it| it.started_at > one.started_at && it.revision < one.revision);
        let judged = |it: &&Origin| it.started_at <= current.started_at && !is_lost(it);
        let before = |one: &Origin| past().filter(|it| it.started_at < one.started_at).max_by_key(|it| it.started_at);
        let is_kept = |one: &Origin| {
            let newer = || all.iter().filter(judged).filter(|it| it.started_at > one.started_at);
            match retention {
                Retention::All => true,
                Retention::Newest(count) => newer().count() < count.get(),
                Retention::Tiers { counts, zone } => {
                    counts.iter().zip(["%F %H %z", "%F", "%G %V", "%Y %m"]).any(|(count, name)| {
                        let period = |it: &Origin| it.started_at.to_zoned(zone.clone()).strftime(name).to_string();
                        let later: HashSet<_> = newer().map(period).collect();
                        !later.contains(&period(one)) && later.len() < *count
                    })
                }
            }
        };
        let mut expired: Vec<_> = all
            .iter()
            .filter(judged)
            .filter(|it| *it != current && !is_kept(it) && !before(it).is_some_and(is_lost))
            .map(|it| it.started_at)
            .collect();
        expired.sort();
        expired
    }

    fn retention() -> impl Strategy<Value = Retention> {
        let zone = |rule: &str| TimeZone::posix(rule).unwrap();
        let zones = prop_oneof![Just(zone("CET-1CEST,M3.5.0,M10.5.0/3")), Just(zone("IST-5:30"))];
        prop_oneof![
            1 => Just(Retention::All),
            2 => (1..8usize).prop_map(|count| Retention::Newest(NonZeroUsize::new(count).unwrap())),
            6 => (prop::array::uniform4(0..4usize), zones).prop_map(|(counts, zone)| Retention::Tiers { counts, zone }),
        ]
    }

    /// The night on which Europe's clocks go back in 2026.
    const NIGHT: i64 = 1_792_890_000;

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn agrees_with_the_naive_rule(
            all in btree_map(prop_oneof![-9_000..9_000i64, -900_000..900_000i64, -9_000_000..9_000_000i64], prop_oneof![1 => 995..1000i64, 12 => Just(1000i64)], 1..30)
                .prop_map(|map| map.into_iter().map(|(second, revision)| origin(revision, NIGHT + second)).collect::<Vec<_>>())
                .prop_shuffle(),
            current: Index,
            retention in retention(),
        ) {
            let current = current.get(&all);
            let verdict = retention.judge(&all.iter().map(backup).collect::<Vec<_>>(), backup(current));
            prop_assert!(!verdict.expired.contains(&verdict.log_from));
            prop_assert_eq!(verdict.expired, naive(&all, current, &retention));
        }
    }

    fn expired(all: &[Origin], keep: usize) -> Vec<Timestamp> {
        let backups: Vec<_> = all.iter().map(backup).collect();
        Retention::Newest(NonZeroUsize::new(keep).unwrap()).judge(&backups, backups[all.len() - 1]).expired
    }

    #[test]
    fn stale_backups_never_push_out_a_good_one() {
        let stale = |second| Origin { possibly_stale: true, ..origin(5, second) };
        let all = [origin(5, 1), stale(2), stale(3), stale(4), origin(6, 5), origin(7, 6)];
        assert_eq!(expired(&all[..4], 2), [at(2)]);
        assert_eq!(expired(&all[..5], 2), []);
        assert_eq!(expired(&all, 2), [at(1), at(2), at(3), at(4)]);
    }

    #[test]
    fn an_emptied_cluster_that_overtakes_the_real_one_still_spares_it_until_a_restore() {
        for emptied in ["c1", "c2"] {
            let of =
                |cluster: &str, revision, second| Origin { cluster_id: cluster.into(), ..origin(revision, second) };
            let all = [
                of("c1", 900, 1),
                of(emptied, 5, 2),
                of(emptied, 950, 3),
                of(emptied, 999, 4),
                of("c3", 1_000_005_000, 5),
            ];
            assert_eq!(expired(&all[..4], 1), [at(3)]);
            assert_eq!(expired(&all, 1), [at(1), at(2), at(3), at(4)]);
        }
    }
}
