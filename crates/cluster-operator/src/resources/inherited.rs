//! What is done to, and for, the pods of coreos/etcd-operator.

use k8s_openapi::{
    api::core::v1::{Container, Pod, PodSpec, ResourceRequirements},
    apimachinery::pkg::api::resource::Quantity,
};
use kube::ResourceExt;
use quorate_core::{
    api::{MemberSettings, SettingsRecord},
    pods,
};
use serde_json::json;

use super::parent::{Parent, strings};
use crate::names::{ETCD_CONTAINER, IMAGE_CHECK_CONTAINER, annotation, label};

/// The probes of such a pod run `etcdctl` through a shell, and cannot be changed.
const CHECK_SCRIPT: &str = r#"
command -v etcdctl >/dev/null || { echo "it has no etcdctl"; exit 1; }
found=`/usr/local/bin/etcd --version`
case $found in *"etcd Version: $0."*) ;; *) echo "it does not hold etcd $0"; exit 1 ;; esac"#;

/// Enough for an image check. A ResourceQuota may ask for both requests and limits.
pub fn little_resources() -> ResourceRequirements {
    let little = [("cpu", "100m"), ("memory", "64Mi")].map(|(name, size)| (name.into(), Quantity(size.into())));
    ResourceRequirements { limits: Some(little.clone().into()), requests: Some(little.into()), claims: None }
}

impl Parent {
    /// A strategic merge patch, which leaves alone whatever else the containers have.
    pub fn settings_patch(&self, pod: &Pod, settings: &SettingsRecord, changes_image: bool) -> serde_json::Value {
        let mut annotations = strings([
            (annotation::ADOPTED, "true"),
            (annotation::SETTINGS, &settings.hash),
            (annotation::TRUST, &settings.value.tls.trust),
            (annotation::VERSION, settings.value.version.as_str()),
        ]);
        let mut containers = pod.spec.iter().flat_map(|spec| &spec.containers);
        let image = containers.find(|container| container.name == ETCD_CONTAINER).and_then(|etcd| etcd.image.as_ref());
        let mut patch = json!({});
        if changes_image && image != Some(&settings.value.image) {
            let mut statuses = pod.status.iter().flat_map(|status| status.container_statuses.iter().flatten());
            let restarts =
                statuses.find(|container| container.name == ETCD_CONTAINER).map_or(0, |etcd| etcd.restart_count);
            annotations.insert(annotation::RESTARTS.to_owned(), restarts.to_string());
            patch["spec"] = json!({"containers": [{"name": ETCD_CONTAINER, "image": settings.value.image}]});
        }
        // The old operator added only voters, and the budget must count them from its first moment.
        let labels = self.member_labels(&pod.name_any(), true);
        patch["metadata"] =
            json!({"resourceVersion": pod.resource_version(), "labels": labels, "annotations": annotations});
        patch
    }

    pub fn image_check(
        &self,
        member: &str,
        node: &str,
        settings: &MemberSettings,
        resources: Option<ResourceRequirements>,
    ) -> Pod {
        let policy = &settings.pod;
        let mut metadata = self.metadata(&format!("{member}-trial"));
        // It must not have the labels that the Services select.
        metadata.labels = Some(strings([(label::PART_OF, &self.names.cluster), (label::IMAGE_CHECK_FOR, member)]));
        metadata.annotations = Some(policy.annotations.clone());
        let minor = settings.version.as_str().splitn(3, '.').take(2).collect::<Vec<_>>().join(".");
        let command = ["/bin/sh", "-ec", CHECK_SCRIPT, &minor].map(str::to_owned);
        let spec = PodSpec {
            containers: vec![Container {
                resources,
                ..pods::container(IMAGE_CHECK_CONTAINER, &settings.image, command.into(), policy)
            }],
            node_name: Some(node.to_owned()),
            restart_policy: Some("Never".to_owned()),
            // It is bound to its node, and its short life should not displace anything there.
            affinity: None,
            node_selector: None,
            priority_class_name: None,
            ..pods::spec(policy)
        };
        Pod { metadata, spec: Some(spec), status: None }
    }
}
