//! A cluster without records: adoption, taking volumes back, and what keeps it from starting empty.

use cluster_operator::resources::ClaimRecord;

use super::*;

const EMPTY: &str = "Waiting for the first members";

/// As coreos/etcd-operator left it.
fn inherited() -> Moment {
    let scene = Scene::new(3, VOLUMES).inherited("3.4.45");
    let mut moment = Moment::of(&scene);
    moment.names = moment.pods.keys().cloned().collect();
    moment
}

fn without_status(moment: &Moment) -> Moment {
    moment.with(|moment| moment.cluster.status = None)
}

fn without_pods(moment: &Moment) -> Moment {
    moment.with(|moment| (moment.pods, moment.probes) = Default::default())
}

/// Only the claim of m0 is left.
fn one_claim(edit: impl FnOnce(&mut VolumeView)) -> Moment {
    let orphans = without_pods(&without_status(&settled()));
    orphans.with(|moment| moment.volumes.retain(|name, _| *name == orphans.names[0])).volume(0, edit)
}

fn in_state(state: VolumeState, is_seed: bool) -> impl FnOnce(&mut VolumeView) {
    move |volume| (volume.record.state, volume.is_seed) = (Some(state), is_seed)
}

fn members(moment: &Moment) -> Vec<String> {
    let mut names: Vec<_> =
        moment.plan().status.members.details.into_iter().map(|it| moment.renamed(it.name)).collect();
    names.sort();
    names
}

#[test]
fn a_cluster_counts_as_adopted_by_any_pod_or_volume_that_stays() {
    let is_adopted = |moment: &Moment| moment.plan().status.adopted;
    let marked = one_claim(|volume| volume.record.adopted = true);
    assert!(is_adopted(&marked) && is_adopted(&without_pods(&without_status(&inherited()))));
    assert!(
        !is_adopted(&marked.claim_deleted(0)) && !is_adopted(&marked.volume(0, in_state(VolumeState::Retired, false)))
    );
    assert!(!is_adopted(&marked.volume(0, |volume| volume.owner = Owner::Predecessor)));
    let pod = without_status(&settled()).pod(0, |pod| pod.adopted = true);
    assert!(is_adopted(&pod) && !is_adopted(&pod.pod(0, |pod| pod.owner = Owner::Predecessor)));
}

#[test]
fn a_claim_is_adopted_if_an_old_pod_mounts_it_or_it_is_a_known_members() {
    let unowned = inherited().volume(0, |volume| volume.owner = Owner::Nobody);
    let unlisted = unowned.status(|status| _ = status.members.ready.remove(0));
    for known in
        [unowned.gone(0), unlisted.clone(), unlisted.gone(0).volume(0, |volume| volume.owner = Owner::ThisCluster)]
    {
        known.says("Adopting");
    }
    unlisted.gone(0).says("NotAdopted");
    unlisted.pod(0, |pod| pod.has_volume = false).says("NotAdopted");
    inherited().volume(0, |volume| volume.object.name = "data".into()).says("NotAdopted");
}

#[test]
fn an_adopted_claim_records_the_version_and_the_user_of_its_data() {
    let label = |moment: &Moment| -> (ClaimRecord, bool) {
        let is_first = |write| match write {
            Write::LabelVolume { volume, record, owned } if volume.name == moment.names[0] => Some((record, owned)),
            _ => None,
        };
        moment.plan().writes.into_iter().find_map(is_first).unwrap()
    };
    let older = inherited().pod(0, |pod| pod.version = "3.4.20".into());
    let (record, owned) = label(&older);
    assert_eq!(
        (record.adopted, record.ran_as, record.version, owned),
        (true, Some(RanAs::Image), "3.4.20".into(), false)
    );
    assert!(label(&older.set("volumeRetention", json!("Delete"))).1);
    assert_eq!(label(&older.gone(0)).0.version, "3.4.45");
    older
        .set("image", json!("own.test/etcd"))
        .says("Adopting")
        .set("version", json!("3.5.33"))
        .says("the data of m0 was written by");
}

#[test]
fn a_member_of_which_only_the_old_status_knows_still_counts() {
    let adopted = Moment::adopted(3, None, "3.4.45");
    let vanished = adopted.without_quorum().gone(2).status(|status| status.members.details.clear());
    let (found, expected) = (vanished.member(2, |member| member.record.clone()), adopted.next(2));
    assert_eq!((found.peer_url, found.started), (expected.peer_url, true));
    assert_eq!(vanished.down(1, Running).member(1, |member| member.version.clone()), "3.4.45");
}

#[test]
fn restores_that_ran_before_the_adoption_are_recorded_once() {
    let old = |id: &str| AppliedRestore { id: id.into(), ..AppliedRestore::default() };
    let found = settled().with(|moment| moment.finished_restores = vec![old("a"), old("b")]);
    assert_eq!(found.stored().plan().status.applied_restores, [old("b"), old("a")]);
}

