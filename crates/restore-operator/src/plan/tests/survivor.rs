use quorate_core::api::{Survivor, SurvivorRequest};

use super::*;
use crate::testing::restore_of;

fn unasked(phase: RestorePhase) -> World {
    world_of(restore_of(json!({"etcdCluster": {"name": "db"}, "fromMember": "db-1"})), phase)
}

fn asked(phase: RestorePhase) -> World {
    let request = SurvivorRequest { member: "db-1".into(), cluster_uid: "db".into() };
    unasked(phase).with(|it| it.status.survivor = Some(request))
}

fn answer(claim: Option<&str>, refusal: &str) -> impl FnOnce(&mut World) {
    let answer = Survivor {
        uid: "r".into(),
        member: "db-1".into(),
        claim: claim.map(Into::into),
        user: None,
        refusal: refusal.into(),
    };
    |world| world.cluster_status().survivor = Some(answer)
}

fn stopped(phase: RestorePhase) -> World {
    asked(phase).with(answer(Some("db-1"), ""))
}

#[test]
fn a_survivor_is_copied_only_while_the_cluster_keeps_it_stopped_for_this_request() {
    assert_eq!(unasked(Pending).step(), "AskForSurvivor");
    assert_eq!(unasked(Pending).with(answer(Some("db-1"), "")).step(), "Wait StoppingSurvivor");
    assert_eq!(asked(Pending).with(answer(None, "")).step(), "Wait StoppingSurvivor");
    assert_eq!(stopped(Pending).step(), "Stage");
    assert_eq!(stopped(Staging).with(hold).step(), "Offer");
    assert_eq!(stopped(Staging).with(answer(None, "")).step(), "Discard");
    assert_eq!(stopped(Staged).with(answer(None, "")).step(), "Withdraw");
    let for_another = |it: &mut World| it.cluster_status().survivor.as_mut().unwrap().uid = "rival".into();
    assert_eq!(stopped(Pending).with(for_another).step(), "Wait StoppingSurvivor");
}

#[test]
fn a_refusal_is_final_unless_the_cluster_is_only_paused() {
    let refused = || asked(Pending).with(answer(None, "the cluster has quorum"));
    assert_eq!(refused().step(), "Conclude Failed");
    assert_eq!(refused().with(|it| it.target().spec.paused = true).step(), "StandBy ClusterPaused");
    assert_eq!(refused().with(|it| it.target().metadata.generation = Some(2)).step(), "Wait StoppingSurvivor");
}

#[test]
fn the_request_outlasts_the_pod_that_mounts_the_volume() {
    let done = || stopped(Staged).taken("r", SwitchPhase::Done).with(make_available);
    assert_eq!(done().step(), "Discard");
    assert_eq!(done().with(|it| it.donor.pod = None).step(), "Conclude Succeeded");
    assert_eq!(stopped(Staging).with(|it| it.id = "edited".into()).step(), "Discard");
    assert_eq!(stopped(Staging).rival(Succeeded, 20).step(), "Discard");
    let failed = stopped(Pending).with(|it| it.status.retry = Some(Retry::after_failure(None, at(100))));
    assert_eq!(failed.step(), "ReleaseSurvivor");
}

#[test]
fn a_lost_donor_is_rebuilt_from_the_survivor_for_as_long_as_that_is_stopped() {
    let lost = || stopped(Staged).taken("r", SwitchPhase::Switching).with(|it| it.donor.pod = None);
    assert_eq!(lost().step(), "Follow CreatePod");
    assert_eq!(lost().with(answer(None, "")).step(), "Withdraw");
}
