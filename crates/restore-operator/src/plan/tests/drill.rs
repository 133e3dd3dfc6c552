use super::*;
use crate::{inspect::Contents, report::Report, testing::restore_of};

fn drill(schedule: &str, phase: RestorePhase) -> World {
    world_of(restore_of(json!({"etcdBackup": {"name": "b"}, "drill": {"schedule": schedule}})), phase)
}

fn reported(second: i64, write: impl FnOnce(&mut Report)) -> impl FnOnce(&mut World) {
    move |world| {
        let mut report = Report { status: world.status.clone(), now: at(second) };
        write(&mut report);
        world.status = EtcdRestoreStatus { source: world.status.source.clone(), ..report.status };
    }
}

fn passed(schedule: &str) -> World {
    let pass = |it: &mut Report| it.pass_drill(Fetched::default(), Contents { revision: 7, keys: 3 });
    drill(schedule, Pending).with(reported(10, Report::start_drill)).with(reported(14, pass))
}

fn is_ready(world: &World) -> bool {
    Condition::find(&world.status.conditions, "Ready").unwrap().is_true()
}

#[test]
fn a_drill_runs_at_once_and_then_at_each_slot() {
    assert_eq!(drill("@hourly", Pending).step(), "StartDrill");
    assert_eq!(drill("@hourly", Pending).with(reported(10, Report::start_drill)).step(), "Stage");
    assert_eq!(drill("@hourly", Staging).with(reported(10, Report::start_drill)).step(), "FinishDrill");
    assert_eq!(plan(&passed("@hourly"), at(3599)), Step::AwaitDrill { next: Some(at(3600)) });
    assert_eq!(plan(&passed("@hourly"), at(3600)), Step::StartDrill);
    assert_eq!(drill("hourly", Pending).step(), "StandBy InvalidSpec");
}

#[test]
fn a_result_stands_during_the_next_run_and_a_failure_is_tried_again_after_a_back_off() {
    let running = passed("* * * * *").with(reported(60, Report::start_drill));
    let running = running.with(reported(61, |it| it.staging(Note::new("Staging", ""))));
    assert!(is_ready(&running));
    let failed = running.with(reported(99, |it| it.stand_by(Note::new("SecretNotFound", ""))));
    assert!(!is_ready(&failed));
    assert_eq!(failed.status.drill.as_ref().unwrap().last_success.as_ref().unwrap().revision, 7);
    assert_eq!(failed.step(), "BackOff");
    assert_eq!(plan(&failed, at(101)), Step::StartDrill);
    let rarer = failed.with(|it| it.restore.spec.drill.as_mut().unwrap().schedule = "@yearly".into());
    assert_eq!(plan(&rarer, at(101)), Step::StartDrill);
}

#[test]
fn a_donor_that_can_never_start_fails_the_drill() {
    let stuck = drill("@hourly", Staging).with(reported(10, Report::start_drill)).with(|it| {
        let pod = it.donor.pod.as_mut().unwrap();
        let fetch = json!({"name": "fetch", "state": {"waiting": {"reason": "PodInitializing"}}});
        pod.status = from_value(json!({"initContainerStatuses": [fetch]})).unwrap();
        pod.metadata.creation_timestamp = from_value(json!(at(10))).unwrap();
    });
    assert!(matches!(plan(&stuck, at(310)), Step::Watch(_)));
    assert!(matches!(plan(&stuck, at(311)), Step::Fail(note) if note.reason == "DonorPending"));
}
