//! The donor's pod: fetch with our image, then restore and serve with the target's own etcd image.

use k8s_openapi::api::core::v1::{
    Affinity, Capabilities, Container, EmptyDirVolumeSource, Pod, PodSecurityContext, PodSpec, SeccompProfile,
    SecretVolumeSource, SecurityContext, Volume, VolumeMount,
};
use kube::ResourceExt;
use quorate_core::api::{EtcdCluster, PodPolicy, Store};
use serde_json::json;

use super::{CLIENT_PORT, Donor, Image, tls};
use crate::identity;

/// Changes when the pod no longer stands for what is asked, and has to be made again.
pub const FINGERPRINT: &str = "etcd.database.coreos.com/donor-fingerprint";

pub(super) const FETCH: &str = "fetch";
pub(super) const RESTORE: &str = "restore";
pub(super) const ETCD: &str = "etcd";

const SNAPSHOT: &str = "/var/donor/snapshot.db";
const DATA_DIR: &str = "--data-dir=/var/donor/data";
/// The peer port is open only inside the pod.
const MEMBER: [&str; 3] = [
    "--name=donor",
    "--initial-cluster=donor=http://127.0.0.1:2380",
    "--initial-advertise-peer-urls=http://127.0.0.1:2380",
];

/// What a donor's pod is made from.
pub struct Blueprint<'a> {
    pub store: &'a Store,
    pub cluster: &'a EtcdCluster,
}

impl Blueprint<'_> {
    /// Leaves out the operator's image, so that an upgrade of the operator restarts no restore.
    pub fn fingerprint(&self) -> String {
        let settings = json!([self.store, self.cluster.spec.pod]).to_string();
        identity::hash(&[&self.cluster.uid().unwrap_or_default(), &self.etcd_image(), &settings])
    }

    /// `sha256` pins the object, for a donor that replaces one whose data the cluster has already taken.
    pub fn pod(&self, donor: &Donor, image: &Image, sha256: Option<&str>) -> Pod {
        let policy = self.cluster.spec.pod.clone().unwrap_or_default();
        let mut metadata = donor.metadata();
        // They may be what keeps a service mesh away from etcd's ports.
        let annotations = metadata.annotations.insert(policy.annotations.clone());
        annotations.insert(FINGERPRINT.to_owned(), self.fingerprint());
        let spec = PodSpec {
            init_containers: Some(vec![self.fetch(&policy, image, sha256), self.restore(&policy)]),
            containers: vec![self.etcd(&policy, donor)],
            volumes: Some(vec![
                Volume { name: "work".into(), empty_dir: Some(EmptyDirVolumeSource::default()), ..Volume::default() },
                secret_volume("store", self.store.secret().unwrap_or_default().0),
                secret_volume("tls", &donor.name),
            ]),
            // A step that ran halfway leaves files behind, so the operator replaces the whole pod instead.
            restart_policy: Some("Never".into()),
            termination_grace_period_seconds: Some(1),
            automount_service_account_token: Some(false),
            enable_service_links: Some(false),
            security_context: Some(policy.security_context.unwrap_or_else(restricted_pod)),
            // The members' rules about each other would only keep the donor off their nodes.
            affinity: policy.affinity.map(|it| Affinity { node_affinity: it.node_affinity, ..Affinity::default() }),
            node_selector: Some(policy.node_selector),
            tolerations: Some(policy.tolerations),
            image_pull_secrets: Some(policy.image_pull_secrets),
            priority_class_name: policy.priority_class_name,
            service_account_name: policy.service_account_name,
            ..PodSpec::default()
        };
        Pod { metadata, spec: Some(spec), status: None }
    }

    fn etcd_image(&self) -> String {
        self.cluster.spec.image_for(self.cluster.running_version())
    }

    fn fetch(&self, policy: &PodPolicy, image: &Image, sha256: Option<&str>) -> Container {
        // Kubernetes would expand `$(NAME)` in a path, and turn `$$` into `$`.
        let store = format!("--store={}", json!(self.store)).replace('$', "$$");
        let pin = sha256.map(|sha256| format!("--sha256={sha256}"));
        let mut command =
            vec!["/usr/local/bin/restore-operator", "fetch", &store, "--secret=/etc/donor/store", "--output", SNAPSHOT];
        command.extend(pin.as_deref());
        Container {
            image_pull_policy: Some(image.pull_policy.clone()),
            ..container(FETCH, &image.reference, policy, &command, Some("store"))
        }
    }

    fn restore(&self, policy: &PodPolicy) -> Container {
        let version = semver::Version::parse(self.cluster.running_version());
        let has_etcdutl = !version.is_ok_and(|version| (version.major, version.minor) < (3, 5));
        let tool = if has_etcdutl { "/usr/local/bin/etcdutl" } else { "/usr/local/bin/etcdctl" };
        let command = [&[tool, "snapshot", "restore", SNAPSHOT, DATA_DIR][..], &MEMBER].concat();
        container(RESTORE, &self.etcd_image(), policy, &command, None)
    }

    fn etcd(&self, policy: &PodPolicy, donor: &Donor) -> Container {
        let flags = [
            format!("--listen-client-urls=https://0.0.0.0:{CLIENT_PORT}"),
            format!("--advertise-client-urls={}", donor.endpoint()),
            format!("--cert-file=/etc/donor/tls/{}", tls::SERVER_CERTIFICATE),
            format!("--key-file=/etc/donor/tls/{}", tls::SERVER_KEY),
            format!("--trusted-ca-file=/etc/donor/tls/{}", tls::CA),
        ];
        // No quota here: the operator holds the data against the target's, and says so if it does not fit.
        let mut command = vec!["/usr/local/bin/etcd", DATA_DIR, "--client-cert-auth", "--quota-backend-bytes=-1"];
        command.push("--listen-peer-urls=http://127.0.0.1:2380");
        command.extend(MEMBER.into_iter().chain(flags.iter().map(String::as_str)));
        container(ETCD, &self.etcd_image(), policy, &command, Some("tls"))
    }
}

