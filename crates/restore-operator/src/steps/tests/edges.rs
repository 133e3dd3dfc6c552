//! Single rules at their edges.

use quorate_core::api::RestoredUsers;

use super::{
    keys::{begin, delete_from_same_cluster, keys},
    *,
};

#[test]
fn an_offer_waits_for_a_cluster_that_can_take_it_and_says_what_holds_its_seed() {
    assert_eq!(
        view(Pending).with(|view| view.target().spec.version = Some("3.3.27".into())).step(),
        "Postpone VersionTooOld"
    );
    assert_eq!(view(Staging).with(|view| view.target().spec.paused = true).step(), "Wait ClusterPaused");
    assert_eq!(view(Pending).with(|view| view.pod = pod(view, json!({}))).step(), "DeletePod");
    let seeding = view(Staging).taken("r", Seeding);
    let no_image = json!({"waiting": {"reason": "ImagePullBackOff", "message": "no image"}});
    assert_eq!(seeding.clone().with(|view| view.seed = pod(view, no_image)).step(), "Watch DonorPending");
    let refused = vec![Reason::PodRefused.because("quota").condition("Ready", false)];
    assert_eq!(seeding.with(|view| view.cluster_status_mut().conditions = refused).step(), "Wait DonorRefused");
}

#[test]
fn an_edit_to_what_the_pod_inherits_or_is_given_withdraws_the_offer() {
    let placed = json!({"nodeSelector": {"disk": "fast"}});
    let donor = view(Pending).with(|view| view.restore.spec.donor = from_value(placed.clone()).unwrap());
    assert_eq!(donor.policy().node_selector["disk"], "fast");
    assert_eq!(view(Staging).with(|view| view.target().spec.pod = from_value(placed).unwrap()).step(), "Withdraw");
}

#[test]
fn a_restore_has_not_succeeded_while_the_cluster_is_down_and_names_no_loss_that_is_none() {
    let done = view(Staged).taken("r", Done);
    let down = vec![Condition::new("Available", false, "", "")];
    assert_eq!(done.with(|view| view.cluster_status_mut().conditions = down).step(), "FollowSwitch");
    assert_eq!(behind::describe(&EtcdRestoreStatus { revisions_behind: Some(0), ..Default::default() }), None);
}

#[test]
fn a_restore_of_keys_goes_on_in_place_and_is_tried_again_while_the_cluster_may_gain_room() {
    let first = |view: &mut RestoreView| view.cluster_status_mut().awaiting_restore = true;
    assert!(keys(false).with(first).with(begin).writes_in_place());
    let running = keys(false).with(begin).with(|view| view.pod = pod(view, json!({"running": {}})));
    assert_eq!(running.step(), "Watch RestoringKeys");
    assert_eq!(
        running.clone().with(reporting(Outcome::Failed(Reason::StoreError.because("")))).step(),
        "Fail StoreError"
    );
    let tagged = running.with(|view| view.status.etag = Some("a".into()));
    let is_cached = |reason: Reason| cached_failure::record(&tagged, &reason.because("")).is_some();
    assert_eq!([Reason::QuotaTooSmall, Reason::ObjectDamaged].map(is_cached), [false, true]);
}

#[test]
fn the_finalizer_goes_while_nothing_has_been_written() {
    let postponed = view(Pending).with(add_finalizer).with(|view| view.target().spec.size = 0);
    assert_eq!(postponed.step(), "SetFinalizer(false)");
    let reported = keys(false).with(begin).with(add_finalizer).with(reporting(Outcome::Keys(Box::default())));
    let deleted = reported.with(delete_from_same_cluster);
    assert_eq!(deleted.clone().with(|view| view.id = "edited".into()).step(), "SetFinalizer(false)");
    assert_eq!(deleted.with(|view| view.status.keys = None).step(), "SetFinalizer(false)");
}

#[test]
fn older_users_do_not_matter_where_no_user_is_restored() {
    let changed = from_value(json!({"revision": 7, "time": at(7)})).unwrap();
    let drill = view(Pending).with(|view| view.restore.spec.drill = from_value(json!({"schedule": "@daily"})).unwrap());
    for view in [drill, keys(false), view(Pending).with(|view| view.restore.spec.users = Some(RestoredUsers::Drop))] {
        let found = ResolvedSource { users_changed_after: changed, ..Default::default() };
        assert!(matches!(point::judge(&view, Ok(found)), point::Verdict::Use(_)));
    }
}

#[test]
fn two_clusters_share_credentials_if_they_have_the_same_cas() {
    let with_cas = |authority: &str| {
        let mut secured = cluster(json!({"size": 1}));
        let tls = json!({"authority": authority, "certificatesExpire": at(0)});
        secured.status.get_or_insert_default().tls = from_value(tls).unwrap();
        view(Pending).with(|view| {
            view.restore.spec.users = Some(RestoredUsers::Drop);
            (view.original, *view.target()) = (Some(Box::new(secured.clone())), secured);
        })
    };
    assert_eq!([with_cas("a1").step(), with_cas("").step()], ["Postpone SharedCredentials", RUNS]);
}

#[test]
fn only_a_wait_before_the_commit_counts_towards_the_hour() {
    let held = |view: RestoreView, step| expiry::held_since(&view, &step).is_some();
    assert!(held(view(Pending), Step::AwaitCluster));
    assert!(!held(view(Failed), Step::AwaitCluster));
    assert!(!held(view(Staged).with(|view| view.status.succeeded = true), Step::AwaitCluster));
    assert!(!held(view(Pending), Step::Begin) && !held(view(Pending), Step::Idle) && !held(keys(true), Step::Resolve));
    let retry = Retry { failures: 2, not_before: at(0) };
    let working =
        view(Staging).with(|view| (view.seed, view.status.retry) = (pod(view, json!({"running": {}})), Some(retry)));
    assert!(!held(working, Step::Watch(Reason::Staging.because(""))));
}

#[test]
fn an_applied_restore_is_known_only_by_both_its_object_and_its_identity() {
    let beside_earlier = |id, uid| view(Pending).with_other(Pending, 5).with_applied(id, uid);
    let steps =
        [("other", "second"), ("other", "third"), ("rerun", "second")].map(|(id, uid)| beside_earlier(id, uid).step());
    assert_eq!(steps, [RUNS, "Finish Superseded", "Finish Superseded"]);
    let last = beside_earlier("later", "third").taken("third", Done).with(|view| view.switch_mut().id = "later".into());
    assert!(
        matches!(last.next_at(100), Step::Finish(_, finding) if finding.message.starts_with("EtcdRestore \"third\""))
    );
}
