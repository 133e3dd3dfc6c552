mod drill;
mod edges;
mod keys;
mod survivor;

use RestorePhase::*;
use SwitchPhase::{Committed, Done, Seeding, Switching};
use k8s_openapi::api::core::v1::Pod;
use quorate_core::{
    api::{
        AppliedRestore, ClusterId, Condition, EtcdClusterStatus, EtcdRestoreStatus, ReplacedCluster, ResolvedSource,
        RestoreProgress, SeedFailure, SeedOffer, StagedSnapshot,
    },
    schedule::Retry,
    seed::Outcome,
};
use serde_json::{Value, from_value, json};

use super::{point::Unresolved, *};
use crate::{
    identity,
    observe::Observed,
    testing::{at, cluster, restore},
    view::FINGERPRINT,
};

/// A restore in `phase`, with the offer that goes with that phase.
fn view(phase: RestorePhase) -> RestoreView {
    view_of(restore("r"), phase)
}

fn view_of(mut restore: EtcdRestore, phase: RestorePhase) -> RestoreView {
    let id = identity::of(&restore).unwrap();
    let source = restore.spec.from_member.is_none().then(ResolvedSource::default);
    restore.status = Some(EtcdRestoreStatus { id: Some(id.clone()), source, ..status(phase, 10) });
    let is_seeded = restore.spec.drill.is_none() && restore.spec.keys.is_none();
    let target = match restore.spec.drill {
        Some(_) => Target::Missing,
        None => Target::Present(Box::new(cluster(json!({"size": 3})))),
    };
    let mut view = RestoreView::new(restore, id, Observed { target, ..Observed::default() }, at(100));
    if is_seeded && matches!(phase, Staging | Staged) {
        view.status.offer = Some(SeedOffer { id: view.fingerprint(), ..SeedOffer::default() });
    }
    view
}

/// A pod whose job is in this state.
fn pod(view: &RestoreView, state: Value) -> Option<Pod> {
    let metadata = json!({"name": "p", "creationTimestamp": at(0), "annotations": {FINGERPRINT: view.fingerprint()}});
    let status = json!({"containerStatuses": [{"name": "fetch", "state": state}]});
    from_value(json!({"metadata": metadata, "spec": {"containers": [{"name": "fetch"}]}, "status": status})).unwrap()
}

fn reporting(outcome: Outcome) -> impl FnOnce(&mut RestoreView) {
    let code = i32::from(matches!(outcome, Outcome::Failed(_)));
    move |view| view.pod = pod(view, json!({"terminated": {"exitCode": code, "message": json!(outcome).to_string()}}))
}

fn status(phase: RestorePhase, requested: i64) -> EtcdRestoreStatus {
    EtcdRestoreStatus {
        phase: Some(phase),
        requested_at: Some(at(requested)),
        id: Some("other".into()),
        predecessors: Some(Vec::new()),
        observed_generation: Some(1),
        ..Default::default()
    }
}

impl RestoreView {
    fn target(&mut self) -> &mut EtcdCluster {
        let Target::Present(cluster) = &mut self.target else { panic!("no cluster") };
        cluster
    }

    fn cluster_status_mut(&mut self) -> &mut EtcdClusterStatus {
        self.target().status.get_or_insert_default()
    }

    fn switch_mut(&mut self) -> &mut RestoreProgress {
        self.cluster_status_mut().restore.as_mut().unwrap()
    }

    fn taken(mut self, uid: &str, phase: SwitchPhase) -> Self {
        let progress = json!({
            "name": uid, "uid": uid, "id": self.id, "phase": phase, "offer": self.fingerprint(),
            "member": "m", "token": "t", "revision": 1,
        });
        self.cluster_status_mut().restore = Some(from_value(progress).unwrap());
        self
    }

    fn with_other(mut self, phase: RestorePhase, requested: i64) -> Self {
        self.others.push(EtcdRestore { status: Some(status(phase, requested)), ..restore("second") });
        self
    }

    fn with_applied(mut self, id: &str, uid: &str) -> Self {
        self.cluster_status_mut().applied_restores.push(AppliedRestore {
            id: id.into(),
            uid: uid.into(),
            ..AppliedRestore::default()
        });
        self
    }

