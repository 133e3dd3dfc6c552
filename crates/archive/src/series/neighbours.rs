//! Finds the other schedules that write to a schedule's path.

use futures::{StreamExt, TryStreamExt, future::ready};
use jiff::Timestamp;

use super::Series;
use crate::{Error, Manifest, Origin, names, succession};

/// Each costs a listing, at every audit.
const MOST_NEIGHBOURS: usize = 16;

/// Another schedule, and its newest backup.
#[derive(Debug)]
pub struct Neighbour {
    /// `<namespace>/<name>`.
    pub schedule: String,
    pub newest: Origin,
}

impl Series {
    /// The schedules at this path whose newest backup is of another cluster than our backup of `slot`. Those that had
    /// stopped before that cluster was restored from them are left out.
    pub async fn neighbours(&self, slot: Timestamp) -> Result<Vec<Neighbour>, Error> {
        let root = names::manifests(&self.key);
        let folders = self.store.folders(&root).map_ok(|namespace| self.store.folders(&namespace)).try_flatten();
        let folders: Vec<_> = folders.take(MOST_NEIGHBOURS + 1).try_collect().await?;
        let others = folders.iter().filter_map(|folder| folder.strip_prefix(&format!("{root}/")));
        let others: Vec<_> = others.filter(|owner| *owner != self.owner).collect();
        let mut found = Vec::new();
        if others.is_empty() {
            return Ok(found);
        }
        let Some(Manifest { origin: ours, .. }) = self.find(slot).await? else { return Ok(found) };
        for owner in others {
            let Some(newest) = self.last_by(owner, Timestamp::MAX).await? else { continue };
            if newest.cluster_id == ours.cluster_id {
                continue;
            }
            let stopped = succession::last_written(&self.store, &self.key, owner, &newest).await?;
            let then = self.last_by(&self.owner, stopped).await?;
            if !succession::is_predecessor(&newest, &ours, then.as_ref()) {
                found.push(Neighbour { schedule: owner.to_owned(), newest });
            }
        }
        Ok(found)
    }

    /// A schedule's last backup by this time, if its manifest can be read.
    async fn last_by(&self, owner: &str, time: Timestamp) -> Result<Option<Origin>, Error> {
        let slot = |key: &str| Some(names::parse_manifest(&self.key, key)?.1).filter(|slot| *slot <= time);
        let manifests = self.store.objects(&names::manifests_of(&self.key, owner), None);
        let last = manifests.try_fold(None, |last, object| ready(Ok(slot(&object.key).max(last)))).await?;
        let Some(last) = last else { return Ok(None) };
        match Manifest::read(&self.store, &names::manifest(&self.key, owner, last)).await {
            Err(Error::Manifest { .. } | Error::Archived { .. }) => Ok(None),
            read => Ok(read?.map(|manifest| manifest.origin)),
        }
    }
}

#[cfg(test)]
mod tests {
    use crate::{
        Encoding, Origin,
        testing::{archive, at, chunks, memory, origin, snapshot},
    };

    #[tokio::test]
    async fn only_a_schedule_of_another_cluster_that_we_did_not_succeed_is_a_neighbour() {
        let archive = archive(&memory());
        let back_up = async |name: &str, cluster: &str, revision, second| {
            let (series, origin) =
                (archive.series("ns", name), Origin { cluster_id: cluster.into(), ..origin(revision, second) });
            series.save(at(second), origin, &Encoding::default(), chunks(snapshot(512))).await.unwrap();
            series.neighbours(at(second)).await.unwrap().into_iter().map(|other| other.schedule).collect::<Vec<_>>()
        };
        assert_eq!(back_up("hourly", "c1", 10, 10).await, [""; 0]);
        assert_eq!(back_up("daily", "c1", 11, 11).await, [""; 0]);
        assert_eq!(back_up("restored", "c2", 1_000_000_020, 20).await, [""; 0]);
        // So it was a clone, and the original lives on.
        assert_eq!(back_up("hourly", "c1", 30, 30).await, ["ns/restored"]);
        assert_eq!(back_up("restored", "c2", 1_000_000_040, 40).await, ["ns/hourly"]);
        assert_eq!(back_up("staging", "c3", 5, 50).await.len(), 3);
    }
}
