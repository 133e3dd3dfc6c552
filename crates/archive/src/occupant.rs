//! Keeps a one-shot backup from destroying the object that is already at its path.

use crate::{
    Archive, Error, Manifest, Origin,
    lineage::is_restored_past,
    location::file_name,
    names::{self, ONE_SHOT_KIT, ONE_SHOT_MANIFEST},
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

/// The outcome of [`Archive::reserve`].
#[derive(Debug, PartialEq, Eq)]
pub enum Reservation {
    /// The key was free, and now holds an empty object for the snapshot to replace.
    Made,
    /// The credentials cannot replace any object, as on GCS, so the store itself refuses a key that is taken.
    NotNeeded,
    /// The store has no conditional write, or ignores the condition. An upload might destroy a backup.
    Impossible,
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
            Ok(Some(object)) if object.size > 0 => object,
            // An empty object is what `reserve` leaves.
            Ok(_) => return Ok(Room::Free),
            Err(Error::Denied { .. }) => return Ok(Room::Unknown),
            Err(error) => return Err(error),
        };
        let beside = format!("{key}{ONE_SHOT_MANIFEST}");
        let mut manifest = match Manifest::read(store, &beside).await {
            Ok(manifest) => manifest.filter(|manifest| manifest.size == object.size),
            Err(Error::Manifest { .. } | Error::Denied { .. } | Error::Archived { .. }) => None,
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
            None => copy(store, key, &dated, object.size).await?,
        }
        if let Some(mut manifest) = manifest {
            file_name(&dated).clone_into(&mut manifest.object);
            store.put(&format!("{dated}{ONE_SHOT_MANIFEST}"), manifest.to_json()?).await?;
        }
        let kit = self.one_shot_kit()?;
        match store.head(&kit).await {
            Ok(Some(found)) => copy(store, &kit, &format!("{dated}{ONE_SHOT_KIT}"), found.size).await?,
            Ok(None) | Err(Error::Denied { .. }) => {}
            Err(error) => return Err(error),
        }
        Ok(Room::KeptAs(store.show(&dated)))
    }

    /// For credentials that may only write: takes the key if it is free, and fails if it holds anything.
    ///
    /// A conditional write is the only question that such credentials can ask. It leaves an empty object, which no
    /// reader accepts as a snapshot, and which a second call cannot tell from a backup. So record the outcome.
    pub async fn reserve(&self) -> Result<Reservation, Error> {
        let (store, key) = (&self.store, self.location.object()?);
        // The store is tested on a key that holds nothing of value. Listings skip names that end like a manifest's.
        let test = format!("{key}.write-test{ONE_SHOT_MANIFEST}");
        store.create(&test, "{}\n").await?;
        let overwrite = store.put(&test, "{}\n").await;
        let honours_conditions = !store.create(&test, "{}\n").await?;
        match overwrite {
            _ if !honours_conditions => return Ok(Reservation::Impossible),
            Err(Error::Denied { .. }) => return Ok(Reservation::NotNeeded),
            other => other?,
        };
        if store.create(key, "").await? {
            return Ok(Reservation::Made);
        }
        let problem = "it holds an object, which the credentials may not read".to_owned();
        Err(Error::Occupied { path: store.show(key), problem })
    }
}

#[cfg(test)]
mod tests {
    use std::{
        collections::BTreeMap,
        sync::{Arc, Mutex},
    };

    use axum::http::{HeaderMap, Method, StatusCode, Uri};
    use bytes::Bytes;

    use super::*;
    use crate::{
        Encoding, Keys,
        location::Location,
        testing::{archive, chunks, keys, memory, origin, read, s3_at, serve, snapshot, write},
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

    type Objects = Arc<Mutex<BTreeMap<String, Bytes>>>;

    /// An S3 that refuses every request but PUT. `on_taken` answers a PUT to a taken key, given whether it is conditional.
    async fn write_only(on_taken: fn(bool) -> StatusCode, backup: Option<&'static str>) -> (Archive, Objects) {
        let objects = Objects::default();
        if let Some(backup) = backup {
            objects.lock().unwrap().insert("/bucket/db".into(), backup.into());
        }
        let shared = objects.clone();
        let handler = move |method: Method, uri: Uri, headers: HeaderMap, body: Bytes| async move {
            let mut objects = shared.lock().unwrap();
            let status = match method {
                Method::PUT if objects.contains_key(uri.path()) => on_taken(headers.contains_key("if-none-match")),
                Method::PUT => StatusCode::OK,
                _ => StatusCode::FORBIDDEN,
            };
            if status == StatusCode::OK {
                objects.insert(uri.path().to_owned(), body);
            }
            (status, [("etag", "e")])
        };
        let store = s3_at(&serve(axum::Router::new().fallback(handler)).await);
        (Archive { store, location: Location::parse("bucket/db").unwrap() }, objects)
    }

    fn conditional(has_condition: bool) -> StatusCode {
        if has_condition { StatusCode::PRECONDITION_FAILED } else { StatusCode::OK }
    }

    #[tokio::test]
    async fn write_only_keys_spare_a_backup_that_has_no_manifest() {
        let (archive, objects) = write_only(conditional, Some("by etcdctl")).await;
        assert_eq!(archive.make_room("c1", 1).await.unwrap(), Room::Unknown);
        for _ in 0..2 {
            assert_eq!(archive.reserve().await.unwrap_err().reason(), "PathOccupied");
        }
        assert_eq!(objects.lock().unwrap()["/bucket/db"], "by etcdctl");
    }

    #[tokio::test]
    async fn write_only_keys_touch_no_backup_on_a_store_without_conditions() {
        let ignores: fn(bool) -> StatusCode = |_| StatusCode::OK;
        let rejects = |has_condition| if has_condition { StatusCode::NOT_IMPLEMENTED } else { StatusCode::OK };
        for on_taken in [ignores, rejects] {
            let (archive, objects) = write_only(on_taken, Some("backup")).await;
            objects.lock().unwrap().insert("/bucket/db.manifest.json".into(), "manifest".into());
            assert_eq!(archive.reserve().await.unwrap(), Reservation::Impossible);
            let objects = objects.lock().unwrap();
            assert!(objects["/bucket/db"] == "backup" && objects["/bucket/db.manifest.json"] == "manifest");
        }
    }

    #[tokio::test]
    async fn write_only_keys_back_up_to_a_free_path() {
        let never_replaces: fn(bool) -> StatusCode =
            |has_condition| if has_condition { StatusCode::PRECONDITION_FAILED } else { StatusCode::FORBIDDEN };
        for (on_taken, expected) in [(never_replaces, Reservation::NotNeeded), (conditional, Reservation::Made)] {
            let (archive, objects) = write_only(on_taken, None).await;
            assert_eq!(archive.reserve().await.unwrap(), expected);
            let saved = archive.save(origin(1, 0), &Encoding::default(), chunks(snapshot(512))).await.unwrap();
            assert!(saved.warning.is_none() && objects.lock().unwrap()["/bucket/db"] == snapshot(512));
        }
    }

    #[tokio::test]
    async fn a_reservation_is_not_taken_for_a_backup() {
        let archive = archive(&memory());
        assert_eq!(archive.reserve().await.unwrap(), Reservation::Made);
        assert_eq!(archive.download(Vec::new(), &Keys::default()).await.unwrap_err().reason(), "ObjectDamaged");
        assert_eq!(archive.make_room("c2", 1).await.unwrap(), Room::Free);
    }
}
