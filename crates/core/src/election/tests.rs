use std::{
    cell::{Cell, RefCell},
    future::pending,
    rc::Rc,
};

use rand::{RngExt, SeedableRng, rngs::StdRng};
use tokio::{sync::watch, task::LocalSet};
use tokio_util::sync::CancellationToken;

use super::*;

const TIMING: Timing =
    Timing { lease: Duration::from_secs(15), renew_deadline: Duration::from_secs(10), retry: Duration::from_secs(2) };

#[derive(Clone, Copy, PartialEq)]
enum Link {
    Up,
    Hangs,
    Refuses,
    LosesReplies,
}

#[derive(Clone, Default)]
struct Simulation {
    lease: watch::Sender<Option<Lease>>,
    resource_version: Rc<Cell<u64>>,
    at_work: Rc<RefCell<Vec<&'static str>>>,
    overlapped: Rc<Cell<bool>>,
}

struct Connection {
    sim: Simulation,
    link: Rc<Cell<Link>>,
}

impl Connection {
    async fn send(&self) -> Result<(), &'static str> {
        sleep(Duration::from_millis(10)).await;
        match self.link.get() {
            Link::Hangs => pending().await,
            Link::Refuses => Err("refused"),
            Link::Up | Link::LosesReplies => Ok(()),
        }
    }
}

impl LeaseStore for Connection {
    type Error = &'static str;

    async fn read(&self) -> Result<Option<Lease>, Self::Error> {
        self.send().await?;
        Ok(self.sim.lease.borrow().clone())
    }

    async fn write(&self, mut lease: Lease) -> Result<Lease, Self::Error> {
        self.send().await?;
        let stored = self.sim.lease.borrow().as_ref().and_then(|lease| lease.metadata.resource_version.clone());
        if stored != lease.metadata.resource_version {
            return Err("conflict");
        }
        self.sim.resource_version.update(|version| version + 1);
        lease.metadata.resource_version = Some(self.sim.resource_version.get().to_string());
        self.sim.lease.send_replace(Some(lease.clone()));
        if self.link.get() == Link::LosesReplies { Err("reply lost") } else { Ok(lease) }
    }

    fn changes(&self) -> impl Stream<Item = ()> {
        futures::stream::unfold(self.sim.lease.subscribe(), async |mut lease| {
            lease.changed().await.ok().map(|()| ((), lease))
        })
    }
}

struct AtWork(Simulation, &'static str);

impl Drop for AtWork {
    fn drop(&mut self) {
        self.0.at_work.borrow_mut().retain(|name| *name != self.1);
    }
}

struct Process {
    link: Rc<Cell<Link>>,
    sigterm: CancellationToken,
    task: tokio::task::JoinHandle<()>,
    metrics: Metrics,
}

impl Simulation {
    fn start(&self, name: &'static str) -> Process {
        let (link, sigterm, metrics) = (Rc::new(Cell::new(Link::Up)), CancellationToken::new(), Metrics::default());
        let store = Connection { sim: self.clone(), link: link.clone() };
        let election = Election { store, identity: name.to_owned(), timing: TIMING, metrics: metrics.clone() };
        let (sim, shutdown) = (self.clone(), sigterm.clone());
        let task = tokio::task::spawn_local(async move {
            let term = async || {
                sim.overlapped.update(|overlapped| overlapped || !sim.working().is_empty());
                sim.at_work.borrow_mut().push(name);
                let _at_work = AtWork(sim.clone(), name);
                pending::<()>().await;
            };
            election.run(term, shutdown.cancelled()).await;
        });
        Process { link, sigterm, task, metrics }
    }

    fn working(&self) -> Vec<&'static str> {
        self.at_work.borrow().clone()
    }

    async fn after(&self, millis: u64) -> Vec<&'static str> {
        sleep(Duration::from_millis(millis)).await;
        assert!(!self.overlapped.get(), "two processes were at work at once");
        self.working()
    }
}

fn simulate(scenario: impl AsyncFnOnce(Simulation, Process, Process)) {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build().unwrap();
    LocalSet::new().block_on(&runtime, async {
        let sim = Simulation::default();
        let a = sim.start("a");
        sim.after(100).await;
        let b = sim.start("b");
        assert_eq!(sim.after(60_000).await, ["a"]);
        scenario(sim, a, b).await;
    });
}

#[test]
fn a_released_lease_is_taken_at_once() {
    simulate(async |sim, a, _b| {
        a.sigterm.cancel();
        assert_eq!(sim.after(100).await, ["b"]);
        assert!(a.task.is_finished());
    });
}

#[test]
fn a_crashed_holder_is_replaced_one_lease_after_its_last_renewal() {
    simulate(async |sim, a, _b| {
        sim.lease.subscribe().changed().await.unwrap();
        a.task.abort();
        assert!(sim.after(14_900).await.is_empty());
        assert_eq!(sim.after(200).await, ["b"]);
    });
}

#[test]
fn a_restarted_holder_resumes_without_waiting() {
    simulate(async |sim, a, _b| {
        a.task.abort();
        let _again = sim.start("a");
        assert_eq!(sim.after(100).await, ["a"]);
    });
}

#[test]
fn an_outage_ends_the_term_but_not_the_process() {
    simulate(async |sim, a, b| {
        b.task.abort();
        a.link.set(Link::Hangs);
        assert!(sim.after(10_000).await.is_empty());
        assert_eq!((a.metrics.held.get(), a.metrics.lost.get()), (0, 1));
        sim.after(120_000).await;
        a.link.set(Link::Up);
        assert_eq!(sim.after(13_000).await, ["a"]);
        assert_eq!((a.metrics.held.get(), a.metrics.acquired.get()), (1, 2));
    });
}

#[test]
fn shutdown_does_not_wait_for_an_absent_api() {
    simulate(async |sim, a, _b| {
        a.link.set(Link::Hangs);
        a.sigterm.cancel();
        assert!(sim.after(2_100).await.is_empty());
        assert!(a.task.is_finished());
    });
}

#[test]
fn deleting_the_lease_does_not_start_a_second_worker() {
    simulate(async |sim, _a, _b| {
        sim.lease.send_replace(None);
        assert_eq!(sim.after(60_000).await, ["a"]);
    });
}

#[test]
fn no_mix_of_link_faults_puts_two_to_work() {
    for seed in 0..50 {
        simulate(async |sim, a, b| {
            let mut random = StdRng::seed_from_u64(seed);
            let processes = [a, b, sim.start("c")];
            for _ in 0..60 {
                let link =
                    [Link::Up, Link::Up, Link::Hangs, Link::Refuses, Link::LosesReplies][random.random_range(0..5)];
                processes[random.random_range(0..3)].link.set(link);
                sim.after(random.random_range(0..12_000)).await;
            }
            processes.iter().for_each(|process| process.link.set(Link::Up));
            assert_eq!(sim.after(30_000).await.len(), 1, "seed {seed}");
        });
    }
}
