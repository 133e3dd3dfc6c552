//! `docs/kubernetes.md`: a real kube-apiserver and its controllers, on a cluster that is restored under them.

use std::{
    collections::BTreeMap,
    fs::{self, File},
    path::Path,
    pin::pin,
};

use anyhow::{Context, Result, ensure};
use futures::{StreamExt, TryStreamExt};
use k8s_openapi::api::core::v1::{ConfigMap, Pod};
use kube::{
    Api, Client, ResourceExt,
    api::{ListParams, WatchEvent, WatchParams},
    runtime::{WatchStreamExt, reflector, watcher},
};
use quorate_e2e::{Etcd, Journey, Namespace, Operator, PATIENCE, connect, durable, eventually, holds, merged};
use quorate_net::testing::reserve;
use serde_json::json;
use tokio::{
    process::{Child, Command},
    time::timeout,
};

use super::page::Page;
use crate::{manual::Manual, shell::Shell};

const KUBECTL: &str = "kubectl --kubeconfig guest";
/// The revision in the page's commands.
const EXAMPLE: &str = "41872";

/// The API server and the controller manager, as processes beside the test.
struct Guest {
    client: Client,
    processes: [Child; 2],
}

fn program(name: &str, ns: &Namespace, folder: &Path) -> Result<Command> {
    let mut command = Command::new(name);
    let log = format!("log/guest-{name}{}.log", folder.file_name().context("no folder")?.display());
    command.current_dir(folder).stderr(File::create(ns.testbed.state.join(log))?).kill_on_drop(true);
    Ok(command)
}

/// Runs a documented command line. The server has the testbed's certificates, and `guest` in `folder` is its
/// kubeconfig.
pub async fn api_server(ns: &Namespace, folder: &Path, command: &str) -> Result<(Client, Child)> {
    let testbed = &ns.testbed;
    let port = reserve(testbed.hub).port();
    let kubeconfig = fs::read_to_string(testbed.state.join("kubeconfig"))?.replace(":6443", &format!(":{port}"));
    fs::write(folder.join("guest"), kubeconfig)?;
    let files = [
        ("tls-cert-file", "api.crt"),
        ("tls-private-key-file", "api.key"),
        ("client-ca-file", "ca.crt"),
        ("service-account-key-file", "accounts.key"),
        ("service-account-signing-key-file", "accounts.key"),
    ];
    let server = program("kube-apiserver", ns, folder)?
        .args(command.replace("NAMESPACE", &ns.name).split_whitespace().skip(1))
        .args(files.map(|(flag, file)| format!("--{flag}={}", testbed.state.join(file).display())))
        .args(["--bind-address", "--advertise-address"].map(|flag| format!("{flag}={}", testbed.hub)))
        .args([&format!("--secure-port={port}"), "--service-account-issuer=https://kubernetes.default.svc"])
        .args(["--service-cluster-ip-range=10.80.0.0/16", "--endpoint-reconciler-type=none"])
        .spawn()?;
    let client = connect(&folder.join("guest")).await?;
    let readyz = async || Ok(client.request_text(http::Request::get("/readyz").body(Vec::new())?).await?);
    eventually("the API server", readyz).await?;
    Ok((client, server))
}

impl Guest {
    async fn start(etcd: &Etcd, shell: &Shell<'_>) -> Result<Self> {
        let (ns, folder) = (&etcd.namespace, shell.folder.path());
        let identity = etcd.identity().await?.context("no certificate")?;
        for (name, content) in
            [("ca.crt", identity.authority), ("tls.crt", identity.certificate), ("tls.key", identity.key)]
        {
            fs::write(folder.join(name), content)?;
        }
        let (client, server) = api_server(ns, folder, &documented("kube-apiserver")?).await?;
        let controllers = program("kube-controller-manager", ns, folder)?
            .args(["--kubeconfig=guest", "--leader-elect=false", "--secure-port=0"])
            .arg("--controllers=deployment,replicaset,namespace,serviceaccount,garbagecollector")
            .spawn()?;
        Ok(Self { client, processes: [server, controllers] })
    }

    /// There is no node, so a pod shows only that the controllers have acted.
    async fn has_pods(&self, namespace: &str, count: usize) -> Result<()> {
        let pods = Api::<Pod>::namespaced(self.client.clone(), namespace);
        eventually(&format!("{count} pods in {namespace}"), async || {
            let found = pods.list(&ListParams::default()).await?.items.len();
            holds!(found == count, "there are {found}")
        })
        .await
    }
}

/// The page's command that has these words.
fn documented(words: &str) -> Result<String> {
    Ok(Manual::page("kubernetes.md")?.command(words)?.replace("kubectl quorate", "$Q"))
}

