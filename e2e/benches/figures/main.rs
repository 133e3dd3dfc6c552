//! Measures the operators on the testbed. Run with `e2e/run bench [FILTER]`; `docs/benchmarks.md` has the method.

mod backup;
mod bucket;
mod cluster;
mod cost;
mod counted;
mod fleet;
mod history;
mod join;
mod lease;
mod log;
mod logs;
mod process;
mod recover;
mod report;
mod restore;
mod schedules;
mod upkeep;

use std::{
    panic::{AssertUnwindSafe, catch_unwind},
    process::ExitCode,
};

use clap::Parser;
use report::Report;

/// A section measures in a journey of its own, and adds its measurements to the report.
type Section = (&'static str, fn(&mut Report));

const SECTIONS: &[Section] = &[
    ("cluster-start", cluster::start),
    ("cluster-replace", cluster::replace),
    ("cluster-outage", cluster::outage),
    ("cluster-full-volume", cluster::full_volume),
    ("cluster-roll", cluster::roll),
    ("cluster-idle", cluster::idle),
    ("move-in", join::move_in),
    ("lease", lease::handover),
    ("scale-memory", cost::memory),
    ("scale-fleet", fleet::thousand),
    ("scale-schedules", schedules::thousand),
    ("scale-bucket", bucket::million),
    ("upkeep-certificates", upkeep::certificates),
    ("upkeep-nospace", upkeep::nospace),
    ("log-lag", log::lag),
    ("log-crowd", logs::crowd),
    ("history-fold", history::fold),
    ("history-1gb", history::large),
    ("history-day", history::day),
    ("backup-speed", backup::speed),
    ("backup-memory", backup::memory),
    ("backup-crowd", backup::crowd),
    ("restore-10mb", restore::small),
    ("restore-1gb", restore::large),
    ("recover-1gb", recover::large),
    ("scale-thirty", cost::thirty),
];

/// Prints each measurement beside its baseline from the same run.
#[derive(Parser)]
#[command(name = "e2e/run bench", bin_name = "e2e/run bench")]
struct Args {
    /// Run only the sections whose names contain this
    #[arg(default_value = "")]
    filter: String,
    /// How often each of the quicker timings is measured
    #[arg(long, default_value_t = 5, value_parser = clap::value_parser!(u16).range(1..))]
    repeats: u16,
}

fn main() -> ExitCode {
    let args = Args::parse();
    let chosen: Vec<_> = SECTIONS.iter().filter(|(name, _)| name.contains(&args.filter)).collect();
    if chosen.is_empty() {
        let names: Vec<_> = SECTIONS.iter().map(|(name, _)| *name).collect();
        eprintln!("error: no section's name contains {:?}; there are {}", args.filter, names.join(", "));
        return ExitCode::FAILURE;
    }
    let mut report = Report::begin(args.repeats.into());
    let mut failed = Vec::new();
    for (name, section) in chosen {
        eprintln!("measuring {name}");
        if catch_unwind(AssertUnwindSafe(|| section(&mut report))).is_err() {
            failed.push(*name);
        }
    }
    if failed.is_empty() {
        return ExitCode::SUCCESS;
    }
    eprintln!("error: these sections failed: {}", failed.join(", "));
    ExitCode::FAILURE
}
