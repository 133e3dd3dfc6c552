//! The testbed does what the other journeys take for granted. A fault that did nothing would let them all pass.

use std::time::Duration;

use anyhow::{Result, ensure};
use k8s_openapi::api::core::v1::{PersistentVolume, PersistentVolumeClaim, Pod};
use kube::{Api, api::PostParams};
use object_store::ObjectStoreExt;
use quorate_e2e::{
    Authority, ETCD_3_4, ETCD_OLDER_PATCH, Etcd, Journey, Namespace, Operator, Store, chosen_etcd, eventually, kubectl,
    merged,
};
use serde_json::{Value, json};
use tokio::{net::lookup_host, time::timeout};

/// One etcd that no operator manages, named and labelled like a member of the cluster `name`.
async fn lone_etcd(ns: &Namespace, name: &str, version: &str, class: &str) -> Result<Etcd> {
    let authority = Authority::new()?;
    authority.secrets(ns, name).await?;
    let listen = if ns.testbed.hub.is_ipv6() { "[::]" } else { "0.0.0.0" };
    ns.apply(&format!(
        r#"
apiVersion: v1
kind: Service
metadata: {{name: {name}-client}}
spec: {{selector: {{etcd_cluster: {name}}}, ports: [{{port: 2379}}]}}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {{name: {name}}}
spec: {{storageClassName: {class}, accessModes: [ReadWriteOnce], resources: {{requests: {{storage: 1Gi}}}}}}
---
apiVersion: v1
kind: Pod
metadata: {{name: {name}, labels: {{app: etcd, etcd_cluster: {name}}}}}
spec:
  securityContext: {{runAsNonRoot: true, runAsUser: 1000, seccompProfile: {{type: RuntimeDefault}}}}
  volumes:
    - {{name: data, persistentVolumeClaim: {{claimName: {name}}}}}
    - {{name: tls, secret: {{secretName: {name}-server-tls}}}}
  containers:
    - name: etcd
      image: quay.io/coreos/etcd:v{version}
      command:
        - etcd
        - --data-dir=/var/etcd/data
        - --listen-client-urls=https://{listen}:2379
        - --advertise-client-urls=https://localhost:2379
        - --cert-file=/tls/server.crt
        - --key-file=/tls/server.key
        - --trusted-ca-file=/tls/server-ca.crt
      securityContext: {{allowPrivilegeEscalation: false, capabilities: {{drop: [ALL]}}}}
      volumeMounts: [{{name: data, mountPath: /var/etcd}}, {{name: tls, mountPath: /tls}}]
"#
    ))
    .await?;
    let etcd = Etcd { tls: Some(authority.issue("test", &[])?), ..ns.etcd(name) };
    eventually("a write through the Service", async || etcd.put("key", "value").await).await?;
    Ok(etcd)
}

