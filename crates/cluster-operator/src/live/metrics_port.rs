//! What only a member's metrics listener tells: the cluster's version, and the progress of one that serves no client.

use std::{
    net::{IpAddr, SocketAddr},
    time::Duration,
};

use crate::names::METRICS_PORT;

pub(super) struct Metrics(String);

impl Metrics {
    pub async fn fetch(address: IpAddr, deadline: Duration) -> Option<Self> {
        let client = reqwest::Client::builder().no_proxy().tls_certs_only([]).timeout(deadline).build().ok()?;
        let url = format!("http://{}/metrics", SocketAddr::new(address, METRICS_PORT));
        client.get(url).send().await.ok()?.text().await.ok().map(Self)
    }

    pub fn value(&self, name: &str) -> Option<f64> {
        self.0.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(' ')?.parse().ok())
    }

    /// The one label of the series that is 1. Those that no longer hold stay, at 0.
    pub fn label(&self, name: &str) -> Option<&str> {
        let series =
            self.0.lines().filter_map(|line| line.strip_prefix(name)?.strip_prefix('{')?.strip_suffix("\"} 1"));
        series.filter_map(|label| Some(label.split_once("=\"")?.1)).max()
    }
}
