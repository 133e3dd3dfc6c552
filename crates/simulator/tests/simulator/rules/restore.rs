//! The cluster's half of a restore: when a seed fails, waits, is given up or is committed.

use super::*;
use crate::{faults::set_claim, model::Model};

const COMMITS: &str = "Stopping the old members";

fn restoring(class: Option<&str>, until: impl Fn(&Model, &RestoreProgress) -> bool) -> Moment {
    let scene = Scene::settled(3, class);
    scene.model().offer_restore("b");
    scene.until(|model| model.status().restore.as_ref().is_some_and(|restore| until(model, restore)));
    Moment::of(&scene)
}

/// m3 is the member that is to be restored, and m4 its seed, which is at work.
fn seeding(class: Option<&str>) -> Moment {
    let mut moment = restoring(class, |model, restore| model.pods.contains_key(&restore.seed_pod()));
    let restore = progress(&moment).unwrap();
    moment.names.extend([restore.member.clone(), restore.seed_pod()]);
    moment
}

fn staged(moment: &Moment, digest: Option<i64>) -> Moment {
    let staged = StagedSnapshot { starts_at: 77, digest, ..StagedSnapshot::default() };
    moment.pod(4, |pod| pod.seed = Some(SeedState::Done(Some(staged))))
}

/// A seed without a volume that runs etcd.
fn serving(moment: &Moment, revision: i64, hash: u32) -> Moment {
    let quorum = Quorum { revision, has_history: false, members: Vec::new() };
    let answer = Answer::new(ClusterId(9), MemberId(1), Ok(quorum));
    let answer = Answer { hash: Some(DataHash { revision, compacted: 0, hash }), ..answer };
    staged(moment, Some(5)).down(4, Running).with(|it| _ = it.probes.insert(moment.names[4].clone(), Ok(answer)))
}

/// The old pods are gone, and m0 has a pod that does not serve yet.
fn switching(class: Option<&str>) -> Moment {
    restoring(class, |model, restore| {
        restore.phase == SwitchPhase::Switching && model.pods.keys().eq([&restore.member])
    })
}

fn progress(moment: &Moment) -> Option<RestoreProgress> {
    moment.plan().status.restore
}

fn is_given_up(moment: &Moment, before: &Moment) -> bool {
    let member = before.cluster.status.as_ref().unwrap().restore.as_ref().unwrap().member.clone();
    progress(&moment.with(|moment| moment.entropy += 1)).is_none_or(|restore| restore.member != member)
}

fn offer(moment: &Moment, edit: impl FnOnce(&mut Offer)) -> Moment {
    moment.with(|moment| edit(&mut moment.offers.as_mut().unwrap()[0]))
}

#[test]
fn a_seed_fails_by_what_its_pod_and_its_etcd_show() {
    let (on_volume, in_pod) = (seeding(VOLUMES), seeding(None));
    let pinned = Unschedulable { message: "node(s) had volume node affinity conflict".into(), stranded: false };
    let from_member = on_volume.status(|status| status.restore.as_mut().unwrap().from_member = Some("m".into()));
    for (moment, cause) in [
        (on_volume.down(4, Finished), "has ended"),
        (from_member.down(4, pinned.clone()), "cannot start"),
        (serving(&in_pod, 78, 5), "leases ran out"),
        (serving(&in_pod, 77, 6), "does not have the data that was written"),
        (staged(&in_pod, None).down(4, crashing(Crash::Other)), ": log"),
        (staged(&in_pod, None).down(4, Finished), "has ended"),
    ] {
        assert_eq!(progress(moment.says("The seed failed").says(cause)).unwrap().staged, None);
    }
    let full = Unschedulable { message: "full".into(), stranded: false };
    for waiting in [on_volume.down(4, pinned), from_member.down(4, full), on_volume.down(4, Blocked("image".into()))] {
        waiting.says("cannot start").does_not_say("The seed failed");
    }
    serving(&in_pod, 77, 5).says(COMMITS);
    assert_eq!(progress(&staged(&in_pod, None)).unwrap().staged, None);
    assert_eq!(progress(&on_volume.terminating(4, 0).pod(4, |pod| pod.state = Finished)), None);
}

