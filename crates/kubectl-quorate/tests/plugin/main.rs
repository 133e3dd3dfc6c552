//! The program as people run it, on files and on a store on loopback. The journeys cover what needs Kubernetes.

#![allow(clippy::unwrap_used, reason = "the helpers are test code too")]

mod past;
mod restore;

use std::{convert::Infallible, fs, path::PathBuf};

use age::secrecy::ExposeSecret;
use axum::http::{HeaderMap, StatusCode};
use bytes::Bytes;
use futures::{Stream, stream};
use jiff::Timestamp;
use quorate_archive::{Archive, Change, Encoding, Moment, Origin, Revision, Segment};
use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::process::Command;

const PROGRAM: &str = env!("CARGO_BIN_EXE_kubectl-quorate");

/// A folder that is also the program's home, with `key.txt` in it.
struct Home {
    folder: TempDir,
    encrypted: Encoding,
}

#[derive(Debug)]
struct Ran {
    code: i32,
    out: String,
    err: String,
}

impl Ran {
    #[track_caller]
    fn is(&self, code: i32, words: &str) -> &Self {
        assert!(self.code == code && (self.out.contains(words) || self.err.contains(words)), "{self:?}");
        self
    }

    fn json(&self) -> Value {
        serde_json::from_str(&self.out).unwrap()
    }
}

impl Home {
    fn new() -> Self {
        #[allow(deprecated)]
        let identity = age::x25519::Identity::generate();
        let encrypted = Encoding::new(true, &[identity.to_public().to_string()]).unwrap();
        let home = Self { folder: TempDir::new().unwrap(), encrypted };
        home.write("key.txt", identity.to_string().expose_secret());
        home
    }

    fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    fn write(&self, name: &str, content: impl AsRef<[u8]>) {
        fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        fs::write(self.path(name), content).unwrap();
    }

    fn archive(&self, name: &str) -> Archive {
        fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        Archive::local(self.path(name).to_str().unwrap()).unwrap()
    }

    /// Leading words with `=` are variables. There are no others.
    async fn run(&self, line: &str) -> Ran {
        let words: Vec<_> = line.split(' ').collect();
        let variables: Vec<_> = words.iter().map_while(|word| word.split_once('=')).collect();
        let mut command = Command::new(PROGRAM);
        command.args(&words[variables.len()..]).env_clear().envs(self.variables()).envs(variables);
        self.finish(&mut command).await
    }

    /// Runs a line in bash, where `kubectl quorate` is the program.
    async fn shell(&self, line: &str) -> Ran {
        let script = format!("set -o pipefail; kubectl() {{ shift; '{PROGRAM}' \"$@\"; }}; {line}");
        let mut command = Command::new("bash");
        command.args(["-c", &script]).env_clear().envs(self.variables()).env("PATH", env!("PATH"));
        self.finish(&mut command).await
    }

    fn variables(&self) -> [(&str, PathBuf); 3] {
        fs::create_dir_all(self.path("tmp")).unwrap();
        [("HOME", self.path("")), ("TMPDIR", self.path("tmp")), ("TZ", "UTC".into())]
    }

    async fn finish(&self, command: &mut Command) -> Ran {
        let output = command.current_dir(&self.folder).output().await.unwrap();
        let [out, err] = [output.stdout, output.stderr].map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
        Ran { code: output.status.code().unwrap(), out, err }
    }

    /// Snapshots at revisions 10 and 20 under `bucket/db`, and their log up to 24.
    async fn schedule(&self) {
        let series = self.archive("bucket/db").series("ns", "hourly");
        for revision in [10, 20] {
            series.save(at(revision), origin(revision), &self.encrypted, once(snapshot(revision as u8))).await.unwrap();
        }
        for numbers in [11..=20, 21..=22, 23..=24] {
            let changes = vec![Change { key: "k".into(), value: None, lease: 0 }];
            let revision =
                |number| Revision { number, seen_at: number * 1000, changes: changes.clone(), ..Revision::default() };
            let segment = Segment { revisions: numbers.map(revision).collect(), leases: Default::default() };
            series.chain("c").append(&segment, &self.encrypted).await.unwrap();
        }
    }
}

