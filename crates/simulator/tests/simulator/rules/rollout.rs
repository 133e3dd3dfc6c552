//! Which member gets new settings, when, and how it is stopped.

use quorate_core::reason::condition::AVAILABLE;

use super::*;

fn in_outage(moment: &Moment, seconds: u64) -> Moment {
    let lost = Reason::QuorumLost.because("").condition(AVAILABLE, false);
    moment.without_quorum().status(|status| lost.set_in(&mut status.conditions, moment.ago(seconds)))
}

/// Status as it stands that many seconds after an outage, or with `None` still in it.
fn available_for(moment: &Moment, seconds: Option<u64>) -> Moment {
    moment.status(|status| {
        for available in [false, seconds.is_some()] {
            let condition = Reason::QuorumLost.because("").condition(AVAILABLE, available);
            condition.set_in(&mut status.conditions, moment.ago(seconds.unwrap_or_default()));
        }
    })
}

fn canary(moment: &Moment) -> Option<String> {
    moment.view(|view| view.wanted.canary(view, None).map(|canary| moment.renamed(canary.name.clone())))
}

#[test]
fn the_member_that_has_begun_goes_first_and_the_leader_last() {
    let edited = settled().edited();
    edited.does("evict pod m1").does_not_say("pauses the cluster");
    edited.assigned(2).does("evict pod m2");
    edited.record(2, |member| member.failed_on = Some(edited.newest_settings())).does("evict pod m2");
    edited.pod(2, sidecar(true)).does("delete pod m2");
    edited.restarted(1).restarted(2).does("move raft leadership to member 2").does_not("evict");
    Moment::settled(2, VOLUMES).edited().says("With fewer than three members").does("evict pod m1");
    assert_eq!(
        edited.restarted(2).record(2, |it| it.failed_on = Some(edited.newest_settings())).next(2).failed_on,
        None
    );
}

#[test]
fn a_restart_waits_for_the_other_members_and_for_the_budget() {
    let edited = settled().edited();
    for unprepared in [
        edited.pod(2, |pod| pod.ready = false),
        edited.pod(2, |pod| pod.labelled_voter = false),
        edited.with(|moment| moment.budget = present(1, true)),
    ] {
        unprepared.says("m1 restarts once every member serves").does_not("evict");
    }
    edited.assigned(1).pod(2, sidecar(false)).says("m2: no sidecar");
}

#[test]
fn only_a_pod_that_may_serve_is_stopped_through_the_budget() {
    let edited = settled().edited();
    edited.down(1, Running).does("delete pod m1").pod(1, |pod| pod.ready = true).does("evict pod m1");
    edited.pod(1, |pod| pod.ready = false).does("evict pod m1");
    edited.down(1, Running).pod(1, sidecar(false)).pod(1, |pod| pod.ready = true).does("evict pod m1");
    Moment::adopted(2, VOLUMES, "3.3.27").edited().does("evict pod m1");
    let mixed = Moment::adopted(3, VOLUMES, "3.3.27").record(2, |member| member.has_volume = false);
    mixed.set("version", json!("3.4.45")).answers(|answer| answer.cluster_minor = Some(3)).does("evict pod");
    for (size, source) in [(1, 2), (3, 1)] {
        Moment::joined(size, source).edited().does("delete pod").does_not_say("pauses the cluster");
    }
    Moment::joined(1, 1).edited().says("pauses the cluster").does("evict pod");
    Moment::joined(3, 3).edited().does("evict pod");
}

#[test]
fn a_silent_voter_that_quorum_may_rest_on_is_not_deleted() {
    let silent = settled().edited().restarted(0).down(1, Running);
    silent.does("delete pod m1");
    let restarting = silent.restarted(2);
    for beside in [restarting.terminating(2, 0), restarting.gone(2), restarting.down(2, Running)] {
        beside.does_not("delete pod m1").says("most voters are not seen to serve").says("quorum may rest on m1");
        beside.pod(1, |pod| pod.ready = true).does("evict pod m1");
        beside.down(1, Finished).does("delete pod m1");
    }
    settled().down(1, Running).gone(2).does_not_say("New settings");
}

