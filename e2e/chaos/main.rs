//! Storms of seeded faults on the testbed, with checks after each. `docs/testing.md` has the method.

mod acknowledged;
mod availability;
mod backups;
mod bucket;
mod clients;
mod faults;
mod ledger;
mod mirror;
mod moving;
mod operators;
mod restores;
mod subject;

use std::{cell::Cell, path::PathBuf, time::Duration};

use anyhow::{Context, Result, ensure};
use clap::Parser;
use futures::future::{try_join, try_join_all};
use quorate_e2e::{AgeKey, ETCD, ETCD_OLDER_PATCH, Journey, Link, Namespace};

use crate::{
    backups::{KEY_SECRET, Setting},
    faults::{Patience, Storm},
    ledger::{Ledger, say},
    mirror::Mirror,
    moving::Move,
    operators::Operators,
    subject::{Kind, Subject},
};

/// After a storm there may be a rotation of the CA to finish, a rollout and a replacement, one after the other.
const RECOVERY: Duration = Duration::from_secs(900);
/// For each writer. With much more load, two cores would cause pauses of their own.
const PACE: Duration = Duration::from_millis(250);
const ATTEMPT: Duration = Duration::from_secs(1);
const STORE_SPEED: u64 = 1 << 30;

/// Injects faults under clients, and checks that nothing was lost.
#[derive(Parser)]
#[command(name = "e2e/run chaos", bin_name = "e2e/run chaos")]
struct Args {
    /// Decides the faults, their order and their length
    #[arg(long, default_value_t = 1)]
    seed: u64,
    /// How many storms to run. Everything must settle after each
    #[arg(long, default_value_t = 5, value_parser = clap::value_parser!(u16).range(1..))]
    storms: u16,
    /// The faults in one storm
    #[arg(long, default_value_t = 100)]
    faults: usize,
    #[command(flatten)]
    patience: Patience,
    /// The etcd versions that the clusters go up and down through, lowest first
    #[arg(long, value_delimiter = ',', default_values = [ETCD_OLDER_PATCH, ETCD])]
    versions: Vec<String>,
}

fn main() {
    let args = Args::parse();
    Journey::alone().run(async |ns| run(ns, &args).await);
}

/// This program is in `deps`, below the operators and the plugin that were built with it.
fn programs() -> Result<PathBuf> {
    Ok(std::env::current_exe()?.ancestors().nth(2).context("no target folder")?.to_owned())
}

async fn run(ns: &Namespace, args: &Args) -> Result<()> {
    let (mut operators, store) = (Operators::start(ns)?, Link::open(&ns.testbed, STORE_SPEED).await?);
    let (mirror, key, ledger) = (Mirror::start(ns).await?, AgeKey::new().await?, Ledger::default());
    ns.secret(KEY_SECRET, &[("key.txt", &key.private)]).await?;
    let (versions, had_store_outage) = (&args.versions, Cell::new(false));
    let setting = Setting { store: &store, key: &key, versions };
    let subjects = try_join_all(Kind::ALL.map(|kind| Subject::create(ns, kind, &mirror, &setting))).await?;
    let storm = Storm {
        ns,
        subjects: &subjects,
        mirror: &mirror,
        store: &store,
        versions,
        ledger: &ledger,
        patience: args.patience,
        had_store_outage,
    };
    let (mut restores, mut shown, mut breaches) = (vec![0; subjects.len()], vec![0; subjects.len()], 0);
    for number in 0..args.storms {
        let (seed, goal) = (args.seed << 16 | u64::from(number), ledger.total() + args.faults);
        let rage = async {
            let moving = Move::prepare(&ns.testbed, &versions[0]).await?;
            let faults = async {
                storm.rage(&operators, &moving, seed, goal).await?;
                say(&format!("storm {} is over", number + 1));
                Ok(())
            };
            let restoring = subjects.iter().map(|subject| restores::keep_restoring(subject, || ledger.total() < goal));
            let ((), (), restored) = tokio::try_join!(faults, moving.run(), try_join_all(restoring))?;
            try_join(try_join_all(subjects.iter().map(Subject::check_settles)), moving.finish()).await?;
            anyhow::Ok(restored)
        };
        let schedules: Vec<_> = subjects.iter().map(|subject| &subject.backups).collect();
        let restored = tokio::select! {
            restored = Box::pin(rage) => restored,
            never = backups::note_reported_slots(&schedules) => match never {},
        };
        for (subject, said) in subjects.iter().zip(&mut shown) {
            let account = subject.account(&ledger);
            say(&format!("{}: {}", subject.etcd.name, account.summary()));
            for pause in account.long_pauses.iter().skip(*said) {
                println!(
                    "A pause is {}: {}",
                    if pause.is_too_long { "too long" } else { "near a limit" },
                    pause.course
                );
                breaches += usize::from(pause.is_too_long);
            }
            *said = account.long_pauses.len();
        }
        restores.iter_mut().zip(restored?).for_each(|(count, more)| *count += more);
        say(&format!("settled and checked; {}", operators.weigh()?));
    }

    let drilled =
        async |subject: &Subject| try_join(subject.backups.check_drill(), subject.backups.check_next_slots()).await;
    try_join_all(subjects.iter().map(drilled)).await?;
    println!("\n{}", ledger.summary());
    let had_store_outage = storm.had_store_outage.get();
    let summaries = try_join_all(subjects.into_iter().map(|subject| subject.finish(had_store_outage))).await?;
    for (summary, restores) in summaries.iter().zip(restores) {
        println!("{summary}; {restores} restores");
    }
    operators.check_growth()?;
    ensure!(breaches == 0, "{breaches} pauses were too long");
    println!("seed {}: clean", args.seed);
    Ok(())
}
