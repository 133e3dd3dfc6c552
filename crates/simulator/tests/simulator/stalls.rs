//! What seeds have found in the planner, each as a script: any change to the model gives a seed another meaning.

use cluster_operator::{
    observe::{Crash, Password, PodState, PodView, SeedState, VolumeView},
    resources::VolumeState,
};
use quorate_core::{
    api::{Departure, MemberState, MemberStatus, SwitchPhase},
    reason::{Reason, condition::READY},
};

use super::{
    faults::set_claim,
    model::{BAD_FLAG, BAD_REPOSITORY, Model},
    scene::{Scene, VOLUMES},
};

impl Model {
    /// As an operator would have, had it crashed before its next write.
    fn record(&mut self, index: usize, change: impl FnOnce(&mut MemberStatus)) {
        self.update_cluster(|cluster| change(&mut cluster.status.as_mut().unwrap().members.details[index]));
    }

    pub fn set_version(&mut self, version: &str) {
        self.edit(format_args!("version {version}"), |spec| spec.version = Some(version.into()));
    }

    pub fn set_flags(&mut self, flag: &str) {
        self.edit(format_args!("{flag}"), |spec| spec.etcd.get_or_insert_default().extra_args = vec![flag.into()]);
    }

    pub fn wipe(&mut self, name: &str) {
        self.stop_process(name, "is wiped", |model, name| *model.data_slot(name).unwrap() = None);
        self.refresh();
    }

    fn is_in_phase(&self, phase: SwitchPhase) -> bool {
        self.status().restore.as_ref().is_some_and(|restore| restore.phase == phase)
    }
}

impl Scene {
    /// Gives a member the spec's new settings in its record alone, as when the eviction was refused.
    fn assign(&self, index: usize) {
        self.model().edit(format_args!("paused"), |spec| spec.paused = true);
        self.reconcile();
        let newest = self.model().status().settings.last().unwrap().hash.clone();
        self.model().record(index, |member| member.settings = newest);
        self.model().edit(format_args!("not paused"), |spec| spec.paused = false);
    }
}

#[test]
fn a_canary_that_has_not_restarted_does_not_keep_a_broken_member_from_its_repair() {
    let scene = Scene::settled(3, VOLUMES);
    scene.model().set_flags(BAD_FLAG);
    scene.until_ready_is(Reason::RolloutStuck);
    let sound = scene.model().status().members.details.iter().position(|member| member.healthy).unwrap();
    scene.model().set_flags("--good");
    scene.assign(sound);
    scene.until_ready_is(Reason::Settled);
}

#[test]
fn a_member_without_a_volume_is_no_canary_by_its_record_alone() {
    let scene = Scene::settled(3, None);
    scene.model().set_flags("--good");
    scene.assign(1);
    scene.until_ready_is(Reason::Settled);
    assert!(scene.model().pods.values().all(|pod| pod.spec.settings.value.etcd.extra_args == ["--good"]));
}

#[test]
fn a_leaving_member_that_quorum_needs_is_repaired() {
    let scene = Scene::settled(3, VOLUMES);
    scene.model().set_flags(BAD_FLAG);
    scene.until_ready_is(Reason::RolloutStuck);
    let broken = scene.model().status().members.details.iter().position(|member| !member.healthy).unwrap();
    scene
        .model()
        .record(broken, |member| (member.state, member.departure) = (MemberState::Leaving, Some(Departure::Surplus)));
    let other = scene.member((broken + 1) % 3);
    scene.model().wipe(&other);
    scene.model().undo_mistakes();
    scene.until_ready_is(Reason::Settled);
}

#[test]
fn a_member_whose_node_has_just_come_back_is_not_replaced() {
    let scene = Scene::settled(3, Some("local"));
    let (name, now) = (scene.member(2), scene.model().clock);
    let node = scene.model().pods.remove(&name).unwrap().node.unwrap();
    scene.model().dead_nodes.insert(node, now);
    scene.until(|model| model.clock > now + 20);
    // The pod that a restart halfway to `replaceAfter` would have made.
    scene.model().pods.remove(&name);
    scene.until(|model| model.clock > now + 40);
    scene.model().clock += 60;
    scene.model().revive(node);
    while scene.model().pods[&name].node.is_none() {
        scene.model().tick();
    }
    scene.reconcile();
    scene.end();
    assert!(scene.model().voters().contains(&name));
}

