//! Lists the snapshots and restorable windows in a folder of a bucket.

use std::{
    collections::{BTreeSet, HashMap},
    ops::RangeInclusive,
};

use futures::{StreamExt, TryStreamExt};
use jiff::Timestamp;
use serde::Serialize;

use super::{
    entry::Entry,
    histories::{self, History},
    index::MOST_BACKUPS,
};
use crate::{
    Access, Archive, Chain, Error, Manifest, Moment, Provider, Replay,
    location::Location,
    log::Runs,
    names::{self, ONE_SHOT_KIT, ONE_SHOT_MANIFEST},
    store::Store,
};

/// The objects of one folder whose keys share a prefix.
pub struct Prefix {
    pub(crate) store: Store,
    pub(crate) key: String,
}

#[derive(Debug, Default, Serialize)]
pub struct Listing {
    /// Oldest first, after those of unknown age.
    pub snapshots: Vec<Listed>,
    pub windows: Vec<Window>,
    pub histories: Vec<History>,
}

/// A backup, or an object that may be one.
#[derive(Debug, Default, Serialize)]
pub struct Listed {
    /// `<bucket>/<key>`.
    pub path: String,
    pub revision: Option<i64>,
    pub time: Option<Timestamp>,
    /// The `<namespace>/<name>` of the schedule that wrote it.
    pub schedule: Option<String>,
    /// The ID of its [`History`].
    pub history: Option<String>,
    pub manifest: Option<Manifest>,
    /// Whether only its manifest is left.
    pub missing: bool,
}

/// A range of a schedule's change log that has a snapshot to start from. The content of its segments is not checked.
#[derive(Debug, Serialize)]
pub struct Window {
    /// The schedule's `<bucket>/<key>`.
    pub path: String,
    pub schedule: String,
    /// The ID of its [`History`].
    pub history: String,
    pub from: Moment,
    pub to: Moment,
    /// The revisions that are missing after `to`, if its chain goes on beyond them.
    pub lacks: Option<RangeInclusive<i64>>,
    /// False if its chain has too many segments that are not merged to look for gaps between them.
    pub checked: bool,
    /// Its chain's folder.
    #[serde(skip)]
    folder: String,
}

impl Window {
    /// The argument with which [`Archive::changes`] reads this window.
    pub fn replay(&self) -> Replay {
        let (folder, base) = (self.folder.clone(), self.from.revision);
        Replay { folder, revision: self.to.revision, time: None, base_at_least: base, base_at_most: Some(base) }
    }
}

impl Prefix {
    /// `path` is a bucket, alone or with the start of a key. Sends no request.
    pub fn open(provider: &Provider, path: &str, access: &Access) -> Result<Self, Error> {
        let (bucket, key) = path.split_once('/').unwrap_or((path, ""));
        let checked = Location::parse(&format!("{bucket}/{}", if key.is_empty() { "*" } else { key }))?;
        Ok(Self { store: Store::open(provider, &checked.bucket, access)?, key: key.to_owned() })
    }

    #[cfg(test)]
    pub(crate) fn over(store: Store, key: &str) -> Self {
        Self { store, key: key.to_owned() }
    }

    /// As [`Archive::local`].
    pub fn local(path: &str) -> Result<Self, Error> {
        Archive::local(path).map(|archive| Self { store: archive.store, key: archive.location.key })
    }

