//! What every provider's module takes and returns.

use object_store::RetryConfig;

use super::{ambient::Ambient, endpoint, wire::Signer};
use crate::{Error, SecretData};

/// The endpoints, separated by commas, that the administrator trusts with the operator's tokens.
const ENDPOINTS: &str = "QUORATE_AMBIENT_ENDPOINTS";

/// The settings from which a provider's module builds a [`Target`].
pub(super) struct Given<'a> {
    pub bucket: &'a str,
    pub endpoint: Option<url::Url>,
    pub secret: Option<&'a SecretData>,
    pub private_ca: bool,
    pub ambient: Option<&'a Ambient>,
}

/// Where a bucket's requests go, and how they are signed.
pub(super) struct Target {
    pub api: Api,
    /// The URL that keys are appended to.
    pub bucket_url: String,
    pub signer: Box<dyn Signer>,
    /// The values that must never appear in a message.
    pub secrets: Vec<String>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Api {
    S3,
    Azure,
    Gcs,
}

impl Ambient {
    /// Refuses an endpoint or CA that the administrator has not listed. Otherwise the author of a spec could collect
    /// the operator's token.
    pub fn admit(&self, given: &Given) -> Result<(), Error> {
        let listed = self.get(ENDPOINTS).unwrap_or_default().split(',');
        let trusted: Vec<_> = listed.filter_map(|entry| endpoint::parse(Some(entry)).ok()?).collect();
        let subject = match &given.endpoint {
            None if !given.private_ca => return Ok(()),
            Some(url) if trusted.contains(url) => return Ok(()),
            None => "must be set with caSecret, and",
            Some(_) => "must",
        };
        let problem = format!(
            "{subject} be listed in the operator's {ENDPOINTS} to be used with the operator's own identity; \
             otherwise name a Secret with credentials"
        );
        Err(Error::Endpoint { problem })
    }
}

/// Few retries, because callers have their own back-off and report the cause meanwhile. The timeout is long because
/// object_store counts it from the first attempt, and would not retry a slow part. `Store::call` sets the real
/// deadline.
pub(super) fn retry() -> RetryConfig {
    RetryConfig { max_retries: 3, retry_timeout: std::time::Duration::from_secs(600), ..RetryConfig::default() }
}
