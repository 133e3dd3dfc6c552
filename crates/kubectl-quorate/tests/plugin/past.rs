//! The commands that read a cluster's past.

use std::{
    fs::{self, File},
    io::Write,
    sync::{Arc, Mutex},
    time::SystemTime,
};

use axum::{Router, routing::get};
use base64::{Engine, prelude::BASE64_STANDARD};
use quorate_archive::{AuthVersion, Encoding, Kit, Moment, Origin, Revision, Segment};
use quorate_history::{
    Change, Snapshot,
    testing::{self, delete, put},
};
use serde_json::json;

use crate::{Home, at, once, origin};

const BINARY: Change = Change { key: b"/bin/\x1b[2J\xff", value: Some(b"\0\xff\n"), lease: 0 };
const LEASED: Change = Change { key: b"/lock", value: Some(b"held"), lease: 7 };

/// Revisions 2 to 8. Each is seen in the minute of its number, after 1970 began.
fn revisions() -> Vec<Vec<Change<'static>>> {
    vec![
        vec![put("/app/a", "one"), put("/app/b", "two")],
        vec![put("/config", "old"), put("/same", "s")],
        vec![put("/app/a", "three"), BINARY],
        vec![put("/app/c", "in the log"), LEASED],
        vec![delete("/app/a"), delete("/app/b"), delete("/app/c")],
        vec![put("/config", "new"), put("/same", "s")],
        vec![put("/later", "x")],
    ]
}

fn snapshot(member: &str, revision: i64) -> Vec<u8> {
    testing::snapshot(member, "3.5.0", &revisions()[..revision as usize - 1]).unwrap()
}

impl Home {
    /// An encrypted snapshot under `bucket/db`, and its log up to `end`.
    async fn chain(&self, name: &str, cluster: &str, (base, end): (i64, i64), minutes_later: i64) {
        let (series, time) = (self.archive("bucket/db").series("ns", "hourly"), |number| (number + minutes_later) * 60);
        let (started_at, chain) = (at(time(base)), Some(name.to_owned()));
        let at_most = Some(Moment { revision: base, time: started_at });
        let origin = Origin { started_at, at_most, chain, cluster_id: cluster.into(), ..origin(base) };
        series.save(started_at, origin, &self.encrypted, once(snapshot(cluster, base))).await.unwrap();
        for number in base + 1..=end {
            let change = |change: &Change| quorate_archive::Change {
                key: change.key.into(),
                value: change.value.map(Into::into),
                lease: change.lease,
            };
            let changes = revisions()[number as usize - 2].iter().map(change).collect();
            let revisions = vec![Revision { number, seen_at: time(number) * 1000, changes, ..Revision::default() }];
            series.chain(name).append(&Segment { revisions, leases: [(7, 30)].into() }, &self.encrypted).await.unwrap();
        }
    }

    async fn with_log() -> Self {
        let home = Self::new();
        home.chain("c", "c1", (3, 8), 0).await;
        home
    }

    fn revision_of(&self, name: &str) -> i64 {
        let mut snapshot = Snapshot::open(File::open(self.path(name)).unwrap()).unwrap();
        snapshot.verify().unwrap().unwrap();
        snapshot.revision()
    }

    fn names(&self, folder: &str) -> Vec<String> {
        let entries = fs::read_dir(self.path(folder)).unwrap();
        let mut names: Vec<_> = entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect();
        names.sort();
        names
    }
}

/// The commands that a text suggests.
fn commands(text: &str) -> Vec<&str> {
    text.lines().filter(|line| line.starts_with("  kubectl ")).collect()
}

