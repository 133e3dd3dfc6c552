//! A seed's containers. All but the prover have the same resources as the members, so they pass the same LimitRanges.

use k8s_openapi::{
    api::core::v1::{
        Affinity, Container, PersistentVolumeClaimVolumeSource, Probe, TCPSocketAction, Volume, VolumeMount,
    },
    apimachinery::pkg::util::intstr::IntOrString,
};
use serde_json::json;

use super::protocol::{Request, container, port, volume};
use crate::{
    api::{DonorPolicy, PodPolicy, SeedOffer},
    pods::{self, secret_volume},
};

const PROGRAM: &str = "/usr/local/bin/restore-operator";

/// Each setting of `spec.donor` replaces the one that the cluster gives its members.
pub fn policy(own: &DonorPolicy, members: &PodPolicy) -> PodPolicy {
    let (own, members) = (own.clone(), members.clone());
    // Only node affinity is inherited. The members' pod anti-affinity would keep the pod off their nodes.
    let nodes = members.affinity.map(|all| Affinity { node_affinity: all.node_affinity, ..Affinity::default() });
    PodPolicy {
        labels: own.labels,
        // The members' annotations may be what keeps a service mesh away from etcd's ports.
        annotations: own.annotations.unwrap_or(members.annotations),
        node_selector: own.node_selector.unwrap_or(members.node_selector),
        affinity: own.affinity.or(nodes),
        tolerations: own.tolerations.unwrap_or(members.tolerations),
        resources: own.resources.or(members.resources),
        security_context: own.security_context.or(members.security_context),
        container_security_context: own.container_security_context.or(members.container_security_context),
        priority_class_name: own.priority_class_name.or(members.priority_class_name),
        service_account_name: own.service_account_name.or(members.service_account_name),
        image_pull_secrets: own.image_pull_secrets.unwrap_or(members.image_pull_secrets),
        ..PodPolicy::default()
    }
}

/// The container that runs the offered job. No other sees the offer's Secrets.
pub fn job_container(offer: &SeedOffer, policy: &PodPolicy, request: &Request) -> Container {
    let mut job = ours(container::FETCH, offer, policy, &["run", &offer.job, &json!(request).to_string()]);
    job.volume_mounts.get_or_insert_default().extend(offer.secrets.keys().map(|name| read_only(name)));
    Container { env: Some(offer.env.clone()), ..job }
}

pub fn job_volumes(offer: &SeedOffer) -> Vec<Volume> {
    let secrets = offer.secrets.iter().map(|(name, secret)| secret_volume(name, secret));
    secrets.chain([pods::empty_dir(volume::SCRATCH)]).collect()
}

pub struct Seed<'a> {
    pub offer: &'a SeedOffer,
    pub policy: &'a PodPolicy,
    pub etcd_image: &'a str,
    pub request: Request,
    pub peer_url: &'a str,
    pub token: &'a str,
    pub data_dir: String,
    /// The volume that holds `data_dir`, unless that is the scratch volume.
    pub data: Option<VolumeMount>,
    /// The Secret with [`volume::ROOT_FILES`].
    pub root_secret: Option<String>,
    /// The only user that can read a survivor's files, if that is not the pod's.
    pub survivor_user: Option<i64>,
}

