//! A source: its checks, its members' removal, and going back.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;

use super::*;
use crate::{joining::scene_with_source, model::Model};

const LAST: MemberId = MemberId(3);

fn scene() -> Scene {
    scene_with_source(Model::new(0, true), 3, 3, false)
}

fn running(moment: &Moment, version: &str) -> Moment {
    moment.answers(|answer| answer.version = version.into())
}

fn taking_over(moment: &Moment, manager: Manager) -> Moment {
    let asked = moment.spec(|spec| spec.bootstrap.as_mut().unwrap().join.as_mut().unwrap().take_over = true);
    asked.source(|source| _ = source.managers.insert(LAST, manager))
}

fn silent(moment: &Moment) -> Moment {
    moment.source(|source| _ = source.answers.remove(&LAST))
}

fn deleted(moment: &Moment, seconds: u64) -> Moment {
    moment.with(|it| it.cluster.metadata.deletion_timestamp = Some(Time(moment.ago(seconds))))
}

fn phase(moment: &Moment) -> Option<JoinPhase> {
    moment.plan().status.join.map(|join| join.phase)
}

#[test]
fn a_source_that_does_not_fit_is_refused_with_the_cause() {
    let new = Moment::of(&scene());
    let last = |edit: fn(&mut Answer)| new.source(|source| edit(source.answers.get_mut(&LAST).unwrap()));
    let secure = |url: &mut String| *url = url.replace("http:", "https:");
    let sized = |bytes| new.set("etcd", json!({"quota": "100Mi"})).answers(|answer| answer.db_size = bytes);
    for (moment, cause) in [
        (new.with(|moment| moment.client_service = Child::Foreign), "The Service db-client exists"),
        (last(|answer| answer.cluster_id = ClusterId(9)), "it belongs to another etcd cluster"),
        (running(&new, "3.4.15"), "a join needs 3.4.16 or later"),
        (last(|answer| answer.version = "3.6.14".into()), "in the middle of a change of version"),
        (last(|answer| answer.downgrading = true), "in the middle of a change of version"),
        (new.set("version", json!("3.4.45")), "must join at the source's minor version"),
        (new.set("version", json!("3.6.14")).set("image", json!("own.test/etcd")), "must join at the source's"),
        (sized(81 << 20), "database of 81Mi is too large for this cluster's quota of 100Mi"),
        (new.listing(|list| secure(&mut list[0].peer_url)), "The source's peers use TLS"),
        (new.set("TLS", json!({"auto": {}})), "The source's peers use no TLS"),
        (new.listing(|list| list[0].client_urls = vec!["https://old:2379".into()]), "The source's clients use TLS"),
    ] {
        moment.says("JoinRefused").says(cause);
    }
    for fitting in [sized(80 << 20), new.set("version", json!("3.6.14")), new.set("image", json!("own.test/etcd"))] {
        assert_eq!(phase(&fitting), Some(JoinPhase::Joined));
    }
}

#[test]
fn a_joined_cluster_keeps_what_the_sources_clients_rely_on() {
    let defaults = |moment: Moment| moment.plan().status.defaults.unwrap();
    let new = Moment::of(&scene());
    let (simple, other) = (defaults(new.source(|source| source.issues_simple_tokens = true)), defaults(new));
    assert!(other.keeps_history && !other.network_policy && other.jwt && !simple.jwt);

    let joined = Moment::joined(3, 3);
    let version = |moment: Moment| moment.view(|view| view.wanted.settings.value.version.clone());
    assert_eq!(
        [version(joined.set("version", json!("3.5.34"))), version(joined.set("version", json!("3.6.14")))],
        ["3.5.34", "3.5.33"]
    );
    joined
        .set("version", json!("3.6.14"))
        .set("image", json!("own.test/etcd"))
        .says("stay on the source's minor version");
    joined.spec(|spec| crate::faults::set_claim(spec, None, 0)).says("needs members with volumes");
    joined.set("bootstrap", json!(null)).says("spec.bootstrap.join must stay");
    assert!(!joined.set("volumeRetention", json!("Delete")).view(|view| view.wanted.deletes_volumes));
    assert_eq!(taking_over(&joined, Manager::Unknown).set("size", json!(1)).view(|view| view.wanted.size), 2);
}

