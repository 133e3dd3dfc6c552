//! Reads what goes into a report. What cannot be read is named, and the rest is still taken.

use std::collections::{BTreeMap, BTreeSet};

use futures::{StreamExt, stream};
use k8s_openapi::api::{
    coordination::v1::Lease,
    core::v1::{ConfigMap, Event, PersistentVolumeClaim, Pod, Secret, Service},
    networking::v1::NetworkPolicy,
    policy::v1::PodDisruptionBudget,
};
use kube::{
    Api,
    api::{ApiResource, DynamicObject, ListParams, LogParams},
};
use quorate_core::api::{EtcdBackup, EtcdCluster, EtcdRestore};
use serde_json::{Value, json};

use super::redact::{Redactor, each, is_ours, text};
use crate::{
    exit::{Failure, Outcome},
    forward,
    session::{Kind, Session},
};

const CLUSTER_LABELS: [&str; 2] = ["etcd.database.coreos.com/cluster", "etcd_cluster"];
const OPERATORS: &str = "app.kubernetes.io/part-of=quorate";
const USUAL_NAMESPACE: &str = "quorate-system";
const AT_ONCE: usize = 6;

/// All of it is already redacted.
pub struct Gathered {
    pub files: BTreeMap<String, String>,
    pub missing: Vec<String>,
}

/// Objects are kept as JSON, since one that cannot be parsed is of most interest.
#[derive(Default)]
struct Objects {
    by_file: BTreeMap<String, Vec<Value>>,
    missing: Vec<String>,
}

pub async fn gather(session: &Session, cluster: Option<&str>, tail: u32) -> Outcome<Gathered> {
    let version = session.call("ask for Kubernetes' version", session.client.apiserver_version()).await?;
    let mut objects = Objects::default();
    objects.read_namespace(session, cluster).await?;
    objects.read_operators(session).await;
    let Objects { mut by_file, mut missing } = objects;

    let secrets = session.call("list Secrets", session.api::<Secret>().list(&ListParams::default())).await;
    let secrets = secrets.map(|list| list.map(|list| list.items).unwrap_or_default());
    let secrets =
        secrets.inspect_err(|failure| missing.push(format!("logs are left out, as they cannot be checked: {failure}")));
    let mut redactor = Redactor::new(secrets.as_deref().ok());
    by_file.values_mut().flatten().for_each(|object| redactor.strip(object));

    let pods = by_file.iter().filter(|(file, _)| file.ends_with("/pods.yaml")).flat_map(|(_, pods)| pods);
    let reads = pods.map(|pod| read_pod(session, pod, secrets.is_ok().then_some(tail)));
    let mut files = BTreeMap::new();
    for (file, read) in stream::iter(reads).buffered(AT_ONCE).concat().await {
        match read {
            Ok(page) => drop(files.insert(file, redactor.clean(&page))),
            Err(failure) => missing.push(failure.message),
        }
    }

    let version = version.map(|version| version.git_version);
    let about = json!({"plugin": env!("CARGO_PKG_VERSION"), "kubernetes": version, "missing": missing});
    let lists = by_file.into_iter().map(|(file, objects)| (file, Value::from(objects)));
    for (file, mut content) in lists.chain([("about.yaml".to_owned(), about)]) {
        redactor.clean_strings(&mut content);
        let yaml =
            serde_saphyr::to_string(&content).map_err(|error| Failure::new(format!("cannot print {file}: {error}")))?;
        files.insert(file, yaml);
    }
    Ok(Gathered { files, missing: missing.iter().map(|cause| redactor.clean(cause)).collect() })
}

impl Objects {
    async fn read_namespace(&mut self, session: &Session, cluster: Option<&str>) -> Outcome<()> {
        let is_wanted = |name: &Value| name.is_string() && cluster.is_none_or(|cluster| name == cluster);
        self.read::<EtcdCluster>(session, "", |object| is_wanted(&object["metadata"]["name"])).await;
        if let Some(name) = cluster.filter(|_| self.by_file.is_empty()) {
            return Err(self.missing.pop().map_or_else(|| session.missing("EtcdCluster", name), Failure::new));
        }
        // One that names endpoints, or a store, may be about this cluster too.
        self.read::<EtcdBackup>(session, "", |_| true).await;
        self.read::<EtcdRestore>(session, "", |_| true).await;

        let belongs = |object: &Value| {
            let metadata = &object["metadata"];
            CLUSTER_LABELS.iter().any(|label| is_wanted(&metadata["labels"][label]))
                || each(&metadata["ownerReferences"]).any(|owner| owner["kind"] == "EtcdRestore")
        };
        self.read::<Pod>(session, "", belongs).await;
        self.read::<PersistentVolumeClaim>(session, "", belongs).await;
        self.read::<Service>(session, "", belongs).await;
        self.read::<PodDisruptionBudget>(session, "", belongs).await;
        self.read::<NetworkPolicy>(session, "", belongs).await;
        self.read::<ConfigMap>(session, "", |object| {
            belongs(object) && text(&object["metadata"]["name"]).ends_with("-join")
        })
        .await;
        Ok(())
    }

