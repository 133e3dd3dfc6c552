//! Connects to a member, as root if it asks for a user.

use std::{
    collections::BTreeMap,
    net::{IpAddr, SocketAddr},
    time::Duration,
};

use etcd_client::Client;
use quorate_core::{
    etcd::{self, ClientTls, within},
    quorum::is_refusal,
};
use tokio::time::Instant;

use super::{pod_view::PodView, secrets::Password};
use crate::names::{CLIENT_PORT, Names, ROOT};

/// Longer than an election with etcd's default timeout, so that a change of leader is not taken for an outage.
pub(super) const DEADLINE: Duration = Duration::from_secs(3);

/// Logging in costs a member a bcrypt hash and a raft entry, so a login that keeps working is used for this long.
pub const SESSION_LIFE: Duration = Duration::from_mins(1);

#[derive(Clone)]
pub struct Session {
    pub client: Client,
    /// The password that was accepted, or `None` if none was asked for.
    pub login: Option<Password>,
    /// It refused the login as a learner does.
    pub is_learner: bool,
    /// The pod's resourceVersion or the URL, and all known passwords. A change to either ends the session.
    valid_for: (String, Vec<String>),
    opened: Instant,
}

pub(super) struct Dialer<'a> {
    pub names: &'a Names,
    pub tls: Option<ClientTls>,
    pub passwords: &'a [String],
    /// The logins that worked in the last reconcile.
    pub earlier: &'a BTreeMap<String, Session>,
}

impl Session {
    /// With several passwords a change is under way, and only a fresh login tells which one holds.
    pub(super) fn is_valid(&self, target: &str, passwords: &[String]) -> bool {
        let (for_target, for_passwords) = &self.valid_for;
        for_target == target
            && for_passwords == passwords
            && self.opened.elapsed() < SESSION_LIFE
            && passwords.len() == 1
    }
}

impl Dialer<'_> {
    pub fn earlier_session(&self, pod: &PodView) -> Option<Session> {
        let earlier = self.earlier.get(&pod.object.name);
        earlier.filter(|session| session.is_valid(&pod.object.resource_version, self.passwords)).cloned()
    }

    pub async fn new_session(
        &self,
        pod: &PodView,
        address: IpAddr,
        deadline: Duration,
    ) -> Result<Session, etcd::Error> {
        let scheme = if self.tls.is_some() { "https" } else { "http" };
        let endpoint = format!("{scheme}://{}", SocketAddr::new(address, CLIENT_PORT));
        let client = etcd::connect_as(&endpoint, self.tls.as_ref(), &self.names.short_host(&pod.object.name)).await?;
        log_in(client, &pod.object.resource_version, self.passwords, deadline).await
    }
}

pub(super) async fn log_in(
    mut client: Client,
    target: &str,
    passwords: &[String],
    deadline: Duration,
) -> Result<Session, etcd::Error> {
    let (mut login, mut is_learner) = (None, false);
    for (index, password) in passwords.iter().enumerate() {
        match within(deadline, client.update_user(Some((ROOT.to_owned(), password.clone())))).await {
            Ok(()) => login = Some(Password(index)),
            Err(error) if is_refusal(&error.to_string()) => continue,
            Err(error) if error.to_string().contains("for learner") => is_learner = true,
            Err(error) if error.to_string().contains("is not enabled") => {}
            Err(error) => return Err(error),
        }
        break;
    }
    Ok(Session {
        client,
        login,
        is_learner,
        valid_for: (target.to_owned(), passwords.to_vec()),
        opened: Instant::now(),
    })
}
