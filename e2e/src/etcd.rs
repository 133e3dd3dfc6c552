//! An etcd cluster as its clients see it, and the checks that every cluster test ends with.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::{IpAddr, SocketAddr},
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use etcd_client::{Channel, Client, ConnectOptions, GetOptions};
use k8s_openapi::api::{
    core::v1::{Pod, Secret},
    discovery::v1::EndpointSlice,
};
use kube::{
    ResourceExt,
    api::ListParams,
    runtime::reflector::{ObjectRef, Store},
};
use quorate_core::etcd::{ClientTls, tls_of};
use quorate_net::{Connector, Tls};
use serde_json::Value;

use crate::{Authority, Identity, Namespace, Writer, Written, chosen_etcd, condition, eventually};

#[derive(Clone)]
pub struct Etcd {
    pub namespace: Namespace,
    pub name: String,
    /// The client certificate, if the cluster uses TLS.
    pub tls: Option<Identity>,
    /// Whether each connection takes the certificate that `TLS.auto` publishes.
    pub auto_tls: bool,
    pub user: String,
    /// That user's password, if the cluster asks for one.
    pub password: Option<String>,
    /// Where certificates are read in place of the API server, as an application has them mounted.
    pub secrets: Option<Store<Secret>>,
}

/// A member's pod.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Member {
    pub name: String,
    pub node: String,
    pub ip: IpAddr,
}

impl Namespace {
    /// A handle on an EtcdCluster without TLS, which need not exist yet.
    pub fn etcd(&self, name: &str) -> Etcd {
        Etcd {
            namespace: self.clone(),
            name: name.into(),
            tls: None,
            auto_tls: false,
            user: "root".into(),
            password: None,
            secrets: None,
        }
    }

    /// A handle on an EtcdCluster with `TLS.auto`.
    pub fn auto_tls_etcd(&self, name: &str) -> Etcd {
        Etcd { auto_tls: true, ..self.etcd(name) }
    }

    /// The same, with root's password in the Secret `example-root`, as in the manual.
    pub async fn secure_etcd(&self, name: &str) -> Result<Etcd> {
        let password = "correct-horse";
        self.secret("example-root", &[("password", password)]).await?;
        Ok(Etcd { password: Some(password.into()), ..self.auto_tls_etcd(name) })
    }

    /// Creates an EtcdCluster and waits until it is [`ready`](Etcd::ready). The version defaults to [`chosen_etcd`].
    pub async fn cluster(&self, name: &str, spec: Value) -> Result<Etcd> {
        self.etcd(name).create(spec).await
    }

    /// The same with static TLS, from the Secrets of [`Authority::secrets`].
    pub async fn tls_cluster(&self, name: &str, mut spec: Value) -> Result<Etcd> {
        let authority = Authority::new()?;
        spec["TLS"] = authority.secrets(self, name).await?;
        Etcd { tls: Some(authority.issue("test", &[])?), ..self.etcd(name) }.create(spec).await
    }
}

impl Etcd {
    async fn create(self, mut spec: Value) -> Result<Self> {
        if spec.get("version").is_none() {
            spec["version"] = chosen_etcd().into();
        }
        self.namespace.put("EtcdCluster", &self.name, spec).await?;
        self.ready().await?;
        Ok(self)
    }

    /// Waits for the condition `Available`, and returns the status.
    pub async fn available(&self) -> Result<Value> {
        let available = |status: &Value| condition(status, "Available")["status"] == "True";
        self.namespace.status("EtcdCluster", &self.name, "Available", available).await
    }

