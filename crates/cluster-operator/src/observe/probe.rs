//! Asks every member about itself, all at once.
//!
//! Members are dialled at their pod's address, with their name checked in TLS, so that status stays true under a DNS
//! cache or a DNS outage.

use std::{collections::BTreeMap, net::IpAddr, time::Duration};

use etcd_client::{AlarmAction, AlarmType, Client, GetOptions, StatusResponse};
use futures::future::join_all;
use quorate_core::{
    api::{ClusterId, EtcdCluster, EtcdVersion, MemberId, MemberState},
    etcd::{self, is_stale_token, within},
    quorum::is_refusal,
};
use tokio::time::timeout;

use super::{
    answer::{Alarm, AlarmKind, Answer, DataHash, EtcdMember, Quorum},
    login::{DEADLINE, Dialer, Session},
    metrics_port::Metrics,
    pod_view::PodView,
    reach::{UNREACHABLE, is_unreachable},
    version_page::cluster_version,
};
use crate::names::{CLIENT_PORT, METRICS_PORT, PEER_PORT, host_of};

const HASH_DEADLINE: Duration = Duration::from_secs(20);
/// Quorum cannot come before new pods do, and those are made only after the probes.
const DEADLINE_WITHOUT_PODS: Duration = Duration::from_millis(500);
const LOOKUP_DEADLINE: Duration = Duration::from_millis(500);

pub(super) struct Prober<'a> {
    pub dialer: Dialer<'a>,
    pub wanted_version: Option<EtcdVersion>,
    pub cluster_id: Option<ClusterId>,
    /// The member whose restored data has yet to be proven.
    pub seed: Option<String>,
    /// The members that status has as unhealthy.
    pub down: Vec<&'a str>,
    /// Whether too few members have a pod for quorum.
    pub lacks_pods: bool,
}

#[derive(Default)]
pub(super) struct Probes {
    pub answers: BTreeMap<String, Result<Answer, String>>,
    pub sessions: BTreeMap<String, Session>,
    /// A member wants credentials that we do not have.
    pub refused: bool,
}

impl Prober<'_> {
    pub async fn probe_all(&self, pods: Vec<(&PodView, IpAddr)>) -> Probes {
        let outcomes = join_all(pods.iter().map(|(pod, address)| self.probe(pod, *address))).await;
        let mut probes = Probes::default();
        for ((pod, _), outcome) in pods.iter().zip(outcomes) {
            let name = pod.object.name.clone();
            let answer = outcome.map(|(answer, session)| {
                probes.sessions.insert(name.clone(), session);
                answer
            });
            let error = answer.as_ref().map_or_else(Some, |answer| answer.quorum.as_ref().err());
            probes.refused |= error.is_some_and(|error| is_refusal(error));
            probes.answers.insert(name, answer);
        }

        probes
    }

    async fn probe(&self, pod: &PodView, address: IpAddr) -> Result<(Answer, Session), String> {
        // A dead node would otherwise add the whole deadline to each step of a recovery.
        let ports = [CLIENT_PORT, METRICS_PORT].map(|port| (address, port).into());
        if self.down.contains(&pod.object.name.as_str()) && is_unreachable(ports).await {
            return Err(UNREACHABLE.to_owned());
        }
        let host = host_of(&pod.peer_url);
        match self.log_in_and_ask(pod, address).await {
            Ok((mut answer, session)) => {
                let has_domain = host != self.dialer.names.short_host(&pod.object.name);
                answer.unresolved = (answer.is_learner && has_domain && !resolves(host).await).then(|| host.to_owned());
                Ok((answer, session))
            }
            // It listens but does not serve, as a member does that cannot find its peers.
            Err(error @ etcd::Error::Timeout(_)) if !resolves(host).await => {
                Err(format!("{error}, and its name {host} does not resolve"))
            }
            Err(error) => Err(error.to_string()),
        }
    }

    fn deadline(&self, pod: &PodView) -> Duration {
        // A seed has a quorum of its own, and an adopted pod has no metrics port to tell how advanced it is.
        if self.lacks_pods && !self.is_seed(pod) && pod.inherited.is_none() { DEADLINE_WITHOUT_PODS } else { DEADLINE }
    }

    fn is_seed(&self, pod: &PodView) -> bool {
        self.seed.as_ref() == Some(&pod.object.name)
    }

    async fn log_in_and_ask(&self, pod: &PodView, address: IpAddr) -> Result<(Answer, Session), etcd::Error> {
        if let Some(session) = self.dialer.earlier_session(pod) {
            match self.ask(pod, address, session).await {
                Ok((Answer { quorum: Err(error), .. }, _)) | Err(etcd::Error::Failed(error))
                    if is_stale_token(&error) => {}
                outcome => return outcome,
            }
        }
        self.ask(pod, address, self.dialer.new_session(pod, address, self.deadline(pod)).await?).await
    }

    async fn ask(
        &self,
        pod: &PodView,
        address: IpAddr,
        mut session: Session,
    ) -> Result<(Answer, Session), etcd::Error> {
        let mut answer = match answer(&mut session, self.deadline(pod)).await {
            // Nobody can log in at a learner, and some versions refuse Status to those who have not.
            Err(error) if session.is_learner && is_refusal(&error.to_string()) => {
                return Ok((self.learner(address).await.ok_or(error)?, session));
            }
            answer => answer?,
        };
        if answer.quorum.is_err() && pod.inherited.is_some() && self.cluster_id.is_none() {
            answer.last_known = members(&mut session.client).await.unwrap_or_default();
        }
        let is_stopped = answer.alarms.iter().any(|alarm| alarm.kind == AlarmKind::Corrupt);
        if answer.quorum.is_ok() && (is_stopped || self.is_seed(pod)) {
            answer.hash = data_hash(&mut session.client).await;
        }
        if self.wanted_version.as_ref().is_some_and(|wanted| wanted.minor() != answer.version.minor()) {
            let host = self.dialer.names.short_host(&pod.object.name);
            let cluster_version = cluster_version(&host, address, self.dialer.tls.as_ref(), DEADLINE).await;
            answer.cluster_minor = cluster_version.as_deref().and_then(minor);
        }
        Ok((answer, session))
    }

    /// The metrics do not name the cluster, but a learner's ID is unique to the one that added it.
    /// Their `etcd_server_is_learner` is of no use: it stays 0 on a learner that began from a snapshot.
    async fn learner(&self, address: IpAddr) -> Option<Answer> {
        let metrics = Metrics::fetch(address, DEADLINE).await?;

        Some(Answer {
            version: metrics.label("etcd_server_version")?.into(),
            db_size: metrics.value("etcd_mvcc_db_total_size_in_bytes")? as i64,
            is_learner: true,
            applied_index: metrics.value("etcd_server_proposals_applied_total")? as u64,
            ..Answer::new(self.cluster_id?, metrics.label("etcd_server_id")?.parse().ok()?, Err(LEARNER.to_owned()))
        })
    }
}