#[test]
fn a_voter_that_may_just_have_brought_quorum_back_is_not_deleted() {
    for state in [Starting, crashing(Crash::Other)] {
        let unreported = available_for(&settled().edited(), None).down(1, state.clone());
        unreported.does("delete pod m1");
        for beside in [unreported.down(2, state), unreported.down(2, Running)] {
            beside.does_not("delete pod").says("quorum may rest on m1 or m2");
            beside.pod(1, |pod| pod.was_out_of_memory = true).does("delete pod m1");
            available_for(&beside, Some(9)).does_not("delete pod");
            available_for(&beside, Some(10)).does("delete pod m1");
        }
    }
}

#[test]
fn an_operator_that_is_cut_off_takes_a_ready_pod_as_a_sign_of_quorum() {
    let cut_off = in_outage(&settled().edited().restarted(0).down(0, Running).down(1, Running).down(2, Running), 100);
    cut_off.does("delete pod m1");
    let one_ready = cut_off.pod(0, |pod| pod.ready = true);
    one_ready.does_not("delete pod").says("quorum may rest on m1 or m2");
    one_ready.restarted(2).pod(2, |pod| pod.ready = true).does("delete pod m1");
    in_outage(&settled().edited().restarted(0), 100).down(0, Running).pod(0, |pod| pod.ready = true).does("delete pod");
}

#[test]
fn an_operator_that_is_cut_off_deletes_no_ready_voter_that_joint_quorum_may_need() {
    let mut cut_off = in_outage(&Moment::joined(2, 1).edited(), 100);
    for index in 0..2 {
        cut_off = cut_off.down(index, Running).pod(index, |pod| pod.ready = true);
    }
    cut_off.does_not("delete pod").says("quorum may rest on m0 or m1");
}

#[test]
fn no_pause_is_advised_for_settings_that_the_canary_fails_with() {
    let failed = settled().edited().restarted(2).down(2, crashing(Crash::Other)).down(1, Running);
    failed.does_not("delete pod").says("most voters are not seen to serve").does_not_say("delete");
}

#[test]
fn a_silent_voter_of_two_is_deleted_only_if_no_third_is_to_come() {
    let of_two = Moment::settled(2, VOLUMES).edited().down(1, Running);
    of_two.does("delete pod m1").set("size", json!(3)).does_not("delete pod m1");
}

#[test]
fn a_ready_voter_that_joint_quorum_may_rest_on_is_not_deleted_past_the_budget() {
    let silent = Moment::joined(3, 1).edited().restarted(0).down(1, Running).pod(1, |pod| pod.ready = true);
    silent.does("delete pod m1").restarted(2).terminating(2, 0).does_not("delete pod m1");
}

#[test]
fn a_canary_is_stuck_once_it_has_had_its_time() {
    let trying = settled().edited().restarted(1);
    let running = trying.down(1, Running);
    for failed in [running.pod(1, |pod| pod.has_exited = true), trying.down(1, Finished)] {
        failed.failing(1, 30).says("RollingOut").failing(1, 31).says("RolloutStuck");
    }
    running.failing(1, 600).says("RollingOut").failing(1, 601).says("RolloutStuck");

    let slow = |seconds| trying.pod(1, sidecar(false)).pod(1, |pod| pod.created = trying.ago(seconds));
    slow(599).says("RollingOut: m1: no sidecar");
    for stuck in [slow(600), slow(601), slow(0).pod(1, sidecar(true))] {
        stuck.says("RolloutStuck: m1: no sidecar").does_not("evict");
    }
    trying.answer(1, |answer| answer.version = "3.4.45".into()).says("m1: its image holds etcd 3.4.45");
}

