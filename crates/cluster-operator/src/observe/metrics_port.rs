//! What only a member's metrics listener tells: the progress of one that serves no client.

use std::{
    net::{IpAddr, SocketAddr},
    time::Duration,
};

use quorate_core::http;

use crate::names::METRICS_PORT;

/// etcd's metrics take a few hundred KiB.
pub(super) const LARGEST: usize = 4 << 20;

pub(super) struct Metrics(String);

impl Metrics {
    pub async fn fetch(address: IpAddr, deadline: Duration) -> Option<Self> {
        let url = format!("http://{}/metrics", SocketAddr::new(address, METRICS_PORT));
        Self::of(http::get(&url, None, deadline, LARGEST).await.ok()?)
    }

    pub fn of(page: Vec<u8>) -> Option<Self> {
        String::from_utf8(page).ok().map(Self)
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

#[cfg(test)]
mod tests {
    use quorate_fuzz::{Allowance, fuzz_text};

    use super::*;

    #[test]
    fn a_fuzzed_page_is_read_or_passed_over() {
        let page =
            "# TYPE size gauge\nsize_total 1\nsize 2.048e+04\nid{server_id=\"old\"} 0\nid{server_id=\"8e9e\"} 1\n";
        fuzz_text(&[page], Allowance::USUAL, |text| {
            let metrics = Metrics(text.to_owned());
            (metrics.value("size"), metrics.label("id")) == (Some(20480.0), Some("8e9e"))
        });
    }
}
