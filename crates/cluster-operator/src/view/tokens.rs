//! Which kind of tokens the members are to issue.

use quorate_core::api::{JoinPhase, TokenKind, TokenSettings};

use super::cluster::Cluster;
use crate::settings::{self, access, flags};

impl Cluster<'_> {
    pub fn wants_jwt(&self) -> bool {
        let (spec, defaults) = (self.spec(), self.defaults());
        let is_implied = match &spec.auth {
            Some(auth) if auth.tokens == Some(TokenKind::Simple) => return false,
            Some(_) if access::names_jwt(spec) => return true,
            Some(_) => defaults.jwt,
            // Authentication that is on stays on without `auth` in the spec, and so do its tokens.
            None => {
                let is_joining = self.status.join.as_ref().is_none_or(|join| join.phase == JoinPhase::Joined);
                let source_has_auth =
                    defaults.keeps_history && spec.join().is_some_and(|join| join.auth_secret.is_some());
                let running = self.last_good_settings().map(|last| last.value.tokens.is_some());
                running.unwrap_or(self.token_key().is_some()) || (is_joining && source_has_auth && defaults.jwt)
            }
        };
        is_implied && !flags::sets_tokens(&settings::from_spec(spec, &defaults, &Default::default(), "").value)
    }

    pub fn token_key(&self) -> Option<&String> {
        self.observed.credentials.token_key.value().filter(|id| !id.is_empty())
    }

    /// While the key is missing, members stay as they are.
    pub(super) fn token_settings(&self) -> Option<TokenSettings> {
        let running = self.last_good_settings().and_then(|settings| settings.value.tokens.as_ref());
        let seconds = match self.spec().auth {
            Some(_) => access::token_seconds(self.spec()).ok(),
            None => running.map(|tokens| tokens.seconds),
        };
        let seconds = seconds.unwrap_or(access::DEFAULT_TOKEN_SECONDS);
        let with_key = self.token_key().map(|key| TokenSettings { key: key.clone(), seconds });
        with_key.or(running.cloned()).filter(|_| self.wants_jwt())
    }
}
