//! When certificates are renewed, and when a rotation takes its next step.

use std::time::Duration;

use cluster_operator::tls::{KeyringStep, KeyringStep::*, Stage};

use super::*;
use crate::{joining::scene_with_source, model::Model};

fn own() -> Moment {
    Moment::settled_with(Model::use_own_certificates)
}

fn given() -> Moment {
    Moment::settled_with(|model| model.give_certificates(true))
}

fn step(moment: &Moment) -> Option<KeyringStep> {
    moment.plan().writes.into_iter().find_map(|write| match write {
        Write::Child { content: ChildContent::Keyring { step, .. }, .. } => Some(step),
        _ => None,
    })
}

fn ahead(moment: &Moment, seconds: u64) -> jiff::Timestamp {
    moment.now + Duration::from_secs(seconds)
}

fn asked(moment: &Moment) -> Moment {
    moment.with(|moment| moment.cluster.metadata.annotations = Some([(ROTATE_CA_ANNOTATION.into(), "1".into())].into()))
}

fn moving_to_given(moment: &Moment) -> Moment {
    let other = given();
    moment
        .spec(|spec| spec.tls = other.cluster.spec.tls.clone())
        .with(|it| it.given_certificates = other.given_certificates.clone())
}

/// Every member trusts the next CA, and the grace period has just ended.
fn introduced() -> Moment {
    let scene = Scene::new(3, VOLUMES);
    scene.model().use_own_certificates();
    scene.until_ready_is(Reason::Settled);
    let cluster = asked(&Moment::of(&scene)).cluster.clone();
    scene.model().update_cluster(|old| *old = cluster);
    scene.until_ready_is(Reason::RollingOut);
    scene.until_ready_is(Reason::RotatingCA);
    let moment = Moment::of(&scene);
    moment.ring(|ring| ring.since = moment.ago(100))
}

#[test]
fn our_ca_is_replaced_on_request_or_three_lifetimes_before_its_end_and_at_once_after_it() {
    let sound = own();
    let ending = |seconds| sound.ring(|ring| ring.authority_expires = Some(ahead(&sound, seconds)));
    assert_eq!([1800, 1799, 0].map(|seconds| step(&ending(seconds))), [None, Some(Introduce), Some(Start)]);
    assert_eq!(step(&asked(&sound)), Some(Introduce));
    let served = sound.ring(|ring| ring.request = Some("1".into()));
    assert_eq!([step(&asked(&served)), step(&served)], [None, None]);
    assert_eq!(step(&asked(&sound).ring(|ring| ring.fails = sound.now)), Some(Introduce), "a renewal would do");
}

#[test]
fn a_given_ca_is_replaced_at_once_only_if_the_members_have_failed() {
    let sound = given();
    let other = sound.with(|moment| moment.given_certificates.as_mut().unwrap().authority = "s999999".into());
    let failed = |moment: &Moment| step(&moment.ring(|ring| ring.fails = moment.now));
    assert_eq!([step(&other), failed(&other), failed(&sound)], [Some(Introduce), Some(Start), None]);
    let introducing = |next: &str| step(&other.ring(|ring| ring.stage = Stage::Introducing(next.into())));
    assert_eq!([introducing("s999999"), introducing("s888888")], [None, Some(Introduce)]);
}

fn joining(size: i32, source: usize) -> Scene {
    let scene = scene_with_source(Model::new(0, true), size, source, false);
    give_new_ca(&scene);
    scene
}

/// The model's source has no TLS between peers.
fn give_new_ca(scene: &Scene) {
    scene.model().give_certificates(true);
    let tls = json!({"static": {"member": {"serverSecret": "s"}, "operatorSecret": "o"}});
    scene.model().update_cluster(|cluster| cluster.spec.tls = serde_json::from_value(tls).unwrap());
}

fn joined(size: i32, source: usize) -> Moment {
    let scene = joining(size, source);
    scene.until_ready_is(Reason::Joined);
    Moment::of(&scene)
}

fn with_a_new_client_ca(moment: &Moment) -> Moment {
    moment.with(|moment| moment.given_certificates.as_mut().unwrap().authority = "s999999".into())
}

