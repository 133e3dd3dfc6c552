//! Gives every second without a write its cause, and finds the pauses that are ours.

use std::{
    collections::BTreeMap,
    fmt::Write,
    net::SocketAddr,
    sync::{Arc, Mutex, PoisonError},
    time::Duration,
};

use futures::future::join_all;
use jiff::{SignedDuration, Timestamp};
use kube::runtime::reflector::ObjectRef;
use quorate_core::api::{Condition, Departure, EtcdCluster, MemberState, MemberStatus, SwitchPhase};
use quorate_e2e::{Etcd, Install, Operator};
use tokio::{task::JoinSet, time::sleep};

use crate::{
    ledger::{Effect, Entry},
    mirror::Mirror,
};

const PERIOD: Duration = Duration::from_secs(1);
/// A shorter time between two writes is no pause.
const SHORTEST: SignedDuration = SignedDuration::from_secs(1);
const MOST_WITH_MAJORITY: SignedDuration = SignedDuration::from_secs(10);
const MOST_AFTER_FAULTS: SignedDuration = SignedDuration::from_secs(20);
/// A pause that takes this share of a limit is shown.
const NEAR: f64 = 0.8;
/// The holder renews every second.
const RENEWAL: SignedDuration = SignedDuration::from_secs(3);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Cause {
    /// A hibernation, or the switch of a restore.
    Asked,
    NoMajority,
    /// A majority is up and connected, but DNS, the API server or the lease holder is down.
    NoControlPlane,
    Ours,
}

#[derive(Clone)]
struct Sample {
    at: Timestamp,
    voters: usize,
    /// The voters whose process answers, with quorum or without.
    up: Vec<String>,
    /// How many of those are in the client Service.
    serving: usize,
    is_asked: bool,
    has_holder: bool,
    reason: String,
}

pub struct Observer {
    samples: Arc<Mutex<Vec<Sample>>>,
    _task: JoinSet<()>,
}

/// The time without writes.
#[derive(Default)]
pub struct Account {
    totals: BTreeMap<Cause, SignedDuration>,
    longest: BTreeMap<Cause, SignedDuration>,
    longest_with_majority: SignedDuration,
    longest_after_faults: SignedDuration,
    /// Each pause that came near a limit, or passed it.
    pub long_pauses: Vec<Pause>,
}

pub struct Pause {
    pub is_too_long: bool,
    pub course: String,
}

impl Observer {
    pub fn start(etcd: &Etcd, mirror: &Mirror) -> Self {
        let (samples, mut task) = (Arc::<Mutex<Vec<Sample>>>::default(), JoinSet::new());
        let (etcd, mirror, shared) = (etcd.clone(), mirror.clone(), samples.clone());
        task.spawn(async move {
            let http = reqwest::Client::new();
            loop {
                let (sample, ()) = tokio::join!(look(&etcd, &mirror, &http), sleep(PERIOD));
                shared.lock().unwrap_or_else(PoisonError::into_inner).extend(sample);
            }
        });
        Self { samples, _task: task }
    }

    /// `writes` are the times of the acknowledgements, and `faults` those that bear on this cluster.
    pub fn account(&self, writes: &[Timestamp], faults: &[Entry]) -> Account {
        let (samples, mut account) = (self.samples.lock().unwrap_or_else(PoisonError::into_inner), Account::default());
        for pair in writes.windows(2).filter(|pair| pair[1].duration_since(pair[0]) > SHORTEST) {
            let [first, end] = [pair[0], pair[1]].map(|time| samples.partition_point(|sample| sample.at <= time));
            account.add(pair[0], pair[1], &samples[first.saturating_sub(1)..end], faults);
        }
        account
    }
}

fn is_voter(member: &MemberStatus) -> bool {
    match member.state {
        MemberState::Active | MemberState::Promoting => true,
        MemberState::Leaving => member.id.is_some() && member.departure != Some(Departure::Abandoned),
        MemberState::Joining => false,
    }
}

async fn look(etcd: &Etcd, mirror: &Mirror, http: &reqwest::Client) -> Option<Sample> {
    let (at, namespace) = (Timestamp::now(), &etcd.namespace.name);
    let cluster: Arc<EtcdCluster> = mirror.clusters.get(&ObjectRef::new(&etcd.name).within(namespace))?;
    let status = cluster.status.as_ref()?;
    let voters: Vec<_> = status.members.details.iter().filter(|member| is_voter(member)).collect();
    let answers = voters.iter().map(|voter| async move {
        let pod = mirror.pods.get(&ObjectRef::new(&voter.name).within(namespace))?;
        let state = pod.status.as_ref()?;
        let address = SocketAddr::new(state.pod_ip.as_ref()?.parse().ok()?, 2381);
        // Status says that a member is being promoted before etcd has done it.
        let page = if voter.state == MemberState::Promoting { "metrics" } else { "livez" };
        let answer = http.get(format!("http://{address}/{page}")).timeout(PERIOD).send().await.ok()?;
        if answer.text().await.ok()?.contains("\netcd_server_is_learner 1") {
            return Some(None);
        }
        let is_ready = state.conditions.iter().flatten().any(|each| each.type_ == "Ready" && each.status == "True");
        Some(Some((voter.name.clone(), is_ready && pod.metadata.deletion_timestamp.is_none())))
    });
    let answers: Vec<_> = join_all(answers).await.into_iter().flatten().collect();
    let learners = answers.iter().filter(|answer| answer.is_none()).count();
    let up: Vec<_> = answers.into_iter().flatten().collect();
    let lease = ObjectRef::new(&etcd.namespace.operator(Operator::Cluster).name()).within(Install::NAMESPACE);
    let renewed = mirror.leases.get(&lease).and_then(|lease| Some(lease.spec.as_ref()?.renew_time.as_ref()?.0));
    let phase = status.restore.as_ref().map(|restore| restore.phase);
    Some(Sample {
        at,
        voters: voters.len() - learners,
        serving: up.iter().filter(|(_, is_ready)| *is_ready).count(),
        up: up.into_iter().map(|(name, _)| name).collect(),
        is_asked: cluster.spec.size == 0 || matches!(phase, Some(SwitchPhase::Committed | SwitchPhase::Switching)),
        has_holder: renewed.is_some_and(|renewed| at.duration_since(renewed) < RENEWAL),
        reason: Condition::find(&status.conditions, "Ready").map(|ready| ready.reason.clone()).unwrap_or_default(),
    })
}

