//! What a schedule does for a cluster that hibernates, or is about to be upgraded.

use quorate_core::api::{ClusterReference, Condition, EtcdBackupStatus};
use serde_json::{Value, json};
use tokio::time::{Instant, sleep};

use super::{
    seconds, simulate,
    world::{Faults, Shared},
};
use crate::clock;

const DAY: u64 = 86_400;

/// Gives the EtcdBackup's cluster this status, and triggers a reconcile as the watch would.
fn announce(world: &Shared, status: Value) {
    let mut world = world.lock();
    world.clusters = vec![json!({"metadata": {"name": "db"}, "spec": {"size": 1}, "status": status})];
    world.edit(|backup| backup.spec.etcd_cluster = Some(ClusterReference { name: "db".into() }));
}

fn hibernation(world: &Shared, phase: &str) {
    let revision = world.lock().etcd.revision();
    announce(world, json!({"hibernation": {"phase": phase, "since": clock::now(), "revision": revision, "size": 1}}));
}

fn says(status: &EtcdBackupStatus) -> [String; 2] {
    ["Ready", "Continuous"].map(|type_| {
        let condition = Condition::find(&status.conditions, type_).unwrap();
        format!("{} {}", condition.is_true(), condition.reason)
    })
}

fn stored(world: &Shared) -> i64 {
    world.lock().status().continuous.unwrap().chain.unwrap().stored.revision
}

#[test]
fn a_log_is_flushed_for_a_hibernation_rests_through_it_and_goes_on_with_no_gap_or_alarm() {
    let policy = json!({"backupIntervalInSecond": DAY, "continuous": true, "flushInterval": "1h"});
    simulate(1, policy, Faults::None, async |world| {
        announce(world, json!({}));
        sleep(seconds(100)).await;
        world.lock().etcd.commit();
        sleep(seconds(100)).await;
        assert_eq!(stored(world), 1);
        hibernation(world, "Waiting");
        sleep(seconds(2)).await;
        assert_eq!(stored(world), 2);

        // The members' names resolve only half a minute after they are back.
        world.lock().etcd.down_until = Instant::now() + seconds(2 * DAY + 40);
        hibernation(world, "Stopped");
        sleep(seconds(2 * DAY)).await;
        assert_eq!(says(&world.lock().status()), ["true Hibernated", "true Hibernated"]);
        hibernation(world, "Waking");
        sleep(seconds(10)).await;
        announce(world, json!({}));
        sleep(seconds(45)).await;

        let status = world.lock().status();
        assert_eq!(says(&status), ["true BackedUp", "true Following"]);
        assert_eq!((status.last_failure, status.continuous.unwrap().gaps), (None, Vec::new()));
        let age = status.last_backup.unwrap().schedule_age.unwrap();
        assert!((195..210).contains(&age), "only the time before the hibernation counts, and not {age} s");
        let trace = world.lock().trace.join("\n");
        assert_eq!((trace.matches("BackedUp").count(), trace.contains("EtcdUnavailable")), (2, false), "{trace}");
    });
}

#[test]
fn an_upgrade_gets_one_backup_which_displaces_no_scheduled_one() {
    simulate(1, json!({"backupIntervalInSecond": DAY, "maxBackups": 1}), Faults::None, async |world| {
        announce(world, json!({}));
        sleep(seconds(100)).await;
        // The cluster operator's clock is ahead.
        let after = clock::now() + std::time::Duration::from_millis(3500);
        announce(world, json!({"upgrade": {"plan": ["3.6.14"], "backupAfter": after}}));
        sleep(seconds(8)).await;
        assert!(world.lock().status().last_success_date >= Some(after));
        sleep(seconds(300)).await;
        let trace = world.lock().trace.join("\n");
        assert_eq!((trace.matches("BackedUp").count(), trace.contains("Pruned")), (2, false), "{trace}");
    });
}

#[test]
fn a_hibernation_vouches_for_no_schedule_that_has_stored_nothing() {
    simulate(1, json!({"backupIntervalInSecond": DAY, "continuous": true}), Faults::None, async |world| {
        world.lock().etcd.down_until = Instant::now() + seconds(DAY);
        announce(world, json!({}));
        sleep(seconds(100)).await;
        hibernation(world, "Stopped");
        sleep(seconds(100)).await;
        let status = world.lock().status();
        assert!(status.is_hibernated() && says(&status).iter().all(|says| says.starts_with("false")), "{status:?}");
    });
}
