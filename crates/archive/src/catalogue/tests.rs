use super::*;
use crate::{
    Encoding, Origin, Series,
    testing::{archive, at, chunks, keeping, keys, memory, origin, segment, snapshot, write},
};

/// Revisions are seen at the second of the same number.
fn base(chain: Option<&str>, revision: i64, at_most: i64) -> Origin {
    let at_most = Some(Moment { revision: at_most, time: at(at_most) });
    Origin { chain: chain.map(str::to_owned), at_most, ..origin(revision, revision) }
}

async fn back_up(series: &Series, origin: Origin) -> Manifest {
    series.save(origin.started_at, origin, &Encoding::default(), chunks(snapshot(512))).await.unwrap()
}

async fn log(series: &Series, chain: &str, ranges: &[(i64, i64)]) {
    for &(first, last) in ranges {
        series.chain(chain).append(&segment(first..=last), &Encoding::default()).await.unwrap();
    }
}

/// Chain 0 reaches from 12 to 30, with a second base at 20 to 22. After a gap, chain 1 reaches from 40 to 45.
async fn history() -> (Archive, Series, Manifest) {
    let archive = archive(&memory());
    let series = archive.series("ns", "s");
    back_up(&series, base(Some("0"), 10, 12)).await;
    back_up(&series, base(Some("0"), 20, 22)).await;
    log(&series, "0", &[(11, 15), (16, 24), (25, 30)]).await;
    let newest = back_up(&series, base(Some("1"), 40, 40)).await;
    log(&series, "1", &[(41, 45)]).await;
    (archive, series, newest)
}

/// The base's revision and the last one to replay, or the refusal.
async fn resolved(archive: &Archive, point: Point) -> Result<(i64, Option<i64>), String> {
    let found = archive.resolve(None, point).await.map_err(|error| format!("{}: {error}", error.reason()))?;
    Ok((names::parse_snapshot(&found.path).unwrap().1.revision, found.replay.map(|replay| replay.revision)))
}

#[tokio::test]
async fn the_base_is_the_newest_snapshot_that_cannot_be_past_the_point() {
    let (archive, ..) = history().await;
    for (point, expected) in [
        (Point::Revision(12), (10, Some(12))),
        (Point::Revision(21), (10, Some(21))),
        (Point::Revision(22), (20, Some(22))),
        (Point::Revision(40), (40, None)),
        (Point::Time(at(21)), (10, Some(30))),
        (Point::Time(at(30)), (20, Some(30))),
        (Point::Latest, (40, Some(45))),
    ] {
        assert_eq!(resolved(&archive, point).await, Ok(expected), "{point}");
    }
    assert_eq!(archive.resolve(Some(("ns", "s")), Point::Revision(12)).await.unwrap().highest_revision, 45);
}

#[tokio::test]
async fn a_point_out_of_reach_is_refused_with_the_nearest_that_exist() {
    let (archive, ..) = history().await;
    for (point, words) in [
        (Point::Revision(11), "before the first point, which is revision 12 at 1970-01-01T00:00:12Z"),
        (Point::Revision(31), "gap. The nearest points are revision 30 at 1970-01-01T00:00:30Z, and revision 40 at"),
        (Point::Time(at(39)), "gap. The nearest points are revision 30"),
        (Point::Time(at(46)), "after the last point, which is revision 45"),
    ] {
        let refusal = resolved(&archive, point).await.unwrap_err();
        assert!(refusal.starts_with("PointUnreachable") && refusal.contains(words), "{refusal}");
    }
}

#[tokio::test]
async fn an_idle_cluster_can_be_restored_to_any_time_up_to_its_last_snapshot() {
    let (archive, series, _) = history().await;
    let idle = Origin {
        started_at: at(100),
        at_most: Some(Moment { revision: 45, time: at(100) }),
        ..base(Some("1"), 45, 45)
    };
    back_up(&series, idle).await;
    assert_eq!(resolved(&archive, Point::Time(at(70))).await, Ok((40, Some(45))));
}

