mod drill;
mod survivor;

use RestorePhase::*;
use SwitchPhase::{Committed, Done, Seeding, Switching};
use k8s_openapi::api::core::v1::{Secret, Service};
use quorate_core::{
    api::{
        AppliedRestore, ClusterId, Condition, DonorOffer, EtcdClusterStatus, EtcdRestoreStatus, ResolvedSource,
        RestoreProgress,
    },
    schedule::Retry,
};
use serde_json::{from_value, json};

use super::{switch::MAX_REBUILDS, *};
use crate::{
    donor::Donor,
    identity,
    testing::{at, cluster, restore, running_pod},
};

/// A restore in `phase`, with the donor and the offer that go with that phase.
fn view(phase: RestorePhase) -> RestoreView {
    view_of(restore("r"), phase)
}

fn view_of(mut restore: EtcdRestore, phase: RestorePhase) -> RestoreView {
    let id = identity::of(&restore).unwrap();
    let source = restore.spec.from_member.is_none().then(ResolvedSource::default);
    let status = EtcdRestoreStatus { id: Some(id.clone()), source, ..status(phase, 10) };
    restore.status = Some(status.clone());
    let target = match restore.spec.drill {
        Some(_) => Target::Missing,
        None => Target::Present(Box::new(cluster(json!({"size": 3})))),
    };
    let donor = Donor::named(&restore, &id);
    let mut view = RestoreView { restore, status, id, target, others: Vec::new(), donor, now: at(100) };
    if matches!(phase, Staging | Staged) {
        view.donor.pod = Some(running_pod(&view.donor_spec().fingerprint()));
        (view.donor.service, view.donor.secret) = (Some(Service::default()), Some(Secret::default()));
    }
    view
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
            "name": uid, "uid": uid, "id": self.id, "phase": phase, "donor": DonorOffer::default(),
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
        self.cluster_status_mut().applied_restores.push(AppliedRestore { id: id.into(), uid: uid.into() });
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
            Step::FailDonor(finding) => format!("FailDonor {}", finding.reason),
            Step::Wait(finding) => format!("Wait {}", finding.reason),
            Step::FollowSwitch(_, repair) => format!("FollowSwitch {repair:?}"),
            Step::Offer(_) => "Offer".to_owned(),
            Step::FinishDrill(_) => "FinishDrill".to_owned(),
            Step::BackOff(_) => "BackOff".to_owned(),
            other => format!("{other:?}"),
        }
    }
}

fn kill_donor(view: &mut RestoreView) {
    view.donor.pod.as_mut().unwrap().status.as_mut().unwrap().phase = Some("Failed".into());
}

fn add_finalizer(view: &mut RestoreView) {
    view.restore.finalizers_mut().push(FINALIZER.into());
}

fn make_available(view: &mut RestoreView) {
    view.cluster_status_mut().conditions = vec![Condition::new("Available", true, "", "")];
}

#[test]
fn a_restore_goes_from_staging_to_success() {
    assert_eq!(view(Pending).with(|view| view.status.id = None).step(), "Begin");
    assert_eq!(view(Pending).with(|view| view.status.source = None).step(), "Resolve");
    assert_eq!(view(Pending).step(), "CreateDonor");
    assert_eq!(view(Staging).step(), "SetFinalizer(true)");
    assert_eq!(view(Staging).with(add_finalizer).step(), "Offer");
    assert_eq!(view(Staged).step(), "Wait Offered");
    assert_eq!(view(Staged).taken("r", Seeding).step(), "Wait Seeding");
    assert_eq!(view(Staged).taken("r", Switching).with(make_available).step(), "FollowSwitch Nothing");
    assert_eq!(view(Staged).taken("r", Done).step(), "FollowSwitch Nothing");
    assert_eq!(view(Staged).taken("r", Done).with(make_available).step(), "Finish Succeeded");
}

