//! `archive du`.

use std::{cmp::Reverse, collections::BTreeMap};

use indicatif::HumanCount;
use quorate_history::{Change, Error, Glob, show_key};
use serde::Serialize;

use super::{
    binary::{Field, folder},
    point::To,
    reader::{Reading, blocking, snapshot_error},
};
use crate::{
    connection::Connection,
    exit::{Code, Outcome},
    output::{Format, bytes, heading, table},
};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    reading: Reading,
    /// Only these keys. `*` stands for anything, `/` too
    #[arg(default_value = "*", value_parser = Glob::parse)]
    glob: Glob,
    /// How many parts of a key, between slashes, make a prefix
    #[arg(long, value_name = "N", default_value = "2")]
    depth: usize,
    #[command(flatten)]
    to: To,
}

/// Bytes are those of keys and values. History is what has been replaced or deleted, and the deletions.
#[derive(Clone, Copy, Default, Serialize)]
#[serde(rename_all = "camelCase")]
struct Usage {
    keys: u64,
    bytes: u64,
    history_changes: u64,
    history_bytes: u64,
}

#[derive(Serialize)]
struct Row {
    #[serde(flatten)]
    field: Field,
    #[serde(flatten)]
    usage: Usage,
    #[serde(skip)]
    prefix: Vec<u8>,
}

struct Tally {
    glob: Glob,
    depth: usize,
    prefixes: BTreeMap<Vec<u8>, Usage>,
}

impl Tally {
    /// Each change counts as history until it proves to be live.
    fn add(&mut self, Change { key, value, .. }: Change) {
        if self.glob.matches(key) {
            let usage = self.prefixes.entry(folder(key, self.depth).to_vec()).or_default();
            usage.history_changes += 1;
            usage.history_bytes += (key.len() + value.map_or(0, <[u8]>::len)) as u64;
        }
    }

    fn mark_live(&mut self, key: &[u8], value_size: usize) {
        let (usage, size) =
            (self.prefixes.entry(folder(key, self.depth).to_vec()).or_default(), key.len() + value_size);
        *usage = Usage {
            keys: usage.keys + 1,
            bytes: usage.bytes + size as u64,
            history_changes: usage.history_changes.saturating_sub(1),
            history_bytes: usage.history_bytes.saturating_sub(size as u64),
        };
    }
}

pub async fn run(connection: &Connection, Args { reading, glob, depth, to }: Args, format: Format) -> Outcome {
    let mut reader = reading.open(connection).await?;
    let chosen = reader.choose(to.point()).await?;
    let mut snapshot = reader.snapshot(&chosen.path, chosen.is_backup).await?;
    let (until, fail) = (chosen.revision.unwrap_or(i64::MAX), snapshot_error(&chosen.path));
    let mut tally = Tally { glob: glob.clone(), depth, prefixes: BTreeMap::new() };
    let (snapshot, mut tally) = blocking(move || {
        let visit = |revision, change: Change| {
            if revision <= until {
                tally.add(change);
            }
            Ok::<_, Error>(())
        };
        snapshot.for_each_change(visit).map_err(fail)?;
        Ok((snapshot, tally))
    })
    .await?;
    let state = reader.state((&chosen, snapshot), move |key| glob.matches(key), |change| tally.add(change)).await?;
    state.keys().for_each(|(name, key)| tally.mark_live(name, key.size));
    let rows = tally.prefixes.into_iter().map(|(prefix, usage)| Row { field: Field::prefix(&prefix), usage, prefix });
    let mut rows: Vec<_> = rows.collect();
    rows.sort_by_key(|row| Reverse(row.usage.bytes + row.usage.history_bytes));
    format.print(&rows, |rows| render(rows))?;
    Ok(Code::DONE)
}

fn render(rows: &[Row]) -> String {
    let line = |usage: Usage, name: &str| {
        let (keys, changes) = (HumanCount(usage.keys), HumanCount(usage.history_changes));
        format!("{keys}\t{}\t{changes}\t{}\t{name}", bytes(usage.bytes), bytes(usage.history_bytes))
    };
    let total = rows.iter().fold(Usage::default(), |sum, Row { usage, .. }| Usage {
        keys: sum.keys + usage.keys,
        bytes: sum.bytes + usage.bytes,
        history_changes: sum.history_changes + usage.history_changes,
        history_bytes: sum.history_bytes + usage.history_bytes,
    });
    let name = |row: &Row| if row.prefix.is_empty() { "(no prefix)".to_owned() } else { show_key(&row.prefix) };
    let head = heading(&["KEYS", "LIVE", "OLD CHANGES", "HISTORY", "PREFIX"]);
    let body = rows.iter().map(|row| line(row.usage, &name(row)));
    table([head].into_iter().chain(body).chain([line(total, "(total)")]))
}
