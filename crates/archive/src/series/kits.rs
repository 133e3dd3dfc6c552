//! A schedule's recovery kits. A change gives a new one, since some stores let no object be replaced.

use std::collections::HashSet;

use futures::{StreamExt, TryStreamExt, future::ready};
use jiff::Timestamp;

use super::Series;
use crate::{Error, names};

const MOST_KITS: usize = 500_000;

/// What a kit's key tells without a private key.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct KitName {
    /// That of the snapshot that it belongs to.
    pub slot: Timestamp,
    pub written_at: Timestamp,
    /// Letters and digits that identify the cluster's CAs. Empty if the operator issues no certificates.
    pub authority: String,
    /// Within the bucket.
    pub key: String,
}

impl Series {
    pub fn kit_key(&self, slot: Timestamp, written_at: Timestamp, authority: &str) -> String {
        names::kit(&self.key, &self.owner, slot, written_at, authority)
    }

    /// Oldest first.
    pub async fn kits(&self) -> Result<Vec<KitName>, Error> {
        let name = |key: String| {
            let (slot, written_at, authority) = names::parse_kit(&key)?;
            (self.kit_key(slot, written_at, &authority) == key).then_some(KitName { slot, written_at, authority, key })
        };
        let folder = names::kits(&self.key, &self.owner);
        let listing = self.store.objects(&folder, None).try_filter_map(|object| ready(Ok(name(object.key))));
        let mut kits: Vec<_> = listing.take(MOST_KITS + 1).try_collect().await?;
        if kits.len() > MOST_KITS {
            return Err(Error::TooMany { path: self.store.show(&folder), what: "recovery kits", limit: MOST_KITS });
        }
        kits.sort();
        Ok(kits)
    }

    /// Deletes the kits from before `current` whose backups have gone. The newest stays, even if `current` has none.
    pub(super) async fn prune_kits(&self, current: Timestamp) -> Result<(), Error> {
        let mut kits = self.kits().await?;
        kits.pop();
        kits.retain(|kit| kit.slot < current);
        if kits.is_empty() {
            return Ok(());
        }
        let slot = |key: &str| Some(names::parse_manifest(&self.key, key)?.1);
        let manifests = self.store.objects(&self.manifest_folder(), None);
        let kept: HashSet<_> = manifests.try_filter_map(|object| ready(Ok(slot(&object.key)))).try_collect().await?;
        for kit in kits.iter().filter(|kit| !kept.contains(&kit.slot)) {
            self.store.delete(&kit.key).await?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use crate::testing::{archive, at, backups, keeping, memory, origin, write};

    #[tokio::test]
    async fn kits_go_with_their_snapshots_but_for_the_newest() {
        let store = memory();
        let series = archive(&store).series("ns", "s");
        let left =
            async || series.kits().await.unwrap().iter().map(|kit| kit.written_at.as_second()).collect::<Vec<_>>();
        for (slot, written, authority) in [(10, 10, ""), (10, 15, "ab"), (20, 20, "ab"), (30, 30, "ab"), (30, 31, "cd")]
        {
            write(&store, &series.kit_key(at(slot), at(written), authority), "x".into()).await;
        }
        let current = backups(&store, [10, 20, 30].map(|second| origin(second, second))).await;
        assert!(series.prune(&current, &keeping(2, 0)).await.warnings.is_empty());
        assert_eq!(left().await, [20, 30, 31]);

        let without_kit = backups(&store, [origin(40, 40)]).await;
        series.prune(&without_kit, &keeping(1, 0)).await;
        assert_eq!(left().await, [31]);
        assert_eq!(series.kits().await.unwrap()[0].authority, "cd");
    }
}
