//! The metrics of a restore or a drill. They come from status, so a restart of the operator does not reset them.

use jiff::Timestamp;
use kube::ResourceExt;
use quorate_core::{
    api::{Condition, Drill, EtcdRestore, EtcdRestoreStatus, RestorePhase},
    metrics::Series,
    reason::condition::READY,
    schedule::Schedule,
};

pub fn series(restore: &EtcdRestore, status: &EtcdRestoreStatus) -> Series {
    let requested = status.requested_at.or(restore.creation_timestamp().map(|created| created.0));
    match &restore.spec.drill {
        _ if restore.metadata.deletion_timestamp.is_some() => Series::default(),
        Some(drill) => of_drill(drill, status, requested),
        // coreos/etcd-operator finished it, so it has no phase to report.
        None if restore.is_inherited() => Series::default(),
        None => of_restore(status, requested),
    }
}

fn of_restore(status: &EtcdRestoreStatus, requested: Option<Timestamp>) -> Series {
    use RestorePhase::{Failed, Pending, Succeeded};
    let ready = Condition::find(&status.conditions, READY);
    let mut all = Series::default();
    let phase = status.phase.unwrap_or(Pending);
    let ended =
        ready.filter(|_| phase == Succeeded).and_then(|ready| ready.last_transition_time.parse::<Timestamp>().ok());
    all.add_by("quorate_restore_phase", "1 for the phase of a restore.", ("phase", &format!("{phase:?}")), 1);
    all.add("quorate_restore_in_progress", "Whether a restore has yet to end.", !phase.is_final());
    all.add("quorate_restore_failed", "Whether a restore has failed for good.", phase == Failed);
    all.add("quorate_restore_requested_timestamp_seconds", "When a restore was asked for.", requested);
    all.add(
        "quorate_restore_staged_bytes",
        "How much of the backup has been read.",
        status.progress.map(|progress| progress.bytes),
    );
    all.add(
        "quorate_restore_duration_seconds",
        "The time from the request to its success.",
        ended.zip(requested).map(|(ended, requested)| ended.as_second() - requested.as_second()),
    );
    all
}

fn of_drill(drill: &Drill, status: &EtcdRestoreStatus, requested: Option<Timestamp>) -> Series {
    let success = status.drill.as_ref().and_then(|drill| drill.last_success.as_ref());
    let due = match (Schedule::parse(&drill.schedule, drill.time_zone.as_deref()), &status.drill) {
        (Ok(schedule), Some(status)) => Some(schedule.next(&status.schedule)),
        _ => success.map(|drill| drill.started_at).or(requested),
    };
    let [began, revision, seconds, keys] =
        success.map_or([0; 4], |drill| [drill.started_at.as_second(), drill.revision, drill.seconds, drill.keys]);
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
        reason::Reason,
    };
    use serde_json::json;

    use super::*;
    use crate::{
        status::StatusBuilder,
        testing::{at, restore, restore_of},
    };

    fn shown(objects: &[(&EtcdRestore, &StatusBuilder)]) -> Registry {
        let mut registry = Registry::default();
        let gauges = ObjectGauges::register(&mut registry);
        for (restore, builder) in objects {
            gauges.set(&ObjectKey::of(*restore), series(restore, &builder.status));
        }
        registry
    }

    fn begun_at_100() -> StatusBuilder {
        let mut builder = StatusBuilder { status: EtcdRestoreStatus::default(), now: at(100) };
        builder.begin("id", None);
        builder
    }

    fn drill(schedule: &str) -> EtcdRestore {
        restore_of(json!({"drill": {"schedule": schedule}, "etcdBackup": {"name": "b"}}))
    }

    #[test]
    fn the_reference_lists_each_metric() {
        let mut done = begun_at_100();
        done.set_progress(544, None);
        done.finish(RestorePhase::Succeeded, Reason::Restored.because(""));
        let registry = shown(&[(&restore("once"), &done), (&drill("@daily"), &begun_at_100())]);
        assert_documented(&registry, include_str!("../../../docs/metrics.md"), "The restore operator");
    }

    #[test]
    fn a_restore_is_in_progress_until_it_ends() {
        let read = |builder: &StatusBuilder| {
            let registry = shown(&[(&restore("r"), builder)]);
            ["in_progress", "failed", "duration_seconds"]
                .map(|name| value(&registry, &format!("quorate_restore_{name}"), ""))
        };
        assert_eq!(read(&begun_at_100()), [Some(1.0), Some(0.0), None]);
        for (phase, expected) in [
            (RestorePhase::Succeeded, [Some(0.0), Some(0.0), Some(42.0)]),
            (RestorePhase::Failed, [Some(0.0), Some(1.0), None]),
            (RestorePhase::AlreadyApplied, [Some(0.0), Some(0.0), None]),
        ] {
            let mut builder = StatusBuilder { now: at(142), ..begun_at_100() };
            builder.finish(phase, Reason::Restored.because(""));
            assert_eq!(read(&builder), expected, "{phase:?}");
        }
        let status = EtcdRestoreStatus { succeeded: true, ..EtcdRestoreStatus::default() };
        let inherited = EtcdRestore { status: Some(status.clone()), ..restore("r") };
        let mut old = StatusBuilder { status, now: at(100) };
        old.inherited(Some("id".into()), None);
        assert!(samples(&shown(&[(&inherited, &old)])).is_empty());
    }

    #[test]
    fn a_drill_stays_due_until_one_passes() {
        let due = |schedule, builder: &StatusBuilder| {
            value(&shown(&[(&drill(schedule), builder)]), "quorate_drill_due_timestamp_seconds", "")
        };
        let mut builder = begun_at_100();
        let view = crate::view::RestoreView::new(drill("@hourly"), String::new(), Default::default(), at(100));
        assert_eq!(due("nonsense", &builder), Some(100.0));
        builder.start_drill(&view);
        builder.now = at(9000);
        builder.fail(Reason::BackupNotFound.because(""));
        builder.start_drill(&view);
        assert_eq!(due("@hourly", &builder), Some(100.0));
        builder.status.drill.as_mut().unwrap().schedule.complete(at(9000));
        assert_eq!(due("@hourly", &builder), Some(10800.0));
    }
}