fn at(second: i64) -> Timestamp {
    Timestamp::from_second(second).unwrap()
}

fn origin(revision: i64) -> Origin {
    let at_most = Moment { revision, time: at(revision) };
    let origin = json!({
        "startedAt": at(revision), "revision": revision, "etcdVersion": "3.5.30", "clusterID": "c1", "memberID": "a2",
        "atMost": at_most, "chain": "c",
    });
    serde_json::from_value(origin).unwrap()
}

fn with_checksum(mut file: Vec<u8>) -> Vec<u8> {
    file.extend_from_slice(ring::digest::digest(&ring::digest::SHA256, &file).as_ref());
    file
}

fn snapshot(filler: u8) -> Vec<u8> {
    let mut pages = vec![filler; 8192];
    pages[16..20].copy_from_slice(&0xed0c_daed_u32.to_le_bytes());
    with_checksum(pages)
}

fn once(file: Vec<u8>) -> impl Stream<Item = Result<Bytes, Infallible>> {
    stream::iter([Ok(file.into())])
}

#[tokio::test]
async fn verify_exits_with_zero_only_for_an_intact_snapshot() {
    let (home, file) = (Home::new(), snapshot(1));
    home.write("50%_été#1", &file);
    assert_eq!(home.run("archive verify 50%_été#1 -o json").await.is(0, "").json()["size"], file.len());
    let mut flipped = file.clone();
    flipped[5000] ^= 1;
    for (content, words) in [
        (flipped, "does not match"),
        (file[..8000].to_vec(), "without etcd's checksum"),
        ([&file[..], b"\n"].concat(), "without etcd's checksum"),
        (Vec::new(), "after 0 bytes"),
        (with_checksum(vec![0; 8192]), "no etcd database"),
    ] {
        home.write("bad", content);
        assert_eq!(home.run("archive verify bad -o json").await.is(3, words).json()["intact"], false);
    }
    home.run("archive verify absent").await.is(1, "does not exist");
    home.run("archive verify .").await.is(1, "could not read");
    home.run("archive verify bad --context prod").await.is(2, "no Kubernetes");
}

#[tokio::test]
async fn an_encrypted_snapshot_is_never_called_intact_or_damaged_without_its_key() {
    let home = Home::new();
    home.archive("db").save(origin(1), &home.encrypted, once(snapshot(1))).await.unwrap();
    home.write("other.txt", fs::read(Home::new().path("key.txt")).unwrap());
    home.write("public.txt", "age1public");
    home.run("archive verify db").await.is(1, "--identity");
    home.run("archive verify db -i other.txt").await.is(1, "none of the keys fits");
    home.run("archive verify db -i public.txt").await.is(1, "public.txt has no private key");
    home.run("archive verify db -i other.txt -i key.txt").await.is(0, "intact: db");
}

#[tokio::test]
async fn a_copy_of_a_bucket_is_listed_and_its_losses_are_found() {
    let home = Home::new();
    home.schedule().await;
    home.archive("bucket/once").save(origin(30), &Encoding::default(), once(snapshot(3))).await.unwrap();
    let listing = home.run("archive list bucket -o json").await.json();
    let revisions: Vec<_> =
        listing["snapshots"].as_array().unwrap().iter().map(|snapshot| &snapshot["revision"]).collect();
    assert_eq!(revisions, [10, 20, 30]);
    assert_eq!([&listing["windows"][0]["from"]["revision"], &listing["windows"][0]["to"]["revision"]], [10, 24]);
    assert!(!home.run("archive list bucket/db").await.is(0, "ns/hourly").out.contains(['\u{1b}', '\t']));
    home.run("archive list bucket/db --color always").await.is(0, "\u{1b}[1mTAKEN");
    home.run("archive list bucket/nothing").await.is(1, "no object starts with");

    home.run("archive verify bucket/db --latest -i key.txt").await.is(0, "the change log to revision 24");
    home.run("archive verify bucket --all").await.is(1, "not checked").is(1, "intact: bucket/once");
    fs::remove_file(home.path("bucket/db.log/ns/hourly/c/00000000000000000021.seg")).unwrap();
    home.run("archive verify bucket/db --latest -i key.txt").await.is(3, "lacks revision 21");
    fs::remove_file(home.path(listing["snapshots"][0]["path"].as_str().unwrap())).unwrap();
    home.run("archive list bucket/db").await.is(0, "missing");
    home.run("archive verify bucket --all -i key.txt").await.is(3, "only the manifest");
}