#[test]
fn a_member_is_no_canary_if_it_is_about_to_go_or_can_never_try_the_settings() {
    let (edited, name) = (settled().edited(), Some("m1".to_owned()));
    let assigned = edited.assigned(1);
    assert_eq!([canary(&assigned), canary(&assigned.down(2, Running).gone(1))], [name.clone(), name]);
    for moment in [
        assigned.leaving(1, Departure::Surplus),
        assigned.claim_deleted(1),
        assigned.down(1, crashing(Crash::DataGone)),
        assigned.down(2, Running),
        edited.restarted(1),
        Moment::adopted(3, VOLUMES, "3.4.45"),
    ] {
        assert_eq!(canary(&moment), None);
    }
}

#[test]
fn in_an_outage_a_second_member_tries_new_settings_only_if_little_is_lost() {
    let edited = settled().edited().restarted(1);
    let (broken, unproven) = (Blocked("image".into()), |member: &mut MemberStatus| member.settings = "other".into());
    for (index, (canary, second, outage, has_worked, restarts)) in [
        (Running, broken.clone(), 0, true, true),
        (Running, Finished, 29, true, false),
        (Running, Finished, 30, true, true),
        (Starting, broken.clone(), 29, true, false),
        (Starting, broken.clone(), 30, true, true),
        (Starting, Finished, 30, true, false),
        (broken.clone(), broken.clone(), 30, true, false),
        (broken.clone(), broken.clone(), 30, false, true),
        (broken.clone(), broken.clone(), 29, false, false),
        (broken.clone(), Finished, 30, false, false),
    ]
    .into_iter()
    .enumerate()
    {
        let moment = in_outage(&edited, outage).down(1, canary).down(2, second);
        let moment = if has_worked { moment } else { moment.record(2, unproven) };
        assert_eq!(moment.next(2).settings == edited.newest_settings(), restarts, "case {index}");
    }
    let with_quorum = Moment::settled(5, VOLUMES).edited().restarted(1).down(1, Running).down(2, broken);
    with_quorum.does_not("delete pod m2");
}

#[test]
fn an_outage_has_passed_after_100_s_and_then_members_that_run_restart_last() {
    let edited = settled().edited().down(2, Starting);
    in_outage(&edited, 99).does_not("delete pod");
    in_outage(&edited, 100).does("delete pod m2");
    let unrecorded = in_outage(&settled().edited(), 100).gone(0).assigned(0).gone(1).assigned(1);
    for state in [MemberState::Promoting, MemberState::Joining] {
        let learner = unrecorded.record(2, |member| member.state = state);
        assert_eq!(
            learner.view(|view| view.wanted.needs_restart(view.members().last().unwrap())),
            state == MemberState::Promoting
        );
    }
    assert!(
        !edited.leaving(1, Departure::Surplus).view(|view| view.wanted.needs_restart(view.members().nth(1).unwrap()))
    );
}

#[test]
fn a_canary_tries_its_earlier_settings_only_if_those_are_known_to_start() {
    let trying = settled().edited().restarted(1).down(1, crashing(Crash::Other));
    let (tries, due) = ("Trying its earlier settings", trying.failing(1, 120));
    due.says(tries).does("delete pod m1");
    trying.set("replaceAfter", json!("10m")).failing(1, 300).says(tries).failing(1, 299).does_not_say(tries);
    for moment in [
        trying.failing(1, 119),
        due.record(1, |member| member.failed_on = Some(trying.newest_settings())),
        due.status(|status| status.settings[0].presumed = true).with(|moment| {
            moment.pods.values_mut().filter(|pod| pod.ready).for_each(|pod| pod.inherited = Some(RanAs::Image))
        }),
    ] {
        moment.does_not_say(tries);
    }
    let cut_short = due.stored().restarted(1).record(1, |member| member.settings = member.healthy_on.clone().unwrap());
    assert_eq!(cut_short.without_quorum().down(1, Blocked(String::new())).next(1).failed_on, None);
}

