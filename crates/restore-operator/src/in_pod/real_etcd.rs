//! Tests our reading of etcd's files with each etcd program that `ETCD_PROGRAMS` lists.

use std::{
    env, fs,
    net::TcpListener,
    path::{Path, PathBuf},
    process::Stdio,
    time::Duration,
};

use etcd_client::{Client, GetOptions};
use quorate_core::{api::EtcdVersion, etcd, reason::Reason};
use tokio::{
    process::{Child, Command},
    time::{sleep, timeout},
};

use super::{copy::copy, fetch::check_version};

const TIMEOUT: Duration = Duration::from_secs(120);

fn programs() -> Vec<PathBuf> {
    env::split_paths(&env::var_os("ETCD_PROGRAMS").expect("ETCD_PROGRAMS must list etcd programs")).collect()
}

fn free_urls<const N: usize>() -> [String; N] {
    let listeners = [(); N].map(|()| TcpListener::bind("127.0.0.1:0").unwrap());
    listeners.map(|listener| format!("http://{}", listener.local_addr().unwrap()))
}

fn start(program: &Path, data: &Path, [client, peer]: [&str; 2], flags: &[&str]) -> Child {
    let urls = [
        ("listen-client", client),
        ("advertise-client", client),
        ("listen-peer", peer),
        ("initial-advertise-peer", peer),
    ];
    let mut command = Command::new(program);
    command.arg("--data-dir").arg(data).args(urls.map(|(flag, url)| format!("--{flag}-urls={url}"))).args(flags);
    command.stderr(Stdio::null()).kill_on_drop(true).spawn().unwrap()
}

async fn serving(url: &str) -> Client {
    let mut client = etcd::connect(url, None).await.unwrap();
    let wait = async {
        while etcd::linearizable_read(&mut client, Duration::from_secs(1)).await.is_err() {
            sleep(Duration::from_millis(50)).await;
        }
    };
    timeout(TIMEOUT, wait).await.expect("etcd did not start");
    client
}

#[tokio::test]
async fn the_copy_of_a_killed_member_has_every_acknowledged_write() {
    for program in programs() {
        let directory = tempfile::tempdir().unwrap();
        let data = |name: &str| directory.path().join(name);
        let [a_client, a_peer, b_client, b_peer] = &free_urls();
        let list = format!("--initial-cluster=a={a_peer},b={b_peer}");
        let mut members = [
            start(&program, &data("a"), [a_client, a_peer], &["--name=a", &list]),
            start(&program, &data("b"), [b_client, b_peer], &["--name=b", &list]),
        ];
        let mut client = serving(a_client).await;
        for number in 0..20 {
            etcd::within(TIMEOUT, client.put(format!("key{number}"), "value", None)).await.unwrap();
        }
        members.iter_mut().for_each(|member| member.start_kill().unwrap());
        for (member, name) in members.iter_mut().zip(["a", "b"]) {
            member.wait().await.unwrap();
            let donor = data(&format!("copy of {name}"));
            copy(&data(name), &donor, &|_| {}).unwrap();
            let [url, peer] = &free_urls();
            let _donor = start(&program, &donor, [url, peer], &["--force-new-cluster"]);
            let mut client = serving(url).await;
            client.put("key after", "value", None).await.unwrap();
            let found = client.get("key", Some(GetOptions::new().with_prefix())).await.unwrap().count();
            assert_eq!(found, 21, "{name} of {}", program.display());
        }
    }
}

#[tokio::test]
async fn a_snapshot_is_refused_only_for_an_older_minor_version() {
    for program in programs() {
        let (directory, [url, peer]) = (tempfile::tempdir().unwrap(), &free_urls());
        let list = format!("--initial-cluster=default={peer}");
        let _etcd = start(&program, &directory.path().join("data"), [url, peer], &[&list]);
        let mut client = serving(url).await;
        let minor = EtcdVersion::from(client.status().await.unwrap().version()).minor().unwrap();
        let version = |minor, patch| EtcdVersion::from(format!("3.{minor}.{patch}").as_str());
        let (path, older) = (directory.path().join("snapshot"), version(minor - 1, 99));
        // etcd records the cluster's version a moment after it begins to serve.
        let refused = async {
            loop {
                let (mut stream, mut file) = (client.snapshot().await.unwrap(), Vec::new());
                while let Some(message) = stream.message().await.unwrap() {
                    file.extend_from_slice(message.blob());
                }
                fs::write(&path, file).unwrap();
                if let Err(finding) = check_version(&path, &older) {
                    break finding;
                }
            }
        };
        assert_eq!(timeout(TIMEOUT, refused).await.unwrap().reason, Reason::VersionTooNew);
        for reader in [version(minor, 0), version(minor + 1, 0)] {
            assert_eq!(check_version(&path, &reader), Ok(()));
        }
        fs::write(&path, [1; 8192]).unwrap();
        assert_eq!(check_version(&path, &older).unwrap_err().reason, Reason::ObjectDamaged);
    }
}
