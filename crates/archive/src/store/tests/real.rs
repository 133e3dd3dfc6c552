//! MinIO, SeaweedFS and Azurite on loopback. `e2e/run stores` puts their programs on the PATH.

use std::{fs, net::Ipv4Addr, path::Path, process::Stdio, time::Duration};

use http::Method;
use object_store::ObjectStoreExt;
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use serde_json::json;
use tempfile::TempDir;
use tokio::process::{Child, Command};

use super::*;
use crate::store::wire;

const USER: &str = "tester";
const PASSWORD: &str = "tester-secret";
/// The account that every Azurite has; the key is published.
const AZURE_KEY: &str = "Eby8vdM02xNOcqFlqUwJPLlmEtlCDXJ1OUzFT50uSRZ6IFsuFq2UVErCz4I6tq/K1SZFPTOtr/KBHBeksoGMGw==";

struct Server {
    process: Child,
    home: TempDir,
}

fn free_port() -> u16 {
    quorate_net::testing::reserve(Ipv4Addr::LOCALHOST).port()
}

fn command(home: &Path, line: &str) -> Command {
    let mut words = line.split_whitespace();
    let mut command = Command::new(words.next().unwrap());
    command.args(words).current_dir(home).kill_on_drop(true).stdin(Stdio::null());
    command.env_clear().env("PATH", std::env::var_os("PATH").unwrap()).env("HOME", home);
    command.envs([("MINIO_ROOT_USER", USER), ("MINIO_ROOT_PASSWORD", PASSWORD)]);
    command.envs([("MINIO_UPDATE", "off"), ("MINIO_BROWSER", "off"), ("MINIO_DOMAIN", "minio.test")]);
    // 32 bytes of zeros.
    command.env("MINIO_KMS_SECRET_KEY", format!("ours:{}=", "A".repeat(43)));
    command
}

impl Server {
    fn start(home: TempDir, line: &str) -> Self {
        let log = fs::File::create(home.path().join("log")).unwrap();
        let process = command(home.path(), line).stdout(log.try_clone().unwrap()).stderr(log).spawn();
        Self { process: process.unwrap_or_else(|error| panic!("{line}: {error}")), home }
    }

