//! Which snapshots `maxBackups` and the tiers keep.

use std::{collections::HashSet, num::NonZeroUsize};

use jiff::{Timestamp, Zoned, tz::TimeZone};

use super::backup::Backup;

/// How many snapshots a schedule keeps, besides those that the change log needs.
#[derive(Clone, Debug)]
pub enum Count {
    All,
    Newest(NonZeroUsize),
    /// The newest backup of each of so many hours, days, weeks and months. Periods without a backup do not count.
    Tiers {
        counts: [usize; 4],
        zone: TimeZone,
    },
}

/// Identifies the hour, day, week or month that a time falls in.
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

impl Count {
    /// The slots that each tier keeps, finest tier and newest slot first. `backups` are oldest first.
    pub(crate) fn tiers(&self, backups: &[Backup]) -> Vec<Vec<Timestamp>> {
        let slots = backups.iter().rev().map(|backup| backup.slot);
        match self {
            Self::All => vec![slots.collect()],
            Self::Newest(count) => vec![slots.take(count.get()).collect()],
            Self::Tiers { counts, zone } => {
                let tier = |(&count, period): (&usize, Period)| {
                    let mut periods = HashSet::new();
                    let is_newest_of_period =
                        |backup: &&Backup| periods.insert(period(&backup.origin.started_at.to_zoned(zone.clone())));
                    backups.iter().rev().filter(is_newest_of_period).take(count).map(|backup| backup.slot).collect()
                };
                counts.iter().zip(PERIODS).filter(|(count, _)| **count > 0).map(tier).collect()
            }
        }
    }
}
