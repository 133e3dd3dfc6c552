//! Clusters as coreos/etcd-operator leaves them.

use cluster_operator::{
    act::WriteError,
    observe::{ObjectId, Owner, PodState},
    resources::{ClaimRecord, RanAs},
};
use quorate_core::{
    api::{ClusterId, EtcdClusterStatus, Members, SettingsRecord},
    reason::{
        Reason,
        condition::{AVAILABLE, READY, SPEC_ACCEPTED},
    },
};

use super::{
    check_seeds,
    faults::set_claim,
    model::{BAD_FLAG, BAD_REPOSITORY, Model, minor},
    play,
    scene::{Scene, VOLUMES},
};

impl Model {
    pub fn stamp(
        &mut self,
        object: &ObjectId,
        settings: &SettingsRecord,
        changes_image: bool,
    ) -> Result<(), WriteError> {
        self.change_pod(object, |view| {
            (view.adopted, view.settings, view.trust) = (true, settings.hash.clone(), settings.value.tls.trust.clone());
            view.labelled_voter = true;
        })?;
        let pod = self.pods.get_mut(&object.name).unwrap();
        if changes_image {
            (pod.spec.settings, pod.view.version) = (settings.clone(), settings.value.version.clone());
            // With a missing image the pod ends for good.
            let ends = settings.value.image.starts_with(BAD_REPOSITORY);
            (pod.view.state, pod.serving) = (if ends { PodState::Finished } else { PodState::Starting }, false);
        }
        Ok(())
    }

    pub fn run_image_checks(&mut self) {
        for check in self.image_checks.values_mut() {
            check.outcome = Some(if check.image.starts_with(BAD_REPOSITORY) { Err("image".into()) } else { Ok(()) });
        }
    }

    /// Takes away all that only our operator makes.
    fn disown(&mut self, version: &str) {
        self.log(|| format!("INHERITED at {version}"));
        for pod in self.pods.values_mut() {
            (pod.view.inherited, pod.view.labelled_voter) = (Some(RanAs::Image), false);
            (pod.view.version, pod.spec.settings.value.version) = (version.into(), version.into());
            pod.view.settings.clear();
        }
        for volume in self.volumes.values_mut() {
            (volume.view.record, volume.view.owner) = (ClaimRecord::default(), Owner::ThisCluster);
        }
        self.rafts.values_mut().for_each(|raft| raft.minor = minor(&version.into()));
        (self.join_list, self.budget, self.network_policy) = Default::default();
        let members = Members { ready: self.pods.keys().cloned().collect(), ..Members::default() };
        let (phase, current_version) = ("Running".into(), version.into());
        let status = EtcdClusterStatus { phase, members, current_version, ..EtcdClusterStatus::default() };
        self.update_cluster(|cluster| (cluster.status, cluster.spec.version) = (Some(status), Some(version.into())));
        self.stale_cluster = self.cluster.clone();
    }

    fn ask_for(&mut self, version: &str) {
        self.edit(format_args!("version {version}"), |spec| spec.version = Some(version.into()));
    }

    pub fn pod_uids(&self) -> Vec<String> {
        self.pods.values().map(|pod| pod.view.object.uid.clone()).collect()
    }
}

impl Scene {
    pub fn inherited(self, version: &str) -> Self {
        self.until(|model| model.reason(READY) == Some(Reason::Settled) && model.acknowledged > 0);
        self.model().disown(version);
        self
    }

    fn until_all_run(&self, version: &str) {
        self.until(|model| model.status().current_version == version && model.status().target_version.is_empty());
    }
}

fn simulate(mut model: Model) -> Model {
    let (size, class) = (model.pick([1, 3, 3, 4, 5]).unwrap(), model.pick([None, VOLUMES, Some("local")]).unwrap());
    let scene = Scene::of(model, size, class).inherited("3.4.45");
    // What happened while nobody was looking.
    while scene.model().chance(0.5) {
        let mut model = scene.model();
        let name = model.pods.keys().cloned().collect::<Vec<_>>();
        let Some(name) = model.pick(name) else { break };
        model.stop_process(&name, "ends", |_, _| {});
        if model.chance(0.5) {
            model.pods.remove(&name);
        }
        model.log(|| format!("FAULT {name} had ended"));
        model.refresh();
    }
    play(scene.0)
}

#[test]
fn no_faults_make_an_adoption_break_a_promise() {
    check_seeds(simulate, 150);
}

#[test]
fn adoption_keeps_every_pod_and_releases_every_volume() {
    for class in [None, VOLUMES] {
        let scene = Scene::new(3, class).inherited("3.4.45");
        let pods = scene.model().pod_uids();
        scene.until_ready_is(Reason::Settled);
        assert_eq!(scene.model().pod_uids(), pods);
        assert!(scene.model().volumes.values().all(|volume| volume.view.owner == Owner::Nobody));
    }
}

