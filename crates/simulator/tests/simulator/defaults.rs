//! The shortest manifest is a safe one, and a cluster that already runs keeps what it has.

use cluster_operator::observe::{Child, Password, Zones};
use quorate_core::{
    api::{AuthPolicy, EtcdClusterSpec, MemberRole},
    reason::{Reason, condition::*},
};
use serde_json::{from_value, json};

use super::{
    faults::set_claim,
    model::Model,
    scene::{Scene, VOLUMES},
};

const GIB: u64 = 1 << 30;

impl Scene {
    fn with_spec(spec: serde_json::Value) -> Self {
        let scene = Self::new(3, None);
        scene.set(|stored| *stored = from_value(spec).unwrap());
        scene
    }

    fn shortest() -> Self {
        Self::with_spec(json!({"size": 3}))
    }

    pub fn set(&self, edit: impl FnOnce(&mut EtcdClusterSpec)) {
        self.model().edit(format_args!("by the script"), edit);
    }

    /// Makes a settled cluster what it would be if it had been created before defaults were recorded.
    fn without_defaults(size: i32, class: Option<&str>) -> Self {
        let scene = Self::new(size, class);
        // A quota of the spec's own keeps the pods' settings the same afterwards.
        scene.set(|spec| spec.etcd = from_value(json!({"quota": "2Gi"})).unwrap());
        scene.until(|model| model.reason(READY) == Some(Reason::Settled) && model.acknowledged > 0);
        let mut model = scene.model();
        model.update_cluster(|cluster| {
            (cluster.spec.ephemeral, cluster.status.as_mut().unwrap().defaults) = (None, None)
        });
        model.volumes.values_mut().for_each(|volume| volume.view.record.defaults = None);
        model.network_policy = Child::Missing;
        drop(model);
        scene
    }

    fn member_volumes(&self) -> Vec<u64> {
        let model = self.model();
        model.voters().iter().filter_map(|name| Some(model.volume(name)?.view.requested_bytes)).collect()
    }

    fn quotas(&self) -> Vec<u64> {
        self.model().pods.values().map(|pod| pod.spec.settings.value.quota().unwrap().unsigned_abs()).collect()
    }

    /// `None` without a policy, and `Some(None)` if it admits all clients.
    fn admitted_peers(&self) -> Option<Option<usize>> {
        self.model().network_policy.value().map(|clients| clients.as_ref().map(Vec::len))
    }
}

#[test]
fn the_shortest_manifest_gets_volumes_and_a_network_policy() {
    let scene = Scene::shortest();
    scene.until_ready_is(Reason::Settled);
    assert_eq!((scene.member_volumes(), scene.quotas()), (vec![5 * GIB; 3], vec![2 * GIB; 3]));
    assert_eq!(scene.admitted_peers(), Some(Some(2)));
    for type_ in [DURABLE, PROTECTED, SPREAD, QUOTA_FITS] {
        assert!(scene.condition(type_).is_true(), "{:?}", scene.condition(type_));
    }
}

#[test]
fn without_a_default_class_status_names_two_ways_out_that_both_work() {
    let class = json!({"size": 3, "pod": {"persistentVolumeClaimSpec": {"storageClassName": "local"}}});
    for (field, edited) in [("storageClassName", class), ("ephemeral: true", json!({"size": 3, "ephemeral": true}))] {
        let scene = Scene::shortest();
        scene.model().default_class = None;
        scene.let_time_pass();
        scene.assert_says(READY, Reason::NoStorageClass, field);
        scene.set(|spec| *spec = from_value(edited).unwrap());
        scene.until_ready_is(Reason::Settled);
    }
}

#[test]
fn the_quota_of_a_volume_that_was_given_up_before_the_first_start_goes_with_it() {
    let claim = json!({"resources": {"requests": {"storage": "1Gi"}}});
    let scene = Scene::with_spec(json!({"size": 3, "pod": {"persistentVolumeClaimSpec": claim}}));
    scene.model().default_class = None;
    scene.until_ready_is(Reason::NoStorageClass);
    scene.set(|spec| *spec = from_value(json!({"size": 3, "ephemeral": true})).unwrap());
    scene.until_ready_is(Reason::Settled);
    assert_eq!(scene.quotas(), [2 * GIB; 3]);
}

#[test]
fn a_quota_does_not_fit_volumes_that_have_not_grown() {
    let scene = Scene::shortest();
    scene.until_ready_is(Reason::Settled);
    scene.set(|spec| spec.etcd = from_value(json!({"quota": "8Gi"})).unwrap());
    // The model's storage driver acts only at its next tick.
    scene.reconcile();
    scene.assert_says(QUOTA_FITS, Reason::VolumeTooSmall, "The volumes of 5120Mi");
    scene.until_ready_is(Reason::Settled);
    assert!(scene.condition(QUOTA_FITS).is_true());
}

