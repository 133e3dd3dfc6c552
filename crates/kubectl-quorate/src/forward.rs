//! One HTTP request to a pod's port. It is forwarded, so no NetworkPolicy or firewall is in its way.

use bytes::Bytes;
use http_body_util::{BodyExt, Full, Limited};
use hyper::{Request, header::HOST};
use hyper_util::rt::TokioIo;
use k8s_openapi::api::core::v1::Pod;
use quorate_net::BoxError;

use crate::{
    exit::{Failure, Outcome},
    session::{Session, causes},
};

const LONGEST_PAGE: usize = 32 << 20;

/// The status and the text of the answer. With a `body`, the request is a POST.
pub async fn page(session: &Session, pod: &str, port: u16, path: &str, body: Option<&str>) -> Outcome<(u16, String)> {
    let (api, ports, action) = (session.api::<Pod>(), [port], format!("read {path} of {pod}"));
    let forwarder =
        session.call(&format!("{action}, which needs pods/portforward"), api.portforward(pod, &ports)).await?;
    let mut forwarder = forwarder.ok_or_else(|| session.missing("Pod", pod))?;
    let exchange = async {
        let stream = forwarder.take_stream(port).ok_or("the port was not forwarded")?;
        let (mut sender, connection) = hyper::client::conn::http1::handshake(TokioIo::new(stream)).await?;
        let request = if body.is_some() { Request::post(path) } else { Request::get(path) };
        let request =
            request.header(HOST, "localhost").body(Full::new(Bytes::from(body.unwrap_or_default().to_owned())))?;
        let read = async move {
            let answer = sender.send_request(request).await?;
            let status = answer.status().as_u16();
            let page = Limited::new(answer.into_body(), LONGEST_PAGE).collect().await?.to_bytes();
            Ok::<_, BoxError>((status, String::from_utf8_lossy(&page).into_owned()))
        };
        // The connection ends when the sender is dropped.
        tokio::join!(read, connection).0
    };
    let answer = tokio::time::timeout(session.deadline, exchange).await.unwrap_or_else(|late| Err(late.into()));
    forwarder.abort();
    answer.map_err(|error| Failure::new(format!("cannot {action}: {}", causes(&*error))))
}