#[test]
fn a_seed_is_given_up_with_its_pod_its_volume_or_its_offer() {
    let seed = seeding(VOLUMES);
    let stuck = seed.down(4, Blocked("image".into()));
    let new_flags = |moment: &Moment| moment.without_quorum().set("etcd", json!({"extraArgs": ["--new"]}));
    assert!(!is_given_up(&new_flags(&seed), &seed) && !is_given_up(&stuck, &seed));
    for (index, moment) in [
        seed.terminating(4, 0),
        seed.claim_deleted(3),
        seed.gone(4).claim_deleted(3),
        seed.volume(3, |volume| volume.binding = Binding::Lost),
        seed.spec(|spec| set_claim(spec, Some("local"), 3)),
        seed.set("auth", json!({})),
        new_flags(&stuck),
        offer(&seed, |offer| offer.uid = "other".into()),
        offer(&seed, |offer| offer.id = "other".into()),
        offer(&seed, |offer| offer.seed.id = "other".into()),
    ]
    .iter()
    .enumerate()
    {
        assert!(is_given_up(moment, &seed), "case {index}");
    }
}

#[test]
fn an_offer_is_taken_only_where_it_may_be_committed() {
    let offers = seeding(VOLUMES).offers.clone();
    let offered = |moment: &Moment| moment.with(|moment| moment.offers = offers.clone());
    let (sound, joined) = (offered(&settled()), offered(&Moment::joined(3, 3)));
    let is_taken = |moment: Moment| progress(&moment).is_some();
    assert!(!is_taken(sound.spec(|spec| set_claim(spec, VOLUMES, 0))));
    let taking_over = joined.spec(|spec| spec.bootstrap.as_mut().unwrap().join.as_mut().unwrap().take_over = true);
    assert!(is_taken(taking_over.without_quorum()) && !is_taken(taking_over) && !is_taken(joined.without_quorum()));
    assert!(is_taken(joined.status(|status| status.join.as_mut().unwrap().phase = JoinPhase::Done)));

    let of_member =
        offer(&sound, |offer| offer.seed.from_member = Some("m".into())).with(|it| it.survivor_restores = None);
    let stopped = |uid: &str, claim: &str| {
        let survivor = Survivor { uid: uid.into(), claim: Some(claim.into()), ..Survivor::default() };
        is_taken(of_member.status(|status| status.survivor = Some(survivor)))
    };
    let uid = &offers.as_ref().unwrap()[0].uid;
    assert_eq!([stopped(uid, "m"), stopped("other", "m"), stopped(uid, "other")], [true, false, false]);
}

#[test]
fn a_seed_has_the_quota_of_its_volume_and_otherwise_the_settings_that_work() {
    let offers = seeding(VOLUMES).offers.clone();
    let offered = settled().edited().spec(|spec| set_claim(spec, VOLUMES, 8)).with(|moment| moment.offers = offers);
    let settings = offered.view(|view| view.settings(&view.seeding().unwrap().settings).unwrap().value.clone());
    assert_eq!(
        (settings.quota(), settings.etcd.extra_args.contains(&"--new".into())),
        (Some(quota_for(8 << 30)), false)
    );
    let has_url = |write: &Write| matches!(write, Write::CreateVolume { record, .. } if !record.peer_url.is_empty());
    assert!(offered.plan().writes.iter().any(has_url));
}

#[test]
fn a_commit_waits_for_a_pod_that_does_not_stop_and_a_seed_for_its_password() {
    let (on_volume, in_pod, waits) = (seeding(VOLUMES), seeding(None), "Waiting for the old pod m1");
    let proven = staged(&on_volume, None).down(4, Finished);
    proven.terminating(1, 44).says(COMMITS).terminating(1, 45).says(waits);
    on_volume.gone(4).terminating(1, 45).does("create a pod for m3");
    in_pod.gone(4).terminating(1, 45).says(waits).does_not("create a pod");

    let needs_password = on_volume.gone(4).set("auth", json!({}));
    needs_password
        .does_not("create a pod")
        .with(|it| it.secret_problem = Some("no Secret".into()))
        .says("restore: no Secret");
    needs_password.with(|moment| moment.wanted_password = Some(Password(1))).does_not("create a pod");

    let committed = proven.plan().status;
    let member = &committed.members.details[0];
    assert_eq!((member.problem.as_str(), &member.version), ("it is starting", &"3.5.33".into()));
    assert_eq!(committed.applied_restores[0].uid, committed.restore.unwrap().uid);
    proven.stored().says("Waiting for the old pod").does("delete pod m1 at once").does_not("as retired");
    assert!(proven.stored().status(|status| status.awaiting_admission = false).plan().status.awaiting_admission);
}

