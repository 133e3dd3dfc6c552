//! The annotation that divides clusters between operators.

use anyhow::{Result, ensure};
use quorate_e2e::{Install, Journey, Namespace, Operator, condition, eventually};
use serde_json::{Value, json};

async fn annotate(ns: &Namespace, value: &str, manager: Value) -> Result<Value> {
    ns.kubectl(&["annotate", "--overwrite", "etcd/db", &format!("etcd.database.coreos.com/scope{value}")]).await?;
    eventually(&format!("scope{value} to give the cluster to {manager}"), async || {
        let status = ns.get("EtcdCluster", "db").await?["status"].take();
        ensure!(status["managedBy"] == manager, "{status:#}");
        Ok(status)
    })
    .await
}

#[test]
fn the_scope_annotation_moves_a_cluster_between_installs() {
    Journey::using([]).disturbing(Operator::Cluster).run(async |ns| {
        ns.operator(Operator::Cluster).scale(0).await?;
        let own = ns.own_operator().await?;
        let wide = Install { namespace: "default".into(), ..own.clone() };
        wide.deploy(&["--set=watch=annotated,crds.install=false"]).await?;
        let moves = async {
            let etcd = ns.cluster("db", json!({"size": 1})).await?;
            ensure!(etcd.available().await?["managedBy"] == own.claim());
            annotate(ns, "=clusterwide", json!(wide.claim())).await?;
            etcd.available().await?;
            let status = annotate(ns, "=nobody", Value::Null).await?;
            ensure!(condition(&status, "Available")["reason"] == "OutOfScope", "{status:#}");
            annotate(ns, "-", json!(own.claim())).await?;
            etcd.available().await.map(drop)
        };
        let outcome = moves.await;
        wide.uninstall().await.and(outcome)
    });
}
