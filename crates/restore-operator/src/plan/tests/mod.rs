mod drill;
mod survivor;

use RestorePhase::*;
use k8s_openapi::api::core::v1::{Secret, Service};
use quorate_core::{
    api::{AppliedRestore, ClusterId, DonorOffer, EtcdClusterStatus, EtcdRestoreStatus, ResolvedSource},
    schedule::Retry,
};
use serde_json::{from_value, json};

use super::*;
use crate::{
    donor::Donor,
    identity,
    testing::{at, cluster, restore, running_pod},
};

/// A restore in `phase`, with the donor and the offer that go with that phase.
fn world(phase: RestorePhase) -> World {
    world_of(restore("r"), phase)
}

fn world_of(mut restore: EtcdRestore, phase: RestorePhase) -> World {
    let id = identity::of(&restore).unwrap();
    let source = restore.spec.from_member.is_none().then(ResolvedSource::default);
    let status = EtcdRestoreStatus { id: Some(id.clone()), source, ..status(phase, 10) };
    restore.status = Some(status.clone());
    let target = match restore.spec.drill {
        Some(_) => Target::Missing,
        None => Target::Present(Box::new(cluster(json!({"size": 3})))),
    };
    let donor = Donor::named(&restore, &id);
    let mut world = World { restore, status, id, target, rivals: Vec::new(), donor };
    if matches!(phase, Staging | Staged) {
        world.donor.pod = Some(running_pod(&world.blueprint().fingerprint()));
        (world.donor.service, world.donor.secret) = (Some(Service::default()), Some(Secret::default()));
    }
    world
}

fn status(phase: RestorePhase, requested: i64) -> EtcdRestoreStatus {
    EtcdRestoreStatus {
        phase: Some(phase),
        requested_at: Some(at(requested)),
        id: Some("other".into()),
        predecessors: Some(Vec::new()),
        donor: (phase == Staged).then(DonorOffer::default),
        observed_generation: Some(1),
        ..Default::default()
    }
}

impl World {
    fn target(&mut self) -> &mut EtcdCluster {
        let Target::Present(cluster) = &mut self.target else { panic!("no cluster") };
        cluster
    }

    fn cluster_status(&mut self) -> &mut EtcdClusterStatus {
        self.target().status.get_or_insert_default()
    }

    fn taken(mut self, uid: &str, phase: SwitchPhase) -> Self {
        let progress = json!({
            "name": uid, "uid": uid, "id": self.id, "phase": phase, "donor": DonorOffer::default(),
            "member": "m", "token": "t", "revision": 1,
        });
        self.cluster_status().restore = Some(from_value(progress).unwrap());
        self
    }

    fn rival(mut self, phase: RestorePhase, requested: i64) -> Self {
        self.rivals.push(EtcdRestore { status: Some(status(phase, requested)), ..restore("rival") });
        self
    }

    fn applied(mut self, id: &str, uid: &str) -> Self {
        self.cluster_status().applied_restores.push(AppliedRestore { id: id.into(), uid: uid.into() });
        self
    }

    /// As after the pass in which it first sees the cluster.
    fn queued(mut self) -> Self {
        self.status.predecessors = None;
        assert_eq!(self.step(), "Wait ClusterPending");
        self.cluster_status().members.details.push(Default::default());
        let Step::Queue(predecessors) = plan(&self, at(100)) else { panic!("nothing was recorded") };
        self.status.predecessors = Some(predecessors);
        self
    }

    fn with(mut self, edit: impl FnOnce(&mut Self)) -> Self {
        edit(&mut self);
        self
    }

    /// The step's name, and its reason if it has one.
    fn step(&self) -> String {
        match plan(self, at(100)) {
            Step::Conclude(phase, _) => format!("Conclude {phase:?}"),
            Step::StandBy(note) => format!("StandBy {}", note.reason),
            Step::Fail(note) => format!("Fail {}", note.reason),
            Step::Wait(note) => format!("Wait {}", note.reason),
            Step::Follow(_, upkeep) => format!("Follow {upkeep:?}"),
            Step::Offer(_) => "Offer".to_owned(),
            Step::FinishDrill(_) => "FinishDrill".to_owned(),
            Step::BackOff { .. } => "BackOff".to_owned(),
            other => format!("{other:?}"),
        }
    }
}

