//! `archive log --summary`: the changes by minute, and where most keys went.

use std::{collections::BTreeMap, mem};

use console::style;
use indicatif::HumanCount;
use jiff::Timestamp;
use quorate_history::{Change, show_key};
use serde::Serialize;

use super::binary::{Field, folder};
use crate::{
    output::{count, heading, table},
    time,
};

const DEEPEST: usize = 8;
const BAR: u64 = 12;

/// Where a change is in the history.
#[derive(Clone, Copy)]
pub struct Stamp {
    pub revision: i64,
    /// A snapshot holds no times.
    pub time: Option<Timestamp>,
    /// It was read after an outage, and may be much older than `time`.
    pub is_caught_up: bool,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Row {
    minute: Option<Timestamp>,
    caught_up: bool,
    first_revision: i64,
    last_revision: i64,
    puts: u64,
    deletes: u64,
    /// Where most of the deletes are or, if there are none, most of the puts.
    #[serde(flatten)]
    field: Field,
    deletes_under_prefix: u64,
    /// The last revision before those began.
    pub revision_before: Option<i64>,
    #[serde(skip)]
    pub prefix: Vec<u8>,
}

/// For each folder, the number of changes in each revision.
type Folders = BTreeMap<Vec<u8>, Vec<(i64, u64)>>;

#[derive(Default)]
pub struct Summary {
    /// How many revisions make a row, where there are no times.
    pub span: i64,
    rows: Vec<Row>,
    /// The first and the last change of the row that is being counted.
    open: Option<(Stamp, Stamp)>,
    puts: Folders,
    deletes: Folders,
}

impl Summary {
    pub fn add(&mut self, stamp: Stamp, change: Change) {
        let slot = |stamp: Stamp| match stamp.time {
            Some(time) => (true, stamp.is_caught_up, time.as_second().div_euclid(60)),
            None => (false, false, stamp.revision / self.span.max(1)),
        };
        if self.open.is_some_and(|(_, last)| slot(last) != slot(stamp) || last.revision > stamp.revision) {
            self.close();
        }
        self.open = Some((self.open.map_or(stamp, |(first, _)| first), stamp));
        let folders = if change.value.is_some() { &mut self.puts } else { &mut self.deletes };
        let counts = folders.entry(folder(change.key, DEEPEST).to_vec()).or_default();
        match counts.last_mut() {
            // Only the deletes are needed by revision.
            Some((revision, count)) if *revision == stamp.revision || change.value.is_some() => *count += 1,
            _ => counts.push((stamp.revision, 1)),
        }
    }

    pub fn finish(mut self) -> Vec<Row> {
        self.close();
        self.rows
    }