#[test]
fn a_cluster_of_which_nothing_is_left_is_never_started_empty() {
    let scene = Scene::new(3, None).inherited("3.4.45");
    scene.model().pods.clear();
    scene.let_time_pass();
    assert_eq!(scene.model().reason(AVAILABLE), Some(Reason::DataLost));
    assert!(scene.model().pods.is_empty());
    scene.model().offer_restore("back");
    scene.until_ready_is(Reason::Settled);
}

#[test]
fn a_lone_survivor_is_known_for_one_of_three_whatever_the_old_status_says() {
    let scene = Scene::new(3, None).inherited("3.4.45");
    {
        let mut model = scene.model();
        model.pods.pop_last();
        model.pods.pop_last();
        model.refresh();
        model.update_cluster(|cluster| cluster.status.as_mut().unwrap().members.ready.clear());
    }
    scene.until_ready_is(Reason::DataLost);
    let reason = scene.model().status().reason.clone();
    assert!(reason.contains("1 of 3 voters") && reason.contains("allowWithoutQuorum"), "{reason}");
}

#[test]
fn an_old_etcd_is_stepped_to_3_4_and_only_then_grows() {
    for class in [None, VOLUMES] {
        let scene = Scene::new(3, class).inherited("3.2.13");
        let pods = scene.model().pod_uids();
        let voters = scene.model().voters();
        scene.model().edit(format_args!("size 4"), |spec| spec.size = 4);
        scene.until_ready_is(Reason::UpgradeNeeded);
        scene.model().ask_for("3.4.45");
        scene.until(|model| model.reason(SPEC_ACCEPTED) == Some(Reason::VersionHeld));
        scene.model().ask_for("3.3.27");
        scene.until_all_run("3.3.27");
        assert_eq!(scene.model().voters(), voters);
        assert_eq!(scene.model().pod_uids() == pods, class.is_none());
        scene.model().ask_for("3.4.45");
        scene.until_ready_is(Reason::Settled);
        let model = scene.model();
        assert!(model.image_checks.is_empty() && model.voters().starts_with(&voters));
    }
}

#[test]
fn an_image_that_the_node_cannot_run_never_reaches_an_old_pod() {
    let scene = Scene::new(3, None).inherited("3.2.13");
    scene.until_ready_is(Reason::UpgradeNeeded);
    scene.model().edit(format_args!("a bad image"), |spec| spec.repository = Some(BAD_REPOSITORY.into()));
    scene.until_ready_is(Reason::RolloutStuck);
    scene.let_time_pass();
    assert_eq!(scene.model().status().healthy, 3);
    scene.model().edit(format_args!("undone"), |spec| spec.repository = None);
    scene.until_ready_is(Reason::UpgradeNeeded);
    assert!(scene.model().image_checks.is_empty());
}

#[test]
fn an_upgrade_in_place_that_ends_a_member_goes_no_further() {
    for victim in [0, 1] {
        let scene = Scene::new(3, None).inherited("3.2.13");
        scene.until_ready_is(Reason::UpgradeNeeded);
        scene.model().ask_for("3.3.27");
        let upgraded = |model: &Model| model.pods.values().filter(|pod| pod.view.version == "3.3.27").count();
        scene.until(|model| upgraded(model) > victim);
        for pod in scene.model().pods.values_mut().filter(|pod| pod.view.state == PodState::Starting) {
            pod.spec.settings.value.etcd.extra_args.push(BAD_FLAG.into());
        }
        scene.let_time_pass();
        let model = scene.model();
        assert_eq!(model.reason(READY), Some(Reason::RolloutStuck));
        assert_eq!((model.status().healthy, upgraded(&model)), (2, victim + 1));
    }
}

#[test]
fn two_old_members_of_which_one_has_no_volume_can_be_upgraded() {
    let scene = Scene::new(2, VOLUMES).inherited("3.3.27");
    {
        let mut model = scene.model();
        let (name, volume) = model.volumes.pop_first().unwrap();
        let pod = model.pods.get_mut(&name).unwrap();
        (pod.data, pod.view.has_volume, pod.spec.member.has_volume) = (volume.data, false, false);
    }
    scene.until_ready_is(Reason::UpgradeNeeded);
    scene.model().ask_for("3.4.45");
    scene.until_ready_is(Reason::Settled);
}

#[test]
fn members_are_not_moved_off_their_volumes_by_an_edit_that_was_never_applied() {
    let scene = Scene::new(3, VOLUMES).inherited("3.4.45");
    scene.model().edit(format_args!("no volumes"), |spec| set_claim(spec, None, 3));
    let pods = scene.model().pod_uids();
    scene.let_time_pass();
    assert_eq!(scene.model().reason(READY), Some(Reason::InvalidSpec));
    assert_eq!(scene.model().pod_uids(), pods);
}

