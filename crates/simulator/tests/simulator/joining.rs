//! Moving in from a source that something else manages, and going back.

use std::{cell::RefCell, rc::Rc};

use cluster_operator::{
    objects::EtcdCall,
    observe::{Binding, Password},
};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use quorate_core::{
    api::{Condition, JoinPhase},
    reason::{Reason, condition::READY},
};
use rand::RngExt;

use super::{
    check_seeds, ending,
    model::Model,
    operator::{Reconcile, summary},
    play_faults,
    scene::{Scene, VOLUMES},
    source::{SOURCE_PASSWORD, SOURCE_VERSION},
};

const TOO_LARGE: i64 = 4 << 30;

impl Model {
    pub fn has_source(&self) -> bool {
        !self.source.running.is_empty()
    }

    fn join_phase(&self) -> Option<JoinPhase> {
        self.status().join.as_ref().map(|join| join.phase)
    }

    pub fn source_edit(&mut self) {
        match self.random.random_range(0..8) {
            0..3 => self.set_take_over(true),
            3 => self.set_take_over(false),
            4 | 5 => {
                let size = self.pick([0, 1, 3, 3, 5]).unwrap();
                self.set_size(size);
            }
            6 => self.set_version("3.6.14"),
            _ => {
                let mark = self.clock.to_string();
                self.edit(format_args!("an annotation"), |spec| {
                    spec.pod.get_or_insert_default().annotations.insert("edited".into(), mark);
                });
            }
        }
    }

    pub fn source_fault(&mut self) {
        let ours = self.pick(self.pods.keys().filter(|name| self.is_up(name)).cloned().collect::<Vec<_>>());
        let (via, listed) = (self.running_source_members().pop(), self.source_members().len());
        let fault = match (self.random.random_range(0..10), ours) {
            (0 | 1, _) => {
                let ordinal = self.random.random_range(0..self.source.running.len());
                self.source.crashed.insert(ordinal, self.clock + self.random.random_range(5..150));
                self.source.running[ordinal] = false;
                format!("old-{ordinal} crashes")
            }
            (2, Some(name)) => self.delete_pod(&name),
            (3, Some(name)) => self.stop_process(&name, "crashes", |_, _| {}),
            (4, Some(name)) if let Some((_, via)) = via => {
                let call = EtcdCall::Remove(self.data(&name).unwrap().member);
                let outcome = self.call_source(&format!("source/{via}"), &call);
                format!("the source's tooling removes {name}: {outcome:?}")
            }
            (5, _) if listed > 1 => return self.scale_source(self.source.replicas.saturating_sub(1).max(1)),
            _ => return self.run_named_command(),
        };
        self.log(|| format!("FAULT {fault}"));
        self.surprises += 1;
        self.refresh();
    }

    fn run_named_command(&mut self) {
        let ready = Condition::find(&self.status().conditions, READY).map_or("", |ready| &ready.message);
        let replicas = ready.split_once("scale statefulset old --replicas=").map(|(_, count)| count.parse().unwrap());
        let learner = ready.split_once("`etcdctl member remove ").and_then(|(_, rest)| rest.split_once('`'));
        let learner = learner.map(|(id, _)| id.parse().unwrap());
        if let Some((id, (_, via))) = learner.zip(self.running_source_members().pop()) {
            let outcome = self.call_source(&format!("source/{via}"), &EtcdCall::Remove(id));
            self.log(|| format!("ADVICE the learner {id} is removed: {outcome:?}"));
        }
        if let Some(replicas) = replicas.filter(|replicas| *replicas < self.source.replicas) {
            self.scale_source(replicas);
        }
    }
}

pub fn scene_with_source(model: Model, size: i32, source: usize, has_auth: bool) -> Scene {
    let scene = Scene::of(model, size, VOLUMES);
    scene.model().start_source(source, has_auth);
    if has_auth {
        scene.model().ask_for_password(Password(1));
    }
    scene
}

/// Does what status asks of the user, until the phase is reached.
fn help_until(shared: &Rc<RefCell<Model>>, is_there: impl Fn(&Model) -> bool) {
    for round in 1..=1500 {
        let mut reconcile = Reconcile::start(shared, 0, false);
        while !reconcile.step() {}
        let mut model = shared.borrow_mut();
        if is_there(&model) || model.violation.is_some() {
            return;
        }
        if model.cluster.is_joined() && model.source_members().is_empty() && round % 40 == 0 {
            model.set_take_over(true);
        }
        model.run_named_command();
        let is_held = matches!(
            model.reason(READY),
            Some(Reason::QuorumLost | Reason::SourceUnhealthy | Reason::LeavingSource | Reason::JoinRefused)
        );
        let listed = model.source_members().into_keys().max().map_or(0, |last| last + 1);
        if is_held && round % 40 == 0 && model.source.replicas < listed {
            model.scale_source(listed);
        }
        model.tick();
    }
    let mut model = shared.borrow_mut();
    let (reason, status) = (model.reason(READY), summary(model.status()));
    model.require(false, || format!("the move never got past {reason:?}: {status}"));
}

