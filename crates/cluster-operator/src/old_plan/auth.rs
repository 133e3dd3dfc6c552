//! Turns on etcd's authentication, and follows a change of root's password.
//!
//! Changing the password takes the old one, so the one that works is kept in a Secret of our own, the vault. The next
//! is put there before etcd is told of it, and is set even if the user has moved on, so that no crash locks us out.

use super::{Check, Planner, children::name_taken};
use crate::{
    objects::{ChildContent, EtcdCall},
    observe::{Password, RootPasswords},
};
use quorate_core::reason::{Finding, Reason};

impl Planner<'_> {
    /// `Some(None)` if authentication is off, and `None` if no healthy voter says.
    fn login(&self) -> Option<Option<Password>> {
        self.voters().filter(|voter| voter.healthy).find_map(|voter| self.answer(voter)).map(|answer| answer.login)
    }

    /// Whether authentication is known to be on. Restored data may have it off.
    pub(super) fn has_auth(&self) -> bool {
        let was_on = self.status.auth_secret.is_some() && !self.status.awaiting_admission;
        self.lacks_password() || self.login().map_or(was_on, |login| login.is_some())
    }

    fn lacks_password(&self) -> bool {
        self.seen.no_access.as_ref().is_some_and(|no_access| no_access.reason == Reason::CredentialsNeeded)
    }

    /// Authentication stays on without `auth` in the spec, through a restore too.
    fn wanted_password(&self) -> Option<Password> {
        let is_to_come_back = self.status.awaiting_admission && self.status.auth_secret.is_some();
        let last = self.seen.auth_secret.value().and_then(|vault| vault.password);
        self.seen.wanted_password.or(last.filter(|_| is_to_come_back))
    }

    /// The password of the data that is being copied, with the member that receives it.
    fn seed_password(&self) -> Option<crate::observe::RestoredPassword> {
        // The password was read for the restore in the stored status, which this one may have replaced.
        let stored = self.seen.cluster.status.as_ref()?.restore.as_ref()?;
        let restore = self.status.restore.as_ref().filter(|restore| restore.member == stored.member)?;
        Some(crate::observe::RestoredPassword {
            password: self.seen.donor_password.filter(|_| self.is_restoring())?,
            member: restore.member.clone(),
        })
    }

    /// The user's Secret may change at any moment, so data is taken only with a record of its password.
    pub(super) fn has_recorded_seed_password(&self) -> bool {
        let recorded = self.seen.auth_secret.value().and_then(|vault| vault.restored.as_ref());
        Check::SeedPasswordFirst.passes(self.seed_password().is_none_or(|password| Some(&password) == recorded))
    }

    pub(super) fn keep_auth(&mut self) -> Option<Finding> {
        let (seen, login, wanted) = (self.seen, self.login(), self.wanted_password());
        let stored = seen.auth_secret.value().cloned().unwrap_or_default();
        let may_be_needed = self.is_restoring() || login.is_none();
        let restored = self.seed_password().or(stored.restored.clone().filter(|_| may_be_needed));
        let vault = match login {
            None => RootPasswords { restored, ..stored.clone() },
            Some(login) => {
                let is_new = |password: &Password| Some(*password) != login;
                let recorded = stored.next.filter(is_new).filter(|_| Check::PasswordFirst.is_on());
                RootPasswords {
                    password: login.or(stored.password),
                    next: recorded.or(wanted.filter(is_new)),
                    restored,
                }
            }
        };
        let is_needed = vault.restored.is_some() || (wanted.is_some() && login.is_some());
        if !is_needed && seen.auth_secret.value().is_none() {
            return None;
        }
        if self.keep(&seen.auth_secret, vault.clone(), ChildContent::AuthSecret) {
            return Some(name_taken("Secret", &self.names.auth_secret()));
        }
        let login = login?;
        let next = vault.next.filter(|_| wanted.is_some() || login.is_some())?;
        if Check::PasswordFirst.passes(vault == stored) {
            self.call(if login.is_some() { EtcdCall::SetPassword(next) } else { EtcdCall::EnableAuth(next) }, None);
        }
        Some(Reason::UpdatingAuth.because("Setting root's password and turning on authentication."))
    }

    /// New or restored data is not served until authentication is on, with the password that is asked for.
    pub(super) fn awaits_auth(&self) -> bool {
        let (login, wanted) = (self.login().flatten(), self.wanted_password());
        let is_asked_for = self.seen.cluster.spec.auth.is_some() || wanted.is_some();
        let is_on = self.lacks_password() || (login.is_some() && (wanted.is_none() || login == wanted));
        self.status.awaiting_admission && is_asked_for && !Check::AuthBeforeClients.passes(is_on)
    }

    pub(super) fn report_auth(&mut self) {
        if let Some(login) = self.login().filter(|login| login.is_some() || !self.status.awaiting_admission) {
            let is_stored = login.is_some() && self.seen.auth_secret.value().is_some();
            self.status.auth_secret = is_stored.then(|| self.names.auth_secret());
        }
    }
}
