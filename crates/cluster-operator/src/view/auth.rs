//! What protects the data from strangers: authentication, and the NetworkPolicy.

use quorate_core::reason::Reason;

use super::{
    checks::Check,
    cluster::{Cluster, Member},
};
use crate::observe::{Password, RestoredPassword};

/// What a healthy voter asked of the operator.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Login {
    /// No healthy voter has answered.
    Unknown,
    NotNeeded,
    With(Password),
}

impl Login {
    pub fn password(self) -> Option<Password> {
        if let Self::With(password) = self { Some(password) } else { None }
    }
}

impl Cluster<'_> {
    pub fn login(&self) -> Login {
        let answer = self.voters().filter(|voter| voter.healthy).find_map(Member::answer);
        answer.map_or(Login::Unknown, |answer| answer.login.map_or(Login::NotNeeded, Login::With))
    }

    /// Whether authentication is known to be on. Restored data may have it off.
    pub fn has_auth(&self) -> bool {
        match self.login() {
            _ if self.lacks_password() => true,
            Login::Unknown => self.status.auth_secret.is_some() && !self.status.awaiting_admission,
            login => login != Login::NotNeeded,
        }
    }

    fn lacks_password(&self) -> bool {
        self.observed.no_access.as_ref().is_some_and(|finding| finding.reason == Reason::CredentialsNeeded)
    }

    /// Without `auth` in the spec, authentication that was on is turned on again for restored data.
    pub fn wanted_password(&self) -> Option<Password> {
        let was_on = self.status.awaiting_admission && self.status.auth_secret.is_some();
        let last = self.observed.auth_secret.value().and_then(|stored| stored.password);
        // A joined source is left as it is.
        self.observed.wanted_password.or(last.filter(|_| was_on)).filter(|_| !self.is_joined())
    }

    /// Root's password in the data of the present restore. Once it is recorded, no edit of the user's Secret changes it.
    pub fn seed_password(&self) -> Option<RestoredPassword> {
        let member = &self.status.restore.as_ref().filter(|_| self.is_restoring())?.member;
        let stored = self.observed.auth_secret.value();
        let recorded = stored.and_then(|stored| stored.restored.clone()).filter(|recorded| recorded.member == *member);
        let password = self.observed.wanted_password.or(stored.and_then(|stored| stored.password));
        let new = password.filter(|_| self.seeding().is_some());
        recorded.or(new.map(|password| RestoredPassword { password, member: member.clone() }))
    }

    pub(super) fn lacks_seed_password(&self) -> bool {
        self.spec().auth.is_some() && self.seed_password().is_none()
    }

    /// The seed reads the password from the record, so that comes first.
    pub(super) fn has_recorded_seed_password(&self) -> bool {
        let recorded = self.observed.auth_secret.value().and_then(|stored| stored.restored.as_ref());
        self.seed_password().map_or(!self.lacks_seed_password(), |password| Some(&password) == recorded)
    }

    pub fn wants_network_policy(&self) -> bool {
        self.spec().wants_network_policy(&self.defaults())
    }

    /// New or restored data is not served until it has its NetworkPolicy, and the wanted password is in force.
    pub fn awaits_protection(&self) -> bool {
        if !self.status.awaiting_admission {
            return false;
        }
        let (login, wanted) = (self.login().password(), self.wanted_password());
        let wants_auth = (self.spec().auth.is_some() && !self.is_joined()) || wanted.is_some();
        let has_auth = self.lacks_password() || (login.is_some() && (wanted.is_none() || login == wanted));
        (wants_auth && !self.checks.passes(Check::AuthBeforeClients, has_auth))
            || (self.wants_network_policy() && self.observed.network_policy.value().is_none())
    }
}
