//! The operator's own cloud identity, and where its tokens may go.

use std::collections::BTreeMap;

use super::{endpoint, open::Given};
use crate::Error;

/// The endpoints, separated by commas, that the administrator trusts with the operator's tokens.
const ENDPOINTS: &str = "QUORATE_AMBIENT_ENDPOINTS";

/// The environment, in which each cloud's webhook describes the identity.
pub(super) struct Ambient(BTreeMap<String, String>);

impl Ambient {
    pub fn of_process() -> Self {
        let text = |(name, value): (std::ffi::OsString, std::ffi::OsString)| {
            Some((name.into_string().ok()?, value.into_string().ok()?))
        };
        Self(std::env::vars_os().filter_map(text).collect())
    }

    #[cfg(test)]
    pub fn of(variables: &[(&str, &str)]) -> Self {
        Self(variables.iter().map(|&(name, value)| (name.to_owned(), value.to_owned())).collect())
    }

    pub fn get(&self, variable: &str) -> Option<&str> {
        self.0.get(variable).map(|value| value.trim()).filter(|value| !value.is_empty())
    }

    /// Whoever writes a spec must not be able to collect the operator's token, with an address or a CA of their own.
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
