//! Which member a cluster without quorum is rebuilt from, and when that member is stopped.

use super::*;

/// Only m0 runs.
fn outage(moment: &Moment) -> Moment {
    moment.without_quorum().down(1, crashing(Crash::Other)).down(2, crashing(Crash::Other))
}

fn request(uid: &str, member: &str) -> SurvivorRestore {
    SurvivorRestore { name: uid.into(), uid: uid.into(), id: uid.into(), member: member.into(), is_deleted: false }
}

fn asked(moment: &Moment) -> Moment {
    moment.with(|it| it.survivor_restores = Some(vec![request("a", &moment.names[0])]))
}

fn answer(moment: &Moment) -> Survivor {
    moment.plan().status.survivor.unwrap_or_default()
}

#[test]
fn status_names_the_most_advanced_survivor_and_how_sure_that_is() {
    let alone = outage(&settled());
    let at = |index, applied_index| move |moment: &Moment| moment.answer(index, |it| it.applied_index = applied_index);
    alone.says("`fromMember: m0` (the most advanced survivor that answers)");
    alone.down(0, Starting).says("(a survivor, though none says how advanced it is)");
    let lost = |moment: &Moment, index| moment.down(index, crashing(Crash::DataGone));
    lost(&lost(&alone, 1), 2).says("`fromMember: m0` (the only survivor)");
    let two = (2..5).fold(Moment::settled(5, VOLUMES).without_quorum(), |moment, index| lost(&moment, index));
    at(0, 9000)(&two).says("`fromMember: m0` (the most advanced survivor)");
    at(1, 9000)(&two).says("`fromMember: m1`");
    at(0, 9000)(&two).answer(0, |answer| answer.member_id = MemberId(9)).says("`fromMember: m1`");
    let unknown = at(0, 9000)(&two).record(0, |member| member.id = None);
    unknown.says("`fromMember: m0`").answer(0, |answer| answer.cluster_id = ClusterId(9)).says("`fromMember: m1`");
    let position = |id| {
        let position = Position { member_id: MemberId(id), applied_index: 9000 };
        two.down(0, Running).with(|moment| _ = moment.positions.insert(two.names[0].clone(), position))
    };
    position(1).says("`fromMember: m0`");
    position(9).says("`fromMember: m1`");
}

#[test]
fn a_survivor_is_stopped_and_kept_so_once_quorum_cannot_return() {
    let alone = asked(&outage(&settled()));
    alone.says("Stopping m0").does("delete pod m0");
    alone.terminating(0, 0).says("Waiting for the old pod m0 on node").does_not("delete pod m0");
    alone.gone(0).says("m0 is stopped").does_not("create a pod for m0");
    assert!(alone.gone(0).view(|view| view.no_majority().message.contains("let the EtcdRestore that has stopped")));
    alone.pod(0, |pod| pod.ready = true).says("the pod of m0 is still ready").does_not("delete pod m0");
    for state in [Starting, Running] {
        let since = |seconds| {
            let time = alone.ago(seconds);
            alone.down(1, state.clone()).pod(1, |pod| (pod.created, pod.running_since) = (time, Some(time)))
        };
        since(29).says("other voters are starting");
        for lost in [since(30), since(31), since(0).volume(1, |volume| volume.binding = Binding::Lost)] {
            lost.says("Stopping m0");
        }
    }
}

#[test]
fn a_member_that_cannot_be_copied_safely_is_refused() {
    let (sound, joined) = (settled(), Moment::joined(3, 3));
    let alone = outage(&sound);
    let promoting = sound.without_quorum().down(2, Finished).record(1, |member| member.state = MemberState::Promoting);
    let taking_over =
        outage(&joined).spec(|spec| spec.bootstrap.as_mut().unwrap().join.as_mut().unwrap().take_over = true);
    for (moment, cause) in [
        (sound.without_quorum().down(0, Finished).down(2, Finished), "are enough for quorum"),
        (promoting, "are enough for quorum"),
        (alone.leaving(0, Departure::Surplus), "is not an active voter"),
        (alone.down(0, Starting).record(0, |member| member.started = false), "is not an active voter"),
        (outage(&Moment::settled(3, None)), "has no volume"),
        (alone.claim_deleted(0), "has been deleted"),
        (outage(&joined), "takeOver is not set"),
    ] {
        let refusal = answer(&asked(&moment)).refusal;
        assert!(refusal.contains(cause), "{cause}: {refusal}");
    }
    assert_eq!(answer(&asked(&taking_over)).refusal, "");
}

#[test]
fn an_answer_stays_with_its_request_until_that_is_deleted() {
    let granted = asked(&outage(&settled())).gone(0).stored();
    let requests = |requests| granted.with(|moment| moment.survivor_restores = Some(requests));
    let (first, second) = (request("a", &granted.names[0]), request("b", &granted.names[0]));
    assert_eq!(answer(&requests(vec![second.clone(), first.clone()])).uid, "a");
    assert_eq!(answer(&requests(vec![second])).uid, "b");
    assert_eq!(answer(&requests(vec![request("a", &granted.names[1])])).member, granted.names[1]);
    assert_eq!(answer(&requests(vec![SurvivorRestore { is_deleted: true, ..first }])).uid, "");
    let applied = |id: &str| {
        granted.status(|status| status.applied_restores.push(AppliedRestore { id: id.into(), ..Default::default() }))
    };
    assert_eq!(answer(applied("a").does("create a pod for m0")).uid, "a");
    applied("other").does_not("create a pod for m0");
}