    /// Waits for the server to come up, by creating the store's bucket.
    async fn create(&mut self, store: &Store, suffix: &str) {
        let remote = store.remote.as_ref().unwrap();
        let deadline = tokio::time::Instant::now() + Duration::from_secs(120);
        loop {
            let request = http::Request::builder().method(Method::PUT).uri(format!("{}{suffix}", remote.bucket_url));
            let request = request.header("content-length", 0).body(Vec::new().into());
            let Err(error) = wire::send(&remote.http, request).await else { return };
            if self.process.try_wait().unwrap().is_some() || tokio::time::Instant::now() > deadline {
                panic!("{error}\n{}", fs::read_to_string(self.home.path().join("log")).unwrap());
            }
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
    }

    async fn mc(&self, line: &str) -> String {
        let output = command(self.home.path(), &format!("mc {line}")).output().await.unwrap();
        assert!(output.status.success(), "mc {line}: {output:?}");
        String::from_utf8(output.stdout).unwrap()
    }
}

/// Writes `public.crt` and `private.key`, and returns the CA that signed them.
fn certify(directory: &Path) -> String {
    let mut params = CertificateParams::default();
    params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    params.distinguished_name.push(DnType::CommonName, "private CA");
    let ca = CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap();
    let key = KeyPair::generate().unwrap();
    let params = CertificateParams::new(["127.0.0.1".to_owned(), "*.minio.test".to_owned()]).unwrap();
    fs::write(directory.join("public.crt"), params.signed_by(&key, &ca).unwrap().pem()).unwrap();
    fs::write(directory.join("private.key"), key.serialize_pem()).unwrap();
    ca.pem()
}

fn open(provider: &Provider, bucket: &str) -> Store {
    Store::open(provider, bucket, &aws_keys(USER, PASSWORD)).unwrap()
}

#[tokio::test]
async fn minio_also_with_object_lock_and_a_write_only_key() {
    let address = format!("127.0.0.1:{}", free_port());
    let mut server = Server::start(TempDir::new().unwrap(), &format!("minio server --address {address} data"));
    let provider = s3(&format!("http://{address}"));
    let store = open(&provider, "plain");
    server.create(&store, "").await;
    keeps_a_large_snapshot(&store).await;
    creates_once_and_lists(&store).await;
    replaces_only_what_is_unchanged(&store).await;
    aborts_only_its_keys_uploads(&store).await;
    names_the_missing_bucket(&open(&provider, "absent")).await;
    let wrong = Store::open(&provider, "plain", &aws_keys(USER, "wrong")).unwrap();
    assert_eq!(wrong.create("k", "x").await.unwrap_err().reason(), "AccessDenied");

    server.mc(&format!("alias set it http://{address} {USER} {PASSWORD} --api s3v4")).await;
    server.mc("mb --with-lock it/locked").await;
    server.mc("retention set --default compliance 1d it/locked").await;
    let locked = open(&provider, "locked");
    keeps_a_large_snapshot(&locked).await;
    creates_once_and_lists(&locked).await;
    assert!(server.mc("ls --versions --recursive it/locked").await.contains("11MiB"), "the deleted version stays");

    let statement = json!({"Effect": "Allow", "Action": ["s3:PutObject"], "Resource": ["arn:aws:s3:::*/*"]});
    let policy = json!({"Version": "2012-10-17", "Statement": [statement]});
    fs::write(server.home.path().join("policy.json"), policy.to_string()).unwrap();
    server.mc("admin policy create it blind policy.json").await;
    server.mc("admin user add it writer writer-secret").await;
    server.mc("admin policy attach it blind --user writer").await;
    for (bucket, reader) in [("plain", store), ("locked", locked)] {
        let writer = Store::open(&provider, bucket, &aws_keys("writer", "writer-secret")).unwrap();
        writes_and_is_denied_the_rest(&writer).await;
        assert!(!writer.create("blind/manifest", "second").await.unwrap());
        let blind = crate::Archive { store: writer, ..crate::testing::archive(&reader) };
        blind.series("ns", "s").check_listed(crate::testing::at(1)).await.unwrap();
        assert_eq!(read(&reader, "blind/manifest").await.unwrap(), "first");
        assert!(read(&reader, "blind/db").await.unwrap() == large());
        let (series, origin) = (blind.series("ns", "s"), crate::testing::origin(1, 1));
        let saved =
            series.save(origin.started_at, origin, &crate::Encoding::default(), chunks(snapshot(512))).await.unwrap();
        assert!(series.prune(&saved, &crate::Retention::keep_all()).await.warnings.is_empty());
        assert_eq!(series.prune(&saved, &crate::testing::keeping(1, 0)).await.warnings[0].reason(), "AccessDenied");
    }
    shows_what_was_deleted_or_overwritten(&open(&provider, "locked")).await;
}

async fn shows_what_was_deleted_or_overwritten(store: &Store) {
    use futures::TryStreamExt;

    use crate::testing::write;

    send(store, "gone/db", large()).await.unwrap();
    // More versions than the first look takes, and a key that starts with another.
    for content in ["old"; 10].into_iter().chain(["last"]) {
        write(store, "gone/a b&c/k", content.into()).await;
    }
    write(store, "gone/a b&c/k2", "other".into()).await;
    let written = store.head("gone/a b&c/k2").await.unwrap().unwrap().last_modified.timestamp();
    let before = jiff::Timestamp::from_second(written + 1).unwrap();
    tokio::time::sleep(
        Duration::try_from(before.duration_since(jiff::Timestamp::now())).unwrap_or_default()
            + Duration::from_millis(20),
    )
    .await;
    for _ in 0..10 {
        write(store, "gone/a b&c/k", "forged".into()).await;
    }
    write(store, "gone/new", "forged".into()).await;
    let all = ["gone/a b&c/k", "gone/a b&c/k2", "gone/db", "gone/new"];
    for key in all {
        store.delete(key).await.unwrap();
    }
    assert!(!store.has_any("gone").await.unwrap());

    let view = store.clone().including_deleted(None).unwrap();
    assert_eq!(view.list("gone").await.unwrap(), all);
    assert_eq!(listed(view.objects("gone", Some(all[0]))).await.unwrap(), all[1..]);
    assert_eq!(view.folders("gone").try_collect::<Vec<_>>().await.unwrap(), ["gone/a b&c"]);
    assert!(read(&view, "gone/db").await.unwrap() == large());
    assert_eq!(read(&view, all[0]).await.unwrap(), "forged");
    assert!(view.head("gone/d").await.unwrap().is_none() && view.delete("gone/db").await.is_err());

    let earlier = store.clone().including_deleted(Some(before)).unwrap();
    assert_eq!(earlier.list("gone").await.unwrap(), all[..3]);
    assert_eq!(read(&earlier, all[0]).await.unwrap(), "last");
    let (mut keys, mut page_token) = (Vec::new(), None);
    loop {
        let options = object_store::list::PaginatedListOptions { page_token, max_keys: Some(3), ..Default::default() };
        let page = earlier.remote.as_ref().unwrap().pages.list_paginated(Some("gone/"), options).await.unwrap();
        keys.extend(page.result.objects.into_iter().map(|object| object.location.to_string()));
        page_token = page.page_token;
        if page_token.is_none() {
            break;
        }
    }
    assert_eq!(keys, all[..3], "a key whose versions span pages is listed once");
}

#[tokio::test]
async fn minio_with_a_policy_that_demands_encryption_and_with_the_bucket_named_twice() {
    let port = free_port();
    let mut server = Server::start(TempDir::new().unwrap(), &format!("minio server --address 127.0.0.1:{port} data"));
    let address = format!("http://127.0.0.1:{port}");
    let store = open(&s3(&address), "plain");
    server.create(&store, "").await;
    let all = json!({"Effect": "Allow", "Action": ["s3:*"], "Resource": ["arn:aws:s3:::*"]});
    let unencrypted = json!({
        "Effect": "Deny", "Action": ["s3:PutObject"], "Resource": ["arn:aws:s3:::plain/f*"],
        "Condition": {"Null": {"s3:x-amz-server-side-encryption": true}},
    });
    let policy = json!({"Version": "2012-10-17", "Statement": [all, unencrypted]});
    fs::write(server.home.path().join("policy.json"), policy.to_string()).unwrap();
    server.mc(&format!("alias set it {address} {USER} {PASSWORD} --api s3v4")).await;
    server.mc("admin policy create it strict policy.json").await;
    server.mc("admin user add it writer writer-secret").await;
    server.mc("admin policy attach it strict --user writer").await;
    let writer = |encryption: Option<(&'static str, Option<&str>)>| {
        let encryption = encryption
            .map(|(algorithm, key)| crate::ServerSideEncryption { algorithm, key_id: key.map(str::to_owned) });
        let provider = Provider::S3 { endpoint: Some(address.clone()), force_path_style: true, encryption };
        Store::open(&provider, "plain", &aws_keys("writer", "writer-secret")).unwrap()
    };
    assert_eq!(writer(None).create("f/db", "x").await.unwrap_err().reason(), "AccessDenied");
    creates_once_and_lists(&writer(Some(("AES256", None)))).await;
    send(&writer(Some(("aws:kms", Some("ours")))), "large", large()).await.unwrap();
    assert!(server.mc("stat --json it/plain/large").await.contains("kms:ours"));
    assert!(read(&writer(None), "large").await.unwrap() == large());

    for (endpoint, expected) in [(address, Ok(())), (format!("http://plain.minio.test:{port}"), Err("BackupNotListed"))]
    {
        let archive = crate::Archive::open(&s3(&endpoint), "plain/db", &aws_keys(USER, PASSWORD)).unwrap();
        let (series, origin) = (archive.series("ns", "s"), crate::testing::origin(1, 1));
        let slot = origin.started_at;
        series.save(slot, origin, &crate::Encoding::default(), chunks(snapshot(512))).await.unwrap();
        assert_eq!(series.check_listed(slot).await.map_err(|error| error.reason()), expected);
    }
}

#[tokio::test]
async fn minio_by_host_name_behind_a_private_ca() {
    let (home, other, port) = (TempDir::new().unwrap(), TempDir::new().unwrap(), free_port());
    fs::create_dir(home.path().join("certs")).unwrap();
    let (ca, other_ca) = (certify(&home.path().join("certs")), certify(other.path()));
    let mut server = Server::start(home, &format!("minio server --address 127.0.0.1:{port} --certs-dir certs data"));
    let trusting = |scheme: &str, bundle: Option<&str>| {
        let provider = Provider::S3 {
            endpoint: Some(format!("{scheme}minio.test:{port}")),
            force_path_style: false,
            encryption: None,
        };
        let ca = bundle.map(|bundle| secret(&[("ca.crt", bundle)]));
        Store::open(&provider, "private", &Access { ca, ..aws_keys(USER, PASSWORD) })
    };
    let store = trusting("", Some(&format!("{other_ca}{ca}").replace('\n', "\r\n"))).unwrap();
    server.create(&store, "").await;
    keeps_a_large_snapshot(&store).await;
    aborts_only_its_keys_uploads(&store).await;
    for bundle in [None, Some(other_ca.as_str())] {
        let message = trusting("", bundle).unwrap().list("").await.unwrap_err().to_string();
        assert!(message.contains("is not signed by a trusted CA"), "{message}");
    }
    assert!(trusting("http://", Some(&ca)).err().unwrap().to_string().contains("must be HTTPS"));
}

#[tokio::test]
async fn seaweedfs() {
    let (home, port) = (TempDir::new().unwrap(), free_port());
    let keys = json!([{"accessKey": USER, "secretKey": PASSWORD}]);
    let users =
        json!({"identities": [{"name": USER, "credentials": keys, "actions": ["Admin", "Read", "Write", "List"]}]});
    fs::write(home.path().join("users.json"), users.to_string()).unwrap();
    let ports = [
        "master.port",
        "master.port.grpc",
        "volume.port",
        "volume.port.grpc",
        "filer.port",
        "filer.port.grpc",
        "s3.port.grpc",
    ];
    let ports = ports.map(|flag| format!("-{flag}={}", free_port())).join(" ");
    let line = format!(
        "weed server -dir=. -ip=127.0.0.1 -ip.bind=127.0.0.1 {ports} -master.telemetry=false -master.peers=none \
         -master.volumeSizeLimitMB=64 -volume.max=32 -filer.localSocket=filer.sock -s3.localSocket=s3.sock \
         -s3 -s3.port={port} -s3.port.iceberg=0 -s3.config=users.json"
    );
    let mut server = Server::start(home, &line);
    let provider = s3(&format!("http://127.0.0.1:{port}"));
    let store = open(&provider, "plain");
    server.create(&store, "").await;
    keeps_a_large_snapshot(&store).await;
    creates_once_and_lists(&store).await;
    replaces_only_what_is_unchanged(&store).await;
    aborts_only_its_keys_uploads(&store).await;
    assert_eq!(open(&provider, "absent").probe("k").await.unwrap_err().reason(), "BucketNotFound");
}

#[tokio::test]
async fn azurite_behind_a_private_ca() {
    let (home, port) = (TempDir::new().unwrap(), free_port());
    let ca = certify(home.path());
    let line = format!(
        "azurite-blob --disableTelemetry --skipApiVersionCheck --inMemoryPersistence --blobHost 127.0.0.1 \
         --blobPort {port} --cert public.crt --key private.key"
    );
    let mut server = Server::start(home, &line);
    let open = |container, key| {
        let provider = Provider::Azure { endpoint: Some(format!("127.0.0.1:{port}/devstoreaccount1/")) };
        let keys = access(&[("storage-account", "devstoreaccount1\n"), ("storage-key", key)]);
        Store::open(&provider, container, &Access { ca: Some(secret(&[("ca.crt", &ca)])), ..keys }).unwrap()
    };
    let store = open("plain", AZURE_KEY);
    server.create(&store, "?restype=container").await;
    keeps_a_large_snapshot(&store).await;
    creates_once_and_lists(&store).await;
    replaces_only_what_is_unchanged(&store).await;
    let mut upload = store.client.put_multipart(&store.path("cut").unwrap()).await.unwrap();
    upload.put_part("part".into()).await.unwrap();
    assert_eq!(store.abort_uploads("cut").await.unwrap(), 0);
    assert!(listed(store.beside("cut")).await.unwrap().is_empty());
    names_the_missing_bucket(&open("absent", AZURE_KEY)).await;
    let wrong = open("plain", "a2V5");
    for denied in [wrong.delete("k").await, wrong.list("").await.map(drop), wrong.probe("k").await.map(drop)] {
        assert!(matches!(denied, Err(Error::Denied { .. })), "{denied:?}");
    }
}
