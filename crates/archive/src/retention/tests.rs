use std::num::NonZeroUsize;

use jiff::tz::TimeZone;
use proptest::{collection::btree_map, prelude::*, sample::Index};

use super::*;
use crate::{
    Moment, Origin,
    testing::{at, keeping, logged, origin, seeded},
};

fn backup(origin: &Origin) -> Backup<'_> {
    Backup { slot: origin.started_at, origin, is_present: true, log_end: None, restore: None }
}

/// A naive model: checks each backup on its own against every rule, with periods named as in a calendar.
fn naive(all: &[Origin], current: &Origin, retention: &Count) -> Vec<Timestamp> {
    let past = || all.iter().filter(|other| other.started_at <= current.started_at);
    let is_lost = |one: &Origin| past().any(|other| other.started_at > one.started_at && other.revision < one.revision);
    let judged = |origin: &&Origin| origin.started_at <= current.started_at && !is_lost(origin);
    let before =
        |one: &Origin| past().filter(|other| other.started_at < one.started_at).max_by_key(|other| other.started_at);
    let is_kept = |one: &Origin| {
        let newer = || all.iter().filter(judged).filter(|other| other.started_at > one.started_at);
        match retention {
            Count::All => true,
            Count::Newest(count) => newer().count() < count.get(),
            Count::Tiers { counts, zone } => {
                counts.iter().zip(["%F %H %z", "%F", "%G %V", "%Y %m"]).any(|(count, name)| {
                    let period = |origin: &Origin| origin.started_at.to_zoned(zone.clone()).strftime(name).to_string();
                    let later: HashSet<_> = newer().map(period).collect();
                    !later.contains(&period(one)) && later.len() < *count
                })
            }
        }
    };
    let mut expired: Vec<_> = all
        .iter()
        .filter(judged)
        .filter(|origin| *origin != current && !is_kept(origin) && !before(origin).is_some_and(is_lost))
        .map(|origin| origin.started_at)
        .collect();
    expired.sort();
    expired
}

fn retention() -> impl Strategy<Value = Count> {
    let zone = |rule: &str| TimeZone::posix(rule).unwrap();
    let zones = prop_oneof![Just(zone("CET-1CEST,M3.5.0,M10.5.0/3")), Just(zone("NPT-5:45"))];
    prop_oneof![
        1 => Just(Count::All),
        2 => (1..8usize).prop_map(|count| Count::Newest(NonZeroUsize::new(count).unwrap())),
        6 => (prop::array::uniform4(0..4usize), zones).prop_map(|(counts, zone)| Count::Tiers { counts, zone }),
    ]
}

/// The night on which Europe's clocks go back in 2026.
const NIGHT: i64 = 1_792_890_000;

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn agrees_with_the_naive_rule(
        all in btree_map(prop_oneof![-9_000..9_000i64, -900_000..900_000i64, -9_000_000..9_000_000i64], prop_oneof![1 => 995..1000i64, 12 => Just(1000i64)], 1..30)
            .prop_map(|map| map.into_iter().map(|(second, revision)| origin(revision, NIGHT + second)).collect::<Vec<_>>())
            .prop_shuffle(),
        current: Index,
        retention in retention(),
    ) {
        let current = current.get(&all);
        let verdict = Retention { count: retention.clone(), ..keeping(0, 0) }.judge(&all.iter().map(backup).collect::<Vec<_>>(), backup(current));
        prop_assert_eq!(verdict.expired, naive(&all, current, &retention));
    }
}

fn expired(all: &[Origin], keep: usize) -> Vec<Timestamp> {
    let backups: Vec<_> = all.iter().map(backup).collect();
    keeping(keep, 0).judge(&backups, backups[all.len() - 1]).expired
}

#[test]
fn stale_backups_never_push_out_a_good_one() {
    let stale = |second| Origin { possibly_stale: true, ..origin(5, second) };
    let all = [origin(5, 1), stale(2), stale(3), stale(4), origin(6, 5), origin(7, 6)];
    assert_eq!(expired(&all[..4], 2), [at(2)]);
    assert_eq!(expired(&all[..5], 2), []);
    assert_eq!(expired(&all, 2), [at(1), at(2), at(3), at(4)]);
}

#[test]
fn an_emptied_cluster_that_overtakes_the_real_one_still_spares_it_until_a_restore() {
    for emptied in ["c1", "c2"] {
        let of = |cluster: &str, revision, second| Origin { cluster_id: cluster.into(), ..origin(revision, second) };
        let all =
            [of("c1", 900, 1), of(emptied, 5, 2), of(emptied, 950, 3), of(emptied, 999, 4), of("c3", 1_000_005_000, 5)];
        assert_eq!(expired(&all[..4], 1), [at(3)]);
        assert_eq!(expired(&all, 1), [at(1), at(2), at(3), at(4)]);
    }
}

#[test]
fn a_backup_on_request_displaces_nothing_and_goes_by_age() {
    let asked = |second| Origin { unscheduled: true, ..origin(5, second) };
    let all = [origin(5, 1), origin(5, 2), asked(3), asked(4), asked(5), origin(5, 6), origin(5, 14)];
    let expired = |taken: usize| {
        let backups: Vec<_> = all[..taken].iter().map(backup).collect();
        keeping(2, 10).judge(&backups, backups[taken - 1]).expired
    };
    assert_eq!(expired(5), []);
    assert_eq!(expired(6), [at(1)]);
    assert_eq!(expired(7), [at(1), at(2), at(3)]);
}

