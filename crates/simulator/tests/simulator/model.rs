//! The state of the simulated Kubernetes and etcd.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::LazyLock,
};

use cluster_operator::{
    observe::{Child, ImageCheck, ObjectId, Offer, PodState, PodView, SurvivorRestore, VolumeView, Zones},
    resources::{NewPod, network_policy::ClientPeers},
    view::Checks,
};
use jiff::Timestamp;
use quorate_core::api::{ClusterId, EtcdCluster, EtcdClusterStatus, MemberId, SettingsRecord};
use rand::{RngExt, SeedableRng, rngs::Xoshiro256PlusPlus};

use super::{
    maintenance::{LIVE_DATA, Maintenance},
    raft::Raft,
    schedule::Schedule,
    source::Source,
};

pub const NODES: usize = 5;
pub const REPLACE_AFTER: i64 = 60;
/// Images and flags that the model's kubelet cannot start.
pub const BAD_REPOSITORY: &str = "missing.example/etcd";
pub const BAD_FLAG: &str = "--no-such-flag";

/// A member's data directory.
#[derive(Clone, Debug)]
pub struct Data {
    pub cluster: ClusterId,
    pub member: MemberId,
    pub revision: i64,
    /// etcd cannot read it.
    pub corrupt: bool,
    /// etcd can read it, but it is not what the others have.
    pub diverged: bool,
    pub size: i64,
    pub in_use: i64,
}

impl Data {
    pub fn new(cluster: ClusterId, member: MemberId, revision: i64) -> Self {
        Self { cluster, member, revision, corrupt: false, diverged: false, size: LIVE_DATA, in_use: LIVE_DATA }
    }
}

#[derive(Clone)]
pub struct Pod {
    pub view: PodView,
    pub spec: NewPod,
    pub node: Option<usize>,
    /// Its emptyDir.
    pub data: Option<Data>,
    /// Whether its etcd has caught up since it started.
    pub serving: bool,
}

#[derive(Clone)]
pub struct Volume {
    pub view: VolumeView,
    pub data: Option<Data>,
    /// The node that a volume of the class `local` is tied to.
    pub node: Option<usize>,
}

pub struct Model {
    pub checks: Checks,
    pub random: Xoshiro256PlusPlus,
    /// In seconds.
    pub clock: i64,
    versions: u64,
    pub cluster: EtcdCluster,
    /// An earlier resourceVersion, for a stale read.
    pub stale_cluster: EtcdCluster,
    pub pods: BTreeMap<String, Pod>,
    pub volumes: BTreeMap<String, Volume>,
    pub image_checks: BTreeMap<String, ImageCheck>,
    pub services: [Child<()>; 2],
    pub join_list: Child<BTreeMap<String, String>>,
    pub budget: Child<i32>,
    pub network_policy: Child<ClientPeers>,
    pub token_key: Child<String>,
    pub schedule: Option<Schedule>,
    pub source: Source,
    pub default_class: Option<String>,
    /// The most claims that a ResourceQuota allows.
    pub claim_limit: Option<usize>,
    pub zones: Zones,
    pub offers: Vec<Offer>,
    pub survivor_restores: Vec<SurvivorRestore>,
    pub finished_restores: Vec<quorate_core::api::AppliedRestore>,
    pub maintenance: Maintenance,
    /// Since when each dead node has been so.
    pub dead_nodes: BTreeMap<usize, i64>,
    /// When each node last came back.
    pub revived: BTreeMap<usize, Timestamp>,
    /// Until when a member is killed for memory at each start.
    pub starved: BTreeMap<String, i64>,
    /// The member whose etcd exits at every start, with words that the operator does not know.
    pub damaged: Option<String>,
    pub rafts: BTreeMap<ClusterId, Raft>,
    /// The etcd cluster that clients should be using.
    pub current: Option<ClusterId>,
    /// The members that clients were ever sent to.
    pub admitted: BTreeSet<String>,
    pub acknowledged: i64,
    /// Counts what the operator cannot foresee. A reconcile is not blamed for what changed under it.
    pub surprises: u64,
    pub writes: u64,
    pub violation: Option<String>,
    pub trace: Option<Vec<String>>,
}

