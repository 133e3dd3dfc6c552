//! Decides whether an EtcdBackup is due.

use std::num::NonZeroU32;

use jiff::Timestamp;
use quorate_core::{
    api::{Condition, EtcdBackup, EtcdBackupSpec, EtcdBackupStatus},
    schedule::{Cursor, Schedule},
};

use crate::report::READY;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    /// A one-shot backup to which coreos/etcd-operator gave a result. Running it again would overwrite its object.
    Inherited,
    /// A one-shot backup that succeeded.
    Finished,
    Wait {
        until: Timestamp,
    },
    /// A schedule was edited between runs. Try its settings now, so that a mistake does not wait for the next slot.
    Check {
        next: Timestamp,
    },
    /// A one-shot backup has no slot.
    Run {
        slot: Option<Timestamp>,
    },
}

pub fn schedule(spec: &EtcdBackupSpec) -> Option<Schedule> {
    NonZeroU32::new(spec.backup_policy?.backup_interval_in_second?).map(Schedule::every)
}

pub fn plan(backup: &EtcdBackup, status: &EtcdBackupStatus, now: Timestamp) -> Step {
    let edited = status.observed_generation != backup.metadata.generation;
    let slot = match schedule(&backup.spec) {
        // Only the old operator leaves a result without a generation.
        None if status.observed_generation.is_none() && (status.succeeded || !status.reason.is_empty()) => {
            return Step::Inherited;
        }
        None if status.succeeded => return Step::Finished,
        None => None,
        Some(schedule) => {
            let cursor = status.schedule.unwrap_or_else(|| Cursor::new(now));
            let Some(slot) = schedule.due(&cursor, now) else {
                let next = schedule.next(&cursor);
                let in_doubt = edited || Condition::find(&status.conditions, READY).is_some_and(|it| !it.is_true());
                return if status.succeeded && in_doubt { Step::Check { next } } else { Step::Wait { until: next } };
            };
            Some(slot)
        }
    };
    match status.retry {
        Some(retry) if now < retry.not_before && !edited => Step::Wait { until: retry.not_before },
        _ => Step::Run { slot },
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::testing::{at, backup};

    fn step(interval: u32, status: Value, now: i64) -> Step {
        plan(&backup(interval), &serde_json::from_value(status).unwrap(), at(now))
    }

    #[test]
    fn a_one_shot_is_retried_until_it_succeeds() {
        assert_eq!(step(0, json!({}), 0), Step::Run { slot: None });
        assert_eq!(step(0, json!({"observedGeneration": 2, "Reason": "no Secret"}), 0), Step::Run { slot: None });
        assert_eq!(step(0, json!({"observedGeneration": 1, "succeeded": true}), 0), Step::Finished);
    }

    #[test]
    fn the_old_operators_result_ends_a_one_shot_but_not_a_schedule() {
        for status in [json!({"succeeded": true}), json!({"Reason": "failed", "lastSuccessDate": null})] {
            assert_eq!(step(0, status.clone(), 7), Step::Inherited);
            assert_eq!(step(60, status, 7), Step::Run { slot: Some(at(7)) });
        }
    }

    #[test]
    fn a_schedule_waits_for_its_slot_and_catches_up_once() {
        let status = json!({"schedule": {"anchor": at(0), "lastSlot": at(60)}});
        assert_eq!(step(60, status.clone(), 119), Step::Wait { until: at(120) });
        assert_eq!(step(60, status, 12_030), Step::Run { slot: Some(at(12_000)) });
    }

    #[test]
    fn an_edit_between_runs_is_checked_until_it_works() {
        let status = |seen, ready| {
            let (schedule, ready) = (json!({"anchor": at(0), "lastSlot": at(0)}), Condition::new(READY, ready, "", ""));
            json!({"succeeded": true, "observedGeneration": seen, "schedule": schedule, "conditions": [ready]})
        };
        assert_eq!(step(60, status(1, true), 5), Step::Check { next: at(60) });
        assert_eq!(step(60, status(2, false), 5), Step::Check { next: at(60) });
        assert_eq!(step(60, status(2, true), 5), Step::Wait { until: at(60) });
    }

    #[test]
    fn an_edit_cuts_the_back_off_short() {
        let status = |seen| json!({"observedGeneration": seen, "retry": {"failures": 5, "notBefore": at(32)}});
        assert_eq!(step(0, status(2), 31), Step::Wait { until: at(32) });
        assert_eq!(step(0, status(2), 32), Step::Run { slot: None });
        assert_eq!(step(0, status(1), 31), Step::Run { slot: None });
    }
}