#[test]
fn a_clone_that_shares_the_path_never_prunes_the_cluster_that_it_came_from() {
    let clone = |second| Origin { cluster_id: "c2".into(), ..origin(1_000_000_900, second) };
    let mut all = vec![origin(900, 1), clone(2), origin(901, 3)];
    for second in 4..9 {
        all.push(clone(second));
        let expired = expired(&all, 1);
        all.retain(|origin| !expired.contains(&origin.started_at));
    }
    assert_eq!(all, [origin(900, 1), clone(2), origin(901, 3), clone(4), clone(8)]);
}

#[test]
fn only_a_policy_with_no_count_and_no_window_keeps_all() {
    let unlimited = Retention { window: None, ..keeping(1, 0) };
    assert_eq!(
        [Retention::keep_all(), keeping(0, 1), unlimited].map(|policy| policy.keeps_all()),
        [true, false, false]
    );
}

#[test]
fn a_stale_backup_stays_as_long_as_the_window_or_the_finest_tier_reaches_it() {
    let stale = |second| Origin { possibly_stale: true, ..origin(5, second) };
    let expired = |all: &[Origin; 3], retention: Retention| {
        let backups = all.each_ref().map(backup);
        retention.judge(&backups, backups[2]).expired
    };
    let all = [stale(1), origin(5, 2), origin(5, 3)];
    assert_eq!(expired(&all, keeping(1, 1)), [at(1), at(2)]);
    assert_eq!(expired(&all, keeping(1, 2)), [at(2)]);
    assert_eq!(expired(&all, keeping(0, 0)), []);
    assert_eq!(expired(&[origin(5, 1), origin(5, 2), stale(3)], keeping(1, 0)), []);
    let daily = Retention { count: Count::Tiers { counts: [0, 2, 0, 0], zone: TimeZone::UTC }, ..keeping(0, 0) };
    assert_eq!(expired(&[origin(5, 1), stale(2), origin(5, 90_000)], daily), []);
}

#[test]
fn a_restore_keeps_its_snapshot_and_the_log_unless_that_would_grow_without_end() {
    for (chain, is_finished, is_base) in [("b", false, true), ("b", true, false), ("a", true, true)] {
        let (all, restore) = ([logged(chain, 10), logged("b", 20)], InUse { path: String::new(), is_finished });
        let backups = [Backup { restore: Some(&restore), ..backup(&all[0]) }, backup(&all[1])];
        let verdict = keeping(1, 0).judge(&backups, backups[1]);
        assert_eq!((verdict.expired, verdict.bases.contains(&at(10))), (vec![], is_base), "{chain} {is_finished}");
    }
}

#[test]
fn the_window_is_counted_back_in_the_schedules_own_age() {
    let horizon = |slots_and_ages: &[(i64, i64)], length| {
        let aged = |&(slot, age): &(i64, i64)| Origin { schedule_age: Some(age), ..origin(5, slot) };
        let all: Vec<_> = slots_and_ages.iter().map(aged).collect();
        window::horizon(&all.iter().map(backup).collect::<Vec<_>>(), Duration::from_secs(length)).as_second()
    };
    let with_outage = [(100, 0), (110, 10), (200, 20), (210, 30)];
    assert_eq!([4, 10, 13, 20, 35].map(|length| horizon(&with_outage, length)), [206, 200, 117, 110, 95]);
    // Created again, not aged at all, and aged by more than the clock allows.
    assert_eq!([(200, 4), (200, 50), (110, 90)].map(|later| horizon(&[(100, 50), later], 15)), [89, 85, 95]);
}

#[test]
fn the_bases_are_those_that_some_point_of_the_window_needs() {
    let bases = |all: &[Origin], (revision, second), horizon, length| {
        let end = Some((1, Moment { revision, time: at(second) }));
        let backups: Vec<_> =
            all.iter().map(|origin| Backup { log_end: origin.log_end(end), ..backup(origin) }).collect();
        let slots = window::bases(&backups, at(horizon), Duration::from_secs(length));
        Vec::from_iter(slots.iter().map(|slot| slot.as_second()).collect::<std::collections::BTreeSet<_>>())
    };
    let busy = [10, 20, 30, 40].map(|revision| logged("c", revision));
    assert_eq!([19, 20].map(|horizon| bases(&busy, (40, 40), horizon, 1000)), [[10], [20]]);
    assert_eq!(bases(&busy, (40, 40), 10, 40), [10, 20, 40], "one in each half of the window");
    assert_eq!(bases(&busy, (25, 25), 10, 1000), [10, 30, 40], "the log has stalled");

    let unchanged = |second| Origin {
        revision: 10,
        at_most: Some(Moment { revision: 10, time: at(second) }),
        ..logged("c", second)
    };
    let idle = [10, 20, 30].map(unchanged);
    assert_eq!(bases(&idle, (10, 10), 10, 1000), [10, 30]);
    assert_eq!(bases(&idle, (10, 30), 10, 1000), [10]);

    let recovered = [logged("c", 10), Origin { at_most: None, ..logged("c", 20) }];
    assert_eq!(bases(&recovered, (40, 40), 30, 1000), [10, 20]);
    let broken = [logged("a", 10), logged("b", 20)];
    assert_eq!([19, 20].map(|horizon| bases(&broken, (40, 40), horizon, 1000)), [vec![10, 20], vec![20]]);
}

#[test]
fn a_stale_backup_is_no_base_and_does_not_take_the_place_of_one() {
    let all = [logged("c", 10), Origin { possibly_stale: true, ..logged("c", 20) }, logged("c", 30)];
    let backups = all.each_ref().map(backup);
    assert_eq!(keeping(1, 5).judge(&backups, backups[2]).bases, [at(10), at(30)].into());
}
