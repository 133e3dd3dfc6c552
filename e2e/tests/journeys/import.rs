//! `kubectl quorate import`: its commands are run as they are printed.

use anyhow::{Context, Result};
use quorate_e2e::{Journey, Namespace, Operator, chosen_etcd, eventually};
use serde_json::{Value, json};

use crate::shell::Shell;

/// One member, made by hand: its selectors match our pods too. The Secret `old-tls` is at `/tls`, if there is one.
async fn source(ns: &Namespace, scheme: &str, flags: &[&str]) -> Result<()> {
    let (labels, host) = (json!({"app": "etcd"}), format!("old-0.old-peers.{}.svc", ns.name));
    let urls = [
        format!("--listen-client-urls={scheme}://0.0.0.0:2379"),
        format!("--advertise-client-urls={scheme}://{host}:2379"),
    ];
    let flags = flags.iter().map(|flag| flag.replace("HOST", &host));
    let container = json!({
        "name": "etcd", "image": format!("quay.io/coreos/etcd:v{}", chosen_etcd()),
        "command": ["etcd", "--name=old-0", "--data-dir=/data/etcd", "--quota-backend-bytes=104857600"],
        "args": urls.into_iter().chain(flags).collect::<Vec<_>>(),
        "ports": [{"name": "grpc", "containerPort": 2379}],
        "volumeMounts": [{"name": "data", "mountPath": "/data"}, {"name": "tls", "mountPath": "/tls"}],
        "securityContext": {"allowPrivilegeEscalation": false, "capabilities": {"drop": ["ALL"]}},
    });
    let volumes = json!([{"name": "data", "emptyDir": {}}, {"name": "tls", "secret": {"secretName": "old-tls", "optional": true}}]);
    let pod = json!({"securityContext": ns.security_context(), "containers": [container], "volumes": volumes});
    let object = |version, kind, name, spec| json!({"apiVersion": version, "kind": kind, "metadata": {"name": name}, "spec": spec});
    let (selector, template) = (json!({"matchLabels": labels}), json!({"metadata": {"labels": labels}, "spec": pod}));
    let items = [
        object("v1", "Service", "old", json!({"selector": labels, "ports": [{"port": 2379, "targetPort": "grpc"}]})),
        object(
            "v1",
            "Service",
            "old-peers",
            json!({"selector": labels, "clusterIP": "None", "publishNotReadyAddresses": true}),
        ),
        object("policy/v1", "PodDisruptionBudget", "old", json!({"selector": selector, "minAvailable": 1})),
        object(
            "apps/v1",
            "StatefulSet",
            "old",
            json!({"serviceName": "old-peers", "selector": selector, "template": template}),
        ),
    ];
    ns.apply(&json!({"apiVersion": "v1", "kind": "List", "items": items}).to_string()).await
}

/// Runs etcdctl against the source's Service, and then against its pod's name.
async fn ask(shell: &Shell<'_>, ns: &Namespace, scheme: &str, command: &str, answer: &str) -> Result<()> {
    for host in ["old", "old-0.old-peers"] {
        let line = format!("etcdctl --endpoints {scheme}://{host}.{}.svc:2379 {command}", ns.name);
        eventually("etcd to answer", async || shell.says(&line, 0, answer).await).await?;
    }
    Ok(())
}

async fn follow(shell: &Shell<'_>, plan: &Value, fill_in: impl Fn(&str) -> String) -> Result<()> {
    for step in ["hazards", "steps"].iter().filter_map(|list| plan[list].as_array()).flatten() {
        let commands: Vec<String> = serde_json::from_value(step["commands"].clone())?;
        shell
            .says(&format!("set -e\n{}", fill_in(&commands.join("\n"))), 0, "")
            .await
            .with_context(|| step["text"].to_string())?;
    }
    Ok(())
}

