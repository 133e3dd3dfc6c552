//! What every store must do, checked against mocks here and against real servers in `real`.

mod fuzz;
mod identity;
mod mock;
#[cfg(feature = "real-stores")]
mod real;

use bytes::Bytes;
use futures::TryStreamExt;
use http::Method;
use object_store::ObjectStoreExt;
use quorate_net::{Connector, Proxies};

use self::mock::{Dialect, Mock};
use super::{Access, Provider, Store};
use crate::{
    Error, SecretData,
    testing::{chunks, listed, memory, read, s3_at, serve, snapshot},
};

/// Resolves every name to loopback and sends other addresses to a closed port, so a test reaches only its own servers.
pub(super) fn loopback_only(connector: Connector) -> Connector {
    connector.with_proxies(Proxies::builder().build()).with_route(|host, port| {
        let is_elsewhere = host != "127.0.0.1" && host.parse::<std::net::IpAddr>().is_ok();
        Some(([127, 0, 0, 1], if is_elsewhere { 1 } else { port }).into())
    })
}

pub(super) fn secret(pairs: &[(&str, &str)]) -> SecretData {
    pairs.iter().map(|&(key, value)| (key.into(), value.into())).collect()
}

fn access(pairs: &[(&str, &str)]) -> Access {
    Access { secret: Some(secret(pairs)), ..Access::default() }
}

fn aws_keys(id: &str, password: &str) -> Access {
    access(&[("credentials", &format!("[default]\naws_access_key_id = {id}\naws_secret_access_key = {password}\n"))])
}

fn s3(endpoint: &str) -> Provider {
    Provider::S3 { endpoint: Some(endpoint.to_owned()), force_path_style: true, encryption: None }
}

const AWKWARD: &str = "été/50% a+b&c=d:e?#.db";

/// Two whole parts and a short one.
fn large() -> Bytes {
    snapshot(11 << 20)
}

async fn send(store: &Store, key: &str, file: Bytes) -> Result<(), Error> {
    crate::upload::upload(store, key, &crate::Encoding::default(), chunks(file)).await.map(drop)
}

async fn keeps_a_large_snapshot(store: &Store) {
    send(store, AWKWARD, large()).await.unwrap();
    assert!(read(store, AWKWARD).await.unwrap() == large(), "the object differs from what was sent");
    assert_eq!(store.client.get_range(&store.path(AWKWARD).unwrap(), 5..9).await.unwrap(), large().slice(5..9));
    assert_eq!(listed(store.beside("été/50% a+")).await.unwrap(), [AWKWARD]);
    store.delete(AWKWARD).await.unwrap();
    store.delete(AWKWARD).await.unwrap();
    assert_eq!(store.probe(AWKWARD).await.unwrap_err().reason(), "ObjectNotFound");
}

async fn creates_once_and_lists(store: &Store) {
    for key in ["f/db_v2", "f/db", "f/db_v1", "f/db.log/1", "f/db.log/2", "f/db.log/3", "f/other", "fa/db"] {
        assert!(store.create(key, "first").await.unwrap(), "{key}");
    }
    assert!(!store.create("f/db", "second").await.unwrap());
    assert_eq!(read(store, "f/db").await.unwrap(), "first");
    assert_eq!(store.client.get_range(&store.path("f/db").unwrap(), 0..1024).await.unwrap(), "first");
    assert_eq!(store.list("f").await.unwrap().len(), 7);
    assert_eq!(listed(store.objects("f/db.log", Some("f/db.log/1"))).await.unwrap(), ["f/db.log/2", "f/db.log/3"]);
    assert_eq!(listed(store.beside("f/db")).await.unwrap(), ["f/db", "f/db_v1", "f/db_v2"]);
    assert_eq!(listed(store.beside("f/")).await.unwrap(), ["f/db", "f/db_v1", "f/db_v2", "f/other"]);
    assert_eq!(store.folders("f").try_collect::<Vec<_>>().await.unwrap(), ["f/db.log"]);
    assert_eq!(store.objects("fa", None).try_next().await.unwrap().unwrap().size, 5);
    assert!(store.list("absent").await.unwrap().is_empty());
}

