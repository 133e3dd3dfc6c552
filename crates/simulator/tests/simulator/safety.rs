//! Accidents, and edits at the worst moment, that must cost neither data nor service.

use cluster_operator::{observe::Password, resources::VolumeState};
use quorate_core::{
    api::{DefragmentPolicy, SwitchPhase},
    reason::{Reason, condition::*},
};

use super::{
    model::Model,
    scene::{Scene, VOLUMES},
};

fn is_in_phase(model: &Model, phase: SwitchPhase) -> bool {
    model.status().restore.as_ref().is_some_and(|restore| restore.phase == phase)
}

#[test]
fn copied_volumes_never_run_and_their_data_is_used_as_status_says() {
    for (size, with_pods) in [(1, false), (3, false), (3, true)] {
        let scene = Scene::settled(size, VOLUMES);
        let copies = scene.model().voters();
        let original = scene.model().current;
        scene.model().pods.retain(|_, _| with_pods);
        scene
            .model()
            .update_cluster(|cluster| (cluster.metadata.namespace, cluster.status) = (Some("copy".into()), None));
        // The model takes the copied pods for the cluster's own, whose stop would cost quorum.
        scene.model().current = None;
        scene.reconcile();
        scene.reconcile();
        scene.model().current = original;
        scene.until(|model| model.pods.is_empty());
        scene.let_time_pass();
        assert!(scene.model().pods.is_empty());
        scene.assert_says(READY, Reason::CopiedVolumes, "copies of those of the EtcdCluster ns/db");

        let advice = scene.condition(READY).message;
        let named = copies.iter().find(|name| advice.contains(&format!("`fromMember: {name}`"))).unwrap();
        // The model's original is not there to give the copy a quorum.
        scene.model().current = None;
        scene.model().ask_for_survivor(named);
        scene.until(|model| {
            assert!(model.pods.keys().all(|name| !copies.contains(name)));
            model.reason(READY) == Some(Reason::Settled)
        });
        assert!(copies.iter().all(|name| scene.model().volumes[name].view.record.state == Some(VolumeState::Retired)));
    }
}

/// Every member has space to win, and a schedule asks for it.
fn due_for_defragmentation() -> Scene {
    let scene = Scene::settled(3, VOLUMES);
    scene.model().volumes.values_mut().for_each(|volume| volume.data.as_mut().unwrap().size *= 2);
    scene.set(|spec| spec.defragment = Some(DefragmentPolicy { schedule: "@yearly".into(), time_zone: None }));
    scene
}

#[test]
fn a_member_serves_while_its_defragmentation_waits_for_a_backup() {
    let scene = due_for_defragmentation();
    let everyone = scene.model().raft().unwrap().voters().collect();
    scene.model().maintenance.running_backups = everyone;
    scene.let_time_pass();
    scene.assert_says(READY, Reason::Defragmenting, "the EtcdBackup hourly is reading it");
    assert_eq!(scene.model().status().members.ready.len(), 3);
    scene.model().maintenance.running_backups.clear();
    scene.until_ready_is(Reason::Settled);
    assert!(scene.model().status().members.details.iter().all(|member| member.defragmented.is_some()));
}

#[test]
fn a_pause_gives_a_member_that_was_to_be_defragmented_back_to_its_clients() {
    let scene = due_for_defragmentation();
    scene.until(|model| model.pods.values().any(|pod| !pod.view.gate_open));
    scene.set(|spec| spec.paused = true);
    scene.let_time_pass();
    let status = scene.model().status().clone();
    assert_eq!((status.members.ready.len(), status.defragmentation), (3, None));
}

#[test]
fn a_password_that_changes_at_any_moment_of_a_restore_is_followed() {
    for (class, delay) in [VOLUMES, None].into_iter().flat_map(|class| (0..16).map(move |delay| (class, delay))) {
        let scene = Scene::new(1, class);
        scene.model().ask_for_password(Password(1));
        scene.until_ready_is(Reason::Settled);
        scene.model().offer_restore("b");
        for _ in 0..delay {
            scene.until(|_| true);
        }
        scene.model().ask_for_password(Password(2));
        scene.until(|model| is_in_phase(model, SwitchPhase::Done) && model.reason(READY) == Some(Reason::Settled));
        let model = scene.model();
        assert_eq!(model.raft().unwrap().password, Some(Password(2)));
        assert_eq!(model.maintenance.auth_secret.value().unwrap().restored, None);
    }
}