#[test]
fn a_surplus_member_keeps_its_data_while_that_of_the_others_is_in_doubt() {
    let scene = Scene::settled(2, None);
    scene.model().edit(format_args!("size 1"), |spec| spec.size = 1);
    scene.until(|model| model.voters().len() == 1);
    let last = scene.model().voters().remove(0);
    scene.model().diverge(&last);
    scene.until_ready_is(Reason::CorruptionUnclear);
    assert!(scene.model().pods.values().filter(|pod| pod.view.terminating_since.is_none()).count() == 2);
}

#[test]
fn a_corrupt_member_is_found_even_if_it_is_already_leaving() {
    let scene = Scene::settled(4, VOLUMES);
    let name = scene.member(3);
    scene
        .model()
        .record(3, |member| (member.state, member.departure) = (MemberState::Leaving, Some(Departure::Surplus)));
    scene.model().diverge(&name);
    scene.until_ready_is(Reason::Settled);
}

#[test]
fn a_verdict_of_corruption_that_has_lost_its_majority_is_reported() {
    let scene = Scene::settled(3, VOLUMES);
    let (first, second) = (scene.member(1), scene.member(2));
    scene.model().diverge(&first);
    scene
        .model()
        .record(1, |member| (member.state, member.departure) = (MemberState::Leaving, Some(Departure::Corrupt)));
    scene.model().update_cluster(|cluster| cluster.status.as_mut().unwrap().corruption_explained = true);
    scene.model().diverge(&second);
    scene.until_ready_is(Reason::CorruptionUnclear);
}

#[test]
fn an_alarm_does_not_keep_out_the_edit_that_brings_back_quorum() {
    let scene = Scene::settled(2, VOLUMES);
    scene.model().set_flags(BAD_FLAG);
    scene.until_ready_is(Reason::QuorumLost);
    scene.until(|model| model.pods.values().any(|pod| matches!(pod.view.state, PodState::Crashing { .. })));
    let name = scene.member(0);
    scene.model().diverge(&name);
    scene.model().undo_mistakes();
    scene.until(Model::has_quorum);
}

#[test]
fn the_first_members_never_run_two_minor_versions() {
    for wait_for_pods in [false, true] {
        let scene = Scene::new(3, VOLUMES);
        scene.until(|model| if wait_for_pods { !model.pods.is_empty() } else { !model.volumes.is_empty() });
        scene.model().set_version("3.7.1");
        scene.until(|model| {
            assert!(model.pods.values().is_sorted_by(|one, other| one.view.version == other.view.version));
            model.status().bootstrap_token.is_none()
        });
    }
}

#[test]
fn a_first_member_without_a_volume_gets_corrected_settings_with_its_next_pod() {
    let scene = Scene::new(2, None);
    scene.until(|model| !model.pods.is_empty());
    scene.model().edit(format_args!("a bad image"), |spec| spec.repository = Some(BAD_REPOSITORY.into()));
    scene.assign(0);
    let name = scene.member(0);
    scene.model().pods.remove(&name);
    scene.model().edit(format_args!("paused"), |spec| spec.paused = true);
    scene.until(|model| model.pods.keys().any(|name| model.is_up(name)));
    scene.model().rafts.values_mut().for_each(|raft| raft.members[1].started = true);
    scene.model().undo_mistakes();
    scene.until_ready_is(Reason::Settled);
}

#[test]
fn a_sole_members_crash_begins_no_upgrade() {
    let scene = Scene::settled(1, VOLUMES);
    let name = scene.member(0);
    scene.model().stop_process(&name, "runs out of memory", |model, name| {
        model.starved.insert(name.into(), model.clock + 300);
    });
    scene.model().set_version("3.6.14");
    scene.let_time_pass();
    assert_eq!(scene.model().pods[&name].view.version, "3.5.33");
}

#[test]
fn a_second_restore_keeps_the_password_of_a_first_that_never_served() {
    let scene = Scene::new(1, VOLUMES);
    scene.model().ask_for_password(Password(1));
    scene.until_ready_is(Reason::Settled);
    scene.model().pods.clear();
    scene.model().volumes.clear();
    scene.model().ask_for_password(Password(2));
    scene.model().offer_restore("c");
    let phase = |model: &Model| model.status().restore.as_ref().map(|restore| restore.phase);
    scene.until(|model| phase(model) == Some(SwitchPhase::Committed));
    let name = scene.member(0);
    scene.model().volumes.get_mut(&name).unwrap().data.as_mut().unwrap().corrupt = true;
    scene.until(|model| phase(model) == Some(SwitchPhase::Failed));
    scene.model().ask_for_password(Password(3));
    scene.model().offer_restore("b");
    scene.until_ready_is(Reason::Settled);
}

