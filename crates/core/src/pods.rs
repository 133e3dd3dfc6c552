//! The parts that all pods of ours share. Their defaults meet Pod Security `restricted`.

use k8s_openapi::api::core::v1::{
    Capabilities, Container, EmptyDirVolumeSource, PodSecurityContext, PodSpec, SeccompProfile, SecretVolumeSource,
    SecurityContext, Volume, VolumeMount,
};

use crate::api::PodPolicy;

const DEFAULT_USER: i64 = 1000;

/// A pod with the policy's identity and placement, and no containers yet.
pub fn spec(policy: &PodPolicy) -> PodSpec {
    PodSpec {
        automount_service_account_token: Some(false),
        // A Service named `etcd` would otherwise set variables that etcd reads as its own settings.
        enable_service_links: Some(false),
        security_context: Some(policy.security_context.clone().unwrap_or_else(restricted_pod)),
        affinity: policy.affinity.clone(),
        node_selector: Some(policy.node_selector.clone()),
        tolerations: Some(policy.tolerations.clone()),
        priority_class_name: policy.priority_class_name.clone(),
        service_account_name: policy.service_account_name.clone(),
        image_pull_secrets: Some(policy.image_pull_secrets.clone()),
        ..PodSpec::default()
    }
}

pub fn restricted_pod() -> PodSecurityContext {
    PodSecurityContext {
        run_as_non_root: Some(true),
        run_as_user: Some(DEFAULT_USER),
        run_as_group: Some(DEFAULT_USER),
        fs_group: Some(DEFAULT_USER),
        fs_group_change_policy: Some("OnRootMismatch".to_owned()),
        seccomp_profile: Some(SeccompProfile { type_: "RuntimeDefault".to_owned(), localhost_profile: None }),
        ..PodSecurityContext::default()
    }
}

pub fn container(name: &str, image: &str, command: Vec<String>, policy: &PodPolicy) -> Container {
    let restricted = || SecurityContext {
        allow_privilege_escalation: Some(false),
        read_only_root_filesystem: Some(true),
        capabilities: Some(Capabilities { drop: Some(vec!["ALL".to_owned()]), add: None }),
        ..SecurityContext::default()
    };
    Container {
        name: name.to_owned(),
        image: Some(image.to_owned()),
        command: Some(command),
        resources: policy.resources.clone(),
        security_context: Some(policy.container_security_context.clone().unwrap_or_else(restricted)),
        // The end of the log then shows in the pod's status, and tells why it exited with no permission to read logs.
        termination_message_policy: Some("FallbackToLogsOnError".to_owned()),
        ..Container::default()
    }
}

pub fn empty_dir(name: &str) -> Volume {
    Volume { name: name.to_owned(), empty_dir: Some(EmptyDirVolumeSource::default()), ..Volume::default() }
}

pub fn secret_volume(name: &str, secret: &str) -> Volume {
    let source = SecretVolumeSource { secret_name: Some(secret.to_owned()), ..SecretVolumeSource::default() };
    Volume { name: name.to_owned(), secret: Some(source), ..Volume::default() }
}

pub fn mount(name: &str, path: &str) -> VolumeMount {
    VolumeMount { name: name.to_owned(), mount_path: path.to_owned(), ..VolumeMount::default() }
}
