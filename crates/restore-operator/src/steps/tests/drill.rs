use super::*;
use crate::{status::StatusBuilder, testing::restore_of};

fn drill(schedule: &str, phase: RestorePhase) -> RestoreView {
    view_of(restore_of(json!({"etcdBackup": {"name": "b"}, "drill": {"schedule": schedule}})), phase)
}

fn with_status(second: i64, write: impl FnOnce(&mut StatusBuilder)) -> impl FnOnce(&mut RestoreView) {
    move |view| {
        let mut builder = StatusBuilder { status: view.status.clone(), now: at(second) };
        write(&mut builder);
        view.status = EtcdRestoreStatus { source: view.status.source.clone(), ..builder.status };
    }
}

fn passed(schedule: &str) -> RestoreView {
    let succeed =
        |builder: &mut StatusBuilder| builder.pass_drill(StagedSnapshot { revision: 7, ..StagedSnapshot::default() });
    drill(schedule, Pending).with(with_status(10, StatusBuilder::start_drill)).with(with_status(14, succeed))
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
    let running = running.with(with_status(61, |builder| builder.staging(Reason::Staging.because(""))));
    assert!(is_ready(&running));
    let failed = running.with(with_status(99, |builder| builder.postpone(Reason::SecretNotFound.because(""))));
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
