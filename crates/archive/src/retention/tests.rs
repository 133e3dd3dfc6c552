use std::num::NonZeroUsize;

use jiff::tz::TimeZone;
use proptest::{collection::btree_map, prelude::*, sample::Index};

use super::*;
use crate::{
    Origin,
    testing::{at, keeping, origin, seeded},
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
    let zones = prop_oneof![Just(zone("CET-1CEST,M3.5.0,M10.5.0/3")), Just(zone("IST-5:30"))];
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