    /// As after the reconcile in which it first sees the cluster.
    fn queued(mut self) -> Self {
        self.status.predecessors = None;
        assert_eq!(self.step(), "Wait ClusterPending");
        self.cluster_status_mut().members.details.push(Default::default());
        let Step::RecordPredecessors(predecessors) = self.next_at(100) else { panic!("nothing was recorded") };
        self.status.predecessors = Some(predecessors);
        self
    }

    fn with(mut self, edit: impl FnOnce(&mut Self)) -> Self {
        edit(&mut self);
        self
    }

    fn at(&self, second: i64) -> Self {
        Self { now: at(second), ..self.clone() }
    }

    fn next_at(&self, second: i64) -> Step {
        next(&self.at(second))
    }

    /// The step's name, and its reason if it has one.
    fn step(&self) -> String {
        match self.next_at(100) {
            Step::Finish(phase, _) => format!("Finish {phase:?}"),
            Step::Postpone(finding) => format!("Postpone {}", finding.reason),
            Step::Fail(finding) => format!("Fail {}", finding.reason),
            Step::Wait(finding) => format!("Wait {}", finding.reason),
            Step::Watch(finding) => format!("Watch {}", finding.reason),
            Step::SetFinalizer(is_set) => format!("SetFinalizer({is_set})"),
            other => format!("{other:?}").split('(').next().unwrap().to_owned(),
        }
    }
}

fn add_finalizer(view: &mut RestoreView) {
    view.restore.finalizers_mut().push(FINALIZER.into());
}

fn make_available(view: &mut RestoreView) {
    view.cluster_status_mut().conditions = vec![Condition::new("Available", true, "", "")];
}

/// The step of a restore that may run.
const RUNS: &str = "SetFinalizer(true)";

#[test]
fn a_restore_goes_from_its_offer_to_success() {
    assert_eq!(view(Pending).with(|view| view.status.id = None).step(), "Begin");
    assert_eq!(view(Pending).with(|view| view.status.source = None).step(), "Resolve");
    assert_eq!(view(Pending).step(), RUNS);
    assert_eq!(view(Pending).with(add_finalizer).step(), "Offer");
    assert_eq!(view(Staging).step(), "Wait Offered");
    let seeding = view(Staging).taken("r", Seeding);
    assert_eq!(seeding.step(), "Wait Seeding");
    assert_eq!(seeding.with(|view| view.seed = pod(view, json!({"running": {}}))).step(), "Watch Staging");
    let proven = |view: &mut RestoreView| view.switch_mut().staged = Some(StagedSnapshot::default());
    assert_eq!(view(Staging).taken("r", Done).with(proven).with(make_available).step(), "RecordStaged");
    assert_eq!(view(Staged).taken("r", Switching).with(make_available).step(), "FollowSwitch");
    assert_eq!(view(Staged).taken("r", Done).step(), "FollowSwitch");
    assert_eq!(view(Staged).taken("r", Done).with(make_available).step(), "Finish Succeeded");
}

#[test]
fn nothing_changes_course_until_the_cluster_has_given_up_its_seed() {
    let changes: [fn(&mut RestoreView); 3] = [
        |view| view.id = "edited".into(),
        |view| view.target().spec.version = Some("3.7.1".into()),
        |view| view.restore.spec.leases = from_value(json!("Keep")).unwrap(),
    ];
    for change in changes {
        let changed = view(Staging).taken("r", Seeding).with(change);
        assert_eq!(changed.step(), "Withdraw");
        assert_eq!(changed.with(|view| view.status.offer = None).step(), "AwaitCluster");
    }
    assert_eq!(view(Staging).with(|view| view.target = Target::Missing).step(), "Withdraw");
}

#[test]
fn a_seed_that_was_evicted_says_how_much_room_it_needs() {
    let mut view = view(Staging).with(|view| view.status.source.as_mut().unwrap().size = Some(1 << 30));
    view.status.offer.as_mut().unwrap().id = view.fingerprint();
    let failure = SeedFailure { time: at(0), reason: "DonorEvicted".into(), message: "evicted.".into() };
    let mut view = view.taken("r", Seeding).with(|view| view.switch_mut().failure = Some(failure));
    assert!(matches!(view.next_at(100), Step::Fail(finding) if finding.message.contains("up to 2176Mi")));
    view.switch_mut().offer = "an earlier one".into();
    assert_eq!(view.step(), "Wait Offered");
}