async fn replaces_only_what_is_unchanged(store: &Store) {
    store.put("replaced", "first").await.unwrap();
    let before = store.meta("replaced").await.unwrap();
    let written = store.replace("replaced", "second".into(), &before).await.unwrap();
    assert_eq!(written, store.meta("replaced").await.unwrap().e_tag);
    assert_eq!(store.replace("replaced", "third".into(), &before).await.unwrap_err().reason(), "ObjectChanged");
    assert_eq!(read(store, "replaced").await.unwrap(), "second");
    store.delete("replaced").await.unwrap();
    assert_eq!(store.replace("replaced", "third".into(), &before).await.unwrap_err().reason(), "ObjectNotFound");
}

async fn aborts_only_its_keys_uploads(store: &Store) {
    let longer = format!("{AWKWARD}2");
    for key in [AWKWARD, AWKWARD, AWKWARD, &longer] {
        let mut upload = store.client.put_multipart(&store.path(key).unwrap()).await.unwrap();
        upload.put_part("part".into()).await.unwrap();
    }
    assert_eq!(store.abort_uploads(AWKWARD).await.unwrap(), 3);
    assert_eq!(store.abort_uploads(AWKWARD).await.unwrap(), 0);
    assert_eq!(store.abort_uploads(&longer).await.unwrap(), 1);
}

async fn writes_and_is_denied_the_rest(store: &Store) {
    send(store, "blind/db", large()).await.unwrap();
    assert!(store.create("blind/manifest", "first").await.unwrap());
    for denied in [
        store.probe("blind/db").await.map(drop),
        store.list("blind").await.map(drop),
        listed(store.objects("blind", Some("blind/a"))).await.map(drop),
        listed(store.beside("blind/db")).await.map(drop),
        store.delete("blind/db").await,
        store.abort_uploads("blind/db").await.map(drop),
    ] {
        assert!(matches!(denied, Err(Error::Denied { .. })), "{denied:?}");
    }
}

async fn names_the_missing_bucket(store: &Store) {
    for missing in [
        send(store, "k", snapshot(512)).await,
        store.create("k", "x").await.map(drop),
        store.probe("k").await.map(drop),
        store.list("k").await.map(drop),
    ] {
        assert!(matches!(missing, Err(Error::MissingBucket { .. })), "{missing:?}");
    }
}

fn open(mock: &Mock, bucket: &str) -> Store {
    let access = match mock.dialect {
        Dialect::PickyS3(_) => aws_keys(mock::KEY_ID, mock::PASSWORD),
        Dialect::Gcs => access(&[("access-token", mock::PASSWORD)]),
        Dialect::Oss | Dialect::OssDomain => {
            access(&[("accessKeyID", mock::KEY_ID), ("accessKeySecret", mock::PASSWORD), ("region", "eu-west-1")])
        }
    };
    Store::open(&mock.provider(), bucket, &access).unwrap()
}

async fn holds_to_the_contract(dialect: Dialect) {
    let mock = Mock::start(dialect).await;
    let store = open(&mock, mock::BUCKET);
    keeps_a_large_snapshot(&store).await;
    creates_once_and_lists(&store).await;
    replaces_only_what_is_unchanged(&store).await;
    aborts_only_its_keys_uploads(&store).await;
    names_the_missing_bucket(&open(&mock, "absent")).await;
    mock.state().write_only = true;
    writes_and_is_denied_the_rest(&store).await;
    if !matches!(dialect, Dialect::PickyS3(_)) {
        assert!(!store.create("blind/manifest", "second").await.unwrap(), "the store's own condition holds");
    }
}

#[tokio::test]
async fn gcs_holds_to_the_contract() {
    holds_to_the_contract(Dialect::Gcs).await;
}

#[tokio::test]
async fn oss_holds_to_the_contract() {
    holds_to_the_contract(Dialect::Oss).await;
}

#[tokio::test]
async fn oss_is_reached_at_a_domain_that_is_bound_to_the_bucket() {
    let mock = Mock::start(Dialect::OssDomain).await;
    let store = open(&mock, mock::BUCKET);
    keeps_a_large_snapshot(&store).await;
    creates_once_and_lists(&store).await;
    aborts_only_its_keys_uploads(&store).await;
}

#[tokio::test]
async fn a_delete_on_azure_is_tried_again_unless_it_is_refused() {
    for (answers, outcome) in
        [(&[503, 500, 202][..], Ok(())), (&[403], Err("AccessDenied")), (&[503; 4], Err("StoreError"))]
    {
        let left = std::sync::Arc::new(std::sync::Mutex::new(answers.iter()));
        let next = left.clone();
        let answer = move || async move { http::StatusCode::from_u16(*next.lock().unwrap().next().unwrap()).unwrap() };
        let provider = Provider::Azure { endpoint: Some(serve(axum::Router::new().fallback(answer)).await) };
        let store = Store::open(&provider, "c", &access(&[("storage-account", "a"), ("storage-key", "a2V5")])).unwrap();
        assert_eq!(store.delete("k").await.map_err(|error| error.reason()), outcome);
        assert_eq!(left.lock().unwrap().len(), 0);
    }
}

