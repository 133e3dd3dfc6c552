//! The parts that all pods of ours share. Their defaults meet Pod Security `restricted`.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::{
    Capabilities, Container, EmptyDirVolumeSource, Namespace, Pod, PodSecurityContext, PodSpec, SeccompProfile,
    SecretVolumeSource, SecurityContext, Volume, VolumeMount,
};
use kube::{Api, Client, ResourceExt, api::PostParams};

use crate::api::PodPolicy;

const DEFAULT_USER: i64 = 1000;
const USER_RANGE: &str = "openshift.io/sa.scc.uid-range";
const GROUP_RANGES: &str = "openshift.io/sa.scc.supplemental-groups";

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

fn restricted_pod() -> PodSecurityContext {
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

/// Puts the user and group that OpenShift has assigned to the namespace in place of our default ones.
///
/// Where the default ones are admitted they stay, since data may belong to them. So they do if the namespace may not be
/// read.
pub async fn assign_user(
    client: &Client,
    namespace: &str,
    policy: &PodPolicy,
    pod: &mut Pod,
) -> Result<(), kube::Error> {
    let as_it_is = pod.clone();
    let Some(context) = default_context(policy, pod) else { return Ok(()) };
    let annotations = match Api::<Namespace>::all(client.clone()).get_metadata(namespace).await {
        Ok(namespace) if namespace.annotations().contains_key(USER_RANGE) => namespace.annotations().clone(),
        Ok(_) => return Ok(()),
        Err(kube::Error::Api(status)) if status.is_forbidden() => return Ok(()),
        Err(error) => return Err(error),
    };
    let dry_run = PostParams { dry_run: true, ..PostParams::default() };
    match Api::namespaced(client.clone(), namespace).create(&dry_run, &as_it_is).await {
        Ok(_) => {}
        Err(kube::Error::Api(status)) if status.is_forbidden() || status.is_invalid() => {
            take_range(context, &annotations)
        }
        Err(kube::Error::Api(status)) if status.is_already_exists() => {}
        Err(error) => return Err(error),
    }
    Ok(())
}

/// `None` if the policy has its own, or the pod keeps the user that its data belongs to.
fn default_context<'a>(policy: &PodPolicy, pod: &'a mut Pod) -> Option<&'a mut PodSecurityContext> {
    let context = pod.spec.as_mut()?.security_context.as_mut()?;
    (policy.security_context.is_none() && *context == restricted_pod()).then_some(context)
}

/// A range is `first/count` or `first-last`. OpenShift admits only the first group, which defaults to the first user.
fn take_range(context: &mut PodSecurityContext, annotations: &BTreeMap<String, String>) {
    let first = |key| annotations.get(key)?.split(['/', '-']).next()?.parse::<i64>().ok();
    let Some(user) = first(USER_RANGE) else { return };
    let group = first(GROUP_RANGES).unwrap_or(user);
    (context.run_as_user, context.run_as_group, context.fs_group) = (Some(user), Some(group), Some(group));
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_of_each_range_is_taken() {
        for (annotations, expected) in [
            (vec![], (1000, 1000)),
            (vec![(USER_RANGE, "nonsense")], (1000, 1000)),
            (vec![(USER_RANGE, "1000660000/10000")], (1_000_660_000, 1_000_660_000)),
            (vec![(USER_RANGE, "5000-5999"), (GROUP_RANGES, "7000/10,9000/10")], (5000, 7000)),
        ] {
            let mut context = restricted_pod();
            take_range(&mut context, &annotations.iter().map(|&(key, range)| (key.into(), range.into())).collect());
            assert_eq!(context.run_as_user.zip(context.fs_group), Some(expected), "{annotations:?}");
        }
    }

    #[test]
    fn only_our_own_default_gives_way() {
        let gives_way = |policy: &PodPolicy, context| {
            let spec = PodSpec { security_context: Some(context), ..PodSpec::default() };
            default_context(policy, &mut Pod { spec: Some(spec), ..Pod::default() }).is_some()
        };
        let own = PodPolicy { security_context: Some(restricted_pod()), ..PodPolicy::default() };
        assert!(gives_way(&PodPolicy::default(), restricted_pod()));
        assert!(!gives_way(&own, restricted_pod()));
        assert!(!gives_way(&PodPolicy::default(), PodSecurityContext { fs_group: None, ..restricted_pod() }));
    }
}
