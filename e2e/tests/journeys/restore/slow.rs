//! Journeys that reinstall an operator.

use quorate_e2e::{Journey, Operator, Store, kubectl};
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
