//! Stage 3: the one thing to do next. It is the step of the first rule that gives one.

use jiff::Timestamp;
use quorate_core::{
    api::Condition,
    reason::{Finding, condition::READY},
};

use crate::view::BackupView;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Step {
    /// coreos/etcd-operator finished this one-shot backup. Running it again would overwrite its object.
    Inherited,
    Invalid(Finding),
    /// A one-shot backup has succeeded.
    Finished,
    Suspended,
    /// The cluster is stopped. What falls due is served once it has woken.
    Hibernated,
    /// Try the schedule's settings now, so that a mistake shows before the next slot.
    Check {
        next: Timestamp,
    },
    Wait {
        until: Timestamp,
    },
    /// A one-shot backup has no slot.
    Run {
        slot: Option<Timestamp>,
    },
}

/// Each rule may assume that those above it gave no step. If none does, a backup is due.
const RULES: &[fn(&BackupView) -> Option<Step>] = &[
    inherited,
    invalid_schedule,
    hibernated,
    // A request also runs a backup that is finished or suspended.
    requested,
    finished,
    suspended,
    between_slots,
];

pub fn next(view: &BackupView) -> Step {
    RULES.iter().find_map(|rule| rule(view)).unwrap_or_else(|| run_or_back_off(view))
}

fn inherited(view: &BackupView) -> Option<Step> {
    view.is_inherited.then_some(Step::Inherited)
}

fn invalid_schedule(view: &BackupView) -> Option<Step> {
    view.next_slot.clone().err().map(Step::Invalid)
}

fn hibernated(view: &BackupView) -> Option<Step> {
    let has_work = view.status.request.is_some() || finished(view).or(suspended(view)).is_none();
    (view.status.is_hibernated() && has_work).then_some(Step::Hibernated)
}

fn requested(view: &BackupView) -> Option<Step> {
    view.status.request.is_some().then(|| run_or_back_off(view))
}

fn finished(view: &BackupView) -> Option<Step> {
    (view.next_slot == Ok(None) && view.status.succeeded).then_some(Step::Finished)
}

fn suspended(view: &BackupView) -> Option<Step> {
    view.policy.suspend.then_some(Step::Suspended)
}

fn between_slots(view: &BackupView) -> Option<Step> {
    let (&Ok(Some(next)), None) = (&view.next_slot, view.status.due_slot) else { return None };
    let is_failing = Condition::find(&view.status.conditions, READY).is_some_and(|ready| !ready.is_true());
    Some(if view.is_edited || is_failing { Step::Check { next } } else { Step::Wait { until: next } })
}

fn run_or_back_off(view: &BackupView) -> Step {
    match view.status.retry.map(|retry| retry.not_before) {
        Some(until) if view.now < until && !view.is_edited && !view.has_new_request => Step::Wait { until },
        _ => Step::Run { slot: view.status.due_slot },
    }
}

#[cfg(test)]
mod tests {
    use kube::ResourceExt;
    use quorate_core::{
        api::{EtcdBackup, EtcdBackupStatus, RUN_NOW_ANNOTATION},
        reason::Reason,
    };
    use serde_json::{Value, from_value, json};

    use super::*;
    use crate::{
        observe::{Observed, demands::Demands},
        settings, status,
        testing::{at, attempt, backup, plan, success},
        view::{self, is_unscheduled, schedule_age},
    };

    const HOUR: i64 = 3600;

    /// An EtcdBackup, and what the operator does to its status.
    struct Case {
        backup: EtcdBackup,
        status: EtcdBackupStatus,
    }

    impl Case {
        fn new(policy: Value) -> Self {
            Self { backup: backup(policy), status: EtcdBackupStatus::default() }
        }

        fn edit(&mut self, policy: Value) {
            self.backup.spec.backup_policy = from_value(policy).unwrap();
            self.backup.metadata.generation = self.backup.metadata.generation.map(|generation| generation + 1);
        }

        fn ask(&mut self, value: &str) {
            self.backup.annotations_mut().insert(RUN_NOW_ANNOTATION.into(), value.into());
        }

        fn view(&self, demands: Demands, now: i64) -> BackupView {
            let backup = EtcdBackup { status: Some(self.status.clone()), ..self.backup.clone() };
            view::build(&Observed { backup, follower: None, demands, now: at(now) })
        }

