//! Debian's Prometheus, in the hub, set up as docs/monitoring.md says.

use std::{fs, net::Ipv4Addr, path::Path, process::Stdio, time::Duration};

use anyhow::{Context, Result, ensure};
use k8s_openapi::api::core::v1::ConfigMap;
use kube::api::ListParams;
use quorate_e2e::{Namespace, eventually, holds, repository};
use quorate_net::testing::reserve;
use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::process::{Child, Command};

/// It is killed, and its data deleted, when this is dropped.
pub struct Prometheus {
    url: String,
    client: reqwest::Client,
    _process: Child,
    _folder: TempDir,
}

impl Prometheus {
    /// Scrapes one namespace each second, and runs the rules that charts have installed there.
    pub async fn start(ns: &Namespace) -> Result<Self> {
        let folder = TempDir::new()?;
        let charts = ListParams::default().labels("app.kubernetes.io/part-of=quorate");
        for (name, rules) in ns.api::<ConfigMap>().list(&charts).await?.into_iter().filter_map(|map| map.data).flatten()
        {
            fs::write(folder.path().join(name), rules)?;
        }
        let jobs = fs::read_to_string(repository().join("examples/prometheus.yaml"))?;
        let mut config: Value = serde_saphyr::from_str(&jobs)?;
        for job in config["scrape_configs"].as_array_mut().into_iter().flatten() {
            let discovery = &mut job["kubernetes_sd_configs"][0];
            discovery["kubeconfig_file"] = json!(ns.testbed.state.join("kubeconfig"));
            discovery["namespaces"] = json!({"names": [ns.name]});
        }
        config["global"] = json!({"scrape_interval": "1s", "evaluation_interval": "1s"});
        config["rule_files"] = json!(["*.yaml"]);
        fs::write(folder.path().join("config.json"), config.to_string())?;

        let address = reserve(Ipv4Addr::LOCALHOST);
        let log = folder.path().join("log");
        let process = Command::new(Path::new(&std::env::var("TOOLS")?).join("prometheus/usr/bin/prometheus"))
            .args(["--config.file=config.json", "--storage.tsdb.path=data", &format!("--web.listen-address={address}")])
            .current_dir(folder.path())
            .stdout(Stdio::null())
            .stderr(fs::File::create(&log)?)
            .kill_on_drop(true)
            .spawn()
            .context("starting Prometheus, which `e2e/run slow` installs")?;
        let client = reqwest::Client::builder().timeout(Duration::from_secs(10)).build()?;
        let this = Self { url: format!("http://{address}/api/v1"), client, _process: process, _folder: folder };
        this.until("up").await.with_context(|| fs::read_to_string(&log).unwrap_or_default())?;
        Ok(this)
    }

    async fn get(&self, path: &str, parameters: &[(&str, &str)]) -> Result<Value> {
        let url = reqwest::Url::parse_with_params(&format!("{}/{path}", self.url), parameters)?;
        let mut answer: Value = serde_json::from_str(&self.client.get(url).send().await?.text().await?)?;
        ensure!(answer["status"] == "success", "{answer}");
        Ok(answer["data"].take())
    }

    pub async fn query(&self, query: &str) -> Result<Vec<Value>> {
        Ok(serde_json::from_value(self.get("query", &[("query", query)]).await?["result"].take())?)
    }

    /// Waits for a query to return a number.
    pub async fn until(&self, query: &str) -> Result<()> {
        eventually(&format!("data for {query}"), async || {
            let found = self.query(query).await?;
            holds!(found.iter().any(|series| series["value"][1] != "NaN"), "it returns {found:?}")
        })
        .await
    }

    /// The alerts that fire, sorted, each as `<alert> <object>` and the time at which it began.
    pub async fn firing(&self) -> Result<Vec<(String, Value)>> {
        let alerts: Vec<Value> = serde_json::from_value(self.get("alerts", &[]).await?["alerts"].take())?;
        let describe = |alert: &Value| {
            let words = ["alertname", "name"].map(|label| alert["labels"][label].as_str().unwrap_or_default());
            (words.join(" "), alert["activeAt"].clone())
        };
        let mut firing: Vec<_> = alerts.iter().filter(|alert| alert["state"] == "firing").map(describe).collect();
        firing.sort_by(|a, b| a.0.cmp(&b.0));
        Ok(firing)
    }

    /// Waits until exactly these fire.
    pub async fn fires(&self, expected: &[&str]) -> Result<()> {
        eventually(&format!("the alerts {expected:?}"), async || {
            let firing = self.firing().await?;
            holds!(firing.iter().map(|(alert, _)| alert).eq(expected), "these fire: {firing:?}")
        })
        .await
    }
}
