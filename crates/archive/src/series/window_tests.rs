//! Retention over whole lives of a schedule, judged by what a restore then finds in the store.

use futures::TryStreamExt;
use proptest::{collection::vec, prelude::*, test_runner::Config};

use super::*;
use crate::{
    Archive, AuthVersion, Count, InUse, Keys, Moment, Point, Pruned, Retention, chain_name,
    testing::{archive, at, chunks, keeping, keys, memory, origin, seeded, segment, snapshot},
};

const INTERVAL: i64 = 10;

#[derive(Clone, Copy, Debug)]
enum Event {
    Write,
    Scheduled,
    Requested,
    /// So many slots pass with no backup.
    Outage(i64),
    /// The log stops being written, but snapshots still name its chain.
    Stall,
    Break,
    Restore,
}

/// A schedule, its cluster and its store. Each event takes at least a second.
struct Life {
    archive: Archive,
    series: Series,
    retention: Retention,
    now: i64,
    revision: i64,
    cluster: u32,
    chain: String,
    is_stalled: bool,
    auth_version: Option<AuthVersion>,
    taken: Vec<Manifest>,
    /// Each point that could be restored when it was new.
    points: Vec<Moment>,
    pruned: Pruned,
}

impl Life {
    async fn new(retention: Retention) -> Self {
        let archive = archive(&memory());
        let mut life = Self {
            series: archive.series("ns", "s"),
            archive,
            retention,
            now: 1000,
            revision: 1,
            cluster: 1,
            chain: chain_name(at(1000), 0),
            is_stalled: false,
            auth_version: None,
            taken: Vec::new(),
            points: Vec::new(),
            pruned: Pruned::default(),
        };
        life.back_up(false).await;
        life
    }

    fn present(&self) -> Moment {
        Moment { revision: self.revision, time: at(self.now) }
    }

    async fn back_up(&mut self, unscheduled: bool) {
        let schedule_age = self.taken.last().map_or(0, |last| {
            let slot = last.origin.started_at.as_second();
            last.origin.schedule_age.unwrap() + next_slot(slot).min(self.now) - slot
        });
        let origin = Origin {
            schedule_age: Some(schedule_age),
            cluster_id: self.cluster.to_string(),
            at_most: Some(self.present()),
            chain: Some(self.chain.clone()),
            unscheduled,
            auth_version: self.auth_version,
            ..origin(self.revision, self.now)
        };
        let manifest =
            self.series.save(at(self.now), origin, &Encoding::default(), chunks(snapshot(512))).await.unwrap();
        self.pruned = self.series.prune(&manifest, &self.retention).await;
        assert!(self.pruned.warnings.is_empty(), "{:?}", self.pruned);
        self.taken.push(manifest);
        self.points.push(self.present());
    }

    async fn live(&mut self, events: &[Event]) {
        for event in events {
            self.now += 1;
            match event {
                Event::Write => {
                    self.revision += 1;
                    if !self.is_stalled {
                        let mut segment = segment(self.revision..=self.revision);
                        segment.revisions[0].seen_at = self.now * 1000;
                        self.series.chain(&self.chain).append(&segment, &Encoding::default()).await.unwrap();
                        self.points.push(self.present());
                    }
                }
                Event::Scheduled => {
                    self.now = next_slot(self.now);
                    self.back_up(false).await;
                }
                Event::Requested => self.back_up(true).await,
                Event::Outage(slots) => self.now += slots * INTERVAL,
                Event::Stall => self.is_stalled = true,
                Event::Break | Event::Restore => {
                    let is_restore = matches!(event, Event::Restore);
                    self.cluster += u32::from(is_restore);
                    self.revision += if is_restore { 1_000_000_000 } else { 1 };
                    (self.chain, self.is_stalled) = (chain_name(at(self.now), 0), false);
                    self.back_up(true).await;
                }
            }
        }
    }

    async fn restores(&self, point: Point) -> bool {
        let Ok(found) = self.archive.resolve(None, point).await else { return false };
        let replays = match &found.replay {
            Some(replay) => {
                let changes = self.archive.changes(replay, replay.base_at_least, &Keys::default());
                changes.try_collect::<Vec<_>>().await.is_ok()
            }
            None => true,
        };
        replays && self.has(file_name(&found.path)).await
    }

    async fn has(&self, object: &str) -> bool {
        self.archive.store.head(object).await.unwrap().is_some()
    }

    /// Steps back from the last backup by single seconds, and counts those in which no backup was overdue.
    fn naive_horizon(&self, window: u64) -> Timestamp {
        let slots: Vec<_> = self.taken.iter().map(|manifest| manifest.origin.started_at.as_second()).collect();
        let (mut second, mut left) = (slots[slots.len() - 1], window);
        while left > 0 {
            second -= 1;
            let last_backup = slots.iter().rfind(|&&slot| slot <= second);
            left -= u64::from(last_backup.is_none_or(|&slot| second < next_slot(slot)));
        }
        at(second)
    }

    async fn ranges(&self) -> Vec<(i64, i64)> {
        let ranges = self.series.restorable_ranges(at(self.now)).await.unwrap();
        ranges.iter().map(|range| (range.from.revision, range.to.revision)).collect()
    }
}

fn next_slot(second: i64) -> i64 {
    (second / INTERVAL + 1) * INTERVAL
}

fn event() -> impl Strategy<Value = Event> {
    prop_oneof![
        8 => Just(Event::Write),
        8 => Just(Event::Scheduled),
        2 => Just(Event::Requested),
        1 => (1..9i64).prop_map(Event::Outage),
        1 => Just(Event::Stall),
        1 => Just(Event::Break),
        1 => Just(Event::Restore),
    ]
}