#[test]
fn an_offer_is_withdrawn_before_anything_happens_to_its_donor() {
    type Change = fn(&mut RestoreView);
    let changes: [(Change, &str); 7] = [
        (kill_donor, "FailDonor DonorFailed"),
        (|view| view.donor.pod = None, "CreateDonor"),
        (|view| view.donor.secret = None, "DeletePod"),
        (|view| view.id = "edited".into(), "Begin"),
        (|view| view.target().metadata.uid = Some("recreated".into()), "DeletePod"),
        (|view| view.target().spec.version = Some("3.7.1".into()), "DeletePod"),
        (|view| view.target = Target::Missing, "Postpone ClusterNotFound"),
    ];
    for (change, then) in changes {
        assert_eq!(view(Staged).taken("r", Seeding).with(change).step(), "Withdraw", "{then}");
        assert_eq!(view(Staging).with(change).step(), then);
    }
}

#[test]
fn after_the_commit_the_way_is_only_forward() {
    let committed = |phase| view(phase).taken("r", Committed);
    assert_eq!(committed(Staged).with(|view| view.id = "edited".into()).step(), "FollowSwitch Nothing");
    assert_eq!(committed(Staged).with(kill_donor).step(), "FollowSwitch DeletePod");
    assert_eq!(committed(Staged).with(|view| view.donor.service = None).step(), "FollowSwitch Publish");
    assert_eq!(committed(Pending).step(), "FollowSwitch CreatePod", "committed just as the offer was withdrawn");
    let unreadable = committed(Staged).with(|view| view.target = Target::Unreadable("".into()));
    assert_eq!(unreadable.step(), "Wait ClusterInvalid");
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
    assert_eq!(view(Staging).with_other(Staging, 5).step(), WAITS);
    assert_eq!(view(Staging).with_other(Staging, 20).with(add_finalizer).step(), "Offer");
    assert_eq!(view(Staging).with_other(Staged, 20).step(), WAITS);
    assert_eq!(view(Staged).with_other(Staged, 5).taken("r", Seeding).step(), "Wait Seeding");
    assert_eq!(view(Pending).taken("a deleted restore", Switching).step(), WAITS);
    assert_eq!(view(Pending).with_other(Pending, 5).step(), "CreateDonor");
}

#[test]
fn a_switch_that_ended_badly_is_reported_and_lets_the_next_restore_in() {
    assert_eq!(view(Staged).taken("r", SwitchPhase::Failed).step(), "Finish Failed");
    let lost = view(Staged).taken("r", Done).with(|view| view.switch_mut().message = "lost".into());
    assert_eq!(lost.step(), "Finish Failed");
    let next = view(Pending).with_other(Staged, 5).taken("second", Done).with_applied("other", "second");
    assert_eq!(next.step(), "CreateDonor");
}

#[test]
fn a_restore_never_undoes_a_later_one() {
    assert_eq!(view(Pending).with_other(Succeeded, 20).step(), "Finish Superseded");
    assert_eq!(view(Pending).with_other(Succeeded, 5).step(), "CreateDonor");
}

#[test]
fn an_edit_cuts_the_back_off_short() {
    let failed = || view(Pending).with(|view| view.status.retry = Some(Retry::after_failure(None, at(100))));
    assert_eq!(failed().step(), "BackOff");
    assert_eq!(failed().with(|view| view.restore.metadata.generation = Some(2)).step(), "CreateDonor");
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
    assert_eq!(run_and_delete(view(Pending).with_other(Staging, 5).queued()), "CreateDonor");
    assert_eq!(view(Pending).with_applied("old", "gone").queued().step(), "CreateDonor");
}

