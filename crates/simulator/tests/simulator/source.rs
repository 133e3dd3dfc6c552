//! The model of an etcd that a StatefulSet manages. As in Bitnami's chart, a member that is removed comes back.

use std::collections::BTreeMap;

use cluster_operator::{
    act::WriteError,
    objects::{EtcdCall, Write},
    observe::{self, Answer, Manager, Password, Quorum},
};
use quorate_core::api::{BootstrapPolicy, ClusterId, JoinPolicy, MemberId};

use super::{
    maintenance::LIVE_DATA,
    model::{Model, minor},
    raft::Raft,
};

pub const SOURCE_VERSION: &str = "3.5.33";
pub const SOURCE_PASSWORD: Password = Password(700);
const CLUSTER: ClusterId = ClusterId(7);

#[derive(Default)]
pub struct Source {
    /// Whether each pod runs, by ordinal.
    pub running: Vec<bool>,
    pub replicas: usize,
    /// Until when a pod stays down.
    pub crashed: BTreeMap<usize, i64>,
    pub db_size: i64,
    /// Whether its members can dial ours.
    pub reaches_us: bool,
}

fn peer_url(ordinal: usize) -> String {
    format!("http://old-{ordinal}.old.apps.svc:2380")
}

impl Model {
    pub fn start_source(&mut self, size: usize, has_auth: bool) {
        let mut raft = Raft::found((0..size).map(peer_url), minor(&SOURCE_VERSION.into()), self.chance(0.5));
        for (ordinal, member) in raft.members.iter_mut().enumerate() {
            (member.started, member.name) = (true, format!("old-{ordinal}"));
        }
        raft.password = has_auth.then_some(SOURCE_PASSWORD);
        self.rafts.insert(CLUSTER, raft);
        (self.current, self.acknowledged) = (Some(CLUSTER), 1);
        self.source = Source {
            running: vec![true; size],
            replicas: size,
            db_size: LIVE_DATA,
            reaches_us: true,
            ..Source::default()
        };
        let join = JoinPolicy {
            endpoints: vec!["http://old.apps:2379".into()],
            auth_secret: has_auth.then(|| "old".into()),
            ..JoinPolicy::default()
        };
        self.edit(format_args!("a source of {size}"), |spec| {
            spec.bootstrap = Some(BootstrapPolicy { restore: false, join: Some(join) })
        });
        self.refresh();
    }

    pub fn set_take_over(&mut self, take_over: bool) {
        self.edit(format_args!("takeOver {take_over}"), |spec| {
            spec.bootstrap.as_mut().unwrap().join.as_mut().unwrap().take_over = take_over
        });
        self.surprises += 1;
    }

    /// The source's members that etcd lists, by ordinal.
    pub fn source_members(&self) -> BTreeMap<usize, MemberId> {
        let listed = |ordinal| self.raft()?.members.iter().find(|member| member.peer_url == peer_url(ordinal));
        (0..self.source.running.len()).filter_map(|ordinal| Some((ordinal, listed(ordinal)?.id))).collect()
    }

    pub fn source_is_up(&self, name: &str) -> bool {
        name.strip_prefix("old-").is_some_and(|ordinal| self.source.running[ordinal.parse::<usize>().unwrap()])
    }

    pub fn running_source_members(&self) -> Vec<(ClusterId, MemberId)> {
        self.source_members()
            .into_iter()
            .filter(|(ordinal, _)| self.source.running[*ordinal])
            .map(|(_, id)| (CLUSTER, id))
            .collect()
    }

    pub fn scale_source(&mut self, replicas: usize) {
        self.log(|| format!("USER the source is scaled to {replicas}"));
        (self.source.replicas, self.surprises) = (replicas, self.surprises + 1);
    }

