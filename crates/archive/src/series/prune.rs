//! Applies retention to a schedule's snapshots and change log.

use jiff::Timestamp;

use super::{Series, inventory::Extents};
use crate::{
    Error, Manifest, Retention, chain_name,
    location::file_name,
    manifest::RECENT,
    names,
    retention::{Backup, Verdict},
    store::STALL,
};

/// What [`Series::prune`] did and saw.
#[derive(Debug, Default)]
#[non_exhaustive]
pub struct Pruned {
    /// The `<bucket>/<key>` of each snapshot that was deleted, oldest first.
    pub deleted: Vec<String>,
    pub trimmed: Vec<Trimmed>,
    /// The earlier backup with the highest revision whose data the cluster may have lost. Those are never deleted.
    pub ahead: Option<Manifest>,
    /// What could not be listed, read or deleted, and was left as it is.
    pub warnings: Vec<Error>,
}

/// Segments that were deleted from one chain of the change log.
#[derive(Debug, PartialEq, Eq)]
pub struct Trimmed {
    pub chain: String,
    pub segments: usize,
    /// None of them held a later revision. `None` if the whole chain went.
    pub up_to: Option<i64>,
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
        let most = if retention.keeps_all() && !self.reads_all { RECENT } else { usize::MAX };
        let manifests = self.manifests(most, &mut pruned.warnings).await;
        let (mut snapshots, mut extents) = (None, Extents::new());
        if !retention.keeps_all() && !manifests.is_empty() {
            snapshots = self.store.names_beside(&self.key).await.map_err(|error| pruned.warnings.push(error)).ok();
            extents = self.extents(&manifests, &mut pruned.warnings).await;
        }
        let present = snapshots.as_deref().unwrap_or_default();
        let backups: Vec<_> = manifests
            .iter()
            .map(|(slot, manifest)| self.describe(*slot, manifest, present, &extents, retention))
            .collect();
        let current = Backup { is_present: true, ..self.describe(slot, current, present, &extents, retention) };
        let verdict = retention.judge(&backups, current);
        // A stale member may well be behind an earlier backup.
        let lost = manifests.iter().filter(|(slot, _)| verdict.lost.contains(slot) && !current.origin.possibly_stale);
        pruned.ahead = lost.map(|(_, manifest)| manifest).max_by_key(|manifest| manifest.origin.revision).cloned();
        if snapshots.is_none() {
            return pruned;
        }
        // Trim the log before deleting manifests, so that after a crash the manifests still lead to the rest of it. Do
        // not trim if a manifest was unreadable, since it may need any part of the log.
        if pruned.warnings.is_empty()
            && !current.origin.possibly_stale
            && backups.iter().any(|backup| backup.origin.chain.is_some())
            && let Err(error) = self.trim_log(&backups, current, &verdict, &mut pruned.trimmed).await
        {
            pruned.warnings.push(error);
        }
        for backup in backups.iter().filter(|backup| verdict.expired.binary_search(&backup.slot).is_ok()) {
            match self.delete(backup).await {
                Ok(()) => pruned.deleted.push(self.path_of(backup.origin)),
                // A denial may be an object lock on this one only. After any other error, stop: each delete could time
                // out.
                Err(error @ Error::Denied { .. }) => pruned.warnings.push(error),
                Err(error) => {
                    pruned.warnings.push(error);
                    break;
                }
            }
        }
        pruned
    }

    /// `snapshots` are the keys in the store, in order.
    fn describe<'a>(
        &self,
        slot: Timestamp,
        manifest: &'a Manifest,
        snapshots: &[String],
        extents: &Extents,
        retention: &'a Retention,
    ) -> Backup<'a> {
        let origin = &manifest.origin;
        let restores = retention.in_use.iter().filter(|restore| file_name(&restore.path) == manifest.object);
        Backup {
            slot,
            origin,
            is_present: snapshots.binary_search(&self.key_of(origin)).is_ok(),
            log_end: origin.log_end(origin.chain.as_ref().and_then(|chain| extents.get(chain)).copied()),
            restore: restores.min_by_key(|restore| restore.is_finished),
        }
    }

    async fn trim_log(
        &self,
        backups: &[Backup<'_>],
        current: Backup<'_>,
        verdict: &Verdict,
        trimmed: &mut Vec<Trimmed>,
    ) -> Result<(), Error> {
        let is_base = |backup: &&Backup| backup.slot > current.slot || verdict.bases.contains(&backup.slot);
        let bases: Vec<_> = backups.iter().filter(is_base).chain([&current]).map(|backup| backup.origin).collect();
        let folder = names::log(&self.key, &self.owner);
        let path = self.store.path(&folder)?;
        let chains =
            self.store.call("list", &folder, STALL, self.store.client.list_with_delimiter(Some(&path))).await?;
        // A chain that began within the window stays even with no snapshot, which may still be on its way.
        let young = chain_name(verdict.horizon.min(current.origin.started_at).max(Timestamp::UNIX_EPOCH), 0);
        for name in chains.common_prefixes.iter().map(|prefix| file_name(prefix.as_ref())) {
            let up_to = bases.iter().filter(|base| base.chain.as_deref() == Some(name)).map(|base| base.revision).min();
            if up_to.is_none() && name >= young.as_str() {
                continue;
            }
            let segments = self.chain(name).trim(up_to).await?;
            if segments > 0 {
                trimmed.push(Trimmed { chain: name.to_owned(), segments, up_to });
            }
        }
        Ok(())
    }

    /// Deletes the snapshot first, because retention would never find one that has no manifest.
    async fn delete(&self, backup: &Backup<'_>) -> Result<(), Error> {
        self.store.delete(&self.key_of(backup.origin)).await?;
        self.store.delete(&self.manifest_key(backup.slot)).await
    }
}
