use serde_json::{Value, from_value, json};

use super::*;
use crate::{
    report,
    testing::{at, attempt, backup, success},
};

const HOUR: i64 = 3600;

/// An EtcdBackup, and what the operator does to its status.
struct Life {
    backup: EtcdBackup,
    status: EtcdBackupStatus,
}

impl Life {
    fn new(policy: Value) -> Self {
        Self { backup: backup(policy), status: EtcdBackupStatus::default() }
    }

    fn edit(&mut self, policy: Value) {
        self.backup.spec.backup_policy = from_value(policy).unwrap();
        self.backup.metadata.generation = self.backup.metadata.generation.map(|it| it + 1);
    }

    fn ask(&mut self, value: &str) {
        self.backup.annotations_mut().insert(RUN_NOW_ANNOTATION.into(), value.into());
    }

    fn step(&mut self, now: i64) -> Step {
        plan(&self.backup, &mut self.status, at(now))
    }

    /// Looks at each of these times, lets every run succeed, and returns the times of the runs.
    fn runs(&mut self, times: impl IntoIterator<Item = i64>) -> Vec<i64> {
        let runs = |&now: &i64| {
            let Step::Run { slot } = self.step(now) else { return false };
            report::succeeded(&mut self.status, success(slot, now), &settings::policy(&self.backup.spec), at(now));
            true
        };
        times.into_iter().filter(runs).collect()
    }

    fn fail_upload(&mut self, now: i64) {
        let Step::Run { slot } = self.step(now) else { panic!("nothing is due at {now}") };
        report::started(&mut self.status, attempt(slot, now), at(now));
        let failure = Failure::new("StoreError", "down");
        report::failed(&mut self.status, &failure, &settings::policy(&self.backup.spec), at(now));
    }
}

fn every(seconds: i64) -> Value {
    json!({"backupIntervalInSecond": seconds})
}

fn hours(range: std::ops::Range<i64>) -> impl Iterator<Item = i64> {
    range.map(|hour| hour * HOUR)
}

#[test]
fn a_one_shot_is_retried_until_it_succeeds_and_runs_again_only_on_request() {
    let mut life = Life::new(json!({}));
    life.fail_upload(0);
    assert_eq!(life.runs(0..10), [2]);
    life.edit(json!({"timeoutInSecond": 5}));
    assert_eq!(life.step(10), Step::Finished);
    life.ask("again");
    assert_eq!(life.runs(10..20), [10]);
}

#[test]
fn the_old_operators_result_ends_a_one_shot_but_not_a_schedule() {
    for status in [json!({"succeeded": true}), json!({"Reason": "failed", "lastSuccessDate": null})] {
        let mut life = Life { status: from_value(status).unwrap(), ..Life::new(json!({})) };
        assert_eq!(life.step(7), Step::Inherited);
        report::inherited(&mut life.status, at(7));
        assert_eq!(life.step(7), Step::Inherited);
        life.edit(every(60));
        assert_eq!(life.step(7), Step::Run { slot: Some(at(7)) });
    }
}

#[test]
fn an_inherited_schedule_goes_on_from_its_last_success() {
    let inherited = |succeeded: bool, last: i64| {
        let status = json!({"succeeded": succeeded, "etcdRevision": 5, "lastSuccessDate": at(last)});
        Life { status: from_value(status).unwrap(), ..Life::new(every(60)) }
    };
    let mut life = inherited(true, 100);
    assert_eq!(life.step(130), Step::Check { next: at(160) });
    report::latest_result(&mut life.status, at(130));
    assert!(Condition::find(&life.status.conditions, READY).unwrap().is_true());
    assert_eq!(life.runs(130..230), [160, 220]);

    assert_eq!(inherited(true, 100).runs(1030..1070), [1030, 1060], "missed slots are one run");
    assert_eq!(inherited(false, 100).runs(130..170), [130, 160], "a failed one is tried again");
    assert_eq!(inherited(true, 9000).runs(130..200), [190], "the old operator's clock was ahead");
}

#[test]
fn a_schedule_waits_for_its_slot_and_catches_up_once() {
    for policy in [every(60), json!({"schedule": "* * * * *"})] {
        let mut life = Life::new(policy);
        assert_eq!(life.runs((0..130).chain(12_030..12_100)), [0, 60, 120, 12_030, 12_060]);
        assert_eq!(life.step(12_100), Step::Wait { until: at(12_120) });
    }
}

#[test]
fn a_failed_upload_backs_off_but_not_past_the_next_slot_an_edit_or_a_request() {
    let mut life = Life::new(every(10));
    for (now, until) in [(0, 2), (2, 6), (6, 10), (10, 20)] {
        life.fail_upload(now);
        assert_eq!(life.step(now), Step::Wait { until: at(until) });
    }
    life.ask("now");
    life.fail_upload(11);
    life.edit(every(10));
    assert_eq!(life.runs(12..25), [12, 20]);
    assert_eq!(life.status.last_failure.unwrap().time, at(11));
}

#[test]
fn an_edit_between_runs_is_checked_until_it_works() {
    let mut life = Life::new(every(60));
    life.runs([0]);
    life.edit(every(60));
    assert_eq!(life.step(5), Step::Check { next: at(60) });
    report::not_ready(&mut life.status, &Failure::new("SecretNotFound", ""), at(5));
    assert_eq!(life.step(6), Step::Check { next: at(60) });
    report::latest_result(&mut life.status, at(6));
    assert_eq!(life.step(7), Step::Wait { until: at(60) });
}

