//! The operator among others that write to the API, and behind a network that loses its watches.

use std::time::Duration;

use anyhow::{Result, ensure};
use jiff::Timestamp;
use quorate_e2e::{Install, Namespace, Operator, durable, eventually, holds, merged, throughout};
use serde_json::json;

use super::{A_WHILE, journey};

#[test]
fn edits_and_new_clusters_are_seen_though_the_watches_are_swallowed() {
    journey(async |ns| {
        let (own, etcd, later) = (ns.own_operator().await?, ns.etcd("db"), ns.etcd("later"));
        etcd.apply_for(&own, durable(1)).await?;
        etcd.settled().await?;
        let writer = etcd.writer().await?;
        let holder = own.holder().await?;
        let filter = ns.testbed.filter(&holder);
        eventually("the watches to show", async || {
            // Only a watch that has had an event can be told from other connections.
            let touch = format!("touched={}", Timestamp::now().as_millisecond());
            ns.kubectl(&["annotate", "--overwrite", "etcdclusters,pods", "--all", &touch]).await?;
            holds!(filter.swallow_watches().await? >= 3, "there are too few")
        })
        .await?;

        later.apply_for(&own, durable(1)).await?;
        etcd.change(json!({"size": 2})).await?;
        later.settled().await?;
        assert_eq!(own.holder().await?.restarts, holder.restarts);
        etcd.finish(writer).await
    });
}

async fn reapply(ns: &Namespace, span: Duration) -> Result<()> {
    let etcd = ns.etcd("db");
    let tracking = json!({
        "labels": {"app.kubernetes.io/instance": "tracked"},
        "annotations": {"argocd.argoproj.io/tracking-id": "tracked"},
    });
    etcd.apply(tracking.clone(), durable(3)).await?;
    etcd.settled().await?;
    let written = etcd.writer().await?.stop().await?;
    etcd.idle().await?;

    let (since, pods) = (Timestamp::now(), etcd.incarnations().await?);
    throughout(span, "no writes", async || {
        etcd.apply(tracking.clone(), durable(3)).await?;
        let writes = ns.writes_since(since).await?;
        ensure!(writes.is_empty(), "{writes:#?}");
        // Paces the applies as a sync loop would.
        tokio::time::sleep(span / 20).await;
        Ok(())
    })
    .await?;
    assert_eq!(etcd.incarnations().await?, pods);
    assert_eq!(ns.get("EtcdCluster", "db").await?["metadata"]["generation"], 1);
    assert!(ns.writes_since(ns.created).await?.iter().all(|write| write.resource != "etcdclusters"));
    let children = ns.kubectl(&["get", "pods,pvc,services,configmaps,pdb", "--output=json"]).await?;
    assert!(children.contains("db-client") && !children.contains("\"tracked\""), "{children}");
    etcd.check(&written).await
}

#[test]
fn a_settled_cluster_that_is_applied_again_causes_no_write() {
    journey(async |ns| reapply(ns, A_WHILE * 2).await);
}

#[test]
fn one_of_two_installs_manages_a_cluster_until_it_is_handed_over() {
    journey(async |ns| {
        let etcd = ns.cluster("db", durable(1)).await?;
        let (writer, pods) = (etcd.writer().await?, etcd.incarnations().await?);
        let (shared, own) = (ns.operator(Operator::Cluster), ns.own_operator().await?);
        let account = |install: &Install| format!("{}:{}", install.namespace, install.name());
        let check_abstains = async |install: &Install, since| {
            let mut writes = ns.writes_since(since).await?;
            writes.retain(|write| {
                write.account == account(install) && !["leases", "events"].contains(&write.resource.as_str())
            });
            holds!(writes.is_empty(), "{writes:#?}")
        };
        eventually("the newcomer's event", async || {
            let events = ns.kubectl(&["events", "--for=etcdcluster/db"]).await?;
            holds!(events.contains(&format!("managed-by={}", own.claim())), "{events}")
        })
        .await?;
        assert_eq!(etcd.status().await?["managedBy"], shared.claim());
        check_abstains(&own, ns.created).await?;

        let annotation = format!("etcd.database.coreos.com/managed-by={}", own.claim());
        ns.kubectl(&["annotate", "etcdcluster/db", &annotation]).await?;
        etcd.until("the hand-over", |status| status["managedBy"] == own.claim()).await?;
        assert_eq!(etcd.incarnations().await?, pods);
        let since = Timestamp::now();
        etcd.change(json!({"size": 2})).await?;
        check_abstains(&shared, since).await?;
        etcd.finish(writer).await
    });
}

mod slow {
    use super::*;

    #[test]
    fn an_orphaned_cluster_is_taken_back_without_a_restart() {
        journey(async |ns| {
            let (etcd, spec) = (ns.auto_tls_etcd("db"), merged(durable(1), json!({"TLS": {"auto": {}}})));
            etcd.apply(json!({}), spec.clone()).await?;
            etcd.settled().await?;
            let (writer, pods) = (etcd.writer().await?, etcd.incarnations().await?);
            ns.kubectl(&["delete", "etcdcluster/db", "--cascade=orphan"]).await?;
            etcd.apply(json!({}), spec).await?;
            etcd.finish(writer).await?;
            assert_eq!(etcd.incarnations().await?, pods);
            Ok(())
        });
    }

    #[test]
    fn ten_minutes_of_applying_cause_no_write() {
        journey(async |ns| reapply(ns, Duration::from_mins(10)).await);
    }
}