    /// Waits until it is available, with `spec.size` voters and no learner, and all serve behind the client Service.
    pub async fn ready(&self) -> Result<()> {
        self.available().await?;
        eventually(&format!("all members of {} to serve", self.name), async || {
            let size = self.namespace.get("EtcdCluster", &self.name).await?["spec"]["size"].clone();
            let serving = self.serving().await?;
            ensure!(size == serving.len(), "{size} are wanted, and the Service has {serving:?}");
            for member in &serving {
                self.connect(member).await?.get("ready", None).await.with_context(|| member.name.clone())?;
            }
            let list = self.client().await?.member_list().await?;
            let members = list.members();
            ensure!(size == members.len() && !members.iter().any(|m| m.is_learner()), "the members are {members:?}");
            Ok(())
        })
        .await
    }

    fn scheme(&self) -> &str {
        if self.tls.is_some() || self.auto_tls { "https" } else { "http" }
    }

    fn host(&self, member: &str) -> String {
        format!("{member}.{}.{}.svc", self.name, self.namespace.name)
    }

    /// The URL of the client Service.
    pub fn url(&self) -> String {
        format!("{}://{}-client.{}.svc:2379", self.scheme(), self.name, self.namespace.name)
    }

    pub fn member_url(&self, member: &str) -> String {
        format!("{}://{}:2379", self.scheme(), self.host(member))
    }

    pub async fn pods(&self) -> Result<Vec<Pod>> {
        self.namespace.pods(&format!("app=etcd,etcd_cluster={}", self.name)).await
    }

    /// The pods that have an address, by name.
    pub async fn members(&self) -> Result<Vec<Member>> {
        let member = |pod: Pod| {
            let name = pod.name_any();
            Some(Member { name, node: pod.spec?.node_name?, ip: pod.status?.pod_ip?.parse().ok()? })
        };
        Ok(self.pods().await?.into_iter().filter_map(member).collect())
    }

    /// The ready endpoints of the client Service, by name.
    pub async fn serving(&self) -> Result<Vec<Member>> {
        let of_service = ListParams::default().labels(&format!("kubernetes.io/service-name={}-client", self.name));
        let slices = self.namespace.api::<EndpointSlice>().list(&of_service).await?;
        let ready = (slices.into_iter().flat_map(|slice| slice.endpoints))
            .filter(|endpoint| endpoint.conditions.as_ref().and_then(|c| c.ready) != Some(false))
            .filter_map(|e| {
                Some(Member { name: e.target_ref?.name?, node: e.node_name?, ip: e.addresses.first()?.parse().ok()? })
            });
        Ok(ready.collect::<BTreeSet<_>>().into_iter().collect())
    }

    /// A client that goes through the client Service. Calls time out after 10 s.
    pub async fn client(&self) -> Result<Client> {
        self.dial(self.url(), format!("{}-client.{}.svc", self.name, self.namespace.name)).await
    }

    /// A client of one member. It dials the address, so it works without DNS.
    pub async fn connect(&self, member: &Member) -> Result<Client> {
        self.connect_as(member, &self.host(&member.name)).await
    }

    /// The same, expecting this name in its certificate.
    pub async fn connect_as(&self, member: &Member, host: &str) -> Result<Client> {
        self.dial(format!("{}://{}", self.scheme(), SocketAddr::new(member.ip, 2379)), host.into()).await
    }

    /// The client certificate that a connection made now would use.
    pub async fn identity(&self) -> Result<Option<Identity>> {
        if !self.auto_tls {
            return Ok(self.tls.clone());
        }
        let name = format!("{}-client-tls", self.name);
        let data = match &self.secrets {
            Some(secrets) => {
                secrets.get(&ObjectRef::new(&name).within(&self.namespace.name)).context("no Secret")?.data.clone()
            }
            None => self.namespace.api::<Secret>().get(&name).await?.data,
        };
        let data = data.unwrap_or_default();
        let file =
            |key: &str| anyhow::Ok(String::from_utf8(data.get(key).with_context(|| format!("no {key}"))?.0.clone())?);
        Ok(Some(Identity { certificate: file("tls.crt")?, key: file("tls.key")?, authority: file("ca.crt")? }))
    }

