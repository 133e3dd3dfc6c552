//! The stops on the way to a version, the backup before each minor one, and upgrades in place.

use super::*;

fn at(version: &str) -> Moment {
    Moment::settled_with(|model| model.set_version(version)).after(1_000_000)
}

fn asked(moment: &Moment, version: &str) -> Moment {
    let minor = moment.next(0).version.minor();
    moment.set("version", json!(version)).answers(|answer| answer.cluster_minor = minor)
}

fn stops(moment: &Moment) -> Vec<String> {
    moment.plan().status.upgrade.into_iter().flat_map(|upgrade| upgrade.plan).map(|stop| stop.to_string()).collect()
}

#[test]
fn a_plan_stops_at_each_floor_that_the_cluster_has_not_reached() {
    assert_eq!(stops(&asked(&at("3.4.45"), "3.7.1")), ["3.5.33", "3.6.14", "3.7.1"]);
    assert_eq!(stops(&asked(&at("3.5.32"), "3.6.12")), ["3.6.12"]);
    let old = at("3.5.19");
    assert_eq!(
        stops(&asked(&old.answer(1, |answer| answer.version = "3.5.40".into()), "3.6.14")),
        ["3.5.40", "3.6.14"]
    );
    asked(&old, "3.6.14").set("image", json!("own.test/etcd")).says("3.6 needs 3.5.32 or later first");
    asked(&old, "3.8.0").says("no upgrade path beyond 3.7");
    for version in ["3.3.27", "4.5.0"] {
        asked(&old, version).says("is not an etcd version from 3.4.16 on");
    }
}

#[test]
fn authentication_holds_only_the_step_from_3_4_to_3_5() {
    let logging_in = |moment: Moment| moment.answers(|answer| answer.login = Some(Password(1)));
    let (old, held) = (logging_in(at("3.4.44")), "with authentication on");
    asked(&old, "3.5.33").says(held);
    asked(&old, "3.4.45").does_not_say(held);
    asked(&logging_in(at("3.5.33")), "3.6.14").does_not_say(held);
    logging_in(asked(&at("3.4.44"), "3.5.33").stored()).does_not_say(held);
    asked(&at("3.4.44"), "3.5.33").down(1, Running).does_not("delete pod m1");
}

#[test]
fn an_upgrade_waits_for_a_backup_that_is_no_older_than_a_day() {
    let schedule = BackupView { is_schedule: true, ..BackupView::default() };
    let waiting = asked(&at("3.4.45"), "3.5.33").with(|moment| moment.backups = Some(vec![schedule])).stored();
    let taken = waiting.with(|moment| moment.backups.as_mut().unwrap()[0].last_success = Some(waiting.now));
    taken.after(86_400).says("RollingOut").after(1).says("for a backup");
    let since = |moment: Moment| moment.plan().status.upgrade.unwrap().backup_after;
    let earlier = waiting.with(|moment| moment.backups.as_mut().unwrap()[0].last_success = Some(waiting.ago(90_000)));
    assert_eq!(since(earlier.after(5)), Some(waiting.now));
    assert_eq!(since(asked(&waiting, "3.5.34").after(5)), Some(waiting.after(5).now));
    assert_eq!(since(waiting.answer(1, |answer| answer.version = "3.5.33".into())), None);
}

#[test]
fn the_log_is_padded_by_what_its_most_advanced_member_lacks() {
    let padding = asked(&at("3.5.33"), "3.6.14").answers(|answer| answer.applied_index = 100).stored();
    let reached = |index| padding.answer(1, |answer| answer.applied_index = index);
    reached(100_100).does("with 1 entries to go");
    reached(100_101).says("PreparingVersionChange").does("with 1 entries to go");
}

#[test]
fn an_old_pod_gets_a_new_image_once_its_node_has_run_it_and_all_others_serve() {
    let old = asked(&Moment::adopted(3, None, "3.3.27"), "3.4.45").stored();
    let image = old.view(|view| view.wanted.settings.value.image.clone());
    let checked = |index: usize, image: &str| {
        let check = ImageCheck {
            object: ObjectId { name: "check".into(), ..ObjectId::default() },
            image: image.into(),
            outcome: Some(Ok(())),
        };
        old.with(|moment| _ = moment.image_checks.insert(old.names[index].clone(), check))
    };
    checked(1, &image).does("give pod m1 the image").does_not("delete pod check");
    checked(1, &image).pod(2, |pod| pod.ready = false).says("m1 restarts once every member serves");
    checked(1, "other").does("delete pod check");
    checked(1, &image).restarted(1).answer(1, |answer| answer.version = "3.4.45".into()).does("delete pod check");
    old.assigned(2).says("before m2 gets it");
    old.set("size", json!(10)).does_not("try the image");
    let flags = old.set("etcd", json!({"extraArgs": ["--new"]})).view(|view| view.wanted.settings.value.etcd.clone());
    assert_eq!(flags.extra_args, [""; 0]);
}

#[test]
fn a_member_that_died_of_its_upgrade_stays_while_another_could_follow_it() {
    let old = asked(&Moment::adopted(3, None, "3.3.27"), "3.4.45").stored();
    let has_died = |moment: Moment| {
        moment.down(1, Finished).view(|view| view.wanted.died_of_upgrade(view.members().nth(1).unwrap()))
    };
    let dead = old.restarted(1);
    let second = old.restarted(2).answer(2, |answer| answer.version = "3.4.45".into()).stored().restarted(1);
    assert!(has_died(dead.clone()) && has_died(second.clone()));
    for (index, moment) in [
        old.clone(),
        second.restarted(0),
        dead.record(1, |member| member.healthy_on = Some(old.newest_settings())),
        dead.leaving(1, Departure::Failed),
        dead.record(1, |member| member.has_volume = true),
        Moment::settled(3, None).edited().restarted(1),
    ]
    .into_iter()
    .enumerate()
    {
        assert!(!has_died(moment), "case {index}");
    }
}