#[test]
fn a_sole_member_can_finish_an_upgrade_that_was_called_off_too_late() {
    let scene = Scene::settled(1, VOLUMES);
    scene.model().set_version("3.6.14");
    scene.until(|model| model.pods.values().any(|pod| pod.view.version == "3.6.14"));
    scene.model().rafts.values_mut().for_each(|raft| raft.minor = 6);
    scene.model().set_version("3.5.33");
    scene.let_time_pass();
    assert!(!scene.model().has_quorum());
    scene.model().set_version("3.6.14");
    scene.until_ready_is(Reason::Settled);
}

#[test]
fn a_switch_ends_if_the_restored_member_cannot_read_its_data() {
    let scene = Scene::new(1, VOLUMES);
    scene.model().set_bootstrap(true);
    scene.model().offer_restore("a");
    scene.until(|model| model.is_in_phase(SwitchPhase::Committed));
    let name = scene.member(0);
    scene.model().data_slot(&name).unwrap().as_mut().unwrap().corrupt = true;
    scene.until(|model| model.is_in_phase(SwitchPhase::Failed));
}

#[test]
fn a_second_seed_is_repeated_if_spoiled_and_given_up_without_an_offer() {
    for keeps_offer in [true, false] {
        let scene = Scene::settled(1, None);
        scene.model().offer_restore("a");
        scene.until(|model| model.is_in_phase(SwitchPhase::Committed));
        let name = scene.member(0);
        scene.model().pods.remove(&name);
        scene.until(|model| model.pods.contains_key(&name));
        let failed = Some(SeedState::Failed(Reason::DonorFailed.because("")));
        scene
            .model()
            .update_pod(&name, |pod| (pod.view.seed, pod.view.state) = (failed, PodState::Blocked("restore".into())));
        if !keeps_offer {
            scene.model().delete_restore();
        }
        scene.until(|model| model.is_in_phase(if keeps_offer { SwitchPhase::Done } else { SwitchPhase::Failed }));
    }
}

#[test]
fn a_restored_member_without_a_volume_is_seeded_again_until_clients_can_reach_it() {
    let scene = Scene::settled(1, None);
    scene.model().offer_restore("a");
    scene.until(|model| model.is_in_phase(SwitchPhase::Committed));
    scene.reconcile();
    let name = scene.member(0);
    assert!(scene.model().status().members.details[0].id.is_some());
    scene.model().pods.remove(&name);
    scene.until_ready_is(Reason::Settled);
}

#[test]
fn a_restored_member_starts_with_a_quota_that_is_yet_to_be_rolled_out() {
    let scene = Scene::settled(3, VOLUMES);
    scene.model().set_flags("--quota-backend-bytes=8000000000");
    scene.model().offer_restore("a");
    scene.until(|model| model.is_in_phase(SwitchPhase::Committed));
    let status = scene.model().status().clone();
    let settings = status.settings.iter().find(|settings| settings.hash == status.members.details[0].settings).unwrap();
    assert_eq!(settings.value.quota(), Some(8_000_000_000));
    scene.end();
}

#[test]
fn a_paused_cluster_lets_go_of_a_restore_that_is_withdrawn() {
    let scene = Scene::settled(1, None);
    scene.model().offer_restore("a");
    scene.until(|model| model.is_in_phase(SwitchPhase::Seeding));
    scene.model().edit(format_args!("paused"), |spec| spec.paused = true);
    scene.model().delete_restore();
    scene.until(|model| model.status().restore.is_none());
}

#[test]
fn a_cluster_that_is_created_again_at_any_moment_of_a_switch_ends_on_the_restored_data() {
    for delay in 0..8 {
        let scene = Scene::settled(3, VOLUMES);
        scene.model().offer_restore("a");
        // Before that, it takes back the old volumes and then the offer again.
        let is_marked = |view: &VolumeView| view.is_seed && view.record.state == Some(VolumeState::Active);
        scene.until(|model| model.volumes.values().any(|volume| is_marked(&volume.view)));
        for _ in 0..delay {
            scene.until(|_| true);
        }
        scene.model().pods.clear();
        scene.model().update_cluster(|cluster| cluster.status = None);
        scene.model().surprises += 1;
        scene.model().refresh();
        scene.until(|model| model.reason(READY) == Some(Reason::Settled) && model.status().applied_restores.len() == 1);
    }
}

