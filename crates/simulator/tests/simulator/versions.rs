//! What real etcd showed about changes of version. It lets nobody join while a downgrade is enabled, for one.

use cluster_operator::observe::Crash;
use quorate_core::reason::{
    Reason,
    condition::{READY, UPGRADING},
};

use super::{
    model::{BAD_FLAG, Model},
    scene::{Scene, VOLUMES},
};

const OLDER: &str = "3.5.33";
const NEWER: &str = "3.6.14";

fn running(model: &Model, version: &str) -> usize {
    model.pods.values().filter(|pod| pod.view.version == version && pod.view.ready).count()
}

fn until_settled_on(scene: &Scene, version: &str) {
    scene.until(|model| model.reason(READY) == Some(Reason::Settled) && running(model, version) == model.pods.len());
}

fn going_back(class: Option<&str>) -> Scene {
    let scene = Scene::settled(3, class);
    scene.model().set_version(NEWER);
    until_settled_on(&scene, NEWER);
    scene.model().set_version(OLDER);
    scene.until(|model| model.raft().is_some_and(|raft| raft.downgrading));
    scene
}

#[test]
fn members_without_volumes_go_back_by_giving_way() {
    until_settled_on(&going_back(None), OLDER);
}

#[test]
fn a_member_that_is_lost_at_any_point_of_a_downgrade_is_replaced() {
    for done in 0..3 {
        let scene = going_back(VOLUMES);
        scene.until(|model| running(model, OLDER) == done);
        let newer = scene.model().pods.iter().find(|(_, pod)| pod.view.version == NEWER).unwrap().0.clone();
        scene.model().wipe(&newer);
        until_settled_on(&scene, OLDER);
        assert!(!scene.model().pods.contains_key(&newer));
    }
}

#[test]
fn a_downgrade_that_no_member_reports_is_cancelled_for_a_newcomer() {
    let scene = Scene::settled(3, VOLUMES);
    scene.model().edit(format_args!("size 4"), |spec| spec.size = 4);
    scene.until(|model| model.raft().is_some_and(|raft| raft.members.len() == 4));
    scene.model().rafts.values_mut().for_each(|raft| raft.downgrading = true);
    let newcomer = scene.member(3);
    scene.until(|model| running(model, OLDER) == 4);
    assert!(scene.model().pods.contains_key(&newcomer));
}

#[test]
fn a_quiet_cluster_sheds_the_log_of_3_5_before_a_member_runs_3_7() {
    for class in [VOLUMES, None] {
        let scene = Scene::settled(3, class);
        for version in [NEWER, "3.7.1"] {
            scene.model().set_version(version);
            until_settled_on(&scene, version);
        }
        assert_eq!(scene.model().status().upgrade_log_index, None);
    }
}

#[test]
fn a_quiet_cluster_sheds_the_log_of_3_4_before_a_member_runs_3_6() {
    let scene = Scene::settled(3, VOLUMES);
    let index = scene.model().raft().unwrap().index();
    scene.model().set_version(NEWER);
    scene.until(|model| running(model, NEWER) > 0);
    assert!(scene.model().raft().unwrap().index() > index + 100_000);
}

/// A cluster that came from 3.5, has the flag, and has just been told to go on to 3.7.
fn going_on(size: i32, flag: &str) -> Scene {
    let scene = Scene::settled(size, VOLUMES);
    scene.model().set_version(NEWER);
    scene.model().set_flags(flag);
    until_settled_on(&scene, NEWER);
    scene.model().set_version("3.7.1");
    scene
}

#[test]
fn a_sole_member_that_crashes_while_its_log_is_padded_stays_on_3_6() {
    let scene = going_on(1, "--good");
    scene.until(|model| model.status().upgrade_log_index.is_some());
    let member = scene.member(0);
    scene.model().crash(&member, Crash::Other);
    scene.model().refresh();
    scene.reconcile();
    until_settled_on(&scene, "3.7.1");
}

#[test]
fn a_cluster_grows_while_its_log_is_padded() {
    let scene = going_on(3, "--snapshot-count=1000000");
    scene.until(|model| model.status().upgrade_log_index.is_some());
    scene.model().edit(format_args!("size 4"), |spec| spec.size = 4);
    scene.until(|model| running(model, NEWER) == 4);
    assert!(scene.model().raft().unwrap().padding < 600_000);
}

#[test]
fn a_snapshot_count_that_cannot_be_padded_holds_the_upgrade_until_it_is_lowered() {
    for flag in ["--snapshot-count=100000000", "--snapshot-count=$(COUNT)"] {
        let scene = going_on(3, flag);
        scene.until_ready_is(Reason::VersionHeld);
        assert_eq!(scene.model().status().upgrade_log_index, None);
        scene.model().set_flags("--snapshot-count=10000");
        for version in [NEWER, "3.7.1"] {
            scene.model().set_version(version);
            until_settled_on(&scene, version);
        }
    }
}