#[test]
fn a_setting_that_cannot_work_is_refused_with_the_edit() {
    let encrypted = |algorithm, key: &str| {
        let encryption = Some(crate::ServerSideEncryption { algorithm, key_id: Some(key.to_owned()) });
        Provider::S3 { endpoint: Some("store.test".into()), force_path_style: true, encryption }
    };
    for (provider, words) in [
        (s3("store.test/b/"), "remove \"/b\" from it. Backups that were taken with it are under \"b/b/\""),
        (encrypted("AES256", "key"), "serverSideEncryption.keyID needs the type aws:kms"),
        (encrypted("aws:kms", "a\nb"), "serverSideEncryption.keyID must be"),
        (Provider::Oss { endpoint: None, custom_domain: true }, "customDomain needs the domain in endpoint"),
    ] {
        let error = Store::open(&provider, "b", &aws_keys("id", "key")).err().unwrap();
        assert!(error.reason() == "InvalidSpec" && error.to_string().contains(words), "{error}");
    }
}

#[tokio::test]
async fn a_picky_s3_holds_to_the_contract() {
    holds_to_the_contract(Dialect::PickyS3(Some(501))).await;
}

#[tokio::test]
async fn the_store_in_memory_lists_like_the_others() {
    creates_once_and_lists(&memory()).await;
}

#[tokio::test]
async fn a_bucket_on_disk_replaces_an_object_without_a_condition() {
    let folder = tempfile::tempdir().unwrap();
    let store = crate::Archive::local(&format!("{}/db", folder.path().display())).unwrap().store;
    replaces_only_what_is_unchanged(&store).await;
    store.put("k", "12345").await.unwrap();
    assert_eq!(crate::fetch::read_whole(&store, "k", 5).await.unwrap(), b"12345");
    assert_eq!(crate::fetch::read_whole(&store, "k", 4).await.unwrap_err().reason(), "TooLarge");
}

#[tokio::test]
async fn a_condition_that_is_refused_is_sent_once_and_one_that_is_ignored_overwrites_nothing() {
    for (answer, puts) in [(Some(400), 9), (None, 8)] {
        let mock = Mock::start(Dialect::PickyS3(answer)).await;
        creates_once_and_lists(&open(&mock, mock::BUCKET)).await;
        assert_eq!(mock.state().requests.iter().filter(|(method, _)| method == Method::PUT).count(), puts);
    }
}

#[tokio::test]
async fn a_byte_that_changes_in_transit_fails_the_write() {
    for dialect in [Dialect::PickyS3(None), Dialect::Gcs, Dialect::Oss] {
        let mock = Mock::start(dialect).await;
        mock.state().corrupt = true;
        let store = open(&mock, mock::BUCKET);
        for result in [send(&store, "k", large()).await, store.create("k", "x").await.map(drop)] {
            assert!(result.unwrap_err().to_string().contains("BadDigest"));
        }
        assert!(store.list("").await.unwrap().is_empty());
    }
}

#[tokio::test]
async fn a_redirect_is_not_a_stored_object() {
    let login = axum::routing::any(|| async { [("etag", "e")] });
    let proxy =
        axum::Router::new().route("/login", login).fallback(|| async { axum::response::Redirect::to("/login") });
    let message = send(&s3_at(&serve(proxy).await), "k", snapshot(512)).await.unwrap_err().to_string();
    assert!(message.contains("303"), "{message}");
}

#[tokio::test]
async fn a_listing_that_is_huge_or_never_ends_is_an_error() {
    let page = "<R><NextContinuationToken>t</NextContinuationToken><Contents><Key>k</Key><Size>1</Size>\
                <LastModified>2026-01-01T00:00:00Z</LastModified></Contents></R>";
    for (body, cause) in [(Bytes::from(page), "repeats a page"), (vec![b' '; 9 << 20].into(), "limit")] {
        let store = s3_at(&serve(axum::Router::new().fallback(move || async move { body })).await);
        for result in [store.list("").await, listed(store.beside("k")).await] {
            let message = result.unwrap_err().to_string();
            assert!(message.contains(cause), "{message}");
        }
    }
}
