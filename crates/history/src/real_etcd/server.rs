//! A stock etcd on loopback.

use std::{
    env, fs,
    net::{Ipv4Addr, TcpListener},
    path::{Path, PathBuf},
    process::Stdio,
    time::Duration,
};

use etcd_client::{Client, ConnectOptions, GetOptions, KvClient};
use tempfile::TempDir;
use tokio::{
    process::{Child, Command},
    time::{sleep, timeout},
};

const PATIENCE: Duration = Duration::from_secs(120);

/// A key, its value, and its create revision, mod revision, version and lease.
pub type Row = (Vec<u8>, Vec<u8>, [i64; 4]);

pub fn programs() -> Vec<PathBuf> {
    env::split_paths(&env::var_os("ETCD_PROGRAMS").expect("ETCD_PROGRAMS must list etcd programs")).collect()
}

/// Runs the `snapshot` command of the tool that comes with `program`.
pub async fn snapshot_tool(program: &Path, verb: &str, file: &Path, flags: &[String]) -> String {
    let tool = Some(program.with_file_name("etcdutl")).filter(|tool| tool.exists());
    let mut command = Command::new(tool.unwrap_or_else(|| program.with_file_name("etcdctl")));
    let output = command.args(["snapshot", verb]).arg(file).args(flags).output().await.unwrap();
    assert!(output.status.success(), "snapshot {verb}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

pub struct Server {
    pub client: Client,
    pub url: String,
    pub process: Child,
    pub folder: TempDir,
}

impl Server {
    /// Empty, or on a snapshot that is restored with these flags.
    pub async fn start(program: &Path, snapshot: Option<(&Path, &[&str])>) -> Self {
        let folder = TempDir::new().unwrap();
        // An address of its own, so that nothing else takes the ports before etcd does.
        let ip = Ipv4Addr::new(127, rand::random(), rand::random(), rand::random_range(2..255));
        let listeners = [(); 2].map(|()| TcpListener::bind((ip, 0)).unwrap());
        let [url, peer] = listeners.map(|listener| format!("http://{}", listener.local_addr().unwrap()));
        let member = vec![
            format!("--data-dir={}", folder.path().join("data").display()),
            format!("--initial-cluster=default={peer}"),
            format!("--initial-advertise-peer-urls={peer}"),
        ];
        if let Some((file, flags)) = snapshot {
            let flags: Vec<_> = member.iter().cloned().chain(flags.iter().map(ToString::to_string)).collect();
            snapshot_tool(program, "restore", file, &flags).await;
        }
        let log = folder.path().join("log");
        let process = Command::new(program)
            .args(member)
            .args(["--listen-peer-urls", &peer, "--listen-client-urls", &url, "--advertise-client-urls", &url])
            .args(["--unsafe-no-fsync", "--heartbeat-interval=10", "--election-timeout=100"])
            .stdout(Stdio::null())
            .stderr(fs::File::create(&log).unwrap())
            .kill_on_drop(true)
            .spawn()
            .unwrap();
        let mut client = Client::connect([&url], Some(ConnectOptions::new().with_timeout(PATIENCE))).await.unwrap();
        let serving = async {
            // With authentication on, the refusal is an answer too.
            while client.get("k", None).await.is_err_and(|error| !error.to_string().contains("user name")) {
                sleep(Duration::from_millis(20)).await;
            }
        };
        let started = timeout(PATIENCE, serving).await;
        assert!(started.is_ok(), "etcd did not start: {}", fs::read_to_string(log).unwrap());
        Self { client, url, process, folder }
    }

    pub fn kv(&self) -> KvClient {
        self.client.kv_client().max_decoding_message_size(usize::MAX)
    }

    /// The revision, and every key.
    pub async fn contents(&self) -> (i64, Vec<Row>) {
        let answer = self.kv().get("", Some(GetOptions::new().with_all_keys())).await.unwrap();
        let rows = answer.kvs().iter().map(|kv| {
            let numbers = [kv.create_revision(), kv.mod_revision(), kv.version(), kv.lease()];
            (kv.key().to_vec(), kv.value().to_vec(), numbers)
        });
        (answer.header().unwrap().revision(), rows.collect())
    }

    pub async fn snapshot(&mut self) -> Vec<u8> {
        let (mut stream, mut file) = (self.client.snapshot().await.unwrap(), Vec::new());
        while let Some(message) = stream.message().await.unwrap() {
            file.extend_from_slice(message.blob());
        }
        file
    }
}