impl Seed<'_> {
    pub fn volumes(&self) -> Vec<Volume> {
        // Read-only in the volume itself, or the kubelet would apply `fsGroup` to the survivor's files.
        let survivor = self.offer.from_member.clone().map(|claim_name| Volume {
            name: volume::SURVIVOR.to_owned(),
            persistent_volume_claim: Some(PersistentVolumeClaimVolumeSource { claim_name, read_only: Some(true) }),
            ..Volume::default()
        });
        let root = self.root_secret.as_ref().map(|secret| secret_volume(volume::ROOT, secret));
        job_volumes(self.offer).into_iter().chain(survivor).chain(root).collect()
    }

    /// They leave the data in `data_dir`.
    pub fn init_containers(&self) -> Vec<Container> {
        let mut fetch = job_container(self.offer, self.policy, &self.request);
        fetch.volume_mounts.get_or_insert_default().extend(self.root_secret.as_ref().map(|_| read_only(volume::ROOT)));
        let survivor = self.offer.from_member.iter().flat_map(|_| [self.copy(), self.replay_wal()]);
        survivor.chain([fetch, self.restore()]).collect()
    }

    /// They show that stock etcd reads the data as we do. The pod must not restart them.
    pub fn proof_containers(&self) -> Vec<Container> {
        // etcd has no way to exit by itself, so the kubelet stops it once the prover has gone.
        let until_proven = Probe {
            tcp_socket: Some(TCPSocketAction { port: IntOrString::Int(port::PROGRESS.into()), host: None }),
            initial_delay_seconds: Some(20),
            period_seconds: Some(3),
            timeout_seconds: Some(3),
            ..Probe::default()
        };
        let etcd = self.stock(container::PROOF, self.leaderless_etcd(&self.data_dir, port::PROOF));
        let prove = ours(container::PROVE, self.offer, self.policy, &["prove"]);
        // It runs beside etcd, whose requests would otherwise count twice.
        let resources = self.offer.prover_resources.clone().or(prove.resources);
        vec![Container { resources, ..prove }, Container { liveness_probe: Some(until_proven), ..etcd }]
    }

    fn copy(&self) -> Container {
        let mut copy = ours(container::COPY, self.offer, self.policy, &["copy"]);
        copy.volume_mounts.get_or_insert_default().push(read_only(volume::SURVIVOR));
        if let Some(user) = self.survivor_user {
            let context = copy.security_context.get_or_insert_default();
            (context.run_as_user, context.run_as_non_root) = (Some(user), Some(user != 0));
        }
        copy
    }

    fn replay_wal(&self) -> Container {
        let mut command = self.leaderless_etcd(&volume::scratch(volume::SURVIVOR_COPY), port::REPLAY);
        command.push("--force-new-cluster".to_owned());
        let mut etcd = self.stock(container::REPLAY, command);
        // It would dial the old peers, which may belong to a running cluster.
        let no_dns = pods::mount(volume::SCRATCH, "/etc/resolv.conf");
        let no_dns = VolumeMount { sub_path: Some(volume::NO_DNS.to_owned()), ..no_dns };
        etcd.volume_mounts.get_or_insert_default().push(no_dns);
        // This makes it a sidecar, so that the next container starts while it runs.
        Container { restart_policy: Some("Always".to_owned()), ..etcd }
    }

    fn restore(&self) -> Container {
        let (version, name, peer_url) = (&self.request.version, self.name(), self.peer_url);
        let mut command = vec![
            format!("/usr/local/bin/{}", version.restore_tool()),
            "snapshot".to_owned(),
            "restore".to_owned(),
            volume::scratch(volume::DATABASE),
            format!("--data-dir={}", self.data_dir),
            format!("--name={name}"),
            format!("--initial-cluster={name}={peer_url}"),
            format!("--initial-advertise-peer-urls={peer_url}"),
            format!("--initial-cluster-token={}", self.token),
            // The proof covers more than a checksum of the file would.
            "--skip-hash-check".to_owned(),
        ];
        if !version.has_known_storage() {
            command.extend([format!("--bump-revision={}", self.request.revision), "--mark-compacted".to_owned()]);
        }
        self.stock(container::RESTORE, command)
    }

    /// Only a leader ends leases. With the longest election timeout none can end within two minutes, and the peer and
    /// metrics ports answer meanwhile.
    fn leaderless_etcd(&self, data_dir: &str, [client, peer, metrics]: [u16; 3]) -> Vec<String> {
        vec![
            "/usr/local/bin/etcd".to_owned(),
            format!("--name={}", self.name()),
            format!("--data-dir={data_dir}"),
            format!("--listen-client-urls=http://127.0.0.1:{client}"),
            format!("--advertise-client-urls=http://127.0.0.1:{client}"),
            format!("--listen-peer-urls=http://127.0.0.1:{peer}"),
            format!("--listen-metrics-urls=http://127.0.0.1:{metrics}"),
            "--election-timeout=50000".to_owned(),
            "--heartbeat-interval=10000".to_owned(),
            "--quota-backend-bytes=-1".to_owned(),
        ]
    }

    fn name(&self) -> &str {
        if self.request.member.is_empty() { "drill" } else { &self.request.member }
    }

    fn stock(&self, name: &str, command: Vec<String>) -> Container {
        let mounts = [scratch()].into_iter().chain(self.data.clone()).collect();
        Container { volume_mounts: Some(mounts), ..pods::container(name, self.etcd_image, command, self.policy) }
    }
}

fn ours(name: &str, offer: &SeedOffer, policy: &PodPolicy, arguments: &[&str]) -> Container {
    // Kubernetes would expand `$(NAME)` in a path, and turn `$$` into `$`.
    let command = [PROGRAM, "seed"].iter().chain(arguments).map(|word| word.replace('$', "$$")).collect();
    Container {
        image_pull_policy: Some(offer.image_pull_policy.clone()),
        volume_mounts: Some(vec![scratch()]),
        ..pods::container(name, &offer.image, command, policy)
    }
}

fn scratch() -> VolumeMount {
    pods::mount(volume::SCRATCH, &volume::path(volume::SCRATCH))
}

fn read_only(name: &str) -> VolumeMount {
    VolumeMount { read_only: Some(true), ..pods::mount(name, &volume::path(name)) }
}
