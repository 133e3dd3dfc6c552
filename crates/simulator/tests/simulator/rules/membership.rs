//! Which answers count, and how the records follow etcd's member list.

use super::*;

fn with_listed(moment: &Moment, peer_url: &str, is_learner: bool) -> Moment {
    moment.listing(|list| {
        list.push(EtcdMember { id: MemberId(9), peer_url: peer_url.into(), is_learner, ..list[0].clone() })
    })
}

#[test]
fn an_answer_proves_quorum_only_from_our_member_of_our_cluster() {
    let alone = settled().down(1, Running).down(2, Running);
    let has_quorum = |moment: Moment| moment.view(|view| view.quorum.is_some());
    assert!(!has_quorum(alone.answer(0, |answer| answer.cluster_id = ClusterId(9))));
    assert!(!has_quorum(alone.answer(0, |answer| answer.member_id = MemberId(2))));
    assert!(has_quorum(alone.clone()));
    alone.says("most voters are not seen to serve");
}

#[test]
fn a_member_of_ours_without_a_record_gets_one_and_a_strangers_stops_changes() {
    let (sound, url) = (settled(), "http://db-bbbbbbbbbb.db.ns.svc:2380");
    let voter = with_listed(&sound.set("size", json!(4)), url, false);
    let found = voter.view(|view| view.member("db-bbbbbbbbbb").unwrap().record.clone());
    assert_eq!((found.id, found.peer_url.as_str(), found.has_volume), (Some(MemberId(9)), url, true));
    assert_eq!((found.state, found.settings), (MemberState::Active, sound.newest_settings()));
    with_listed(&sound.set("size", json!(4)), url, true).says("this learner is outdated").does("remove member 9");
    with_listed(&sound.set("size", json!(4)), "http://x:2380", true).says("ForeignMember").does_not("add a learner");
}

#[test]
fn a_member_that_etcd_no_longer_lists_leaves_unless_it_has_yet_to_be_added() {
    let unlisted = settled().listing(|list| _ = list.pop()).down(2, Running);
    let state = |id, state| {
        unlisted.record(2, |member| (member.id, member.state) = (id, state)).member(2, |member| member.state)
    };
    assert_eq!(state(None, MemberState::Joining), MemberState::Joining);
    assert_eq!(state(Some(MemberId(3)), MemberState::Joining), MemberState::Leaving);
    assert_eq!(state(None, MemberState::Active), MemberState::Leaving);
    assert!(settled().down(2, Running).record(2, |member| member.started = false).next(2).started);
}

#[test]
fn a_voter_that_still_answers_as_a_learner_is_not_healthy() {
    let behind = settled().answer(1, |answer| (answer.is_learner, answer.quorum) = (true, Err("learner".into())));
    assert!(!behind.next(1).healthy);
}

#[test]
fn without_quorum_a_late_volume_is_taken_back_if_it_is_active_and_of_this_cluster() {
    let sound = settled();
    let late = sound.without_quorum().gone(2).status(|status| _ = status.members.details.pop());
    let (found, expected) = (late.next(2), sound.next(2));
    assert_eq!((found.id, found.version, found.settings), (expected.id, expected.version, expected.settings));
    for other in [
        late.claim_deleted(2),
        late.volume(2, |volume| volume.record.state = Some(VolumeState::Retired)),
        late.volume(2, |volume| volume.record.cluster_id = Some(ClusterId(9))),
    ] {
        assert_eq!(other.plan().status.members.details.len(), 2);
    }
}

#[test]
fn without_quorum_a_leaving_member_votes_if_it_was_a_voter_and_is_still_listed() {
    let outage = settled().without_quorum();
    let votes = |moment: Moment| moment.member(2, |member| member.is_voter());
    assert!(votes(outage.leaving(2, Departure::Surplus)) && !votes(outage.leaving(2, Departure::Abandoned)));
    assert!(!votes(outage.leaving(2, Departure::Surplus).record(2, |member| member.id = None)));
}

#[test]
fn calls_go_to_the_leader_and_never_to_the_member_that_is_removed() {
    let sound = settled();
    let via = |avoid| sound.view(|view| view.member_to_call(avoid)).unwrap();
    assert_eq!([via(None), via(Some(&sound.names[0]))], [0, 2].map(|index| sound.names[index].clone()));
    assert_eq!(sound.down(0, Running).down(2, Running).view(|view| view.member_to_call(None)).unwrap(), sound.names[1]);
}

#[test]
fn a_change_of_members_that_the_leader_goes_on_refusing_is_put_to_every_voter() {
    let asked = |moment: &Moment, is_ready: bool, seconds| {
        let ready = Reason::Reconciling.because("").condition("Ready", is_ready);
        let waiting = moment.status(|status| ready.set_in(&mut status.conditions, moment.ago(seconds)));
        let via = |entropy| {
            waiting.with(|moment| moment.entropy = entropy).plan().writes.into_iter().find_map(|write| match write {
                Write::Etcd { via, .. } => Some(via),
                _ => None,
            })
        };
        (0..6).map(|entropy| via(entropy).unwrap()).collect::<std::collections::BTreeSet<_>>().len()
    };
    let (adding, removing) = (settled().set("size", json!(4)).stored(), settled().leaving(1, Departure::Surplus));
    assert_eq!([asked(&adding, false, 19), asked(&adding, true, 20), asked(&adding, false, 20)], [1, 1, 3]);
    assert_eq!([asked(&removing, false, 19), asked(&removing, false, 20)], [1, 2]);
    assert_eq!(asked(&adding.down(2, Running), false, 20), 1);
}

#[test]
fn names_use_all_their_letters() {
    let word = settled().view(|view| (0..40).map(|index| view.random_word(&index.to_string(), 24)).collect::<String>());
    assert_eq!(word.chars().collect::<std::collections::BTreeSet<_>>().len(), 27);
}

#[test]
fn a_corrupt_member_is_removed_before_the_alarm_is_cleared_and_only_agreement_clears_it() {
    let hash = |hash| move |answer: &mut Answer| answer.hash = Some(DataHash { revision: 1, compacted: 0, hash });
    let alarmed = settled().alarmed(AlarmKind::Corrupt).status(|status| status.corruption_explained = true);
    alarmed.says("CorruptionUnclear").does_not("clear the");
    alarmed.answers(hash(1)).does("clear the Corrupt alarm");
    alarmed.answers(hash(1)).down(2, Running).says("CorruptionUnclear").does_not("clear the");
    alarmed.answers(hash(1)).down(2, Running).leaving(2, Departure::Corrupt).does("remove member 3");
    Moment::joined(3, 3).alarmed(AlarmKind::Corrupt).says("that is yours to judge");
}

#[test]
fn without_quorum_a_late_volume_gets_the_settings_that_have_worked() {
    let sound = settled();
    let late = sound.edited().without_quorum().gone(2).status(|status| _ = status.members.details.pop());
    assert_eq!(late.member(2, |member| member.settings.clone()), sound.newest_settings());
}

#[test]
fn a_learner_without_a_record_never_counts_as_a_member_to_keep() {
    let found = with_listed(&settled().set("size", json!(4)), "http://db-bbbbbbbbbb.db.ns.svc:2380", true);
    assert_eq!(found.view(|view| view.member("db-bbbbbbbbbb").unwrap().state), MemberState::Leaving);
}
