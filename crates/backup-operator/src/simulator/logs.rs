//! What followers do, with no reconciler around them.

use std::sync::{Arc, Mutex};

use futures::{TryStreamExt, future::join_all};
use quorate_archive::{Archive, Encoding, Keys, Moment, Replay, Revision, Segment};
use serde_json::json;
use tokio::{
    sync::watch,
    time::{Instant, sleep, timeout},
};

use super::{
    process::Process,
    schedule, seconds, settle, simulate,
    world::{Faults, Shared, World},
};
use crate::{
    clock,
    log::{Budget, End, Progress, Target, follow},
};

/// A cluster and a store of its own, and a follower between them.
struct Log {
    world: Shared,
    archive: Archive,
    target: Target,
    progress: watch::Sender<Progress>,
    failures: Mutex<Vec<String>>,
}

impl Log {
    fn new(budget: &Budget) -> Self {
        let world = Shared::new(World::new(1, json!({}), Faults::None));
        let archive = Archive::over(Arc::new(Process::new(world.clone())), "bucket/db").unwrap();
        let (chain, flush_interval) = (archive.series("ns", "b").chain("c"), seconds(1));
        let target = Target { chain, encoding: Encoding::default(), flush_interval, budget: budget.clone() };
        let progress = watch::Sender::new(Progress::at(Moment { revision: 1, time: clock::now() }, clock::now()));
        Self { world, archive, target, progress, failures: Mutex::default() }
    }

    async fn follow(&self) -> End {
        let failing = |error: &quorate_archive::Error| self.failures.lock().unwrap().push(error.reason().to_owned());
        follow(&Process::new(self.world.clone()), &[], &self.target, &self.progress, failing).await
    }

    async fn following(&self, scenario: impl Future<Output = ()>) {
        tokio::select! {
            biased;
            () = scenario => {}
            end = self.follow() => panic!("{end:?}"),
        }
    }

    /// One each second.
    async fn commit(&self, count: usize, keeping: Option<i64>) {
        for _ in 0..count {
            {
                let etcd = &mut self.world.lock().etcd;
                etcd.commit();
                etcd.compacted = keeping.map_or(0, |keeping| etcd.revision() - keeping);
            }
            sleep(seconds(1)).await;
        }
    }

    async fn stored(&self, revision: i64, time: Option<jiff::Timestamp>) -> Result<Vec<Segment>, String> {
        let replay = Replay { folder: "db.log/ns/b/c".into(), revision, time, base_at_least: 1, base_at_most: None };
        self.archive.changes(&replay, 1, &Keys::default()).try_collect().await.map_err(|error| error.to_string())
    }
}

fn run(scenario: impl AsyncFnOnce()) {
    simulate(1, json!({}), Faults::None, async |_| scenario().await);
}

#[test]
fn a_chain_does_not_go_on_with_another_history_that_has_passed_its_end() {
    run(async || {
        let log = Log::new(&Budget::default());
        for _ in 0..2 {
            log.following(async { tokio::join!(log.commit(3, None), sleep(seconds(6))).0 }).await;
        }
        log.world.lock().etcd.key = "KEY";
        log.commit(3, None).await;
        let end = timeout(seconds(10), log.follow()).await.unwrap();
        assert!(matches!(&end, End::Broken(cause) if cause.contains("revision 7 is not")), "{end:?}");
        assert_eq!(log.target.chain.end_after(0).await.unwrap().unwrap().revision, 7);
    });
}

#[test]
fn a_follower_that_wakes_up_behind_a_trimmed_log_goes_on_from_its_real_end() {
    run(async || {
        let log = Log::new(&Budget::default());
        let mut follower = Box::pin(log.follow());
        timeout(seconds(3), &mut follower).await.unwrap_err();
        sleep(seconds(200)).await;
        // Its successor's segments for revisions 2 to 4 have been trimmed, and that has yet to store 6.
        let revisions = vec![Revision { number: 5, ..Revision::default() }];
        log.target.chain.append(&Segment { revisions, ..Segment::default() }, &Encoding::default()).await.unwrap();
        (2..=6).for_each(|_| log.world.lock().etcd.commit());
        assert!(matches!(timeout(seconds(10), follower).await, Ok(End::Overtaken)));
        assert_eq!(log.progress.borrow().stored.revision, 5, "a restore ends with the segment that begins last");
    });
}