#[tokio::test]
async fn a_download_of_the_latest_point_includes_the_log() {
    let home = Home::with_log().await;
    for (flags, revision, keys) in [
        ("--latest", 8, "5 keys"),
        ("--to-revision 5", 5, "7 keys"),
        ("--to-time 1970-01-01T00:06:30Z", 6, "4 keys"),
        ("--to-revision 3", 3, "4 keys"),
    ] {
        let written = home.run(&format!("archive download bucket/db {revision}.db -i key.txt {flags} -o json")).await;
        assert_eq!(written.is(0, "").json()["revision"], revision);
        assert_eq!(home.revision_of(&format!("{revision}.db")), revision);
        assert!(!written.err.contains("warning"), "{written:?}");
        let verdict = home.run(&format!("archive verify {revision}.db -o json")).await.json();
        assert_eq!(verdict["sha256"], written.json()["sha256"]);
        home.run(&format!("archive keys {revision}.db")).await.is(0, keys);
    }
    assert!(fs::read(home.path("3.db")).unwrap() == snapshot("c1", 3));
    home.run("archive download bucket/db 9.db -i key.txt --to-revision 9").await.is(1, "after the last point");
    fs::remove_file(home.path("bucket/db.log/ns/hourly/c/00000000000000000006.seg")).unwrap();
    home.run("archive download bucket/db 9.db -i key.txt --latest").await.is(3, "lacks revision 6");
    home.run("archive list bucket/db").await.is(0, "then lacks revision 6");
    home.run("archive log bucket/db -i key.txt").await.is(0, "the log of ns/hourly lacks revision 6");
    assert_eq!(home.names(""), ["3.db", "5.db", "6.db", "8.db", "bucket", "key.txt", "tmp"]);
}

#[tokio::test]
async fn force_destroys_only_an_earlier_snapshot_of_the_same_cluster() {
    let home = Home::new();
    home.write("new", snapshot("ours", 5));
    home.write("cut", &snapshot("ours", 5)[..1024]);
    home.run("archive download new out/db").await.is(1, "cannot write out/db");
    let earlier = snapshot("ours", 4);
    for (old, is_kept) in [
        (earlier.clone(), false),
        (Vec::new(), false),
        (snapshot("ours", 6), true),
        (snapshot("another", 4), true),
        (testing::snapshot("ours", "3.5.0", &[vec![put("of an earlier life", "")]]).unwrap(), true),
        (earlier[..earlier.len() - 32].to_vec(), true),
        (b"AGE-SECRET-KEY-1".to_vec(), true),
    ] {
        home.write("out/db", &old);
        home.run("archive download new out/db").await.is(1, "exists");
        home.run("archive download cut out/db --force").await.is(3, "damaged");
        assert!(fs::read(home.path("out/db")).unwrap() == old);

        let written = home.run("archive download new out/db --force -o json").await.is(0, "").json();
        assert_eq!((home.revision_of("out/db"), home.names("out").len()), (5, 1 + usize::from(is_kept)));
        assert!(written["kept"].as_str().map(|name| fs::read(home.path(name)).unwrap()) == is_kept.then_some(old));
        fs::remove_dir_all(home.path("out")).unwrap();
    }
}

#[tokio::test]
async fn the_advice_after_a_cluster_has_started_afresh_keeps_the_log() {
    let home = Home::with_log().await;
    home.chain("d", "c2", (2, 2), 60).await;
    let refusal = home.run("archive download bucket/db good.db -i key.txt --latest").await;
    let time = refusal.is(1, "--to-time").err.split("the time ").nth(1).unwrap().split(',').next().unwrap();
    home.run(&format!("archive download bucket/db good.db -i key.txt --to-time {time}"))
        .await
        .is(0, "Wrote revision 8");

    let ahead = refusal.err.split('"').nth(3).unwrap();
    home.run(&format!("archive download {ahead} alone.db -i key.txt --latest")).await.is(2, "goes on to revision 8");
    let alone = home.run(&format!("archive download {ahead} alone.db -i key.txt")).await;
    let words = alone.is(0, "Wrote revision 3").err.split("For that, name ").nth(1).unwrap().lines().next().unwrap();
    home.shell(&format!("kubectl quorate archive download {words} all.db -i key.txt")).await.is(0, "Wrote revision 8");
}

