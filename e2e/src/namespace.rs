//! A test's own namespace, and the objects in it.

use std::{fmt::Write as _, path::PathBuf};

use anyhow::{Context, Result, bail, ensure};
use jiff::Timestamp;
use k8s_openapi::{
    NamespaceResourceScope,
    api::core::v1::{self as core, PersistentVolumeClaim, Pod, Secret},
};
use kube::{
    Api, Resource, ResourceExt,
    api::{ApiResource, DeleteParams, DynamicObject, GroupVersionKind, ListParams, Patch},
};
use serde_json::{Value, json};

use crate::{Install, Operator, Testbed, chosen_etcd, command::against_testbed, eventually, kubectl, merged, policies};

const GROUP: &str = "etcd.database.coreos.com";
const VERSION: &str = "v1beta2";

/// Enforces Pod Security `restricted`, a LimitRange and a ResourceQuota.
///
/// Quorate's own kinds are handled as JSON, as a user sees them.
#[derive(Clone)]
pub struct Namespace {
    pub name: String,
    pub testbed: Testbed,
    pub created: Timestamp,
    /// The user that its pods run as.
    pub user: i64,
}

impl Namespace {
    /// Each journey is given one. A further one is for the journey to delete.
    pub async fn create(testbed: &Testbed, test: &str) -> Result<Self> {
        Self::create_with(testbed, test, false).await
    }

    pub(crate) async fn create_with(testbed: &Testbed, test: &str, has_user_range: bool) -> Result<Self> {
        let stem = test.rsplit("::").next().unwrap_or(test).replace('_', "-");
        // It also names a bucket, and Azure allows no double hyphen there.
        let name = format!("{stem:.24}-{:04x}", rand::random::<u16>()).replace("--", "-");
        let labels = json!({"pod-security.kubernetes.io/enforce": "restricted", "quorate.test/journey": "true"});
        let (range, user) =
            if has_user_range { (policies::user_range(), policies::ASSIGNED_USER) } else { (json!({}), 1000) };
        let metadata = merged(json!({"name": name, "labels": labels}), range);
        let object = serde_json::from_value(json!({"metadata": metadata}))?;
        let created = Timestamp::now();
        Api::<core::Namespace>::all(testbed.client.clone()).create(&Default::default(), &object).await?;
        let this = Self { name, testbed: testbed.clone(), created, user };
        this.limit().await?;
        let accounts = this.api::<core::ServiceAccount>();
        eventually("the default service account", async || Ok(accounts.get("default").await?)).await?;
        Ok(this)
    }

    pub async fn delete(&self) -> Result<()> {
        // Left to itself the namespace deletes pods first, and their last half minute would slow the next test.
        for kind in Operator::ALL.map(Operator::kind) {
            self.objects(kind).delete_collection(&Default::default(), &Default::default()).await?;
        }
        let at_once = DeleteParams::default().grace_period(1);
        self.api::<Pod>().delete_collection(&at_once, &ListParams::default().labels("app=etcd")).await?;
        Api::<core::Namespace>::all(self.testbed.client.clone()).delete(&self.name, &Default::default()).await?;
        Ok(())
    }

    pub fn api<K: Resource<Scope = NamespaceResourceScope, DynamicType = ()>>(&self) -> Api<K> {
        Api::namespaced(self.testbed.client.clone(), &self.name)
    }

    /// The shared install of an operator.
    pub fn operator(&self, operator: Operator) -> Install {
        operator.install(&self.testbed)
    }

    pub async fn kubectl(&self, args: &[&str]) -> Result<String> {
        kubectl(&[&["--namespace", &self.name], args].concat()).await
    }

    /// `kubectl apply` of YAML or JSON. A refusal comes back as an error with the API server's words.
    pub async fn apply(&self, manifests: &str) -> Result<()> {
        against_testbed("kubectl", &["--namespace", &self.name, "apply", "--filename=-"], manifests).await.map(drop)
    }

    /// Applies an `EtcdCluster`, `EtcdBackup` or `EtcdRestore`.
    pub async fn put(&self, kind: &str, name: &str, spec: Value) -> Result<()> {
        let version = format!("{GROUP}/{VERSION}");
        self.apply(&json!({"apiVersion": version, "kind": kind, "metadata": {"name": name}, "spec": spec}).to_string())
            .await
    }

    /// The objects of one of those kinds.
    pub fn objects(&self, kind: &str) -> Api<DynamicObject> {
        let resource = ApiResource::from_gvk(&GroupVersionKind::gvk(GROUP, VERSION, kind));
        Api::namespaced_with(self.testbed.client.clone(), &self.name, &resource)
    }

    pub async fn get(&self, kind: &str, name: &str) -> Result<Value> {
        Ok(serde_json::to_value(self.objects(kind).get(name).await?)?)
    }

    /// Merges `spec` into the object's. A null removes a field.
    pub async fn edit(&self, kind: &str, name: &str, spec: Value) -> Result<()> {
        self.objects(kind).patch(name, &Default::default(), &Patch::Merge(json!({"spec": spec}))).await?;
        Ok(())
    }

    /// Waits for a status that is about the present spec and passes `test`, and returns it.
    pub async fn status(&self, kind: &str, name: &str, what: &str, test: impl Fn(&Value) -> bool) -> Result<Value> {
        eventually(&format!("{kind} {name}: {what}"), async || {
            let object = self.get(kind, name).await?;
            let (status, generation) = (&object["status"], &object["metadata"]["generation"]);
            ensure!(&status["observedGeneration"] == generation && test(status), "generation {generation}: {status:#}");
            Ok(status.clone())
        })
        .await
    }

