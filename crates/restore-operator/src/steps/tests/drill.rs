use super::*;
use crate::{status::StatusBuilder, testing::restore_of};

fn drill(schedule: &str, phase: RestorePhase) -> RestoreView {
    view_of(restore_of(json!({"etcdBackup": {"name": "b"}, "drill": {"schedule": schedule}})), phase)
}

fn with_status(second: i64, write: impl FnOnce(&mut StatusBuilder, &RestoreView)) -> impl FnOnce(&mut RestoreView) {
    move |view| {
        let mut builder = StatusBuilder { status: view.status.clone(), now: at(second) };
        write(&mut builder, view);
        view.status = EtcdRestoreStatus { source: view.status.source.clone(), ..builder.status };
    }
}

fn passed(schedule: &str) -> RestoreView {
    let succeed = |builder: &mut StatusBuilder, view: &RestoreView| builder.pass_drill(found(7), view);
    drill(schedule, Pending).with(with_status(10, StatusBuilder::start_drill)).with(with_status(14, succeed))
}

fn found(keys: i64) -> StagedSnapshot {
    StagedSnapshot { revision: keys, keys: Some(keys), ..StagedSnapshot::default() }
}

/// Starts a run, has its pod report this data, and takes the step that follows.
fn run(view: RestoreView, second: i64, staged: StagedSnapshot) -> RestoreView {
    let view = view.with(with_status(second, StatusBuilder::start_drill)).with(reporting(Outcome::Staged(staged)));
    let step = view.next_at(second);
    view.with(with_status(second, |builder, view| match step {
        Step::PassDrill(staged) => builder.pass_drill(staged, view),
        Step::FailDrill(staged, finding) => builder.fail_drill(*staged, finding),
        other => panic!("{other:?}"),
    }))
}

fn record(view: &RestoreView) -> &quorate_core::api::DrillStatus {
    view.status.drill.as_ref().unwrap()
}

fn is_ready(view: &RestoreView) -> bool {
    Condition::find(&view.status.conditions, "Ready").unwrap().is_true()
}

#[test]
fn a_drill_runs_at_once_and_then_at_each_slot() {
    assert_eq!(drill("@hourly", Pending).step(), "StartDrill");
    assert_eq!(drill("@hourly", Pending).with(with_status(10, StatusBuilder::start_drill)).step(), "CreatePod");
    let started = drill("@hourly", Staging).with(with_status(10, StatusBuilder::start_drill));
    assert_eq!(started.with(reporting(Outcome::Staged(StagedSnapshot::default()))).step(), "PassDrill");
    assert_eq!(passed("@hourly").status.phase, Some(Succeeded));
    assert_eq!(passed("@hourly").next_at(3599), Step::AwaitDrill(Some(at(3600))));
    assert_eq!(passed("@hourly").next_at(3600), Step::StartDrill);
    assert_eq!(drill("hourly", Pending).step(), "Postpone InvalidSpec");
}

#[test]
fn a_result_stands_during_the_next_run_and_a_failure_is_tried_again_after_a_back_off() {
    let running = passed("* * * * *").with(with_status(60, StatusBuilder::start_drill));
    let running = running.with(with_status(61, |builder, _| builder.staging(Reason::Staging.because(""))));
    assert!(is_ready(&running));
    let failed = running.with(with_status(99, |builder, _| builder.postpone(Reason::SecretNotFound.because(""))));
    assert!(!is_ready(&failed) && failed.status.phase == Some(Failed));
    assert_eq!(failed.status.drill.as_ref().unwrap().last_success.as_ref().unwrap().revision, 7);
    assert_eq!(failed.step(), "BackOff");
    assert_eq!(failed.next_at(101), Step::StartDrill);
    let rarer = failed.with(|view| view.restore.spec.drill.as_mut().unwrap().schedule = "@yearly".into());
    assert_eq!(rarer.next_at(101), Step::StartDrill);
}

#[test]
fn a_pod_that_can_never_start_fails_the_drill() {
    let stuck = drill("@hourly", Staging).with(with_status(10, StatusBuilder::start_drill));
    let stuck = stuck.with(|view| view.pod = pod(view, json!({"waiting": {"reason": "PodInitializing"}})));
    assert!(matches!(stuck.next_at(300), Step::Watch(_)));
    assert!(matches!(stuck.next_at(301), Step::Fail(finding) if finding.reason == Reason::DonorPending));
}

