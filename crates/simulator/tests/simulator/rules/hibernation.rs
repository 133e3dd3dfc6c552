//! When the members stop for `size: 0`, and for how long they count as waking.

use super::*;

fn phase(moment: &Moment) -> Option<HibernationPhase> {
    moment.plan().status.hibernation_phase()
}

fn waiting_for(backup: BackupView) -> Moment {
    settled().with(|moment| moment.backups = Some(vec![backup])).set("size", json!(0)).stored()
}

#[test]
fn the_members_wait_for_an_upload_and_for_the_writes_of_the_first_half_minute() {
    let stops = |moment: Moment| phase(&moment) == Some(HibernationPhase::Stopped);
    assert!(stops(waiting_for(BackupView::default())));
    waiting_for(BackupView { is_uploading: true, ..BackupView::default() }).says("has yet to catch up");

    let waiting = waiting_for(BackupView { is_continuous: true, ..BackupView::default() });
    let revision = waiting.view(|view| view.quorum.unwrap().revision);
    let logged = |up_to| waiting.with(|moment| moment.backups.as_mut().unwrap()[0].logged_revision = Some(up_to));
    assert_eq!([-1, 0, 1].map(|more| stops(logged(revision + more))), [false, true, true]);
    let written = logged(revision).answers(|answer| answer.quorum.as_mut().unwrap().revision += 1);
    assert_eq!([29, 30, 31].map(|seconds| stops(written.after(seconds))), [false, true, true]);
    assert!(!stops(written.after(30).status(|status| status.hibernation.as_mut().unwrap().revision = 0)));

    let outage = waiting.without_quorum();
    assert_eq!([29, 30, 31].map(|seconds| stops(outage.after(seconds))), [false, true, true]);
    assert!(!stops(outage.after(30).pod(1, |pod| pod.ready = true)));
    assert!(!stops(waiting.after(30).with(|moment| moment.pods.values_mut().for_each(|pod| pod.ready = false))));
}

#[test]
fn a_pause_neither_begins_nor_ends_a_hibernation() {
    assert_eq!(phase(&settled().set("size", json!(0)).set("paused", json!(true))), None);
    let stopped = settled().set("size", json!(0)).stored();
    assert_eq!(phase(&stopped.set("size", json!(3)).set("paused", json!(true))), Some(HibernationPhase::Stopped));
}

#[test]
fn a_member_whose_claim_is_deleted_meanwhile_runs_on() {
    let stopped = settled().set("size", json!(0)).stored().claim_deleted(0);
    stopped.says("Stopping the members").does("delete pod m1").does_not("delete pod m0");
    stopped.gone(1).gone(2).says("m0 runs on");
}

#[test]
fn members_get_longer_to_wake_while_one_is_starting() {
    let stopped = settled().set("size", json!(0)).stored().after(1000);
    let woken = stopped.set("size", json!(3)).down(1, crashing(Crash::Other)).stored();
    let is_waking = |moment: Moment| phase(&moment) == Some(HibernationPhase::Waking);
    assert_eq!([29, 30, 31].map(|seconds| is_waking(woken.after(seconds))), [true, false, false]);
    assert_eq!([599, 600].map(|seconds| is_waking(woken.down(1, Starting).after(seconds))), [true, false]);
    let running = woken.after(100).down(1, Running);
    let since = |seconds| running.pod(1, |pod| pod.running_since = Some(running.ago(seconds)));
    assert_eq!([29, 30, 31].map(|seconds| is_waking(since(seconds))), [true, false, false]);
    assert!(!is_waking(since(0).pod(1, |pod| pod.has_exited = true)));
    assert!(!is_waking(stopped.set("size", json!(3)).stored()));
}

#[test]
fn a_cluster_hibernates_once_it_has_taken_its_source_over() {
    let done = Moment::joined(3, 3).status(|status| {
        status.join.iter_mut().for_each(|join| (join.phase, join.members) = (JoinPhase::Done, Vec::new()))
    });
    assert!(phase(&done.set("size", json!(0))).is_some());
}