#[tokio::test]
async fn the_log_is_pruned_with_its_snapshots_and_the_rest_stays_restorable() {
    let (archive, series, newest) = history().await;
    log(&series, &crate::chain_name(at(41), 0), &[(50, 51)]).await;
    let segments = async || keys(&archive.store).await.into_iter().filter(|key| key.ends_with(".seg")).count();

    assert_eq!(series.prune(&newest, &keeping(1, 15)).await.deleted, ["bucket/db_v10_1970-01-01-00:00:10"]);
    assert_eq!((segments().await, resolved(&archive, Point::Revision(22)).await), (4, Ok((20, Some(22)))));
    let trimmed = crate::Trimmed { chain: "0".into(), segments: 2, up_to: None };
    assert_eq!(series.prune(&newest, &keeping(1, 0)).await.trimmed, [trimmed]);
    assert_eq!((segments().await, resolved(&archive, Point::Latest).await), (2, Ok((40, Some(45)))));
}

#[tokio::test]
async fn latest_reports_a_damaged_newest_backup_and_passes_over_an_older_one() {
    let (archive, ..) = history().await;
    write(&archive.store, &names::manifest("db", "ns/s", at(10)), "{".into()).await;
    assert_eq!(resolved(&archive, Point::Latest).await, Ok((40, Some(45))));
    write(&archive.store, &names::manifest("db", "ns/s", at(40)), "{".into()).await;
    assert!(resolved(&archive, Point::Latest).await.unwrap_err().contains("19700101T000040Z.json"));
}

#[tokio::test]
async fn latest_refuses_an_emptied_cluster_and_a_shared_path() {
    let (archive, series, _) = history().await;
    let emptied = |revision, second| Origin { cluster_id: "c2".into(), ..origin(revision, second) };
    back_up(&archive.series("other", "s"), emptied(2_000_000_000, 50)).await;
    assert_eq!(resolved(&archive, Point::Latest).await, Ok((2_000_000_000, None)));
    // So it was a clone, and the original lives on.
    log(&series, "1", &[(46, 55)]).await;
    assert!(resolved(&archive, Point::Latest).await.unwrap_err().starts_with("SharedPath"));
    archive.resolve(Some(("ns", "s")), Point::Latest).await.unwrap();

    back_up(&series, emptied(1, 60)).await;
    let refusal = archive.resolve(Some(("ns", "s")), Point::Latest).await.unwrap_err().to_string();
    assert!(refusal.contains("db_v1_") && refusal.contains("db_v40_"), "{refusal}");
}

#[tokio::test]
async fn latest_takes_a_stale_backup_only_if_it_is_ahead_and_says_so() {
    let (archive, series, _) = history().await;
    for (revision, second, is_taken) in [(39, 50, false), (45, 51, false), (46, 52, true)] {
        back_up(&series, Origin { possibly_stale: true, ..origin(revision, second) }).await;
        let found = archive.resolve(None, Point::Latest).await.unwrap();
        assert_eq!((found.possibly_stale, found.path.ends_with(".stale")), (is_taken, is_taken), "{revision}");
    }
}

#[tokio::test]
async fn latest_finds_the_old_operators_objects_by_time() {
    let archive = archive(&memory());
    assert!(resolved(&archive, Point::Latest).await.unwrap_err().starts_with("NoBackup"));
    for key in ["db_v999_2019-02-27-19:00:00", "db_v1000_2019-02-27-20:00:00", "db-2_v5000_2020-01-01-00:00:00"] {
        write(&archive.store, key, snapshot(512)).await;
    }
    assert_eq!(resolved(&archive, Point::Latest).await, Ok((1000, None)));
    write(&archive.store, "db_v1_2019-02-27-21:00:00", snapshot(512)).await;
    assert!(resolved(&archive, Point::Latest).await.unwrap_err().starts_with("RevisionWentBack"));
}

