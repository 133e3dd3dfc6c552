//! Reads a page that a pod serves. Its image is the user's choice, so the answer is not trusted.

use std::{net::SocketAddr, time::Duration};

use bytes::Bytes;
use http::{Request, StatusCode, header::CONTENT_TYPE};
use http_body_util::{BodyExt, Full};
use quorate_net::{BoxError, Client, Connector, Tls, root_cause};

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    #[error("no answer within {0:?}")]
    Timeout(Duration),
    #[error("the answer was {0}")]
    Status(StatusCode),
    #[error("the answer is longer than {0} bytes")]
    TooLong(usize),
    #[error("{0}")]
    Failed(String),
}

impl From<BoxError> for Error {
    fn from(error: BoxError) -> Self {
        Self::Failed(root_cause(&*error))
    }
}

/// One `GET` of a plain `http` URL, with no proxy and no redirect. A status other than 2xx is an error.
pub async fn get(url: &str, json: Option<Vec<u8>>, deadline: Duration, largest: usize) -> Result<Vec<u8>, Error> {
    Pages::new(Tls::default(), None, deadline).get(url, json, largest).await
}

/// Like [`get`], with TLS and kept connections.
#[derive(Clone)]
pub struct Pages {
    client: Client<Full<Bytes>>,
    deadline: Duration,
}

impl Pages {
    /// With `address`, that is dialled whatever the URL's host.
    pub fn new(tls: Tls, address: Option<SocketAddr>, deadline: Duration) -> Self {
        Self { client: Client::new(Connector::new(tls, deadline).with_route(move |_, _| address)), deadline }
    }

    pub async fn get(&self, url: &str, json: Option<Vec<u8>>, largest: usize) -> Result<Vec<u8>, Error> {
        let page = self.start_of(url, json, largest).await?;
        if page.len() > largest { Err(Error::TooLong(largest)) } else { Ok(page) }
    }

    /// Stops reading once it has more than `enough` bytes.
    pub(crate) async fn start_of(&self, url: &str, json: Option<Vec<u8>>, enough: usize) -> Result<Vec<u8>, Error> {
        let request = match json {
            Some(json) => Request::get(url).header(CONTENT_TYPE, "application/json").body(json.into()),
            None => Request::get(url).body(Full::default()),
        };
        let read = async {
            let (mut answer, mut page) = (self.client.send(request.map_err(BoxError::from)?).await?, Vec::new());
            if !answer.status().is_success() {
                return Err(Error::Status(answer.status()));
            }
            while page.len() <= enough
                && let Some(frame) = answer.frame().await
            {
                page.extend_from_slice(&frame.map_err(BoxError::from)?.into_data().unwrap_or_default());
            }
            Ok(page)
        };
        tokio::time::timeout(self.deadline, read).await.map_err(|_| Error::Timeout(self.deadline))?
    }
}

#[cfg(test)]
mod tests {
    use axum::{Router, http::HeaderMap, response::Redirect, routing};
    use tokio::net::TcpListener;

    use super::*;

    #[tokio::test]
    async fn a_pod_can_neither_fill_the_operators_memory_nor_send_it_elsewhere_nor_hold_it_up() {
        let echo = async |head: HeaderMap, body: String| format!("{:?} {body}", head[CONTENT_TYPE]);
        let pages = Router::new()
            .route("/five", routing::get(async || "12345"))
            .route("/echo", routing::get(echo))
            .route("/moved", routing::get(async || Redirect::to("/five")))
            .route("/silent", routing::get(std::future::pending::<()>));
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap();
        tokio::spawn(axum::serve(listener, pages).into_future());
        let (url, long) = (|path| format!("http://{address}/{path}"), Duration::from_mins(5));
        assert_eq!(get(&url("five"), None, long, 5).await, Ok("12345".into()));
        assert_eq!(get(&url("five"), None, long, 4).await, Err(Error::TooLong(4)));
        assert_eq!(get(&url("echo"), Some("{}".into()), long, 99).await, Ok("\"application/json\" {}".into()));
        assert_eq!(get(&url("moved"), None, long, 5).await, Err(Error::Status(StatusCode::SEE_OTHER)));
        let short = Duration::from_millis(200);
        assert!(get(&url("silent"), None, short, 5).await.unwrap_err().to_string().contains(" within "));
    }
}
