use quorate_core::api::{Survivor, SurvivorRequest};

use super::*;
use crate::testing::restore_of;

fn unasked(phase: RestorePhase) -> RestoreView {
    view_of(restore_of(json!({"etcdCluster": {"name": "db"}, "fromMember": "db-1"})), phase)
}

fn asked(phase: RestorePhase) -> RestoreView {
    let request = SurvivorRequest { member: "db-1".into(), cluster_uid: "db".into() };
    unasked(phase).with(|view| view.status.survivor = Some(request))
}

fn answer(claim: Option<&str>, refusal: &str) -> impl FnOnce(&mut RestoreView) {
    let answer = Survivor {
        uid: "r".into(),
        member: "db-1".into(),
        claim: claim.map(Into::into),
        user: None,
        refusal: refusal.into(),
    };
    |view| view.cluster_status_mut().survivor = Some(answer)
}

fn stopped(phase: RestorePhase) -> RestoreView {
    asked(phase).with(answer(Some("db-1"), ""))
}

#[test]
fn a_survivor_is_copied_only_while_the_cluster_keeps_it_stopped_for_this_request() {
    assert_eq!(unasked(Pending).step(), "AskForSurvivor");
    assert_eq!(unasked(Pending).with(answer(Some("db-1"), "")).step(), "Wait StoppingSurvivor");
    assert_eq!(asked(Pending).with(answer(None, "")).step(), "Wait StoppingSurvivor");
    assert_eq!(stopped(Pending).with(add_finalizer).step(), "Offer");
    assert_eq!(stopped(Staged).with(answer(None, "")).step(), "Withdraw");
    let for_another =
        |view: &mut RestoreView| view.cluster_status_mut().survivor.as_mut().unwrap().uid = "second".into();
    assert_eq!(stopped(Pending).with(for_another).step(), "Wait StoppingSurvivor");
}

#[test]
fn a_refusal_is_final_unless_the_cluster_is_only_paused() {
    let refused = || asked(Pending).with(answer(None, "the cluster has quorum"));
    assert_eq!(refused().step(), "Finish Failed");
    assert_eq!(refused().with(|view| view.target().spec.paused = true).step(), "Postpone ClusterPaused");
    assert_eq!(refused().with(|view| view.target().metadata.generation = Some(2)).step(), "Wait StoppingSurvivor");
}

#[test]
fn the_survivor_runs_again_while_a_failed_seed_backs_off() {
    let failed = stopped(Pending).with(|view| view.status.retry = Some(Retry::after_failure(None, at(100))));
    assert_eq!(failed.step(), "ReleaseSurvivor");
}
