//! The donor's pod. Its containers `fetch` and `attend` run our image; `restore` and `etcd` run a stock etcd image.

use k8s_openapi::{
    api::core::v1::{
        Container, EnvVar, HTTPGetAction, PersistentVolumeClaimVolumeSource, Pod, PodDNSConfig, PodSpec, Probe,
        ResourceRequirements, Volume, VolumeMount,
    },
    apimachinery::pkg::{api::resource::Quantity, util::intstr::IntOrString},
};
use quorate_core::{
    api::{PodPolicy, Store},
    pods::{self, secret_volume},
};

use super::{
    protocol::{PROGRESS_PORT, mount},
    spec::{AMBIENT_ENDPOINTS, DonorSpec, PodInputs},
};

/// The annotation that holds [`DonorSpec::fingerprint`].
pub const FINGERPRINT: &str = "etcd.database.coreos.com/donor-fingerprint";

pub(super) const FETCH: &str = "fetch";
pub(super) const RESTORE: &str = "restore";
pub(super) const ETCD: &str = "etcd";
pub(super) const ATTEND: &str = "attend";

impl DonorSpec<'_> {
    pub fn pod(&self, inputs: &PodInputs) -> Pod {
        let policy = self.policy();
        let mut metadata = inputs.donor.metadata();
        metadata.labels = Some(policy.labels.clone().into_iter().chain(metadata.labels.unwrap_or_default()).collect());
        let annotations = metadata.annotations.insert(policy.annotations.clone());
        annotations.insert(FINGERPRINT.to_owned(), self.fingerprint());

        let (sources, tls) = (self.source_volumes(inputs), secret_volume(mount::TLS, &inputs.donor.name));
        let work = pods::empty_dir(mount::WORK);
        let (init_containers, containers) = self.containers(inputs, &policy, &sources);
        let spec = PodSpec {
            init_containers: Some(init_containers),
            containers,
            volumes: Some([vec![work, tls], sources].concat()),
            // A step that ran halfway leaves files behind, so the operator replaces the whole pod instead.
            restart_policy: Some("Never".into()),
            termination_grace_period_seconds: Some(1),
            // No DNS for a member's data: etcd would dial the old peers, which may belong to a running cluster.
            dns_policy: inputs.claim.map(|_| "None".into()),
            dns_config: inputs
                .claim
                .map(|_| PodDNSConfig { nameservers: Some(vec!["127.0.0.1".into()]), ..PodDNSConfig::default() }),
            ..pods::spec(&policy)
        };
        Pod { metadata, spec: Some(spec), status: None }
    }

    fn source_volumes(&self, inputs: &PodInputs) -> Vec<Volume> {
        let secrets = [
            (mount::STORE, inputs.store.and_then(Store::secret).map(|(name, _)| name)),
            (mount::CA, inputs.store.and_then(Store::ca_secret).map(|(name, _)| name)),
            (mount::KEYS, self.spec.decryption_secret.as_deref()),
        ];
        // Read-only in the volume itself, or the kubelet would apply `fsGroup` to the survivor's files.
        let claim = inputs.claim.map(|claim| Volume {
            persistent_volume_claim: Some(PersistentVolumeClaimVolumeSource {
                claim_name: claim.to_owned(),
                read_only: Some(true),
            }),
            name: mount::SURVIVOR.to_owned(),
            ..Volume::default()
        });
        secrets.into_iter().filter_map(|(volume, secret)| Some(secret_volume(volume, secret?))).chain(claim).collect()
    }

    /// Each container sees only the volumes that it needs.
    fn containers(
        &self,
        inputs: &PodInputs,
        policy: &PodPolicy,
        sources: &[Volume],
    ) -> (Vec<Container>, Vec<Container>) {
        let sources: Vec<_> = sources.iter().map(|volume| volume.name.as_str()).collect();
        let stock = |name, command, volumes: &[&str]| container(name, &self.etcd_image(), policy, command, volumes);
        let ours =
            |name, command, volumes: &[&str]| Container {
                env: inputs.settings.ambient_endpoints.clone().map(|list| {
                    vec![EnvVar { name: AMBIENT_ENDPOINTS.to_owned(), value: Some(list), value_from: None }]
                }),
                image_pull_policy: Some(inputs.settings.pull_policy.clone()),
                ..container(name, &inputs.settings.image, policy, command, volumes)
            };
        let mut steps = vec![ours(FETCH, self.fetch_command(inputs), &[&[mount::WORK], &sources[..]].concat())];
        if inputs.claim.is_none() {
            steps.push(stock(RESTORE, self.restore_command(), &[mount::WORK]));
        }
        let log: &[&str] = if self.replays() { &sources } else { &[] };
        let attend = Container {
            resources: policy.resources.clone().map(with_small_requests),
            startup_probe: self.replays().then(replay_probe),
            ..ours(ATTEND, self.attend_command(inputs), &[&[mount::TLS], log].concat())
        };
        // The kubelet starts them in this order, so `attend` is ready to renew leases as soon as etcd runs.
        (steps, vec![attend, stock(ETCD, self.etcd_command(inputs), &[mount::WORK, mount::TLS])])
    }
}