#[tokio::test]
async fn a_plain_snapshot_without_a_manifest_is_known_to_have_no_recipients() {
    let archive = archive(&memory());
    for (key, count) in [("db_v1_2019-02-27-19:00:00", Some(0)), ("db_v2_2019-02-27-20:00:00.zst.age", None)] {
        write(&archive.store, key, snapshot(512)).await;
        let found = archive.resolve(None, Point::Latest).await.unwrap();
        assert_eq!(found.recipients.as_ref().map(Vec::len), count, "{key}");
    }
}

#[tokio::test]
async fn latest_neither_overlooks_the_old_operators_data_nor_borrows_another_schedules() {
    let (archive, ..) = history().await;
    assert_eq!(archive.resolve(Some(("other", "s")), Point::Latest).await.unwrap_err().reason(), "NoBackup");
    write(&archive.store, "db_v9_1970-01-01-00:00:01", snapshot(512)).await;
    assert_eq!(resolved(&archive, Point::Latest).await, Ok((40, Some(45))));
    write(&archive.store, "db_v900_1970-01-01-00:00:02", snapshot(512)).await;
    assert!(resolved(&archive, Point::Latest).await.unwrap_err().contains("db_v900_"));
}

#[tokio::test]
async fn latest_reports_a_log_whose_start_is_gone() {
    let (archive, series, _) = history().await;
    log(&series, "1", &[(46, 47)]).await;
    series.chain("1").trim(Some(45)).await.unwrap();
    assert!(resolved(&archive, Point::Latest).await.unwrap_err().ends_with("lacks revision 41"));
}

#[tokio::test]
async fn a_backup_that_was_recovered_after_a_crash_displaces_no_base() {
    let (archive, series, _) = history().await;
    let recovered = back_up(&series, Origin { at_most: None, ..base(Some("1"), 44, 44) }).await;
    series.prune(&recovered, &keeping(1, 0)).await;
    assert_eq!(resolved(&archive, Point::Revision(45)).await, Ok((40, Some(45))));
}

#[tokio::test]
async fn an_earlier_snapshot_of_the_chain_stands_in_for_one_that_has_gone() {
    let (archive, ..) = history().await;
    archive.store.delete("db_v20_1970-01-01-00:00:20").await.unwrap();
    assert_eq!(resolved(&archive, Point::Revision(25)).await, Ok((10, Some(25))));
}

#[tokio::test]
async fn a_listing_has_each_snapshot_and_only_the_windows_that_can_be_replayed() {
    let (archive, series, newest) = history().await;
    let store = &archive.store;
    write(store, "db_v3_1970-01-01-00:00:03", snapshot(512)).await;
    write(store, "other", snapshot(512)).await;
    store.delete(&newest.object).await.unwrap();
    let list = async || Prefix::over(store.clone(), "db").list().await.unwrap();
    let windows = |listing: Listing| {
        listing.windows.iter().map(|window| (window.from.revision, window.to.revision)).collect::<Vec<_>>()
    };

    let listing = list().await;
    let rows: Vec<_> =
        listing.snapshots.iter().map(|listed| (listed.revision, listed.manifest.is_some(), listed.missing)).collect();
    assert_eq!(
        rows,
        [(Some(3), false, false), (Some(10), true, false), (Some(20), true, false), (Some(40), true, true)]
    );
    assert_eq!(windows(listing), [(12, 30)]);
    series.chain("0").trim(Some(20)).await.unwrap();
    assert_eq!(windows(list().await), [(22, 30)]);
}

#[tokio::test]
async fn the_advice_after_a_new_start_leads_to_the_last_write_before_it() {
    let (archive, series, _) = history().await;
    let at_most = Some(Moment { revision: 1, time: at(50) });
    back_up(&series, Origin { cluster_id: "c2".into(), at_most, ..origin(1, 50) }).await;
    let refusal = resolved(&archive, Point::Latest).await.unwrap_err();
    let (_, advice) = refusal.split_once("earlier data, ask for the time ").expect(&refusal);
    let time = advice.split(',').next().unwrap().parse().unwrap();
    let replay = archive.resolve(None, Point::Time(time)).await.unwrap().replay.unwrap();
    let changes = archive.changes(&replay, 40, &crate::Keys::default());
    let segments: Vec<_> = futures::TryStreamExt::try_collect(changes).await.unwrap();
    assert_eq!(segments.last().unwrap().revisions.last().unwrap().number, 45);
}

