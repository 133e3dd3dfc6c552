//! Runs the real reconciler and change log against models of the API server, a store and etcd, on a paused clock.
//!
//! `world` holds the models' state, `process` injects the faults, `clients` serves the operator's calls, and
//! `promises` checks each write. `SIM_SEEDS=1000` runs more seeds, and `SIM_SEED=7` runs one and prints its writes.

mod clients;
mod demands;
mod logs;
mod process;
mod promises;
mod runs;
mod world;

use std::{env, num::NonZeroUsize, time::Duration};

use futures::{StreamExt, channel::mpsc};
use quorate_core::{
    api::Compression,
    controller::{Next, Reconciler},
};
use rand::RngExt;
use serde_json::{Value, json};
use tokio::time::{Instant, sleep};

use self::{
    process::Process,
    promises::{INTERVAL, MAX_BACKUPS, WINDOW},
    world::{Fault, Faults, Shared, World},
};
use crate::{act::Context, clock, controller::Backups, metrics::Metrics, testing::at};

fn seconds(count: u64) -> Duration {
    Duration::from_secs(count)
}

fn schedule(continuous: bool) -> Value {
    let mut policy = json!({"backupIntervalInSecond": INTERVAL, "maxBackups": MAX_BACKUPS});
    if continuous {
        (policy["continuous"], policy["window"]) = (json!(true), json!(format!("{WINDOW}s")));
    }
    policy
}

/// Runs `scenario` while one process after another holds the lease. Panics if a promise was broken.
fn simulate(seed: u64, policy: Value, faults: Faults, scenario: impl AsyncFnOnce(&Shared)) -> Shared {
    // The operator builds a client for each member's metrics, although the model answers in its place.
    let runtime = tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build().unwrap();
    runtime.block_on(async {
        clock::SIMULATION_START.set(Some((at(1_800_000_000), Instant::now())));
        let world = Shared::new(World::new(seed, policy, faults));
        tokio::select! {
            biased;
            () = scenario(&world) => {}
            () = elect(&world) => {}
        }
        let mut state = world.lock();
        let broken = std::mem::take(&mut state.promises.broken);
        if !broken.is_empty() || env::var("SIM_SEED").is_ok() {
            println!("{}\n{:#}", state.trace.join("\n"), json!(state.backup.status));
        }
        assert!(broken.is_empty(), "seed {seed}, {faults:?}: {broken:#?}");
        drop(state);
        world
    })
}

async fn elect(world: &Shared) {
    loop {
        let process = Process::new(world.clone());
        let task = tokio::spawn(process.stopped.clone().run_until_cancelled_owned(operate(process.clone())));
        tokio::select! {
            biased;
            () = process.lease_lost.cancelled() => {}
            outcome = task => panic!("the operator ended by itself: {outcome:?}"),
        }
        let pause = world.lock().rng.random_range(1..=8);
        sleep(seconds(pause)).await;
    }
}

/// Stands in for the controller's queue.
async fn operate(process: Process) {
    let (trigger, mut triggers) = mpsc::unbounded();
    process.world.lock().trigger = Some(trigger.clone());
    let backups = Backups::new(Context::new(process.clone(), NonZeroUsize::MIN, Metrics::default(), trigger));
    loop {
        process.round_trip().await;
        let backup = process.world.lock().backup.clone();
        let requeue = match backups.reconcile(backup).await {
            Ok(Next::After(delay)) => delay,
            Ok(Next::OnChange) => Duration::from_hours(24),
            Err(_) => seconds(1),
        };
        let _ = tokio::time::timeout(requeue, triggers.next()).await;
    }
}

/// Lets time pass while clients write to etcd.
async fn work(world: &Shared, duration: u64) {
    let end = Instant::now() + seconds(duration);
    while Instant::now() < end {
        let pause = {
            let mut world = world.lock();
            world.etcd.commit();
            // Writes come in bursts, so that some fall between the calls of one backup.
            if world.rng.random_bool(0.6) {
                world.rng.random_range(5..300)
            } else {
                world.rng.random_range(300..25_000)
            }
        };
        tokio::time::sleep_until(end.min(Instant::now() + Duration::from_millis(pause))).await;
    }
}

/// Stops the faults, gives the operator time to recover, and checks what only holds once it has.
async fn settle(world: &Shared, duration: u64) {
    let frozen_until = {
        let mut world = world.lock();
        world.faults = Faults::None;
        world.last_thaw
    };
    work(world, duration.max(frozen_until.duration_since(Instant::now()).as_secs() + 70)).await;
    // Midway between two slots, no backup is under way.
    let next_run = world.lock().status().schedule.map_or(0, |cursor| cursor.anchor.as_second());
    sleep(seconds(((next_run + INTERVAL / 2 - clock::now().as_second()).rem_euclid(INTERVAL) + 5).unsigned_abs()))
        .await;
    world.lock().check_settled();
    world::check_restores(world).await;
}

fn disturb(world: &mut World) {
    let outage = world.rng.random_range(5..100);
    match world.rng.random_range(0..8) {
        0 => world.etcd.down_until = world.begin_outage("etcd", outage),
        1 => world.store_down_until = world.begin_outage("the store", outage),
        2 | 3 => {
            world.note("etcd compacts");
            world.etcd.compact();
        }
        4 => {
            world.note("etcd is restored");
            world.etcd.restore();
        }
        5 => world.edit(|backup| {
            backup.spec.compression = if backup.spec.compression.is_some() { None } else { Some(Compression::Zstd) };
        }),
        _ => world.request(),
    }
}

fn random_run(seed: u64) -> Shared {
    simulate(seed, schedule(!seed.is_multiple_of(5)), Faults::Random, async |world| {
        for _ in 0..12 {
            let duration = world.lock().rng.random_range(1..70);
            work(world, duration).await;
            disturb(&mut world.lock());
        }
        settle(world, 240).await;
    })
}

#[test]
fn the_promises_hold_under_random_faults() {
    let number = |name| env::var(name).ok().map(|text| text.parse::<u64>().unwrap());
    if let Some(seed) = number("SIM_SEED") {
        return drop(random_run(seed));
    }
    let mut trace = Vec::new();
    for seed in 0..number("SIM_SEEDS").unwrap_or(30) {
        trace.append(&mut random_run(seed).lock().trace);
    }
    for event in ["Late", "CrashAfter", "LostReply", "ChangeLogGap", "segments of the chain", "the snapshot bucket"] {
        assert!(trace.iter().any(|line| line.contains(event)), "no seed came to {event:?}");
    }
}

#[test]
fn the_promises_hold_with_a_fault_at_each_write() {
    let run = |faults| {
        simulate(1, schedule(true), faults, async |world| {
            // Few writes, and long enough for retention to delete a snapshot and segments.
            for _ in 0..5 {
                sleep(seconds(INTERVAL.unsigned_abs() - 5)).await;
                world.lock().etcd.commit();
            }
            settle(world, 0).await;
        })
    };
    let (writes, trace) = {
        let world = run(Faults::At(usize::MAX, Fault::Refused));
        let world = world.lock();
        (world.writes, world.trace.join("\n"))
    };
    assert!(trace.contains("segments of the chain") && trace.contains("the snapshot bucket"), "{trace}");
    for write in 0..writes {
        for fault in [Fault::CrashAfter, Fault::LostReply, Fault::Late(20), Fault::Late(100)] {
            run(Faults::At(write, fault));
        }
    }
}