    fn close(&mut self) {
        let Some((first, last)) = self.open.take() else { return };
        let (puts, deletes) = (mem::take(&mut self.puts), mem::take(&mut self.deletes));
        let prefix = main_prefix(if deletes.is_empty() { &puts } else { &deletes });
        let mut by_revision = BTreeMap::<_, u64>::new();
        for (revision, count) in deletes.iter().filter(|(name, _)| name.starts_with(&prefix)).flat_map(|(_, all)| all) {
            *by_revision.entry(*revision).or_default() += count;
        }
        // If the minute has a range delete, earlier deletes of single keys are not taken as its start.
        let largest = by_revision.values().copied().max().unwrap_or(0);
        let began = by_revision.iter().find(|(_, count)| **count * 100 >= largest && (**count > 1 || largest < 10));
        self.rows.push(Row {
            minute: first.time.and_then(|time| Timestamp::from_second(time.as_second().div_euclid(60) * 60).ok()),
            caught_up: first.is_caught_up,
            first_revision: first.revision,
            last_revision: last.revision,
            puts: puts.values().map(|counts| total(counts)).sum(),
            deletes: deletes.values().map(|counts| total(counts)).sum(),
            field: Field::prefix(&prefix),
            deletes_under_prefix: by_revision.values().sum(),
            revision_before: began.map(|(revision, _)| revision - 1),
            prefix,
        });
    }
}

fn total(counts: &[(i64, u64)]) -> u64 {
    counts.iter().map(|(_, count)| count).sum()
}

/// The longest prefix with nine tenths of the changes.
fn main_prefix(folders: &Folders) -> Vec<u8> {
    let mut sums = BTreeMap::<_, u64>::new();
    for (name, counts) in folders {
        let mut prefixes: Vec<_> = (0..=DEEPEST).map(|depth| folder(name, depth)).collect();
        prefixes.dedup();
        let count = total(counts);
        prefixes.into_iter().for_each(|prefix| *sums.entry(prefix).or_default() += count);
    }
    let all: u64 = folders.values().map(|counts| total(counts)).sum();
    let most = sums.into_iter().filter(|(_, sum)| sum * 10 >= all * 9).map(|(prefix, _)| prefix);
    most.max_by_key(|prefix| prefix.len()).unwrap_or_default().to_vec()
}

impl Row {
    fn when(&self) -> String {
        let by = if self.caught_up { "by " } else { "" };
        self.minute.map_or("-".to_owned(), |minute| format!("{by}{}", time::show_minute(minute)))
    }
}

/// The row with the most deletes, if any has one.
pub fn worst(rows: &[Row]) -> Option<usize> {
    (0..rows.len()).filter(|&index| rows[index].deletes > 0).max_by_key(|&index| rows[index].deletes)
}

pub fn render(rows: &[Row]) -> String {
    let most = worst(rows).map_or(1, |index| rows[index].deletes);
    let line = |row: &Row| {
        let bar = style("#".repeat((row.deletes * BAR / most) as usize)).red();
        let Row { first_revision: first, last_revision: last, .. } = row;
        let (puts, deletes) = (HumanCount(row.puts), HumanCount(row.deletes));
        format!("{}\t{first}-{last}\t{puts}\t{deletes} {bar}\t{}", row.when(), show_key(&row.prefix))
    };
    let head = heading(&["MINUTE", "REVISIONS", "PUTS", "DELETES", "MOSTLY UNDER"]);
    let text = table([head].into_iter().chain(rows.iter().map(line)));
    let Some(index) = worst(rows) else { return text };
    let row = &rows[index];
    let under = if row.prefix.is_empty() { String::new() } else { format!(" under {}", show_key(&row.prefix)) };
    let when = row.minute.map(|_| format!(", {}{}", if row.caught_up { "" } else { "at " }, row.when()));
    let (keys, before) = (count(row.deletes_under_prefix, "key"), row.revision_before.unwrap_or_default());
    let verdict = format!("Most deletes: {keys}{under}{}, after revision {before}.", when.unwrap_or_default());
    let earlier = rows[..index].last().filter(|earlier| earlier.prefix.starts_with(&row.prefix));
    let earlier = earlier.and_then(|earlier| Some((earlier.deletes_under_prefix, earlier.revision_before?)));
    let caution = earlier.map(|(deletes, revision)| {
        format!(
            " It may have begun earlier: the row before has {} there, after revision {revision}.",
            count(deletes, "delete")
        )
    });
    format!("{text}\n{}{}\n", style(verdict).bold(), caution.unwrap_or_default())
}

#[cfg(test)]
mod tests {
    use quorate_history::testing::{delete, put};

    use super::*;

    /// Each revision is its second, and the keys that it deletes.
    fn summary(revisions: &[(i64, Vec<String>)]) -> Vec<Row> {
        let mut summary = Summary::default();
        for (revision, (second, keys)) in (10..).zip(revisions) {
            let stamp = Stamp { revision, time: Timestamp::from_second(*second).ok(), is_caught_up: false };
            summary.add(stamp, put("/busy/k", ""));
            keys.iter().for_each(|key| summary.add(stamp, delete(key)));
        }
        summary.finish()
    }

    fn keys(prefix: &str, count: usize) -> Vec<String> {
        (0..count).map(|number| format!("{prefix}{number}/k")).collect()
    }

    #[test]
    fn routine_deletes_hide_neither_the_prefix_nor_the_revision() {
        let rows = summary(&[
            (0, vec![]),
            (60, keys("/locks/", 5)),
            (61, keys("/app/users/", 1)),
            (62, keys("/app/users/", 1999)),
            (63, keys("/app/users/", 2000)),
            (120, keys("/locks/", 5)),
        ]);
        let text = console::strip_ansi_codes(&render(&rows)).into_owned();
        assert_eq!((rows.len(), &rows[0].prefix[..], rows[1].deletes), (3, &b"/busy/"[..], 4005));
        assert!(text.contains("Most deletes: 4,000 keys under /app/users/, at "), "{text}");
        assert!(text.ends_with("after revision 12.\n"), "{text}");
    }

    #[test]
    fn a_loop_of_deletes_that_began_in_the_minute_before_is_pointed_out() {
        let rows = summary(&(58..70).map(|second| (second, keys("/app/", 1))).collect::<Vec<_>>());
        assert!(render(&rows).contains("the row before has 2 deletes there, after revision 9."));
    }
}