#[test]
fn removing_the_claim_spec_never_takes_the_volumes_away() {
    for scene in [Scene::settled(3, VOLUMES), Scene::without_defaults(3, VOLUMES)] {
        let voters = scene.model().voters();
        scene.set(|spec| spec.pod = None);
        scene.let_time_pass();
        assert_eq!((scene.member_volumes(), scene.model().voters()), (vec![5 * GIB; 3], voters));
    }
}

#[test]
fn a_cluster_that_already_runs_is_left_alone_and_told_the_edit_that_makes_it_safe() {
    let adopted = Scene::new(3, None).inherited("3.4.45");
    adopted.set(|spec| spec.ephemeral = None);
    for scene in [Scene::without_defaults(3, None), adopted] {
        let pods = scene.model().pod_uids();
        scene.let_time_pass();
        assert_eq!(scene.model().pod_uids(), pods);
        assert_eq!((scene.member_volumes(), scene.admitted_peers()), (vec![], None));
        scene.assert_says(READY, Reason::Settled, "");
        scene.assert_says(DURABLE, Reason::NoVolumes, "`spec.ephemeral: false`");
        scene.assert_says(PROTECTED, Reason::OpenToAll, "`spec.allowFrom: []`");

        scene.set(|spec| (spec.ephemeral, spec.allow_from) = (Some(false), Some(Vec::new())));
        scene.until_ready_is(Reason::Settled);
        assert!(scene.condition(DURABLE).is_true() && scene.condition(PROTECTED).is_true());

        // The policy can be undone. The volumes stay until they are given up by name.
        scene.set(|spec| (spec.ephemeral, spec.allow_from) = (None, None));
        scene.let_time_pass();
        assert_eq!((scene.member_volumes().len(), scene.admitted_peers()), (3, None));
    }
}

#[test]
fn a_cluster_that_is_created_again_has_the_defaults_that_its_volumes_ran_with() {
    for scene in [Scene::settled(3, VOLUMES), Scene::without_defaults(3, VOLUMES)] {
        scene.let_time_pass();
        let defaults = scene.model().status().defaults;
        let before = (defaults, scene.admitted_peers(), scene.quotas());
        assert_ne!(scene.model().recreate_cluster(), "nothing");
        scene.until_ready_is(Reason::Settled);
        let defaults = scene.model().status().defaults;
        assert_eq!((defaults, scene.admitted_peers(), scene.quotas()), before);
    }
}

#[test]
fn authentication_opens_no_port_to_strangers() {
    let scene = Scene::shortest();
    scene.model().ask_for_password(Password(1));
    scene.until(|model| {
        assert!(model.network_policy.value() != Some(&None));
        model.reason(READY) == Some(Reason::Settled)
    });
    assert_eq!(scene.admitted_peers(), Some(Some(2)));
    scene.assert_says(PROTECTED, Reason::Protected, "Clients must log in. A NetworkPolicy admits clients only");
}

#[test]
fn tls_on_both_ports_needs_no_policy_unless_one_is_asked_for() {
    let scene = Scene::with_spec(json!({"size": 3, "TLS": {"auto": {"lifetime": "600s"}}}));
    scene.until_ready_is(Reason::Settled);
    assert_eq!((scene.admitted_peers(), scene.condition(PROTECTED).is_true()), (None, true));
    scene.set(|spec| spec.allow_from = from_value(json!([{"namespaceSelector": {}}])).unwrap());
    scene.until_ready_is(Reason::Settled);
    assert_eq!(scene.admitted_peers(), Some(Some(3)));
}

#[test]
fn no_client_is_admitted_while_the_policy_cannot_be_made() {
    let scene = Scene::shortest();
    scene.model().network_policy = Child::Foreign;
    scene.let_time_pass();
    scene.assert_says(READY, Reason::NameTaken, "NetworkPolicy db-quorate");
    assert!(scene.model().admitted.is_empty());
}

#[test]
fn no_client_is_admitted_before_authentication_whatever_status_has_said_meanwhile() {
    let scene = Scene::shortest();
    scene.set(|spec| spec.auth = Some(AuthPolicy { root_secret: Some("root".into()), ..AuthPolicy::default() }));
    scene.until(Model::has_quorum);
    // An outage, so that Available gives another reason than a new cluster's.
    let now = scene.model().clock;
    let names = scene.model().voters();
    for name in &names {
        scene.model().starved.insert(name.clone(), now + 60);
        scene.model().stop_process(name, "runs out of memory", |_, _| {});
    }
    scene.until(|model| model.reason(AVAILABLE) == Some(Reason::QuorumLost));
    scene.let_time_pass();
    assert!(scene.model().has_quorum() && scene.model().admitted.is_empty());
    scene.model().ask_for_password(Password(1));
    scene.until_ready_is(Reason::Settled);
}

