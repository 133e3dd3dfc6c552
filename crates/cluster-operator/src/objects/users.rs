//! Keeps the declared users in etcd. Any change there ends every client's JWT token, so only differences are written.

use quorate_core::{
    api::UserPolicy,
    reason::{Finding, Reason},
};

use super::write::{UserCall, Write};
use crate::{
    names::role_of,
    observe::{AlarmKind, Child, EtcdUser},
    settings::access,
    view::Cluster,
};

/// Each costs etcd a bcrypt hash, and the reconcile has other work.
const USERS_AT_ONCE: usize = 20;

pub(super) fn keep(cluster: &Cluster, writes: &mut Vec<Write>) -> Option<Finding> {
    let (declared, credentials) = (cluster.spec().users(), &cluster.observed.credentials);
    if cluster.is_joined() || cluster.status.revision_dropped || cluster.has_alarm(AlarmKind::Corrupt) {
        return None;
    }
    let via = cluster.member_to_call(None).filter(|_| cluster.majority_is_healthy())?;
    let users = match &credentials.etcd_users {
        Some(Ok(users)) => users,
        Some(Err(error)) => {
            return Some(Reason::UpdatingAuth.because(format!("Cannot read etcd's users yet: {error}.")));
        }
        None => return (!declared.is_empty()).then(|| Reason::UpdatingAuth.because("Reading etcd's users.")),
    };
    let has_secret = |user: &&UserPolicy| {
        let secret = credentials.user_secrets.get(&user.name).map(|view| &view.secret);
        matches!(secret, Some(Child::Present { intact: true, .. }))
    };
    let changes = users.iter().filter(|(name, found)| found.is_ours(name)).filter_map(|(name, found)| {
        let calls = match declared.iter().find(|user| user.name == *name) {
            // Its clients get the password before etcd does, so that no crash loses it.
            Some(user) => to_keep(Some(user).filter(has_secret)?, found),
            None => to_remove(found),
        };
        (!calls.is_empty()).then(|| Write::User { via: via.clone(), name: name.clone(), calls })
    });
    let before = writes.len();
    writes.extend(changes.take(USERS_AT_ONCE));

    let taken = declared.iter().find(|user| users.get(&user.name).is_some_and(|found| !found.is_ours(&user.name)));
    let taken = taken.map(|UserPolicy { name, .. }| {
        Reason::UserTaken.because(format!(
            "spec.auth.users: etcd has a user {name} that the operator did not make, and leaves alone. To hand it \
             over, with its password and roles replaced, run `etcdctl role add {role}` and `etcdctl user grant-role \
             {name} {role}`.",
            role = role_of(name)
        ))
    });
    taken
        .or((writes.len() > before)
            .then(|| Reason::UpdatingAuth.because("Bringing etcd's users in line with the spec.")))
}

fn to_keep(user: &UserPolicy, found: &EtcdUser) -> Vec<UserCall> {
    let (wanted, stored, role) = (access::grants(user), found.grants.clone().unwrap_or_default(), role_of(&user.name));
    let mut calls = Vec::from_iter(found.grants.is_none().then_some(UserCall::AddRole));
    // A grant replaces only a permission with the same range. One with the same start and another end may stay
    // beside it, so it is revoked first.
    let surplus =
        stored.iter().filter(|old| wanted.iter().all(|new| (&new.key, &new.range_end) != (&old.key, &old.range_end)));
    let (in_the_way, others): (Vec<_>, Vec<_>) =
        surplus.cloned().partition(|old| wanted.iter().any(|new| new.key == old.key));
    calls.extend(in_the_way.into_iter().map(UserCall::Revoke));
    calls.extend(wanted.difference(&stored).cloned().map(UserCall::Grant));
    calls.extend(others.into_iter().map(UserCall::Revoke));

    calls.extend(found.roles.is_none().then_some(UserCall::AddUser));
    calls.extend(found.has_other_password.then_some(UserCall::SetPassword));
    let roles = found.roles.as_deref().unwrap_or_default();
    calls.extend((!roles.contains(&role)).then_some(UserCall::GrantRole));
    calls.extend(roles.iter().filter(|other| **other != role).cloned().map(UserCall::RevokeRole));
    calls
}

fn to_remove(found: &EtcdUser) -> Vec<UserCall> {
    let calls = [(found.roles.is_some(), UserCall::DeleteUser), (found.grants.is_some(), UserCall::DeleteRole)];
    calls.into_iter().filter_map(|(exists, call)| exists.then_some(call)).collect()
}
