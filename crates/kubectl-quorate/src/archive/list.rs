//! `archive list`.

use console::style;
use quorate_archive::{History, Listed, Listing, Window};

use super::{source::Place, upkeep::Upkeep};
use crate::{
    exit::{Code, Failure, Outcome},
    output::{Format, bytes, heading, or_dash, plain, table},
};

#[derive(serde::Serialize)]
struct Shown {
    #[serde(flatten)]
    listing: Listing,
    #[serde(flatten)]
    upkeep: Upkeep,
}

pub async fn run(place: &Place, format: Format) -> Outcome {
    let mut listing = read(place).await?;
    let upkeep = Upkeep::read(place, &listing).await?;
    let paths = listing.snapshots.iter_mut().map(|snapshot| &mut snapshot.path);
    paths.chain(listing.windows.iter_mut().map(|window| &mut window.path)).for_each(|path| *path = place.url(path));
    format.print(&Shown { listing, upkeep }, |shown| render(&shown.listing) + &shown.upkeep.render())?;
    Ok(Code::DONE)
}

/// Fails if there is nothing.
pub async fn read(place: &Place) -> Outcome<Listing> {
    let listing = place.listing().await?;
    if listing.snapshots.is_empty() {
        let below = if place.is_folder() { place.schedules().await? } else { Vec::new() };
        let advice = match below.iter().map(|path| place.url(path)).collect::<Vec<_>>().join(", ") {
            none if none.is_empty() => {
                "Folders below it are not listed, and a folder's name must end in '/'".to_owned()
            }
            urls => format!("Below it, schedules have backups at {urls}"),
        };
        return Err(Failure::new(format!("no object starts with {}. {advice}", place.url(&place.path))));
    }
    Ok(listing)
}

fn render(listing: &Listing) -> String {
    let head = heading(&["TAKEN", "REVISION", "SIZE", "ETCD", "SCHEDULE", "SNAPSHOT", ""]);
    let mut text = table([head].into_iter().chain(listing.snapshots.iter().map(snapshot)));
    if !listing.windows.is_empty() {
        let head = heading(&["CHANGE LOG", "SCHEDULE", "FROM", "TO", ""]);
        let row = |window @ Window { path, schedule, from, to, checked, .. }: &Window| {
            let remark = match gap_after(window) {
                Some(gap) => style(format!("then {gap}")).red().to_string(),
                None if *checked => String::new(),
                None => style("not checked for gaps").dim().to_string(),
            };
            format!("{}\t{}\t{from}\t{to}\t{remark}", plain(path), plain(schedule))
        };
        text = format!("{text}\n{}", table([head].into_iter().chain(listing.windows.iter().map(row))));
    }
    if !listing.histories.is_empty() {
        let head = heading(&["HISTORY", "SCHEDULE", "CLUSTER", "FROM", "TO"]);
        let row = |History { id, schedule, cluster_id, from, to, .. }: &History| {
            format!("{}\t{}\t{}\t{from}\t{to}", plain(id), plain(schedule), plain(cluster_id))
        };
        text = format!("{text}\n{}", table([head].into_iter().chain(listing.histories.iter().map(row))));
    }
    text
}

pub fn gap_after(window: &Window) -> Option<String> {
    Some(match window.lacks.clone()?.into_inner() {
        (first, last) if first == last => format!("lacks revision {first}"),
        (first, last) => format!("lacks revisions {first} to {last}"),
    })
}

fn snapshot(listed: &Listed) -> String {
    let manifest = listed.manifest.as_ref();
    let remark = match manifest {
        _ if listed.missing => style("missing").red().to_string(),
        None => style("no manifest").dim().to_string(),
        Some(manifest) if manifest.origin.possibly_stale => style("possibly stale").yellow().to_string(),
        Some(_) => String::new(),
    };
    let cells = [
        or_dash(listed.time.map(|time| format!("{time:.0}"))),
        or_dash(listed.revision),
        or_dash(manifest.map(|manifest| bytes(manifest.size))),
        or_dash(manifest.map(|manifest| &manifest.origin.etcd_version)),
        or_dash(listed.schedule.as_ref()),
        plain(&listed.path),
        remark,
    ];
    cells.join("\t")
}