    pub fn run_source(&mut self) {
        for ordinal in 0..self.source.running.len() {
            let is_wanted = ordinal < self.source.replicas && self.source.crashed.get(&ordinal) < Some(&self.clock);
            if is_wanted != self.source.running[ordinal] && self.chance(0.4) {
                self.log(|| format!("    pod old-{ordinal}: running {is_wanted}"));
                (self.source.running[ordinal], self.surprises) = (is_wanted, self.surprises + 1);
            }
            if is_wanted
                && self.source.running[ordinal]
                && self.has_quorum()
                && !self.source_members().contains_key(&ordinal)
            {
                self.log(|| format!("    old-{ordinal} wipes itself and joins as a voter"));
                let raft = self.rafts.get_mut(&CLUSTER).unwrap();
                raft.enlist(peer_url(ordinal), false);
                raft.members.last_mut().unwrap().name = format!("old-{ordinal}");
                self.surprises += 1;
                self.refresh();
            }
        }
    }

    pub fn observe_source(&self, cluster: &quorate_core::api::EtcdCluster) -> Option<observe::Source> {
        let status = cluster.status.clone().unwrap_or_default();
        let is_new = status.join.is_none() && status.members.details.is_empty() && cluster.spec.size > 0;
        let policy = cluster.spec.join().filter(|_| cluster.is_joined() || is_new)?;
        let (raft, mut source) = (self.raft()?, observe::Source::default());
        let is_recorded =
            |id: &MemberId| status.join.as_ref().is_none_or(|join| join.members.iter().any(|member| member.id == *id));
        for (ordinal, id) in self.source_members().into_iter().filter(|(_, id)| is_recorded(id)) {
            let is_running = self.source.running[ordinal];
            if is_running && (raft.password.is_none() || raft.has_quorum()) {
                let quorum = Quorum { revision: raft.revision, members: raft.members.clone(), has_history: false };
                let answer =
                    Answer::new(CLUSTER, id, Some(quorum).filter(|_| raft.has_quorum()).ok_or("no quorum".into()));
                let answer = Answer {
                    version: SOURCE_VERSION.into(),
                    db_size: self.source.db_size,
                    is_leader: raft.leader == Some(id),
                    applied_index: raft.index(),
                    login: raft.password,
                    ..answer
                };
                source.answers.insert(id, answer);
            }
            let manager = match (ordinal < self.source.replicas, is_running) {
                (true, _) => {
                    Manager::Runs { namespace: "apps".into(), stateful_set: "old".into(), replicas: ordinal as i32 }
                }
                (false, true) => Manager::Stopping,
                (false, false) => Manager::Stopped,
            };
            source.managers.extend(policy.take_over.then_some((id, manager)));
            source.cut_off.extend((!self.source.reaches_us).then_some(id));
        }
        Some(source)
    }

    /// `None` unless `via` is a member of the source.
    pub fn call_source(&mut self, via: &str, call: &EtcdCall) -> Option<Result<(), WriteError>> {
        let id = via.strip_prefix("source/")?.parse().unwrap();
        let raft = self.rafts.get_mut(&CLUSTER).unwrap();
        Some(if raft.up.contains(&id) { raft.call(id, call) } else { Err(WriteError::Failed("refused".into())) })
    }

    pub fn judge_source(&mut self, write: &Write, is_informed: bool) {
        let (Write::Etcd { call, .. }, members) = (write, self.source_members()) else { return };
        if members.is_empty() || !is_informed {
            return;
        }
        let removed = members.iter().find(|(_, id)| *call == EtcdCall::Remove(**id)).map(|(ordinal, _)| *ordinal);
        let takes_over = self.cluster.spec.join().is_some_and(|join| join.take_over);
        self.require(removed.is_none() || takes_over, || "a member of the source was removed without takeOver".into());
        self.require(removed.is_none_or(|ordinal| ordinal >= self.source.replicas), || {
            "a member was removed that its manager brings back".into()
        });
        self.require(self.source.db_size == LIVE_DATA, || "a source was changed that does not fit the quota".into());
        self.require(self.source.reaches_us || !matches!(call, EtcdCall::Promote(_)), || {
            "a learner got a vote that the source cannot reach".into()
        });
        let is_membership = matches!(
            call,
            EtcdCall::AddLearner { .. } | EtcdCall::Promote(_) | EtcdCall::Remove(_) | EtcdCall::MoveLeader(_)
        );
        self.require(is_membership, || format!("to {write} changed the source"));
    }
}
