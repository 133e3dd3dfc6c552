use axum::{extract::Request, http::StatusCode, response::IntoResponse};

use super::*;
use crate::testing::{archive, at, chunks, encodings, keys, memory, origin, read, s3_at, serve, snapshot, write};
use crate::{Archive, Retention, testing::keeping};

async fn back_up(series: &Series, second: i64, revision: i64) -> Manifest {
    series.save(at(second), origin(revision, second), &Encoding::default(), chunks(snapshot(512))).await.unwrap()
}

async fn snapshots(store: &Store) -> Vec<String> {
    keys(store).await.into_iter().filter(|key| !key.ends_with(".json")).collect()
}

#[tokio::test]
async fn a_backup_has_the_legacy_name_and_a_manifest_under_its_slot() {
    let store = memory();
    let series = Archive::over(store.client.clone(), "bucket/etcd/db").unwrap().series("ns", "hourly");
    series.save(at(60), origin(1234, 61), &Encoding::default(), chunks(snapshot(512))).await.unwrap();
    assert_eq!(
        keys(&store).await,
        ["etcd/db.manifests/ns/hourly/19700101T000100Z.json", "etcd/db_v1234_1970-01-01-00:01:01"]
    );
    assert!(series.is_taken(&origin(1234, 61)).await.unwrap());
    assert!(!series.is_taken(&origin(1234, 62)).await.unwrap());
}

#[tokio::test]
async fn the_first_writer_of_a_slot_wins_and_the_second_cleans_up() {
    let store = memory();
    let series = archive(&store).series("ns", "s");
    let first = back_up(&series, 1, 5).await;
    assert_eq!(series.save(at(1), origin(6, 2), &Encoding::default(), chunks(snapshot(512))).await.unwrap(), first);
    assert_eq!(back_up(&series, 1, 5).await, first, "a repeat of the winner must not delete it");
    assert_eq!(snapshots(&store).await, ["db_v5_1970-01-01-00:00:01"]);
}

#[tokio::test]
async fn recovery_finds_a_run_wherever_it_was_cut_off() {
    let store = memory();
    let series = archive(&store).series("ns", "s");
    assert_eq!(series.recover(at(1), origin(5, 1)).await.unwrap(), None);

    write(&store, "db_v5_1970-01-01-00:00:01", snapshot(512).slice(1..)).await;
    assert_eq!(series.recover(at(1), origin(5, 1)).await.unwrap(), None);

    write(&store, "db_v5_1970-01-01-00:00:01", snapshot(512)).await;
    let recovered = series.recover(at(1), origin(5, 1)).await.unwrap().unwrap();
    assert_eq!(recovered.size, 544);
    assert_eq!(series.find(at(1)).await.unwrap().unwrap(), recovered);
    assert_eq!(series.recover(at(1), origin(5, 1)).await.unwrap().unwrap(), recovered);
}

#[tokio::test]
async fn an_encoded_run_is_named_so_and_recovered_without_a_key() {
    for (encoding, suffix) in encodings().into_iter().zip(["", ".zst", ".age", ".zst.age"]) {
        let store = memory();
        let series = archive(&store).series("ns", "s");
        let saved = series.save(at(1), origin(5, 1), &encoding, chunks(snapshot(512))).await.unwrap();
        assert_eq!(snapshots(&store).await, [format!("db_v5_1970-01-01-00:00:01{suffix}")]);
        assert_eq!(saved.snapshot_size(), Some(544));

        store.delete(&series.manifest_key(at(1))).await.unwrap();
        let recovered = series.recover(at(1), saved.origin).await.unwrap().unwrap();
        assert_eq!((recovered.size, recovered.sha256), (saved.size, saved.sha256));
    }
}

#[tokio::test]
async fn retention_among_a_thousand_objects_finds_all_of_its_own() {
    let store = memory();
    let series = archive(&store).series("ns", "s");
    for second in 0..1100 {
        back_up(&series, second, second).await;
    }
    assert_eq!(series.prune(&back_up(&series, 1100, 1100).await, &keeping(1, 0)).await.deleted.len(), 1100);
}

#[tokio::test]
async fn retention_goes_by_time_and_touches_only_its_own() {
    let store = memory();
    back_up(&archive(&store).series("other", "s"), 1, 1).await;
    back_up(&archive(&store).series("ns", "s-2"), 2, 1).await;
    back_up(&Archive::over(store.client.clone(), "bucket/db-2").unwrap().series("ns", "s"), 3, 1).await;
    write(&store, "db_v1_1970-01-01-00:00:04", snapshot(512)).await;
    let mut expected = keys(&store).await;

    let series = archive(&store).series("ns", "s");
    back_up(&series, 10, 998).await;
    back_up(&series, 11, 999).await;
    let current = back_up(&series, 12, 1000).await;
    assert_eq!(series.prune(&current, &Retention::keep_all()).await.deleted.len(), 0);
    assert_eq!(series.prune(&current, &keeping(1, 0)).await.deleted.len(), 2);

    expected.extend(["db.manifests/ns/s/19700101T000012Z.json".into(), "db_v1000_1970-01-01-00:00:12".into()]);
    expected.sort();
    assert_eq!(keys(&store).await, expected);
}

