//! Turns on etcd's authentication, and follows a change of root's password.
//!
//! Changing the password takes the old one, so the one that works is kept in a Secret of our own. The next one is put
//! there before etcd is told of it, and is set even if the user has moved on, so that no crash locks the operator out.

use quorate_core::reason::{Finding, Reason};

use super::{
    child,
    write::{ChildContent, EtcdCall, Write},
};
use crate::{
    observe::{Password, RestoredPassword, RootPasswords},
    view::{Check, Cluster, Login},
};

pub(super) fn keep(cluster: &Cluster, writes: &mut Vec<Write>) -> Option<Finding> {
    let (secret, login, wanted) = (&cluster.observed.auth_secret, cluster.login(), cluster.wanted_password());
    let stored = secret.value().cloned().unwrap_or_default();
    let passwords = to_record(cluster, login, &stored);
    let is_needed = passwords.restored.is_some()
        || (wanted.is_some() && login != Login::Unknown)
        || (cluster.is_joined() && login.password().is_some());
    if !is_needed && secret.value().is_none() {
        return None;
    }
    if let Some(taken) = child::keep(secret, passwords.clone(), ChildContent::AuthSecret, writes) {
        return Some(taken.of("Secret", &cluster.names.auth_secret()));
    }
    let call = match login {
        Login::With(_) => EtcdCall::SetPassword(passwords.next?),
        Login::NotNeeded if wanted.is_some() => EtcdCall::EnableAuth(passwords.next?),
        Login::NotNeeded | Login::Unknown => return None,
    };
    if cluster.checks.passes(Check::PasswordFirst, passwords == stored) {
        writes.extend(cluster.member_to_call(None).map(|via| Write::Etcd { via, call }));
    }
    Some(Reason::UpdatingAuth.because("Setting root's password and turning on authentication."))
}

fn to_record(cluster: &Cluster, login: Login, stored: &RootPasswords) -> RootPasswords {
    let may_be_needed = cluster.is_restoring() || login == Login::Unknown;
    let restored = cluster.seed_password().or(stored.restored.clone().filter(|_| may_be_needed));
    if login == Login::Unknown {
        // The data of an earlier restore that has never served still has its password, and the new one may be withdrawn.
        let is_unproven = |earlier: &&RestoredPassword| {
            cluster.member(&earlier.member).is_some_and(|member| member.healthy_on.is_none())
        };
        let displaced =
            stored.restored.as_ref().filter(is_unproven).filter(|earlier| Some(*earlier) != restored.as_ref());
        let next = displaced.map(|earlier| earlier.password).or(stored.next);
        return RootPasswords { restored, next, password: stored.password };
    }
    let is_new = |password: &Password| login != Login::With(*password);
    let under_way = stored.next.filter(is_new).filter(|_| cluster.checks.has(Check::PasswordFirst));
    let next = under_way.or(cluster.wanted_password().filter(is_new));
    RootPasswords { password: login.password().or(stored.password), next, restored }
}
