//! A deterministic simulator. It runs the real planner and the real order of writes against a model of Kubernetes and
//! etcd, under seeded faults.
//!
//! `SIM_SEEDS=100000` or `SIM_SEEDS=1000..2000` runs other seeds, and `SIM_SEED=42` runs one and prints all of its trace.

#![allow(clippy::unwrap_used)]

use std::{
    cell::RefCell,
    collections::BTreeMap,
    env,
    ops::Range,
    panic::catch_unwind,
    rc::Rc,
    sync::{
        Mutex,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    thread,
};

use rand::RngExt;
use strum::IntoEnumIterator;

use self::{model::Model, operator::Reconcile};
use cluster_operator::view::{Check, Checks};

mod api;
#[cfg(feature = "real-etcd")]
mod conformance;
mod defaults;
mod ending;
mod faults;
mod hibernation;
mod idling;
mod inheritance;
mod joining;
mod joint;
mod kubelet;
mod maintenance;
mod model;
mod operator;
mod platforms;
mod promises;
mod raft;
mod released;
mod restores;
mod rules;
mod safety;
mod scene;
mod schedule;
mod source;
mod stalls;
mod versions;

const SEEDS: u64 = 1000;
const TRACE_LINES: usize = 120;

/// Plays the seed of a new model to its end.
type Simulation = fn(Model) -> Model;

fn simulate(mut model: Model) -> Model {
    model.first_spec();
    model.first_policies();
    play(Rc::new(RefCell::new(model)))
}

fn play(shared: Rc<RefCell<Model>>) -> Model {
    play_faults(&shared);
    if shared.borrow().violation.is_none() {
        ending::settle(&shared);
    }
    Rc::into_inner(shared).unwrap().into_inner()
}

fn play_faults(shared: &Rc<RefCell<Model>>) {
    let roll = |below: u32| shared.borrow_mut().random.random_range(0..below);
    // Each seed has its own rates, so that both long calm stretches and pile-ups are tried.
    let (fault_rate, edit_rate, disaster) = (1 + roll(12), 1 + roll(8), roll(10) == 0);
    let (mut holder, mut reconcile, mut deposed) = (1, None, Vec::<Reconcile>::new());
    let has_source = shared.borrow().has_source();
    for _ in 0..600 + roll(900) {
        match roll(1000) {
            chance if has_source && chance < fault_rate => shared.borrow_mut().source_fault(),
            chance if has_source && chance < fault_rate + edit_rate => shared.borrow_mut().source_edit(),
            50..56 if has_source => shared.borrow_mut().source_fault(),
            chance if chance < fault_rate => shared.borrow_mut().random_fault(disaster),
            chance if chance < fault_rate + edit_rate => shared.borrow_mut().random_edit(),
            20..30 => {
                let freezes = roll(2) == 0;
                shared
                    .borrow_mut()
                    .log(|| format!("operator {holder} {}", if freezes { "freezes" } else { "crashes" }));
                deposed.extend(reconcile.take().filter(|_| freezes));
                holder += 1;
            }
            30..50 if !deposed.is_empty() => {
                let late = roll(deposed.len() as u32) as usize;
                if deposed[late].step() {
                    deposed.swap_remove(late);
                }
            }
            50..56 => shared.borrow_mut().maintenance_fault(disaster),
            56..200 => shared.borrow_mut().tick(),
            _ => {
                if reconcile.get_or_insert_with(|| Reconcile::start(shared, holder, true)).step() {
                    reconcile = None;
                }
            }
        }
        if shared.borrow().violation.is_some() {
            break;
        }
    }
    for mut late in deposed.into_iter().chain(reconcile) {
        while !late.step() {}
    }
}

/// Plays seeds on all cores until `most` have failed.
fn failures(simulate: Simulation, seeds: Range<u64>, without: Option<Check>, most: usize) -> BTreeMap<u64, String> {
    let (next, found) = (AtomicU64::new(seeds.start), Mutex::new(BTreeMap::new()));
    let goes_on = |seed: &u64| *seed < seeds.end && found.lock().unwrap().len() < most;
    thread::scope(|scope| {
        for _ in 0..thread::available_parallelism().map_or(1, usize::from) {
            scope.spawn(|| {
                while let Some(seed) = Some(next.fetch_add(1, Relaxed)).filter(goes_on) {
                    let outcome = catch_unwind(|| {
                        let mut model = Model::new(seed, false);
                        model.checks = Checks { removed: without };
                        simulate(model).violation
                    });
                    if let Some(violation) = outcome.unwrap_or_else(|_| Some("it panicked".into())) {
                        println!("seed {seed}: {}", kind(&violation));
                        found.lock().unwrap().insert(seed, violation);
                    }
                }
            });
        }
    });
    found.into_inner().unwrap()
}

/// A violation without its details, names and numbers.
fn kind(violation: &str) -> String {
    let words = violation.split(": ").next().unwrap().split(' ');
    let is_particular = |word: &str| word.contains("db-") || word.contains(|letter: char| letter.is_ascii_digit());
    words.map(|word| if is_particular(word) { "_" } else { word }).collect::<Vec<_>>().join(" ")
}

fn seeds(by_default: u64) -> Range<u64> {
    let Ok(text) = env::var("SIM_SEEDS") else { return 0..by_default };
    let (from, to) = text.split_once("..").unwrap_or(("0", &text));
    let number = |text: &str| text.parse().expect("SIM_SEEDS must be a count, or a range such as 1000..2000");
    number(from)..number(to)
}

#[test]
fn no_faults_make_the_operator_break_a_promise_or_keep_it_from_the_spec() {
    check_seeds(simulate, SEEDS / 2);
}

fn check_seeds(simulate: Simulation, by_default: u64) {
    if let Ok(seed) = env::var("SIM_SEED") {
        let model = simulate(Model::new(seed.parse().expect("SIM_SEED must be a number"), true));
        println!("{}", model.trace.unwrap().join("\n"));
        return assert_eq!(model.violation, None);
    }
    let failures = failures(simulate, seeds(by_default), None, usize::MAX);
    let Some((first, violation)) = failures.first_key_value() else { return };
    let mut kinds = BTreeMap::<_, Vec<_>>::new();
    failures.iter().for_each(|(seed, violation)| kinds.entry(kind(violation)).or_default().push(seed));
    let kinds: Vec<_> = kinds.iter().map(|(kind, seeds)| format!("{kind}: {seeds:?}")).collect();
    let trace = simulate(Model::new(*first, true)).trace.unwrap();
    let end = trace[trace.len().saturating_sub(TRACE_LINES)..].join("\n");
    panic!("{end}\n\nSIM_SEED={first}: {violation}\n\n{} seeds failed:\n{}", failures.len(), kinds.join("\n"));
}

#[test]
fn removing_any_one_safety_check_is_noticed() {
    let unnoticed = Check::iter().filter(|check| {
        // Few seeds show these, so each search starts at one that does.
        let first = match check {
            Check::NoBlankRestart => 113,
            Check::OthersHealthy => 571,
            Check::Evict => 47,
            Check::OneCanary => 69,
            Check::OldPodsGone => 66,
            Check::OfferNeedsSurvivor => 41,
            Check::PasswordFirst => 84,
            Check::AuthBeforeClients => 184,
            Check::NoSnapshot => 32,
            Check::MajorityJudges => 199,
            _ => 0,
        };
        let is_of_source = matches!(check, Check::SourceChecked | Check::SourceStopped);
        let simulate: Simulation = if is_of_source { joining::simulate } else { simulate };
        let found = failures(simulate, first..first + SEEDS, Some(*check), 1).pop_first();
        println!("without {check:?}: {found:?}");
        found.is_none()
    });
    assert_eq!(unnoticed.collect::<Vec<_>>(), []);
}