fn kill_donor(world: &mut World) {
    world.donor.pod.as_mut().unwrap().status.as_mut().unwrap().phase = Some("Failed".into());
}

fn hold(world: &mut World) {
    world.restore.finalizers_mut().push(FINALIZER.into());
}

fn make_available(world: &mut World) {
    world.cluster_status().conditions = vec![Condition::new("Available", true, "", "")];
}

#[test]
fn a_restore_goes_from_staging_to_success() {
    assert_eq!(world(Pending).with(|it| it.status.id = None).step(), "Begin");
    assert_eq!(world(Pending).with(|it| it.status.source = None).step(), "Resolve");
    assert_eq!(world(Pending).step(), "Stage");
    assert_eq!(world(Staging).step(), "Hold(true)");
    assert_eq!(world(Staging).with(hold).step(), "Offer");
    assert_eq!(world(Staged).step(), "Wait Offered");
    assert_eq!(world(Staged).taken("r", SwitchPhase::Seeding).step(), "Wait Seeding");
    assert_eq!(world(Staged).taken("r", SwitchPhase::Switching).with(make_available).step(), "Follow Nothing");
    assert_eq!(world(Staged).taken("r", SwitchPhase::Done).step(), "Follow Nothing");
    assert_eq!(world(Staged).taken("r", SwitchPhase::Done).with(make_available).step(), "Conclude Succeeded");
}

#[test]
fn an_offer_is_withdrawn_before_anything_happens_to_its_donor() {
    type Change = fn(&mut World);
    let changes: [(Change, &str); 7] = [
        (kill_donor, "Fail DonorFailed"),
        (|it| it.donor.pod = None, "Stage"),
        (|it| it.donor.secret = None, "Discard"),
        (|it| it.id = "edited".into(), "Begin"),
        (|it| it.target().metadata.uid = Some("recreated".into()), "Discard"),
        (|it| it.target().spec.version = Some("3.7.1".into()), "Discard"),
        (|it| it.target = Target::Missing, "StandBy ClusterNotFound"),
    ];
    for (change, then) in changes {
        assert_eq!(world(Staged).taken("r", SwitchPhase::Seeding).with(change).step(), "Withdraw", "{then}");
        assert_eq!(world(Staging).with(change).step(), then);
    }
}

#[test]
fn after_the_commit_the_way_is_only_forward() {
    let committed = |phase| world(phase).taken("r", SwitchPhase::Committed);
    assert_eq!(committed(Staged).with(|it| it.id = "edited".into()).step(), "Follow Nothing");
    assert_eq!(committed(Staged).with(kill_donor).step(), "Follow RemovePod");
    assert_eq!(committed(Staged).with(|it| it.donor.service = None).step(), "Follow Publish");
    assert_eq!(committed(Pending).step(), "Follow CreatePod", "committed just as the offer was withdrawn");
    assert_eq!(committed(Staged).with(|it| it.target = Target::Unreadable("".into())).step(), "Wait ClusterInvalid");
}

#[test]
fn an_identity_is_applied_once() {
    let applied_by = |uid: &'static str| {
        move |world: &mut World| {
            let applied = AppliedRestore { id: world.id.clone(), uid: uid.into() };
            world.cluster_status().applied_restores.push(applied);
            make_available(world);
        }
    };
    assert_eq!(world(Pending).with(applied_by("its former self")).step(), "Conclude AlreadyApplied");
    assert_eq!(world(Pending).with(applied_by("r")).step(), "Conclude AlreadyApplied", "a runID that came back");
    assert_eq!(world(Staged).with(applied_by("r")).step(), "Conclude Succeeded");

    let done = world(Succeeded).taken("r", SwitchPhase::Done).with(applied_by("r"));
    assert!(is_final(&done.restore, &done.id) && !is_final(&done.restore, "new runID"));
    assert_eq!(done.with(|it| it.id = "new runID".into()).step(), "Begin");
}