#[tokio::test]
async fn a_download_with_users_that_have_changed_since_has_to_be_asked_for() {
    let home = Home::with_log().await;
    let chain = home.archive("bucket/db").series("ns", "hourly").chain("c");
    chain.mark_users(AuthVersion(5), Moment { revision: 5, time: at(300) }).await.unwrap();
    let download = async |flags| home.run(&format!("archive download bucket/db db -i key.txt --force {flags}")).await;
    download("--latest").await.is(1, "--accept-older-users");
    download("--to-revision 5").await.is(0, "Wrote revision 5");
    download("--latest --accept-older-users").await.is(0, "Wrote revision 8");
    home.run("archive keys bucket/db -i key.txt").await.is(0, "5 keys");
}

#[tokio::test]
async fn an_accident_is_found_from_the_bucket_alone_by_following_what_is_printed() {
    let home = Home::with_log().await;
    let summary = home.run("archive log bucket --summary -i key.txt").await;
    summary.is(0, "Most deletes: 3 keys under /app/, at 1970-01-01 00:06+00:00, after revision 5.");
    let [keys, download] = commands(&summary.out)[..] else { panic!("{summary:?}") };
    home.shell(keys).await.is(0, "/app/c").is(0, "3 keys");
    home.shell(download).await.is(0, "etcdutl snapshot restore before.db");
    assert_eq!(home.run("archive get before.db /app/c").await.out, "in the log");
    assert_eq!(home.names("tmp"), [""; 0]);
}

#[tokio::test]
async fn a_schedule_is_found_in_the_folders_of_a_bucket_but_never_guessed() {
    let home = Home::with_log().await;
    home.shell("mkdir -p top/team && mv bucket top/team/prod").await.is(0, "");
    home.run("archive keys top -i key.txt").await.is(0, "Revision 8, from top/team/prod/db_v3");
    home.run("archive list top").await.is(1, "schedules have backups at top/team/prod/db");
    home.shell("cp -r top/team/prod top/test").await.is(0, "");
    home.run("archive log top/ -i key.txt").await.is(2, "top/team/prod/db, top/test/db");
    home.shell("mkdir top/test/{1..200}").await.is(0, "");
    home.run("archive keys top/test -i key.txt").await.is(2, "too many folders");
}

#[tokio::test]
async fn the_log_is_narrowed_and_goes_on_past_a_gap() {
    let home = Home::new();
    home.chain("c", "c1", (2, 5), 0).await;
    home.chain("d", "c1", (6, 8), 0).await;
    for (flags, expected) in [
        ("*", json!([3, 3, 4, 4, 5, 5, 7, 7, 8])),
        ("/app/*", json!([4, 5])),
        ("--deletes", json!([])),
        ("--from-revision 4 --to-revision 7", json!([5, 5, 7, 7])),
        ("--from-time 1970-01-01T00:03Z --to-time 1970-01-01T00:04:30Z", json!([4, 4])),
        ("--from-time 1970-01-01T00:07Z", json!([8])),
    ] {
        let rows = home.run(&format!("archive log bucket/db -i key.txt -o json {flags}")).await.is(0, "").json();
        assert_eq!(json!(rows.as_array().unwrap().iter().map(|row| &row["revision"]).collect::<Vec<_>>()), expected);
    }
    let ran = home.run("archive log bucket/db -i key.txt").await;
    assert!(!ran.is(0, "no change log leads from revision 5").is(0, r"/bin/\x1b[2J\xff").out.contains('\u{1b}'));
    home.run("archive log bucket/db -i key.txt --from-time 1h").await.is(0, "has nothing in that range");
    home.run("archive log bucket/db -i key.txt /app/").await.is(0, "For a prefix, write '/app/*'");
    home.run("archive diff bucket/db -i key.txt --from-revision 5 --to-revision 6").await.is(0, "3 deleted");
    let yaml = home.run("archive log bucket/db -i key.txt -o yaml").await.out;
    assert_eq!(serde_saphyr::from_str::<Vec<serde_json::Value>>(&yaml).unwrap().len(), 9);
}

