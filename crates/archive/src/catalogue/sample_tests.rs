//! Paths with more backups than a restore reads.

use proptest::prelude::*;

use super::*;
use crate::{
    Encoding, Origin,
    testing::{Tiered, archive, at, backups, logged, memory, origin, seeded, segment, write},
};

async fn base(archive: &Archive, point: Point) -> Result<i64, Error> {
    archive.resolve(None, point).await.map(|found| names::parse_snapshot(&found.path).unwrap().1.revision)
}

fn manifest(second: i64) -> String {
    names::manifest("db", "ns/s", at(second))
}

/// A backup every ten revisions, in the chain "0" up to 1000 and in "1" from 1010 to 2000.
async fn two_chains() -> (std::sync::Arc<Tiered>, Archive) {
    let (tiers, store) = Tiered::store();
    backups(&store, (1..=200).map(|n| logged(if n <= 100 { "0" } else { "1" }, n * 10))).await;
    for (chain, revisions) in [("0", 11..=1005), ("1", 1011..=2005)] {
        archive(&store).series("ns", "s").chain(chain).append(&segment(revisions), &Encoding::default()).await.unwrap();
    }
    (tiers, archive(&store))
}

#[tokio::test]
async fn as_many_manifests_are_read_among_a_year_of_backups_as_among_a_few_days() {
    let mut counts = Vec::new();
    for hours in [100, 8760] {
        let (tiers, store) = Tiered::store();
        backups(&store, (1..=hours).map(|hour| logged("0", hour))).await;
        for (point, expected) in [(Point::Latest, hours), (Point::Revision(50), 50), (Point::Time(at(50)), 50)] {
            assert_eq!(base(&archive(&store), point).await.unwrap(), expected);
        }
        counts.push(tiers.manifests_read());
    }
    assert!(counts[0] == counts[1] && counts[0] < 60, "{counts:?}");
}

#[tokio::test]
async fn an_archived_object_blocks_only_the_points_that_need_it() {
    let (tiers, archive) = two_chains().await;
    tiers.archive(|key| key.contains("/0/") || (key.ends_with(".json") && *key <= *manifest(500)));
    for point in [Point::Latest, Point::Revision(2003), Point::Time(at(2003))] {
        assert_eq!(base(&archive, point).await.unwrap(), 2000, "{point}");
    }
    assert_eq!(base(&archive, Point::Revision(1013)).await.unwrap(), 1010);
    assert!(base(&archive, Point::Revision(2006)).await.unwrap_err().is_after_end());
    for (point, needed) in [
        (Point::Revision(305), manifest(300)),
        (Point::Time(at(305)), manifest(300)),
        (Point::Revision(705), "/0/".into()),
    ] {
        let error = base(&archive, point).await.unwrap_err();
        assert!(error.reason() == "ObjectArchived" && error.to_string().contains(&needed), "{point}: {error}");
    }
    let listing = Prefix::over(archive.store.clone(), "db").list().await.unwrap();
    assert_eq!((listing.snapshots.len(), listing.windows.len()), (200, 1));

    tiers.archive(|key| key == manifest(2000));
    assert!(base(&archive, Point::Latest).await.unwrap_err().to_string().contains(&manifest(2000)));
}

#[tokio::test]
async fn latest_does_not_pass_over_an_archived_backup_from_before_a_loss() {
    let (tiers, store) = Tiered::store();
    backups(&store, (1..=300).map(|second| origin(if second > 100 { second - 100 } else { second }, second))).await;
    assert_eq!(base(&archive(&store), Point::Latest).await.unwrap_err().reason(), "RevisionWentBack");
    tiers.archive(|key| key.ends_with(".json") && *key <= *manifest(100));
    assert!(base(&archive(&store), Point::Latest).await.unwrap_err().to_string().contains(&manifest(100)));
    backups(&store, [origin(1_000_000_100, 301)]).await;
    assert_eq!(base(&archive(&store), Point::Latest).await.unwrap(), 1_000_000_100);
}

