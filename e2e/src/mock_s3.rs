//! An S3 in memory, for what MinIO cannot be made to do. It takes small objects only, and checks no signature.

use std::{
    collections::{BTreeMap, HashMap},
    ops::Bound,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
};

use anyhow::Result;
use axum::{
    Router,
    response::{IntoResponse, Response},
};
use bytes::Bytes;
use http::{HeaderMap, Method, StatusCode, Uri};
use reqwest::Url;
use tokio::{net::TcpListener, task::JoinSet};

use crate::{Bucket, Testbed};

const PAGE: usize = 1000;

/// It closes when dropped.
pub struct MockS3 {
    url: String,
    contents: Arc<Mutex<Contents>>,
    _server: JoinSet<std::io::Result<()>>,
}

type MakeUp = Box<dyn Fn(&str) -> String + Send>;

/// The one bucket, whatever it is called.
#[derive(Default)]
pub struct Contents {
    /// The content of a key with `None` comes from `make_up` when it is read.
    pub objects: BTreeMap<String, Option<Bytes>>,
    pub make_up: Option<MakeUp>,
    pub lists_nothing: bool,
}

impl MockS3 {
    pub async fn open(testbed: &Testbed) -> Result<Self> {
        let listener = TcpListener::bind((testbed.hub, 0)).await?;
        let (url, contents) = (testbed.url(listener.local_addr()?.port()), Arc::<Mutex<Contents>>::default());
        let (mut server, shared) = (JoinSet::new(), contents.clone());
        let answer = move |method: Method, uri: Uri, headers: HeaderMap, body: Bytes| async move {
            shared.lock().unwrap_or_else(PoisonError::into_inner).answer(&method, &uri, &headers, body)
        };
        server.spawn(axum::serve(listener, Router::new().fallback(answer)).into_future());
        Ok(Self { url, contents, _server: server })
    }

    /// For specs that should use this store, with the name and the Secret of `bucket`.
    pub fn in_place_of(&self, bucket: &Bucket) -> Bucket {
        let mut mock = bucket.clone();
        mock.endpoint.clone_from(&self.url);
        mock
    }

    pub fn contents(&self) -> MutexGuard<'_, Contents> {
        self.contents.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Contents {
    fn answer(&mut self, method: &Method, uri: &Uri, headers: &HeaderMap, body: Bytes) -> Response {
        // The colon is the only character of a test's keys that is escaped.
        let key = uri.path()[1..].split_once('/').unwrap_or_default().1.replace("%3A", ":");
        match *method {
            Method::GET if key.is_empty() => self.list(uri).into_response(),
            Method::PUT if headers.contains_key("if-none-match") && self.objects.contains_key(&key) => {
                StatusCode::PRECONDITION_FAILED.into_response()
            }
            Method::PUT => {
                self.objects.insert(key, Some(body));
                [("etag", "e")].into_response()
            }
            Method::DELETE => {
                self.objects.remove(&key);
                StatusCode::NO_CONTENT.into_response()
            }
            _ => self.get(&key, headers).unwrap_or_else(|| StatusCode::NOT_FOUND.into_response()),
        }
    }

    fn get(&self, key: &str, request: &HeaderMap) -> Option<Response> {
        let object = self.objects.get(key)?.clone().or_else(|| Some(self.make_up.as_ref()?(key).into()))?;
        let headers = [("etag", "e"), ("last-modified", "Thu, 01 Jan 2026 00:00:00 GMT")];
        let range = request.get("range").and_then(|range| range.to_str().ok()?.strip_prefix("bytes=")?.split_once('-'));
        let Some((from, to)) = range else { return Some((headers, object).into_response()) };
        let (from, to) = (from.parse().ok()?, to.parse().unwrap_or(usize::MAX).min(object.len().checked_sub(1)?));
        let range = [("content-range", format!("bytes {from}-{to}/{}", object.len()))];
        Some((StatusCode::PARTIAL_CONTENT, headers, range, object.get(from..=to)?.to_vec()).into_response())
    }

    fn list(&self, uri: &Uri) -> String {
        let url = Url::parse(&format!("http://store{uri}"));
        let query: HashMap<_, _> = url.iter().flat_map(Url::query_pairs).collect();
        let parameter = |name| query.get(name).map_or("", |value| &**value);
        let (prefix, after) = (parameter("prefix"), parameter("start-after").max(parameter("continuation-token")));
        let (mut last, mut objects, mut folders) = (after.max(prefix).to_owned(), String::new(), String::new());
        for _ in 0..PAGE {
            let next = self.objects.range::<str, _>((Bound::Excluded(last.as_str()), Bound::Unbounded)).next();
            let Some((key, content)) = next.filter(|(key, _)| key.starts_with(prefix) && !self.lists_nothing) else {
                return format!("<R>{objects}{folders}</R>");
            };
            if let Some(at) = key[prefix.len()..].find('/').filter(|_| parameter("delimiter") == "/") {
                let folder = &key[..=prefix.len() + at];
                folders += &format!("<CommonPrefixes><Prefix>{folder}</Prefix></CommonPrefixes>");
                last = format!("{folder}~");
            } else {
                let (size, time) = (content.as_ref().map_or(1, Bytes::len), "2026-01-01T00:00:00Z");
                objects += &format!(
                    "<Contents><Key>{key}</Key><Size>{size}</Size><LastModified>{time}</LastModified></Contents>"
                );
                last.clone_from(key);
            }
        }
        format!("<R><NextContinuationToken>{last}</NextContinuationToken>{objects}{folders}</R>")
    }
}
