//! Both operators' halves of a restore together, with one fault at each step in turn.
//!
//! The two take turns, call by call, so each fault also falls between any two reads of either.

use cluster_operator::resources::VolumeState;
use quorate_core::{
    api::{ClusterId, EtcdRestore, RestorePhase, SwitchPhase},
    reason::{Reason, condition::READY},
};
use restore_operator::simulation::{restore, restore_of};
use serde_json::json;

use self::restorer::{CLUSTER_UID, Restorer};
use super::{
    model::Model,
    operator::Reconcile,
    scene::{Scene, VOLUMES},
};

mod restorer;

const STEPS_PER_TICK: u32 = 5;
const MAX_STEPS: u32 = 3000;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Fault {
    ClusterOperatorCrashes,
    RestoreOperatorCrashes,
    Deleted,
    /// And at the commit, if it comes to one, the restored member loses its pod.
    DeletedAndPodsLost,
}

/// A cluster, and the EtcdRestore that is applied to it.
type Scenario = fn() -> (Scene, EtcdRestore);

struct Run {
    scene: Scene,
    restorer: Restorer,
    /// The cluster operator's, and the restore operator's.
    reconciles: [Option<Reconcile>; 2],
    steps: u32,
    old_cluster: Option<ClusterId>,
    old_voters: Vec<String>,
    /// What `Ready` said before the restore.
    old_reason: Option<Reason>,
}

impl Run {
    fn new(scenario: Scenario) -> Self {
        let (scene, restore) = scenario();
        scene.model().cluster.metadata.uid = Some(CLUSTER_UID.into());
        let restorer = Restorer { model: scene.0.clone(), objects: Default::default() };
        restorer.change("an EtcdRestore is applied", |objects, _| objects.restore = Some(restore));
        let model = scene.model();
        let (old_cluster, old_voters, old_reason) = (model.current, model.voters(), model.reason(READY));
        drop(model);
        Self { scene, restorer, reconciles: [None, None], steps: 0, old_cluster, old_voters, old_reason }
    }

    fn step(&mut self) {
        let start = |index| {
            if index == 0 { Reconcile::start(&self.scene.0, 0, false) } else { self.restorer.start_reconcile() }
        };
        let turn = self.steps as usize % 2;
        let mut reconcile = self.reconciles[turn].take().unwrap_or_else(|| start(turn));
        self.reconciles[turn] = (!reconcile.step()).then_some(reconcile);
        self.steps += 1;
        if self.steps.is_multiple_of(STEPS_PER_TICK) {
            self.scene.model().tick();
        }
        self.scene.model().require(self.steps < MAX_STEPS, || "the restore never ended".into());
        self.scene.check();
    }

    fn writes(&self) -> [u64; 2] {
        [self.scene.model().writes, self.restorer.objects.borrow().writes]
    }

    fn restore_has_ended(&self) -> bool {
        self.restorer.objects.borrow().restore.as_ref().is_none_or(|restore| {
            let phase = restore.status.as_ref().and_then(|status| status.phase);
            phase == Some(RestorePhase::Succeeded) && restore.metadata.finalizers.iter().flatten().count() == 0
        })
    }

    fn inject(&mut self, fault: Fault) {
        self.scene.model().log(|| format!("FAULT {fault:?} at step {}", self.steps));
        match fault {
            Fault::ClusterOperatorCrashes => self.reconciles[0] = None,
            Fault::RestoreOperatorCrashes => self.reconciles[1] = None,
            Fault::Deleted | Fault::DeletedAndPodsLost => self.restorer.delete_restore(),
        }
    }

    /// Only until a reconcile has seen the old pods gone. That reconcile lets clients in, and from then on a sole member without
    /// a volume loses its data with its pod, as any such member does.
    fn lose_pods(&self) -> bool {
        let has_old_pod = self.old_voters.iter().any(|name| self.scene.model().pods.contains_key(name));
        if self.reconciles[0].is_some() && !has_old_pod {
            return false;
        }
        let restore = self.scene.model().status().restore.clone();
        let Some(restore) = restore.filter(|restore| restore.phase != SwitchPhase::Seeding && !restore.reachable)
        else {
            return false;
        };
        self.restorer.change("FAULT the restored member loses its pod", |_, model| {
            model.pods.remove(&restore.member);
            model.surprises += 1;
            model.refresh();
        });
        true
    }

    /// Returns whether the cluster has the new data. Nobody helps it on the way.
    fn finish(&mut self, mut loses_pods: bool) -> bool {
        // A reconcile that read the offer before it went may still act on it.
        let least = self.steps + 40;
        loop {
            loses_pods = loses_pods && !self.lose_pods();
            self.step();
            let model = self.scene.model();
            let is_new = model.current != self.old_cluster;
            let expected = if is_new { Some(Reason::Settled) } else { self.old_reason };
            let is_idle = model.reason(READY) == expected && self.leftover(&model, is_new).is_none();
            if is_idle && self.steps > least && self.restore_has_ended() {
                return is_new;
            }
        }
    }

