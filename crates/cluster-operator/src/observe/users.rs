//! Asks etcd about the users that are declared, or that we made.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
    time::Duration,
};

use etcd_client::{Client, Error, PermissionType};
use futures::{StreamExt, TryStreamExt, stream};
use quorate_core::{
    api::{Access, ClusterId},
    etcd::{self, linearizable_read, within},
};
use tokio::time::sleep;

use super::{login::DEADLINE, metrics_port::Metrics};
use crate::{
    names::{ROLE_PREFIX, role_of},
    settings::access::Grant,
};

/// Trying a password costs the member a bcrypt hash.
const READ_DEADLINE: Duration = Duration::from_secs(25);
const AT_ONCE: usize = 4;
const TERM_CHECK_PERIOD: Duration = Duration::from_millis(500);

pub type EtcdUsers = BTreeMap<String, EtcdUser>;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct EtcdUser {
    /// `None` if there is no such user.
    pub roles: Option<Vec<String>>,
    /// The permissions of our role for it. `None` if there is no such role.
    pub grants: Option<BTreeSet<Grant>>,
    /// Whether etcd refuses the password in its Secret.
    pub has_other_password: bool,
}

impl EtcdUser {
    /// The role is made first and goes last, so a user that is half made or half removed counts too.
    pub fn is_ours(&self, name: &str) -> bool {
        self.roles
            .as_ref()
            .is_none_or(|roles| self.grants.is_some() && (roles.is_empty() || roles.contains(&role_of(name))))
    }
}

/// The last answer. It holds until etcd's auth revision, or a declared user's password, changes.
#[derive(Clone)]
pub struct KnownUsers {
    question: Question,
    revision: Option<f64>,
    pub users: EtcdUsers,
}

#[derive(Clone, PartialEq)]
pub(super) struct Question {
    pub cluster_id: ClusterId,
    /// Each declared user, with the password in its Secret.
    pub declared: BTreeMap<String, Option<String>>,
}

pub(super) async fn read(
    client: Client,
    address: IpAddr,
    question: Question,
    earlier: Option<KnownUsers>,
) -> Result<KnownUsers, String> {
    let earlier = earlier.filter(|earlier| earlier.question == question);
    if let Some(earlier) = earlier.as_ref().filter(|earlier| earlier.users.is_empty()) {
        return Ok(earlier.clone());
    }
    // Read first, so that a change during the questions shows next time.
    let revision = Metrics::fetch(address, DEADLINE).await.and_then(|page| page.value("etcd_debugging_auth_revision"));
    if let Some(earlier) = earlier.filter(|earlier| revision.is_some() && earlier.revision == revision) {
        return Ok(earlier);
    }
    let term = || {
        let mut client = client.clone();
        async move { Ok(linearizable_read(&mut client, DEADLINE).await?.raft_term()) }
    };
    let users = in_one_term(term, within(READ_DEADLINE, ask(client.clone(), &question.declared))).await;
    Ok(KnownUsers { users: users.map_err(|error| error.to_string())?, question, revision })
}

/// The calls go through raft, which drops them when leadership moves. etcd then waits 7 s, and so would each repair.
async fn in_one_term<T, Term: Future<Output = Result<u64, etcd::Error>>>(
    term: impl Fn() -> Term,
    calls: impl Future<Output = Result<T, etcd::Error>>,
) -> Result<T, etcd::Error> {
    let first = term().await?;
    let end_of_term = async {
        loop {
            sleep(TERM_CHECK_PERIOD).await;
            if term().await? != first {
                return Err(etcd::Error::Failed("the leader changed".to_owned()));
            }
        }
    };
    tokio::select! {
        outcome = calls => outcome,
        failure = end_of_term => failure,
    }
}

async fn ask(mut client: Client, declared: &BTreeMap<String, Option<String>>) -> Result<EtcdUsers, Error> {
    let (users, roles) = (client.user_list().await?, client.role_list().await?);
    let made: BTreeSet<_> = roles.roles().iter().filter_map(|role| role.strip_prefix(ROLE_PREFIX)).collect();
    let names: BTreeSet<_> = declared.keys().map(String::as_str).chain(made.iter().copied()).collect();
    let mut questions = Vec::new();
    for name in names {
        let (exists, password) = (users.users().iter().any(|user| user == name), declared.get(name).cloned().flatten());
        questions.push(ask_about(client.clone(), name.to_owned(), exists, made.contains(name), password));
    }
    stream::iter(questions).buffer_unordered(AT_ONCE).try_collect().await
}

async fn ask_about(
    mut client: Client,
    name: String,
    exists: bool,
    has_role: bool,
    password: Option<String>,
) -> Result<(String, EtcdUser), Error> {
    let mut user = EtcdUser::default();
    if exists {
        user.roles = Some(client.user_get(&name).await?.roles().to_vec());
    }
    if has_role {
        let permissions = client.role_get(role_of(&name)).await?.permissions();
        let grants = permissions.iter().map(|permission| Grant {
            key: permission.key().to_vec(),
            range_end: permission.range_end().to_vec(),
            access: match PermissionType::try_from(permission.get_type()) {
                Ok(PermissionType::Read) => Some(Access::Read),
                Ok(PermissionType::Readwrite) => Some(Access::ReadWrite),
                _ => None,
            },
        });
        user.grants = Some(grants.collect());
    }
    if let Some(password) = password.filter(|_| exists && user.is_ours(&name)) {
        match client.auth_client().authenticate(name.clone(), password).await {
            Ok(_) => {}
            Err(error) if error.to_string().contains("invalid user ID or password") => user.has_other_password = true,
            // A user that was handed over to us may be one that takes no password.
            Err(error) if error.to_string().contains("no password user") => {}
            Err(error) => return Err(error),
        }
    }
    Ok((name, user))
}

#[cfg(test)]
mod tests {
    use std::{cell::RefCell, future::ready};

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn slow_calls_are_awaited_only_while_the_member_answers_in_the_same_term() {
        let silent = || Err(etcd::Error::Timeout(DEADLINE));
        for (last, expected) in [(Ok(7), "done"), (Ok(8), "the leader changed"), (silent(), "no answer within 3s")] {
            let terms = RefCell::new([Ok(7), Ok(7), last].into_iter());
            let calls = async {
                sleep(READ_DEADLINE).await;
                Ok("done".to_owned())
            };
            let outcome = in_one_term(|| ready(terms.borrow_mut().next().unwrap_or(Ok(7))), calls).await;
            assert_eq!(outcome.unwrap_or_else(|error| error.to_string()), expected);
        }
    }
}
