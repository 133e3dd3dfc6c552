//! Strict stand-ins for stores that have no usable emulator. They refuse whatever their API does not document.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex, MutexGuard},
};

use axum::response::{IntoResponse, Response};
use base64::{Engine, prelude::BASE64_STANDARD};
use bytes::Bytes;
use http::{HeaderMap, Method, StatusCode, request::Parts};
use md5::{Digest, Md5};
use quick_xml::escape::escape;
use ring::{digest, hmac};

use crate::{Provider, testing::serve};

pub const BUCKET: &str = "my-bucket";
pub const KEY_ID: &str = "key-id";
pub const PASSWORD: &str = "pass-word";
const OSS_HOST: &str = "oss-eu-west-1.aliyuncs.test";
const OSS_DOMAIN: &str = "backups.example.test";
/// Small, so that every listing has several pages.
const PAGE: usize = 2;
const MIN_PART: usize = 5 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Dialect {
    /// Wants equal parts and a `Content-MD5`, and knows no checksum header. Answers `If-None-Match` with this
    /// status, or ignores it.
    PickyS3(Option<u16>),
    Gcs,
    Oss,
    /// OSS at a domain that is bound to the bucket.
    OssDomain,
}

#[derive(Default)]
pub struct State {
    pub write_only: bool,
    /// Flips a bit of each body that is put.
    pub corrupt: bool,
    pub requests: Vec<(Method, HeaderMap)>,
    objects: BTreeMap<String, Bytes>,
    /// The parts, by key and upload ID.
    uploads: BTreeMap<(String, String), BTreeMap<u32, Bytes>>,
}

pub struct Mock {
    pub dialect: Dialect,
    pub endpoint: String,
    state: Arc<Mutex<State>>,
}