    fn leftover(&self, model: &Model, is_new: bool) -> Option<String> {
        let (status, voters) = (model.status(), model.voters());
        let is_retired = |name: &&String| {
            self.old_voters.contains(name) && model.volumes[*name].view.record.state == Some(VolumeState::Retired)
        };
        let volumes = model.volumes.keys().filter(|name| !(is_new && is_retired(name)));
        let extra = model.pods.keys().chain(volumes).find(|name| !voters.contains(name));
        let is_down = |name: &&String| model.keeps_data(name) && !model.is_up(name);
        (status.survivor.as_ref().map(|_| "status.survivor".to_owned()))
            .or(status
                .restore
                .as_ref()
                .filter(|restore| restore.phase != SwitchPhase::Done)
                .map(|restore| restore.member.clone()))
            .or(extra.or(voters.iter().find(is_down)).cloned())
    }

    /// The old volumes are all still there, with their data, and retired exactly if the cluster has moved on.
    fn check_old_volumes(&self, with_data: &[String], is_new: bool) {
        let mut model = self.scene.model();
        for name in with_data {
            let state = model.volumes.get(name).and_then(|volume| volume.view.record.state);
            let is_kept = model.has_lasting_data(name) && model.data(name).map(|data| data.cluster) == self.old_cluster;
            let is_marked = state == Some(if is_new { VolumeState::Retired } else { VolumeState::Active });
            model.require(is_kept && is_marked, || format!("the old volume {name} is gone, changed or {state:?}"));
        }
        drop(model);
        self.scene.check();
    }
}

fn play(scenario: Scenario, fault: Fault, at: u32) -> bool {
    let mut run = Run::new(scenario);
    let with_data: Vec<_> =
        run.old_voters.iter().filter(|name| run.scene.model().has_lasting_data(name)).cloned().collect();
    while run.steps < at {
        run.step();
    }
    run.inject(fault);
    let is_new = run.finish(fault == Fault::DeletedAndPodsLost);
    run.check_old_volumes(&with_data, is_new);
    is_new
}

fn try_every_step(scenario: Scenario, deletions: &[Fault]) {
    let (mut undisturbed, mut crashes) = (Run::new(scenario), Vec::new());
    while !undisturbed.restore_has_ended() {
        let before = undisturbed.writes();
        undisturbed.step();
        let after = undisturbed.writes();
        let faults = [Fault::ClusterOperatorCrashes, Fault::RestoreOperatorCrashes];
        crashes
            .extend((0..2).filter(|side| after[*side] != before[*side]).map(|side| (faults[side], undisturbed.steps)));
    }
    for (fault, at) in &crashes {
        assert!(play(scenario, *fault, *at), "{fault:?} at step {at}, and the restore was not carried out");
    }
    for fault in deletions {
        let ends: Vec<_> = (0..=undisturbed.steps).map(|at| play(scenario, *fault, at)).collect();
        let commit = ends.iter().position(|is_new| *is_new).expect("no deletion came too late");
        assert!(commit > 0 && ends.is_sorted(), "{fault:?}: there is no one step after which it is too late: {ends:?}");
    }
    println!("tried {} writes and {} steps", crashes.len(), undisturbed.steps);
}

fn awaiting(class: Option<&str>) -> (Scene, EtcdRestore) {
    let scene = Scene::new(1, class);
    scene.model().set_bootstrap(true);
    scene.until_ready_is(Reason::AwaitingRestore);
    (scene, restore("r"))
}

#[test]
fn a_restore_with_volumes_ends_on_the_old_data_or_the_new() {
    try_every_step(|| (Scene::settled(2, VOLUMES), restore("r")), &[Fault::Deleted]);
}

#[test]
fn a_restore_without_volumes_ends_on_the_old_data_or_the_new() {
    try_every_step(|| (Scene::settled(2, None), restore("r")), &[Fault::Deleted, Fault::DeletedAndPodsLost]);
}

#[test]
fn a_first_restore_ends_on_the_new_data_or_with_no_member() {
    try_every_step(|| awaiting(VOLUMES), &[Fault::Deleted]);
    try_every_step(|| awaiting(None), &[Fault::Deleted]);
}

#[test]
fn a_recovery_ends_on_the_survivors_data_or_with_the_survivor_as_it_was() {
    let scenario = || {
        let scene = Scene::settled(2, VOLUMES);
        let (survivor, lost) = (scene.member(0), scene.member(1));
        scene.model().wipe(&lost);
        scene.until_ready_is(Reason::DataLost);
        (scene, restore_of(json!({"etcdCluster": {"name": "db"}, "fromMember": survivor})))
    };
    try_every_step(scenario, &[Fault::Deleted]);
}

#[test]
fn a_restore_of_keys_runs_one_pod_and_is_recorded_whichever_operator_crashes() {
    let scenario = || {
        let spec = json!({"etcdCluster": {"name": "db"}, "etcdBackup": {"name": "b"}, "keys": {"match": ["a/*"]}});
        (Scene::settled(2, VOLUMES), restore_of(spec))
    };
    let mut undisturbed = Run::new(scenario);
    undisturbed.finish(false);
    for fault in [Fault::ClusterOperatorCrashes, Fault::RestoreOperatorCrashes] {
        for at in 0..undisturbed.steps {
            let mut run = Run::new(scenario);
            (0..at).for_each(|_| run.step());
            run.inject(fault);
            assert!(!run.finish(false), "the cluster was replaced");
            (0..40).for_each(|_| run.step());
            let (objects, model) = (run.restorer.objects.borrow(), run.scene.model());
            let records: Vec<_> = model.status().applied_restores.iter().map(|applied| applied.keys).collect();
            assert_eq!((objects.pods_run, &objects.pod, records), (1, &None, vec![true]), "{fault:?} at step {at}");
        }
    }
}
