//! The operators' metrics, and the charts' alerts and dashboard on a real Prometheus.

mod prometheus;
mod slow;

use quorate_e2e::{Journey, Operator, eventually, holds};
use serde_json::json;

#[test]
fn a_clusters_series_say_when_they_are_out_of_date_and_go_with_it() {
    Journey::using([Operator::Cluster]).run(async |ns| {
        let holder = ns.operator(Operator::Cluster).holder().await?;
        let reads = async |metric: &str, expected: f64| {
            let series = format!(r#"quorate_{metric}{{namespace="{}",name="db"}}"#, ns.name);
            eventually(&format!("{series} to be {expected}"), async || {
                let found = holder.metric(&series).await?;
                holds!(found == expected, "it is {found}")
            })
            .await
        };
        ns.put("EtcdCluster", "db", json!({"size": 3, "paused": true})).await?;
        reads("cluster_paused", 1.0).await?;
        reads("cluster_creating", 1.0).await?;
        reads("reconcile_failing", 0.0).await?;

        let unreadable = json!({"status": {"settings": [{"hash": "a", "value": {"version": 3}}]}});
        let patch = format!("--patch={unreadable}");
        ns.kubectl(&["patch", "etcdcluster/db", "--subresource=status", "--type=merge", &patch]).await?;
        reads("reconcile_failing", 1.0).await?;

        ns.kubectl(&["delete", "etcdcluster/db"]).await?;
        eventually("its series to go", async || {
            let left: Vec<_> = holder
                .get("/metrics")
                .await?
                .lines()
                .filter(|line| line.contains(&ns.name))
                .map(str::to_owned)
                .collect();
            holds!(left.is_empty(), "{left:?}")
        })
        .await
    });
}
