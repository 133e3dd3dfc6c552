use std::time::Duration;

use anyhow::{Context, Result, ensure};
use k8s_openapi::api::core::v1::ConfigMap;
use quorate_e2e::{Install, Journey, Link, Namespace, Operator, Store, durable, eventually, holds, merged, throughout};
use serde_json::{Value, json};

use super::prometheus::Prometheus;
use crate::backup::spec_for_cluster;

/// The charts' own rules, with waits of seconds.
async fn install(ns: &Namespace, operator: Operator) -> Result<Install> {
    let overrides = |alerts| json!({"alerts": {"overrides": alerts}});
    let own = match operator {
        Operator::Cluster => merged(
            overrides(json!({"QuorateClusterQuorumLost": {"for": "3s"}})),
            json!({"dashboard": {"enabled": true}}),
        ),
        Operator::Backup => overrides(json!({
            "QuorateBackupFailing": {"for": "3s"},
            "QuorateBackupOverdue": {"for": "3s", "threshold": 10},
            "QuorateChangeLogBehind": {"for": "3s", "threshold": 10},
        })),
        Operator::Restore => json!({}),
    };
    let monitoring = merged(json!({"scrapeAnnotations": true, "alerts": {"enabled": true, "kind": "ConfigMap"}}), own);
    ns.own(operator, &[&format!("--set-json=monitoring={monitoring}")]).await
}

async fn dashboard_queries(ns: &Namespace) -> Result<Vec<String>> {
    let files = ns.api::<ConfigMap>().get("quorate-cluster-operator-dashboard").await?.data.unwrap_or_default();
    let dashboard: Value = serde_json::from_str(files.get("quorate.json").context("no dashboard")?)?;
    let list = |value: &Value| value.as_array().cloned().unwrap_or_default();
    let targets = list(&dashboard["panels"]).into_iter().flat_map(|panel| list(&panel["targets"]));
    let mut queries: Vec<_> = targets.filter_map(|target| Some(target["expr"].as_str()?.to_owned())).collect();
    ensure!(!queries.is_empty(), "the dashboard has no query");
    let variable = dashboard["templating"]["list"][1]["query"].as_str().context("no variable")?;
    queries.push(variable.replace("label_values(", "").replace(", namespace)", r#"{namespace="$namespace"}"#));
    Ok(queries.iter().map(|query| query.replace("$namespace", &ns.name).replace("$__rate_interval", "1m")).collect())
}

#[test]
fn alerts_fire_and_clear_and_the_dashboard_has_data() {
    Journey::using([]).run(async |ns| {
        let [clusters, backups, restores] = Operator::ALL.map(|operator| install(ns, operator));
        let (clusters, backups, restores) = tokio::try_join!(clusters, backups, restores)?;
        let prometheus = Prometheus::start(ns).await?;
        let etcd = ns.auto_tls_etcd("db");
        etcd.apply_for(&clusters, merged(durable(3), json!({"TLS": {"auto": {}}}))).await?;
        etcd.settled().await?;
        etcd.put("/key", "first").await?;

        let link = Link::open(&ns.testbed, 100 << 20).await?;
        let spec = spec_for_cluster("db", &link.to(&ns.bucket(Store::S3).await?), "db");
        let policy = json!({"backupIntervalInSecond": 15, "timeoutInSecond": 10, "continuous": true});
        let spec = merged(spec, json!({"backupPolicy": policy}));
        ns.put_for(&backups, "often", spec).await?;
        ns.succeeded("EtcdBackup", "often").await?;
        let source = json!({"etcdBackup": {"name": "often"}});
        ns.put_for(&restores, "drill", merged(source.clone(), json!({"drill": {"schedule": "@yearly"}}))).await?;
        prometheus.until("quorate_drill_keys == 1").await?;
        prometheus.fires(&[]).await?;

        // The store.
        link.set_speed(0);
        etcd.put("/key", "second").await?;
        prometheus
            .fires(&["QuorateBackupFailing often", "QuorateBackupOverdue often", "QuorateChangeLogBehind often"])
            .await?;
        let overdue = prometheus.firing().await?.remove(1);
        let goes_on = async || {
            let firing = prometheus.firing().await?;
            holds!(firing.contains(&overdue), "these fire: {firing:?}")
        };
        backups.scale(0).await?;
        prometheus.until("absent(quorate_backup_due_timestamp_seconds)").await?;
        throughout(Duration::from_secs(3), "the alert to outlast its operator", &goes_on).await?;
        backups.scale(1).await?;
        prometheus.until("quorate_backup_due_timestamp_seconds").await?;
        throughout(Duration::from_secs(3), "the alert to go on", &goes_on).await?;
        link.set_speed(100 << 20);
        prometheus.fires(&[]).await?;

        // Quorum.
        let members = etcd.members().await?;
        for member in &members[1..] {
            etcd.signal(&member.name, "SIGSTOP").await?;
        }
        prometheus.until(r#"ALERTS{alertname="QuorateClusterQuorumLost", alertstate="firing", name="db"}"#).await?;
        prometheus.until(r#"etcd_operator_cluster_reconcile_failed{Reason="QuorumLost"} > 0"#).await?;
        for member in &members[1..] {
            etcd.signal(&member.name, "SIGCONT").await?;
        }
        prometheus.fires(&[]).await?;

        ns.put_for(&restores, "back", merged(source, json!({"etcdCluster": {"name": "db"}}))).await?;
        prometheus.until("quorate_restore_duration_seconds > 0").await?;
        etcd.settled().await?;
        for query in dashboard_queries(ns).await? {
            prometheus.until(&query).await?;
        }

        ns.kubectl(&["delete", "etcdrestores,etcdbackups,etcdclusters", "--all"]).await?;
        eventually("the objects' series to go, the recorded ones too", async || {
            let left = prometheus.query(r#"{__name__=~".*quorate.*", name!=""} or {ClusterName!=""}"#).await?;
            holds!(left.is_empty(), "{left:?}")
        })
        .await
    });
}