#[tokio::test]
async fn each_history_under_one_path_is_listed_named_in_refusals_and_restored_to_its_end() {
    let (archive, series, _) = history().await;
    let of = |cluster: &str, revision, second| Origin { cluster_id: cluster.into(), ..origin(revision, second) };
    back_up(&archive.series("staging", "s"), of("c2", 7, 50)).await;
    let refusal = resolved(&archive, Point::Latest).await.unwrap_err();
    assert!(refusal.contains("c1 (schedule ns/s") && refusal.contains("c2 (schedule staging/s"), "{refusal}");
    // The cluster is emptied under its old ID, while a namesake in another Kubernetes writes between its backups.
    for second in 60..90 {
        back_up(&series, if second % 2 == 0 { of("c1", second - 58, second) } else { of("c3", second + 100, second) })
            .await;
    }
    let refusal = archive.resolve(Some(("ns", "s")), Point::Latest).await.unwrap_err().to_string();
    assert!(refusal.contains("or the history c1.") && refusal.contains("or the history c3"), "{refusal}");

    let listed = Prefix::over(archive.store.clone(), "db").list().await.unwrap().histories;
    let spans: Vec<_> =
        listed.iter().map(|history| (&*history.id, history.from.revision, history.to.revision)).collect();
    assert_eq!(spans, [("c1", 10, 45), ("c2", 7, 7), ("c1-2", 2, 30), ("c3", 161, 189)]);
    for (history, owner) in listed.iter().flat_map(|history| [(history, None), (history, Some(("ns", "s")))]) {
        let found = archive.resolve_among(owner, Some(&history.id), Point::Latest).await.unwrap();
        assert_eq!(found.latest.unwrap().0.revision, history.to.revision, "{}", history.id);
        assert_eq!(archive.provenance(&found.path).await.unwrap().unwrap().1.last_slot, history.last_slot);
    }
    let earlier = archive.resolve_among(None, Some("c1"), Point::Revision(22)).await.unwrap();
    assert_eq!((earlier.replay.unwrap().revision, earlier.highest_revision), (22, 189));
    let unknown = archive.resolve_among(None, Some("c9"), Point::Latest).await.unwrap_err().to_string();
    assert!(unknown.contains("no history \"c9\"") && unknown.contains("c1-2"), "{unknown}");
}

#[tokio::test]
async fn latest_and_the_audit_agree_on_which_schedule_was_succeeded() {
    const ONCE: i64 = 1_000_000_100;
    for (backups, is_shared) in [
        (&[("old", "a", 9), ("new", "b", ONCE)][..], false),
        (&[("old", "a", 8), ("new", "a", 9), ("new", "b", ONCE)], false),
        (&[("old", "a", 9), ("old", "emptied", 1), ("new", "b", ONCE)], false),
        (&[("home", "a", 9), ("away", "b", ONCE), ("home", "c", 2 * ONCE)], false),
        (&[("prod", "a", 9), ("staging", "b", 20)], true),
        (&[("staging", "b", ONCE), ("prod", "a", 9), ("staging", "b", ONCE + 1)], true),
        (&[("staging", "b", ONCE), ("prod", "a", 9), ("staging", "c", 2 * ONCE)], true),
    ] {
        let (archive, mut neighbours) = (archive(&memory()), Vec::new());
        for (second, &(name, cluster, revision)) in (1..).zip(backups) {
            let series = archive.series("ns", name);
            back_up(&series, Origin { cluster_id: cluster.into(), ..origin(revision, second) }).await;
            neighbours = series.neighbours(at(second)).await.unwrap();
        }
        let refusal = archive.resolve(None, Point::Latest).await.err().map(|error| error.reason());
        assert_eq!((refusal, !neighbours.is_empty()), (is_shared.then_some("SharedPath"), is_shared), "{backups:?}");
    }
}
