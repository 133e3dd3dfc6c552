//! `kubectl quorate report`.

use anyhow::ensure;
use quorate_e2e::{ETCD_3_4, Journey, Operator, chosen_etcd, durable, eventually, merged};
use serde_json::json;

use crate::shell::Shell;

#[test]
fn a_report_has_objects_events_logs_and_metrics_and_no_planted_secret() {
    Journey::using([Operator::Cluster]).run(async |ns| {
        let (shell, etcd) = (Shell::new(ns)?, ns.etcd("db"));
        ns.secret("root", &[("password", "planted-root")]).await?;
        ns.secret("other", &[("token", "planted-by-reference"), ("file", "[default]\nkey = planted-in-a-flag\n")]).await?;
        let sidecar = json!({
            "name": "helper", "image": format!("quay.io/coreos/etcd:v{}", chosen_etcd()),
            "command": ["etcd", "--name=planted-in-a-sidecar", "--data-dir=/dev/shm/data"],
            "args": ["--listen-peer-urls=http://127.0.0.1:1380", "--listen-client-urls=http://127.0.0.1:1379", "--advertise-client-urls=http://127.0.0.1:1379"],
            "securityContext": {"allowPrivilegeEscalation": false, "capabilities": {"drop": ["ALL"]}},
        });
        let pod = json!({
            "annotations": {"example.com/token": "planted-on-a-pod"},
            "sidecars": [sidecar],
            "etcdEnv": [
                {"name": "ETCD_LITERAL", "value": "planted-in-a-variable"},
                {"name": "ETCD_TOKEN", "valueFrom": {"secretKeyRef": {"name": "other", "key": "token"}}},
            ],
        });
        // From 3.5 on, etcd logs this flag's value as it starts.
        let flags = json!({"extraArgs": ["--cors=http://planted-in-a-flag:80"]});
        let spec = merged(durable(1), json!({"auth": {"rootSecret": "root"}, "pod": pod, "etcd": flags}));
        etcd.apply(json!({"annotations": {"example.com/note": "planted-on-the-cluster"}}), spec).await?;
        etcd.says("Ready", "Settled", "").await?;
        let member = etcd.members().await?.remove(0).name;
        let log = ns.kubectl(&["logs", &member, "--container=etcd"]).await?;
        ensure!(log.contains("planted-in-a-variable") && log.contains("planted-by-reference"), "{log}");
        ensure!(log.contains("planted-in-a-flag") || chosen_etcd() == ETCD_3_4, "{log}");

        shell.says("$Q report typo", 1, "no EtcdCluster \"typo\"").await?;
        shell.says("$Q report db --file all.tgz && tar -xf all.tgz && stat -c %a all.tgz", 0, "600").await?;
        shell.says("$Q report db --file all.tgz", 1, "cannot write all.tgz").await?;
        for (file, words) in [
            (format!("{}/etcdclusters.yaml", ns.name), "Settled"),
            (format!("{}/persistentvolumeclaims.yaml", ns.name), &member),
            (format!("{}/events.yaml", ns.name), "Scheduled"),
            (format!("{}/logs/{member}.etcd.log", ns.name), "ready to serve client requests"),
            (format!("{}/metrics/{member}.txt", ns.name), "etcd_server_has_leader 1"),
            ("quorate-system/logs/quorate-cluster-operator-*".to_owned(), &ns.name),
            ("quorate-system/metrics/quorate-cluster-operator-*".to_owned(), "quorate_cluster_available{"),
        ] {
            shell.says(&format!("grep -F '{words}' quorate-report/{file}"), 0, "").await?;
        }
        // The second is the first in base64.
        shell.says("grep -r -e planted -e cGxhbnRlZ -e 'PRIVATE KEY' quorate-report", 1, "").await?;

        // Kubernetes' role view cannot read Secrets.
        ns.kubectl(&["create", "rolebinding", "ann", "--clusterrole=view", "--user=ann"]).await?;
        eventually("the role", async || shell.says("$Q --as ann report db --file few.tgz", 0, "logs are left out").await).await?;
        shell.says("tar -tf few.tgz | grep /logs/", 1, "").await?;
        shell.says("tar -xOf few.tgz | grep -e planted-on -e planted-in-a-variable -e planted-in-a-sidecar", 1, "").await.map(drop)
    });
}