#[test]
fn some_keys_never_replace_a_cluster_that_has_data() {
    let scene = Scene::settled(1, VOLUMES);
    scene.model().offer_restore("a");
    scene.model().offers[0].seed.partial = true;
    scene.let_time_pass();
    assert_eq!(scene.model().status().restore, None);
}

#[test]
fn an_orphaned_seed_does_not_keep_a_cluster_from_taking_its_volumes_back() {
    let scene = Scene::settled(3, VOLUMES);
    scene.model().offer_restore("a");
    scene.until(|model| model.pods.keys().any(|name| name.ends_with("-seed")));
    scene.model().delete_restore();
    scene.model().tick();
    scene.model().volumes.values_mut().for_each(|volume| volume.view.terminating = volume.view.is_seed);
    scene.model().update_cluster(|cluster| cluster.status = None);
    scene.until_ready_is(Reason::Settled);
}

#[test]
fn a_cluster_that_takes_its_volumes_back_does_not_warn_while_they_start() {
    let scene = Scene::settled(3, VOLUMES);
    scene.model().pods.clear();
    scene.model().update_cluster(|cluster| cluster.status = None);
    scene.until(|model| {
        assert_ne!(model.reason(READY), Some(Reason::QuorumLost));
        model.reason(READY) == Some(Reason::Settled)
    });
}

#[test]
fn a_claim_that_comes_late_for_a_member_without_one_is_retired() {
    let scene = Scene::settled(1, VOLUMES);
    let old = scene.member(0);
    scene.model().edit(format_args!("no volumes"), |spec| set_claim(spec, None, 0));
    scene.until(|model| model.reason(READY) == Some(Reason::Settled));
    let name = scene.member(0);
    let mut late = scene.model().volumes.remove(&old).unwrap();
    (late.view.object.name, late.view.record.state, late.data) = (name.clone(), Some(VolumeState::Joining), None);
    scene.model().volumes.insert(name.clone(), late);
    scene.until(|model| model.volumes[&name].view.record.state == Some(VolumeState::Retired));
}

#[test]
fn a_new_cluster_with_an_image_of_its_own_waits_for_its_version() {
    let scene = Scene::new(3, VOLUMES);
    scene.model().edit(format_args!("an image"), |spec| (spec.image, spec.version) = (Some("own:1".into()), None));
    scene.until_ready_is(Reason::InvalidSpec);
    assert!(scene.model().pods.is_empty());
    scene.model().edit(format_args!("its version"), |spec| spec.version = Some("3.5.33".into()));
    scene.until_ready_is(Reason::Settled);
}

#[test]
fn a_rollout_restarts_no_running_member_in_an_outage_that_may_pass() {
    let scene = Scene::settled(3, VOLUMES);
    let pods = scene.model().pod_uids();
    let now = scene.model().clock;
    let nodes: Vec<_> = scene.model().pods.values().filter_map(|pod| pod.node).skip(1).collect();
    scene.model().dead_nodes.extend(nodes.iter().map(|node| (*node, now)));
    scene.model().refresh();
    scene.model().set_flags("--good");
    scene.until(|model| model.clock > now + 75);
    assert_eq!(scene.model().pod_uids(), pods);
    assert!(scene.model().pods.values().all(|pod| pod.view.terminating_since.is_none()));
    scene
        .until(|model| model.pod_uids() != pods || model.pods.values().any(|pod| pod.view.terminating_since.is_some()));
    nodes.into_iter().for_each(|node| drop(scene.model().revive(node)));
    scene.until_ready_is(Reason::Settled);
}

#[test]
fn a_learner_that_etcd_refuses_does_not_keep_a_failing_member_from_its_replacement() {
    let scene = Scene::settled(3, None);
    let (name, now) = (scene.member(2), scene.model().clock);
    scene.model().starved.insert(name.clone(), now + 10_000);
    scene.model().stop_process(&name, "runs out of memory", |_, _| {});
    scene.model().refresh();
    scene.model().set_flags("--good");
    scene.model().set_size(4);
    scene.until(|model| model.status().members.details.len() == 4);
    scene.until_ready_is(Reason::Settled);
}

