//! What the names at a schedule's path tell, without reading any object.

use std::collections::BTreeMap;

use futures::TryStreamExt;

use crate::{Archive, Error, Moment, names};

/// Of manifests, and of snapshots. That many of both take 16 MiB.
pub(super) const MOST_BACKUPS: usize = 500_000;
const MOST_SCHEDULES: usize = 1000;

#[derive(Default)]
pub(super) struct Index {
    /// The slots of each `<namespace>/<name>` that was asked for, in seconds and in order.
    pub schedules: BTreeMap<String, Vec<i64>>,
    /// Those of every schedule at the path, oldest first. `None` if the credentials may not list them.
    pub snapshots: Option<Vec<Name>>,
    /// Whether the snapshots may be those of several schedules.
    pub is_shared: bool,
    pub inherited: Option<Inherited>,
}

/// What a snapshot's name holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Name {
    pub second: i64,
    pub revision: i64,
    pub is_stale: bool,
}

/// Keys of snapshots that are older than every manifest. coreos/etcd-operator wrote no manifests.
pub(super) struct Inherited {
    pub newest: (String, Moment),
    pub highest: (String, Moment),
}

impl Archive {
    /// `owner` is a schedule's `<namespace>/<name>`.
    pub(super) async fn index(&self, owner: Option<&str>) -> Result<Index, Error> {
        let (root, mut index) = (names::manifests(&self.location.key), Index::default());
        let inherited_before = match (self.add_slots(&mut index, &root, owner).await, owner) {
            // The credentials may be limited to the schedule's own folder.
            (Err(Error::Denied { .. }), Some(owner)) => {
                index = Index { is_shared: true, ..Index::default() };
                self.add_slots(&mut index, &names::manifests_of(&self.location.key, owner), Some(owner))
                    .await
                    .map(|_| i64::MIN)?
            }
            (oldest, _) => oldest?,
        };
        match self.add_snapshots(&mut index, inherited_before).await {
            Err(Error::Denied { .. }) if !index.schedules.is_empty() => {}
            other => other?,
        }
        Ok(index)
    }

    /// Returns the oldest slot of any schedule.
    pub(super) async fn add_slots(&self, index: &mut Index, folder: &str, wanted: Option<&str>) -> Result<i64, Error> {
        let (mut listing, mut count, mut oldest) = (self.store.objects(folder, None), 0, i64::MAX);
        while let Some(object) = listing.try_next().await? {
            let Some((owner, slot)) = names::parse_manifest(&self.location.key, &object.key) else { continue };
            oldest = oldest.min(slot.as_second());
            if wanted.is_some_and(|wanted| wanted != owner) {
                index.is_shared = true;
                continue;
            }
            index.schedules.entry(owner.to_owned()).or_default().push(slot.as_second());
            count += 1;
            self.within_limit(count, MOST_BACKUPS, "manifests")?;
            self.within_limit(index.schedules.len(), MOST_SCHEDULES, "schedules")?;
        }
        index.is_shared |= index.schedules.len() > 1;
        index.schedules.values_mut().for_each(|slots| slots.sort_unstable());
        Ok(oldest)
    }

    async fn add_snapshots(&self, index: &mut Index, inherited_before: i64) -> Result<(), Error> {
        let own = &self.location.key;
        let (mut listing, mut snapshots) = (self.store.beside(&names::snapshots(own)), Vec::new());
        while let Some(object) = listing.try_next().await? {
            let Some((_, at)) = names::parse_snapshot(&object.key).filter(|(of, _)| of == own) else { continue };
            let is_stale = names::is_stale(own, &object.key);
            snapshots.push(Name { second: at.time.as_second(), revision: at.revision, is_stale });
            self.within_limit(snapshots.len(), MOST_BACKUPS, "snapshots")?;
            if at.time.as_second() < inherited_before {
                let found = || (object.key.clone(), at);
                let Inherited { newest, highest } =
                    index.inherited.get_or_insert_with(|| Inherited { newest: found(), highest: found() });
                if (at.time, at.revision) >= (newest.1.time, newest.1.revision) {
                    *newest = found();
                }
                if (at.revision, at.time) >= (highest.1.revision, highest.1.time) {
                    *highest = found();
                }
            }
        }
        snapshots.sort_unstable();
        index.snapshots = Some(snapshots);
        Ok(())
    }

    pub(super) fn within_limit(&self, count: usize, limit: usize, what: &'static str) -> Result<(), Error> {
        if count > limit {
            Err(Error::TooMany { path: self.store.show(&self.location.key), what, limit })
        } else {
            Ok(())
        }
    }
}
