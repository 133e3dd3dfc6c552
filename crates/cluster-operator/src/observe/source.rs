//! Asks the members of the etcd that `bootstrap.join` names. Nothing here changes it.

use std::collections::BTreeMap;

use futures::future::join_all;
use kube::Client;
use quorate_core::{
    api::{EtcdCluster, JoinPolicy, MemberId, MemberState},
    etcd::{self, ClientTls, is_stale_token, tls_of, within},
    http::Pages,
    quorum::is_refusal,
};

use super::{
    answer::{Answer, EtcdMember},
    login::{DEADLINE, Session, log_in},
    manager::{self, Manager},
    metrics_port::{LARGEST, Metrics},
    probe,
    secrets::Secrets,
    source_address::Address,
};
use crate::names::{Names, ROOT, host_of, source_member};

#[derive(Clone, Debug, Default)]
pub struct Source {
    /// What is wrong with its Secrets, or why no endpoint gave the list of members.
    pub problem: Option<String>,
    pub answers: BTreeMap<MemberId, Answer>,
    /// Why each of the others gave none.
    pub errors: BTreeMap<MemberId, String>,
    /// Looked for only before the join.
    pub issues_simple_tokens: bool,
    /// Why a peer URL cannot be dialled. Looked for only before the join.
    pub unreachable_peer: Option<String>,
    /// The members that have not yet reached our first learner.
    pub cut_off: Vec<MemberId>,
    /// The members that gave no answer, but take connections from peers. Looked for only with `takeOver`.
    pub listening: Vec<MemberId>,
    /// Looked for only with `takeOver`.
    pub managers: BTreeMap<MemberId, Manager>,
}

/// Whether the cluster has joined its source, or has yet to get its first members.
pub(super) fn policy(cluster: &EtcdCluster) -> Option<&JoinPolicy> {
    let is_new =
        cluster.status.as_ref().is_none_or(|status| status.join.is_none() && status.members.details.is_empty());
    cluster.spec.join().filter(|_| cluster.is_joined() || (is_new && cluster.spec.size > 0))
}

/// The client URL that reaches just this member. Others that it advertises may be a Service's, or on loopback.
pub fn client_url(member: &EtcdMember) -> String {
    let host = host_of(&member.peer_url);
    let own = member.client_urls.iter().find(|url| host_of(url) == host).cloned();
    let made_up = || member.client_urls.first().map(|url| url.replacen(host_of(url), host, 1));
    own.or_else(made_up).unwrap_or_default()
}

pub(super) struct Asker<'a> {
    pub names: &'a Names,
    pub secrets: &'a Secrets,
    /// The logins that worked in the last reconcile.
    pub earlier: &'a BTreeMap<String, Session>,
}