#[test]
fn a_drill_fails_on_data_that_it_does_not_expect_and_waits_for_its_next_slot() {
    let expecting = |data_time: Option<i64>| {
        passed("@hourly").with(|view| {
            let expect = json!({"minKeys": 5, "keys": ["/a", "/b/*"], "maxAge": "1m"});
            view.restore.spec.drill.as_mut().unwrap().expect = from_value(expect).unwrap();
            view.status.source.as_mut().unwrap().taken_at = data_time.map(at);
        })
    };
    assert!(is_ready(&run(expecting(Some(40)), 100, found(5))));
    let mistyped = |view: &mut RestoreView| {
        view.restore.spec.drill.as_mut().unwrap().expect = from_value(json!({"maxAge": "soon"})).unwrap()
    };
    assert!(!is_ready(&run(expecting(Some(40)).with(mistyped), 100, found(5))));
    for (woke, passes) in [(None, true), (Some(at(60)), true), (Some(at(59)), false)] {
        let status = json!({"hibernation": {"since": at(20), "until": woke, "seconds": 0}});
        let backup = from_value(json!({"metadata": {}, "spec": {"storageType": "S3"}, "status": status})).unwrap();
        assert_eq!(is_ready(&run(expecting(Some(0)).with(|view| view.backup = Some(backup)), 100, found(5))), passes);
    }
    for (time, staged, words) in [
        (Some(40), found(4), "minKeys is 5, and there are 4 keys"),
        (Some(39), found(5), "maxAge is 1m, and the data is of 1970-01-01T00:00:39Z"),
        (None, found(5), "no manifest"),
        (Some(40), StagedSnapshot { keys: None, ..found(5) }, "keys cannot be counted"),
        (Some(40), StagedSnapshot { unmatched: vec![1], ..found(5) }, "no key matches \"/b/*\""),
    ] {
        let failed = run(expecting(time), 100, staged.clone())
            .with(with_status(101, |builder, view| builder.await_drill(None, view)));
        assert!(!is_ready(&failed) && failed.status.reason.contains(words), "{}", failed.status.reason);
        let last = &record(&failed).results[0];
        assert_eq!((last.passed, last.keys, last.data_time), (false, staged.keys, time.map(at)));
        assert_eq!(record(&failed).last_success.as_ref().unwrap().revision, 7);
        assert_eq!([failed.next_at(3599), failed.next_at(3600)], [Step::AwaitDrill(Some(at(3600))), Step::StartDrill]);
        assert_eq!(failed.with(|view| view.restore.metadata.generation = Some(2)).step(), "StartDrill");
    }
}

#[test]
fn ten_results_are_kept_and_neither_retries_nor_a_forced_run_erase_a_success() {
    let mut view = (1..=12).fold(passed("@hourly"), |view, keys| run(view, 20 + keys, found(keys)));
    for second in 40..60 {
        view = view.with(with_status(second, StatusBuilder::start_drill));
        view = view.with(with_status(second, |builder, _| builder.fail(Reason::StoreError.because(""))));
    }
    let keys: Vec<_> = record(&view).results.iter().map(|run| run.keys.unwrap_or(0)).collect();
    assert_eq!(keys, [0, 12, 11, 10, 9, 8, 7, 6, 5, 4]);
    assert_eq!(view.step(), "BackOff");
    view.restore.annotations_mut().insert(quorate_core::api::RUN_NOW_ANNOTATION.into(), "1".into());
    assert_eq!(view.step(), "StartDrill");
    assert!(matches!(run(view.clone(), 90, found(1)).next_at(100), Step::AwaitDrill(_)));

    let id = view.id.clone();
    let anew = view.with(with_status(70, |builder, _| builder.begin(&id, None)));
    assert_eq!((record(&anew).last_success.as_ref().unwrap().keys, record(&anew).results.len()), (12, 10));
    assert_eq!(anew.with(|view| view.restore.annotations_mut().clear()).step(), "StartDrill");
}

#[test]
fn a_pass_is_withdrawn_when_the_recipients_change_until_a_snapshot_for_them_has_passed() {
    let backup = |wanted: &str, stored: &str| {
        let spec = json!({"storageType": "S3", "encryption": {"recipients": [wanted]}});
        let member = json!({"id": "1", "clusterID": "1"});
        let last = json!({"path": stored, "size": 1, "sha256": "", "recipients": [stored], "member": member});
        let backup = from_value(json!({"metadata": {}, "spec": spec, "status": {"lastBackup": last}})).unwrap();
        let stored = stored.to_owned();
        move |view: &mut RestoreView| {
            view.backup = Some(backup);
            view.status.source.as_mut().unwrap().recipients = Some(vec![stored]);
        }
    };
    let idle = |view: RestoreView| {
        assert!(matches!(view.next_at(100), Step::AwaitDrill(_)));
        view.with(with_status(100, |builder, view| builder.await_drill(None, view)))
    };
    let proven = idle(passed("@hourly").with(backup("old", "old")));
    assert!(is_ready(&proven));

    let doubted = idle(proven.with(backup("new", "old")));
    assert!(!is_ready(&doubted) && record(&doubted).passed.is_none() && record(&doubted).last_success.is_some());
    assert!(!is_ready(&run(doubted.clone(), 50, found(1))), "that snapshot is for the old key");
    assert!(is_ready(&idle(doubted.clone().with(backup("old", "old")))));

    let due = doubted.with(backup("new", "new"));
    assert_eq!(due.step(), "StartDrill");
    assert!(is_ready(&idle(run(due, 60, found(1)))));
}

#[test]
fn a_snapshot_without_a_manifest_is_read_by_the_version_of_its_cluster() {
    let version = |manifest: Option<&str>, running: &str| {
        let view = drill("@daily", Pending).with(|view| {
            view.status.source.get_or_insert_default().etcd_version = manifest.map(Into::into);
            view.original = Some(Box::new(cluster(json!({"size": 1, "version": running}))));
        });
        view.version().to_string()
    };
    assert_eq!(version(None, "3.7.1"), "3.7.1");
    assert_eq!(version(None, "3.2.21"), quorate_core::api::STAND_IN_VERSION);
    assert_eq!(version(Some("3.5.16"), "3.7.1"), "3.5.16");
}
