//! A watch whose responses arrive as bytes, for a reader that must bound its memory.
//!
//! etcd-client would buffer each response whole, and keep a buffer of the largest one. It offers no other way to the
//! body, and only it has the user's token. So the call goes through it, and the channel hands over the body.

use std::cell::RefCell;

use bytes::Bytes;
use etcd_client::{Client, Error, WatchOptions};
use futures::{StreamExt, TryStreamExt, future::ready, stream::BoxStream};
use http::{Request, Response};
use http_body_util::BodyStream;
use tonic::{Code, Status, body::Body, transport};
use tower::{Service, ServiceExt, service_fn};

const WATCH: &str = "/etcdserverpb.Watch/Watch";
/// How much etcd may send ahead of the reader. Other calls get megabytes, which hundreds of watches cannot afford.
const WINDOW: u32 = 64 << 10;

tokio::task_local! {
    /// Set during [`raw_watch`].
    static HANDED_OVER: RefCell<Option<(Body, transport::Channel)>>;
}

/// Sends each call over one connection, and each raw watch over its own. `dial` takes the size of the HTTP/2 window.
pub(super) fn routed(
    dial: impl Fn(Option<u32>) -> transport::Channel + Clone + Send + Sync + 'static,
) -> impl Service<Request<Body>, Response = Response<Body>, Error = transport::Error, Future: Send> + Clone + Send + Sync
{
    let shared = dial(None);
    service_fn(move |request: Request<Body>| {
        let is_raw = request.uri().path() == WATCH && HANDED_OVER.try_with(|_| ()).is_ok();
        let channel = if is_raw { dial(Some(WINDOW)) } else { shared.clone() };
        async move {
            let mut response = channel.clone().oneshot(request).await?;
            if is_raw {
                HANDED_OVER.with(|slot| slot.replace(Some((std::mem::take(response.body_mut()), channel))));
            }
            Ok(response)
        }
    })
}

/// The gRPC messages of a watch, in chunks of any size. `client` must be from [`connect`](super::connect).
pub async fn raw_watch(
    client: &Client,
    options: WatchOptions,
) -> Result<BoxStream<'static, Result<Bytes, Error>>, Error> {
    let call = async { (client.watch_client().watch("", Some(options)).await, HANDED_OVER.with(RefCell::take)) };
    let (watch, handed_over) = HANDED_OVER.scope(RefCell::default(), call).await;
    let watch = watch?;
    let (body, channel) = handed_over.ok_or_else(|| Error::WatchError("this client has no raw watch".to_owned()))?;
    let open = (watch, channel);
    let chunks = BodyStream::new(body).try_filter_map(move |frame| {
        // The request and its connection last as long as the stream.
        let _ = &open;
        let status = frame.trailers_ref().and_then(Status::from_header_map).filter(|status| status.code() != Code::Ok);
        ready(status.map_or_else(|| Ok(frame.into_data().ok()), Err))
    });
    Ok(chunks.map_err(Error::from).boxed())
}
