//! What `/proc` tells of a process.

use std::{fs, path::PathBuf, time::Duration};

use anyhow::{Context, Result, ensure};
use k8s_openapi::api::core::v1::Pod;
use tokio::time::{Instant, sleep};

pub struct Process(u32);

impl Process {
    pub fn with_id(id: u32) -> Self {
        Self(id)
    }

    /// The process of the pod's first container.
    pub fn of(pod: &Pod) -> Result<Self> {
        let id = || pod.status.as_ref()?.container_statuses.as_ref()?.first()?.container_id.as_deref();
        let id = id().context("no container")?.trim_start_matches("containerd://");
        Self::find("cgroup", id).context("the container has no process")
    }

    /// A process that has these arguments in a row.
    pub fn with_arguments(words: &[&str]) -> Result<Self> {
        Self::find("cmdline", &format!("\0{}\0", words.join("\0"))).with_context(|| format!("nothing runs {words:?}"))
    }

    fn find(file: &str, text: &str) -> Option<Self> {
        let ids = fs::read_dir("/proc").ok()?.flatten().filter_map(|entry| entry.file_name().to_str()?.parse().ok());
        ids.map(Self).find(|process| fs::read_to_string(process.file(file)).is_ok_and(|content| content.contains(text)))
    }

    fn file(&self, name: &str) -> PathBuf {
        format!("/proc/{}/{name}", self.0).into()
    }

    /// Sooner than [`quorate_e2e::Testbed::signal`], which goes through containerd.
    pub fn signal(&self, signal: &str) -> Result<()> {
        let sent = std::process::Command::new("kill").args(["-s", signal, &self.0.to_string()]).status()?;
        ensure!(sent.success(), "cannot send {signal} to {}", self.0);
        Ok(())
    }

    /// User and system CPU time, with a resolution of 10 ms.
    pub fn cpu_seconds(&self) -> Result<f64> {
        let stat = fs::read_to_string(self.file("stat"))?;
        let ticks = stat.rsplit(") ").next().unwrap_or_default().split(' ').skip(11).take(2).map(str::parse::<f64>);
        Ok(ticks.sum::<Result<f64, _>>()? / 100.0)
    }

    /// CPU use in millicores, measured from now on.
    pub async fn millicores(&self, span: Duration) -> Result<f64> {
        let (before, start) = (self.cpu_seconds()?, Instant::now());
        sleep(span).await;
        Ok(1000.0 * (self.cpu_seconds()? - before) / start.elapsed().as_secs_f64())
    }

    pub fn forget_peak(&self) -> Result<()> {
        Ok(fs::write(self.file("clear_refs"), "5")?)
    }

    pub fn peak_mib(&self) -> Result<f64> {
        self.mib("VmHWM:").map(f64::ceil)
    }

    /// The program's own pages included.
    pub fn resident_mib(&self) -> Result<f64> {
        self.mib("VmRSS:")
    }

    fn mib(&self, field: &str) -> Result<f64> {
        let status = fs::read_to_string(self.file("status"))?;
        let kib = status.split_once(field).and_then(|(_, rest)| rest.split_whitespace().next());
        Ok(kib.with_context(|| format!("no {field}"))?.parse::<f64>()? / 1024.0)
    }
}
