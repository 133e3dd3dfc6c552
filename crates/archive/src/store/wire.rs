//! The HTTP client under object_store. It gives every write a `Content-MD5`, and then signs.
//!
//! `Content-MD5` is the one integrity check that every store knows. Buckets with object lock demand a check, while
//! several S3 dialects refuse the newer checksum headers.

use std::{fmt, io, time::Duration};

use async_trait::async_trait;
use base64::{Engine, prelude::BASE64_STANDARD};
use bytes::Bytes;
use futures::StreamExt;
use http::{HeaderValue, Method, header::USER_AGENT};
use http_body_util::{BodyExt, Limited};
use md5::{Digest, Md5};
use object_store::{
    ClientOptions,
    client::{
        HttpClient, HttpConnector, HttpError, HttpErrorKind, HttpRequest, HttpRequestBody, HttpResponse,
        HttpResponseBody, HttpService,
    },
};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use quorate_net::{Certificate, Client, Connector, Proxies, Roots, Tls};

use super::failure::describe;
use crate::Error;

pub(super) type BoxError = Box<dyn std::error::Error + Send + Sync>;

const CONNECT_DEADLINE: Duration = Duration::from_secs(5);
/// Far above a page of a listing or a token.
const MAX_ANSWER: usize = 8 << 20;
const RESERVED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~');

#[async_trait]
pub(super) trait Signer: Send + Sync + 'static {
    async fn sign(&self, request: &mut HttpRequest) -> Result<(), BoxError>;
}

/// For a store, whose address a spec gives.
pub(super) fn store_client(roots: Option<Vec<Certificate>>) -> HttpClient {
    over(connector(roots).avoiding_link_local())
}

/// For the services that give out tokens, which may be link-local.
pub(super) fn token_client() -> HttpClient {
    over(connector(None))
}

/// Trusts only `roots`, or else the system's.
fn connector(roots: Option<Vec<Certificate>>) -> Connector {
    let tls = Tls { roots: roots.map_or(Roots::System, Roots::Only), ..Tls::default() };
    Connector::new(tls, CONNECT_DEADLINE).with_proxies(Proxies::from_env())
}

/// It follows no redirect: a 303 would turn a write into a read that succeeds, and any redirect would carry a session
/// token elsewhere.
fn over(connector: Connector) -> HttpClient {
    #[cfg(test)]
    let connector = super::tests::loopback_only(connector);
    HttpClient::new(Transport(Client::new(connector)))
}

struct Transport(Client<HttpRequestBody>);

impl fmt::Debug for Transport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Transport")
    }
}

#[async_trait]
impl HttpService for Transport {
    async fn call(&self, mut request: HttpRequest) -> Result<HttpResponse, HttpError> {
        let agent = HeaderValue::from_static(concat!("quorate/", env!("CARGO_PKG_VERSION")));
        request.headers_mut().entry(USER_AGENT).or_insert(agent);
        let response = self.0.send(request).await.map_err(with_kind)?;
        Ok(response.map(|body| HttpResponseBody::new(body.map_err(|error| with_kind(error.into())))))
    }
}

/// By the kind, object_store decides whether to try again.
fn with_kind(error: BoxError) -> HttpError {
    use io::ErrorKind::{BrokenPipe, ConnectionAborted, ConnectionReset, TimedOut, UnexpectedEof};
    let kind_of = |cause: &(dyn std::error::Error + 'static)| {
        if let Some(cause) = cause.downcast_ref::<hyper::Error>() {
            let was_cut = cause.is_closed() || cause.is_incomplete_message() || cause.is_body_write_aborted();
            return was_cut.then_some(HttpErrorKind::Request);
        }
        match cause.downcast_ref::<io::Error>()?.kind() {
            TimedOut => Some(HttpErrorKind::Timeout),
            BrokenPipe | ConnectionAborted | ConnectionReset | UnexpectedEof => Some(HttpErrorKind::Interrupted),
            _ => None,
        }
    };
    let kind = match quorate_net::never_connected(&error) {
        true => Some(HttpErrorKind::Connect),
        false => {
            std::iter::successors(Some::<&dyn std::error::Error>(&*error), |cause| cause.source()).find_map(kind_of)
        }
    };
    HttpError::new_boxed(kind.unwrap_or(HttpErrorKind::Unknown), error)
}