        fn step(&mut self, now: i64) -> Step {
            plan(&self.backup, &mut self.status, at(now))
        }

        /// Reconciles at each of these times, lets every run succeed, and returns the times of the runs.
        fn runs(&mut self, times: impl IntoIterator<Item = i64>) -> Vec<i64> {
            let runs = |&now: &i64| {
                let Step::Run { slot } = self.step(now) else { return false };
                status::succeeded(&mut self.status, success(slot, now), &settings::policy(&self.backup.spec), at(now));
                true
            };
            times.into_iter().filter(runs).collect()
        }

        fn fail_upload(&mut self, now: i64) {
            let Step::Run { slot } = self.step(now) else { panic!("nothing is due at {now}") };
            status::started(&mut self.status, attempt(slot, now), at(now));
            let failure = Reason::StoreError.because("down");
            status::failed(&mut self.status, &failure, &settings::policy(&self.backup.spec), at(now));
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
        let mut case = Case::new(json!({}));
        case.fail_upload(0);
        assert_eq!(case.runs(0..10), [2]);
        case.edit(json!({"timeoutInSecond": 5}));
        assert_eq!(case.step(10), Step::Finished);
        case.ask("again");
        assert_eq!(case.runs(10..20), [10]);
    }

    #[test]
    fn the_old_operators_result_ends_a_one_shot_but_not_a_schedule() {
        for status in [json!({"succeeded": true}), json!({"Reason": "failed", "lastSuccessDate": null})] {
            let mut case = Case { status: from_value(status).unwrap(), ..Case::new(json!({})) };
            assert_eq!(case.step(7), Step::Inherited);
            assert_eq!(case.step(7), Step::Inherited);
            case.edit(every(60));
            assert_eq!(case.step(7), Step::Run { slot: Some(at(7)) });
        }
    }

    #[test]
    fn an_inherited_schedule_goes_on_from_its_last_success() {
        let inherited = |succeeded: bool, last: i64| {
            let status = json!({"succeeded": succeeded, "etcdRevision": 5, "lastSuccessDate": at(last)});
            Case { status: from_value(status).unwrap(), ..Case::new(every(60)) }
        };
        let mut case = inherited(true, 100);
        assert_eq!(case.step(130), Step::Check { next: at(160) });
        status::show_last_success(&mut case.status, at(130));
        assert!(Condition::find(&case.status.conditions, READY).unwrap().is_true());
        assert_eq!(case.runs(130..230), [160, 220]);

        assert_eq!(inherited(true, 100).runs(1030..1070), [1030, 1060], "missed slots are one run");
        assert_eq!(inherited(false, 100).runs(130..170), [130, 160], "a failed one is tried again");
        assert_eq!(inherited(true, 9000).runs(130..200), [190], "the old operator's clock was ahead");
    }

    #[test]
    fn a_schedule_waits_for_its_slot_and_catches_up_once() {
        for policy in [every(60), json!({"schedule": "* * * * *"})] {
            let mut case = Case::new(policy);
            assert_eq!(case.runs((0..130).chain(12_030..12_100)), [0, 60, 120, 12_030, 12_060]);
            assert_eq!(case.step(12_100), Step::Wait { until: at(12_120) });
        }
    }

    #[test]
    fn a_failed_upload_backs_off_but_not_past_the_next_slot_an_edit_or_a_request() {
        let mut case = Case::new(every(10));
        for (now, until) in [(0, 2), (2, 6), (6, 10), (10, 20)] {
            case.fail_upload(now);
            assert_eq!(case.step(now), Step::Wait { until: at(until) });
        }
        case.ask("now");
        case.fail_upload(11);
        case.edit(every(10));
        assert_eq!(case.runs(12..25), [12, 20]);
        assert_eq!(case.status.last_failure.unwrap().time, at(11));
    }

    #[test]
    fn an_edit_between_runs_is_checked_until_it_works() {
        let mut case = Case::new(every(60));
        case.runs([0]);
        case.edit(every(60));
        assert_eq!(case.step(5), Step::Check { next: at(60) });
        status::not_ready(&mut case.status, &Reason::SecretNotFound.because(""), at(5));
        assert_eq!(case.step(6), Step::Check { next: at(60) });
        status::show_last_success(&mut case.status, at(6));
        assert_eq!(case.step(7), Step::Wait { until: at(60) });
    }

