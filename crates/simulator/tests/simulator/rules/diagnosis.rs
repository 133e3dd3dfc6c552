//! What is wrong with a member, and when that is reason to restart or replace it.

use std::time::Duration;

use super::*;

const MINUTE: Duration = Duration::from_secs(60);

#[test]
fn a_member_is_described_by_its_first_problem() {
    let sound = settled();
    let stopped = Survivor { claim: Some(sound.names[1].clone()), ..Survivor::default() };
    let copy = |member: &mut MemberStatus| member.peer_url = member.peer_url.replace(".ns.", ".other.");
    let starting = sound.down(1, Starting);
    for (moment, expected) in [
        (sound.claim_deleted(1), ""),
        (sound.down(1, crashing(Crash::DataGone)), "its data is gone"),
        (sound.down(1, crashing(Crash::DataCorrupt)), "its data is corrupt"),
        (sound.edited().restarted(1).down(1, crashing(Crash::DataCorrupt)), "etcd exited (log)"),
        (starting.volume(1, |volume| volume.binding = Binding::Lost), "its data is gone"),
        (sound.gone(1).claim_deleted(1), "its data is gone"),
        (starting.clone(), "its pod is starting"),
        (
            starting.claim_deleted(1),
            "its pod is starting, and its volume claim has been deleted, so its data will go with the pod",
        ),
        (starting.volume(1, |volume| volume.binding = Binding::Pending), "its volume claim is not bound"),
        (starting.pod(1, |pod| pod.was_out_of_space = true), "its volume is full"),
        (sound.gone(1), "it has no pod"),
        (sound.gone(1).status(|status| status.survivor = Some(stopped)), "it is stopped for a restore"),
        (sound.set("size", json!(0)).stored().gone(1), "it is hibernated"),
        (sound.without_quorum().record(1, copy), "its volume is a copy"),
        (sound.terminating(1, 0), "its pod is terminating"),
        (sound.down(1, Running), "it could not be asked"),
        (sound.without_quorum(), "it cannot serve a linearizable read (no leader)"),
        (sound.answer(1, |answer| answer.cluster_id = ClusterId(9)), "it belongs to another etcd cluster, 9"),
        (sound.answer(1, |answer| answer.member_id = MemberId(9)), "it answers as another member, 9"),
    ] {
        assert_eq!(moment.next(1).problem, expected);
    }
}

#[test]
fn a_failure_is_a_members_own_only_if_a_new_member_would_not_have_it() {
    let (sound, edited) = (settled(), settled().edited());
    let unschedulable = |stranded| Unschedulable { message: String::new(), stranded };
    let exited = |moment: Moment| moment.down(1, crashing(Crash::Other)).pod(1, |pod| pod.has_exited = true);
    let proven = edited.restarted(2).stored().restarted(1);
    let adopted = Moment::adopted(3, VOLUMES, "3.4.45");
    for (index, (moment, is_its_own)) in [
        (sound.down(1, unschedulable(false)), false),
        (edited.restarted(1).down(1, unschedulable(true)), true),
        (edited.restarted(1).terminating(1, 0), true),
        (exited(proven.clone()), true),
        (exited(proven.down(2, Running)), false),
        (exited(edited.restarted(1).restarted(2).pod(2, sidecar(false))), false),
        (adopted.down(1, Running), true),
        (adopted.down(1, Running).pod(1, |pod| pod.inherited = None), false),
    ]
    .into_iter()
    .enumerate()
    {
        assert_eq!(moment.member(1, |member| member.failed_pod().is_some()), is_its_own, "case {index}");
    }
}

#[test]
fn a_member_is_restarted_halfway_to_its_replacement_and_gets_the_other_half_to_recover() {
    let down = settled().down(1, crashing(Crash::Other));
    down.failing(1, 29).does_not("delete pod");
    down.failing(1, 30).does("delete pod m1");

    let is_lost = |moment: Moment| moment.member(1, |member| member.has_failed_for_good(MINUTE));
    let restarted = |seconds| down.failing(1, 60).pod(1, |pod| pod.created = down.ago(seconds));
    assert_eq!([29, 30, 59, 60].map(|seconds| is_lost(restarted(seconds))), [false, true, true, false]);
    assert_eq!([44, 45, 46].map(|seconds| is_lost(down.failing(1, 60).terminating(1, seconds))), [false, true, true]);
    assert!(is_lost(Moment::settled(3, None).down(1, crashing(Crash::Other)).failing(1, 60)));
}