impl Sample {
    fn cause(&self, faults: &[&Entry]) -> Cause {
        let is_cut =
            |name: &String| faults.iter().any(|fault| fault.effect == Effect::CutsOff && fault.target == *name);
        if self.is_asked {
            Cause::Asked
        } else if 2 * self.up.iter().filter(|name| !is_cut(name)).count() <= self.voters {
            Cause::NoMajority
        } else if !self.has_holder || faults.iter().any(|fault| fault.effect == Effect::StopsDns) {
            Cause::NoControlPlane
        } else {
            Cause::Ours
        }
    }
}

/// How long something has held without a break, and the most that it did.
#[derive(Default)]
struct Streak {
    present: SignedDuration,
    longest: SignedDuration,
}

impl Streak {
    fn extend(&mut self, holds: bool, length: SignedDuration) {
        self.present = if holds { self.present + length } else { SignedDuration::ZERO };
        self.longest = self.longest.max(self.present);
    }
}

impl Account {
    /// Each sample stands for the time until the next.
    fn add(&mut self, from: Timestamp, until: Timestamp, samples: &[Sample], faults: &[Entry]) {
        let mut streaks = [Cause::Asked, Cause::NoMajority, Cause::NoControlPlane, Cause::Ours]
            .map(|cause| (cause, Streak::default()));
        let (mut with_majority, mut after_faults) = (Streak::default(), Streak::default());
        let (mut course, mut said) = (String::new(), String::new());
        let ends = samples.iter().skip(1).map(|next| next.at).chain([until]);
        for (sample, end) in samples.iter().zip(ends) {
            let start = sample.at.max(from);
            let active: Vec<_> = faults.iter().filter(|fault| fault.from <= end && start <= fault.until).collect();
            let (cause, length) = (sample.cause(&active), end.duration_since(start));
            *self.totals.entry(cause).or_default() += length;
            streaks.iter_mut().for_each(|(of, streak)| streak.extend(*of == cause, length));
            with_majority.extend(cause >= Cause::NoControlPlane, length);
            after_faults.extend(active.is_empty() && cause != Cause::Asked, length);

            let Sample { voters, up, serving, reason, .. } = sample;
            let active: Vec<_> = active.iter().map(|fault| fault.name.as_str()).collect();
            let line =
                format!("{cause:?}: {} of {voters} up, {serving} in the Service, {reason}, {active:?}", up.len());
            if line != said {
                let _ = write!(course, "\n  {} {line}", start.strftime("%T"));
                said = line;
            }
        }
        for (cause, streak) in &streaks {
            let longest = self.longest.entry(*cause).or_default();
            *longest = streak.longest.max(*longest);
        }
        self.longest_with_majority = self.longest_with_majority.max(with_majority.longest);
        self.longest_after_faults = self.longest_after_faults.max(after_faults.longest);
        let [.., (_, ours)] = streaks;
        let share = f64::max(
            ours.longest.div_duration_f64(MOST_WITH_MAJORITY),
            after_faults.longest.div_duration_f64(MOST_AFTER_FAULTS),
        );
        if share > NEAR {
            let [ours, after] = [ours, after_faults].map(|streak| streak.longest.as_secs_f64());
            let until = until.strftime("%T");
            let course = format!("until {until}, {ours:.1} s were ours, and {after:.1} s had no fault:{course}");
            self.long_pauses.push(Pause { is_too_long: share > 1.0, course });
        }
    }

    pub fn summary(&self) -> String {
        let causes = self.totals.iter().map(|(cause, total)| {
            format!(
                "{cause:?} {:.0} s (at most {:.1} in a row)",
                total.as_secs_f64(),
                self.longest[cause].as_secs_f64()
            )
        });
        format!(
            "no writes: {}; at most {:.1} s with a majority, and {:.1} s with no fault",
            causes.collect::<Vec<_>>().join(", "),
            self.longest_with_majority.as_secs_f64(),
            self.longest_after_faults.as_secs_f64()
        )
    }
}
