//! HTTP/1.1 over a connector.

use http::{Request, Response, header::PROXY_AUTHORIZATION};
use hyper::body::{Body, Incoming};
use hyper_util::{
    client::legacy,
    rt::{TokioExecutor, TokioTimer},
};

use crate::{BoxError, connector::Connector};

/// Keeps connections, and follows no redirect. The caller sets the deadline of each request.
pub struct Client<B> {
    pool: legacy::Client<Connector, B>,
    connector: Connector,
}

impl<B> Clone for Client<B> {
    fn clone(&self) -> Self {
        Self { pool: self.pool.clone(), connector: self.connector.clone() }
    }
}

impl<B: Body<Data: Send, Error: Into<BoxError>> + Send + Unpin + 'static> Client<B> {
    pub fn new(connector: Connector) -> Self {
        let mut pool = legacy::Client::builder(TokioExecutor::new());
        // Over TLS, hyper would otherwise copy each body into a buffer that the connection keeps.
        pool.pool_timer(TokioTimer::new()).http1_writev(true);
        // A connection keeps its read buffer, which would grow to 400 KiB, and each change log has connections.
        pool.http1_max_buf_size(16 << 10);
        Self { pool: pool.build(connector.clone()), connector }
    }

    pub async fn send(&self, mut request: Request<B>) -> Result<Response<Incoming>, BoxError> {
        if let Some(credentials) = self.connector.proxy_authorization(request.uri()) {
            request.headers_mut().insert(PROXY_AUTHORIZATION, credentials);
        }
        let answer = self.pool.request(request).await;
        answer.map_err(|error| self.connector.rejection().map_or_else(|| error.into(), BoxError::from))
    }
}

/// Whether [`Client::send`] failed before there was a connection, so that nothing was sent.
pub fn never_connected(error: &BoxError) -> bool {
    error.downcast_ref().is_some_and(legacy::Error::is_connect)
}