impl Asker<'_> {
    /// Also returns the connections, by the names that calls go by.
    pub async fn observe(&self, client: &Client, cluster: &EtcdCluster) -> Option<(Source, BTreeMap<String, Session>)> {
        let (policy, status) = (policy(cluster)?, cluster.status.as_ref());
        let (mut source, mut sessions) =
            (Source { problem: self.secrets.source_problem.clone(), ..Source::default() }, BTreeMap::new());
        let recorded = status.and_then(|status| status.join.as_ref()).map_or(&[][..], |join| &join.members);
        let urls = recorded.iter().map(|member| (member.id, member.client_url.clone())).collect();
        self.ask_members(urls, &mut source, &mut sessions).await;
        if !cluster.is_joined() && source.problem.is_none() {
            self.check(policy, &mut source, &mut sessions).await;
        }

        let ours = status.map_or(&[][..], |status| &status.members.details);
        let is_first = ours.iter().all(|member| member.state != MemberState::Active);
        if let Some(learner) = ours.iter().find_map(|member| member.id).filter(|_| is_first) {
            // One that has just failed to answer would take another deadline.
            let asked: Vec<_> = recorded.iter().filter(|member| !source.errors.contains_key(&member.id)).collect();
            let reaches = join_all(asked.iter().map(|member| self.reaches(&member.client_url, learner))).await;
            let cut_off = asked.into_iter().zip(reaches).filter(|(_, reaches)| *reaches == Some(false));
            source.cut_off = cut_off.map(|(member, _)| member.id).collect();
        }
        for member in recorded.iter().filter(|_| policy.take_over) {
            let peer_url = member.peer_urls.first().map_or("", String::as_str);
            if source.errors.contains_key(&member.id)
                && let Ok(address) = Address::of(peer_url, false, &self.names.namespace).await
                && address.is_open().await
            {
                source.listening.push(member.id);
            }
            source.managers.insert(member.id, manager::of(client, &self.names.namespace, peer_url).await);
        }
        Some((source, sessions))
    }

    /// What must be known before the first change.
    async fn check(&self, policy: &JoinPolicy, source: &mut Source, sessions: &mut BTreeMap<String, Session>) {
        let outcomes = join_all(policy.endpoints.iter().map(|url| self.ask(url, None))).await;
        let outcomes = outcomes.into_iter().map(|outcome| {
            let (answer, session) = outcome?;
            Ok::<_, String>((answer.quorum.map_err(|error| format!("has no quorum ({error})"))?, session))
        });
        let outcomes: Vec<_> = outcomes.collect();
        let Some((quorum, session)) = outcomes.iter().flatten().next() else {
            let errors = policy
                .endpoints
                .iter()
                .zip(&outcomes)
                .filter_map(|(url, outcome)| Some(format!("{url} {}", outcome.as_ref().err()?)));
            source.problem = Some(format!("spec.bootstrap.join.endpoints: {}", errors.collect::<Vec<_>>().join("; ")));
            return;
        };
        self.ask_members(
            quorum.members.iter().map(|member| (member.id, client_url(member))).collect(),
            source,
            sessions,
        )
        .await;

        if let Some(password) = session.login.and_then(|login| self.secrets.passwords.get(login.0)) {
            let mut auth = session.client.auth_client();
            match within(DEADLINE, auth.authenticate(ROOT.to_owned(), password.clone())).await {
                // A JWT has three parts, and a simple token two.
                Ok(login) => source.issues_simple_tokens = login.token().split('.').count() == 2,
                Err(error) => source.problem = Some(format!("root cannot log in: {error}")),
            }
        }
        let peers: Vec<_> = quorum.members.iter().map(|member| &member.peer_url).collect();
        let outcomes = join_all(peers.iter().map(|url| self.dial_peer(url))).await;
        source.unreachable_peer =
            peers.iter().zip(outcomes).find_map(|(url, outcome)| Some(format!("{url} {}", outcome.err()?)));
    }

    async fn dial_peer(&self, url: &str) -> Result<(), String> {
        let tls = self.secrets.given.as_ref().map(|given| ClientTls {
            certificate: given.leaves.peer.certificate.clone().into(),
            key: given.leaves.peer.key.clone().into(),
            ca: given.authority.peer.certificate.clone().into(),
        });
        let address = Address::of(url, false, &self.names.namespace).await?;
        address.connect(tls.as_ref().filter(|_| address.is_https)).await
    }

    async fn ask_members(
        &self,
        urls: Vec<(MemberId, String)>,
        source: &mut Source,
        sessions: &mut BTreeMap<String, Session>,
    ) {
        let outcomes =
            join_all(urls.iter().map(|(id, url)| self.ask(url, self.earlier.get(&source_member(*id))))).await;
        for ((id, url), outcome) in urls.into_iter().zip(outcomes) {
            let error = match outcome {
                Ok((answer, session)) if answer.member_id == id => {
                    source.answers.insert(id, answer);
                    sessions.insert(source_member(id), session);
                    continue;
                }
                Ok((answer, _)) => format!("{url} answers as another member, {}", answer.member_id),
                Err(_) if url.is_empty() => "it has never started".to_owned(),
                Err(error) => format!("{url} {error}"),
            };
            source.errors.insert(id, error);
        }
    }

    /// The error follows the URL.
    async fn ask(&self, url: &str, earlier: Option<&Session>) -> Result<(Answer, Session), String> {
        let passwords = &self.secrets.passwords;
        if let Some(mut session) = earlier.filter(|session| session.is_valid(url, passwords)).cloned() {
            match probe::answer(&mut session, DEADLINE).await {
                Ok(answer) if !answer.quorum.as_ref().is_err_and(|error| is_stale_token(error)) => {
                    return Ok((answer, session));
                }
                Err(error @ etcd::Error::Timeout(_)) => return Err(describe(&error.to_string())),
                _ => {}
            }
        }
        let (address, tls) = self.address(url).await?;
        let endpoint = format!("{}://{}", if address.is_https { "https" } else { "http" }, address.socket);
        let asking = async {
            let client = etcd::connect_as(&endpoint, tls, &address.host).await?;
            let mut session = log_in(client, url, passwords, DEADLINE).await?;
            Ok::<_, etcd::Error>((probe::answer(&mut session, DEADLINE).await?, session))
        };
        let (answer, session) = asking.await.map_err(|error| describe(&error.to_string()))?;
        match &answer.quorum {
            Err(error) if is_refusal(error) => Err(describe(error)),
            _ => Ok((answer, session)),
        }
    }

    async fn address(&self, url: &str) -> Result<(Address, Option<&ClientTls>), String> {
        let tls = self.secrets.source_tls.as_ref();
        let address = Address::of(url, tls.is_some(), &self.names.namespace).await?;
        match (address.is_https, tls) {
            (true, None) => Err("uses TLS, so it needs spec.bootstrap.join.clientTLSSecret".to_owned()),
            (true, tls) => Ok((address, tls)),
            (false, _) => Ok((address, None)),
        }
    }

    /// A member probes each peer, and times the answers. `None` if its metrics cannot be read.
    async fn reaches(&self, url: &str, learner: MemberId) -> Option<bool> {
        let (address, tls) = self.address(url).await.ok()?;
        let pages = Pages::new(tls_of(tls).ok()?, Some(address.socket), DEADLINE);
        let page = pages.get(&format!("{}/metrics", url.trim_end_matches('/')), None, LARGEST).await.ok()?;
        let metrics = Metrics::of(page).filter(|metrics| metrics.value("etcd_server_has_leader").is_some())?;
        let time = metrics.value(&format!("etcd_network_peer_round_trip_time_seconds_sum{{To=\"{learner}\"}}"));
        Some(time.is_some_and(|seconds| seconds > 0.0))
    }
}

fn describe(error: &str) -> String {
    if is_refusal(error) {
        "has authentication on, and wants root's password in the Secret that spec.bootstrap.join.authSecret names"
            .to_owned()
    } else {
        format!("does not answer ({error})")
    }
}
