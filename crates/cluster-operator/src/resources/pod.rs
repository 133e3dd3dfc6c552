//! A member's pod: the stock etcd image, with no shell and no sidecar of ours.

use k8s_openapi::{
    api::core::v1::{
        Affinity, Container, ContainerPort, HTTPGetAction, KeyToPath, PersistentVolumeClaimVolumeSource, Pod,
        PodAffinityTerm, PodAntiAffinity, PodReadinessGate, PodSpec, Probe, TCPSocketAction, Volume,
        WeightedPodAffinityTerm,
    },
    apimachinery::pkg::{
        apis::meta::v1::{LabelSelector, LabelSelectorRequirement},
        util::intstr::IntOrString,
    },
};
use kube::ResourceExt;
use quorate_core::{
    api::{EtcdVersion, MemberSettings, MemberState, MemberStatus, PodPolicy, SettingsRecord},
    pods::{self, container, mount, secret_volume},
};

use super::{
    parent::{Parent, strings},
    seed::NewSeed,
    volume::RanAs,
};
use crate::{
    names::{
        CLIENT_PORT, DATA_VOLUME, DNS_CHECK_CONTAINER, ETCD_CONTAINER, GATE, METRICS_PORT, PEER_PORT, ZONE_LABEL,
        annotation, host_of, label,
    },
    settings::flags,
    tls::keyring::trust_key,
};

const TOKEN_VOLUME: &str = "member-token";
const DEFAULT_BUSYBOX: &str = "busybox:1.28.0-glibc";

#[derive(Clone, Debug)]
pub struct NewPod {
    pub member: MemberStatus,
    pub settings: SettingsRecord,
    pub certificates: String,
    pub adopted: bool,
    pub keeps_history: bool,
    /// The user that the data on its volume belongs to, if the settings may name another.
    pub ran_as: Option<RanAs>,
    /// The members that are about to leave. The new pod may share a node with them.
    pub leaving: Vec<String>,
    /// Makes a restore's data: as a one-off pod if the member has a volume, and otherwise before etcd starts.
    pub seed: Option<NewSeed>,
}

impl Parent {
    pub fn pod(
        &self,
        NewPod { member, settings, certificates, adopted, keeps_history, ran_as, leaving, seed }: &NewPod,
    ) -> Pod {
        let mut spec = self.pod_spec(member, &settings.value, *keeps_history);
        if settings.value.pod.topology_spread_constraints.is_none() {
            let apart = spec.affinity.get_or_insert_default().pod_anti_affinity.get_or_insert_default();
            let preferred = apart.preferred_during_scheduling_ignored_during_execution.get_or_insert_default();
            preferred.extend(self.spread(leaving));
        }
        if let Some(user) = ran_as {
            keep_user(&mut spec, *user, &settings.value.pod);
        }
        spec.containers.extend(settings.value.pod.sidecars.iter().map(|sidecar| {
            let by_default = || container("", "", Vec::new(), &settings.value.pod).security_context;
            Container { security_context: sidecar.security_context.clone().or_else(by_default), ..sidecar.clone() }
        }));
        let mut pod = Pod { metadata: self.metadata(&member.name), spec: Some(spec), status: None };
        let policy = &settings.value.pod;
        *pod.labels_mut() = policy.labels.clone();
        pod.labels_mut().extend(self.member_labels(&member.name, member.state == MemberState::Active));
        *pod.annotations_mut() = policy.annotations.clone();
        pod.annotations_mut().extend(strings([
            (annotation::VERSION, settings.value.version.as_str()),
            (annotation::SETTINGS, &settings.hash),
            (annotation::PEER_URL, &member.peer_url),
        ]));
        if member.has_volume && seed.is_none() {
            pod.annotations_mut().entry(annotation::SAFE_TO_EVICT.to_owned()).or_insert_with(|| "true".to_owned());
        }
        if !policy.sidecars.is_empty() {
            let names: Vec<_> = policy.sidecars.iter().map(|sidecar| sidecar.name.as_str()).collect();
            pod.annotations_mut().insert(annotation::SIDECARS.to_owned(), names.join(","));
        }
        if *adopted {
            pod.annotations_mut().extend(strings([(annotation::ADOPTED, "true")]));
        }
        if !certificates.is_empty() {
            pod.annotations_mut().extend(strings([
                (annotation::TRUST, &settings.value.tls.trust),
                (annotation::CERTIFICATES, certificates),
            ]));
        }
        match seed {
            Some(seed) => self.seeding(pod, member, &settings.value, seed),
            None => pod,
        }
    }

