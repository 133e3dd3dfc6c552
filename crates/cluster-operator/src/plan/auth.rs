//! Turns on etcd's authentication, and follows a change of root's password.
//!
//! Changing the password takes the old one, so the one that works is kept in a Secret of our own, the vault. The next
//! is put there before etcd is told of it, and is set even if the user has moved on, so that no crash locks us out.

use super::{Check, Planner, children::name_taken};
use crate::{
    observed::{Password, Vault},
    reason::{Finding, Reason},
    write::{ChildContent, EtcdCall},
};

impl Planner<'_> {
    /// `Some(None)` if authentication is off, and `None` if no healthy voter says.
    fn login(&self) -> Option<Option<Password>> {
        self.voters().filter(|voter| voter.healthy).find_map(|voter| self.answer(voter)).map(|answer| answer.login)
    }

    pub(super) fn keep_auth(&mut self) -> Option<Finding> {
        let (seen, login) = (self.seen, self.login()?);
        let (wanted, stored) = (seen.wanted_password, seen.vault.value().copied().unwrap_or_default());
        if wanted.is_none() && seen.vault.value().is_none() {
            return None;
        }
        let is_new = |password: &Password| Some(*password) != login;
        let recorded = stored.next.filter(is_new).filter(|_| Check::PasswordFirst.is_on());
        let vault = Vault { password: login.or(stored.password), next: recorded.or(wanted.filter(is_new)) };
        if self.keep(&seen.vault, vault, ChildContent::Vault) {
            return Some(name_taken("Secret", &self.names.vault()));
        }
        let next = vault.next.filter(|_| wanted.is_some() || login.is_some())?;
        if Check::PasswordFirst.passes(vault == stored) {
            self.call(if login.is_some() { EtcdCall::SetPassword(next) } else { EtcdCall::EnableAuth(next) }, None);
        }
        Some(Reason::UpdatingAuth.because("Setting root's password and turning on authentication."))
    }

    /// New or restored data is not served until the authentication that the spec asks for is on.
    pub(super) fn awaits_auth(&self) -> bool {
        let is_first_admission = self.is_new() || self.is_switching();
        is_first_admission && self.seen.cluster.spec.auth.is_some() && self.login().flatten().is_none()
    }

    pub(super) fn report_auth(&mut self) {
        if let Some(login) = self.login() {
            let is_stored = login.is_some() && self.seen.vault.value().is_some();
            self.status.auth_secret = is_stored.then(|| self.names.vault());
        }
    }
}