#[test]
fn first_members_that_hang_before_they_start_are_restarted_in_turn_except_for_one() {
    let hang = |moment: Moment, index, seconds| {
        let since = moment.ago(seconds);
        let unstarted = moment.record(index, |member| (member.started, member.healthy_on) = (false, None));
        let silent = unstarted.down(index, Running).pod(index, |pod| pod.running_since = Some(since));
        silent.failing(index, 100).listing(|members| members.iter_mut().for_each(|member| member.started = false))
    };
    for class in [VOLUMES, None] {
        let one = hang(Moment::settled(7, class).set("replaceAfter", json!("1h")), 4, 90);
        one.does_not("delete pod");
        hang(one.clone(), 5, 29).does_not("delete pod");
        let two = hang(one, 5, 30);
        two.does("delete pod m5").says("Bootstrapping: Restarting m5");
        two.failing(5, 29).does_not("delete pod");
        two.record(5, |member| member.started = true).does_not("delete pod");
        two.down(4, Starting).does_not("delete pod");
        two.without_quorum().does_not("delete pod");
        two.pod(5, |pod| pod.version = "3.6.14".into()).does_not("delete pod");
        two.after(89).does("delete pod m5");
        two.after(90).does_not("delete pod");
        let three = hang(two, 6, 31);
        three.does("delete pod m6");
        three.terminating(6, 0).does_not("delete pod");
        three.pod(6, |pod| pod.created = three.ago(29)).does_not("delete pod");
    }
}

#[test]
fn no_time_counts_against_a_member_while_it_is_defragmented() {
    let sound = settled();
    let is_failing = |index: usize, calls, state| {
        let member = sound.names[index].clone();
        let record = Defragmentation { member, member_id: MemberId(2), db_size: 1, calls, out_of_service: true };
        sound.status(|status| status.defragmentation = Some(record)).down(1, state).next(1).failing_since.is_some()
    };
    assert!(!is_failing(1, 1, Running));
    assert!(is_failing(1, 0, Running) && is_failing(2, 1, Running) && is_failing(1, 1, Starting));
}

#[test]
fn a_voter_that_is_not_ready_holds_the_others_unless_it_leaves_or_all_lack_their_sidecar() {
    let sound = settled();
    let may_stop = |moment: Moment| moment.member(1, |member| member.others_serve());
    let unready = sound.pod(2, |pod| pod.ready = false);
    assert!(may_stop(unready.leaving(2, Departure::Surplus)));
    assert!(may_stop(sound.pod(1, sidecar(false)).pod(2, sidecar(false))));
    assert!(!may_stop(unready.pod(1, sidecar(false))) && !may_stop(sound.pod(2, sidecar(false))));
    assert!(!may_stop(sound.down(2, Running).pod(2, |pod| pod.ready = true)));
}

#[test]
fn the_readiness_of_an_old_pod_does_not_count_without_quorum() {
    let seems_to_serve = |moment: Moment| moment.pod(1, |pod| pod.ready = true).member(1, |it| it.seems_to_serve());
    let adopted = Moment::adopted(3, VOLUMES, "3.4.45");
    assert!(!seems_to_serve(adopted.without_quorum()));
    assert!(seems_to_serve(adopted) && seems_to_serve(settled().without_quorum()));
}

#[test]
fn a_member_that_has_never_been_healthy_is_no_trouble_while_it_may_be_starting() {
    let new = settled().record(1, |member| member.healthy_on = None);
    for (state, patience) in [(Starting, 600), (Running, 30)] {
        let down = new.set("replaceAfter", json!("1h")).down(1, state);
        down.failing(1, patience - 1).says("Bootstrapping: Waiting for m1");
        down.failing(1, patience).says("MemberUnhealthy: m1");
    }
    new.down(1, crashing(Crash::Other)).says("MemberUnhealthy: m1");
    settled().down(1, Starting).says("MemberUnhealthy: m1");
}

#[test]
fn what_stops_all_changes_is_said_first() {
    let (sound, no_access) = (settled(), Reason::CredentialsNeeded.because("log in"));
    sound.with(|moment| moment.no_access = Some(no_access)).says("CredentialsNeeded: log in");
    sound.dropped().set("size", json!(4)).says("RevisionDropped").does_not("add a learner").does("take m0 out");
    let copy = |member: &mut MemberStatus| member.peer_url = member.peer_url.replace(".ns.", ".other.");
    sound.without_quorum().record(1, copy).says("CopiedVolumes").does("delete pod m1 at once");
    sound.pod(1, sidecar(false)).says("m1: no sidecar, so it is out of the client Service");
    let unready = (0..3).fold(sound, |moment, index| moment.pod(index, |pod| pod.ready = false));
    unready.says("NoMemberServing");
    Moment::adopted(3, None, "3.3.27").with(|moment| moment.client_service = Child::Missing).says("NoClientService");
}