    /// Waits for a backup or restore to succeed, and returns its status.
    pub async fn succeeded(&self, kind: &str, name: &str) -> Result<Value> {
        self.status(kind, name, "success", |status| status["succeeded"] == true).await
    }

    /// Creates or replaces a Secret.
    pub async fn secret(&self, name: &str, data: &[(&str, &str)]) -> Result<()> {
        let secrets = self.api::<Secret>();
        let data = data.iter().map(|(key, value)| (key.to_string(), k8s_openapi::ByteString(value.as_bytes().into())));
        let mut secret = Secret { data: Some(data.collect()), ..Default::default() };
        secret.metadata.name = Some(name.into());
        match secrets.get_opt(name).await? {
            Some(_) => secrets.replace(name, &Default::default(), &secret).await?,
            None => secrets.create(&Default::default(), &secret).await?,
        };
        Ok(())
    }

    pub async fn pods(&self, selector: &str) -> Result<Vec<Pod>> {
        Ok(self.api::<Pod>().list(&ListParams::default().labels(selector)).await?.items)
    }

    /// Where a bound claim's data is, for a test to wipe or corrupt.
    pub async fn claim_directory(&self, claim: &str) -> Result<PathBuf> {
        let spec = self.api::<PersistentVolumeClaim>().get(claim).await?.spec;
        let volume = spec.and_then(|spec| spec.volume_name).with_context(|| format!("claim {claim} is not bound"))?;
        Ok(self.testbed.state.join("volumes").join(volume))
    }

    /// Takes up all the free space of a bound claim, with files beside its data.
    pub async fn fill_volume(&self, claim: &str) -> Result<()> {
        let directory = self.claim_directory(claim).await?;
        against_testbed(self.testbed.state.join("volume"), &["fill", &directory.to_string_lossy()], "").await.map(drop)
    }

    /// Runs a command in a new pod of the etcd image and returns its output. A Secret given is mounted at `/secret`.
    pub async fn run_pod(&self, command: &[&str], secret: Option<&str>) -> Result<String> {
        let mut pod = json!({"metadata": {"generateName": "client-"}, "spec": {
            "restartPolicy": "Never",
            "securityContext": self.security_context(),
            "containers": [{
                "name": "client",
                "image": format!("quay.io/coreos/etcd:v{}", chosen_etcd()),
                "command": command,
                "securityContext": {"allowPrivilegeEscalation": false, "capabilities": {"drop": ["ALL"]}},
            }],
        }});
        if let Some(secret) = secret {
            pod["spec"]["volumes"] = json!([{"name": "secret", "secret": {"secretName": secret}}]);
            pod["spec"]["containers"][0]["volumeMounts"] = json!([{"name": "secret", "mountPath": "/secret"}]);
        }
        let pods = self.api::<Pod>();
        let name = pods.create(&Default::default(), &serde_json::from_value(pod)?).await?.name_any();
        let succeeded = eventually(&format!("pod {name} to end"), async || {
            match pods.get(&name).await?.status.and_then(|status| status.phase).as_deref() {
                Some("Succeeded") => Ok(true),
                Some("Failed") => Ok(false),
                phase => bail!("its phase is {phase:?}"),
            }
        })
        .await?;
        let output = pods.logs(&name, &Default::default()).await?;
        ensure!(succeeded, "`{}` failed in pod {name}: {output}", command.join(" "));
        Ok(output)
    }

    /// Statuses, events and the ends of logs, the operators' included.
    pub async fn dump(&self) -> String {
        let mut dump = format!("===== namespace {} is kept, in this state\n", self.name);
        let mut add = |title: &str, text: Result<String>| {
            let _ = writeln!(dump, "----- {title}\n{}", text.unwrap_or_else(|error| format!("{error:#}")));
        };
        for kind in Operator::ALL.map(Operator::kind) {
            for object in self.objects(kind).list(&Default::default()).await.map(|list| list.items).unwrap_or_default()
            {
                add(
                    &format!("{kind} {}", object.name_any()),
                    serde_saphyr::to_string(&object.data).map_err(Into::into),
                );
            }
        }
        add("objects", self.kubectl(&["get", "pods,services,persistentvolumeclaims", "--output=wide"]).await);
        add("events", self.kubectl(&["events"]).await);
        add("operators", kubectl(&["get", "pods,leases", "--namespace", Install::NAMESPACE, "--output=wide"]).await);
        for (namespace, tail) in [(self.name.as_str(), "--tail=20"), (Install::NAMESPACE, "--tail=60")] {
            let pods = Api::<Pod>::namespaced(self.testbed.client.clone(), namespace);
            for pod in pods.list(&Default::default()).await.map(|list| list.items).unwrap_or_default() {
                let name = pod.name_any();
                // The pod's node may be down.
                let args = ["logs", "--namespace", namespace, &name, "--all-containers", tail, "--request-timeout=5s"];
                add(&format!("log of {name}"), kubectl(&args).await);
            }
        }
        dump
    }
}

/// The condition of this type in a status, or null.
pub fn condition<'a>(status: &'a Value, kind: &str) -> &'a Value {
    status["conditions"].as_array().into_iter().flatten().find(|each| each["type"] == kind).unwrap_or(&Value::Null)
}
