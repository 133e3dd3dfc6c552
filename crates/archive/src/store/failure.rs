//! A store's errors, in words that are safe to show.

use crate::Error;

/// How Azure and OSS say, with a 409, that a retention rule protects an object.
const LOCKED: [&str; 2] = ["BlobImmutableDueTo", "FileImmutable"];
/// How each store says that an object is in an archive tier, and what brings it back.
const ARCHIVED: [(&str, &str); 3] = [
    ("InvalidObjectState", "run `aws s3api restore-object`, or `ossutil restore` on OSS, and wait for that to finish"),
    ("BlobArchived", "run `az storage blob set-tier --tier Hot`, and wait for that to finish"),
    ("BlobBeingRehydrated", "that has begun, and can take hours"),
];
/// Larger JSON is not parsed, since that can take a hundred times its size. A token service's error is much smaller.
const LONGEST_JSON: usize = 16 << 10;

pub(super) fn classify(
    action: &'static str,
    bucket: &str,
    path: String,
    error: &object_store::Error,
    secrets: &[String],
) -> Error {
    use object_store::Error::{NotFound, PermissionDenied, Unauthenticated};
    let cause = describe(error, secrets);
    // Listings report every status as `Generic`, so the text has to be read too.
    if cause.contains("NoSuchBucket") || cause.contains("ContainerNotFound") {
        Error::MissingBucket { bucket: bucket.to_owned() }
    } else if let Some((_, thaw)) = ARCHIVED.iter().find(|(code, _)| action == "read" && cause.contains(code)) {
        Error::Archived { path, thaw }
    } else if (matches!(error, NotFound { .. }) || cause.starts_with("404")) && matches!(action, "read" | "delete") {
        Error::MissingObject { path }
    } else if matches!(error, PermissionDenied { .. } | Unauthenticated { .. })
        || ["401", "403"].iter().any(|status| cause.starts_with(status))
        || LOCKED.iter().any(|code| cause.contains(code))
    {
        Error::Denied { action, path, cause }
    } else {
        Error::Store { action, path, cause }
    }
}

/// Whether the same request may succeed a moment later: it got no answer, or one that says so.
pub(super) fn is_transient(error: &object_store::Error) -> bool {
    let status = describe(error, &[]).get(..3).and_then(|status| status.parse::<u16>().ok());
    status.is_none_or(|status| matches!(status, 408 | 429 | 500 | 502..))
}

/// The root cause in one line. A response's body is never passed on whole: on a bad signature S3 echoes the
/// request, session token included.
pub(super) fn describe(error: &(dyn std::error::Error + 'static), secrets: &[String]) -> String {
    let root = std::iter::successors(Some(error), |error| error.source()).last().unwrap_or(error).to_string();
    let response = root.split_once("status code: ").map(|(_, response)| response);
    let summary = response.unwrap_or(&root);
    // Drop the body: a spec can point at any server that the operator reaches, and must not be able to read its pages.
    let ends: &[char] = if response.is_some() { &[':', '<', '{'] } else { &['<', '{'] };
    let head = summary.split(ends).next().unwrap_or_default().trim_end_matches([':', ' ', '\u{feff}']);
    let element = |name: &str| root.split_once(&format!("<{name}>"))?.1.split('<').next();
    // Token services answer in JSON.
    let json = summary.find('{').map(|at| &summary[at..]).filter(|json| json.len() <= LONGEST_JSON);
    let json = json.and_then(|json| serde_json::from_str::<serde_json::Value>(json).ok());
    let field = |name: &str| json.as_ref()?.get(name)?.as_str();
    let code = element("Code").or(field("Code")).or(field("error"));
    let message = element("Message").or(field("Message")).or(field("error_description"));
    let parts = [Some(head), code, message];
    let line = parts.into_iter().flatten().filter_map(|part| part.lines().next()).collect::<Vec<_>>().join(": ");
    secrets.iter().fold(line, |line, secret| line.replace(secret, "[redacted]")).chars().take(300).collect()
}

#[cfg(test)]
mod tests {
    use axum::http::StatusCode;

    use crate::{
        store::{STALL, Store},
        testing::{s3_at, serve},
    };

    async fn answering(status: StatusCode, body: &'static str) -> Store {
        s3_at(&serve(axum::Router::new().fallback(move || async move { (status, body) })).await)
    }

    #[tokio::test]
    async fn a_missing_bucket_is_told_from_a_missing_object() {
        let store = answering(StatusCode::NOT_FOUND, "<Error><Code>NoSuchBucket</Code></Error>").await;
        assert_eq!(store.probe("k").await.unwrap_err().to_string(), "bucket or container \"bucket\" does not exist");
        assert_eq!(store.list("k").await.unwrap_err().reason(), "BucketNotFound");
        let store = answering(StatusCode::NOT_FOUND, "<Error><Code>NoSuchKey</Code></Error>").await;
        assert_eq!(store.probe("k").await.unwrap_err().to_string(), "object \"bucket/k\" does not exist");
    }

    #[tokio::test]
    async fn a_refusal_does_not_repeat_the_credentials() {
        let body = "<?xml?><Error><Code>SignatureDoesNotMatch</Code><Message>Bad key secret-key.\nTime:1</Message>\
                    <CanonicalRequest>x-amz-security-token:session-token</CanonicalRequest></Error>";
        let store = answering(StatusCode::FORBIDDEN, body).await;
        assert_eq!(
            store.probe("k").await.unwrap_err().to_string(),
            "the store refused to read \"bucket/k\": 403 Forbidden: SignatureDoesNotMatch: Bad key [redacted]."
        );
        assert_eq!(store.list("k").await.unwrap_err().reason(), "AccessDenied");
    }

    #[tokio::test]
    async fn the_page_of_a_server_that_is_no_store_is_not_shown() {
        let store = answering(StatusCode::FORBIDDEN, "internal notes").await;
        assert_eq!(
            store.probe("k").await.unwrap_err().to_string(),
            "the store refused to read \"bucket/k\": 403 Forbidden"
        );
    }

    #[tokio::test]
    async fn an_object_under_retention_is_a_denial() {
        let store = answering(StatusCode::CONFLICT, "<Error><Code>BlobImmutableDueToPolicy</Code></Error>").await;
        assert_eq!(store.delete("k").await.unwrap_err().reason(), "AccessDenied");
    }

    #[tokio::test]
    async fn an_archived_object_is_named_with_what_thaws_it() {
        for (status, body, advice) in [
            (StatusCode::FORBIDDEN, "<Error><Code>InvalidObjectState</Code></Error>", "restore-object"),
            (StatusCode::CONFLICT, "\u{feff}<?xml?><Error><Code>BlobArchived</Code></Error>", "set-tier"),
            (StatusCode::CONFLICT, "<Error><Code>BlobBeingRehydrated</Code></Error>", "has begun"),
        ] {
            let error = answering(status, body).await.probe("k").await.unwrap_err();
            assert_eq!(error.reason(), "ObjectArchived");
            assert!(error.to_string().contains("\"bucket/k\"") && error.to_string().contains(advice), "{error}");
        }
    }

    #[tokio::test(start_paused = true)]
    async fn a_silent_store_runs_into_the_deadline() {
        let store = crate::testing::memory();
        let error = store.call("read", "k", STALL, std::future::pending::<object_store::Result<()>>()).await;
        assert_eq!(error.unwrap_err().to_string(), "could not read \"bucket/k\": no answer within 30 s");
    }
}
