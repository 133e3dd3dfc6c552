//! The donor's pod: fetch with our image, restore and serve with a stock etcd image, and attend with ours again.

use k8s_openapi::{
    api::core::v1::{
        Affinity, Capabilities, Container, EmptyDirVolumeSource, EnvVar, HTTPGetAction,
        PersistentVolumeClaimVolumeSource, Pod, PodDNSConfig, PodSecurityContext, PodSpec, Probe, ResourceRequirements,
        SeccompProfile, SecretVolumeSource, SecurityContext, Volume, VolumeMount,
    },
    apimachinery::pkg::{api::resource::Quantity, util::intstr::IntOrString},
};
use quorate_core::api::{
    DonorPolicy, EtcdCluster, EtcdClusterSpec, EtcdRestoreSpec, EtcdVersion, ResolvedSource, STAND_IN_VERSION, Store,
};
use serde_json::json;

use super::{AMBIENT_ENDPOINTS, Donor, PROGRESS_PORT, Settings};
use crate::{capacity::Capacity, identity, inside::mount};

/// Changes when the pod no longer stands for what is asked, and has to be made again.
pub const FINGERPRINT: &str = "etcd.database.coreos.com/donor-fingerprint";

pub(super) const FETCH: &str = "fetch";
pub(super) const RESTORE: &str = "restore";
pub(super) const ETCD: &str = "etcd";
pub(super) const ATTEND: &str = "attend";

/// What decides a donor's data and where it runs.
pub struct Blueprint<'a> {
    pub spec: &'a EtcdRestoreSpec,
    /// `None` for a member's data.
    pub source: Option<&'a ResolvedSource>,
    /// `None` for a drill.
    pub cluster: Option<&'a EtcdCluster>,
}

/// What else goes into one pod. None of it is a reason to replace a pod that works.
pub struct Launch<'a> {
    pub donor: &'a Donor,
    pub settings: &'a Settings,
    /// The store at the snapshot's path, or else `claim`.
    pub store: Option<&'a Store>,
    pub claim: Option<&'a str>,
    /// Pins the object, for a donor that replaces one whose data the cluster has already taken.
    pub sha256: Option<&'a str>,
}