    pub(crate) fn key_of<'a>(&self, listed: &'a Listed) -> &'a str {
        listed.path.strip_prefix(&self.store.show("")).unwrap_or(&listed.path)
    }

    /// The key of the schedule that wrote it, and its `<namespace>/<name>`.
    pub(crate) fn schedule_of<'a>(&self, listed: &'a Listed) -> Option<(&'a str, &'a str)> {
        Some((names::parse_snapshot(self.key_of(listed))?.0, listed.schedule.as_deref()?))
    }

    /// As [`Archive::including_deleted`].
    pub fn including_deleted(self, before: Option<Timestamp>) -> Result<Self, Error> {
        Ok(Self { store: self.store.including_deleted(before)?, ..self })
    }

    /// Whether no key, at any depth, starts with it.
    pub async fn is_empty(&self) -> Result<bool, Error> {
        Ok(!self.store.has_any(&self.key).await?)
    }

    /// An object whose manifest is damaged or archived is listed as one that has none.
    pub async fn list(&self) -> Result<Listing, Error> {
        let objects = self.store.beside(&self.key).take(MOST_BACKUPS + 1);
        let mut keys: Vec<_> = objects.map_ok(|object| object.key).try_collect().await?;
        if keys.len() > MOST_BACKUPS {
            return Err(Error::TooMany { path: self.store.show(&self.key), what: "objects", limit: MOST_BACKUPS });
        }
        keys.sort();
        let is_kit =
            |key: &str| key.strip_suffix(ONE_SHOT_KIT).is_some_and(|of| keys.binary_search(&of.to_owned()).is_ok());
        let mut unlisted: BTreeSet<_> =
            keys.iter().filter(|key| !key.ends_with(ONE_SHOT_MANIFEST) && !is_kit(key)).cloned().collect();
        let named = keys.iter().filter_map(|key| Some(names::parse_snapshot(key)?.0));
        let mut listing = Listing::default();
        for schedule in named.chain([self.key.as_str()]).collect::<BTreeSet<_>>() {
            let location = Location { bucket: String::new(), key: schedule.to_owned() };
            let archive = Archive { store: self.store.clone(), location };
            let entries = archive.entries().await?;
            let (ids, mut histories) = (histories::ids(&entries), histories::of(&entries));
            let (mut present, mut present_ids) = (Vec::new(), Vec::new());
            for (entry, id) in entries.into_iter().zip(ids) {
                let key = names::snapshot(schedule, &entry.manifest.origin);
                if !key.starts_with(&self.key) {
                    continue;
                }
                let history = Some(id.clone());
                let (missing, schedule) = (!unlisted.remove(&key), Some(entry.owner.clone()));
                listing.snapshots.push(Listed {
                    schedule,
                    missing,
                    history,
                    ..self.listed(&key, Some(entry.manifest.clone()))
                });
                present.extend((!missing).then_some(entry));
                present_ids.extend((!missing).then_some(id));
            }
            let windows = archive.windows(&present, &present_ids).await?;
            histories.retain(|history| present_ids.contains(&history.id));
            for history in &mut histories {
                let own =
                    windows.iter().filter(|window| window.history == history.id && window.schedule == history.schedule);
                history.to = own
                    .map(|window| window.to)
                    .chain([history.to])
                    .max_by_key(|to| (to.revision, to.time))
                    .unwrap_or(history.to);
            }
            listing.histories.extend(histories);
            listing.windows.extend(windows);
        }
        for key in unlisted {
            let beside = format!("{key}{ONE_SHOT_MANIFEST}");
            let manifest = match keys.binary_search(&beside) {
                Ok(_) => match Manifest::read(&self.store, &beside).await {
                    Err(Error::Manifest { .. } | Error::Archived { .. }) => None,
                    other => other?,
                },
                Err(_) => None,
            };
            listing.snapshots.push(self.listed(&key, manifest));
        }
        listing.snapshots.sort_by_key(|snapshot| snapshot.time);
        Ok(listing)
    }

    fn listed(&self, key: &str, manifest: Option<Manifest>) -> Listed {
        let recorded = manifest
            .as_ref()
            .map(|Manifest { origin, .. }| Moment { revision: origin.revision, time: origin.started_at });
        let at = recorded.or_else(|| Some(names::parse_snapshot(key)?.1));
        let (revision, time) = at.map(|at| (at.revision, at.time)).unzip();
        Listed { path: self.store.show(key), revision, time, manifest, ..Listed::default() }
    }
}

impl Archive {
    async fn windows(&self, entries: &[Entry], ids: &[String]) -> Result<Vec<Window>, Error> {
        let mut chains = HashMap::new();
        for folder in entries.iter().filter_map(|entry| self.chain_folder(entry)).collect::<BTreeSet<_>>() {
            let runs = match Chain::new(self.store.clone(), folder.clone()).runs().await {
                Err(Error::Archived { .. }) => Runs::default(),
                runs => runs?,
            };
            chains.insert(folder, runs);
        }
        let mut windows = Vec::<Window>::new();
        for (entry, id) in entries.iter().zip(ids) {
            let (origin, Some(folder)) = (&entry.manifest.origin, self.chain_folder(entry)) else { continue };
            let Runs { extents, is_checked } = &chains[&folder];
            let (begun, later) = extents.split_at(extents.partition_point(|(first, _)| first - 1 <= origin.revision));
            let extent = HashMap::from([(folder.clone(), begun.last().copied())]);
            let Some((from, to)) = origin.at_most.zip(self.log_end(entry, entries, &extent)) else { continue };
            // Before the first run, retention has trimmed the chain.
            let lacks = later.first().filter(|_| !begun.is_empty()).map(|(first, _)| to.revision + 1..=first - 1);
            match windows.iter_mut().rfind(|earlier| earlier.folder == folder && from.revision <= earlier.to.revision) {
                Some(earlier) if earlier.to.revision <= to.revision => (earlier.to, earlier.lacks) = (to, lacks),
                Some(_) => {}
                None => {
                    let (path, schedule, history) = (self.path(), entry.owner.clone(), id.clone());
                    windows.push(Window { path, schedule, history, from, to, lacks, checked: *is_checked, folder });
                }
            }
        }
        windows.retain(|window| window.from != window.to || window.lacks.is_some());
        Ok(windows)
    }
}