#[test]
fn a_statefulset_with_auth_moves_in_and_keeps_its_names() {
    Journey::using([Operator::Cluster]).run(async |ns| {
        let shell = Shell::new(ns)?;
        let peers = [
            "--listen-peer-urls=http://0.0.0.0:2380",
            "--initial-advertise-peer-urls=http://HOST:2380",
            "--initial-cluster=old-0=http://HOST:2380",
        ];
        source(ns, "http", &peers).await?;
        ask(&shell, ns, "http", "put key kept", "OK").await?;
        let etcdctl = format!("etcdctl --endpoints old.{}.svc:2379", ns.name);
        shell
            .says(
                &format!("{etcdctl} user add root:horse && {etcdctl} auth enable && echo horse >root-password"),
                0,
                "",
            )
            .await?;

        shell.says("$Q import typo", 1, "no StatefulSet \"typo\"").await?;
        shell.says("$Q import old --name old", 2, "Service old").await?;
        // It may only read, and no Secret.
        ns.kubectl(&["create", "rolebinding", "ann", "--clusterrole=view", "--user=ann"]).await?;
        eventually("the role", async || shell.says("$Q --as ann import old", 0, "again with --auth").await).await?;

        let plan = shell.json("$Q import old -o json").await?;
        assert_eq!([&plan["way"], &plan["cluster"]["spec"]["etcd"]["quota"]], ["Join", "100Mi"]);
        follow(&shell, &plan, str::to_owned).await?;
        assert!(
            ns.pods("statefulset.kubernetes.io/pod-name")
                .await?
                .iter()
                .all(|pod| pod.metadata.deletion_timestamp.is_some())
        );
        ask(&shell, ns, "http", "--user root:horse get key", "kept").await
    });
}

mod slow {
    use quorate_e2e::Store;

    use super::*;

    #[test]
    fn a_statefulset_with_tls_moves_in_with_certificates_from_its_ca() {
        Journey::using([Operator::Cluster]).run(async |ns| {
            let (shell, name, domain) = (Shell::new(ns)?, &ns.name, &ns.testbed.domain);
            let request = "openssl req -x509 -newkey rsa:2048 -noenc";
            let names = format!("DNS:old.{name}.svc,DNS:*.old-peers.{name}.svc,DNS:*.old-peers.{name}.svc.{domain}");
            let issue = format!(
                "{request} -subj /CN=ca -keyout ca.key -out ca.crt && cp ca.crt peer-ca.crt && cp ca.key peer-ca.key &&
                {request} -subj /CN=old -CA ca.crt -CAkey ca.key -keyout tls.key -out tls.crt -addext 'subjectAltName={names}' &&
                kubectl -n {name} create secret generic old-tls --from-file tls.crt --from-file tls.key --from-file ca.crt"
            );
            shell.says(&issue, 0, "created").await?;
            let flags = "--listen-peer-urls=https://0.0.0.0:2380 --initial-advertise-peer-urls=https://HOST:2380 \
                --initial-cluster=old-0=https://HOST:2380 --cert-file=/tls/tls.crt --key-file=/tls/tls.key --trusted-ca-file=/tls/ca.crt \
                --peer-cert-file=/tls/tls.crt --peer-key-file=/tls/tls.key --peer-trusted-ca-file=/tls/ca.crt";
            source(ns, "https", &flags.split(' ').collect::<Vec<_>>()).await?;
            let files = "--cacert ca.crt --cert tls.crt --key tls.key";
            ask(&shell, ns, "https", &format!("{files} put key kept"), "OK").await?;

            follow(&shell, &shell.json("$Q import old -o json").await?, str::to_owned).await?;
            ask(&shell, ns, "https", &format!("{files} get key"), "kept").await
        });
    }

    #[test]
    fn one_that_no_peer_can_reach_moves_by_a_backup() {
        Journey::using(Operator::ALL).run(async |ns| {
            let (shell, bucket) = (Shell::new(ns)?, ns.bucket(Store::S3).await?);
            source(ns, "http", &[]).await?;
            ask(&shell, ns, "http", "put key kept", "OK").await?;

            let plan = shell.json("$Q import old -o json").await?;
            assert_eq!(plan["way"], "Restore");
            let store = format!("{}\n    endpoint: {}\n    forcePathStyle: true", bucket.secret, bucket.endpoint);
            follow(&shell, &plan, |commands| commands.replace("BUCKET", &bucket.name).replace("STORE_SECRET", &store))
                .await?;
            ns.kubectl(&["wait", "--for=delete", "pod/old-0", "--timeout=3m"]).await?;
            ask(&shell, ns, "http", "get key", "kept").await
        });
    }
}
