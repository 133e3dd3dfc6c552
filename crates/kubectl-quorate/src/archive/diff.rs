//! `archive diff`.

use std::collections::BTreeSet;

use console::style;
use kube::ResourceExt;
use quorate_archive::Point;
use quorate_core::api::KeysMode;
use quorate_history::{Glob, State, show_key};
use serde::Serialize;

use super::{
    binary::{Field, key_argument},
    point::{Since, To},
    reader::{Reader, Reading, blocking, snapshot_error},
};
use crate::{
    connection::Connection,
    exit::{Code, Failure, Outcome},
    output::{Format, bytes, command, count, glob_argument, heading, or_dash, prefix_advice, table},
};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    reading: Reading,
    /// Only these keys. `*` stands for anything, `/` too
    #[arg(default_value = "*", value_parser = Glob::parse)]
    glob: Glob,
    #[command(flatten)]
    since: Since,
    #[command(flatten)]
    to: To,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
enum Kind {
    Added,
    Changed,
    Deleted,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Difference {
    change: Kind,
    #[serde(flatten)]
    field: Field,
    size_before: Option<usize>,
    size_after: Option<usize>,
    #[serde(skip)]
    key: Vec<u8>,
    #[serde(skip)]
    had_lease: bool,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Report {
    from_revision: i64,
    to_revision: i64,
    changes: Vec<Difference>,
}

pub async fn run(connection: &Connection, Args { reading, glob, since, to }: Args, format: Format) -> Outcome {
    let to = to.point();
    let from = since.point(to)?.ok_or_else(|| Failure::usage("give --from-time or --from-revision"))?;
    let (mut reader, advice) = (reading.open(connection).await?, prefix_advice(glob.as_str()));
    let wanted = |glob: Glob| move |key: &[u8]| glob.matches(key);
    let before = reader.load(Some(from), wanted(glob.clone())).await?;
    let after = reader.load(to, wanted(glob.clone())).await?;
    let (from_revision, to_revision) = (before.0.revision(), after.0.revision());
    let report = Report { from_revision, to_revision, changes: blocking(|| compare(before, after)).await? };
    format.print(&report, |report| match report.changes.is_empty() {
        true => format!("Nothing differs between the revisions {from_revision} and {to_revision}.{advice}"),
        false => render(report) + &undo(&reader, &reading, &glob, from, report),
    })?;
    Ok(Code::DONE)
}

/// A key that was written again with the same value and lease does not differ.
fn compare(mut before: (State, String), mut after: (State, String)) -> Outcome<Vec<Difference>> {
    let names: BTreeSet<_> = before.0.keys().chain(after.0.keys()).map(|(name, _)| name.to_vec()).collect();
    let mut differences = Vec::new();
    for key in names {
        let value =
            |(state, path): &mut (State, String)| state.value(&key).map_err(|error| snapshot_error(path)(error));
        let (old, new) = (before.0.key(&key), after.0.key(&key));
        let change = match (old, new) {
            (None, _) => Kind::Added,
            (_, None) => Kind::Deleted,
            (Some(old), Some(new)) if (old.size, old.lease) != (new.size, new.lease) => Kind::Changed,
            _ if value(&mut before)? != value(&mut after)? => Kind::Changed,
            _ => continue,
        };
        let [size_before, size_after] = [old, new].map(|key| key.map(|key| key.size));
        let had_lease = old.is_some_and(|old| old.lease != 0);
        differences.push(Difference { change, field: Field::key(&key), size_before, size_after, key, had_lease });
    }
    Ok(differences)
}

fn render(Report { from_revision, to_revision, changes }: &Report) -> String {
    let row = |difference: &Difference| {
        let word = match difference.change {
            Kind::Added => style("added").green(),
            Kind::Changed => style("changed").yellow(),
            Kind::Deleted => style("deleted").red(),
        };
        let [before, after] = [difference.size_before, difference.size_after].map(|size| or_dash(size.map(bytes)));
        format!("{word}\t{before}\t{after}\t{}", show_key(&difference.key))
    };
    let rows = table([heading(&["CHANGE", "BEFORE", "AFTER", "KEY"])].into_iter().chain(changes.iter().map(row)));
    let [added, changed, deleted] = [Kind::Added, Kind::Changed, Kind::Deleted]
        .map(|kind| changes.iter().filter(|difference| difference.change == kind).count());
    format!(
        "{rows}\nFrom revision {from_revision} to {to_revision}: {added} added, {changed} changed, {deleted} deleted.\n"
    )
}

/// The ways back, the one that loses least first.
fn undo(reader: &Reader, reading: &Reading, glob: &Glob, from: Point, report: &Report) -> String {
    // A revision may be in two histories, so a point that was given by time stays so.
    let (flag, point) = match from {
        Point::Time(time) => ("--to-time", time.to_string()),
        _ => ("--to-revision", report.from_revision.to_string()),
    };
    let backup = reader.place.backup.as_ref().filter(|backup| backup.object.spec.is_scheduled());
    let cluster = backup.and_then(|backup| Some((backup, &backup.object.spec.etcd_cluster.as_ref()?.name)));
    let mut text = String::new();
    // etcdctl takes a key only as it is, and no empty value from a pipe.
    let can_be_put = |difference: &&Difference| {
        difference.change == Kind::Deleted
            && difference.size_before > Some(0)
            && key_argument(&difference.key).as_bytes() == difference.key
    };
    if let Some(key) = report.changes.iter().find(can_be_put).map(|difference| key_argument(&difference.key)) {
        let etcdctl = cluster.map_or("etcdctl".to_owned(), |(backup, name)| {
            format!("{} {} --", command(["kubectl", "quorate", "etcdctl", name]), command(&backup.flags))
        });
        let (get, put) = (reader.command("get", &[&key, flag, &point]), command(["put", &key]));
        text += &format!("To put one key back, with no lease:\n  {get} | {etcdctl} {put}\n");
    }
    // `restore` cannot read behind delete markers.
    text + &match cluster.filter(|_| reader.place.deleted.is_none()) {
        Some((backup, name)) => {
            let (keys, mode) = (glob_argument(glob.as_str()), format!("{:?}", least_mode(&report.changes)));
            let restore =
                command(["kubectl", "quorate", "restore", name, "--keys", &keys, "--mode", &mode, flag, &point]);
            let from = backup.object.name_any();
            let secret = reading.decryption_secret().into_iter().flat_map(|secret| ["--decryption-secret", secret]);
            let history = reader.place.history.iter().flat_map(|history| ["--history", history]);
            let flags = command(
                ["--from", &from]
                    .into_iter()
                    .chain(history)
                    .chain(secret)
                    .chain(backup.flags.iter().map(String::as_str)),
            );
            let but = match report.changes.iter().filter(|difference| difference.had_lease).count() {
                0 => String::new(),
                leased => format!(", but for up to {} whose lease has ended", count(leased, "key")),
            };
            format!("To undo all of it while the cluster serves{but}:\n  {restore} {flags}")
        }
        None => {
            let download = reader.command("download", &["before.db", flag, &point]);
            format!("To get a snapshot of all keys as they were:\n  {download}")
        }
    }
}

/// The mode that undoes these differences, and touches the fewest other keys.
fn least_mode(changes: &[Difference]) -> KeysMode {
    match [Kind::Added, Kind::Changed].map(|kind| changes.iter().any(|difference| difference.change == kind)) {
        [true, _] => KeysMode::Exact,
        [_, true] => KeysMode::Overwrite,
        _ => KeysMode::Missing,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_undo_does_no_more_than_the_differences_need() {
        let difference = |&change: &Kind| Difference {
            change,
            field: Field::key(b"k"),
            size_before: None,
            size_after: None,
            key: Vec::new(),
            had_lease: false,
        };
        let mode = |kinds: &[Kind]| least_mode(&kinds.iter().map(difference).collect::<Vec<_>>());
        assert_eq!(mode(&[Kind::Deleted]), KeysMode::Missing);
        assert_eq!(mode(&[Kind::Deleted, Kind::Changed]), KeysMode::Overwrite);
        assert_eq!(mode(&[Kind::Changed, Kind::Added]), KeysMode::Exact);
    }
}