#[test]
fn one_restore_runs_at_a_time_and_a_stuck_one_blocks_nobody() {
    const WAITS: &str = "StandBy AnotherRestoreRunning";
    assert_eq!(world(Pending).rival(Staging, 20).step(), WAITS);
    assert_eq!(world(Staging).rival(Staging, 5).step(), WAITS);
    assert_eq!(world(Staging).rival(Staging, 20).with(hold).step(), "Offer");
    assert_eq!(world(Staging).rival(Staged, 20).step(), WAITS);
    assert_eq!(world(Staged).rival(Staged, 5).taken("r", SwitchPhase::Seeding).step(), "Wait Seeding");
    assert_eq!(world(Pending).taken("a deleted restore", SwitchPhase::Switching).step(), WAITS);
    assert_eq!(world(Pending).rival(Pending, 5).step(), "Stage");
}

#[test]
fn a_switch_that_ended_badly_is_reported_and_lets_the_next_restore_in() {
    let lost = world(Staged).taken("r", SwitchPhase::Done);
    let lost = lost.with(|it| it.cluster_status().restore.as_mut().unwrap().message = "lost".into());
    assert_eq!(lost.step(), "Conclude Failed");

    let next = world(Pending).rival(Staged, 5).taken("rival", SwitchPhase::Done).with(|it| {
        it.cluster_status().applied_restores.push(AppliedRestore { id: "other".into(), uid: "rival".into() });
    });
    assert_eq!(next.step(), "Stage");
}

#[test]
fn a_restore_never_undoes_a_later_one() {
    assert_eq!(world(Pending).rival(Succeeded, 20).step(), "Conclude Superseded");
    assert_eq!(world(Pending).rival(Succeeded, 5).step(), "Stage");
}

#[test]
fn an_edit_cuts_the_back_off_short() {
    let failed = || world(Pending).with(|it| it.status.retry = Some(Retry::after_failure(None, at(100))));
    assert_eq!(failed().step(), "BackOff");
    assert_eq!(failed().with(|it| it.restore.metadata.generation = Some(2)).step(), "Stage");
}

#[test]
fn the_old_operators_result_is_final_until_a_run_id_is_set() {
    for result in [json!({"succeeded": true}), json!({"succeeded": false, "reason": "failed"})] {
        let mut old = EtcdRestore { status: Some(from_value(result).unwrap()), ..restore("r") };
        assert!(old.is_inherited());
        old.spec.run_id = "again".into();
        assert!(!old.is_inherited());
    }
    let ours = EtcdRestoreStatus { reason: "no Secret".into(), ..status(Pending, 0) };
    assert!(!EtcdRestore { status: Some(ours), ..restore("r") }.is_inherited());
}

#[test]
fn the_order_of_requests_outlives_their_objects() {
    let run_and_delete = |world: World| world.applied("other", "rival").with(|it| it.rivals.clear()).step();
    assert_eq!(run_and_delete(world(Pending).queued()), "Conclude Superseded");
    assert_eq!(run_and_delete(world(Pending).rival(Pending, 20).queued()), "Conclude Superseded");
    assert_eq!(run_and_delete(world(Pending).rival(Staging, 5).queued()), "Stage");
    assert_eq!(world(Pending).applied("old", "gone").queued().step(), "Stage");
}

#[test]
fn a_request_that_was_not_seen_yet_counts_from_its_creation() {
    for (second, expected) in [(5, "Stage"), (20, "Conclude Superseded")] {
        let mut rival = restore("rival");
        rival.metadata.creation_timestamp = from_value(json!(at(second))).unwrap();
        let id = identity::of(&rival).unwrap();
        let queued = world(Pending).with(|it| it.rivals.push(rival)).queued();
        assert_eq!(queued.applied(&id, "rival").with(|it| it.rivals.clear()).step(), expected);
    }
}

#[test]
fn a_recreated_restore_shares_the_fate_of_its_switch() {
    let id = world(Pending).id;
    let recreated = |phase| world(Pending).taken("former", phase).applied(&id, "former");
    assert_eq!(recreated(SwitchPhase::Switching).step(), "Wait Switching");
    assert_eq!(recreated(SwitchPhase::Done).step(), "Conclude AlreadyApplied");
    let lose = |it: &mut World| it.cluster_status().restore.as_mut().unwrap().message = "lost".into();
    assert_eq!(recreated(SwitchPhase::Done).with(lose).step(), "Conclude Failed");
}

#[test]
fn a_restore_whose_data_was_replaced_has_not_succeeded() {
    let replaced = world(Staged).applied(&world(Staged).id, "r").applied("other", "rival");
    assert_eq!(replaced.with(make_available).step(), "Conclude Superseded");
}