fn with_a_new_peer_ca(moment: &Moment) -> Moment {
    with_a_new_client_ca(moment)
        .with(|moment| moment.given_certificates.as_mut().unwrap().peer_authority = "new".into())
}

fn is_held(moment: &Moment) -> bool {
    matches!(step(moment), None | Some(Tidy))
}

#[test]
fn a_joined_cluster_changes_any_ca_but_that_of_its_peers() {
    let (of_clients, of_peers) = (with_a_new_client_ca(&joined(3, 3)), with_a_new_peer_ca(&joined(3, 3)));
    let midway = of_peers.ring(|ring| ring.stage = Stage::Introducing("s888888".into()));
    assert_eq!(step(&of_clients), Some(Introduce));
    assert_eq!([is_held(&of_peers), is_held(&midway)], [true, true]);
}

#[test]
fn a_change_of_ca_restarts_no_member_during_a_take_over_or_beside_a_single_other_voter() {
    let taking_over =
        |moment: &Moment| moment.spec(|spec| spec.bootstrap.as_mut().unwrap().join.as_mut().unwrap().take_over = true);
    let starting = with_a_new_client_ca(&joined(3, 3));
    let ending = starting.ring(|ring| {
        let old = std::mem::replace(&mut ring.installed, "s999999".into());
        (ring.stage, ring.since) = (Stage::Retiring(old), starting.ago(120));
    });
    assert_eq!(step(&ending), Some(Settle));
    assert_eq!([is_held(&taking_over(&starting)), is_held(&taking_over(&ending))], [true, true]);
    let held = [(1, 1), (1, 2), (2, 1)].map(|(size, source)| is_held(&with_a_new_client_ca(&joined(size, source))));
    assert_eq!(held, [true, false, false]);
}

#[test]
fn a_joined_cluster_takes_a_new_ca_at_once_only_if_no_voter_has_worked_with_the_installed_one() {
    let sound = joined(3, 3);
    assert!(is_held(&with_a_new_peer_ca(&sound).without_quorum()));
    let forgotten =
        (0..3).fold(sound.clone(), |moment, index| moment.record(index, |it| it.healthy_on = Some("lost".into())));
    assert!(is_held(&with_a_new_peer_ca(&forgotten).without_quorum()));
    // Open connections keep members healthy for a while under certificates that they do not trust.
    let forced_in = with_a_new_peer_ca(&sound).ring(|ring| ring.installed = "s888888".into());
    assert_eq!([step(&forced_in), step(&forced_in.without_quorum())], [Some(Start); 2]);
}

#[test]
fn a_new_ca_waits_for_a_first_learner_and_is_installed_at_once_before_the_next() {
    let learner = Moment::with_learner(&joining(1, 1));
    assert_eq!([is_held(&with_a_new_peer_ca(&learner)), is_held(&with_a_new_client_ca(&learner))], [true, true]);
    let out = learner.gone(0).with(|moment| moment.volumes.clear()).status(|status| status.members.details.clear());
    let out = with_a_new_peer_ca(&out.listing(|members| members.retain(|member| !member.is_learner)));
    assert_eq!((step(&out), out.plan().status.members.details.len()), (Some(Start), 1));
}

#[test]
fn a_cluster_that_left_joins_again_under_a_new_ca() {
    let scene = joining(3, 3);
    scene.until_ready_is(Reason::Joined);
    scene.model().update_cluster(|cluster| cluster.spec.size = 0);
    scene.until(|model| !model.cluster.is_joined());
    give_new_ca(&scene);
    scene.model().update_cluster(|cluster| cluster.spec.size = 3);
    scene.until_ready_is(Reason::Joined);
    let moment = Moment::of(&scene);
    let given = &moment.given_certificates.as_ref().unwrap().authority;
    assert_eq!(moment.pods.values().map(|pod| &pod.trust).collect::<Vec<_>>(), [given; 3]);
}