#[test]
fn a_resource_quota_counts_if_it_is_for_the_claims_class() {
    let seed = seeding(VOLUMES).status(|status| status.retired_volumes = vec!["old".into()]);
    let quota = |class: Option<&str>, left| {
        let quota = ClaimQuota { name: "q".into(), class: class.map(Into::into), counts_bytes: false, left };
        seed.with(|moment| moment.claim_quotas = Some(vec![quota]))
    };
    for small in [quota(None, 1), quota(VOLUMES, 1)] {
        small.says("no room for 2 more volume claims").says("hold earlier data: old.");
    }
    for ample in [quota(None, 2), quota(None, 3), quota(Some("other"), 0)] {
        ample.says("prepares the data");
    }
}

#[test]
fn a_switch_is_done_once_its_member_serves_and_fails_once_it_never_can() {
    let starting = switching(VOLUMES);
    let phase = |moment: Moment| progress(&moment).unwrap().phase;
    starting.says("Waiting for m0").pod(0, |pod| pod.ready = true).says("Waiting for m0");
    starting.down(0, Blocked(String::new())).edited().does("delete pod m0");
    assert_eq!(phase(starting.down(0, Blocked(String::new())).claim_deleted(0)), SwitchPhase::Failed);
    let healthy = restoring(VOLUMES, |model, restore| model.pods.get(&restore.member).is_some_and(|pod| pod.serving));
    healthy.says("Admitting m0").set("size", json!(3)).does_not("add a learner");
}

#[test]
fn a_second_seed_gets_half_a_minute() {
    let switch = switching(None).status(|status| status.restore.as_mut().unwrap().reachable = false).down(0, Starting);
    let aged =
        |seed: SeedState, seconds| switch.pod(0, |pod| (pod.seed, pod.created) = (Some(seed), switch.ago(seconds)));
    let failed = SeedState::Failed(Reason::DonorFailed.because(""));
    aged(failed.clone(), 29).does_not("delete pod");
    aged(failed, 30).does("delete pod m0");
    let withdrawn = |seconds| aged(SeedState::Working, seconds).with(|moment| moment.offers = Some(Vec::new()));
    let phases = [withdrawn(29), withdrawn(30), aged(SeedState::Working, 30)].map(|it| progress(&it).unwrap().phase);
    assert_eq!(phases, [SwitchPhase::Switching, SwitchPhase::Failed, SwitchPhase::Switching]);
}

#[test]
fn a_restored_pod_joins_no_service_until_it_has_its_data() {
    let switch = switching(VOLUMES).status(|status| status.restore.as_mut().unwrap().reachable = false);
    let unlabelled = switch.pod(0, |pod| pod.labelled = false);
    unlabelled.does("label pod m0").pod(0, |pod| pod.seed = Some(SeedState::Working)).does_not("label pod m0");
}

#[test]
fn a_switch_changes_no_membership() {
    let healthy = restoring(VOLUMES, |model, restore| model.pods.get(&restore.member).is_some_and(|pod| pod.serving));
    assert!(healthy.view(|view| view.is_switching() && cluster_operator::steps::next(view).finding.is_none()));
}

#[test]
fn a_member_without_a_volume_is_seeded_again_if_a_lease_ended_before_any_client_could_renew_it() {
    let switch = switching(None).status(|status| status.restore.as_mut().unwrap().reachable = false);
    let at = |revision| {
        let quorum = Quorum { revision, has_history: false, members: Vec::new() };
        let answer = Answer::new(ClusterId(9), MemberId(1), Ok(quorum));
        switch.with(|moment| _ = moment.probes.insert(switch.names[0].clone(), Ok(answer)))
    };
    let revision = progress(&switch).unwrap().revision;
    at(revision).does_not("delete pod");
    at(revision + 1).says("Leases ran out").does("delete pod m0 at once");
}

#[test]
fn a_restored_member_that_trusts_another_ca_is_lost_unless_it_can_restart() {
    let keyring = Moment::settled_with(|model| model.use_own_certificates()).keyring.clone();
    let phase = |class| {
        let locked_out = switching(class).down(0, Running).with(|moment| moment.keyring = keyring.clone());
        progress(&locked_out).unwrap().phase
    };
    assert_eq!([phase(VOLUMES), phase(None)], [SwitchPhase::Switching, SwitchPhase::Failed]);
}