#[test]
fn an_unset_quota_follows_the_volumes_once_they_have_grown() {
    let scene = Scene::new(3, VOLUMES);
    scene.set(|spec| set_claim(spec, VOLUMES, 1));
    scene.until_ready_is(Reason::Settled);
    assert_eq!(scene.quotas(), [GIB / 4; 3]);
    scene.set(|spec| set_claim(spec, VOLUMES, 9));
    scene.until(|model| {
        let is_raised = model.pods.values().any(|pod| pod.spec.settings.value.quota() == Some(4 << 30));
        assert!(!is_raised || model.volumes.values().all(|volume| volume.view.capacity_bytes == 9 * GIB));
        is_raised && model.reason(READY) == Some(Reason::Settled)
    });
    assert_eq!(scene.quotas(), [4 * GIB; 3]);
}

#[test]
fn default_volumes_grow_with_the_quota_and_stay_when_it_falls() {
    let scene = Scene::shortest();
    scene.until_ready_is(Reason::Settled);
    for quota in ["4Gi", "1Gi"] {
        scene.set(|spec| spec.etcd = from_value(json!({"quota": quota})).unwrap());
        scene.until_ready_is(Reason::Settled);
        assert_eq!(scene.member_volumes(), [9 * GIB; 3]);
    }
}

#[test]
fn a_quota_that_the_volumes_cannot_hold_is_reported_with_the_size_that_can() {
    let scene = Scene::without_defaults(3, VOLUMES);
    scene.let_time_pass();
    scene.assert_says(QUOTA_FITS, Reason::VolumeTooSmall, "requests.storage to 4608Mi");
    scene.set(|spec| set_claim(spec, VOLUMES, 5));
    scene.until_ready_is(Reason::Settled);
    assert!(scene.condition(QUOTA_FITS).is_true());
}

fn move_to(scene: &Scene, member: &str, node: usize) {
    scene.model().update_pod(member, |pod| (pod.node, pod.view.node) = (Some(node), Some(format!("n{node}"))));
}

#[test]
fn a_majority_on_one_node_or_in_one_of_several_zones_is_reported() {
    let scene = Scene::settled(3, VOLUMES);
    (0..3).for_each(|index| move_to(&scene, &scene.member(index), index));
    let zones = |names: [&str; 3], are_several| {
        let by_node = names.iter().enumerate().map(|(node, zone)| (format!("n{node}"), zone.to_string())).collect();
        scene.model().zones = Zones { by_node, are_several, are_unknown: false };
        scene.reconcile();
    };
    zones(["a", "a", "a"], false);
    scene.assert_says(SPREAD, Reason::Spread, "");
    zones(["a", "b", "b"], true);
    scene.assert_says(SPREAD, Reason::OneZone, "Losing zone b");
    scene.model().zones = Zones { are_unknown: true, ..Zones::default() };
    scene.reconcile();
    scene.assert_says(SPREAD, Reason::OneZone, "Losing zone b");
    move_to(&scene, &scene.member(1), 0);
    scene.reconcile();
    scene.assert_says(SPREAD, Reason::OneNode, "Losing node n0");
}

#[test]
fn shrinking_keeps_the_members_apart() {
    for crowded in 0..4 {
        let scene = Scene::settled(4, VOLUMES);
        let members = scene.model().status().members.details.clone();
        let leader = members.iter().position(|member| member.role == Some(MemberRole::Leader)).unwrap();
        (0..4).for_each(|index| move_to(&scene, &members[index].name, index));
        let zone =
            |node| format!("z{}", if node == crowded { (leader + usize::from(node == leader)) % 4 } else { node });
        let by_node = (0..4).map(|node| (format!("n{node}"), zone(node))).collect();
        scene.model().zones = Zones { by_node, are_several: true, are_unknown: false };
        scene.set(|spec| spec.size = 3);
        scene.until_ready_is(Reason::Settled);
        scene.assert_says(SPREAD, Reason::Spread, "");
    }
}

#[test]
fn a_replacement_need_not_avoid_the_members_that_are_to_go() {
    let scene = Scene::settled(3, VOLUMES);
    let old = scene.member(0);
    scene.model().update_volume(&old, |volume| volume.view.terminating = true);
    scene.until(|model| model.pods.len() == 4);
    let newcomer = scene.member(3);
    assert_eq!(scene.model().pods[&newcomer].spec.leaving, [old]);
}
