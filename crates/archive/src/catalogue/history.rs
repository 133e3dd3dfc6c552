//! Stops `latest` from choosing the backup of a cluster that lost its data, or of another cluster.

use std::collections::{BTreeMap, HashMap};

use super::{
    entry::{Entry, ResolvedPoint},
    histories,
    index::{Index, Inherited},
};
use crate::{Archive, Chain, Error, Origin, Point, lineage, names, succession};

/// Applies [`lineage::lost`] to each schedule separately. Two schedules may read their revisions in a different order
/// than their slots, which would look like a loss.
pub(super) fn lost_by_schedule(entries: &[Entry]) -> Vec<bool> {
    let mut schedules = HashMap::<_, Vec<_>>::new();
    for (index, entry) in entries.iter().enumerate() {
        schedules.entry(&entry.owner).or_default().push(index);
    }
    let mut lost = vec![false; entries.len()];
    for mut indices in schedules.into_values() {
        let origin = |index: usize| &entries[index].manifest.origin;
        // A stale member may be behind the last good backup of its cluster without any data being lost.
        while let [.., before, last] = indices[..]
            && origin(last).possibly_stale
            && origin(last).cluster_id == origin(before).cluster_id
        {
            indices.pop();
        }
        let verdicts = lineage::lost(&indices.iter().map(|&index| origin(index)).collect::<Vec<_>>());
        indices.into_iter().zip(verdicts).for_each(|(index, is_lost)| lost[index] = is_lost);
    }
    lost
}

impl Archive {
    pub(super) async fn check_one_history(&self, entries: &[Entry]) -> Result<(), Error> {
        let Some(newest) = entries.last() else { return Ok(()) };
        let current = &newest.manifest.origin;
        let last_of_each: BTreeMap<_, _> = entries.iter().map(|entry| (&entry.owner, &entry.manifest.origin)).collect();
        let (ours, others): (BTreeMap<_, _>, BTreeMap<_, _>) =
            last_of_each.into_iter().partition(|(_, last)| last.cluster_id == current.cluster_id);
        for (&other, &last) in &others {
            let stopped = succession::last_written(&self.store, &self.location.key, other, last).await?.as_second();
            let succeeds = |(&owner, &own): (&&String, &&Origin)| {
                let then = entries.iter().rfind(|entry| entry.owner == *owner && entry.slot <= stopped);
                succession::is_predecessor(last, own, then.map(|entry| &entry.manifest.origin))
            };
            if !ours.iter().all(succeeds) {
                let (one, histories) = (other.clone(), histories::describe(&histories::of(entries)));
                return Err(Error::SharedPath { path: self.path(), one, other: newest.owner.clone(), histories });
            }
        }
        // A predecessor's own backups never show the restore that followed its loss.
        let is_settled = |entry: &Entry| {
            others.contains_key(&entry.owner)
                && lineage::is_restored_past(entry.manifest.origin.revision, current.revision)
        };
        let lost = entries
            .iter()
            .zip(lost_by_schedule(entries))
            .filter_map(|(entry, is_lost)| (is_lost && !is_settled(entry)).then_some(entry));
        match lost.max_by_key(|entry| entry.manifest.origin.revision) {
            Some(ahead) => {
                let hint = self.restore_hint(ahead, entries).await?;
                Err(self.went_back(newest, entries, self.path_of(ahead), hint).await)
            }
            None => Ok(()),
        }
    }

    pub(super) async fn check_not_below_older_objects(&self, index: &Index, entries: &[Entry]) -> Result<(), Error> {
        let Some(newest) = entries.last() else { return Ok(()) };
        match &index.inherited {
            Some(Inherited { highest: (key, at), .. }) if at.revision > newest.manifest.origin.highest() => {
                let ahead = self.store.show(key);
                Err(self.went_back(newest, entries, ahead.clone(), by_path(&ahead)).await)
            }
            _ => Ok(()),
        }
    }

    pub(super) fn newest_without_manifest(&self, index: &Index, point: Point) -> Result<ResolvedPoint, Error> {
        let Some(Inherited { newest: (key, at), highest: (ahead, top) }) = &index.inherited else {
            return Err(Error::NoBackup { path: self.path() });
        };
        if point != Point::Latest {
            let problem = format!("{point} cannot be reached: the backups have no manifests and no change log");
            return Err(Error::Unreachable { path: self.path(), problem, is_after_end: false });
        }
        if top.revision > at.revision {
            let (newest, ahead) = (self.store.show(key), self.store.show(ahead));
            return Err(Error::WentBack { hints: Box::new([by_path(&ahead), by_path(&newest)]), newest, ahead });
        }
        let (path, possibly_stale) = (self.store.show(key), names::is_stale(&self.location.key, key));
        Ok(ResolvedPoint {
            path,
            size: None,
            etcd_version: None,
            taken_at: at.time,
            // Left unknown, a drill of the old operator's plain snapshot would count as proof for the present keys.
            recipients: (!names::is_encrypted(key)).then(Vec::new),
            highest_revision: at.revision,
            possibly_stale,
            replay: None,
            users_changed_after: None,
            latest: None,
        })
    }

    async fn went_back(&self, newest: &Entry, all: &[Entry], ahead: String, earlier_hint: String) -> Error {
        match self.restore_hint(newest, all).await {
            Ok(newest_hint) => {
                Error::WentBack { newest: self.path_of(newest), ahead, hints: Box::new([earlier_hint, newest_hint]) }
            }
            Err(error) => error,
        }
    }

    fn path_of(&self, entry: &Entry) -> String {
        self.store.show(&names::snapshot(&self.location.key, &entry.manifest.origin))
    }

    /// Tells the user what to ask for to get this backup and the log after it. A restore by path skips the log.
    async fn restore_hint(&self, entry: &Entry, all: &[Entry]) -> Result<String, Error> {
        let origin = &entry.manifest.origin;
        let extent = match self.chain_folder(entry) {
            Some(folder) => match Chain::new(self.store.clone(), folder).extent().await {
                Err(error) if error.is_withheld() => None,
                other => other?,
            },
            None => None,
        };
        let point = match origin.log_end(extent).filter(|end| end.revision > origin.revision) {
            Some(end) => {
                let time = origin.at_most.map_or(end.time, |at_most| at_most.time.max(end.time));
                format!("the time {time}, which is revision {}", end.revision)
            }
            None => by_path(&self.path_of(entry)),
        };
        let id = all.iter().zip(histories::ids(all)).find(|(other, _)| std::ptr::eq(*other, entry));
        Ok(format!("{point}{}", id.map(|(_, id)| format!(", or the history {id}")).unwrap_or_default()))
    }
}

fn by_path(path: &str) -> String {
    format!("the path {path:?}")
}
