//! Schedules that survive a restart: slots depend only on the spec and on a cursor kept in status.

use std::{num::NonZeroU32, time::Duration};

use jiff::{SignedDuration, Timestamp};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::cron::{self, Cron};
pub use crate::cursor::{Cursor, whole_second};

const FIRST_RETRY: Duration = Duration::from_secs(2);
const LONGEST_RETRY: Duration = Duration::from_secs(120);

/// When runs are due. Slots fall on whole seconds.
#[derive(Clone, Debug)]
pub enum Schedule {
    /// Seconds apart, counted from the last slot that ran.
    Every(NonZeroU32),
    Cron(Box<Cron>),
}

impl Schedule {
    /// Takes what a Kubernetes CronJob takes, unless it would never run.
    pub fn parse(expression: &str, zone: Option<&str>) -> Result<Self, cron::Error> {
        let Some(interval) = expression.trim().strip_prefix("@every ") else {
            return Ok(Self::Cron(Box::new(Cron::new(expression, zone)?)));
        };
        cron::time_zone(zone)?;
        let interval = interval.parse::<kube::core::Duration>();
        let interval = interval.map_err(|error| cron::Error::Expression(expression.to_owned(), error.to_string()))?;
        // As in a CronJob, fractions are dropped and the least is a second.
        let seconds = if interval.is_negative() { 0 } else { Duration::from(interval).as_secs() };
        Ok(Self::Every(NonZeroU32::new(seconds.try_into().unwrap_or(u32::MAX)).unwrap_or(NonZeroU32::MIN)))
    }

    /// The slot to run now, if any. Of several missed slots it is the latest.
    pub fn due(&self, cursor: &Cursor, now: Timestamp) -> Option<Timestamp> {
        let interval = match self {
            Self::Every(seconds) => i64::from(seconds.get()),
            Self::Cron(cron) => return cron.due(cursor, now),
        };
        let first = self.next(cursor);
        if now < first {
            return cursor.last_slot.is_none().then_some(first);
        }
        let late = now.duration_since(first).as_secs();
        Some(later(first, SignedDuration::from_secs(late - late % interval)))
    }

    /// The earliest slot that has not run. It may be in the past.
    pub fn next(&self, cursor: &Cursor) -> Timestamp {
        cursor.last_slot.map_or(cursor.anchor, |slot| self.after(slot))
    }

    /// The slot that follows `slot`.
    pub fn after(&self, slot: Timestamp) -> Timestamp {
        match self {
            Self::Every(seconds) => later(slot, SignedDuration::from_secs(seconds.get().into())),
            Self::Cron(cron) => cron.after(slot).unwrap_or(Timestamp::MAX),
        }
    }

    /// Adjusts the cursor after the schedule was edited.
    ///
    /// The last run counts as whichever new slot is nearest to it. So moving a daily run to a later hour does not
    /// repeat today's, and moving it to an earlier one does not skip it.
    pub fn take_over(&self, cursor: &mut Cursor, now: Timestamp) {
        let (Self::Cron(cron), Some(last)) = (self, cursor.last_slot) else { return };
        if let (Some(before), Some(after)) = (cron.at_or_before(last), cron.after(last))
            && after <= now
            && after.duration_since(last) < last.duration_since(before)
        {
            cursor.complete(after);
        }
    }
}

/// The back-off after a failure. It is kept in status, so that a restart does not reset it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Retry {
    /// Attempts that failed in a row.
    #[schemars(range(max = u32::MAX))]
    pub failures: u32,
    /// The next attempt waits until then, unless the spec is edited.
    pub not_before: Timestamp,
}

impl Retry {
    /// One more failure: waits 2 s after the first, and twice as long after each, up to 2 minutes.
    pub fn after_failure(earlier: Option<Self>, now: Timestamp) -> Self {
        let before = earlier.map_or(0, |retry| retry.failures);
        let delay = FIRST_RETRY.saturating_mul(2u32.saturating_pow(before)).min(LONGEST_RETRY);
        let not_before = whole_second(now).checked_add(delay).unwrap_or(Timestamp::MAX);
        Self { failures: before.saturating_add(1), not_before }
    }
}

/// The time from `now` to `then`, or zero if that has passed.
pub fn until(then: Timestamp, now: Timestamp) -> Duration {
    then.duration_since(now).try_into().unwrap_or_default()
}

fn later(time: Timestamp, by: SignedDuration) -> Timestamp {
    time.checked_add(by).unwrap_or(Timestamp::MAX)
}

