//! Turns a member's pod into one that clones a restore's donor, with stock `etcdctl` and `etcdutl`.

use k8s_openapi::api::core::v1::{Container, Pod};
use kube::ResourceExt;
use quorate_core::{
    api::{MemberSettings, MemberStatus, RestoreProgress},
    pods::{container, empty_dir, mount, secret_volume},
};

use super::parent::Parent;
use crate::{
    names::{DATA_VOLUME, FETCH_CONTAINER, RESTORE_CONTAINER, label, seed_pod},
    settings::flags::{DATA_DIR, DATA_MOUNT},
};

const SCRATCH: (&str, &str) = ("seed-scratch", "/var/seed");
const DONOR_TLS: (&str, &str) = ("donor-tls", "/etc/etcdtls/donor");

impl Parent {
    pub(super) fn seeding(
        &self,
        mut pod: Pod,
        member: &MemberStatus,
        settings: &MemberSettings,
        restore: &RestoreProgress,
    ) -> Pod {
        // It runs beside the old members, so it must be in no Service and clash with no anti-affinity.
        pod.labels_mut()
            .retain(|key, _| ![label::APP, label::CLUSTER, label::MEMBER, label::VOTER].contains(&key.as_str()));
        let spec = pod.spec.get_or_insert_default();
        spec.topology_spread_constraints = None;
        if let Some(affinity) = &mut spec.affinity {
            affinity.pod_anti_affinity = None;
        }
        spec.volumes
            .get_or_insert_default()
            .extend([empty_dir(SCRATCH.0), secret_volume(DONOR_TLS.0, &restore.donor.secret)]);
        let [fetch, unpack] = tools(member, settings, restore);
        if member.has_volume {
            (spec.init_containers, spec.containers) = (Some(vec![fetch]), vec![unpack]);
            (spec.restart_policy, spec.readiness_gates) = (Some("OnFailure".to_owned()), None);
            // The switch waits for this pod to go, and an injected sidecar may ignore SIGTERM.
            spec.termination_grace_period_seconds = Some(1);
            pod.metadata.name = Some(seed_pod(&member.name));
        } else {
            spec.init_containers = Some(vec![fetch, unpack]);
        }
        pod
    }
}

fn tools(member: &MemberStatus, settings: &MemberSettings, restore: &RestoreProgress) -> [Container; 2] {
    let version = settings.version.restore_tool();
    let repository = settings.image.strip_suffix(&format!(":v{}", settings.version));
    let image = match repository {
        _ if version == settings.version => settings.image.clone(),
        repository => format!("{}:v{version}", repository.unwrap_or(quorate_core::api::DEFAULT_REPOSITORY)),
    };
    let (snapshot, tls) = (format!("{}/snapshot.db", SCRATCH.1), DONOR_TLS.1);
    let fetch = [
        "/usr/local/bin/etcdctl".to_owned(),
        format!("--endpoints={}", restore.donor.endpoint),
        format!("--cacert={tls}/ca.crt"),
        format!("--cert={tls}/tls.crt"),
        format!("--key={tls}/tls.key"),
        "snapshot".to_owned(),
        "save".to_owned(),
        snapshot.clone(),
    ];
    let unpack = [
        "/usr/local/bin/etcdutl".to_owned(),
        "snapshot".to_owned(),
        "restore".to_owned(),
        snapshot,
        format!("--data-dir={DATA_DIR}"),
        format!("--name={}", member.name),
        format!("--initial-cluster={}={}", member.name, member.peer_url),
        format!("--initial-advertise-peer-urls={}", member.peer_url),
        format!("--initial-cluster-token={}", restore.token),
        format!("--bump-revision={}", restore.revision.saturating_sub(restore.donor.revision)),
        "--mark-compacted".to_owned(),
    ];
    let scratch = mount(SCRATCH.0, SCRATCH.1);
    [
        Container {
            volume_mounts: Some(vec![scratch.clone(), mount(DONOR_TLS.0, tls)]),
            ..container(FETCH_CONTAINER, &image, fetch.into(), &settings.pod)
        },
        Container {
            volume_mounts: Some(vec![scratch, mount(DATA_VOLUME, DATA_MOUNT)]),
            ..container(RESTORE_CONTAINER, &image, unpack.into(), &settings.pod)
        },
    ]
}
