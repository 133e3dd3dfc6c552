//! Fixtures shared by this crate's tests.

mod tiered;

use std::{
    num::NonZeroUsize,
    ops::RangeInclusive,
    sync::{Arc, LazyLock},
    time::Duration,
};

use age::secrecy::ExposeSecret;
use bytes::Bytes;
use futures::{Stream, TryStreamExt, stream};
use jiff::Timestamp;
use object_store::{ObjectStoreExt, memory::InMemory};
use proptest::test_runner::{Config, RngSeed};

pub use self::tiered::Tiered;
use crate::{
    Access, Archive, Change, Count, Encoding, Error, Keys, Manifest, Moment, Origin, Provider, Retention, Revision,
    SecretData, Segment, names,
    store::{Store, list::Object},
    upload::Uploaded,
};

pub fn seeded() -> Config {
    Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}

pub fn at(second: i64) -> Timestamp {
    Timestamp::from_second(second).unwrap()
}

pub fn origin(revision: i64, second: i64) -> Origin {
    let (etcd_version, cluster_id, member_id) = ("3.5.30".into(), "c1".into(), "a2".into());
    Origin {
        started_at: at(second),
        revision,
        etcd_version,
        cluster_id,
        member_id,
        at_most: None,
        possibly_stale: false,
        unscheduled: false,
        schedule_age: Some(second),
        chain: None,
        auth_version: None,
        recipients: Vec::new(),
        format: Default::default(),
    }
}

/// With `newest` 0, all snapshots are kept.
pub fn keeping(newest: usize, window_seconds: u64) -> Retention {
    Retention {
        count: NonZeroUsize::new(newest).map_or(Count::All, Count::Newest),
        window: Some(Duration::from_secs(window_seconds)),
        in_use: Vec::new(),
    }
}

#[allow(deprecated)]
static IDENTITY: LazyLock<age::x25519::Identity> = LazyLock::new(age::x25519::Identity::generate);

pub fn private_key() -> String {
    IDENTITY.to_string().expose_secret().to_owned()
}

pub fn public_key() -> String {
    IDENTITY.to_public().to_string()
}

pub fn private_keys() -> Keys {
    Keys::read(&[("key".to_owned(), private_key().into())].into()).unwrap()
}

/// Plain, compressed, encrypted, and both.
pub fn encodings() -> [Encoding; 4] {
    [(false, 0), (true, 0), (false, 1), (true, 1)]
        .map(|(zstd, keys)| Encoding::new(zstd, &[public_key()][..keys]).unwrap())
}

/// Each revision is seen at the second of the same number.
pub fn segment(numbers: RangeInclusive<i64>) -> Segment {
    let changes = vec![Change { key: "key".into(), value: Some("value".into()), lease: 0 }];
    let revision =
        |number| Revision { number, seen_at: number * 1000, changes: changes.clone(), ..Revision::default() };
    Segment { revisions: numbers.map(revision).collect(), leases: Default::default() }
}

/// At `bucket/db`.
pub fn archive(store: &Store) -> Archive {
    Archive::over(store.client.clone(), "bucket/db").unwrap()
}

/// `database` bytes with a prime period, so that swapped parts show, followed by their SHA-256.
pub fn snapshot(database: usize) -> Bytes {
    let mut file = (0..251).collect::<Vec<u8>>().repeat(database / 251 + 1);
    file.truncate(database);
    let digest = ring::digest::digest(&ring::digest::SHA256, &file);
    file.extend_from_slice(digest.as_ref());
    file.into()
}

pub fn chunks(file: Bytes) -> impl Stream<Item = Result<Bytes, String>> {
    stream::iter((0..file.len()).step_by(30_000).map(move |at| Ok(file.slice(at..file.len().min(at + 30_000)))))
}

pub fn memory() -> Store {
    Store::new(Arc::new(InMemory::new()), "bucket", Vec::new())
}

/// Serves on loopback until the test ends, and returns the address.
pub async fn serve(router: axum::Router) -> String {
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = format!("http://{}", listener.local_addr().unwrap());
    tokio::spawn(axum::serve(listener, router).into_future());
    address
}

pub fn s3_at(address: &str) -> Store {
    let file = "[default]\naws_access_key_id=id\naws_secret_access_key=secret-key\naws_session_token=session-token";
    let provider = Provider::S3 { endpoint: Some(address.to_owned()), force_path_style: true, encryption: None };
    let secret = Some(SecretData::from([("credentials".into(), file.into())]));
    Store::open(&provider, "bucket", &Access { secret, ..Access::default() }).unwrap()
}

pub async fn write(store: &Store, key: &str, bytes: Bytes) {
    store.client.put(&store.path(key).unwrap(), bytes.into()).await.unwrap();
}

pub async fn read(store: &Store, key: &str) -> Option<Bytes> {
    store.client.get(&store.path(key).unwrap()).await.ok()?.bytes().await.ok()
}

pub async fn keys(store: &Store) -> Vec<String> {
    store.list("").await.unwrap()
}

pub async fn listed(objects: impl Stream<Item = Result<Object, Error>>) -> Result<Vec<String>, Error> {
    objects.map_ok(|object| object.key).try_collect().await
}

impl Store {
    pub async fn list(&self, folder: &str) -> Result<Vec<String>, Error> {
        listed(self.objects(folder, None)).await
    }
}

/// Of a snapshot in `chain` that holds exactly `revision`, at the second of that number.
pub fn logged(chain: &str, revision: i64) -> Origin {
    let at_most = Some(Moment { revision, time: at(revision) });
    Origin { chain: Some(chain.to_owned()), at_most, ..origin(revision, revision) }
}

/// Gives the schedule `ns/s` these backups, without the cost of uploads. Returns the last one's manifest.
pub async fn backups(store: &Store, origins: impl IntoIterator<Item = Origin>) -> Manifest {
    let mut last = None;
    for origin in origins {
        let (key, slot) = (names::snapshot("db", &origin), origin.started_at);
        let uploaded = Uploaded { size: 1, sha256: String::new(), decoded_size: None };
        let manifest = last.insert(Manifest::new(&key, uploaded, Some(slot), origin));
        write(store, &key, "x".into()).await;
        write(store, &names::manifest("db", "ns/s", slot), manifest.to_json().unwrap()).await;
    }
    last.unwrap()
}