#[test]
fn after_the_commit_the_way_is_only_forward() {
    let committed = |phase| view(phase).taken("r", Committed);
    assert_eq!(committed(Staged).with(|view| view.id = "edited".into()).step(), "FollowSwitch");
    assert_eq!(committed(Pending).step(), "FollowSwitch", "committed just as the offer was withdrawn");
    let unreadable = committed(Staged).with(|view| view.target = Target::Unreadable("".into()));
    assert_eq!(unreadable.step(), "Wait ClusterInvalid");
}

#[test]
fn a_restore_that_ended_unused_does_not_run_when_it_is_created_again() {
    let mut again = view(Pending).with_applied(&view(Pending).id, "former");
    again.cluster_status_mut().applied_restores[0].abandoned = true;
    assert_eq!(again.step(), "Finish Failed");
    again.cluster_status_mut().applied_restores[0].id = "another".into();
    assert_eq!(again.step(), RUNS);
}

#[test]
fn an_identity_is_applied_once() {
    let id = view(Pending).id;
    let applied_by = |uid, phase| view(phase).with_applied(&id, uid).with(make_available);
    assert_eq!(applied_by("its former self", Pending).step(), "Finish AlreadyApplied");
    assert_eq!(applied_by("r", Pending).step(), "Finish AlreadyApplied", "a runID that came back");
    assert_eq!(applied_by("r", Staged).step(), "Finish Succeeded");

    let done = applied_by("r", Succeeded).taken("r", Done);
    assert!(is_final(&done.restore, &done.id) && !is_final(&done.restore, "new runID"));
    assert_eq!(done.with(|view| view.id = "new runID".into()).step(), "Begin");
}

#[test]
fn one_restore_runs_at_a_time_and_a_stuck_one_blocks_nobody() {
    const WAITS: &str = "Postpone AnotherRestoreRunning";
    assert_eq!(view(Pending).with_other(Staging, 20).step(), WAITS);
    assert_eq!(view(Staging).with_other(Staging, 5).step(), "Withdraw");
    assert_eq!(view(Staging).with_other(Staging, 20).step(), "Wait Offered");
    assert_eq!(view(Staged).with_other(Staged, 5).taken("r", Seeding).step(), "Wait Seeding");
    assert_eq!(view(Pending).taken("a deleted restore", Switching).step(), WAITS);
    assert_eq!(view(Pending).with_other(Pending, 5).step(), RUNS);
}

#[test]
fn a_switch_that_ended_badly_is_reported_and_lets_the_next_restore_in() {
    assert_eq!(view(Staged).taken("r", SwitchPhase::Failed).step(), "Finish Failed");
    let lost = view(Staged).taken("r", Done).with(|view| view.switch_mut().message = "lost".into());
    assert_eq!(lost.step(), "Finish Failed");
    let next = view(Pending).with_other(Staged, 5).taken("second", Done).with_applied("other", "second");
    assert_eq!(next.step(), RUNS);
}

#[test]
fn a_restore_never_undoes_a_later_one() {
    assert_eq!(view(Pending).with_other(Succeeded, 20).step(), "Finish Superseded");
    assert_eq!(view(Pending).with_other(Succeeded, 5).step(), RUNS);
}

#[test]
fn an_edit_cuts_the_back_off_short() {
    let failed = || view(Pending).with(|view| view.status.retry = Some(Retry::after_failure(None, at(100))));
    assert_eq!(failed().step(), "BackOff");
    assert_eq!(failed().with(|view| view.restore.metadata.generation = Some(2)).step(), RUNS);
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
    let run_and_delete =
        |view: RestoreView| view.with_applied("other", "second").with(|view| view.others.clear()).step();
    assert_eq!(run_and_delete(view(Pending).queued()), "Finish Superseded");
    assert_eq!(run_and_delete(view(Pending).with_other(Pending, 20).queued()), "Finish Superseded");
    assert_eq!(run_and_delete(view(Pending).with_other(Staging, 5).queued()), RUNS);
    assert_eq!(view(Pending).with_applied("old", "gone").queued().step(), RUNS);
}