#[test]
fn a_request_that_was_not_seen_yet_counts_from_its_creation() {
    for (second, expected) in [(5, "CreateDonor"), (20, "Finish Superseded")] {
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
fn a_donor_that_dies_during_the_switch_is_rebuilt_or_its_offer_withdrawn() {
    let dead = |phase| view(phase).taken("r", Switching).with(kill_donor);
    let on_volume = dead(Staged).with(|view| view.switch_mut().has_volume = true);
    assert_eq!(on_volume.step(), "FollowSwitch Nothing");
    assert!(matches!(dead(Staged).next_at(100), Step::FollowSwitch(ready, _) if ready.message.contains("has ended")));

    let replace_object = |view: &mut RestoreView| {
        let outcome = r#"{"failed":{"reason":"ObjectChanged","message":""}}"#;
        let fetch = json!([{"name": "fetch", "state": {"terminated": {"exitCode": 1, "message": outcome}}}]);
        view.donor.pod.as_mut().unwrap().status = from_value(json!({"initContainerStatuses": fetch})).unwrap();
    };
    assert_eq!(dead(Staged).with(replace_object).step(), "Withdraw");
    let tried_often =
        |view: &mut RestoreView| view.status.retry = Some(Retry { failures: MAX_REBUILDS, not_before: at(0) });
    assert_eq!(dead(Staged).with(tried_often).step(), "Withdraw");
    assert_eq!(dead(Staging).with(replace_object).step(), "FollowSwitch Nothing");
    assert_eq!(dead(Staged).with(|view| view.id = "edited".into()).step(), "FollowSwitch DeletePod");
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
    assert_eq!(at_phase(Committed).step(), "FollowSwitch Nothing");
    assert_eq!(at_phase(Switching).with(|view| view.donor.pod = None).step(), "FollowSwitch CreatePod");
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
    let judged = |reason: Reason, now| point::judge(&view(Pending).at(now), Err(reason.because("")));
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

/// With a donor that has been created, for a cluster that serves.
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
    offered.status.donor = None;
    assert!(is_expiry(&timed_step(&mut offered, 3702)));
}

#[test]
fn a_long_download_is_no_wait_unless_donors_keep_failing_or_cannot_start() {
    let with_pod = |status: serde_json::Value| {
        let mut view = begun(Staging);
        let pod = view.donor.pod.as_mut().unwrap();
        (pod.status, pod.metadata.creation_timestamp) =
            (from_value(status).unwrap(), from_value(json!(at(0))).unwrap());
        view
    };
    let downloading = || with_pod(json!({"initContainerStatuses": [{"name": "fetch", "state": {"running": {}}}]}));
    let expires = |mut view: RestoreView| [400, 4001].iter().any(|&second| is_expiry(&timed_step(&mut view, second)));

    let mut evicted = downloading().with(|view| view.status.held_since = Some(at(10)));
    assert!([400, 4001].iter().all(|&second| matches!(timed_step(&mut evicted, second), Step::WatchDonor(_))));
    evicted.donor.pod = None;
    assert_eq!(timed_step(&mut evicted, 4002), Step::CreateDonor);

    assert!(expires(with_pod(json!({}))), "it cannot start");
    assert!(expires(downloading().with(|view| view.status.retry = Some(Retry { failures: 3, not_before: at(0) }))));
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
        (view.cluster_status_mut().revision, view.cluster_status_mut().cluster_id) = (50, Some(ClusterId(0xc1)));
        view.status.source = from_value(source).unwrap();
        view.status.revisions_behind = behind::revisions(&view, view.cluster().unwrap(), 42);
        let Step::Finish(Succeeded, finding) = view.next_at(100) else { panic!("it did not succeed") };
        (view.status.revisions_behind, finding.message.contains("lacks at least 8 revisions"))
    };
    let latest = json!({"revision": 42, "time": at(42)});
    assert_eq!(behind(json!({"path": "p", "latest": latest, "clusterID": ClusterId(0xc1)})), (Some(8), true));
    assert_eq!(behind(json!({"path": "p", "latest": latest, "clusterID": ClusterId(0xc2)})), (None, false));
    assert_eq!(behind(json!({"path": "a chosen point"})), (None, false));
}
