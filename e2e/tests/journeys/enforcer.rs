//! A cluster's NetworkPolicy, enforced by kube-router. Run with `e2e/run enforced`.
//!
//! The tests run outside the pods, so the policy shuts them out too. They reach etcd through pods and the plugin.

use std::{net::SocketAddr, path::Path};

use anyhow::{Context, Result, ensure};
use futures::future::try_join_all;
use quorate_e2e::{
    Etcd, IdlePod, Journey, LocalEtcd, Namespace, Operator, Store, chosen_etcd, condition, eventually, holds, merged,
    stock,
};
use serde_json::{Value, json};

use crate::{backup::BACKUP, restore::RESTORE};

const CLIENTS: u16 = 2379;
const PEERS: u16 = 2380;
const METRICS: u16 = 2381;

/// Waits until the pod reaches exactly these ports of every member. The enforcer takes a moment to see a change.
async fn check_reaches(pod: &IdlePod, etcd: &Etcd, open: &[u16]) -> Result<()> {
    let pages =
        [(CLIENTS, "/version", "etcdserver"), (PEERS, "/version", "etcdserver"), (METRICS, "/metrics", "etcd_")];
    eventually(&format!("exactly the ports {open:?} to be open"), async || {
        let members = etcd.members().await?;
        ensure!(!members.is_empty(), "there are no members");
        for member in members {
            let check = async |(port, path, words): (u16, &str, &str)| {
                let answers = pod.get(SocketAddr::new(member.ip, port), path).await?.map(|page| page.contains(words));
                let state = if answers.is_some() { "open" } else { "closed" };
                holds!(answers == open.contains(&port).then_some(true), "port {port} of {} is {state}", member.name)
            };
            try_join_all(pages.map(check)).await?;
        }
        Ok(())
    })
    .await
}

/// `kubectl quorate etcdctl`, which goes through the API server and the kubelet.
async fn etcdctl(etcd: &Etcd, args: &[&str]) -> Result<String> {
    let test = std::env::current_exe()?;
    let plugin = test.parent().and_then(Path::parent).context("no target folder")?.join("kubectl-quorate");
    let kubeconfig = format!("--kubeconfig={}", etcd.namespace.testbed.state.join("kubeconfig").display());
    let program = format!("--etcdctl={}", LocalEtcd::usual_program()?.with_file_name("etcdctl").display());
    let command = [&kubeconfig, "--namespace", &etcd.namespace.name, "etcdctl", &program, &etcd.name, "--"];
    stock(plugin, &[&command, args].concat()).await
}

/// Reads a key through the client Service, from a new pod of the cluster's namespace.
async fn read_as_neighbour(etcd: &Etcd, key: &str) -> Result<String> {
    let get = ["etcdctl", "--endpoints", &etcd.url(), "--command-timeout=60s", "get", key, "--print-value-only"];
    etcd.namespace.run_pod(&get, None).await
}

/// Waits by status alone, since [`Etcd::settled`] would call the members.
async fn settled(etcd: &Etcd, size: usize) -> Result<Value> {
    etcd.until(&format!("{size} settled members"), |status| {
        condition(status, "Ready")["reason"] == "Settled" && status["healthy"] == size
    })
    .await
}