impl Model {
    pub fn new(seed: u64, traced: bool) -> Self {
        let mut cluster = EtcdCluster::new("db", Default::default());
        cluster.metadata.namespace = Some("ns".into());
        Self {
            checks: Checks::default(),
            random: Xoshiro256PlusPlus::seed_from_u64(seed),
            clock: 0,
            versions: 0,
            stale_cluster: cluster.clone(),
            cluster,
            pods: BTreeMap::new(),
            volumes: BTreeMap::new(),
            image_checks: BTreeMap::new(),
            services: Default::default(),
            join_list: Child::Missing,
            budget: Child::Missing,
            network_policy: Child::Missing,
            token_key: Child::Missing,
            schedule: None,
            source: Source::default(),
            default_class: Some("standard".into()),
            claim_limit: None,
            zones: Zones::default(),
            offers: Vec::new(),
            survivor_restores: Vec::new(),
            finished_restores: Vec::new(),
            maintenance: Maintenance::default(),
            dead_nodes: BTreeMap::new(),
            revived: BTreeMap::new(),
            starved: BTreeMap::new(),
            damaged: None,
            rafts: BTreeMap::new(),
            current: None,
            admitted: BTreeSet::new(),
            acknowledged: 0,
            surprises: 0,
            writes: 0,
            violation: None,
            trace: traced.then(Vec::new),
        }
    }

    pub fn log(&mut self, line: impl FnOnce() -> String) {
        if let Some(trace) = &mut self.trace {
            trace.push(format!("{:>5}s {}", self.clock, line()));
        }
    }

    pub fn require(&mut self, holds: bool, promise: impl FnOnce() -> String) {
        if !holds && self.violation.is_none() {
            let broken = promise();
            for line in self.trace.as_ref().map(|_| self.describe()).unwrap_or_default() {
                self.log(|| line);
            }
            self.log(|| format!("VIOLATION: {broken}"));
            self.violation = Some(broken);
        }
    }

    fn describe(&self) -> Vec<String> {
        let (spec, status) = (&self.cluster.spec, self.status());
        let mut lines = vec![format!("STATE size {}, {:?}, voters {:?}", spec.size, spec.version, self.voters())];
        lines.extend(
            self.raft().map(|raft| format!("STATE etcd 3.{} at {}, {:?}", raft.minor, raft.revision, raft.alarms)),
        );
        lines.extend(
            status.conditions.iter().map(|condition| format!("STATE {}: {}", condition.reason, condition.message)),
        );
        lines.extend(status.settings.iter().map(|SettingsRecord { hash, proven, value, .. }| {
            format!(
                "STATE settings {hash} {} {:?} {}, proven {proven}",
                value.image, value.etcd.extra_args, value.tls.trust
            )
        }));
        lines.extend(self.pods.iter().map(|(name, Pod { view, .. })| {
            let (up, kept, lasts) = (self.is_up(name), self.keeps_data(name), self.has_lasting_data(name));
            format!(
                "STATE pod {name} {} {:?}, up {up}, ready {}, data {kept}, lasting {lasts}",
                view.settings, view.state, view.ready
            )
        }));
        lines
    }

    pub fn chance(&mut self, probability: f64) -> bool {
        self.random.random_bool(probability)
    }

    pub fn pick<T>(&mut self, items: impl IntoIterator<Item = T>) -> Option<T> {
        let mut items: Vec<_> = items.into_iter().collect();
        (!items.is_empty()).then(|| items.swap_remove(self.random.random_range(0..items.len())))
    }

    pub fn now(&self) -> Timestamp {
        Timestamp::from_second(self.clock).unwrap()
    }

    pub fn next_version(&mut self) -> String {
        self.versions += 1;
        self.versions.to_string()
    }

