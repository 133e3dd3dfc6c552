//! Runs a restore's containers as processes, with each etcd program that `ETCD_PROGRAMS` lists.

mod keys;
mod seed;

use std::{
    env,
    io::Write,
    net::Ipv4Addr,
    path::{Path, PathBuf},
    process::Stdio,
    time::Duration,
};

use etcd_client::{Client, GetOptions};
use quorate_core::etcd;
use quorate_net::testing::reserve;
use tokio::{
    process::{Child, Command},
    time::{sleep, timeout},
};

use super::fetch::Fetched;

const TIMEOUT: Duration = Duration::from_secs(120);
const QUICK: [&str; 3] = ["--election-timeout=100", "--heartbeat-interval=10", "--unsafe-no-fsync"];

fn programs() -> Vec<PathBuf> {
    env::split_paths(&env::var_os("ETCD_PROGRAMS").expect("ETCD_PROGRAMS must list etcd programs")).collect()
}

fn free_ports<const N: usize>() -> [u16; N] {
    [(); N].map(|()| reserve(Ipv4Addr::LOCALHOST).port())
}

fn url(port: u16) -> String {
    format!("http://127.0.0.1:{port}")
}

fn start(program: &Path, data: &Path, [client, peer]: [u16; 2], flags: &[&str]) -> Child {
    let urls = [
        ("listen-client", client),
        ("advertise-client", client),
        ("listen-peer", peer),
        ("initial-advertise-peer", peer),
    ];
    let mut command = Command::new(program);
    command.arg("--data-dir").arg(data).args(urls.map(|(flag, port)| format!("--{flag}-urls={}", url(port))));
    command.args(flags).stderr(Stdio::null()).kill_on_drop(true).spawn().unwrap()
}

/// A member on its own, new or restored.
async fn alone(program: &Path, data: &Path) -> (Child, Client) {
    alone_with(program, data, &[]).await
}

async fn alone_with(program: &Path, data: &Path, flags: &[&str]) -> (Child, Client) {
    let [client, peer] = free_ports();
    let list = format!("--initial-cluster=default={}", url(peer));
    (start(program, data, [client, peer], &[&QUICK[..], &[&list], flags].concat()), serving(client).await)
}

async fn serving(port: u16) -> Client {
    let mut client = etcd::connect(&url(port), None).await.unwrap();
    let wait = async {
        while etcd::within(Duration::from_secs(1), client.member_list())
            .await
            .is_err_and(|error| !error.to_string().contains("user name"))
        {
            sleep(Duration::from_millis(50)).await;
        }
    };
    timeout(TIMEOUT, wait).await.expect("etcd did not start");
    client
}

async fn snapshot(client: &mut Client) -> Fetched {
    let (mut stream, mut file) = (client.snapshot().await.unwrap(), tempfile::tempfile().unwrap());
    while let Some(message) = stream.message().await.unwrap() {
        file.write_all(message.blob()).unwrap();
    }
    Fetched::check(file, "the snapshot".into()).unwrap()
}

/// As `key=value`.
async fn contents(client: &mut Client) -> Vec<String> {
    let all = client.get("", Some(GetOptions::new().with_all_keys())).await.unwrap();
    all.kvs().iter().map(|pair| format!("{}={}", pair.key_str().unwrap(), pair.value_str().unwrap())).collect()
}