    /// Writes large values to the keys that `key` names, until etcd has no space.
    pub async fn fill(&self, key: impl Fn(usize) -> String) -> Result<()> {
        let (mut client, value) = (self.client().await?, "x".repeat(512 << 10));
        for number in 0..10_000 {
            match client.put(key(number), value.as_str(), None).await {
                Err(error) if error.to_string().contains("space exceeded") => return Ok(()),
                // A write is dropped when the leadership moves. This only needs enough of them.
                Err(error) => println!("write {number}: {error}"),
                Ok(_) => {}
            }
        }
        anyhow::bail!("the database never filled")
    }

    async fn dial(&self, url: String, host: String) -> Result<Client> {
        let files = self.identity().await?.map(|files| ClientTls {
            certificate: files.certificate.into(),
            key: files.key.into(),
            ca: files.authority.into(),
        });
        let tls = Tls { server_name: Some(host), http2: true, ..tls_of(files.as_ref())? };
        let endpoint = tonic::transport::Endpoint::from_shared(url)?.timeout(Duration::from_secs(10));
        let channel = endpoint.connect_with_connector_lazy(Connector::new(tls, Duration::from_secs(3)));
        let options = self.password.as_ref().map(|password| ConnectOptions::new().with_user(&self.user, password));
        Ok(Client::from_channel(Channel::Tonic(channel), options).await?)
    }

    /// Writes a key through the client Service, and returns the revision.
    pub async fn put(&self, key: &str, value: &str) -> Result<i64> {
        let response = self.client().await?.put(key, value, None).await?;
        Ok(response.header().context("no header")?.revision())
    }

    /// Reads all keys with this prefix through the client Service.
    pub async fn read(&self, prefix: &str) -> Result<BTreeMap<String, String>> {
        let mut client = self.client().await?.kv_client().max_decoding_message_size(usize::MAX);
        let response = client.get(prefix, Some(GetOptions::new().with_prefix())).await?;
        response.kvs().iter().map(|pair| Ok((pair.key_str()?.into(), pair.value_str()?.into()))).collect()
    }

    /// Starts a [`Writer`], and returns after its first acknowledgement.
    pub async fn writer(&self) -> Result<Writer> {
        Writer::start(self.clone(), Duration::from_secs(1)).await
    }

    /// The standing checks: no acknowledged write is lost, and the members [`agree`](Self::check_agreement).
    pub async fn check(&self, written: &Written) -> Result<()> {
        let found = eventually("a read of the writer's keys", async || self.read(&written.prefix).await).await?;
        let lost: Vec<_> = written.keys().filter(|(key, value)| found.get(key) != Some(value)).collect();
        ensure!(lost.is_empty(), "{} of {} writes are lost, from {:?}", lost.len(), written.revisions.len(), lost[0]);
        self.check_agreement().await
    }

    /// All members behind the client Service have one cluster ID, and one HashKV at a common revision.
    pub async fn check_agreement(&self) -> Result<()> {
        // Failed requests are retried, since a member may lag. Answers that differ fail at once.
        let answers = eventually("each serving member's hash", async || {
            // A fresh revision: etcd will not hash the one that it compacted at.
            let revision = self.put("/agreement", "").await?;
            let mut answers = BTreeMap::new();
            for member in self.serving().await? {
                let mut client = self.connect(&member).await?;
                let hash = client.hash_kv(revision).await.with_context(|| member.name.clone())?;
                let cluster = hash.header().context("no header")?.cluster_id();
                answers.insert(member.name, (cluster, hash.compact_version(), hash.hash()));
            }
            let compactions: BTreeSet<_> = answers.values().map(|(_, compacted, _)| compacted).collect();
            ensure!(compactions.len() == 1, "no common compaction; (cluster ID, compacted, hash): {answers:x?}");
            Ok(answers)
        })
        .await?;
        let distinct: BTreeSet<_> = answers.values().collect();
        ensure!(distinct.len() == 1, "the members disagree; (cluster ID, compacted, hash): {answers:x?}");
        Ok(())
    }
}
