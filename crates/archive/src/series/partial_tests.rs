//! Schedules whose manifests cannot all be read.

use std::sync::Arc;

use super::*;
use crate::{
    InUse, Retention,
    manifest::MOST_READ,
    testing::{Tiered, archive, at, backups, keeping, keys, logged, origin, segment},
};

/// A backup and a segment every ten revisions, in the chain "0" up to 50 and in "1" from 60 to 200.
async fn schedule(archived_until: i64) -> (Arc<Tiered>, Series, Manifest) {
    let (tiers, store) = Tiered::store();
    let (series, chain) = (archive(&store).series("ns", "s"), |revision| if revision <= 50 { "0" } else { "1" });
    let newest = backups(&store, (1..=20).map(|n| logged(chain(n * 10), n * 10))).await;
    for from in (10..200).step_by(10) {
        series.chain(chain(from)).append(&segment(from + 1..=from + 10), &Encoding::default()).await.unwrap();
    }
    let last = series.manifest_key(at(archived_until));
    tiers.archive(move |key| key.ends_with(".json") && *key <= *last);
    (tiers, series, newest)
}

fn trimmed(pruned: &Pruned) -> Vec<(&str, Option<i64>)> {
    pruned.trimmed.iter().map(|trimmed| (trimmed.chain.as_str(), trimmed.up_to)).collect()
}

fn reasons(pruned: &Pruned) -> Vec<&str> {
    pruned.warnings.iter().map(Error::reason).collect()
}

#[tokio::test]
async fn archived_manifests_before_the_window_hold_up_neither_trimming_nor_the_audit() {
    let (_, series, newest) = schedule(20).await;
    let pruned = series.prune(&newest, &keeping(0, 50)).await;
    assert_eq!((trimmed(&pruned), reasons(&pruned)), (vec![("0", None), ("1", Some(150))], vec![]));
    assert_eq!(series.restorable_ranges(at(200)).await.unwrap().last().unwrap().to.revision, 200);
    assert!(!series.has_lost(at(10)).await.unwrap());
}

#[tokio::test]
async fn the_log_that_an_archived_manifest_may_need_stays() {
    let (_, series, newest) = schedule(50).await;
    assert_eq!(trimmed(&series.prune(&newest, &keeping(0, 50)).await), [("1", Some(150))], "it may hold lost data");

    let (_, series, newest) = schedule(150).await;
    let pruned = series.prune(&newest, &keeping(0, 50)).await;
    assert_eq!((trimmed(&pruned), reasons(&pruned)), (vec![], vec!["ObjectArchived"]), "the window starts from it");

    let (_, series, newest) = schedule(70).await;
    let in_use = vec![InUse { path: series.path_of(&origin(70, 70)), is_finished: false }];
    assert_eq!(trimmed(&series.prune(&newest, &Retention { in_use, ..keeping(0, 50) }).await), []);
}

#[tokio::test]
async fn an_archived_manifest_is_named_once_its_backup_should_go() {
    let (_, series, newest) = schedule(20).await;
    assert_eq!(reasons(&series.prune(&newest, &keeping(20, 0)).await), [""; 0]);
    let pruned = series.prune(&newest, &keeping(1, 0)).await;
    assert_eq!((pruned.deleted.len(), reasons(&pruned)), (17, vec!["ObjectArchived"; 2]));
}

#[tokio::test]
async fn an_archived_manifest_that_keeps_an_earlier_backup_is_named() {
    let (tiers, store) = Tiered::store();
    let series = archive(&store).series("ns", "s");
    let newest = backups(&store, (1..=4).map(|number| origin(number, number))).await;
    let counted = series.manifest_key(at(3));
    tiers.archive(move |key| key == counted);
    let pruned = series.prune(&newest, &keeping(2, 0)).await;
    assert_eq!((pruned.deleted.len(), reasons(&pruned)), (0, vec!["ObjectArchived"]));
}

#[tokio::test]
async fn the_backup_that_shows_a_drop_after_an_archived_one_stays() {
    let (tiers, store) = Tiered::store();
    let series = archive(&store).series("ns", "s");
    let newest = backups(&store, [origin(900, 1), origin(5, 2), origin(6, 3), origin(1000, 4)]).await;
    let lost = series.manifest_key(at(1));
    tiers.archive(move |key| key == lost);
    assert_eq!(series.prune(&newest, &keeping(1, 0)).await.deleted, [series.path_of(&origin(6, 3))]);
}

#[tokio::test]
async fn beyond_the_limit_the_log_is_trimmed_only_if_the_window_lies_within_it() {
    let ((tiers, store), last) = (Tiered::store(), MOST_READ as i64 + 100);
    let series = archive(&store).series("ns", "s");
    let newest = backups(&store, (1..=last).map(|revision| logged("0", revision))).await;
    for revisions in [2..=60, 61..=200, 201..=last] {
        series.chain("0").append(&segment(revisions), &Encoding::default()).await.unwrap();
    }
    let before = keys(&store).await.len();
    let pruned = series.prune(&newest, &keeping(0, last as u64 - 50)).await;
    assert_eq!((reasons(&pruned), tiers.manifests_read()), (vec!["TooManyObjects"], MOST_READ));
    assert_eq!(keys(&store).await.len(), before);
    assert_eq!(trimmed(&series.prune(&newest, &keeping(0, 100)).await), [("0", Some(last - 100))]);
}