#[cfg(test)]
mod tests {
    use proptest::{
        collection::vec,
        prelude::*,
        test_runner::{Config, RngSeed},
    };

    use super::*;

    fn at(second: i64) -> Timestamp {
        Timestamp::from_second(second).unwrap()
    }

    fn every(seconds: u32) -> Schedule {
        Schedule::Every(NonZeroU32::new(seconds).unwrap())
    }

    proptest! {
        #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

        /// The naive version walks the grid from the anchor and remembers every slot that ran.
        #[test]
        fn agrees_with_walking_the_grid(interval in 1..40u32, wakes in vec((0..90_000i64, any::<bool>()), 1..60)) {
            let mut millis = 1_000_700;
            let mut cursor = Cursor::new(Timestamp::from_millisecond(millis).unwrap());
            let mut ran = Vec::new();
            for (pause, succeeds) in wakes {
                millis += pause;
                let latest = (1000..).step_by(interval as usize).take_while(|slot| slot * 1000 <= millis).last().unwrap();
                let due = every(interval).due(&cursor, Timestamp::from_millisecond(millis).unwrap());
                prop_assert_eq!(due, (!ran.contains(&latest)).then(|| at(latest)));
                if let (Some(slot), true) = (due, succeeds) {
                    cursor.complete(slot);
                    ran.push(latest);
                    prop_assert_eq!(every(interval).next(&cursor), at(latest + i64::from(interval)));
                }
            }
        }
    }

    /// The times are those that robfig/cron 3.0.1, which Kubernetes uses, gave for the same expressions.
    #[test]
    fn what_a_cron_job_takes_runs_at_the_same_times() {
        for line in include_str!("cron/cron_job_times.txt").lines() {
            let (expression, times) = line.split_once("| ").unwrap();
            let schedule = Schedule::parse(expression, None).unwrap();
            let mut slot = "2026-01-01T00:07:00Z".parse().unwrap();
            for time in times.split(' ') {
                slot = schedule.after(slot);
                assert_eq!(slot.to_string(), format!("{time}Z"), "{expression}");
            }
        }
    }

    #[test]
    fn a_bad_interval_or_its_zone_is_refused_by_field() {
        for (expression, zone, field) in
            [("@every 1d", "UTC", "schedule"), ("@every ", "UTC", "schedule"), ("@every 1h", "Mars", "timeZone")]
        {
            assert!(Schedule::parse(expression, Some(zone)).unwrap_err().to_string().starts_with(field));
        }
    }

    #[test]
    fn an_edited_interval_counts_from_the_last_run() {
        let cursor = Cursor { anchor: at(0), last_slot: Some(at(600)) };
        assert_eq!(every(70).due(&cursor, at(669)), None);
        assert_eq!(every(70).due(&cursor, at(670)), Some(at(670)));
    }

    #[test]
    fn moving_a_daily_run_neither_repeats_nor_skips_a_day() {
        let hour = |hours: i64| at(hours * 3600);
        for (last, expression, now, due) in [
            (hour(26), "0 3 * * *", hour(34), None),
            (hour(4), "0 2 * * *", hour(27), Some(hour(26))),
            (hour(26), "0 * * * *", hour(34), Some(hour(34))),
        ] {
            let schedule = Schedule::parse(expression, None).unwrap();
            let mut cursor = Cursor { anchor: at(0), last_slot: Some(last) };
            schedule.take_over(&mut cursor, now);
            assert_eq!(schedule.due(&cursor, now), due, "{expression}");
        }
    }

    #[test]
    fn a_clock_that_goes_back_repeats_no_slot() {
        let mut cursor = Cursor::new(at(100));
        assert_eq!(every(10).due(&cursor, at(50)), Some(at(100)));
        cursor.complete(at(120));
        cursor.complete(at(110));
        assert_eq!((50..130).find_map(|now| every(10).due(&cursor, at(now))), None);
    }

    #[test]
    fn retries_double_up_to_two_minutes() {
        let retries = std::iter::successors(Some(Retry::after_failure(None, at(0))), |&earlier| {
            Some(Retry::after_failure(Some(earlier), at(0)))
        });
        let waits: Vec<_> = retries.take(100).map(|retry| retry.not_before.as_second()).collect();
        assert_eq!((&waits[..8], waits[99]), (&[2, 4, 8, 16, 32, 64, 120, 120][..], 120));
    }
}