type Refusal = (u16, &'static str);

impl Mock {
    pub async fn start(dialect: Dialect) -> Self {
        let state = Arc::<Mutex<State>>::default();
        let shared = state.clone();
        let handler = move |request: axum::extract::Request| async move {
            let (head, body) = request.into_parts();
            let Ok(body) = axum::body::to_bytes(body, usize::MAX).await else { return ().into_response() };
            shared.lock().unwrap().answer(dialect, &head, body).unwrap_or_else(|(status, code)| {
                (StatusCode::from_u16(status).unwrap(), format!("<Error><Code>{code}</Code></Error>")).into_response()
            })
        };
        let address = serve(axum::Router::new().fallback(handler)).await;
        let endpoint = match dialect {
            Dialect::Oss => address.replace("127.0.0.1", OSS_HOST),
            Dialect::OssDomain => address.replace("127.0.0.1", OSS_DOMAIN),
            _ => address,
        };
        Self { dialect, endpoint, state }
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    pub fn provider(&self) -> Provider {
        let endpoint = Some(self.endpoint.clone());
        match self.dialect {
            Dialect::PickyS3(_) => Provider::S3 { endpoint, force_path_style: true, encryption: None },
            Dialect::Gcs => Provider::Gcs { endpoint },
            Dialect::Oss => Provider::Oss { endpoint, custom_domain: false },
            Dialect::OssDomain => Provider::Oss { endpoint, custom_domain: true },
        }
    }
}

fn require(condition: bool, status: u16, code: &'static str) -> Result<(), Refusal> {
    condition.then_some(()).ok_or((status, code))
}

struct Call<'a> {
    dialect: Dialect,
    head: &'a Parts,
    key: String,
    query: BTreeMap<String, String>,
}

impl Call<'_> {
    fn header(&self, name: &str) -> &str {
        self.head.headers.get(name).map_or("", |value| value.to_str().unwrap())
    }

    fn parameter(&self, name: &str) -> &str {
        self.query.get(name).map_or("", String::as_str)
    }

    fn bucket_and_key(&self) -> Result<(String, String), Refusal> {
        let decode = |text: &str| percent_encoding::percent_decode_str(text).decode_utf8().unwrap().into_owned();
        let path = &self.head.uri.path()[1..];
        let (bucket, key) = match self.dialect {
            Dialect::Oss => (
                self.header("host").split_once(&format!(".{OSS_HOST}")).ok_or((403, "SecondLevelDomainForbidden"))?.0,
                path,
            ),
            Dialect::OssDomain if self.header("host").starts_with(OSS_DOMAIN) => (BUCKET, path),
            _ => path.split_once('/').unwrap_or((path, "")),
        };
        Ok((decode(bucket), decode(key)))
    }

    fn check_headers(&self, bucket: &str) -> Result<(), Refusal> {
        let known: &[&str] = match self.dialect {
            Dialect::PickyS3(_) => &["x-amz-date", "x-amz-content-sha256", "x-amz-security-token"],
            Dialect::Gcs => &["x-goog-if-generation-match"],
            Dialect::Oss | Dialect::OssDomain => &[
                "x-oss-date",
                "x-oss-content-sha256",
                "x-oss-security-token",
                "x-oss-forbid-overwrite",
                "x-oss-range-behavior",
            ],
        };
        let mut names = self.head.headers.keys().map(|name| name.as_str());
        require(names.all(|name| !name.starts_with("x-") || known.contains(&name)), 400, "InvalidArgument")?;
        let has_body = matches!(self.head.method, Method::PUT | Method::POST);
        require(!has_body || !self.header("content-length").is_empty(), 411, "MissingContentLength")?;
        let given = self.header("authorization");
        match self.dialect {
            // The real servers check this signature.
            Dialect::PickyS3(_) => {
                require(given.starts_with(&format!("AWS4-HMAC-SHA256 Credential={KEY_ID}/")), 403, "InvalidAccessKeyId")
            }
            Dialect::Gcs => require(given == format!("Bearer {PASSWORD}"), 401, "AuthenticationRequired"),
            Dialect::Oss | Dialect::OssDomain => {
                require(given == self.oss_authorization(bucket), 403, "SignatureDoesNotMatch")
            }
        }
    }

    fn oss_authorization(&self, bucket: &str) -> String {
        let mut query: Vec<_> = self.head.uri.query().unwrap_or("").split('&').collect();
        query.sort_by_key(|pair| pair.split('=').next());
        let mut lines =
            vec![self.head.method.to_string(), format!("/{bucket}{}", self.head.uri.path()), query.join("&")];
        let mut names: Vec<_> = self.head.headers.keys().map(|name| name.as_str()).collect();
        names.retain(|name| name.starts_with("x-oss-") || ["content-type", "content-md5"].contains(name));
        names.sort_unstable();
        lines.extend(names.iter().map(|name| format!("{name}:{}", self.header(name))));
        lines.extend(["", "", self.header("x-oss-content-sha256")].map(String::from));
        let time = self.header("x-oss-date");
        let scope = format!("{}/eu-west-1/oss/aliyun_v4_request", time.get(..8).unwrap_or(""));
        let hashed = hex::encode(digest::digest(&digest::SHA256, lines.join("\n").as_bytes()));
        let mut mac = format!("aliyun_v4{PASSWORD}").into_bytes();
        for text in scope.split('/').chain([format!("OSS4-HMAC-SHA256\n{time}\n{scope}\n{hashed}").as_str()]) {
            mac = hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, &mac), text.as_bytes()).as_ref().to_vec();
        }
        format!("OSS4-HMAC-SHA256 Credential={KEY_ID}/{scope},Signature={}", hex::encode(mac))
    }

    fn check_condition(&self, exists: bool) -> Result<(), Refusal> {
        let standard = ["if-none-match", "if-match"].iter().any(|name| !self.header(name).is_empty());
        match self.dialect {
            Dialect::PickyS3(Some(status)) => require(!standard, status, "NotImplemented"),
            Dialect::PickyS3(None) => Ok(()),
            _ if standard => Err((400, "NotImplemented")),
            Dialect::Gcs => {
                require(!exists || self.header("x-goog-if-generation-match") != "0", 412, "PreconditionFailed")
            }
            Dialect::Oss | Dialect::OssDomain => {
                require(!exists || self.header("x-oss-forbid-overwrite") != "true", 409, "FileAlreadyExists")
            }
        }
    }
}

