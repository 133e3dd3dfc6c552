//! Stage 4: the offer of a seed, and the pod of a drill or of a restore of keys.

use std::collections::BTreeMap;

use k8s_openapi::{
    api::core::v1::{EnvVar, EnvVarSource, LimitRange, Pod, PodSpec, ResourceRequirements, SecretKeySelector},
    apimachinery::pkg::{
        api::resource::Quantity,
        apis::meta::v1::{ObjectMeta, OwnerReference},
    },
};
use kube::{Resource, ResourceExt};
use quorate_core::{
    api::{EtcdCluster, EtcdClusterSpec, PodPolicy, REVISION_BUMP, SeedOffer, Store, parse_bytes},
    pods,
    seed::{self, Request, Seed, volume},
};
use serde_json::json;

use crate::{
    capacity::Capacity,
    job::{Backup, Job, KeysJob, Source, Work, secret},
    observe::{LABEL, pod_name},
    view::{FINGERPRINT, RestoreView},
};

/// The variables that say how to reach a store. Those of the operator's own identity stay with it.
const STORE_VARIABLES: [&str; 15] = [
    "HTTP_PROXY",
    "HTTPS_PROXY",
    "ALL_PROXY",
    "NO_PROXY",
    "http_proxy",
    "https_proxy",
    "all_proxy",
    "no_proxy",
    "AWS_REGION",
    "AWS_DEFAULT_REGION",
    "AWS_ENDPOINT_URL_STS",
    "AZURE_AUTHORITY_HOST",
    "AZURE_STORAGE_ACCOUNT_NAME",
    "ALIBABA_CLOUD_STS_ENDPOINT",
    "QUORATE_AMBIENT_ENDPOINTS",
];
const PROVER_NEEDS: [(&str, &str); 3] = [("cpu", "100m"), ("memory", "64Mi"), ("ephemeral-storage", "16Mi")];

/// What the operator's flags and environment say about its pods.
#[derive(Clone, Debug, Default)]
pub struct Settings {
    /// The operator's own image.
    image: String,
    pull_policy: String,
    /// Whether a store without a Secret may be read with the pod's own cloud identity.
    pub ambient_credentials: bool,
    variables: Vec<(&'static str, String)>,
}

impl Settings {
    pub fn new(image: String, pull_policy: String, ambient: bool, variable: impl Fn(&str) -> Option<String>) -> Self {
        let variables = STORE_VARIABLES.into_iter().filter_map(|name| Some((name, variable(name)?))).collect();
        Self { image, pull_policy, ambient_credentials: ambient, variables }
    }

