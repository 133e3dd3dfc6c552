//! Stops `latest` from choosing the backup of a cluster that lost its data, or of another cluster.

use std::collections::HashMap;

use super::entry::{Entry, Recipe};
use crate::{Archive, Chain, Error, Moment, Point, lineage, location::file_name, names};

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
        let last_of_each: HashMap<_, _> =
            entries.iter().map(|entry| (&entry.owner, &entry.manifest.origin.cluster_id)).collect();
        if let Some(other) = last_of_each.into_iter().filter(|(_, id)| **id != newest.manifest.origin.cluster_id).min()
        {
            return Err(Error::SharedPath { path: self.path(), one: other.0.clone(), other: newest.owner.clone() });
        }
        let lost =
            entries.iter().zip(lost_by_schedule(entries)).filter_map(|(entry, is_lost)| is_lost.then_some(entry));
        match lost.max_by_key(|entry| entry.manifest.origin.revision) {
            Some(ahead) => Err(self.went_back(newest, self.path_of(ahead), self.restore_hint(ahead).await?).await),
            None => Ok(()),
        }
    }

    pub(super) async fn check_not_below_older_objects(&self, newest: &Entry) -> Result<(), Error> {
        let older = match self.before_any_manifest().await {
            Err(Error::Denied { .. }) => return Ok(()),
            other => other?,
        };
        match older.into_iter().max_by_key(|(_, at)| at.revision) {
            Some((key, at)) if at.revision > newest.manifest.origin.highest() => {
                let ahead = self.store.show(&key);
                Err(self.went_back(newest, ahead.clone(), by_path(&ahead)).await)
            }
            _ => Ok(()),
        }
    }

    pub(super) async fn newest_without_manifest(&self, point: Point) -> Result<Recipe, Error> {
        let found = self.before_any_manifest().await?;
        let newest = found.iter().max_by_key(|(_, at)| (at.time, at.revision));
        let highest = found.iter().max_by_key(|(_, at)| (at.revision, at.time));
        let Some(((key, at), (ahead, top))) = newest.zip(highest) else {
            return Err(Error::NoBackup { path: self.path() });
        };
        if point != Point::Latest {
            let problem = format!("{point} cannot be reached: the backups have no manifests and no change log");
            return Err(Error::Unreachable { path: self.path(), problem });
        }
        if top.revision > at.revision {
            let (newest, ahead) = (self.store.show(key), self.store.show(ahead));
            return Err(Error::WentBack { hints: Box::new([by_path(&ahead), by_path(&newest)]), newest, ahead });
        }
        let (path, possibly_stale) = (self.store.show(key), key[self.location.key.len()..].contains(".stale"));
        Ok(Recipe {
            path,
            size: None,
            etcd_version: None,
            highest_revision: at.revision,
            possibly_stale,
            replay: None,
            users_changed_after: None,
            latest: None,
        })
    }

    /// The snapshots that are older than every manifest. coreos/etcd-operator wrote no manifests, but its object names
    /// hold the revision and the time.
    async fn before_any_manifest(&self) -> Result<Vec<(String, Moment)>, Error> {
        let manifests = self.manifest_keys(&names::manifests(&self.location.key)).await?;
        let is_older = |at: &Moment| {
            let name = names::manifest("", "", at.time);
            manifests.first().is_none_or(|oldest| file_name(&name) < file_name(oldest))
        };
        let named = |key: String| {
            let (_, at) = names::parse_snapshot(&key).filter(|(of, at)| *of == self.location.key && is_older(at))?;
            Some((key, at))
        };
        Ok(self.store.names_beside(&self.location.key).await?.into_iter().filter_map(named).collect())
    }

    async fn went_back(&self, newest: &Entry, ahead: String, earlier_hint: String) -> Error {
        match self.restore_hint(newest).await {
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
    async fn restore_hint(&self, entry: &Entry) -> Result<String, Error> {
        let origin = &entry.manifest.origin;
        let extent = match self.chain_folder(entry) {
            Some(folder) => Chain::new(self.store.clone(), folder).extent().await?,
            None => None,
        };
        Ok(match origin.log_end(extent).filter(|end| end.revision > origin.revision) {
            Some(end) => {
                let time = origin.at_most.map_or(end.time, |at_most| at_most.time.max(end.time));
                format!("the time {time}, which is revision {}", end.revision)
            }
            None => by_path(&self.path_of(entry)),
        })
    }
}

fn by_path(path: &str) -> String {
    format!("the path {path:?}")
}