#[test]
fn a_seed_whose_node_has_died_is_not_committed() {
    let scene = Scene::settled(5, Some("local"));
    let (before, is_done) = (scene.model().current, |seed: &Option<_>| matches!(seed, Some(SeedState::Done(_))));
    scene.model().offer_restore("a");
    scene.until(|model| model.pods.values().any(|pod| pod.view.seed.is_some()));
    while !scene.model().pods.values().any(|pod| is_done(&pod.view.seed)) {
        scene.model().tick();
    }
    let node = scene.model().pods.values().find(|pod| is_done(&pod.view.seed)).unwrap().node.unwrap();
    let now = scene.model().clock;
    scene.model().dead_nodes.insert(node, now);
    scene.model().refresh();
    scene.reconcile();
    scene.assert_says(READY, Reason::Restoring, "is down). The old data still serves");
    assert_eq!(scene.model().current, before);
    scene.model().revive(node);
    scene.until(|model| model.is_in_phase(SwitchPhase::Done));
}

#[test]
fn a_switch_to_a_volume_on_a_dead_node_ends_when_its_claim_is_deleted() {
    let scene = Scene::new(1, Some("local"));
    scene.model().set_bootstrap(true);
    scene.model().offer_restore("a");
    scene.until(|model| model.is_in_phase(SwitchPhase::Committed));
    let name = scene.member(0);
    let node = scene.model().volumes[&name].node.unwrap();
    let now = scene.model().clock;
    scene.model().pods.clear();
    scene.model().dead_nodes.insert(node, now);
    scene.let_time_pass();
    scene.assert_says(READY, Reason::Restoring, &format!("delete the claim {name}"));
    scene.model().volumes.remove(&name);
    scene.until(|model| model.is_in_phase(SwitchPhase::Failed));
}

#[test]
fn a_rollout_leaves_killed_members_to_their_kubelets_in_an_outage() {
    let scene = Scene::settled(3, VOLUMES);
    let pods = scene.model().pod_uids();
    for name in [scene.member(0), scene.member(1)] {
        scene.model().crash(&name, Crash::Other);
    }
    scene.model().refresh();
    scene.model().set_flags("--good");
    scene.reconcile();
    scene.reconcile();
    assert_eq!(scene.model().pod_uids(), pods);
    assert!(scene.model().pods.values().all(|pod| pod.view.terminating_since.is_none()));
    scene.until_ready_is(Reason::Settled);
}

#[test]
fn members_that_have_yet_to_restart_after_a_lost_status_do_not_keep_a_doomed_one_in() {
    let scene = Scene::settled(3, VOLUMES);
    let name = scene.member(0);
    scene.model().update_volume(&name, |volume| volume.view.terminating = true);
    scene.model().stop_process(&name, "is corrupted", |model, name| {
        model.data_slot(name).unwrap().as_mut().unwrap().corrupt = true;
    });
    scene.model().refresh();
    scene.model().set_flags("--good");
    scene.model().update_cluster(|cluster| cluster.status = None);
    scene.until_ready_is(Reason::Settled);
}

#[test]
fn a_bad_edit_can_be_undone_before_any_member_has_restarted_after_a_lost_status() {
    let scene = Scene::settled(3, VOLUMES);
    let name = scene.member(0);
    scene.model().pods.remove(&name);
    scene.model().refresh();
    scene.model().set_flags("--good");
    scene.model().update_cluster(|cluster| cluster.status = None);
    scene.reconcile();
    scene.model().set_flags(BAD_FLAG);
    scene.until_ready_is(Reason::RolloutStuck);
    scene.model().set_flags("--good");
    scene.until_ready_is(Reason::Settled);
}

#[test]
fn a_long_back_off_is_ended_once_if_quorum_waits_for_it_and_the_data_outlives_the_pod() {
    type Change = fn(&mut PodView);
    let cases: [(_, _, Change, _); 6] = [
        (VOLUMES, 2, |_| (), 2),
        (VOLUMES, 1, |_| (), 0),
        (None, 2, |_| (), 0),
        (VOLUMES, 2, |pod| pod.gate_open = false, 0),
        (VOLUMES, 2, |pod| pod.is_backed_off = false, 0),
        (VOLUMES, 2, |pod| pod.is_on_open_node = false, 0),
    ];
    for (number, (class, crashed, change, deleted)) in cases.into_iter().enumerate() {
        let scene = Scene::settled(3, class);
        for name in (0..crashed).map(|index| scene.member(index)).collect::<Vec<_>>() {
            let mut model = scene.model();
            let now = model.now();
            model.crash(&name, Crash::Other);
            model.update_pod(&name, |pod| {
                (pod.view.exited, pod.view.is_backed_off, pod.view.is_on_open_node) = (Some(now), true, true);
                change(&mut pod.view);
            });
            model.refresh();
        }
        let deleted_after = |seconds| {
            scene.model().clock += seconds;
            (0..3).for_each(|_| scene.reconcile());
            scene.model().pods.values().filter(|pod| pod.view.terminating_since.is_some()).count()
        };
        assert_eq!([deleted_after(24), deleted_after(1)], [0, deleted], "case {number}");
        scene.until_ready_is(Reason::Settled);
    }
}

