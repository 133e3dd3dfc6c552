//! Pods and volumes: when they are made, admitted and cleared away.

use cluster_operator::plan::idle_time;

use super::*;
use crate::faults::set_claim;

/// m0 has its claim and its entry in the join list, and no pod yet.
fn bootstrapping() -> Moment {
    let scene = Scene::new(1, VOLUMES);
    scene.until(|model| !model.volumes.is_empty());
    Moment::of(&scene)
}

/// etcd has removed the last member.
fn removed(moment: &Moment, why: Departure) -> Moment {
    moment.set("size", json!(2)).leaving(2, why).listing(|list| _ = list.pop()).down(2, Running)
}

#[test]
fn a_pod_is_made_only_on_storage_that_stays_and_with_its_entry_in_the_join_list() {
    let (gone, creates) = (settled().gone(1).without_quorum(), "create a pod for m1");
    gone.does(creates).volume(1, |volume| volume.shape = "other".into()).does(creates);
    for unfit in [
        gone.claim_deleted(1),
        gone.volume(1, |volume| volume.binding = Binding::Lost),
        gone.volume(1, |volume| (volume.binding, volume.shape) = (Binding::Pending, "other".into())),
        gone.with(|moment| moment.join_list = present(Default::default(), true)),
        Moment::settled(3, None).gone(1).without_quorum(),
    ] {
        unfit.does_not(creates);
    }
    gone.with(|moment| moment.volumes.clear()).does_not("create volume claim");
    let keeps_history = |moment: Moment| {
        moment.gone(1).plan().writes.iter().any(|write| matches!(write, Write::CreatePod(pod) if pod.keeps_history))
    };
    assert_eq!(
        [settled(), Moment::adopted(3, VOLUMES, "3.4.45"), Moment::joined(3, 3)].map(keeps_history),
        [false, true, true]
    );
}

#[test]
fn an_unused_claim_of_the_wrong_kind_goes_before_its_pod() {
    let wrong = bootstrapping().spec(|spec| set_claim(spec, Some("local"), 3));
    let pod =
        PodView { object: ObjectId { name: wrong.names[0].clone(), ..ObjectId::default() }, ..PodView::default() };
    wrong.does("delete volume claim m0");
    let deleted = wrong.claim_deleted(0).with(|moment| _ = moment.pods.insert(wrong.names[0].clone(), pod));
    deleted.says("Replacing the unused volume claim").does("delete pod m0").does_not("delete volume claim");
    deleted.terminating(0, 0).does_not("delete pod");
    deleted.with(|moment| moment.volumes.clear()).does_not("create volume claim");
}

#[test]
fn a_silent_member_is_taken_out_beside_one_voter_that_is_being_stopped() {
    let (out, silent) = ("take m1 out", settled().down(1, Running));
    silent.terminating(2, 0).does(out).without_quorum().does_not(out);
    silent.down(2, Running).does_not(out);
    silent.terminating(2, 0).pod(0, |pod| pod.gate_open = false).does_not(out);
    silent.terminating(2, 0).pod(0, |pod| pod.ready = false).does_not(out);
    let of_five = Moment::settled(5, VOLUMES).down(1, Running).down(2, Running);
    of_five.terminating(3, 0).does(out).terminating(4, 0).does_not(out);
}

#[test]
fn clients_are_admitted_to_a_healthy_voter_whose_loss_would_show() {
    let (sound, admits) = (settled(), "admit m1");
    let closed = sound.pod(1, |pod| pod.gate_open = false);
    closed.does(admits);
    closed.with(|moment| moment.join_list = present(Default::default(), true)).does_not(admits);
    closed.volume(1, |volume| volume.record.member_id = None).does_not(admits);
    closed.down(1, Running).does_not(admits);
    let unasked = closed.with(|moment| moment.no_access = Some(Reason::CredentialsNeeded.because("")));
    unasked.down(1, Running).does(admits).down(1, Starting).does_not(admits);
    assert!(!closed.member(1, |member| member.is_ready()));

    sound.down(1, Running).does("take m1 out").without_quorum().does_not("take m1 out");
    sound.terminating(1, 0).does_not("m1");
    sound.without_quorum().answer(1, |answer| answer.cluster_id = ClusterId(9)).does("take m1 out");
    sound.leaving(1, Departure::Surplus).does("take m1 out");
}

