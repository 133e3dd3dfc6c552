//! Applies retention to a schedule's snapshots and change log.

use std::collections::HashSet;

use futures::TryStreamExt;
use jiff::Timestamp;

use super::{
    Series,
    inventory::{Extents, Inventory, Snapshots},
};
use crate::{
    Error, Manifest, Origin, Retention, chain_name,
    lineage::is_restored_past,
    location::file_name,
    manifest::{MOST_READ, RECENT},
    names, pin,
    retention::{Backup, Verdict},
};

/// Any further chains are trimmed after the next backup.
const MOST_CHAINS: usize = 1000;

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
        let most = if retention.keeps_all() && !self.reads_all { RECENT } else { MOST_READ };
        let mut inventory = self.inventory(most, &mut pruned.warnings).await;
        // With nothing to delete, keys that may only write lack nothing.
        pruned
            .warnings
            .retain(|error| !(retention.keeps_all() && matches!(error, Error::Denied { action: "list", .. })));
        let archived = std::mem::take(&mut inventory.archived);
        let manifests = &inventory.manifests;
        let (mut snapshots, mut extents) = (None, Extents::new());
        if !retention.keeps_all() && !manifests.is_empty() {
            snapshots = self.snapshots(&inventory).await.map_err(|error| pruned.warnings.push(error)).ok();
            extents = self.extents(manifests, &mut pruned.warnings).await;
        }
        let describe = |slot, manifest| describe(slot, manifest, snapshots.as_ref(), &extents, retention);
        let backups: Vec<_> = manifests.iter().map(|(slot, manifest)| describe(*slot, manifest)).collect();
        let current = Backup { is_present: true, ..describe(slot, current) };
        let verdict = retention.judge(&backups, current);
        // A stale member may well be behind an earlier backup.
        let lost = manifests.iter().filter(|(slot, _)| verdict.lost.contains(slot) && !current.origin.possibly_stale);
        pruned.ahead = lost.map(|(_, manifest)| manifest).max_by_key(|manifest| manifest.origin.revision).cloned();
        let Some(snapshots) = &snapshots else { return pruned };
        // Trim the log before deleting manifests, so that after a crash the manifests still lead to the rest of it. Do
        // not trim if a manifest was unreadable, since it may need any part of the log.
        let may_trim = pruned.warnings.is_empty()
            && !current.origin.possibly_stale
            && backups.iter().any(|backup| backup.origin.chain.is_some());
        let is_held_up = may_trim && self.may_need_unread(&inventory, &backups, &verdict, retention);
        if may_trim
            && !is_held_up
            && let Err(error) = self.trim_log(&inventory, &backups, current, &verdict, &mut pruned).await
        {
            pruned.warnings.push(error);
        }
        let keeps_expired = verdict.expired.first().zip(archived.last()).is_some_and(|(first, (slot, _))| first < slot);
        if keeps_expired || (is_held_up && retention.window.is_some()) {
            let too_many = || Error::TooMany {
                path: self.store.show(&self.key),
                what: "backups in the window of its change log",
                limit: MOST_READ,
            };
            pruned.warnings.push(archived.into_iter().next_back().map_or_else(too_many, |(_, error)| error));
        } else {
            pruned.warnings.extend(overdue(archived, &backups, current, retention));
        }
        // Once the revision has climbed back, only this one shows that it had dropped.
        let evidence = inventory.first_after_unread().filter(|(_, first)| {
            first.origin.revision < snapshots.highest_unread
                && !is_restored_past(snapshots.highest_unread, current.origin.revision)
        });
        let is_expired = |backup: &&Backup| {
            verdict.expired.binary_search(&backup.slot).is_ok()
                && evidence.is_none_or(|(slot, _)| *slot != backup.slot)
                // A manifest that was not read may be the only sign that the cluster has lost an earlier backup's data.
                && inventory.unread.as_ref().is_none_or(|unread| backup.slot > *unread.end())
        };
        for backup in backups.iter().filter(is_expired) {
            match self.delete_unless_pinned(backup, current.origin.started_at).await {
                Ok(true) => pruned.deleted.push(self.path_of(backup.origin)),
                Ok(false) => {}
                // A pin that cannot be read keeps its snapshot.
                Err(error @ (Error::Damaged { .. } | Error::TooLarge { .. } | Error::Archived { .. })) => {
                    pruned.warnings.push(error)
                }
                // A denial may be an object lock on this one only. After any other error, stop: each delete could time
                // out.
                Err(error @ Error::Denied { .. }) => pruned.warnings.push(error),
                Err(error) => {
                    pruned.warnings.push(error);
                    break;
                }
            }
        }
        if !pruned.deleted.is_empty()
            && let Err(error) = self.prune_kits(slot).await
        {
            pruned.warnings.push(error);
        }
        pruned
    }

    /// Whether the window, or a restore, may start from a backup whose manifest was not read.
    fn may_need_unread(
        &self,
        inventory: &Inventory,
        backups: &[Backup<'_>],
        verdict: &Verdict,
        retention: &Retention,
    ) -> bool {
        let Some(unread) = &inventory.unread else { return false };
        let starts_window = |backup: &Backup| {
            backup.slot > *unread.end()
                && backup.is_present
                && !backup.origin.possibly_stale
                && backup.origin.at_most.is_some_and(|at_most| at_most.time <= verdict.horizon)
        };
        let is_unread = |path: &str| {
            let name = file_name(path);
            names::parse_snapshot(name).is_some_and(|(key, _)| key == file_name(&self.key))
                && !inventory.manifests.iter().any(|(_, manifest)| manifest.object == name)
        };
        !backups.iter().any(starts_window)
            || retention.in_use.iter().any(|restore| !restore.is_finished && is_unread(&restore.path))
    }

    async fn trim_log(
        &self,
        inventory: &Inventory,
        backups: &[Backup<'_>],
        current: Backup<'_>,
        verdict: &Verdict,
        pruned: &mut Pruned,
    ) -> Result<(), Error> {
        let is_base = |backup: &&Backup| backup.slot > current.slot || verdict.bases.contains(&backup.slot);
        let bases: Vec<_> = backups.iter().filter(is_base).chain([&current]).map(|backup| backup.origin).collect();
        let mut chains = self.store.folders(&names::log(&self.key, &self.owner));
        // A chain that began within the window stays even with no snapshot, which may still be on its way.
        let young = chain_name(verdict.horizon.min(current.origin.started_at).max(Timestamp::UNIX_EPOCH), 0);
        while pruned.trimmed.len() + pruned.warnings.len() < MOST_CHAINS
            && let Some(folder) = chains.try_next().await?
        {
            let name = file_name(&folder);
            let up_to = bases.iter().filter(|base| base.chain.as_deref() == Some(name)).map(|base| base.revision).min();
            if (up_to.is_none() && name >= young.as_str()) || may_end_with_unread(name, inventory) {
                continue;
            }
            match self.chain(name).trim(up_to).await {
                Ok(0) => {}
                Ok(segments) => pruned.trimmed.push(Trimmed { chain: name.to_owned(), segments, up_to }),
                Err(error @ Error::Archived { .. }) => pruned.warnings.push(error),
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }

    /// The pin is read last, so that one which is made during the pruning counts. Returns whether the backup went.
    async fn delete_unless_pinned(&self, backup: &Backup<'_>, now: Timestamp) -> Result<bool, Error> {
        let key = names::pin(&self.key, &self.owner, backup.slot);
        match pin::read(&self.store, &key).await? {
            Some(until) if now < until => return Ok(false),
            Some(_) => self.store.delete(&key).await?,
            None => {}
        }
        self.delete(backup).await.map(|()| true)
    }

    /// Deletes the snapshot first, because retention would never find one that has no manifest.
    async fn delete(&self, backup: &Backup<'_>) -> Result<(), Error> {
        self.store.delete(&self.key_of(backup.origin)).await?;
        self.store.delete(&self.manifest_key(backup.slot)).await
    }
}

fn describe<'a>(
    slot: Timestamp,
    manifest: &'a Manifest,
    snapshots: Option<&Snapshots>,
    extents: &Extents,
    retention: &'a Retention,
) -> Backup<'a> {
    let origin = &manifest.origin;
    let restores = retention.in_use.iter().filter(|restore| file_name(&restore.path) == manifest.object);
    Backup {
        slot,
        origin,
        is_present: snapshots.is_some_and(|snapshots| snapshots.present.contains(&slot)),
        log_end: origin.log_end(origin.chain.as_ref().and_then(|chain| extents.get(chain)).copied()),
        restore: restores.min_by_key(|restore| restore.is_finished),
    }
}

/// Whether the chain's last backup may be one that was not read. That one may hold data that the cluster has lost.
fn may_end_with_unread(chain: &str, inventory: &Inventory) -> bool {
    let Some(unread) = &inventory.unread else { return false };
    let rules_out = |(slot, Manifest { origin, .. }): &(Timestamp, Manifest)| match origin.chain.as_deref() {
        Some(named) if slot < unread.start() => named > chain,
        Some(named) if slot > unread.end() => named <= chain,
        _ => false,
    };
    !inventory.manifests.iter().any(rules_out)
}

/// The archived manifests of backups that the policy no longer counts. Unread, they cannot be deleted safely.
fn overdue(
    archived: Vec<(Timestamp, Error)>,
    backups: &[Backup],
    current: Backup,
    retention: &Retention,
) -> impl Iterator<Item = Error> + use<> {
    let origins: Vec<_> =
        archived.iter().map(|(slot, _)| Origin { started_at: *slot, ..current.origin.clone() }).collect();
    let stand_ins = origins.iter().map(|origin| Backup { slot: origin.started_at, origin, ..current });
    let is_counted = |backup: &Backup| !backup.origin.possibly_stale && !backup.origin.unscheduled;
    let mut all: Vec<_> = backups.iter().copied().filter(is_counted).chain(stand_ins).collect();
    all.sort_by_key(|backup| backup.slot);
    let kept: HashSet<_> = retention.count.tiers(&all).into_iter().flatten().collect();
    archived.into_iter().filter(move |(slot, _)| !kept.contains(slot)).map(|(_, error)| error)
}
