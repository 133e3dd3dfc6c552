//! A deterministic simulator. It runs the real planner and the real order of writes against a model of Kubernetes and
//! etcd, under seeded faults.
//!
//! `SIM_SEEDS=100000` runs more seeds, and `SIM_SEED=42` runs one and prints all of its trace.

use std::{
    cell::RefCell,
    env,
    ops::Range,
    rc::Rc,
    sync::{
        OnceLock,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    thread,
};

use rand::RngExt;

use self::{model::Model, operator::Pass};
use crate::plan::{Check, REMOVED};

mod api;
#[cfg(feature = "real-etcd")]
mod conformance;
mod ending;
mod faults;
mod kubelet;
mod maintenance;
mod model;
mod operator;
mod promises;
mod raft;

const SEEDS: u64 = 1000;
const TRACE_LINES: usize = 120;

fn simulate(seed: u64, traced: bool) -> Model {
    let shared = Rc::new(RefCell::new(Model::new(seed, traced)));
    let roll = |below: u32| shared.borrow_mut().random.random_range(0..below);
    shared.borrow_mut().first_spec();
    shared.borrow_mut().first_policies();
    // Each seed has its own climate, so that both long calm stretches and pile-ups are tried.
    let (fault_rate, edit_rate, disaster) = (1 + roll(12), 1 + roll(8), roll(10) == 0);
    let (mut holder, mut pass, mut deposed) = (1, None, Vec::<Pass>::new());
    for _ in 0..600 + roll(900) {
        match roll(1000) {
            chance if chance < fault_rate => shared.borrow_mut().random_fault(disaster),
            chance if chance < fault_rate + edit_rate => shared.borrow_mut().random_edit(),
            20..30 => {
                let freezes = roll(2) == 0;
                shared
                    .borrow_mut()
                    .log(|| format!("operator {holder} {}", if freezes { "freezes" } else { "crashes" }));
                deposed.extend(pass.take().filter(|_| freezes));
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
                if pass.get_or_insert_with(|| Pass::start(&shared, holder, true)).step() {
                    pass = None;
                }
            }
        }
        if shared.borrow().violation.is_some() {
            break;
        }
    }
    for mut late in deposed.into_iter().chain(pass) {
        while !late.step() {}
    }
    if shared.borrow().violation.is_none() {
        ending::settle(&shared);
    }
    Rc::into_inner(shared).unwrap().into_inner()
}

/// Searches on all cores, and stops at the first seed that fails.
fn first_failure(seeds: Range<u64>, without: Option<Check>) -> Option<(u64, String)> {
    let (next, found) = (AtomicU64::new(seeds.start), OnceLock::new());
    thread::scope(|scope| {
        for _ in 0..thread::available_parallelism().map_or(1, usize::from) {
            scope.spawn(|| {
                REMOVED.set(without);
                while let Some(seed) =
                    Some(next.fetch_add(1, Relaxed)).filter(|it| *it < seeds.end && found.get().is_none())
                {
                    if let Some(violation) = simulate(seed, false).violation {
                        found.get_or_init(|| (seed, violation));
                    }
                }
            });
        }
    });
    found.into_inner()
}

fn setting(name: &str) -> Option<u64> {
    env::var(name).ok().map(|value| value.parse().unwrap())
}

#[test]
fn no_faults_make_the_operator_break_a_promise_or_keep_it_from_the_spec() {
    let only = setting("SIM_SEED");
    let seeds = only.map_or(0..setting("SIM_SEEDS").unwrap_or(SEEDS), |seed| seed..seed + 1);
    if let Some((seed, violation)) = first_failure(seeds, None) {
        let trace = simulate(seed, true).trace.unwrap();
        let from = if only.is_some() { 0 } else { trace.len().saturating_sub(TRACE_LINES) };
        panic!("{}\n\nSIM_SEED={seed}: {violation}", trace[from..].join("\n"));
    }
}

#[test]
fn removing_any_one_safety_check_is_noticed() {
    let unnoticed = Check::ALL.iter().filter(|check| {
        let found = first_failure(0..SEEDS, Some(**check));
        println!("without {check:?}: {found:?}");
        found.is_none()
    });
    assert_eq!(unnoticed.collect::<Vec<_>>(), Vec::<&Check>::new());
}