#[tokio::test]
async fn keys_and_values_come_back_exactly_at_a_time_in_the_local_zone() {
    let home = Home::with_log().await;
    let local = "TZ=CET-1 kubectl quorate archive get bucket/db /app/c -i key.txt --to-time '1970-01-01 01:05'";
    assert_eq!(home.shell(local).await.is(0, "--to-time is 1970-01-01 01:05:00+01:00").out, "in the log");
    home.run("archive get bucket/db /app/c -i key.txt").await.is(1, "no key /app/c at revision 8");
    home.shell(r"kubectl quorate archive get bucket/db '/bin/\x1b[2J\xff' -i key.txt >value").await.is(0, "");
    assert_eq!(fs::read(home.path("value")).unwrap(), BINARY.value.unwrap());
    let row = home.run(r"archive get bucket/db /bin/\x1b[2J\xff -i key.txt -o json").await.json();
    assert_eq!([&row["keyBase64"], &row["valueBase64"]], [&json!(BASE64_STANDARD.encode(BINARY.key)), &json!("AP8K")]);
    assert_eq!(
        home.run("archive keys bucket/db /*c* -i key.txt --to-revision 7 -o json").await.json(),
        json!([
            {"key": "/config", "size": 3, "createRevision": 3, "modRevision": 7, "version": 2, "lease": null},
            {"key": "/lock", "size": 4, "createRevision": 5, "modRevision": 5, "version": 1, "lease": "0000000000000007"},
        ])
    );
}

#[tokio::test]
async fn a_diff_ends_with_commands_that_run() {
    let home = Home::with_log().await;
    let report = home.run("archive diff bucket/db -i key.txt --from-revision 4 -o json").await.is(0, "").json();
    let changes = report["changes"].as_array().unwrap().iter();
    let changes: Vec<_> = changes.map(|row| format!("{} {}", row["change"], row["key"]).replace('"', "")).collect();
    assert_eq!(changes, ["deleted /app/a", "deleted /app/b", "changed /config", "added /later", "added /lock"]);

    let diff = home.run("archive diff bucket/db /app/* -i key.txt --from-time 1970-01-01T00:04:10Z").await;
    let [one, all] = commands(&diff.is(0, "0 added, 0 changed, 2 deleted").out)[..] else { panic!("{diff:?}") };
    assert_eq!(home.shell(&format!("etcdctl() {{ echo \"$@\" $(cat); }}; {one}")).await.out, "put /app/a three\n");
    home.shell(all).await.is(0, "Wrote revision 4");
    home.run("archive diff bucket/db -i key.txt").await.is(2, "--from-time");
    home.run("archive diff bucket/db -i key.txt --from-revision 5 --to-revision 4").await.is(2, "is after");
}

#[tokio::test]
async fn space_is_counted_by_prefix_live_and_as_history() {
    let home = Home::with_log().await;
    let rows = home.run("archive du bucket/db -i key.txt --to-revision 5 -o json").await.is(0, "").json();
    assert_eq!(rows[0], json!({"prefix": "/app/", "keys": 3, "bytes": 36, "historyChanges": 1, "historyBytes": 9}));
    let rows = home.run("archive du bucket/db /app/* -i key.txt --depth 0 -o json").await.json();
    assert_eq!(rows, json!([{"prefix": "/", "keys": 0, "bytes": 0, "historyChanges": 7, "historyBytes": 63}]));
    home.run("archive du bucket/db -i key.txt").await.is(0, "(total)");
}

