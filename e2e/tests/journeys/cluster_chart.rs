//! The chart etcd-cluster.

use std::fs;

use anyhow::Result;
use quorate_e2e::{AgeKey, Journey, Operator, Store, chosen_etcd, eventually, helm, holds, repository, stock};
use serde_json::{Value, json};

use crate::shell::Shell;

const CHART: &str = "charts/etcd-cluster";
const EVERY_VALUE: &str = "--values=e2e/every-cluster-value.yaml";

async fn render(chart: &str, values: &[&str]) -> Result<Vec<Value>> {
    Ok(serde_saphyr::from_multiple(&helm(&[&["template", "shop", chart], values].concat()).await?)?)
}

#[test]
fn each_value_reaches_an_object_that_kubernetes_takes() {
    Journey::using([]).run(async |ns| {
        let plain = render(CHART, &[]).await?;
        assert_eq!(plain.iter().map(|object| &object["spec"]).collect::<Vec<_>>(), [&json!({"size": 3, "auth": {}})]);

        let namespace = format!("--namespace={}", ns.name);
        let objects = render(CHART, &[EVERY_VALUE, &namespace]).await?;
        assert_eq!(objects, render(CHART, &[EVERY_VALUE, &namespace, "--is-upgrade"]).await?);
        let values: Value =
            serde_saphyr::from_str(&fs::read_to_string(repository().join("e2e/every-cluster-value.yaml"))?)?;
        for (kind, field, value) in [
            ("EtcdCluster", "/metadata/name", "/name"),
            ("EtcdCluster", "/spec/size", "/size"),
            ("EtcdCluster", "/spec/version", "/version"),
            ("EtcdCluster", "/spec/repository", "/repository"),
            ("EtcdCluster", "/spec/pod/persistentVolumeClaimSpec/resources/requests/storage", "/storage/size"),
            ("EtcdCluster", "/spec/pod/persistentVolumeClaimSpec/storageClassName", "/storage/className"),
            ("EtcdCluster", "/spec/pod/resources", "/resources"),
            ("EtcdCluster", "/spec/pod/priorityClassName", "/spec/pod/priorityClassName"),
            ("EtcdCluster", "/spec/auth/rootSecret", "/auth/rootSecret"),
            ("EtcdCluster", "/spec/auth/users", "/auth/users"),
            ("EtcdCluster", "/spec/TLS/auto/clientCertificates", "/tls/clientCertificates"),
            ("EtcdCluster", "/spec/TLS/auto/extraNames", "/tls/extraNames"),
            ("EtcdCluster", "/spec/allowFrom", "/allowFrom"),
            ("EtcdCluster", "/spec/recovery/recipients", "/backup/recipients"),
            ("EtcdBackup", "/spec/encryption/recipients", "/backup/recipients"),
            ("EtcdBackup", "/spec/gcs", "/backup/gcs"),
            ("EtcdBackup", "/spec/backupPolicy/schedule", "/backup/schedule"),
            ("EtcdBackup", "/spec/backupPolicy/retention/monthly", "/backup/retention/monthly"),
            ("EtcdRestore", "/spec/drill/schedule", "/drill/schedule"),
            ("EtcdRestore", "/spec/drill/expect", "/drill/expect"),
            ("EtcdRestore", "/spec/decryptionSecret", "/drill/decryptionSecret"),
            ("PodMonitor", "/metadata/labels/release", "/monitoring/labels/release"),
            ("PodMonitor", "/spec/selector/matchLabels/etcd_cluster", "/name"),
        ] {
            let object = objects.iter().find(|object| object["kind"] == kind).unwrap();
            assert_eq!(object.pointer(field), Some(values.pointer(value).unwrap()), "{kind} {field}");
        }
        // The testbed has no Prometheus operator.
        let ours: Vec<_> = objects.iter().filter(|object| object["kind"] != "PodMonitor").collect();
        let list = json!({"apiVersion": "v1", "kind": "List", "items": ours}).to_string();
        Shell::new(ns)?
            .expect("kubectl create --dry-run=server --validate=strict -f -", &list, 0, "every-drill")
            .await
            .map(drop)
    });
}