    /// A proxy's password is not shown to other namespaces, so the store's Secret has to have that variable.
    fn env(&self, store: Option<&Store>) -> Vec<EnvVar> {
        let variable = |(name, value): &(&str, String)| {
            let name = (*name).to_owned();
            if !value.contains('@') {
                return Some(EnvVar { name, value: Some(value.replace('$', "$$")), value_from: None });
            }
            let key =
                SecretKeySelector { name: store?.secret()?.0.to_owned(), key: name.clone(), optional: Some(true) };
            let source = EnvVarSource { secret_key_ref: Some(key), ..EnvVarSource::default() };
            Some(EnvVar { name, value: None, value_from: Some(source) })
        };
        self.variables.iter().filter_map(variable).collect()
    }
}

/// What is read just before a pod or an offer is made. A later change of it replaces neither.
#[derive(Default)]
pub struct Inputs {
    /// At the snapshot's path. `None` for a member's data.
    pub store: Option<Store>,
    pub etag: Option<String>,
    /// For a member's data: the highest revision that an EtcdBackup holds, and its name.
    pub backed_up: Option<(i64, String)>,
    /// For a drill: those of the members that were backed up.
    pub member_resources: Option<ResourceRequirements>,
    /// `None` if they could not be listed.
    pub limit_ranges: Option<Vec<LimitRange>>,
}

impl Inputs {
    pub fn policy(&self, view: &RestoreView) -> PodPolicy {
        let policy = view.policy();
        PodPolicy { resources: policy.resources.or(self.member_resources.clone()), ..policy }
    }
}

pub fn offer(view: &RestoreView, settings: &Settings, inputs: &Inputs) -> SeedOffer {
    let (spec, store, policy) = (&view.restore.spec, inputs.store.as_ref(), inputs.policy(view));
    let live = view.cluster_status().filter(|_| view.status.keys.is_some());
    let secrets = [
        (secret::STORE, store.and_then(Store::secret).map(|(name, _)| name)),
        (secret::CA, store.and_then(Store::ca_secret).map(|(name, _)| name)),
        (secret::KEYS, spec.decryption_secret.as_deref()),
        (secret::CLIENT_TLS, live.and_then(|status| status.tls.as_ref()?.operator_secret.as_deref())),
        (secret::AUTH, live.and_then(|status| status.auth_secret.as_deref())),
    ];
    SeedOffer {
        id: format!("{}-{}", view.fingerprint(), view.now.as_millisecond()),
        image: settings.image.clone(),
        image_pull_policy: settings.pull_policy.clone(),
        job: json!(job(view, settings, inputs, &policy)).to_string(),
        env: settings.env(store),
        secrets: secrets.into_iter().filter_map(|(volume, name)| Some((volume.into(), name?.into()))).collect(),
        prover_resources: policy.resources.zip(inputs.limit_ranges.as_deref()).map(prover_resources),
        highest_revision: view.status.source.as_ref().map_or(0, |source| source.highest_revision),
        cluster_uid: view.cluster().and_then(ResourceExt::uid).unwrap_or_default(),
        from_member: spec.from_member.clone(),
        partial: spec.keys.is_some(),
    }
}

fn job(view: &RestoreView, settings: &Settings, inputs: &Inputs, policy: &PodPolicy) -> Job {
    let (spec, resolved) = (&view.restore.spec, view.status.source.as_ref());
    let source = match &inputs.store {
        Some(store) => Source::Backup(Box::new(Backup {
            store: store.clone(),
            ambient: settings.ambient_credentials,
            etag: inputs.etag.clone(),
            has_manifest: resolved.is_some_and(|source| source.etcd_version.is_some()),
            replay: resolved.and_then(|source| source.replay.clone()),
            scratch: Capacity::of_pod(policy.resources.as_ref()),
        })),
        None => Source::Member(inputs.backed_up.clone()),
    };
    let keys = spec.keys.clone().unwrap_or_default();
    let work = match view.status.keys.as_ref().zip(view.cluster()) {
        Some((start, cluster)) => Work::Keys(KeysJob {
            endpoints: cluster.voter_urls(),
            cluster_id: start.cluster_id,
            since: start.since,
            mode: keys.mode.unwrap_or_default(),
            dry_run: keys.dry_run,
            quota: running_quota(cluster),
        }),
        None => Work::Stage {
            leases: spec.leases.unwrap_or_default(),
            capacity: view.cluster().and_then(Capacity::of_cluster),
            drops_users: spec.drops_users(),
            expected: view.expectation().keys,
        },
    };
    Job { source, globs: keys.globs, work }
}

/// A larger quota in the spec may not have been rolled out yet.
fn running_quota(cluster: &EtcdCluster) -> Option<i64> {
    let status = cluster.status.as_ref()?;
    let is_used = |hash: &String| status.members.details.iter().any(|member| member.settings == *hash);
    status
        .settings
        .iter()
        .filter(|settings| is_used(&settings.hash))
        .filter_map(|settings| settings.value.quota())
        .min()
}

/// The least that the namespace allows. A request that equals its limit passes every ratio.
fn prover_resources((others, ranges): (ResourceRequirements, &[LimitRange])) -> ResourceRequirements {
    let amount = |quantity: &&Quantity| match quantity.0.strip_suffix('m') {
        Some(thousandths) => thousandths.parse().unwrap_or(0),
        None => quantity
            .0
            .parse()
            .map_or_else(|_| parse_bytes(quantity).unwrap_or(0), |n: f64| n.ceil() as u64)
            .saturating_mul(1000),
    };
    let limits = ranges.iter().flat_map(|range| &range.spec).flat_map(|spec| &spec.limits);
    let limits: Vec<_> = limits.filter(|limit| limit.type_ == "Container").collect();
    let is_set = |name: &str| others.requests.iter().chain(&others.limits).any(|all| all.contains_key(name));
    let size = |(name, needed): (&str, &str)| {
        let needed = Quantity(needed.to_owned());
        let least = limits.iter().filter_map(|limit| limit.min.as_ref()?.get(name)).chain([&needed]).max_by_key(amount);
        let most = limits.iter().filter_map(|limit| limit.max.as_ref()?.get(name));
        Some((name.to_owned(), most.chain(least).min_by_key(amount)?.clone()))
    };
    let all: BTreeMap<_, _> = PROVER_NEEDS.into_iter().filter(|(name, _)| is_set(name)).filter_map(size).collect();
    ResourceRequirements { requests: Some(all.clone()), limits: Some(all), claims: None }
}

pub fn pod(view: &RestoreView, offer: &SeedOffer, policy: &PodPolicy) -> Pod {
    let request = Request { version: view.version(), revision: REVISION_BUMP, ..Request::default() };
    let spec = if view.status.keys.is_some() {
        let containers = vec![seed::job_container(offer, policy, &request)];
        PodSpec { containers, volumes: Some(seed::job_volumes(offer)), ..pods::spec(policy) }
    } else {
        let donor = view.donor();
        let etcd = EtcdClusterSpec { repository: donor.repository, image: donor.image, ..EtcdClusterSpec::default() };
        let seed = Seed {
            offer,
            policy,
            etcd_image: &etcd.image_for(&request.version),
            request,
            peer_url: "http://127.0.0.1:2380",
            token: "drill",
            data_dir: volume::scratch("data"),
            data: None,
            root_secret: None,
            survivor_user: None,
        };
        let (init_containers, volumes) = (Some(seed.init_containers()), Some(seed.volumes()));
        PodSpec { init_containers, containers: seed.proof_containers(), volumes, ..pods::spec(policy) }
    };
    // A step that ran halfway leaves files behind, so the operator replaces the whole pod instead.
    let spec = PodSpec { restart_policy: Some("Never".into()), termination_grace_period_seconds: Some(1), ..spec };
    Pod { metadata: metadata(view, policy), spec: Some(spec), status: None }
}

fn metadata(view: &RestoreView, policy: &PodPolicy) -> ObjectMeta {
    let name = pod_name(&view.restore, &view.id);
    let labels = [
        (LABEL, &*name),
        ("app.kubernetes.io/name", "etcd-donor"),
        ("app.kubernetes.io/managed-by", "restore-operator"),
    ];
    let labels = labels.map(|(key, value)| (key.to_owned(), value.to_owned()));
    // Without blockOwnerDeletion, which would need permission to update the owner's finalizers.
    let owner = view.restore.owner_ref(&()).map(|owner| OwnerReference { controller: Some(true), ..owner });
    ObjectMeta {
        name: Some(name),
        labels: Some(policy.labels.clone().into_iter().chain(labels).collect()),
        annotations: Some(
            policy.annotations.clone().into_iter().chain([(FINGERPRINT.into(), view.fingerprint())]).collect(),
        ),
        owner_references: Some(owner.into_iter().collect()),
        ..ObjectMeta::default()
    }
}

#[cfg(test)]
mod tests {
    use serde_json::from_value;