    /// Also reads the events, once all the objects that they may be about are known.
    async fn read_operators(&mut self, session: &Session) {
        let installs = self.by_file.values().flatten().filter_map(|object| object["status"]["managedBy"].as_str());
        let mut namespaces: BTreeSet<_> =
            installs.filter_map(|install| Some(install.split_once('/')?.0.to_owned())).collect();
        if namespaces.is_empty() {
            namespaces.insert(USUAL_NAMESPACE.to_owned());
        }
        for namespace in &namespaces {
            let is_operator = |pod: &Value| pod["metadata"]["labels"]["app.kubernetes.io/component"] == "operator";
            self.read::<Pod>(&session.within(namespace), OPERATORS, is_operator).await;
            let is_install = |lease: &Value| text(&lease["metadata"]["name"]).starts_with("quorate-");
            self.read::<Lease>(&session.within(namespace), "", is_install).await;
        }

        let names: Vec<_> =
            self.by_file.values().flatten().map(|object| text(&object["metadata"]["name"]).to_owned()).collect();
        // A member that is gone is known only by the start of its name.
        let is_about_ours = |event: &Value| {
            let rest =
                |name: &String| text(&event["involvedObject"]["name"]).strip_prefix(name.as_str()).map(str::to_owned);
            names.iter().filter_map(rest).any(|rest| rest.is_empty() || rest.starts_with('-'))
        };
        namespaces.insert(session.namespace.clone());
        for namespace in &namespaces {
            self.read::<Event>(&session.within(namespace), "", is_about_ours).await;
        }
    }

    async fn read<K: Kind>(&mut self, session: &Session, labels: &str, keep: impl Fn(&Value) -> bool) {
        let (resource, namespace) = (ApiResource::erase::<K>(&()), &session.namespace);
        let api = Api::<DynamicObject>::namespaced_with(session.client.clone(), namespace, &resource);
        let action = format!("list {} in {namespace}", resource.plural);
        match session.call(&action, api.list(&ListParams::default().labels(labels))).await {
            Ok(list) => {
                for object in list.into_iter().flatten().map(|object| json!(object)).filter(keep) {
                    self.by_file.entry(format!("{namespace}/{}.yaml", resource.plural)).or_default().push(object);
                }
            }
            Err(failure) => self.missing.push(failure.message),
        }
    }
}

/// The logs and metrics of our own containers, by the name of their file. `pod` has been stripped.
async fn read_pod(served: &Session, pod: &Value, tail: Option<u32>) -> Vec<(String, Outcome<String>)> {
    let (namespace, name) = (text(&pod["metadata"]["namespace"]), text(&pod["metadata"]["name"]));
    let (session, mut files) = (served.within(namespace), Vec::new());
    let both =
        |part: &str, lists: [&str; 2]| lists.into_iter().flat_map(|list| each(&pod[part][list])).collect::<Vec<_>>();
    let statuses = both("status", ["initContainerStatuses", "containerStatuses"]);
    for container in both("spec", ["initContainers", "containers"]).into_iter().filter(|container| is_ours(container)) {
        let Some(status) = statuses.iter().find(|status| status["name"] == container["name"]) else { continue };
        let is_running = status["state"]["running"].is_object();
        let logs = [
            (false, "log", is_running || status["state"]["terminated"].is_object()),
            (true, "previous.log", status["lastState"]["terminated"].is_object()),
        ];
        for (previous, ending, _) in logs.into_iter().filter(|(.., exists)| *exists && tail.is_some()) {
            let container = text(&container["name"]);
            let params = LogParams {
                container: Some(container.to_owned()),
                previous,
                tail_lines: tail.map(i64::from),
                ..LogParams::default()
            };
            let log = session.call(&format!("read the log of {name}"), session.api::<Pod>().logs(name, &params)).await;
            let log = log.and_then(|log| log.ok_or_else(|| session.missing("Pod", name)));
            files.push((format!("{namespace}/logs/{name}.{container}.{ending}"), log));
        }
        let port = each(&container["ports"]).find(|port| port["name"] == "metrics");
        if let Some(port) = port.and_then(|port| port["containerPort"].as_u64()?.try_into().ok()).filter(|_| is_running)
        {
            let page = forward::page(&session, name, port, "/metrics", None).await;
            let page = page.map(|(_, page)| without_other_namespaces(&page, &served.namespace));
            files.push((format!("{namespace}/metrics/{name}.txt"), page));
        }
    }
    files
}

fn without_other_namespaces(metrics: &str, namespace: &str) -> String {
    let ours = format!("amespace=\"{namespace}\"");
    metrics.split_inclusive('\n').filter(|line| line.contains(&ours) || !line.contains("amespace=\"")).collect()
}