#[test]
fn an_old_pod_is_not_defragmented_unasked() {
    let scene = Scene::new(3, VOLUMES).inherited("3.4.45");
    scene.model().volumes.values_mut().for_each(|volume| volume.data.as_mut().unwrap().size = 1 << 30);
    scene.until_ready_is(Reason::Settled);
    scene.let_time_pass();
    assert!(scene.model().status().members.details.iter().all(|member| member.defragmented.is_none()));
}

#[test]
fn an_old_etcd_is_restored_only_at_a_version_with_learners() {
    let scene = Scene::new(3, None).inherited("3.2.13");
    scene.until_ready_is(Reason::UpgradeNeeded);
    scene.model().offer_restore("back");
    scene.model().offers[0].discards_v2_keys = true;
    scene.let_time_pass();
    assert!(scene.model().status().restore.is_none());
    scene.model().ask_for("3.5.33");
    scene.until_ready_is(Reason::Settled);
    assert_eq!(scene.model().status().current_version, "3.5.33");
}

#[test]
fn an_edit_that_was_never_applied_and_cannot_work_replaces_nobody() {
    let scene = Scene::new(3, VOLUMES).inherited("3.4.45");
    scene.model().set_flags(BAD_FLAG);
    scene.until_ready_is(Reason::Settled);
    let voters = scene.model().voters();
    scene.model().delete_pod(&voters[0]);
    scene.let_time_pass();
    scene.assert_says(READY, Reason::MemberUnhealthy, "mend the cause");
    scene.end();
    assert_eq!(scene.model().voters(), voters);
}

#[test]
fn a_restore_does_not_rest_on_an_image_that_only_the_old_spec_named() {
    let scene = Scene::new(1, None).inherited("3.4.45");
    scene.model().edit(format_args!("a bad image"), |spec| spec.repository = Some(BAD_REPOSITORY.into()));
    scene.until_ready_is(Reason::Settled);
    // Under this alarm no member is given the corrected image.
    let name = scene.member(0);
    scene.model().diverge(&name);
    scene.model().undo_mistakes();
    scene.model().offer_restore("back");
    scene.until(|model| !model.status().applied_restores.is_empty());
    scene.end();
}

#[test]
fn claims_of_an_earlier_adoption_are_not_taken_for_those_of_this_one() {
    let scene = Scene::new(3, VOLUMES).inherited("3.4.45");
    scene.until_ready_is(Reason::Settled);
    let stale = scene.model().volumes.values().next().unwrap().clone();
    scene.model().disown("3.4.45");
    scene.model().volumes.insert("db-stale".into(), stale);
    scene.model().update_volume("db-stale", |volume| {
        (volume.view.object.name, volume.view.record.cluster_id) = ("db-stale".into(), Some(ClusterId(1)));
    });
    let pods = scene.model().pod_uids();
    scene.let_time_pass();
    scene.assert_says(READY, Reason::AmbiguousData, "more than one etcd cluster");
    assert_eq!(scene.model().pod_uids(), pods);
}

#[test]
fn settings_that_have_worked_in_a_pod_of_ours_are_no_longer_presumed() {
    let scene = Scene::new(3, VOLUMES).inherited("3.4.45");
    scene.until_ready_is(Reason::Settled);
    assert!(scene.model().status().settings[0].presumed);
    let name = scene.member(0);
    scene.model().delete_pod(&name);
    scene.until(|model| !model.status().settings[0].presumed);
    scene.model().delete_pod(&name);
    scene.until(|model| !model.pods.contains_key(&name) || model.status().healthy == 2);
    assert!(!scene.model().status().settings[0].presumed);
}

#[test]
fn a_cluster_that_was_adopted_with_every_pod_ended_knows_which_members_run() {
    let scene = Scene::new(3, VOLUMES).inherited("3.4.45");
    let voters = scene.model().voters();
    for name in &voters {
        scene.model().stop_process(name, "ends", |model, name| _ = model.starved.insert(name.into(), i64::MAX));
    }
    scene.model().starved.remove(&voters[1]);
    scene.model().refresh();
    scene.let_time_pass();
    scene.model().ask_for_survivor(&voters[0]);
    scene.until(|model| model.status().survivor.is_some());
    let refusal = scene.model().status().survivor.clone().unwrap().refusal;
    assert!(refusal.contains("enough for quorum"), "{refusal}");
}

#[test]
fn a_learner_that_etcd_refuses_does_not_keep_a_bad_edit_from_being_undone() {
    let scene = Scene::new(3, VOLUMES).inherited("3.4.45");
    scene.until_ready_is(Reason::Settled);
    scene.model().set_flags(BAD_FLAG);
    scene.until_ready_is(Reason::RolloutStuck);
    scene.model().set_size(4);
    scene.until(|model| model.status().members.details.len() == 4);
    scene.model().undo_mistakes();
    scene.until_ready_is(Reason::Settled);
}