#[test]
fn our_certificates_are_renewed_on_the_way_to_the_users_while_our_ca_lasts() {
    let moving = moving_to_given(&own());
    let ending = |leaves, authority| {
        let times = (ahead(&moving, leaves), Some(ahead(&moving, authority)));
        step(&moving.ring(|ring| (ring.expires, ring.authority_expires) = times))
    };
    assert_eq!([ending(121, 1), ending(120, 1), ending(120, 0)], [Some(Introduce), Some(Renew), Some(Start)]);
}

#[test]
fn the_next_ca_is_installed_only_once_members_and_clients_trust_it() {
    let ready = introduced();
    assert_eq!(step(&ready), Some(Install));
    let user = |is_wanted, has_password, intact| {
        let view = UserSecretView { secret: present((), intact), is_wanted, has_password, problem: None };
        ready.with(|moment| _ = moment.credentials.user_secrets.insert("app".into(), view))
    };
    for told in [user(true, true, true), user(false, true, false), user(true, false, false)] {
        assert_eq!(step(&told), Some(Install));
    }
    let installed = ready.keyring.value().unwrap().installed.clone();
    for (index, early) in [
        ready.ring(|ring| ring.since = ready.ago(99)),
        ready.pod(1, |pod| pod.trust = installed),
        ready.status(|status| status.members.details.iter_mut().for_each(|member| member.settings = "older".into())),
        ready.gone(1).record(1, |member| member.healthy_on = Some("older".into())),
        ready.with(|moment| moment.client_secret = present((), false)),
        user(true, true, false),
    ]
    .iter()
    .enumerate()
    {
        assert_ne!(step(early), Some(Install), "case {index}");
    }
    assert_eq!(step(&ready.with(|moment| moment.cluster.metadata.annotations = None)), Some(Settle));
}

#[test]
fn the_keyring_is_kept_tidy_and_is_not_made_anew_under_members_that_serve() {
    let sound = own();
    assert_eq!(step(&sound.ring(|ring| _ = ring.trusts.insert("unused".into()))), Some(Tidy));
    assert_eq!(
        step(&sound.with(|moment| moment.keyring = present(sound.keyring.value().unwrap().clone(), false))),
        Some(Tidy)
    );
    let missing = sound.with(|moment| moment.keyring = Child::Missing);
    missing.says("with this cluster's CAs is gone").does_not("write the certificates");
    assert_eq!(step(&missing.without_quorum()), Some(Start));
}

#[test]
fn the_clients_ca_is_dropped_only_if_the_spec_no_longer_names_one() {
    let trusting = own().ring(|ring| ring.client_authority = Some("c1".into()));
    let named =
        trusting.spec(|spec| spec.tls.as_mut().unwrap().auto.as_mut().unwrap().client_ca_secret = Some("ca".into()));
    let changed = named.with(|moment| moment.credentials.client_authority = Some("c2".into()));
    assert_eq!([step(&trusting), step(&changed)], [Some(TrustClients); 2]);
    assert_ne!(step(&named), Some(TrustClients));
}

#[test]
fn kubelets_are_told_of_new_certificates() {
    let renewed = own().ring(|ring| ring.leaves = "new".into());
    renewed.does("refresh the certificates of m1").pod(1, |pod| pod.certificates = "new".into()).does_not("of m1");
}

#[test]
fn a_member_that_does_not_trust_the_certificates_restarts_without_the_budget() {
    let sound = own();
    let locked_out =
        sound.edited().pod(1, |pod| pod.trust = "other".into()).answer(1, |it| it.quorum = Err(String::new()));
    locked_out.does("delete pod m1");
    locked_out.without_quorum().restarted(2).down(2, Starting).does("delete pod m1");
}

#[test]
fn a_refused_edit_stops_no_change_of_ca() {
    let refused = own().set("etcd", json!({"extraArgs": ["--data-dir=/x"]}));
    refused.says("InvalidSpec").does_not("evict");
    refused.ring(|ring| ring.stage = Stage::Introducing("a999999".into())).does("evict pod");
    let flags = refused
        .ring(|ring| ring.stage = Stage::Introducing("a999999".into()))
        .view(|view| view.wanted.settings.clone());
    assert_eq!(flags.value.etcd.extra_args, [""; 0]);
}