#[test]
fn a_wrong_value_is_refused_by_name() {
    Journey::using([]).run(async |_| {
        for (value, cause) in [
            ("replicaCount=3", "replicaCount"),
            ("auth.rbac.create=true", "rbac"),
            ("storage.size=lots", "storage/size"),
            ("name=a.b", "name: \"a.b\" must"),
            ("auth.enabled=false,auth.users[0].name=app", "need auth.enabled"),
            ("auth.enabled=false,tls.enabled=true,tls.clientCertificates=Optional", "would let anybody in"),
            ("tls.clientCertificates=Optional", "need tls.enabled"),
            ("spec.bootstrap.join.endpoints={old}", "lock its clients out"),
            ("backup.s3.gcpSecret=store", "gcpSecret"),
            ("backup.enabled=true", "exactly one of s3"),
            ("backup.enabled=true,backup.s3.awsSecret=store", "backup.s3.path"),
            ("drill.enabled=true", "needs backup.enabled"),
            (
                "drill.enabled=true,backup.enabled=true,backup.s3.path=a/b,backup.recipients={age1a}",
                "drill.decryptionSecret",
            ),
        ] {
            let refusal = render(CHART, &["--set", value]).await.unwrap_err().to_string();
            assert!(refusal.split_once("Error:").unwrap().1.contains(cause), "{refusal}");
        }
        Ok(())
    });
}

#[test]
fn each_alias_in_a_parent_chart_is_a_cluster_of_its_own() {
    Journey::using([]).run(async |_| {
        let folder = tempfile::tempdir()?;
        let path = folder.path().join("quorate").to_string_lossy().into_owned();
        helm(&["create", &path]).await?;
        stock("cp", &["-r", &repository().join(CHART).to_string_lossy(), &format!("{path}/charts")]).await?;
        let dependencies = ["etcd", "metaStore", "unused"]
            .map(|alias| json!({"name": "etcd-cluster", "version": "*", "alias": alias, "condition": format!("{alias}.enabled")}));
        let chart = json!({"apiVersion": "v2", "name": "quorate", "version": "1.0.0", "dependencies": dependencies});
        fs::write(format!("{path}/Chart.yaml"), chart.to_string())?;

        let objects = render(&path, &["--set=etcd.enabled=true,metaStore.size=1,unused.enabled=false,global.a=b"]).await?;
        let clusters = objects.iter().filter(|object| object["kind"] == "EtcdCluster");
        let found: Value = clusters.map(|cluster| json!([cluster["metadata"]["name"], cluster["spec"]["size"]])).collect();
        assert_eq!(found, json!([["shop-etcd", 3], ["shop-metastore", 1]]));
        Ok(())
    });
}

#[test]
fn a_release_is_backed_up_and_drilled_and_its_data_outlives_it() {
    Journey::using(Operator::ALL).run(async |ns| {
        let (shell, bucket, key) = (Shell::new(ns)?, ns.bucket(Store::S3).await?, AgeKey::new().await?);
        ns.secret("key", &[("key.txt", &key.private)]).await?;
        let values = json!({
            "size": 1, "version": chosen_etcd(),
            "auth": {"users": [{"name": "app", "permissions": [{"prefix": "/app/", "access": "ReadWrite"}]}]},
            "backup": {"enabled": true, "s3": bucket.backup_spec("shop", &[])["s3"], "recipients": [key.public]},
            "drill": {"enabled": true, "decryptionSecret": "key"},
        });
        let install = ["install", "shop", CHART, "--namespace", &ns.name, &format!("--set-json={values}")];
        let follow_the_notes = async || {
            let notes = helm(&install).await?;
            let commands: Vec<_> = notes.lines().filter(|line| line.starts_with("  kubectl")).collect();
            shell.says(&commands.join(" && "), 0, "OK").await
        };
        let as_app = async |command: &str| {
            let field = |key| {
                format!("$(kubectl -n {} get secret shop-user-app -o jsonpath={{.data.{key}}} | base64 -d)", ns.name)
            };
            let line = format!(
                "etcdctl --endpoints {} --user {}:{} {command}",
                field("endpoints"),
                field("username"),
                field("password")
            );
            eventually("the user to be served", async || shell.says(&line, 0, "").await).await
        };

        follow_the_notes().await?;
        as_app("put /app/key kept").await?;
        ns.status("EtcdRestore", "shop-drill", "a drill to pass", |status| status["drill"]["passed"] == true).await?;
        let etcd = ns.etcd("shop");
        etcd.until("its secrets to be ready for backups", |status| status["recovery"]["id"].is_string()).await?;

        helm(&["uninstall", "shop", "--namespace", &ns.name]).await?;
        eventually("the member to go", async || holds!(etcd.pods().await?.is_empty(), "it is there")).await?;
        follow_the_notes().await?;
        assert_eq!(as_app("get /app/key --print-value-only").await?, "kept\n");
        Ok(())
    });
}
