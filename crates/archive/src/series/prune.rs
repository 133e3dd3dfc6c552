//! Applies retention to a schedule's snapshots and change log.

use jiff::Timestamp;

use super::Series;
use crate::{
    Error, Manifest, Moment, Retention, chain_name,
    location::file_name,
    manifest::{RECENT, read_last},
    names,
    retention::{Backup, Verdict},
    store::STALL,
};

/// What [`Series::prune`] did and saw.
#[derive(Debug, Default)]
#[non_exhaustive]
pub struct Pruned {
    pub deleted: usize,
    /// The highest earlier backup that the current one does not carry on from. Retention leaves all such alone.
    pub ahead: Option<Manifest>,
    /// The earliest point that the change log still reaches, if it was pruned.
    pub log_from: Option<Moment>,
    /// What could not be listed, read or deleted, and was left as it is.
    pub warnings: Vec<Error>,
}

impl Series {
    /// Makes [`prune`](Self::prune) read every manifest even if all are kept, to find [`Pruned::ahead`] however old.
    pub fn reading_all(self, reads_all: bool) -> Self {
        Self { reads_all, ..self }
    }

    /// Deletes what `retention` does not keep. `current` and later slots always stay.
    pub async fn prune(&self, current: &Manifest, retention: &Retention) -> Pruned {
        let mut pruned = Pruned::default();
        let Some(slot) = current.slot else { return pruned };
        let keeps_all = matches!(retention, Retention::All);
        let own =
            self.survey(if keeps_all && !self.reads_all { RECENT } else { usize::MAX }, &mut pruned.warnings).await;
        let backups: Vec<_> = own.iter().map(|(slot, it)| Backup { slot: *slot, origin: &it.origin }).collect();
        let current = Backup { slot, origin: &current.origin };
        let verdict = retention.judge(&backups, current);
        // A stale member may well be behind an earlier backup.
        let lost =
            own.iter().filter(|(slot, _)| verdict.lost.binary_search(slot).is_ok() && !current.origin.possibly_stale);
        pruned.ahead = lost.map(|(_, manifest)| manifest).max_by_key(|manifest| manifest.origin.revision).cloned();
        // A backup that was recovered after a crash has no upper bound, and cannot replace the log's earlier bases.
        if keeps_all || (current.origin.chain.is_some() && current.origin.at_most.is_none()) {
            return pruned;
        }
        // The log goes first, so that a crash leaves the manifests that lead to the rest of it. One that could not
        // be read may need any part.
        if pruned.warnings.is_empty()
            && !current.origin.possibly_stale
            && backups.iter().any(|it| it.origin.chain.is_some())
        {
            match self.trim_log(&backups, current, &verdict).await {
                Ok(from) => pruned.log_from = from,
                Err(error) => pruned.warnings.push(error),
            }
        }
        for backup in backups.iter().filter(|backup| verdict.expired.binary_search(&backup.slot).is_ok()) {
            match self.delete(backup).await {
                Ok(()) => pruned.deleted += 1,
                // A lock on one object says nothing of the next, but a store in trouble would cost a deadline each.
                Err(error @ Error::Denied { .. }) => pruned.warnings.push(error),
                Err(error) => {
                    pruned.warnings.push(error);
                    break;
                }
            }
        }
        pruned
    }

    async fn trim_log(
        &self,
        backups: &[Backup<'_>],
        current: Backup<'_>,
        verdict: &Verdict,
    ) -> Result<Option<Moment>, Error> {
        let is_base = |it: &&Backup| it.slot >= verdict.log_from || verdict.lost.binary_search(&it.slot).is_ok();
        let bases: Vec<_> = backups.iter().filter(is_base).chain([&current]).map(|backup| backup.origin).collect();
        let folder = names::log(&self.key, &self.owner);
        let path = self.store.path(&folder)?;
        let chains =
            self.store.call("list", &folder, STALL, self.store.client.list_with_delimiter(Some(&path))).await?;
        // A chain that began later is a successor's, whose first snapshot may still be on its way.
        let later = chain_name(current.origin.started_at, 0);
        for name in chains.common_prefixes.iter().map(|prefix| file_name(prefix.as_ref())) {
            let needed = bases.iter().filter(|it| it.chain.as_deref() == Some(name)).map(|it| it.revision).min();
            if needed.is_some() || name < later.as_str() {
                self.chain(name).trim(needed).await?;
            }
        }
        Ok(bases.iter().filter(|it| it.chain.is_some()).filter_map(|it| it.at_most).min_by_key(|it| it.time))
    }

    /// The snapshot goes first: without its manifest it would be nobody's, and stay for ever.
    async fn delete(&self, backup: &Backup<'_>) -> Result<(), Error> {
        self.store.delete(&self.key_of(backup.origin)).await?;
        self.store.delete(&self.manifest_key(backup.slot)).await
    }

    /// The newest `most` backups, oldest first.
    async fn survey(&self, most: usize, warnings: &mut Vec<Error>) -> Vec<(Timestamp, Manifest)> {
        let folder = format!("{}/{}", names::manifests(&self.key), self.owner);
        let keys = self.store.list(&folder).await.unwrap_or_else(|error| {
            warnings.push(error);
            Vec::new()
        });
        let mut backups = Vec::new();
        for (key, read) in read_last(&self.store, keys, most).await {
            match read.and_then(|manifest| manifest.map(|manifest| self.own(&key, manifest)).transpose()) {
                Ok(backup) => backups.extend(backup),
                Err(error) => warnings.push(error),
            }
        }
        backups
    }
}