    fn pod_spec(&self, member: &MemberStatus, settings: &MemberSettings, keeps_history: bool) -> PodSpec {
        let policy = &settings.pod;
        let mut volumes = vec![data_volume(member)];
        let mut etcd = self.etcd_container(member, settings, keeps_history);
        for (is_on, side, path) in [
            (settings.tls.peers, "peer", flags::PEER_TLS_MOUNT),
            (settings.tls.clients, "server", flags::SERVER_TLS_MOUNT),
        ] {
            if is_on {
                let volume = self.tls_volume(side, &settings.tls.trust);
                etcd.volume_mounts.get_or_insert_default().push(mount(&volume.name, path));
                volumes.push(volume);
            }
        }
        if settings.tokens.is_some() {
            etcd.volume_mounts.get_or_insert_default().push(mount(TOKEN_VOLUME, flags::TOKEN_MOUNT));
            volumes.push(secret_volume(TOKEN_VOLUME, &self.names.token_secret()));
        }
        etcd.volume_mounts.get_or_insert_default().extend(policy.volume_mounts.iter().cloned());
        volumes.extend(policy.volumes.iter().cloned());
        PodSpec {
            containers: vec![etcd],
            init_containers: dns_check(member, policy).map(|check| vec![check]),
            volumes: Some(volumes),
            hostname: Some(member.name.clone()),
            subdomain: Some(self.names.cluster.clone()),
            readiness_gates: Some(vec![PodReadinessGate { condition_type: GATE.to_owned() }]),
            affinity: policy.affinity.clone().or_else(|| policy.anti_affinity.then(|| self.one_to_a_node())),
            topology_spread_constraints: policy.topology_spread_constraints.clone(),
            ..pods::spec(policy)
        }
    }

    /// Only these three files of the keyring, which also holds the CAs' keys.
    fn tls_volume(&self, side: &str, trust: &str) -> Volume {
        let [certificate, key, ca] = [".crt", ".key", "-ca.crt"].map(|ending| format!("{side}{ending}"));
        let files = [(certificate.clone(), certificate), (key.clone(), key), (trust_key(trust, side), ca)];
        let mut volume = secret_volume(&format!("member-{side}-tls"), &self.names.keyring());
        volume.secret.get_or_insert_default().items =
            Some(files.map(|(key, path)| KeyToPath { key, path, mode: None }).into());
        volume
    }

    fn etcd_container(&self, member: &MemberStatus, settings: &MemberSettings, keeps_history: bool) -> Container {
        let ports = [("server", PEER_PORT), ("client", CLIENT_PORT), ("metrics", METRICS_PORT)].map(|(name, port)| {
            ContainerPort { name: Some(name.to_owned()), container_port: port.into(), ..ContainerPort::default() }
        });
        let (readiness, liveness) = probes(&settings.version);
        Container {
            env: Some(flags::environment(&self.names, member, settings)),
            ports: Some(ports.into()),
            volume_mounts: Some(vec![mount(DATA_VOLUME, flags::DATA_MOUNT)]),
            readiness_probe: Some(readiness),
            liveness_probe: Some(liveness),
            ..container(ETCD_CONTAINER, &settings.image, flags::command(member, settings, keeps_history), &settings.pod)
        }
    }

    fn members_except(&self, leaving: &[String]) -> Option<LabelSelector> {
        let staying = LabelSelectorRequirement {
            key: label::MEMBER.to_owned(),
            operator: "NotIn".to_owned(),
            values: Some(leaving.to_vec()),
        };
        Some(LabelSelector {
            match_labels: Some(strings([(label::CLUSTER, &self.names.cluster)])),
            match_expressions: (!leaving.is_empty()).then(|| vec![staying]),
        })
    }

