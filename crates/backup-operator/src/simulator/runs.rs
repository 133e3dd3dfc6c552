//! What single runs do, one case at a time.

use std::time::Duration;

use object_store::PutMode;
use quorate_archive::Manifest;
use serde_json::json;
use tokio::time::sleep;

use super::{
    schedule, seconds, simulate, work,
    world::{Fault, Faults, Shared},
};
use crate::testing::at;

const ALL_FAULTS: [Fault; 7] = [
    Fault::Refused,
    Fault::LostReply,
    Fault::Repeated,
    Fault::CrashBefore,
    Fault::CrashAfter,
    Fault::Late(20),
    Fault::Late(100),
];

fn failure(world: &Shared) -> String {
    world.lock().status().last_failure.map(|failure| failure.reason).unwrap_or_default()
}

/// Runs a one-shot backup with each fault at each of its writes.
fn one_shots(write_only: bool, existing: Option<&'static str>, check: impl Fn(&Shared, Faults)) {
    let run = |faults| {
        simulate(1, json!({}), faults, async |world| {
            world.lock().has_write_only_keys = write_only;
            if let Some(content) = existing {
                world.lock().put(&"db".into(), content.into(), PutMode::Create).unwrap();
                world.lock().modified.insert("db".into(), at(0));
            }
            sleep(seconds(if write_only && existing.is_some() { 8 } else { 120 })).await;
        })
    };
    let calm = run(Faults::At(usize::MAX, Fault::Refused));
    check(&calm, Faults::None);
    let writes = calm.lock().writes;
    for faults in (0..writes).flat_map(|write| ALL_FAULTS.map(|fault| Faults::At(write, fault))) {
        check(&run(faults), faults);
    }
}

#[test]
fn a_one_shot_keeps_a_copy_of_an_unknown_object_whatever_fails() {
    one_shots(false, Some("by etcdctl"), |world, faults| {
        let world = world.lock();
        let copies = world.trace.iter().filter_map(|line| line.split_once("put ")?.1.split(": ").next());
        let is_kept = copies.filter_map(|key| world.read(key)).any(|content| content == "by etcdctl");
        assert!(is_kept && world.status().succeeded && world.read("db") == Some(world.etcd.snapshot()), "{faults:?}");
    });
}

#[test]
fn a_one_shot_with_write_only_keys_never_replaces_an_object() {
    one_shots(true, Some("by etcdctl"), |world, faults| {
        assert_eq!(world.lock().read("db").unwrap(), "by etcdctl", "{faults:?}");
        assert!(matches!(faults, Faults::At(..)) || failure(world) == "PathOccupied");
    });
}

#[test]
fn a_one_shot_with_write_only_keys_is_retried_once_its_reservation_is_in_status() {
    one_shots(true, None, |world, faults| {
        let (status, object) = {
            let world = world.lock();
            (world.status(), world.read("db").unwrap())
        };
        if matches!(faults, Faults::None) || status.reserved.is_some() {
            assert!(status.succeeded && object == world.lock().etcd.snapshot(), "{faults:?}");
        } else {
            assert!(failure(world) == "PathOccupied" && object.is_empty(), "{faults:?}");
        }
    });
}

#[test]
fn a_snapshot_that_breaks_off_is_taken_from_the_next_member() {
    for (broken, member, reason) in [(1, "db-2", ""), (2, "db-1", "SnapshotFailed")] {
        let world = simulate(1, json!({}), Faults::None, async |world| {
            world.lock().etcd.broken_snapshots = broken;
            sleep(seconds(10)).await;
        });
        assert_eq!(failure(&world), reason);
        assert_eq!(world.lock().status().last_backup.unwrap().member.name, member);
    }
}

#[test]
fn a_member_that_is_being_defragmented_is_skipped() {
    let world = simulate(1, json!({}), Faults::None, async |world| {
        let status = json!({"defragmentation": {"member": "db-1", "memberID": "1", "dbSize": 1, "calls": 0}});
        world.lock().clusters.push(json!({"metadata": {"name": "db"}, "spec": {"size": 3}, "status": status}));
        sleep(seconds(10)).await;
    });
    let backup = world.lock().status().last_backup.unwrap();
    assert_eq!((backup.member.name.as_str(), backup.skipped.len()), ("db-2", 1));
}

#[test]
fn retention_spares_the_snapshot_that_a_restore_names() {
    simulate(1, schedule(false), Faults::None, async |world| {
        work(world, 10).await;
        let path = world.lock().status().last_backup.unwrap().path;
        world.lock().restores.push(json!({"metadata": {"name": "r"}, "spec": {"s3": {"path": path}}}));
        work(world, 240).await;
        assert!(world.lock().read(path.trim_start_matches("bucket/")).is_some());
        world.lock().restores.clear();
        work(world, 60).await;
        assert!(world.lock().read(path.trim_start_matches("bucket/")).is_none());
    });
}

#[test]
fn a_request_that_follows_a_backup_of_unknown_outcome_is_not_a_second_one_for_its_slot() {
    // The status, the snapshot and then the manifest are written.
    simulate(1, schedule(false), Faults::None, async |world| {
        sleep(seconds(50)).await;
        world.lock().faults = Faults::At(2, Fault::CrashAfter);
        while world.lock().writes < 3 {
            sleep(Duration::from_millis(10)).await;
        }
        {
            let mut world = world.lock();
            world.store_down_until = world.begin_outage("the store", 15);
        }
        sleep(seconds(2)).await;
        world.lock().request();
        sleep(seconds(50)).await;
        let world = world.lock();
        let keys = world.modified.keys().filter(|key| key.as_ref().starts_with("db.manifests/"));
        let manifests = keys.map(|key| serde_json::from_slice::<Manifest>(&world.read(key.as_ref()).unwrap()).unwrap());
        let unscheduled: Vec<_> = manifests.map(|manifest| manifest.origin.unscheduled).collect();
        assert_eq!(unscheduled, [false, false, true], "{}", world.trace.join("\n"));
    });
}