#[tokio::test]
async fn a_lone_snapshot_is_read_however_it_was_packed_and_holds_its_history() {
    let (home, file) = (Home::new(), snapshot("m", 8));
    let mut gzip = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    gzip.write_all(&file).unwrap();
    home.write("db.gz", gzip.finish().unwrap());
    home.write("member/snap/db", &file[..file.len() - 32]);
    home.shell("tar czf member.tgz member").await.is(0, "");

    home.run("archive verify db.gz").await.is(0, "intact");
    home.shell("cat db.gz | kubectl quorate archive verify /dev/stdin").await.is(0, "intact");
    for name in ["member/snap/db", "member.tgz"] {
        home.run(&format!("archive verify {name}")).await.is(1, "has no checksum");
        home.run(&format!("archive download {name} out --force")).await.is(0, "could not be verified");
        assert!(fs::read(home.path("out")).unwrap() == file);
    }
    assert_eq!(home.run("archive get db.gz /app/a --to-revision 3").await.out, "one");
    home.run("archive log db.gz --summary").await.is(0, "Most deletes: 3 keys under /app/, after revision 5.");
    assert_eq!(home.run("archive log db.gz --deletes -o json").await.json().as_array().unwrap().len(), 3);
    home.run("archive download db.gz 5.db --to-revision 5").await.is(0, "TTL of 1 lease is not known");
    home.run("archive keys 5.db --to-revision 4").await.is(1, "holds the revisions 5 to 5");
    home.run("archive log db.gz --to-revision 9").await.is(1, "holds the revisions 1 to 8");
    home.run("archive keys db.gz --to-time 10m").await.is(2, "holds no times");

    let mut flipped = file.clone();
    flipped[1500] ^= 1;
    home.write("flipped", flipped);
    home.run("archive keys flipped").await.is(3, "does not match its own SHA-256");
    home.run("archive keys key.txt").await.is(3, "no etcd database");
    home.run("archive keys absent").await.is(1, "does not exist");
}

/// Serves `routes` on loopback, and returns the address.
pub async fn serve(routes: Router) -> String {
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = format!("http://{}", listener.local_addr().unwrap());
    tokio::spawn(axum::serve(listener, routes).into_future());
    address
}

