//! Reads the pods of coreos/etcd-operator, and those that try an image for them.

use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use quorate_core::api::EtcdVersion;

use super::{
    object::ObjectId,
    pod as read,
    pod_view::{ImageCheck, PodState, PodView},
};
use crate::{
    names::{ETCD_CONTAINER, GATE, IMAGE_CHECK_CONTAINER, Names, annotation, label},
    settings::flags::DATA_DIR,
};

/// Fills in what such a pod says in other ways than ours. Any other pod's view stays as it is.
pub(super) fn complete(view: &mut PodView, pod: &Pod, names: &Names) -> Option<()> {
    let spec = pod.spec.as_ref()?;
    let has_gate = spec.readiness_gates.iter().flatten().any(|gate| gate.condition_type == GATE);
    let etcd = spec
        .containers
        .iter()
        .find(|container| container.name == ETCD_CONTAINER)
        .filter(|_| !has_gate && view.labelled)?;
    let flag = |name: &str| etcd.command.iter().flatten().find_map(|word| word.strip_prefix(name));
    let peer_url = flag("--initial-advertise-peer-urls=")?;
    let claim = read::claim(pod);
    let name = view.object.name.as_str();
    if names.member_at(peer_url) != Some(name)
        || flag("--data-dir=") != Some(DATA_DIR)
        || claim.is_some_and(|claim| claim != name)
    {
        return None;
    }
    let user = etcd.security_context.as_ref().and_then(|context| context.run_as_user);
    view.inherited = Some(user.or(spec.security_context.as_ref().and_then(|context| context.run_as_user)).into());
    peer_url.clone_into(&mut view.peer_url);
    view.gate_open = read::condition(pod, GATE).is_none_or(|gate| gate.status == "True");
    // That operator let `pod.annotations` overwrite the version.
    let tag = etcd.image.as_ref().and_then(|image| Some(EtcdVersion::from(image.rsplit_once(":v")?.1)));
    if let Some(tag) = tag.filter(|tag| view.settings.is_empty() && tag.release().is_some()) {
        view.version = tag;
    }
    // Until the kubelet has restarted it, the process that answers is the old image's.
    let restarts = read::etcd(pod).map(|etcd| etcd.restart_count.to_string());
    let is_awaited = restarts.is_some() && pod.annotations().get(annotation::RESTARTS) == restarts.as_ref();
    if is_awaited && matches!(view.state, PodState::Running | PodState::Crashing { .. }) {
        view.state = PodState::Starting;
    }
    Some(())
}

/// Also returns the member that the check is for.
pub(super) fn image_check(pod: &Pod) -> Option<(String, ImageCheck)> {
    let member = pod.labels().get(label::IMAGE_CHECK_FOR)?;
    let image = pod
        .spec
        .as_ref()?
        .containers
        .iter()
        .find(|container| container.name == IMAGE_CHECK_CONTAINER)?
        .image
        .clone()?;
    let container = read::containers(pod).find(|container| container.name == IMAGE_CHECK_CONTAINER);
    let refusal = pod.status.as_ref().filter(|status| status.phase.as_deref() == Some("Failed"));
    let outcome = match container.and_then(read::exit) {
        Some(exit) if exit.exit_code == 0 => Some(Ok(())),
        Some(exit) if exit.reason.as_deref() == Some("StartError") => Some(Err("it has no /bin/sh".to_owned())),
        Some(exit) => Some(Err(read::exit_message(exit))),
        None => container.and_then(read::obstacle).or(refusal.and_then(|status| status.message.clone())).map(Err),
    };
    Some((member.clone(), ImageCheck { object: ObjectId::of(pod), image, outcome }))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::{observe::Owner, resources::RanAs};

    fn view_of(change: impl FnOnce(&mut serde_json::Value)) -> PodView {
        let command = ["etcd", "--data-dir=/var/etcd/data", "--initial-advertise-peer-urls=http://db-a.db.ns.svc:2380"];
        let status = json!({"name": "etcd", "image": "", "imageID": "", "ready": true, "restartCount": 0, "state": {"running": {}}});
        let mut pod = json!({
            "metadata": {
                "name": "db-a",
                "labels": {"app": "etcd", "etcd_cluster": "db", "etcd_node": "db-a"},
                "annotations": {"etcd.version": "overwritten"},
            },
            "spec": {"containers": [{"name": "etcd", "image": "example.org:5000/etcd:v3.2.13", "command": command}]},
            "status": {"containerStatuses": [status]},
        });
        change(&mut pod);
        let pod = serde_json::from_value(pod).unwrap();
        let mut view = read::view(&pod, Owner::ThisCluster);
        complete(&mut view, &pod, &Names { cluster: "db".into(), namespace: "ns".into() });
        view
    }

    #[test]
    fn an_old_pod_tells_its_url_version_and_user() {
        let view = view_of(|_| {});
        assert_eq!((view.inherited, view.gate_open, view.state), (Some(RanAs::Image), true, PodState::Running));
        assert_eq!((view.version.as_str(), &*view.peer_url), ("3.2.13", "http://db-a.db.ns.svc:2380"));
        let view = view_of(|pod| pod["spec"]["securityContext"] = json!({"runAsUser": 7}));
        assert_eq!(view.inherited, Some(RanAs::User(7)));
    }

    #[test]
    fn a_pod_that_only_has_the_labels_is_not_taken_for_one() {
        let claim = json!([{"name": "etcd-data", "persistentVolumeClaim": {"claimName": "other"}}]);
        assert_eq!(view_of(|pod| pod["spec"]["volumes"] = claim).inherited, None);
        assert_eq!(view_of(|pod| pod["metadata"]["name"] = "db-b".into()).inherited, None);
        assert_eq!(view_of(|pod| pod["spec"]["containers"][0]["command"][1] = "--data-dir=/x".into()).inherited, None);
        assert_eq!(view_of(|pod| pod["spec"]["readinessGates"] = json!([{"conditionType": GATE}])).inherited, None);
    }

    #[test]
    fn the_old_process_does_not_count_for_a_new_image() {
        let state = |restarts: i32| {
            let view = view_of(|pod| {
                pod["metadata"]["annotations"][annotation::RESTARTS] = "0".into();
                pod["status"]["containerStatuses"][0]["restartCount"] = restarts.into();
            });
            view.state
        };
        assert_eq!((state(0), state(1)), (PodState::Starting, PodState::Running));
    }
}
