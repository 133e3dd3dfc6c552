//! Short-lived credentials, fetched when first needed and again before they expire.

use std::time::Duration;

use object_store::client::{HttpClient, HttpRequest};
use serde::de::DeserializeOwned;
use tokio::{sync::Mutex, time::Instant};

use super::wire::{self, BoxError};

/// Enough for the request that the token goes into. GKE hands out tokens that have only minutes left.
const MARGIN: Duration = Duration::from_secs(150);

pub(super) struct Cache<T>(Mutex<Option<(T, Instant)>>);

impl<T: Clone> Cache<T> {
    pub fn new() -> Self {
        Self(Mutex::new(None))
    }

    /// `fetch` gives a token and its lifetime. It is awaited only if the last token is near its end.
    pub async fn get(&self, fetch: impl Future<Output = Result<(T, Duration), BoxError>>) -> Result<T, BoxError> {
        let mut held = self.0.lock().await;
        let now = Instant::now();
        if let Some((token, _)) = held.as_ref().filter(|(_, renew_at)| now < *renew_at) {
            return Ok(token.clone());
        }
        let (token, lifetime) = fetch.await?;
        *held = Some((token.clone(), now.checked_add(lifetime.saturating_sub(MARGIN)).unwrap_or(now)));
        Ok(token)
    }
}

pub(super) fn post(url: &str, form: &[(&str, &str)]) -> http::Result<HttpRequest> {
    http::Request::post(url).header("content-type", "application/x-www-form-urlencoded").body(wire::query(form).into())
}

pub(super) async fn ask<T: DeserializeOwned>(
    client: &HttpClient,
    request: http::Result<HttpRequest>,
) -> Result<T, BoxError> {
    // The parser's message could quote the token.
    serde_json::from_slice(&wire::send(client, request).await?).map_err(|_| "the answer holds no token".into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_token_is_kept_until_shortly_before_it_expires() {
        let cache = Cache::new();
        let get = async |fresh: u8| cache.get(async { Ok((fresh, Duration::from_secs(3600))) }).await.unwrap();
        assert_eq!(get(1).await, 1);
        tokio::time::advance(Duration::from_secs(3400)).await;
        assert_eq!(get(2).await, 1);
        tokio::time::advance(Duration::from_secs(100)).await;
        assert_eq!(get(3).await, 3);
    }
}
