//! Pins, which keep one of a schedule's snapshots from retention until a date.

use std::collections::{BTreeMap, BTreeSet, HashSet};

use futures::{TryStreamExt, future::ready};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::{Error, Listed, Prefix, fetch::read_whole, names, store::Store, versioned};

const FORMAT_VERSION: u64 = 1;
const MAX_BYTES: usize = 1024;

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Pin {
    format_version: u64,
    until: Timestamp,
}

/// The end of the pin at `key`, if there is one.
pub(crate) async fn read(store: &Store, key: &str) -> Result<Option<Timestamp>, Error> {
    match read_whole(store, key, MAX_BYTES).await {
        Ok(json) => match versioned::parse::<Pin>(&json, FORMAT_VERSION) {
            Ok(pin) => Ok(Some(pin.until)),
            Err(problem) => Err(Error::Damaged { path: store.show(key), problem }),
        },
        Err(Error::MissingObject { .. }) => Ok(None),
        // S3 answers 403 for a missing key if the caller may list only some prefixes.
        Err(Error::Denied { .. }) if !is_listed(store, key).await? => Ok(None),
        Err(error) => Err(error),
    }
}

async fn is_listed(store: &Store, key: &str) -> Result<bool, Error> {
    let listing = store.objects(key.rsplit_once('/').map_or("", |(folder, _)| folder), key.strip_suffix(".pin"));
    let first = listing.try_filter(|object| ready(object.key.as_str() >= key)).try_next().await?;
    Ok(first.is_some_and(|object| object.key == key))
}

impl Prefix {
    /// Keeps a schedule's snapshot until a time, or with `None` leaves it to retention again.
    pub async fn pin(&self, listed: &Listed, until: Option<Timestamp>) -> Result<(), Error> {
        let store = &self.store;
        let problem = "is not a schedule's snapshot, so retention never deletes it";
        let key = self.pin_key(listed).ok_or_else(|| Error::Path { path: listed.path.clone(), problem })?;
        let Some(until) = until else { return store.delete(&key).await };
        let json = serde_json::to_vec(&Pin { format_version: FORMAT_VERSION, until })
            .map_err(|error| Error::Encode(error.into()))?;
        store.put(&key, json).await?;
        // Retention may have been quicker.
        if store.head(self.key_of(listed)).await?.is_none() {
            store.delete(&key).await?;
            return Err(Error::MissingObject { path: listed.path.clone() });
        }
        Ok(())
    }

    /// Until when each of these snapshots is pinned, by its path. A pin that cannot be read has no end.
    pub async fn pins(&self, snapshots: &[Listed]) -> Result<BTreeMap<String, Timestamp>, Error> {
        let keys: Vec<_> = snapshots.iter().filter_map(|listed| Some((self.pin_key(listed)?, &listed.path))).collect();
        let folders: BTreeSet<_> = keys.iter().filter_map(|(key, _)| Some(key.rsplit_once('/')?.0)).collect();
        let (mut present, mut pins) = (HashSet::new(), BTreeMap::new());
        for folder in folders {
            let found = self.store.objects(folder, None).map_ok(|object| object.key);
            present.extend(found.try_filter(|key| ready(key.ends_with(".pin"))).try_collect::<Vec<_>>().await?);
        }
        for (key, path) in keys.iter().filter(|(key, _)| present.contains(key)) {
            let until = match read(&self.store, key).await {
                Err(error @ Error::Store { .. }) => return Err(error),
                outcome => outcome.unwrap_or(Some(Timestamp::MAX)),
            };
            pins.extend(until.map(|until| ((*path).clone(), until)));
        }
        Ok(pins)
    }

    fn pin_key(&self, listed: &Listed) -> Option<String> {
        let (schedule, owner) = self.schedule_of(listed)?;
        Some(names::pin(schedule, owner, listed.manifest.as_ref()?.slot?))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{Tiered, archive, at, backups, keeping, keys, memory, origin, write};

    #[tokio::test]
    async fn a_pin_keeps_a_snapshot_beside_the_count_until_its_date() {
        let store = memory();
        let (prefix, series) = (Prefix::over(store.clone(), "db"), archive(&store).series("ns", "s"));
        let prune_at = async |second| {
            let current = backups(&store, [origin(second, second)]).await;
            let warnings = series.prune(&current, &keeping(1, 0)).await.warnings.len();
            let left = prefix.list().await.unwrap().snapshots;
            (left.iter().filter_map(|listed| listed.revision).collect::<Vec<_>>(), warnings)
        };
        backups(&store, [1, 2, 3, 4].map(|second| origin(second, second))).await;
        let listed = prefix.list().await.unwrap().snapshots;
        for (index, until) in [(0, Some(at(20))), (1, Some(at(20))), (1, None)] {
            prefix.pin(&listed[index], until).await.unwrap();
        }
        assert_eq!(prefix.pins(&listed).await.unwrap(), [(listed[0].path.clone(), at(20))].into());
        let damaged = names::pin("db", "ns/s", at(3));
        write(&store, &damaged, "{".into()).await;

        assert_eq!(prune_at(10).await, (vec![1, 3, 10], 1));
        assert!(matches!(prefix.pin(&listed[1], Some(at(20))).await, Err(Error::MissingObject { .. })));
        store.delete(&damaged).await.unwrap();
        assert_eq!(prune_at(21).await, (vec![21], 0));
        assert!(!keys(&store).await.iter().any(|key| key.ends_with(".pin")));
    }

    #[tokio::test]
    async fn a_pin_that_may_not_be_read_keeps_its_snapshot_and_no_other() {
        let (tiers, store) = Tiered::store();
        let current = backups(&store, [1, 2, 3].map(|second| origin(second, second))).await;
        let prefix = Prefix::over(store.clone(), "db");
        let listed = prefix.list().await.unwrap().snapshots;
        prefix.pin(&listed[1], Some(at(20))).await.unwrap();
        tiers.deny(".pin");
        let pruned = archive(&store).series("ns", "s").prune(&current, &keeping(1, 0)).await;
        assert_eq!((pruned.deleted, pruned.warnings.len()), (vec![listed[0].path.clone()], 1));
    }
}
