//! Checks each write against the promises, with its own account of what the store holds.
//!
//! - `slots`: every slot has exactly one backup.
//! - `log`: the change log has no gap that status did not report.
//! - `retention`: nothing is deleted that a point in the window, or the count, needs.

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::RangeInclusive,
    time::Duration,
};

use jiff::Timestamp;
use quorate_archive::Manifest;
use quorate_core::api::{Condition, EtcdBackupStatus};
use serde_json::Value;

use crate::clock;

pub const INTERVAL: i64 = 60;
pub const MAX_BACKUPS: usize = 2;
pub const WINDOW: u64 = 100;

/// When each revision was committed.
type Commits = BTreeMap<i64, Timestamp>;

#[derive(Default)]
pub struct Promises {
    pub broken: Vec<String>,
    pub faults: Vec<Timestamp>,
    pub outages: Vec<(Timestamp, Timestamp)>,
    /// The keys that a process wrote after it had lost the lease.
    pub written_late: BTreeSet<String>,

    manifests: BTreeMap<String, Manifest>,
    snapshots: BTreeSet<String>,
    /// The first and the last revision of each segment, by chain.
    segments: BTreeMap<String, BTreeMap<i64, i64>>,

    /// The chain, and the first and the last revision, of each merged object by its key.
    merged: BTreeMap<String, (String, i64, i64)>,

    /// The first backup that each slot ever had.
    slots: BTreeMap<Timestamp, Manifest>,
    /// The revisions that were restorable until retention took them.
    expired: BTreeSet<i64>,
    /// The first point that status ever named, and the revisions on both sides of each gap that it named.
    first_point: Option<i64>,
    last_point: i64,
    reported_gaps: BTreeSet<(i64, i64)>,
}

fn segment_key(key: &str) -> Option<(&str, i64)> {
    let (folder, first) = key.strip_suffix(".seg")?.rsplit_once('/')?;
    Some((folder.rsplit_once('/')?.1, first.parse().ok()?))
}

fn merged_key(key: &str) -> Option<(String, i64, i64)> {
    let (folder, name) = key.split_once("/merged/")?;
    let mut numbers = name.split('-').map(|number| number.parse().unwrap());
    let (last, first) = (numbers.next()?, numbers.next()?);
    Some((folder.rsplit_once('/')?.1.to_owned(), first, last))
}

fn covers(ranges: &[RangeInclusive<i64>], revision: i64) -> bool {
    ranges.iter().any(|range| range.contains(&revision))
}

/// Whether `revision` was etcd's latest at some time inside the window.
fn is_in_window(revision: i64, commits: &Commits) -> bool {
    // A requested backup's slot, from which the window is measured, can be a second or two ahead of the clock.
    let start = clock::now() - Duration::from_secs(WINDOW - 2);
    commits.range(revision + 1..).next().is_none_or(|(_, replaced)| *replaced > start)
}

impl Promises {
    fn check(&mut self, holds: bool, problem: impl FnOnce() -> String) {
        if !holds {
            self.broken.push(format!("{} at {}", problem(), clock::now()));
        }
    }

    fn backups(&self) -> impl Iterator<Item = &Manifest> {
        self.manifests.values().filter(|manifest| self.snapshots.contains(&manifest.object))
    }

    /// The revisions that a snapshot and an unbroken run of segments lead to.
    fn restorable(&self) -> Vec<RangeInclusive<i64>> {
        let range = |manifest: &Manifest| {
            let (origin, mut end) = (&manifest.origin, manifest.origin.revision);
            let chain = origin.chain.as_ref()?;
            let loose = self.segments.get(chain).into_iter().flatten().map(|(&first, &last)| (first, last));
            let merged = self.merged.values().filter(|(of, ..)| of == chain).map(|&(_, first, last)| (first, last));
            for (first, last) in loose.chain(merged).collect::<BTreeSet<_>>() {
                if first <= end + 1 {
                    end = end.max(last);
                }
            }
            Some(origin.at_most?.revision..=end)
        };
        self.backups().filter_map(range).filter(|range| !range.is_empty()).collect()
    }

    pub fn sample_points(&self) -> BTreeSet<i64> {
        self.restorable().iter().flat_map(|range| [*range.start(), *range.end()]).collect()
    }

    pub fn stored(&mut self, key: &str, content: &[u8]) {
        if let Some((chain, first)) = segment_key(key) {
            let header: Value = serde_json::from_slice(content.split(|byte| *byte == b'\n').next().unwrap()).unwrap();
            let last = header["last"]["revision"].as_i64().unwrap();
            let segments = self.segments.entry(chain.to_owned()).or_default();
            let is_new = !segments.contains_key(&first);
            // A deposed process can write where retention has trimmed. Restores ignore such a segment.
            if segments.range(first..).next().is_none() {
                segments.insert(first, last);
            }
            self.check(is_new, || format!("log: {key} was replaced"));
        } else if let Some(merged) = merged_key(key) {
            self.merged.insert(key.to_owned(), merged);
        } else if key.starts_with("db.manifests/") {
            let manifest: Manifest = serde_json::from_slice(content).unwrap();
            self.slots.entry(manifest.slot.unwrap()).or_insert_with(|| manifest.clone());
            let earlier = self.manifests.insert(key.to_owned(), manifest);
            self.check(earlier.is_none(), || format!("slots: {key} was replaced"));
        } else if key.starts_with("db_v") {
            self.snapshots.insert(key.to_owned());
        }
    }

