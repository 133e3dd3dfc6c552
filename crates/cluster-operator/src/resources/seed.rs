//! Turns a member's pod into a restore's seed.

use k8s_openapi::api::core::v1::{Pod, PodSecurityContext, PodSpec};
use kube::ResourceExt;
use quorate_core::{
    api::{DonorPolicy, MemberSettings, MemberStatus, PodPolicy, RestoreProgress, SeedOffer},
    pods,
    seed::{self, Request, Seed, container},
};

use super::parent::Parent;
use crate::{
    names::{DATA_VOLUME, ETCD_CONTAINER, label},
    settings::flags::{DATA_DIR, DATA_MOUNT},
};

/// Without a volume the proof is the member itself, whose leases run until the old members have stopped.
const LEAST_TTL_WITHOUT_VOLUME: i64 = 30;

#[derive(Clone, Debug)]
pub struct NewSeed {
    pub restore: RestoreProgress,
    pub offer: SeedOffer,
    pub donor: DonorPolicy,
    /// Whether the auth Secret has the password that root is to get.
    pub has_password: bool,
    pub survivor_user: Option<i64>,
}

impl Parent {
    pub(super) fn seeding(&self, mut pod: Pod, member: &MemberStatus, settings: &MemberSettings, new: &NewSeed) -> Pod {
        let policy = seed::policy(&new.donor, &settings.pod);
        let seed = Seed {
            offer: &new.offer,
            policy: &policy,
            etcd_image: &settings.image,
            request: Request {
                version: settings.version.clone(),
                revision: new.restore.revision,
                member: member.name.clone(),
                least_ttl: if member.has_volume { 0 } else { LEAST_TTL_WITHOUT_VOLUME },
            },
            peer_url: &member.peer_url,
            token: &new.restore.token,
            data_dir: DATA_DIR.to_owned(),
            data: Some(pods::mount(DATA_VOLUME, DATA_MOUNT)),
            root_secret: new.has_password.then(|| self.names.auth_secret()),
            survivor_user: new.survivor_user,
        };
        pod.metadata.name = Some(new.restore.seed_pod());
        pod.labels_mut().extend(policy.labels.clone());
        // It runs beside the old members, so it must be in no Service and clash with no anti-affinity.
        pod.labels_mut()
            .retain(|key, _| ![label::APP, label::CLUSTER, label::MEMBER, label::VOTER].contains(&key.as_str()));
        for (key, value) in &policy.annotations {
            pod.annotations_mut().entry(key.clone()).or_insert_with(|| value.clone());
        }
        // These webhooks would give the store's identity to etcd too, and without a volume it goes on to serve.
        for (key, separator) in
            [("eks.amazonaws.com/skip-containers", ","), ("azure.workload.identity/skip-containers", ";")]
        {
            let stock = [ETCD_CONTAINER, container::PROOF, container::RESTORE, container::REPLAY].join(separator);
            pod.annotations_mut().entry(key.to_owned()).or_insert(stock);
        }
        let spec = pod.spec.get_or_insert_default();
        spec.topology_spread_constraints = None;
        if let Some(affinity) = &mut spec.affinity {
            affinity.pod_anti_affinity = None;
        }
        spec.init_containers = Some(seed.init_containers());
        if member.has_volume {
            spec.volumes.get_or_insert_default().retain(|volume| volume.name == DATA_VOLUME);
            (spec.containers, spec.readiness_gates) = (seed.proof_containers(), None);
            // The switch waits for this pod to go, and an injected sidecar may ignore SIGTERM.
            (spec.restart_policy, spec.termination_grace_period_seconds) = (Some("Never".to_owned()), Some(1));
        }
        let volumes = seed.volumes();
        volumes.iter().for_each(|volume| free_name(spec, &volume.name));
        spec.volumes.get_or_insert_default().extend(volumes);
        use_identity(spec, &policy, &new.donor);
        pod
    }
}

/// Renames a volume of the user's that has the name of one of the seed's. Their containers must not get ours.
fn free_name(spec: &mut PodSpec, name: &str) {
    let Some(volume) = spec.volumes.iter_mut().flatten().find(|volume| volume.name == name) else { return };
    volume.name = format!("member-{name}");
    let mounts = spec.containers.iter_mut().flat_map(|container| container.volume_mounts.iter_mut().flatten());
    mounts.filter(|mount| mount.name == name).for_each(|mount| mount.name.clone_from(&volume.name));
}

/// The node selector and the affinity stay the members', because the new volume may be tied to the seed's node.
fn use_identity(spec: &mut PodSpec, policy: &PodPolicy, donor: &DonorPolicy) {
    spec.tolerations.get_or_insert_default().extend(donor.tolerations.iter().flatten().cloned());
    spec.image_pull_secrets.get_or_insert_default().extend(donor.image_pull_secrets.iter().flatten().cloned());
    spec.priority_class_name.clone_from(&policy.priority_class_name);
    spec.service_account_name.clone_from(&policy.service_account_name);
    let Some(own) = donor.security_context.clone() else { return };
    // The data must belong to the members' user.
    let members = spec.security_context.take().unwrap_or_default();
    for container in spec.init_containers.iter_mut().flatten().chain(&mut spec.containers) {
        if container.volume_mounts.iter().flatten().any(|mount| mount.name == DATA_VOLUME) {
            let context = container.security_context.get_or_insert_default();
            context.run_as_user = context.run_as_user.or(members.run_as_user);
        }
    }
    spec.security_context = Some(PodSecurityContext { fs_group: members.fs_group, ..own });
}
