use quorate_core::api::{KeysStatus, StagingProgress};

use super::*;
use crate::testing::restore_of;

pub fn keys(dry_run: bool) -> RestoreView {
    let keys = json!({"match": ["a/*"], "dryRun": dry_run});
    view_of(restore_of(json!({"etcdCluster": {"name": "db"}, "etcdBackup": {"name": "b"}, "keys": keys})), Pending)
}

pub fn begin(view: &mut RestoreView) {
    view.status.keys = Some(KeysStatus { since: 9, cluster_id: ClusterId(1), result: None });
}

pub fn delete_from_same_cluster(view: &mut RestoreView) {
    view.restore.metadata.deletion_timestamp = Some(k8s_openapi::apimachinery::pkg::apis::meta::v1::Time(at(99)));
    view.cluster_status_mut().cluster_id = Some(ClusterId(1));
}

#[test]
fn keys_are_written_by_a_pod_once_the_revision_is_recorded() {
    assert_eq!(keys(false).with(|view| view.status.source = None).step(), "Resolve");
    assert_eq!(keys(false).step(), "RecordRevision");
    assert!(matches!(keys(false).with(begin).next_at(0), Step::SetFinalizer(true)));
    assert_eq!(keys(false).with(begin).with(add_finalizer).step(), "CreatePod");
    assert_eq!(keys(false).with(begin).with(reporting(Outcome::Keys(Box::default()))).step(), "FinishKeys");
    let replaced = Outcome::Failed(Reason::Superseded.because(""));
    assert_eq!(keys(false).with(begin).with(reporting(replaced)).step(), "Finish Superseded");
}

#[test]
fn only_a_cluster_without_data_is_offered_some_keys_as_all_its_data() {
    let first = |view: &mut RestoreView| view.cluster_status_mut().awaiting_restore = true;
    assert_eq!(keys(false).with(first).with(add_finalizer).step(), "Offer");
    assert_eq!(keys(true).with(first).with(add_finalizer).step(), "RecordRevision");
    assert_eq!(keys(false).with(|view| view.status.offer = Some(SeedOffer::default())).step(), "Withdraw");
}

#[test]
fn keys_run_once_and_in_turn_but_a_dry_run_waits_for_nothing() {
    let applied = |dry_run| keys(dry_run).with_applied(&keys(dry_run).id, "former");
    assert_eq!([false, true].map(|dry_run| applied(dry_run).step()), ["Finish AlreadyApplied", "RecordRevision"]);
    let queued = [false, true].map(|dry_run| keys(dry_run).with_other(Staging, 5).step());
    assert_eq!(queued, ["Postpone AnotherRestoreRunning", "RecordRevision"]);
}

#[test]
fn a_later_restore_of_keys_supersedes_only_a_whole_restore() {
    let later = |keys| {
        move |view: &mut RestoreView| {
            let record = AppliedRestore { id: "later".into(), keys, ..AppliedRestore::default() };
            view.cluster_status_mut().applied_restores.push(record);
        }
    };
    assert_eq!(keys(false).with(later(true)).step(), "RecordRevision");
    assert_eq!(keys(false).with(later(false)).step(), "Finish Superseded");
    assert_eq!(view_of(restore("first"), Pending).with(later(true)).step(), "Finish Superseded");
}

#[test]
fn no_restore_runs_until_a_hibernated_cluster_is_woken() {
    for view in [keys(false), keys(true), view(Pending)] {
        assert_eq!(view.with(|view| view.target().spec.size = 0).step(), "Postpone Hibernated");
    }
}

#[test]
fn a_restore_of_keys_stays_until_the_cluster_has_recorded_it_even_if_it_is_deleted() {
    let deleted = keys(false).with(begin).with(add_finalizer).with(delete_from_same_cluster);
    assert_eq!(deleted.next_at(100), Step::SetFinalizer(false));
    assert_eq!(deleted.clone().with(reporting(Outcome::Keys(Box::default()))).step(), "FinishKeys");
    let done = deleted.with(|view| view.status.succeeded = true);
    assert_eq!(done.step(), "AwaitCluster");
    assert_eq!(done.clone().with_applied(&done.id, "r").next_at(100), Step::SetFinalizer(false));
    assert_eq!(done.with(|view| view.target = Target::Missing).next_at(100), Step::SetFinalizer(false));
}

#[test]
fn a_restore_of_keys_that_is_deleted_midway_stays_until_the_cluster_has_recorded_its_failure() {
    let midway = |dry_run| {
        let progress = StagingProgress { bytes: 0, revision: None, updated_at: at(0) };
        keys(dry_run).with(begin).with(add_finalizer).with(|view| view.status.progress = Some(progress))
    };
    let between_pods = midway(false).with(|view| view.target().spec.size = 0);
    assert!(matches!(between_pods.next_at(0), Step::Postpone(_)), "it keeps its finalizer");
    assert_eq!(midway(true).with(delete_from_same_cluster).next_at(100), Step::SetFinalizer(false));

    let deleted = midway(false).with(delete_from_same_cluster);
    assert!(matches!(deleted.next_at(100), Step::Finish(RestorePhase::Failed, _)));
    let failed = deleted.with(|view| {
        view.status.phase = Some(RestorePhase::Failed);
        view.restore.status = Some(view.status.clone());
    });
    assert_eq!(failed.next_at(100), Step::AwaitCluster);
    assert_eq!(failed.clone().with_applied(&failed.id, "r").next_at(100), Step::SetFinalizer(false));
}

#[test]
fn users_are_not_dropped_in_place_or_into_a_cluster_that_takes_the_originals_credentials() {
    let dropping = |view: &mut RestoreView| view.restore.spec.users = Some(quorate_core::api::RestoredUsers::Drop);
    assert_eq!(keys(false).with(dropping).step(), "Postpone InvalidSpec");
    for shared in [
        json!({"size": 1, "auth": {"rootSecret": "x"}}),
        json!({"size": 1, "auth": {"tokenKeySecret": "x"}}),
        json!({"size": 1, "auth": {"users": [{"name": "app", "passwordSecret": "x"}]}}),
        json!({"size": 1, "TLS": {"auto": {"clientCASecret": "x"}}}),
    ] {
        let copy =
            view(Pending).with(add_finalizer).with(|view| view.original = Some(Box::new(cluster(shared.clone()))));
        assert_eq!(copy.clone().with(dropping).step(), "Offer");
        let sharing = copy.with(|view| *view.target() = cluster(shared));
        assert_eq!(sharing.step(), "Offer");
        assert_eq!(
            sharing.with(dropping).with(|view| view.restore.finalizers_mut().clear()).step(),
            "Postpone SharedCredentials"
        );
    }
}
