//! Lists objects that users wrote, in pages of a bounded size.

use futures::AsyncReadExt;
use kube::{
    Api,
    api::{ListMeta, ListParams},
    core::Request,
};
use serde::Deserialize;
use serde_json::value::RawValue;

use crate::{Guarded, watching::Kind};

const MOST_OBJECTS: u32 = 500;
/// More than the largest object that Kubernetes stores.
const LARGEST_PAGE: u64 = 4 << 20;

#[derive(Deserialize)]
struct Page<'a> {
    #[serde(default)]
    metadata: ListMeta,
    #[serde(borrow)]
    items: Option<Vec<&'a RawValue>>,
}

/// The valid objects that are `wanted`.
pub async fn valid<K: Kind>(api: &Api<Guarded<K>>, wanted: impl Fn(&K) -> bool) -> Result<Vec<K>, kube::Error> {
    filter_map(api, |object| object.0.ok().filter(&wanted)).await
}

/// Parses one object at a time, and holds only what `keep` gives. `K` is a `Guarded` or an `Unparsed`.
pub async fn filter_map<K: Kind, T>(api: &Api<K>, keep: impl Fn(K) -> Option<T>) -> Result<Vec<T>, kube::Error> {
    let (client, requests) = (api.clone().into_client(), Request::new(api.resource_url()));
    let (mut params, mut kept) = (ListParams::default().limit(MOST_OBJECTS), Vec::new());
    loop {
        let answer = client.request_stream(requests.list(&params).map_err(kube::Error::BuildRequest)?).await?;
        // Kubernetes limits a page only by count, so one that turns out too long is asked for again, with fewer.
        let fewer = params.limit.filter(|limit| *limit > 1).map(|limit| limit.div_ceil(8));
        let mut text = Vec::new();
        let mut answer = Box::pin(answer).take(if fewer.is_some() { LARGEST_PAGE } else { u64::MAX });
        answer.read_to_end(&mut text).await.map_err(kube::Error::ReadEvents)?;
        if answer.limit() == 0 {
            params.limit = fewer;
            continue;
        }
        let page: Page = serde_json::from_slice(&text).map_err(kube::Error::SerdeError)?;
        for item in page.items.into_iter().flatten() {
            kept.extend(keep(serde_json::from_str(item.get()).map_err(kube::Error::SerdeError)?));
        }
        params.continue_token = page.metadata.continue_.filter(|token| !token.is_empty());
        if params.continue_token.is_none() {
            return Ok(kept);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::{
        convert::Infallible,
        sync::{Arc, Mutex},
    };

    use kube::{Client, ResourceExt, client::Body};
    use serde_json::json;

    use super::*;
    use crate::api::EtcdCluster;

    /// Lists 20 clusters, of which every other has an image of that length. Returns the valid ones, and each page's limit.
    async fn list(length: usize) -> (usize, Vec<usize>) {
        let limits = Arc::new(Mutex::new(Vec::new()));
        let seen = Arc::clone(&limits);
        let serve = tower::service_fn(move |request: http::Request<Body>| {
            let mut query = request.uri().query().unwrap().split('&').filter_map(|pair| pair.split_once('='));
            let mut number = |name| query.find(|(key, _)| *key == name).map_or(0, |(_, value)| value.parse().unwrap());
            let (limit, start): (usize, usize) = (number("limit"), number("continue"));
            seen.lock().unwrap().push(limit);
            let end = (start + limit).min(20);
            let item = |n: usize| json!({"metadata": {"name": n.to_string()}, "spec": {"size": 1, "image": "x".repeat(n % 2 * length)}});
            let next = if end < 20 { end.to_string() } else { String::new() };
            let page = json!({"metadata": {"continue": next}, "items": (start..end).map(item).collect::<Vec<_>>()});
            std::future::ready(Ok::<_, Infallible>(http::Response::new(Body::from(page.to_string().into_bytes()))))
        });
        let api = Api::<Guarded<EtcdCluster>>::namespaced(Client::new(serve, "ns"), "ns");
        let found = valid(&api, |cluster| cluster.name_any() != "0").await.unwrap();
        (found.len(), limits.lock().unwrap().clone())
    }

    #[tokio::test]
    async fn a_list_takes_one_request_unless_its_objects_are_huge() {
        assert_eq!(list(10).await, (19, vec![500]));
        assert_eq!(list(600_000).await, (9, vec![500, 63, 8, 8, 8]));
    }
}
