//! Journeys that reinstall an operator or stop a node.

use quorate_e2e::{Journey, Operator, Store, Testbed, condition, durable, eventually, holds, kubectl, merged};
use serde_json::json;

use super::{RESTORE, back_up, check_restored};
use crate::backup::reports;

#[test]
fn the_cluster_operator_may_be_installed_after_the_restore() {
    Journey::alone().run(async |ns| {
        let bucket = ns.bucket(Store::S3).await?;
        let data = back_up(&ns.cluster("source", json!({"size": 1})).await?, &bucket, "nightly").await?;
        kubectl(&["delete", "crd/etcdclusters.etcd.database.coreos.com"]).await?;
        let (clusters, restores) = (ns.operator(Operator::Cluster), ns.operator(Operator::Restore));
        tokio::try_join!(clusters.uninstall(), restores.scale(0))?;
        restores.scale(1).await?;
        ns.put(RESTORE, "db", bucket.restore_spec("nightly", "db")).await?;
        reports(ns, RESTORE, "db", "ClusterNotFound", "\"db\"").await?;

        clusters.deploy(&[]).await?;
        ns.put("EtcdCluster", "db", json!({"size": 1, "version": quorate_e2e::chosen_etcd()})).await?;
        check_restored(&ns.etcd("db"), "db", &data).await?;
        assert_eq!(restores.holder().await?.restarts, 0);
        Ok(())
    });
}

#[test]
fn a_finished_seed_on_a_dead_node_is_made_again_and_not_committed() {
    Journey::alone().run(async |ns| {
        let (clusters, restores) = (ns.operator(Operator::Cluster), ns.operator(Operator::Restore));
        let taken = [clusters.holder().await?.node, restores.holder().await?.node];
        let node = Testbed::NODES.into_iter().find(|node| taken.iter().all(|taken| taken != node)).unwrap();
        let pod = json!({"nodeSelector": {"kubernetes.io/hostname": node}});
        let (etcd, bucket) =
            (ns.cluster("db", merged(durable(1), json!({"pod": pod}))).await?, ns.bucket(Store::S3).await?);
        let data = back_up(&etcd, &bucket, "nightly").await?;
        let before = etcd.status().await?["clusterID"].take();

        ns.put(RESTORE, "db", bucket.restore_spec("nightly", "db")).await?;
        let seed = eventually("the seed's pod", async || {
            let seed = format!("{}-seed", etcd.status().await?["restore"]["member"].as_str().unwrap_or_default());
            etcd.pod(&seed).await.map(|_| seed)
        })
        .await?;
        etcd.edit(json!({"paused": true})).await?;
        eventually("the seed to finish", async || {
            let phase = json!(etcd.pod(&seed).await?)["status"]["phase"].take();
            holds!(phase == "Succeeded" || phase == "Failed", "it is {phase}")
        })
        .await?;
        ns.testbed.stop_node(node).await?;
        eventually("Kubernetes to notice", async || {
            let found: serde_json::Value = serde_json::from_str(&kubectl(&["get", "node", node, "-ojson"]).await?)?;
            holds!(condition(&found["status"], "Ready")["status"] != "True", "the node is ready")
        })
        .await?;

        etcd.edit(json!({"paused": false})).await?;
        let status = etcd.until("the seed to fail", |status| status["restore"]["failure"].is_object()).await?;
        assert_eq!(status["restore"]["failure"]["message"], format!("the node of pod {seed} is down"));
        assert_eq!(status["clusterID"], before);
        ns.testbed.start_node(node).await?;
        check_restored(&etcd, "db", &data).await.map(drop)
    });
}