    #[test]
    fn an_edited_schedule_repeats_no_run() {
        let mut case = Case::new(json!({"schedule": "0 2 * * *"}));
        assert_eq!(case.runs(hours(0..10)), [0, 2 * HOUR]);
        case.edit(json!({"schedule": "0 2 * * *", "timeZone": "Atlantic/Azores"}));
        assert_eq!(case.runs(hours(10..30)), [27 * HOUR]);
        case.edit(every(24 * HOUR));
        assert_eq!(case.runs(hours(30..60)), [51 * HOUR]);
    }

    #[test]
    fn an_edit_brings_back_no_slot_from_before_a_request() {
        let mut case = Case::new(json!({"schedule": "0 2 * * *"}));
        case.runs(hours(0..15));
        case.ask("now");
        case.runs([15 * HOUR]);
        case.edit(json!({"schedule": "0 2,14 * * *"}));
        assert_eq!(case.runs(hours(16..30)), [26 * HOUR]);
    }

    #[test]
    fn a_slot_that_is_failing_or_was_missed_outlives_an_edit() {
        for was_tried in [true, false] {
            let mut case = Case::new(json!({"schedule": "0 2 * * *"}));
            case.runs([0]);
            if was_tried {
                case.fail_upload(2 * HOUR);
            }
            case.edit(json!({"schedule": "@monthly"}));
            assert_eq!(case.runs(hours(3..100)), [3 * HOUR]);
        }
    }

    #[test]
    fn a_request_runs_once_and_moves_no_slot() {
        let mut case = Case::new(every(60));
        case.ask("with the first");
        assert_eq!(case.runs(0..1), [0]);
        case.ask("in the same second");
        assert_eq!(case.step(0), Step::Run { slot: Some(at(1)) });
        assert_eq!(case.runs(0..30), [0]);
        case.ask("later");
        assert_eq!(case.runs(30..120), [30, 60]);
        case.ask("with a slot");
        assert_eq!(case.runs(121..200), [121, 180]);
        assert_eq!((case.status.last_request.as_deref(), case.status.request), (Some("with a slot"), None));
    }

    #[test]
    fn an_upload_that_began_before_a_request_does_not_answer_it() {
        let mut case = Case::new(every(60));
        case.fail_upload(0);
        case.ask("now");
        case.step(0);
        status::succeeded(&mut case.status, success(Some(at(0)), 0), &settings::policy(&case.backup.spec), at(0));
        assert_eq!(case.runs(0..30), [0]);
    }

    #[test]
    fn a_suspended_schedule_runs_only_on_request_and_then_catches_up_once() {
        let mut case = Case::new(every(60));
        case.runs([0]);
        case.fail_upload(60);
        case.edit(json!({"backupIntervalInSecond": 60, "suspend": true}));
        assert_eq!(case.step(61), Step::Suspended);
        assert!(Condition::find(&case.status.conditions, READY).is_some_and(Condition::is_true));
        case.ask("now");
        assert_eq!(case.runs(100..500), [100]);
        case.edit(every(60));
        assert_eq!(case.runs(500..600), [500, 540]);
    }

    #[test]
    fn a_schedule_that_cannot_be_read_names_its_field_and_keeps_its_place() {
        let mut case = Case::new(every(60));
        case.runs([0]);
        case.edit(json!({"schedule": "@daily", "timeZone": "Mars/Olympus"}));
        assert!(
            matches!(case.step(1), Step::Invalid(finding) if finding.message.starts_with("spec.backupPolicy.timeZone"))
        );
        case.edit(every(60));
        assert_eq!(case.runs(2..100), [60]);
    }

    #[test]
    fn only_a_run_that_serves_a_slot_counts_as_scheduled() {
        let mut case = Case::new(every(60));
        let is_unscheduled = |case: &mut Case, now| {
            let Step::Run { slot: Some(slot) } = case.step(now) else { panic!("nothing is due at {now}") };
            let verdict = is_unscheduled(&settings::policy(&case.backup.spec), &case.status, slot);
            case.runs([now]);
            verdict
        };
        assert!(!is_unscheduled(&mut case, 0));
        case.ask("now");
        assert!(is_unscheduled(&mut case, 30));
        assert!(!is_unscheduled(&mut case, 60));
        case.edit(json!({"backupIntervalInSecond": 60, "suspend": true}));
        case.ask("while suspended");
        assert!(is_unscheduled(&mut case, 500));
    }