#[test]
fn one_edit_walks_through_each_needed_version_with_a_backup_before_each_minor_one() {
    for (first, class) in [("3.4.45", VOLUMES), ("3.5.19", VOLUMES), ("3.5.19", None)] {
        let scene = Scene::new(3, class);
        scene.model().set_version(first);
        scene.model().add_schedule();
        until_settled_on(&scene, first);
        scene.model().set_version("3.7.1");
        scene.reconcile();
        scene.assert_says(UPGRADING, Reason::Upgrading, "3.5.33, then 3.6.14, then 3.7.1");

        let mut before = first;
        for next in [OLDER, NEWER, "3.7.1"] {
            if next[..3] != before[..3] {
                scene.model().schedule.as_mut().unwrap().is_stuck = true;
                scene.let_time_pass();
                scene.assert_says(READY, Reason::PreparingVersionChange, "for a backup by the EtcdBackup hourly");
                assert_eq!(running(&scene.model(), before), 3);
                scene.model().schedule.as_mut().unwrap().is_stuck = false;
            }
            scene.until(|model| model.pods.values().any(|pod| pod.view.version == next));
            scene.model().schedule.as_mut().unwrap().is_stuck = true;
            scene.until(|model| {
                assert!(next == "3.7.1" || model.reason(READY) != Some(Reason::Settled));
                running(model, next) == 3 && model.pods.len() == 3
            });
            before = next;
        }
        until_settled_on(&scene, "3.7.1");
        assert_eq!(scene.model().status().upgrade, None);
    }
}

#[test]
fn an_image_of_the_users_own_is_not_walked() {
    let scene = Scene::settled(3, VOLUMES);
    scene.set(|spec| (spec.version, spec.image) = (Some("3.7.1".into()), Some("own.example/etcd:new".into())));
    scene.let_time_pass();
    scene.assert_says(READY, Reason::VersionHeld, "one minor version at a time");
}

#[test]
fn a_damaged_canary_of_a_new_minor_version_is_replaced() {
    for (from, to) in [(OLDER, NEWER), (NEWER, OLDER)] {
        let scene = Scene::settled(3, VOLUMES);
        scene.model().set_version(from);
        until_settled_on(&scene, from);
        scene.model().set_version(to);
        let canary = |model: &Model| {
            let mut members = model.status().members.details.iter();
            members.find(|member| member.healthy_on.as_ref() != Some(&member.settings)).map(|found| found.name.clone())
        };
        scene.until(|model| canary(model).is_some());
        let name = canary(&scene.model());
        scene.model().damaged.clone_from(&name);
        scene.until_ready_is(Reason::RolloutStuck);
        until_settled_on(&scene, to);
        assert!(!scene.model().pods.contains_key(&name.unwrap()));
    }
}

/// Stops once the canary of 3.6, which fails with the spec's flag, has been given 3.5 again.
fn trying_the_older_version() -> Scene {
    let scene = Scene::settled(3, VOLUMES);
    scene.model().add_schedule();
    scene.model().set_version(NEWER);
    scene.model().set_flags(BAD_FLAG);
    scene.until(|model| model.status().members.details.iter().any(|member| member.failed_on.is_some()));
    scene.model().schedule.as_mut().unwrap().is_stuck = true;
    scene
}

#[test]
fn a_correction_applies_while_the_canary_tries_the_older_version() {
    let scene = trying_the_older_version();
    scene.reconcile();
    scene.model().set_flags("--good");
    until_settled_on(&scene, NEWER);
}

#[test]
fn a_canary_that_is_healthy_on_the_older_version_gets_the_newer_again_without_a_second_backup() {
    let scene = trying_the_older_version();
    scene.until(|model| model.status().members.details.iter().all(|member| member.healthy));
    scene.until_ready_is(Reason::RolloutStuck);
    assert!(scene.model().pods.values().any(|pod| pod.view.version == NEWER));
}

#[test]
fn an_upgrade_that_was_undone_during_the_canarys_try_waits_for_a_new_backup() {
    let scene = trying_the_older_version();
    scene.set(|spec| (spec.version, spec.etcd) = (Some(OLDER.into()), None));
    until_settled_on(&scene, OLDER);
    assert!(scene.model().status().members.details.iter().all(|member| member.failed_on.is_none()));
    scene.model().set_version(NEWER);
    scene.let_time_pass();
    scene.assert_says(READY, Reason::PreparingVersionChange, "for a backup by the EtcdBackup hourly");
}

#[test]
fn a_canary_does_not_try_a_minor_version_that_the_cluster_has_left() {
    let scene = Scene::settled(3, VOLUMES);
    scene.model().set_version(NEWER);
    scene.until(|model| model.pods.values().filter(|pod| pod.view.version == NEWER).count() == 3);
    let last = scene.model().pods.iter().find(|(_, pod)| !pod.view.ready).unwrap().0.clone();
    // It runs 3.6 just long enough for etcd to notice, and no reconcile sees it.
    (0..30).for_each(|_| scene.model().tick());
    assert_eq!(scene.model().raft().unwrap().minor, 6);
    scene.model().crash(&last, Crash::Other);
    scene.model().refresh();
    scene.model().set_flags(BAD_FLAG);
    scene.reconcile();
    scene.let_time_pass();
    scene.assert_says(READY, Reason::RolloutStuck, &format!("{last} does not come up with the new settings"));
    scene.model().set_flags("--good");
    until_settled_on(&scene, NEWER);
    assert!(scene.model().pods.contains_key(&last));
}

#[test]
fn an_upgrade_that_went_through_unseen_and_was_undone_can_be_asked_for_again() {
    let scene = Scene::settled(2, VOLUMES);
    scene.model().set_version(NEWER);
    scene.until(|model| model.pods.values().filter(|pod| pod.view.version == NEWER).count() == 2);
    (0..30).for_each(|_| scene.model().tick());
    assert_eq!(scene.model().raft().unwrap().minor, 6);
    for name in [scene.member(0), scene.member(1)] {
        scene.model().pods.remove(&name);
    }
    scene.model().refresh();
    scene.model().set_version(OLDER);
    scene.until(|model| model.pods.values().filter(|pod| pod.view.is_older_than_its_data()).count() == 2);
    scene.assert_says(READY, Reason::QuorumLost, "set spec.version to a release of 3.6");
    scene.model().set_version(NEWER);
    until_settled_on(&scene, NEWER);
}
