//! Certificates of each kind, against every etcd of `ETCD_PROGRAMS`.

use std::{env, fs, net::Ipv4Addr, path::Path, process::Stdio};

use quorate_net::testing::{KEYS, LOOPBACK, Made, P256, reserve};
use tokio::process::{Child, Command};

use super::*;

const PATIENCE: Duration = Duration::from_secs(120);

struct Server {
    address: SocketAddr,
    _process: Child,
    _folder: tempfile::TempDir,
}

/// With `tls`, it shows that certificate and demands one that it signed.
async fn start(program: &Path, tls: Option<&Made>) -> Server {
    let folder = tempfile::tempdir().unwrap();
    let [address, peer] = [(); 2].map(|()| reserve(Ipv4Addr::LOCALHOST));
    let url = format!("{}://{address}", if tls.is_some() { "https" } else { "http" });
    let mut command = Command::new(program);
    command.current_dir(&folder).kill_on_drop(true).stdout(Stdio::null()).stderr(Stdio::null());
    command.args(["--listen-client-urls", &url, "--advertise-client-urls", &url]);
    command.args([format!("--listen-peer-urls=http://{peer}"), format!("--initial-advertise-peer-urls=http://{peer}")]);
    command.args([
        &format!("--initial-cluster=default=http://{peer}"),
        "--heartbeat-interval=20",
        "--election-timeout=100",
    ]);
    if let Some(made) = tls {
        fs::write(folder.path().join("crt"), &made.certificate).unwrap();
        fs::write(folder.path().join("key"), &made.key).unwrap();
        command.args(["--cert-file=crt", "--key-file=key", "--trusted-ca-file=crt", "--client-cert-auth"]);
    }
    let server = Server { address, _process: command.spawn().unwrap(), _folder: folder };
    let (tls, began) = (tls.map(|made| files(made, made)), tokio::time::Instant::now());
    while let Err(error) = read(&url, tls.as_ref(), "localhost").await {
        assert!(began.elapsed() < PATIENCE, "{}: {error}", program.display());
        tokio::time::sleep(Duration::from_millis(50)).await;
    }
    server
}

fn programs() -> Vec<std::path::PathBuf> {
    env::split_paths(&env::var_os("ETCD_PROGRAMS").expect("ETCD_PROGRAMS must list etcd programs")).collect()
}

/// As Notepad saves them, after they were pasted from YAML.
fn files(client: &Made, ca: &Made) -> ClientTls {
    let saved = |text: &String| format!("\u{feff}# Ours\r\n  {}", text.replace('\n', "\r\n  ")).into_bytes();
    ClientTls { certificate: saved(&client.certificate), key: saved(&client.key), ca: saved(&ca.certificate) }
}

async fn read(url: &str, tls: Option<&ClientTls>, name: &str) -> Result<(), Error> {
    linearizable_read(&mut connect_as(url, tls, name).await?, PATIENCE).await.map(drop)
}

#[tokio::test]
async fn every_kind_of_key_reaches_etcd_with_a_certificate_that_has_no_extensions() {
    for key in KEYS {
        let own = Made::self_signed("etcd", key);
        let tls = files(&own.sign("me", key, "", ""), &own);
        for program in programs() {
            let server = start(&program, Some(&own)).await;
            // No scheme means TLS here.
            let mut client = connect(&server.address.to_string(), Some(&tls)).await.unwrap();
            within(PATIENCE, client.put("key", vec![7; 1 << 20], None)).await.unwrap();
            assert_eq!(within(PATIENCE, client.get("key", None)).await.unwrap().kvs()[0].value().len(), 1 << 20);
            let page = Metrics::of("https://localhost:1", Some(&tls), Some(("localhost", server.address))).unwrap();
            assert_eq!(page.count("etcd_server_has_leader").await, Ok(1), "{key}");
        }
    }
}

#[tokio::test]
async fn each_refusal_names_the_certificate_or_the_edit() {
    let (own, other) = (Made::self_signed("etcd", P256), Made::self_signed("other", P256));
    let me = own.sign("me", P256, "", "");
    for program in programs() {
        let (secure, plain) = (start(&program, Some(&own)).await, start(&program, None).await);
        for (server, tls, name, words) in [
            (&secure, files(&me, &other), "localhost", r#"the certificate "CN=etcd" is not signed by a trusted CA"#),
            (&secure, files(&me, &own), "etcd", r#"the certificate "CN=etcd" lacks etcd among"#),
            (&secure, files(&other, &own), "localhost", r#"refused the client certificate "CN=other""#),
            (&secure, files(&own.sign_expired("old", LOOPBACK), &own), "localhost", r#"certificate "CN=old""#),
            (&plain, files(&me, &own), "localhost", "write http:// in the endpoint"),
        ] {
            // The server's alert races with the first request.
            for _ in 0..10 {
                let error = read(&format!("https://{}", server.address), Some(&tls), name).await.unwrap_err();
                assert!(error.to_string().contains(words), "{}: {error}", program.display());
            }
        }
    }
}