async fn check_life(newest: usize, window: u64, events: &[Event]) {
    let mut life = Life::new(keeping(newest, window)).await;
    life.live(events).await;
    let horizon = life.naive_horizon(window);
    for point in life.points.iter().filter(|point| point.time >= horizon) {
        assert!(life.restores(Point::Revision(point.revision)).await, "{point} is lost");
        assert!(life.restores(Point::Time(point.time)).await, "the time of {point} is lost");
    }
    let scheduled = life.taken.iter().rev().filter(|manifest| !manifest.origin.unscheduled);
    let counted: Vec<_> = scheduled.take(newest).chain(life.taken.iter().rev().take(newest)).collect();
    let long_ago = life.naive_horizon(2 * window + 2 * INTERVAL.unsigned_abs());
    for manifest in &life.taken {
        let (is_there, time) = (life.has(&manifest.object).await, manifest.origin.started_at);
        if counted.contains(&manifest) || (manifest.origin.unscheduled && time >= horizon) {
            assert!(is_there, "{} was deleted", manifest.object);
        } else if time < long_ago {
            assert!(!is_there, "{} was kept", manifest.object);
        }
    }
    for range in life.series.restorable_ranges(at(life.now)).await.unwrap() {
        for revision in range.from.revision..=range.to.revision {
            assert!(life.restores(Point::Revision(revision)).await, "{range:?} lacks {revision}");
        }
    }
}

proptest! {
    #![proptest_config(Config { cases: 128, ..seeded() })]

    #[test]
    fn every_point_of_the_window_stays_restorable(newest in 1..4usize, window in 1..60u64, events in vec(event(), 1..40)) {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap();
        runtime.block_on(check_life(newest, window, &events));
    }
}

#[tokio::test]
async fn a_break_within_the_hour_leaves_the_way_back() {
    let count = Count::Tiers { counts: [24, 7, 0, 0], zone: jiff::tz::TimeZone::UTC };
    let mut life = Life::new(Retention { count, ..keeping(0, 86_400) }).await;
    life.live(&[Event::Write, Event::Write, Event::Break, Event::Scheduled, Event::Restore, Event::Restore]).await;
    assert!(life.restores(Point::Revision(3)).await);
}

#[tokio::test]
async fn the_window_moves_on_however_few_snapshots_are_counted() {
    let mut life = Life::new(keeping(1, 100)).await;
    life.live(&[Event::Write, Event::Scheduled].repeat(42)).await;
    let keys = keys(&life.archive.store).await;
    let count = |suffix| keys.iter().filter(|key| key.ends_with(suffix)).count();
    assert_eq!((life.ranges().await, count(".json"), count(".seg")), (vec![(31, 43)], 4, 12));
}

#[tokio::test]
async fn an_outage_ages_nothing_out() {
    let mut life = Life::new(keeping(1, 30)).await;
    life.live(&[Event::Write, Event::Scheduled, Event::Outage(100), Event::Restore, Event::Scheduled]).await;
    assert!(life.restores(Point::Revision(1)).await);
}

#[tokio::test]
async fn what_a_restore_used_is_kept_beside_the_count_and_the_window() {
    let mut life = Life::new(keeping(1, 1)).await;
    life.retention.in_use = vec![InUse { path: life.series.path_of(&life.taken[0].origin), is_finished: true }];
    life.live(&[Event::Write, Event::Restore, Event::Scheduled, Event::Scheduled, Event::Scheduled]).await;
    assert!(life.restores(Point::Revision(2)).await);
    life.retention.in_use.clear();
    life.live(&[Event::Scheduled]).await;
    assert!(!life.restores(Point::Revision(2)).await);
}

#[tokio::test]
async fn a_snapshot_that_has_gone_does_not_count() {
    let mut life = Life::new(keeping(2, 1)).await;
    life.live(&[Event::Write, Event::Scheduled]).await;
    life.archive.store.delete(&life.taken[1].object).await.unwrap();
    life.live(&[Event::Write, Event::Scheduled]).await;
    assert!(life.has(&life.taken[0].object).await);
}

#[tokio::test]
async fn the_ranges_are_what_the_store_holds_of_one_history() {
    let mut life = Life::new(Retention::keep_all()).await;
    life.live(&[Event::Write, Event::Scheduled, Event::Write, Event::Break, Event::Write]).await;
    let found = life.series.restorable_ranges(at(life.now)).await.unwrap();
    assert_eq!(life.ranges().await, [(1, 3), (4, 5)]);
    assert!(life.series.still_holds(&found).await.unwrap());

    life.archive.store.delete(&life.taken[0].object).await.unwrap();
    assert!(!life.series.still_holds(&found).await.unwrap() && life.series.has_lost(at(1000)).await.unwrap());
    assert_eq!(life.ranges().await, [(2, 3), (4, 5)]);
    life.series.chain(&life.chain).trim(None).await.unwrap();
    assert_eq!(life.ranges().await, [(2, 3), (4, 4)]);

    (life.cluster, life.revision) = (9, 0);
    life.live(&[Event::Break]).await;
    assert_eq!(life.ranges().await, [(1, 1)], "an emptied cluster has no past");
}

#[tokio::test]
async fn the_first_snapshot_with_new_users_stays_for_the_points_after_it() {
    let mut life = Life::new(keeping(1, 1000)).await;
    life.auth_version = Some(AuthVersion(4));
    life.series.chain(&life.chain).mark_users(AuthVersion(4), life.present()).await.unwrap();
    life.live(&[Event::Write, Event::Scheduled, Event::Write]).await;
    let point = Point::Revision(life.revision);
    life.live(&[Event::Write, Event::Scheduled, Event::Write, Event::Scheduled]).await;
    assert_eq!(life.archive.resolve(None, point).await.unwrap().users_changed_after, None);
}