#[test]
fn a_member_that_exits_on_new_settings_with_which_another_serves_is_replaced() {
    let scene = Scene::settled(3, VOLUMES);
    scene.model().set_flags("--good");
    let is_new = |model: &Model, member: &MemberStatus| member.settings == model.status().settings.last().unwrap().hash;
    scene.until(|model| model.status().members.details.iter().filter(|member| is_new(model, member)).count() == 2);
    let members = scene.model().status().members.details.clone();
    let second = members.iter().find(|member| member.healthy_on.as_ref() != Some(&member.settings)).unwrap();
    scene.model().damaged = Some(second.name.clone());
    scene.until_ready_is(Reason::MemberUnhealthy);
    scene.assert_says(READY, Reason::MemberUnhealthy, "it is replaced, at");
    scene.until_ready_is(Reason::Settled);
    assert!(!scene.model().pods.contains_key(&second.name));
}

#[test]
fn a_canary_whose_own_data_is_at_fault_is_replaced() {
    let scene = Scene::settled(3, VOLUMES);
    let name = scene.member(0);
    scene.model().damaged = Some(name.clone());
    scene.model().crash(&name, Crash::Other);
    scene.model().refresh();
    scene.model().set_flags("--good");
    scene.until_ready_is(Reason::RolloutStuck);
    scene.until_ready_is(Reason::Settled);
    assert!(!scene.model().pods.contains_key(&name));
}

#[test]
fn a_canary_whose_new_settings_are_at_fault_tries_the_earlier_ones_once() {
    let (scene, _) = on_trial(3);
    let created = || scene.model().pods.values().map(|pod| pod.view.created).collect::<Vec<_>>();
    let first = created();
    scene.until(|model| model.status().members.details.iter().all(|member| member.healthy));
    scene.until_ready_is(Reason::RolloutStuck);
    let stuck = created();
    (0..3).for_each(|_| scene.let_time_pass());
    assert_eq!(created(), stuck);
    assert_eq!(first.iter().zip(&stuck).filter(|(first, now)| first != now).count(), 1);
    scene.assert_says(READY, Reason::RolloutStuck, "Correct or undo the edit");
}

/// Stops once the canary, which fails with the spec's flag, has been given its earlier settings.
fn on_trial(size: i32) -> (Scene, String) {
    let scene = Scene::settled(size, VOLUMES);
    scene.model().set_flags(BAD_FLAG);
    scene.until(|model| model.status().members.details.iter().any(|member| member.failed_on.is_some()));
    let members = scene.model().status().members.details.clone();
    let name = members.into_iter().find(|member| member.failed_on.is_some()).unwrap().name;
    (scene, name)
}

#[test]
fn no_other_member_gets_the_new_settings_while_the_canary_tries_the_earlier_ones() {
    let (scene, canary) = on_trial(5);
    let other = (0..2).map(|index| scene.member(index)).find(|name| *name != canary).unwrap();
    scene.model().crash(&other, Crash::Other);
    scene.model().refresh();
    scene.reconcile();
    let members = scene.model().status().members.details.clone();
    assert!(members.iter().all(|member| member.healthy_on.as_ref() == Some(&member.settings)));
}

#[test]
fn a_canary_that_cannot_start_on_its_earlier_settings_gets_the_new_ones_back() {
    let (scene, canary) = on_trial(3);
    let until = scene.model().clock + 10_000;
    scene.model().starved.insert(canary.clone(), until);
    scene.until(|model| {
        model.status().members.details.iter().any(|member| member.failed_on.as_ref() == Some(&member.settings))
    });
    scene.until_ready_is(Reason::RolloutStuck);
}
