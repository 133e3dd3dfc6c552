//! Storms of seeded faults on the testbed, with checks after each. `docs/testing.md` has the method.

mod backups;
mod clients;
mod faults;
mod operators;
mod subject;

use std::time::Duration;

use anyhow::Result;
use clap::Parser;
use futures::future::{try_join, try_join_all};
use quorate_e2e::{ETCD, ETCD_OLDER_PATCH, Journey, Link, Namespace};

use crate::{
    faults::Storm,
    operators::Operators,
    subject::{Kind, Subject},
};

/// After a storm there may be a rotation of the CA to finish, a rollout and a replacement, one after the other.
const RECOVERY: Duration = Duration::from_secs(900);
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
    /// The etcd versions that the clusters go up and down through, lowest first
    #[arg(long, value_delimiter = ',', default_values = [ETCD_OLDER_PATCH, ETCD])]
    versions: Vec<String>,
}

fn main() {
    let args = Args::parse();
    Journey::alone().run(async |ns| run(ns, &args).await);
}

async fn run(ns: &Namespace, args: &Args) -> Result<()> {
    let (mut operators, store) = (Operators::start(ns)?, Link::open(&ns.testbed, STORE_SPEED).await?);
    let subjects = try_join_all(Kind::ALL.map(|kind| Subject::create(ns, kind, &args.versions[0], &store))).await?;
    let storm = Storm::new(ns, &subjects, &store, &args.versions);
    for number in 0..args.storms {
        let seed = args.seed << 16 | u64::from(number);
        let rage = async {
            storm.rage(&operators, seed, args.faults).await?;
            storm.say(&format!("storm {} is over", number + 1));
            try_join_all(subjects.iter().map(Subject::check_settles)).await
        };
        tokio::select! {
            checked = rage => drop(checked?),
            never = backups::note_reported_slots(&subjects) => match never {},
        }
        storm.say(&format!("settled and checked; {}", operators.weigh()?));
    }
    let drilled =
        async |subject: &Subject| try_join(subject.backups.check_drill(), subject.backups.check_next_slots()).await;
    try_join_all(subjects.iter().map(drilled)).await?;
    println!("\n{}", storm.summary());
    let had_store_outage = storm.had_store_outage();
    for subject in subjects {
        println!("{}", subject.finish(had_store_outage).await?);
    }
    operators.check_growth()?;
    println!("seed {}: clean", args.seed);
    Ok(())
}