    pub fn deleted(&mut self, key: &str, commits: &Commits) {
        let before = self.restorable();
        let backup = self.backups().find(|manifest| manifest.object == key).cloned();
        self.manifests.remove(key);
        self.snapshots.remove(key);
        self.merged.remove(key);
        if let Some((chain, first)) = segment_key(key) {
            self.segments.entry(chain.to_owned()).or_default().remove(&first);
        }
        if let Some(backup) = backup.filter(|backup| !backup.origin.unscheduled) {
            let later = self.backups().filter(|other| other.slot > backup.slot && !other.origin.unscheduled).count();
            self.check(later >= MAX_BACKUPS, || format!("retention: {key} was deleted with {later} later backups"));
        }
        let after = self.restorable();
        let changed = before.into_iter().filter(|range| !after.contains(range));
        for revision in changed.flatten().filter(|revision| !covers(&after, *revision)) {
            self.expired.insert(revision);
            self.check(!is_in_window(revision, commits), || format!("retention: revision {revision} went with {key}"));
        }
    }

    pub fn status_written(&mut self, status: &EtcdBackupStatus, commits: &Commits) {
        if let Some((last, slot)) = status.last_backup.as_ref().and_then(|last| Some((last, last.slot?))) {
            let holds = self.slots.get(&slot).is_some_and(|manifest| last.path.ends_with(&manifest.object));
            self.check(holds, || format!("slots: status names {}, which is not the backup of {slot}", last.path));
        }
        let Some(log) = &status.continuous else { return };
        self.first_point = self.first_point.or(log.from.map(|from| from.revision));
        let next_revision = commits.keys().last().unwrap() + 1;
        let gaps =
            log.gaps.iter().map(|gap| (gap.after.revision, gap.before.map_or(next_revision, |end| end.revision)));
        self.reported_gaps.extend(gaps);
        match log.to {
            Some(to) => self.last_point = to.revision,
            // Status says that nothing can be restored.
            None => self.reported_gaps.extend([(self.last_point, next_revision)]),
        }
        // Outside the window, status may lag behind retention until the next audit.
        let missing = self.claimed_but_missing(status, commits).into_iter().find(|&lost| is_in_window(lost, commits));
        self.check(missing.is_none(), || format!("log: status claims revision {missing:?}, which the store lacks"));
    }

    /// A snapshot's own point is left out: it needs the segment that is written a second after it.
    fn claimed_but_missing(&self, status: &EtcdBackupStatus, commits: &Commits) -> Vec<i64> {
        let Some(log) = &status.continuous else { return Vec::new() };
        let (Some(from), Some(to), restorable) = (log.from, log.to, self.restorable()) else { return Vec::new() };
        let in_gap = |revision| {
            log.gaps
                .iter()
                .any(|gap| gap.after.revision < revision && gap.before.is_none_or(|end| revision <= end.revision))
        };
        let claimed = commits
            .range(from.revision + 1..)
            .map(|(revision, _)| *revision)
            .take_while(|&revision| revision <= to.revision);
        claimed.filter(|&revision| !in_gap(revision) && !covers(&restorable, revision)).collect()
    }

    /// After a while without faults.
    pub fn settled(&mut self, status: &EtcdBackupStatus, commits: &Commits) {
        let is_true = |type_| Condition::find(&status.conditions, type_).is_some_and(Condition::is_true);
        self.check(is_true("Ready") && status.request.is_none(), || "slots: the schedule did not recover".into());
        self.check_slots(status.schedule.unwrap().anchor.as_second());
        // A deposed process may be stopped between its upload and the request that would remove it again.
        let is_known =
            |key: &&String| self.written_late.contains(*key) || self.backups().any(|backup| backup.object == **key);
        let orphan = self.snapshots.iter().find(|key| !is_known(key)).cloned();
        self.check(orphan.is_none(), || {
            format!("slots: {orphan:?} is a second snapshot, which retention will never delete")
        });

        if status.continuous.is_none() {
            return;
        }
        let (restorable, latest) = (self.restorable(), *commits.keys().last().unwrap());
        self.check(is_true("Continuous") && covers(&restorable, latest), || "log: it did not recover".into());
        let missing = self.claimed_but_missing(status, commits);
        self.check(missing.is_empty(), || format!("log: status still claims {missing:?}, which the store lacks"));
        let mut was_stored = true;
        for (&revision, _) in commits.range(self.first_point.unwrap_or(0) + 1..) {
            let is_stored = covers(&restorable, revision) || self.expired.contains(&revision);
            let is_reported = self.reported_gaps.iter().any(|&(after, before)| after < revision && revision <= before);
            self.check(is_stored || !was_stored || is_reported, || format!("log: a silent gap begins with {revision}"));
            was_stored = is_stored;
        }
    }

    fn check_slots(&mut self, first: i64) {
        for slot in (first..clock::now().as_second()).step_by(INTERVAL as usize) {
            let [start, end] = [slot, slot + INTERVAL].map(|second| Timestamp::from_second(second).unwrap());
            let backups: Vec<_> = self.slots.range(start..end).map(|(_, backup)| backup).collect();
            let is_served = !backups.is_empty();
            // A slot that could not be served before the next one is served by that one.
            let faults = self.faults.iter().filter(|time| (start..end).contains(*time)).count();
            let is_excused = faults > 3 || self.outages.iter().any(|(from, to)| *from < end && start < *to);
            // A requested backup serves a slot that is still due, and cannot stop a deposed process's upload for it.
            let counts = |backup: &Manifest| !backup.origin.unscheduled && !self.written_late.contains(&backup.object);
            let scheduled = backups.into_iter().filter(|backup| counts(backup)).count();
            self.check(is_served || is_excused, || format!("slots: {start} has no backup"));
            self.check(scheduled <= 1, || format!("slots: {start} has {scheduled} backups"));
        }
    }
}