impl Blueprint<'_> {
    /// Leaves out the operator's image, so that an upgrade of the operator restarts no restore.
    pub fn fingerprint(&self) -> String {
        let cluster = self.cluster.map(|cluster| (&cluster.metadata.uid, &cluster.spec.pod));
        let spec = (&self.spec.stores, &self.spec.decryption_secret, &self.spec.donor);
        identity::hash(&[&json!([cluster, spec, self.source, self.capacity(), self.etcd_image()]).to_string()])
    }

    pub fn capacity(&self) -> Capacity {
        Capacity::of(self.cluster, self.policy().resources.as_ref())
    }

    /// The donor's etcd.
    pub fn version(&self) -> EtcdVersion {
        if let Some(cluster) = self.cluster {
            return cluster.restored_version();
        }
        let asked = self.spec.donor.as_ref().and_then(|donor| donor.version.as_deref());
        // It comes from the bucket, and goes into an image's tag.
        let written = self.source.and_then(|source| source.etcd_version.as_deref()).map(EtcdVersion::from);
        let written = written.filter(|version| version.release().is_some());
        let written = written.map(|version| if version.has_learners() { version } else { STAND_IN_VERSION.into() });
        asked.map(EtcdVersion::from).or(written).unwrap_or_else(EtcdVersion::for_new_clusters)
    }

    fn etcd_image(&self) -> String {
        let DonorPolicy { repository, image, .. } = self.spec.donor.clone().unwrap_or_default();
        let own = EtcdClusterSpec { repository, image, ..EtcdClusterSpec::default() };
        self.cluster.map_or(&own, |cluster| &cluster.spec).image_for(&self.version())
    }

    pub(super) fn replays(&self) -> bool {
        self.source.is_some_and(|source| source.replay.is_some())
    }

    fn policy(&self) -> DonorPolicy {
        let own = self.spec.donor.clone().unwrap_or_default();
        let members = self.cluster.and_then(|cluster| cluster.spec.pod.clone()).unwrap_or_default();
        // The members' rules about each other would only keep the donor off their nodes.
        let nodes = members.affinity.map(|it| Affinity { node_affinity: it.node_affinity, ..Affinity::default() });
        DonorPolicy {
            // They may be what keeps a service mesh away from etcd's ports.
            annotations: own.annotations.or(Some(members.annotations)),
            node_selector: own.node_selector.or(Some(members.node_selector)),
            affinity: own.affinity.or(nodes),
            tolerations: own.tolerations.or(Some(members.tolerations)),
            resources: own.resources.or(members.resources),
            security_context: own.security_context.or_else(|| self.as_survivor()).or(members.security_context),
            container_security_context: own.container_security_context.or(members.container_security_context),
            priority_class_name: own.priority_class_name.or(members.priority_class_name),
            service_account_name: own.service_account_name.or(members.service_account_name),
            image_pull_secrets: own.image_pull_secrets.or(Some(members.image_pull_secrets)),
            ..own
        }
    }

    /// The files on an adopted volume can be read only by the user that wrote them.
    fn as_survivor(&self) -> Option<PodSecurityContext> {
        let survivor = self.cluster?.status.as_ref()?.survivor.as_ref();
        let user = survivor.filter(|it| Some(&it.member) == self.spec.from_member.as_ref())?.user?;
        Some(PodSecurityContext { run_as_user: Some(user), run_as_non_root: Some(user != 0), ..restricted_pod() })
    }

    pub fn pod(&self, launch: &Launch) -> Pod {
        let policy = self.policy();
        let mut metadata = launch.donor.metadata();
        metadata.labels = Some(policy.labels.clone().into_iter().chain(metadata.labels.unwrap_or_default()).collect());
        let annotations = metadata.annotations.insert(policy.annotations.clone().unwrap_or_default());
        annotations.insert(FINGERPRINT.to_owned(), self.fingerprint());

        let (sources, tls) = (self.source_volumes(launch), secret_volume(mount::TLS, &launch.donor.name));
        let work = Volume { empty_dir: Some(EmptyDirVolumeSource::default()), ..volume(mount::WORK) };
        let (init_containers, containers) = self.containers(launch, &policy, &sources);
        let spec = PodSpec {
            init_containers: Some(init_containers),
            containers,
            volumes: Some([vec![work, tls], sources].concat()),
            // A step that ran halfway leaves files behind, so the operator replaces the whole pod instead.
            restart_policy: Some("Never".into()),
            termination_grace_period_seconds: Some(1),
            automount_service_account_token: Some(false),
            enable_service_links: Some(false),
            // A member's data names its peers, and etcd dials them before it drops them. They may be a live cluster's.
            dns_policy: launch.claim.map(|_| "None".into()),
            dns_config: launch
                .claim
                .map(|_| PodDNSConfig { nameservers: Some(vec!["127.0.0.1".into()]), ..PodDNSConfig::default() }),
            security_context: Some(policy.security_context.unwrap_or_else(restricted_pod)),
            affinity: policy.affinity,
            node_selector: policy.node_selector,
            tolerations: policy.tolerations,
            image_pull_secrets: policy.image_pull_secrets,
            priority_class_name: policy.priority_class_name,
            service_account_name: policy.service_account_name,
            ..PodSpec::default()
        };
        Pod { metadata, spec: Some(spec), status: None }
    }

    fn source_volumes(&self, launch: &Launch) -> Vec<Volume> {
        let secrets = [
            (mount::STORE, launch.store.and_then(Store::secret).map(|(name, _)| name)),
            (mount::CA, launch.store.and_then(Store::ca_secret).map(|(name, _)| name)),
            (mount::KEYS, self.spec.decryption_secret.as_deref()),
        ];
        // Read-only in the volume itself, or the kubelet would apply `fsGroup` to the survivor's files.
        let claim = launch.claim.map(|claim| Volume {
            persistent_volume_claim: Some(PersistentVolumeClaimVolumeSource {
                claim_name: claim.to_owned(),
                read_only: Some(true),
            }),
            ..volume(mount::SURVIVOR)
        });
        secrets.into_iter().filter_map(|(volume, secret)| Some(secret_volume(volume, secret?))).chain(claim).collect()
    }

    /// Each container sees only the volumes that it needs.
    fn containers(
        &self,
        launch: &Launch,
        policy: &DonorPolicy,
        sources: &[Volume],
    ) -> (Vec<Container>, Vec<Container>) {
        let sources: Vec<_> = sources.iter().map(|volume| volume.name.as_str()).collect();
        let stock = |name, command, volumes: &[&str]| container(name, &self.etcd_image(), policy, command, volumes);
        let ours =
            |name, command, volumes: &[&str]| Container {
                env: launch.settings.ambient_endpoints.clone().map(|list| {
                    vec![EnvVar { name: AMBIENT_ENDPOINTS.to_owned(), value: Some(list), value_from: None }]
                }),
                image_pull_policy: Some(launch.settings.pull_policy.clone()),
                ..container(name, &launch.settings.image, policy, command, volumes)
            };
        let mut steps = vec![ours(FETCH, self.fetch_command(launch), &[&[mount::WORK], &sources[..]].concat())];
        if launch.claim.is_none() {
            steps.push(stock(RESTORE, self.restore_command(), &[mount::WORK]));
        }
        let log: &[&str] = if self.replays() { &sources } else { &[] };
        let attend = Container {
            resources: policy.resources.clone().map(modest),
            startup_probe: self.replays().then(replay_probe),
            ..ours(ATTEND, self.attend_command(launch), &[&[mount::TLS], log].concat())
        };
        // The kubelet starts them in this order, so the attendant is waiting when the first lease begins to run down.
        (steps, vec![attend, stock(ETCD, self.etcd_command(launch), &[mount::WORK, mount::TLS])])
    }
}