/// It errs towards `false`: a member that joins or leaves counts only if it has a pod, and a source's need none.
pub(super) fn lacks_pods(cluster: &EtcdCluster, has_pod: impl Fn(&str) -> bool) -> bool {
    let members = cluster.status.iter().flat_map(|status| &status.members.details);
    let present = members.clone().filter(|member| has_pod(&member.name)).count();
    let missing = members.filter(|member| member.state == MemberState::Active && !has_pod(&member.name)).count();
    missing > 0 && missing >= present && !cluster.is_joined()
}

/// What any member is asked, whoever manages it.
pub(super) async fn answer(session: &mut Session, deadline: Duration) -> Result<Answer, etcd::Error> {
    let status = within(deadline, session.client.status()).await?;
    let header = status.header().ok_or_else(|| etcd::Error::Failed("the answer had no header".to_owned()))?;
    let version = EtcdVersion::from(status.version());
    let (is_old, mut alarms) = (!version.has_learners(), alarms(&status));
    let is_full = alarms.iter().any(|alarm| alarm.kind == AlarmKind::NoSpace);
    let quorum = if status.is_learner() {
        Err(LEARNER.to_owned())
    } else {
        quorum(&mut session.client, is_full, deadline).await
    };
    if is_old && quorum.is_ok() {
        alarms = listed_alarms(&mut session.client).await?;
    }
    Ok(Answer {
        version,
        db_size: status.db_size(),
        db_size_in_use: status.raft_used_db_size(),
        is_leader: status.leader() == header.member_id(),
        is_learner: status.is_learner(),
        applied_index: if is_old { status.raft_index() } else { status.raft_applied_index() },
        alarms,
        storage_minor: minor(status.storage_version()),
        downgrading: status.downgrade_info().is_some_and(|downgrade| downgrade.enabled()),
        login: session.login,
        ..Answer::new(ClusterId(header.cluster_id()), MemberId(header.member_id()), quorum)
    })
}

const LEARNER: &str = "it is a learner";