    pub fn new_object(&mut self, name: &str) -> ObjectId {
        let version = self.next_version();
        ObjectId { name: name.into(), uid: version.clone(), resource_version: version }
    }

    pub fn update_cluster(&mut self, update: impl FnOnce(&mut EtcdCluster)) {
        self.stale_cluster = self.cluster.clone();
        update(&mut self.cluster);
        self.cluster.metadata.resource_version = Some(self.next_version());
    }

    pub fn update_pod(&mut self, name: &str, update: impl FnOnce(&mut Pod)) {
        let version = self.next_version();
        let pod = self.pods.get_mut(name).unwrap();
        update(pod);
        pod.view.object.resource_version = version;
    }

    pub fn update_volume(&mut self, name: &str, update: impl FnOnce(&mut Volume)) {
        let version = self.next_version();
        let volume = self.volumes.get_mut(name).unwrap();
        update(volume);
        volume.view.object.resource_version = version;
    }

    pub fn status(&self) -> &EtcdClusterStatus {
        static NONE: LazyLock<EtcdClusterStatus> = LazyLock::new(EtcdClusterStatus::default);
        self.cluster.status.as_ref().unwrap_or(&NONE)
    }

    pub fn raft(&self) -> Option<&Raft> {
        self.rafts.get(&self.current?)
    }

    pub fn has_quorum(&self) -> bool {
        self.raft().is_some_and(Raft::has_quorum)
    }

    pub fn is_alive(&self, pod: &Pod) -> bool {
        pod.node.is_some_and(|node| !self.dead_nodes.contains_key(&node))
    }

    pub fn is_running(&self, pod: &Pod) -> bool {
        pod.view.state == PodState::Running && pod.view.terminating_since.is_none() && self.is_alive(pod)
    }

    /// The claim of a member's name, unless its pod does without.
    pub fn volume(&self, member: &str) -> Option<&Volume> {
        self.volumes.get(member).filter(|_| self.pods.get(member).is_none_or(|pod| pod.view.has_volume))
    }

    /// The data that goes by a member's name, on its volume or in its pod.
    pub fn data(&self, member: &str) -> Option<&Data> {
        let in_pod = self.pods.get(member).and_then(|pod| pod.data.as_ref());
        in_pod.or_else(|| self.volumes.get(member)?.data.as_ref())
    }

    pub fn data_slot(&mut self, member: &str) -> Option<&mut Option<Data>> {
        match self.volume(member) {
            Some(_) => self.volumes.get_mut(member).map(|volume| &mut volume.data),
            None => self.pods.get_mut(member).map(|pod| &mut pod.data),
        }
    }

    /// Whether the member's data is sound, and is not about to go with its pod or claim.
    pub fn keeps_data(&self, member: &str) -> bool {
        let has_pod = self
            .pods
            .get(member)
            .is_some_and(|pod| pod.view.terminating_since.is_none() && pod.view.state != PodState::Finished);
        let is_kept = has_pod || self.volume(member).is_some_and(|volume| !volume.view.terminating);
        is_kept && self.data(member).is_some_and(|data| !data.corrupt && !data.diverged)
    }

    pub fn has_lasting_data(&self, member: &str) -> bool {
        self.keeps_data(member) && self.volume(member).is_some_and(|volume| !volume.view.terminating)
    }

    /// The names of the current cluster's voters.
    pub fn voters(&self) -> Vec<String> {
        let members = self.raft().into_iter().flat_map(|raft| &raft.members);
        members.filter(|member| !member.is_learner).map(|member| name_at(&member.peer_url).to_owned()).collect()
    }

    pub fn is_up(&self, member: &str) -> bool {
        self.pods.get(member).is_some_and(|pod| self.is_running(pod) && pod.serving && self.is_trusted(&pod.view.trust))
            || self.source_is_up(member)
    }
}

pub fn name_at(peer_url: &str) -> &str {
    cluster_operator::names::host_of(peer_url).split('.').next().unwrap()
}

pub fn minor(version: &quorate_core::api::EtcdVersion) -> u64 {
    version.minor().unwrap()
}