#[test]
fn a_request_that_was_not_seen_yet_counts_from_its_creation() {
    for (second, expected) in [(5, RUNS), (20, "Finish Superseded")] {
        let mut other = restore("second");
        other.metadata.creation_timestamp = from_value(json!(at(second))).unwrap();
        let id = identity::of(&other).unwrap();
        let queued = view(Pending).with(|view| view.others.push(other)).queued();
        assert_eq!(queued.with_applied(&id, "second").with(|view| view.others.clear()).step(), expected);
    }
}

#[test]
fn a_recreated_restore_shares_the_fate_of_its_switch() {
    let id = view(Pending).id;
    let recreated = |phase| view(Pending).taken("former", phase).with_applied(&id, "former");
    assert_eq!(recreated(Switching).step(), "Wait Switching");
    assert_eq!(recreated(Done).step(), "Finish AlreadyApplied");
    assert_eq!(recreated(SwitchPhase::Failed).step(), "Finish Failed");
}

#[test]
fn a_restore_whose_data_was_replaced_has_not_succeeded() {
    let replaced = view(Staged).with_applied(&view(Staged).id, "r").with_applied("other", "second");
    assert_eq!(replaced.with(make_available).step(), "Finish Superseded");
}

#[test]
fn a_deleted_restore_stays_while_the_cluster_may_have_no_other_copy() {
    let deleted = |view: RestoreView| {
        view.with(add_finalizer)
            .with(|view| view.restore.metadata.deletion_timestamp = from_value(json!(at(50))).unwrap())
    };
    let at_phase = |phase| deleted(view(Staged).taken("r", phase));
    assert_eq!(deleted(view(Staged)).step(), "SetFinalizer(false)");
    assert_eq!(at_phase(Seeding).step(), "Wait Withdrawn");
    assert_eq!(at_phase(Committed).step(), "FollowSwitch");
    assert_eq!(at_phase(Done).step(), "SetFinalizer(false)");
    let on_volume = |view: &mut RestoreView| view.switch_mut().has_volume = true;
    assert_eq!(at_phase(Switching).with(on_volume).step(), "SetFinalizer(false)");
    assert_eq!(at_phase(Switching).with(|view| view.target = Target::Missing).step(), "SetFinalizer(false)");

    let ended = view(Succeeded).with(add_finalizer);
    assert!(!is_final(&ended.restore, &ended.id));
    assert_eq!(ended.step(), "SetFinalizer(false)");
}

#[test]
fn a_point_that_the_log_does_not_reach_within_a_minute_is_given_up() {
    use point::Verdict::{Fail, RetryLater, RetrySoon, Use};
    let judged = |reason: Reason, now| {
        point::judge(&view(Pending).at(now), Err(Unresolved { finding: reason.because(""), is_after_end: true }))
    };
    let too_early = Err(Reason::PointUnreachable.because("").into());
    assert!(matches!(point::judge(&view(Pending).at(10), too_early), Fail(_)));
    assert!(matches!(judged(Reason::PointUnreachable, 15), RetrySoon(_)));
    assert!(matches!(judged(Reason::PointUnreachable, 70), RetryLater(_)));
    assert!(matches!(judged(Reason::PointUnreachable, 71), Fail(_)));
    assert!(matches!(judged(Reason::SecretNotFound, 9000), RetrySoon(_)));

    let found_for = |second| {
        let asked = view(Pending).with(|view| view.restore.spec.to = from_value(json!({"time": at(second)})).unwrap());
        point::judge(&asked.at(9000), Ok(ResolvedSource::default()))
    };
    assert!(matches!((found_for(70), found_for(71)), (Use(_), Fail(_))));
}