#[test]
fn a_member_is_replaced_for_what_no_restart_can_change() {
    let sound = settled();
    let is_replaced =
        |moment: Moment| moment.view(|view| view.wanted.needs_replacement(view.members().nth(1).unwrap()));
    let run_as = |moment: &Moment, user: i64| {
        let context = from_value(json!({"runAsUser": user})).unwrap();
        moment
            .volume(1, |volume| volume.record.ran_as = Some(RanAs::User(7)))
            .spec(|spec| spec.pod.as_mut().unwrap().security_context = context)
    };
    assert!(is_replaced(run_as(&sound, 8)) && !is_replaced(run_as(&sound, 7)));
    assert!(is_replaced(sound.volume(1, |volume| volume.shape = "other".into())));
    assert!(is_replaced(sound.volume(1, |volume| volume.class = Some("other".into()))));
    let moved = |moment: &Moment| {
        moment.listing(|list| list.iter_mut().for_each(|it| it.peer_url = it.peer_url.replace(".svc", ".svc.corp")))
    };
    let adopted = moved(&Moment::adopted(3, VOLUMES, "3.4.45"));
    assert!(is_replaced(moved(&sound)) && is_replaced(adopted.edited()) && !is_replaced(adopted));
    assert!(!is_replaced(moved(&sound).set("replaceAfter", json!("soon"))));
}

#[test]
fn an_adopted_member_is_the_canary_of_an_edit() {
    assert_eq!(canary(&Moment::adopted(3, VOLUMES, "3.4.45").edited().assigned(1)).as_deref(), Some("m1"));
}

#[test]
fn a_waiting_canary_whose_settings_were_lost_goes_back_only_to_others_that_are_proven() {
    let sound = settled();
    let waiting = sound.edited().assigned(1).pod(1, |pod| pod.settings = "lost".into()).down(2, Running);
    assert_eq!(waiting.member(1, |member| member.settings.clone()), sound.newest_settings());
    let adopted = Moment::adopted(3, VOLUMES, "3.4.45").down(2, Running);
    let ours = adopted.pod(1, |pod| (pod.inherited, pod.settings) = (None, "lost".into()));
    assert_eq!(canary(&ours.pod(2, |pod| pod.state = Blocked("image".into()))), None);
}

#[test]
fn a_refused_edit_leaves_the_recorded_settings_as_they_are() {
    let refused = settled().edited().set("size", json!(10));
    let hashes = |settings: &[SettingsRecord]| settings.iter().map(|it| it.hash.clone()).collect::<Vec<_>>();
    let recorded = hashes(&refused.cluster.status.as_ref().unwrap().settings);
    assert_eq!(refused.view(|view| hashes(&view.status.settings)), recorded);
    assert_eq!(refused.status(|status| status.settings.clear()).view(|view| view.status.settings.len()), 0);
}

#[test]
fn nobody_is_restarted_while_the_members_cannot_be_asked() {
    let stuck = settled().edited().down(1, Blocked("image".into()));
    let refused = |moment: &mut Moment| moment.no_access = Some(Reason::CredentialsNeeded.because(""));
    stuck.does("delete pod m1").with(refused).says("CredentialsNeeded").does_not("delete pod");
}

#[test]
fn a_first_member_without_a_volume_restarts_only_while_no_member_has_answered() {
    let scene = Scene::new(3, None);
    scene.until(|model| model.pods.len() == 3);
    let stuck = (0..3).fold(Moment::of(&scene), |moment, index| moment.down(index, Blocked("image".into()))).edited();
    stuck.does("delete pod");
    let answer = Answer::new(ClusterId(9), MemberId(1), Err("no leader".into()));
    stuck.with(|moment| _ = moment.probes.insert(stuck.names[0].clone(), Ok(answer))).does_not("delete pod");
}