#[tokio::test]
async fn each_store_gets_the_keys_that_its_own_tools_would_use() {
    let (home, (tell, mut told)) = (Home::new(), tokio::sync::mpsc::unbounded_channel());
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let endpoint = format!("http://{}", listener.local_addr().unwrap());
    let object = axum::routing::get(async move |headers: HeaderMap| {
        tell.send(headers["authorization"].to_str().unwrap().to_owned()).unwrap();
        (StatusCode::OK, [("etag", "e"), ("last-modified", "Thu, 01 Jan 2026 00:00:00 GMT")], snapshot(1))
    });
    tokio::spawn(axum::serve(listener, axum::Router::new().route("/bucket/db", object)).into_future());
    let verify = async |variables: &str, scheme: &str| {
        home.run(format!("{variables} archive verify {scheme}://bucket/db --endpoint {endpoint}").trim()).await
    };
    for (scheme, words) in
        [("s3", "AWS_ACCESS_KEY_ID"), ("az", "AZURE_STORAGE_ACCOUNT"), ("gs", "GOOGLE_"), ("oss", "OSS_")]
    {
        verify("", scheme).await.is(1, words);
    }
    verify("", "https").await.is(2, "not a kind of store");
    assert!(told.is_empty());

    let keys = |id| format!("aws_access_key_id = {id}\r\naws_secret_access_key = s\r\n");
    home.write(".aws/credentials", format!("\u{feff}[default]\r\n{}[work]\r\n{}", keys("HOME"), keys("WORK")));
    home.write(".aws/config", "[profile work]\nregion = eu-west-1\n[profile role]\nrole_arn = r\nregion = eu-west-2\n");
    for (variables, scheme, expected) in [
        ("", "s3", ["=HOME/", "/us-east-1/"]),
        ("AWS_PROFILE=work", "s3", ["=WORK/", "/eu-west-1/"]),
        ("AWS_PROFILE=work AWS_REGION=ap-south-1", "s3", ["=WORK/", "/ap-south-1/"]),
        ("AWS_PROFILE=role AWS_ACCESS_KEY_ID=ENV AWS_SECRET_ACCESS_KEY=s", "s3", ["=ENV/", "/eu-west-2/"]),
        ("AZURE_STORAGE_ACCOUNT=acct AZURE_STORAGE_KEY=a2V5", "az", ["SharedKey", " acct:"]),
        ("GOOGLE_OAUTH_ACCESS_TOKEN=ya29", "gs", ["Bearer", " ya29"]),
        ("OSS_ACCESS_KEY_ID=ALI OSS_ACCESS_KEY_SECRET=s OSS_REGION=cn-x", "oss", ["=ALI/", "/cn-x/"]),
    ] {
        verify(variables, scheme).await.is(0, &format!("intact: {scheme}://bucket/db"));
        let header = told.try_recv().unwrap();
        assert!(expected.iter().all(|part| header.contains(part)), "{variables}: {header}");
    }
    verify("AWS_PROFILE=typo", "s3").await.is(1, "\"typo\" has no keys");
}

#[cfg(unix)]
#[tokio::test]
async fn words_are_completed_for_kubectl_and_for_bash() {
    let home = Home::new();
    let mut command = Command::new(PROGRAM);
    command.arg0("kubectl_complete-quorate").args(["archive", "v"]).env_clear();
    let ran = home.finish(&mut command).await;
    assert!(ran.out.starts_with("verify\tRead") && ran.out.ends_with("\n:4\n"), "{ran:?}");

    let script = "source <(kubectl-quorate completion bash); COMP_WORDS=(kubectl-quorate res); COMP_CWORD=1
                  $(complete -p kubectl-quorate | grep -o '_clap[a-z_]*') kubectl-quorate res; echo \"${COMPREPLY[@]}\"";
    let path = format!("{}:{}", PathBuf::from(PROGRAM).parent().unwrap().display(), env!("PATH"));
    let ran = home.finish(Command::new("bash").args(["-c", script]).env_clear().env("PATH", path)).await;
    assert_eq!(ran.out, "restore\n", "{ran:?}");
}

