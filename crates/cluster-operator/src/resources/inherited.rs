//! What is done to, and for, the pods of coreos/etcd-operator.

use k8s_openapi::{
    api::core::v1::{Container, Pod, PodSpec, ResourceRequirements},
    apimachinery::pkg::api::resource::Quantity,
};
use kube::ResourceExt;
use quorate_core::api::{MemberSettings, PodPolicy, SettingsRecord};
use serde_json::json;

use super::{
    Parent,
    pod::{container, restricted_pod},
    strings,
};
use crate::{
    names::{ETCD_CONTAINER, TRIAL_CONTAINER, annotation, label},
    observed::RanAs,
};

/// The probes of such a pod run `etcdctl` through a shell, and cannot be changed.
const TRIAL: &str = r#"
command -v etcdctl >/dev/null || { echo "it has no etcdctl"; exit 1; }
found=`/usr/local/bin/etcd --version`
case $found in *"etcd Version: $0."*) ;; *) echo "it does not hold etcd $0"; exit 1 ;; esac"#;

impl Parent {
    /// A strategic merge patch, which leaves alone whatever else the containers have.
    pub fn stamp(&self, pod: &Pod, settings: &SettingsRecord, changes_image: bool) -> serde_json::Value {
        let mut annotations = strings([
            (annotation::ADOPTED, "true"),
            (annotation::SETTINGS, &settings.hash),
            (annotation::TRUST, &settings.value.tls.trust),
            (annotation::VERSION, &settings.value.version),
        ]);
        let mut containers = pod.spec.iter().flat_map(|spec| &spec.containers);
        let image = containers.find(|it| it.name == ETCD_CONTAINER).and_then(|etcd| etcd.image.as_ref());
        let mut patch = json!({});
        if changes_image && image != Some(&settings.value.image) {
            let mut statuses = pod.status.iter().flat_map(|status| status.container_statuses.iter().flatten());
            let restarts = statuses.find(|it| it.name == ETCD_CONTAINER).map_or(0, |etcd| etcd.restart_count);
            annotations.insert(annotation::RESTARTS.to_owned(), restarts.to_string());
            patch["spec"] = json!({"containers": [{"name": ETCD_CONTAINER, "image": settings.value.image}]});
        }
        // The old operator added only voters, and the budget must count them from its first moment.
        let labels = self.member_labels(&pod.name_any(), true);
        patch["metadata"] =
            json!({"resourceVersion": pod.resource_version(), "labels": labels, "annotations": annotations});
        patch
    }

    pub fn trial(&self, member: &str, node: &str, settings: &MemberSettings) -> Pod {
        let policy = &settings.pod;
        let mut metadata = self.metadata(&format!("{member}-trial"));
        // Not the labels that the Services select.
        metadata.labels = Some(strings([(label::PART_OF, &self.names.cluster), (label::TRIAL_FOR, member)]));
        metadata.annotations = Some(policy.annotations.clone());
        let minor = settings.version.splitn(3, '.').take(2).collect::<Vec<_>>().join(".");
        let command = ["/bin/sh", "-ec", TRIAL, &minor].map(str::to_owned);
        // The member's own requests might not fit on the node twice, and a ResourceQuota may ask for some.
        let little = [("cpu", "100m"), ("memory", "64Mi")].map(|(name, size)| (name.into(), Quantity(size.into())));
        let little = Some(little.into());
        let resources = ResourceRequirements { limits: Clone::clone(&little), requests: little, claims: None };
        let spec = PodSpec {
            containers: vec![Container {
                resources: Some(resources),
                ..container(TRIAL_CONTAINER, &settings.image, command.into(), policy)
            }],
            node_name: Some(node.to_owned()),
            restart_policy: Some("Never".to_owned()),
            automount_service_account_token: Some(false),
            enable_service_links: Some(false),
            security_context: Some(policy.security_context.clone().unwrap_or_else(restricted_pod)),
            tolerations: Some(policy.tolerations.clone()),
            service_account_name: policy.service_account_name.clone(),
            image_pull_secrets: Some(policy.image_pull_secrets.clone()),
            ..PodSpec::default()
        };
        Pod { metadata, spec: Some(spec), status: None }
    }
}

/// Only the user that wrote the data can read it, and `fsGroup` does not reach every kind of volume.
pub(super) fn keep_user(spec: &mut PodSpec, ran_as: RanAs, policy: &PodPolicy) {
    let user = match ran_as {
        RanAs::Image => None,
        RanAs::User(user) => Some(user),
    };
    let may_be_root = user.is_none_or(|user| user == 0);
    let context = spec.security_context.get_or_insert_default();
    if policy.security_context.is_none() {
        (context.run_as_group, context.fs_group, context.fs_group_change_policy) = (None, None, None);
    }
    context.run_as_user = user;
    context.run_as_non_root.take_if(|_| may_be_root);
    let containers = spec.containers.iter_mut().chain(spec.init_containers.iter_mut().flatten());
    for context in containers.filter_map(|container| container.security_context.as_mut()) {
        context.run_as_user = None;
        context.run_as_non_root.take_if(|_| may_be_root);
    }
}
