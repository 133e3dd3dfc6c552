//! A second API server with nothing around it, and the cluster operator as a process beside it.
//!
//! The testbed's own would have its controllers and kube-proxies at work on every object, and take minutes to clear.

use std::{
    fs::{self, File},
    path::PathBuf,
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use kube::{Api, Client};
use quorate_e2e::{LocalEtcd, Testbed, connect, eventually, repository};
use tempfile::TempDir;
use tokio::process::{Child, Command};

use crate::process::Process;

const API_PORT: &str = "6444";
const OPERATOR_ADDRESS: &str = "127.0.0.1:18080";

pub struct Plane {
    pub client: Client,
    _server: Child,
    _etcd: LocalEtcd,
    directory: TempDir,
    logs: PathBuf,
}

pub struct Running {
    pub process: Process,
    child: Child,
}

impl Plane {
    /// With the testbed's certificates.
    pub async fn start(testbed: &Testbed) -> Result<Self> {
        let mut etcd = LocalEtcd::start(&LocalEtcd::usual_program()?, None, &["--unsafe-no-fsync"]).await?;
        let members = etcd.client.member_list().await?;
        let store =
            members.members().first().and_then(|member| member.client_urls().first()).context("no client URL")?;
        let (directory, logs) = (TempDir::new()?, testbed.state.join("log"));
        let server = Command::new("kube-apiserver")
            .current_dir(&testbed.state)
            .args([format!("--etcd-servers={store}"), format!("--secure-port={API_PORT}")])
            .args(["--bind-address", "--advertise-address"].map(|flag| format!("{flag}={}", testbed.hub)))
            .args(["--tls-cert-file=api.crt", "--tls-private-key-file=api.key", "--client-ca-file=ca.crt"])
            .args(["--service-account-key-file=accounts.key", "--service-account-signing-key-file=accounts.key"])
            .args(["--service-account-issuer=https://kubernetes.default.svc", "--authorization-mode=RBAC"])
            .args(["--service-cluster-ip-range=10.80.0.0/16", "--endpoint-reconciler-type=none"])
            .arg("--disable-admission-plugins=ServiceAccount")
            .stderr(File::create(logs.join("fleet-apiserver.log"))?)
            .kill_on_drop(true)
            .spawn()?;
        let kubeconfig = directory.path().join("kubeconfig");
        let theirs = fs::read_to_string(testbed.state.join("kubeconfig"))?;
        fs::write(&kubeconfig, theirs.replace(":6443", &format!(":{API_PORT}")))?;
        let client = connect(&kubeconfig).await?;
        let plane = Self { client, _server: server, _etcd: etcd, directory, logs };
        eventually("the API server", async || plane.get("/readyz").await).await?;
        for chart in ["cluster-operator", "restore-operator"] {
            let crd = fs::read_to_string(repository().join("charts").join(chart).join("crd.yaml"))?;
            let crd: CustomResourceDefinition = serde_saphyr::from_str(&crd)?;
            Api::all(plane.client.clone()).create(&Default::default(), &crd).await?;
            let path = format!("/apis/{}/v1beta2/{}", crd.spec.group, crd.spec.names.plural);
            eventually(&path, async || plane.get(&path).await).await?;
        }
        Ok(plane)
    }

    async fn get(&self, path: &str) -> Result<String> {
        Ok(self.client.request_text(http::Request::get(path).body(Vec::new())?).await?)
    }

    /// The reads and the writes that it has answered, other than watches and the lease's.
    pub async fn requests(&self) -> Result<(f64, f64)> {
        let (mut reads, mut writes) = (0.0, 0.0);
        for line in self.get("/metrics").await?.lines().filter(|line| line.starts_with("apiserver_request_total{")) {
            let has = |labels: &[&str]| labels.iter().any(|label| line.contains(label));
            if !has(&[r#"resource="leases""#, r#",resource="""#, r#"verb="WATCH""#]) {
                let count: f64 = line.rsplit(' ').next().unwrap_or(line).parse()?;
                *if has(&[r#"verb="GET""#, r#"verb="LIST""#]) { &mut reads } else { &mut writes } += count;
            }
        }
        Ok((reads, writes))
    }

    /// The program that was built with this benchmark, and so is in the testbed's image.
    pub fn operator(&self) -> Result<Running> {
        let program = std::env::current_exe()?.with_file_name("../cluster-operator");
        let child = Command::new(program)
            .args(["--all-namespaces", "--namespace=default", "--listen-addr", OPERATOR_ADDRESS, "--kubeconfig"])
            .arg(self.directory.path().join("kubeconfig"))
            .envs(quorate_e2e::Operator::ENVIRONMENT)
            .stderr(File::options().create(true).append(true).open(self.logs.join("fleet-operator.log"))?)
            .kill_on_drop(true)
            .spawn()?;
        Ok(Running { process: Process::with_id(child.id().context("the operator has ended")?), child })
    }
}

impl Running {
    /// Scrapes it, and counts the clusters that it shows as Available.
    pub async fn available(&self) -> Result<usize> {
        let client = reqwest::Client::builder().timeout(Duration::from_secs(10)).build()?;
        let page = client.get(format!("http://{OPERATOR_ADDRESS}/metrics")).send().await?.text().await?;
        Ok(page.lines().filter(|line| line.starts_with("quorate_cluster_available{") && line.ends_with(" 1")).count())
    }

    pub async fn stop(mut self) -> Result<()> {
        self.process.signal("TERM")?;
        ensure!(self.child.wait().await?.success(), "the operator failed");
        Ok(())
    }
}