pub fn simulate(mut model: Model) -> Model {
    let (size, source, has_auth) =
        (model.pick([1, 3, 3, 5]).unwrap(), model.pick([1, 3, 3, 5]).unwrap(), model.chance(0.4));
    let is_too_large = model.chance(0.05);
    let shared = scene_with_source(model, size, source, has_auth).0;
    if is_too_large {
        shared.borrow_mut().source.db_size = TOO_LARGE;
    }
    play_faults(&shared);
    if !is_too_large && shared.borrow().violation.is_none() {
        end(&shared, size);
    }
    Rc::into_inner(shared).unwrap().into_inner()
}

fn end(shared: &Rc<RefCell<Model>>, size: i32) {
    let goes_back = shared.borrow_mut().chance(0.4);
    shared.borrow_mut().set_size(if goes_back { 0 } else { size });
    shared.borrow_mut().set_take_over(!goes_back);
    help_until(shared, |model| match model.join_phase() {
        Some(JoinPhase::Done) => true,
        Some(JoinPhase::Joined) => false,
        // Once the join is forgotten, the pod of a late write stays until the next one.
        phase @ (Some(JoinPhase::Left) | None) => {
            let is_gone = |name: &String| phase.is_none() && !model.is_up(name);
            goes_back && model.pods.keys().all(is_gone) && model.cluster.metadata.finalizers.is_none()
        }
    });
    let mut model = shared.borrow_mut();
    if model.join_phase() != Some(JoinPhase::Done) {
        let is_alone = model.raft().unwrap().members.iter().filter(|member| !member.is_learner).count()
            == model.source_members().len();
        model.require(is_alone, || "the source still counts a voter of ours".into());
    } else if model.violation.is_none() {
        // Whoever starts the old StatefulSet after the move has to remove its member too.
        model.source.replicas = 0;
        model.source.running.fill(false);
        let strangers: Vec<_> = model.source_members().into_values().collect();
        model.rafts.values_mut().for_each(|raft| raft.members.retain(|member| !strangers.contains(&member.id)));
        model.refresh();
        drop(model);
        ending::settle(shared);
    }
}

#[test]
fn no_faults_make_a_move_break_a_promise() {
    check_seeds(simulate, 100);
}

fn joined(size: i32, source: usize) -> Scene {
    let scene = scene_with_source(Model::new(0, true), size, source, true);
    scene.until_ready_is(Reason::Joined);
    scene
}

#[test]
fn a_source_of_any_size_is_taken_over_and_keeps_its_version_and_password_until_then() {
    for (size, source) in [(1, 1), (3, 1), (3, 3), (1, 5), (3, 5)] {
        let scene = joined(size, source);
        scene.model().set_version("3.6.14");
        scene.let_time_pass();
        assert_eq!(scene.model().voters().len(), size as usize + source);
        assert!(scene.model().pods.values().all(|pod| pod.view.version == SOURCE_VERSION));
        assert_eq!(scene.model().raft().unwrap().password, Some(SOURCE_PASSWORD));

        scene.model().set_take_over(true);
        scene.let_time_pass();
        scene.assert_says(READY, Reason::TakingOver, &format!("scale statefulset old --replicas={}", source - 1));
        assert_eq!(scene.model().source_members().len(), source);
        help_until(&scene.0, |model| {
            assert!(model.has_quorum());
            model.join_phase() == Some(JoinPhase::Done)
        });
        scene.end();
        assert_eq!(scene.model().cluster.metadata.finalizers, None);
    }
}

#[test]
fn a_deleted_cluster_stays_until_its_members_have_left_the_source() {
    for (source, rounds) in [1, 3].into_iter().flat_map(|source| (2..60).step_by(3).map(move |rounds| (source, rounds)))
    {
        let scene = scene_with_source(Model::new(0, true), 3, source, false);
        let before = scene.model().raft().unwrap().members.clone();
        (0..rounds).for_each(|_| scene.until(|_| true));
        let now = Time(scene.model().now());
        scene.model().update_cluster(|cluster| cluster.metadata.deletion_timestamp = Some(now));
        scene.until(|model| {
            assert!(model.has_quorum());
            model.cluster.metadata.finalizers.is_none()
        });
        assert_eq!(scene.model().raft().unwrap().members, before);
    }
}