#[test]
fn only_a_spare_copy_is_deleted_with_its_member_and_the_record_goes_last() {
    let (sound, deletes) = (settled(), "delete volume claim m2");
    let surplus = removed(&sound, Departure::Surplus);
    surplus.does("delete pod m2").does("label volume claim m2 as retired");
    surplus.set("volumeRetention", json!("Delete")).does(deletes);
    removed(&sound, Departure::Abandoned).does(deletes).claim_deleted(2).does_not("volume claim m2");
    removed(&sound, Departure::Failed).set("volumeRetention", json!("Delete")).does_not(deletes);
    assert_eq!(
        [surplus.clone(), surplus.gone(2).claim_deleted(2)].map(|it| it.plan().status.members.details.len()),
        [3, 2]
    );
    removed(&Moment::settled(3, None), Departure::Failed).alarmed(AlarmKind::Corrupt).does("delete pod m2");
}

#[test]
fn what_has_no_record_goes_only_once_it_is_certain_to_be_no_members() {
    let unrecorded = removed(&settled(), Departure::Surplus).status(|status| _ = status.members.details.pop());
    unrecorded.does("delete pod m2").does("label volume claim m2 as retired");
    unrecorded.terminating(2, 0).does_not("delete pod m2");
    for unsure in [unrecorded.dropped(), unrecorded.down(1, Running)] {
        unsure.does_not("m2").pod(2, |pod| pod.labelled = false).does("delete pod m2");
    }
    let seed = |volume: &mut VolumeView| (volume.is_seed, volume.record.state) = (true, Some(VolumeState::Joining));
    unrecorded.volume(2, seed).does("delete volume claim m2");
    let retired = unrecorded.dropped().volume(2, |volume| volume.record.state = Some(VolumeState::Retired));
    retired.set("volumeRetention", json!("Delete")).does("label volume claim m2 as retired");
}

#[test]
fn a_volume_grows_only_if_it_is_bound_and_stays() {
    let (larger, grows) = (settled().spec(|spec| set_claim(spec, VOLUMES, 4)), "grow volume claim m1");
    larger.does(grows).claim_deleted(1).does_not(grows);
    larger.volume(1, |volume| volume.binding = Binding::Pending).does_not(grows);
    larger.volume(1, |volume| volume.shape = "other".into()).does_not(grows);
    larger.volume(1, |volume| volume.requested_bytes = 4 << 30).does_not(grows);
}

#[test]
fn a_volume_records_what_a_lost_status_would_need() {
    let record = |moment: Moment| {
        moment.plan().writes.into_iter().find_map(|write| match write {
            Write::LabelVolume { record, .. } => Some(record),
            _ => None,
        })
    };
    let sound = settled();
    assert_eq!(record(sound.status(|status| status.revision = 250_000_000)).unwrap().revision_floor, 200_000_000);
    assert!(record(sound.without_quorum().record(0, |member| member.state = MemberState::Joining)).is_none());
    let only_policy = sound.status(|status| status.defaults.as_mut().unwrap().quota = None);
    assert!(record(only_policy).unwrap().defaults.unwrap().network_policy);
    let owned = sound.volume(1, |volume| volume.owner = Owner::ThisCluster).set("paused", json!(true));
    owned.does("label volume claim m1").set("volumeRetention", json!("Delete")).does_not("label");
}

#[test]
fn the_network_policy_is_left_alone_while_the_backup_operators_are_unknown() {
    let moved = settled().with(|moment| moment.operator_namespace = "other".into());
    let unknown = moved.does("write the NetworkPolicy").with(|moment| moment.backup_operators = None);
    unknown.does_not("NetworkPolicy").with(|moment| moment.network_policy = Child::Missing).does("NetworkPolicy");
}

#[test]
fn a_write_that_fails_is_reported_by_its_kind() {
    let sound = settled();
    for (moment, expected) in [
        (sound.gone(1), Reason::PodRefused),
        (bootstrapping().with(|moment| moment.volumes.clear()), Reason::VolumeRefused),
        (sound.spec(|spec| set_claim(spec, VOLUMES, 4)), Reason::VolumeGrowthRefused),
        (sound.set("size", json!(4)), Reason::EtcdCallFailed),
    ] {
        assert!(moment.plan().writes.iter().any(|write| write.failure_reason() == expected), "{expected}");
    }
}

#[test]
fn a_cluster_that_waits_with_nothing_to_write_is_not_idle() {
    let waiting = settled().pod(1, sidecar(true));
    assert!(waiting.plan().writes.is_empty() && idle_time(&waiting, std::time::Duration::from_secs(60)).is_zero());
}