/// A store with the one object `bucket/once`, whose ETag and content can be changed.
async fn store(home: &Home) -> (String, Arc<Mutex<(&'static str, Vec<u8>)>>) {
    home.archive("once").save(origin(4), &home.encrypted, once(snapshot("m", 4))).await.unwrap();
    let object = Arc::new(Mutex::new(("first", fs::read(home.path("once")).unwrap())));
    let served = object.clone();
    let read = get(async move || {
        let (etag, content) = served.lock().unwrap().clone();
        ([("etag", etag), ("last-modified", "Thu, 01 Jan 2026 00:00:00 GMT")], content)
    });
    (serve(Router::new().route("/bucket/once", read)).await, object)
}

#[tokio::test]
async fn a_snapshot_is_downloaded_once_and_kept_only_as_it_is_stored() {
    let home = Home::new();
    let (endpoint, object) = store(&home).await;
    let run = async |words: &str| {
        let keys = "AWS_ACCESS_KEY_ID=a AWS_SECRET_ACCESS_KEY=s";
        home.run(&format!("{keys} archive {words} s3://bucket/once --endpoint {endpoint} -i key.txt")).await
    };
    run("keys --no-cache").await.is(0, "5 keys");
    assert!(!home.path(".cache").exists());
    run("keys").await.is(0, "5 keys");
    let cached = home.path(".cache/kubectl-quorate").join(&home.names(".cache/kubectl-quorate")[0]);
    assert!(fs::read(&cached).unwrap() == fs::read(home.path("once")).unwrap());
    assert_eq!(home.names("tmp"), [""; 0]);

    object.lock().unwrap().1.truncate(300);
    run("keys").await.is(0, "5 keys");
    run("verify").await.is(3, "damaged");
    File::open(&cached).unwrap().set_modified(SystemTime::UNIX_EPOCH).unwrap();
    run("keys").await.is(3, "damaged");
    assert_eq!(home.names(".cache/kubectl-quorate"), [""; 0]);
    for (etag, revision, words) in [("first", 3, "4 keys"), ("second", 2, "2 keys")] {
        *object.lock().unwrap() = (etag, snapshot("m", revision));
        run("keys").await.is(0, words);
    }
}

#[tokio::test]
async fn an_etcdbackup_gives_its_store_and_keys_but_never_gets_the_users_own() {
    let home = Home::new();
    let (endpoint, _) = store(&home).await;
    let backup = |secret: Option<&str>| {
        let s3 = json!({"path": "bucket/once", "endpoint": endpoint, "forcePathStyle": true, "awsSecret": secret});
        let spec = json!({"etcdCluster": {"name": "db"}, "storageType": "S3", "s3": s3});
        json!({"metadata": {"name": "once", "namespace": "ns"}, "spec": spec})
    };
    let secret = |key: &str, value: &[u8]| json!({"metadata": {}, "data": {key: BASE64_STANDARD.encode(value)}});
    let backups = "/apis/etcd.database.coreos.com/v1beta2/namespaces/ns/etcdbackups";
    let objects = [
        (format!("{backups}/once"), backup(Some("aws"))),
        (format!("{backups}/ambient"), backup(None)),
        ("/api/v1/namespaces/ns/secrets/key".into(), secret("key.txt", &fs::read(home.path("key.txt")).unwrap())),
        (
            "/api/v1/namespaces/ns/secrets/aws".into(),
            secret("credentials", b"[default]\naws_access_key_id = a\naws_secret_access_key = s"),
        ),
    ];
    let route = |routes: Router, (path, object): (String, serde_json::Value)| {
        routes.route(&path, get(async move || object.to_string()))
    };
    let kubernetes = format!("-n ns --server {}", serve(objects.into_iter().fold(Router::new(), route)).await);
    let diff =
        home.run(&format!("archive diff etcdbackup/once --from-revision 2 --decryption-secret key {kubernetes}")).await;
    home.shell(commands(&diff.is(0, "3 added, 1 changed").out)[0]).await.is(0, "Wrote revision 2");

    let own =
        format!("AWS_ACCESS_KEY_ID=a AWS_SECRET_ACCESS_KEY=s archive keys etcdbackup/ambient -i key.txt {kubernetes}");
    home.run(&own).await.is(2, "your own credentials");
    home.run(&format!("{own} --endpoint {endpoint}")).await.is(0, "5 keys");
}

#[tokio::test]
async fn recover_falls_back_to_an_older_kit_of_the_same_history() {
    let home = Home::with_log().await;
    let (archive, plain) = (home.archive("bucket/db"), Encoding::new(false, &[]).unwrap());
    let write = async |slot, written_at, encoding: &Encoding| {
        let cluster = json!({"metadata": {"name": "db"}, "spec": {"size": 1}});
        let spec = json!({"storageType": "S3", "s3": {"path": "bucket/db", "awsSecret": "aws"}});
        let kit = Kit::new(at(written_at), cluster, json!({"metadata": {"name": "hourly"}, "spec": spec}), None);
        let key = archive.series("ns", "hourly").kit_key(at(slot), at(written_at), "");
        archive.write_kit(&key, &kit, encoding).await.unwrap();
    };
    let recover = "recover bucket/db -i key.txt --dry-run";
    write(60, 60, &home.encrypted).await;
    write(180, 300, &plain).await;
    home.run(recover).await.is(3, "may be forged").is(3, "--no-kit");

    write(180, 240, &home.encrypted).await;
    // A folder gets as far as the plan, which needs a store.
    home.run(recover).await.is(2, "The kit of 1970-01-01T00:04:00Z is used instead").is(2, "pods cannot read");
}