#[test]
fn a_claim_keeps_a_cluster_from_starting_empty_whatever_its_state() {
    let from_restore = |moment: &Moment| moment.set("bootstrap", json!({"restore": true}));
    let (retired, seed) =
        (one_claim(in_state(VolumeState::Retired, false)), one_claim(in_state(VolumeState::Joining, true)));
    let unbound =
        one_claim(in_state(VolumeState::Joining, false)).volume(0, |volume| volume.binding = Binding::Pending);
    for claim in [&retired, &unbound] {
        claim.says("AmbiguousData").does_not_say("A restore wrote");
    }
    seed.says("AmbiguousData").says("A restore wrote to the claim m0");
    for unused in [retired, seed.clone(), seed.claim_deleted(0)] {
        from_restore(&unused).says("AwaitingRestore");
    }
    from_restore(&unbound).says("AmbiguousData");
    assert_eq!(members(&from_restore(&one_claim(in_state(VolumeState::Active, true)))), ["m0"]);
    one_claim(|volume| volume.owner = Owner::Predecessor).says("WaitingForCleanup");
    one_claim(|volume| volume.terminating = true).says("WaitingForCleanup");
}

#[test]
fn a_pod_keeps_a_cluster_from_waiting_for_a_restore_unless_it_is_a_seed_that_no_client_reached() {
    let alone = without_status(&Moment::settled(1, None).without_quorum()).set("bootstrap", json!({"restore": true}));
    let seed = alone.pod(0, |pod| pod.seed = Some(SeedState::Working));
    assert_eq!([members(&alone), members(&seed)], [["m0"]; 2]);
    let unreached = seed.pod(0, |pod| pod.labelled = false);
    unreached.says("AwaitingRestore").set("bootstrap", json!(null)).says("AmbiguousData");
    without_status(&settled()).with(|moment| moment.volumes.clear()).says("AmbiguousData");
}

#[test]
fn the_volumes_of_one_cluster_are_taken_back_and_a_restored_one_wins() {
    let orphans = without_pods(&without_status(&settled()));
    let of = |id: Option<u64>| move |volume: &mut VolumeView| volume.record.cluster_id = id.map(ClusterId);
    let joining = orphans.volume(2, in_state(VolumeState::Joining, false));
    assert_eq!([members(&joining), members(&joining.volume(2, of(None)))], [["m0", "m1", "m2"]; 2]);
    for other in [
        joining.volume(2, of(Some(9))),
        joining.volume(2, |it| it.is_seed = true),
        orphans.volume(2, in_state(VolumeState::Retired, false)),
    ] {
        assert_eq!(members(&other), ["m0", "m1"]);
    }
    let seed = orphans.volume(2, in_state(VolumeState::Active, true));
    let higher = |moment: &Moment| moment.volume(2, |volume| volume.record.revision_floor = REVISION_BUMP);
    assert_eq!(members(&higher(&seed).volume(2, of(Some(9)))), ["m2"]);
    assert_eq!(members(&higher(&seed)).len(), 3);
    seed.volume(2, of(Some(9))).says("more than one etcd cluster");
    higher(&orphans).volume(2, of(Some(9))).says("more than one etcd cluster");
}

#[test]
fn members_that_are_taken_back_start_at_the_version_of_their_data() {
    let orphans = without_pods(&without_status(&settled())).set("version", json!("3.6.14"));
    let mixed =
        orphans.volume(0, |it| it.record.version = "3.5.32".into()).volume(1, |it| it.record.version = "".into());
    let version = |index| mixed.member(index, |member| member.assigned_settings().unwrap().value.version.clone());
    assert_eq!([0, 1, 2].map(version), ["3.5.32", "3.5.33", "3.5.33"]);

    let starting = without_status(&settled()).without_quorum().after(1000);
    let since = |seconds| {
        starting.with(|it| it.pods.values_mut().for_each(|pod| pod.running_since = Some(starting.ago(seconds))))
    };
    since(29).says("Starting the members").pod(0, |pod| pod.has_exited = true).says("QuorumLost");
    since(30).says("QuorumLost");
}

#[test]
fn the_first_members_wait_for_roots_password() {
    let root = |is_wanted, has_password| {
        let view = UserSecretView { secret: Child::Missing, is_wanted, has_password, problem: None };
        Moment::of(&Scene::new(3, VOLUMES))
            .with(|moment| _ = moment.credentials.user_secrets.insert("root".into(), view))
    };
    root(true, false).says("Preparing").does("write the Secret of user root");
    root(true, true).says(EMPTY);
    root(false, false).says(EMPTY);
    assert_eq!(Moment::settled(1, VOLUMES).set("size", json!(2)).next(1).problem, "it has no pod");
}