/// Each container sees only the one Secret that it needs.
fn container(name: &str, image: &str, policy: &PodPolicy, command: &[&str], secret: Option<&str>) -> Container {
    let mount = |name: &str, mount_path| VolumeMount { name: name.to_owned(), mount_path, ..VolumeMount::default() };
    let mut mounts = vec![mount("work", "/var/donor".to_owned())];
    mounts.extend(secret.map(|name| mount(name, format!("/etc/donor/{name}"))));
    Container {
        name: name.to_owned(),
        image: Some(image.to_owned()),
        command: Some(command.iter().map(|&word| word.to_owned()).collect()),
        volume_mounts: Some(mounts),
        resources: policy.resources.clone(),
        security_context: Some(policy.container_security_context.clone().unwrap_or_else(restricted_container)),
        termination_message_policy: Some("FallbackToLogsOnError".into()),
        ..Container::default()
    }
}

fn secret_volume(name: &str, secret: &str) -> Volume {
    let source = SecretVolumeSource { secret_name: Some(secret.to_owned()), ..SecretVolumeSource::default() };
    Volume { name: name.to_owned(), secret: Some(source), ..Volume::default() }
}

fn restricted_pod() -> PodSecurityContext {
    PodSecurityContext {
        run_as_non_root: Some(true),
        run_as_user: Some(1000),
        run_as_group: Some(1000),
        fs_group: Some(1000),
        seccomp_profile: Some(SeccompProfile { type_: "RuntimeDefault".into(), localhost_profile: None }),
        ..PodSecurityContext::default()
    }
}

fn restricted_container() -> SecurityContext {
    SecurityContext {
        allow_privilege_escalation: Some(false),
        read_only_root_filesystem: Some(true),
        capabilities: Some(Capabilities { drop: Some(vec!["ALL".into()]), add: None }),
        ..SecurityContext::default()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{cluster, restore};

    fn pod(spec: serde_json::Value, path: &str) -> Pod {
        let mut restore = restore(&"9.long".repeat(40));
        restore.spec.stores.s3.as_mut().unwrap().path = path.to_owned();
        let image = Image { reference: "ours".into(), pull_policy: "Never".into() };
        let blueprint = Blueprint { store: &restore.spec.store().unwrap(), cluster: &cluster(spec) };
        blueprint.pod(&Donor::named(&restore, "id"), &image, None)
    }

    fn init_command(pod: Pod, index: usize) -> Vec<String> {
        pod.spec.unwrap().init_containers.unwrap().remove(index).command.unwrap()
    }

    #[test]
    fn the_restore_tool_is_one_that_the_targets_image_has() {
        for (version, tool) in [("3.4.16", "etcdctl"), ("3.5.0", "etcdutl"), ("3.6.14", "etcdutl")] {
            let command = init_command(pod(json!({"size": 1, "version": version}), "b/k"), 1);
            assert_eq!(command[0], format!("/usr/local/bin/{tool}"));
        }
    }

    #[test]
    fn a_path_is_not_expanded_by_the_kubelet() {
        assert!(init_command(pod(json!({"size": 1}), "b/$(HOME)"), 0)[2].contains(r#""b/$$(HOME)""#));
    }

    #[test]
    fn a_donor_goes_where_members_may_but_is_never_taken_for_one() {
        let policy = json!({
            "labels": {"team": "a"}, "nodeSelector": {"disk": "ssd"}, "antiAffinity": true,
            "affinity": {"nodeAffinity": {}, "podAntiAffinity": {}},
        });
        let pod = pod(json!({"size": 1, "pod": policy}), "b/k");
        assert!(pod.labels().keys().all(|key| key.contains('/')), "{:?}", pod.labels());
        assert!(pod.name_any().len() <= 63 && !pod.name_any().contains('.'));
        let spec = pod.spec.unwrap();
        assert_eq!(json!([spec.node_selector, spec.affinity]), json!([{"disk": "ssd"}, {"nodeAffinity": {}}]));
    }
}
