//! An observation that a test can change. The plan's texts call its members m0, m1 and so on, and m0 leads.

use std::{
    ops::{Deref, DerefMut},
    time::Duration,
};

use cluster_operator::{
    plan::{Plan, plan},
    tls::KeyringView,
    view::{self, Checks, ClusterView, Member},
};
use jiff::Timestamp;
use serde_json::Value;

use super::*;
use crate::{joining::scene_with_source, model::Model, operator::observe};

#[derive(Clone)]
pub struct Moment {
    observed: Observed,
    pub names: Vec<String>,
}

impl Deref for Moment {
    type Target = Observed;

    fn deref(&self) -> &Observed {
        &self.observed
    }
}

impl DerefMut for Moment {
    fn deref_mut(&mut self) -> &mut Observed {
        &mut self.observed
    }
}

/// Three members with volumes, which have run for a long time.
pub fn settled() -> Moment {
    Moment::settled(3, VOLUMES)
}

pub fn crashing(cause: Crash) -> PodState {
    Crashing { cause, message: "log".into() }
}

pub fn present<T>(value: T, intact: bool) -> Child<T> {
    Child::Present { object: ObjectId::default(), value, intact, terminating: false }
}

pub fn sidecar(has_failed: bool) -> impl FnOnce(&mut PodView) {
    move |pod| {
        (pod.unready_sidecar, pod.ready) = (Some(UnreadySidecar { message: "no sidecar".into(), has_failed }), false)
    }
}

/// Where tests begin.
impl Moment {
    pub fn of(scene: &Scene) -> Self {
        let observed = observe(&scene.0);
        let members = observed.cluster.status.iter().flat_map(|status| &status.members.details);
        Self { names: members.map(|member| member.name.clone()).collect(), observed }
    }

    pub fn settled(size: i32, class: Option<&str>) -> Self {
        Self::of(&Scene::settled(size, class)).after(10_000)
    }

    pub fn settled_with(prepare: impl FnOnce(&mut Model)) -> Self {
        let scene = Scene::new(3, VOLUMES);
        prepare(&mut scene.model());
        scene.until_ready_is(Reason::Settled);
        Self::of(&scene)
    }

    pub fn adopted(size: i32, class: Option<&str>, version: &str) -> Self {
        let scene = Scene::new(size, class).inherited(version);
        scene.until(|model| model.status().healthy == size && model.status().adopted);
        (0..3).for_each(|_| scene.until(|_| true));
        Self::of(&scene).after(10_000)
    }

    pub fn joined(size: i32, source: usize) -> Self {
        let scene = scene_with_source(Model::new(0, true), size, source, false);
        scene.until_ready_is(Reason::Joined);
        Self::of(&scene).after(10_000)
    }

    /// The newest member is a learner that has caught up, and that no reconcile has seen running.
    pub fn with_learner(scene: &Scene) -> Self {
        let learner = |model: &Model| {
            let last = model.status().members.details.last()?;
            (last.state == MemberState::Joining && model.pods.contains_key(&last.name)).then(|| last.name.clone())
        };
        scene.until(|model| learner(model).is_some());
        let name = learner(&scene.model()).unwrap();
        while !scene.model().is_up(&name) {
            scene.model().tick();
        }
        Self::of(scene)
    }
}

/// Changes, each of which gives a new moment.
impl Moment {
    pub fn with(&self, edit: impl FnOnce(&mut Self)) -> Self {
        let mut changed = self.clone();
        edit(&mut changed);
        changed
    }

    pub fn after(&self, seconds: u64) -> Self {
        self.with(|moment| moment.now += Duration::from_secs(seconds))
    }

    /// Once the plan's status is stored, and before any other write.
    pub fn stored(&self) -> Self {
        self.with(|moment| moment.cluster.status = Some(self.plan().status))
    }

    pub fn spec(&self, edit: impl FnOnce(&mut EtcdClusterSpec)) -> Self {
        self.with(|moment| edit(&mut moment.cluster.spec))
    }

    pub fn set(&self, field: &str, value: Value) -> Self {
        let mut spec = json!(self.cluster.spec);
        spec[field] = value;
        self.spec(|old| *old = from_value(spec).unwrap())
    }

    /// The spec asks for settings that no member has tried.
    pub fn edited(&self) -> Self {
        self.set("etcd", json!({"extraArgs": ["--new"]}))
            .set("paused", json!(true))
            .stored()
            .set("paused", json!(false))
    }

    /// The member is to run the newest settings.
    pub fn assigned(&self, index: usize) -> Self {
        self.record(index, |member| member.settings = self.newest_settings())
    }

    /// Its pod has them too.
    pub fn restarted(&self, index: usize) -> Self {
        self.assigned(index).pod(index, |pod| pod.settings = self.newest_settings())
    }

    pub fn status(&self, edit: impl FnOnce(&mut EtcdClusterStatus)) -> Self {
        self.with(|moment| edit(moment.cluster.status.get_or_insert_default()))
    }

    pub fn record(&self, index: usize, edit: impl FnOnce(&mut MemberStatus)) -> Self {
        self.status(|status| edit(&mut status.members.details[index]))
    }

    pub fn pod(&self, index: usize, edit: impl FnOnce(&mut PodView)) -> Self {
        self.with(|moment| edit(moment.pods.get_mut(&self.names[index]).unwrap()))
    }

