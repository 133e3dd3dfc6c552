//! A real etcd on loopback, with no Kubernetes around it.

use std::{
    net::{Ipv4Addr, TcpListener},
    path::{Path, PathBuf},
    process::Stdio,
};

use anyhow::{Context, Result, ensure};
use etcd_client::Client;
use quorate_core::quorum::is_refusal;
use tempfile::TempDir;
use tokio::process::{Child, Command};

use crate::{chosen_etcd, eventually};

/// Runs a program of the tool cache, and returns what it printed.
pub async fn stock(program: impl AsRef<Path>, args: &[&str]) -> Result<String> {
    let program = program.as_ref();
    let output = Command::new(program).args(args).env("ETCDCTL_API", "3").kill_on_drop(true).output().await;
    let output = output.with_context(|| format!("starting {}", program.display()))?;
    ensure!(output.status.success(), "{} {args:?}: {}", program.display(), String::from_utf8_lossy(&output.stderr));
    Ok(String::from_utf8(output.stdout)?)
}

/// It is killed, and its data deleted, when this is dropped.
pub struct LocalEtcd {
    pub client: Client,
    _process: Child,
    _data: TempDir,
}

impl LocalEtcd {
    /// The `etcd` of [`chosen_etcd`] if `EXTRA_ETCD` has it, or else that of [`ETCD`](crate::ETCD) in the tool cache.
    pub fn usual_program() -> Result<PathBuf> {
        let extra = std::env::var_os("EXTRA_ETCD").map(|folder| Path::new(&folder).join(chosen_etcd()).join("etcd"));
        if let Some(program) = extra.filter(|program| program.exists()) {
            return Ok(program);
        }
        Ok(Path::new(&std::env::var("TOOLS").context("TOOLS is not set")?).join("sid/usr/bin/etcd"))
    }

    /// Starts `program` empty, or on a snapshot that the stock tool beside it restores.
    pub async fn start(program: &Path, snapshot: Option<&Path>, flags: &[&str]) -> Result<Self> {
        let data = TempDir::new()?;
        // An address of its own, so that nothing else takes the ports before etcd does.
        let ip = Ipv4Addr::new(127, rand::random(), rand::random(), rand::random_range(2..255));
        let listeners = [TcpListener::bind((ip, 0))?, TcpListener::bind((ip, 0))?];
        let [clients, peers] =
            listeners.map(|listener| listener.local_addr().map(|address| format!("http://{address}")));
        let (clients, peers) = (clients?, peers?);
        let member = [
            format!("--data-dir={}", data.path().join("etcd").display()),
            format!("--initial-cluster=default={peers}"),
            format!("--initial-advertise-peer-urls={peers}"),
        ];
        if let Some(snapshot) = snapshot {
            let tool = Some(program.with_file_name("etcdutl")).filter(|tool| tool.exists());
            let file = snapshot.to_string_lossy();
            let args = [&["snapshot", "restore", &file][..], &member.each_ref().map(String::as_str)].concat();
            stock(tool.unwrap_or_else(|| program.with_file_name("etcdctl")), &args).await?;
        }
        let log = data.path().join("log");
        let process = Command::new(program)
            .args(member)
            .args(["--listen-peer-urls", &peers, "--listen-client-urls", &clients, "--advertise-client-urls", &clients])
            .args(flags)
            .stdout(Stdio::null())
            .stderr(std::fs::File::create(&log)?)
            .kill_on_drop(true)
            .spawn()?;
        let mut client = quorate_core::etcd::connect(&clients, None).await?;
        let answers = eventually("etcd to answer", async || match client.get("health", None).await {
            Err(error) if !is_refusal(&error.to_string()) => Err(error.into()),
            _ => Ok(()),
        })
        .await;
        answers.with_context(|| std::fs::read_to_string(&log).unwrap_or_default())?;
        Ok(Self { client, _process: process, _data: data })
    }
}

/// A new age key, from the stock `age-keygen`.
pub struct AgeKey {
    pub public: String,
    /// The whole key file.
    pub private: String,
}

impl AgeKey {
    pub async fn new() -> Result<Self> {
        let private = stock("age-keygen", &[]).await?;
        let public = private.lines().find_map(|line| line.strip_prefix("# public key: ")).context("no public key")?;
        Ok(Self { public: public.to_owned(), private })
    }
}