#[tokio::test]
async fn a_schedule_is_pinned_and_moved_to_a_new_key() {
    let (home, other) = (Home::new(), Home::new());
    home.schedule().await;
    let secret = fs::read_to_string(other.path("key.txt")).unwrap();
    #[allow(deprecated)]
    let public = secret.parse::<age::x25519::Identity>().unwrap().to_public().to_string();
    home.write("new.txt", secret);

    home.run("archive pin bucket/db --until 2001-01-01").await.is(2, "has passed");
    home.run("archive pin bucket/db --until 90d").await.is(0, "Retention keeps bucket/db_v20_");
    home.run("archive list bucket/db").await.is(0, "PINNED UNTIL");
    home.run("archive pin bucket/db --remove").await.is(2, "--snapshot");
    home.run("archive pin bucket/db_v20 --remove").await.is(0, "not pinned");

    let europe = home.archive("bucket/db-eu").series("ns", "eu");
    europe
        .save(
            at(30),
            Origin { cluster_id: "c2".into(), chain: None, ..origin(30) },
            &home.encrypted,
            once(snapshot(30)),
        )
        .await
        .unwrap();
    let start = format!("archive reencrypt bucket/d --recipient {public} -i new.txt --yes");
    home.run(&start).await.is(1, "no backup has the path");
    let reencrypt = format!("archive reencrypt bucket/db --recipient {public}");
    home.run(&format!("{reencrypt} -i key.txt --yes")).await.is(2, "no copy could be verified");
    home.run(&format!("{reencrypt} -i key.txt -i new.txt")).await.is(2, "pass --yes").is(2, "schedule ns/hourly");
    home.run(&format!("{reencrypt} -i new.txt --yes")).await.is(3, "Keep the old key");
    home.run(&format!("{reencrypt} -i key.txt -i new.txt --yes"))
        .await
        .is(0, "Moved 2 snapshots, 3 change log objects");
    home.run("archive verify bucket/db --latest -i new.txt").await.is(0, "the change log to revision 24");
    home.run("archive verify bucket/db --latest -i key.txt").await.is(1, "none of the keys fits");
    home.run("archive verify bucket/db-eu --all -i key.txt").await.is(0, "intact");
    home.run("archive list bucket/db").await.is(0, "recovery.recipients");
    let listing = home.run("archive list bucket/db --history c1 -o json").await.json();
    let needed = json!({"recipients": [public[public.len() - 16..]], "snapshots": 2, "newestSnapshot": at(20), "changeLog": true});
    assert_eq!((&listing["keys"], &listing["pins"]), (&json!([needed]), &json!({})));
}

#[tokio::test]
async fn a_forgotten_schedule_on_the_same_path_is_listed_and_a_history_can_be_chosen() {
    let home = Home::new();
    home.schedule().await;
    let staging = Origin { cluster_id: "c2".into(), chain: None, ..origin(30) };
    home.archive("bucket/db")
        .series("staging", "forgotten")
        .save(at(30), staging, &home.encrypted, once(snapshot(30)))
        .await
        .unwrap();
    home.run("archive verify bucket/db --latest -i key.txt").await.is(1, "c1 (schedule ns/hourly").is(1, "--history");
    home.run("archive verify bucket/db --latest -i key.txt --history c1").await.is(0, "change log to revision 24");
    home.run("archive list bucket/db").await.is(0, "HISTORY").is(0, "staging/forgotten");
    let only = home.run("archive list bucket/db --history c1 -o json").await.json();
    assert_eq!((only["snapshots"].as_array().unwrap().len(), &only["histories"][0]["to"]["revision"]), (2, &json!(24)));
    home.run("archive list bucket/db --history c9").await.is(1, "no history");
    home.run("archive list bucket/db --include-deleted").await.is(2, "s3:// only");
}