    fn one_to_a_node(&self) -> Affinity {
        let term = PodAffinityTerm {
            label_selector: self.members_except(&[]),
            topology_key: "kubernetes.io/hostname".to_owned(),
            ..PodAffinityTerm::default()
        };
        let apart = PodAntiAffinity {
            required_during_scheduling_ignored_during_execution: Some(vec![term]),
            ..Default::default()
        };
        Affinity { pod_anti_affinity: Some(apart), ..Affinity::default() }
    }

    /// Anti-affinity, because the scheduler ignores all topology spread constraints on a node that lacks one's label.
    fn spread(&self, leaving: &[String]) -> [WeightedPodAffinityTerm; 2] {
        ["kubernetes.io/hostname", ZONE_LABEL].map(|key| WeightedPodAffinityTerm {
            weight: 100,
            pod_affinity_term: PodAffinityTerm {
                label_selector: self.members_except(leaving),
                topology_key: key.to_owned(),
                ..PodAffinityTerm::default()
            },
        })
    }
}

/// Liveness never depends on quorum or alarms, and waits five minutes: a defragmentation or a long replay blocks it.
fn probes(version: &EtcdVersion) -> (Probe, Probe) {
    let (has_readyz, has_metrics_port) = (version.has_readyz(), version.has_metrics_port());
    let port = IntOrString::Int(if has_metrics_port { METRICS_PORT } else { CLIENT_PORT }.into());
    let connect = Some(TCPSocketAction { port: port.clone(), host: None });
    let get =
        |path: &str| Some(HTTPGetAction { path: Some(path.to_owned()), port: port.clone(), ..Default::default() });
    let readiness = Probe {
        http_get: get(if has_readyz { "/readyz" } else { "/health?exclude=NOSPACE" }).filter(|_| has_metrics_port),
        tcp_socket: connect.clone().filter(|_| !has_metrics_port),
        period_seconds: Some(1),
        timeout_seconds: Some(2),
        // `/readyz` waits for a leader, where `/health` fails at once. Either must outlast an election.
        failure_threshold: Some(if has_readyz { 2 } else { 3 }),
        ..Probe::default()
    };
    let liveness = Probe {
        http_get: get("/livez").filter(|_| has_readyz),
        tcp_socket: connect.filter(|_| !has_readyz),
        period_seconds: Some(10),
        timeout_seconds: Some(5),
        failure_threshold: Some(30),
        ..Probe::default()
    };
    (readiness, liveness)
}

/// etcd retries its peers' names by itself, so this runs only for those who ask for it.
fn dns_check(member: &MemberStatus, policy: &PodPolicy) -> Option<Container> {
    // BusyBox's nslookup, from 1.29 on, does not try the search domains on a name with dots.
    const SCRIPT: &str = r#"
while read -r key rest; do [ "$key" != search ] || domains=$rest; done </etc/resolv.conf
n=0
while :; do
  for domain in "" $domains; do nslookup "$0${domain:+.$domain}" >/dev/null 2>&1 && exit; done
  n=$(($n + 1))
  if [ "$1" -gt 0 ] && [ "$n" -ge "$1" ]; then echo "$0 does not resolve"; exit 1; fi
  sleep 1
done"#;
    let image = policy.busybox_image.as_deref().filter(|image| !image.is_empty());
    let lookups = policy.dns_timeout_in_second.unwrap_or_default();
    let command = ["/bin/sh", "-c", SCRIPT, host_of(&member.peer_url), &lookups.to_string()].map(str::to_owned);
    (image.is_some() || lookups > 0)
        .then(|| container(DNS_CHECK_CONTAINER, image.unwrap_or(DEFAULT_BUSYBOX), command.into(), policy))
}

fn data_volume(member: &MemberStatus) -> Volume {
    if !member.has_volume {
        return pods::empty_dir(DATA_VOLUME);
    }
    let claim = PersistentVolumeClaimVolumeSource { claim_name: member.name.clone(), read_only: None };
    Volume { name: DATA_VOLUME.to_owned(), persistent_volume_claim: Some(claim), ..Volume::default() }
}

/// Only the user that wrote the data can read it, and `fsGroup` does not reach every kind of volume.
fn keep_user(spec: &mut PodSpec, ran_as: RanAs, policy: &PodPolicy) {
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