fn container(name: &str, image: &str, policy: &PodPolicy, command: Vec<String>, volumes: &[&str]) -> Container {
    let mounts = volumes
        .iter()
        .map(|&name| VolumeMount { read_only: Some(name != mount::WORK), ..pods::mount(name, &mount::path(name)) });
    // Kubernetes would expand `$(NAME)` in a path, and turn `$$` into `$`.
    let command = command.iter().map(|word| word.replace('$', "$$")).collect();
    Container { volume_mounts: Some(mounts.collect()), ..pods::container(name, image, command, policy) }
}

/// `attend` runs beside etcd, so etcd's requests would count twice. A ResourceQuota may require the limits.
fn with_small_requests(mut resources: ResourceRequirements) -> ResourceRequirements {
    let requests =
        [("cpu", "10m"), ("memory", "16Mi")].map(|(name, size)| (name.to_owned(), Quantity(size.to_owned())));
    resources.requests = Some(requests.into());
    resources.limits.iter_mut().for_each(|limits| limits.retain(|name, _| name == "cpu" || name == "memory"));
    resources
}

/// Makes `attend` ready once the replay has ended. The probe never gives up, because the replay has its own deadlines.
fn replay_probe() -> Probe {
    let port = IntOrString::Int(PROGRESS_PORT.into());
    Probe {
        http_get: Some(HTTPGetAction { path: Some("/replayed".into()), port, ..HTTPGetAction::default() }),
        period_seconds: Some(1),
        failure_threshold: Some(i32::MAX),
        ..Probe::default()
    }
}

#[cfg(test)]
mod tests {
    use kube::ResourceExt;
    use serde_json::{Value, json};

    use super::*;
    use crate::{
        donor::{Donor, Settings},
        testing::{cluster, restore, restore_of},
    };

    fn pod(spec: Value, path: &str) -> Pod {
        let restore = restore(&"9.long".repeat(40));
        let store = restore.spec.store().unwrap().unwrap().at(path);
        let (donor, settings) = (&Donor::named(&restore, "id"), &Settings::default());
        let donor_spec = DonorSpec { spec: &restore.spec, source: None, cluster: Some(&cluster(spec)) };
        donor_spec.pod(&PodInputs { donor, settings, store: Some(&store), claim: None, sha256: None })
    }

    #[test]
    fn a_survivors_volume_is_read_only_and_the_donors_own_settings_win() {
        let restore = restore_of(json!({"fromMember": "db-1", "donor": {"nodeSelector": {}, "labels": {"a": "b"}}}));
        let cluster = cluster(json!({"size": 1, "pod": {"nodeSelector": {"disk": "ssd"}, "priorityClassName": "p"}}));
        let (donor, settings) = (&Donor::named(&restore, "id"), &Settings::default());
        let inputs = PodInputs { donor, settings, store: None, claim: Some("db-1"), sha256: None };
        let pod = json!(DonorSpec { spec: &restore.spec, source: None, cluster: Some(&cluster) }.pod(&inputs));
        let spec = &pod["spec"];
        assert_eq!(spec["volumes"][2]["persistentVolumeClaim"], json!({"claimName": "db-1", "readOnly": true}));
        assert_eq!(json!([spec["dnsPolicy"], spec["dnsConfig"]]), json!(["None", {"nameservers": ["127.0.0.1"]}]));
        let found = json!([spec["nodeSelector"], spec["priorityClassName"], pod["metadata"]["labels"]["a"]]);
        assert_eq!(found, json!([{}, "p", "b"]));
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
        assert!(init_command(pod(json!({"size": 1}), "b/$(HOME)"), 0).concat().contains(r#""b/$$(HOME)""#));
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