#[test]
fn a_donor_that_dies_during_the_switch_is_rebuilt_or_its_offer_withdrawn() {
    let dead = |phase| world(phase).taken("r", SwitchPhase::Switching).with(kill_donor);
    let on_volume = dead(Staged).with(|it| it.cluster_status().restore.as_mut().unwrap().has_volume = true);
    assert_eq!(on_volume.step(), "Follow Nothing");
    assert!(matches!(plan(&dead(Staged), at(100)), Step::Follow(note, _) if note.message.contains("has ended")));

    let replace_object = |it: &mut World| {
        let outcome = r#"{"failed":{"reason":"ObjectChanged","message":""}}"#;
        let fetch = json!([{"name": "fetch", "state": {"terminated": {"exitCode": 1, "message": outcome}}}]);
        it.donor.pod.as_mut().unwrap().status = from_value(json!({"initContainerStatuses": fetch})).unwrap();
    };
    assert_eq!(dead(Staged).with(replace_object).step(), "Withdraw");
    let tried_often = |it: &mut World| it.status.retry = Some(Retry { failures: MOST_REBUILDS, not_before: at(0) });
    assert_eq!(dead(Staged).with(tried_often).step(), "Withdraw");
    assert_eq!(dead(Staging).with(replace_object).step(), "Follow Nothing");
    assert_eq!(dead(Staged).with(|it| it.id = "edited".into()).step(), "Follow RemovePod");
}

#[test]
fn a_deleted_restore_stays_while_the_cluster_may_have_no_other_copy() {
    let deleted = |world: World| {
        world.with(hold).with(|it| it.restore.metadata.deletion_timestamp = from_value(json!(at(50))).unwrap())
    };
    let at_phase = |phase| deleted(world(Staged).taken("r", phase));
    assert_eq!(deleted(world(Staged)).step(), "Hold(false)");
    assert_eq!(at_phase(SwitchPhase::Seeding).step(), "Wait Withdrawn");
    assert_eq!(at_phase(SwitchPhase::Committed).step(), "Follow Nothing");
    assert_eq!(at_phase(SwitchPhase::Switching).with(|it| it.donor.pod = None).step(), "Follow CreatePod");
    assert_eq!(at_phase(SwitchPhase::Done).step(), "Hold(false)");
    let on_volume = |it: &mut World| it.cluster_status().restore.as_mut().unwrap().has_volume = true;
    assert_eq!(at_phase(SwitchPhase::Switching).with(on_volume).step(), "Hold(false)");
    assert_eq!(at_phase(SwitchPhase::Switching).with(|it| it.target = Target::Missing).step(), "Hold(false)");

    let ended = world(Succeeded).with(hold);
    assert!(!is_final(&ended.restore, &ended.id));
    assert_eq!(ended.step(), "Hold(false)");
}

#[test]
fn a_point_that_the_log_does_not_reach_within_a_minute_is_given_up() {
    use point::Verdict::{LookSeldom, LookSoon, Never, Use};
    let judged = |reason: &str, now| point::judge(&world(Pending), Err(Note::new(reason, "")), at(now));
    assert!(matches!(judged("PointUnreachable", 15), LookSoon(_)));
    assert!(matches!(judged("PointUnreachable", 70), LookSeldom(_)));
    assert!(matches!(judged("PointUnreachable", 71), Never(_)));
    assert!(matches!(judged("SecretNotFound", 9000), LookSoon(_)));

    let found_for = |second| {
        let asked = world(Pending).with(|it| it.restore.spec.to = from_value(json!({"time": at(second)})).unwrap());
        point::judge(&asked, Ok(ResolvedSource::default()), at(9000))
    };
    assert!(matches!((found_for(70), found_for(71)), (Use(_), Never(_))));
}

#[test]
fn older_users_have_to_be_asked_for() {
    let changed = from_value(json!({"revision": 7, "time": at(7)})).unwrap();
    let judged = |world: World| {
        point::judge(&world, Ok(ResolvedSource { users_changed_after: changed, ..Default::default() }), at(12))
    };
    let point::Verdict::LookSoon(note) = judged(world(Pending)) else { panic!("the older users were taken") };
    assert!(note.reason == "UsersChanged" && note.message.contains("revision 7"), "{note:?}");
    let asked = world(Pending).with(|it| it.restore.spec.accept_older_users = true);
    assert!(matches!(judged(asked), point::Verdict::Use(_)));
}

