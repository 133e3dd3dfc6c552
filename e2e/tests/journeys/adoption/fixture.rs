//! A running cluster as coreos/etcd-operator leaves it. Nobody manages it until it is handed over.

use anyhow::{Result, ensure};
use jiff::Timestamp;
use quorate_core::api::MANAGED_BY_ANNOTATION;
use quorate_e2e::{Etcd, Operator, eventually, merged};
use serde_json::{Value, json};

/// The testbed's images of etcd 3.2, 3.3 and 3.4 that have a shell.
pub const WITH_SHELL: &str = "quorate.test/etcd-shell";
pub const MEMBERS: [&str; 3] = ["db-4kbx7nq2wz", "db-9tfd5gm8rc", "db-hv6jl2ps4x"];

/// Starts the members of the cluster `db`, and waits until they serve.
pub async fn start(etcd: &Etcd, spec: Value) -> Result<()> {
    let ns = &etcd.namespace;
    // Its members run as root.
    ns.kubectl(&["label", "--overwrite", "namespace", &ns.name, "pod-security.kubernetes.io/enforce=baseline"]).await?;
    let stored = json!({"size": 3, "repository": WITH_SHELL, "pod": {"resources": {}, "ClusterDomain": ""}});
    let spec = merged(stored, spec);
    // Another install's claim keeps ours away.
    ns.apply("{apiVersion: coordination.k8s.io/v1, kind: Lease, metadata: {name: old}}").await?;
    etcd.apply(json!({"annotations": {MANAGED_BY_ANNOTATION: format!("{}/old", ns.name)}}), spec.clone()).await?;
    let now = format!("{:.0}", Timestamp::now());
    let available = json!({"type": "Available", "status": "True", "reason": "Cluster available",
        "lastUpdateTime": now, "lastTransitionTime": now});
    let status = json!({"phase": "Running", "conditions": [available], "size": 3, "serviceName": "db-client",
        "clientPort": 2379, "members": {"ready": MEMBERS}, "currentVersion": spec["version"], "targetVersion": ""});
    set_status(etcd, status).await?;

    let owner = json!({"apiVersion": "etcd.database.coreos.com/v1beta2", "kind": "EtcdCluster", "name": "db",
        "uid": ns.get("EtcdCluster", "db").await?["metadata"]["uid"], "controller": true});
    let labels = json!({"app": "etcd", "etcd_cluster": "db"});
    let object = |kind: &str, name: &str, rest: Value| {
        let metadata = json!({"name": name, "labels": labels, "ownerReferences": [owner]});
        merged(json!({"apiVersion": "v1", "kind": kind, "metadata": metadata}), rest)
    };
    let [client, peer] = [("client", 2379), ("peer", 2380)].map(|(name, port)| json!({"name": name, "port": port}));
    // The old operator asks for unready addresses with an annotation, which today's Kubernetes ignores.
    let headless = json!({"clusterIP": "None", "publishNotReadyAddresses": true, "ports": [client, peer]});
    let mut items = vec![
        object("Service", "db-client", json!({"spec": {"selector": labels, "ports": [client]}})),
        object("Service", "db", json!({"spec": merged(headless, json!({"selector": labels}))})),
    ];
    for member in MEMBERS {
        if let claim @ Value::Object(_) = &spec["pod"]["persistentVolumeClaimSpec"] {
            items.push(object("PersistentVolumeClaim", member, json!({"spec": claim})));
        }
        items.push(object("Pod", member, pod(&ns.name, member, &spec)));
    }
    ns.apply(&json!({"apiVersion": "v1", "kind": "List", "items": items}).to_string()).await?;
    eventually("the old members to serve", async || {
        ensure!(etcd.serving().await?.len() == MEMBERS.len(), "some are not ready");
        etcd.put("/data/old", "from before").await
    })
    .await?;
    ns.kubectl(&["patch", "service/db", "--patch", r#"{"spec": {"publishNotReadyAddresses": null}}"#]).await.map(drop)
}

pub async fn set_status(etcd: &Etcd, status: Value) -> Result<()> {
    let patch = json!({"status": status}).to_string();
    let command = ["patch", "etcdcluster/db", "--subresource=status", "--type=merge", "--patch", &patch];
    etcd.namespace.kubectl(&command).await.map(drop)
}

pub async fn hand_over(etcd: &Etcd) -> Result<()> {
    let claim = format!("{MANAGED_BY_ANNOTATION}={}", etcd.namespace.operator(Operator::Cluster).claim());
    etcd.namespace.kubectl(&["annotate", "--overwrite", "etcdcluster/db", &claim]).await.map(drop)
}

fn pod(namespace: &str, member: &str, spec: &Value) -> Value {
    let tls = &spec["TLS"]["static"];
    let scheme = if tls.is_null() { "http" } else { "https" };
    let host = |member: &str| format!("{member}.db.{namespace}.svc");
    let peers = MEMBERS.map(|peer| format!("{peer}={scheme}://{}:2380", host(peer)));
    let mut command = format!(
        "/usr/local/bin/etcd --data-dir=/var/etcd/data --name={member} --initial-advertise-peer-urls={scheme}://{0}:2380 \
         --listen-peer-urls={scheme}://0.0.0.0:2380 --listen-client-urls={scheme}://0.0.0.0:2379 \
         --advertise-client-urls={scheme}://{0}:2379 --initial-cluster={1} --initial-cluster-state=new \
         --initial-cluster-token={namespace}",
        host(member),
        peers.join(",")
    );
    let mut probe = "ETCDCTL_API=3 etcdctl endpoint status".to_owned();
    let mut mounts = vec![json!({"name": "etcd-data", "mountPath": "/var/etcd"})];
    let mut volumes = vec![match spec["pod"]["persistentVolumeClaimSpec"] {
        Value::Null => json!({"name": "etcd-data", "emptyDir": {}}),
        _ => json!({"name": "etcd-data", "persistentVolumeClaim": {"claimName": member}}),
    }];
    if !tls.is_null() {
        for (name, path, secret) in [
            ("member-peer-tls", "member/peer-tls", &tls["member"]["peerSecret"]),
            ("member-server-tls", "member/server-tls", &tls["member"]["serverSecret"]),
            ("etcd-client-tls", "operator/etcd-tls", &tls["operatorSecret"]),
        ] {
            mounts.push(json!({"name": name, "mountPath": format!("/etc/etcdtls/{path}")}));
            volumes.push(json!({"name": name, "secret": {"secretName": secret}}));
        }
        for (prefix, side) in [("peer-", "peer"), ("", "server")] {
            let files = format!("/etc/etcdtls/member/{side}-tls/{side}");
            command += &format!(
                " --{prefix}client-cert-auth=true --{prefix}trusted-ca-file={files}-ca.crt \
                 --{prefix}cert-file={files}.crt --{prefix}key-file={files}.key"
            );
        }
        let files = "/etc/etcdtls/operator/etcd-tls/etcd-client";
        probe += &format!(
            " --endpoints=https://localhost:2379 --cert={files}.crt --key={files}.key --cacert={files}-ca.crt"
        );
    }
    let exec = json!({"command": ["/bin/sh", "-ec", probe]});
    let version = spec["version"].as_str().unwrap_or_default();
    let etcd = json!({
        "name": "etcd",
        "image": format!("{WITH_SHELL}:v{version}"),
        "command": command.split(' ').collect::<Vec<_>>(),
        "ports": [{"name": "server", "containerPort": 2380}, {"name": "client", "containerPort": 2379}],
        "volumeMounts": mounts,
        "livenessProbe": {"exec": exec, "initialDelaySeconds": 10, "timeoutSeconds": 10, "periodSeconds": 60},
        "readinessProbe": {"exec": exec, "initialDelaySeconds": 1, "timeoutSeconds": 5, "periodSeconds": 5},
    });
    // For all names, because these members start together. The old operator added one after the other.
    let names = MEMBERS.map(|peer| format!("nslookup {}.cluster.local", host(peer))).join(" && ");
    let wait = ["/bin/sh", "-c", &format!("until {names}; do sleep 1; done")];
    json!({
        "metadata": {"labels": {"etcd_node": member}, "annotations": {"etcd.version": version}},
        "spec": {
            "initContainers": [{"name": "check-dns", "image": "busybox:1.28.0-glibc", "command": wait}],
            "containers": [etcd],
            "volumes": volumes,
            "restartPolicy": "Never",
            "hostname": member,
            "subdomain": "db",
            "automountServiceAccountToken": false,
        },
    })
}
