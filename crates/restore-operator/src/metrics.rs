//! The series of a restore or a drill. They come from status, so that a restart makes nothing look fresh.

use jiff::Timestamp;
use kube::ResourceExt;
use quorate_core::{
    api::{Condition, Drill, EtcdRestore, EtcdRestoreStatus, RestorePhase},
    cron::Cron,
    metrics::Series,
    schedule::Schedule,
};

use crate::report::READY;

pub fn series(restore: &EtcdRestore, status: &EtcdRestoreStatus) -> Series {
    let requested = status.requested_at.or(restore.creation_timestamp().map(|created| created.0));
    match &restore.spec.drill {
        _ if restore.metadata.deletion_timestamp.is_some() => Series::default(),
        Some(drill) => of_drill(drill, status, requested),
        None => of_restore(status, requested),
    }
}

fn of_restore(status: &EtcdRestoreStatus, requested: Option<Timestamp>) -> Series {
    use RestorePhase::{Failed, Pending, Succeeded};
    let ready = Condition::find(&status.conditions, READY);
    let mut all = Series::default();
    // One that coreos/etcd-operator finished has no phase, and is history.
    if ready.is_some_and(|ready| ready.reason == "Inherited") {
        return all;
    }
    let phase = status.phase.unwrap_or(Pending);
    let ended = ready.filter(|_| phase == Succeeded).and_then(|it| it.last_transition_time.parse::<Timestamp>().ok());
    all.add_by("quorate_restore_phase", "1 for the phase of a restore.", ("phase", &format!("{phase:?}")), 1);
    all.add("quorate_restore_in_progress", "Whether a restore has yet to end.", !phase.is_final());
    all.add("quorate_restore_failed", "Whether a restore has failed for good.", phase == Failed);
    all.add("quorate_restore_requested_timestamp_seconds", "When a restore was asked for.", requested);
    all.add("quorate_restore_staged_bytes", "How much data the donor has.", status.progress.map(|it| it.bytes));
    all.add(
        "quorate_restore_duration_seconds",
        "The time from the request to its success.",
        ended.zip(requested).map(|(ended, requested)| ended.as_second() - requested.as_second()),
    );
    all
}

fn of_drill(drill: &Drill, status: &EtcdRestoreStatus, requested: Option<Timestamp>) -> Series {
    let success = status.drill.as_ref().and_then(|drill| drill.last_success.as_ref());
    let due = match (Cron::new(&drill.schedule, drill.time_zone.as_deref()), &status.drill) {
        (Ok(cron), Some(status)) => Some(Schedule::Cron(Box::new(cron)).next(&status.schedule)),
        _ => success.map(|it| it.started_at).or(requested),
    };
    let [began, revision, seconds, keys] =
        success.map_or([0; 4], |it| [it.started_at.as_second(), it.revision, it.seconds, it.keys]);
    let has_failed = status.drill.as_ref().is_some_and(|drill| drill.passed == Some(false));
    let mut all = Series::default();
    all.add("quorate_drill_failed", "Whether the latest drill failed.", has_failed);
    all.add("quorate_drill_due_timestamp_seconds", "When the next drill is due, or has been since.", due);
    all.add("quorate_drill_last_success_timestamp_seconds", "When the latest drill that passed began, or 0.", began);
    all.add("quorate_drill_revision", "The revision that the latest drill that passed reached.", revision);
    all.add("quorate_drill_duration_seconds", "How long the latest drill that passed took.", seconds);
    all.add("quorate_drill_keys", "The keys that the latest drill that passed found.", keys);
    all
}

#[cfg(test)]
mod tests {
    use prometheus_client::registry::Registry;
    use quorate_core::{
        controller::ObjectKey,
        metrics::{
            ObjectGauges,
            reference::{assert_documented, samples, value},
        },
    };
    use serde_json::json;

    use super::*;
    use crate::{
        note::Note,
        report::Report,
        testing::{at, restore, restore_of},
    };

    fn shown(objects: &[(&EtcdRestore, &Report)]) -> Registry {
        let mut registry = Registry::default();
        let gauges = ObjectGauges::register(&mut registry);
        for (restore, report) in objects {
            gauges.set(&ObjectKey::of(*restore), series(restore, &report.status));
        }
        registry
    }

    fn begun_at_100() -> Report {
        let mut report = Report { status: EtcdRestoreStatus::default(), now: at(100) };
        report.begin("id", None);
        report
    }

    fn drill(schedule: &str) -> EtcdRestore {
        restore_of(json!({"drill": {"schedule": schedule}, "etcdBackup": {"name": "b"}}))
    }

    #[test]
    fn the_reference_lists_each_metric() {
        let mut done = begun_at_100();
        done.figures(544, None);
        done.conclude(RestorePhase::Succeeded, Note::new("Restored", ""));
        let registry = shown(&[(&restore("once"), &done), (&drill("@daily"), &begun_at_100())]);
        assert_documented(&registry, include_str!("../../../docs/metrics.md"), "The restore operator");
    }

    #[test]
    fn a_restore_is_in_progress_until_it_ends() {
        let read = |report: &Report| {
            let registry = shown(&[(&restore("r"), report)]);
            ["in_progress", "failed", "duration_seconds"]
                .map(|it| value(&registry, &format!("quorate_restore_{it}"), ""))
        };
        assert_eq!(read(&begun_at_100()), [Some(1.0), Some(0.0), None]);
        for (phase, expected) in [
            (RestorePhase::Succeeded, [Some(0.0), Some(0.0), Some(42.0)]),
            (RestorePhase::Failed, [Some(0.0), Some(1.0), None]),
            (RestorePhase::AlreadyApplied, [Some(0.0), Some(0.0), None]),
        ] {
            let mut report = Report { now: at(142), ..begun_at_100() };
            report.conclude(phase, Note::new("Ended", ""));
            assert_eq!(read(&report), expected, "{phase:?}");
        }
        let mut old = Report { status: EtcdRestoreStatus::default(), now: at(100) };
        old.inherited(Some("id".into()), None);
        assert!(samples(&shown(&[(&restore("r"), &old)])).is_empty());
    }

    #[test]
    fn a_drill_stays_due_until_one_passes() {
        let due = |schedule, report: &Report| {
            value(&shown(&[(&drill(schedule), report)]), "quorate_drill_due_timestamp_seconds", "")
        };
        let mut report = begun_at_100();
        assert_eq!(due("nonsense", &report), Some(100.0));
        report.start_drill();
        report.now = at(9000);
        report.fail(Note::new("BackupNotFound", ""));
        report.start_drill();
        assert_eq!(due("@hourly", &report), Some(100.0));
        report.status.drill.as_mut().unwrap().schedule.complete(at(9000));
        assert_eq!(due("@hourly", &report), Some(10800.0));
    }
}