/// Creates, scales, backs up, drills and restores a cluster. A stranger is refused before and after.
async fn life_cycle(ns: &Namespace, spec: Value) -> Result<()> {
    let (etcd, elsewhere) = (ns.etcd("db"), Namespace::create(&ns.testbed, "stranger").await?);
    etcd.apply(json!({}), merged(json!({"size": 1, "version": chosen_etcd()}), spec)).await?;
    let (neighbour, stranger, bucket) = tokio::try_join!(
        ns.idle_pod("neighbour", json!({}), "10m"),
        elsewhere.idle_pod("stranger", json!({}), "10m"),
        ns.bucket(Store::S3),
    )?;
    let check_policy = async || {
        let strangers = check_reaches(&stranger, &etcd, &[METRICS]);
        tokio::try_join!(strangers, check_reaches(&neighbour, &etcd, &[CLIENTS, METRICS]))
    };
    assert_eq!(condition(&settled(&etcd, 1).await?, "Protected")["status"], "True");
    check_policy().await?;
    for size in [4, 3] {
        etcd.edit(json!({"size": size})).await?;
        settled(&etcd, size).await?;
    }

    let policy = json!({"schedule": "@yearly", "continuous": true});
    let source = json!({"etcdEndpoints": null, "etcdCluster": {"name": "db"}, "backupPolicy": policy});
    ns.put(BACKUP, "db", merged(bucket.backup_spec("db", &[]), source)).await?;
    ns.status(BACKUP, "db", "the log", |status| condition(status, "Continuous")["status"] == "True").await?;
    let put: Value = serde_json::from_str(&etcdctl(&etcd, &["put", "key", "wanted", "--write-out=json"]).await?)?;
    etcdctl(&etcd, &["put", "key", "spoilt"]).await?;
    assert_eq!(read_as_neighbour(&etcd, "key").await?, "spoilt\n");
    ns.put(RESTORE, "drill", json!({"drill": {"schedule": "@yearly"}, "etcdBackup": {"name": "db"}})).await?;
    ns.status(RESTORE, "drill", "a pass", |status| status["drill"]["passed"] == true).await?;

    let to = json!({"revision": put["header"]["revision"]});
    ns.put(RESTORE, "db", json!({"etcdCluster": {"name": "db"}, "etcdBackup": {"name": "db"}, "to": to})).await?;
    ns.succeeded(RESTORE, "db").await?;
    settled(&etcd, 3).await?;
    assert_eq!(read_as_neighbour(&etcd, "key").await?, "wanted\n");
    check_policy().await?;
    elsewhere.delete().await
}

#[test]
fn the_default_policy_refuses_strangers_and_hinders_no_operator() {
    Journey::using(Operator::ALL).run(async |ns| life_cycle(ns, json!({})).await);
}

/// Such a cluster is restored in another way, and its new member runs before it has the cluster's labels.
#[test]
fn it_does_the_same_for_members_without_volumes() {
    Journey::using(Operator::ALL).run(async |ns| life_cycle(ns, json!({"ephemeral": true})).await);
}

#[test]
fn allow_from_opens_the_client_port_to_those_it_names_and_restarts_nothing() {
    Journey::using([Operator::Cluster]).run(async |ns| {
        let (friends, strangers) =
            tokio::try_join!(Namespace::create(&ns.testbed, "friend"), Namespace::create(&ns.testbed, "stranger"))?;
        let etcd = ns.etcd("db");
        etcd.apply(json!({}), json!({"size": 1, "version": chosen_etcd()})).await?;
        let (friend, stranger, _) = tokio::try_join!(
            friends.idle_pod("friend", json!({}), "10m"),
            strangers.idle_pod("stranger", json!({}), "10m"),
            settled(&etcd, 1),
        )?;
        let pods = etcd.incarnations().await?;
        check_reaches(&friend, &etcd, &[METRICS]).await?;

        let namespace = json!({"namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": friends.name}}});
        let address = json!({"ipBlock": {"cidr": format!("{}/32", ns.testbed.hub)}});
        etcd.edit(json!({"allowFrom": [namespace, address]})).await?;
        check_reaches(&friend, &etcd, &[CLIENTS, METRICS]).await?;
        check_reaches(&stranger, &etcd, &[METRICS]).await?;
        // The writer dials the member from this process, whose address is now allowed.
        etcd.writer().await?.stop().await?;

        etcd.edit(json!({"allowFrom": null})).await?;
        check_reaches(&friend, &etcd, &[METRICS]).await?;
        assert_eq!(etcd.incarnations().await?, pods);
        tokio::try_join!(friends.delete(), strangers.delete()).map(drop)
    });
}

#[test]
fn authentication_opens_no_port_to_strangers() {
    Journey::using([Operator::Cluster]).run(async |ns| {
        let (etcd, elsewhere) = (ns.etcd("db"), Namespace::create(&ns.testbed, "stranger").await?);
        ns.secret("root", &[("password", "throwaway-password")]).await?;
        etcd.apply(json!({}), json!({"size": 1, "version": chosen_etcd(), "auth": {"rootSecret": "root"}})).await?;
        let (stranger, _) = tokio::try_join!(elsewhere.idle_pod("stranger", json!({}), "10m"), settled(&etcd, 1))?;
        check_reaches(&stranger, &etcd, &[METRICS]).await?;
        elsewhere.delete().await
    });
}
