//! A settled cluster goes without a reconcile only until time brings something due.

use std::time::Duration;

use cluster_operator::{observe::Observed, plan::idle_time};
use quorate_core::{api::DefragmentPolicy, reason::Reason};
use serde_json::json;

use super::{
    maintenance::LIFETIME,
    operator::observe,
    scene::{Scene, VOLUMES},
};

const DAY: Duration = Duration::from_hours(24);

/// Once status has the last sizes.
fn when_idle(scene: &Scene) -> Observed {
    scene.until_ready_is(Reason::Settled);
    scene.model().clock += 60;
    scene.reconcile();
    observe(&scene.0)
}

#[test]
fn only_a_healthy_cluster_is_idle() {
    let scene = Scene::settled(3, VOLUMES);
    let mut observed = when_idle(&scene);
    assert_eq!(idle_time(&observed, DAY), DAY);
    observed.probes.insert(scene.member(0), Err("no answer".into()));
    assert_eq!(idle_time(&observed, DAY), Duration::ZERO);
}

#[test]
fn idling_ends_when_sizes_are_due() {
    let mut observed = when_idle(&Scene::settled(3, VOLUMES));
    observed.cluster.status.as_mut().unwrap().measured_at = Some(observed.now - Duration::from_secs(13));
    observed.probes.values_mut().flatten().for_each(|answer| answer.db_size += 4096);
    assert_eq!(idle_time(&observed, DAY), Duration::from_secs(47));
}

#[test]
fn idling_ends_when_certificates_are_due() {
    let scene = Scene::new(3, VOLUMES);
    let tls = serde_json::from_value(json!({"auto": {"lifetime": format!("{LIFETIME}s")}})).unwrap();
    scene.model().edit(format_args!("TLS.auto"), |spec| spec.tls = tls);
    let observed = when_idle(&scene);
    let left = (observed.now + idle_time(&observed, DAY)).duration_until(observed.keyring.value().unwrap().expires);
    assert_eq!(left.as_secs(), LIFETIME / 3);
}

#[test]
fn idling_ends_at_a_defragmentation_slot() {
    let scene = Scene::new(3, VOLUMES);
    let hourly = DefragmentPolicy { schedule: "0 * * * *".into(), time_zone: None };
    scene.model().edit(format_args!("a schedule"), |spec| spec.defragment = Some(hourly));
    let observed = when_idle(&scene);
    assert_eq!((observed.now + idle_time(&observed, DAY)).as_second(), (observed.now.as_second() / 3600 + 1) * 3600);
}

#[test]
fn idling_ends_when_a_given_certificate_expires() {
    let scene = Scene::new(3, VOLUMES);
    scene.model().give_certificates(true);
    let observed = when_idle(&scene);
    assert_eq!(observed.now + idle_time(&observed, DAY * 10_000), observed.keyring.value().unwrap().expires);
}
