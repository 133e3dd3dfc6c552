//! The alerts and the dashboard name etcd's own metrics, which a release of etcd may rename.

use std::{collections::BTreeSet, fs, net::TcpListener, path::Path};

use anyhow::{Result, ensure};
use etcd_client::MemberAddOptions;
use quorate_e2e::{LocalEtcd, eventually, holds, repository};

use crate::logged::on_each_etcd;

async fn serves(program: &Path, names: &BTreeSet<&str>) -> Result<()> {
    let mut etcd = LocalEtcd::start(program, None, &[]).await?;
    let url = etcd.client.member_list().await?.members()[0].client_urls()[0].clone() + "/metrics";
    // Round trips are reported only once there is a peer, even one that never answers.
    let peer = TcpListener::bind("127.0.0.1:0")?;
    etcd.client
        .member_add([format!("http://{}", peer.local_addr()?)], Some(MemberAddOptions::new().with_is_learner()))
        .await?;
    let client = reqwest::Client::builder().no_proxy().build()?;
    eventually(&format!("the metrics of {}", program.display()), async || {
        let page = client.get(&url).send().await?.text().await?;
        let served: BTreeSet<_> = page.lines().filter_map(|line| line.split(['{', ' ']).next()).collect();
        let missing: Vec<_> = names.difference(&served).collect();
        holds!(missing.is_empty(), "it lacks {missing:?}")
    })
    .await
}

#[tokio::test]
async fn real_etcd_serves_each_metric_that_the_chart_names() -> Result<()> {
    let chart = repository().join("charts/cluster-operator");
    let text = fs::read_to_string(chart.join("alerts.yaml"))? + &fs::read_to_string(chart.join("dashboard.json"))?;
    let words = text.split(|c: char| !c.is_ascii_alphanumeric() && c != '_');
    let names: BTreeSet<_> = words.filter(|word| word.starts_with("etcd_") && *word != "etcd_cluster").collect();
    ensure!(names.contains("etcd_network_peer_round_trip_time_seconds_bucket"), "{names:?}");
    on_each_etcd(async |program| serves(program, &names).await).await
}