fn container(name: &str, image: &str, policy: &DonorPolicy, command: Vec<String>, volumes: &[&str]) -> Container {
    let mounts = volumes.iter().map(|&name| VolumeMount {
        name: name.to_owned(),
        mount_path: mount::path(name),
        read_only: Some(name != mount::WORK),
        ..VolumeMount::default()
    });
    Container {
        name: name.to_owned(),
        image: Some(image.to_owned()),
        // Kubernetes would expand `$(NAME)` in a path, and turn `$$` into `$`.
        command: Some(command.iter().map(|word| word.replace('$', "$$")).collect()),
        volume_mounts: Some(mounts.collect()),
        resources: policy.resources.clone(),
        security_context: Some(policy.container_security_context.clone().unwrap_or_else(restricted_container)),
        termination_message_policy: Some("FallbackToLogsOnError".into()),
        ..Container::default()
    }
}

/// The attendant runs beside etcd, so etcd's requests would count twice. Limits stay: a ResourceQuota may ask for them.
fn modest(mut resources: ResourceRequirements) -> ResourceRequirements {
    let requests =
        [("cpu", "10m"), ("memory", "16Mi")].map(|(name, size)| (name.to_owned(), Quantity(size.to_owned())));
    resources.requests = Some(requests.into());
    resources.limits.iter_mut().for_each(|limits| limits.retain(|name, _| name == "cpu" || name == "memory"));
    resources
}

/// Puts the end of the replay into the pod's status. It never gives up: the replay has deadlines of its own.
fn replay_probe() -> Probe {
    let port = IntOrString::Int(PROGRESS_PORT.into());
    Probe {
        http_get: Some(HTTPGetAction { path: Some("/replayed".into()), port, ..HTTPGetAction::default() }),
        period_seconds: Some(1),
        failure_threshold: Some(i32::MAX),
        ..Probe::default()
    }
}