/// Status lists them as `memberID:123 alarm:NOSPACE`, and leaves out an ID of 0.
fn alarms(status: &StatusResponse) -> Vec<Alarm> {
    let alarm = |text: &String| {
        let kinds = [("alarm:NOSPACE", AlarmKind::NoSpace), ("alarm:CORRUPT", AlarmKind::Corrupt)];
        let (_, kind) = kinds.into_iter().find(|(name, _)| text.contains(name))?;
        let member = text.split_whitespace().find_map(|word| word.strip_prefix("memberID:")?.parse().ok());
        Some(Alarm { kind, member: MemberId(member.unwrap_or_default()) })
    };
    status.errors().iter().filter_map(alarm).collect()
}

/// Before 3.4, Status does not tell them.
async fn listed_alarms(client: &mut Client) -> Result<Vec<Alarm>, etcd::Error> {
    let list = within(DEADLINE, client.alarm(AlarmAction::Get, AlarmType::None, None)).await?;
    let alarms = list.alarms().iter().map(|raised| Alarm {
        kind: if raised.alarm() == AlarmType::Nospace { AlarmKind::NoSpace } else { AlarmKind::Corrupt },
        member: MemberId(raised.member_id()),
    });
    Ok(alarms.collect())
}

async fn members(client: &mut Client) -> Result<Vec<EtcdMember>, etcd::Error> {
    let list = within(DEADLINE, client.member_list()).await?;
    let members = list.members().iter().map(|member| EtcdMember {
        id: MemberId(member.id()),
        name: member.name().to_owned(),
        peer_url: member.peer_urls().first().cloned().unwrap_or_default(),
        more_peer_urls: member.peer_urls().iter().skip(1).cloned().collect(),
        client_urls: member.client_urls().to_vec(),
        is_learner: member.is_learner(),
        started: !member.client_urls().is_empty(),
    });
    Ok(members.collect())
}

/// The member list is served from local state, so it is current only after a linearizable read on the same member.
async fn quorum(client: &mut Client, is_full: bool, deadline: Duration) -> Result<Quorum, String> {
    let header = match etcd::linearizable_read(client, deadline).await {
        // etcd fails the reads in flight whenever leadership moves, even if it was handed over.
        Err(error) if error.to_string().contains("leader changed") => etcd::linearizable_read(client, deadline).await,
        outcome => outcome,
    };
    let revision = header.map_err(|error| error.to_string())?.revision();
    let members = members(client).await.map_err(|error| error.to_string())?;
    let earlier = GetOptions::new().with_revision(revision - 1).with_count_only();
    let has_history = is_full && revision > 1 && within(DEADLINE, client.get("health", Some(earlier))).await.is_ok();
    Ok(Quorum { revision, members, has_history })
}

/// A seed, or a member under a CORRUPT alarm, takes no writes, so its latest state can be compared, revision included.
async fn data_hash(client: &mut Client) -> Option<DataHash> {
    let hashed = within(HASH_DEADLINE, client.hash_kv(0)).await.ok()?;
    Some(DataHash { revision: hashed.header()?.revision(), compacted: hashed.compact_version(), hash: hashed.hash() })
}

async fn resolves(host: &str) -> bool {
    matches!(timeout(LOOKUP_DEADLINE, tokio::net::lookup_host((host, PEER_PORT))).await, Ok(Ok(_)))
}

/// Of the cluster's version or the storage version, which etcd gives with or without a patch number.
fn minor(version: &str) -> Option<u64> {
    version.split('.').nth(1)?.parse().ok()
}

#[cfg(test)]
mod tests {
    use quorate_core::api::{EtcdClusterStatus, MemberStatus};
    use serde_json::{from_value, json};

    use super::*;

    #[test]
    fn quorum_is_not_waited_for_only_where_it_needs_a_new_pod() {
        use MemberState::*;
        let (here, gone) = ((Active, "here"), (Active, "gone"));
        for (members, is_joined, expected) in [
            (vec![here, gone], false, true),
            (vec![here, gone, gone], false, true),
            (vec![here, here, gone], false, false),
            (vec![here, gone, (Promoting, "here")], false, false),
            (vec![here, (Leaving, "gone")], false, false),
            (vec![here, (Joining, "gone")], false, false),
            (vec![here, gone], true, false),
            (vec![], false, false),
        ] {
            let join = is_joined.then(|| from_value(json!({"phase": "Joined", "version": "3.5.30"})).unwrap());
            let mut status = EtcdClusterStatus { join, ..Default::default() };
            let member = |&(state, name): &(_, &str)| MemberStatus { state, name: name.into(), ..Default::default() };
            status.members.details = members.iter().map(member).collect();
            let cluster = EtcdCluster { status: Some(status), ..EtcdCluster::new("db", Default::default()) };
            assert_eq!(lacks_pods(&cluster, |name| name == "here"), expected, "{members:?}");
        }
    }
}