#[test]
fn older_users_have_to_be_asked_for() {
    let changed = from_value(json!({"revision": 7, "time": at(7)})).unwrap();
    let judged = |view: RestoreView| {
        point::judge(&view.at(12), Ok(ResolvedSource { users_changed_after: changed, ..Default::default() }))
    };
    let point::Verdict::RetrySoon(finding) = judged(view(Pending)) else { panic!("the older users were taken") };
    assert!(finding.reason == Reason::UsersChanged && finding.message.contains("revision 7"), "{finding:?}");
    let asked = view(Pending).with(|view| view.restore.spec.accept_older_users = true);
    assert!(matches!(judged(asked), point::Verdict::Use(_)));
}

/// Returns the next step, and updates `status.heldSince` as a reconcile would.
fn timed_step(view: &mut RestoreView, second: i64) -> Step {
    let step = view.next_at(second);
    view.status.held_since = expiry::held_since(&view.at(second), &step);
    step
}

fn is_expiry(step: &Step) -> bool {
    matches!(step, Step::Finish(Failed, finding) if finding.reason == Reason::Expired)
}

/// With an offer that has been made, for a cluster that serves.
fn begun(phase: RestorePhase) -> RestoreView {
    let progress = from_value(json!({"bytes": 0, "updatedAt": at(10)})).unwrap();
    view(phase).with(make_available).with(|view| view.status.progress = progress)
}

#[test]
fn a_restore_that_is_held_up_for_an_hour_spares_a_cluster_that_serves() {
    assert!(is_expiry(&view(Pending).with(make_available).next_at(3611)));
    assert!(!is_expiry(&view(Pending).with(make_available).next_at(3610)));
    assert!(!is_expiry(&view(Pending).next_at(9000)), "the cluster is down");
}

#[test]
fn an_offer_that_is_not_committed_within_an_hour_is_withdrawn_and_expires() {
    let mut offered = begun(Staged).taken("r", Seeding);
    assert!(matches!([100, 3700].map(|second| timed_step(&mut offered, second)), [Step::Wait(_), Step::Wait(_)]));
    assert_eq!(timed_step(&mut offered, 3701), Step::Withdraw);
    (offered.status.offer, offered.cluster_status_mut().restore) = (None, None);
    assert!(is_expiry(&timed_step(&mut offered, 3702)));
}

#[test]
fn a_long_download_is_no_wait_unless_seeds_keep_failing_or_cannot_start() {
    let seeding = |state| begun(Staging).taken("r", Seeding).with(|view| view.seed = pod(view, state));
    let expires =
        |mut view: RestoreView| [400, 4001].iter().any(|&second| timed_step(&mut view, second) == Step::Withdraw);
    assert!(!expires(seeding(json!({"running": {}}))));
    assert!(expires(seeding(json!({"waiting": {}}))));
    let failed_often = |view: &mut RestoreView| view.status.retry = Some(Retry { failures: 3, not_before: at(0) });
    assert!(expires(seeding(json!({"running": {}})).with(failed_often)));
}

#[test]
fn a_restore_that_is_applied_again_is_not_ready_while_the_cluster_is_down() {
    let down = |view: &mut RestoreView| {
        view.cluster_status_mut().conditions = vec![Condition::new("Available", false, "", "")]
    };
    assert_eq!(view(Pending).with_applied(&view(Pending).id, "former").with(down).step(), "Wait AppliedBefore");
}

#[test]
fn the_newest_point_says_how_far_it_is_behind_its_own_cluster() {
    let behind = |source: serde_json::Value| {
        let mut view = view(Staged).taken("r", Done).with(make_available);
        view.switch_mut().replaces = Some(ReplacedCluster { cluster_id: ClusterId(0xc1), revision: 50 });
        view.status.source = from_value(source).unwrap();
        view.status.revisions_behind = behind::revisions(&view, 42);
        let Step::Finish(Succeeded, finding) = view.next_at(100) else { panic!("it did not succeed") };
        (view.status.revisions_behind, finding.message.contains("lacks at least 8 revisions"))
    };
    let latest = json!({"revision": 42, "time": at(42)});
    assert_eq!(behind(json!({"path": "p", "latest": latest, "clusterID": ClusterId(0xc1)})), (Some(8), true));
    assert_eq!(behind(json!({"path": "p", "latest": latest, "clusterID": ClusterId(0xc2)})), (None, false));
    assert_eq!(behind(json!({"path": "a chosen point"})), (None, false));
}
