//! Learners, surplus members, and the disruption budget.

use super::*;
use crate::faults::set_claim;

/// m3 is the learner.
fn growing() -> Moment {
    let scene = Scene::settled(3, VOLUMES);
    scene.model().set_size(4);
    Moment::with_learner(&scene)
}

#[test]
fn a_learner_is_promoted_once_it_has_caught_up_and_cannot_start_blank() {
    let caught_up = growing();
    caught_up.says("promoting it").does_not("promote member");
    let prepared = caught_up.with(|moment| moment.join_list = present(caught_up.view(|view| view.join_list()), true));
    prepared.does("promote member 4").with(|moment| moment.budget = present(2, true)).does_not("promote member");
    let behind =
        |entries: u64| caught_up.answers(|answer| answer.applied_index = 5000 - u64::from(answer.is_learner) * entries);
    behind(1000).says("promoting it");
    behind(1002).says("it is catching up");
    caught_up.down(3, Starting).says("Adding m3: its pod is starting");
    let on_new_settings = caught_up.edited().restarted(3).record(3, |member| member.state = MemberState::Joining);
    on_new_settings.pod(3, sidecar(false)).says("Adding m3: no sidecar");
    on_new_settings.down(3, Starting).says("Waiting for m3 to come up");
}

#[test]
fn a_learner_that_cannot_become_what_is_wanted_is_dropped() {
    let learner = growing();
    let down = learner.down(3, Starting);
    for kept in [down.failing(3, 119), learner.edited()] {
        kept.says("Adding m3");
    }
    for dropped in [
        learner.set("size", json!(3)),
        learner.down(3, crashing(Crash::DataGone)),
        learner.volume(3, |volume| volume.shape = "other".into()),
        learner.claim_deleted(3),
        down.edited(),
        down.failing(3, 120),
        learner.edited().assigned(3),
        learner.listing(|list| list[3].peer_url = list[3].peer_url.replace(".svc", ".svc.corp")),
    ] {
        dropped.says("Removing m3").does("remove member 4");
    }
}

#[test]
fn a_replacement_is_added_only_while_all_is_well_and_it_can_have_storage() {
    let (sound, adds) = (settled(), "add a learner");
    let doomed = sound.claim_deleted(2);
    doomed.does(adds).down(1, Running).does_not(adds);
    doomed.edited().assigned(1).does_not(adds);
    sound.set("size", json!(4)).down(1, Running).does(adds);
    sound.set("size", json!(4)).spec(|spec| set_claim(spec, VOLUMES, 0)).does_not(adds);
    assert_eq!(doomed.set("size", json!(10)).view(|view| view.wanted.size), 2);
}

#[test]
fn a_learner_gets_the_settings_that_work_while_a_canary_tries_others() {
    let (sound, edited) = (settled(), settled().edited());
    let are_new = |moment: Moment| {
        moment.view(|view| view.wanted.settings_for_learner(view, None).hash != sound.newest_settings())
    };
    assert!(are_new(edited.assigned(1)));
    assert!(!are_new(edited.assigned(1).down(1, Running)) && !are_new(edited.restarted(1).pod(1, sidecar(false))));
}

#[test]
fn the_member_that_is_least_use_is_the_one_too_many() {
    let surplus = Moment::settled(4, VOLUMES).set("size", json!(3));
    surplus.pod(3, sidecar(true)).says("Removing m3");
    surplus.pod(2, |pod| pod.node = surplus.pods[&surplus.names[3]].node.clone()).says("Removing m2");
    surplus.leaving(2, Departure::Surplus).pod(1, |pod| pod.ready = false).says("m2 is removed once all others serve");
    surplus.leaving(2, Departure::Surplus).does("remove member 3");
    let failing = Moment::settled(5, VOLUMES).leaving(3, Departure::Failed).down(3, Running);
    failing.down(2, crashing(Crash::Other)).failing(2, 30).does("remove member 4");
}

#[test]
fn a_restored_member_makes_room_for_its_replacement_only_under_anti_affinity() {
    let restored = |size| Moment::settled(size, None).pod(1, |pod| pod.seed = Some(SeedState::Done(None)));
    let apart = |moment: Moment| moment.spec(|spec| spec.pod.as_mut().unwrap().anti_affinity = true);
    apart(restored(3)).says("Removing m1");
    apart(restored(2)).does("add a learner");
    restored(3).does("add a learner");
}

#[test]
fn the_budget_allows_one_eviction_unless_that_would_cost_data_or_quorum() {
    let (pair, joined) = (Moment::settled(2, VOLUMES), Moment::joined(3, 3));
    let promoting = growing().set("size", json!(3)).record(3, |member| member.state = MemberState::Promoting);
    let surplus = settled().set("size", json!(1)).leaving(2, Departure::Surplus);
    for (index, (moment, expected)) in [
        (Moment::settled(3, None), 2),
        (Moment::settled(2, None), 2),
        (pair.claim_deleted(1), 2),
        (pair, 1),
        (promoting, 3),
        (growing().set("size", json!(3)).pod(3, |pod| pod.labelled_voter = true), 2),
        (surplus.pod(2, |pod| pod.labelled_voter = false), 1),
        (surplus, 2),
        (joined.source(|source| _ = source.answers.pop_last()), 3),
        (joined, 2),
        (Moment::joined(3, 1), 3),
        (Moment::joined(1, 4), 0),
    ]
    .into_iter()
    .enumerate()
    {
        assert_eq!(moment.view(|view| view.min_available()), expected, "case {index}");
    }
}