fn uids<'a>(maps: impl IntoIterator<Item = &'a ConfigMap>) -> BTreeMap<String, Option<String>> {
    let ours = maps.into_iter().filter(|map| map.namespace().as_deref() != Some("kube-system"));
    ours.map(|map| (format!("{}/{}", map.namespace().unwrap_or_default(), map.name_any()), map.uid())).collect()
}

#[test]
fn an_api_server_gets_a_namespace_back_and_then_survives_a_whole_restore() {
    Journey::using(Operator::ALL).run(async |ns| {
        let (page, shell) = (Page::open(ns).await?, Shell::new(ns)?);
        ns.put("EtcdCluster", "example", merged(durable(3), json!({"TLS": {"auto": {}}}))).await?;
        let etcd = ns.auto_tls_etcd("example");
        etcd.settled().await?;
        page.back_up().await?;
        let mut guest = Guest::start(&etcd, &shell).await?;
        let kubectl = async |words: &str| shell.says(&format!("{KUBECTL} {words}"), 0, "").await;
        for name in ["shop", "blog"] {
            kubectl(&format!("create namespace {name}")).await?;
            kubectl(&format!("-n {name} create configmap settings --from-literal=colour=blue")).await?;
            kubectl(&format!("-n {name} create secret generic token --from-literal=token=1")).await?;
            kubectl(&format!("-n {name} create service clusterip web --tcp=80")).await?;
            kubectl(&format!("-n {name} create deployment web --image=none --replicas=2")).await?;
            guest.has_pods(name, 2).await?;
        }
        let objects = "-n shop get configmaps,secrets,services,deployments \
                       -o custom-columns=:.metadata.uid,:.data,:.spec.clusterIP,:.spec.replicas";
        let (shop, members) = (kubectl(objects).await?, etcd.incarnations().await?);

        // One watch that is never opened again, and a controller's cache.
        let maps = Api::<ConfigMap>::all(guest.client.clone());
        let list = maps.list(&ListParams::default()).await?;
        let (before, version) = (uids(&list.items), list.metadata.resource_version.context("no version")?);
        let mut watch = pin!(maps.watch(&WatchParams::default(), &version).await?);
        let (cache, writer) = reflector::store();
        let informer = reflector(writer, watcher(maps.clone(), watcher::Config::default())).default_backoff();
        tokio::spawn(informer.for_each(async |_| {}));

        kubectl("delete namespace shop").await?;
        kubectl("-n blog create configmap later").await?;
        kubectl("-n blog scale deployment web --replicas=3").await?;
        guest.has_pods("blog", 3).await?;

        let log = format!("{} -o json", documented("archive log")?);
        let good = eventually("the log to have the deletion", async || {
            let rows = shell.json(&log).await?;
            // The first put created the namespace, and the second marked it as terminating.
            Ok(rows[1]["revision"].as_i64().with_context(|| rows.to_string())? - 1)
        });
        let good = good.await?.to_string();
        shell.answer(&documented("--keys")?.replace(EXAMPLE, &good), "example", 0, "keys put back").await?;

        assert_eq!(kubectl(objects).await?, shop);
        assert_eq!(kubectl("get namespace shop -o jsonpath={.status.phase}").await?, "Active");
        kubectl("-n blog get configmap later").await?;
        guest.has_pods("blog", 3).await?;
        guest.has_pods("shop", 2).await?;
        let is_back =
            |event| matches!(event, WatchEvent::<ConfigMap>::Added(map) if map.uid() == before["shop/settings"]);
        while !is_back(timeout(PATIENCE, watch.try_next()).await??.context("the watch ended")?) {}
        kubectl("-n shop scale deployment web --replicas=1").await?;
        guest.has_pods("shop", 1).await?;
        assert_eq!(etcd.incarnations().await?, members);

        let whole = documented("example --to-revision")?.replace(EXAMPLE, &good);
        let said = shell.answer(&whole, "example", 0, &format!("serves the data of revision {good}")).await?;
        ensure!(said.contains("this would lose") && !said.contains("lose 0 keys"), "{said}");
        eventually("the caches to forget what was lost", async || {
            let served = maps.list(&ListParams::default().match_any()).await?;
            let found = [uids(&served.items), uids(cache.state().iter().map(AsRef::as_ref))];
            holds!(found.iter().all(|found| *found == before), "the API server and the controller have {found:?}")
        })
        .await?;
        guest.has_pods("blog", 2).await?;
        guest.has_pods("shop", 2).await?;
        kubectl("-n blog scale deployment web --replicas=4").await?;
        guest.has_pods("blog", 4).await?;
        guest.processes.iter_mut().try_for_each(|process| holds!(process.try_wait()?.is_none(), "a process has ended"))
    });
}