fn etag(content: &[u8]) -> String {
    format!("\"{}\"", hex::encode(&digest::digest(&digest::SHA256, content).as_ref()[..16]))
}

impl State {
    fn answer(&mut self, dialect: Dialect, head: &Parts, mut body: Bytes) -> Result<Response, Refusal> {
        self.requests.push((head.method.clone(), head.headers.clone()));
        let query = url::form_urlencoded::parse(head.uri.query().unwrap_or("").as_bytes()).into_owned().collect();
        let mut call = Call { dialect, head, key: String::new(), query };
        let bucket;
        (bucket, call.key) = call.bucket_and_key()?;
        call.check_headers(&bucket)?;
        require(bucket == BUCKET, 404, "NoSuchBucket")?;
        require(!self.write_only || matches!(head.method, Method::PUT | Method::POST), 403, "AccessDenied")?;
        if head.method == Method::PUT {
            if self.corrupt {
                body = [&[body[0] ^ 1], &body[1..]].concat().into();
            }
            require(!call.header("content-md5").is_empty(), 400, "MissingContentMD5")?;
            require(call.header("content-md5") == BASE64_STANDARD.encode(Md5::digest(&body)), 400, "BadDigest")?;
        }
        let upload = (call.key.clone(), call.parameter("uploadId").to_owned());
        let no_upload = (404, "NoSuchUpload");
        let names: Vec<_> = call.query.keys().map(String::as_str).collect();
        Ok(match (head.method.as_str(), call.key.is_empty(), &names[..]) {
            ("GET", true, ["prefix", "uploads"]) => self.list_uploads(call.parameter("prefix")).into_response(),
            ("GET", true, _) if call.parameter("list-type") == "2" => self.list(&call).into_response(),
            ("GET" | "HEAD", false, []) => self.get(&call)?,
            ("PUT", false, []) => {
                call.check_condition(self.objects.contains_key(&call.key))?;
                self.objects.insert(call.key, body.clone());
                [("etag", etag(&body))].into_response()
            }
            ("DELETE", false, []) => {
                require(self.objects.remove(&call.key).is_some() || dialect != Dialect::Gcs, 404, "NoSuchKey")?;
                StatusCode::NO_CONTENT.into_response()
            }
            ("POST", false, ["uploads"]) => {
                let id = format!("id+/={}", self.requests.len());
                self.uploads.insert((call.key, id.clone()), BTreeMap::new());
                format!("<InitiateMultipartUploadResult><UploadId>{id}</UploadId></InitiateMultipartUploadResult>")
                    .into_response()
            }
            ("PUT", false, ["partNumber", "uploadId"]) => {
                let number = call.parameter("partNumber").parse().ok().filter(|number| (1..=10_000).contains(number));
                let parts = self.uploads.get_mut(&upload).ok_or(no_upload)?;
                parts.insert(number.ok_or((400, "InvalidArgument"))?, body.clone());
                [("etag", etag(&body))].into_response()
            }
            ("POST", false, ["uploadId"]) => {
                let whole = assemble(dialect, &self.uploads.remove(&upload).ok_or(no_upload)?, &body)?;
                self.objects.insert(call.key, whole);
                "<CompleteMultipartUploadResult><ETag>\"e\"</ETag></CompleteMultipartUploadResult>".into_response()
            }
            ("DELETE", false, ["uploadId"]) => {
                self.uploads.remove(&upload).ok_or(no_upload)?;
                StatusCode::NO_CONTENT.into_response()
            }
            _ => return Err((405, "MethodNotAllowed")),
        })
    }