#[test]
fn authentication_does_not_hold_a_cluster_on_3_4_whose_settings_were_lost() {
    let lost = at("3.4.44").answers(|answer| answer.login = Some(Password(1))).status(|status| status.settings.clear());
    assert!(!lost.view(|view| view.wanted.frozen));
}

#[test]
fn first_members_that_have_begun_hold_only_another_minor_version() {
    let scene = Scene::new(3, VOLUMES);
    scene.until(|model| model.pods.len() == 3);
    let in_state = |state: PodState| (0..3).fold(Moment::of(&scene), |moment, index| moment.down(index, state.clone()));
    let is_held = |state, version: &str| in_state(state).set("version", json!(version)).view(|view| view.wanted.frozen);
    assert!(is_held(Starting, "3.6.14"));
    assert!(!is_held(Starting, "3.5.34") && !is_held(Blocked("image".into()), "3.6.14"));
}

#[test]
fn a_refused_edit_gives_no_old_pod_another_image() {
    let old = asked(&Moment::adopted(3, None, "3.3.27"), "3.4.45").stored();
    let halfway = old.restarted(1).answer(1, |answer| answer.version = "3.4.45".into()).stored();
    halfway.does("try the image").set("size", json!(10)).does_not("try the image");
}

/// Member 1 has just been restarted for a downgrade from 3.6.
fn downgrading_to(version: &str) -> Moment {
    let converted = at("3.6.14").set("version", json!(version)).answers(|answer| {
        (answer.downgrading, answer.cluster_minor, answer.storage_minor) = (true, Some(5), Some(5));
    });
    converted.stored().restarted(1).pod(1, |pod| pod.version = version.into())
}

#[test]
fn the_canary_of_a_downgrade_tries_the_newer_version_only_from_a_patch_that_may_be_upgraded() {
    let failing = |version| downgrading_to(version).down(1, crashing(Crash::Other)).failing(1, 600);
    failing("3.5.32").says("Trying its earlier settings");
    failing("3.5.31").does_not_say("Trying its earlier settings").says("does not come up with the new settings");
}

#[test]
fn a_waiting_canary_goes_back_to_the_newer_version_only_from_a_patch_that_may_be_upgraded() {
    let goes_back = |version| {
        let waiting = downgrading_to(version).pod(1, |pod| pod.settings = "lost".into()).down(2, Running);
        waiting.member(1, |member| member.settings.clone()) != waiting.newest_settings()
    };
    assert!(goes_back("3.5.32") && !goes_back("3.5.31"));
}

#[test]
fn a_member_that_has_yet_to_restart_is_recalled_when_a_downgrade_is_held() {
    let sent = downgrading_to("3.5.33");
    let earlier = sent.next(0).settings;
    let waiting = sent.pod(1, |pod| (pod.settings, pod.version) = (earlier.clone(), "3.6.14".into()));
    assert_ne!(waiting.next(1).settings, earlier);
    assert_eq!(waiting.answers(|answer| answer.downgrading = false).next(1).settings, earlier);
}

#[test]
fn a_refused_edit_recalls_no_member_from_a_patch_that_may_not_be_upgraded() {
    let is_recalled = |version| {
        let held = downgrading_to(version).down(1, Running).set("size", json!(100));
        held.member(1, |member| member.assigned_settings().unwrap().value.version.minor()) == Some(6)
    };
    assert_eq!(["3.5.32", "3.5.31"].map(is_recalled), [true, false]);
    let exited = PodState::Crashing { cause: Crash::Other, message: "lower than determined cluster version".into() };
    let undone = downgrading_to("3.5.31").down(0, Running).down(2, Running).down(1, exited);
    assert_eq!(undone.member(1, |member| member.assigned_settings().unwrap().value.version.minor()), Some(6));
}

#[test]
fn members_go_back_to_the_newer_version_in_an_outage_if_their_data_has() {
    let sent = downgrading_to("3.5.33");
    let versions = |message: &str| {
        let state = PodState::Crashing { cause: Crash::Other, message: message.into() };
        let outage = sent.assigned(2).down(0, Running).down(2, Running).down(1, state);
        [1, 2].map(|index| outage.member(index, |member| member.assigned_settings().unwrap().value.version.minor()))
    };
    assert_eq!(versions("unknown flag"), [Some(5); 2]);
    assert_eq!(versions(r#"discovery failed: version "3.6.0" is not supported"#), [Some(6); 2]);
    assert_eq!(versions("invalid downgrade; server version is lower than determined cluster version"), [Some(6); 2]);
}

#[test]
fn a_leaving_voter_does_not_keep_an_undone_downgrade_going() {
    let sent = downgrading_to("3.5.33").assigned(2).leaving(2, Departure::Failed).down(0, Running).down(2, Running);
    let message = "lower than determined cluster version".into();
    let recalled = sent.down(1, PodState::Crashing { cause: Crash::Other, message }).stored().gone(1);
    assert_eq!(recalled.view(|view| view.wanted.settings.value.version.minor()), Some(6));
}