#[test]
fn an_edited_schedule_repeats_no_run() {
    let mut life = Life::new(json!({"schedule": "0 2 * * *"}));
    assert_eq!(life.runs(hours(0..10)), [0, 2 * HOUR]);
    life.edit(json!({"schedule": "0 2 * * *", "timeZone": "Atlantic/Azores"}));
    assert_eq!(life.runs(hours(10..30)), [27 * HOUR]);
    life.edit(every(24 * HOUR));
    assert_eq!(life.runs(hours(30..60)), [51 * HOUR]);
}

#[test]
fn an_edit_brings_back_no_slot_from_before_a_request() {
    let mut life = Life::new(json!({"schedule": "0 2 * * *"}));
    life.runs(hours(0..15));
    life.ask("now");
    life.runs([15 * HOUR]);
    life.edit(json!({"schedule": "0 2,14 * * *"}));
    assert_eq!(life.runs(hours(16..30)), [26 * HOUR]);
}

#[test]
fn a_slot_that_is_failing_or_was_missed_outlives_an_edit() {
    for was_tried in [true, false] {
        let mut life = Life::new(json!({"schedule": "0 2 * * *"}));
        life.runs([0]);
        if was_tried {
            life.fail_upload(2 * HOUR);
        }
        life.edit(json!({"schedule": "@monthly"}));
        assert_eq!(life.runs(hours(3..100)), [3 * HOUR]);
    }
}

#[test]
fn a_request_runs_once_and_moves_no_slot() {
    let mut life = Life::new(every(60));
    life.ask("with the first");
    assert_eq!(life.runs(0..1), [0]);
    life.ask("in the same second");
    assert_eq!(life.step(0), Step::Run { slot: Some(at(1)) });
    assert_eq!(life.runs(0..30), [0]);
    life.ask("later");
    assert_eq!(life.runs(30..120), [30, 60]);
    life.ask("with a slot");
    assert_eq!(life.runs(121..200), [121, 180]);
    assert_eq!((life.status.last_request.as_deref(), life.status.request), (Some("with a slot"), None));
}

#[test]
fn an_upload_that_began_before_a_request_does_not_answer_it() {
    let mut life = Life::new(every(60));
    life.fail_upload(0);
    life.ask("now");
    life.step(0);
    report::succeeded(&mut life.status, success(Some(at(0)), 0), &settings::policy(&life.backup.spec), at(0));
    assert_eq!(life.runs(0..30), [0]);
}

#[test]
fn a_suspended_schedule_runs_only_on_request_and_then_catches_up_once() {
    let mut life = Life::new(every(60));
    life.runs([0]);
    life.fail_upload(60);
    life.edit(json!({"backupIntervalInSecond": 60, "suspend": true}));
    assert_eq!(life.step(61), Step::Suspended);
    life.ask("now");
    assert_eq!(life.runs(100..500), [100]);
    life.edit(every(60));
    assert_eq!(life.runs(500..600), [500, 540]);
}

#[test]
fn a_schedule_that_cannot_be_read_names_its_field_and_keeps_its_place() {
    let mut life = Life::new(every(60));
    life.runs([0]);
    life.edit(json!({"schedule": "@daily", "timeZone": "Mars/Olympus"}));
    assert!(matches!(life.step(1), Step::Invalid(it) if it.message.starts_with("spec.backupPolicy.timeZone")));
    life.edit(every(60));
    assert_eq!(life.runs(2..100), [60]);
}

#[test]
fn only_a_run_that_serves_a_slot_counts_as_scheduled() {
    let mut life = Life::new(every(60));
    let is_unscheduled = |life: &mut Life, now| {
        let Step::Run { slot: Some(slot) } = life.step(now) else { panic!("nothing is due at {now}") };
        let verdict = is_unscheduled(&settings::policy(&life.backup.spec), &life.status, slot);
        life.runs([now]);
        verdict
    };
    assert!(!is_unscheduled(&mut life, 0));
    life.ask("now");
    assert!(is_unscheduled(&mut life, 30));
    assert!(!is_unscheduled(&mut life, 60));
    life.edit(json!({"backupIntervalInSecond": 60, "suspend": true}));
    life.ask("while suspended");
    assert!(is_unscheduled(&mut life, 500));
}

#[test]
fn a_schedule_does_not_age_while_a_backup_is_overdue() {
    let mut life = Life::new(every(60));
    let mut ages = Vec::new();
    for now in [0, 60, 90, 120, 6000, 6060] {
        if now == 90 {
            life.ask("now");
        }
        let Step::Run { slot: Some(slot) } = life.step(now) else { panic!("nothing is due at {now}") };
        let (policy, mut success) = (settings::policy(&life.backup.spec), success(Some(slot), now));
        success.stored.schedule_age = schedule_age(&policy, &life.status, slot);
        ages.extend(success.stored.schedule_age);
        report::succeeded(&mut life.status, success, &policy, at(now));
    }
    assert_eq!(ages, [0, 60, 90, 120, 180, 240]);
}

#[test]
fn a_slot_from_before_an_edit_counts_as_scheduled() {
    let mut life = Life::new(every(60));
    life.runs([0]);
    life.edit(every(HOUR));
    assert_eq!(life.step(61), Step::Run { slot: Some(at(60)) });
    assert!(!is_unscheduled(&settings::policy(&life.backup.spec), &life.status, at(60)));
}