#[test]
fn a_member_of_the_source_is_removed_only_once_it_is_certain_to_have_stopped() {
    let (joined, removes) = (Moment::joined(3, 3), "remove member 3");
    let stopped = taking_over(&joined, Manager::Stopped);
    stopped.says("Moving raft leadership").does_not(removes);
    silent(&stopped).does(removes).source(|source| source.listening.push(LAST)).does_not(removes);
    silent(&stopped).source(|source| source.problem = Some("no Secret".into())).does_not(removes);
    assert!(
        silent(&stopped)
            .without_quorum()
            .plan()
            .status
            .join
            .unwrap()
            .members
            .iter()
            .all(|it| it.silent_since.is_none())
    );

    let unknown = silent(&taking_over(&joined, Manager::Unknown)).stored();
    unknown.after(59).says("once it is certain that it has stopped").does_not(removes);
    unknown.after(60).does(removes).set("size", json!(4)).says("SourceUnhealthy").does_not(removes);
    unknown.after(60).set("size", json!(0)).does_not(removes);
    unknown.source(|source| source.listening.push(LAST)).says("SourceUnhealthy");
    silent(&taking_over(&joined, Manager::Stopping))
        .source(|source| source.listening.push(LAST))
        .says("once it is certain");
    silent(&joined).says("old-2 of the source: it could not be asked");
    silent(&taking_over(&joined, Manager::Stopping)).stored().after(60).does_not(removes);
    joined.listing(|list| list[2].is_learner = true).says("old-2 of the source: it is a learner");
    taking_over(&joined, Manager::Unknown).pod(1, |pod| pod.ready = false).says("Waiting until all our members serve");
}

#[test]
fn a_learner_is_promoted_only_once_the_whole_source_reaches_it() {
    let learner = Moment::with_learner(&scene());
    silent(&learner).says("it waits for the source (old-2 of the source");
    let cut_off = learner.source(|source| source.cut_off.push(LAST));
    let since = |seconds| cut_off.pod(0, |pod| pod.running_since = Some(cut_off.ago(seconds)));
    since(44).says("the source has yet to reach it");
    since(45).does("remove member 4");
    Moment::joined(3, 3).source(|source| source.cut_off.push(LAST)).does_not("remove member");

    let refused =
        since(45).stored().listing(|list| _ = list.pop()).gone(0).status(|status| status.members.details.clear());
    refused.after(119).says("JoinRefused").after(1).does("add a learner");
}

#[test]
fn an_outage_counts_the_sources_voters() {
    let joined = Moment::joined(2, 5);
    let two_left = joined.down(1, Running).source(|source| source.answers.retain(|id, _| id.0 <= 2));
    two_left.says("3 of 7 voters are healthy, the source's included, and quorum needs 4");
    Moment::of(&scene()).stored().without_quorum().says("Most of the source's members are not seen to serve");
    let available = |moment: Moment| moment.view(|view| view.unavailability().unwrap().reason);
    assert_eq!(
        available(joined.with(|moment| moment.pods.values_mut().for_each(|pod| pod.ready = false))),
        Reason::NoMemberServing
    );
}

#[test]
fn a_deleted_cluster_gives_up_on_a_silent_source_only_once_it_has_lost_its_members() {
    let joined = Moment::joined(1, 3);
    let lost = joined.gone(0).claim_deleted(0);
    assert_eq!(phase(&deleted(&lost.without_quorum(), 60)), Some(JoinPhase::Left));
    for held in [deleted(&lost.without_quorum(), 59), deleted(&lost, 60), deleted(&joined.gone(0).without_quorum(), 60)]
    {
        assert_eq!(phase(&held), Some(JoinPhase::Joined));
    }
}

#[test]
fn a_cluster_that_has_gone_back_begins_anew_once_nothing_of_it_is_in_use() {
    let scene = scene();
    scene.until_ready_is(Reason::Joined);
    let joined = Moment::of(&scene);
    scene.model().set_size(0);
    scene.until(|model| model.cluster.metadata.finalizers.is_none());
    let left = Moment::of(&scene);
    let again = left.set("size", json!(3));
    let in_use = again.with(|moment| moment.volumes = joined.volumes.clone());
    assert_eq!(phase(&again), None);
    assert_eq!(phase(&in_use.with(|moment| moment.volumes.values_mut().for_each(|it| it.terminating = true))), None);
    let finalizers = joined.cluster.metadata.finalizers.clone();
    for waiting in
        [left, in_use, deleted(&again, 0), again.with(|moment| moment.cluster.metadata.finalizers = finalizers)]
    {
        assert_eq!(phase(&waiting), Some(JoinPhase::Left));
    }
}

#[test]
fn a_later_minor_version_waits_for_the_source_without_holding_other_edits() {
    Moment::joined(3, 3).set("version", json!("3.6.14")).edited().does("evict pod");
}

#[test]
fn a_source_is_not_checked_again_for_members_that_have_data() {
    let lost = Moment::joined(3, 3).with(|moment| moment.cluster.status = None);
    lost.with(|moment| moment.client_service = Child::Foreign).does_not_say("JoinRefused");
}

#[test]
fn the_source_stays_while_a_member_of_ours_cannot_be_added() {
    let short = taking_over(&Moment::joined(3, 3), Manager::Unknown).set("size", json!(4));
    short.spec(|spec| crate::faults::set_claim(spec, VOLUMES, 0)).does_not("move raft leadership");
}