#[test]
fn a_member_that_the_sources_tooling_removes_is_reported_and_replaced() {
    let scene = joined(3, 3);
    let name = scene.member(0);
    let id = scene.model().data(&name).unwrap().member;
    scene.model().call_source("source/1", &EtcdCall::Remove(id)).unwrap().unwrap();
    scene.let_time_pass();
    scene.assert_says(READY, Reason::Joined, &format!("Something else took {name} out"));
    assert_eq!(scene.model().voters().len(), 6);
}

#[test]
fn a_source_that_cannot_reach_our_learner_is_left_as_it_was() {
    let scene = scene_with_source(Model::new(0, true), 3, 3, false);
    scene.model().source.reaches_us = false;
    scene.until_ready_is(Reason::JoinRefused);
    scene.assert_says(READY, Reason::JoinRefused, "cannot reach our learner");
    assert_eq!(scene.model().raft().unwrap().members.len(), 3);
    scene.model().source.reaches_us = true;
    scene.until_ready_is(Reason::Joined);
}

#[test]
fn stopping_the_whole_source_at_once_is_named_and_heals() {
    let scene = joined(3, 3);
    scene.model().set_take_over(true);
    scene.model().source.running.fill(false);
    scene.model().scale_source(0);
    scene.until_ready_is(Reason::QuorumLost);
    scene.assert_says(READY, Reason::QuorumLost, "start them again");
    scene.model().scale_source(1);
    help_until(&scene.0, |model| model.join_phase() == Some(JoinPhase::Done));
    scene.end();
}

#[test]
fn a_restore_waits_until_the_source_is_out() {
    let scene = joined(3, 3);
    let cluster = scene.model().current;
    scene.model().offer_restore("a");
    scene.let_time_pass();
    scene.assert_says(READY, Reason::Joined, "No EtcdRestore runs");
    scene.model().set_take_over(true);
    scene.let_time_pass();
    assert_eq!(scene.model().current, cluster);
}

#[test]
fn a_source_whose_members_all_leave_for_a_restart_is_still_joined() {
    let scene = joined(3, 3);
    let ids: Vec<_> = scene.model().source_members().into_values().collect();
    scene.model().source.running.fill(false);
    scene.model().scale_source(0);
    scene.model().rafts.values_mut().for_each(|raft| raft.members.retain(|member| !ids.contains(&member.id)));
    scene.model().refresh();
    scene.model().set_size(0);
    scene.let_time_pass();
    scene.assert_says(READY, Reason::SourceUnhealthy, "no member left");
    scene.model().scale_source(3);
    scene.until(|model| model.join_phase() == Some(JoinPhase::Left));
    assert!(scene.model().has_quorum());
}

#[test]
fn a_late_claim_or_pod_of_a_member_that_has_left_is_cleared_and_stops_no_second_try() {
    // The size that follows, what comes late, and whether status still says that the members have left.
    for (size, has_pod, binding, is_recorded) in [
        (0, true, None, true),
        (0, true, Some(Binding::Bound), true),
        (3, false, Some(Binding::Bound), true),
        (3, true, None, false),
        (3, false, Some(Binding::Pending), false),
    ] {
        let scene = scene_with_source(Model::new(0, true), 3, 3, false);
        scene.until(|model| !model.pods.is_empty());
        let (name, pod) = scene.model().pods.clone().pop_first().unwrap();
        let mut volume = scene.model().volumes[&name].clone();
        scene.model().set_size(0);
        scene.until(|model| model.join_phase() == Some(JoinPhase::Left) && model.cluster.metadata.finalizers.is_none());
        {
            let mut model = scene.model();
            model.volumes.clear();
            model.pods.extend(has_pod.then(|| (name.clone(), pod)));
            volume.view.binding = binding.unwrap_or(Binding::Pending);
            model.volumes.extend(binding.map(|_| (name.clone(), volume)));
            model.update_cluster(|cluster| _ = cluster.status.take_if(|_| !is_recorded));
            model.set_size(size);
        }
        scene.until(|model| !model.pods.contains_key(&name) && model.voters().len() == 3 + size as usize);
    }
}

#[test]
fn a_learner_that_a_late_call_has_left_in_the_source_is_named_with_the_way_out() {
    let scene = scene_with_source(Model::new(0, true), 3, 3, false);
    let late = EtcdCall::AddLearner { peer_url: "http://db-late.db.ns.svc:2380".into() };
    scene.model().call_source("source/1", &late).unwrap().unwrap();
    scene.until_ready_is(Reason::JoinRefused);
    scene.assert_says(READY, Reason::JoinRefused, "a learner at http://db-late.");
    scene.model().run_named_command();
    scene.until_ready_is(Reason::Joined);
}
