//! A storm: several lanes of faults that run at once. Each lane ends one fault before it begins the next.

mod around;
mod damage;
mod members;

use std::{cell::Cell, fmt::Debug, thread::available_parallelism, time::Duration};

use anyhow::{Context, Result, ensure};
use futures::future::try_join_all;
use jiff::Timestamp;
use quorate_e2e::{Link, Namespace, Operator};
use rand::{RngExt, SeedableRng, rngs::StdRng, seq::IndexedRandom};
use tokio::time::{Instant, sleep};

use crate::{
    RECOVERY,
    ledger::{Effect, Entry, Ledger, say},
    mirror::Mirror,
    moving::Move,
    operators::Operators,
    subject::Subject,
};

pub struct Storm<'a> {
    pub ns: &'a Namespace,
    pub subjects: &'a [Subject],
    pub mirror: &'a Mirror,
    pub store: &'a Link,
    pub versions: &'a [String],
    pub ledger: &'a Ledger,
    pub patience: Patience,
    /// A storm of few faults may end before the store has had its turn.
    pub had_store_outage: Cell<bool>,
}

#[derive(Clone, Copy, clap::Args)]
pub struct Patience {
    /// The most seconds that a fault waits while the cores are overloaded
    #[arg(long, default_value_t = 20)]
    patience: u32,
    /// They are overloaded with more than this many runnable threads or backed-off containers for each
    #[arg(long, default_value_t = 3)]
    queue: u32,
}

/// The random choices for one fault. All are drawn up front, so the cluster's behaviour cannot shift later draws.
struct Draw<F> {
    fault: F,
    /// Chooses the member, node or value.
    pick: usize,
    /// For a fault that lasts.
    length: Duration,
    /// A fault that waits for its moment sets this again.
    began: Cell<Timestamp>,
}

impl<F> Draw<F> {
    fn among<'a, T>(&self, choices: &'a [T]) -> Result<&'a T> {
        ensure!(!choices.is_empty(), "there is nothing to choose from");
        Ok(&choices[self.pick % choices.len()])
    }
}

/// The outer error ends the run: a fault could not be undone. The inner one says why none was injected.
type Outcome = Result<Result<String>>;

/// Lets a fault last and undoes it, unless it could not be injected.
async fn lasting(length: Duration, injected: Result<String>, undo: impl Future<Output = Result<()>>) -> Outcome {
    if injected.is_ok() {
        sleep(length).await;
        undo.await?;
    }
    Ok(injected)
}

impl Storm<'_> {
    /// Returns once the ledger has `goal` faults, and all are undone.
    pub async fn rage(&self, operators: &Operators, moving: &Move, seed: u64, goal: usize) -> Result<()> {
        let mut seeds = StdRng::seed_from_u64(seed);
        let mut lane = |longest_rest, cluster: Option<&str>| Lane {
            ledger: self.ledger,
            mirror: self.mirror,
            goal,
            patience: self.patience,
            longest_rest,
            cluster: cluster.map(str::to_owned),
            random: StdRng::from_rng(&mut seeds),
        };
        let clusters = try_join_all(self.subjects.iter().map(|subject| {
            let inject = async move |draw: &Draw<_>| members::inject(draw, subject, self.versions).await;
            lane(4, Some(&subject.etcd.name)).run(members::Fault::of(subject.kind), members::Fault::effect, inject)
        }));
        let moved = lane(6, Some(&moving.new.name)).run(members::OF_ANY_POD, members::Fault::effect, async |draw| {
            Ok(members::inject_in(draw, &moving.new.namespace).await)
        });
        let processes = try_join_all(Operator::ALL.map(|operator| {
            let install = self.ns.operator(operator);
            let effect = move |_| if operator == Operator::Cluster { Effect::MayPause } else { Effect::None };
            lane(30, None)
                .run(around::OPERATOR, effect, async move |draw| around::operator(draw, &install, operators).await)
        }));
        let platform = lane(50, None).run(around::PLATFORM, around::Platform::effect, async |draw| {
            around::platform(draw, &self.ns.testbed).await
        });
        let store = lane(30, None).run(
            around::STORE,
            |_| Effect::None,
            async |draw| around::store(draw, self.store, !self.had_store_outage.replace(true)).await,
        );
        tokio::try_join!(clusters, moved, processes, platform, store).map(drop)
    }
}

/// Real nodes do not share their cores, so a fault does not add to the queue that earlier ones have left.
async fn wait_for_cores(Patience { patience, queue }: Patience, mirror: &Mirror) -> Result<()> {
    // Threads wake in bursts, so one look says little.
    const LOOKS: u32 = 10;
    let most = queue * LOOKS * u32::try_from(available_parallelism()?.get())?;
    for _ in 0..patience {
        // The cores are idle during a back-off, and all its containers start at its end.
        let mut sum = LOOKS * u32::try_from(mirror.backed_off_containers())?;
        for _ in 0..LOOKS {
            let load = std::fs::read_to_string("/proc/loadavg")?;
            sum += load.split([' ', '/']).nth(3).context("/proc/loadavg is too short")?.parse::<u32>()?;
            sleep(Duration::from_secs(1) / LOOKS).await;
        }
        if sum <= most {
            break;
        }
    }
    Ok(())
}

struct Lane<'a> {
    ledger: &'a Ledger,
    mirror: &'a Mirror,
    goal: usize,
    patience: Patience,
    /// In seconds, between two faults.
    longest_rest: u64,
    cluster: Option<String>,
    random: StdRng,
}

impl Lane<'_> {
    async fn run<F: Copy + Debug>(
        mut self,
        faults: impl AsRef<[F]>,
        effect: impl Fn(F) -> Effect,
        inject: impl AsyncFn(&Draw<F>) -> Outcome,
    ) -> Result<()> {
        let mut last = Instant::now();
        loop {
            for _ in 0..self.random.random_range(1..=self.longest_rest) {
                if self.ledger.total() >= self.goal {
                    return Ok(());
                }
                sleep(Duration::from_secs(1)).await;
            }
            wait_for_cores(self.patience, self.mirror).await?;
            let Some(&fault) = faults.as_ref().choose(&mut self.random) else { return Ok(()) };
            let (pick, seconds) = (self.random.random::<u16>().into(), self.random.random_range(3..=20));
            let draw = Draw { fault, pick, length: Duration::from_secs(seconds), began: Cell::new(Timestamp::now()) };
            match inject(&draw).await? {
                Ok(target) => {
                    let (name, cluster, from) = (format!("{fault:?}"), self.cluster.clone(), draw.began.get());
                    self.ledger.add(Entry {
                        name,
                        target,
                        cluster,
                        effect: effect(fault),
                        from,
                        until: Timestamp::now(),
                    });
                    last = Instant::now();
                }
                Err(error) => {
                    ensure!(last.elapsed() < RECOVERY, "no fault could be injected for {RECOVERY:?}: {error:#}");
                    say(&format!("({fault:?} passed over: {:.160})", format!("{error:#}").replace('\n', " ")));
                }
            }
        }
    }
}
