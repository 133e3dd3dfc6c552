//! The part of `archive list` about pins and keys.

use std::collections::BTreeMap;

use jiff::Timestamp;
use quorate_archive::{KeyUse, Listing};
use serde::Serialize;

use super::source::Place;
use crate::{
    exit::Outcome,
    output::{Progress, heading, or_dash, plain, table},
};

#[derive(Serialize)]
pub struct Upkeep {
    /// Until when, by the snapshot's path.
    pins: BTreeMap<String, Timestamp>,
    keys: Vec<KeyUse>,
}

impl Upkeep {
    pub async fn read(place: &Place, listing: &Listing) -> Outcome<Self> {
        let (_spinner, prefix) = (Progress::new(), place.prefix()?);
        let pins = prefix.pins(&listing.snapshots).await?.into_iter().map(|(path, until)| (place.url(&path), until));
        Ok(Self { pins: pins.collect(), keys: prefix.keys_needed(&listing.snapshots).await? })
    }

    pub fn render(&self) -> String {
        let pins = self.pins.iter().map(|(path, until)| format!("{until:.0}\t{}", plain(path)));
        let keys = self.keys.iter().map(|found| {
            let ids = found
                .recipients
                .as_ref()
                .map_or("not recorded".to_owned(), |ids| format!("...{}", ids.join(" or ...")));
            let newest = or_dash(found.newest_snapshot.map(|time| format!("{time:.0}")));
            format!("{}\t{}\t{newest}\t{}", plain(&ids), found.snapshots, if found.change_log { "yes" } else { "no" })
        });
        section(&["PINNED UNTIL", "SNAPSHOT"], pins)
            + &section(&["KEY NEEDED", "SNAPSHOTS", "NEWEST", "CHANGE LOG"], keys)
            + "\nIf the cluster has recovery.recipients, its kits' Secrets need one of those keys, which are not listed.\n"
    }
}

fn section(head: &[&str], rows: impl ExactSizeIterator<Item = String>) -> String {
    if rows.len() == 0 { String::new() } else { format!("\n{}", table([heading(head)].into_iter().chain(rows))) }
}
