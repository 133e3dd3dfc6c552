//! Storage that cannot grow, nodes that are slow, and versions that are too old.

use cluster_operator::{observe::PodState, view::START_TIME};
use quorate_core::reason::{
    Reason,
    condition::{READY, SPEC_ACCEPTED},
};

use super::{
    faults::set_claim,
    scene::{Scene, VOLUMES},
};

const GIB: u64 = 1 << 30;

#[test]
fn an_expansion_that_failed_for_some_volumes_is_undone_by_setting_the_size_back() {
    let scene = Scene::settled(3, VOLUMES);
    let ask_for = |size| {
        scene.model().edit(format_args!("{size}Gi"), |spec| set_claim(spec, VOLUMES, size));
        scene.reconcile();
        scene.reconcile();
    };
    ask_for(9);
    // Without a tick no other volume grows.
    let grown = scene.member(0);
    scene.model().update_volume(&grown, |volume| volume.view.capacity_bytes = 9 * GIB);
    ask_for(3);
    scene.assert_says(READY, Reason::Settled, "");
    ask_for(2);
    scene.assert_says(SPEC_ACCEPTED, Reason::VolumeShrinkRefused, "3221225472 bytes");
    ask_for(5);
    let request = |index| {
        let name = scene.member(index);
        scene.model().volumes[&name].view.requested_bytes / GIB
    };
    assert_eq!([0, 1, 2].map(request), [9, 5, 5]);
}

#[test]
fn a_rollout_is_stuck_only_after_the_time_that_a_slow_start_can_take() {
    for state in [PodState::Starting, PodState::Unschedulable { message: "no node".into(), stranded: false }] {
        let scene = Scene::settled(3, VOLUMES);
        let old = scene.model().status().members.details[0].settings.clone();
        scene.model().set_flags("--good");
        scene.until(|model| model.pods.values().any(|pod| pod.view.settings != old));
        let name = scene.model().pods.iter().find(|(_, pod)| pod.view.settings != old).unwrap().0.clone();
        scene.model().update_pod(&name, |pod| pod.view.state = state);
        scene.reconcile();
        scene.model().clock += 120;
        scene.reconcile();
        scene.assert_says(READY, Reason::RollingOut, "its pod");
        scene.model().clock += START_TIME.as_secs().cast_signed();
        scene.reconcile();
        scene.assert_says(READY, Reason::RolloutStuck, &name);
    }
}

#[test]
fn an_early_3_4_is_refused_unless_the_cluster_runs_it() {
    let scene = Scene::new(3, VOLUMES);
    scene.model().set_version("3.4.15");
    scene.until_ready_is(Reason::VersionHeld);
    scene.assert_says(SPEC_ACCEPTED, Reason::VersionHeld, "3.4.16 or later");
    assert!(scene.model().pods.is_empty());
    scene.model().set_version("3.4.16");
    scene.until_ready_is(Reason::Settled);

    Scene::new(3, VOLUMES).inherited("3.4.13").until_ready_is(Reason::Settled);
}

#[test]
fn a_cluster_that_is_created_again_has_not_lost_quorum_while_its_pod_waits_for_a_node() {
    let scene = Scene::settled(1, VOLUMES);
    scene.let_time_pass();
    assert_ne!(scene.model().recreate_cluster(), "nothing");
    scene.model().pods.clear();
    scene.until(|model| !model.pods.is_empty());
    let (name, message) = (scene.member(0), "pod has unbound immediate PersistentVolumeClaims".into());
    scene.model().update_pod(&name, |pod| pod.view.state = PodState::Unschedulable { message, stranded: false });
    scene.reconcile();
    scene.assert_says(READY, Reason::Bootstrapping, "unbound");
    scene.model().clock += START_TIME.as_secs().cast_signed();
    scene.reconcile();
    scene.assert_says(READY, Reason::QuorumLost, "unbound");
}