/// Plans a pass and keeps its time of waiting. Returns the step.
fn timed_pass(world: &mut World, second: i64) -> Step {
    let step = plan(world, at(second));
    world.status.held_since = expiry::held_since(world, &step, at(second));
    step
}

fn is_expiry(step: &Step) -> bool {
    matches!(step, Step::Conclude(Failed, note) if note.reason == "Expired")
}

/// With a donor that has been created, for a cluster that serves.
fn begun(phase: RestorePhase) -> World {
    let progress = from_value(json!({"bytes": 0, "updatedAt": at(10)})).unwrap();
    world(phase).with(make_available).with(|it| it.status.progress = progress)
}

#[test]
fn a_restore_that_is_held_up_for_an_hour_spares_a_cluster_that_serves() {
    assert!(is_expiry(&plan(&world(Pending).with(make_available), at(3611))));
    assert!(!is_expiry(&plan(&world(Pending).with(make_available), at(3610))));
    assert!(!is_expiry(&plan(&world(Pending), at(9000))), "the cluster is down");
}

#[test]
fn an_offer_that_is_not_committed_within_an_hour_is_withdrawn_and_expires() {
    let mut offered = begun(Staged).taken("r", SwitchPhase::Seeding);
    assert!(matches!([100, 3700].map(|second| timed_pass(&mut offered, second)), [Step::Wait(_), Step::Wait(_)]));
    assert_eq!(timed_pass(&mut offered, 3701), Step::Withdraw);
    offered.status.donor = None;
    assert!(is_expiry(&timed_pass(&mut offered, 3702)));
}

#[test]
fn a_long_download_is_no_wait_unless_donors_keep_failing_or_cannot_start() {
    let with_pod = |status: serde_json::Value| {
        let mut world = begun(Staging);
        let pod = world.donor.pod.as_mut().unwrap();
        (pod.status, pod.metadata.creation_timestamp) =
            (from_value(status).unwrap(), from_value(json!(at(0))).unwrap());
        world
    };
    let downloading = || with_pod(json!({"initContainerStatuses": [{"name": "fetch", "state": {"running": {}}}]}));
    let expires = |mut world: World| [400, 4001].iter().any(|&second| is_expiry(&timed_pass(&mut world, second)));

    let mut evicted = downloading().with(|it| it.status.held_since = Some(at(10)));
    assert!([400, 4001].iter().all(|&second| matches!(timed_pass(&mut evicted, second), Step::Watch(_))));
    evicted.donor.pod = None;
    assert_eq!(timed_pass(&mut evicted, 4002), Step::Stage);

    assert!(expires(with_pod(json!({}))), "it cannot start");
    assert!(expires(downloading().with(|it| it.status.retry = Some(Retry { failures: 3, not_before: at(0) }))));
}

#[test]
fn a_restore_that_is_applied_again_is_not_ready_while_the_cluster_is_down() {
    let down = |it: &mut World| it.cluster_status().conditions = vec![Condition::new("Available", false, "", "")];
    assert_eq!(world(Pending).applied(&world(Pending).id, "former").with(down).step(), "Wait AppliedBefore");
}

#[test]
fn the_newest_point_says_how_far_it_is_behind_its_own_cluster() {
    let behind = |source: serde_json::Value| {
        let mut world = world(Staged).taken("r", SwitchPhase::Done).with(make_available);
        (world.cluster_status().revision, world.cluster_status().cluster_id) = (50, Some(ClusterId(0xc1)));
        world.status.source = from_value(source).unwrap();
        world.status.revisions_behind = behind::revisions(&world, world.cluster().unwrap(), 42);
        let Step::Conclude(Succeeded, note) = plan(&world, at(100)) else { panic!("it did not succeed") };
        (world.status.revisions_behind, note.message.contains("lacks at least 8 revisions"))
    };
    let latest = json!({"revision": 42, "time": at(42)});
    assert_eq!(behind(json!({"path": "p", "latest": latest, "clusterID": ClusterId(0xc1)})), (Some(8), true));
    assert_eq!(behind(json!({"path": "p", "latest": latest, "clusterID": ClusterId(0xc2)})), (None, false));
    assert_eq!(behind(json!({"path": "a chosen point"})), (None, false));
}