    pub fn volume(&self, index: usize, edit: impl FnOnce(&mut VolumeView)) -> Self {
        self.with(|moment| edit(moment.volumes.get_mut(&self.names[index]).unwrap()))
    }

    pub fn answer(&self, index: usize, edit: impl FnOnce(&mut Answer)) -> Self {
        self.with(|moment| edit(moment.probes.get_mut(&self.names[index]).unwrap().as_mut().unwrap()))
    }

    /// Those of a source too.
    pub fn answers(&self, edit: impl FnMut(&mut Answer)) -> Self {
        self.with(|moment| {
            let Observed { probes, source, .. } = &mut moment.observed;
            let of_source = source.iter_mut().flat_map(|source| source.answers.values_mut());
            probes.values_mut().flatten().chain(of_source).for_each(edit)
        })
    }

    pub fn listing(&self, edit: impl Fn(&mut Vec<EtcdMember>)) -> Self {
        self.answers(|answer| answer.quorum.iter_mut().for_each(|quorum| edit(&mut quorum.members)))
    }

    pub fn source(&self, edit: impl FnOnce(&mut Source)) -> Self {
        self.with(|moment| edit(moment.source.as_mut().unwrap()))
    }

    pub fn ring(&self, edit: impl FnOnce(&mut KeyringView)) -> Self {
        self.with(|moment| {
            let Child::Present { value, .. } = &mut moment.keyring else { panic!("there is no keyring") };
            edit(value)
        })
    }

    pub fn down(&self, index: usize, state: PodState) -> Self {
        let running_since = |pod: &PodView| pod.running_since.filter(|_| state == Running);
        self.pod(index, |pod| (pod.running_since, pod.state, pod.ready) = (running_since(pod), state.clone(), false))
            .with(|moment| _ = moment.probes.remove(&self.names[index]))
    }

    pub fn gone(&self, index: usize) -> Self {
        self.down(index, Starting).with(|moment| _ = moment.pods.remove(&self.names[index]))
    }

    pub fn terminating(&self, index: usize, seconds: u64) -> Self {
        self.down(index, Running).pod(index, |pod| pod.terminating_since = Some(self.ago(seconds)))
    }

    pub fn claim_deleted(&self, index: usize) -> Self {
        self.volume(index, |volume| volume.terminating = true)
    }

    pub fn failing(&self, index: usize, seconds: u64) -> Self {
        self.record(index, |member| member.failing_since = Some(self.ago(seconds)))
    }

    pub fn leaving(&self, index: usize, why: Departure) -> Self {
        self.record(index, |member| (member.state, member.departure) = (MemberState::Leaving, Some(why)))
    }

    pub fn without_quorum(&self) -> Self {
        self.answers(|answer| answer.quorum = Err("no leader".into()))
            .with(|moment| moment.pods.values_mut().for_each(|pod| pod.ready = false))
    }

    pub fn alarmed(&self, kind: AlarmKind) -> Self {
        self.answers(|answer| answer.alarms.push(Alarm { kind, member: MemberId(1) }))
    }

    pub fn dropped(&self) -> Self {
        self.status(|status| status.revision += 1000)
    }
}

/// What comes of it.
impl Moment {
    pub fn ago(&self, seconds: u64) -> Timestamp {
        self.now - Duration::from_secs(seconds)
    }

    pub fn newest_settings(&self) -> String {
        self.cluster.status.as_ref().unwrap().settings.last().unwrap().hash.clone()
    }

    pub fn plan(&self) -> Plan {
        plan(self, Checks::default())
    }

    pub fn next(&self, index: usize) -> MemberStatus {
        self.plan().status.members.details.remove(index)
    }

    pub fn view<T>(&self, ask: impl FnOnce(&ClusterView) -> T) -> T {
        ask(&view::build(self, Checks::default()).ok().unwrap())
    }

    pub fn member<T>(&self, index: usize, ask: impl FnOnce(Member) -> T) -> T {
        self.view(|view| ask(view.member(&self.names[index]).unwrap()))
    }

    pub fn renamed(&self, text: String) -> String {
        self.names.iter().enumerate().fold(text, |text, (index, name)| text.replace(name, &format!("m{index}")))
    }

    fn saying(&self) -> String {
        let waiting = self.plan().waiting;
        self.renamed(waiting.map_or("Settled".into(), |finding| format!("{}: {}", finding.reason, finding.message)))
    }

    fn doing(&self) -> String {
        self.renamed(self.plan().writes.iter().map(|write| format!("{write}; ")).collect())
    }

    #[track_caller]
    fn check(&self, holds: bool) -> &Self {
        assert!(holds, "{}\nwrites: {}", self.saying(), self.doing());
        self
    }

    #[track_caller]
    pub fn says(&self, words: &str) -> &Self {
        self.check(self.saying().contains(words))
    }

    #[track_caller]
    pub fn does_not_say(&self, words: &str) -> &Self {
        self.check(!self.saying().contains(words))
    }

    #[track_caller]
    pub fn does(&self, words: &str) -> &Self {
        self.check(self.doing().contains(words))
    }

    #[track_caller]
    pub fn does_not(&self, words: &str) -> &Self {
        self.check(!self.doing().contains(words))
    }
}
