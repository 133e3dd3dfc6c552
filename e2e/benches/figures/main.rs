//! Measures the operators on the testbed. Run with `e2e/run bench [FILTER]...`; `docs/benchmarks.md` has the method.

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
mod size;
mod upkeep;

use std::{
    panic::{AssertUnwindSafe, catch_unwind},
    process::ExitCode,
    time::Instant,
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
    ("backup", backup::all),
    ("restore-10mb", restore::small),
    ("restore-1gb", restore::large),
    ("recover-1gb", recover::large),
    ("size-8gb", size::eight_gb),
    ("scale-thirty", cost::thirty),
];

/// Prints each measurement beside its baseline from the same run.
#[derive(Parser)]
#[command(name = "e2e/run bench", bin_name = "e2e/run bench")]
struct Args {
    /// Run only the sections whose names contain one of these
    filters: Vec<String>,
    /// Leave out the sections whose names contain this; may be repeated
    #[arg(long, value_name = "FILTER")]
    skip: Vec<String>,
    /// How often each of the quicker timings is measured
    #[arg(long, default_value_t = 5, value_parser = clap::value_parser!(u16).range(1..))]
    repeats: u16,
}

fn main() -> ExitCode {
    let args = Args::parse();
    let names: Vec<_> = SECTIONS.iter().map(|(name, _)| *name).collect();
    let is_unknown = |word: &&String| !names.iter().any(|name| name.contains(*word));
    if let Some(word) = args.filters.iter().chain(&args.skip).find(is_unknown) {
        eprintln!("error: no section's name contains {word:?}; there are {}", names.join(", "));
        return ExitCode::FAILURE;
    }
    let has_any = |name: &str, words: &[String]| words.iter().any(|word| name.contains(word));
    let is_chosen = |name| (args.filters.is_empty() || has_any(name, &args.filters)) && !has_any(name, &args.skip);
    let mut report = Report::begin(args.repeats.into());
    let mut failed = Vec::new();
    for (name, section) in SECTIONS.iter().filter(|(name, _)| is_chosen(name)) {
        eprintln!("measuring {name}");
        let start = Instant::now();
        if catch_unwind(AssertUnwindSafe(|| section(&mut report))).is_err() {
            failed.push(*name);
        }
        eprintln!("{name} took {} s", start.elapsed().as_secs());
    }
    if failed.is_empty() {
        return ExitCode::SUCCESS;
    }
    eprintln!("error: these sections failed: {}", failed.join(", "));
    ExitCode::FAILURE
}
