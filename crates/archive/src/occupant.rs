//! Keeps a one-shot backup from destroying the object that is already at its path.

use object_store::ObjectStoreExt;

use crate::{
    Archive, Error, Manifest, Origin,
    lineage::is_restored_past,
    location::file_name,
    names::{self, ONE_SHOT_MANIFEST},
    store::STALL,
    upload::copy,
};

/// The outcome of [`Archive::make_room`].
#[derive(Debug, PartialEq, Eq)]
pub enum Room {
    /// The path holds nothing, or an earlier snapshot of the same cluster.
    Free,
    /// What it holds has been copied to this `<bucket>/<key>`.
    KeptAs(String),
    /// The credentials may not read it. See [`Archive::reserve`].
    Unknown,
}

#[derive(Debug, PartialEq, Eq)]
enum Decision {
    Replace,
    KeepFirst,
    Refuse(String),
}

/// What a snapshot of this cluster and revision may do to an earlier one.
///
/// Data that the cluster lacks stays at its path, since a restore that names the path must find it.
fn decide(found: &Origin, cluster_id: &str, revision: i64) -> Decision {
    if is_restored_past(found.revision, revision) {
        Decision::KeepFirst
    } else if found.cluster_id != cluster_id {
        let Origin { revision, cluster_id: theirs, .. } = found;
        Decision::Refuse(format!("it holds revision {revision} of cluster {theirs}, and this is cluster {cluster_id}"))
    } else if found.revision > revision {
        Decision::Refuse(format!("it holds revision {}, and the cluster is now behind that", found.revision))
    } else {
        Decision::Replace
    }
}

impl Archive {
    /// Makes it safe to [`save`](Self::save) a snapshot of this cluster and revision here, or fails.
    pub async fn make_room(&self, cluster_id: &str, revision: i64) -> Result<Room, Error> {
        let (store, key) = (&self.store, self.location.object()?);
        let object = match store.head(key).await {
            Ok(Some(object)) => object,
            Ok(None) => return Ok(Room::Free),
            Err(Error::Denied { .. }) => return Ok(Room::Unknown),
            Err(error) => return Err(error),
        };
        let beside = format!("{key}{ONE_SHOT_MANIFEST}");
        let mut manifest = match Manifest::read(store, &beside).await {
            Ok(manifest) => manifest.filter(|manifest| manifest.size == object.size),
            Err(Error::Manifest { .. } | Error::Denied { .. }) => None,
            Err(error) => return Err(error),
        };
        if let Some(decision) = manifest.as_ref().map(|manifest| decide(&manifest.origin, cluster_id, revision)) {
            // A manifest is written after its object. An older one describes something that was there before.
            let is_current = store.head(&beside).await?.is_some_and(|meta| meta.last_modified >= object.last_modified);
            match decision {
                Decision::Refuse(problem) => return Err(Error::Occupied { path: store.show(key), problem }),
                Decision::Replace if is_current => return Ok(Room::Free),
                Decision::Replace | Decision::KeepFirst => manifest = manifest.filter(|_| is_current),
            }
        }
        let written = jiff::Timestamp::from_second(object.last_modified.timestamp()).unwrap_or_default();
        let dated = names::replaced(key, written);
        match store.head(&dated).await? {
            // An attempt that failed later on has made the copy.
            Some(kept) if kept.size == object.size => {}
            Some(_) => {
                let problem = format!("it cannot be kept as {:?}, which holds something else", store.show(&dated));
                return Err(Error::Occupied { path: store.show(key), problem });
            }
            None => copy(store, key, &dated).await?,
        }
        if let Some(mut manifest) = manifest {
            file_name(&dated).clone_into(&mut manifest.object);
            let beside = format!("{dated}{ONE_SHOT_MANIFEST}");
            let (path, json) = (store.path(&beside)?, manifest.to_json()?);
            store.call("write", &beside, STALL, store.client.put(&path, json.into())).await?;
        }
        Ok(Room::KeptAs(store.show(&dated)))
    }

    /// For credentials that may only write: fails if a one-shot backup has been here before. It succeeds only once.
    pub async fn reserve(&self) -> Result<(), Error> {
        let key = self.location.object()?;
        // A conditional write is the only question that such credentials can ask. The manifest will replace this.
        if self.store.create(&format!("{key}{ONE_SHOT_MANIFEST}"), "{}\n").await? {
            return Ok(());
        }
        let problem = "it has been backed up to before, and the credentials may not read what it holds".to_owned();
        Err(Error::Occupied { path: self.store.show(key), problem })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        Encoding,
        testing::{archive, chunks, keys, memory, origin, read, snapshot, write},
    };

    async fn holding_revision_900() -> Archive {
        let archive = archive(&memory());
        assert_eq!(archive.make_room("c1", 900).await.unwrap(), Room::Free);
        archive.save(origin(900, 0), &Encoding::default(), chunks(snapshot(512))).await.unwrap();
        archive
    }

    async fn kept(archive: &Archive, cluster_id: &str, revision: i64) -> String {
        match archive.make_room(cluster_id, revision).await.unwrap() {
            Room::KeptAs(path) => file_name(&path).to_owned(),
            other => panic!("{other:?}"),
        }
    }

    #[tokio::test]
    async fn only_a_later_snapshot_of_the_same_cluster_replaces_a_backup() {
        let archive = holding_revision_900().await;
        for (cluster_id, revision) in [("c2", 1), ("c2", 5000), ("c1", 899)] {
            let refusal = archive.make_room(cluster_id, revision).await.unwrap_err();
            assert!(refusal.reason() == "PathOccupied" && refusal.to_string().contains("revision 900"), "{refusal}");
        }
        assert_eq!(archive.make_room("c1", 900).await.unwrap(), Room::Free);
        assert_eq!(keys(&archive.store).await, ["db", "db.manifest.json"]);
    }

    #[tokio::test]
    async fn the_backup_from_before_a_restore_is_kept_once_with_its_manifest() {
        let archive = holding_revision_900().await;
        let dated = kept(&archive, "c2", 1_000_000_900).await;
        assert_eq!(kept(&archive, "c2", 1_000_000_901).await, dated);
        assert_eq!(read(&archive.store, &dated).await.unwrap(), snapshot(512));
        let manifest = Manifest::read(&archive.store, &format!("{dated}.manifest.json")).await.unwrap().unwrap();
        assert_eq!((manifest.object, manifest.origin.revision), (dated, 900));
    }

    #[tokio::test]
    async fn an_object_that_no_manifest_describes_is_kept_whole() {
        for content in [snapshot(11 << 20), vec![7; 544].into()] {
            let archive = holding_revision_900().await;
            write(&archive.store, "db", content.clone()).await;
            let dated = kept(&archive, "c1", 901).await;
            assert!(read(&archive.store, &dated).await.unwrap() == content);
            assert_eq!(keys(&archive.store).await.len(), 3);
        }
    }

    #[tokio::test]
    async fn a_path_is_reserved_only_if_no_backup_has_been_there() {
        archive(&memory()).reserve().await.unwrap();
        assert_eq!(holding_revision_900().await.reserve().await.unwrap_err().reason(), "PathOccupied");
    }
}