    #[test]
    fn a_schedule_does_not_age_while_a_backup_is_overdue() {
        let mut case = Case::new(every(60));
        let mut ages = Vec::new();
        for now in [0, 60, 90, 120, 6000, 6060] {
            if now == 90 {
                case.ask("now");
            }
            let Step::Run { slot: Some(slot) } = case.step(now) else { panic!("nothing is due at {now}") };
            let (policy, mut success) = (settings::policy(&case.backup.spec), success(Some(slot), now));
            success.stored.schedule_age = schedule_age(&policy, &case.status, slot);
            ages.extend(success.stored.schedule_age);
            status::succeeded(&mut case.status, success, &policy, at(now));
        }
        assert_eq!(ages, [0, 60, 90, 120, 180, 240]);
    }

    #[test]
    fn a_slot_from_before_an_edit_counts_as_scheduled() {
        let mut case = Case::new(every(60));
        case.runs([0]);
        case.edit(every(HOUR));
        assert_eq!(case.step(61), Step::Run { slot: Some(at(60)) });
        assert!(!is_unscheduled(&settings::policy(&case.backup.spec), &case.status, at(60)));
    }

    #[test]
    fn an_edit_clears_a_failure_that_has_stalled_and_no_other() {
        let conditions = |is_edited: bool, types: &[&str]| {
            let mut case = Case::new(every(60));
            case.runs([0]);
            case.status.conditions = types.iter().map(|type_| Condition::new(type_, true, "", "")).collect();
            case.backup.metadata.generation = Some(2 + i64::from(is_edited));
            let left = case.view(Demands::default(), 1).status.conditions;
            left.into_iter().map(|condition| condition.type_).collect::<Vec<_>>()
        };
        assert_eq!(conditions(true, &["Ready", "Stalled", "Other"]), ["Other"]);
        assert_eq!(conditions(false, &["Ready", "Stalled"]), ["Ready", "Stalled"]);
        assert_eq!(conditions(true, &["Ready"]), ["Ready"]);
    }

    #[test]
    fn only_a_backup_with_work_to_do_waits_for_a_hibernation_to_end() {
        let asleep = Demands { is_hibernated: true, ..Demands::default() };
        let mut case = Case::new(every(60));
        assert_eq!(next(&case.view(asleep, 0)), Step::Hibernated);
        case.edit(json!({"backupIntervalInSecond": 60, "suspend": true}));
        let suspended = case.view(asleep, 0);
        assert_eq!((next(&suspended), suspended.status.due_slot), (Step::Suspended, None));
        case.ask("now");
        assert_eq!(next(&case.view(asleep, 0)), Step::Hibernated);
    }

    #[test]
    fn an_upgrade_gets_one_run_that_begins_no_earlier_than_it_asked() {
        let mut case = Case::new(every(60));
        case.runs([0]);
        let after = |second| Demands { backup_after: Some(at(second)), ..Demands::default() };
        assert_eq!(next(&case.view(after(0), 10)), Step::Wait { until: at(60) });
        assert_eq!(next(&case.view(after(10), 10)), Step::Run { slot: Some(at(10)) });
        let policy = settings::policy(&case.backup.spec);
        let is_extra = |demands, slot| view::is_for_upgrade(&policy, demands, &case.status, at(slot));
        assert_eq!([is_extra(after(10), 10), is_extra(after(10), 60), is_extra(after(0), 10)], [true, false, false]);
    }

    #[test]
    fn a_run_looks_only_for_earlier_tries_at_its_own_slot() {
        let mut case = Case::new(every(60));
        case.runs([0]);
        case.status.leftovers = [59, 60, 61, 70].map(|slot| attempt(Some(at(slot)), slot)).into();
        case.status.leftovers[2].unscheduled = true;
        let found = view::leftovers_for(&settings::policy(&case.backup.spec), &case.status, at(70));
        assert_eq!(found, case.status.leftovers[1..2]);
    }
}