fn volume(name: &str) -> Volume {
    Volume { name: name.to_owned(), ..Volume::default() }
}

fn secret_volume(name: &str, secret: &str) -> Volume {
    let source = SecretVolumeSource { secret_name: Some(secret.to_owned()), ..SecretVolumeSource::default() };
    Volume { secret: Some(source), ..volume(name) }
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
    use kube::ResourceExt;
    use quorate_core::api::DEFAULT_VERSION;
    use serde_json::Value;

    use super::*;
    use crate::testing::{cluster, restore, restore_of};

    fn pod(spec: Value, path: &str) -> Pod {
        let restore = restore(&"9.long".repeat(40));
        let store = restore.spec.store().unwrap().unwrap().at(path);
        let (donor, settings) = (&Donor::named(&restore, "id"), &Settings::default());
        let blueprint = Blueprint { spec: &restore.spec, source: None, cluster: Some(&cluster(spec)) };
        blueprint.pod(&Launch { donor, settings, store: Some(&store), claim: None, sha256: None })
    }

    #[test]
    fn a_survivors_volume_is_read_only_and_the_donors_own_settings_win() {
        let restore = restore_of(json!({"fromMember": "db-1", "donor": {"nodeSelector": {}, "labels": {"a": "b"}}}));
        let cluster = cluster(json!({"size": 1, "pod": {"nodeSelector": {"disk": "ssd"}, "priorityClassName": "p"}}));
        let (donor, settings) = (&Donor::named(&restore, "id"), &Settings::default());
        let launch = Launch { donor, settings, store: None, claim: Some("db-1"), sha256: None };
        let pod = json!(Blueprint { spec: &restore.spec, source: None, cluster: Some(&cluster) }.pod(&launch));
        let spec = &pod["spec"];
        assert_eq!(spec["volumes"][2]["persistentVolumeClaim"], json!({"claimName": "db-1", "readOnly": true}));
        assert_eq!(json!([spec["dnsPolicy"], spec["dnsConfig"]]), json!(["None", {"nameservers": ["127.0.0.1"]}]));
        let found = json!([spec["nodeSelector"], spec["priorityClassName"], pod["metadata"]["labels"]["a"]]);
        assert_eq!(found, json!([{}, "p", "b"]));
    }

    #[test]
    fn a_drill_runs_the_etcd_that_is_asked_for_or_else_the_one_that_wrote_the_backup() {
        for (donor, written, image) in [
            (json!({"version": "v3.6.1", "repository": "own"}), "3.4.23", "own:v3.6.1".to_owned()),
            (json!({"repository": "own"}), "3.4.23", "own:v3.4.23".to_owned()),
            (json!({"repository": "own"}), "3.2.13", "own:v3.5.30".to_owned()),
            (json!({"repository": "own"}), "3@sha256:0", format!("own:v{DEFAULT_VERSION}")),
        ] {
            let source = ResolvedSource { etcd_version: Some(written.into()), ..ResolvedSource::default() };
            let spec = &restore_of(json!({"donor": donor})).spec;
            assert_eq!(Blueprint { spec, source: Some(&source), cluster: None }.etcd_image(), image);
        }
    }

    #[test]
    fn a_cluster_that_awaits_its_data_gets_a_donor_of_the_version_that_it_will_start_with() {
        let (spec, mut cluster) = (&restore_of(json!({})).spec, cluster(json!({"size": 1})));
        let mut version = |status| {
            cluster.status = serde_json::from_value(status).unwrap();
            Blueprint { spec, source: None, cluster: Some(&cluster) }.version()
        };
        assert_eq!(version(json!(null)), DEFAULT_VERSION);
        assert_eq!(version(json!({"settings": [{"hash": "h", "value": {"version": "3.5.9", "image": "i"}}]})), "3.5.9");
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