#[test]
fn authentication_that_left_the_spec_is_turned_on_again_for_restored_data() {
    let scene = Scene::new(1, VOLUMES);
    scene.model().ask_for_password(Password(1));
    scene.until_ready_is(Reason::Settled);
    scene.set(|spec| spec.auth = None);
    scene.model().maintenance.wanted_password = None;
    scene.model().offer_restore("a");
    scene.until(|model| {
        let is_served = model.status().members.details.iter().any(|member| model.admitted.contains(&member.name));
        assert!(!is_served || model.raft().unwrap().password == Some(Password(1)));
        is_in_phase(model, SwitchPhase::Done)
    });
}

#[test]
fn a_restore_waits_until_a_quota_has_room_for_every_member() {
    let scene = Scene::settled(3, VOLUMES);
    let old = scene.model().current;
    scene.model().claim_limit = Some(4);
    scene.model().offer_restore("a");
    scene.let_time_pass();
    scene.assert_says(READY, Reason::Restoring, "The ResourceQuota claims has no room for 3 more volume claims");
    assert_eq!(scene.model().current, old);
    scene.model().claim_limit = Some(6);
    scene.until_ready_is(Reason::Settled);
    assert_ne!(scene.model().current, old);

    let retired = scene.model().status().retired_volumes.join(", ");
    scene.model().offer_restore("b");
    scene.let_time_pass();
    scene.assert_says(READY, Reason::Restoring, &retired);
    scene.model().delete_restore();
    scene.set(|spec| spec.size = 4);
    scene.until_ready_is(Reason::VolumeRefused);
    scene.assert_says(READY, Reason::VolumeRefused, &retired);
}

#[test]
fn v2_keys_are_reported_and_a_restore_over_them_has_to_be_asked_for() {
    let scene = Scene::new(1, VOLUMES);
    scene.model().set_flags("--enable-v2");
    scene.until_ready_is(Reason::Settled);
    scene.assert_says(V2_KEYS, Reason::V2Unprotected, "in no backup");
    scene.model().offer_restore("a");
    scene.let_time_pass();
    scene.assert_says(READY, Reason::Restoring, "`discardV2Keys: true`");
    scene.model().offers[0].discards_v2_keys = true;
    scene.until(|model| is_in_phase(model, SwitchPhase::Done));
}

#[test]
fn a_huge_spec_is_refused_by_field_and_repairs_go_on() {
    let scene = Scene::settled(3, VOLUMES);
    scene.set(|spec| spec.pod.as_mut().unwrap().annotations = [("note".into(), "x".repeat(800_000))].into());
    scene.model().pods.pop_first();
    scene.until(|model| model.pods.len() == 3 && model.status().healthy == 3);
    scene.assert_says(SPEC_ACCEPTED, Reason::InvalidSpec, "spec.pod.annotations is too large");
    assert!(serde_json::to_vec(scene.model().status()).unwrap().len() < 10_000);
}

#[test]
fn a_full_volume_is_named_and_its_member_is_not_replaced() {
    for full in [1, 3] {
        let scene = Scene::settled(3, VOLUMES);
        let voters = scene.model().voters();
        for name in &voters[..full] {
            scene.model().stop_process(name, "has a full volume", |model, name| {
                model.pods.get_mut(name).unwrap().view.was_out_of_space = true;
            });
        }
        scene.let_time_pass();
        scene.assert_says(READY, Reason::VolumeFull, "requests.storage");
        assert_eq!(scene.model().voters(), voters);
    }
}

#[test]
fn a_copy_whose_leases_ran_out_before_clients_could_reach_it_is_made_again() {
    for phase in [SwitchPhase::Seeding, SwitchPhase::Committed] {
        let scene = Scene::settled(1, None);
        let old = scene.model().current;
        scene.model().offer_restore("a");
        let copy = |model: &Model| model.rafts.keys().copied().find(|id| Some(*id) != old);
        scene.until(|model| is_in_phase(model, phase) && copy(model).is_some());
        let spoiled = copy(&scene.model()).unwrap();
        let member = scene.model().status().restore.clone().unwrap().member;
        let pod = scene.model().pods[&member].view.object.uid.clone();
        scene.model().rafts.get_mut(&spoiled).unwrap().revision += 1;
        scene.until(|model| model.pods.values().all(|other| other.view.object.uid != pod));
        assert!(!scene.model().admitted.contains(&member));
        scene.model().rafts.get_mut(&spoiled).unwrap().revision -= 1;
        scene.until(|model| is_in_phase(model, SwitchPhase::Done) && model.reason(READY) == Some(Reason::Settled));
    }
}