    fn get(&self, call: &Call) -> Result<Response, Refusal> {
        let object = self.objects.get(&call.key).ok_or((404, "NoSuchKey"))?;
        let modified = ("last-modified", "Thu, 01 Jan 2026 00:00:00 GMT".to_owned());
        let headers = [("etag", etag(object)), modified, ("x-goog-generation", "1".to_owned())];
        let Some((from, to)) = call.header("range").trim_start_matches("bytes=").split_once('-') else {
            return Ok((headers, object.clone()).into_response());
        };
        let (from, to): (usize, usize) = (from.parse().unwrap(), to.parse().unwrap_or(object.len() - 1));
        if call.dialect == Dialect::Oss && to >= object.len() && call.header("x-oss-range-behavior") != "standard" {
            return Ok((headers, object.clone()).into_response());
        }
        let to = to.min(object.len() - 1);
        let range = [("content-range", format!("bytes {from}-{to}/{}", object.len()))];
        Ok((StatusCode::PARTIAL_CONTENT, headers, range, object.slice(from..=to)).into_response())
    }

    fn list(&self, call: &Call) -> String {
        let prefix = call.parameter("prefix");
        let mut entries = BTreeMap::new();
        for (key, object) in self.objects.iter().filter(|(key, _)| key.starts_with(prefix)) {
            match key[prefix.len()..].find('/').filter(|_| call.parameter("delimiter") == "/") {
                Some(at) => entries.insert(&key[..=prefix.len() + at], None),
                None => entries.insert(key.as_str(), Some(object.len())),
            };
        }
        entries.retain(|key, _| *key > call.parameter("start-after").max(call.parameter("continuation-token")));
        let (mut objects, mut folders) = (String::new(), String::new());
        for (key, size) in entries.iter().take(PAGE).map(|(key, size)| (escape(*key), size)) {
            let time = "<LastModified>2026-01-01T00:00:00.000Z</LastModified>";
            match size {
                Some(size) => objects += &format!("<Contents><Key>{key}</Key>{time}<Size>{size}</Size></Contents>"),
                None => folders += &format!("<CommonPrefixes><Prefix>{key}</Prefix></CommonPrefixes>"),
            }
        }
        let last = entries.keys().nth(PAGE - 1).filter(|_| entries.len() > PAGE);
        let next = last.map(|key| format!("<NextContinuationToken>{}</NextContinuationToken>", escape(*key)));
        format!("<ListBucketResult>{}{objects}{folders}</ListBucketResult>", next.unwrap_or_default())
    }

    fn list_uploads(&self, prefix: &str) -> String {
        let entry = |(key, id): &(String, String)| {
            format!("<Upload><Key>{}</Key><UploadId>{id}</UploadId></Upload>", escape(key))
        };
        let all: Vec<_> = self.uploads.keys().filter(|(key, _)| key.starts_with(prefix)).map(entry).collect();
        let (more, page) = (all.len() > PAGE, all[..all.len().min(PAGE)].concat());
        format!("<ListMultipartUploadsResult><IsTruncated>{more}</IsTruncated>{page}</ListMultipartUploadsResult>")
    }
}

fn assemble(dialect: Dialect, parts: &BTreeMap<u32, Bytes>, request: &[u8]) -> Result<Bytes, Refusal> {
    #[derive(serde::Deserialize)]
    #[serde(rename_all = "PascalCase", deny_unknown_fields)]
    struct Complete {
        part: Vec<Part>,
    }
    #[derive(serde::Deserialize)]
    #[serde(rename_all = "PascalCase", deny_unknown_fields)]
    struct Part {
        part_number: u32,
        e_tag: String,
    }
    let named = quick_xml::de::from_reader::<_, Complete>(request).map_err(|_| (400, "MalformedXML"))?.part;
    require(named.is_sorted_by(|a, b| a.part_number < b.part_number), 400, "InvalidPartOrder")?;
    let find = |part: &Part| parts.get(&part.part_number).filter(|content| etag(content) == part.e_tag).cloned();
    let chosen = named.iter().map(find).collect::<Option<Vec<_>>>().ok_or((400, "InvalidPart"))?;
    let (last, whole) = chosen.split_last().ok_or((400, "MalformedXML"))?;
    require(whole.iter().all(|part| part.len() >= MIN_PART), 400, "EntityTooSmall")?;
    let equal = whole.iter().all(|part| part.len() == whole[0].len() && last.len() <= part.len());
    require(equal || !matches!(dialect, Dialect::PickyS3(_)), 400, "InvalidPart")?;
    Ok(chosen.concat().into())
}