#[test]
fn a_log_outlasts_its_store_although_etcd_keeps_few_revisions() {
    run(async || {
        let log = Log::new(&Budget::default());
        log.following(async {
            log.commit(5, Some(2)).await;
            log.world.lock().store_down_until = Instant::now() + seconds(40);
            log.commit(45, Some(2)).await;
            sleep(seconds(2)).await;
        })
        .await;
        let segments = log.stored(51, None).await.unwrap();
        assert!(segments.len() < 15, "what has piled up goes into one segment");
        assert!(!segments.iter().flat_map(|segment| &segment.revisions).any(|revision| revision.is_caught_up));
        assert_eq!(log.failures.lock().unwrap()[0], "StoreError");
    });
}

#[test]
fn logs_whose_stores_are_down_share_one_budget_and_stop_no_other() {
    run(async || {
        let budget = Budget::default();
        let (hung, healthy) = ([(); 8].map(|()| Log::new(&budget)), Log::new(&budget));
        let all = || hung.iter().chain([&healthy]);
        let scenario = async {
            all().for_each(|log| log.world.lock().etcd.padding = 100 << 10);
            sleep(seconds(2)).await;
            for log in &hung {
                let mut world = log.world.lock();
                world.store_down_until = Instant::now() + seconds(55);
                (0..80).for_each(|_| world.etcd.commit());
            }
            sleep(seconds(10)).await;
            (0..80).for_each(|_| healthy.world.lock().etcd.commit());
            sleep(seconds(30)).await;
            assert_eq!(healthy.progress.borrow().stored.revision, 81);
            // Each has also been sent the rest of a response.
            let sent: usize = hung.iter().map(|log| log.world.lock().etcd.sent).sum();
            assert!((16 << 20..32 << 20).contains(&sent), "{sent}");
            sleep(seconds(40)).await;
        };
        tokio::select! {
            biased;
            () = scenario => {}
            ends = join_all(all().map(Log::follow)) => panic!("{ends:?}"),
        }
        for log in all() {
            let revisions = log.stored(81, None).await.unwrap().into_iter().flat_map(|segment| segment.revisions);
            assert_eq!(revisions.flat_map(|revision| revision.changes).count(), 80);
        }
    });
}

#[test]
fn a_response_that_is_too_large_for_etcd_to_send_is_asked_for_in_fragments() {
    run(async || {
        let log = Log::new(&Budget::default());
        log.world.lock().etcd.needs_fragments = Some(3);
        log.following(log.commit(8, None)).await;
        log.stored(7, None).await.unwrap();
        assert!(log.world.lock().etcd.watches.ends_with(&[true, false]), "it stops asking for them");
    });
}

#[test]
fn a_restart_leaves_the_quiet_time_before_it_restorable() {
    run(async || {
        let log = Log::new(&Budget::default());
        log.following(async {
            log.commit(1, None).await;
            sleep(seconds(100)).await;
        })
        .await;
        let stopped = clock::now();
        sleep(seconds(100)).await;
        log.progress.send_modify(|progress| *progress = Progress::at(progress.stored, clock::now()));
        log.following(log.commit(3, None)).await;
        assert_eq!(log.stored(3, Some(stopped - seconds(32))).await.unwrap()[0].revisions[0].number, 2);
        assert!(log.stored(3, Some(stopped + seconds(5))).await.unwrap_err().contains("outage"));
    });
}

#[test]
fn the_flush_interval_sets_the_number_of_segments_and_is_no_lag() {
    let mut policy = schedule(true);
    (policy["flushInterval"], policy["window"]) = (json!("40s"), json!("1h"));
    simulate(1, policy, Faults::None, async |world| {
        for _ in 0..200 {
            world.lock().etcd.commit();
            sleep(seconds(1)).await;
            assert!(world.lock().status().continuous.is_none_or(|log| log.behind_since.is_none()));
        }
        assert_eq!(world.lock().modified.keys().filter(|key| key.as_ref().ends_with(".seg")).count(), 4);
    });
}

#[test]
fn the_promises_hold_while_segments_are_merged_under_random_faults() {
    for seed in 0..4 {
        let world = simulate(seed, schedule(true), Faults::Random, async |world| {
            for _ in 0..240 {
                world.lock().etcd.commit();
                sleep(seconds(1)).await;
            }
            settle(world, 240).await;
        });
        assert!(world.lock().trace.iter().any(|line| line.contains("/merged/")), "seed {seed}");
    }
}