#[test]
fn a_standard_volume_fills_grows_and_goes_with_its_claim() {
    Journey::using([]).run(async |ns| {
        let etcd = lone_etcd(ns, "db", ETCD_3_4, "standard").await?;
        let tls =
            ["--cacert=/secret/etcd-client-ca.crt", "--cert=/secret/etcd-client.crt", "--key=/secret/etcd-client.key"];
        let url = etcd.url();
        let read = [&["etcdctl", "--endpoints", &url, "--command-timeout=60s", "get", "key"], &tls[..]].concat();
        assert_eq!(ns.run_pod(&read, Some("db-client-tls")).await?, "key\nvalue\n");
        let directory = ns.claim_directory("db").await?;
        assert!(directory.join("data/member/snap/db").exists());

        ns.fill_volume("db").await?;
        let write = || std::fs::write(directory.join("more"), vec![1; 1 << 20]);
        assert_eq!(write().unwrap_err().kind(), std::io::ErrorKind::StorageFull);
        ns.kubectl(&["patch", "pvc/db", "--patch", r#"{"spec": {"resources": {"requests": {"storage": "2Gi"}}}}"#])
            .await?;
        ns.kubectl(&["wait", "pvc/db", "--for=jsonpath={.status.capacity.storage}=2Gi", "--timeout=3m"]).await?;
        write()?;

        ns.kubectl(&["delete", "pod/db", "pvc/db"]).await?;
        eventually("the data to go", async || {
            ensure!(!directory.exists(), "{directory:?} is there");
            Ok(())
        })
        .await
    });
}

#[test]
fn a_local_volume_is_tied_to_its_node_and_cannot_grow() {
    Journey::using([]).run(async |ns| {
        let etcd = lone_etcd(ns, "db", ETCD_OLDER_PATCH, "local").await?;
        let claim = ns.api::<PersistentVolumeClaim>().get("db").await?;
        let name = claim.spec.and_then(|spec| spec.volume_name).unwrap();
        let volume = json!(Api::<PersistentVolume>::all(ns.testbed.client.clone()).get(&name).await?);
        let nodes =
            &volume["spec"]["nodeAffinity"]["required"]["nodeSelectorTerms"][0]["matchExpressions"][0]["values"];
        assert_eq!(nodes, &json!([etcd.members().await?[0].node]));

        let grow = ["patch", "pvc/db", "--patch", r#"{"spec": {"resources": {"requests": {"storage": "2Gi"}}}}"#];
        let refusal = ns.kubectl(&grow).await.unwrap_err().to_string();
        assert!(refusal.contains("must support resize"), "{refusal}");
        Ok(())
    });
}

#[test]
fn both_stores_keep_objects() {
    Journey::using([]).run(async |ns| {
        for store in [Store::S3, Store::Azure] {
            let bucket = ns.bucket(store).await?;
            bucket.write("a/b", "content").await?;
            assert_eq!(bucket.keys().await?, ["a/b"]);
            assert_eq!(bucket.read("a/b").await?, "content");
            if store == Store::S3 {
                bucket.objects.delete(&"a/b".into()).await?;
                assert_eq!(bucket.delete_markers().await?, 1);
            }
            bucket.empty().await?;
        }
        Ok(())
    });
}

#[test]
fn a_namespace_refuses_small_containers_high_ratios_and_other_users() {
    Journey::using([]).with_user_range().run(async |ns| {
        let create = async |context: Value, resources: Value| {
            let pod = json!({"metadata": {"name": "trial"}, "spec": {
                "securityContext": merged(ns.security_context(), context),
                "containers": [{
                    "name": "a", "image": "a", "resources": resources,
                    "securityContext": {"allowPrivilegeEscalation": false, "capabilities": {"drop": ["ALL"]}},
                }],
            }});
            let dry_run = PostParams { dry_run: true, ..Default::default() };
            anyhow::Ok(json!(ns.api::<Pod>().create(&dry_run, &serde_json::from_value(pod)?).await?))
        };
        let admitted = create(json!({"runAsUser": null}), json!({})).await?;
        assert_eq!(admitted["spec"]["securityContext"]["runAsUser"], ns.user);
        for (context, resources, words) in [
            (json!({}), json!({"limits": {"memory": "16Mi"}}), "minimum memory"),
            (json!({}), json!({"requests": {"memory": "32Mi"}}), "ratio"),
            (json!({}), json!({"requests": {"cpu": "101"}}), "exceeded quota"),
            (json!({"runAsUser": 1000}), json!({}), "runAsUser must be"),
            (json!({"fsGroup": 1000}), json!({}), "fsGroup must be"),
        ] {
            let refusal = create(context, resources).await.unwrap_err().to_string();
            assert!(refusal.contains(words), "{refusal}");
        }
        Ok(())
    });
}

#[test]
fn one_node_has_no_zone() {
    Journey::using([]).run(async |_| {
        assert_eq!(kubectl(&["get", "nodes", "-l", "!topology.kubernetes.io/zone", "-o", "name"]).await?, "node/n3\n");
        Ok(())
    });
}

#[test]
fn a_backup_reaches_a_store_that_only_the_proxy_can() {
    Journey::using([Operator::Cluster, Operator::Backup]).with_user_range().run(async |ns| {
        let (etcd, bucket) = tokio::try_join!(ns.cluster("db", json!({"size": 1})), ns.bucket(Store::S3))?;
        let spec = bucket.clone().behind_proxy().backup_spec("copy", &[etcd.url()]);
        assert!(lookup_host(spec["s3"]["endpoint"].as_str().unwrap().trim_start_matches("http://")).await.is_err());
        ns.put("EtcdBackup", "copy", spec).await?;
        ns.succeeded("EtcdBackup", "copy").await?;
        assert!(!bucket.read("copy").await?.is_empty());
        Ok(())
    });
}

#[test]
fn the_standing_checks_notice_a_lost_write() {
    Journey::using([]).run(async |ns| {
        let etcd = lone_etcd(ns, "db", chosen_etcd(), "standard").await?;
        let written = etcd.writer().await?.stop().await?;
        etcd.check(&written).await?;
        etcd.client().await?.delete(written.keys().next().unwrap().0, None).await?;
        let complaint = etcd.check(&written).await.unwrap_err().to_string();
        assert!(complaint.contains("lost"), "{complaint}");
        Ok(())
    });
}

mod slow {
    use super::*;

    #[test]
    fn each_fault_bites_and_heals() {
        Journey::alone().run(async |ns| {
            let testbed = &ns.testbed;
            let etcd = lone_etcd(ns, "db", chosen_etcd(), "standard").await?;
            let writer = etcd.writer().await?;
            let member = etcd.members().await?.remove(0);
            let answers = async || anyhow::Ok(etcd.connect(&member).await?.status().await.is_ok());
            let restarted = async |count: i32| {
                let restarts = format!("--for=jsonpath={{.status.containerStatuses[0].restartCount}}={count}");
                ns.kubectl(&["wait", "pod/db", &restarts, "--timeout=3m"]).await?;
                writer.progress().await
            };

            let service = format!("db-client.{}.svc:2379", ns.name);
            testbed.stop_dns().await?;
            assert!(lookup_host(&service).await.is_err());
            testbed.start_dns().await?;
            assert_eq!(lookup_host(&service).await?.count(), 1);

            testbed.freeze_api().await?;
            assert!(timeout(Duration::from_secs(2), ns.secret("frozen", &[])).await.is_err());
            writer.progress().await?;
            testbed.thaw_api().await?;

            testbed.cut_node(&member.node).await?;
            assert!(!answers().await?);
            testbed.heal_node(&member.node).await?;
            restarted(0).await?;

            testbed.signal(&etcd.pods().await?[0], "SIGKILL").await?;
            restarted(1).await?;

            testbed.stop_node(&member.node).await?;
            assert!(!answers().await?);
            testbed.start_node(&member.node).await?;
            restarted(2).await?;

            etcd.check(&writer.stop().await?).await
        });
    }
}