#[tokio::test]
async fn backups_of_an_emptied_cluster_do_not_push_out_the_real_ones() {
    let store = memory();
    let series = archive(&store).series("ns", "s");
    let real = back_up(&series, 1, 900).await;
    for second in 2..5 {
        let current = back_up(&series, second, 1).await;
        assert_eq!(series.prune(&current, &keeping(1, 0)).await.ahead.as_ref(), Some(&real));
    }
    assert_eq!(
        snapshots(&store).await,
        ["db_v1_1970-01-01-00:00:02", "db_v1_1970-01-01-00:00:04", "db_v900_1970-01-01-00:00:01"]
    );
    let sibling = Archive::over(store.client.clone(), "bucket/db_v1_1970-01-01-00:00:04.zst.age").unwrap();
    assert_eq!(sibling.highest_sibling_revision().await.unwrap(), Some(900));
    assert_eq!(archive(&store).highest_sibling_revision().await.unwrap(), None);
}

#[tokio::test]
async fn a_manifest_that_is_unreadable_or_names_another_object_is_a_warning() {
    let store = memory();
    let series = archive(&store).series("ns", "s");
    write(&store, "precious", snapshot(512)).await;
    let mut edited = back_up(&series, 1, 1).await;
    edited.object = "precious".into();
    write(&store, &series.manifest_key(at(1)), edited.to_json().unwrap()).await;
    write(&store, &series.manifest_key(at(2)), "{".into()).await;
    let current = back_up(&series, 3, 1).await;
    let before = keys(&store).await;

    let pruned = series.prune(&current, &keeping(1, 0)).await;
    assert_eq!(pruned.warnings.iter().map(Error::reason).collect::<Vec<_>>(), ["ManifestUnreadable"; 2]);
    assert_eq!(keys(&store).await, before);
}

#[tokio::test]
async fn a_loss_is_remembered_though_a_manifest_on_either_side_of_it_cannot_be_read() {
    for unreadable in [1, 2] {
        let store = memory();
        let series = archive(&store).series("ns", "s");
        let real = back_up(&series, 1, 900).await;
        back_up(&series, 2, 1).await;
        back_up(&series, 3, 950).await;
        let (current, key) = (back_up(&series, 4, 1000).await, series.manifest_key(at(unreadable)));
        let manifest = read(&store, &key).await.unwrap();
        write(&store, &key, "{".into()).await;
        assert_eq!(series.prune(&current, &keeping(1, 0)).await.deleted, ["bucket/db_v950_1970-01-01-00:00:03"]);
        write(&store, &key, manifest).await;
        assert_eq!(series.prune(&current, &keeping(1, 0)).await.ahead, Some(real));
    }
}

#[tokio::test]
async fn a_denied_delete_is_a_warning_and_keeps_the_manifest() {
    let source = memory();
    let series = archive(&source).series("ns", "s");
    back_up(&series, 1, 1).await;
    let current = back_up(&series, 2, 2).await;
    let key = series.manifest_key(at(1));
    let manifest = read(&source, &key).await.unwrap();
    let handler = move |request: Request| async move {
        let date = "2026-01-01T00:00:00Z";
        match (request.method().as_str(), request.uri().query()) {
            ("GET", Some(_)) => {
                format!("<R><Contents><Key>{key}</Key><Size>1</Size><LastModified>{date}</LastModified></Contents></R>")
                    .into_response()
            }
            _ if request.uri().path().ends_with(".pin") => StatusCode::NOT_FOUND.into_response(),
            ("GET", None) => {
                ([("etag", "e"), ("last-modified", "Thu, 01 Jan 2026 00:00:00 GMT")], manifest).into_response()
            }
            _ if request.uri().path().ends_with(".json") => panic!("the manifest was deleted"),
            _ => StatusCode::FORBIDDEN.into_response(),
        }
    };
    let locked = Archive { store: s3_at(&serve(axum::Router::new().fallback(handler)).await), ..archive(&source) }
        .series("ns", "s");

    let pruned = locked.prune(&current, &keeping(1, 0)).await;
    assert_eq!(pruned.deleted.len(), 0);
    assert_eq!(
        pruned.warnings.iter().map(Error::to_string).collect::<Vec<_>>(),
        ["the store refused to delete \"bucket/db_v1_1970-01-01-00:00:01\": 403 Forbidden"]
    );
}
