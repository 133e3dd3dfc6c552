//! `archive log`.

use console::style;
use jiff::Timestamp;
use quorate_archive::{Listing, Moment, Point, Replay, Segment, Window};
use quorate_history::{self as history, Change, Glob, show_key};
use serde::Serialize;

use super::{
    binary::{Field, prefix_argument},
    list::gap_after,
    point::{Since, To, changes},
    reader::{Reader, Reading, blocking_without_spinner, snapshot_error},
    summary::{self, Stamp, Summary},
};
use crate::{
    connection::Connection,
    exit::{Code, Failure, Outcome},
    output::{self, Format, Progress, Rows, bytes, or_dash, plain},
    time,
};

/// A summary of a snapshot's history has about this many rows.
const ROWS: i64 = 40;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    reading: Reading,
    /// Only these keys. `*` stands for anything, `/` too
    #[arg(default_value = "*", value_parser = Glob::parse)]
    glob: Glob,
    /// Only deletions
    #[arg(long)]
    deletes: bool,
    /// One line for each minute, and where most keys were deleted
    #[arg(long)]
    summary: bool,
    #[command(flatten)]
    since: Since,
    #[command(flatten)]
    to: To,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Row {
    revision: i64,
    time: Option<Timestamp>,
    caught_up: bool,
    change: &'static str,
    #[serde(flatten)]
    key: Field,
    size: Option<usize>,
}

enum Sink {
    Rows(Rows),
    Summary(Summary),
}

/// Filters the changes, and prints or counts them.
struct Collector {
    glob: Glob,
    only_deletes: bool,
    from: Option<Point>,
    to: Option<Point>,
    sink: Sink,
    found: u64,
}

pub async fn run(connection: &Connection, args: Args, format: Format) -> Outcome {
    let to = args.to.point();
    let (from, advice) = (args.since.point(to)?, output::prefix_advice(args.glob.as_str()));
    let mut reader = args.reading.open(connection).await?;
    let sink = match args.summary {
        true => Sink::Summary(Summary::default()),
        false => Sink::Rows(Rows::new(format, line(["TIME", "REVISION", "CHANGE", "SIZE", "KEY"]))),
    };
    let mut collector = Collector { glob: args.glob, only_deletes: args.deletes, from, to, sink, found: 0 };
    let mut gaps = Vec::new();
    match reader.is_lone().await? {
        true => collector = read_snapshot(&mut reader, collector).await?,
        false => gaps = read_schedule(&reader, &mut collector).await?,
    }
    match collector.sink {
        Sink::Rows(rows) => rows.finish()?,
        Sink::Summary(_) if collector.found == 0 && format == Format::Text => {}
        Sink::Summary(summary) => {
            format.print(&summary.finish(), |rows| summary::render(rows) + &next_steps(&reader, rows))?;
        }
    }
    if collector.found == 0 {
        output::say(format!("No change matches.{advice}"));
    }
    gaps.iter().for_each(|gap| output::warn(gap));
    Ok(Code::DONE)
}

fn next_steps(reader: &Reader, rows: &[summary::Row]) -> String {
    let Some(row) = summary::worst(rows).map(|index| &rows[index]) else { return String::new() };
    let revision = row.revision_before.unwrap_or_default().to_string();
    let keys = reader.command("keys", &[&prefix_argument(&row.prefix), "--to-revision", &revision]);
    let download = reader.command("download", &["before.db", "--to-revision", &revision]);
    format!("To see what was there, and to get a snapshot of that moment:\n  {keys}\n  {download}")
}

async fn read_snapshot(reader: &mut Reader, mut collector: Collector) -> Outcome<Collector> {
    if matches!(collector.from, Some(Point::Time(_))) {
        return Err(Failure::usage("a snapshot holds no times: use --from-revision, or name a schedule's path"));
    }
    let chosen = reader.choose_in_lone(collector.to).await?;
    let mut snapshot = reader.snapshot(&chosen.path, chosen.is_backup).await?;
    let (oldest, newest, fail) = (snapshot.oldest_revision(), snapshot.revision(), snapshot_error(&chosen.path));
    for point in [collector.from, collector.to] {
        if let Some(Point::Revision(wanted)) = point
            && !(oldest..=newest).contains(&wanted)
        {
            return Err(fail(history::Error::NoSuchRevision { wanted, oldest, newest }));
        }
    }
    output::say(format!("{} holds the changes after revision {oldest}, up to {newest}.", plain(&chosen.path)));
    if let Sink::Summary(summary) = &mut collector.sink {
        let first = if let Some(Point::Revision(from)) = collector.from { from } else { oldest };
        summary.span = (chosen.revision.unwrap_or(newest) - first) / ROWS;
    }
    blocking_without_spinner(move || {
        let visit = |revision, change: Change| match revision > oldest {
            true => collector.add(Stamp { revision, time: None, is_caught_up: false }, change).map_err(Stop::Output),
            false => Ok(()),
        };
        match snapshot.for_each_change(visit) {
            Ok(()) => Ok(collector),
            Err(Stop::Output(failure)) => Err(failure),
            Err(Stop::Snapshot(error)) => Err(fail(error)),
        }
    })
    .await
}

enum Stop {
    Output(Failure),
    Snapshot(history::Error),
}

impl From<history::Error> for Stop {
    fn from(error: history::Error) -> Self {
        Self::Snapshot(error)
    }
}

