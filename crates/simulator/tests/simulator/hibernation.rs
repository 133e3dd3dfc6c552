//! `size: 0`, and the way back from it.

use quorate_core::reason::{Reason, condition::*};

use super::{
    maintenance::LIFETIME,
    scene::{Scene, VOLUMES},
};

#[test]
fn members_stop_once_the_log_has_caught_up_and_wake_at_any_size() {
    for size in [1, 3, 5] {
        let scene = Scene::settled(3, VOLUMES);
        let voters = scene.model().voters();
        let cluster = scene.model().current;
        scene.model().add_schedule();
        scene.model().schedule.as_mut().unwrap().is_stuck = true;
        scene.model().set_size(0);
        scene.let_time_pass();
        scene.assert_says(READY, Reason::Hibernating, "the EtcdBackup hourly has yet to catch up");
        assert_eq!(scene.model().status().members.ready.len(), 3);

        scene.model().schedule.as_mut().unwrap().is_stuck = false;
        scene.until_ready_is(Reason::Hibernated);
        let writes = scene.model().writes;
        scene.let_time_pass();
        assert!(scene.condition(READY).is_true() && !scene.condition(AVAILABLE).is_true());
        assert!(scene.model().pods.is_empty());
        assert_eq!(scene.model().voters(), voters);
        assert_eq!(scene.model().writes, writes);

        scene.model().set_size(size);
        scene.until(|model| {
            assert!(!model.reason(READY).unwrap().is_trouble() && !model.reason(AVAILABLE).unwrap().is_trouble());
            model.reason(READY) == Some(Reason::Settled)
        });
        let model = scene.model();
        assert_eq!((model.voters().len(), model.current), (size as usize, cluster));
    }
}

#[test]
fn members_without_volumes_are_never_stopped() {
    let scene = Scene::settled(3, None);
    let pods = scene.model().pod_uids();
    scene.model().set_size(0);
    scene.let_time_pass();
    scene.assert_says(READY, Reason::InvalidSpec, "spec.size: 0 needs members with volumes");
    assert_eq!(scene.model().pod_uids(), pods);
}

#[test]
fn a_hibernation_outlasts_the_etcdcluster_and_its_certificates() {
    let scene = Scene::new(3, VOLUMES);
    scene.model().use_own_certificates();
    scene.until(|model| model.reason(READY) == Some(Reason::Settled) && model.acknowledged > 0);
    let cluster = scene.model().current;
    scene.model().set_size(0);
    scene.until_ready_is(Reason::Hibernated);
    assert_ne!(scene.model().recreate_cluster(), "nothing");
    scene.model().clock += 20 * LIFETIME;
    scene.until(|model| {
        assert!(model.pods.is_empty());
        model.reason(READY) == Some(Reason::Hibernated)
    });
    scene.model().set_size(3);
    scene.until_ready_is(Reason::Settled);
    assert_eq!(scene.model().current, cluster);
}

#[test]
fn volumes_that_are_lost_in_hibernation_are_not_green() {
    let scene = Scene::settled(3, VOLUMES);
    scene.model().set_size(0);
    scene.until_ready_is(Reason::Hibernated);
    scene.model().volumes.clear();
    scene.until_ready_is(Reason::DataLost);
}

#[test]
fn a_hibernated_cluster_takes_a_restore_and_stops_again() {
    let scene = Scene::settled(3, VOLUMES);
    let old = scene.model().current;
    scene.model().set_size(0);
    scene.until_ready_is(Reason::Hibernated);
    scene.model().offer_restore("a");
    scene.until(|model| model.current != old && model.reason(READY) == Some(Reason::Hibernated));
    scene.model().set_size(3);
    scene.until_ready_is(Reason::Settled);
}

#[test]
fn a_new_cluster_of_size_0_makes_nothing() {
    let scene = Scene::new(0, VOLUMES);
    scene.until_ready_is(Reason::Hibernated);
    assert!(scene.model().volumes.is_empty());
}
