//! A storm: several lanes of faults that run at once. Each lane ends one fault before it begins the next.

mod around;
mod members;

use std::{
    cell::{Cell, RefCell},
    collections::BTreeMap,
    fmt::Debug,
    time::Duration,
};

use anyhow::{Result, ensure};
use futures::future::try_join_all;
use quorate_e2e::{Link, Namespace, Operator};
use rand::{RngExt, SeedableRng, rngs::StdRng, seq::IndexedRandom};
use tokio::time::{Instant, sleep};

use crate::{RECOVERY, operators::Operators, subject::Subject};

pub struct Storm<'a> {
    ns: &'a Namespace,
    subjects: &'a [Subject],
    store: &'a Link,
    versions: &'a [String],
    start: Instant,
    injected: RefCell<BTreeMap<String, usize>>,
    had_store_outage: Cell<bool>,
}

/// The random choices for one fault. All are drawn up front, so the cluster's behaviour cannot shift later draws.
struct Draw<F> {
    fault: F,
    /// Chooses the member, node or value.
    pick: usize,
    /// For a fault that lasts.
    length: Duration,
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
    let Ok(target) = injected else { return Ok(injected) };
    sleep(length).await;
    undo.await?;
    Ok(Ok(format!("{target}, for the last {length:.0?}")))
}

impl<'a> Storm<'a> {
    pub fn new(ns: &'a Namespace, subjects: &'a [Subject], store: &'a Link, versions: &'a [String]) -> Self {
        Self {
            ns,
            subjects,
            store,
            versions,
            start: Instant::now(),
            injected: RefCell::default(),
            had_store_outage: Cell::new(false),
        }
    }

    pub fn say(&self, line: &str) {
        println!("{} {:5} s  {line}", jiff::Timestamp::now().strftime("%T"), self.start.elapsed().as_secs());
    }

    /// A storm of few faults may end before the store has had its turn.
    pub fn had_store_outage(&self) -> bool {
        self.had_store_outage.get()
    }

    fn total(&self) -> usize {
        self.injected.borrow().values().sum()
    }

    pub fn summary(&self) -> String {
        let kinds: Vec<_> = self.injected.borrow().iter().map(|(fault, count)| format!("{fault} {count}")).collect();
        format!("{} faults in {} s: {}", self.total(), self.start.elapsed().as_secs(), kinds.join(", "))
    }

    /// Returns once `faults` more have been injected, and all are undone.
    pub async fn rage(&self, operators: &Operators, seed: u64, faults: usize) -> Result<()> {
        let (goal, mut seeds) = (self.total() + faults, StdRng::seed_from_u64(seed));
        let mut lane = |longest_rest| Lane { storm: self, goal, longest_rest, random: StdRng::from_rng(&mut seeds) };
        let clusters = try_join_all(self.subjects.iter().map(|subject| {
            let faults = members::Fault::of(subject.kind);
            lane(12).run(faults, async move |draw| members::inject(draw, subject, self.versions).await)
        }));
        let processes = try_join_all(Operator::ALL.map(|operator| {
            let install = self.ns.operator(operator);
            let longest_rest = if operator == Operator::Restore { 90 } else { 30 };
            lane(longest_rest)
                .run(around::OPERATOR, async move |draw| around::operator(draw, &install, operators).await)
        }));
        let platform = lane(40).run(around::PLATFORM, async |draw| around::platform(draw, &self.ns.testbed).await);
        let store = lane(40).run(around::STORE, async |draw| {
            around::store(draw, self.store, !self.had_store_outage.replace(true)).await
        });
        tokio::try_join!(clusters, processes, platform, store).map(drop)
    }
}

struct Lane<'a> {
    storm: &'a Storm<'a>,
    goal: usize,
    /// In seconds, between two faults.
    longest_rest: u64,
    random: StdRng,
}

impl Lane<'_> {
    async fn run<F: Copy + Debug>(
        mut self,
        faults: impl AsRef<[F]>,
        inject: impl AsyncFn(&Draw<F>) -> Outcome,
    ) -> Result<()> {
        let mut last = Instant::now();
        loop {
            for _ in 0..self.random.random_range(1..=self.longest_rest) {
                if self.storm.total() >= self.goal {
                    return Ok(());
                }
                sleep(Duration::from_secs(1)).await;
            }
            let Some(&fault) = faults.as_ref().choose(&mut self.random) else { return Ok(()) };
            let (pick, seconds) = (self.random.random::<u16>().into(), self.random.random_range(3..=20));
            match inject(&Draw { fault, pick, length: Duration::from_secs(seconds) }).await? {
                Ok(target) => {
                    *self.storm.injected.borrow_mut().entry(format!("{fault:?}")).or_default() += 1;
                    self.storm.say(&format!("{fault:?} {target}"));
                    last = Instant::now();
                }
                Err(error) => {
                    ensure!(last.elapsed() < RECOVERY, "no fault could be injected for {RECOVERY:?}: {error:#}");
                    self.storm
                        .say(&format!("({fault:?} passed over: {:.160})", format!("{error:#}").replace('\n', " ")));
                }
            }
        }
    }
}