/// Reads every range of the log, since an accident may have ended one. Returns what lies between them.
async fn read_schedule(reader: &Reader, collector: &mut Collector) -> Outcome<Vec<String>> {
    let mut listing = reader.place.listing().await?;
    listing.windows.retain(|window| window.path.trim_start_matches("./") == reader.place.path.trim_start_matches("./"));
    listing.windows.sort_by_key(|window| window.from.time);
    if listing.windows.is_empty() {
        let advice = listing.snapshots.last().map(|newest| {
            format!(". A snapshot holds its own history: name one, such as {}", reader.place.url(&newest.path))
        });
        let path = &reader.place.path;
        return Err(Failure::new(format!("there is no change log at {path:?}{}", advice.unwrap_or_default())));
    }
    let (mut gaps, mut previous) = (Vec::new(), None::<&Window>);
    for window in &listing.windows {
        let mut after = start(window, &listing, collector.from);
        if let Some(Window { to: end, schedule, .. }) = previous {
            if *schedule == window.schedule && end.time >= window.from.time {
                after = after.max(end.revision);
            } else if end.revision != window.from.revision && collector.overlaps(*end, window.from) {
                let (end, start) = (show(*end), show(window.from));
                gaps.push(format!("no change log leads from {end} to {start}. `archive diff` compares the two"));
            }
        }
        previous = Some(window);
        if collector.overlaps(window.from, window.to) {
            let schedule = plain(&window.schedule);
            output::say(format!("The log of {schedule} runs from {} to {}.", show(window.from), show(window.to)));
            collector.follow(reader, &window.replay(), after).await?;
            gaps.extend(gap_after(window).map(|gap| format!("the log of {schedule} {gap}")));
        }
    }
    if !listing.windows.iter().any(|window| collector.overlaps(window.from, window.to)) {
        let ranges = listing.windows.iter().map(|window| format!("from {} to {}", show(window.from), show(window.to)));
        let ranges = ranges.collect::<Vec<_>>().join(", and ");
        gaps.push(format!("the change log has nothing in that range. It runs {ranges}"));
    }
    Ok(gaps)
}

/// The revision after which to read. Segments are named by revision, so for a time the snapshots show where to begin.
fn start(window: &Window, listing: &Listing, from: Option<Point>) -> i64 {
    let later = match from {
        Some(Point::Revision(revision)) => Some(revision),
        Some(Point::Time(time)) => {
            let own = listing.snapshots.iter().filter(|listed| listed.schedule.as_ref() == Some(&window.schedule));
            let moments = own.filter_map(|listed| listed.manifest.as_ref()?.origin.at_most);
            let within = moments.filter(|at| (window.from.time..=time.min(window.to.time)).contains(&at.time));
            within.map(|at| at.revision).filter(|&revision| revision <= window.to.revision).max()
        }
        _ => None,
    };
    later.unwrap_or(0).max(window.from.revision)
}

fn show(moment: Moment) -> String {
    format!("revision {} at {}", moment.revision, time::show(moment.time))
}

fn line([time, revision, change, size, key]: [&str; 5]) -> String {
    format!("{time:<28}  {revision:>10}  {change:<6}  {size:>11}  {key}")
}

/// Whether a revision, or its time if that is known, is after the point.
fn is_after(revision: i64, time: Option<Timestamp>, point: Point) -> bool {
    match point {
        Point::Revision(point) => revision > point,
        Point::Time(point) => time.is_some_and(|time| time > point),
        Point::Latest => false,
    }
}

impl Collector {
    /// Whether some of what lies after `start`, up to `end`, may have been asked for.
    fn overlaps(&self, start: Moment, end: Moment) -> bool {
        self.from.is_none_or(|from| is_after(end.revision, Some(end.time), from))
            && self.to.is_none_or(|to| !is_after(start.revision.saturating_add(1), Some(start.time), to))
    }

    async fn follow(&mut self, reader: &Reader, replay: &Replay, after: i64) -> Outcome<()> {
        let bar = Progress::new();
        if matches!(self.sink, Sink::Rows(_)) && console::user_attended() {
            bar.hide();
        }
        let visit = |segment: &Segment| {
            for revision in &segment.revisions {
                let (time, is_caught_up) = (Some(revision.moment().time), revision.is_caught_up);
                if self.to.is_some_and(|to| is_after(revision.number, time, to)) {
                    return Ok(false);
                }
                let stamp = Stamp { revision: revision.number, time, is_caught_up };
                changes(revision).try_for_each(|change| self.add(stamp, change))?;
            }
            Ok(true)
        };
        reader.segments((replay, after), &bar, visit).await
    }

    fn add(&mut self, stamp: Stamp, change: Change) -> Outcome<()> {
        let Stamp { revision, time, is_caught_up } = stamp;
        let is_wanted = self.from.is_none_or(|from| is_after(revision, time, from))
            && self.to.is_none_or(|to| !is_after(revision, time, to))
            && !(self.only_deletes && change.value.is_some())
            && self.glob.matches(change.key);
        self.found += u64::from(is_wanted);
        match &mut self.sink {
            _ if !is_wanted => {}
            Sink::Summary(summary) => summary.add(stamp, change),
            Sink::Rows(rows) => {
                let (size, key) = (change.value.map(<[u8]>::len), Field::key(change.key));
                let word = if size.is_some() { "put" } else { "delete" };
                rows.push(&Row { revision, time, caught_up: is_caught_up, change: word, key, size }, || {
                    let when =
                        time.map(|time| format!("{}{}", if is_caught_up { "by " } else { "" }, time::show(time)));
                    let word = if size.is_some() { word.to_owned() } else { style(word).red().to_string() };
                    let size = or_dash(size.map(bytes));
                    line([&or_dash(when), &revision.to_string(), &word, &size, &show_key(change.key)])
                })?;
            }
        }
        Ok(())
    }
}