#[tokio::test]
async fn only_a_point_after_the_end_of_a_log_may_yet_be_reached() {
    let (_, archive) = two_chains().await;
    for (revision, expected) in [(5, false), (1007, false), (2006, true)] {
        assert_eq!(base(&archive, Point::Revision(revision)).await.unwrap_err().is_after_end(), expected);
    }
    backups(&archive.store, [Origin { chain: None, ..logged("", 2010) }]).await;
    assert!(!base(&archive, Point::Revision(2011)).await.unwrap_err().is_after_end());
}

#[tokio::test]
async fn a_path_beyond_a_limit_is_refused_and_its_snapshots_can_still_be_named() {
    let store = memory();
    for schedule in 0..1001 {
        write(&store, &names::manifest("db", &format!("ns/{schedule}"), at(1)), "{".into()).await;
    }
    assert!(base(&archive(&store), Point::Latest).await.unwrap_err().to_string().contains("more than 1000 schedules"));

    let store = memory();
    backups(&store, (0..10_010).map(|second| origin(second % 2, second))).await;
    assert_eq!(base(&archive(&store), Point::Latest).await.unwrap_err().reason(), "TooManyObjects");
    let named = Archive::over(store.client.clone(), "bucket/db_v1_1970-01-01-00:00:01").unwrap();
    assert_eq!(named.highest_sibling_revision().await.unwrap(), Some(1));
}

/// A backup every ten seconds. An event happens before the backup of its position.
async fn life(events: &[(i64, u8)]) -> (Archive, Vec<Moment>) {
    let (store, mut moments) = (memory(), Vec::new());
    let (mut revision, mut cluster, mut chain, mut is_idle) = (100, 0, 0, false);
    for position in 0..120 {
        let (second, happens) = (position * 10, |kind| events.contains(&(position, kind)));
        is_idle ^= happens(0);
        revision = if happens(1) { 1 } else { revision + if happens(2) { 1_000_000_000 } else { 0 } };
        cluster += i64::from(happens(2) || happens(3));
        chain += i64::from((1..=4).any(happens));
        let (name, at_most) = (format!("{chain:03}"), Some(Moment { revision, time: at(second) }));
        let origin = Origin {
            cluster_id: cluster.to_string(),
            chain: Some(name.clone()).filter(|_| !happens(5)),
            possibly_stale: happens(5),
            at_most: at_most.filter(|_| !happens(6)),
            ..origin(revision, second)
        };
        backups(&store, [origin]).await;
        moments.push(Moment { revision: revision + 1, time: at(second + 1) });
        if !is_idle {
            let mut written = segment(revision + 1..=revision + 2);
            written.revisions.iter_mut().for_each(|revision| revision.seen_at = (second + 2) * 1000);
            archive(&store).series("ns", "s").chain(&name).append(&written, &Encoding::default()).await.unwrap();
            revision += 2;
        }
    }
    (archive(&store), moments)
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 48, ..seeded() })]

    #[test]
    fn a_sample_gives_what_reading_every_manifest_gives(
        events in prop::collection::vec((0..120i64, 0..7u8), 0..8),
        asked in prop::collection::vec(0..120usize, 3),
    ) {
        tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap().block_on(async {
            let (archive, moments) = life(&events).await;
            let nameless = index::Index { snapshots: None, ..archive.index(None).await.unwrap() };
            let points = asked.iter().flat_map(|&at| [Point::Revision(moments[at].revision), Point::Time(moments[at].time)]);
            for point in points.chain([Point::Latest]) {
                let whole = archive.resolve_in(archive.sample(&nameless, point, 0).await.unwrap(), point).await;
                let brief = |outcome: Result<ResolvedPoint, Error>| outcome.map_err(|error| match error {
                    Error::WentBack { .. } => error.to_string(),
                    _ => format!("{} {}", error.reason(), error.is_after_end()),
                });
                assert_eq!(brief(archive.resolve(None, point).await), brief(whole), "{point}");
            }
        });
    }
}
