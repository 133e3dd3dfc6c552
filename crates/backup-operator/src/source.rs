//! The etcd side of a backup: its endpoints, and the stream of a snapshot.

use std::time::Duration;

use bytes::Bytes;
use etcd_client::Client;
use futures::{Stream, TryStreamExt, stream};
use quorate_core::etcd;
use url::Url;

use crate::failure::Failure;

const CALL_DEADLINE: Duration = Duration::from_secs(10);

/// Checks the spec's endpoints and gives each a scheme. A bad one is not quoted, since it may hold a password.
pub fn endpoints(typed: &[String], has_tls: bool) -> Result<Vec<String>, Failure> {
    let invalid = |index, problem| Failure::new("InvalidSpec", format!("spec.etcdEndpoints[{index}] {problem}"));
    if typed.is_empty() {
        return Err(invalid(0, "is required"));
    }
    typed
        .iter()
        .enumerate()
        .map(|(index, text)| endpoint(text.trim(), has_tls).map_err(|it| invalid(index, it)))
        .collect()
}

fn endpoint(text: &str, has_tls: bool) -> Result<String, &'static str> {
    const NOT_A_URL: &str = "must be one URL of the form http://host:port or https://host:port";
    let scheme = if has_tls { "https" } else { "http" };
    let url = if text.contains("://") { Url::parse(text) } else { Url::parse(&format!("{scheme}://{text}")) };
    let url = url.map_err(|_| NOT_A_URL)?;
    let origin = url.origin().ascii_serialization();
    match url.scheme() {
        _ if url.as_str().trim_end_matches('/') != origin || origin.contains(',') => Err(NOT_A_URL),
        given if given == scheme => Ok(origin),
        "http" => Err("is plain HTTP, but spec.clientTLSSecret is set"),
        "https" => Err("is HTTPS, which needs spec.clientTLSSecret"),
        _ => Err(NOT_A_URL),
    }
}

/// Reads the revision with a quorum. It also shows that a member that qualified a while ago still does.
pub async fn revision(client: &mut Client) -> Result<i64, etcd::Error> {
    Ok(etcd::linearizable_read(client, CALL_DEADLINE).await?.revision())
}

/// The snapshot, with its trailing checksum. The archive puts a deadline on each chunk.
pub fn snapshot(mut client: Client) -> impl Stream<Item = Result<Bytes, etcd::Error>> {
    stream::once(async move { client.snapshot().await })
        .map_ok(|messages| {
            stream::try_unfold(messages, |mut messages| async {
                Ok(messages.message().await?.map(|message| (Bytes::copy_from_slice(message.blob()), messages)))
            })
        })
        .try_flatten()
        .map_err(|error: etcd_client::Error| error.into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_endpoint_without_a_scheme_follows_the_tls_setting() {
        for (typed, has_tls, meant) in [
            ("db-client:2379", false, "http://db-client:2379"),
            ("db-client:2379", true, "https://db-client:2379"),
            (" http://[::1]:2379/\n", false, "http://[::1]:2379"),
        ] {
            assert_eq!(endpoints(&[typed.to_owned()], has_tls).unwrap(), [meant]);
        }
    }

    #[test]
    fn a_bad_endpoint_is_named_by_its_position() {
        for (typed, has_tls, cause) in [
            ("http://a:2379", true, "clientTLSSecret is set"),
            ("https://a:2379", false, "needs spec.clientTLSSecret"),
            ("http://a:2379,http://b:2379", false, "one URL"),
            ("http://root:hunter2@a:2379", false, "one URL"),
            ("unix:///run/etcd.sock", false, "one URL"),
        ] {
            let message = endpoints(&["good:2379".to_owned(), typed.to_owned()], has_tls).unwrap_err().message;
            assert!(message.starts_with("spec.etcdEndpoints[1]") && message.contains(cause), "{message}");
            assert!(!message.contains("hunter2"));
        }
    }
}