pub(super) fn unusable(error: &(dyn std::error::Error + 'static)) -> Error {
    Error::Store { action: "set up", path: "an HTTP client".to_owned(), cause: describe(error, &[]) }
}

pub(super) fn signing(inner: HttpClient, signer: Box<dyn Signer>) -> HttpClient {
    HttpClient::new(Wire { inner, signer })
}

/// Hands object_store a client that is already made.
#[derive(Debug)]
pub(super) struct Connected(pub HttpClient);

impl HttpConnector for Connected {
    fn connect(&self, _: &ClientOptions) -> object_store::Result<HttpClient> {
        Ok(self.0.clone())
    }
}

struct Wire {
    inner: HttpClient,
    signer: Box<dyn Signer>,
}

impl fmt::Debug for Wire {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Wire")
    }
}

#[async_trait]
impl HttpService for Wire {
    async fn call(&self, mut request: HttpRequest) -> Result<HttpResponse, HttpError> {
        let failed = |error| HttpError::new_boxed(HttpErrorKind::Unknown, error);
        if request.method() == Method::PUT {
            let digest = md5(request.body().clone()).await.map_err(failed)?;
            request.headers_mut().insert("content-md5", digest);
        }
        if let Err(error) = self.signer.sign(&mut request).await {
            return Err(failed(format!("no token could be had: {}", describe(error.as_ref(), &[])).into()));
        }
        let names_object = request.uri().query().is_none_or(|query| query.starts_with("versionId="));
        let reads_object = request.method() == Method::GET && names_object;
        let response = self.inner.execute(request).await?;
        if reads_object && response.status().is_success() {
            return Ok(response);
        }
        // object_store buffers every other response whole, so limit it: one bad endpoint must not exhaust memory.
        let keep_kind = move |error: BoxError| error.downcast::<HttpError>().map_or_else(failed, |error| *error);
        Ok(response.map(|body| HttpResponseBody::new(Limited::new(body, MAX_ANSWER).map_err(keep_kind))))
    }
}

async fn md5(body: HttpRequestBody) -> Result<HeaderValue, BoxError> {
    let chunks: Vec<Bytes> = futures::TryStreamExt::try_collect(body.into_data_stream()).await?;
    // Hashing a part takes milliseconds, which must not block the threads that renew the lease.
    let digest = tokio::task::spawn_blocking(move || chunks.iter().fold(Md5::new(), Md5::chain_update).finalize());
    Ok(BASE64_STANDARD.encode(digest.await?).try_into()?)
}

/// For the requests that object_store does not make. A status other than 2xx is an error, worded as it would be there.
pub(super) async fn send(client: &HttpClient, request: http::Result<HttpRequest>) -> object_store::Result<Vec<u8>> {
    let failed = |source: BoxError| object_store::Error::Generic { store: "HTTP", source };
    let request = request.map_err(|error| failed(error.into()))?;
    let response = client.execute(request).await.map_err(|error| failed(error.into()))?;
    let status = response.status();
    let (mut chunks, mut body) = (response.into_body().bytes_stream(), Vec::new());
    while let Some(chunk) = chunks.next().await {
        body.extend_from_slice(&chunk.map_err(|error| failed(error.into()))?);
        if body.len() > MAX_ANSWER {
            return Err(failed(format!("the answer is longer than {MAX_ANSWER} bytes").into()));
        }
    }
    match status.is_success() {
        true => Ok(body),
        false => Err(failed(format!("status code: {status}: {}", String::from_utf8_lossy(&body)).into())),
    }
}

/// Percent-encodes all but the characters that RFC 3986 leaves unreserved.
pub(super) fn escape(text: &str) -> String {
    utf8_percent_encode(text, RESERVED).to_string()
}

pub(super) fn escape_path(path: &str) -> String {
    path.split('/').map(escape).collect::<Vec<_>>().join("/")
}

pub(super) fn query(pairs: &[(&str, &str)]) -> String {
    pairs.iter().map(|(name, value)| format!("{name}={}", escape(value))).collect::<Vec<_>>().join("&")
}