    use super::*;
    use crate::{
        observe::Observed,
        testing::{at, restore_of},
    };

    fn drill(environment: &[(&str, &str)]) -> (SeedOffer, PodSpec) {
        let store = json!({"path": "b/$(K)", "awsSecret": "aws"});
        let spec =
            json!({"drill": {"schedule": "@daily"}, "backupStorageType": "S3", "s3": store, "decryptionSecret": "age"});
        let view = RestoreView::new(restore_of(spec), "id".into(), Observed::default(), at(0));
        let variable = |name: &str| environment.iter().find(|set| set.0 == name).map(|set| set.1.to_owned());
        let minimum = json!({"spec": {"limits": [{"type": "Container", "min": {"cpu": "20m", "memory": "256Mi"}}]}});
        let inputs = Inputs {
            store: view.restore.spec.store().unwrap(),
            member_resources: from_value(json!({"requests": {"cpu": "2", "memory": "8Gi"}})).unwrap(),
            limit_ranges: from_value(json!([minimum])).unwrap(),
            ..Inputs::default()
        };
        let offer = offer(&view, &Settings::new("ours".into(), "Never".into(), false, variable), &inputs);
        let pod = pod(&view, &offer, &inputs.policy(&view));
        (offer, pod.spec.unwrap())
    }

    #[test]
    fn only_the_job_sees_the_secrets_and_the_path_stays_text() {
        let (_, pod) = drill(&[]);
        for container in pod.init_containers.iter().flatten().chain(&pod.containers) {
            let mounts: Vec<_> = container.volume_mounts.iter().flatten().map(|mount| mount.name.as_str()).collect();
            let is_job = container.name == "fetch";
            assert_eq!(mounts, if is_job { &["scratch", "keys", "store"][..] } else { &["scratch"] });
            assert_eq!(container.command.iter().flatten().any(|word| word.contains("b/$$(K)")), is_job);
        }
    }

    #[test]
    fn the_prover_takes_the_least_that_the_namespace_allows_and_the_rest_what_the_members_do() {
        let (_, pod) = drill(&[]);
        let least = json!({"cpu": "100m", "memory": "256Mi"});
        assert_eq!(json!(pod.containers[0].resources), json!({"requests": least, "limits": least}));
        assert_eq!(json!(pod.containers[1].resources)["requests"]["memory"], "8Gi");
    }

    #[test]
    fn the_pod_reaches_the_store_as_the_operator_does_but_gets_none_of_its_secrets() {
        let environment = [
            ("HTTP_PROXY", "http://proxy"),
            ("HTTPS_PROXY", "http://me:hunter2@proxy"),
            ("AWS_SECRET_ACCESS_KEY", "hunter2"),
        ];
        let (offer, _) = drill(&environment);
        let from_secret = json!({"secretKeyRef": {"name": "aws", "key": "HTTPS_PROXY", "optional": true}});
        let expected =
            json!([{"name": "HTTP_PROXY", "value": "http://proxy"}, {"name": "HTTPS_PROXY", "valueFrom": from_secret}]);
        assert_eq!(json!(offer.env), expected);
    }
}
